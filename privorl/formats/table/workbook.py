"""The sheet of an xlsx workbook that holds the table."""

import re
import zipfile
import zlib
from pathlib import Path

import python_calamine as calamine

from privorl.data import limits
from privorl.data.schema import Schema
from privorl.errors import InputError
from privorl.formats.table.grid import Grid
from privorl.formats.table.header import HEAD_ROWS, find_header, from_rows, is_empty
from privorl.formats.table.text import fold
from privorl.text import show

# A sheet is held as a full rectangle, however few of its cells are filled.
MAX_SHEET_CELLS = 30_000_000
_ADDRESS = re.compile(
    rb"""(?:\br|dimension\s+ref)\s*=\s*["'](?:[A-Z]+\d+:)?([A-Z]{0,7})(\d{1,12})["']""", re.I
)


def read_workbook(path: Path, schema: Schema | None) -> Grid:
    sheet = schema.sheet if schema else None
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
                    scores[name] = find_header(filled[:HEAD_ROWS], schema)[1] if schema else len(filled)
                    if max(scores, key=scores.__getitem__) == name:
                        best, rows = name, filled
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(
            f"{path}: not a readable workbook ({error}). Save it again as .xlsx or CSV, without a password."
        ) from None
    if not scores:
        raise InputError(f"{path}: the workbook is empty. Export the table again.")
    complete = [show(name) for name, found in scores.items() if schema and found == len(schema.source_names)]
    if len(complete) > 1:
        raise InputError(
            f"{path}: sheets {complete[0]} and {complete[1]} both have the schema's columns. "
            f"Choose one, with sheet = {complete[0]} in the schema."
        )
    grid = from_rows(f"{path}, sheet {show(best)}", "xlsx", iter(rows), schema)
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
        limits.check_unpacked(str(path), sum(part.file_size for part in parts), path.stat().st_size)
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
