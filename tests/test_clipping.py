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

from privorl.models.discriminator import Critic
from privorl.models.fragments import Corpus
from privorl.models.generator import Generator
from privorl.models.optimiser import Optimiser
from privorl.models.random import Seeded
from privorl.privacy import clipping
from privorl.privacy.clipping import add_clipped

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")
EXTREMES = [math.nan, math.inf, -math.inf, 1e30, -3e38, 1e-40, 0.0]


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
    optimiser = Optimiser(module, 1e-3, 1)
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
    batch = Corpus(data, model.vocabulary).batch(rows[:, : 1 + fragments // 6], rows, rng.uniform(0.5, 2, 7))
    check_against_opacus(model, lambda module: module(batch, Seeded(0)))


@pytest.mark.parametrize("rows", [1, 3, 60])
def test_the_critics_clipped_sum_is_that_of_opacus(rows):
    real, synthetic = (
        torch.from_numpy(toy.walks(7, seed, rows).observations).view(7, rows, -1) for seed in (0, 1)
    )
    critic = toy.network(Critic, "trajectory")
    check_against_opacus(critic, lambda module: module(real, synthetic, torch.linspace(0.5, 2, 7)))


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
    optimiser = Optimiser(layer, 1e-3, 1)
    add_clipped(layer, lambda: (layer(inputs) * pulls).sum((1, 2)), clip)
    assert optimiser.gradient.double().norm() <= 1


@pytest.mark.parametrize("rows", [1, 2, 200])
@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_a_unit_that_overflows_leaves_the_others_sum_alone(rows, value):
    torch.manual_seed(0)
    module, inputs = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 40)), torch.randn(5, rows, 64)
    inputs[0, 0] = value
    optimiser = Optimiser(module, 1e-3, 1)
    norms = add_clipped(module, lambda: module(inputs).square().mean((1, 2)), 0.1)
    assert norms.isinf().tolist() == [True, False, False, False, False]
    with_it = optimiser.gradient.clone()
    optimiser.gradient.zero_()
    add_clipped(module, lambda: module(inputs[1:]).square().mean((1, 2)), 0.1)
    torch.testing.assert_close(with_it, optimiser.gradient)


def check_neighbours(level, unit, extra, kind=Generator, place=3, clip=1e-3, **options):
    """The extra unit adds its own clipped gradient, and changes no other unit's."""
    trainers = [
        toy.trainer(data, level, unit, kind, **options) for data in toy.neighbours(unit, extra, place)
    ]
    assert trainers[1].units == trainers[0].units + 1
    for trainer in trainers:
        trainer.clip.fill_(clip)
    without, with_it = map(toy.fixed_sum, trainers)
    own = toy.fixed_sum(trainers[1], np.array([place if unit == "person" else 2 * place]))
    assert (with_it - without).norm() <= 1
    assert (with_it - without - own).norm() < 1e-4
    return own.norm()


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    kinds=st.sampled_from(toy.KINDS),
    network=st.sampled_from([(Generator, "mlp"), (Generator, "transformer"), (Critic, "mlp")]),
    value=st.sampled_from(EXTREMES) | st.floats(width=32),
    length=st.integers(1, 300),
    episodes=st.integers(1, 30),
    place=st.integers(1, 5),
    clip=st.sampled_from([1e-3, 1.0, 1e3]),
    micro_rows=st.sampled_from([50, 10_000]),
)
def test_one_unit_moves_the_clipped_sum_by_at_most_one_whatever_it_holds(
    kinds, network, value, length, episodes, place, clip, micro_rows
):
    (level, unit), (kind, denoiser) = kinds, network
    extra = toy.walks(episodes if unit == "person" else 1, 1, 1 if unit == "transition" else length)
    horizon = 3 if level == "trajectory" and denoiser == "transformer" else 1
    options = {"denoiser": denoiser, "horizon": horizon, "micro_rows": micro_rows}
    check_neighbours(level, unit, toy.filled(extra, value), kind, place, clip, **options)


@pytest.mark.parametrize(("unit", "episodes"), [("trajectory", 1), ("person", 1000)])
def test_a_million_steps_are_clipped_as_one_unit(unit, episodes):
    assert check_neighbours("trajectory", unit, toy.walks(episodes, 1, 1_000_000 // episodes)) > 0.99


def test_micro_batches_add_up_to_the_batch():
    sums = [
        toy.fixed_sum(toy.trainer(toy.walks(30), "trajectory", "trajectory", micro_rows=rows))
        for rows in (1, 70, 100_000)
    ]
    torch.testing.assert_close(sums[0], sums[2], atol=1e-4, rtol=0)
    torch.testing.assert_close(sums[1], sums[2], atol=1e-4, rtol=0)


def test_a_network_that_flattens_units_or_reuses_a_layer_is_refused():
    layer, inputs = nn.Linear(4, 4), torch.ones(3, 2, 4)
    Optimiser(layer, 1e-3, 1)
    with pytest.raises(ValueError, match="first axis"):
        add_clipped(layer, lambda: layer(inputs.flatten(0, 1)).view(3, -1).sum(1), 1.0)
    with pytest.raises(ValueError, match="once"):
        add_clipped(layer, lambda: layer(layer(inputs)).sum((1, 2)), 1.0)


def test_a_callers_autocast_does_not_reach_the_norms():
    trainer = toy.trainer(toy.walks(12), "trajectory", "trajectory")
    with torch.autocast("cpu"):
        under_autocast = toy.fixed_sum(trainer)
    assert torch.equal(under_autocast, toy.fixed_sum(trainer))
