"""Columns of numbers and of dates.

A cell such as 1.234 or 01/02/2024 has two readings. It takes the one that the schema declares, else the one
that its own person's other cells show (its own row's, without people), else a fixed default. Everybody else's
cells can only make the table an error.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from privorl.formats.table import spellings
from privorl.formats.table.grid import Cells, Grid
from privorl.text import show

# Arrow converts these in bulk. In the second kind, such as 1.234, the point may separate thousands.
_PLAIN = r"^-?[0-9]+(?:\.[0-9]+|(?:\.[0-9]{1,2}|\.[0-9]{4,})?(?:[eE][+-]?[0-9]{1,2})?)$"
_THOUSANDS = r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$"
# What the second option makes of a cell: the same, nothing, or a thousand times as much.
_FACTORS = np.array([1, np.nan, 1000])


class Choice(NamedTuple):
    key: str
    options: tuple[str, str]
    subject: str
    fault: str


_WORDS = {".": "point", ",": "comma", "dmy": "day first", "mdy": "month first"}
_NO_NUMBER = (
    'Fix the cell or leave it empty, or give the column missing_values = ["..."] for a code of a missing '
    'value, words = { Low = 40 } for a word that stands for a number, or type = "category" for labels.'
)
_NO_DATE = "Write it like 2024-01-31 or 2024-01-31 14:30."
_SETTLE_TIME = (
    'Export dates like 2024-01-31, or write time_type = "date" in the schema for dates like 20240131, or '
    'time_type = "number" for numbers.'
)
DECIMAL = Choice("decimal", (".", ","), "decimal mark", f"is not a number. {_NO_NUMBER}")
DATE_ORDER = Choice("date_order", ("dmy", "mdy"), "order of day and month", f"is not a date. {_NO_DATE}")


@dataclass
class Readings:
    """A column under both options. NaN is a missing value, or a cell that the option cannot read."""

    first: np.ndarray
    missing: np.ndarray
    # The second reading is kept small: a place in _FACTORS for each cell, and some rows with their own value.
    kinds: np.ndarray | int = 0
    others: tuple[np.ndarray, np.ndarray] = (np.zeros(0, np.int64), np.zeros(0))

    @property
    def second(self) -> np.ndarray:
        values = self.first * _FACTORS[self.kinds]
        thousands = np.flatnonzero(self.kinds == 2)
        values[thousands], values[self.others[0]] = values[thousands].round(), self.others[1]
        return values

    @cached_property
    def _flags(self) -> np.ndarray:
        """A bit for each of: the first reading is NaN, the second is, they differ, the first is larger."""
        first, second = self.first, self.second
        bits = (
            np.isnan(first),
            np.isnan(second),
            (first < second) | (first > second),
            abs(first) > abs(second),
        )
        return sum(bit.view(np.uint8) << n for n, bit in enumerate(bits))  # type: ignore[return-value]

    @property
    def unreadable(self) -> np.ndarray:
        return (self._flags == 3) & ~self.missing

    @property
    def proofs(self) -> tuple[np.ndarray, np.ndarray]:
        """The cells that only the first option reads, and those that only the second reads."""
        return self._flags == 2, self._flags == 1

    @property
    def ambiguous(self) -> np.ndarray:
        return self._flags >= 4

    @property
    def first_is_larger(self) -> np.ndarray:
        return self._flags >= 8


def _each(cells: Cells, read: Callable[[Any], tuple[float, float]]) -> Readings:
    first, second = cells.map(read, float).reshape(-1, 2).T
    return Readings(first, cells.map(spellings.is_missing), others=(np.arange(len(first)), second))


def scan_numbers(grid: Grid, name: str) -> Readings:
    series = grid.columns[name]
    if series.dtype.kind in "iufb":
        values = series.to_numpy(float, na_value=np.nan, copy=True)
        return Readings(values, np.isnan(values))
    first, kinds, missing = (
        np.full(len(grid), np.nan),
        np.zeros(len(grid), np.int8),
        np.zeros(len(grid), bool),
    )
    if series.dtype != object and pd.api.types.is_string_dtype(series.dtype):
        _scan_plain(pa.chunked_array(pa.array(series.array)), first, kinds)
    rows = np.flatnonzero(np.isnan(first))
    cells = grid.cells(name, rows)
    rest = _each(cells, spellings.number)
    first[rows], second, missing[rows] = rest.first, rest.second, rest.missing
    signs = cells.map(lambda cell: (spellings.CURRENCY.findall(str(cell)) or [""])[0], str)
    signed = (signs != "") & ~rest.unreadable
    if signed.any():
        # Amounts in two currencies are not one quantity.
        other = signed & (signs != signs[signed][0])
        first[rows[other]] = second[other] = np.nan
    return Readings(first, missing, kinds, (rows, second))


def _scan_plain(cells: pa.ChunkedArray, values: np.ndarray, kinds: np.ndarray) -> None:
    def marked(flags: pa.Array) -> np.ndarray:
        return flags.fill_null(False).to_numpy(zero_copy_only=False)

    edges = np.cumsum([0, *map(len, cells.chunks)])
    for first, text in zip(edges, cells.chunks, strict=False):
        plain = marked(pc.match_substring_regex(text, _PLAIN))
        rows, text = first + np.flatnonzero(plain), text if plain.all() else text.filter(plain)
        points = pc.find_substring(text, ".").to_numpy()
        values[rows], kinds[rows] = text.cast(pa.float64()).to_numpy(), points >= 0
        three = np.flatnonzero((points >= 0) & (pc.binary_length(text).to_numpy() - points == 4))
        kinds[rows[three[marked(pc.match_substring_regex(text.take(three), _THOUSANDS))]]] = 2


def scan_dates(grid: Grid, name: str) -> Readings:
    series = grid.columns[name]
    if isinstance(series.dtype, pd.DatetimeTZDtype):
        series = series.dt.tz_convert(None)
    if series.dtype.kind == "M":
        values = (series.to_numpy("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s") / 86400
        return Readings(values, np.isnan(values))
    return _each(grid.cells(name), spellings.date)


def time_type_of(grid: Grid, name: str) -> str:
    """Each cell is a number if it can be, and else a date. All must agree."""
    numbers = scan_numbers(grid, name)
    is_number = ~numbers.unreadable & ~numbers.missing
    if numbers.unreadable.any():
        neither = numbers.unreadable & scan_dates(grid, name).unreadable
        grid.refuse(name, neither, f"is neither a number nor a date. {_NO_DATE}")
        grid.refuse(name, is_number, f"is a number, but other times are dates. {_SETTLE_TIME}")
        return "date"
    if (is_compact_date(numbers.first) | is_day_number(name, numbers.first))[is_number].all():
        grid.refuse(name, is_number, f"may be a date or a number. {_SETTLE_TIME}")
    return "number"


def is_compact_date(values: np.ndarray) -> np.ndarray:
    return (values >= 19000101) & (values < 21000101)


def is_day_number(name: str, values: np.ndarray) -> np.ndarray:
    """A spreadsheet's count of days, from 1954 to 2091. Programs differ on the day that it starts from."""
    return (values > 20_000) & (values < 70_000) & ("date" in name.casefold())


