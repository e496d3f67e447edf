"""A table's cells before they have a meaning, and the search for its header."""

import datetime
import decimal
import difflib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from privorl.data import limits
from privorl.errors import InputError
from privorl.formats.table.text import clean, count, fold, show, unescape

# The header is looked for among this many rows that are not empty.
HEAD_ROWS = 50
# A draft guesses from the first cells of a large table.
DRAFT_CELLS = 5_000_000
# A row with the number of its line.
Row = tuple[int, Sequence[Any]]
_SCALARS = (str, int, float, decimal.Decimal, datetime.date, datetime.time, datetime.timedelta)


@dataclass(frozen=True)
class Cells:
    """A column as its distinct plain values, so that each is read once. Text is cleaned, and a null is ""."""

    values: list[Any]
    codes: np.ndarray

    def map(self, read: Callable[[Any], Any], dtype: Any = bool) -> np.ndarray:
        """A result for each row."""
        return np.array([read(value) for value in self.values], dtype)[self.codes]


@dataclass
class Grid:
    place: str
    format: str
    # Both are by the schema's names, in the source's order.
    columns: dict[str, pd.Series]
    spelling: dict[str, str]
    # Where the user finds each row: a text file's line, or a sheet's row.
    lines: np.ndarray
    delimiter: str | None = None
    sheet: str | None = None
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.lines)

    def line(self, row: int) -> str:
        return f"{'line' if self.delimiter else 'row'} {self.lines[row]}"

    def cell(self, name: str, row: int) -> str:
        return f"{show(self.columns[name].iloc[row])} in column {show(name)}"

    def fault(self, row: int, message: str) -> InputError:
        return InputError(f"{self.place}, {self.line(row)}: {message}")

    def refuse(self, name: str, wrong: np.ndarray, message: str) -> None:
        """Stops at the first wrong cell, if there is one."""
        if wrong.any():
            row = int(wrong.argmax())
            raise self.fault(row, f"{self.cell(name, row)} {message}")

    def cells(self, name: str, rows: np.ndarray | None = None) -> Cells:
        series = self.columns[name] if rows is None else self.columns[name].iloc[rows]
        if series.dtype == object:
            # True would be counted with 1, and a list cannot be counted at all.
            series = pd.Series([self._scalar(name, cell) for cell in series], dtype=object)
        codes, uniques = pd.factorize(series)
        if str(series.dtype).lower() == "float32":
            uniques = np.asarray(uniques, np.float32).astype(str).astype(float)
        values = [self._scalar(name, cell) for cell in uniques.tolist() + [None] * bool((codes < 0).any())]
        return Cells([clean(value) if isinstance(value, str) else value for value in values], codes)

    def _scalar(self, name: str, cell: Any) -> Any:
        if isinstance(cell, np.datetime64):
            cell = pd.Timestamp(cell)
        elif isinstance(cell, np.generic):
            cell = cell.item()
        if cell is None or cell is pd.NA or cell is pd.NaT:
            return ""
        if isinstance(cell, bool | pd.Period | pd.Interval):
            return str(cell)
        if isinstance(cell, _SCALARS):
            return cell
        raise InputError(
            f"{self.place}: column {show(name)} holds {type(cell).__name__} objects, such as images or "
            "lists. Leave it out of the schema, or give each number a column of its own."
        )


def is_empty(row: Iterable[Any]) -> bool:
    return not any(str(cell).strip() for cell in row)


def _name(cell: Any) -> str:
    return unescape(clean(str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)))


def find_header(head: Sequence[Row], wanted: Sequence[str] | None) -> tuple[int, int]:
    """Which of the first rows is the header, and how many of the wanted names it has."""
    if wanted is not None:
        names = {fold(name) for name in wanted}
        found = [len(names & {fold(_name(cell)) for cell in row}) for _, row in head]
        if max(found):
            return found.index(max(found)), max(found)
    # A title fills fewer cells than the header, which may itself leave the first one blank.
    filled = [sum(bool(str(cell).strip()) for cell in row) for _, row in head]
    enough = max(min(2, max(filled)), int(np.median(filled)) - 1)
    first = next(i for i, cells in enumerate(filled) if cells >= enough)
    for i in range(first + 1, min(first + 4, len(head))):
        if filled[i] > filled[first] and not any(map(_is_figure, head[i][1])):
            return i, 0
    return first, 0


