"""Finds a table's header, and the schema's columns in it. With a schema, no row below it has a say."""

import difflib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from privorl.data import limits
from privorl.data.schema import Schema
from privorl.errors import InputError
from privorl.formats.table import spellings
from privorl.formats.table.grid import Grid
from privorl.formats.table.text import as_text, clean, count, fold, unescape
from privorl.text import show

# The header is looked for among this many rows that are not empty.
HEAD_ROWS = 50
# A draft guesses from the first cells of a large table.
DRAFT_CELLS = 5_000_000
# A row with the number of its line.
Row = tuple[int, Sequence[Any]]
_CAPTION = re.compile(r"\(.*\)|\[.*\]|[-–—]+")


class Body(NamedTuple):
    """The rows below a header: some of their columns, their lines, and how many repeated the header."""

    columns: list[Any]
    lines: np.ndarray
    repeats: int


def is_empty(row: Iterable[Any]) -> bool:
    return not any(str(cell).strip() for cell in row)


def _name(cell: Any) -> str:
    return unescape(clean(str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)))


def find_header(head: Sequence[Row], schema: Schema | None) -> tuple[int, int]:
    """Which of the first rows is the header, and how many of the schema's names it has."""
    if schema is not None:
        names = {fold(name) for name in schema.source_names}
        found = []
        for _, row in head:
            found.append(len(names & {fold(_name(cell)) for cell in row}))
            if found[-1] == len(names):
                break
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
    text = _name(cell)
    return bool(re.fullmatch(r"[-+]?\d[\d.,:/ T-]*", text)) or not np.isnan(spellings.number(text)).all()


def _check_names(place: str, header: Sequence[Any], below: Sequence[Row]) -> None:
    """Without a header, a draft would copy somebody's row into the public schema."""
    names = [_name(cell) for cell in header]
    rows = [row for _, row in below if row != header]
    spaced = len(names) == 1 and all(len(_name(row[0]).split()) > 1 for row in [header, *rows])
    names = names[0].split() if spaced else names
    figures = [name for name in names if _is_figure(name)]
    if figures == [str(i) for i in range(max(2, len(figures)))]:  # the names that pandas gives
        figures = []
    recurring = {
        i for row in rows for i, cell in enumerate(row[: len(names)]) if names[i] == _name(cell) != ""
    }
    like_data = sum(name in figures or i in recurring for i, name in enumerate(names))
    separate = "Separate the cells with commas, semicolons, tabs or bars."
    if 3 * len(figures) >= len(names) or 3 * like_data >= max(4, len(names)):
        raise InputError(
            f"{place}: the first row holds data, not names. Add a header that names each column."
            + f" {separate}" * spaced
        )
    if spaced:
        raise InputError(f"{place}: there is one column, and all its cells hold spaces. {separate}")


def has_units_row(grid: Grid) -> bool:
    """Whether the first row looks like "kg" over numbers. That is reason to ask, never to skip it."""
    votes = 0
    for column in filter(len, grid.columns.values()):
        cells = ["" if cell is None or cell is pd.NaT else as_text(cell) for cell in column[:HEAD_ROWS]]
        first, rest = cells[0].strip(), [cell for cell in cells[1:] if not spellings.is_missing_label(cell)]
        if _is_figure(first):
            votes -= 1
        elif _CAPTION.fullmatch(first):
            votes += bool(rest) and not any(map(_CAPTION.fullmatch, rest))
        elif rest and not spellings.is_missing(first):
            worded = not re.search(r"\d", first)
            fitting = sum(bool(re.search(r"\d", cell)) if worded else _is_figure(cell) for cell in rest)
            votes += fitting > 0.9 * len(rest)
    return votes > 0


