"""What only transitions have: rejection of single rows, and rare steps that are kept through DP-SGD."""

from dataclasses import replace

import numpy as np
import pytest
import toy
import toy_cohort

from privorl.config import make_config
from privorl.method.curiosity import Curiosity
from privorl.method.mechanism import Context
from privorl.method.pretraining import Teacher
from privorl.method.training import finetune
from privorl.model.critic import TableCritic
from privorl.model.fragments import FragmentDataset
from privorl.model.generator import Featurizer, Generator
from privorl.model.random import Seeded
from privorl.model.tables import Table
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
    ("settings", "with_excursions", "rows"),
    [
        ({}, True, {3}),
        ({}, False, set()),
        ({"curiosity": 0}, True, set()),
        ({"finetuning_curiosity": 0}, True, set()),
        ({"finetuning_curiosity": 0.2}, False, {25}),
    ],
)
def test_only_excursions_join_a_batch_of_a_hundred_unasked(settings, with_excursions, rows, monkeypatch):
    asked, batch = set(), Curiosity.batch
    monkeypatch.setattr(Curiosity, "batch", lambda *given: asked.add(given[2]) or batch(*given))
    tuned(settings, with_excursions, steps=2)
    assert asked == rows
