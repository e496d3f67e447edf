"""What only transitions have: chains, and rare steps that curiosity keeps through DP-SGD."""

from dataclasses import replace

import numpy as np
import pytest
import toy
import toy_cohort

import privorl
from privorl.config import make_config
from privorl.method.budget import check_tuning, sized
from privorl.method.mechanism import Context, Problem
from privorl.method.pretraining import Teacher
from privorl.method.tables.chains import choose_chains
from privorl.method.training import finetune
from privorl.model.critic import TableCritic
from privorl.model.fragments import FragmentDataset
from privorl.model.generator import Featurizer, Generator
from privorl.model.random import Seeded
from privorl.model.tables import Grid, Table, voters
from privorl.privacy.plan import Budget
from privorl.rules import parse_rule
from privorl.sampling.output import sample


def model_with(chain, ends=False, span=None):
    """A new network, in which x is a random walk."""
    x = toy.ENCODING.scales[0].model_copy(update={"span": span, "sticky": False})
    encoding = toy.ENCODING.model_copy(update={"chain": chain, "scales": (x, *toy.ENCODING.scales[1:])})
    model = Generator(Featurizer(encoding, make_config("transition", toy.TINY | {"effort": 10}, 100)))
    model.step.offsets[0, 1:3] = -100
    model.step.offsets[0, 1] = -1 if ends else -100
    return model


def successors(data):
    """For each transition that another one starts from, that other one."""
    places = {state.tobytes(): n for n, state in enumerate(data.observations)}
    found = ((n, places.get(state.tobytes())) for n, state in enumerate(data.next_observations))
    return {n: later for n, later in found if later is not None}


@pytest.mark.parametrize(
    ("chain", "count", "links"), [(1, 400, 0), (4, 2000, 1500), (16, 600, 344), (4, 1, 0)]
)
def test_each_transition_of_a_chain_starts_where_the_last_one_led(chain, count, links):
    data = sample(model_with(chain), None, count, Seeded(0)).episodes
    following = successors(data)
    assert len(data) == data.steps == count and len(following) == len(set(following.values())) == links


def test_the_rows_of_chains_come_in_no_order():
    following = successors(sample(model_with(4), None, 2000, Seeded(0)).episodes)
    assert np.mean([n < later for n, later in following.items()]) == pytest.approx(0.5, abs=0.05)


def test_a_chain_stops_at_a_termination_a_span_and_the_critic():
    fence = Table(columns=[0], knots=[[-9, 9]], shares=[0.5, 0.5], noise=0, fence=(-0.5, 9))
    model = model_with(8, ends=True, span=(-9, 0.5))
    data = sample(model, TableCritic([fence]), 2000, Seeded(0)).episodes
    continued, after = list(successors(data)), data.next_observations[:, 0]
    assert len(data) == 2000 and len(continued) > 500
    assert data.terminated.any() and not data.terminated[continued].any()
    assert after.max() > 0.5 >= after[continued].max()
    assert data.observations[:, 0].min() >= -0.5


def test_a_subgroup_is_drawn_without_chains():
    where = parse_rule("x > 0", toy.LAYOUT)
    data = sample(model_with(8), None, 300, Seeded(0), where).episodes
    assert len(data) == 300 and not successors(data)


@pytest.mark.parametrize("chain", [1, 16])
def test_rows_that_a_rule_drops_are_replaced_beside_a_critic(chain):
    model = toy_cohort.model("transition", {"rules": ["year < 76"]}, {"effort": 5}, chain=chain)
    fence = Table(columns=[0], knots=[[-9, 9]], shares=[0.5, 0.5], noise=0, fence=(-1e9, 1e9))
    rows = toy_cohort.drawn(model, 600, TableCritic([fence]))
    assert len(rows) == 600 and (rows.year < 76).all()


@pytest.mark.parametrize("chain", [1, 16])
def test_the_card_says_whether_transitions_are_independent(chain, tmp_path):
    toy_cohort.release(tmp_path / "run", "transition", chain=chain)
    card = (tmp_path / "run/release/README.md").read_text(encoding="utf-8")
    assert ("independent transitions" in card, "Up to 16 were drawn" in card) == (chain == 1, chain == 16)
    assert privorl.verify(tmp_path / "run").ok


def tables_of(data, columns=(0, 1, 2)):
    grids = [Grid(columns=[place], knots=[np.linspace(-6, 6, 13).tolist()]) for place in columns]
    votes = (grid.votes(*voters(data, False)).sum(0) for grid in grids)
    return [Table(**dict(g), shares=own / own.sum(), noise=0) for g, own in zip(grids, votes, strict=True)]


@pytest.mark.parametrize(
    ("real_chain", "columns", "chosen"), [(16, (0, 1, 2), 16), (1, (0, 1, 2), 1), (16, (0, 1), 1)]
)
def test_chains_are_kept_only_where_tables_of_every_column_show_no_drift(real_chain, columns, chosen):
    real, model = sample(model_with(real_chain), None, 20_000, Seeded(1)).episodes, model_with(1)
    found = choose_chains(toy.context(model), model, tables_of(real, columns))
    assert found.featurizer.encoding.chain == chosen


def test_chains_that_change_how_often_steps_terminate_are_not_kept(monkeypatch):
    draw_steps = Generator.draw_steps

    def ending_far_out(self, state, *others):
        values, classes = draw_steps(self, state, *others)
        classes[:, 0, 0] = state[:, 0].abs() > 1
        return values, classes

    monkeypatch.setattr(Generator, "draw_steps", ending_far_out)
    real, model = sample(model_with(16), None, 20_000, Seeded(1)).episodes, model_with(1)
    assert choose_chains(toy.context(model), model, tables_of(real)).featurizer.encoding.chain == 1


def test_a_chain_too_long_to_store_is_refused_before_the_charge():
    with pytest.raises(privorl.InputError, match="chain must be at most 256"):
        check_tuning(make_config("transition", {"tuning": {"tables": {"chain": 257}}}))


@pytest.mark.slow
@pytest.mark.usefixtures("seeded_noise")
@pytest.mark.parametrize("rate", [0, 0.2])
def test_curiosity_keeps_the_teachers_rare_states_through_fine_tuning(rate):
    real, rare = toy.walks(2000, lengths=1), toy.walks(500, 1, lengths=1)
    rare = replace(rare, observations=rare.observations + np.array([6, 0, 0], np.float32))
    config = make_config("transition", toy.TINY | {"finetuning_curiosity": rate, "sampler_steps": 8})
    model = Generator(Featurizer(toy.ENCODING, config))
    usual, excursions = (FragmentDataset(data, model.featurizer) for data in (real, rare))
    curator = toy.curator(real, "transition", 0.01, rate=0.05, count=len(real), steps=200)
    tuned = finetune(Context(curator, config, Seeded(0)), model, Teacher(usual, False, False, excursions))
    far = (sample(tuned, None, 2000, Seeded(0)).episodes.observations[:, 0] > 4).mean()
    assert 0.02 < far < rate * 1.5 if rate else far < 0.005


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
