"""The first and the last time, and the grid that times lie on."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from privorl.data.frame import Frame
from privorl.data.rows import common_values
from privorl.data.times import DAY, TimeGrid
from privorl.evaluation.rules.candidate import DIRTY, Candidate, limits, outside, round_out, stored
from privorl.text import show, toml_line

MAX_LISTED = 60
# A step this much finer than the usual gap is only the precision at which times were written.
FINEST = 0.02
_UNITS = {"d": DAY, "h": 3600, "min": 60, "s": 1}


def _duration(days: float) -> str:
    seconds = max(round(days * DAY), 1)
    return next(f"{seconds // size}{unit}" for unit, size in _UNITS.items() if seconds % size == 0)


def _step(real: Frame, times: np.ndarray) -> float | str | None:
    """The widest that nearly all times keep, counting from the first."""
    gaps = real.following[:, 0] - real.values[:, 0]
    gaps = gaps[gaps > 0]
    common = (common_values(steps.round(9), 5) for steps in (gaps, np.diff(np.unique(times))))
    least = FINEST * (np.median(gaps) if len(gaps) else FINEST * np.ptp(times))
    sizes = sorted({1.0, *(float(size) for sizes in common for size in sizes)}, reverse=True)
    steps: list[Any] = [size if size % 1 else int(size) for size in sizes if size > least]
    if real.variables[0].date:
        steps = ["1y", "6mo", "3mo", "1mo", *map(_duration, steps)]
    for step in steps:
        grid = TimeGrid.model_validate({"min": times.min(), "max": times.max(), "step": step})
        if grid.allows(times).mean() >= 1 - DIRTY:
            return step  # type: ignore[no-any-return]
    return None


def _grid(real: Frame) -> dict[str, Any]:
    """The keys of the schema's `time`."""
    variable, times = real.variables[0], real.values[:, 0]
    low, high = limits(real.column(0))
    times = np.append(times[(times >= low) & (times <= high)], [low, high])
    keys = {"min": stored(variable, low), "max": stored(variable, high)}
    if (step := _step(real, times)) is not None:
        keys["step"] = step
    distinct, counts = np.unique(times, return_counts=True)
    listed = distinct[counts > max(1, DIRTY * np.median(counts))]
    if len(listed) > MAX_LISTED or np.isin(times, listed).mean() < 1 - DIRTY:
        return keys
    if step is not None and np.diff(TimeGrid.model_validate(keys).index(listed)).max(initial=0) <= 1:
        return keys
    return {"values": [stored(variable, float(time)) for time in listed]}


def time_rules(real: Frame, synthetic: Frame) -> Iterator[Candidate]:
    schema, variable = real.data.layout.table, real.variables[0]
    if schema is None or variable.role != "time":
        return
    keys = _grid(real)
    grid = TimeGrid.model_validate(keys)
    first, last, drawn = grid.first, grid.last, synthetic.column(0)
    if not grid.discrete:
        # Off a grid, each end is one person's own time.
        width = 10 if variable.date else last - first
        keys = {"min": round_out(first, width, up=False), "max": round_out(last, width, up=True)}
        keys = {key: stored(variable, value) for key, value in keys.items()}
    described = {"description": schema.time_description} if schema.time_description else {}
    line = toml_line("time", {"column": variable.name, **keys, **described})
    # Arrays may hold times in float32.
    slack = 1e-3 * float(np.diff(np.unique(grid.snap(real.values[:, 0]))).min(initial=1))

    def off_grid(frame: Frame) -> np.ndarray:
        times = frame.values[:, 0]
        return (times > first) & (times < last) & (abs(grid.snap(times) - times) > slack)

    name, spell = show(variable.name), variable.spell
    breaches = {
        f"{name} after {spell(last)}, the last real time (they reach {spell(drawn.max())})": (
            lambda frame: outside(frame.values[:, 0], -np.inf, last + slack)
        ),
        f"{name} before {spell(first)}, the first real time (they start at {spell(drawn.min())})": (
            lambda frame: outside(frame.values[:, 0], first - slack, np.inf)
        ),
    }
    if grid.discrete:
        real_times = (
            f"the {len(grid.values)} real times" if grid.values else f"the real steps of {keys['step']}"
        )
        breaches[f"{name} between {real_times}"] = off_grid
    for breach, breaks in breaches.items():
        yield Candidate("time", (variable.name,), breach, breaks, line=line)
