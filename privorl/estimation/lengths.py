"""How long episodes are, how they end, and how much data a unit has."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.limits import MAX_EPISODE_STEPS
from privorl.estimation.scales import Measure
from privorl.estimation.support import occupied
from privorl.privacy.plan import Unit
from privorl.privacy.sums import Histogram, Histograms

# The last length of each bin: exact at first, then two fifths longer each time.
EDGES = np.unique(np.ceil(np.append(np.arange(1, 9), 8 * 1.4 ** np.arange(1, 50)))).astype(np.int64)
# Lengths up to this also have a bin each, to find time limits.
EXACT = 5000
# With too few units to see any length, episodes are no longer than this.
FALLBACK_BINS = 10


def estimate_lengths(unit: Unit, max_steps: int | None, measure: Measure) -> dict[str, Any]:
    """Fields of an Encoding."""
    longest = min(max_steps or MAX_EPISODE_STEPS, MAX_EPISODE_STEPS)
    coarse_bins, exact_bins = int(np.searchsorted(EDGES, longest)) + 1, min(longest, EXACT) + 1

    def tabulate(chunk: Episodes, owners: np.ndarray) -> Iterator[Histogram]:
        rows, lengths, truncated = chunk.offsets[:-1], chunk.lengths.clip(max=longest), ~chunk.terminated
        yield Histogram(2 * coarse_bins, 2 * np.searchsorted(EDGES, lengths) + truncated, rows)
        yield Histogram(2 * exact_bins, 2 * (lengths.clip(max=exact_bins) - 1) + truncated, rows)
        if unit == "person":
            firsts = np.flatnonzero(np.diff(owners, prepend=-1))
            yield Histogram(len(EDGES), np.searchsorted(EDGES, np.bincount(owners)), firsts)
            yield Histogram(len(EDGES), np.searchsorted(EDGES, np.bincount(owners[rows])), firsts)

    noisy = measure("lengths", Histograms(4 if unit == "person" else 2, tabulate))
    coarse, exact = (table.reshape(-1, 2) for table in noisy.sums[:2])
    chances = _distribution(coarse, exact[:-1], longest, noisy.deviation)
    steps, episodes = chances.sum(1), np.ones(1)
    sizes = np.arange(1, len(steps) + 1)
    middles = (np.append(0, EDGES[:-1]) + 1 + EDGES) / 2
    if unit == "person":
        episodes = _cleaned(noisy.sums[3], noisy.deviation)
        if episodes[0] < 1:
            steps, sizes = _cleaned(noisy.sums[2], noisy.deviation), middles
    return {
        "lengths": tuple(map(tuple, chances.tolist())),
        "steps_per_unit": float(steps @ sizes),
        "episodes_per_unit": float(episodes @ middles[: len(episodes)]),
        "most_steps": float(sizes[min(int(np.searchsorted(steps.cumsum(), 0.92)), len(sizes) - 1)]),
    }


def _cleaned(counts: np.ndarray, noise: float) -> np.ndarray:
    """Shares that are zero wherever the counts look like noise alone."""
    first, last = occupied(counts, noise) or (0, min(FALLBACK_BINS, len(counts)) - 1)
    # A stray bin far from the rest would decide the mean.
    while last > first + 3 and counts[last] < 6 * noise and counts[last - 3 : last].sum() < 3 * noise:
        last = first + (occupied(counts[first:last], noise) or (0, 0))[1]
    shares = np.zeros(len(counts))
    shares[first : last + 1] = counts[first : last + 1].clip(1e-9)
    return shares / shares.sum()


def _distribution(coarse: np.ndarray, exact: np.ndarray, longest: int, noise: float) -> np.ndarray:
    bins = np.flatnonzero(_cleaned(coarse.sum(1), noise * math.sqrt(2)))
    totals = coarse[bins].sum(0)
    # A way of ending that noise alone could explain does not occur.
    occurs = (totals > 3.5 * noise * math.sqrt(len(bins))) | (coarse[bins].max(0) > 4.5 * noise)
    occurs[totals.argmax()] = True
    chances = np.zeros((min(EDGES[bins[-1]], longest), 2))
    for way in np.flatnonzero(occurs):
        first, last = occupied(coarse[bins, way], noise) or (0, len(bins) - 1)
        for n in bins[first : last + 1]:
            span = slice(EDGES[n - 1] if n else 0, EDGES[n])
            within, mass = chances[span, way], max(coarse[n, way], 1e-9)
            seen = exact[span, way]
            within[: len(seen)] = np.where(seen > 4.5 * noise, seen, 0)
            peaks, rest = within > 0, mass - within.sum()
            if not peaks.all() and (rest > 3 * noise * math.sqrt(1 + peaks.sum()) or not peaks.any()):
                within[~peaks] = rest / (~peaks).sum()
            within *= mass / within.sum()
    return chances[: np.flatnonzero(chances.any(1))[-1] + 1] / chances.sum()
