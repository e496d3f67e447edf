"""The grid that a table's times may lie on. The time is a frame's first variable."""

import numpy as np

from privorl.data.frame import Frame
from privorl.data.rows import common_values
from privorl.data.times import DAY, TimeGrid

# A step this much finer than the usual gap is only the precision at which times were written.
FINEST = 0.02
# A usual step occurs in this share of the gaps, and a usual time in this share of the episodes.
USUAL_STEP, USUAL_TIME = 0.05, 0.002
MOST_TIMES = 200


def has_time(frame: Frame) -> bool:
    return frame.variables[0].role == "time"


def steps(frame: Frame) -> list[TimeGrid]:
    """Regular steps from the widest down, with no time to count them from."""
    times, date = np.unique(frame.values[:, 0]), frame.variables[0].date
    gaps = frame.following[:, 0] - frame.values[:, 0]
    gaps, sizes = gaps[gaps > 0], {1.0}
    # Within episodes, and between any two times that occur.
    for differences in gaps, np.diff(times):
        differences = np.rint(differences * DAY) / DAY if date else differences.round(9)
        sizes |= {float(x) for x in common_values(differences, 3) if (differences == x).mean() > USUAL_STEP}
    least = FINEST * (np.median(gaps) if len(gaps) else FINEST * np.ptp(times))
    months = [TimeGrid(step=count, months=True) for count in (12, 6, 3, 1)] if date else []
    return months + [TimeGrid(step=size) for size in sorted(sizes, reverse=True) if size > least]


def usual_times(frame: Frame) -> np.ndarray:
    """The times that a list may hold. Empty unless a short one covers most of the rows."""
    times, counts = np.unique(frame.values[:, 0], return_counts=True)
    usual = counts >= max(2, USUAL_TIME * len(np.unique(frame.episodes)))
    return times[usual] if counts[usual].sum() > len(frame) / 2 and usual.sum() <= MOST_TIMES else times[:0]
