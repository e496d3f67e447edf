"""The one rule that tells data from noise in a noisy sum."""

import numpy as np
from scipy.special import ndtri

# The chance that noise alone passes for data, in one family of sums that are judged together.
FALSE_ALARM = 1e-4


def threshold(deviation: float, tests: int = 1) -> float:
    """Noise lifts any of `tests` empty sums above this with chance at most FALSE_ALARM (Bonferroni)."""
    return -deviation * float(ndtri(FALSE_ALARM / max(tests, 1)))


def beyond_noise(values: np.ndarray, deviation: float) -> np.ndarray:
    """Shrinks each column, so that of one which is mostly noise little is kept (James and Stein 1961)."""
    excess = max(len(values) - 2, 0) * deviation**2
    return values * (1 - excess / np.square(values).sum(0).clip(1e-30)).clip(0)
