"""The world model against systems whose equations are known. The noise is seeded."""

import numpy as np
import pytest
import toy
from hypothesis import given, settings
from hypothesis import strategies as st

import privorl
from privorl.config import make_config
from privorl.data.episodes import Episodes
from privorl.data.layout import Column, Layout, numbers
from privorl.data.rows import TERMINATES
from privorl.method import budget as budgets
from privorl.method.budget import allocate
from privorl.method.encoding.measure import estimate_encoding
from privorl.method.mechanism import Problem
from privorl.method.pool import Pool
from privorl.method.world.fit import WorldSettings, fit_parts
from privorl.method.world.rollouts import rollouts
from privorl.model.generator import Featurizer, Generator
from privorl.model.random import Seeded
from privorl.privacy.plan import Budget
from privorl.sampling.output import sample
from privorl.sampling.pilot import draw_pilot
from privorl.sampling.returns import match_returns

pytestmark = pytest.mark.usefixtures("seeded_noise")
LAYOUT = Layout(observations=numbers("state", 3), actions=numbers("push", 1, -1, 1))
BUDGET = Budget(unit="trajectory", epsilon=10, delta=1e-6)


def sized(*problem):
    return budgets.sized(Problem(*problem))


def fitted_world(curator, rng):
    config = make_config(curator.plan.unit)
    return fit_parts(Pool(curator, "world-model"), estimate_encoding(curator), config, WorldSettings(), rng)


def turned(state, push):
    """A wheel with friction, seen as the cosine and sine of its angle and its speed."""
    speed = 0.9 * state[..., 2] + push[..., 0]
    angle = np.arctan2(state[..., 1], state[..., 0]) + 0.05 * speed
    return np.stack([np.cos(angle), np.sin(angle), speed], -1)


def wheels(count=600, length=20, wobble=0.0):
    rng = np.random.default_rng(0)
    angle, push = rng.uniform(-np.pi, np.pi, count), rng.uniform(-1, 1, (count, length, 1))
    states = [np.stack([np.cos(angle), np.sin(angle), rng.normal(size=count)], -1)]
    for step in range(length):
        states.append(turned(states[-1], push[:, step]))
    path = np.stack(states, 1) * rng.uniform(1 - wobble, 1 + wobble, (count, 1, 1))
    before, after, no = path[:, :-1].reshape(-1, 3), path[:, 1:].reshape(-1, 3), np.zeros(count, bool)
    return Episodes(LAYOUT, before, push.reshape(-1, 1), after[:, 0], after, np.full(count, length), no, ~no)


def step_error(data):
    error = turned(data.observations, data.actions) - data.next_observations
    return np.median(np.abs(error) / (data.next_observations - data.observations).std(0))


def test_a_law_is_found_and_a_thick_ring_is_none():
    (law,) = estimate_encoding(toy.curator(wheels(), "trajectory", 2, count=600)).laws
    square = np.array(law.square) / np.square(law.sizes)
    np.testing.assert_allclose(square / -law.constant, [1, 1, 0], atol=0.01)
    assert not estimate_encoding(toy.curator(wheels(wobble=0.1), "trajectory", 2, count=600)).laws


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["trajectory", "transition"])
def test_the_world_model_learns_dynamics_and_rewards_within_its_budget(unit):
    data, episodic, rng = wheels(), unit == "trajectory", np.random.default_rng(0)
    curator = toy.curator(data, unit, 0.8, count=len(data) if episodic else data.steps)
    drawn = rollouts(fitted_world(curator, rng), 500, rng)
    assert step_error(drawn) < 0.1 and np.abs(drawn.rewards - drawn.next_observations[:, 0]).mean() < 0.05
    assert drawn.actions.std() == pytest.approx(3**-0.5, rel=0.2)
    assert np.median(drawn.lengths) == (20 if episodic else 1)
    taken = [share for name, share in curator._spent.shares.values() if name == "world-model"]
    assert 0.8 < sum(taken) <= 1


@pytest.mark.slow
def test_a_release_keeps_the_warm_starts_dynamics_and_laws_through_dp_sgd(tmp_path):
    run = privorl.synthesize(
        wheels(), level="trajectory", eps=10, steps=250, config={"rows": 512}, out=tmp_path
    )
    more = privorl.load(privorl.sample(run, size=50, out=tmp_path / "more"))
    assert step_error(more) < 0.2
    np.testing.assert_allclose(np.hypot(*more.observations[:, :2].T), 1, atol=0.02)
    assert run.public_only(5) is None


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 10**7), st.integers(1, 400), st.floats(0.01, 1000), st.sampled_from([0, 10**6]))
def test_the_shares_of_any_budget_add_up_and_leave_some_for_training(count, width, epsilon, public):
    layout = LAYOUT.model_copy(update={"observations": numbers("state", width)})
    budget = BUDGET.model_copy(update={"epsilon": epsilon})
    shares = {
        a.name: a.share for a in allocate(Problem(count, layout, budget, make_config("trajectory"), public))
    }
    assert sum(shares.values()) == pytest.approx(1) and min(shares.values()) > 0


