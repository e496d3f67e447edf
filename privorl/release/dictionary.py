"""The card's data dictionary. It follows from the model alone, so it holds nothing that was not noised."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from privorl.data.layout import Column, Layout
from privorl.data.schema import Schema
from privorl.data.times import DAY, moments
from privorl.formats.coding import Coding
from privorl.formats.spaces import Leaf, leaves
from privorl.release.label import MODEL, Level
from privorl.release.markup import cell, plain
from privorl.rules import derived_columns

MOST_CODES = 200
# An array whose columns differ more often than this gets one row, and model.json has the rest.
MOST_RUNS = 24
TABLE_ONLY = "table only"
HIDDEN = ", hidden from agents"
SECONDS = {" day": DAY, " hour": 3600, " minute": 60, " second": 1}


class Entry(NamedTuple):
    """A row of the dictionary, in Markdown."""

    name: str
    role: str
    type: str
    values: str
    place: str
    description: str = ""


class Times(NamedTuple):
    """How a model draws a table's times."""

    # Whether a transition has its own time, and not the first of its episode.
    own: bool
    ties: bool


# As in every model from before format 3.
FIRST_TIMES = Times(own=False, ties=False)


def entries(layout: Layout, level: Level, times: Times) -> list[Entry]:
    schema = layout.table
    start_row = "step" if times.own else "episode's first row"
    return [
        *(_keys(schema, times.ties) if schema else ()),
        *_array("observations", layout.observations, layout.observation_space, schema, level, start_row),
        *_array("actions", layout.actions, layout.action_space, schema, level, start_row),
        _reward(layout.reward, schema),
        *_endings(schema, level),
        *(_derived(schema) if schema else ()),
    ]


def undeclared(layout: Layout) -> tuple[Column, ...]:
    """The categories whose values nobody listed. A release's layout has only those that the vote kept."""
    if schema := layout.table:
        names = {n for n, entry in schema.entries.items() if entry.type == "category" and not entry.values}
        return tuple(column for column in layout.columns if column.name in names)
    parts = (layout.observations, layout.observation_space), (layout.actions, layout.action_space)
    plain_columns = (column for columns, space in parts if not space for column in columns)
    return tuple(c for c in plain_columns if c.kind == "category" and not _is_boolean(c))


def _is_boolean(column: Column) -> bool:
    return bool(column.values) and all(isinstance(value, bool) for value in column.values)


def _name(name: str, schema: Schema | None) -> str:
    return cell(dict(schema.header).get(name, name) if schema else name)


def _keys(schema: Schema, ties: bool) -> Iterator[Entry]:
    # Imported late, so that verifying a release of arrays does not wait for pandas.
    from privorl.formats.table.write import written_header

    for name, spelled in written_header(schema).items():
        if name is None or name in (schema.person, schema.episode):
            role = "person" if name is not None and name == schema.person else "episode"
            yield Entry(cell(spelled), role, "id", "from 0; new, and names nobody", TABLE_ONLY)
    if schema.time is not None:
        name, kind = schema.time, schema.time_type or "number"
        course = "never falls in" if ties else "rises through"
        values = "; ".join([*_grid(schema), f"{course} an episode"])
        yield Entry(_name(name, schema), "time", kind, values, TABLE_ONLY, _description(name, schema))


