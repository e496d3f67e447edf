"""Roughly where a column's values lie: a centre, and how far they reach from it.

The search for a column's two ends needs many units, and many votes if the column is narrow and far from zero.
This needs far fewer of both, because it asks only what most units agree on.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from privorl.data.episodes import Episodes
from privorl.method.pool import Pool
from privorl.method.significance import threshold
from privorl.privacy.sums import Histogram, Histograms, Products

# From a chunk and each row's unit, the values of each column. NaN is a missing value.
Values = Callable[[Episodes, np.ndarray], list[np.ndarray]]
# The upper edges of the bins for distances. The first bin holds exact zeros.
DISTANCES = np.r_[0, 4.0 ** np.arange(-31, 33)]
# A column's span reaches this share of its furthest bin's edge. Values may pass the span.
REACH = 2 / 3
# The units that a bin would hold if all agreed, in deviations of the noise. More precision would be wasted.
AMPLE = 80
# The same for a vote, which needs at least this much.
VOTE_PRECISION = 8
# With budget to spare, a round of votes takes this share of what is left.
ROUND_SHARE = 1 / 25
# Shares of the budget for the first histograms, and of the rest for the votes.
FIRST_SHARE, VOTES_SHARE = 0.45, 0.55


def locate(
    pool: Pool, values: Values, columns: Sequence[int], frugal: bool = True
) -> dict[int, tuple[float, float]]:
    """The low and high ends of those columns that the budget suffices for. A constant's are equal.

    They are NaN where units were seen to have no value, and none were seen to have one.
    Being `frugal` suits columns in which most units have a value.
    """
    ample = AMPLE if frugal else math.inf
    sizes = _distances(pool, FIRST_SHARE, ample, values, dict.fromkeys(columns, 0.0), {})
    voting = pool.part(VOTES_SHARE)
    centres = _centres(voting, values, {n: found for n, found in sizes.items() if found[0] > 0})
    pool.give_back(voting)
    ranges = {n: (size, size) for n, (size, _) in sizes.items() if not size > 0}
    ranges |= {n: (-sizes[n][0], sizes[n][0]) for n, (centre, *_) in centres.items() if not centre}
    off_zero = {n: centre for n, (centre, *_) in centres.items() if centre}
    reaches = _distances(pool, 1, ample, values, off_zero, {n: 8 * sizes[n][0] for n in off_zero})
    for n, centre in off_zero.items():
        # Most units lie inside the bracket that the votes ended with.
        _, low, high = centres[n]
        if n in reaches and reaches[n][1]:
            low, high = centre - reaches[n][0], centre + reaches[n][0]
        # The first vote was on zero, and showed that the values keep to one side of it.
        furthest = 2 * sizes[n][0]
        ranges[n] = (
            (max(low, 0.0), min(high, furthest)) if centre > 0 else (max(low, -furthest), min(high, 0.0))
        )
    return ranges


def first_rows(owners: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(owners, prepend=-1))


def _distances(
    pool: Pool, most: float, ample: float, values: Values, centres: dict[int, float], limits: dict[int, float]
) -> dict[int, tuple[float, float]]:
    """How far units go from each column's centre, and how many units showed that.

    Up to a column's limit every bin that stands out counts. Beyond it only those do that adjoin the fullest
    one, so that a false alarm far away does no harm.
    """
    if not centres:
        return {}

    def tabulate(chunk: Episodes, owners: np.ndarray) -> list[Histogram]:
        columns, firsts, tables = values(chunk, owners), first_rows(owners), []
        for n, centre in centres.items():
            furthest = np.fmax.reduceat(np.abs(columns[n] - centre), firsts)
            # NaN sorts last, so units with no value get a bin of their own.
            tables.append(Histogram(len(DISTANCES) + 1, np.searchsorted(DISTANCES, furthest), firsts))
        return tables

    share = min(most * pool.left, len(centres) * (ample / pool.signal_at(1)) ** 2)
    noisy, found = pool.sum(Histograms(len(centres), tabulate), share), {}
    enough = threshold(noisy.deviation, len(DISTANCES))
    for n, table in zip(centres, noisy.sums, strict=True):
        counts, without_value = table[:-1], table[-1]
        sure = counts > enough
        if sure[1:].any():
            near = np.flatnonzero(sure & (limits.get(n, 0) >= DISTANCES))
            top = max(1 + int(counts[1:].argmax()), *near[-1:], 1)
            while top + 1 < len(sure) and sure[top + 1]:
                top += 1
            found[n] = float(REACH * DISTANCES[top]), float(counts[1:][sure[1:]].sum())
        elif sure[0]:
            found[n] = 0.0, float(counts[0])
        elif without_value > enough:
            found[n] = math.nan, 0.0
    return found


def _centres(
    pool: Pool, values: Values, sizes: dict[int, tuple[float, float]]
) -> dict[int, tuple[float, float, float]]:
    """For each column, a value that lies among the units' values, and a bracket around it. By bisection."""
    brackets = {n: (-2 * size, 2 * size) for n, (size, _) in sizes.items()}
    found: dict[int, tuple[float, float, float]] = {}
    last_side: dict[int, int] = {}
    while brackets:
        noise = min(sizes[n][1] for n in brackets) / VOTE_PRECISION
        needed = len(brackets) * (pool.curator.count / pool.signal_at(1) / noise / 2) ** 2
        pivots = {n: _roundest(*bracket) for n, bracket in brackets.items()}
        if needed > pool.left:
            return found | {n: (pivots[n], *bracket) for n, bracket in brackets.items()}
        votes = pool.sum(_sides(values, pivots), max(needed, ROUND_SHARE * pool.left)).sums[0][0]
        for (n, pivot), vote in zip(pivots.items(), votes, strict=True):
            low, high = brackets[n]
            one_sided = abs(vote) > sizes[n][1] / 4 and low < pivot < high
            side = int(np.sign(vote)) if one_sided else 0
            # A verdict that ends the search or settles the sign has to come twice in a row.
            if (side == 0 or pivot == 0) and last_side.get(n) != side:
                last_side[n] = side
            elif side == 0:
                found[n] = (pivot, *brackets.pop(n))
            else:
                brackets[n] = (pivot, high) if side > 0 else (low, pivot)
                last_side.pop(n, None)
    return found


def _roundest(low: float, high: float) -> float:
    """The number with the fewest digits near the middle. Constants are round, so this soon meets them."""
    middle, room = (low + high) / 2, (high - low) / 4
    digits = -math.floor(math.log10(max(abs(low), abs(high)))) - 1
    while abs(round(middle, digits) - middle) > room:
        digits += 1
    return round(middle, digits) + 0.0


def _sides(values: Values, pivots: dict[int, float]) -> Products:
    """A unit votes 1/2 if its values lie above the pivot, -1/2 if below, and 0 if at it or on both sides.

    One that has only zeros abstains, as it was not counted among the voters.
    """

    def factors(chunk: Episodes, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        columns, firsts = values(chunk, owners), first_rows(owners)
        above, below = (
            np.logical_or.reduceat([side(columns[n], pivot) for n, pivot in pivots.items()], firsts, axis=1)
            for side in (np.greater, np.less)
        )
        voting = np.logical_or.reduceat([np.abs(columns[n]) > 0 for n in pivots], firsts, axis=1)
        return firsts, np.ones((len(firsts), 1)), (voting * (above / 2 - below / 2)).T

    return Products(factors, len(pivots) ** 0.5 / 2)