def test_few_units_give_the_budget_to_the_world_model_and_many_to_dp_sgd():
    few, many = (
        {a.name: a.share for a in allocate(Problem(count, LAYOUT, BUDGET, make_config("trajectory")))}
        for count in (500, 20_000)
    )
    assert few["world-model"] + few["tables"] > 0.6 and few["model"] < 0.1 and many["model"] > 0.7


def test_sizes_follow_the_data_unless_the_owner_chose_them():
    wide, default = (
        LAYOUT.model_copy(update={"observations": numbers("state", 30)}),
        make_config("trajectory"),
    )
    small, large = sized(500, wide, BUDGET, default), sized(10**5, wide, BUDGET, default)
    assert small.steps < default.steps < large.steps and large.width > small.width == default.width
    assert small.steps_for(small.warm_start) == default.steps_for(default.warm_start)
    chosen = make_config("trajectory", {"width": 64}, steps=1200)
    assert sized(500, wide, BUDGET, chosen).steps == 1200 and sized(10**5, wide, BUDGET, chosen).width == 64
    steps, default = BUDGET.model_copy(update={"unit": "transition"}), make_config("transition")
    assert sized(10**5, wide, steps, default).width == 64 < sized(10**6, wide, steps, default).width
    assert sized(10**5, wide, steps, make_config("transition", steps=30)).effort == 1 < default.effort


def test_chosen_episodes_follow_the_returns_and_none_is_repeated():
    draws = (toy.walks(400, seed, lengths=1) for seed in range(3))
    encoding = toy.ENCODING.model_copy(update={"returns": ((0.5, 0.9), (0.2, 0.6, 0.2))})
    returns = match_returns(next(draws), lambda: next(draws), encoding, 2).returns
    assert len(np.unique(returns)) == len(returns) == 400
    np.testing.assert_allclose(np.histogram(returns, [0, 0.5, 0.9, 1])[0] / 400, [0.2, 0.6, 0.2], atol=0.03)


def test_picking_by_returns_keeps_about_half_of_the_mishaps():
    draws = (toy.walks(600, seed, lengths=1) for seed in range(3))
    # Half of the model's returns are below 0.5, where no real one is.
    encoding = toy.ENCODING.model_copy(update={"returns": ((0.5,), (0.0, 1.0)), "returns_pull": 0.5})
    returns = match_returns(next(draws), lambda: next(draws), encoding, 2).returns
    assert np.mean(returns < 0.5) == pytest.approx(0.25 / 1.25, abs=0.03)


def test_a_time_limit_holds_although_no_episode_of_the_pilot_reached_it():
    lengths = [(0.0, 0.0), (0.999, 0.0), (0.0, 0.0), (0.0, 0.0009), (0.0001, 0.0)]
    encoding = toy.ENCODING.model_copy(update={"lengths": tuple(lengths)})
    model = Generator(Featurizer(encoding, make_config("trajectory", toy.TINY)))
    episodes, model = draw_pilot(model, 20, Seeded(0))
    assert episodes.lengths.max() == 2
    # Episodes that outlive their second step, as a few of a larger draw do.
    model.hazard_offsets[1, TERMINATES] = -100
    drawn = sample(model, None, 400, Seeded(1)).episodes
    assert np.mean((drawn.lengths == 4) & ~drawn.terminated) == pytest.approx(0.9, abs=0.06)


def carts(limit, count=1500, length=30, bumper=-1):
    """A drifting cart that fails at random, or past `limit`. Otherwise bumpers stop it at 1 and `bumper`."""
    rng = np.random.default_rng(0)
    push = rng.uniform(-1, 1, (count, length)) + rng.normal(size=(count, 1))
    x = np.pad(0.03 * push.cumsum(1), ((0, 0), (1, 0)))
    x = x if limit else x.clip(bumper, 1)
    ends = (rng.random(push.shape) < 0.03) | (np.abs(x[:, 1:]) > (limit or 2))
    kept = ends.cumsum(1) - ends == 0
    layout = Layout(observations=numbers("x", 1), actions=numbers("push", 1))
    before, action, after = (a[kept][:, None] for a in (x[:, :-1], push, x[:, 1:]))
    return Episodes(
        layout, before, action, 0 * after[:, 0], after, kept.sum(1), ends.any(1), np.ones(count, bool)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "bumper"), [(1.0, -1), (None, -1), (None, -0.86), (None, -0.76)])
def test_a_limit_that_ends_episodes_is_found_and_a_bumper_is_none(limit, bumper):
    data, rng = carts(limit, bumper=bumper), np.random.default_rng(0)
    curator = toy.curator(data, "trajectory", 1.0, count=len(data))
    world = fitted_world(curator, rng)
    assert len(world.exits) == (2 if limit else 0)
    if limit:
        drawn = rollouts(world, 2000, rng)
        assert np.abs(drawn.observations).max() == pytest.approx(limit, abs=0.08)


