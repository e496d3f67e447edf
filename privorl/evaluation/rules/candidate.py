"""What a search for rules proposes, and how it is written in a schema."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from privorl.data.frame import Frame, Variable
from privorl.data.times import moments
from privorl.rules import ExpressionError
from privorl.rules.syntax import label, parse

Kind = Literal["time", "range", "change", "identity", "order", "combination"]

# Real data has slips, so a rule may fail in this share of the rows that it applies to.
DIRTY = 0.01
# With fewer rows, much holds by chance.
MIN_ROWS = 30
# A release keeps six digits.
ROUNDING = 1e-5


@dataclass(frozen=True)
class Candidate:
    kind: Kind
    columns: tuple[str, ...]
    # Completes "rows have ...".
    breach: str
    # 1 for each row that breaks it, and 0 or NaN for one that keeps it or that it does not apply to.
    breaks: Callable[[Frame], np.ndarray]
    # One of the two: an expression for `rules`, or a line that replaces the schema's own.
    rule: str | None = None
    line: str | None = None
    # Below 1 where rows miss it only narrowly.
    weight: float = 1.0


def outside(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.where(np.isnan(values), np.nan, (values < low) | (values > high))


def limits(values: np.ndarray) -> tuple[float, float]:
    """The least and the greatest value, leaving out a few that lie far from the rest."""
    values = values[~np.isnan(values)]
    low, high = np.quantile(values, [DIRTY, 1 - DIRTY], method="nearest")
    near = values[(values >= low - (high - low)) & (values <= high + (high - low))]
    return float(near.min()), float(near.max())


def is_whole(values: np.ndarray) -> bool:
    return not (values % 1 > 0).any()


def round_out(value: float, width: float, up: bool) -> float:
    """To two digits of `width`, so that a bound is not one person's value."""
    places = 1 - math.floor(math.log10(width))
    return round((math.ceil if up else math.floor)(round(value * 10.0**places, 6)) / 10.0**places, places)


def name(variable: Variable) -> str:
    try:
        plain = (node := parse(variable.name)).op == "column" and node.value == variable.name
    except ExpressionError:
        plain = False
    return variable.name if plain else f"`{variable.name}`"


def constant(value: float) -> str:
    return f"{value + 0.0:.15g}"


def literal(variable: Variable, value: float) -> str:
    """One of a column's values in a rule."""
    if not variable.is_category:
        return variable.spell(value) if variable.date else constant(value)
    text = variable.values[int(value)]
    if isinstance(text, str):
        return f'"{text}"' if "'" in text else f"'{text}'"
    return str(text).lower()


def amounts(variable: Variable, values: np.ndarray) -> np.ndarray | None:
    """What a rule would calculate with. A category has that only if all its labels are numbers."""
    if not variable.is_category:
        return values
    labels = [label(value) for value in variable.values]
    if any(isinstance(value, str) for value in labels):
        return None
    return np.array([*labels, np.nan])[np.nan_to_num(values, nan=-1).astype(np.int64)]


def stored(variable: Variable, value: float) -> Any:
    """A value as a schema's key takes it."""
    if not variable.date:
        return int(value) if value % 1 == 0 and abs(value) < 1e15 else value
    moment = moments(np.array(value)).item()
    return moment.date() if value % 1 == 0 else moment
