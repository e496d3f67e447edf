import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import toy
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from privorl.config import Config
from privorl.data.layout import Column
from privorl.errors import InputError
from privorl.models.discriminator import Critic
from privorl.privacy import census, statistics, units
from privorl.privacy.census import Budget, take_census
from privorl.privacy.plan import Gaussian, Plan
from privorl.privacy.statistics import Table, exact_tables, noisy_tables
from privorl.privacy.units import Units, unit_of

CHANCE = 1e-7


def check_every_statistic(level, unit, extra, place=3):
    """Asks the neighbour each question that the curator asks of the data, and gives the largest move."""
    base, larger = toy.neighbours(unit, extra, place, count=60)
    moves = {}

    def both(own, tabulate, mechanism):
        tables = exact_tables(own, tabulate)
        others = exact_tables(Units(larger, unit), tabulate)
        assert [len(table) for table in tables] == [len(table) for table in others]
        moves[mechanism.name] = np.array([np.abs(a - b).sum() for a, b in zip(tables, others, strict=True)])
        return statistics.Noisy(tables, 0.01)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("privorl.privacy.curator.noisy_tables", both)
        holder, critic = toy.curator(base, level, unit, count=60), toy.network(Critic, level)
        critic.set_edges(torch.from_numpy(toy.walks(50, 9).observations))
        holder.estimate_encoding()
        holder.measure_shares(critic.vocabulary)
        holder.measure_critic(critic)
    assert len(moves) >= 6
    for name, move in moves.items():
        assert (move <= 1 + 1e-9).all(), name
    return max(move.max() for move in moves.values())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    kinds=st.sampled_from(toy.KINDS),
    value=st.sampled_from([None, math.nan, math.inf, -math.inf, 1e30, -3e38, 0.0]) | st.floats(width=32),
    length=st.integers(1, 300),
    episodes=st.integers(1, 30),
    place=st.integers(1, 29),
)
def test_one_unit_moves_each_table_of_each_statistic_by_at_most_one(kinds, value, length, episodes, place):
    level, unit = kinds
    extra = toy.walks(episodes if unit == "person" else 1, 1, 1 if unit == "transition" else length)
    check_every_statistic(level, unit, extra if value is None else toy.filled(extra, value), place)


def test_a_million_steps_weigh_one():
    assert check_every_statistic("trajectory", "person", toy.walks(100, 1, 10_000)) == pytest.approx(1)


@pytest.mark.parametrize(("level", "unit"), toy.KINDS)
def test_chunks_never_split_a_unit(level, unit, monkeypatch):
    monkeypatch.setattr(units, "CHUNK_CELLS", 100)
    extra = toy.walks(9 if unit == "person" else 1, 1, 1 if unit == "transition" else 70)
    assert check_every_statistic(level, unit, extra) == pytest.approx(1)


def test_no_row_changes_another_rows_critic_bin():
    # Discrete states tie with the edges, and a product rounds a row by its place in the batch.
    critic = toy.network(Critic, "transition")
    kinds = torch.from_numpy(toy.walks(12, lengths=1).observations)
    states = kinds[np.random.default_rng(0).integers(12, size=20_003)]
    critic.set_edges(states)
    for removed in range(1, 9):
        assert torch.equal(critic.bins(states[removed:]), critic.bins(states)[removed:])


def test_noise_follows_the_sensitivity_of_all_tables_together():
    def tabulate(chunk, _):
        return [Table(4000, np.zeros(chunk.steps, np.int64))] * 9

    data = Units(toy.walks(10), "trajectory")
    noisy = noisy_tables(data, tabulate, Gaussian(name="any", noise_multiplier=2))
    noise = np.array(noisy.tables) - exact_tables(data, tabulate)
    assert noisy.deviation == 6
    assert stats.kstest(noise.ravel() / 6, "norm").pvalue > CHANCE
    assert abs(np.corrcoef(noise) - np.eye(9)).max() < 0.11


def test_the_curator_runs_each_mechanism_once():
    holder, critic = toy.curator(toy.walks(20), "trajectory", "trajectory"), toy.network(Critic, "trajectory")
    for ask in (holder.estimate_encoding, lambda: holder.critic_trainer(critic, torch.ones(1, 3))):
        ask()
        with pytest.raises(ValueError, match="one run"):
            ask()


def test_the_count_has_the_laplace_noise_of_its_epsilon():
    (step,) = census.fixed_steps(toy.LAYOUT, Budget(unit="person", epsilon=1, delta=1e-6))
    noise = np.array([census._noisy_count(500, step) - 500 for _ in range(1000)])
    assert abs(noise).mean() == pytest.approx(1 / math.sinh(step.epsilon), rel=0.2)


def chosen_rooms(values, codes, people=None, monkeypatch=None):
    data = toy.walks(len(codes), lengths=1)
    data.observations[:, 2] = codes
    room = Column(name="room", kind="category", values=values, declared=False, missing=True)
    layout = toy.LAYOUT.model_copy(update={"observations": (*toy.LAYOUT.observations[:2], room)})
    data = replace(data, layout=layout, people=people)
    budget = Budget(unit=unit_of(data, "transition"), epsilon=100, delta=1e-8)
    plan = Plan(unit=budget.unit, epsilon=100, delta=1e-8, mechanisms=())
    monkeypatch.setattr(census, "make_plan", lambda *_: plan)
    found = take_census(Units(data, budget.unit), budget, Config(level="transition"))
    return found.layout.observations[2].values, found.warnings


def test_a_category_that_one_person_repeats_is_never_chosen(monkeypatch):
    codes, people = np.repeat([0, 1], [5000, 500]), np.append(np.zeros(5000, int), np.arange(1, 501))
    assert chosen_rooms(("secret", "common"), codes, people, monkeypatch)[0] == ("common",)


def test_chosen_categories_show_neither_the_readers_order_nor_its_spelling(monkeypatch):
    values, _ = chosen_rooms(
        ("b", 7, "a", -0.0), np.repeat(range(4), [900, 500, 700, 600]), None, monkeypatch
    )
    assert repr(values) == "(0, 7, 'a', 'b')"


def test_a_column_with_no_common_value_is_emptied_with_a_warning(monkeypatch):
    for codes in (np.arange(300), np.full(300, np.nan)):
        values, warnings = chosen_rooms(tuple(range(300)), codes, None, monkeypatch)
        assert not values and any('"room"' in warning for warning in warnings)


def test_people_whose_episodes_lie_apart_are_refused():
    with pytest.raises(InputError, match="Sort the episodes by person"):
        unit_of(replace(toy.walks(3), people=np.array([0, 1, 0])), "trajectory")