@pytest.mark.slow
def test_the_pole_and_the_track_end_episodes_and_the_speed_of_a_falling_pole_does_not(samples):
    data = privorl.load(samples / "d3rlpy_v1/cartpole_v1.1.0.h5")
    world = fitted_world(toy.curator(data, "trajectory", 0.8, count=len(data)), np.random.default_rng(0))
    assert {(own.number, own.side) for own in world.exits} == {(0, -1), (0, 1), (2, -1), (2, 1)}


@pytest.mark.slow
def test_with_little_signal_the_reward_holds_for_actions_that_the_data_never_took(samples):
    data, rng = privorl.load(samples / "d3rlpy_v1/pendulum_v1.1.0.h5"), np.random.default_rng(0)
    world = fitted_world(toy.curator(data, "trajectory", 2.5, count=len(data)), rng)
    steps = world.blank(data.observations[data.observations[:, 0] < 0.5])
    steps.action = rng.uniform(-2, 2, (len(steps.time), 1))
    steps.after, steps.terminated = world.expected(steps), np.zeros_like(steps.action)
    cosine, sine, speed = steps.state.T
    true = -(np.arctan2(sine, cosine) ** 2 + 0.1 * speed**2)
    assert np.abs(world.reward.draw(steps, rng)[:, 0] - true).mean() < 0.3 * true.std()


@pytest.mark.slow
def test_a_common_ending_short_of_a_limit_does_not_hide_the_limit():
    data, rng = carts(1.0, count=4000), np.random.default_rng(0)
    # Half of those that first reach 0.75 terminate there.
    crossing = (data.observations[:, 0] <= 0.75) & (data.next_observations[:, 0] > 0.75)
    ends = crossing & (rng.random(data.steps) < 0.5)
    kept = np.concatenate([own.cumsum() - own == 0 for own in np.split(ends, data.offsets[1:-1])])
    lengths, stopped = (np.add.reduceat(1 * x, data.offsets[:-1]) for x in (kept, ends))
    rows = (x[kept] for x in (data.observations, data.actions, data.rewards, data.next_observations))
    data = Episodes(data.layout, *rows, lengths, data.terminated | (stopped > 0), data.has_final)
    world = fitted_world(toy.curator(data, "trajectory", 1.0, count=len(data)), rng)
    assert len(world.exits) == 2
    assert rollouts(world, 2000, rng).observations.max() == pytest.approx(1, abs=0.08)


@pytest.mark.slow
def test_a_discrete_reward_follows_the_action_beside_a_wide_state():
    rng, count, length = np.random.default_rng(0), 1000, 10
    states, push = (rng.uniform(-1, 1, (count * length, n)).astype(np.float32) for n in (8, 1))
    layout, no = Layout(observations=numbers("x", 8), actions=numbers("push", 1)), np.zeros(count, bool)
    earned = (push[:, 0] > 0).astype(np.float32)
    data = Episodes(layout, states, push, earned, np.roll(states, -1, 0), np.full(count, length), no, ~no)
    drawn = rollouts(fitted_world(toy.curator(data, "trajectory", 1.0, count=count), rng), 200, rng)
    assert np.mean((drawn.actions[:, 0] > 0) == drawn.rewards) > 0.9


def test_the_attributes_of_a_start_depend_on_each_other_as_in_the_data():
    rng, count = np.random.default_rng(0), 3000
    first = rng.integers(3, size=count)
    states = np.column_stack([first, (first == 2) ^ (rng.random(count) < 0.1)]).astype(np.float32)
    columns = [Column(name=f"c{n}", kind="category", values=tuple(range(n)), static=True) for n in (3, 2)]
    zeros, no = np.zeros((count, 1), np.float32), np.zeros(count, bool)
    layout = Layout(observations=tuple(columns), actions=numbers("push", 1))
    data = Episodes(layout, states, zeros, zeros[:, 0], states, np.ones(count, int), no, ~no)
    curator = toy.curator(data, "trajectory", 1.0, count=count)
    drawn = fitted_world(curator, rng).starts.draw(4000, rng)
    assert ((drawn[:, 0] == 2) == drawn[:, 1]).mean() == pytest.approx(0.9, abs=0.05)


@pytest.mark.slow
def test_balance_is_learned_although_the_swing_up_ties_speed_to_height(samples):
    data = privorl.load(samples / "d3rlpy_v1/pendulum_v1.1.0.h5")
    curator, rng = toy.curator(data, "trajectory", 0.7, count=len(data)), np.random.default_rng(0)
    world = fitted_world(curator, rng)
    upright = (data.observations[:, 0] > 0.9) & ~data.at_ends(True)
    before, after = data.observations[upright], data.next_observations[upright]
    steps = world.blank(before)
    steps.action = data.actions[upright]
    error, change = (np.median(np.abs(x - after)[:, 1]) for x in (world.expected(steps), before))
    assert error < 0.2 * change
