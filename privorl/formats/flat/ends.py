"""Where the episodes of a flat file end. The rule follows from the file's names or from --ends."""

from typing import NamedTuple

import numpy as np

from privorl.data.options import ENDS
from privorl.errors import InputError
from privorl.formats.assembly import Arrays
from privorl.formats.coding import BLOCK


class Signals(NamedTuple):
    """A flag for each row."""

    terminals: np.ndarray
    timeouts: np.ndarray
    # From `find_follows`. None without next observations.
    follows: np.ndarray | None

    @property
    def repeated(self) -> np.ndarray:
        """The terminal flags that another follows with no timeout in between."""
        return self.terminals & ~self.timeouts & np.append(self.terminals[1:], False)


def meaning(rule: str) -> str:
    return ENDS.get(rule, f"every episode has {rule} steps")


def apply_rule(rule: str, signals: Signals, place: str) -> np.ndarray:
    """True on each episode's last row."""
    terminals, timeouts, follows = signals
    if rule == "flags":
        last = terminals | timeouts
    elif rule == "runs":
        last = (terminals | timeouts) & ~signals.repeated
    elif rule == "timeouts":
        last = timeouts.copy()
    elif rule in ("jumps", "restarts"):
        if follows is None:
            raise InputError(
                f"{place} has no next observations, which --ends {rule} needs. Choose another rule."
            )
        last = ~follows if rule == "jumps" else timeouts | (terminals & ~follows)
    elif rule in ("rows", "single"):
        last = np.full(len(terminals), rule == "rows")
    else:
        if len(terminals) % int(rule):
            raise InputError(
                f"{place}: {len(terminals):,} rows are not whole episodes of {rule}. Check --ends."
            )
        last = np.zeros(len(terminals), bool)
        last[int(rule) - 1 :: int(rule)] = True
    last[-1] = True
    return last


def find_follows(observations: Arrays, following: Arrays, steps: int) -> np.ndarray:
    """Whether each row's next observation is the next row's observation."""
    result = np.ones(steps, bool)
    result[-1] = False
    for name, array in observations.items():
        now, then = array.reshape(steps, -1)[1:], following[name].reshape(steps, -1)[:-1]
        for start in range(0, steps - 1, BLOCK):
            rows = slice(start, start + BLOCK)
            result[:-1][rows] &= _same(now[rows], then[rows]).all(1)
    return result


@np.errstate(over="ignore")
def _same(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Either may have been saved in 32 bits. The types cannot tell: one wide row widens a whole list."""
    return (one == other) | (one.astype(np.float32) == other) | (one == other.astype(np.float32))