def _grid(schema: Schema) -> Iterator[str]:
    grid, dates = schema.time_grid, schema.time_type == "date"
    show = _date if dates else _number
    if grid and grid.values:
        yield _listed([show(time) for time in sorted(grid.values)])
    elif grid and (grid.min, grid.max) != (None, None):
        yield _range(grid.min, grid.max, show)
    if grid and grid.step:
        size, unit = grid.step, " month" if grid.months else ""
        if dates and not grid.months:
            seconds = round(grid.step * DAY)
            size, unit = next((seconds // n, unit) for unit, n in SECONDS.items() if not seconds % n)
        yield f"on a grid of {_number(size)}{unit}{'s' if unit and size != 1 else ''}"


def _derived(schema: Schema) -> Iterator[Entry]:
    for name, node in derived_columns(schema).items():
        kind = {"flag": "boolean", "label": "category", "time": "number"}.get(node.kind, node.kind)
        formula = cell(schema.derived[name].expression)
        yield Entry(_name(name, schema), "derived", kind, formula, TABLE_ONLY, _description(name, schema))


def _array(
    root: str,
    columns: tuple[Column, ...],
    space: str | None,
    schema: Schema | None,
    level: Level,
    start_row: str,
) -> Iterator[Entry]:
    coding, role = Coding(columns), root.removesuffix("s")
    rows = [_column(coding, index, role, schema, start_row) for index in range(len(columns))]
    for i in coding.gaps:
        flags = f"1 where {_name(columns[i].name, schema)} is missing, and else 0"
        flag = "missing flag" + HIDDEN * columns[i].hidden
        rows.append(Entry(cell(coding.names[len(rows)]), flag, "boolean", flags, ""))
    reason = "the table has no action" if role == "action" else "an agent needs an input"
    rows = rows or [Entry("none", role, "number", f"always 0, since {reason}", "")]

    found, start = leaves(space or coding.space(np.dtype(np.float32)), MODEL, root), 0
    if level == "transition":
        # D4RL has no nested arrays.
        found = [found[0]._replace(path=(), shape=found[0].shape if len(found) == 1 else (len(rows),))]
    for leaf in found:
        names, here = coding.names[start : start + leaf.width], rows[start : start + leaf.width]
        start += leaf.width
        runs = [(i, i + 1, row) for i, row in enumerate(here)] if schema else _runs(names, here)
        for first, stop, row in runs:
            name = row.name if stop - first == 1 else f"{here[first].name} to {here[stop - 1].name}"
            yield row._replace(name=name, place=cell(_place(root, leaf, first, stop)))


def _runs(names: list[str], rows: list[Entry]) -> Iterator[tuple[int, int, Entry]]:
    """The columns of one vector share a row where they are alike."""

    def kind(i: int) -> tuple[str, ...]:
        return re.sub(r"\[\d+\]$", "", names[i]), rows[i].role, rows[i].type

    for _, vector in itertools.groupby(range(len(rows)), kind):
        runs = [list(run) for _, run in itertools.groupby(vector, lambda i: rows[i].values)]
        if len(runs) > MOST_RUNS:
            varied = f"differ by column: see `encoding.layout` in `{MODEL}`"
            yield runs[0][0], runs[-1][-1] + 1, rows[runs[0][0]]._replace(values=varied)
        else:
            yield from ((run[0], run[-1] + 1, rows[run[0]]) for run in runs)


def _place(root: str, leaf: Leaf, first: int, stop: int) -> str:
    """A Python expression."""
    array = root + "".join(f"[{json.dumps(key, ensure_ascii=False)}]" for key in leaf.path)
    if len(leaf.shape) > 1:
        array += f".reshape(-1, {leaf.width})"
    return f"{array}[:, {first if stop - first == 1 else f'{first}:{stop}'}]" if leaf.shape else array


def _column(coding: Coding, index: int, role: str, schema: Schema | None, start_row: str) -> Entry:
    column = coding.columns[index]
    entry = schema.entries.get(column.name) if schema else None
    kind: str = "boolean" if _is_boolean(column) else column.kind
    if column.clock:
        dates = schema is not None and schema.time_type == "date"
        values = {
            "start": f"the time of the {start_row}{', in days since 1970-01-01' * dates}",
            "gap": f"the time since the row before{', in days' * dates}; 0 in the first row",
        }[column.clock]
        return Entry(cell(column.name), f"{role}, clock", kind, values, "")
    if column.kind == "category":
        values = _codes(column, coding.labels[index].tolist())
    elif entry and entry.type == "date":
        kind, values = (
            "date",
            f"{_range(column.low, column.high, _date)}; in the arrays, days since 1970-01-01",
        )
    else:
        values = _numbers(column)
    if index in coding.gaps:
        values += f"; filler {_number(coding.filler(index))} where missing"
    role += ", fixed in an episode" * column.static + HIDDEN * column.hidden
    return Entry(_name(column.name, schema), role, kind, values, "", _description(column.name, schema))


def _description(name: str, schema: Schema | None) -> str:
    return plain(schema.descriptions.get(name, "")) if schema else ""


def _codes(column: Column, stored: list[int]) -> str:
    if not column.values:
        from privorl.formats.table.text import WITHHELD

        return f"{stored[0]} = {'missing or withheld' if column.missing else cell(WITHHELD)}"
    codes = stored[: len(column.values)]
    if _is_boolean(column) or codes != list(column.values):
        listed = [f"{code} = {cell(value)}" for code, value in zip(codes, column.values, strict=True)]
    elif len(codes) > 3 and max(codes) - min(codes) == len(codes) - 1:
        listed = [f"{min(codes)} to {max(codes)}"]
    else:
        listed = [str(code) for code in codes]
    return _listed(listed) + (f"; {stored[-1]} = missing" if column.missing else "")


def _listed(items: list[str]) -> str:
    rest = len(items) - MOST_CODES
    return ", ".join(items[:MOST_CODES]) + (f", and {rest:,} more in `{MODEL}`" if rest > 0 else "")


def _numbers(column: Column) -> str:
    values = _range(column.low, column.high, _number)
    return values if column.decimals is None else f"{values}; in steps of {10.0**-column.decimals:g}"


def _range(low: float | None, high: float | None, show: Callable[[float], str]) -> str:
    if low is None:
        return "no declared bounds" if high is None else f"at most {show(high)}"
    if high is None:
        return f"at least {show(low)}"
    return f"always {show(low)}" if low == high else f"{show(low)} to {show(high)}"


def _number(value: float) -> str:
    """A space's bounds are often float32, whose further digits mean nothing."""
    return f"{value + 0.0:.{7 if value % 1 and value == float(np.float32(value)) else 15}g}"


def _date(days: float) -> str:
    return str(moments(np.array(days))).replace("T", " ").removesuffix(" 00:00:00")


def _reward(column: Column, schema: Schema | None) -> Entry:
    values, declared = _numbers(column), schema.reward if schema else None
    if schema and not declared:
        return Entry("none", "reward", column.kind, "always 0, since the table has no reward", "`rewards`")
    values += "; a blank in the source counts as 0" * bool(declared and declared.missing)
    return Entry(
        _name(column.name, schema),
        "reward",
        column.kind,
        values,
        "`rewards`",
        _description(column.name, schema),
    )


def _endings(schema: Schema | None, level: Level) -> Iterator[Entry]:
    arrays = ("terminations", "truncations") if level == "trajectory" else ("terminals", "timeouts")
    meanings = {
        "terminated": "1 on a step that ends its episode for good",
        "truncated": "1 on the last step of an episode that was cut off"
        if level == "trajectory"
        else "1 on every other step, since each stands alone",
    }
    for array, (role, meaning) in zip(arrays, meanings.items(), strict=True):
        name = getattr(schema, role, None)
        yield Entry(_name(name, schema) if name else cell(array), role, "boolean", meaning, cell(array))
