"""What a flat file says about the episodes, as arrays with a value for each row."""

import numpy as np

from privorl.errors import InputError
from privorl.formats.archives import Archive
from privorl.formats.assembly import Arrays, flags, one_each, read_flags, refuse_mixed_ids
from privorl.formats.grouping import check_ids


def read_marks(archive: Archive, roles: dict[str, str], steps: int) -> tuple[Arrays, str | None]:
    """The terminal and timeout flags, with any ids, starts or ends, and the name of the first of those."""
    place, marks, marker = archive.place, _read_flags(archive, roles, steps), None
    if name := roles.get("episode_ids"):
        marks["ids"], marker = read_ids(archive, name), name
        if "time" in roles:
            refuse_mixed_ids(roles["time"], archive.variants(roles["time"]))
            time = one_each(archive.read(roles["time"]), place, roles["time"])
            # A float called "t" is more likely a measurement.
            marks |= {"time": time} if time.dtype.kind in "iu" or roles["time"].lower() != "t" else {}
    for role in (role for role in ("splits", "starts", "ends", "lengths") if role in roles):
        name = roles[role]
        values = archive.read(name)
        if role == "lengths" and not values.ndim:
            values = np.full(steps // max(int(values), 1), values)
        values = one_each(values, place, name)
        if role == "starts" or (role == "ends" and len(values) == steps and values.max() <= 1):
            marks[role] = flags(values, place, name)
            # d3rlpy 1 copies the terminal flags when it is given no others, and they say nothing more.
            copied = role == "ends" and np.array_equal(marks[role], marks["terminals"])
            if not (marker or copied or marks[role].any()):
                raise InputError(f'{place}: "{name}" marks no episode. Fill it in, or leave it out.')
        elif not marker:
            marks |= _from_counts(values, role, marks["terminals"], steps, place, name)
        marker = marker or name
    if len(marks["terminals"]) != steps:
        raise InputError(f'{place}: "{roles["terminals"]}" needs one flag for each episode. Fix it.')
    return marks, marker


def read_ids(archive: Archive, name: str) -> np.ndarray:
    refuse_mixed_ids(name, archive.variants(name))
    return check_ids(
        one_each(np.atleast_1d(archive.read(name, text=True)), archive.place, name), archive.place, name
    )


def _from_counts(
    values: np.ndarray, role: str, terminals: np.ndarray, steps: int, place: str, name: str
) -> Arrays:
    """The marks that a list of lengths, of splits or of the rows after each end stands for."""
    stops = np.cumsum(values, dtype=float) if role == "lengths" else values.astype(float)
    stops = np.append(stops, steps) if role == "splits" else stops
    if stops[-1:].tolist() != [steps] or (np.diff(stops, prepend=0) < 1).any() or (stops % 1).any():
        raise InputError(f'{place}: "{name}" does not divide the {steps:,} steps into episodes. Fix it.')
    last = np.zeros(steps, bool)
    last[stops.astype(np.int64) - 1] = True
    if role == "ends":
        return {"ends": last}
    ids = np.cumsum(last) - last
    by_episode = role == "splits" and len(terminals) == len(stops)
    return {"ids": ids, "terminals": terminals[ids] & last if by_episode else terminals}


def _read_flags(archive: Archive, roles: dict[str, str], steps: int) -> Arrays:
    marks = read_flags(archive, roles, ("terminals", "masks", "timeouts", "dones", "valid"))
    timeouts, dones = marks.get("timeouts", np.zeros(steps, bool)), marks.get("dones")
    if dones is None:
        return {"terminals": np.zeros(steps, bool), "timeouts": timeouts} | marks
    # "Done" covers both ways of ending, so it stands for whichever the file does not name.
    terminals = marks.get("terminals", dones & ~timeouts)
    return marks | {"terminals": terminals, "timeouts": timeouts | (dones & ~terminals)}
