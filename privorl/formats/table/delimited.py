"""CSV and TSV files: their delimiter and their rows."""

import codecs
import csv
import io
import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from privorl.data.schema import Schema
from privorl.errors import InputError
from privorl.formats.table.bulk import read_body
from privorl.formats.table.compressed import open_bytes, text_size
from privorl.formats.table.grid import Grid
from privorl.formats.table.header import HEAD_ROWS, Row, find_header, from_rows

MAX_BYTES = 4 * 2**30
MAX_LINE = 2**22
_DELIMITERS = {",": "comma", ";": "semicolon", "\t": "tab", "|": "bar"}


def read_delimited(path: Path, schema: Schema | None, encoding: str | None) -> Grid:
    if text_size(path, MAX_BYTES) > MAX_BYTES:
        raise InputError(f"{path}: a text table may have up to {MAX_BYTES >> 30} GiB. Export it as Parquet.")
    text = _Text(path, codecs.lookup(encoding or "utf-8").name, drafting=schema is None)
    delimiter = max(_DELIMITERS, key=lambda candidate: _fit(text, candidate, schema))
    format = "tsv" if delimiter == "\t" else "csv"
    quickly = (
        partial(read_body, path, delimiter) if schema and text.encoding in ("utf-8", "utf-8-sig") else None
    )
    grid = from_rows(str(path), format, text.rows(delimiter), schema, delimiter, quickly)
    grid.reading |= {"encoding": text.encoding, "delimiter": f"{_DELIMITERS[delimiter]}, as in the header"}
    return grid


class _Text:
    def __init__(self, path: Path, encoding: str, drafting: bool) -> None:
        self.path, self.encoding, self.drafting = path, encoding, drafting

    def rows(self, delimiter: str, strict: bool = True) -> Iterator[Row]:
        """The rows that are not empty, each with the line on which it starts."""
        reader = csv.reader(self._lines(), delimiter=delimiter, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for row in reader:
                if any(map(str.strip, row)):
                    yield line, row
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise InputError(
                    f"{self.path}, line {line}: a quoted cell does not end where it should, or is too long "
                    f"({error}). Close the quote, and double any quote inside a cell."
                ) from None

    def _lines(self) -> Iterator[str]:
        number = 1
        codec = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        try:
            with io.TextIOWrapper(open_bytes(self.path), codec, newline="") as file:
                while line := file.readline(MAX_LINE):
                    if len(line) == MAX_LINE:
                        raise InputError(
                            f"{self.path}: a line has over {MAX_LINE:,} characters. Export fewer columns."
                        )
                    if number == 1 and "\0" in line:
                        raise self._unreadable(number)
                    # Ctrl-Z ends the files of some old Windows programs.
                    yield line.rstrip("\x1a")
                    number += 1
        except UnicodeError as error:
            before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            raise self._unreadable(number + len((before + b".").splitlines()) - 1) from None

    def _unreadable(self, line: int) -> InputError:
        option = "--encoding cp1252" if self.drafting else 'encoding = "cp1252" at the top of the schema'
        return InputError(
            f"{self.path}, line {line}: this is not {self.encoding} text. Save the file as UTF-8, or name "
            f"its encoding, such as {option} for Western Windows, or utf-16 for Excel's Unicode Text. "
            "If it is not a text file, give it its real extension."
        )


def _fit(text: _Text, delimiter: str, schema: Schema | None) -> tuple[float, ...]:
    """How well a delimiter explains the start of the file.

    `csv.Sniffer` asks the rows, knows no names, and is misled by titles and by decimal commas.
    """
    if not (head := list(itertools.islice(text.rows(delimiter, strict=False), HEAD_ROWS))):
        return (0,)
    at, found = find_header(head, schema)
    line, header = head[at]
    if schema and found:
        # A header of one column shows no delimiter, and then the decimal mark must not be taken for it.
        return found, -line, len(header), delimiter != schema.decimal
    # Only a draft or a refusal follows, so the rows may be asked.
    return 0, len(header) > 1, sum(len(row) == len(header) for _, row in head[at:]) / len(head), len(header)
