"""Columns of ids, categories and flags. What a cell becomes depends on that cell alone."""

import datetime
import decimal
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from privorl.data.layout import Value
from privorl.data.schema import Entry
from privorl.formats.table import spellings
from privorl.formats.table.grid import Cells, Grid
from privorl.formats.table.text import as_text, clean, count, unescape
from privorl.text import show

MAX_LABEL = 200
# 1.000 is left alone: it may be a thousand.
_WHOLE_ID = re.compile(r"'?\+?([0-9]+|[0-9]{1,3}(?:[, ][0-9]{3})+)(?:[.,](?!000$)0*)?")
_SCIENTIFIC = re.compile(r"[0-9](?:[.,]([0-9]+))?[eE]\+([0-9]{1,2})")
_WHOLE_LABEL = re.compile(r"(0|-?[1-9][0-9]{0,17})(?:\.0)?")
_FRACTION = re.compile(r"-?[0-9]{1,16}\.[0-9]+|-?[0-9](?:\.[0-9]+)?e[+-][0-9]+")


def id_key(cell: Any, exact: bool) -> str | None:
    """None for an id whose last digits were rounded away."""
    if isinstance(cell, float) and abs(cell) >= 2**53:
        return None
    text = as_text(cell)
    if match := _SCIENTIFIC.fullmatch(text):
        # R writes 100000 as 1e+05, whereas 1.23457E+11 is what a spreadsheet left of a longer id.
        if 2 < len(match[1] or "") < int(match[2]):
            return None
        text = f"{decimal.Decimal(text.replace(',', '.')):f}"
    if match := _WHOLE_ID.fullmatch(text):
        digits = re.sub("[, ]", "", match[1])
        return digits if exact else digits.lstrip("0") or "0"
    return text if exact else unicodedata.normalize("NFKC", text).casefold()


def read_ids(grid: Grid, name: str, exact: bool) -> Cells:
    """The ids in their order. In doubt two spellings are one id, since a split weakens privacy."""
    grid.reading["ids"] = "as written" if exact else "without regard to letter case or leading zeros"
    cells = grid.cells(name)
    blank = cells.map(spellings.is_missing_label)
    grid.refuse(name, blank, "is not an id, so the row belongs to nobody. Fill it in or delete the row.")
    ids = Cells([id_key(cell, exact) for cell in cells.values], cells.codes)
    rounded = ids.map(lambda key: key is None)
    grid.refuse(name, rounded, "is an id that has lost its last digits. Export the column as text.")
    total = ids.map(lambda key: key.casefold().rstrip(":") in ("total", "totals", "grand total"))
    grid.refuse(name, total, "marks a row of totals. Delete the row.")
    ranks = {key: i for i, key in enumerate(sorted(set(ids.values), key=lambda key: (len(key), key)))}
    if len(ranks) < len(ids.values) and (merged := len({id_key(c, True) for c in cells.values}) - len(ranks)):
        grid.notes.append(
            f"In column {show(name)}, {count(merged, 'id')} differed from another only in letter case or "
            "leading zeros, and counted as the same. If they are different, set exact_ids = true."
        )
    return Cells(list(ranks), ids.map(ranks.get, np.int64))


def read_flags(grid: Grid, name: str) -> np.ndarray:
    """1, 0, or NaN where missing."""
    remedy = "is neither true nor false. Write 1 or 0, true or false, or yes or no."
    return _look_up(grid, name, spellings.flag, remedy)


def _look_up(grid: Grid, name: str, find: Callable[[Any], float], fault: str) -> np.ndarray:
    cells = grid.cells(name)
    found = cells.map(find, float)
    grid.refuse(name, np.isnan(found) & ~cells.map(spellings.is_missing), fault)
    return found


def _by_value(cell: Any) -> Any:
    """Writers take a column's scale and time zone from its cells, so neither may show in a label."""
    if isinstance(cell, decimal.Decimal):
        return re.sub(r"(\.\d*?)0*$", r"\1", f"{cell:f}").removesuffix(".")
    return cell.astimezone(datetime.UTC) if isinstance(cell, datetime.datetime) and cell.tzinfo else cell


def label(cell: Any, comma: bool = False) -> Value:
    """A category's one spelling. It is a number only if that loses nothing: 007 and 1.10 stay text."""
    text = unescape(as_text(cell))
    figure = text.replace(",", ".") if comma else text
    if match := _WHOLE_LABEL.fullmatch(figure):
        return int(match[1])
    if _FRACTION.fullmatch(figure) and repr(float(figure)) == figure:
        return float(figure)
    return text


def read_categories(grid: Grid, name: str, entry: Entry, comma: bool) -> tuple[np.ndarray, tuple[Value, ...]]:
    """Each row's index into the values, or NaN where missing."""
    if entry.values is not None:
        fault = "is not among the schema's values. Add it to them, or fix the cell."
        return _look_up(grid, name, finder(entry.values, comma), fault), entry.values

    cells = grid.cells(name)
    long = cells.map(lambda cell: len(str(cell)) > MAX_LABEL)
    grid.refuse(name, long, "is free text or an image, not a category. Leave the column out of the schema.")
    # "NA" may be Namibia, so it is missing only where the schema expects that.
    marks = {str(cell) for cell in cells.values if entry.missing and spellings.is_missing_label(cell)} - {""}
    if marks:
        grid.notes.append(
            f"In column {show(name)}, {show(min(marks))} was read as missing. To keep it, list values."
        )
    plain = map(_by_value, cells.values)
    labels = [None if cell == "" or str(cell) in marks else label(cell, comma) for cell in plain]
    values = tuple(sorted({v for v in labels if v is not None}, key=lambda v: (isinstance(v, str), v)))
    positions = {None: np.nan} | {value: i for i, value in enumerate(values)}
    return Cells(labels, cells.codes).map(positions.get, float), values


def finder(values: Sequence[Value], comma: bool) -> Callable[[Any], float]:
    """Finds a cell among declared values: as written, then as a number or a flag, then in any letter case."""
    texts = {clean(str(value)): i for i, value in enumerate(values)}
    flags = {float(value): i for i, value in enumerate(values) if isinstance(value, bool)}
    numbers = {float(value): i for i, value in enumerate(values) if not isinstance(value, bool | str)}
    cases = Counter(map(str.casefold, texts))
    folded = {text.casefold(): i for text, i in texts.items() if cases[text.casefold()] == 1}

    def find(cell: Any) -> float:
        text, readings = as_text(cell), spellings.number(cell)[:: -1 if comma else 1]
        matches = (
            *(texts.get(spelling) for spelling in (unescape(text), text, str(label(cell)))),
            numbers.get(next((number for number in readings if not math.isnan(number)), math.nan)),
            flags.get(spellings.flag(cell)),
            folded.get(unescape(text).casefold()),
        )
        return next((i for i in matches if i is not None), math.nan)

    return find
