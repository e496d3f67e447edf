"""Users' text in messages and in TOML, where it stays text."""

from typing import Any


def printable(text: object) -> str:
    """One line, with an escape for each character that a terminal would act on or hide."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def show(text: object, longest: int = 60) -> str:
    """A name or a cell for a message: printable, short and in quotation marks."""
    text = str(text)
    if len(text) > longest:
        text = text[: longest - 3] + "..."
    return f'"{printable(text)}"'


def quality_note(warning: str) -> str:
    """A run's warnings are on quality, and a reader must not take one for a warning on privacy."""
    return f"Note on quality: {warning}"


def toml_line(key: str, value: Any) -> str:
    """`key = value` on one printable line, for the owner to paste into a schema."""
    import tomlkit

    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update(value)
        # With spaces inside the braces, as the docs write it.
        written = f"{{ {table.as_string()[1:-1]} }}" if value else "{}"
    else:
        written = tomlkit.item(value).as_string()
    line = f"{tomlkit.key(key).as_string()} = {written}"
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in line)
