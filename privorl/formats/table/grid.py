"""A table's cells before they have a meaning."""

import datetime
import decimal
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from privorl.data import limits
from privorl.errors import InputError
from privorl.formats.table.text import clean, show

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
    # The first row with a quoted cell that may have swallowed other rows.
    spanning: int | None = None
    notes: list[str] = field(default_factory=list)
    # The rules that were followed. They go into the label, so no row may have a say in them.
    reading: dict[str, str] = field(default_factory=dict)
    # For rows from several sources, the first row of each, and its name.
    parts: tuple[tuple[int, str], ...] = ()

    def __len__(self) -> int:
        return len(self.lines)

    def skip_first_row(self) -> None:
        self.columns = {name: cells[1:].reset_index(drop=True) for name, cells in self.columns.items()}
        self.lines = self.lines[1:]

    def discard(self, names: Iterable[str]) -> None:
        """Frees columns that no message will quote any more."""
        for name in names:
            del self.columns[name]
        pa.default_memory_pool().release_unused()

    def line(self, row: int) -> str:
        part = [f" of {place}" for first, place in self.parts if first <= row][-1:]
        return f"{'line' if self.delimiter else 'row'} {self.lines[row]}{''.join(part)}"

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
    names = [name for name in first.columns if all(name in grid.columns for grid in grids)]
    for grid in grids:
        if (grid.format, grid.delimiter) != (first.format, first.delimiter):
            raise InputError(
                f"{grid.place} is not saved as {first.place} is. Give all one format and delimiter."
            )
        if odd := [name for name in names if grid.columns[name].dtype != first.columns[name].dtype]:
            raise InputError(
                f"{grid.place} stores column {show(odd[0])} unlike {first.place}. Give it one type."
            )
    limits.check_size("The tables together", sum(map(len, grids)), len(names))
    places = [
        f"DataFrame {n}" if grid.format == "dataframe" else grid.place for n, grid in enumerate(grids, 1)
    ]
    return replace(
        first,
        place="The tables",
        columns={
            name: pd.concat([grid.columns[name] for grid in grids], ignore_index=True) for name in names
        },
        lines=np.concatenate([grid.lines for grid in grids]),
        notes=[f"{place}: {note}" for place, grid in zip(places, grids, strict=True) for note in grid.notes],
        parts=tuple(zip(np.cumsum([0, *map(len, grids)]).tolist(), places, strict=False)),
    )
