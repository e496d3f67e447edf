"""Which array plays which role. That follows from names, shapes and the owner's options, never from rows."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from privorl.data.options import Options
from privorl.errors import InputError
from privorl.formats.archives import Archive, Hdf5Archive, as_utf8
from privorl.formats.conventions import CONVENTIONS, NAMES, USUAL, WEAK_NAMES, Convention

NONE = "none"
# The roles that may be groups of arrays, and what their columns are called.
_GROUPS = {"observations": "observation", "next_observations": "observation", "actions": "action"}
_SHIFTABLE = ("actions", "rewards", "terminals")


@dataclass(frozen=True)
class Keys:
    convention: Convention
    # The array or the group that plays each role which the data has.
    roles: dict[str, str]
    # For observations, next observations and actions: their arrays, by the name of their columns.
    parts: dict[str, dict[str, str]]
    shifted: tuple[str, ...]
    # The arrays that play no role, and those of them that the convention does not account for.
    unread: list[str]
    unknown: list[str]
    # The arrays that the owner says to leave unread, and the roles that the owner says the data lacks.
    dismissed: set[str]
    # For the label.
    reading: dict[str, str]


def spelled(name: str) -> str:
    """A name as conventions and options are compared with it."""
    return name.lower().replace(".", "/")


def listed(names: Iterable[str], most: int = 12) -> str:
    shown = [as_utf8(name) for name in names if not name.startswith("@")]
    return ", ".join(shown[:most]) + (", …" if len(shown) > most else "")


def parse_names(text: str | None) -> dict[str, list[str]]:
    """--names, as the arrays that it gives for each role. "none" gives no arrays."""
    given: dict[str, list[str]] = {}
    for pair in text.split(",") if text else ():
        role, _, value = (part.strip() for part in pair.partition("="))
        names = [name.strip() for name in value.split("+")]
        if role not in (roles := (*NAMES, "episodes", "unread")) or not all(names):
            raise InputError(
                f'--names cannot have "{pair}". Write ROLE=ARRAY, with one of {", ".join(roles)}.'
            )
        given.setdefault(role, []).extend(name for name in names if name != NONE)
        if len(given[role]) > 1 and role not in (*_GROUPS, "unread"):
            raise InputError(f"--names gives several arrays for {role}. Give one.")
    return given


def _parse_shifted(text: str) -> tuple[str, ...]:
    roles = () if text == NONE else tuple(role.strip() for role in text.split(","))
    if not set(roles) <= set(_SHIFTABLE):
        raise InputError(f'--shifted cannot be "{text}". Use {NONE}, or some of {",".join(_SHIFTABLE)}.')
    return roles


def find_keys(archive: Archive, options: Options, convention: Convention | None, flat: bool = True) -> Keys:
    """With no `convention`, the signs choose one. Only in a `flat` file can a name alone mean people."""
    fixed = bool(convention and convention.fixed)
    given = {} if fixed else parse_names(options.names)
    given.pop("episodes", None)
    lacking = {role for role, names in given.items() if not names}
    patterns = [*given.pop("unread", ()), *(name for role in lacking for name in NAMES.get(role, "").split())]
    left_out = {n for n in archive.names if any(fnmatchcase(spelled(n), spelled(each)) for each in patterns)}
    if options.person or not flat:
        given["person"] = [options.person] if options.person and options.person != NONE else []
    weak = "|".join(WEAK_NAMES.values())
    kept = [name for name in archive.names if name not in left_out]
    # One odd row must not cost an array its role. Reading a ragged one refuses it.
    free = [
        n for n in kept if not re.fullmatch(weak, spelled(n)) or archive.is_list(n) or archive.is_ragged(n)
    ]
    possible = (each for each in CONVENTIONS if isinstance(archive, Hdf5Archive) or not each.only_hdf5)
    convention = convention or next((each for each in possible if _shows(each, free)), USUAL)
    found = _find_roles(_find_given(archive, given, options), convention, free)

    roles = {role: "+".join(names) for role, names in found.items() if names}
    for role, name in roles.items() if flat else ():
        if role not in given and name in archive.names and archive.is_gapped(name):
            raise InputError(
                f'{archive.place}: only some steps have "{name}", and one of them must not decide how all '
                f"are read. Pass --names {role}={name} to read it, or --names unread={name}."
            )
    # An id that lies among the observations is none of them.
    kept = [name for name in kept if name not in (roles.get("person"), roles.get("episode_ids"))]
    parts = {role: _parts(found[role], _GROUPS[role], kept) for role in _GROUPS if role in roles}
    for role in "observations", "actions":
        if not parts.get(role):
            raise InputError(
                f'{archive.place} has no "{role}"; it has {listed(archive.names) or "no arrays"}. '
                f"Say which they are with --names {role}=ARRAY."
            )
    read = {*roles.values(), *(leaf for leaves in parts.values() for leaf in leaves.values())}
    unread = [name for name in archive.names if name not in read]
    unknown = [name for name in unread if not re.fullmatch(convention.others, spelled(name))]
    reading = {"layout": f"as in {convention.tool}"} if convention.tool else {}
    if options.names and not fixed:
        reading["names"] = f"{options.names}, by --names"
    if "person" in roles or options.person == NONE:
        reading["people"] = f'named by "{roles["person"]}"' if "person" in roles else "none, by --person"
    shifted = _parse_shifted(options.shifted) if options.shifted and not fixed else convention.shifted
    return Keys(convention, roles, parts, shifted, unread, unknown, left_out | lacking, reading)


def _shows(convention: Convention, names: list[str]) -> bool:
    def has(pattern: str) -> bool:
        return any(re.fullmatch(pattern, spelled(name)) for name in names)

    return all(map(has, convention.signs.split())) and not has(convention.lacks)


def _find_given(archive: Archive, given: dict[str, list[str]], options: Options) -> dict[str, list[str]]:
    """The owner's names as the data spells them. Public data may lack them, and then has the usual ones."""
    found = {}
    for role, names in given.items():
        matches = [_first(["@?" + re.escape(spelled(name))], archive.names, role) for name in names]
        if all(matches):
            found[role] = [match for match in matches if match]
        elif options.sensitive:
            option = "--person" if role == "person" else "--names"
            raise InputError(
                f'{archive.place} has no "{names[matches.index(None)]}"; it has {listed(archive.names)}. '
                f"Check {option}."
            )
    return found


