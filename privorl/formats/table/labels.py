"""Columns of ids, categories and flags. What a cell becomes depends on that cell alone."""

import datetime
import decimal
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from privorl.data.layout import Value
from privorl.data.schema import Entry
from privorl.formats.table import spellings
from privorl.formats.table.grid import Grid
from privorl.formats.table.text import clean, count, show, unescape

MAX_LABEL = 200
# 1.000 is left alone: it may be a thousand.
_WHOLE_ID = re.compile(r"'?\+?([0-9]+|[0-9]{1,3}(?:[, ][0-9]{3})+)(?:[.,](?!000$)0*)?")
_SCIENTIFIC = re.compile(r"[0-9](?:[.,]([0-9]+))?[eE]\+([0-9]{1,2})")
_WHOLE_LABEL = re.compile(r"(0|-?[1-9][0-9]{0,17})(?:\.0)?")
_FRACTION = re.compile(r"-?[0-9]{1,16}\.[0-9]+|-?[0-9](?:\.[0-9]+)?e[+-][0-9]+")


def _text(cell: Any) -> str:
    """A typed cell as a text file would have it."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return str(int(cell))
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return str(cell)


def _id(cell: Any, exact: bool) -> str | None:
    """None for an id whose last digits were rounded away."""
    if isinstance(cell, float) and abs(cell) >= 2**53:
        return None
    text = _text(cell)
    if match := _SCIENTIFIC.fullmatch(text):
        # R writes 100000 as 1e+05, whereas 1.23457E+11 is what a spreadsheet left of a longer id.
        if 2 < len(match[1] or "") < int(match[2]):
            return None
        text = f"{decimal.Decimal(text.replace(',', '.')):f}"
    if match := _WHOLE_ID.fullmatch(text):
        digits = re.sub("[, ]", "", match[1])
        return digits if exact else digits.lstrip("0") or "0"
    return text if exact else unicodedata.normalize("NFKC", text).casefold()


def read_ids(grid: Grid, name: str, exact: bool) -> np.ndarray:
    """Numbers from 0 in the ids' order. In doubt two spellings are one id, since a split weakens privacy."""
    codes, cells = grid.distinct(name)
    blank = np.array([str(cell).casefold() in spellings.GAPS for cell in cells])[codes]
    grid.refuse(name, blank, "is not an id, so the row belongs to nobody. Fill it in or delete the row.")
    keys = [_id(cell, exact) for cell in cells]
    rounded = np.array([key is None for key in keys])[codes]
    grid.refuse(name, rounded, "is an id that has lost its last digits. Export the column as text.")
    total = np.array([str(key).casefold().rstrip(":") in ("total", "totals", "grand total") for key in keys])
    grid.refuse(name, total[codes], "marks a row of totals. Delete the row.")
    ranks = {key: i for i, key in enumerate(sorted(set(map(str, keys)), key=lambda key: (len(key), key)))}
    if len(ranks) < len(keys) and (merged := len({_id(cell, True) for cell in cells}) - len(ranks)):
        grid.notes.append(
            f"In column {show(name)}, {count(merged, 'id')} differed from another only in letter case or "
            "leading zeros, and counted as the same. If they are different, set exact_ids = true."
        )
    return np.array([ranks[str(key)] for key in keys], np.int64)[codes]


def read_flags(grid: Grid, name: str) -> np.ndarray:
    """1, 0, or NaN for a gap."""
    codes, cells = grid.distinct(name)
    values = np.array([spellings.TRUTH.get(_text(cell).casefold(), np.nan) for cell in cells])
    wrong = np.isnan(values) & ~np.array([spellings.is_gap(cell) for cell in cells])
    grid.refuse(name, wrong[codes], "is neither true nor false. Write 1 or 0, true or false, or yes or no.")
    return values[codes]


def label(cell: Any, comma: bool = False) -> Value:
    """A category's one spelling. It is a number only if that loses nothing: 007 and 1.10 stay text."""
    text = unescape(_text(cell))
    figure = text.replace(",", ".") if comma else text
    if match := _WHOLE_LABEL.fullmatch(figure):
        return int(match[1])
    if _FRACTION.fullmatch(figure) and repr(float(figure)) == figure:
        return float(figure)
    return text


def read_categories(
    grid: Grid, name: str, entry: Entry, decimal_mark: str | None
) -> tuple[np.ndarray, tuple[Value, ...]]:
    """Each row's index into the values, or NaN for a gap."""
    codes, cells = grid.distinct(name)
    comma = decimal_mark == "," or (decimal_mark is None and grid.delimiter == ";")
    if entry.values is not None:
        index = _Listed(entry.values, comma)
        found = np.array([index.find(cell) for cell in cells], float)
        wrong = np.isnan(found) & ~np.array([spellings.is_gap(cell) for cell in cells])
        grid.refuse(name, wrong[codes], "is not among the schema's values. Add it to them, or fix the cell.")
        return found[codes], entry.values

    long = np.array([len(str(cell)) > MAX_LABEL for cell in cells])[codes]
    grid.refuse(name, long, "is free text or an image, not a category. Leave the column out of the schema.")
    # "NA" may be Namibia, so it is a gap only where the schema expects gaps.
    gaps = spellings.GAPS if entry.missing else {""}
    labels = [None if str(cell).casefold() in gaps else label(cell, comma) for cell in cells]
    if marks := sorted(
        {str(cell) for cell, found in zip(cells, labels, strict=True) if found is None} - {""}
    ):
        grid.notes.append(
            f"In column {show(name)}, {show(marks[0])} was read as a gap. To keep it, list values."
        )
    values = tuple(sorted({v for v in labels if v is not None}, key=lambda v: (isinstance(v, str), v)))
    positions: dict[Value | None, int] = {value: i for i, value in enumerate(values)}
    return np.array([positions.get(value, np.nan) for value in labels], float)[codes], values


class _Listed:
    """Finds a cell among declared values: as written, then as a number or a flag, then in any letter case."""

    def __init__(self, values: Sequence[Value], comma: bool) -> None:
        self.comma = comma
        self.texts = {clean(str(value)): i for i, value in enumerate(values)}
        self.flags = {float(value): i for i, value in enumerate(values) if isinstance(value, bool)}
        self.numbers = {float(v): i for i, v in enumerate(values) if not isinstance(v, bool | str)}
        self.folded: dict[str, list[int]] = {}
        for text, i in self.texts.items():
            self.folded.setdefault(text.casefold(), []).append(i)

    def find(self, cell: Any) -> float:
        text = _text(cell)
        for spelling in (unescape(text), text, str(label(cell))):
            if spelling in self.texts:
                return self.texts[spelling]
        point, comma = spellings.number(cell)
        for number in (comma, point) if self.comma else (point, comma):
            if not math.isnan(number):
                if number in self.numbers:
                    return self.numbers[number]
                break
        if (truth := spellings.TRUTH.get(text.casefold())) in self.flags:
            return self.flags[truth]
        matches = self.folded.get(unescape(text).casefold(), [])
        return matches[0] if len(matches) == 1 else math.nan
