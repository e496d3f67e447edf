"""The measures that need no agent: against the simulator's truth, and those of the owner's report."""

import math
from typing import Literal

import numpy as np
from scipy.spatial import KDTree

from privorl.data.episodes import Episodes
from privorl.data.rows import subsample
from privorl.evaluation.comparisons import measures as report
from scoring.truth import maze_of, simulate

# Raise it with any change to what a measure gives, the report's included. Stored measures are then redone.
RULER = 2
ROWS = 10_000
NEIGHBOURS = 5
# The richest states are those whose true reward is above this quantile of the real rewards.
RICH_QUANTILE = 0.95

Better = Literal["higher", "lower", "nearer the real"]
_BETTER: dict[str, Better] = {
    "coverage": "higher",
    "in_wall": "lower",
    "missed_endings": "lower",
    "step_error": "lower",
    "true_reward_error": "lower",
    "true_rich_reward_error": "lower",
    **{name: "higher" if own.higher_is_better else "lower" for name, own in report.DEFINITIONS.items()},
}


def better(measure: str) -> Better:
    """A panel's answers, diversity and the share of rich states should be as in the real data."""
    return _BETTER.get(measure, "nearer the real")


def measure_release(task: str, real: Episodes, synthetic: Episodes) -> dict[str, float]:
    found = report.measure(real, synthetic, whole_episodes=synthetic.lengths.max() > 1)
    reported = {one.name: one.synthetic for one in found if one.synthetic is not None}
    synthetic = synthetic.recode(real.layout)
    return against_truth(task, real, synthetic) | spread_of_states(real, synthetic) | reported


def measure_real(task: str, real: Episodes) -> dict[str, float]:
    """What a perfect synthesizer would get."""
    found = report.measure(real, real, whole_episodes=True)
    reported = {one.name: one.real for one in found if one.real is not None}
    return against_truth(task, real, real) | spread_of_states(real, real) | reported


def spread_of_states(real: Episodes, synthetic: Episodes) -> dict[str, float]:
    rng = np.random.default_rng(0)
    centre, deviation = real.observations.mean(0), real.observations.std(0)
    deviation[deviation == 0] = 1

    def draw_states(data: Episodes) -> np.ndarray:
        rows = rng.choice(data.steps, min(ROWS, data.steps), replace=False)
        return (data.observations[rows] - centre) / deviation

    def radii(states: np.ndarray) -> np.ndarray:
        # A state's nearest neighbour is itself.
        return KDTree(states).query(states, NEIGHBOURS + 1)[0][:, -1]

    synthetic_states, real_states = draw_states(synthetic), draw_states(real)
    real_radii = radii(real_states)
    return {
        # The share of real states with a synthetic one among their nearest (Naeem et al. 2020).
        "coverage": np.mean(KDTree(synthetic_states).query(real_states)[0] <= real_radii),
        "diversity": radii(synthetic_states).mean() / real_radii.mean(),
    }


def against_truth(task: str, real: Episodes, synthetic: Episodes) -> dict[str, float]:
    rows = subsample(synthetic.steps, ROWS)
    truth = simulate(task, synthetic.observations[rows], synthetic.actions[rows])
    if truth is None:
        return {}
    true_next, true_rewards, true_ends = truth

    step_deviation = (real.next_observations - real.observations).std(0)
    errors = (synthetic.next_observations[rows] - true_next) / step_deviation
    has_next = ~synthetic.at_ends(~synthetic.has_final)[rows]
    found = {"step_error": np.median(_root_mean_square(errors[has_next], axis=1))}

    if maze := maze_of(task):
        found["in_wall"] = maze.in_wall(synthetic.observations).mean()
    if real.terminated.any():
        found["missed_endings"] = (true_ends & ~synthetic.at_ends(synthetic.terminated)[rows]).mean()
    if real.rewards.std() > 0:
        found |= _reward_errors(real.rewards, synthetic.rewards[rows], true_rewards)
    return found


def _reward_errors(real: np.ndarray, synthetic: np.ndarray, true: np.ndarray) -> dict[str, float]:
    errors = (synthetic - true) / real.std()
    rich = true > np.quantile(real, RICH_QUANTILE)
    return {
        "true_reward_error": _root_mean_square(errors),
        "true_rich_reward_error": _root_mean_square(errors[rich]) if rich.any() else math.nan,
        # A release that avoids the richest states would otherwise have no error there to show.
        "rich_states": rich.mean(),
    }


def _root_mean_square(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    return np.sqrt(np.square(values).mean(axis))
