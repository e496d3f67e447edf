"""A table and its schema become Episodes. The layout comes from the schema, never from the cells."""

import math
import os
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from privorl.data import limits
from privorl.data.episodes import Episodes, id_texts
from privorl.data.layout import Column, Layout
from privorl.data.schema import Entry, Reward, Schema, round_down, round_up, validate
from privorl.errors import InputError
from privorl.formats.table.checks import check_declared
from privorl.formats.table.figures import read_dates, read_numbers, time_type_of
from privorl.formats.table.files import Source
from privorl.formats.table.grid import Grid
from privorl.formats.table.labels import read_categories, read_flags, read_ids
from privorl.formats.table.order import Arrangement, arrange
from privorl.formats.table.rows import read_rows, refuse_odd_header, take_out_codes
from privorl.formats.table.text import as_text, escape, unescape
from privorl.formats.table.write import written_header
from privorl.text import show

_NO_TIME = 'is not a time. Fill it in, delete the row, or write blank_times = "skip" in the schema.'


def read_table(source: Any, schema: Schema | None) -> Episodes:
    """From a file, a folder or a DataFrame, or from a list of them as if their rows stood in one table."""
    return _read(source, schema)[0]


def read_with_ids(source: Source, schema: Schema | None) -> tuple[Episodes, pd.DataFrame]:
    """With each episode's own ids, as cells for a CSV file."""
    episodes, grid, firsts = _read(source, schema)
    assert schema is not None
    names = filter(None, (schema.person, schema.episode))
    ids = {
        name: grid.cells(name, firsts).map(lambda c: escape(unescape(as_text(c))), object) for name in names
    }
    return episodes, pd.DataFrame(ids)


def _read(source: Any, schema: Schema | None) -> tuple[Episodes, Grid, np.ndarray]:
    """With the cells, and each episode's first row among them."""
    if schema is None:
        if isinstance(source, pd.DataFrame):
            raise InputError("A DataFrame needs a schema that gives its columns' roles. Pass one as schema=.")
        raise InputError(
            f"{source}: a table needs a schema that gives its columns' roles. Draft one with `privorl init`, "
            "review it, and pass it with --schema."
        )
    grid = read_rows(source if isinstance(source, list | tuple) else [source], schema)
    ids = None if schema.person is None else read_ids(grid, schema.person, schema.exact_ids)
    people = None if ids is None else ids.codes
    episode = people if schema.episode is None else read_ids(grid, schema.episode, schema.exact_ids).codes
    grid.owners = episode if people is None else people
    refuse_odd_header(grid)
    time_type = schema.time_type or (None if schema.time is None else time_type_of(grid, schema.time))
    # Checked again, since the rules have to fit the type of time that the table has.
    schema = validate(dict(schema) | {"time_type": time_type, "header": tuple(grid.spelling.items())})
    cells = _read_figures(grid, schema, people)
    unbounded = dict(cells) if schema.declares else {}
    columns = {name: _read_column(grid, schema, name, entry, cells) for name, entry in schema.entries.items()}
    reward, rewards = _read_reward(grid, schema.reward, cells)
    time = None
    if schema.time is not None:
        time, grid.reading["times"] = cells[schema.time], f"{time_type}s"
        grid.refuse(schema.time, np.isnan(time), _NO_TIME)
        _refuse_large(grid, schema.time, time)

    order = arrange(grid, schema, time, people, episode)
    given = cells | unbounded if schema.declares else {}
    steps = {name: _in_order(grid, column, cells.pop(name), order) for name, column in columns.items()}
    whole = _complete_episodes(grid, [steps[c.name] for c in columns.values() if not c.missing], order)
    grid.discard(columns.keys() - {schema.person, schema.episode})
    observed = [columns[name] for name in schema.observations]
    arrays = [steps.pop(name) for name in schema.observations]
    if time is not None:
        time, start = time[order.rows], time[order.rows[order.starts]]
        arrays += [np.repeat(start, order.lengths), np.diff(time, prepend=0)]
        arrays[-1][order.starts] = 0
        observed += [
            Column(name=f"{schema.time} (start)", static=True, clock="start"),
            Column(name=f"{schema.time} (gap)", low=0, clock="gap"),
        ]
    observations = _side_by_side(arrays, len(order.rows))
    following = np.arange(1, len(order.rows) + 1)
    following[order.starts + order.lengths - 1] -= 1
    layout = Layout(
        observations=tuple(observed),
        actions=tuple(columns[name] for name in schema.actions),
        reward=reward,
        table=schema,
        max_steps=schema.max_steps,
    )
    episodes = Episodes(
        layout,
        observations,
        _side_by_side(list(steps.values()), len(order.rows)),
        rewards[order.rows],
        observations.take(following, axis=0),
        order.lengths,
        order.terminated,
        has_final=np.zeros(len(order.lengths), bool),
        people=order.people,
        person_ids=None if ids is None else id_texts(ids.values),
        format=grid.format,
        notes=(*map(str, grid.changes), *grid.notes),
        ambiguity=order.ambiguity,
        reading=grid.reading,
        checks=(*check_declared(grid, layout, given, order), *grid.changes),
    )
    episodes = episodes if whole.all() else episodes.select(np.flatnonzero(whole))
    return episodes, grid, order.rows[order.starts[whole]]


