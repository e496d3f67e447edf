"""Opens a table of any supported kind as a Grid."""

import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from privorl.data import limits
from privorl.data.schema import Schema
from privorl.errors import InputError
from privorl.formats.table.compressed import OPENERS
from privorl.formats.table.delimited import read_delimited
from privorl.formats.table.grid import Grid
from privorl.formats.table.header import DRAFT_CELLS, choose
from privorl.formats.table.workbook import read_workbook

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame
_TEXT = (".csv", ".tsv", ".tab", ".txt")
# Tables too, so that they get a remedy and not "unknown format".
_OTHER = (".xls", ".xlsb", ".ods", ".numbers", ".sas7bdat", ".xpt", ".rds", ".rdata")
# A folder with one of these is a release or another tool's data set, whatever tables it has too.
_NOT_TABLES = ("*.h5", "*.hdf5", "*.npz", "*.safetensors", "data/metadata.json", "meta/info.json")


def is_table(path: str | os.PathLike[str]) -> bool:
    """Whether this is a table's file, or a folder of them."""
    if not (path := Path(path)).is_dir():
        return _is_text(path) or path.suffix.lower() in (*_READERS, *_OTHER)
    foreign = any(file.match(pattern) for file in path.rglob("*") for pattern in _NOT_TABLES)
    return not foreign and bool(tables_in(path))


def tables_in(source: Source) -> list[Source]:
    """A folder's tables at any depth, without hidden files and Excel's lock files."""
    if isinstance(source, pd.DataFrame) or not Path(source).is_dir():
        return [source]
    return [
        file
        for file in sorted(Path(source).rglob("*"))
        if not any(part.startswith((".", "~$")) for part in file.relative_to(source).parts)
        and file.is_file()
        and is_table(file)
    ]


def _is_text(path: Path) -> bool:
    if path.suffix.lower() in OPENERS:
        return Path(path.stem).suffix.lower() in (*_TEXT, "")
    return path.suffix.lower() in _TEXT


def open_grid(source: Source, schema: Schema | None, encoding: str | None) -> Grid:
    """The schema's columns. None is for a draft, which takes all columns and may stop before the last row."""
    if isinstance(source, pd.DataFrame):
        return _frame("The DataFrame", "dataframe", source, schema)
    try:
        if _is_text(path := Path(source)):
            return read_delimited(path, schema, encoding)
        if path.suffix.lower() in _READERS:
            return _READERS[path.suffix.lower()](path, schema)
    except OSError as error:
        raise InputError(f"{source}: {error.strerror or error}. Check the path and the file.") from None
    raise InputError(
        f"{path}: tables are read from .csv, .tsv, .parquet, .xlsx, .dta and .sav. Save it as one."
    )


def _frame(place: str, format: str, frame: pd.DataFrame, schema: Schema | None) -> Grid:
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    chosen, spelling = choose(place, list(frame.columns), schema)
    limits.check_size(place, max(1, len(frame)), len(chosen))
    rows = np.flatnonzero(frame.notna().any(axis=1))
    columns = {name: frame.iloc[rows, i].reset_index(drop=True) for name, i in chosen.items()}
    return Grid(place, format, columns, spelling, rows + 1)


def _to_load(path: Path, header: list[str], rows: int, schema: Schema | None) -> tuple[list[str], int]:
    """Which columns and how many rows, for a format that states its size before its cells."""
    names = [header[i] for i in choose(str(path), header, schema)[0].values()]
    rows = max(1, rows if schema else min(rows, DRAFT_CELLS // max(1, len(names))))
    limits.check_size(str(path), rows, len(names))
    return names, rows


def _parquet(path: Path, schema: Schema | None) -> Grid:
    try:
        # Arrow and calamine cannot open a path that is not UTF-8.
        with path.open("rb") as stream, pq.ParquetFile(stream) as file:
            names, rows = _to_load(path, file.schema_arrow.names, file.metadata.num_rows, schema)
            if schema is None:
                table = next(file.iter_batches(rows, columns=names), file.schema_arrow.empty_table())
            else:
                table = file.read(names)
        # Large ids would lose digits as floats, which is what a column of integers with nulls becomes.
        frame = table.to_pandas(ignore_metadata=True, integer_object_nulls=True)
    except pa.ArrowException as error:
        raise InputError(f"{path}: not a readable Parquet file ({error}). Export it again.") from None
    return _frame(str(path), "parquet", frame, schema)


def _stata(path: Path, schema: Schema | None) -> Grid:
    try:
        frame = pd.read_stata(path, convert_categoricals=schema is None or schema.value_labels)
    except (ValueError, LookupError, OverflowError, MemoryError, struct.error) as error:
        raise InputError(f"{path}: not a readable Stata file ({error}). Export it as CSV.") from None
    return _frame(str(path), "stata", frame, schema)


def _spss(path: Path, schema: Schema | None) -> Grid:
    import pyreadstat

    try:
        about = pyreadstat.read_sav(path, metadataonly=True)[1]
        names, _ = _to_load(path, about.column_names, about.number_rows or 1, schema)
        frame = pd.read_spss(path, names, convert_categoricals=schema is None or schema.value_labels)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError, OverflowError) as error:
        raise InputError(f"{path}: not a readable SPSS file ({error}). Export it as CSV.") from None
    return _frame(str(path), "spss", frame, schema)


_READERS: dict[str, Callable[[Path, Schema | None], Grid]] = {
    ".parquet": _parquet,
    ".pq": _parquet,
    ".xlsx": read_workbook,
    ".xlsm": read_workbook,
    ".dta": _stata,
    ".sav": _spss,
    ".zsav": _spss,
}
