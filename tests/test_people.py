"""Synthetic people differ and remember. The noise is seeded, so nothing here fails by chance."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import toy
import toy_cohort
from scoring import ROOT
from scoring.generated import make_learners
from scoring.panels import PANELS

import privorl
from privorl.config import make_config
from privorl.data.rows import row_steps
from privorl.method.encoding.lengths import estimate_lengths
from privorl.method.encoding.measure import complete_encoding
from privorl.method.pool import Pool
from privorl.method.world.fit import WorldSettings, fit_parts
from privorl.method.world.rollouts import rollouts
from privorl.method.world.traits import Traits
from privorl.model.random import Seeded
from privorl.model.statistics import Basis, Term, statistics
from privorl.sampling.continuation import continue_episodes

pytestmark = pytest.mark.usefixtures("seeded_noise")
DECAYS = (0.0, 0.6)


def cohort(people=12):
    return privorl.load(toy_cohort.table(people), toy_cohort.SCHEMA)


def test_memory_holds_the_means_of_an_episodes_earlier_steps():
    data, memory = cohort(), toy_cohort.model(memory=DECAYS).featurizer.memory
    done = memory.done(torch.tensor(data.actions), torch.tensor(data.rewards[:, None]), 5).numpy()
    for row, (time, means) in enumerate(zip(row_steps(data), memory.means_before(data), strict=True)):
        earlier, actions = done[row - time : row], data.actions[row - time : row]
        plain, *fading = (means[block] for block in memory.done_blocks)
        np.testing.assert_allclose(plain, earlier.sum(0) / (time + 1), atol=0.01)
        for decay, found in zip(DECAYS, fading, strict=True):
            weights = (1 - decay) * decay ** np.arange(time - 1)[::-1]
            np.testing.assert_allclose(found, weights @ earlier[:-1], atol=0.01)
        repeats = np.where(actions[1:] == actions[:-1], 1, -1).sum(0)
        np.testing.assert_allclose(means[memory.repeats], repeats / (time + 1), atol=0.01)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30, 0.1])
def test_one_person_changes_nobody_elses_memory_or_traits(value):
    data, featurizer = cohort(), toy_cohort.model(memory=DECAYS).featurizer
    odd = np.repeat(np.arange(len(data)) == 5, data.lengths)
    arrays = {name: getattr(data, name).copy() for name in ("observations", "actions", "rewards")}
    for array in arrays.values():
        array[odd] = value
    others = np.delete(np.arange(len(data)), 5)
    changed, without, traits = replace(data, **arrays), data.select(others), Traits(featurizer)
    means = featurizer.memory.means_before
    assert np.array_equal(means(changed)[~odd], means(without)) and np.isfinite(means(changed)).all()
    assert traits.columns and np.array_equal(traits.of(changed)[others], traits.of(without))


def test_sampling_remembers_given_and_drawn_steps_as_training_does(monkeypatch):
    model, seen = toy_cohort.model(memory=DECAYS), []
    original = model.draw_steps
    monkeypatch.setattr(model, "draw_steps", lambda *given: seen.append(given[1]) or original(*given))
    data = continue_episodes(model, None, cohort(20), Seeded(0))
    means, times = model.featurizer.memory.means_before(data), row_steps(data)
    assert len({int(time) for history in seen for time in history.time}) > 1
    for history in seen:
        for time, shown in zip(history.time.tolist(), history.means.numpy(), strict=True):
            assert np.abs(means[times == time] - shown).max(1).min() < 0.01


@pytest.mark.slow
def test_the_world_model_of_few_learners_has_their_habits_and_their_memory():
    table, config = make_learners(800, 30), make_config("trajectory")
    data = privorl.load(table, ROOT / "configs/schemas/learners.toml")
    curator, rng = toy.curator(data, "person", 0.8, count=800), np.random.default_rng(0)
    encoding = complete_encoding(curator, config)
    world = fit_parts(Pool(curator, "world-model"), encoding, config, WorldSettings(rows=12_000), rng)
    drawn = privorl.load(rollouts(world, 1500, rng))
    assert drawn.observations.shape[1] == data.observations.shape[1]
    found, real = (PANELS["learners"].answers(rows) for rows in (drawn.to_dataframe(), table))
    # So few rows show only a part of this. A model with no memory has none of it.
    two_back = "Weight of the reward two trials back"
    assert found.pop(two_back) > 0.4 * real.pop(two_back)
    assert found == pytest.approx(real, rel=0.3)


@pytest.mark.parametrize("limit", [None, 12])
def test_a_tables_lengths_keep_a_heavy_tail_and_gain_none(limit):
    lengths = np.ceil(2 * np.random.default_rng(0).pareto(2, 20_000)).clip(1, limit or 500).astype(int)
    table = pd.DataFrame({"id": np.repeat(np.arange(len(lengths)), lengths), "paid": 1.0})
    data = privorl.load(table, {"person": "id", "reward": "paid"})
    pool = Pool(toy.curator(data, "person", 8, count=len(data)), "lengths")
    chances = np.sum(estimate_lengths(pool, True, data.layout)["lengths"], 1)
    assert chances @ np.arange(1, len(chances) + 1) == pytest.approx(lengths.mean(), rel=0.06)
    far = 12 if limit else int(np.quantile(lengths, 0.998))
    assert chances[far:].sum() == pytest.approx(np.mean(lengths > far), rel=0.6)


def test_calibration_sees_habits_and_memory_that_means_and_single_changes_miss():
    terms = tuple(Term(column=n, kind="number") for n in (1, 0))
    eye = ((1.0, 0.0), (0.0, 1.0))
    plain = Basis(
        episodic=True, terms=terms, moving=2, keys=(0, 1), marginals=(), totals=(), between=eye, within=eye
    )
    # Both begin and end alike and switch four times, but after runs of other lengths.
    table = pd.DataFrame({"id": np.arange(20) // 10, "arm": map(int, "0011001100" + "0100011100"), "won": 1})
    data = privorl.load(table, {"person": "id", "reward": "won", "actions": {"arm": {}}})
    np.testing.assert_allclose(*statistics(plain, data), atol=1e-5)
    assert not np.allclose(*statistics(plain.model_copy(update={"repeats": (0.5, 0.5)}), data), atol=0.1)
