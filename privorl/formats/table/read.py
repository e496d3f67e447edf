"""A table and its schema become Episodes. The layout comes from the schema, never from the cells."""

import math
import os
from typing import Any

import numpy as np
import pandas as pd

from privorl.data import limits
from privorl.data.episodes import Episodes, id_texts
from privorl.data.layout import Column, Layout
from privorl.data.schema import Entry, Reward, Schema, validate
from privorl.errors import InputError
from privorl.formats.table.checks import check_declared
from privorl.formats.table.figures import read_dates, read_numbers, scan_dates, scan_numbers
from privorl.formats.table.files import open_grid
from privorl.formats.table.grid import Grid, stacked
from privorl.formats.table.header import has_units_row
from privorl.formats.table.labels import read_categories, read_flags, read_ids
from privorl.formats.table.order import Arrangement, arrange
from privorl.formats.table.text import as_text, count, escape, show, unescape
from privorl.formats.table.write import written_header


def read_table(source: Any, schema: Schema | None) -> Episodes:
    """From a path or a DataFrame, or from a list of them as if their rows stood in one table."""
    return _read(source, schema)[0]


def read_with_ids(
    source: str | os.PathLike[str] | pd.DataFrame, schema: Schema | None
) -> tuple[Episodes, pd.DataFrame]:
    """With each episode's own ids, as cells for a CSV file."""
    episodes, grid, order = _read(source, schema)
    assert schema is not None
    firsts, names = order.rows[order.starts], filter(None, (schema.person, schema.episode))
    ids = {
        name: grid.cells(name, firsts).map(lambda c: escape(unescape(as_text(c))), object) for name in names
    }
    return episodes, pd.DataFrame(ids)


def _read(source: Any, schema: Schema | None) -> tuple[Episodes, Grid, Arrangement]:
    if schema is None:
        if isinstance(source, pd.DataFrame):
            raise InputError("A DataFrame needs a schema that gives its columns' roles. Pass one as schema=.")
        raise InputError(
            f"{source}: a table needs a schema that gives its columns' roles. Draft one with `privorl init`, "
            "review it, and pass it with --schema."
        )
    sources = source if isinstance(source, list | tuple) else [source]
    grid = stacked([_rows_of(each, schema) for each in sources])
    ids = None if schema.person is None else read_ids(grid, schema.person, schema.exact_ids)
    people = None if ids is None else ids.codes
    time_type = schema.time_type or (None if schema.time is None else _time_type(grid, schema.time))
    # Checked again, since the rules have to fit the type of time that the table has.
    schema = validate(dict(schema) | {"time_type": time_type, "header": tuple(grid.spelling.items())})
    cells = _read_figures(grid, schema, people)
    unbounded = dict(cells) if schema.declares else {}
    columns = {name: _read_column(grid, schema, name, entry, cells) for name, entry in schema.entries.items()}
    reward, rewards = _read_reward(grid, schema.reward, cells)
    time = None
    if schema.time is not None:
        time, grid.reading["times"] = cells[schema.time], f"{time_type}s"
        grid.refuse(schema.time, np.isnan(time), "is not a time. Fill it in or delete the row.")
        _refuse_large(grid, schema.time, time)

    order = arrange(grid, schema, time, people)
    given = cells | unbounded if schema.declares else {}
    steps = {name: _in_order(grid, column, cells.pop(name), order) for name, column in columns.items()}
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
        np.column_stack(list(steps.values())),
        rewards[order.rows],
        observations.take(following, axis=0),
        order.lengths,
        order.terminated,
        has_final=np.zeros(len(order.lengths), bool),
        people=order.people,
        person_ids=None if ids is None else id_texts(ids.values),
        format=grid.format,
        notes=tuple(grid.notes),
        ambiguity=order.ambiguity,
        reading=grid.reading,
        checks=check_declared(grid, layout, given, order),
    )
    return episodes, grid, order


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
    spelling = {"decimal": schema.decimal or ".", "encoding": None, "units_row": False}
    return read_table(path, schema.model_copy(update={"episode": episode, **spelling}))


def _rows_of(source: str | os.PathLike[str] | pd.DataFrame, schema: Schema) -> Grid:
    """Settles which lines are rows."""
    grid = open_grid(source, schema, schema.encoding)
    if grid.spanning and not schema.multiline_cells:
        raise InputError(
            f"{grid.place}, line {grid.spanning}: a quoted cell runs on over lines that look like rows. "
            "Delete the stray quote, or write multiline_cells = true in the schema if they are one cell."
        )
    if schema.units_row:
        grid.skip_first_row()
        grid.reading["units row"] = "skipped, as declared"
        if not len(grid):
            raise InputError(f"{grid.place}: there are no rows below the units. Export the table again.")
    elif schema.units_row is None and has_units_row(grid):
        raise grid.fault(
            0,
            "this row looks like units or a second header, not like the rows below. Write units_row = true "
            "in the schema to skip it, or units_row = false to read it as data.",
        )
    return grid


