"""A declared analysis, parsed: the rows that it reads, and its exact least squares."""

from dataclasses import dataclass

import numpy as np

from privorl.data.analyses import Analysis
from privorl.data.episodes import Episodes
from privorl.data.rows import episode_rows
from privorl.rules.evaluation import evaluate
from privorl.rules.syntax import Node

# A term counts as a combination of the others if they leave less than this share of its size unexplained.
COLLINEAR = 1e-7
# A larger value counts as not finite, since sums of its products would not be.
LARGEST = 1e50


@dataclass(frozen=True)
class Regression:
    name: str
    declared: Analysis
    outcome: Node
    terms: tuple[Node, ...]
    # Whether a row's values depend on other rows: through `within`, `previous` or the flag of truncation.
    needs_episodes: bool

    def design(self, data: Episodes, owners: np.ndarray | None = None) -> np.ndarray:
        """(row, column): a column for each coefficient, and then the outcome.

        A row in which a value is missing or not finite is all zeros, so that it drops out of every sum.
        `owners` numbers each row's unit from 0. By default a unit is an episode, as in a release. No unit's
        rows affect another's.
        """
        rows = episode_rows(data)
        columns = [evaluate(tree, rows) for tree in (*self.terms, self.outcome)]
        values = np.column_stack([np.ones(data.steps), *columns])
        values[~(abs(values) <= LARGEST).all(1)] = 0
        if not self.declared.within:
            return values
        owners = episode_owners(data) if owners is None else owners
        totals = np.add.reduceat(values, first_rows(owners))
        means = (totals / totals[:, :1].clip(1))[owners]
        deviations = values - values[:, :1] * means
        # What rounding leaves of a value that never changes must not pass for a change.
        return np.where(abs(deviations) > 1e-12 * abs(means), deviations, 0)[:, 1:]


def episode_owners(data: Episodes) -> np.ndarray:
    return np.repeat(np.arange(len(data)), data.lengths)


def first_rows(owners: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(owners, prepend=-1))


class LeastSquares:
    """Exact least squares over blocks of a design's rows. It keeps only the R of their QR decomposition."""

    def __init__(self, coefficients: int) -> None:
        self._triangle = np.zeros((coefficients + 1, coefficients + 1))

    @property
    def empty(self) -> bool:
        return not self._triangle.any()

    def add(self, design: np.ndarray) -> None:
        self._triangle = np.asarray(np.linalg.qr(np.vstack([self._triangle, design]), mode="r"))

    def solve(self) -> np.ndarray:
        """The coefficients, with NaN for those that the rows do not determine."""
        x, y = self._triangle[:, :-1], self._triangle[:, -1]
        sizes = np.linalg.norm(x, axis=0).clip(1e-100)
        inverse = np.linalg.pinv(x / sizes, COLLINEAR)
        determined = np.diag(inverse @ (x / sizes)) > 1 - COLLINEAR
        return np.where(determined, inverse @ y / sizes, np.nan)
