"""Removing a unit moves each sum by at most its stated sensitivity, for all that the pipeline ever asks.

The curator is intercepted in a real run, so a new query or loss is covered without being listed here.
"""

import math
import traceback
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
import toy_cohort
from hypothesis import example, given, settings
from hypothesis import strategies as st

import privorl
from privorl.config import DENOISERS, Config
from privorl.data.layout import numbers
from privorl.data.rows import row_columns
from privorl.data.schema import validate
from privorl.method import pipeline, warm_start
from privorl.method.encoding.locating import locate
from privorl.method.moments import every_step
from privorl.method.pool import Pool
from privorl.method.world import fit, regression
from privorl.model.optimiser import Optimiser
from privorl.model.random import Seeded
from privorl.privacy import units
from privorl.privacy.curator import Curator
from privorl.privacy.dpsgd import DpSgd, Objective
from privorl.privacy.plan import Budget, Gaussian, by_kind
from privorl.privacy.sums import Cells, Histogram, Histograms, Products
from privorl.privacy.units import Units
from privorl.runtime.checkpoints import Checkpoints
from privorl.runtime.cluster import Cluster
from privorl.sources import load

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
PACKAGE = str(Path(privorl.__file__).parent)
EXTREMES = [None, math.nan, math.inf, -math.inf, 1e30, -3e38, 1e-40, 0.0]
WITHOUT_GAPS = toy.LAYOUT.model_copy(update={"observations": (*numbers("x", 2), toy.LAYOUT.observations[2])})


def callers():
    """The lines of the package that led here."""
    frames = [
        frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_filename.startswith(PACKAGE)
    ]
    assert len(frames) >= 2, "The pipeline and the stage that asks are both in the package."
    return tuple((frame.f_code.co_name, frame.f_lineno) for frame in frames)


def check_neighbours(unit, total, sensitivity, tolerance, examples=14):
    """`total` gives a vector for some units. One more must add its own vector, and change nobody else's."""

    @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @given(
        value=st.sampled_from(EXTREMES) | st.floats(width=32),
        length=st.integers(1, 300),
        episodes=st.integers(1, 30),
        place=st.integers(1, 5),
        chunk=st.sampled_from([100, units.CHUNK_CELLS]),
    )
    @example(value=math.nan, length=7, episodes=2, place=1, chunk=100)
    @example(value=1e30, length=300, episodes=30, place=5, chunk=100)
    def check(value, length, episodes, place, chunk):
        extra = toy.walks(episodes if unit == "person" else 1, 1, 1 if unit == "transition" else length)
        extra = extra if value is None else toy.filled(extra, value)
        base, larger = toy.neighbours(unit, extra, place)
        if unit == "transition":
            # The same transitions, but in episodes, which no query or loss may notice.
            larger.terminated[np.arange(13) != 2 * place] = False
            base = replace(
                base, lengths=np.array([5, 7]), terminated=np.zeros(2, bool), has_final=np.ones(2, bool)
            )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(units, "CHUNK_CELLS", chunk)
            alone = replace(extra, people=np.zeros(len(extra), int))
            without, with_it, own = (total(Units(data, unit)) for data in (base, larger, alone))
        assert np.linalg.norm(with_it - without) <= sensitivity * (1 + 1e-9)
        assert np.linalg.norm(with_it - without - own) <= sensitivity * tolerance

    check()


def check_query(query, unit, examples=14):
    def total(some):
        return np.concatenate([[0], *map(np.ravel, query.exact(some))])

    check_neighbours(unit, total, query.sensitivity, 1e-4, examples)


