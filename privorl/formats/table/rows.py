"""Settles which lines of which files are rows, and which cells stand for something else."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from privorl.data.schema import Schema
from privorl.errors import InputError
from privorl.formats.table import spellings
from privorl.formats.table.files import Source, open_grid, tables_in
from privorl.formats.table.grid import Grid, stacked
from privorl.formats.table.header import has_units_row
from privorl.formats.table.labels import finder
from privorl.formats.table.text import clean
from privorl.text import show


def read_rows(sources: Sequence[Source], schema: Schema) -> Grid:
    files = [file for source in sources for file in tables_in(source)]
    grids = [_without_units(open_grid(file, schema, schema.encoding), schema) for file in files]
    grid = stacked(grids)
    grid.max_exceptions = schema.max_exceptions
    if schema.person_from_file:
        name, ids = str(schema.person), np.repeat(_file_ids(files), [len(each) for each in grids])
        grid.columns[name] = pd.Series(ids, dtype="category")
        # A file's own header would show its person in the release.
        grid.spelling, grid.headers_differ = {each: clean(each) for each in schema.names}, False
        grid.reading["people"] = "each file is one"
    if schema.time is not None:
        _skip_untimed(grid, schema, schema.time)
    if not len(grid):
        raise InputError(f"{grid.place}: there are no rows to read below the header. Export the table again.")
    return grid


def refuse_odd_header(grid: Grid) -> None:
    """The release has the first file's header. Where a file is one unit, that could show the unit."""
    if not grid.headers_differ or grid.sources is None:
        return
    owners = np.zeros(len(grid)) if grid.owners is None else grid.owners
    if pd.Series(owners).groupby(grid.sources.codes).nunique().min() == 1:
        raise InputError(
            "The tables spell or order their columns differently, and one of them holds a single person or "
            "episode. Give all of them the same header."
        )


def _without_units(grid: Grid, schema: Schema) -> Grid:
    if schema.units_row:
        grid.keep(slice(1, None))
        grid.reading["units row"] = "skipped, as declared"
    elif schema.units_row is None and has_units_row(grid):
        raise grid.fault(
            0,
            "this row looks like units or a second header, not like the rows below. Write units_row = true "
            "in the schema to skip it, or units_row = false to read it as data.",
        )
    return grid


def _file_ids(files: Sequence[Source]) -> np.ndarray:
    """Each file's path below the folder that holds them all, without its extension."""
    if any(isinstance(file, pd.DataFrame) for file in files):
        return np.array([f"DataFrame {n}" for n in range(1, len(files) + 1)], object)
    paths = [Path(file).absolute() for file in files]
    folder = os.path.commonpath([path.parent for path in paths])
    return np.array([path.relative_to(folder).with_suffix("").as_posix() for path in paths], object)


def _skip_untimed(grid: Grid, schema: Schema, name: str) -> None:
    # Where only flags part episodes, skipping a flagged row would join two of them.
    by_flags = not (schema.person or schema.episode) and (schema.terminated or schema.truncated)
    if by_flags or not (schema.blank_times == "skip" or schema.max_exceptions):
        return
    blank = grid.cells(name).map(spellings.is_missing)
    if blank.any() and (schema.blank_times == "skip" or grid.excuses(np.flatnonzero(blank))):
        grid.report(name, f"were left out, as they have no {show(name)}", np.flatnonzero(blank))
        grid.keep(~blank)


def take_out_codes(grid: Grid, schema: Schema) -> dict[str, np.ndarray]:
    """Blanks the declared codes and words. Returns each word's number, and NaN in the other rows."""
    numbers = {}
    for name, entry in schema.measured.items():
        if codes := (*entry.words, *entry.missing_values, *schema.missing_values):
            places = grid.cells(name).map(finder(codes, grid.decimal_comma(schema.decimal)), float)
            column = grid.columns[name]
            # Otherwise one blank would turn everybody's whole numbers into floats.
            column = column.convert_dtypes() if column.dtype.kind in "iub" else column
            grid.columns[name] = column.mask(~np.isnan(places))
            if entry.words:
                numbers[name] = pd.Series(places).map(dict(enumerate(entry.words.values()))).to_numpy(float)
    return numbers
