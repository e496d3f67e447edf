import json
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from toy_world import LENGTH, walks

from privorl.data.episodes import Episodes, as_transitions
from privorl.data.layout import Column, Layout
from privorl.evaluation.agents.utility import Utility
from privorl.evaluation.comparisons.fidelity import correlation, marginal
from privorl.evaluation.comparisons.measures import DEFINITIONS, measure
from privorl.evaluation.comparisons.probes import halves
from privorl.evaluation.report.result import Evaluation


def measured(real, synthetic, whole_episodes=True):
    return {m.name: m for m in measure(real, synthetic, whole_episodes=whole_episodes)}


def test_the_scores_equal_those_of_sdmetrics():
    from sdmetrics.column_pairs import CorrelationSimilarity
    from sdmetrics.single_column import KSComplement, TVComplement

    real, synthetic = walks(60, 0, discrete=True), walks(40, 1, discrete=True, skill=0.7)
    real.observations[::7, 1] = synthetic.observations[::3, 1] = np.nan
    a, b = (
        pd.DataFrame(
            np.column_stack([d.observations, d.actions, d.rewards, d.next_observations]).astype(float)
        )
        for d in (real, synthetic)
    )
    columns = [(TVComplement if i == 2 else KSComplement).compute(a[i], b[i]) for i in a]
    pairs = [CorrelationSimilarity.compute(a[[i, j]], b[[i, j]]) for i, j in combinations([0, 1, 3, 4, 5], 2)]
    assert marginal(real, synthetic) == pytest.approx(np.mean(columns))
    assert correlation(real, synthetic) == pytest.approx(np.mean(pairs))


def test_categories_are_compared_by_value_and_not_by_code():
    real = walks(50, discrete=True)
    real.actions[:300] = 0
    reordered = real.layout.model_copy(
        update={"actions": (Column(name="move", kind="category", values=(4, 2)),)}
    )
    assert marginal(real, real.recode(reordered)) == pytest.approx(1)
    assert marginal(real, replace(real, layout=reordered)) < 0.95


@pytest.mark.parametrize("whole_episodes", [True, False])
def test_fresh_real_data_is_close_on_every_measure(whole_episodes):
    measures = measured(walks(300), walks(300, 1), whole_episodes)
    skipped = {"missing_exits"} | (
        set() if whole_episodes else {"return_distribution", "length_distribution"}
    )
    assert {name for name, m in measures.items() if m.skipped} == skipped
    assert all(measures[name].close for name in DEFINITIONS.keys() - skipped)


def shuffled(array):
    return np.random.default_rng(0).permutation(array)


