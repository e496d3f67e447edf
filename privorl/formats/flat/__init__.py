"""Reads files with one row for each step: D4RL, d3rlpy 1, Stable-Baselines and their like."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.limits import check_size
from privorl.errors import InputError
from privorl.formats import record
from privorl.formats.archives import Archive, MemoryArchive, is_hdf5, open_hdf5, open_npz, reading
from privorl.formats.assembly import Arrays, Raw, assemble, count_values, flags, one_each, plain_layout
from privorl.formats.coding import BLOCK
from privorl.formats.flat.ends import Reading, Signals, apply_rule, decide

# The usual names of each role. The first that a file has is used.
KEYS = {
    "observations": ("observations", "observation", "obs", "states", "state"),
    "actions": ("actions", "action", "acts", "act"),
    "rewards": ("rewards", "reward", "rews", "rew"),
    "next": ("next_observations", "next_observation", "next_obs", "obs_next", "next_states", "next_state"),
    "terminals": ("terminals", "terminal", "terminations", "terminated", "terminateds", "is_terminal"),
    "dones": ("dones", "done"),
    "timeouts": ("timeouts", "timeout", "truncations", "truncated", "truncateds"),
    "ids": ("episode_ids", "episode_id", "episode_index", "episode", "traj_ids", "traj_id", "trajectory_id"),
    "starts": ("episode_starts", "episode_start", "is_first"),
    "ends": ("episode_terminals", "episode_ends", "is_last"),
    "lengths": ("episode_lengths", "traj_lengths", "lengths"),
}
_ABOUT = (record.KEY, *record.SCORE_KEYS, "version", "discrete_action")


def load(source: Any, ends: str | None) -> Episodes | None:
    if isinstance(source, Mapping):
        with reading(MemoryArchive.place):
            return _read(MemoryArchive(source), "arrays", ends)
    if not isinstance(source, Path):
        return None
    with reading(source):
        paths = (source, source / "transitions.hdf5", source / "release" / "transitions.hdf5")
        path = next(filter(Path.is_file, paths), None)
    if path and path.suffix.lower() == ".npz":
        with open_npz(path) as npz:
            return _read(npz, "npz", ends)
    if path and is_hdf5(path):
        with open_hdf5(path) as hdf5:
            return _read(hdf5, "hdf5", ends)
    return None


def _read(archive: Archive, format: str, ends: str | None) -> Episodes:
    place, present = archive.place, archive.names()
    keys = _find_keys(present, place)
    stored = record.read_record(archive.attribute(record.KEY), place)
    steps = _check_headers(archive, keys)
    observations = archive.parts(keys["observations"], "observation")
    actions = archive.parts(keys["actions"], "action")
    following = archive.parts(keys["next"], "observation") if "next" in keys else None
    if following is not None and _sizes(following) != _sizes(observations):
        raise InputError(f'{place}: "{keys["next"]}" and "{keys["observations"]}" must have one shape.')
    rewards = one_each(archive.read(keys["rewards"]), place, keys["rewards"])
    terminals, timeouts = _read_flags(archive, keys, steps)
    follows = None if following is None or stored else _follows(observations, following, steps)
    signals = Signals(terminals, timeouts, follows)

    order, found = _read_marks(archive, keys, terminals)
    notes = []
    if stored:
        found = apply_rule("flags", signals, place)
    if found is None:
        found = apply_rule(ends, signals, place) if ends else decide(signals, place)
        if not terminals[-1] and not timeouts[-1]:
            notes.append("The last row has no end flag, so its episode counts as truncated.")
    elif ends:
        notes.append("--ends was not used, because the file marks its episodes.")
    if order is not None:
        if any(len(array) != steps for array in observations.values()):
            raise InputError(f"{place}: episodes are interleaved, so each step needs one observation.")
        for arrays in (observations, actions, following or {}):
            arrays.update((name, array[order]) for name, array in arrays.items())
        rewards, terminals, follows = rewards[order], terminals[order], None

    last = np.flatnonzero(found.last)
    notes.append(found.note)
    if inside := np.count_nonzero(terminals & ~found.last):
        notes.append(f"{inside:,} terminal flag(s) lie inside episodes and are not kept.")
    if unread := [name for name in present if name not in (*keys.values(), *_ABOUT)]:
        notes.append(f"Not read: {', '.join(unread)}.")

    finals = _take_finals(observations, last, steps, place)
    has_final = np.full(len(last), following is not None or finals is not None)
    if follows is not None and ends in (None, "flags", "runs", "timeouts") and 1 < len(last) < steps:
        # Files made by shifting the observations give each last step the next episode's first one.
        has_final[:] = not follows[last[:-1]].all()
    lengths = np.diff(last, prepend=-1)
    raw = Raw(place, observations, actions, rewards, lengths, terminals[last], has_final, following, finals)
    raw.notes, raw.ambiguity = notes, found.doubt
    scores = record.read_scores(archive.attribute)
    if stored:
        return stored.apply(assemble(raw, stored.layout, format, scores), place, len(last))
    discrete = bool(archive.read("discrete_action")) if "discrete_action" in present else None
    return assemble(raw, plain_layout(raw, discrete), format if discrete is None else "d3rlpy-1", scores)


def _find_keys(present: list[str], place: str) -> dict[str, str]:
    spelled = {name.lower(): name for name in present}
    keys = {role: spelled[n] for role, names in KEYS.items() for n in reversed(names) if n in spelled}
    for role in ("observations", "actions", "rewards"):
        if role not in keys:
            listed = ", ".join(present[:12]) + (", …" if len(present) > 12 else "")
            raise InputError(
                f'{place} has no "{role}"; it has {listed or "no arrays"}. '
                f"Save them under one of the names {', '.join(KEYS[role])}."
            )
    return keys


def _check_headers(archive: Archive, keys: dict[str, str]) -> int:
    """The number of steps, once all that the headers claim agrees and is within the limits."""
    place = archive.place
    shapes = {role: {leaf: archive.shape(leaf) for leaf in archive.leaves(key)} for role, key in keys.items()}
    steps = count_values(archive.shape(keys["rewards"]), place, keys["rewards"])
    if not steps:
        raise InputError(f"{place} has no steps. Use a data set with at least one.")
    widths = [math.prod(shape[1:]) for role in ("observations", "actions") for shape in shapes[role].values()]
    check_size(place, steps, sum(widths))
    for role in (role for role in shapes if role not in ("lengths", "ends")):
        for name, shape in shapes[role].items():
            rows = math.prod(shape[:1])
            # One observation more for each episode is checked once the episodes are known.
            extra = role == "observations" and "next" not in keys and steps < rows <= 2 * steps
            if not shape or (rows != steps and not extra):
                raise _disagree(place, name, rows, steps)
    return steps


def _disagree(place: str, name: str, rows: int, steps: int) -> InputError:
    return InputError(
        f'{place}: "{name}" has {rows:,} rows and the rewards have {steps:,}. The lengths must agree, '
        "except that observations may have one more row for each episode."
    )


def _sizes(arrays: Arrays) -> dict[str, int]:
    return {name: array.size for name, array in arrays.items()}


def _read_flags(archive: Archive, keys: dict[str, str], steps: int) -> tuple[np.ndarray, np.ndarray]:
    terminals, dones, timeouts = (
        flags(archive.read(keys[role]), archive.place, keys[role]) if role in keys else np.zeros(steps, bool)
        for role in ("terminals", "dones", "timeouts")
    )
    # "Done" covers both ways of ending, so it stands for whichever the file does not name.
    if "terminals" in keys:
        return terminals, timeouts | (dones & ~terminals)
    return dones & ~timeouts, timeouts


def _follows(observations: Arrays, following: Arrays, steps: int) -> np.ndarray:
    result = np.ones(steps, bool)
    for name, array in observations.items():
        now, then = array.reshape(steps, -1)[1:], following[name].reshape(steps, -1)[:-1]
        # The two may have been saved in different precisions.
        tolerance = 0 if now.dtype == then.dtype else 1e-6
        for start in range(0, steps - 1, BLOCK):
            rows = slice(start, start + BLOCK)
            result[:-1][rows] &= np.isclose(now[rows], then[rows], rtol=tolerance, atol=0).all(1)
    return result


def _read_marks(
    archive: Archive, keys: dict[str, str], terminals: np.ndarray
) -> tuple[np.ndarray | None, Reading | None]:
    """Episodes that the file marks outright, and the order of rows that brings each one together."""
    steps, place = len(terminals), archive.place
    for role in ("ids", "starts", "ends", "lengths"):
        if role not in keys:
            continue
        name, order = keys[role], None
        values = one_each(archive.read(name), place, name)
        if role == "ids":
            order, last = group_rows(values, place, name)
        elif role == "starts":
            last = np.append(flags(values, place, name)[1:], False)
        elif role == "ends" and len(values) == steps and values.max() <= 1:
            last = flags(values, place, name)
            # d3rlpy 1 copies the terminal flags when it is given no others, and they say nothing more.
            if np.array_equal(last, terminals):
                continue
        else:
            stops = np.cumsum(values, dtype=float) if role == "lengths" else values.astype(float)
            if stops[-1:].tolist() != [steps] or (np.diff(stops, prepend=0) < 1).any() or (stops % 1).any():
                raise InputError(
                    f'{place}: "{name}" does not divide the {steps:,} steps into episodes. Fix it.'
                )
            last = np.zeros(steps, bool)
            last[stops.astype(np.int64) - 1] = True
        if last.any() or values.any():
            last[-1] = True
            return order, Reading(last, f'Episodes are marked by "{name}".')
    return None, None


def group_rows(ids: np.ndarray, place: str, name: str) -> tuple[np.ndarray | None, np.ndarray]:
    """The order that brings equal ids together (None if they are), and each id's last row in that order."""
    if (wrong := np.flatnonzero(~np.isfinite(ids))).size:
        raise InputError(f'{place}, row {wrong[0]}: "{name}" is {ids[wrong[0]]}. Give every step an episode.')
    last = np.append(ids[1:] != ids[:-1], True)
    if len(np.unique(ids[last])) == np.count_nonzero(last):
        return None, last
    order = np.argsort(ids, kind="stable")
    return order, group_rows(ids[order], place, name)[1]


def _take_finals(observations: Arrays, last: np.ndarray, steps: int, place: str) -> Arrays | None:
    """Moves each episode's extra observation, if the file has them, out of `observations`."""
    if all(len(array) == steps for array in observations.values()):
        return None
    rows, finals = last + np.arange(1, len(last) + 1), {}
    for name, array in observations.items():
        if len(array) != steps + len(last):
            raise _disagree(place, name, len(array), steps)
        finals[name], observations[name] = array[rows], np.delete(array, rows, axis=0)
    return finals
