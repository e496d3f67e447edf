"""The numbers that a written table holds. Rounding never breaks a rule or leaves the time grid."""

from dataclasses import replace

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.layout import Column
from privorl.data.rows import Rows, episode_rows
from privorl.data.schema import Schema
from privorl.data.times import DAY, FIRST_DAY, LAST_DAY
from privorl.errors import PrivorlError
from privorl.rules import declared_rules
from privorl.text import show

DIGITS, DERIVED_DIGITS = 6, 12


def written_rows(episodes: Episodes, schema: Schema, rounded: bool, real: bool = False) -> Rows:
    """Valid whatever a model drew. Times are rounded in any case, unless some rows are `real` ones."""
    layout, drawn = episodes.layout, episode_rows(episodes)
    starts = np.repeat(episodes.offsets[:-1], episodes.lengths)

    def everywhere(flags: np.ndarray) -> np.ndarray:
        return np.repeat(np.logical_or.reduceat(flags, episodes.offsets[:-1]), episodes.lengths)

    dated = {name for name, entry in schema.entries.items() if entry.type == "date"}
    exact, short = dict(drawn.columns), {}
    named = [(column.name, column) for column in (*layout.observations, *layout.actions)]
    for name, column in named + ([(schema.reward.column, layout.reward)] if schema.reward else []):
        values = np.asarray(exact[name][starts] if column.static else exact[name], np.float64)
        exact[name] = values if column.kind == "category" else _valid(column, values, rounded=False)
        if name in dated:
            exact[name] = np.rint(np.clip(exact[name], FIRST_DAY, LAST_DAY) * DAY) / DAY
        elif rounded and column.kind == "number" and not column.clock:
            short[name] = _valid(column, values, rounded=True)
    if schema.time is not None:
        dates, times = schema.time_type == "date", exact[schema.time]
        ticks = _ticks(episodes, {c.clock: (c, exact[name]) for name, c in named if c.clock}, dates)
        times = np.rint(times * DAY) / DAY if dates else times
        gaps = np.where(np.arange(len(starts)) == starts, np.inf, times - np.roll(times, 1))
        rising = gaps >= 0 if schema.repeated_times == "keep" else gaps > 0
        times = np.where(everywhere(~rising), ticks, times)
        if grid := schema.time_grid:
            off = everywhere(~grid.allows(ticks)) | grid.discrete
            ticks = np.where(off & ~everywhere(~grid.allows(times)), times, ticks)
        exact[schema.time], short[schema.time] = times, ticks

    if real:
        times_only = schema.time is not None and schema.time_type != "date"
        short = {str(schema.time): tidy(exact[str(schema.time)])} if times_only else {}

    rows = replace(drawn, columns=exact | short)
    if rules := declared_rules(layout):
        unrounded = replace(drawn, columns=exact)
        broken = everywhere(
            np.logical_or.reduce([rule.holds(unrounded) & ~rule.holds(rows) for rule in rules])
        )
        for name in short.keys() & frozenset().union(*(rule.columns for rule in rules)):
            short[name] = np.where(broken, exact[name], short[name])
    return replace(drawn, columns=exact | short)


def tidy(values: np.ndarray) -> np.ndarray:
    """A derived column, without the last digits that make 0.1 + 0.2 differ from 0.3."""
    scale = 10.0 ** np.clip(DERIVED_DIGITS - 1 - _magnitude(abs(values)), 0, 300)
    return np.where(scale > 1, np.rint(values * scale) / scale, values) + 0.0


def _valid(column: Column, values: np.ndarray, rounded: bool) -> np.ndarray:
    low = -np.inf if column.low is None else column.low
    high = np.inf if column.high is None else column.high
    if column.kind == "integer":
        values, low, high = np.rint(values), np.ceil(low), np.floor(high)
    elif rounded and column.decimals is not None:
        values = values.round(column.decimals)
    elif rounded:
        # Whole digits are never rounded away, and a narrow range, declared or drawn, keeps its detail.
        spread = np.fmax.reduce(values) - np.fmin.reduce(values)
        detail = np.maximum(100 * spread, abs(values) * 10.0 ** (DIGITS - DERIVED_DIGITS))
        places = np.clip(
            DIGITS - 1 - _magnitude(np.minimum(abs(values), np.minimum(detail, high - low))), 0, 300
        )
        values = np.rint(values * 10.0**places) / 10.0**places
    values = np.clip(values, low, high) + 0.0  # which turns -0.0 into 0.0
    if np.isinf(values).any() or (not column.missing and np.isnan(values).any()):
        raise PrivorlError(
            f"Column {show(column.name)} has values that are not finite, so no table was written."
        )
    return values


def _magnitude(values: np.ndarray) -> np.ndarray:
    """The exponent in scientific notation, or 0 where there is none."""
    return np.floor(np.log10(np.where(np.isfinite(values) & (values > 0), values, 1)))


def _ticks(episodes: Episodes, clock: dict[str, tuple[Column, np.ndarray]], dates: bool) -> np.ndarray:
    """Counts in whole ticks, at least one for each step, so that rounding never makes a tie."""
    whole = all(column.kind == "integer" for column, _ in clock.values())
    firsts, lengths = episodes.offsets[:-1], episodes.lengths
    start, gaps = clock["start"][1][firsts], np.maximum(clock["gap"][1], 0)
    gaps[firsts] = 0
    if dates:
        gaps = np.minimum(gaps, np.repeat((LAST_DAY - FIRST_DAY) // lengths - 1, lengths))
        start = np.clip(start, FIRST_DAY, LAST_DAY - np.add.reduceat(gaps, firsts) - lengths)
        per_unit = np.full(len(lengths), 1.0 if whole else DAY)
    else:
        span = np.add.reduceat(gaps, firsts)
        places = np.maximum(DIGITS - 2 - _magnitude(np.where(span > 0, span / lengths, abs(start))), 0)
        # A float holds 15 digits, so ticks grow with very large times.
        room = 14 - _magnitude(abs(start) + span)
        per_unit = 10.0 ** np.minimum(0 if whole else np.minimum(places, 20), room)
    each = np.repeat(per_unit, lengths)
    steps = np.maximum(np.rint(gaps * each), 1).astype(np.int64)
    steps[firsts] = 0
    if episodes.layout.table and episodes.layout.table.repeated_times == "keep":
        steps[clock["gap"][1] == 0] = 0
    passed = np.cumsum(steps)
    ticks = np.repeat(np.rint(start * per_unit).astype(np.int64) - passed[firsts], lengths) + passed
    return np.rint(ticks / each) if whole else ticks / each
