import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from privorl.data.episodes import Episodes
from privorl.data.layout import Column, Layout
from privorl.estimation.lengths import estimate_lengths
from privorl.estimation.scales import estimate_scales
from privorl.models.encoding import LARGEST_SCORE, Codec, Scale
from privorl.privacy.sums import Noisy
from privorl.privacy.units import Units

COLUMNS = (
    Column(name="plain"),
    Column(name="skewed", missing=True),
    Column(name="count", kind="integer"),
    Column(name="ward", kind="category", values=("a", "b", "c"), missing=True),
    Column(name="age", static=True),
)
SCALES = (
    Scale(low=-10, high=10, mean=1, deviation=3, carry=1, change=0.5, sticky=True),
    Scale(low=0, high=1000, knee=2, mean=2, deviation=1.5, carry=0.4, change=0.9, atoms=(0,)),
    Scale(low=0, high=50, mean=20, deviation=10),
    Scale(),
    Scale(low=0, high=100, mean=50, deviation=20),
)
gap = st.just(np.nan)
rows = st.tuples(
    st.floats(-10, 10),
    st.floats(0, 1000) | gap,
    st.integers(0, 50),
    st.integers(0, 2) | gap,
    st.floats(0, 100),
)
seeded = settings(derandomize=True, deadline=None, max_examples=60)


@seeded
@given(rows, rows)
def test_decoding_undoes_encoding(before, after):
    before, after = (torch.tensor([row], dtype=torch.float64) for row in (before, (*after[:4], before[4])))
    for codec, past in ((Codec(COLUMNS, SCALES, "cpu"), None), (Codec(COLUMNS, SCALES, "cpu", True), before)):
        values, _, classes = codec.encode(after, past)
        np.testing.assert_allclose(codec.decode(values, classes, past), after, rtol=1e-4, atol=1e-4)


@seeded
@given(st.lists(st.floats(), min_size=10, max_size=10))
def test_any_row_encodes_to_bounded_scores_and_listed_classes(numbers):
    before, after = torch.tensor(numbers, dtype=torch.float64).view(2, 1, 5)
    codec = Codec(COLUMNS, SCALES, "cpu", changing=True)
    values, _, classes = codec.encode(after, before)
    assert (values.abs() <= LARGEST_SCORE).all()
    assert ((classes >= -1) & (classes < torch.tensor(codec.sizes))).all()


@seeded
@given(st.lists(st.floats(width=32), min_size=4, max_size=4))
def test_any_draw_decodes_to_a_valid_row(numbers):
    codec = Codec(COLUMNS, SCALES, "cpu")
    row = codec.decode(torch.tensor([numbers]), torch.tensor([[2, 1]]))[0].numpy()
    assert -10 <= row[0] <= 10 and 0 <= row[1] <= 1000 and row[2] in range(51) and row[3] == 1


def measured(values, column=None, lengths=None, terminated=None, rng=None, noise=None):
    """With seeded noise, by default about that of ε = 10."""
    lengths = np.ones(len(values), np.int64) if lengths is None else lengths
    layout = Layout(observations=(), actions=(column or Column(name="x"),))
    none, no = np.zeros((len(values), 0)), np.zeros(len(lengths), bool)
    ended = no if terminated is None else terminated
    units = Units(Episodes(layout, none, values[:, None], 0 * values, none, lengths, ended, no), "trajectory")
    rng = rng or np.random.default_rng(0)

    def measure(_, query):
        deviation = noise or 3 * query.sensitivity
        return Noisy([rng.normal(exact, deviation) for exact in query.exact(units)], deviation)

    return layout, measure


def scale_of(values, column=None):
    layout, measure = measured(values, column)
    return estimate_scales(layout, len(values), measure)[1][0]


@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (37, 0.5), (-3e6, 1e5), (2e-4, 1e-4)])
def test_private_scales_are_near_the_true_ones(mean, deviation):
    scale = scale_of(np.random.default_rng(0).normal(mean, deviation, 50_000))
    assert scale.low < mean - 2 * deviation and scale.high > mean + 2 * deviation
    assert scale.knee is None
    assert abs(scale.mean - mean) < 0.2 * deviation and 0.6 < scale.deviation / deviation < 1.7


@pytest.mark.parametrize("sign", [1, -1])
def test_noise_in_the_empty_octaves_does_not_stretch_a_range(sign):
    rng = np.random.default_rng(0)
    days = sign * rng.uniform(19_000, 20_000, 3000)
    layout, measure = measured(days, rng=rng, noise=8)
    for _ in range(400):
        scale = estimate_scales(layout, len(days), measure)[1][0]
        assert scale.low <= days.min() and days.max() <= scale.high and scale.high - scale.low < 1e6


def test_a_rare_large_penalty_stays_in_range():
    layout, measure = measured(np.repeat([1.0, -1000.0], [3000, 80]), noise=8)
    assert estimate_scales(layout, 3080, measure)[1][0].low <= -1000


def test_recurring_values_become_classes():
    rng = np.random.default_rng(0)
    assert scale_of(np.full(50_000, 7.3)).atoms == (7.3,)
    assert {0, 1} <= set(scale_of(1.0 * (rng.random(50_000) < 0.01)).atoms)
    often_zero = scale_of(rng.lognormal(3, 1.5, 50_000) * (rng.random(50_000) < 0.3))
    assert often_zero.atoms == (0,) and often_zero.continuous and often_zero.knee
    few = scale_of(rng.integers(1, 5, 5000).astype(float), Column(name="x", kind="integer", low=1, high=4))
    assert few.atoms == (1, 2, 3, 4) and not few.continuous


def test_private_lengths_find_a_time_limit_and_the_terminations_before_it():
    lengths = np.random.default_rng(0).geometric(0.02, 20_000).clip(max=77)
    _, measure = measured(np.zeros(lengths.sum()), lengths=lengths, terminated=lengths < 77)
    chances = np.array(estimate_lengths("trajectory", 200, measure)["lengths"])
    assert chances[76, 1] == pytest.approx(np.mean(lengths == 77), abs=0.01)
    assert chances.sum(1) @ np.arange(1, len(chances) + 1) == pytest.approx(lengths.mean(), rel=0.03)
