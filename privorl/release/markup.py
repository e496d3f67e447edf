"""Users' text in Markdown, where it stays text."""

import re

from privorl.text import printable


def code(text: object) -> str:
    """A code span that the text cannot close. In a table, use `cell`."""
    text = printable(text) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if "`" in text else ""
    return f"{fence}{pad}{text}{pad}{fence}"


def cell(text: object) -> str:
    """Tables split at a bar even inside a code span, and renderers differ on how to escape it there."""
    return plain(text) if "|" in str(text) else code(text)


def quotation(text: str) -> str:
    """Set off, so that the owner's words cannot pass for the card's. Paragraphs stay."""
    return "\n>\n".join(f"> {plain(part)}" for part in re.split(r"\n\s*\n", text.strip()))


def plain(text: object) -> str:
    """Prose on one line, which may stand in a paragraph, a heading, a list or a table."""
    line = printable(" ".join(str(text).split()))
    line = re.sub(r"[\\`*\[\]~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+=>]", r"\\\g<0>", line)
    # A number at the start would open a list. An underscore inside a word, which was spared, opens nothing.
    line = re.sub(r"^(\d+)([.)](?: |$))", r"\1\\\2", line)
    return re.sub(r"&(?=\w+;)", "&amp;", line).replace("<", "&lt;").replace("|", "&#124;")
