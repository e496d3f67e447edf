"""Ranges, scales and lengths from noisy sums. The noise is seeded, so nothing here fails by chance."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import toy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import privorl
from privorl.data.episodes import Episodes
from privorl.data.layout import Column, Layout
from privorl.method.encoding.lengths import estimate_lengths
from privorl.method.encoding.scales import estimate_scales
from privorl.method.pool import Pool
from privorl.method.significance import FALSE_ALARM, threshold

pytestmark = pytest.mark.usefixtures("seeded_noise")
FIXTURE = HealthCheck.function_scoped_fixture
QUICK = {"level": "trajectory", "config": toy.TINY, "steps": 5}


def episodes(values, column=None, lengths=None):
    lengths = np.ones(len(values), np.int64) if lengths is None else lengths
    layout = Layout(observations=(), actions=(column or Column(name="x"),))
    none, no = np.zeros((len(values), 0)), np.zeros(len(lengths), bool)
    return Episodes(layout, none, values[:, None], 0 * values, none, lengths, no, no)


def pool(data, name, noise=2):
    """By default with about the noise that ε = 10 leaves a small data set's ranges."""
    return Pool(toy.curator(data, "trajectory", noise, count=len(data)), name)


def scale_of(values, column=None, lengths=None):
    data = episodes(values, column, lengths)
    return estimate_scales(pool(data, "ranges"), data.layout)[1][0]


@pytest.mark.slow
def test_noise_passes_the_threshold_at_the_stated_rate():
    largest = np.random.default_rng(0).normal(0, 3, (2_000_000, 4)).max(1)
    assert np.mean(largest > threshold(3, 4)) == pytest.approx(FALSE_ALARM, rel=0.25)


@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (37, 0.5), (-3e6, 1e5), (2e-4, 1e-4)])
def test_private_scales_are_near_the_true_ones(mean, deviation):
    scale = scale_of(np.random.default_rng(0).normal(mean, deviation, 5000))
    assert (scale.low < mean - 4 * deviation and scale.high > mean + 4 * deviation) or scale.low == 0
    assert scale.knee is None
    assert abs(scale.mean - mean) < 0.2 * deviation and 0.6 < scale.deviation / deviation < 1.7


def test_a_state_that_every_episode_only_passes_through_is_in_range():
    values = np.random.default_rng(0).normal(0, 0.01, (500, 200))
    values[:, 0] = -8
    scale = scale_of(values.ravel(), lengths=np.full(500, 200))
    assert -10 < scale.span[0] <= -8 and scale.deviation > 1


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])
def test_noise_does_not_stretch_a_range_and_the_range_is_no_wall(sign):
    days = sign * np.random.default_rng(0).uniform(19_000, 20_000, 3000)
    for _ in range(25):
        scale = scale_of(days)
        assert scale.low < days.min() - 500 and days.max() + 500 < scale.high < scale.low + 6000


def test_a_rare_large_penalty_stays_in_range():
    data = replace(episodes(np.zeros(3080)), rewards=np.repeat([1.0, -1000.0], [3000, 80]))
    assert estimate_scales(pool(data, "ranges", 3), data.layout)[1][-1].span[0] <= -1000


