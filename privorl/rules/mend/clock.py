"""Keeps the times of drawn rows on their grid. The model draws a start and gaps, and knows no grid."""

import math
from collections.abc import Sequence

import numpy as np

from privorl.data.layout import Layout
from privorl.data.rows import clock_places
from privorl.data.times import DAY, TimeGrid
from privorl.rules.mend.draft import Spread


class Clock:
    """`declared` always holds. `grid` is the `found` one as far as that lies within it."""

    def __init__(
        self, layout: Layout, spreads: Sequence[Spread], found: TimeGrid | None, ties: bool, longest: int
    ) -> None:
        """With `ties`, a gap of 0 gives two rows one time. No episode has more rows than `longest`."""
        self.start, self.gap, self.ties = clock_places(layout)["start"], clock_places(layout)["gap"], ties
        bounds = (layout.table and layout.table.time_grid) or TimeGrid()
        self.declared = bounds if bounds.discrete else self._ticks(bounds, layout, spreads)
        self.grid = (found and _within(found, bounds, self.declared)) or self.declared
        self.ends = math.isfinite(self.grid.last)
        # Where episodes use most of the grid, as in a balanced panel, a skipped point costs them a row.
        self.dense = False
        if self.ends and not ties and math.isfinite(self.grid.first):
            first, self._last = self.grid.index(np.array([self.grid.first, self.grid.last]))
            self.dense = self._last - first < 2 * longest

    def _ticks(self, bounds: TimeGrid, layout: Layout, spreads: Sequence[Spread]) -> TimeGrid:
        """With no declared grid, times are whole, or have as many digits as a table shows."""
        gap, start = spreads[self.gap], spreads[self.start]
        if all(layout.observations[i].kind == "integer" for i in (self.start, self.gap)):
            step = 1.0
        elif layout.table and layout.table.time_type == "date":
            step = 1 / DAY
        else:
            # Four digits of a usual gap, as far as a float can hold them beside the largest time.
            finest = max(
                1e-4 * (gap.knee or gap.deviation), 1e-11 * max(abs(start.low), abs(start.high)), 1e-9
            )
            step = min(10.0 ** math.floor(math.log10(finest)), 1.0)
        return _narrowed(TimeGrid(step=step), bounds) or TimeGrid(values=(bounds.first,))

    def _latest(self, rows_after: np.ndarray | int) -> np.ndarray:
        """The latest time that leaves room for these rows."""
        return self.grid.at(np.asarray(self._last - rows_after, float))

    def begin(self, starts: np.ndarray, rows_after: int) -> np.ndarray:
        """The first times of episodes that need `rows_after` further rows."""
        return self.grid.snap(np.minimum(starts, self._latest(rows_after)) if self.dense else starts)

    def advance(self, times: np.ndarray, gaps: np.ndarray, rows_after: np.ndarray) -> np.ndarray:
        """The next rows' times, which are infinite past the last time.

        An episode needs `rows_after` rows after its next one. That is -1 if it may end without a next one.
        """
        later = self.grid.advance(times, gaps)
        # A given history may lie before the grid.
        later = np.maximum(later, self.grid.first)
        if self.ties:
            return np.where((gaps == 0) & self.grid.allows(times), times, later)
        if not self.dense:
            return later
        # Never before the grid's next point.
        latest = np.maximum(self._latest(rows_after), self.grid.advance(times, 0 * gaps))
        return np.where(rows_after < 0, later, np.minimum(later, latest))


def _within(found: TimeGrid, bounds: TimeGrid, declared: TimeGrid) -> TimeGrid | None:
    """The found grid's points that the schema allows. A declared step or list wins over a found step."""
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
        nearest = grid.index(np.array(low))
        too_early = not TimeGrid(min=low).within(grid.at(nearest))
        first = max(low, float(grid.at(nearest + 1 if too_early else nearest)))
    if first is not None and first > high:
        return None
    result = grid.model_copy(update={"min": first, "max": high if math.isfinite(high) else None})
    # Months count from the day of their min, and a short month would shift that.
    return None if grid.months and not grid.allows(result.snap(result.at(np.arange(48.0)))).all() else result
