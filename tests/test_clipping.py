import copy
import math

import numpy as np
import pytest
import torch
import toy
from hypothesis import example, given, settings
from hypothesis import strategies as st
from opacus import GradSampleModule
from torch import nn

from privorl.models.discriminator import Discriminator
from privorl.models.fragments import FragmentDataset
from privorl.models.generator import Generator
from privorl.models.optimiser import Optimiser
from privorl.models.random import Seeded
from privorl.privacy import clipping
from privorl.privacy.clipping import add_clipped

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


def opacus_gradients(module, losses):
    """A row for each unit."""
    wrapped = GradSampleModule(copy.deepcopy(module), loss_reduction="sum", strict=False)
    losses(wrapped).sum().backward()
    return torch.cat([parameter.grad_sample.flatten(1) for parameter in wrapped.parameters()], 1).double()


def check_against_opacus(module, losses):
    each = opacus_gradients(module, losses)
    assert each.abs().amax(0).count_nonzero() > 0.3 * each.shape[1]
    norms = each.norm(dim=1)
    clip = float(norms.median())  # so that some units are clipped and some are not
    optimiser = Optimiser(module, 1e-3)
    found = add_clipped(module, lambda: losses(module), clip)
    expected = (each / norms.clamp(min=clip)[:, None]).sum(0)
    torch.testing.assert_close(found.double(), norms, rtol=1e-3, atol=0)
    assert (optimiser.gradient - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("fragments", [1, 3, 40])
@pytest.mark.parametrize(
    ("level", "denoiser", "horizon"),
    [
        ("transition", "mlp", 1),
        ("trajectory", "mlp", 1),
        ("trajectory", "mlp", 4),
        ("trajectory", "transformer", 1),
        ("trajectory", "transformer", 4),
    ],
)
def test_the_models_clipped_sum_is_that_of_opacus(level, denoiser, horizon, fragments):
    model = toy.network(Generator, level, denoiser=denoiser, horizon=horizon, width=32)
    data, rng = toy.walks(20), np.random.default_rng(0)
    rows = rng.integers(data.steps, size=(7, fragments))
    batch = FragmentDataset(data, model.featurizer).batch(rows)._replace(weights=torch.linspace(0.5, 2, 7))
    check_against_opacus(model, lambda module: module(batch, Seeded(0)))


@pytest.mark.parametrize("rows", [1, 3, 60])
def test_the_discriminators_clipped_sum_is_that_of_opacus(rows):
    real, synthetic = (
        torch.from_numpy(toy.walks(7, seed, rows).observations).view(7, rows, -1) for seed in (0, 1)
    )
    discriminator = toy.network(Discriminator, "trajectory")
    check_against_opacus(discriminator, lambda module: module(real, synthetic, torch.linspace(0.5, 2, 7)))


@pytest.mark.parametrize(("rows", "direct"), [(1, False), (2, False), (200, True)])
def test_the_gram_and_direct_paths_both_match_opacus(rows, direct):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(64, 48), torch.randn(5, rows, 64)
    probe = clipping._Layer(layer, inputs, torch.randn(5, rows, 48), 5)
    probe.squared_norms(clipping._Grams())
    assert (probe.each is not None) == direct
    check_against_opacus(layer, lambda module: module(inputs).square().mean((1, 2)))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    rows=st.sampled_from([1, 2, 200]),
    size=st.floats(-40, 38),
    pull=st.floats(-40, 38),
    gap=st.sampled_from([None, 0.0, 1e-7, 1e-5, 1e-3]),
    clip=st.sampled_from([1e-3, 1.0, 1e3]),
)
@example(rows=2, size=3, pull=3, gap=1e-5, clip=1e-3)
def test_a_unit_stays_within_the_norm_when_its_rows_overflow_or_cancel(rows, size, pull, gap, clip):
    torch.manual_seed(0)
    layer = nn.Linear(64, 48)
    inputs, pulls = torch.randn(1, rows, 64) * 10.0**size, torch.randn(1, rows, 48) * 10.0**pull
    if gap is not None and rows > 1:
        inputs[:, 1::2], pulls[:, 1::2] = inputs[:, ::2] * (1 + gap), -pulls[:, ::2]
    optimiser = Optimiser(layer, 1e-3)
    add_clipped(layer, lambda: (layer(inputs) * pulls).sum((1, 2)), clip)
    assert optimiser.gradient.double().norm() <= 1


