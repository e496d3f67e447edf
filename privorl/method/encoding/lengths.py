"""How long episodes are, how they end, what they earn, and how much data a person has."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.optimize import isotonic_regression

from privorl.data.episodes import Episodes
from privorl.data.layout import Layout
from privorl.data.limits import MAX_EPISODE_STEPS
from privorl.method.encoding.ranges import Range, estimate_ranges
from privorl.method.pool import Pool
from privorl.method.significance import threshold
from privorl.privacy.sums import Histogram, Histograms

BINS = 8
# Lengths up to this also have a bin each, to find time limits.
EXACT = 5000
# With too few units to see any length, episodes are about this long.
BLIND = Range(1, 10, 1, 10)
# A table's lengths may have a tail, out to this many times their range. It is measured with this share.
TAIL, TAIL_SHARE = 4, 0.3


def estimate_lengths(pool: Pool, people: bool, layout: Layout) -> dict[str, Any]:
    """Fields of an Encoding."""
    longest = min(layout.max_steps or MAX_EPISODE_STEPS, MAX_EPISODE_STEPS)

    def sizes(chunk: Episodes, owners: np.ndarray) -> list[np.ndarray]:
        """For each row: its episode's return and length, and its person's episodes."""
        each = [np.nan_to_num(chunk.returns), chunk.lengths.clip(max=longest)]
        if people:
            of = owners[chunk.offsets[:-1]]
            each.append(np.bincount(of)[of])
        return [np.repeat(x, chunk.lengths) for x in each]

    search, whole = pool.part(0.7), [False, True, True][: 2 + people]
    earned, *reaches = estimate_ranges(search, sizes, whole, needed=whole, search_share=0.57)
    pool.give_back(search)
    edges = [_edges(reach or BLIND, longest if n == 0 else np.inf) for n, reach in enumerate(reaches)]
    exact = int(min(edges[0][-1], EXACT))

    def tabulate(chunk: Episodes, owners: np.ndarray) -> Iterator[Histogram]:
        rows, truncated = chunk.offsets[:-1], ~chunk.terminated
        _, lengths, *episodes = (x[rows] for x in sizes(chunk, owners))
        yield Histogram(2 * len(edges[0]) - 2, 2 * np.searchsorted(edges[0][1:-1], lengths) + truncated, rows)
        yield Histogram(2 * exact + 2, 2 * (lengths.clip(max=exact + 1) - 1) + truncated, rows)
        if people:
            yield Histogram(len(edges[1]) - 1, np.searchsorted(edges[1][1:-1], episodes[0]), rows)

    reach = int(edges[0][-2])
    tail = _tail(pool, reach, longest) if layout.table and reach > 1 and edges[0][-1] < longest else None
    varies = earned is not None and earned.inner_high > earned.inner_low
    noisy = pool.sum(Histograms(2 + people, tabulate), pool.left * (0.55 if varies else 1))
    coarse, fine = (counts.reshape(-1, 2) for counts in noisy.sums[:2])
    chances = _distribution(edges[0], coarse, fine[:-1], noisy.deviation)
    # A peak beyond the range is a time limit, which no episode passes.
    if tail is not None and not (fine[reach:-1] > threshold(noisy.deviation, fine.size)).any():
        chances = _joined(chances, reach, tail)
    steps = np.arange(1, len(chances) + 1)
    episodes = 1.0
    if people:
        shares = _kept(noisy.sums[2], noisy.deviation, always=True)
        episodes = float(shares @ (edges[1][:-1] + 1 + edges[1][1:]) / 2 / shares.sum())
    most = steps[min(int(np.searchsorted(chances.sum(1).cumsum(), 0.92)), len(steps) - 1)]
    fields = {
        "lengths": tuple(map(tuple, chances.tolist())),
        "steps_per_unit": float(chances.sum(1) @ steps) * episodes,
        "episodes_per_unit": episodes,
        "most_steps": float(most) * episodes,
    }
    return fields | ({"returns": _returns(pool, earned)} if earned and varies else {})


def _edges(reach: Range, most: float) -> np.ndarray:
    """Bins of whole numbers, each open below. The first and the last take what lies outside the range."""
    low, high = (min(max(1, x), most) for x in (np.ceil(reach.low), np.floor(reach.high)))
    inner = np.floor(np.geomspace(low, max(low, high), BINS + 1) + 1e-6)
    return np.unique(np.r_[(low - 1) * 2 // 3, low - 1, inner, min(most, high * 1.4 // 1 + 2)]).astype(
        np.int64
    )


def _kept(counts: np.ndarray, noise: float, always: bool = False) -> np.ndarray:
    """The bins from the first to the last that stands out. Data that is spread thinly counts as a whole."""
    sure = np.flatnonzero(counts > threshold(noise, len(counts)))
    kept = np.zeros(len(counts), bool)
    if len(sure):
        kept[sure[0] : sure[-1] + 1] = True
    for side in np.split(np.arange(len(counts)), [sure[0], sure[-1] + 1])[::2] if len(sure) else [~kept]:
        kept[side] = counts[side].sum() > threshold(noise * len(counts[side]) ** 0.5) or (
            always and not len(sure)
        )
    return np.where(kept, counts.clip(1e-9), 0)


def _distribution(edges: np.ndarray, coarse: np.ndarray, exact: np.ndarray, noise: float) -> np.ndarray:
    """For each length from 1, the chances of each ending: peaks, and the rest evenly within its bin."""
    chances = np.zeros((edges[-1], 2))
    chances[: len(exact)] = np.where(exact > threshold(noise, exact.size), exact, 0)
    for way, own in enumerate(chances.T):
        bins = np.split(own[edges[0] :], edges[1:-1] - edges[0])
        peaks = np.array([np.count_nonzero(part) for part in bins])
        # A peak's noise is in the rest of its bin too.
        spread = np.sqrt(1 + peaks)
        rest = (coarse[:, way] - [part.sum() for part in bins]) / spread
        likelier = way == coarse.sum(0).argmax() and not chances.any()
        for part, mass in zip(bins, _kept(rest, noise, always=likelier) * spread, strict=True):
            part[part == 0] = mass / max(1, (part == 0).sum())
    return chances[: np.flatnonzero(chances.any(1))[-1] + 1] / chances.sum()


def _tail(pool: Pool, reach: int, longest: int) -> np.ndarray | None:
    """The chance of each length beyond `reach`, if such episodes stand out from the noise.

    Too few are that long for a histogram, yet they may hold a tenth of the rows. So their number goes on
    falling as it does from half that length, by a power law.
    """
    edges = np.array([reach // 2, reach])

    def tabulate(chunk: Episodes, _: np.ndarray) -> list[Histogram]:
        return [Histogram(3, np.searchsorted(edges, chunk.lengths), chunk.offsets[:-1])]

    noisy = pool.sum(Histograms(1, tabulate), TAIL_SHARE * pool.left)
    short, middling, beyond = noisy.sums[0].clip(0)
    if beyond < threshold(noisy.deviation):
        return None
    exponent = np.clip(np.log1p(middling / beyond) / np.log(edges[1] / edges[0]), 1, 50)
    passing = (np.arange(reach, min(TAIL * reach, longest) + 1) / reach) ** -exponent
    # It stops where no episode is expected any more.
    chances = -np.diff(passing[: max(2, np.count_nonzero(beyond * passing >= 1))])
    return chances / chances.sum() * beyond / (short + middling + beyond)


def _joined(chances: np.ndarray, reach: int, tail: np.ndarray) -> np.ndarray:
    """With the tail in place of the lengths beyond `reach`. They end as the longer half does."""
    body = np.pad(chances[:reach], ((0, max(0, reach - len(chances))), (0, 0)))
    if not (ways := chances[reach // 2 :].sum(0)).any() or not body.any():
        return chances
    return np.vstack([body / body.sum() * (1 - tail.sum()), np.outer(tail, ways / ways.sum())])


def _returns(pool: Pool, reach: Range) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """An even histogram, and then one whose bins follow it."""

    def below(edges: np.ndarray, share: float) -> np.ndarray:
        def tabulate(chunk: Episodes, _: np.ndarray) -> list[Histogram]:
            return [Histogram(len(edges) + 1, np.searchsorted(edges, chunk.returns), chunk.offsets[:-1])]

        counts = pool.sum(Histograms(1, tabulate), share).sums[0]
        return isotonic_regression(counts.cumsum()[:-1] / max(counts.sum(), 1)).x.clip(0, 1)

    # Off round numbers, where returns pile up and rounding would decide the bin.
    room = (reach.high - reach.low) / 97
    even = np.linspace(reach.low - room, reach.high + 1.3 * room, BINS + 1)
    blend = 0.75 * below(even, 0.3 * pool.left) + np.linspace(0, 0.25, len(even))
    edges = np.interp(np.linspace(blend[0], blend[-1], 12), blend, even)
    return tuple(edges.tolist()), tuple(np.diff(below(edges, pool.left), prepend=0, append=1).tolist())
