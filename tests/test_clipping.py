import copy
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
import toy
from hypothesis import example, given, settings
from hypothesis import strategies as st
from opacus import GradSampleModule
from torch import nn

from privorl.model.fragments import FragmentDataset
from privorl.model.generator import Generator
from privorl.model.optimiser import Optimiser
from privorl.model.random import Seeded
from privorl.privacy import clipping
from privorl.privacy.clipping import add_clipped
from privorl.privacy.sums import Products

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


@pytest.mark.parametrize(("rows", "direct"), [(1, False), (2, False), (200, True)])
def test_the_gram_and_direct_paths_both_match_opacus(rows, direct):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(64, 48), torch.randn(5, rows, 64)
    probe = clipping._Layer(layer, inputs, torch.randn(5, rows, 48), 5)
    probe.squared_norms(clipping._Grams())
    assert (probe.each is not None) == direct
    check_against_opacus(layer, lambda module: module(inputs).square().mean((1, 2)))


def moved_by(module, losses, clip):
    """How far one unit moves the sum, measured in float64."""
    optimiser = Optimiser(module, 1e-3)
    add_clipped(module, losses, clip)
    return float(optimiser.gradient.double().norm())


@pytest.mark.slow
@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    rows=st.sampled_from([1, 2, 8, 16, 200]),
    size=st.integers(-45, 38),
    pull=st.integers(-45, 38),
    gap=st.sampled_from([None, 0.0, 1e-7, 1e-5, 1e-3]),
    clip=st.sampled_from([1e-3, 1.0, 1e3]),
    alike=st.booleans(),
    flushed=st.booleans(),
)
@example(rows=2, size=3, pull=3, gap=1e-5, clip=1e-3, alike=False, flushed=False)
@example(rows=1, size=18, pull=-23, gap=None, clip=1e-3, alike=True, flushed=False)
@example(rows=16, size=18, pull=-23, gap=None, clip=1e-3, alike=True, flushed=False)
@example(rows=8, size=18, pull=-20, gap=None, clip=1e-3, alike=False, flushed=True)
def test_a_unit_stays_within_the_norm_when_its_rows_overflow_underflow_or_cancel(
    rows, size, pull, gap, clip, alike, flushed
):
    torch.manual_seed(0)
    layer, draw = nn.Linear(64, 48), (lambda *shape: torch.full(shape, 2.0)) if alike else torch.randn
    inputs, pulls = draw(1, rows, 64) * 10.0**size, draw(1, rows, 48) * 10.0**pull
    if gap is not None and rows > 1:
        inputs[:, 1::2], pulls[:, 1::2] = inputs[:, ::2] * (1 + gap), -pulls[:, ::2]
    torch.set_flush_denormal(flushed)
    try:
        assert moved_by(layer, lambda: (layer(inputs) * pulls).sum((1, 2)), clip) <= 1
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.slow
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    rows=st.sampled_from([1, 4, 40]),
    scales=st.lists(st.integers(-45, 37), min_size=6, max_size=6),
    clip=st.sampled_from([1e-3, 1.0, 1e3]),
)
@example(rows=1, scales=[18, 0, -22, 0, -22, 0], clip=1e-3)
@example(rows=4, scales=[18, 0, 0, 0, -23, 0], clip=1e-3)
def test_a_unit_stays_within_the_norm_whatever_the_weights(rows, scales, clip):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 32))
    for parameter, scale in zip(module.parameters(), scales, strict=True):
        parameter.data = torch.randn(parameter.shape) * 10.0**scale
    inputs = torch.randn(1, rows, 32)
    assert moved_by(module, lambda: module(inputs).sum((1, 2)), clip) <= 1


@pytest.mark.parametrize("rows", [1, 2, 400])
def test_many_small_entries_beside_a_large_one_count_towards_the_norm(rows):
    layer, inputs, pulls = nn.Linear(1024, 1024), torch.zeros(1, rows, 1024), torch.zeros(1, rows, 1024)
    # Each small square is under half of the last bit of a sum that holds the large ones.
    inputs[0, 0], pulls[0, 0, 0], inputs[0, 0, 64:] = 1e3, 1, 0
    inputs[0, -1, 64:], pulls[0, -1, 1:] = 0.24, 1 if rows > 1 else 2.4e-4
    assert 0.9 < moved_by(layer, lambda: (layer(inputs) * pulls).sum((1, 2)), 1.0) <= 1


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    rows=st.sampled_from([1, 2, 6]),
    left=st.integers(-323, 307),
    right=st.integers(-323, 307),
    gap=st.sampled_from([None, 0.0, 1e-15, 1e-8]),
    clip=st.floats() | st.sampled_from([1e-200, 1e-20, 1.0]),
)
@example(rows=1, left=-165, right=152, gap=None, clip=1e-20)
@example(rows=2, left=-90, right=-90, gap=None, clip=1e-200)
@example(rows=1, left=-323, right=-323, gap=None, clip=0.0)
def test_a_unit_moves_a_sum_of_products_by_at_most_its_sensitivity(rows, left, right, gap, clip):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(rows, 3)) * 10.0**left, rng.normal(size=(rows, 2)) * 10.0**right
    if gap is not None and rows > 1:
        a[1::2], b[1::2] = a[::2] * (1 + gap), -b[::2]
    query = Products(lambda *_: (np.arange(rows), a, b), clip)
    (total,) = query.clipped_sums(None, np.zeros(rows, int))
    assert query.sensitivity > 0
    assert sum(Fraction(x) ** 2 for x in total.flat) <= Fraction(query.sensitivity) ** 2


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


@pytest.mark.slow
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


@pytest.mark.parametrize(
    "lower",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    ],
)
def test_products_have_full_precision_and_the_callers_setting_is_kept(lower):
    backends, layer, during = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul), nn.Linear(4, 4), []

    def losses():
        during.extend(backend.fp32_precision for backend in backends)
        return layer(torch.ones(1, 4)).sum(1)

    def after(work):
        """The settings, and what they become when the widest one changes."""
        try:
            lower()
            work()
            found = [backend.fp32_precision for backend in backends]
            torch.backends.fp32_precision = "ieee"
            return found, [backend.fp32_precision for backend in backends]
        finally:
            torch.set_float32_matmul_precision("highest")
            for backend in (*backends, torch.backends):
                backend.fp32_precision = "none"

    after(lambda: None)  # an earlier test's imports may have set something
    assert after(lambda: moved_by(layer, losses, 1.0)) == after(lambda: None)
    assert during and set(during) <= {"ieee", "none"}
