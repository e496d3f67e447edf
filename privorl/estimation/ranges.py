"""How far each column reaches, by noisy bisection on each unit's own extremes.

A unit votes with its largest and its smallest value, so a state that it only passes through counts in full. A
range ends where the units that go further can no longer be told from noise.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from privorl.data.episodes import Episodes
from privorl.estimation.pool import Pool
from privorl.estimation.significance import threshold
from privorl.privacy.sums import Histogram, Histograms, Products

# The search stops once an end is known to this share of the range.
PRECISION = 1 / 8
# The votes that an end has on average, and spare ones for narrow columns far from 0.
VOTES, SPARE_VOTES, MOST_ROUNDS = 10, 30, 40
LARGEST_OCTAVE = 62
COUNT_SHARE = 0.05
# From a chunk and each row's unit, the values of each column. NaN never goes further than anything.
Values = Callable[[Episodes, np.ndarray], list[np.ndarray]]


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    # The true ends lie between these and the outer ones.
    inner_low: float
    inner_high: float


def estimate_ranges(pool: Pool, values: Values, whole: list[bool]) -> list[Range | None]:
    """None for a column with too few values to stand out from the noise."""
    counted = pool.sum(Products(lambda _, owners: _ones(owners), 1.0), COUNT_SHARE * pool.left)
    count, width = counted.sums[0].item(), len(whole)
    finest = np.tile(np.where(whole, 0.9, 1e-9), 2)
    allowed = VOTES * 2 * width + SPARE_VOTES
    share = pool.left / allowed
    # Each end is the largest value of the column or its negative, sought on positions from -1 to 1.
    below, above = np.full(2 * width, -1.0), np.full(2 * width, 1.0)
    for _ in range(MOST_ROUNDS):
        inner, outer = _value(below), _value(above)
        size = np.tile(np.abs(inner.reshape(2, -1).sum(0)), 2)
        doubt = (outer - inner) / np.minimum(size, np.tile(np.abs(outer.reshape(2, -1).sum(0)), 2)).clip(
            1e-30
        )
        doubt[outer - inner < finest] = 0
        ends = np.argsort(-doubt, kind="stable")[: min(allowed, int((doubt > PRECISION).sum()))]
        if not len(ends):
            break
        allowed -= len(ends)
        middle = (below + above)[ends] / 2
        votes = pool.sum(_votes(values, ends, _value(middle)), share * len(ends))
        noise = np.hypot(votes.deviation, counted.deviation / 2)
        further = votes.sums[0][0] + count / 2 > threshold(noise, VOTES)
        below[ends[further]], above[ends[~further]] = middle[further], middle[~further]

    (inner_high, inner_low), (high, low) = (_value(x).reshape(2, -1) * [[1], [-1]] for x in (below, above))
    # With few units the ends cross, and with too few the search runs off its scale.
    points = np.sort([low, inner_low, inner_high, high], 0)
    found = (below > -1).reshape(2, -1).all(0) & (np.abs(points) < 2.0**LARGEST_OCTAVE).all(0)
    return [Range(*map(float, points[[0, 3, 1, 2], n])) if found[n] else None for n in range(width)]


def with_rare_rewards(pool: Pool, reach: Range | None) -> Range | None:
    """A rare large reward is often the task. One histogram sees it in fewer units than many votes can."""
    sizes = 2.0 ** np.arange(-20, LARGEST_OCTAVE)
    edges = np.r_[-sizes[::-1], sizes]

    def tabulate(chunk: Episodes, owners: np.ndarray) -> list[Histogram]:
        rewards = np.nan_to_num(chunk.rewards)
        order = np.lexsort((-np.abs(rewards), owners))
        rows = order[np.flatnonzero(np.diff(owners, prepend=-1))]
        return [Histogram(len(edges) + 1, np.searchsorted(edges, rewards[rows]), rows)]

    noisy = pool.sum(Histograms(1, tabulate))
    sure = np.flatnonzero(noisy.sums[0][1:-1] > threshold(noisy.deviation, len(edges)))
    if reach and len(sure) and edges[sure[0] + 1] < min(reach.low, -sizes[0]):
        reach = replace(reach, low=edges[sure[0]], inner_low=edges[sure[0] + 1])
    if reach and len(sure) and edges[sure[-1]] > max(reach.high, sizes[0]):
        reach = replace(reach, high=edges[sure[-1] + 1], inner_high=edges[sure[-1]])
    return reach


def _value(position: np.ndarray) -> np.ndarray:
    """Covers every magnitude, and takes the fewest halvings for the usual ones. 0 and ±1 are met exactly."""
    octave = (4 * np.tan(np.pi * (np.abs(position) - 0.5))).clip(-LARGEST_OCTAVE, LARGEST_OCTAVE)
    return np.sign(position) * 2.0**octave


def _ones(owners: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    firsts = np.flatnonzero(np.diff(owners, prepend=-1))
    return firsts, np.ones((len(firsts), 1)), np.ones((len(firsts), 1))


def _votes(values: Values, ends: np.ndarray, limits: np.ndarray) -> Products:
    def factors(chunk: Episodes, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        columns, (firsts, ones, _) = values(chunk, owners), _ones(owners)
        further = np.array(
            [
                columns[end] > limit if end < len(columns) else columns[end - len(columns)] < -limit
                for end, limit in zip(ends, limits, strict=True)
            ]
        )
        if len(firsts) < len(owners):
            further = np.logical_or.reduceat(further, firsts, axis=1)
        # Votes of ±1/2 need half the noise of votes of 0 and 1.
        return firsts, ones, further.T - 0.5

    return Products(factors, len(ends) ** 0.5 / 2)
