"""The commented schema that `privorl init` drafts. No cell of the table is copied into it."""

import os
import re
from pathlib import Path

import pandas as pd

from privorl.data.schema import FORMAT, check_encoding
from privorl.formats.table.figures import (
    DATE_ORDER,
    DECIMAL,
    Choice,
    Readings,
    scan_dates,
    scan_numbers,
    usual_mark,
)
from privorl.formats.table.files import open_grid
from privorl.formats.table.grid import Grid
from privorl.formats.table.guess import Guess, Profile, guess
from privorl.formats.table.header import has_units_row

_INTRODUCTION = """\
# A draft schema for {name}. Review every line before you use it.
#
# All that this file says counts as public, and goes into the release: your edits, and the guesses that
# you keep. Roles, types, "missing" and "static" were guessed from the data, so keep only those that you
# could have written without seeing anybody's rows. No bound or category was copied from the data.
# Columns that are left out are never released.
"""
_ROLES = {
    "person": "the unit of privacy: all rows with one id are protected together",
    "episode": "without it, a person has one episode",
    "time": "without it, rows are in the file's order",
    "reward": "without it, every reward is zero",
    "terminated": "true where an episode reaches its end; without it, all are truncated",
    "truncated": "true where an episode is cut short",
}
_FAULTY = " (some cells do not fit: `privorl inspect` names them)"
_KNOWN = """\
# What you know without looking at the data holds in every synthetic row, and costs no budget:
# bounds and a grid for time, as in time = { column = "...", min = ..., max = ..., step = ... },
# rules = ["diastolic < systolic"], and in a last section, [derived], pulse = "systolic - diastolic"."""
_COLUMNS = """\
# type is "number" (the default), "integer", "category", "boolean" or "date".
# missing = true allows blanks. static = true means constant through an episode.
# Add min and max, or values = [...], where you know them without looking at the data.
# Otherwise they are estimated privately, and rare categories never appear."""


def draft_schema(path: str | os.PathLike[str] | pd.DataFrame, encoding: str | None = None) -> str:
    grid = open_grid(path, None, check_encoding(encoding))
    options = [] if encoding is None else [f"encoding = {_string(encoding)}"]
    if has_units_row(grid):
        options.append("units_row = true  # the row under the header is skipped; if it is data, write false")
        grid.skip_first_row()
    found = guess(grid)
    name = "a DataFrame" if isinstance(path, pd.DataFrame) else _string(Path(path).name)
    lines = [_INTRODUCTION.format(name=name), f"format = {FORMAT}"]
    for role, meaning in _ROLES.items():
        if role in found.roles:
            profile = found.roles[role]
            value = _string(profile.name)
            if role == "reward" and profile.missing:
                value = f"{{ column = {value}, missing = true }}"
            lines.append(f"{role} = {value}  # {meaning}{_FAULTY * profile.faulty}")
        elif role != "truncated":
            lines.append(f'# {role} = "..."  # {meaning}')
    if found.one_step:
        lines.append(
            "max_steps = 1  # each row stands alone; if people have several, name their column instead"
        )
    elif found.has_ids:
        lines.append(
            "# max_steps = ...  # longer episodes are cut; without it, a limit is estimated privately"
        )
    else:
        lines.append(
            "# max_steps = 1  # no column of ids was found: name one above, or use this if rows stand alone"
        )
    lines += [*options, *_options(grid, found), "", _KNOWN, "", _COLUMNS, "[observations]"]
    lines += [_entry(profile) for profile in found.profiles if profile.name not in found.actions]
    lines += ["", "[actions]"]
    lines += [_entry(profile) for profile in found.profiles if profile.name in found.actions]
    if not found.actions:
        lines.append("# No column's name suggests an action. Move the one that records the decision here.")
    return "\n".join(lines) + "\n"


def _options(grid: Grid, found: Guess) -> list[str]:
    lines = [] if grid.sheet is None else [f"sheet = {_string(grid.sheet)}  # the longest of several"]
    types = {p.name: p.type for p in found.profiles if not p.omit and not p.faulty}
    if "reward" in found.roles and not found.roles["reward"].faulty:
        types[found.roles["reward"].name] = "number"
    if grid.spanning:
        lines.append(
            "# multiline_cells = true  # a quoted cell spans lines: use this unless its quote is stray"
        )
    if time := found.roles.get("time"):
        compact = ((time.codes >= 19000101) & (time.codes < 21000101)).all()
        types[time.name] = "date" if compact or time.type == "date" else "number"
        doubt = '  # written as year, month and day; if not, use "number"' * bool(compact)
        lines.append(f'time_type = "{types[time.name]}"{doubt}')
    if found.repeated_times and found.has_ids:
        lines.append('repeated_times = "keep"  # rows of an episode with one time stay in the file\'s order')
    elif found.repeated_times:
        lines.append('# repeated_times = "keep"  # times repeat, so first look for a column of ids')
    numbers = [scan_numbers(grid, name) for name, kind in types.items() if kind in ("number", "integer")]
    dates = [scan_dates(grid, name) for name, kind in types.items() if kind == "date"]
    return lines + _choice(DECIMAL, numbers, usual_mark(grid, numbers)) + _choice(DATE_ORDER, dates, None)


def _choice(choice: Choice, columns: list[Readings], usual: str | None) -> list[str]:
    shown = [option for i, option in enumerate(choice.options) if any(c.proofs[i].any() for c in columns)]
    if len(shown) == 1:
        return [] if shown == [usual] else [f'{choice.key} = "{shown[0]}"  # the {choice.subject}']
    if shown or (usual is None and any(column.ambiguous.any() for column in columns)):
        first, second = choice.options
        return [
            f'# {choice.key} = "{first}"  # the {choice.subject} is not clear: choose "{first}" or "{second}"'
        ]
    return []


def _entry(profile: Profile) -> str:
    settings = [] if profile.type == "number" else [f'type = "{profile.type}"']
    settings += [f"{key} = true" for key in ("missing", "static") if getattr(profile, key)]
    key = profile.name if re.fullmatch(r"[A-Za-z0-9_-]+", profile.name) else _string(profile.name)
    line = f"{key} = {{ {', '.join(settings)} }}" if settings else f"{key} = {{}}"
    if profile.omit:
        return f"# {line}  # left out: {profile.omit}"
    return line + f"  # check this{_FAULTY}" * profile.faulty


def _string(text: str) -> str:
    """A TOML string on one line, so it is safe in a comment too."""

    def spell(character: str) -> str:
        if character in '"\\':
            return "\\" + character
        if "\ud800" <= character <= "\udfff":  # a file name's stray byte, which TOML cannot hold
            return "\ufffd"
        return character if character.isprintable() else f"\\U{ord(character):08X}"

    return '"' + "".join(map(spell, text)) + '"'
