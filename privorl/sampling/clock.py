"""Keeps the times of drawn rows on their grid. The model draws a start and gaps, and knows no grid."""

import math

import numpy as np

from privorl.data.times import DAY, TimeGrid
from privorl.model.encoding import Encoding


class Clock:
    """`declared` always holds. `grid` is the found one as far as that lies within it."""

    def __init__(self, encoding: Encoding) -> None:
        layout, found = encoding.layout, encoding.times
        places = {column.clock: i for i, column in enumerate(layout.observations)}
        self.start, self.gap = places["start"], places["gap"]
        bounds = (layout.table and layout.table.time_grid) or TimeGrid()
        self.declared = bounds if bounds.discrete else self._ticks(bounds, encoding)
        self.grid = (found and _within(found, bounds, self.declared)) or self.declared
        self.ends = math.isfinite(self.grid.last)
        # Where episodes use most of the grid, as in a balanced panel, a skipped point costs them a row.
        self.dense, self.ties = False, encoding.ties
        if self.ends and not self.ties and math.isfinite(self.grid.first):
            first, self._last = self.grid.index(np.array([self.grid.first, self.grid.last]))
            self.dense = self._last - first < 2 * len(encoding.lengths)

    def _ticks(self, bounds: TimeGrid, encoding: Encoding) -> TimeGrid:
        """With no grid, times are whole, or have as many digits as a table shows."""
        layout, gap, start = encoding.layout, encoding.scales[self.gap], encoding.scales[self.start]
        largest = max(abs(start.low), abs(start.high))
        step = 10.0 ** math.floor(math.log10(max(1e-4 * (gap.knee or gap.deviation), 1e-11 * largest, 1e-9)))
        if all(layout.observations[i].kind == "integer" for i in (self.start, self.gap)):
            step = 1.0
        elif layout.table and layout.table.time_type == "date":
            step = 1 / DAY
        return _narrowed(TimeGrid(step=min(step, 1.0)), bounds) or TimeGrid(values=(bounds.first,))

    def _latest(self, rows_after: np.ndarray | int) -> np.ndarray:
        """The latest time that leaves room for these rows."""
        return self.grid.at(np.asarray(self._last - rows_after, float))

    def begin(self, starts: np.ndarray, rows_after: int) -> np.ndarray:
        return self.grid.snap(np.minimum(starts, self._latest(rows_after)) if self.dense else starts)

    def advance(self, times: np.ndarray, gaps: np.ndarray, rows_after: np.ndarray) -> np.ndarray:
        """Infinite past the last time. `rows_after` the next one are needed, or -1 if that is not either."""
        later = self.grid.advance(times, gaps)
        # A given history may lie before the grid.
        later = np.maximum(later, self.grid.first)
        if self.ties:
            return np.where((gaps == 0) & self.grid.allows(times), times, later)
        if not self.dense:
            return later
        latest = np.maximum(self._latest(rows_after), self.grid.advance(times, 0 * gaps))
        return np.where(rows_after < 0, later, np.minimum(later, latest))


def _within(found: TimeGrid, bounds: TimeGrid, declared: TimeGrid) -> TimeGrid | None:
    if found.values is not None:
        listed = np.array(found.values)
        listed = listed[bounds.allows(listed)]
        return TimeGrid(values=tuple(np.unique(bounds.snap(listed)).tolist())) if len(listed) else None
    return _narrowed(found, bounds) if found.discrete and not bounds.discrete else _narrowed(declared, found)


def _narrowed(grid: TimeGrid, bounds: TimeGrid) -> TimeGrid | None:
    """The points of a discrete grid that lie within the bounds, if any do."""
    low, high = max(grid.first, bounds.first), min(grid.last, bounds.last)
    if grid.values is not None:
        listed = tuple(value for value in grid.values if low <= value <= high)
        return TimeGrid(values=listed) if listed else None
    first = grid.min
    if low > grid.first:
        index = grid.index(np.array(low))
        first = max(low, float(grid.at(index + (not TimeGrid(min=low).within(grid.at(index))))))
    if first is not None and first > high:
        return None
    result = grid.model_copy(update={"min": first, "max": high if math.isfinite(high) else None})
    # Months count from the day of their min, and a short month would shift that.
    return None if grid.months and not grid.allows(result.snap(result.at(np.arange(48.0)))).all() else result
