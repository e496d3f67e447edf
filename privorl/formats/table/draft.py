"""The commented schema that `privorl init` drafts. No cell of the table is copied into it."""

import numpy as np

from privorl.data.schema import FORMAT, check_encoding
from privorl.errors import InputError
from privorl.formats.table.figures import DATE_ORDER, DECIMAL, Choice, is_compact_date, is_day_number
from privorl.formats.table.files import Source, open_grid, tables_in
from privorl.formats.table.grid import Grid, stacked
from privorl.formats.table.guess import Guess, guess
from privorl.formats.table.header import DRAFT_CELLS, has_units_row
from privorl.formats.table.profile import QUORUM, Profile
from privorl.text import toml_line

_INTRODUCTION = f"""\
# A draft schema. Review every line before you use it.
#
# All that this file says counts as public, and goes into the release: your edits, and the guesses that
# you keep. Roles, types, "missing" and "static" follow what many people's rows show, so keep only those
# that you could have written without seeing them. No bound or category was copied from the data.
# Columns that are left out are never released.

format = {FORMAT}"""
_ASK_FOR_PERSON = """\
# Nothing is synthesized until you choose one of these three lines.
# person = "..."  # the column that tells people apart: all rows with one id are protected together
# person = { from = "file" }  # each file is one person
# person = false  # no column tells people apart, and only single episodes or steps are protected"""
_ROLES = {
    "person": "the unit of privacy: all rows with one id are protected together",
    "episode": "without it, a person has one episode",
    "time": "without it, rows are in the file's order",
    "reward": "without it, every reward is zero",
    "terminated": "true where an episode reaches its end; without it, all are truncated",
    "truncated": "true where an episode is cut short",
}
_EXCEPTIONS = f"max_exceptions = {QUORUM - 1}  # so many people's blanks or fractions in a column are mended"
_KNOWN = """\
# What you know without looking at the data holds in every synthetic row, and costs no budget:
# bounds and a grid for time, as in time = { column = "...", min = ..., max = ..., step = ... },
# rules = ["diastolic < systolic"], and in a last section, [derived], pulse = "systolic - diastolic"."""
_COLUMNS = """\
# type is "number" (the default), "integer", "category", "boolean" or "date".
# missing = true allows blanks. static = true means constant through an episode.
# hidden = true releases an observation, but never shows it to an agent. decimals = 2 gives whole cents.
# Add min and max, or values = [...], where you know them without looking at the data.
# Otherwise they are estimated privately, and rare categories never appear."""


def draft_schema(source: Source, encoding: str | None = None) -> str:
    grid, units = _first_rows(source, check_encoding(encoding))
    found = guess(grid)
    lines = [_INTRODUCTION, *_roles(found), _EXCEPTIONS]
    if encoding is not None:
        lines.append(toml_line("encoding", encoding))
    if units:
        lines.append("units_row = true  # the row under the header is skipped; if it is data, write false")
    lines += [*_options(grid, found), "", _KNOWN, "", _COLUMNS]
    lines += [
        "[observations]",
        *map(_entry, found.observations),
        "",
        "[actions]",
        *map(_entry, found.actions),
    ]
    if not found.actions:
        lines.append("# No column's name suggests an action. Move the one that records the decision here,")
        lines.append("# or leave this empty if the table is a log of events.")
    return "\n".join(lines) + "\n"


def _first_rows(source: Source, encoding: str | None) -> tuple[Grid, bool]:
    """Also whether most of the files have a row of units."""
    grids, cells = [], 0
    for file in tables_in(source):
        grids.append(open_grid(file, None, encoding))
        if (cells := cells + len(grids[-1]) * len(grids[-1].columns)) >= DRAFT_CELLS:
            break
    units = 2 * sum(map(has_units_row, grids)) > len(grids)
    for grid in grids if units else ():
        grid.keep(slice(1, None))
    if not any(map(len, grids)):
        raise InputError(f"{grids[0].place if grids else source}: there are no rows. Export the table again.")
    return stacked(grids), units


def _roles(found: Guess) -> list[str]:
    lines, columns = [], found.ids | {role: profile.name for role, profile in found.roles.items()}
    for role, meaning in _ROLES.items():
        if role == "reward" and role in columns:
            lines.append(toml_line(role, {"column": columns[role], "missing": True}) + "  # a blank is zero")
        elif role in columns:
            lines.append(f"{toml_line(role, columns[role])}  # {meaning}")
        elif role == "person":
            lines.append(_ASK_FOR_PERSON)
        elif role != "truncated":
            lines.append(f'# {role} = "..."  # {meaning}')
    if found.one_step:
        return [*lines, "max_steps = 1  # each row stands alone; if people have several, delete this"]
    if found.ids:
        return [
            *lines,
            "# max_steps = ...  # longer episodes are cut; without it, a limit is found privately",
        ]
    return [
        *lines,
        "# max_steps = 1  # no column of ids was found: name one, or use this if rows stand alone",
    ]


def _options(grid: Grid, found: Guess) -> list[str]:
    lines = [] if grid.sheet is None else [toml_line("sheet", grid.sheet) + "  # the longest of several"]
    if time := found.roles.get("time"):
        compact = time.voters.share(is_compact_date(time.codes)) > 0.5
        time.type = "date" if compact or time.type == "date" else "number"
        doubt = '  # written as year, month and day; if not, use "number"' * compact
        if time.type == "number" and time.voters.share(is_day_number(time.name, time.codes)) > 0.5:
            lines.append(
                '# time_type = "number"  # if these are a spreadsheet\'s dates, export them as dates'
            )
        else:
            lines.append(f'time_type = "{time.type}"{doubt}')
    if found.repeated_times and found.ids:
        lines.append('repeated_times = "keep"  # rows of an episode with one time stay in the file\'s order')
    elif found.repeated_times and not found.one_step:
        lines.append('# repeated_times = "keep"  # times repeat, so first look for a column of ids')
    used = [p for p in (*found.observations, *found.actions) if not p.omit and p.type != "category"]
    used += [found.roles[role] for role in ("time", "reward") if role in found.roles]
    lines += _choice(DECIMAL, [p for p in used if p.type != "date"], "." if grid.delimiter == "," else None)
    return lines + _choice(DATE_ORDER, [p for p in used if p.type == "date"], None)


def _choice(choice: Choice, profiles: list[Profile], usual: str | None) -> list[str]:
    """`usual` is the option that needs no line, unless it would make cells such as 1,234 the larger."""
    columns = [profile.figures for profile in profiles if profile.figures is not None]

    def shown(rows: list[np.ndarray]) -> bool:
        return bool(rows) and profiles[0].voters.show(np.logical_or.reduce(rows))

    usual = None if shown([column.first_is_larger for column in columns]) else usual
    proven = [option for i, option in enumerate(choice.options) if shown([c.proofs[i] for c in columns])]
    if len(proven) == 1:
        return [] if proven == [usual] else [f'{choice.key} = "{proven[0]}"  # the {choice.subject}']
    if proven or (usual is None and shown([column.ambiguous for column in columns])):
        first, second = choice.options
        return [
            f'# {choice.key} = "{first}"  # the {choice.subject} is not clear: choose "{first}" or "{second}"'
        ]
    return []


def _entry(profile: Profile) -> str:
    settings: dict[str, object] = {} if profile.type == "number" else {"type": profile.type}
    settings |= {key: True for key in ("missing", "static") if getattr(profile, key)}
    line = toml_line(profile.name, settings)
    return f"# {line}  # left out: {profile.omit}" if profile.omit else line
