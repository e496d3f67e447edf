"""Rules of one column or two: a range, a change from the row before, one number never above another."""

from collections.abc import Iterator
from functools import partial
from itertools import permutations

import numpy as np

from privorl.data.frame import Frame
from privorl.data.rows import subsample
from privorl.evaluation.comparisons.estimates import totals
from privorl.evaluation.rules.candidate import (
    DIRTY,
    MIN_ROWS,
    ROUNDING,
    Candidate,
    amounts,
    constant,
    is_whole,
    limits,
    name,
    outside,
    round_out,
    stored,
)
from privorl.text import show, toml_line

# Slips are at most this share of the changes the other way, or of the units.
RARE = 0.03
# Of the rows, at least this share would break an order if the two columns were independent.
OVERLAP = 0.1
SCREENED_ROWS = 2000


def _numbers(real: Frame) -> list[int]:
    return [
        i
        for i, variable in enumerate(real.variables)
        if not variable.is_category and np.isfinite(real.values[:, i]).sum() >= MIN_ROWS
    ]


def _value_outside(frame: Frame, index: int, low: float, high: float) -> np.ndarray:
    return outside(frame.values[:, index], low, high)


def _entry(real: Frame, index: int, low: float, high: float) -> str | None:
    """The column's line in the schema, with these bounds."""
    variable, schema = real.variables[index], real.data.layout.table
    if schema is None:
        return None
    key, entry = variable.name, schema.entries.get(variable.name) or schema.reward
    assert entry is not None
    bounds = {"min": stored(variable, low), "max": stored(variable, high)}
    return toml_line(
        "reward" if entry is schema.reward else key, entry.model_dump(exclude_defaults=True) | bounds
    )


def ranges(real: Frame) -> Iterator[Candidate]:
    for i in _numbers(real):
        variable, values = real.variables[i], real.column(i)
        if variable.role == "time":
            continue
        low, high = limits(values)
        if low == high:
            # A column that is nearly always 0 has its rare values by right.
            low, high = float(np.nanmin(values)), float(np.nanmax(values))
        slack = ROUNDING * (high - low or abs(high))
        if low < high and not is_whole(values):
            # Dates go to whole days.
            width = 10 if variable.date else high - low
            low, high = round_out(low, width, up=False), round_out(high, width, up=True)
            low = max(low, -np.inf if variable.low is None else variable.low)
            high = min(high, np.inf if variable.high is None else variable.high)
        breach = f"{show(variable.name)} outside {variable.spell(low)} to {variable.spell(high)}"
        breaks = partial(_value_outside, index=i, low=low - slack, high=high + slack)
        yield Candidate("range", (variable.name,), breach, breaks, line=_entry(real, i, low, high))


def _change(frame: Frame, index: int) -> np.ndarray:
    """Between codes, for a category that has no amounts."""
    rows = np.array([frame.values[:, index], frame.following[:, index]])
    values = amounts(frame.variables[index], rows)
    return np.diff(rows if values is None else values, axis=0)[0]


def _change_outside(frame: Frame, index: int, low: float, high: float) -> np.ndarray:
    return outside(_change(frame, index), low, high)


def changes(real: Frame) -> Iterator[Candidate]:
    for i in real.where("time", "observation", "action", "reward"):
        variable, change = real.variables[i], _change(real, i)
        known = change[~np.isnan(change)]
        if len(known) < MIN_ROWS:
            continue
        x, quoted = name(variable), show(variable.name)
        ordered = amounts(variable, real.values[:, i]) is not None
        step = float(f"{np.median(known):.6g}") if np.median(known) % 1 else float(np.median(known))
        size = 1.0 if variable.date else float(np.nanmax(abs(real.values[:, i])))
        slack = 0.0 if is_whole(known) else float(f"{min(ROUNDING * size, abs(step) / 100):.1g}")
        rises, falls = (known > 0).sum(), (known < 0).sum()
        if not step and (totals(abs(change) > 0, real.units) > 0).mean() <= RARE:
            rule, breach, band = f"{x} == previous({x})", f"a change of {quoted}", (0.0, 0.0)
        elif ordered and step and (abs(known - step) <= slack).mean() >= 1 - DIRTY:
            later = f"previous({x}) {'+' if step > 0 else '-'} {constant(abs(step))}"
            rule = f"abs({x} - ({later})) <= {constant(slack)}" if slack else f"{x} == {later}"
            breach = f"{quoted} not {'rising' if step > 0 else 'falling'} by {constant(abs(step))}"
            band = step - slack, step + slack
        elif ordered and rises >= MIN_ROWS and falls <= RARE * rises:
            rule, breach, band = f"{x} >= previous({x})", f"{quoted} falling", (0, np.inf)
        elif ordered and falls >= MIN_ROWS and rises <= RARE * falls:
            rule, breach, band = f"{x} <= previous({x})", f"{quoted} rising", (-np.inf, 0)
        else:
            continue
        breaks = partial(_change_outside, index=i, low=band[0], high=band[1])
        yield Candidate("change", (variable.name,), f"{breach} from the row before", breaks, rule)


def _above(frame: Frame, lower: int, upper: int) -> np.ndarray:
    a, b = frame.values[:, lower], frame.values[:, upper]
    return outside(a - b - (0 if frame.variables[lower].date else ROUNDING * abs(b)), -np.inf, 0)


def orders(real: Frame) -> Iterator[Candidate]:
    rows = real.values[subsample(len(real), SCREENED_ROWS)]
    shuffled = np.random.default_rng(0).permutation(rows)
    for i, j in permutations(_numbers(real), 2):
        a, b = real.variables[i], real.variables[j]
        by_chance = (rows[:, i] > shuffled[:, j]).mean()
        differ = (rows[:, i] < rows[:, j]).mean()
        if (
            a.date == b.date
            and min(by_chance, differ) >= OVERLAP
            and (rows[:, i] > rows[:, j]).mean() <= DIRTY
        ):
            breach = f"{show(a.name)} {'after' if a.date else 'above'} {show(b.name)}"
            breaks = partial(_above, lower=i, upper=j)
            yield Candidate("order", (a.name, b.name), breach, breaks, f"{name(a)} <= {name(b)}")
