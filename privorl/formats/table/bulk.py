"""Reads the rows of a regular text table with Arrow, which is many times quicker than `csv`.

A regular table has one row a line, and quotes only around whole cells with no quote or delimiter inside.
Arrow cannot say where a fault lies, so any other table is left to `csv`. Both give the same cells.
"""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from privorl.formats.table.compressed import open_bytes
from privorl.formats.table.header import Body, Row, is_empty

BLOCK = 1 << 22


def read_body(path: Path, delimiter: str, header: Row, places: Sequence[int]) -> Body | None:
    """The cells at these places, in the rows below the header of a UTF-8 file."""
    line, names = header
    if any("\n" in name or "\r" in name for name in names):
        return None
    numbers, parts = [str(n) for n in range(len(names))], {place: list[pa.Array]() for place in places}
    lines, repeats = [np.zeros(0, np.int64)], 0
    try:
        with open_bytes(path) as file:
            for batch in arrow_csv.open_csv(
                file,
                arrow_csv.ReadOptions(skip_rows=line, column_names=numbers, block_size=BLOCK),
                arrow_csv.ParseOptions(delimiter=delimiter, quote_char=False, ignore_empty_lines=False),
                arrow_csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.string())),
            ):
                columns = [_unquoted(cells) for cells in batch.columns]
                kept, repeated = _data_rows(columns, names)
                for place, own in parts.items():
                    own.append(columns[place] if kept.all() else columns[place].filter(kept))
                lines.append(line + 1 + np.flatnonzero(kept))
                line, repeats = line + len(kept), repeats + repeated
    except pa.ArrowInvalid:
        return None
    return Body(
        [pa.chunked_array(own, pa.string()) for own in parts.values()], np.concatenate(lines), repeats
    )


def _unquoted(cells: pa.Array) -> pa.Array:
    text = cells.buffers()[2].to_pybytes() if len(cells) else b""
    if (
        b"\0" in text
        or b"\x1a" in text
        or (pc.max(pc.binary_length(cells)).as_py() or 0) > csv.field_size_limit()
    ):
        raise pa.ArrowInvalid
    if b" " in text:
        cells = pc.ascii_ltrim(cells, " ")
    if b'"' not in text:
        return cells
    if not pc.all(pc.match_substring_regex(cells, '^("[^"]*"|[^"]*)$')).as_py():
        raise pa.ArrowInvalid
    return pc.ascii_trim(cells, '"')


def _data_rows(columns: list[pa.Array], header: Sequence[str]) -> tuple[np.ndarray, int]:
    """Which rows are neither empty nor the header again, and how many are the header."""
    kept, doubtful = np.ones(len(columns[0]), bool), np.arange(len(columns[0]))
    for cells, name in zip(columns, header, strict=True):
        some = cells.take(doubtful)
        odd = pc.or_(pc.equal(some, name), pc.invert(pc.match_substring_regex(some, "[!-~]")))
        if not len(doubtful := doubtful[odd.to_numpy(zero_copy_only=False)]):
            return kept, 0
    rows = [list(row) for row in zip(*(cells.take(doubtful).to_pylist() for cells in columns), strict=True)]
    kept[doubtful] = [row != header and not is_empty(row) for row in rows]
    return kept, rows.count(list(header))
