"""Which bins of a noisy histogram hold data."""

import math

import numpy as np


def pooled(counts: np.ndarray) -> np.ndarray:
    """Each bin with its two neighbours, scaled to one bin's noise, so that thinly spread data stands out."""
    return np.convolve(counts, np.ones(3), "same") / math.sqrt(3)


def occupied(counts: np.ndarray, deviation: float) -> tuple[int, int] | None:
    """The first and last bins that surely hold data, widened over neighbours that probably do."""
    sure = np.flatnonzero(counts > 4.5 * deviation)
    if not len(sure):
        sums = pooled(counts)
        if sums.max() < 3.5 * deviation:
            return None
        sure = np.array([sums.argmax()])
    first, last = int(sure[0]), int(sure[-1])

    def continues(beyond: np.ndarray) -> bool:
        return len(beyond) > 0 and max(beyond[0], beyond[:3].sum() / math.sqrt(3)) > 2.5 * deviation

    while continues(counts[:first][::-1]):
        first -= 1
    while continues(counts[last + 1 :]):
        last += 1
    return first, last
