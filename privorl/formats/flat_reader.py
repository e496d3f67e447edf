"""Reads files with one row for each step: D4RL, d3rlpy 1, Stable-Baselines and their like."""

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.limits import check_size
from privorl.errors import InputError
from privorl.formats import record
from privorl.formats.archives import Archive
from privorl.formats.assembly import Arrays, Raw, assemble, flags, one_each, plain_layout
from privorl.formats.boundaries import Reading, Signals, apply_rule, decide
from privorl.formats.coding import BLOCK

# The usual names of each role. The first that a file has is used.
KEYS = {
    "observations": ("observations", "observation", "obs", "states", "state"),
    "actions": ("actions", "action", "acts", "act"),
    "rewards": ("rewards", "reward", "rews", "rew"),
    "following": (
        "next_observations",
        "next_observation",
        "next_obs",
        "obs_next",
        "next_states",
        "next_state",
    ),
    "terminals": ("terminals", "terminal", "terminations", "terminated", "terminateds", "is_terminal"),
    "dones": ("dones", "done"),
    "timeouts": ("timeouts", "timeout", "truncations", "truncated", "truncateds"),
    "ids": ("episode_ids", "episode_id", "episode_index", "episode", "traj_ids", "traj_id", "trajectory_id"),
    "starts": ("episode_starts", "episode_start", "is_first"),
    "ends": ("episode_terminals", "episode_ends", "is_last"),
    "lengths": ("episode_lengths", "traj_lengths", "lengths"),
}
_ABOUT = (record.KEY, *record.SCORE_KEYS, "version", "discrete_action")


def read_flat(archive: Archive, format: str, ends: str | None = None) -> Episodes:
    place, present = archive.place, archive.names()
    keys = _find_keys(present, place)
    stored = record.read_record(archive.attribute(record.KEY), place)
    steps = _check_headers(archive, keys)

    def parts(role: str, root: str) -> Arrays:
        names = archive.leaves(keys[role])
        return {root + name[len(keys[role]) :].replace("/", "."): archive.read(name) for name in names}

    observations, actions = parts("observations", "observation"), parts("actions", "action")
    following = parts("following", "observation") if "following" in keys else None
    if following is not None and _sizes(following) != _sizes(observations):
        raise InputError(f'{place}: "{keys["following"]}" and "{keys["observations"]}" must have one shape.')
    rewards = one_each(archive.read(keys["rewards"]), place, keys["rewards"])
    terminals, timeouts = _read_flags(archive, keys, steps)
    follows = None if following is None or stored else _follows(observations, following, steps)
    signals = Signals(terminals, timeouts, follows)

    order, reading = _read_marks(archive, keys, terminals)
    notes = []
    if stored:
        reading = apply_rule("flags", signals, place)
    if reading is None:
        reading = apply_rule(ends, signals, place) if ends else decide(signals, place)
        if not terminals[-1] and not timeouts[-1]:
            notes.append("The last row has no end flag, so its episode counts as truncated.")
    elif ends:
        notes.append("--ends was not used, because the file marks its episodes.")
    if order is not None:
        for arrays in (observations, actions, following or {}):
            for name in arrays:
                if len(arrays[name]) != steps:
                    raise InputError(
                        f"{place}: episodes are interleaved, so each step needs one observation."
                    )
                arrays[name] = arrays[name][order]
        rewards, terminals, follows = rewards[order], terminals[order], None

    last = np.flatnonzero(reading.last)
    notes.append(reading.note)
    if inside := np.count_nonzero(terminals & ~reading.last):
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
    raw.notes, raw.ambiguity = notes, reading.doubt
    scores = record.reference_scores(*map(archive.attribute, record.SCORE_KEYS))
    if stored:
        return stored.apply(assemble(raw, stored.layout, format, scores), place, len(last))
    discrete = bool(archive.read("discrete_action")) if "discrete_action" in present else None
    return assemble(raw, plain_layout(raw, discrete), format if discrete is None else "d3rlpy-1", scores)


def _find_keys(present: list[str], place: str) -> dict[str, str]:
    spelled = {name.lower(): name for name in present}
    keys = {
        role: found[0]
        for role, names in KEYS.items()
        if (found := [spelled[n] for n in names if n in spelled])
    }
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
    headers = {
        role: {leaf: archive.header(leaf) for leaf in archive.leaves(key)} for role, key in keys.items()
    }
    rewards = archive.header(keys["rewards"])
    if rewards.width != 1 or not rewards.shape:
        raise InputError(
            f'{archive.place}: "{keys["rewards"]}" has shape {rewards.shape}. '
            "Save one value for each step, episode after episode."
        )
    steps = rewards.rows
    if not steps:
        raise InputError(f"{archive.place} has no steps. Use a data set with at least one.")
    check_size(
        archive.place, steps, sum(h.width for r in ("observations", "actions") for h in headers[r].values())
    )
    for role in (role for role in headers if role not in ("lengths", "ends")):
        for name, header in headers[role].items():
            # One observation more for each episode is checked once the episodes are known.
            extra = role == "observations" and "following" not in keys and steps < header.rows <= 2 * steps
            if not header.shape or (header.rows != steps and not extra):
                raise _disagree(archive.place, name, header.rows, steps)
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
            if (
                not len(stops)
                or stops[-1] != steps
                or (np.diff(stops, prepend=0) < 1).any()
                or (stops % 1).any()
            ):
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
