from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_world import LENGTH, Line, spec, walks

from privorl.data.layout import Column
from privorl.errors import InputError
from privorl.evaluation.agents import fqe, learners
from privorl.evaluation.agents.actions import action_codec
from privorl.evaluation.agents.simulator import Simulator
from privorl.evaluation.agents.training import CONTINUOUS, DISCRETE, train, train_and_score
from privorl.evaluation.features import Features, usable_steps
from privorl.formats.spaces import flatten, leaves, unflatten
from privorl.runtime.environments import space_json


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "discrete"), [*((a.name, False) for a in CONTINUOUS), *((a.name, True) for a in DISCRETE)]
)
def test_every_agent_learns_to_walk_to_the_goal(agent, discrete, monkeypatch):
    monkeypatch.setattr(learners, "BATCH", 32)
    data = walks(discrete=discrete, skill=0.8 if agent in ("bc", "dt") else 0.2)
    # Random actions earn about -18, and the best policy -2 (or -6 if it can never stand still).
    updates = {"dt": 40, "awac": 150}.get(agent, 70)
    assert train_and_score(data, agent, 0, env_spec=spec(discrete), updates=updates) > -11


@pytest.mark.slow
def test_a_seed_gives_any_data_the_same_starts_and_no_start_is_played_twice(monkeypatch):
    starts, reset = [], Line.reset
    monkeypatch.setattr(Line, "reset", lambda env, seed, **_: starts.append(seed) or reset(env, seed=seed))
    for data, seed in (walks(5), 0), (walks(9, 1), 0), (walks(5), 1):
        train_and_score(data, "bc", seed, env_spec=Line, updates=20)
    first, paired, other = (set(part) for part in np.split(np.array(starts), 3))
    assert first == paired and len(first) == 50 and not first & other


def test_a_score_is_the_mean_of_five_late_checkpoints():
    data, returns = walks(20), []
    with Simulator(spec(), data.layout) as simulator:

        def play(policy):
            returns.append(simulator.play(policy, 10, first=10 * len(returns)).sum(1).mean())

        actions = simulator.bounded_actions()
        play(train(data, "bc", 0, discount=0.9, updates=20, actions=actions, at_checkpoint=play))
    assert len(returns) == 5
    assert train_and_score(data, "bc", 0, env_spec=spec(), updates=20) == pytest.approx(np.mean(returns))


def test_rewarding_states_are_drawn_more_often_and_lucky_steps_are_not():
    rng = np.random.default_rng(0)
    states = rng.uniform(0, 1, (20_000, 2))
    rich, lucky = states[:, 0] > 0.95, rng.random(20_000) < 0.05
    for paid, low, high in (rich, 0.4, 0.6), (lucky, 0.04, 0.06):
        weights = learners.priorities(states, paid.astype(float))
        assert low < weights[paid].sum() / weights.sum() < high


def plain_adam(updates):
    optimizers = learners.d3rlpy.optimizers
    return optimizers.AdamFactory(lr_scheduler_factory=optimizers.CosineAnnealingLRFactory(T_max=updates))


@pytest.mark.parametrize("agent", ["iql", "td3+bc", "awac", "cql"])
def test_the_fast_updates_equal_those_of_plain_d3rlpy(agent, monkeypatch):
    data, built, build = walks(10, discrete=agent == "cql"), [], learners.build
    data = replace(data, terminated=np.arange(10) < 5)
    monkeypatch.setattr(learners, "build", lambda *args: built.append(build(*args)) or built[-1])

    def trained():
        train(data, agent, 0, discount=0.9, updates=6)
        networks = built[-1].modules.get_torch_modules().values()
        return torch.cat([p.detach().flatten() for network in networks for p in network.parameters()])

    fast = trained()
    monkeypatch.setattr(learners, "streamline", lambda impl: None)
    monkeypatch.setattr(learners, "decaying_adam", plain_adam)
    torch.testing.assert_close(fast, trained(), atol=2e-5, rtol=0)


