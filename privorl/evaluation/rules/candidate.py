"""A rule that is ready for the exact test."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from privorl.data.frame import Frame
from privorl.rules.propose.proposal import MIN_ROWS, SLIPS

Kind = Literal["time", "range", "change", "identity", "order", "combination"]


@dataclass(frozen=True)
class Candidate:
    kind: Kind
    columns: tuple[str, ...]
    # Completes "rows have ...".
    breach: str
    # 1 for each row that breaks it, 0 for one that keeps it, and NaN for one that it does not apply to.
    breaks: Callable[[Frame], np.ndarray]
    # One of the two: an expression for `rules`, or a line that replaces the schema's own.
    rule: str | None = None
    line: str | None = None
    # Below 1 where rows miss it only narrowly.
    weight: float = 1.0

    def holds(self, frame: Frame) -> bool:
        """But for a few slips."""
        broken = self.breaks(frame)
        applies = np.isfinite(broken).sum()
        return bool(applies >= MIN_ROWS and np.nansum(broken) <= SLIPS * applies)
