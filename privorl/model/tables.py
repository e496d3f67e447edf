"""Noisy tables over a few columns: where real episodes go, and how readily the model's states are kept."""

import math
from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, model_validator
from scipy import sparse

from privorl.data.episodes import UNLISTED, Episodes
from privorl.data.layout import Layout

# A model may come from anywhere, and a table's cost doubles with each column.
MOST_COLUMNS, MOST_TABLES = 3, 67
Chance = Annotated[float, Field(ge=0, le=1)]


class Grid(BaseModel, frozen=True, extra="forbid"):
    """A row is shared between the knots around it, so a table on this grid is linear between them."""

    columns: tuple[NonNegativeInt, ...] = Field(min_length=1, max_length=MOST_COLUMNS)
    # For each column, rising values. A row beyond them counts at the last. A category's are its codes.
    knots: tuple[tuple[FiniteFloat, ...], ...]

    @model_validator(mode="after")
    def _knots_rise(self) -> Self:
        rising = (len(axis) > 1 and (np.diff(axis) > 0).all() for axis in self.knots)
        if len(self.knots) != len(self.columns) or not all(rising):
            raise ValueError("a table's knots do not fit its columns")
        return self

    @property
    def size(self) -> int:
        return math.prod(map(len, self.knots))

    def spread(self, rows: np.ndarray) -> sparse.csr_array:
        """(row, knot): each row's weights, which add up to one. A row with a missing value has none."""
        places, weights = self._around(rows)
        firsts = np.arange(len(rows) + 1) * places.shape[1]
        return sparse.csr_array((weights.ravel(), places.ravel(), firsts), shape=(len(rows), self.size))

    def read(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The same as `spread(rows) @ values`, and quicker for the few rows of one step."""
        places, weights = self._around(rows)
        return np.einsum("rk,rk...->r...", weights, values[places])

    def _around(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places, weights = np.zeros((len(rows), 1), np.int32), np.ones((len(rows), 1))
        for column, axis in zip(self.columns, self.knots, strict=True):
            position = np.interp(rows[:, column], axis, np.arange(len(axis)))
            below = np.fmin(position, len(axis) - 2).astype(np.int32)[:, None]
            beyond = position[:, None] - below
            places = np.hstack([places * len(axis) + below, places * len(axis) + below + 1])
            weights = np.hstack([weights * (1 - beyond), weights * beyond])
        return places, np.where(weights > 0, weights, 0)

    def votes(self, rows: np.ndarray, lengths: np.ndarray) -> sparse.csr_array:
        """(episode, knot): the root of the share of an episode's rows at each knot, which has norm one.

        Plain shares would spend most of that norm on the few places where an episode lingers.
        """
        firsts = np.r_[0, lengths.cumsum()]
        means = sparse.csr_array((np.repeat(1 / lengths, lengths), np.arange(len(rows)), firsts))
        return (means @ self.spread(rows)).sqrt()


class Table(Grid, frozen=True):
    """Its columns are places in `Layout.columns`."""

    # The real episodes' votes, as shares of them all, and the deviation of the noise in each.
    shares: tuple[FiniteFloat, ...]
    noise: float = Field(ge=0, allow_inf_nan=False)
    # The chance that sampling keeps a state at each knot. Empty where it keeps them all.
    chances: tuple[Chance, ...] = ()
    # Sampling keeps no state whose first column of this table lies outside these limits.
    fence: tuple[FiniteFloat, FiniteFloat] | None = None

    @model_validator(mode="after")
    def _values_fit(self) -> Self:
        if len(self.shares) != self.size or len(self.chances) not in (0, self.size):
            raise ValueError("a table's values do not fit its knots")
        return self

    def check(self, layout: Layout) -> None:
        if max(self.columns) >= len(layout.observations if self.chances or self.fence else layout.columns):
            raise ValueError("a table does not fit the columns")

    def compare(self, rows: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shares of these episodes' votes, and how far chance alone would put each from the table's."""
        votes = self.votes(rows, lengths)
        total = max(votes.sum(), 1e-9)
        return votes.sum(0) / total, np.sqrt(self.noise**2 + votes.power(2).sum(0) / total**2)

    def distance(self, rows: np.ndarray, lengths: np.ndarray) -> float:
        ours, doubt = self.compare(rows, lengths)
        return excess(ours, np.array(self.shares), doubt)


def excess(ours: np.ndarray, theirs: np.ndarray, doubt: np.ndarray | float) -> float:
    """The share of `ours` that lies where `theirs` has less, beyond one deviation of doubt."""
    return float((ours - theirs.clip(0) - doubt).clip(0).sum())


def voters(data: Episodes, episodic: bool) -> tuple[np.ndarray, np.ndarray]:
    """The rows and lengths that `Grid.votes` takes. At transition level, each row votes for itself."""
    rows = np.hstack([data.observations, data.actions, data.rewards[:, None]])
    # A category that was withheld has no knot, and must not count as the first one.
    categories = np.array([column.kind == "category" for column in data.layout.columns])
    rows[categories & (rows == UNLISTED)] = np.nan
    return rows, data.lengths if episodic else np.ones(data.steps, np.int64)


def distances(tables: Sequence[Table], data: Episodes, episodic: bool) -> list[float]:
    rows, lengths = voters(data, episodic)
    return [table.distance(rows, lengths) for table in tables]
