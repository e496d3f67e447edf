"""Opens a table of any supported kind as a Grid."""

import os
import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import python_calamine as calamine

from privorl.data import limits
from privorl.data.schema import Schema
from privorl.errors import InputError
from privorl.formats.table.delimited import read_delimited
from privorl.formats.table.grid import Grid
from privorl.formats.table.header import DRAFT_CELLS, HEAD_ROWS, choose, find_header, from_rows, is_empty
from privorl.formats.table.text import fold, show

_TEXT, _PARQUET, _WORKBOOK = (".csv", ".tsv", ".tab", ".txt"), (".parquet", ".pq"), (".xlsx", ".xlsm")
# Tables too, so that they get a remedy and not "unknown format".
_OTHER = (".xls", ".xlsb", ".ods", ".numbers")
# A sheet is held as a full rectangle, however few of its cells are filled.
MAX_SHEET_CELLS = 30_000_000
MAX_WORKBOOK_BYTES = 2 * 2**30
_ADDRESS = re.compile(
    rb"""(?:\br|dimension\s+ref)\s*=\s*["'](?:[A-Z]+\d+:)?([A-Z]{0,7})(\d{1,12})["']""", re.I
)


def is_table(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in _TEXT + _PARQUET + _WORKBOOK + _OTHER and not Path(path).is_dir()


def open_grid(
    source: str | os.PathLike[str] | pd.DataFrame, schema: Schema | None, encoding: str | None
) -> Grid:
    """The schema's columns. None is for a draft, which takes all columns and may stop before the last row."""
    wanted, sheet = (schema.names, schema.sheet) if schema else (None, None)
    optional = list(schema.derived) if schema else []
    try:
        if isinstance(source, pd.DataFrame):
            grid = _frame("The DataFrame", "dataframe", source, wanted, optional)
        elif (path := Path(source)).suffix.lower() in _TEXT:
            grid = read_delimited(path, schema, encoding)
        elif path.suffix.lower() in _PARQUET:
            grid = _parquet(path, wanted, optional)
        elif path.suffix.lower() in _WORKBOOK:
            grid = _workbook(path, wanted, sheet, optional)
        else:
            raise InputError(f"{path}: tables are read from .csv, .tsv, .parquet and .xlsx. Save it as one.")
    except OSError as error:
        raise InputError(f"{source}: {error.strerror or error}. Check the path and the file.") from None
    if not len(grid):
        raise InputError(f"{grid.place}: there are no rows below the header. Export the table again.")
    return grid


def _frame(
    place: str, format: str, frame: pd.DataFrame, wanted: Sequence[str] | None, optional: Sequence[str]
) -> Grid:
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    chosen, spelling = choose(place, list(frame.columns), wanted, optional)
    limits.check_size(place, max(1, len(frame)), len(chosen))
    rows = np.flatnonzero(frame.notna().any(axis=1))
    columns = {name: frame.iloc[rows, i].reset_index(drop=True) for name, i in chosen.items()}
    return Grid(place, format, columns, spelling, rows + 1)


def _parquet(path: Path, wanted: Sequence[str] | None, optional: Sequence[str]) -> Grid:
    try:
        # Arrow and calamine cannot open a path that is not UTF-8.
        with path.open("rb") as stream, pq.ParquetFile(stream) as file:
            fields = file.schema_arrow
            names = [fields.names[i] for i in choose(str(path), fields.names, wanted, optional)[0].values()]
            if wanted is None:
                batches = file.iter_batches(DRAFT_CELLS // max(1, len(names)), columns=names)
                table = next(batches, fields.empty_table())
            else:
                limits.check_size(str(path), max(1, file.metadata.num_rows), len(names))
                table = file.read(names)
        # Large ids would lose digits as floats, which is what a column of integers with nulls becomes.
        frame = table.to_pandas(ignore_metadata=True, integer_object_nulls=True)
    except pa.ArrowException as error:
        raise InputError(f"{path}: not a readable Parquet file ({error}). Export it again.") from None
    return _frame(str(path), "parquet", frame, wanted, optional)


def _workbook(path: Path, wanted: Sequence[str] | None, sheet: str | None, optional: Sequence[str]) -> Grid:
    try:
        errors = _check_workbook(path)
        with path.open("rb") as stream, calamine.CalamineWorkbook.from_filelike(stream) as book:
            names = [name for name in book.sheet_names if sheet is None or fold(name) == fold(sheet)]
            if not names:
                have = ", ".join(map(show, book.sheet_names))
                raise InputError(f"{path}: there is no sheet {show(sheet)}. Set sheet to one of {have}.")
            # Only the best sheet's cells are kept.
            scores: dict[str, int] = {}
            for name in names:
                cells = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
                if filled := [(i, row) for i, row in enumerate(cells, 1) if not is_empty(row)]:
                    # A draft takes the longest sheet, and writes its name down.
                    scores[name] = (
                        len(filled) if wanted is None else find_header(filled[:HEAD_ROWS], wanted)[1]
                    )
                    if max(scores, key=scores.__getitem__) == name:
                        best, rows = name, filled
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(
            f"{path}: not a readable workbook ({error}). Save it again as .xlsx or CSV, without a password."
        ) from None
    if not scores:
        raise InputError(f"{path}: the workbook is empty. Export the table again.")
    complete = [show(name) for name, found in scores.items() if wanted and found == len(wanted)]
    if len(complete) > 1:
        raise InputError(
            f"{path}: sheets {complete[0]} and {complete[1]} both have the schema's columns. "
            f"Choose one, with sheet = {complete[0]} in the schema."
        )
    grid = from_rows(f"{path}, sheet {show(best)}", "xlsx", iter(rows), wanted, optional=optional)
    grid.reading["sheet"] = "as declared" if sheet else "the one with the schema's names"
    if errors:
        grid.notes.append("The workbook has error cells, such as #N/A or #DIV/0!. They count as blank.")
    if len(names) > 1:
        grid.sheet = best
        grid.notes.append(f"Read sheet {show(best)} only.")
    return grid


def _check_workbook(path: Path) -> bool:
    """Measures the range that each sheet claims or reaches, before anything is allocated for it.

    Returns whether there are error cells, which calamine does not tell from blank ones.
    """
    errors = False
    with zipfile.ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if "/media/" not in part.filename]
        if sum(part.file_size for part in parts) > MAX_WORKBOOK_BYTES:
            raise InputError(
                f"{path}: it unpacks to over {MAX_WORKBOOK_BYTES >> 30} GiB. Save the sheet as CSV."
            )
        for part in parts:
            height, width, tail = 1, 1, b""
            with archive.open(part) as stream:
                while block := stream.read(2**20):
                    errors = errors or b' t="e"' in tail + block
                    addresses, tail = _ADDRESS.findall(tail + block), block[-64:]
                    height = max([height, *(int(row) for _, row in addresses)])
                    width = max([width, *map(_column_number, {letters for letters, _ in addresses})])
                    if height * width > MAX_SHEET_CELLS:
                        raise InputError(
                            f"{path}: a sheet spans {height:,} rows by {width:,} columns, and the limit is "
                            f"{MAX_SHEET_CELLS:,} cells. Delete stray cells, or save the sheet as CSV."
                        )
    return errors


def _column_number(letters: bytes) -> int:
    return sum((letter - 64) * 26**power for power, letter in enumerate(reversed(letters.upper())))