BREAKS = {
    "marginal": lambda d: replace(d, actions=d.actions + 1),
    "correlation": lambda d: replace(d, next_observations=shuffled(d.next_observations)),
    "next_state_error": lambda d: replace(d, actions=shuffled(d.actions)),
    "reward_error": lambda d: replace(d, rewards=shuffled(d.rewards)),
    "return_distribution": lambda d: replace(d, rewards=shuffled(d.rewards)),
    "length_distribution": lambda d: replace(d, lengths=np.tile([LENGTH - 4, LENGTH + 4], len(d) // 2)),
}


@pytest.mark.parametrize("name", BREAKS)
def test_a_measure_fails_on_the_fault_that_it_is_for(name):
    measures = measured(walks(300), BREAKS[name](walks(300, 1)))
    assert measures[name].close is False
    assert measures["marginal"].close is (name != "marginal")


def test_only_windows_show_that_right_steps_come_in_a_wrong_order():
    data = walks(300, 1)
    arrays = {
        name: shuffled(getattr(data, name))
        for name in ("observations", "actions", "rewards", "next_observations")
    }
    assert measured(walks(300), replace(data, **arrays))["classifier_auc"].synthetic > 0.9
    assert measured(walks(300), replace(data, **arrays), whole_episodes=False)["classifier_auc"].close


def test_states_in_impossible_places_are_outside_the_support_though_marginals_match():
    def corners(seed, allowed):
        data, rng = walks(200, seed), np.random.default_rng(seed)
        return replace(
            data, observations=rng.choice(allowed, data.steps) + rng.uniform(0, 1, (data.steps, 2))
        )

    real = corners(0, [(0, 0), (2, 2)])
    measures = measured(real, corners(1, [(0, 0), (2, 2), (0, 2), (2, 0)]))
    assert measures["outside_support"].synthetic == pytest.approx(0.5, abs=0.05)
    assert measures["marginal"].close


def test_no_person_is_in_both_halves():
    data = walks(30)
    people = np.arange(30) // 3
    data = replace(data, people=people, rewards=np.repeat(people, LENGTH).astype(float))
    first, second = (set(half.rewards) for half in halves(data))
    assert len(first) == len(second) == 5 and not first & second


@pytest.mark.parametrize(
    ("lengths", "figures"),
    [
        ([LENGTH], set()),
        ([LENGTH] * 3, {"marginal", "correlation", "reward_error", "return_distribution"}),
        ([5 * LENGTH], {"marginal", "correlation", "reward_error", "next_state_error"}),
    ],
)
def test_tiny_data_gives_the_figures_that_it_can_and_a_reason_for_each_other(lengths, figures):
    flags = np.zeros(len(lengths), bool)
    real = replace(
        walks(sum(lengths) // LENGTH), lengths=np.array(lengths), terminated=flags, has_final=~flags
    )
    measures = measured(real, walks(3, 1))
    given = {name for name, m in measures.items() if m.synthetic is not None}
    assert figures <= given and bool(given) == bool(figures) and "reward_error_richest" not in given
    assert all(measures[name].skipped.endswith(".") for name in DEFINITIONS.keys() - given)


def cliff(seed, episodes=400, edges=(-3, 3), trap=0.0, tail=0.0):
    """Walks that end past an edge, or by chance in a `trap` at 0. Rewards peak at 1 and dip at -1."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (episodes, 1)) + rng.uniform(-1, 1, (episodes, 41)).cumsum(1)
    x[:, 0] = x[:, 0].clip(-2.9, 2.9)
    before, after = x[:, :-1], x[:, 1:]
    ends = (after < edges[0]) | (after > edges[1]) | ((abs(before) < 0.5) & (rng.random(before.shape) < trap))
    kept = ends.cumsum(1) - ends == 0
    rewards = (
        np.exp(-8 * abs(before - 1)) - np.exp(-8 * abs(before + 1)) + 0.01 * rng.normal(size=before.shape)
    )
    rewards += tail * rng.lognormal(0, 1.5, (episodes, 1))
    return Episodes(
        Layout(observations=(Column(name="x"),), actions=(Column(name="move"),)),
        before[kept][:, None],
        (after - before)[kept][:, None],
        rewards[kept],
        after[kept][:, None],
        lengths=kept.sum(1),
        terminated=ends.any(1),
        has_final=np.ones(episodes, bool),
    )


def with_strays(data):
    return replace(data, rewards=np.where(np.arange(data.steps) % 200 == 0, 1.3, data.rewards))


def with_rewards_within(data, low, high):
    return replace(data, rewards=data.rewards.clip(low, high))


PLANTED = {
    "reward_error_richest": ("Wrong rewards: in the most", lambda: with_rewards_within(cliff(1), -2, 0.4)),
    "reward_error_poorest": ("Wrong rewards: in the least", lambda: with_rewards_within(cliff(1), -0.4, 2)),
    "rewards_beyond": ("Impossible rewards: 0.5", lambda: with_strays(cliff(1))),
    "false_terminations": ("False terminations", lambda: cliff(1, trap=0.02)),
    "missing_exits": ("Missing exits", lambda: cliff(1, edges=(-3, 99))),
}


@pytest.mark.slow
@pytest.mark.parametrize("whole_episodes", [True, False])
@pytest.mark.parametrize("name", PLANTED)
def test_what_misleads_an_agent_is_caught_though_the_averages_pass(name, whole_episodes):
    words, planted = PLANTED[name]
    synthetic = planted() if whole_episodes else as_transitions(planted())
    measures = measured(cliff(0), synthetic, whole_episodes)
    assert {other for other in PLANTED if measures[other].close is False} == {name}
    assert measures["reward_error"].close
    result = Evaluation("trajectory", Utility(None, skipped="None."), tuple(measures.values()))
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["verdict"][0].startswith(words)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("real", "second", "kind"),
    [(400, 400, {}), (60, 600, {}), (600, 40, {"trap": 0.3}), (100, 1000, {"tail": 0.2, "trap": 0.05})],
)
def test_a_second_sample_does_not_seem_to_mislead(real, second, kind):
    measures = measured(cliff(2, real, **kind), cliff(3, second, **kind))
    assert [measures[name].close for name in PLANTED] == [True] * len(PLANTED)


@pytest.mark.slow
def test_data_that_never_ends_or_should_not_is_caught():
    endless = cliff(1, edges=(-99, 99))
    assert measured(endless, cliff(0))["false_terminations"].synthetic == pytest.approx(
        cliff(0).terminated.sum() / cliff(0).steps * 40
    )
    middle = as_transitions(endless).select(np.flatnonzero(abs(endless.observations[:, 0]) < 1))
    assert measured(cliff(0), middle, whole_episodes=False)["missing_exits"].synthetic == 1