def _side_by_side(columns: list[np.ndarray], rows: int) -> np.ndarray:
    """Empties the list. Filled by whole columns, a tall matrix would pass through the cache for each."""
    matrix = np.empty((rows, len(columns)))
    for first in range(0, rows if columns else 0, 4096):
        np.stack([column[first : first + 4096] for column in columns], 1, out=matrix[first : first + 4096])
    columns.clear()
    return matrix


def read_written(path: str | os.PathLike[str], schema: Schema) -> Episodes:
    """Reads a file that `TableWriter` wrote by this schema."""
    episode = written_header(schema).get(None, schema.episode)
    data = read_table(path, schema.for_written_file().model_copy(update={"episode": episode}))
    # Rounding to whole seconds can take a date just past its bound, which is no fault of the file.
    return replace(data, checks=tuple(check for check in data.checks if check.kind != "clamped"))


def _read_figures(grid: Grid, schema: Schema, people: np.ndarray | None) -> dict[str, np.ndarray]:
    words = take_out_codes(grid, schema)
    types: dict[str, str | None] = {name: entry.type for name, entry in schema.measured.items()}
    if schema.time is not None:
        types[schema.time] = schema.time_type
    numbers = [name for name, kind in types.items() if kind in ("number", "integer")]
    dates = [name for name, kind in types.items() if kind == "date"]
    cells = read_numbers(grid, numbers, schema.decimal, people)
    cells |= {name: np.fmin(cells[name], values) for name, values in words.items()}
    return cells | read_dates(grid, dates, schema.date_order, people)


def _read_column(grid: Grid, schema: Schema, name: str, entry: Entry, cells: dict[str, np.ndarray]) -> Column:
    """Leaves the column's checked values in `cells`."""
    if entry.type == "boolean":
        cells[name] = read_flags(grid, name)
        column = Column(name=name, kind="category", values=(False, True))
    elif entry.type == "category":
        cells[name], values = read_categories(grid, name, entry, grid.decimal_comma(schema.decimal))
        column = Column(name=name, kind="category", values=values, declared=entry.values is not None)
    else:
        column, cells[name] = _bounded(grid, name, entry, cells[name])
    blanks = np.flatnonzero(np.isnan(cells[name]))
    if not entry.missing and (len(blanks) == len(grid) or not grid.excuses(blanks)):
        _refuse_missing(grid, name, cells[name], "add missing = true to the column in the schema")
    elif len(blanks) == len(grid):
        grid.notes.append(f"Column {show(name)} is empty.")
    return column.model_copy(
        update={"missing": entry.missing, "static": entry.static, "hidden": entry.hidden}
    )