def read_numbers(
    grid: Grid, names: Sequence[str], decimal: str | None, people: np.ndarray | None
) -> dict[str, np.ndarray]:
    # Arrow lets go of the interpreter's lock. Each thread holds a column, so a few are enough.
    with ThreadPoolExecutor(min(4, pa.cpu_count())) as pool:
        columns = dict(zip(names, pool.map(partial(scan_numbers, grid), names), strict=True))
    default = "," if grid.decimal_comma(None) else "."
    # Where commas separate the cells, nobody writes 1.234 for a thousand. 1,234 is still in doubt.
    usual = grid.delimiter == "," and not any(column.first_is_larger.any() for column in columns.values())
    result = _settle(grid, columns, DECIMAL, decimal, default, people, "." if usual else None)
    for name, values in result.items():
        grid.refuse(name, np.isinf(values), "is infinite. Fix the cell or leave it empty.")
    return result


def read_dates(
    grid: Grid, names: Sequence[str], order: str | None, people: np.ndarray | None
) -> dict[str, np.ndarray]:
    result = _settle(grid, {name: scan_dates(grid, name) for name in names}, DATE_ORDER, order, "dmy", people)
    for name, values in result.items():
        grid.reading["time zones"] = "converted to UTC where a cell has one"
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
    grid: Grid,
    columns: dict[str, Readings],
    choice: Choice,
    declared: str | None,
    default: str,
    people: np.ndarray | None,
    unproven: str | None = None,
) -> dict[str, np.ndarray]:
    """`unproven` is the default, where the format is reason enough to take it with no cell to confirm it."""
    if not columns:
        return {}
    # For each option, the first cell that allows no other. And the rows that hold any such cell.
    proof: dict[str, tuple[str, int]] = {}
    proven = np.zeros(len(grid), bool)
    for name, column in columns.items():
        grid.refuse(name, column.unreadable, choice.fault)
        for candidate, only in zip(choice.options, column.proofs, strict=True):
            misfit = only & (declared not in (None, candidate))
            grid.refuse(
                name, misfit, f'does not fit {choice.key} = "{declared}". Fix the cell or the schema.'
            )
            if only.any():
                proof.setdefault(candidate, (name, int(only.argmax())))
                proven |= only
    if len(proof) == 2:
        one, other = sorted(proof.values(), key=lambda cell: cell[1])
        raise grid.fault(
            other[1],
            f"{grid.cell(*other)} has another {choice.subject} than {grid.cell(*one)} "
            f"on {grid.line(one[1])}. Write them all the same way.",
        )
    option = declared or next(iter(proof), unproven)
    owner = "row" if people is None else "person"
    if not declared and option != default:
        alone = ~(proven if people is None else np.isin(people, people[proven]))
        settings = " or ".join(f'{choice.key} = "{candidate}"' for candidate in choice.options)
        hint = f' Others\' cells suggest "{option}", but must not decide for this {owner}.' if option else ""
        for name, column in columns.items():
            grid.refuse(
                name,
                column.ambiguous & alone,
                f"can be read in two ways: the {choice.subject} is not clear. Write {settings} at the top of "
                f"the schema.{hint}",
            )
    if not declared and option != unproven and any(column.ambiguous.any() for column in columns.values()):
        grid.notes.append(f'Read with {choice.key} = "{option}", which other cells of the table confirm.')
    rule = "as declared" if declared else f"unless a {owner}'s own cells show otherwise"
    grid.reading[choice.subject] = f"{_WORDS[declared or default]}, {rule}"
    return {name: c.second if option == choice.options[1] else c.first for name, c in columns.items()}
