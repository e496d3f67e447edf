"""Picks episodes so that their returns follow the noisy histogram. Errors add up over an episode's steps.

With one histogram to meet, quotas are exact and need no pool: usually nothing more is drawn. picker.py is for
many statistics at once, and always draws several times the output.
"""

from collections.abc import Callable

import numpy as np

from privorl.data.episodes import Episodes, concatenate
from privorl.model.encoding import Encoding

# A Kolmogorov-Smirnov distance that is left alone, beyond what chance gives a sample of that size.
CLOSE = 0.04


def match_returns(
    data: Episodes, redraw: Callable[[], Episodes], encoding: Encoding, redraws: int
) -> Episodes:
    """As many episodes as `data` has, from it and from further draws. None is repeated."""
    edges, shares = encoding.returns

    def below(some: Episodes) -> np.ndarray:
        return np.bincount(np.searchsorted(edges, some.returns), minlength=len(shares)).cumsum() / len(some)

    # No kind of episode is thinned out too far, since an agent learns from the model's mishaps.
    extra = ((1 - encoding.returns_pull) * np.diff(below(data), prepend=0) - shares).clip(0)
    target, pool = np.cumsum(shares + extra) / (1 + extra.sum()), data
    for _ in range(redraws):
        if np.abs(below(data) - target).max() <= CLOSE + len(data) ** -0.5:
            break
        pool = concatenate([pool, redraw()])
        wanted = np.diff(np.round(target * len(data)).astype(int), prepend=0)
        data = pool.select(_pick(np.searchsorted(edges, pool.returns), wanted))
    return data


def _pick(bins: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The first episodes of each bin. What a bin lacks comes from the nearest bins that have some left."""
    spare = np.bincount(bins, minlength=len(wanted))
    taken, missing = np.zeros_like(wanted), wanted.copy()
    for asking, giving in sorted(
        np.ndindex(len(wanted), len(wanted)), key=lambda pair: abs(pair[0] - pair[1])
    ):
        moved = min(missing[asking], spare[giving] - taken[giving])
        missing[asking] -= moved
        taken[giving] += moved
    return np.sort(np.concatenate([np.flatnonzero(bins == n)[:count] for n, count in enumerate(taken)]))