@pytest.mark.parametrize("bound", [None, 1, 1000])
def test_true_bounds_never_make_a_scale_worse(bound):
    column = Column(name="x", low=bound and -bound, high=bound)
    scale = scale_of(np.random.default_rng(0).uniform(-1, 1, 700), column)
    assert abs(scale.mean) < 0.1 and scale.deviation == pytest.approx(3**-0.5, rel=0.15)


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
    data = replace(episodes(np.zeros(lengths.sum()), lengths=lengths), terminated=lengths < 77)
    limited = data.layout.model_copy(update={"max_steps": 200})
    chances = np.array(estimate_lengths(pool(data, "lengths"), False, limited)["lengths"])
    assert chances[76, 1] == pytest.approx(np.mean(lengths == 77), abs=0.01)
    assert chances.sum(1) @ np.arange(1, len(chances) + 1) == pytest.approx(lengths.mean(), rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("bounds", [{}, {"min": -1, "max": 1}])
def test_even_actions_of_a_small_wide_table_keep_their_spread(bounds, tmp_path):
    rng, states, actions = np.random.default_rng(0), [f"s{n}" for n in range(17)], list("abcdef")
    table = pd.DataFrame(np.hstack([rng.normal(size=(700, 17)), rng.uniform(-1, 1, (700, 6))]).round(2))
    schema = {"observations": {s: {} for s in states}, "actions": dict.fromkeys(actions, bounds)}
    run = privorl.synthesize(
        table.set_axis(states + actions, axis=1),
        schema=schema | {"max_steps": 1, "person": False},
        **QUICK | {"config": toy.TINY | {"sampler_steps": 8}},
        eps=10,
        out=tmp_path,
    )
    found = privorl.load(run).actions
    assert np.abs(found.mean(0)).max() < 0.2 and np.abs(found.std(0) - 0.58).max() < 0.13


@pytest.mark.slow
@settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=[FIXTURE])
@given(st.integers(-(10**12), 10**12).map(float) | st.decimals(-1000, 1000, places=3).map(float))
def test_a_constant_stays_exactly_that(value):
    scale = scale_of(np.full(2000, value))
    assert (scale.low, scale.high, scale.atoms, scale.continuous) == (value, value, (value,), False)


@pytest.mark.parametrize("units", [100, 150, 400, 3000])
@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (52_000, 9000), (-2000, 3), (1e6, 0.01), (0, 1e-12)])
def test_a_range_that_is_found_is_of_the_size_of_the_real_one(units, mean, deviation):
    rng = np.random.default_rng(0)
    scales = [scale_of(rng.normal(mean, deviation, 3 * units), lengths=np.full(units, 3)) for _ in range(5)]
    for low, high in (scale.span for scale in scales):
        assert low < mean < high and 0.5 < (high - low) / deviation < 30


@pytest.mark.parametrize("present", range(0, 200, 10))
def test_a_column_that_few_units_have_gets_a_true_range_or_none(present):
    values = np.where(np.arange(2000) < present, np.random.default_rng(0).normal(3, 1, 2000), np.nan)
    scale = scale_of(values, Column(name="x", missing=True))
    lacking = scale.span is None or not scale.continuous
    assert (lacking and present < 100) or -12 < scale.span[0] < scale.span[1] < 18


@pytest.mark.parametrize("others", range(50, 200, 15))
def test_a_column_that_is_mostly_zero_reaches_its_other_values_unless_they_are_rare(others):
    values = np.where(np.arange(2000) < others, np.random.default_rng(0).normal(150, 20, 2000), 0)
    for _ in range(5):
        scale = scale_of(values)
        assert (scale.span in (None, (0, 0)) and others < 80) or (scale.low == 0 and 120 < scale.high < 1000)


@pytest.mark.slow
@pytest.mark.parametrize("eps", [7, 10])
def test_rows_four_hours_apart_stay_so(eps, tmp_path):
    rng = np.random.default_rng(0)
    hours = rng.integers(10_000, size=400).repeat(6) + 4 * np.tile(np.arange(6), 400)
    table = pd.DataFrame({"stay": np.arange(2400) // 6, "pulse": rng.normal(80, 9, 2400), "dose": 1.0})
    table["time"] = pd.Timestamp("2150-01-01") + pd.to_timedelta(hours, "h")
    schema = {"person": "stay", "time": "time", "observations": {"pulse": {}}, "actions": {"dose": {}}}
    run = privorl.synthesize(table, schema=schema, **QUICK, eps=eps, out=tmp_path)
    found = pd.read_csv(run.release / "synthetic.csv", parse_dates=["time"])
    assert (found.groupby("stay").time.diff().dropna() == pd.Timedelta(hours=4)).mean() > 0.95
