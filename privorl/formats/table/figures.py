"""Columns of numbers and of dates.

The decimal mark and the order of day and month are settled for the whole table. A cell can settle them, or
make the table an error, but never turns one reading of the other cells into another. So adding a person
cannot change the values that are read for anybody else.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from privorl.formats.table import spellings
from privorl.formats.table.grid import Cells, Grid
from privorl.formats.table.text import show

# Arrow converts these in bulk. 1.234 is not among them, since its point may separate thousands.
_PLAIN = r"-?(?:[0-9]+(?:\.(?:[0-9]{1,2}|[0-9]{4,}))?|0\.[0-9]{3})(?:[eE][+-]?[0-9]{1,2})?"


class _Choice(NamedTuple):
    key: str
    options: tuple[str, str]
    subject: str
    fault: str


_NO_NUMBER = 'Fix the cell or leave it empty. Labels need type = "category", and free text cannot be used.'
_NO_DATE = "Write it like 2024-01-31 or 2024-01-31 14:30."
_DECIMAL = _Choice("decimal", (".", ","), "decimal mark", f"is not a number. {_NO_NUMBER}")
_ORDER = _Choice("date_order", ("dmy", "mdy"), "order of day and month", f"is not a date. {_NO_DATE}")


@dataclass
class Readings:
    """A column under both options. NaN is a missing value, or a cell that the option cannot read."""

    first: np.ndarray
    second: np.ndarray
    missing: np.ndarray

    @property
    def unreadable(self) -> np.ndarray:
        return np.isnan(self.first) & np.isnan(self.second) & ~self.missing


def _each(cells: Cells, read: Callable[[Any], tuple[float, float]]) -> Readings:
    first, second = cells.map(read, float).reshape(-1, 2).T
    return Readings(first, second, cells.map(spellings.is_missing))


def scan_numbers(grid: Grid, name: str) -> Readings:
    series = grid.columns[name]
    if series.dtype.kind in "iufb":
        values = series.to_numpy(float, na_value=np.nan, copy=True)
        return Readings(values, values, np.isnan(values))
    result = Readings(np.full(len(grid), np.nan), np.full(len(grid), np.nan), np.zeros(len(grid), bool))
    plain = np.zeros(len(grid), bool)
    if isinstance(series.dtype, pd.StringDtype):
        plain = series.str.fullmatch(_PLAIN).to_numpy(bool, na_value=False)
        text = series[plain]
        result.first[plain] = text.astype("float64[pyarrow]").to_numpy(float)
        result.second[plain] = np.where(text.str.contains(".", regex=False), np.nan, result.first[plain])
    rows = np.flatnonzero(~plain)
    cells = grid.cells(name, rows)
    rest = _each(cells, spellings.number)
    result.first[rows], result.second[rows], result.missing[rows] = rest.first, rest.second, rest.missing
    signs = cells.map(lambda cell: (spellings.CURRENCY.findall(str(cell)) or [""])[0], str)
    signed = (signs != "") & ~rest.unreadable
    if signed.any():
        # Amounts in two currencies are not one quantity.
        other = rows[signed & (signs != signs[signed][0])]
        result.first[other] = result.second[other] = np.nan
    return result


def scan_dates(grid: Grid, name: str) -> Readings:
    series = grid.columns[name]
    if isinstance(series.dtype, pd.DatetimeTZDtype):
        series = series.dt.tz_convert(None)
    if series.dtype.kind == "M":
        values = (series.to_numpy("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s") / 86400
        return Readings(values, values, np.isnan(values))
    return _each(grid.cells(name), spellings.date)


def read_numbers(grid: Grid, names: Sequence[str], decimal: str | None) -> dict[str, np.ndarray]:
    columns = {name: scan_numbers(grid, name) for name in names}
    # Where commas separate the cells, nobody writes 1.234 for a thousand.
    usual = "." if grid.delimiter == "," else None
    result = _settle(grid, columns, _DECIMAL, decimal, usual)
    for name, values in result.items():
        grid.refuse(name, np.isinf(values), "is infinite. Fix the cell or leave it empty.")
    return result


def read_dates(grid: Grid, names: Sequence[str], order: str | None) -> dict[str, np.ndarray]:
    result = _settle(grid, {name: scan_dates(grid, name) for name in names}, _ORDER, order, None)
    for name, values in result.items():
        if grid.columns[name].dtype.kind == "M":
            continue
        cells = grid.cells(name)
        if (zoned := cells.map(_has_zone)).any():
            naive = ~zoned & ~np.isnan(values)
            grid.refuse(name, naive, "has no time zone, but other cells do. Give one to all or none.")
            grid.notes.append(f"Times in column {show(name)} were converted to UTC.")
        if any(isinstance(cell, str) and spellings.SHORT_YEAR.match(cell) for cell in cells.values):
            grid.notes.append(f"Two-digit years in column {show(name)} come last and mean 1969 to 2068.")
    return result


def _has_zone(cell: Any) -> bool:
    return bool(getattr(cell, "tzinfo", None) or spellings.ZONE.search(str(cell)))


def _settle(
    grid: Grid, columns: dict[str, Readings], choice: _Choice, option: str | None, usual: str | None
) -> dict[str, np.ndarray]:
    # The first cell that allows only one option, for each option, and the first that both read differently.
    proof: dict[str, tuple[str, int]] = {}
    doubts: list[tuple[str, int]] = []
    grows: list[bool] = []  # whether a cell such as 1.234 is a thousand times larger with a decimal comma
    for name, column in columns.items():
        grid.refuse(name, column.unreadable, choice.fault)
        first, second = ~np.isnan(column.first), ~np.isnan(column.second)
        for candidate, only in zip(choice.options, (first & ~second, second & ~first), strict=True):
            misfit = only & (option not in (None, candidate))
            grid.refuse(name, misfit, f'does not fit {choice.key} = "{option}". Fix the cell or the schema.')
            if only.any():
                proof.setdefault(candidate, (name, int(only.argmax())))
        differ = first & second & (column.first != column.second)
        if differ.any():
            doubts.append((name, int(differ.argmax())))
            grows += np.unique((abs(column.first) < abs(column.second))[differ]).tolist()
    if len(proof) == 2:
        one, other = sorted(proof.values(), key=lambda cell: cell[1])
        raise grid.fault(
            other[1],
            f"{grid.cell(*other)} has another {choice.subject} than {grid.cell(*one)} "
            f"on {grid.line(one[1])}. Write them all the same way.",
        )
    if option is None:
        option = next(iter(proof), usual if all(grows) else None)
        # The usual option would have been taken without the proof, so the proof alone must not overturn it.
        if doubts and (option is None or (usual not in (None, option) and any(grows))):
            name, row = doubts[0]
            settings = " or ".join(f'{choice.key} = "{candidate}"' for candidate in choice.options)
            raise grid.fault(
                row,
                f"{grid.cell(name, row)} can be read in two ways: the {choice.subject} is not clear. "
                f"Write {settings} at the top of the schema.",
            )
        if doubts and option != usual:
            grid.notes.append(f'Read with {choice.key} = "{option}", which other cells of the table show.')
    return {name: c.second if option == choice.options[1] else c.first for name, c in columns.items()}