def _time_type(grid: Grid, name: str) -> str:
    """Each cell is a number if it can be, and else a date. All must agree."""
    numbers = scan_numbers(grid, name)
    if numbers.unreadable.any():
        dates = scan_dates(grid, name)
        grid.refuse(
            name,
            numbers.unreadable & dates.unreadable,
            "is neither a number nor a date. Write a number, or a date like 2024-01-31 or 2024-01-31 14:30.",
        )
        mixed = "is a number, but other times are dates. Write them all one way"
        grid.refuse(name, dates.unreadable, f"{mixed}.")
        compact = ~numbers.unreadable & ~numbers.missing
        grid.refuse(name, compact, f'{mixed}, or set time_type = "date".')
        return "date"
    if ((numbers.first >= 19000101) & (numbers.first < 21000101)).all():
        grid.refuse(
            name,
            np.full(len(grid), not scan_dates(grid, name).unreadable.any()),
            'may be a date or a number. Write time_type = "date" or time_type = "number" in the schema.',
        )
    if "date" in name.casefold() and ((numbers.first > 20_000) & (numbers.first < 70_000)).all():
        grid.notes.append(
            f"Column {show(name)} was read as numbers. If they are a spreadsheet's day numbers, format them "
            "as dates there and export again."
        )
    return "number"


def _read_figures(grid: Grid, schema: Schema, people: np.ndarray | None) -> dict[str, np.ndarray]:
    types: dict[str, str | None] = {name: entry.type for name, entry in schema.entries.items()}
    if schema.reward is not None:
        types[schema.reward.column] = schema.reward.type
    if schema.time is not None:
        types[schema.time] = schema.time_type
    numbers = [name for name, kind in types.items() if kind in ("number", "integer")]
    dates = [name for name, kind in types.items() if kind == "date"]
    return read_numbers(grid, numbers, schema.decimal, people) | read_dates(
        grid, dates, schema.date_order, people
    )


def _read_column(grid: Grid, schema: Schema, name: str, entry: Entry, cells: dict[str, np.ndarray]) -> Column:
    """Leaves the column's checked values in `cells`."""
    if entry.type == "boolean":
        cells[name] = read_flags(grid, name)
        column = Column(name=name, kind="category", values=(False, True))
    elif entry.type == "category":
        cells[name], values = read_categories(grid, name, entry, schema.decimal)
        column = Column(name=name, kind="category", values=values, declared=entry.values is not None)
    else:
        column, cells[name] = _bounded(grid, name, entry, cells[name])
    if not entry.missing:
        _refuse_missing(grid, name, cells[name], "add missing = true to the column in the schema")
    elif np.isnan(cells[name]).all():
        grid.notes.append(f"Column {show(name)} is empty.")
    return column.model_copy(update={"missing": entry.missing, "static": entry.static})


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
        grid.refuse(name, values % 1 > 0, 'is not a whole number. Fix the cell, or write type = "number".')
        low, high = None if low is None else math.ceil(low), None if high is None else math.floor(high)
    clamped = values if low is None and high is None else np.clip(values, low, high)
    _refuse_large(grid, name, clamped)
    if clamped is not values and (moved := abs(clamped - values) > 0).any():
        row = int(moved.argmax())
        grid.notes.append(
            f"Moved {count(int(moved.sum()), 'value')} to the schema's min or max, such as "
            f"{grid.cell(name, row)} on {grid.line(row)}."
        )
    return Column(name=name, kind=kind, low=low, high=high), clamped


def _read_reward(
    grid: Grid, reward: Reward | None, cells: dict[str, np.ndarray]
) -> tuple[Column, np.ndarray]:
    if reward is None:
        return Column(name="reward", low=0, high=0), np.zeros(len(grid))
    name, values = reward.column, cells[reward.column]
    if not reward.missing:
        remedy = f"write reward = {{ column = {show(name)}, missing = true }} to count 0"
        _refuse_missing(grid, name, values, remedy)
    elif blanks := int(np.isnan(values).sum()):
        grid.notes.append(f"Counted {count(blanks, 'blank')} in column {show(name)} as a reward of 0.")
    return _bounded(grid, name, reward, np.nan_to_num(values))


def _in_order(grid: Grid, column: Column, values: np.ndarray, order: Arrangement) -> np.ndarray:
    values = values[order.rows]
    if not column.static:
        return values
    known, episodes = ~np.isnan(values), np.repeat(order.starts, order.lengths)
    first = pd.Series(values).groupby(episodes).transform("first").to_numpy()
    if (changed := known & (values != first)).any():
        at = changed.argmax()
        row, before = order.rows[at], order.rows[episodes[at] + known[episodes[at] :].argmax()]
        raise grid.fault(
            row,
            f"{grid.cell(column.name, row)} differs from {grid.line(before)} of the same episode. "
            "Fix the cell, or remove static = true from the schema.",
        )
    if (~known & ~np.isnan(first)).any():
        grid.notes.append(f"Blanks in static column {show(column.name)} took the value of their episode.")
    return np.where(np.isnan(first), values, first)
