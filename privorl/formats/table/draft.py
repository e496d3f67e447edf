"""The commented schema that `privorl init` drafts. No cell of the table is copied into it."""

import os
import re
from pathlib import Path

import pandas as pd

from privorl.data.schema import FORMAT
from privorl.errors import InputError
from privorl.formats.table.figures import read_dates, read_numbers
from privorl.formats.table.files import open_grid
from privorl.formats.table.grid import Grid
from privorl.formats.table.guess import Guess, Profile, guess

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
_MAX_STEPS = {
    True: "# max_steps = ...  # longer episodes are cut; without it, a limit is estimated privately",
    False: "# max_steps = 1  # no column of ids was found: name one above, or use this if rows stand alone",
}
_FAULTY = " (some cells do not fit: `privorl inspect` names them)"
_COLUMNS = """\
# type is "number" (the default), "integer", "category", "boolean" or "date".
# missing = true allows blanks. static = true means constant through an episode.
# Add min and max, or values = [...], where you know them without looking at the data.
# Otherwise they are estimated privately, and rare categories never appear."""


def draft_schema(path: str | os.PathLike[str] | pd.DataFrame) -> str:
    grid = open_grid(path, None)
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
    lines.append(_MAX_STEPS[bool({"person", "episode"} & found.roles.keys())])
    lines += [*_options(grid, found), "", _COLUMNS, "[observations]"]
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
    if time := found.roles.get("time"):
        types[time.name] = "date" if time.type == "date" else "number"
        if time.type != "date" and ((time.codes >= 19000101) & (time.codes < 21000101)).all():
            lines.append('time_type = "date"  # written as year, month and day; if not, use "number"')
    if found.repeated_times:
        lines.append('repeated_times = "keep"  # rows of an episode with one time stay in the file\'s order')
    try:
        read_numbers(grid, [name for name, kind in types.items() if kind in ("number", "integer")], None)
    except InputError:
        lines.append('# decimal = "."  # the decimal mark is not clear: choose "." or ","')
    try:
        read_dates(grid, [name for name, kind in types.items() if kind == "date"], None)
    except InputError:
        lines.append('# date_order = "dmy"  # the order of day and month is not clear: choose "dmy" or "mdy"')
    return lines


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
