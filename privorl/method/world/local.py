"""Adds a table to a regression, for what polynomials cannot follow: a peak of reward, a goal, a corridor.

This is boosting on noisy sums of residuals, as in DP-EBM (Nori et al. 2021), on finer and finer grids.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from privorl.data.episodes import Episodes
from privorl.method.moments import Mean, Means, Rows
from privorl.method.significance import posterior_means, threshold
from privorl.method.world.linear import Lookup
from privorl.model.tables import Grid

# From a chunk and rows, the inputs and the residuals (row, output), which are about 1 in size.
Residuals = Callable[[Episodes, np.ndarray], tuple[np.ndarray, np.ndarray]]
# Inputs are ±1 at the ends of their spans.
REACH = 1.05
SIGNAL_A_CANDIDATE = 400
# Knots along a column: when selecting, and at most. Between these, they grow with the root of the signal.
COARSE_KNOTS, MOST_KNOTS, FINENESS = 8, 44, 1.3
# Pairs are formed from this many of the state's numbers.
PAIRED = 4
# A first guess at the norm of one unit's sums in a table.
USUAL_NORM = 0.2


def likely_pairs(
    predict: Callable[[np.ndarray], np.ndarray], reference: np.ndarray, states: Sequence[range]
) -> list[np.ndarray]:
    """Pairs of the state's numbers, first those on which the fit so far depends most. This costs nothing.

    Each is a matrix (input, axis). An axis blends a number before and after the step as the fit does.
    """
    usual = predict(reference)

    def importance(*places: int) -> float:
        shuffled = reference.copy()
        shuffled[:, places] = reference[::-1, places]
        return float(np.abs(predict(shuffled) - usual).mean()) + 1e-12

    ranked = sorted(zip(*states, strict=True), key=lambda places: -importance(*places))[:PAIRED]
    blend = np.array([sum(map(importance, own)) for own in zip(*ranked, strict=True)])
    axes = np.zeros((reference.shape[1], len(ranked)))
    for axis, places in enumerate(ranked):
        axes[places, axis] = blend / blend.sum()
    pairs = [[first, later] for later in range(len(ranked)) for first in range(later)]
    return [axes[:, pair] for pair in pairs] or [axes] * len(ranked)


def _blank(axes: np.ndarray, knots: int, outputs: int) -> Lookup:
    count = axes.shape[1]
    grid = Grid(columns=range(count), knots=[np.linspace(-REACH, REACH, knots).tolist()] * count)
    return Lookup(axes, grid, np.zeros((grid.size, outputs)))


class TablePlan(NamedTuple):
    # Of the regression's budget.
    share: float
    # Where the state's numbers lie among the inputs: after the step, and perhaps before it.
    states: Sequence[range]
    # The rows that a sum reads, and about how many those are in all.
    rows: Rows
    rows_read: float


@dataclass
class LocalFit:
    """`select` comes first. If that finds nothing, the other steps spend nothing."""

    means: Means
    residuals: Residuals
    outputs: int
    rows_read: float
    # For chances, which are cut at zero, so that noise could only add to them.
    cautious: bool
    table: Lookup | None = None

    def select(self, share: float, candidates: Sequence[np.ndarray]) -> None:
        """Of the first candidates, the one along which the residuals are least like noise.

        Each further candidate adds to the noise of all, so with little signal the first is taken untried.
        """
        signal = self.means.pool.signal
        candidates = candidates[: max(1, round(signal / SIGNAL_A_CANDIDATE))]
        if len(candidates) > 1:
            gains = self._gains(candidates, 0.6 * share)
            candidates = [candidates[int(gains.argmax())]] if gains.any() else []
        if candidates:
            knots = round(np.clip(FINENESS * signal**0.5, COARSE_KNOTS, MOST_KNOTS))
            self.table = _blank(candidates[0], knots, self.outputs)
            self.visits = self._sums([self.table], 0.4 * share, counting=True)

    def refine(self, share: float, fineness: float) -> None:
        """Adds the mean residual around each knot of a grid that is this fine beside the table's own."""
        if (table := self.table) is None:
            return
        coarse = _blank(table.axes, max(3, round(fineness * len(table.grid.knots[0]))), self.outputs)
        coarsening = coarse.grid.spread(np.array(list(itertools.product(*table.grid.knots))))
        visits = (coarsening.T @ self.visits.value).clip(0)
        doubt = self.visits.noise * np.sqrt(coarsening.power(2).sum(0))[:, None]

        found = self._sums([coarse], share)
        # Only some rows are read, and their own scatter is noise too.
        noise = np.sqrt(found.noise**2 + visits / self.rows_read / 2)
        scores = found.value / noise
        if self.cautious:
            sums = found.value * (np.abs(scores) > threshold(1.0))
        else:
            sums = noise * posterior_means(scores.ravel(), 1.0).reshape(scores.shape)
        change = sums / (visits + doubt + 1 / self.rows_read)
        self.table = replace(table, values=table.values + coarsening @ change)

    def align(self, share: float, states: Sequence[range]) -> None:
        """A Gauss-Newton step in how the axes blend the state before and after. Terms tell that poorly."""
        if (table := self.table) is None:
            return
        after, before = (list(places) for places in states)
        later = np.zeros_like(table.axes)
        later[after] = table.axes[after] + table.axes[before]
        later[before] = -later[after]
        ahead, behind = (replace(table, axes=table.axes + side * later / 2) for side in (1, -1))

        def vectors(chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            inputs, residuals = self.residuals(chunk, rows)
            slopes = ahead(inputs) - behind(inputs)
            products = np.column_stack([(slopes * other).sum(1) for other in (slopes, residuals)])
            return np.ones((len(rows), 1)), products

        found = self.means(vectors, share, 2, USUAL_NORM)
        (curvature, gradient), blend = found.value[0], table.axes[after].max()
        step = np.clip(gradient / (max(curvature, 0) + threshold(found.noise) + 1e-12), -blend, 1 - blend)
        self.table = replace(table, axes=table.axes + step * later)

    def _gains(self, candidates: Sequence[np.ndarray], share: float) -> np.ndarray:
        """Roughly the squared error that each table would remove, or 0 where that may be noise."""
        found = self._sums([_blank(axes, COARSE_KNOTS, self.outputs) for axes in candidates], share)
        scores = (found.value / found.noise).reshape(len(candidates), -1)
        gains = (scores**2 - 1).sum(1)
        peaked = np.abs(scores).max(1) > threshold(1.0, scores.size)
        broad = gains > threshold((2 * scores.shape[1]) ** 0.5, len(candidates))
        return (peaked | broad) * gains.clip(1)

    def _sums(self, tables: Sequence[Lookup], share: float, counting: bool = False) -> Mean:
        """(knot, output), for one table after another."""
        outputs = 1 if counting else self.outputs

        def entries(chunk: Episodes, _: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
            rows, weights = self.means.rows(chunk)
            inputs, residuals = self.residuals(chunk, rows)
            values = weights[:, None] * (1 if counting else residuals)
            spread = sparse.hstack([table.spread(inputs) for table in tables], "csr")
            return rows, sparse.hstack([sparse.diags_array(own) @ spread for own in values.T], "csr")

        size = sum(table.grid.size for table in tables) * outputs
        found = self.means.cells(entries, share, size**0.5, USUAL_NORM * len(tables) ** 0.5)
        return Mean(found.value.reshape(outputs, -1).T, found.noise, found.clip)