def test_a_score_depends_on_the_seed_alone_and_leaves_no_trace(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    state = torch.get_rng_state()
    first, again, other = (
        train_and_score(walks(), "BC", seed, env_spec=spec(), updates=5) for seed in (1, 1, 2)
    )
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())
    assert not list(tmp_path.iterdir()) and not capsys.readouterr().out


def test_steps_with_an_unknown_next_observation_or_action_are_dropped():
    data = replace(
        walks(3), has_final=np.array([False, False, True]), terminated=np.array([True, False, False])
    )
    data.actions[4] = np.nan
    assert set(range(30)) - set(usable_steps(data)) == {4, 19}


def test_scaling_rewards_keeps_the_cost_of_ending():
    scaled = learners.scaled_rewards(np.ones(20), np.arange(20) == 19, 0.9)
    assert scaled[19] < scaled[0] == 0


def test_features_tell_gaps_and_categories_apart():
    columns = Column(name="n", missing=True), Column(name="c", kind="category", values=("a", "b"))
    rows = np.array([[1, 0], [3, 1], [np.nan, 1], [2, np.nan], [2, 1], [2, -1]])
    features = Features(columns, rows)(rows)
    assert np.isfinite(features).all() and len(np.unique(features, axis=0)) == len(rows)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(
    st.lists(st.sampled_from(["number", "integer", "category"]), min_size=1, max_size=3),
    st.lists(st.tuples(*[st.integers(0, 40)] * 3), min_size=1, max_size=8),
)
def test_actions_survive_encoding(kinds, values):
    rows = np.array(values, float)[:, : len(kinds)]
    codec = action_codec([Column(name="a", kind=kind) for kind in kinds], rows)
    np.testing.assert_allclose(codec.decode(torch.from_numpy(codec.encode(rows))), rows, atol=1e-4)


@pytest.mark.parametrize(
    ("env", "message"), [("Nowhere-v0", "could not be made"), ("CartPole-v1", "4 observation")]
)
def test_a_wrong_environment_is_refused(env, message):
    with pytest.raises(InputError, match=message):
        Simulator(env, walks(1).layout)


def test_a_nested_value_becomes_a_row_in_gymnasiums_order_and_comes_back():
    from gymnasium import spaces

    inner = spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(-1, 1, (2, 2)), spaces.Box(0, 1, ())])
    space = spaces.Dict({"a": spaces.MultiDiscrete([4, 5]), "b": inner}, seed=0)
    value, found = space.sample(), leaves(space_json(space), "", "action")
    row = flatten(value, found)
    assert row.tolist() == [*value["a"], value["b"][0], *value["b"][1].ravel(), value["b"][2]]
    again = unflatten(row, found)
    assert space.contains(again) and np.array_equal(
        spaces.flatten(space, again), spaces.flatten(space, value)
    )


@pytest.mark.parametrize("agent", ["iql", "ppo", ""])
def test_an_unknown_agent_or_one_that_cannot_take_the_actions_is_refused(agent):
    with pytest.raises(InputError, match="cql, bcq, bc"):
        train_and_score(walks(discrete=True), agent, 0, env_spec=spec(True))


@pytest.mark.parametrize("gain", [1.0, 0.2])
def test_fqe_is_near_the_true_value_of_a_policy(gain):
    data = walks(500, skill=0.3)

    def policy(observations, _):
        return 3 - (gain * observations[:, 1:]).clip(-1, 1)

    with Simulator(spec(), data.layout) as simulator:
        truth = (simulator.play(policy, 200) @ 0.9 ** np.arange(LENGTH)).mean()
    assert abs(fqe.behaviour_value(data, 0.9) - truth) > 1.5
    assert fqe.estimate(data, policy(data.observations, None), 0.9, 0, 400) == pytest.approx(truth, abs=0.7)


def test_the_behaviour_value_is_the_logged_discounted_return():
    data = walks(7)
    expected = (data.rewards.reshape(7, LENGTH) @ 0.8 ** np.arange(LENGTH)).mean()
    assert fqe.behaviour_value(data, 0.8) == pytest.approx(expected)
