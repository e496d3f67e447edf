"""Signs that a flat file's flags are not the ends of its episodes.

An episode that is cut in two counts twice, and so has a weaker guarantee. These checks look across rows, so
they only ever refuse and name an option.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from privorl.formats.assembly import Arrays
from privorl.formats.flat.ends import Signals, meaning

# The rows and columns that are searched for leaps.
SAMPLE = 20_000, 64
# This many rows of zeros at a file's end are a buffer's unfilled part.
BLANK_ROWS = 16
# This many ends right after another are no accident.
END_RUNS = 3
# Where this share of episodes ends in the next one's first observation, that is no accident.
SHIFTED = 0.9


class Doubt(NamedTuple):
    cause: str
    rules: tuple[str, ...]

    def message(self, place: str) -> str:
        choices = "; ".join(f"--ends {rule} if {meaning(rule)}" for rule in self.rules)
        return f"{place}: {self.cause} Pass {choices}."


def doubt_flags(signals: Signals, last: np.ndarray, observations: Arrays) -> Doubt | None:
    """Why `last`, which the file's names gave, may be wrong."""
    terminals, timeouts, follows = signals
    flagged = terminals | timeouts
    if flagged.all():
        return None
    if not flagged.any():
        rules = (*["jumps"] * (follows is not None), "N", "rows", "single")
        return Doubt("no flag marks the end of an episode.", rules)
    if follows is not None and (jumps := np.count_nonzero(~follows[:-1] & ~flagged[:-1])):
        cause = (
            f"{jumps:,} row(s) have no end flag, yet the next row does not carry on from their next "
            "observation. Flags are missing, or the rows are shuffled and can only be protected as "
            "transitions."
        )
        return Doubt(cause, ("jumps", "flags"))
    if doubt := _doubt_terminals(signals, last):
        return doubt
    if follows is None and (leaps := _leaps(observations, last)):
        cause = f"the observations jump {leaps:,} times where no flag is, so the flags may be out of step."
        return Doubt(cause, ("N", "flags"))
    return None


def _doubt_terminals(signals: Signals, last: np.ndarray) -> Doubt | None:
    """Terminal flags can mark a state, such as a goal, and end nothing."""
    terminals, timeouts, follows = signals
    # For each terminal flag that cuts, whether the observations may run on through it.
    runs_on = np.True_ if follows is None else follows[:-1][(terminals & ~timeouts)[:-1]]
    cuts = np.flatnonzero(timeouts)
    goals = "timeouts" if len(cuts) else "single"
    if (repeats := np.count_nonzero(signals.repeated)) and runs_on.any():
        cause = (
            f"{repeats:,} of {np.count_nonzero(terminals):,} terminal flags come right after another. They "
            "may be one-step episodes, repeat one ending, or only mark goals."
        )
        return Doubt(cause, ("flags", "runs", *["restarts"] * (follows is not None), goals))
    if follows is not None and runs_on.any() and runs_on.all() and not len(cuts):
        cause = "the next observations run on through every terminal flag, so the flags may only mark goals."
        return Doubt(cause, ("flags", goals))
    # A time limit that comes at fixed intervals was not restarted by the terminal flags in between.
    regular = len(cuts) > 2 and np.ptp(np.diff(cuts)) == 0 and abs(cuts[0] + 1 - (cuts[1] - cuts[0])) <= 1
    rows = np.flatnonzero(last)
    if regular and not repeats and np.ptp(np.diff(rows, prepend=-1)[timeouts[rows]]) > 1:
        cause = "timeouts come at fixed intervals whatever the terminal flags, so those may only mark goals."
        return Doubt(cause, ("flags", goals))
    return None


def doubt_runs(ends: np.ndarray, follows: np.ndarray | None) -> Doubt | None:
    """For flags that mark either kind of end. Some tools leave one set until they reset."""
    count = np.count_nonzero(ends[:-1] & ends[1:] & (follows is None or follows[:-1]))
    cause = f"{count:,} end flags come right after another, so a flag may stay set until a reset."
    return Doubt(cause, ("N", "flags")) if count >= END_RUNS and not ends.all() else None


def _leaps(observations: Arrays, last: np.ndarray) -> int:
    """How often smooth observations start afresh inside an episode, if that is too often for chance."""
    rows, columns = SAMPLE
    floats = [a[:rows].reshape(len(a[:rows]), -1) for a in observations.values() if a.dtype.kind == "f"]
    if not floats or len(last) < 4 or any(len(array) != len(last) for array in observations.values()):
        return 0
    with np.errstate(all="ignore"):
        x = np.hstack([array[:, :columns] for array in floats])[:, :columns].astype(float)
        spread = x.std(0)
        moves = np.abs(np.diff(x[:, spread > 0], axis=0)) / spread[spread > 0]
    if not moves.size:
        return 0
    # In standard deviations. A restart moves most columns far, where an angle's wrap or a new goal moves few.
    overall, most = moves.mean(1), np.quantile(moves, 0.5, axis=1, method="lower")
    inside = ~last[: len(moves)]
    around = np.where(inside, overall, 0)
    leaps = (inside & (overall > 0.4))[1:-1] & (most[1:-1] > 2 * np.maximum(around[:-2], around[2:]))
    smooth = inside.any() and 0 < np.median(overall[inside]) < 0.3
    count = int(leaps.sum())
    return count if smooth and count >= max(3, np.count_nonzero(~inside) / 5) else 0


def is_shifted(follows: np.ndarray, last: np.ndarray) -> bool:
    """Files made by shifting the observations give each last step the next episode's first one."""
    ends = np.flatnonzero(last)
    return 1 < len(ends) < len(last) and bool(follows[ends[:-1]].mean() >= SHIFTED)


def is_unfilled(arrays: Iterable[np.ndarray], steps: int) -> bool:
    tails = (array[-BLANK_ROWS:] for array in arrays if array.dtype.kind in "biuf")
    return steps > BLANK_ROWS and not any(tail.any() for tail in tails)
