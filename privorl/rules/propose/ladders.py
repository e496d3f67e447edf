"""A ladder is one rule with limits at several distances, so that a vote can settle on the nearest that holds.

`tightest` and `one_grid` put together what is left of the ladders after the vote.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from privorl.data.frame import Frame
from privorl.data.rows import Rows
from privorl.data.times import TimeGrid
from privorl.rules.propose.columns import change_of
from privorl.rules.propose.proposal import Bound, Search, Term, is_whole
from privorl.rules.propose.sums import narrow_sums
from privorl.rules.propose.times import steps, usual_times

# The shares of the model's episodes that start before a proposed first time, or end after a last one.
TAILS = np.array([0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5])
# A whole step up to this one, as of a fortnight, is tried from each of its possible starts.
MOST_STARTS = 14
NORMAL_ROWS = 2000


class Times(NamedTuple):
    """Every time lies on the grid. If it is "unused", none does."""

    says: Literal["first", "last", "step", "unused"]
    grid: TimeGrid

    def holds(self, column: str, rows: Rows) -> np.ndarray:
        return self.grid.allows(np.nan_to_num(rows[column])) != (self.says == "unused")


def sum_ladders(
    frame: Frame, numbers: Sequence[Term], means: np.ndarray, covariance: np.ndarray, search: Search
) -> Iterator[Bound]:
    """On the narrow sums of numbers with these moments. The frame only says which numbers are whole."""
    # The search for sums reads rows, so it is given normal ones with the same moments.
    sizes = np.sqrt(covariance.diagonal().clip(1e-300))
    variances, directions = np.linalg.eigh(covariance / np.outer(sizes, sizes))
    # The symmetric root, which no choice of the eigenvectors' signs can change between processes.
    root = (directions * np.sqrt(variances.clip(0))) @ directions.T * sizes
    rows = means + np.random.default_rng(0).standard_normal((NORMAL_ROWS, len(numbers))) @ root
    drawn = {term.index: column for term, column in zip(numbers, rows.T, strict=True)}
    for bound in narrow_sums(numbers, rows, search):
        errors = drawn[bound.subject.index] - sum(term.weight * drawn[term.index] for term in bound.terms)
        whole = all(
            term.weight % 1 == 0 and is_whole(term.read(frame)) for term in (bound.subject, *bound.terms)
        )
        yield from _ladder(bound, float(errors.mean()), max(float(errors.std()), 1e-12), whole)


def _ladder(bound: Bound, centre: float, spread: float, whole: bool) -> Iterator[Bound]:
    if whole:
        limits = round(centre) + np.unique(np.rint(max(spread / 2, 1) * np.arange(-4, 5)))
    else:
        digit = 10.0 ** math.floor(math.log10(spread))
        limits = digit * np.rint((centre + spread * np.array([-6, -3, 3, 6])) / digit)
        if abs(centre) < 2 * spread:
            # It may be exact, or nearly so where rounded parts miss their total by a little.
            limits = np.append(digit * np.array([0, -1, 1, -0.1, 0.1, -0.01, 0.01]), limits)
    for limit in map(float, limits):
        if limit > centre - 2 * spread - 1e-9:
            yield replace(bound, high=limit)
        if limit < centre + 2 * spread + 1e-9:
            yield replace(bound, low=limit)


def paces(frame: Frame, term: Term, time: Term | None) -> Iterator[Bound]:
    """That a number changes by at least or at most a whole step, or a whole multiple of the time passed."""
    bound = change_of(term)
    change = bound.errors(frame)
    if not (known := ~np.isnan(change)).any():
        return
    for step in sorted({round(np.median(change[known])), round(change[known].mean())} - {0}):
        yield from (replace(bound, high=step), replace(bound, low=step))
    if time is None:
        return
    if rate := round(change[known].sum() / max(change_of(time).errors(frame)[known].sum(), 1e-9)):
        passed = replace(time, weight=rate), replace(time, previous=True, weight=-rate)
        bound = replace(bound, terms=(*bound.terms, *passed))
        yield from (replace(bound, high=0), replace(bound, low=0))


def time_ladders(frame: Frame) -> Iterator[Times]:
    times, offsets = frame.column(0), frame.data.offsets
    starts, ends = times[offsets[:-1]], times[offsets[1:] - 1]
    for time in np.unique(np.quantile(starts, TAILS, method="lower")):
        yield Times("first", TimeGrid(min=time))
    for time in np.unique(np.quantile(ends, 1 - TAILS, method="lower")):
        yield Times("last", TimeGrid(max=time))
    # A step counts from a time before any episode starts, so that it sets no bound.
    early = times.min() - np.ptp(times)
    values, counts = np.unique(starts, return_counts=True)
    for grid in steps(frame):
        for origin in _origins(grid, early, float(values[counts.argmax()])):
            yield Times("step", grid.model_copy(update={"min": origin}))
    for time in usual_times(frame):
        yield Times("unused", TimeGrid(values=(time,)))


def _origins(grid: TimeGrid, early: float, usual_start: float) -> list[float]:
    """Times up to `early` that a regular step may count from."""
    if grid.months:
        # The first day of a month, or the last.
        new_year = np.datetime64(math.floor(early), "D").astype("M8[Y]").astype("M8[D]").astype(float)
        return [float(new_year), float(new_year) - 1]
    step, points = grid.step, {0.0, usual_start}
    assert step is not None
    if step % 1 == 0 and step <= MOST_STARTS:
        points |= set(range(int(step)))
    return sorted({point - step * math.ceil((point - early) / step) for point in points})


def tightest(bounds: Iterable[Bound]) -> list[Bound]:
    """All the bounds on one sum become one, unless they contradict each other."""
    merged: dict[tuple[Term, tuple[Term, ...]], Bound] = {}
    for bound in bounds:
        low, high = bound.offset + bound.low, bound.offset + bound.high
        if other := merged.get((bound.subject, bound.terms)):
            low, high = max(low, other.low), min(high, other.high)
        merged[bound.subject, bound.terms] = replace(bound, low=low, high=high, offset=0)
    return [bound for bound in merged.values() if bound.low <= bound.high]


def one_grid(rules: Sequence[Times]) -> TimeGrid | None:
    """From at most one first time, one last time and one step or list."""
    grids = {rule.says: rule.grid for rule in rules}
    grid = grids.get("step", TimeGrid())
    if grid.values:
        return grid
    low = float(grid.snap(np.array(grids["first"].min))) if "first" in grids else grid.min
    high = grids["last"].max if "last" in grids else None
    if not grids or (low is not None and high is not None and low > high):
        return None
    return TimeGrid(min=low, max=high, step=grid.step, months=grid.months)
