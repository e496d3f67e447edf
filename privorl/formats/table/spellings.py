"""What one cell can mean. Numbers and dates have two readings, of which a cell may allow either or both.

`float`, `fromisoformat` and dateutil convert. The patterns decide which readings a cell allows, since pandas
drops a thousands separator wherever it stands, and dateutil swaps day and month if the given order fails.
"""

import datetime
import decimal
import math
import re
import string
from typing import Any

from dateutil import parser

from privorl.data.times import days
from privorl.formats.table.text import as_text

NAN = math.nan
_MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n"})
_SHEET_ERRORS = {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
_MISSING_FIGURE = _MISSING | _SHEET_ERRORS | {"none", "nat", "n.a.", ".", "-", "--", "–", "—", "?"}
# Stata's and SAS's codes for kinds of missing value.
_MISSING_FIGURE |= {f".{letter}" for letter in string.ascii_lowercase + "_"}
_TRUTH = {
    **dict.fromkeys(["true", "t", "yes", "y", "wahr", "vrai"], 1.0),
    **dict.fromkeys(["false", "f", "no", "n", "falsch", "faux"], 0.0),
}
_BIT = re.compile(r"[01](?:[.,]0+)?(?:e[+-]?0+)?")
_WIDE = str.maketrans("０１２３４５６７８９．－−", "0123456789.--")
CURRENCY = re.compile("[$€£¥₹]")


def _grammar(point: str, group: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}})+|[1-9]\d?(?:,\d\d)+{group}\d{{3}}"
    return re.compile(rf"[+-]?(?:(?:\d+|{grouped})(?:[{point}]\d*)?|[{point}]\d+)(?:[eE][+-]?\d+)?")


_POINT, _COMMA = _grammar(".", ","), _grammar(",", ".")
_CLOCK = r"(?:(?:,? |T)(?P<clock>\d\d?:\d\d.*|\d\d? ?[ap]m.*))?"
_YEAR_FIRST = re.compile(rf"(\d{{4}})([-/.])(\d\d?)(?:\2(\d\d?))?{_CLOCK}", re.I)
_YEAR_LAST = re.compile(rf"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{{4}}|\d\d){_CLOCK}", re.I)
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:.*)?|\d{8}(?:T.*)?")
_MONTH = re.compile("jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.I)
SHORT_YEAR = re.compile(r"\d\d?[-/. ]\w+[-/. ]\d\d(?![\d:])")
_TIME_OF_DAY = r"(?:\d:\d\d(?:[.,]\d+)?|\d ?[ap]m|T\d{4,6})"
ZONE = re.compile(rf"{_TIME_OF_DAY} ?\(?(?:Z\b|UTC|GMT|[+−-]\d)", re.I)
# An offset from UTC, and perhaps the zone's name after it, as in "GMT+0100 (Central European Time)".
_OFFSET = re.compile(
    rf"({_TIME_OF_DAY}) ?\(?(?:UTC|GMT)? ?([+−-])(\d\d?):?(\d\d)?(?![\d:])\)?(?: \(.*\)| [A-Z]{{3,4}}$)?",
    re.I,
)


def is_missing(cell: Any) -> bool:
    return cell.casefold() in _MISSING_FIGURE if isinstance(cell, str) else cell != cell


def is_missing_label(cell: Any) -> bool:
    """A category or an id could be called "none" or "-"."""
    return str(cell).casefold() in _MISSING


def flag(cell: Any) -> float:
    """1 or 0, or NaN for a cell that is neither."""
    text = as_text(cell).casefold()
    return float(text[0]) if _BIT.fullmatch(text) else _TRUTH.get(text, NAN)


def number(cell: Any) -> tuple[float, float]:
    """The cell read with a decimal point, and with a decimal comma. NaN where it cannot be."""
    if isinstance(cell, int | float | decimal.Decimal):
        return float(cell), float(cell)
    if not isinstance(cell, str):
        return NAN, NAN
    text = CURRENCY.sub("", cell, count=1).strip().removeprefix("'").translate(_WIDE)
    # SAP puts the minus last, and accountants write brackets for it.
    text = re.sub(r"^(?:(.*)-|\((.*)\))$", r"-\1\2", text)
    if text.lstrip("+-").casefold() in ("inf", "infinity"):
        return math.inf, math.inf
    return (
        float(re.sub("[, '’]", "", text)) if _POINT.fullmatch(text) else NAN,
        float(re.sub("[. '’]", "", text).replace(",", ".")) if _COMMA.fullmatch(text) else NAN,
    )


def date(cell: Any) -> tuple[float, float]:
    """Days since 1970, with the day before the month and with the month first. NaN where it cannot be."""
    if isinstance(cell, datetime.date):
        return days(cell), days(cell)
    text = _OFFSET.sub(_iso_offset, as_text(cell))
    if match := _YEAR_LAST.fullmatch(text):
        first, _, second, digits, clock = match.groups()
        year = _CALENDAR.convertyear(int(digits), len(digits) == 4)
        return _moment(year, int(second), int(first), clock), _moment(year, int(first), int(second), clock)
    value = _iso(text) if _ISO.fullmatch(text) else NAN
    if math.isnan(value) and (match := _YEAR_FIRST.fullmatch(text)):
        digits, mark, month, day, clock = match.groups()
        # 2024-03 is a month, but 2024.03 is a number.
        value = _moment(int(digits), int(month), int(day or 1), clock) if day or mark != "." else NAN
    elif math.isnan(value) and len(text) < 60 and _MONTH.search(text):
        value = _in_words(text)
    return value, value


def _iso_offset(match: re.Match[str]) -> str:
    """dateutil follows POSIX, where GMT+1 lies west of Greenwich. Programs that export tables mean east."""
    time, sign, hours, minutes = match.groups()
    return f"{time}{sign.translate(_WIDE)}{int(hours):02}:{minutes or '00'}"


def _iso(text: str) -> float:
    try:
        return days(datetime.datetime.fromisoformat(text))
    except ValueError:
        return NAN


def _moment(year: int, month: int, day: int, clock: str | None) -> float:
    text = f"{year:04}-{month:02}-{day:02}" + (f" {clock}" if clock else "")
    value = _iso(text)
    return _in_words(text) if clock and month <= 12 and math.isnan(value) else value


class _FixedCentury(parser.parserinfo):
    """dateutil's own choice of century moves with today's date."""

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        return year if century_specified or year >= 100 else year + (2000 if year < 69 else 1900)


_CALENDAR = _FixedCentury()


def _zone(name: str | None, offset: int | None) -> int | None:
    if name and offset != 0:
        raise ValueError("a zone's abbreviation can mean several offsets")
    return offset


def _in_words(text: str) -> float:
    try:
        # dateutil fills in what is absent, so a year that follows the default was not written.
        one, other = (
            parser.parse(text, _CALENDAR, default=datetime.datetime(year, 1, 1), tzinfos=_zone)
            for year in (2000, 2004)
        )
        return days(one) if one == other else NAN
    except (ValueError, OverflowError):
        return NAN
