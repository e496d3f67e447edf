"""How far each column reaches, by noisy bisection on each unit's own extremes.

A unit votes with its largest and its smallest value, so a state that it only passes through counts in full. A
range ends where the units that go further can no longer be told from noise. What this search cannot settle is
left to `locating`.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from privorl.data.episodes import Episodes
from privorl.method.encoding.locating import Values, first_rows, locate
from privorl.method.pool import Pool
from privorl.method.significance import threshold
from privorl.privacy.sums import Histogram, Histograms, Products

# The search stops once an end is known to this share of the range.
PRECISION = 1 / 8
# The votes that an end has on average, and spare ones for narrow columns far from 0.
VOTES, SPARE_VOTES, MOST_ROUNDS = 10, 30, 40
LARGEST_OCTAVE = 62
COUNT_SHARE = 0.05
# With fewer units than this many deviations of a vote's noise, the ends would close in on the median.
FEWEST_UNITS = 14
# A column's ends are sought only if this many times the threshold of units have a value other than 0.
AMPLE_EVIDENCE = 2.2
# A column is narrow once both its ends are known to lie this close together, beside their distance from 0.
NARROW = 2.0**-12
# A located range is already generous, so values get less room beyond it.
LOCATED_ROOM = 0.3
# Bins for rare rewards that lie this many times further out than the others need more evidence.
FAR = 1024


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    # The true ends lie between these and the outer ones.
    inner_low: float
    inner_high: float
    # How far values may pass each end, as a share of the width.
    room: float = 1.0

    @property
    def blank(self) -> bool:
        """Whether the column was seen to have no values."""
        return math.isnan(self.low)


def estimate_ranges(
    pool: Pool, values: Values, whole: list[bool], needed: list[bool], search_share: float
) -> list[Range | None]:
    """None for a column with too few values to stand out from the noise.

    With few units, only the `needed` columns are sought. The search takes at most `search_share` of the pool.
    """
    search = pool.part(search_share)
    searched = _search(search, values, whole)
    pool.give_back(search)
    ranges: list[Range | None] = searched.ranges if searched else [None] * len(whole)
    open_columns = [n for n, reach in enumerate(ranges) if reach is None and (searched or needed[n])]
    signs = {n: searched.signs[n] for n in open_columns if searched and searched.sparse[n]}
    rough = pool.part(0.5 if searched else 0.9)
    for n, (low, high) in locate(rough, values, open_columns, frugal=not signs).items():
        positive, negative = signs.get(n, (True, True))
        # The votes saw values other than 0 in a sparse column, so it is neither a constant 0 nor blank.
        if n not in signs or low < 0 or high > 0:
            low, high = low if negative else max(low, 0.0), high if positive else min(high, 0.0)
            ranges[n] = Range(low, high, low, high, LOCATED_ROOM)
    pool.give_back(rough)
    return ranges


class _Searched(NamedTuple):
    ranges: list[Range | None]
    # For each column, whether it has positive values and whether it has negative ones.
    signs: np.ndarray
    # Whether the units that have either stand out from the noise, but only just.
    sparse: np.ndarray


def _search(pool: Pool, values: Values, whole: list[bool]) -> _Searched | None:
    """None if there are too few units to try."""
    width = len(whole)
    allowed = VOTES * 2 * width + SPARE_VOTES
    share = (1 - COUNT_SHARE) * pool.left / allowed
    fewest = FEWEST_UNITS * pool.curator.count / pool.signal_at(share) / 2
    if pool.curator.count < fewest:
        return None
    # With few units, the run's first count is too rough to decide this.
    counted = pool.sum(Products(lambda _, owners: _ones(owners), 1.0), COUNT_SHARE * pool.left)
    if (count := counted.sums[0].item()) < fewest:
        return None
    finest = np.tile(np.where(whole, 0.9, 1e-9), 2)
    # Each end is the largest value of the column or its negative, sought on positions from -1 to 1.
    below, above = np.full(2 * width, -1.0), np.full(2 * width, 1.0)
    # The units with a positive value and those with a negative one, as multiples of the threshold.
    signed, scarce = np.zeros(2 * width), np.zeros(width, bool)
    for number in range(MOST_ROUNDS):
        inner, outer = _value(below), _value(above)
        size = np.tile(np.abs(inner.reshape(2, -1).sum(0)), 2)
        doubt = (outer - inner) / np.minimum(size, np.tile(np.abs(outer.reshape(2, -1).sum(0)), 2)).clip(
            1e-30
        )
        doubt[(outer - inner < finest) | np.tile(_is_narrow(*outer.reshape(2, -1)) | scarce, 2)] = 0
        ends = np.argsort(-doubt, kind="stable")[: min(allowed, int((doubt > PRECISION).sum()))]
        if not len(ends):
            break
        allowed -= len(ends)
        middle = (below + above)[ends] / 2
        votes = pool.sum(_votes(values, ends, _value(middle)), share * len(ends))
        noise = np.hypot(votes.deviation, counted.deviation / 2)
        evidence = (votes.sums[0][0] + count / 2) / threshold(noise, VOTES)
        if number == 0:
            # The first votes are on 0. Where they barely pass, one that failed would send an end astray.
            signed[ends] = evidence
            scarce = signed.reshape(2, -1).sum(0) < AMPLE_EVIDENCE
        further = evidence > 1
        below[ends[further]], above[ends[~further]] = middle[further], middle[~further]

    (inner_high, inner_low), (high, low) = (_value(x).reshape(2, -1) * [[1], [-1]] for x in (below, above))
    points = np.sort([low, inner_low, inner_high, high], 0)
    found = (below > -1).reshape(2, -1).all(0) & (np.abs(points) < 2.0**LARGEST_OCTAVE).all(0)
    # Where few units have a value, noise sends the ends past each other, perhaps by orders of magnitude.
    found &= ~_is_narrow(high, -low) & ~scarce
    # The votes ran out before any of them fell between the two ends.
    found &= (inner_low <= inner_high) | (high - inner_high < finest[:width])
    ranges = [Range(*map(float, points[[0, 3, 1, 2], n])) if found[n] else None for n in range(width)]
    signs = signed.reshape(2, -1).T > 1
    return _Searched(ranges, signs, scarce & signs.any(1))


def _is_narrow(high: np.ndarray, negated_low: np.ndarray) -> np.ndarray:
    """Also true of ends that have crossed, and of those that both lie next to 0."""
    return high + negated_low <= np.maximum(NARROW * np.abs(high), 2e-9)


def with_rare_rewards(pool: Pool, reach: Range | None) -> Range | None:
    """A rare large reward is often the task. One histogram sees it in fewer units than many votes can."""
    sizes = 2.0 ** np.arange(-20, LARGEST_OCTAVE)
    edges = np.r_[-sizes[::-1], sizes]

    def tabulate(chunk: Episodes, owners: np.ndarray) -> list[Histogram]:
        rewards = np.nan_to_num(chunk.rewards)
        order = np.lexsort((-np.abs(rewards), owners))
        rows = order[first_rows(owners)]
        return [Histogram(len(edges) + 1, np.searchsorted(edges, rewards[rows]), rows)]

    noisy = pool.sum(Histograms(1, tabulate))
    known = max(-reach.low, reach.high, 1.0) if reach else 1.0
    usual, strict = (threshold(noisy.deviation, len(edges) * odds) for odds in (1, FAR))
    sure = np.flatnonzero(noisy.sums[0][1:-1] > np.where(np.abs(edges[1:]) > FAR * known, strict, usual))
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
    firsts = first_rows(owners)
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
