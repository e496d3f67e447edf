"""Which differences are real. The release is the unit: agents on one release are not independent trials."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
# The chance that comparing a side with itself reports any gain or fall.
FALSE_ALARMS = 0.05


@dataclass(frozen=True)
class Difference:
    """After minus before."""

    estimate: float
    error: float
    degrees: float

    @property
    def margin(self) -> float:
        """Half of the t interval."""
        return self.error * stats.t.ppf((1 + CONFIDENCE) / 2, self.degrees)

    @property
    def p_value(self) -> float:
        return 2 * stats.t.sf(abs(self.estimate) / self.error, self.degrees)


@dataclass(frozen=True)
class Noise:
    """Standard deviations. That of agents is NaN where each release has one value."""

    synthesis: float
    agents: float


def _mean_squares(sides: Sequence[np.ndarray]) -> tuple[float, float, int]:
    """A nested analysis of variance. Each side is an array of releases by agents.

    Gives the variance between releases' means, that between agents on one release, and the degrees of
    freedom of the first.
    """
    degrees = sum(len(side) - 1 for side in sides)
    between = sum(len(side) * side.mean(1).var() for side in sides) / degrees
    releases = np.vstack(sides)
    within = releases.var(1, ddof=1).mean() if releases.shape[1] > 1 else math.nan
    return between, within, degrees


def split_noise(*sides: np.ndarray) -> Noise:
    between, within, _ = _mean_squares(sides)
    from_agents = np.nan_to_num(within) / sides[0].shape[1]
    return Noise(math.sqrt(max(between - from_agents, 0)), math.sqrt(within))


def difference(before: np.ndarray, after: np.ndarray, resolution: float) -> Difference:
    """Student's test on the releases' means, each side having two releases or more.

    A few releases can agree by luck, or tie. So their deviation counts as no less than what the agents
    alone would cause, and no less than `resolution`.
    """
    between, within, degrees = _mean_squares([before, after])
    variance = max(between, np.nan_to_num(within) / before.shape[1], resolution**2)
    error = math.sqrt(variance * (1 / len(before) + 1 / len(after)))
    return Difference(after.mean() - before.mean(), error, degrees)


def average(differences: Sequence[Difference]) -> Difference:
    """Of independent differences, with Satterthwaite's degrees of freedom."""
    variances = np.array([one.error**2 for one in differences])
    degrees = variances.sum() ** 2 / sum(variances**2 / [one.degrees for one in differences])
    estimate = np.mean([one.estimate for one in differences])
    return Difference(float(estimate), math.sqrt(variances.sum()) / len(differences), degrees)


def are_real(differences: Sequence[Difference], false_alarms: float) -> list[bool]:
    """By Benjamini and Hochberg's procedure. With no true difference, any passes with this chance."""
    if not differences:
        return []
    adjusted = stats.false_discovery_control([one.p_value for one in differences])
    return [bool(p <= false_alarms) for p in adjusted]
