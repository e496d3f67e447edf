"""Guesses each column's role and type, from its name and its cells."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from privorl.errors import InputError
from privorl.formats.table import names, spellings
from privorl.formats.table.figures import scan_dates, scan_numbers
from privorl.formats.table.grid import Grid
from privorl.formats.table.labels import MAX_LABEL, read_ids

# How many rows are tried as dates before the whole column is.
_TRIAL = 20


@dataclass(eq=False)
class Profile:
    name: str
    type: str = "number"
    missing: bool = False
    static: bool = False
    # Why the draft leaves the column out.
    omit: str | None = None
    # A cell that does not fit the type, which the owner will have to fix.
    faulty: bool = False
    is_flag: bool = False
    codes: np.ndarray = field(default_factory=lambda: np.zeros(0))  # NaN where missing
    is_figure: bool = False  # a number or a date

    @cached_property
    def words(self) -> list[str]:
        return names.words(self.name)

    @cached_property
    def distinct(self) -> int:
        return int(pd.Series(self.codes).nunique())


@dataclass
class Guess:
    profiles: list[Profile]
    roles: dict[str, Profile]
    actions: list[str]
    has_ids: bool
    repeated_times: bool
    # Whether it is a bandit's log, in which each row stands alone.
    one_step: bool


def guess(grid: Grid) -> Guess:
    profiles = [_profile(grid, name) for name in grid.columns]
    roles: dict[str, Profile] = {}

    def free() -> list[Profile]:
        return [p for p in profiles if p not in roles.values()]

    def assign(role: str, *tests: Callable[[Profile], object]) -> None:
        found = next((p for test in tests for p in free() if len(p.codes) and p.distinct and test(p)), None)
        if found is not None:
            roles[role] = found

    assign("person", lambda p: _names_an_id(p, names.PERSON))
    assign("episode", lambda p: _names_an_id(p, names.EPISODE))
    if "person" not in roles:
        ids = [p for p in free() if names.is_id(p.name) and not names.is_item(p.name)]
        repeats = [p for p in ids if p.distinct < len(grid)]
        assign(
            "person",
            lambda p: p in ids and not names.nouns(p.name) and (p in repeats or not (repeats or roles)),
        )
        if not roles:
            clocks = [p for p in free() if p.is_figure and (p.type == "date" or names.TIME & set(p.words))]
            assign(
                "person", lambda p: p in repeats, lambda p: p not in clocks and _indexes_a_panel(p, clocks)
            )
    has_ids = bool(roles)
    groups = _groups(grid, roles)
    for profile in free():
        if len(profile.codes) and groups.any() and groups.max() + 1 < len(grid):
            profile.static = bool(pd.Series(profile.codes).groupby(groups).nunique().max() == 1)

    def moves(p: Profile) -> bool:
        return p.is_figure and not (p.static or p.missing or p.faulty)

    assign(
        "time",
        lambda p: (
            moves(p) and p.words and set(p.words) <= names.TIME | names.COUNTER and names.TIME & set(p.words)
        ),
        lambda p: moves(p) and p.type == "date",
        lambda p: moves(p) and names.TIME & set(p.words) and _rises(p, groups),
        lambda p: moves(p) and names.COUNTER & set(p.words) and not p.omit and _rises(p, groups),
    )
    assign("terminated", lambda p: p.is_flag and not p.missing and names.TERMINATED & set(p.words))
    assign("truncated", lambda p: p.is_flag and not p.missing and names.TRUNCATED & set(p.words))
    assign(
        "reward",
        lambda p: p.is_figure and p.type != "date" and "reward" in p.words,
        lambda p: p.is_figure and p.type != "date" and p.words[-1:] and set(p.words) <= names.REWARD,
    )
    usable = [p for p in free() if not p.omit and p.type != "date"]
    items = [p for p in usable if names.is_item(p.name)]
    actions = [p for p in usable if names.ACTION & set(p.words)] or items[:1]
    for profile in free():
        if profile in actions:
            if profile.type == "integer" and (profile.distinct <= 30 or profile in items):
                profile.type = "category"
        elif names.is_id(profile.name) and profile.distinct > 30 and not profile.omit:
            profile.omit = "it looks like an id"
    # Parting rows weakens the guarantee, so it takes a sign of a bandit and none of episodes or people.
    clicks = "reward" in roles and names.CLICK & set(roles["reward"].words)
    linked = (
        has_ids
        or {"terminated", "truncated"} & roles.keys()
        or any(names.may_identify(p.name) for p in free())
    )
    offered = any(p in items and names.is_id(p.name) and "action" not in p.words for p in actions)
    one_step = bool(clicks or offered) and not linked
    repeated = "time" in roles and pd.MultiIndex.from_arrays([groups, roles["time"].codes]).has_duplicates
    return Guess(free(), roles, [p.name for p in actions], has_ids, repeated and not one_step, one_step)


def _names_an_id(profile: Profile, nouns: frozenset[str]) -> bool:
    """Such as "patient", "Patient ID" or "panel.hid", but not "patient_age"."""
    words = names.nouns(profile.name)
    # A flag such as "new_customer" ends in the same noun.
    return bool(words) and words[-1] in nouns and (len(words) == 1 or profile.distinct > 5)


def _indexes_a_panel(profile: Profile, clocks: list[Profile]) -> bool:
    """Whether many rows share each time, and this column tells them apart, whatever its name."""
    half = len(profile.codes) / 2
    if profile.type not in ("integer", "category") or profile.missing or not 5 < profile.distinct <= half:
        return False
    return not names.is_item(profile.name) and any(
        clock.distinct <= half and pd.MultiIndex.from_arrays([profile.codes, clock.codes]).is_unique
        for clock in clocks
    )


def _groups(grid: Grid, roles: dict[str, Profile]) -> np.ndarray:
    groups = np.zeros(len(grid), np.int64)
    for profile in roles.values():
        try:
            ids = read_ids(grid, profile.name, exact=False).codes
        except InputError:
            # Reading the table will name the cell. The draft can still be of use.
            ids, profile.faulty = pd.factorize(profile.codes)[0] + 1, True
        groups = pd.factorize(groups * (ids.max() + 1) + ids)[0]
    return groups


def _rises(profile: Profile, groups: np.ndarray) -> bool:
    steps = pd.Series(profile.codes).groupby(groups).diff().dropna()
    return len(steps) > 0 and bool((steps > 0).all())


def _profile(grid: Grid, name: str) -> Profile:
    profile = Profile(name)
    try:
        cells = grid.cells(name)
    except InputError:
        profile.omit = "it holds images, lists or other objects"
        return profile
    numbers = scan_numbers(grid, name)
    filled = int((~numbers.missing).sum())
    missing = numbers.missing
    # One slip among many figures is a fault in the cell, not a column of labels.
    figures = numbers
    if (
        numbers.unreadable.sum() > filled // 10
        and not np.isnan([*map(spellings.date, cells.values[:_TRIAL])]).all()
    ):
        figures, profile.type = scan_dates(grid, name), "date"
    profile.is_figure = bool(figures.unreadable.sum() <= filled // 10)
    if not profile.is_figure:
        profile.type = "category"
        missing = cells.map(spellings.is_missing_label)
        profile.codes = np.where(
            missing, np.nan, pd.factorize(np.array(cells.values, object))[0][cells.codes]
        )
    else:
        profile.codes = np.fmin(figures.first, figures.second)
        profile.faulty = bool(figures.unreadable.any() or np.isinf(profile.codes).any())
    profile.missing = bool(missing.any())
    spelled = {str(cell).casefold() for cell in cells.values if not spellings.is_missing(cell)}
    profile.is_flag = bool(spelled) and spelled <= spellings.TRUTH.keys()

    if not filled:
        profile.omit = "it is empty"
    elif profile.is_flag and spelled <= {"true", "false"}:
        profile.type = "boolean"
    elif not profile.is_figure:
        if max(map(len, spelled)) > MAX_LABEL or profile.distinct > max(30, filled // 2):
            profile.omit = "it looks like free text or an id"
    elif profile.type != "date":
        _refine_number(profile, spelled, filled)
    if names.is_personal(name):
        profile.omit = "it looks like a personal detail"
    return profile


def _refine_number(profile: Profile, spelled: set[str], filled: int) -> None:
    values = profile.codes[np.isfinite(profile.codes)]
    whole = bool((values % 1 == 0).all())
    few = profile.distinct <= (5 if whole else 3) and filled >= 10 * profile.distinct
    # A leading zero marks a code, such as a postal one.
    coded = any(re.fullmatch(r"0\d+", cell) for cell in spelled)
    if not profile.faulty and (few or coded or profile.is_flag):
        profile.type = "category"
    elif whole:
        profile.type = "integer"
    counters = {"rownames", "row", "unnamed", "index", "level"}
    if set(profile.words) <= counters | names.ID and len(values) > 2 and (np.diff(values) == 1).all():
        profile.omit = "it numbers the rows"
