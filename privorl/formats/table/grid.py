"""A table's cells before they have a meaning."""

import datetime
import decimal
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from privorl.data import limits
from privorl.data.episodes import Check
from privorl.errors import InputError
from privorl.formats.table.text import clean
from privorl.text import show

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
    # The cells that reading changed or left out.
    changes: list[Check] = field(default_factory=list)
    # The rules that were followed. They go into the label, so no row may have a say in them.
    reading: dict[str, str] = field(default_factory=dict)
    # For rows from several sources, each row's.
    sources: Cells | None = None
    # Each row's person, or else its episode. Until the ids are read, each row counts as one.
    owners: np.ndarray | None = None
    max_exceptions: int = 0
    # Whether the files that it was stacked from spell or order their columns differently.
    headers_differ: bool = False

    def __len__(self) -> int:
        return len(self.lines)

    def keep(self, rows: np.ndarray | slice) -> None:
        self.columns = {name: cells.iloc[rows].reset_index(drop=True) for name, cells in self.columns.items()}
        self.lines = self.lines[rows]
        if self.sources is not None:
            self.sources = Cells(self.sources.values, self.sources.codes[rows])

    def decimal_comma(self, declared: str | None) -> bool:
        """Whether the comma is the decimal mark that nobody's cells have chosen."""
        return declared == "," or (declared is None and self.delimiter == ";")

    def discard(self, names: Iterable[str]) -> None:
        """Frees columns that no message will quote any more."""
        for name in names:
            del self.columns[name]
        pa.default_memory_pool().release_unused()

    def line(self, row: int) -> str:
        source = "" if self.sources is None else f" of {self.sources.values[self.sources.codes[row]]}"
        return f"{'line' if self.delimiter else 'row'} {self.lines[row]}{source}"

    def cell(self, name: str, row: int) -> str:
        return f"{show(self.columns[name].iloc[row])} in column {show(name)}"

    def fault(self, row: int, message: str) -> InputError:
        return InputError(f"{self.place}, {self.line(row)}: {message}")

    def refuse(self, name: str, wrong: np.ndarray, message: str) -> None:
        """Stops at the first wrong cell, if there is one."""
        if wrong.any():
            row = int(wrong.argmax())
            if self.format in ("stata", "spss") and self.columns[name].dtype == "category":
                message += " To read the codes in place of their labels, write value_labels = false."
            raise self.fault(row, f"{self.cell(name, row)} {message}")

    def count(self, kind: str, name: str, words: str, rows: np.ndarray) -> Check:
        """`rows` are row numbers, and `words` completes "Rows that ..."."""
        return Check(kind, name, words, len(rows), self.line(rows.min()) if len(rows) else None)

    def report(self, name: str, words: str, rows: np.ndarray, kind: str = "changed") -> None:
        """Records that reading changed these rows or left them out."""
        if len(rows):
            self.changes.append(self.count(kind, name, words, rows))

    def excuses(self, rows: np.ndarray) -> bool:
        """Whether these rows are so few people's that the schema has them mended and not refused."""
        return len(pd.unique(rows if self.owners is None else self.owners[rows])) <= self.max_exceptions

    def cells(self, name: str, rows: np.ndarray | None = None) -> Cells:
        series = self.columns[name] if rows is None else self.columns[name].iloc[rows]
        if series.dtype == object or getattr(series.dtype, "storage", None) == "python":
            # pandas would count Decimal("2.500") with 2.5, and give everybody the spelling that came first.
            scalars = [self._scalar(name, cell) for cell in series]
            firsts: dict[tuple[type, str], int] = {}
            same = [firsts.setdefault((type(cell), str(cell)), i) for i, cell in enumerate(scalars)]
            codes, places = pd.factorize(np.array(same, np.int64))
            uniques = np.array([scalars[i] for i in places], object)
        else:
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


def stacked(grids: Sequence[Grid]) -> Grid:
    """One table, so that a person whose rows lie in several files stays one unit."""
    first = grids[0]
    if len(grids) == 1:
        return first
    # A column that a draft finds in few files is left out, and one that few files lack is blank there.
    counts = Counter(name for grid in grids for name in grid.columns)
    names = [name for name, count in counts.items() if 2 * count > len(grids)]
    for grid in grids:
        if (grid.format, grid.delimiter) != (first.format, first.delimiter):
            raise InputError(
                f"{grid.place} is not saved as {first.place} is. Give all one format and delimiter."
            )
    limits.check_size("The tables together", sum(map(len, grids)), len(names))
    places = [
        f"DataFrame {n}" if grid.format == "dataframe" else grid.place for n, grid in enumerate(grids, 1)
    ]
    # A note that many files share is shown for the last of them.
    notes = {note: place for place, grid in zip(places, grids, strict=True) for note in grid.notes}
    return replace(
        first,
        place="The tables",
        headers_differ=len({tuple(grid.spelling.items()) for grid in grids}) > 1,
        columns={name: _joined(name, grids) for name in names},
        lines=np.concatenate([grid.lines for grid in grids]),
        notes=[f"{place}: {note}" for note, place in notes.items()],
        sources=Cells(places, np.repeat(np.arange(len(grids)), [len(grid) for grid in grids])),
    )


def _joined(name: str, grids: Sequence[Grid]) -> pd.Series:
    """One file's type must not change another's cells, as when a blank turns whole numbers into floats."""
    parts = [g.columns[name] if name in g.columns else pd.Series([None] * len(g)) for g in grids]
    types = {part.dtype for part in parts}
    if len(types) > 1 and any(str(kind).lower() == "float32" for kind in types):
        raise InputError(f"Only some of the tables store column {show(name)} as float32. Give it one type.")
    return pd.concat(parts if len(types) == 1 else [part.astype(object) for part in parts], ignore_index=True)
