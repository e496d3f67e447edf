"""What a schema states with keys of its own: a column's range, and the grid of times."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from privorl.data.frame import Frame, Variable
from privorl.data.times import DAY, TimeGrid, moments
from privorl.evaluation.rules.candidate import Candidate
from privorl.rules.propose.proposal import MIN_ROWS, ROUNDING, SLIPS, is_whole, limits, round_out
from privorl.rules.propose.times import has_time, steps, usual_times
from privorl.text import show, toml_line

# A longer list of times is no line to paste.
MOST_LISTED = 60
_SECONDS = {"d": DAY, "h": 3600, "min": 60, "s": 1}


def ranges(real: Frame) -> Iterator[Candidate]:
    schema = real.data.layout.table
    for index in real.where("observation", "action", "reward"):
        variable, values = real.variables[index], real.column(index)
        if variable.is_category or np.isfinite(real.values[:, index]).sum() < MIN_ROWS:
            continue
        low, high = limits(values)
        if low == high:
            # A column that is nearly always 0 has its rare values by right.
            low, high = float(np.nanmin(values)), float(np.nanmax(values))
        slack = ROUNDING * (high - low or abs(high))
        if low < high and not is_whole(values):
            low, high = _rounded(variable, low, high)
            low = max(low, -np.inf if variable.low is None else variable.low)
            high = min(high, np.inf if variable.high is None else variable.high)
        line = None
        if schema is not None:
            keys = schema.measured[variable.name].model_dump(exclude_defaults=True)
            keys |= {"min": _stored(variable, low), "max": _stored(variable, high)}
            line = toml_line("reward" if variable.role == "reward" else variable.name, keys)
        breach = f"{show(variable.name)} outside {variable.spell(low)} to {variable.spell(high)}"
        breaks = partial(_outside, index=index, low=low - slack, high=high + slack)
        yield Candidate("range", (variable.name,), breach, breaks, line=line)


def time_rules(real: Frame, synthetic: Frame) -> Iterator[Candidate]:
    schema, variable = real.data.layout.table, real.variables[0]
    if schema is None or not has_time(real):
        return
    grid = _grid(real)
    first, last, drawn = grid.first, grid.last, synthetic.column(0)
    keys = _keys(variable, grid) | (
        {"description": schema.time_description} if schema.time_description else {}
    )
    line = toml_line("time", {"column": variable.name, **keys})
    # Arrays may hold times in float32.
    slack = 1e-3 * float(np.diff(np.unique(grid.snap(real.values[:, 0]))).min(initial=1))

    def off_grid(frame: Frame) -> np.ndarray:
        times = frame.values[:, 0]
        return (times > first) & (times < last) & (abs(grid.snap(times) - times) > slack)

    name, spell = show(variable.name), variable.spell
    late = f"{name} after {spell(last)}, the last real time (they reach {spell(drawn.max())})"
    early = f"{name} before {spell(first)}, the first real time (they start at {spell(drawn.min())})"
    rule = partial(Candidate, "time", (variable.name,), line=line)
    yield rule(late, partial(_outside, index=0, low=-np.inf, high=last + slack))
    yield rule(early, partial(_outside, index=0, low=first - slack, high=np.inf))
    if grid.values:
        yield rule(f"{name} between the {len(grid.values)} real times", off_grid)
    elif grid.step:
        yield rule(f"{name} between the real steps of {keys['step']}", off_grid)


def _grid(real: Frame) -> TimeGrid:
    """The widest step that nearly all times keep, or their list if that says more."""
    low, high = limits(real.column(0))
    times, listed = (x[(x >= low) & (x <= high)] for x in (real.values[:, 0], usual_times(real)))
    regular = (step.model_copy(update={"min": low, "max": high}) for step in steps(real))
    grid = next((g for g in regular if g.allows(times).mean() >= 1 - SLIPS), TimeGrid(min=low, max=high))
    if len(listed) > MOST_LISTED or np.isin(times, listed).mean() < 1 - SLIPS:
        return grid
    if grid.discrete and np.diff(grid.index(listed)).max(initial=0) <= 1:
        return grid
    return TimeGrid(values=tuple(listed.tolist()))


def _keys(time: Variable, grid: TimeGrid) -> dict[str, Any]:
    """Those of the schema's `time`."""
    if grid.values:
        return {"values": [_stored(time, value) for value in grid.values]}
    # Off a grid, each end is one person's own time.
    low, high = (grid.first, grid.max or 0.0) if grid.step else _rounded(time, grid.first, grid.last)
    keys = {"min": _stored(time, low), "max": _stored(time, high)}
    if grid.step is None:
        return keys
    if grid.months:
        return keys | {"step": "1y" if grid.step == 12 else f"{grid.step:.0f}mo"}
    if not time.date:
        return keys | {"step": _stored(time, grid.step)}
    seconds = round(grid.step * DAY)
    unit = next(unit for unit, size in _SECONDS.items() if seconds % size == 0)
    return keys | {"step": f"{seconds // _SECONDS[unit]}{unit}"}


def _outside(frame: Frame, index: int, low: float, high: float) -> np.ndarray:
    values = frame.values[:, index]
    return np.where(np.isnan(values), np.nan, (values < low) | (values > high))


def _rounded(variable: Variable, low: float, high: float) -> tuple[float, float]:
    # Dates go to whole days.
    width = 10 if variable.date else (high - low or 1)
    return round_out(low, width, up=False), round_out(high, width, up=True)


def _stored(variable: Variable, value: float) -> Any:
    """A value as a schema's key takes it."""
    if not variable.date:
        return int(value) if value % 1 == 0 and abs(value) < 1e15 else value
    moment = moments(np.array(value)).item()
    return moment.date() if value % 1 == 0 else moment
