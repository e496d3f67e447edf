"""Counts the rows that go against what a schema declares. They are read like any others."""

from collections.abc import Mapping

import numpy as np

from privorl.data.episodes import Check
from privorl.data.layout import Layout
from privorl.data.rows import Rows
from privorl.data.times import DAY
from privorl.formats.table import spellings
from privorl.formats.table.figures import scan_dates, scan_numbers
from privorl.formats.table.grid import Grid
from privorl.formats.table.order import Arrangement
from privorl.formats.table.text import WITHHELD, as_text, unescape
from privorl.rules import Node, declared_rules, derived_columns, evaluate, quote
from privorl.rules.syntax import label
from privorl.text import show


def check_declared(
    grid: Grid, layout: Layout, cells: Mapping[str, np.ndarray], order: Arrangement
) -> tuple[Check, ...]:
    """`cells` are in the grid's order, as the file has them: not moved to their bounds, nor filled in."""
    schema = layout.table
    assert schema is not None
    if not schema.declares:
        return ()
    first = np.zeros(len(order.rows), bool)
    first[order.starts] = True
    last, ended = np.roll(first, -1), np.repeat(order.terminated, order.lengths)
    columns = {name: values[order.rows] for name, values in cells.items()}
    ends = (schema.terminated, last & ended), (schema.truncated, last & ~ended)
    columns |= {name: flags for name, flags in ends if name is not None}
    labels = {
        column.name: tuple(np.nan if value == WITHHELD else value for value in column.values)
        for column in layout.columns
        if column.kind == "category"
    }
    rows = Rows(len(first), columns, labels, "above", first)

    found = [
        ("rule", r.text, f"break the rule {quote(r.text)}", ~r.holds(rows)) for r in declared_rules(layout)
    ]
    if schema.time is not None and (times := schema.time_grid):
        name, within = schema.time, times.within(rows[schema.time])
        if (times.min, times.max) != (None, None):
            found.append(("bounds", name, f"have a {show(name)} outside its min and max", ~within))
        if times.discrete:
            found.append(
                ("grid", name, f"have a {show(name)} off its grid", within & ~times.allows(rows[name]))
            )
    for name, decimals in schema.decimals.items():
        words = f"have more than {decimals} decimals in {show(name)}"
        found.append(("decimals", name, words, has_more_decimals(rows[name], decimals)))
    for name, tree in derived_columns(schema).items():
        if name in grid.columns:
            words = f"have another {show(name)} than its expression gives"
            found.append(("derived", name, words, _differs(grid, name, tree, rows, order.rows)))
    return tuple(grid.count(kind, name, words, order.rows[wrong]) for kind, name, words, wrong in found)


def has_more_decimals(values: np.ndarray, decimals: int) -> np.ndarray:
    """Beyond a float's own error."""
    return abs(values - values.round(decimals)) > 1e-14 * abs(values)


def _differs(grid: Grid, name: str, tree: Node, rows: Rows, order: np.ndarray) -> np.ndarray:
    """Where the source's own cell is not the computed value under any reading. Blanks on either side pass."""
    computed, cells = evaluate(tree, rows), grid.cells(name, order)
    known = (computed == computed) & ~cells.map(spellings.is_missing)
    same = np.zeros(len(order), bool)
    if computed.dtype == object:
        same = cells.map(lambda cell: _folded(unescape(as_text(cell))), object) == [*map(_folded, computed)]
        computed = np.array([np.nan if isinstance(value, str) else value for value in computed])
    if tree.kind == "date":
        readings = scan_dates(grid, name)
        return known & ~(
            np.fmin(*(abs(x[order] - computed) for x in (readings.first, readings.second))) < 1 / DAY
        )
    readings = scan_numbers(grid, name)
    same |= cells.map(spellings.flag, float) == computed
    for values in readings.first[order], readings.second[order]:
        with np.errstate(all="ignore"):
            # The source may have rounded the column, to some decimals or to some digits.
            places = next(
                (n for n in range(12) if np.array_equal(values.round(n), values, equal_nan=True)), 12
            )
            room = 0.500001 * 10.0**-places + 5e-6 * abs(computed) * (tree.kind != "integer")
            same |= abs(values - computed) <= room
    return known & ~same


def _folded(value: str | float) -> str | float:
    key = label(value)
    return key.casefold() if isinstance(key, str) else key
