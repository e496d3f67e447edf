"""Guesses each column's role, from its name and from what many people's cells show."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from privorl.errors import InputError
from privorl.formats.table import names
from privorl.formats.table.grid import Grid
from privorl.formats.table.labels import id_key
from privorl.formats.table.profile import Profile, Voters, profile_of


@dataclass
class Guess:
    # The columns of the person and of the episode, where they were found.
    ids: dict[str, str]
    roles: dict[str, Profile]
    observations: list[Profile]
    actions: list[Profile]
    repeated_times: bool
    # Whether it is a bandit's log, in which each row stands alone.
    one_step: bool


def guess(grid: Grid) -> Guess:
    ids = _find_ids(grid)
    owners = [_id_codes(grid, name) for name in ids.values()]
    owners = owners or ([] if grid.sources is None else [pd.factorize(grid.sources.codes)[0]])
    voters = Voters(owners[0] if owners else np.arange(len(grid)))
    episodes = owners or [np.zeros(len(grid))]
    free = [profile_of(grid, name, voters) for name in grid.columns if name not in ids.values()]
    roles: dict[str, Profile] = {}

    def assign(role: str, *tests: Callable[[Profile], object]) -> None:
        if found := next((p for test in tests for p in free if len(p.codes) and test(p)), None):
            roles[role] = free.pop(free.index(found))

    def steps(profile: Profile) -> np.ndarray:
        """The change since the episode's last known value, and NaN where there is none."""
        values = pd.Series(profile.codes)
        return (values - values.groupby(episodes).ffill().groupby(episodes).shift()).to_numpy()

    def rises(profile: Profile) -> bool:
        return voters.show(steps(profile) > 0) and not voters.show(steps(profile) <= 0)

    def moves(profile: Profile) -> bool:
        return profile.figures is not None and not (profile.static or profile.missing)

    def is_amount(profile: Profile) -> bool:
        return profile.figures is not None and profile.type != "date"

    for profile in free if owners else ():
        if len(profile.codes):
            profile.static = voters.show(steps(profile) == 0) and not voters.show(abs(steps(profile)) > 0)
    clock_words = names.TIME | names.COUNTER
    assign(
        "time",
        lambda p: moves(p) and p.words <= clock_words and names.TIME & p.words,
        lambda p: moves(p) and p.type == "date",
        lambda p: moves(p) and names.TIME & p.words and rises(p),
        lambda p: moves(p) and names.COUNTER & p.words and not p.omit and rises(p),
    )
    assign("terminated", lambda p: p.is_flag and not p.missing and names.TERMINATED & p.words)
    assign("truncated", lambda p: p.is_flag and not p.missing and names.TRUNCATED & p.words)
    assign(
        "reward",
        lambda p: is_amount(p) and "reward" in p.words,
        lambda p: is_amount(p) and p.words and p.words <= names.REWARD,
    )
    actions = _find_actions(free)
    if "person" in ids and not names.nouns(ids["person"]) and any(map(_groups_episodes, free)):
        # A bare "id" may number the trips of drivers who are named in another column.
        ids.setdefault("episode", ids.pop("person"))
    one_step = not owners and _is_bandit(roles, actions)
    repeated = "time" in roles and voters.show(
        pd.MultiIndex.from_arrays([*episodes, roles["time"].codes]).duplicated()
    )
    return Guess(ids, roles, [p for p in free if p not in actions], actions, repeated, one_step)


def _id_codes(grid: Grid, name: str) -> np.ndarray:
    try:
        return pd.factorize(grid.cells(name).map(lambda cell: str(id_key(cell, exact=False)), object))[0]
    except InputError:
        return np.zeros(len(grid), np.int64)


def _find_ids(grid: Grid) -> dict[str, str]:
    """Only a name that says so makes a person. Any other id is an episode's, and the owner has to decide."""

    def repeats(name: str) -> bool:
        codes = _id_codes(grid, name)
        return Voters(codes).show(pd.Index(codes).duplicated())

    def is_named(name: str, kinds: frozenset[str]) -> bool:
        """Such as "patient", "Patient ID" or "panel.hid", but not "patient_age"."""
        nouns = names.nouns(name)
        # A flag such as "new_customer" ends in the same noun, and so does "case" beside its controls.
        plain = len(nouns) == 1 and names.words(name) != ["case"]
        return bool(kinds & set(nouns[-1:])) and (plain or _id_codes(grid, name).max() >= 5)

    others = [name for name in grid.columns if names.is_id(name) and not names.is_item(name)]
    repeated = [*filter(repeats, others)]
    people = [name for name in grid.columns if is_named(name, names.PERSON)]
    people += [name for name in repeated if not names.nouns(name)]
    episodes = [name for name in grid.columns if is_named(name, names.EPISODE)]
    if not people and not episodes:
        episodes = repeated or [name for name in others if not names.nouns(name)] or _panel_indices(grid)
    return {role: found[0] for role, found in (("person", people), ("episode", episodes)) if found}


def _panel_indices(grid: Grid) -> list[str]:
    """The columns that tell apart the many rows which share each time, whatever their names."""
    clocks = [name for name in grid.columns if names.TIME & set(names.words(name))]
    codes = {name: _id_codes(grid, name) for name in grid.columns if clocks and not names.is_item(name)}
    shared = [name for name, own in codes.items() if np.median(np.bincount(own)) > 1]

    def parts(name: str, clock: str) -> bool:
        clashes = pd.MultiIndex.from_arrays([codes[name], codes[clock]]).duplicated()
        return codes[name].max() >= 10 and not Voters(codes[name]).show(clashes)

    return [n for n in shared if n not in clocks and any(parts(n, c) for c in clocks if c in shared)]


def _groups_episodes(profile: Profile) -> bool:
    return profile.static and profile.figures is None and not profile.omit and not profile.has_at_most(10)


def _find_actions(profiles: list[Profile]) -> list[Profile]:
    """Also makes categories of coded actions, and leaves out the ids among the rest."""
    usable = [p for p in profiles if not p.omit and p.type != "date"]
    items = [p for p in usable if names.is_item(p.name)]
    actions = [p for p in usable if names.is_action(p.name)] or items[:1]
    for profile in usable:
        if profile not in actions and names.is_id(profile.name) and not profile.has_at_most(30):
            profile.omit = "it looks like an id"
        elif (
            profile in actions and profile.type == "integer" and (profile in items or profile.has_at_most(30))
        ):
            profile.type = "category"
    return actions


def _is_bandit(roles: dict[str, Profile], actions: list[Profile]) -> bool:
    if {"terminated", "truncated"} & roles.keys():
        return False
    offered = any(names.is_item(p.name) and names.is_id(p.name) and "action" not in p.words for p in actions)
    return offered or ("reward" in roles and bool(names.CLICK & roles["reward"].words))