def check_loss(module, objective, optimiser, unit):
    def total(some):
        # Every unit is clipped, in passes that do not hold them all.
        passes, mechanism = replace(objective, micro_batch=5), Gaussian(name="any", noise_multiplier=0)
        trainer = DpSgd(module, passes, optimiser, mechanism, some, 12, Cluster())
        trainer.clip.fill_(1e-3)
        return toy.fixed_sum(trainer).double().numpy()

    check_neighbours(unit, total, 1, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("level", "unit", "options"),
    [
        *((level, unit, {}) for level, unit in toy.KINDS),
        *(("trajectory", "trajectory", {"denoiser": name, "horizon": 3}) for name in DENOISERS),
    ],
)
def test_one_unit_moves_every_sum_of_the_pipeline_by_at_most_its_sensitivity(
    level, unit, options, monkeypatch
):
    monkeypatch.setattr(warm_start, "STEPS_A_ROUND", 4)
    # Sums on neighbours can be compared only if they read the same rows, and not a fresh random share.
    monkeypatch.setattr(fit, "every_step", lambda encoding, count, _: every_step(encoding, count, 10**9))
    # Every regression that may have a table gets one.
    monkeypatch.setattr(regression, "TABLE_SIGNAL", 0)
    seen, asked, with_cells = set(), Counter(), set()

    class Checked(Curator):
        def sum(self, name, query, *rest, **named):
            # A pool asks the same kind of question many times over, with other weights.
            if asked[kind := (name, type(query), callers())] < 2:
                is_new = name not in (with_cells if isinstance(query, Cells) else seen)
                check_query(query, unit, 14 if is_new else 1)
            asked[kind] += 1
            seen.add(name)
            with_cells.update([name] * isinstance(query, Cells))
            return super().sum(name, query, *rest, **named)

        def train(self, name, module, objective, optimiser, *rest, **named):
            seen.add(name)
            super().train(name, module, objective, optimiser, *rest, **named)
            # Afterwards, since output layers start at zero and then hide the gradients of the others.
            check_loss(module, objective, optimiser, unit)

    data = toy.walks(2000, lengths=np.random.default_rng(0).integers(8, 17, 2000))
    # Two columns with no gaps may have a law.
    data = replace(data, layout=WITHOUT_GAPS, people=np.arange(2000) // 2 if unit == "person" else None)
    curator = Checked(data, Budget(unit=unit, epsilon=10, delta=1e-6), Checkpoints(None, Cluster()))
    pipeline.train(
        curator,
        Config(level=level, steps=3, **toy.TINY | {"warm_start": 0 if options else 3} | options),
        None,
        Seeded(0),
    )
    assert seen == {mechanism.name for mechanism in by_kind(curator.plan.mechanisms)[1]}
    assert with_cells >= ({"tables"} if options else {"tables", "world-model"})


@pytest.mark.slow
@pytest.mark.parametrize(("level", "unit"), toy.KINDS)
def test_one_unit_moves_every_sum_over_a_tables_rows_by_at_most_its_sensitivity(level, unit, monkeypatch):
    """The sums that only tables get, and those that read their traits and memory, with extreme units too."""
    monkeypatch.setattr(fit, "every_step", lambda encoding, count, _: every_step(encoding, count, 10**9))
    table, schema = toy_cohort.table(1500), dict(toy_cohort.SCHEMA)
    if unit == "transition":
        # Time and static values would raise the unit.
        schema = {"episode": "id", "reward": "total", "actions": {"dose": {}}}
        schema["observations"] = {
            name: toy_cohort.SCHEMA["observations"][name] for name in ("married", "never", "a", "b")
        }
    schema["analyses"] = {"plain": {"outcome": "log(total)", "terms": ["married", "b"]}}
    if level == "trajectory":
        schema["analyses"]["changes"] = {"outcome": "a", "terms": ["previous(total)", "year"], "within": True}
    data = load(table, validate(schema))
    data = replace(data, people=np.arange(len(data)) // 2 if unit == "person" else None)
    asked, checked = Counter(), {"rules", "calibration", "analyses", "tables", "world-model"}

    def neighbours(value):
        some = data.select(np.arange(12))
        if unit == "transition":
            ones = np.ones(some.steps, np.int64)
            some = replace(some, lengths=ones, terminated=ones == 0, has_final=ones == 1)
        own = np.isin(np.arange(len(some)), [4, 5] if unit == "person" else [4])
        if value is not None:
            rows = np.repeat(own, some.lengths)
            real = [column.kind != "category" for column in data.layout.observations]
            some.observations[np.ix_(rows, real)], some.rewards[rows] = value, value
        parts = (some.select(np.flatnonzero(chosen)) for chosen in (own | ~own, ~own, own))
        return [
            replace(part, people=np.arange(len(part)) // 2 if unit == "person" else None) for part in parts
        ]

    class Checked(Curator):
        def sum(self, name, query, *rest, **named):
            asked[name] += 1
            # The world model asks a few kinds of question many times over.
            is_due = name in checked and (name != "world-model" or asked[name] % 7 == 1)
            for value in EXTREMES if is_due else ():
                sums = (query.exact(Units(part, unit)) for part in neighbours(value))
                whole, others, own = (np.concatenate([*map(np.ravel, each)]) for each in sums)
                assert np.linalg.norm(whole - others) <= query.sensitivity * (1 + 1e-6)
                assert np.linalg.norm(whole - others - own) <= query.sensitivity * 1e-4
            return super().sum(name, query, *rest, **named)

    curator = Checked(data, Budget(unit=unit, epsilon=10, delta=1e-6), Checkpoints(None, Cluster()))
    config = Config(level=level, steps=30, **toy.TINY | {"warm_start": 0.5})
    pipeline.train(curator, config, None, Seeded(0))
    assert checked <= asked.keys()


@pytest.mark.parametrize("unit", ["transition", "trajectory", "person"])
def test_one_unit_moves_every_sum_that_locates_a_column_by_at_most_its_sensitivity(unit):
    """Ample data needs these only for a narrow column, so the runs above may not ask them."""
    data, kinds = toy.filled(toy.walks(60), 5.25), set()
    curator = toy.curator(replace(data, people=np.arange(60)), unit, noise=0.5, count=60)
    ask = curator.sum

    def checked(name, query, *rest):
        check_query(query, unit, 1 if type(query) in kinds else 14)
        kinds.add(type(query))
        return ask(name, query, *rest)

    curator.sum = checked
    locate(Pool(curator, "ranges"), lambda chunk, _: row_columns(chunk), [0, 1, 5])
    assert kinds == {Histograms, Products}


def test_the_property_fails_for_a_query_that_mixes_units_or_understates_its_sensitivity():
    def above_the_mean(chunk, _):
        yield Histogram(2, (chunk.rewards > chunk.rewards.mean()).astype(int))

    def after_a_reward(chunk, _):
        earlier = np.roll(chunk.rewards > 0.5, 1)
        earlier[chunk.offsets[:-1]] = False
        yield Histogram(2, earlier.astype(int))

    class Understated(Histograms):
        sensitivity = 1

    twice = Understated(2, lambda chunk, _: [Histogram(1, np.zeros(chunk.steps, int))] * 2)
    check_query(Histograms(1, after_a_reward), "trajectory")
    for query in (Histograms(1, above_the_mean), Histograms(1, after_a_reward), twice):
        with pytest.raises((AssertionError, ExceptionGroup)):
            check_query(query, "transition")


def test_the_property_fails_for_a_loss_that_mixes_units():
    layer = torch.nn.Linear(3, 1)

    def centred(sample):
        states = torch.from_numpy(sample.observations(1)).nan_to_num()
        return layer(states - states.mean(0)).square().sum((1, 2))

    with pytest.raises((AssertionError, ExceptionGroup)):
        check_loss(layer, Objective("any", centred, 5, 0.5), Optimiser(layer, 1e-3), "trajectory")


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**6), st.floats(0.01, 100))
def test_products_are_the_sum_of_each_units_clipped_matrix(seed, clip):
    rng, data = np.random.default_rng(seed), toy.walks(9, seed)
    rows = np.flatnonzero(rng.random(data.steps) < 0.7)
    left, right = rng.normal(size=(len(rows), 3)), rng.normal(size=(len(rows), 2))
    of = np.repeat(np.arange(9), data.lengths)[rows]
    each = [left[of == unit].T @ right[of == unit] for unit in range(9)]
    expected = sum(matrix / max(1, np.linalg.norm(matrix) / clip) for matrix in each)
    (found,) = Products(lambda *_: (rows, left, right), clip).exact(Units(data, "trajectory"))
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_unit_whose_huge_rows_cancel_leaves_the_others_sum_alone():
    data, left = toy.walks(201, lengths=2), np.full((402, 1), 0.5)
    left[100:102, 0] = 1e19, -1e19
    query = Products(lambda *_: (np.arange(402), left, np.ones((402, 1))), 1.0)
    assert query.exact(Units(data, "trajectory"))[0].item() == pytest.approx(200)
