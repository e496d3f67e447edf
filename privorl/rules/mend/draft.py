"""Drawn rows as vectors, which may still change."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from privorl.data.layout import Layout
from privorl.data.rows import TERMINATES, TRUNCATES, Rows, named_rows
from privorl.rules.syntax import Node

# Gives so many random numbers between 0 and 1.
Uniform = Callable[[int], np.ndarray]

# What it costs to move a value by its column's usual change. One that was just drawn costs 1.
# A value that others were drawn from moves less readily.
BUILT_UPON = 100.0
# A value that costs this much moves only for a declared rule.
LAST_RESORT = 1e6
FIXED = np.inf


@dataclass(frozen=True)
class Draft:
    # (row, place), in a `RowFormat`. A value that is not drawn yet is NaN, so a rule on it holds.
    rows: np.ndarray
    # The row before each, which is all NaN for an episode's first.
    before: np.ndarray
    # Of moving each value.
    costs: np.ndarray
    # (row, 3): whether each row may continue, terminate and be truncated.
    endings: np.ndarray

    def __getitem__(self, chosen: np.ndarray) -> "Draft":
        return Draft(self.rows[chosen], self.before[chosen], self.costs[chosen], self.endings[chosen])


@dataclass(frozen=True)
class Spread:
    """What the model knows of a column of numbers."""

    # The estimated bounds, and how far past them a found rule may take a value.
    low: float
    high: float
    room: float
    # What fills in a missing value.
    centre: float
    # The deviation of its values, and of their change in a step.
    deviation: float
    change: float
    # A skewed column is measured in multiples of hypot(value, knee).
    knee: float | None


class RowFormat:
    """The places in a row's vector: the layout's columns, then the table's time, then how the step ends."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.reward = layout, len(layout.columns) - 1
        self.state = slice(0, len(layout.observations))
        self.action = slice(self.state.stop, self.reward)
        self.time, self.end, self.width = self.reward + 1, self.reward + 2, self.reward + 3
        self.static = np.array([*(column.static for column in layout.columns), False, False])
        # A row that holds its own places gives each name's place.
        row = np.arange(self.width)[None]
        named = self._named(row, terminated=row[:, self.end], truncated=row[:, self.end])
        self.places = {name: int(place[0]) for name, place in named.columns.items()}
        self._read: dict[Node, list[int]] = {}

    def blank(self, count: int) -> np.ndarray:
        return np.full((count, self.width), np.nan)

    def named(self, rows: np.ndarray, before: np.ndarray | None = None) -> Rows:
        """For rules to read."""
        ends = rows[:, self.end]
        terminated, truncated = (np.where(np.isnan(ends), np.nan, ends == e) for e in (TERMINATES, TRUNCATES))
        named = self._named(rows, terminated, truncated)
        if before is None:
            return named
        return replace(named, previous=self.named(before), first=np.isnan(before[:, self.end]))

    def _named(self, rows: np.ndarray, terminated: np.ndarray, truncated: np.ndarray) -> Rows:
        parts = (rows[:, part] for part in (self.state, self.action, self.reward, self.time))
        return named_rows(self.layout, *parts, terminated=terminated, truncated=truncated)

    def read_by(self, tree: Node) -> list[int]:
        """The places that an expression reads in its own row."""
        if tree not in self._read:
            columns = (node for node in in_own_row(tree) if node.op == "column")
            self._read[tree] = sorted({self.places[str(node.value)] for node in columns})
        return self._read[tree]


def in_own_row(tree: Node) -> Iterator[Node]:
    """The nodes that are not about the row before."""
    if tree.op != "previous":
        yield tree
        for arg in tree.args:
            yield from in_own_row(arg)