def _refuse_missing(grid: Grid, name: str, values: np.ndarray, remedy: str) -> None:
    if (missing := np.isnan(values)).all():
        raise InputError(f"{grid.place}: column {show(name)} is empty. Leave it out, or {remedy}.")
    if missing.any():
        raise grid.fault(int(missing.argmax()), f"column {show(name)} has no value. Fill it in, or {remedy}.")


def _refuse_large(grid: Grid, name: str, values: np.ndarray) -> None:
    grid.refuse(name, abs(values) > limits.MAX_VALUE, limits.TOO_LARGE)


def _bounded(grid: Grid, name: str, entry: Entry | Reward, values: np.ndarray) -> tuple[Column, np.ndarray]:
    low, high, kind = entry.min, entry.max, "integer" if entry.type == "integer" else "number"
    if kind == "integer":
        if not grid.excuses(fractions := np.flatnonzero(values % 1 > 0)):
            grid.refuse(
                name, values % 1 > 0, 'is not a whole number. Fix the cell, or write type = "number".'
            )
        grid.report(name, f"had their {show(name)} rounded to a whole number", fractions)
        values = np.rint(values)
        low, high = None if low is None else math.ceil(low), None if high is None else math.floor(high)
    if entry.decimals is not None:
        low = None if low is None else round_up(low, entry.decimals)
        high = None if high is None else round_down(high, entry.decimals)
    clamped = values if low is None and high is None else np.clip(values, low, high)
    _refuse_large(grid, name, clamped)
    if clamped is not values:
        moved = np.flatnonzero(abs(clamped - values) > 0)
        grid.report(name, f"had their {show(name)} moved to its min or max", moved, "clamped")
    return Column(name=name, kind=kind, low=low, high=high, decimals=entry.decimals), clamped


def _read_reward(
    grid: Grid, reward: Reward | None, cells: dict[str, np.ndarray]
) -> tuple[Column, np.ndarray]:
    if reward is None:
        return Column(name="reward", low=0, high=0), np.zeros(len(grid))
    name, values = reward.column, cells[reward.column]
    if not reward.missing:
        remedy = f"write reward = {{ column = {show(name)}, missing = true }} to count 0"
        _refuse_missing(grid, name, values, remedy)
    grid.report(name, f"have a blank {show(name)}, which counts as 0", np.flatnonzero(np.isnan(values)))
    return _bounded(grid, name, reward, np.nan_to_num(values))


def _in_order(grid: Grid, column: Column, values: np.ndarray, order: Arrangement) -> np.ndarray:
    """A static column's blanks, and those that `max_exceptions` let pass, are filled from their episode."""
    values, name = values[order.rows], column.name
    known = ~np.isnan(values)
    if not column.static and (column.missing or known.all()):
        return values
    episodes = np.repeat(order.starts, order.lengths)
    groups = pd.Series(values).groupby(episodes)
    first = groups.transform("first")
    filled = (first if column.static else groups.ffill().fillna(first)).to_numpy()
    if not grid.excuses(order.rows[changed := known & (values != filled)]):
        at = changed.argmax()
        row, before = order.rows[at], order.rows[episodes[at] + known[episodes[at] :].argmax()]
        raise grid.fault(
            row,
            f"{grid.cell(name, row)} differs from {grid.line(before)} of the same episode. "
            "Fix the cell, or remove static = true from the schema.",
        )
    taken = order.rows[(values != filled) & ~np.isnan(filled)]
    grid.report(name, f"took their {show(name)} from another row of their episode", taken)
    return np.where(np.isnan(filled), values, filled)


def _complete_episodes(grid: Grid, required: list[np.ndarray], order: Arrangement) -> np.ndarray:
    """A flag for each episode. One that has no value at all in a required column cannot be mended."""
    whole = np.ones(len(order.lengths), bool)
    for values in required:
        whole &= ~np.isnan(values[order.starts])
    rows = order.rows[np.repeat(~whole, order.lengths)]
    if not whole.any():
        raise grid.fault(rows[0], "every episode lacks some column. Add missing = true to it in the schema.")
    grid.report("missing", "were left out, as their episode has no value in some column", rows)
    return whole
