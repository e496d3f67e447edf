"""Faults in the few steps that decide what an agent learns, which an average over all steps hides.

Each function scores several candidates, the first of which is held-out real data. Few steps are behind these
scores, so each has a sampling error. None stands for a candidate with too few such steps.
"""

from dataclasses import replace

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

from privorl.data.episodes import Episodes
from privorl.data.frame import MIN_UNITS, STRETCH
from privorl.data.rows import subsample
from privorl.evaluation.comparisons import estimates
from privorl.evaluation.comparisons.estimates import Estimate
from privorl.evaluation.comparisons.probes import MIN_ROWS, Probes
from privorl.evaluation.features import moments

# The share of real steps that count as the most, or the least, rewarding.
TAIL = 0.05
# A reward is beyond the extremes if it passes the greatest real one by LEAST_EXCESS deviations, plus the
# range of the TOP_UNITS greatest rewards, one a unit. A second sample of a long tail goes about that far.
LEAST_EXCESS, TOP_UNITS = 0.05, 5
# Real episodes go on where their chance of ending is below this share of its average.
SAFE = 0.1

Scores = list[Estimate | None]


def _units(data: Episodes) -> np.ndarray:
    """For each step, its person or episode. Where those are few and long, runs of steps stand in for them."""
    units = np.repeat(np.arange(len(data)) if data.people is None else data.people, data.lengths)
    if units[-1] + 1 < MIN_UNITS and data.lengths.max() > STRETCH:
        return np.arange(data.steps) // STRETCH
    return units


def _scaled(estimate: Estimate | None, factor: float) -> Estimate | None:
    return estimate and replace(estimate, value=estimate.value * factor, error=estimate.error * factor)


def tail_reward_errors(probes: Probes, candidates: list[Episodes]) -> tuple[Scores, Scores]:
    """The reward's error where a model of the real rewards expects the most, and where the least."""
    samples = [subsample(data.steps, probes.fit_rows) for data in candidates]
    checks = [probes.check_rewards(data, rows) for data, rows in zip(candidates, samples, strict=True)]
    low, high = np.quantile(checks[0][0], [TAIL, 1 - TAIL])
    richest, poorest = [], []
    for data, rows, (expected, errors) in zip(candidates, samples, checks, strict=True):
        units = _units(data)[rows]
        richest.append(estimates.mean(np.where(expected >= high, errors, np.nan), units))
        poorest.append(estimates.mean(np.where(expected <= low, errors, np.nan), units))
    return richest, poorest


def _ceiling(rewards: np.ndarray, units: np.ndarray) -> float:
    greatest = np.fmax.reduceat(rewards, np.flatnonzero(np.diff(units, prepend=-1)))
    top = np.sort(greatest[np.isfinite(greatest)])[-TOP_UNITS:]
    return float(top[-1] + np.ptp(top) + LEAST_EXCESS * moments(rewards)[1]) if len(top) else np.inf


def rewards_beyond(real: Episodes, candidate: Episodes) -> Estimate | None:
    """The share of the candidate's rewards that lie clearly above or below all real ones."""
    units = _units(real)
    low, high = -_ceiling(-real.rewards, units), _ceiling(real.rewards, units)
    return estimates.mean(((candidate.rewards < low) | (candidate.rewards > high)) * 1.0, _units(candidate))


def _sample_of_steps(data: Episodes, limit: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows, whether each is terminal, and how many steps it stands for. Terminal ones are rare, so kept."""
    ended, weights = data.at_ends(data.terminated), np.zeros(data.steps)
    for rows in np.flatnonzero(ended), np.flatnonzero(~ended):
        weights[rows[subsample(len(rows), limit)]] = max(1, len(rows) / limit)
    rows = np.flatnonzero(weights)
    return rows, ended[rows], weights[rows]


def _hazards(probes: Probes, samples: list[np.ndarray]) -> list[np.ndarray] | None:
    """The chance that a real episode ends at each of these states and actions, if that can be told."""
    rows, ended, weights = _sample_of_steps(probes.reference, probes.fit_rows)
    if min(ended.sum(), (~ended).sum()) < MIN_ROWS:
        return None
    model = HistGradientBoostingClassifier(
        max_iter=50, learning_rate=0.2, max_leaf_nodes=16, l2_regularization=1, early_stopping=False
    )
    model.fit(probes.choices(probes.reference, rows), ended)
    # The sample's odds, corrected for the steps that it leaves out.
    correction = weights[ended][0] / weights[~ended][0]
    odds = (correction * np.exp(model.decision_function(choices)) for choices in samples)
    return [each / (1 + each) for each in odds]


def ending_faults(probes: Probes, real: Episodes, candidates: list[Episodes]) -> tuple[Scores, Scores]:
    """False terminations in as many steps as a real episode has, and the share of exits that are missing."""
    samples = [_sample_of_steps(data, probes.fit_rows) for data in candidates]
    choices = [probes.choices(data, rows) for data, (rows, _, _) in zip(candidates, samples, strict=True)]
    rate = real.terminated.sum() / real.steps
    hazards = _hazards(probes, choices) if rate else [np.zeros(len(rows)) for rows in choices]
    if hazards is None:
        return [None] * len(candidates), [None] * len(candidates)
    false, missing = [], []
    for data, (rows, ended, weights), hazard in zip(candidates, samples, hazards, strict=True):
        units, safe, weights = _units(data)[rows], hazard <= SAFE * rate, weights / weights.mean()
        false.append(_scaled(estimates.mean(weights * (ended & safe), units), real.steps / len(real)))
        # The rate of endings to expect. It is above the real rate in data that carries on past an exit. It
        # is never below, so that data which avoids the exits is caught too.
        due = max(rate, float(np.mean(weights * hazard * ~safe)))
        made = _scaled(estimates.mean(weights * (ended & ~safe), units), 1 / due) if rate else None
        missing.append(made and replace(made, value=1 - made.value))
    return false, missing
