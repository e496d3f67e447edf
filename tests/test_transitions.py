"""What only transitions have: rejection of single rows, and rare steps that are kept through DP-SGD."""

import json
from dataclasses import replace

import numpy as np
import pytest
import toy
import toy_cohort

import privorl
from privorl.config import make_config
from privorl.method.budget import sized
from privorl.method.curiosity import Curiosity
from privorl.method.mechanism import Context, Problem
from privorl.method.pretraining import Teacher
from privorl.method.training import finetune
from privorl.model.critic import TableCritic
from privorl.model.fragments import FragmentDataset
from privorl.model.generator import Featurizer, Generator
from privorl.model.random import Seeded
from privorl.model.tables import Table
from privorl.privacy.curator import Curator
from privorl.privacy.plan import Budget
from privorl.release.model import ModelCard
from privorl.runtime.records import load_record
from privorl.sampling.output import sample


def test_rows_that_a_rule_drops_are_replaced_beside_a_critic():
    model = toy_cohort.model("transition", {"rules": ["year < 76"]}, {"effort": 5})
    fence = Table(columns=[0], knots=[[-9, 9]], shares=[0.5, 0.5], noise=0, fence=(-1e9, 1e9))
    rows = toy_cohort.drawn(model, 600, TableCritic([fence]))
    assert len(rows) == 600 and (rows.year < 76).all()


def tuned(settings, with_excursions, steps):
    real, rare = toy.walks(2000, lengths=1), toy.walks(500, 1, lengths=1)
    rare = replace(rare, observations=rare.observations + np.array([6, 0, 0], np.float32))
    config = make_config("transition", toy.TINY | {"sampler_steps": 8} | settings)
    config = config.model_copy(update={"finetuning_curiosity": 0.03} | settings)
    model = Generator(Featurizer(toy.ENCODING, config))
    usual, excursions = (FragmentDataset(data, model.featurizer) for data in (real, rare))
    curator = toy.curator(real, "transition", 0.01, rate=0.05, count=len(real), steps=steps)
    teacher = Teacher(usual, False, False, excursions if with_excursions else None)
    return finetune(Context(curator, config, Seeded(0)), model, teacher)


@pytest.mark.slow
@pytest.mark.usefixtures("seeded_noise")
@pytest.mark.parametrize("rate", [0, 0.2])
def test_curiosity_keeps_the_teachers_rare_states_through_fine_tuning(rate):
    model = tuned({"finetuning_curiosity": rate}, with_excursions=True, steps=200)
    far = (sample(model, None, 2000, Seeded(0)).episodes.observations[:, 0] > 4).mean()
    assert 0.02 < far < rate * 1.5 if rate else far < 0.005


@pytest.mark.parametrize(
    ("given", "with_excursions", "rate", "rows"),
    [({}, True, 0.03, {3}), ({}, False, 0, set()), ({"finetuning_curiosity": 0.2}, False, 0.2, {25})],
)
def test_only_excursions_join_a_batch_of_a_hundred_unasked(given, with_excursions, rate, rows, monkeypatch):
    asked, batch = set(), Curiosity.batch
    monkeypatch.setattr(Curiosity, "batch", lambda *passed: asked.add(passed[2]) or batch(*passed))
    model = tuned(given, with_excursions, steps=2)
    assert asked == rows and model.featurizer.config.finetuning_curiosity == rate


@pytest.mark.slow
def test_a_release_gives_the_curiosity_that_ran_and_keeps_strays(tmp_path):
    # No dynamics count as precise, so there are no excursions to use.
    settings = toy.TINY | {"warm_start": 1, "steps": 10, "tuning": {"world-model": {"precise": 0}}}
    privorl.synthesize(toy.walks(2000, lengths=1), level="transition", eps=10, out=tmp_path, config=settings)
    label = json.loads((tmp_path / "release" / "privacy.json").read_text(encoding="utf-8"))
    assert {"world-model", "tables"} <= set(label["purposes"])
    assert label["settings"]["finetuning_curiosity"] == 0
    assert load_record(tmp_path / "release" / "model.json", ModelCard).encoding.keeps_strays


@pytest.mark.parametrize(
    ("level", "given", "rate"),
    [
        ("transition", {}, 0.03),
        ("transition", {"finetuning_curiosity": 0}, 0),
        ("transition", {"curiosity": 0}, 0),
        ("transition", {"critic": 0}, 0),
        ("transition", {"warm_start": 0}, 0),
        ("trajectory", {}, 0),
    ],
)
def test_fine_tuning_is_curious_by_default_with_a_world_model_and_tables(level, given, rate):
    budget = Budget(unit=level, epsilon=10, delta=1e-8)
    problem = Problem(100_000, toy.LAYOUT, budget, make_config(level, given), 0)
    assert sized(problem).finetuning_curiosity == rate


@pytest.mark.parametrize(
    ("given", "with_excursions", "quantile"),
    [
        ({}, True, 0.5),
        ({"clip_quantile": 0.8}, True, 0.8),
        ({"finetuning_curiosity": 0}, True, 0.97),
        ({}, False, 0.97),
        ({"finetuning_curiosity": 0.2}, False, 0.97),
    ],
)
def test_few_transitions_are_clipped_unless_excursions_supply_the_rare_ones(
    given, with_excursions, quantile, monkeypatch
):
    asked, train = [], Curator.train
    monkeypatch.setattr(Curator, "train", lambda *passed: asked.append(passed[3]) or train(*passed))
    model = tuned(given, with_excursions, steps=2)
    assert asked[0].clip_quantile == model.featurizer.config.clip_quantile == quantile