def _find_roles(
    found: dict[str, list[str]], convention: Convention, names: list[str]
) -> dict[str, list[str]]:
    """Adds the tool's names to the owner's, and then the usual ones. An array plays only one role."""

    def find(role: str, patterns: list[str]) -> None:
        taken = {name for each in found.values() for name in each}
        if role not in found and (match := _first(patterns, [n for n in names if n not in taken], role)):
            found[role] = [match]

    for role, patterns in (*convention.names.items(), *NAMES.items()):
        if role == "next_observations":
            # Under the observations' own names, as in "next/pixels".
            observed = map(spelled, found.get("observations", ()))
            after = [_first([f"next[/_]{re.escape(name)}"], names, role) or "" for name in observed]
            if after and all(after):
                found.setdefault(role, after)
        find(role, convention.names.get(role, patterns).split())
    for role, pattern in WEAK_NAMES.items():
        if role not in convention.names and not convention.fixed and _may_add(role, found):
            find(role, [pattern])
    return found


def _first(patterns: list[str], names: list[str], role: str) -> str | None:
    """The array, or the group where the role takes one, that matches the earliest pattern."""
    rest = "(/.*)?" if role in _GROUPS else ""
    for pattern in patterns:
        for name in names:
            if match := re.fullmatch(f"({pattern}){rest}", spelled(name)):
                return name[: match.end(1)]
    return None


def _may_add(role: str, found: dict[str, list[str]]) -> bool:
    if role == "episode_ids":
        return not any(found.get(marker) for marker in ("starts", "ends", "lengths"))
    return role != "time" or bool(found.get("episode_ids"))


def _parts(groups: list[str], root: str, names: list[str]) -> dict[str, str]:
    """Columns are called "observation.position" and so on."""
    parts = {}
    for group in groups:
        inside = [name for name in names if name.startswith((f"{group}/", f"{group}."))]
        # Among several groups, the last part of its name tells each from the others.
        label = root if len(groups) == 1 else f"{root}.{spelled(group).split('/')[-1].removeprefix('next_')}"
        for leaf in [group] if group in names else inside:
            column = as_utf8(label + leaf[len(group) :]).replace("/", ".")
            parts[leaf if column in parts else column] = leaf
    return parts
