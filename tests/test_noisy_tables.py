"""Noisy tables: their sums and grids against oracles, and what they teach about a wall and a peak."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch
import toy
from hypothesis import example, given, settings
from hypothesis import strategies as st
from plane import PLANE, backwards, in_wall, on_the_plane
from scipy import sparse
from scipy.interpolate import RegularGridInterpolator

from privorl.config import make_config
from privorl.data.episodes import UNLISTED, Episodes, concatenate
from privorl.data.layout import Layout, numbers
from privorl.method.encoding.measure import complete_encoding
from privorl.method.mechanism import Context
from privorl.method.tables.match import refitted
from privorl.method.tables.measure import measure_tables
from privorl.method.warm_start import fit_world, matched_rollouts, world_rollouts
from privorl.method.world.rollouts import rollouts
from privorl.model.critic import TableCritic
from privorl.model.random import Seeded
from privorl.model.tables import Grid, voters
from privorl.privacy.sums import Cells
from privorl.privacy.units import Units

pytestmark = pytest.mark.usefixtures("seeded_noise")
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)
LINE = Layout(observations=numbers("at", 1), actions=numbers("push", 1, -1, 1))


def total(vectors, owners, clip):
    query = Cells(lambda *_: (np.arange(len(owners)), sparse.csr_array(vectors)), clip)
    return query.clipped_sums(None, owners)[0]


@seeded
@given(st.integers(0, 10**6), st.floats(0.01, 100))
def test_cells_are_the_sum_of_each_units_clipped_vector(seed, clip):
    rng, data = np.random.default_rng(seed), toy.walks(9, seed)
    # In any order, and some twice.
    rows = rng.integers(data.steps, size=rng.integers(40))
    vectors = rng.normal(size=(len(rows), 7)) * (rng.random((len(rows), 7)) < 0.4)
    of = np.repeat(np.arange(9), data.lengths)[rows]
    each = [vectors[of == unit].sum(0) for unit in range(9)]
    expected = sum(vector / max(1, np.linalg.norm(vector) / clip) for vector in each)
    (found,) = Cells(lambda *_: (rows, sparse.csr_array(vectors)), clip).exact(Units(data, "trajectory"))
    np.testing.assert_allclose(found, expected, atol=1e-6)


@settings(seeded, max_examples=300)
@given(
    st.lists(st.tuples(st.floats(), st.floats(), st.floats()), min_size=1, max_size=4),
    st.booleans(),
    st.floats() | st.sampled_from([1e-200, 1e-20, 1.0]),
)
@example([(math.nan, math.inf, -math.inf)], False, 1.0)
@example([(1e308, 1e308, 1e19)] * 2, True, 1.0)
@example([(1e-170, 1e-170, 0.0)], False, 0.0)
@example([(1e308, 1.0, 1.0)], False, 1e-200)
def test_a_unit_moves_cells_by_at_most_the_sensitivity_whatever_it_holds(rows, cancelling, clip):
    own = np.vstack([rows, -np.array(rows)] if cancelling else rows)
    sensitivity = Cells(None, clip).sensitivity
    alone = total(own, np.zeros(len(own), int), clip)
    assert sensitivity > 0 and sum(Fraction(x) ** 2 for x in alone) <= Fraction(sensitivity) ** 2

    others = np.full((2, 3), sensitivity / 10)
    together = total(np.vstack([others[:1], own, others[1:]]), np.r_[0, [1] * len(own), 2], clip)
    np.testing.assert_allclose(together - alone, others.sum(0), rtol=1e-6)


@seeded
@given(st.integers(0, 10**6), st.lists(st.integers(2, 6), min_size=1, max_size=3))
def test_a_grid_interpolates_as_scipy_does_and_holds_its_last_values(seed, sizes):
    rng = np.random.default_rng(seed)
    knots, columns = [np.sort(rng.normal(size=n)) for n in sizes], rng.permutation(4)[: len(sizes)]
    grid = Grid(columns=columns.tolist(), knots=[axis.tolist() for axis in knots])
    values, rows = rng.normal(size=(*sizes, 2)), rng.normal(size=(50, 4))
    rows[0], rows[1], rows[2, columns] = np.inf, -np.inf, [axis[1] for axis in knots]
    inside = rows[:, columns].clip([axis[0] for axis in knots], [axis[-1] for axis in knots])
    expected = RegularGridInterpolator(knots, values)(inside)
    rows[3, columns[0]], expected[3] = np.nan, 0
    np.testing.assert_allclose(grid.read(values.reshape(-1, 2), rows), expected, atol=1e-9)
    np.testing.assert_allclose(grid.spread(rows) @ values.reshape(-1, 2), expected, atol=1e-9)


def test_an_episodes_votes_are_the_roots_of_its_shares_of_time():
    rows = np.array([[0.0], [0], [0], [2], [0.5], [np.nan]])
    votes = Grid(columns=[0], knots=[[0, 1, 2]]).votes(rows, np.array([4, 1, 1])).toarray()
    np.testing.assert_allclose(votes**2, [[0.75, 0, 0.25], [0.5, 0.5, 0], [0, 0, 0]])


def walks_around_a_wall(count=3000, length=12):
    rng = np.random.default_rng(0)
    starts, push = rng.uniform(-1, 1, (2 * count, 2)), rng.uniform(-1, 1, (count, length, 2))
    path = [starts[~in_wall(starts)][:count]]
    for step in range(length):
        moved = (path[-1] + 0.15 * push[:, step]).clip(-1, 1)
        path.append(np.where(in_wall(moved)[:, None], path[-1], moved))
    return on_the_plane(np.stack(path, 1), push)


def test_a_withheld_category_has_no_vote():
    data = toy.walks(1, lengths=4)
    data.observations[:, 2] = [UNLISTED, UNLISTED, 1, 1]
    grid = Grid(columns=(2,), knots=[[0, 1, 2]])
    np.testing.assert_array_equal(grid.votes(*voters(data, False)).sum(0), [0, 2, 0])


@pytest.mark.slow
@pytest.mark.parametrize("level", ["trajectory", "transition"])
def test_tables_find_a_peak_of_reward_and_keep_rollouts_out_of_a_wall(level, monkeypatch):
    data, rng = walks_around_a_wall(), np.random.default_rng(0)
    curator = toy.curator(data, level, 1.0, count=len(data) if level == "trajectory" else data.steps)
    config = make_config(level, {"tuning": {"world-model": {"rows": 15_000, "imitation": 0}}})
    run, encoding = Context(curator, config, Seeded(0)), complete_encoding(curator, config)
    world = fit_world(run, encoding)()
    plain = rollouts(world, 1000 if level == "trajectory" else 12_000, rng)

    mean, steps = world.reward.numbers.mean, world.blank(data.observations)
    steps.action, steps.after, steps.terminated = (
        data.actions,
        data.next_observations,
        0 * data.actions[:, :1],
    )

    def unexplained():
        return (world.reward.draw(steps, rng)[:, 0] - data.rewards).std() / data.rewards.std()

    assert unexplained() < 0.55
    assert world.reward.draw(steps, rng)[data.rewards > 0.9].mean() > 0.5
    # The reward follows the state after the step, whose numbers are inputs 5 and 6.
    assert mean.table.axes[5:7].sum() > 0.9 * mean.table.axes.sum()
    with_table, world.reward.numbers = (
        world.reward.numbers,
        replace(world.reward.numbers, mean=replace(mean, table=None)),
    )
    assert unexplained() > 0.6
    world.reward.numbers = with_table

    tables = measure_tables(run, encoding, lambda: plain)
    assert tables[-1].columns == (0, 1)
    usual, rare, walls = matched_rollouts(world, tables, config, len(plain))
    assert walls and in_wall(plain.observations, 0.05).mean() > 0.1
    assert in_wall(usual.observations, 0.05).mean() < 0.01 and in_wall(rare.observations, 0.05).mean() < 0.02
    # The passage around the wall stays open.
    passing = [
        ((abs(x[:, 0]) < 0.25) & (x[:, 1] > 0.4)).mean() for x in (usual.observations, data.observations)
    ]
    assert passing[0] > 0.5 * passing[1]

    # Chances that do harm are left out.
    monkeypatch.setattr("privorl.method.warm_start.refitted", backwards)
    kept = matched_rollouts(world, tables, config, len(plain))[0]
    assert in_wall(kept.observations).mean() == pytest.approx(in_wall(plain.observations).mean(), abs=0.04)


def walks_on_a_line(gap):
    """Either on both sides of a gap around zero, or from the middle to an exit at each end."""
    rng, episodes = np.random.default_rng(0), []
    for _ in range(1500):
        path = [rng.choice([-1, 1]) * rng.uniform(0.6, 0.9) if gap else rng.uniform(-0.2, 0.2)]
        pushes = rng.uniform(-1, 1, 20)
        for push in pushes:
            inside = np.sign(path[0]) * np.clip(abs(path[-1] + 0.1 * push), 0.5, 1)
            path.append(inside if gap else path[-1] + 0.25 * push)
            if abs(path[-1]) > 1:
                break
        path, pushes = np.array(path)[:, None], pushes[: len(path) - 1, None]
        ends = [len(pushes)], [abs(path[-1, 0]) > 1], [True]
        episodes.append(Episodes(LINE, path[:-1], pushes, pushes[:, 0], path[1:], *map(np.array, ends)))
    return concatenate(episodes)


@pytest.mark.slow
@pytest.mark.parametrize("gap", [True, False])
def test_a_gap_in_one_column_is_a_wall_and_its_ends_are_not(gap):
    data = walks_on_a_line(gap)
    curator = toy.curator(data, "trajectory", 1.0, count=len(data))
    config = make_config("trajectory", {"steps": 300, "tuning": {"world-model": {"rows": 5000}}})
    run, encoding = Context(curator, config, Seeded(0)), complete_encoding(curator, config)
    world = fit_world(run, encoding)()
    tables = measure_tables(run, encoding, lambda: rollouts(world, 300, np.random.default_rng(0)))
    usual, rare, walls = matched_rollouts(world, tables, config, 500)
    assert world.is_controlled and walls == gap and len(rare) > 100
    assert ((abs(usual.observations) < 0.35).mean() < 0.02) == gap


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tuning", "kept"), [({}, True), ({"imitation": 0}, False), ({"precise": 1e-6}, False)]
)
def test_mishaps_are_true_only_with_a_steered_policy_and_precise_dynamics(tuning, kept):
    data = walks_on_a_line(gap=False)
    curator = toy.curator(data, "trajectory", 1.0, count=len(data))
    config = make_config("trajectory", {"steps": 300, "tuning": {"world-model": {"rows": 2000, **tuning}}})
    run, encoding = Context(curator, config, Seeded(0)), complete_encoding(curator, config)
    tables = measure_tables(run, encoding, lambda: data)
    assert world_rollouts(run, fit_world(run, encoding), encoding, tables).has_true_mishaps == kept


def test_ample_signal_buys_a_triple_that_ties_a_speed_to_its_place():
    rng, layout = (
        np.random.default_rng(0),
        Layout(observations=numbers("at", 3, -1, 1), actions=PLANE.actions),
    )

    def steps(states):
        push, no = rng.uniform(-1, 1, (len(states), 2)), np.zeros(len(states), bool)
        return Episodes(layout, states, push, push[:, 0], states, np.ones(len(states), int), no, ~no)

    def agree(states):
        return states.prod(1) > 0

    # Every pair of these columns is uniform, so only a triple can tell the two apart.
    anywhere = steps(rng.uniform(-1, 1, (60_000, 3)))
    real = steps(anywhere.observations[agree(anywhere.observations)])

    def tables_at(noise, critic=1, **tuned):
        curator = toy.curator(real, "transition", noise, count=real.steps)
        config = make_config(
            "transition", {"critic": critic, "tuning": {"tables": {"triple_knots": 10, **tuned}}}
        )
        run = Context(curator, config, Seeded(0))
        return measure_tables(run, complete_encoding(curator, config), lambda: anywhere), config

    assert max(len(table.columns) for table in tables_at(5.0)[0]) == 2
    tables, config = tables_at(0.2)
    assert sorted(tables[-1].columns) == [0, 1, 2]
    critic = TableCritic(refitted(tables, anywhere, config, True))
    chances = critic.ratio(torch.from_numpy(anywhere.observations)).numpy()
    assert np.average(agree(anywhere.observations), weights=chances) > 0.7

    # No setting starves the pair of budget.
    for given_settings in ({"critic": 1e8}, {"critic": 1e-160}, {"fineness": 1e9}):
        pair = tables_at(0.2, **given_settings)[0][-2]
        assert len(pair.columns) == 2 and pair.noise < 3 * tables[-2].noise
