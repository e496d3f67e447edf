"""What is compared: a column's value, or whether it meets a condition. The real data decides the list."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from privorl.data.frame import Frame
from privorl.data.rows import common_values
from privorl.evaluation.features import moments
from privorl.text import show

# A category counts with this many of its most common values.
MAX_LEVELS = 8
MAX_OUTCOMES = 64


@dataclass(frozen=True)
class Term:
    """A column, or whether it meets a condition such as `= 1`."""

    column: str
    condition: str = ""

    def __str__(self) -> str:
        return f"{self.column} {self.condition}".rstrip()

    @property
    def quoted(self) -> str:
        """For a sentence."""
        return f"{show(self.column)} {self.condition}".rstrip()


@dataclass(frozen=True)
class Quantity:
    """A term, and how to work it out from a frame's rows."""

    term: Term
    # Of its column among the frame's variables.
    index: int
    # The values above the first and up to the second count as 1. None takes the value itself.
    between: tuple[float, float] | None = None
    # A category's code that the term is set against.
    base: float | None = None

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return self.of(rows[:, self.index])

    def of(self, column: np.ndarray) -> np.ndarray:
        if self.between is None:
            return column
        return np.where(np.isnan(column), np.nan, (column > self.between[0]) & (column <= self.between[1]))


def levels(real: Frame, index: int) -> list[Quantity]:
    """An indicator for each common value of a category."""
    variable = real.variables[index]
    return [
        Quantity(Term(variable.name, f"= {variable.spell(code)}"), index, (code - 1, code))
        for code in common_values(real.values[:, index], MAX_LEVELS)
    ]


def contrasts(real: Frame, index: int) -> list[Quantity]:
    """A number itself, or each common value of a category against a base. None for a constant column."""
    variable, values = real.variables[index], real.values[:, index]
    if not variable.is_category:
        return [Quantity(Term(variable.name), index)] if len(np.unique(values[~np.isnan(values)])) > 1 else []
    common = levels(real, index)
    if len(common) < 2:
        return []
    # The base is the first value that a tenth of rows have, or else the most common.
    at = int(np.argmax([min(np.nanmean(level(real.values)), 0.1) for level in common]))
    base = common_values(values, MAX_LEVELS)[at]
    return [replace(level, base=base) for level in common[:at] + common[at + 1 :]]


def as_outcomes(real: Frame, indices: Sequence[int], limit: int = MAX_OUTCOMES) -> list[Quantity]:
    """Each number, and each value of a category. Of two values, one says all."""
    columns = [contrasts(real, i) for i in indices]
    columns = [levels(real, column[0].index) if len(column) > 1 else column for column in columns]
    return first_of_each(columns, limit)


def first_of_each(columns: list[list[Quantity]], limit: int) -> list[Quantity]:
    """Where there are too many, each column keeps its first quantity before any keeps a second."""
    ranked = sorted((pair for column in columns for pair in enumerate(column)), key=lambda pair: pair[0])
    return sorted((quantity for _, quantity in ranked[:limit]), key=lambda quantity: quantity.index)


def moving_columns(real: Frame, *roles: str) -> list[int]:
    """Those that change within an episode."""
    return [i for i in real.where(*roles) if not real.variables[i].static]


def grouping_columns(real: Frame) -> list[int]:
    """The observations that define subgroups: static categories, static numbers, then other categories."""
    variables = real.variables
    columns = [i for i in real.where("observation") if variables[i].static or variables[i].is_category]
    columns = [i for i in columns if contrasts(real, i)]
    return sorted(columns, key=lambda i: (not variables[i].static, not variables[i].is_category))


def subgroups(real: Frame, index: int) -> list[Quantity]:
    """The common values of a category, or the thirds of a number."""
    variable, values = real.variables[index], real.values[:, index]
    if variable.is_category:
        return levels(real, index)
    low, high = np.nanquantile(values, [1 / 3, 2 / 3], method="lower")
    a, b = variable.spell(low), variable.spell(high)
    parts = {f"≤ {a}": (-np.inf, low), f"above {a}, up to {b}": (low, high), f"> {b}": (high, np.inf)}
    return [Quantity(Term(variable.name, words), index, between) for words, between in parts.items()]


def share_deviation(real: np.ndarray, synthetic: np.ndarray) -> float:
    """An indicator's deviation at the mean of its two shares, so a rare value's small change is small."""
    share = (moments(real)[0] + moments(synthetic)[0]) / 2
    return (share * (1 - share)) ** 0.5 or 1.0
