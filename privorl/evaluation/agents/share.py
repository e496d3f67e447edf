"""The share of the real data's score that an agent keeps on synthetic data, and how sure that figure is."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

CONFIDENCE = 0.95
# An interval that reaches no further from the share than this needs no more seeds.
PRECISION = 0.15
# A wider interval that holds this share cannot tell a good release from a bad one.
GOOD_SHARE = 0.75
# A few seeds often agree by luck, which would give too narrow an interval and stop the adding of seeds. So
# the variance is worked out as if one more seed had missed the share by this much.
UNSEEN_STRAY = 0.2

Interval = tuple[float, float]


def share_interval(synthetic: ArrayLike, real: ArrayLike) -> Interval | None:
    """Fieller's interval for the ratio of the mean gains over the baseline, which are paired by seed.

    None where it is unbounded: with one seed, or where the real gain may be zero.
    """
    gains = np.array([synthetic, real], np.float64)
    if (seeds := gains.shape[1]) < 2:
        return None
    top, bottom = gains.mean(1)
    covariance = np.cov(gains)
    covariance[0, 0] += (UNSEEN_STRAY * bottom) ** 2 / (seeds - 1)
    margin = covariance / seeds * special.stdtrit(seeds - 1, (1 + CONFIDENCE) / 2) ** 2
    # The shares s for which a t-test finds no difference between `synthetic` and s times `real`.
    a, b, c = bottom**2 - margin[1, 1], top * bottom - margin[0, 1], top**2 - margin[0, 0]
    if a <= 0 or bottom <= 0:
        return None
    root = np.sqrt(b * b - a * c)
    return float((b - root) / a), float((b + root) / a)


def is_precise(share: float, interval: Interval | None) -> bool:
    return interval is not None and max(share - interval[0], interval[1] - share) <= PRECISION


def is_undecided(share: float, interval: Interval | None) -> bool:
    return interval is None or (interval[0] < GOOD_SHARE < interval[1] and not is_precise(share, interval))