@pytest.mark.parametrize("rows", [1, 2, 200])
@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_a_unit_that_overflows_leaves_the_others_sum_alone(rows, value):
    torch.manual_seed(0)
    module, inputs = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 40)), torch.randn(5, rows, 64)
    inputs[0, 0] = value
    optimiser = Optimiser(module, 1e-3)
    norms = add_clipped(module, lambda: module(inputs).square().mean((1, 2)), 0.1)
    assert norms.isinf().tolist() == [True, False, False, False, False]
    with_it = optimiser.gradient.clone()
    optimiser.gradient.zero_()
    add_clipped(module, lambda: module(inputs[1:]).square().mean((1, 2)), 0.1)
    torch.testing.assert_close(with_it, optimiser.gradient)


@pytest.mark.parametrize(("unit", "episodes"), [("trajectory", 1), ("person", 1000)])
def test_a_million_steps_are_clipped_as_one_unit(unit, episodes):
    extra = toy.walks(episodes, 1, 1_000_000 // episodes)
    trainers = [toy.trainer(data, "trajectory", unit) for data in toy.neighbours(unit, extra)]
    for trainer in trainers:
        trainer.clip.fill_(1e-3)
    without, with_it = map(toy.fixed_sum, trainers)
    assert 0.99 < (with_it - without).norm() <= 1


def test_micro_batches_add_up_to_the_batch():
    sums = [
        toy.fixed_sum(toy.trainer(toy.walks(30), "trajectory", "trajectory", micro_rows=rows))
        for rows in (1, 70, 100_000)
    ]
    torch.testing.assert_close(sums[0], sums[2], atol=1e-4, rtol=0)
    torch.testing.assert_close(sums[1], sums[2], atol=1e-4, rtol=0)


def test_a_network_that_flattens_units_or_reuses_a_layer_is_refused():
    layer, inputs = nn.Linear(4, 4), torch.ones(3, 2, 4)
    Optimiser(layer, 1e-3)
    with pytest.raises(ValueError, match="first axis"):
        add_clipped(layer, lambda: layer(inputs.flatten(0, 1)).view(3, -1).sum(1), 1.0)
    with pytest.raises(ValueError, match="once"):
        add_clipped(layer, lambda: layer(layer(inputs)).sum((1, 2)), 1.0)


def tied():
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    module[1].weight = module[0].weight
    return module


@pytest.mark.parametrize(
    "layer",
    [
        nn.LayerNorm(4),
        nn.Embedding(4, 4),
        nn.ParameterList([torch.ones(4)]),
        nn.Linear(4, 4, bias=False),
        nn.BatchNorm1d(4, affine=False),
        nn.MultiheadAttention(4, 1),
        tied(),
    ],
)
def test_training_refuses_a_parameter_that_clipping_does_not_cover(layer):
    module = nn.Sequential(nn.Linear(4, 4), layer)
    with pytest.raises(ValueError, match=r'"1.*" is not one'):
        toy.curator(toy.walks(3), "trajectory").train("model", module, None, Optimiser(module, 1e-3))


def test_a_layer_whose_weights_are_used_behind_its_back_is_refused():
    module, inputs = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.ones(3, 4)
    with pytest.raises(ValueError, match="once"):
        add_clipped(module, lambda: (module[0](inputs) @ module[1].weight).sum(1), 1.0)


def test_a_callers_autocast_does_not_reach_the_norms():
    trainer = toy.trainer(toy.walks(12), "trajectory", "trajectory")
    with torch.autocast("cpu"):
        under_autocast = toy.fixed_sum(trainer)
    assert torch.equal(under_autocast, toy.fixed_sum(trainer))
