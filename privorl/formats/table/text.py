"""How a piece of text is compared, and kept from running as a formula."""

import datetime
import re
import unicodedata

# Stands for a category that was too rare to be released.
WITHHELD = "(withheld)"
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\u00ad\u202a\u202c"))
# Apostrophes that are already there count too, so that `unescape` undoes `escape` exactly.
_FORMULA = re.compile(r"'*[=+\-@＝＋－＠]")
_NEGATIVE = re.compile(r"-[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")


def as_text(cell: object) -> str:
    """A typed cell as a text file would have it."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return str(int(cell))
    return str(cell).removesuffix(" 00:00:00" if isinstance(cell, datetime.datetime) else "")


def clean(text: str) -> str:
    """Without the differences that nobody can see."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.translate(_INVISIBLE))
    return " ".join(text.split())


def fold(name: str) -> str:
    """A column's name without letter case, spaces, underscores, hyphens, or the "# " that NumPy adds."""
    return re.sub(r"^# |[\s_-]", "", unescape(clean(name)).casefold())


def escape(text: str) -> str:
    """A spreadsheet takes a cell that starts with an apostrophe for text."""
    return "'" + text if _FORMULA.match(text) and not _NEGATIVE.fullmatch(text) else text


def unescape(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
