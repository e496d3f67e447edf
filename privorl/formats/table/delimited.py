"""CSV and TSV files: their encoding, their delimiter and their rows.

The parsers of pandas and Arrow are faster than `csv`, but cannot say on which line a row starts.
"""

import codecs
import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from privorl.errors import InputError
from privorl.formats.table.grid import HEAD_ROWS, Grid, Row, find_header, from_rows

MAX_BYTES = 4 * 2**30
MAX_LINE = 2**22
_DELIMITERS = ",;\t|"


def read_delimited(path: Path, wanted: Sequence[str] | None, encoding: str | None) -> Grid:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: a text table may have up to {MAX_BYTES >> 30} GiB. Export it as Parquet.")
    encoding = _encoding(path, encoding)
    try:
        delimiter = max(_DELIMITERS, key=lambda candidate: _fit(path, encoding, candidate, wanted))
        format = "tsv" if delimiter == "\t" else "csv"
        grid = from_rows(str(path), format, _rows(path, encoding, delimiter), wanted, delimiter)
    except UnicodeError:
        raise InputError(
            f"{path}: the text is neither UTF-8 nor {encoding}. Save it as UTF-8, or set encoding."
        ) from None
    if encoding == "cp1252":
        grid.notes.append(
            "The file is not UTF-8 and was read as Windows-1252. If that is wrong, set encoding."
        )
    return grid


def _encoding(path: Path, fallback: str | None) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
        if not (wide := json.detect_encoding(start)).startswith("utf-8"):
            return wide
        if b"\0" in start or start.startswith((b"PK\3\4", b"PAR1", b"\x1f\x8b")):
            raise InputError(
                f"{path}: this is not a text file. Give it its real extension, or export it as CSV."
            )
        file.seek(0)
        valid = invalid = False
        for text in codecs.iterdecode(iter(lambda: file.read(2**22), b""), "utf-8", "surrogateescape"):
            if not text.isascii():
                invalid = invalid or bool(re.search("[\udc80-\udcff]", text))
                valid = valid or bool(re.search("[^\0-\x7f\udc80-\udcff]", text))
    if not invalid:
        return "utf-8-sig"
    if valid and not fallback:
        # Falling back would let one person's stray byte respell everybody's categories.
        raise InputError(
            f"{path}: only part of the file is UTF-8. Save all of it as UTF-8, or set encoding in the schema."
        )
    return fallback or "cp1252"


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with path.open(encoding=encoding, newline="") as file:
        while line := file.readline(MAX_LINE):
            if len(line) == MAX_LINE:
                raise InputError(f"{path}: a line has over {MAX_LINE:,} characters. Export fewer columns.")
            # Ctrl-Z ends the files of some old Windows programs.
            yield line.rstrip("\x1a")


def _rows(path: Path, encoding: str, delimiter: str, strict: bool = True) -> Iterator[Row]:
    """The rows that are not empty, each with the line on which it starts."""
    reader = csv.reader(_lines(path, encoding), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(
                f"{path}, line {line}: a quoted cell does not end where it should, or is too long ({error}). "
                "Close the quote, and double any quote inside a cell."
            ) from None


def _fit(
    path: Path, encoding: str, delimiter: str, wanted: Sequence[str] | None
) -> tuple[int, bool, float, int]:
    """How well a delimiter explains the first rows. The schema's names count most.

    `csv.Sniffer` knows no names, and is misled by titles and by decimal commas.
    """
    head = list(itertools.islice(_rows(path, encoding, delimiter, strict=False), HEAD_ROWS))
    if not head:
        return 0, False, 0, 0
    at, found = find_header(head, wanted)
    width = len(head[at][1])
    return found, width > 1, sum(len(row) == width for _, row in head[at:]) / len(head), width