def choose(place: str, header: Sequence[Any], schema: Schema | None) -> tuple[dict[str, int], dict[str, str]]:
    """Each wanted column's position and spelling, in the header's order. A draft wants all with names."""
    names = [_name(cell) for cell in header]
    wanted, optional = (schema.source_names, schema.derived) if schema else ([*filter(None, names)], {})
    if schema and schema.person_from_file and schema.person in names:
        raise InputError(
            f"{place} has a column {show(schema.person)}. If it holds the ids, write person = "
            f'{show(schema.person)}. If not, name the new one: person = {{ from = "file", column = "..." }}.'
        )
    limits.check_size(place, 1, len(wanted))
    exact, loose = (
        pd.RangeIndex(len(names)).groupby(np.array(k, object)) for k in (names, [*map(fold, names)])
    )
    chosen: dict[int, str] = {}
    for name in (*wanted, *optional):
        found = list(exact.get(clean(name), loose.get(fold(name), ())))
        if not found and name in optional:
            continue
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
    place: str,
    format: str,
    rows: Iterator[Row],
    schema: Schema | None,
    delimiter: str | None = None,
    quickly: Callable[[Row, list[int]], Body | None] | None = None,
) -> Grid:
    """Finds the header, and keeps the wanted columns of the rows below it, a block at a time."""
    if not (head := list(itertools.islice(rows, HEAD_ROWS))):
        raise InputError(f"{place}: the file is empty. Export the table again.")
    at, _ = find_header(head, schema)
    header, rows = head[at][1], itertools.chain(head[at + 1 :], rows)
    if schema is None:
        _check_names(place, header, head[at + 1 :])
    chosen, spelling = choose(place, header, schema)
    places = list(chosen.values())
    if delimiter:
        rows = regular_rows(place, header, rows, delimiter, schema)
    body = (quickly and quickly(head[at], places)) or _body(place, header, rows, places, delimiter, schema)
    limits.check_size(place, max(1, len(body.lines)), len(chosen))
    cells = (pd.arrays.ArrowExtensionArray(x) if delimiter else x for x in body.columns)
    notes = [f"Skipped {count(body.repeats, 'row')} that repeat the header."] * bool(body.repeats)
    notes += [f"The header is on line {head[at][0]}. What is above it was skipped."] * bool(at and delimiter)
    return Grid(
        place,
        format,
        {name: pd.Series(x, dtype=x.dtype) for name, x in zip(chosen, cells, strict=True)},
        spelling,
        body.lines,
        delimiter,
        notes=notes,
        reading={"header": "the first row with the schema's names"},
    )


def regular_rows(
    place: str, header: Sequence[str], rows: Iterator[Row], delimiter: str, schema: Schema | None
) -> Iterator[Row]:
    """The rows of a text file, each with a cell for every name. A draft skips the faults that it can."""
    named = max(i for i, cell in enumerate(header) if cell.strip()) + 1
    padded = schema is None or schema.short_rows == "pad"
    for line, row in rows:
        text = delimiter.join(row)
        if ("\n" in text or "\r" in text) and not (schema and schema.multiline_cells):
            # Any later line that would be a row by itself may be somebody else's, behind a stray quote.
            lines = [part.split(delimiter) for part in re.split("[\r\n]", text)]
            several = any(len(cells) >= named for cells in lines[1:])
            if schema is None and several:
                yield from ((line, cells) for cells in lines if len(cells) == named)
                continue
            if schema and (padded or several):
                raise InputError(
                    f"{place}, line {line}: a quoted cell runs on over lines that look like rows. Delete "
                    "the stray quote, or write multiline_cells = true in the schema if they are one cell."
                )
        if len(row) < named and padded:
            row = [*row, *[""] * (named - len(row))]
        if len(row) != len(header) and (len(row) < named or not is_empty(row[len(header) :])):
            remedy = f"Give each row one cell a column, and quote cells that hold {show(delimiter)}."
            if len(row) < named:
                remedy = 'Delete footers. If rows leave out their last blanks, write short_rows = "pad".'
            elif named == 1:
                remedy += ' For decimal commas, write decimal = "," in the schema.'
            raise InputError(
                f"{place}, line {line}: {count(len(row), 'cell')} under a header of {named}. {remedy}"
            )
        yield line, row


def _body(
    place: str,
    header: Sequence[Any],
    rows: Iterator[Row],
    places: list[int],
    delimiter: str | None,
    schema: Schema | None,
) -> Body:
    parts: list[list[Any]] = [[] for _ in places]
    lines: list[int] = []
    repeats = 0
    while schema or len(lines) * len(places) < DRAFT_CELLS:
        if not (block := list(itertools.islice(rows, max(1, 500_000 // len(header))))):
            break
        kept = [row for _, row in block if row != header]
        repeats += len(block) - len(kept)
        lines += [line for line, row in block if row != header]
        limits.check_size(place, max(1, len(lines)), len(places))
        for own, i in zip(parts, places, strict=True):
            cells = [row[i] for row in kept]
            own += [pa.array(cells, pa.string())] if delimiter else cells
    columns = [pa.chunked_array(own, pa.string()) if delimiter else np.array(own, object) for own in parts]
    return Body(columns, np.array(lines, np.int64), repeats)