def _is_figure(cell: Any) -> bool:
    return bool(re.fullmatch(r"[-+]?\d[\d.,:/ T-]*", _name(cell)))


def _check_names(place: str, header: Sequence[Any]) -> None:
    """Without a header, a draft would copy somebody's row into the public schema."""
    figures = [_name(cell) for cell in header if _is_figure(cell)]
    if 3 * len(figures) >= len(header) and figures != [str(i) for i in range(max(2, len(figures)))]:
        raise InputError(
            f"{place}: the first row holds data, not names. Add a header that names each column."
        )


def choose(
    place: str, header: Sequence[Any], wanted: Sequence[str] | None
) -> tuple[dict[str, int], dict[str, str]]:
    """Each wanted column's position and spelling, in the header's order. None wants all that have names."""
    names = [_name(cell) for cell in header]
    wanted = [name for name in names if name] if wanted is None else wanted
    limits.check_size(place, 1, len(wanted))
    exact, loose = (
        pd.RangeIndex(len(names)).groupby(np.array(k, object)) for k in (names, [*map(fold, names)])
    )
    chosen: dict[int, str] = {}
    for name in wanted:
        found = list(exact.get(clean(name), loose.get(fold(name), ())))
        if not found:
            close = difflib.get_close_matches(name, names, n=1)
            some = ", ".join(map(show, names[:12])) + ", ..." * (len(names) > 12)
            hint = f"Did you mean {show(close[0])}?" if close else f"Its header has {some}."
            raise InputError(f"{place}: there is no column {show(name)}, which the schema names. {hint}")
        if len(found) > 1:
            raise InputError(
                f"{place}: columns {found[0] + 1} and {found[1] + 1} are both named {show(name)}. Rename one."
            )
        if found[0] in chosen:
            raise InputError(
                f"{place}: the schema's {show(chosen[found[0]])} and {show(name)} are one column. Remove one."
            )
        chosen[found[0]] = name
    return {chosen[i]: i for i in sorted(chosen)}, {chosen[i]: names[i] for i in sorted(chosen)}


def from_rows(
    place: str, format: str, rows: Iterator[Row], wanted: Sequence[str] | None, delimiter: str | None = None
) -> Grid:
    """Finds the header, and keeps the wanted columns of the rows below it, a block at a time."""
    if not (head := list(itertools.islice(rows, HEAD_ROWS))):
        raise InputError(f"{place}: the file is empty. Export the table again.")
    at, _ = find_header(head, wanted)
    header, rows = head[at][1], itertools.chain(head[at + 1 :], rows)
    if wanted is None:
        _check_names(place, header)
    chosen, spelling = choose(place, header, wanted)
    named = max(i for i, cell in enumerate(header) if str(cell).strip()) + 1
    dtype = "string[pyarrow]" if delimiter else object
    parts = {name: [pd.Series([], dtype=dtype)] for name in chosen}
    lines: list[int] = []
    repeats = 0
    while wanted is not None or len(lines) * len(chosen) < DRAFT_CELLS:
        if not (block := list(itertools.islice(rows, max(1, 500_000 // len(header))))):
            break
        kept = [row for _, row in block if row != header]
        repeats += len(block) - len(kept)
        for line, row in block:
            if len(row) != len(header) and (len(row) < named or not is_empty(row[len(header) :])):
                raise InputError(
                    f"{place}, line {line}: {count(len(row), 'cell')} under a header of {named}. Give each "
                    f"row one cell a column, quote cells that hold {show(delimiter)}, and delete footers."
                )
        lines += [line for line, row in block if row != header]
        limits.check_size(place, max(1, len(lines)), len(chosen))
        for name, i in chosen.items():
            parts[name].append(pd.Series([row[i] for row in kept], dtype=dtype))
    columns = {name: pd.concat(parts.pop(name), ignore_index=True) for name in chosen}
    notes = [f"Skipped {count(repeats, 'row')} that repeat the header."] * bool(repeats)
    notes += [f"The header is on line {head[at][0]}. What is above it was skipped."] * bool(at and delimiter)
    return Grid(place, format, columns, spelling, np.array(lines), delimiter, notes=notes)
