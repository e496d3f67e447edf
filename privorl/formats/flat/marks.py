"""What a flat file says about the episodes, as arrays with a value for each row."""

import numpy as np

from privorl.errors import InputError
from privorl.formats.archives import Archive
from privorl.formats.assembly import Arrays, flags, one_each
from privorl.formats.grouping import check_ids


def read_marks(archive: Archive, keys: dict[str, str], steps: int) -> tuple[Arrays, str | None]:
    """The terminal and timeout flags, with any ids, starts or ends, and the file's name for those."""
    place, marks = archive.place, _read_flags(archive, keys, steps)
    for role in (role for role in ("ids", "splits", "starts", "ends", "lengths") if role in keys):
        name = keys[role]
        values = one_each(archive.read(name, text=role == "ids"), place, name)
        if role == "ids":
            time = {"time": archive.read(keys["time"]).ravel()} if "time" in keys else {}
            return marks | time | {"ids": check_ids(values, place, name)}, name
        if role == "starts" or (role == "ends" and len(values) == steps and values.max() <= 1):
            marked = flags(values, place, name)
            # d3rlpy 1 copies the terminal flags when it is given no others, and they say nothing more.
            copied = role == "ends" and np.array_equal(marked, marks["terminals"])
            if not copied and not marked.any():
                raise InputError(f'{place}: "{name}" marks no episode. Fill it in, or leave it out.')
            return marks | {role: marked}, name

        stops = np.cumsum(values, dtype=float) if role == "lengths" else values.astype(float)
        stops = np.append(stops, steps) if role == "splits" else stops
        lengths = np.diff(stops, prepend=0)
        if stops[-1:].tolist() != [steps] or (lengths < 1).any() or (stops % 1).any():
            raise InputError(f'{place}: "{name}" does not divide the {steps:,} steps into episodes. Fix it.')
        last = np.zeros(steps, bool)
        last[stops.astype(np.int64) - 1] = True
        if role == "ends":
            return marks | {"ends": last}, name
        ids = np.cumsum(last) - last
        if role == "splits" and len(marks["terminals"]) == len(stops):
            marks["terminals"] = marks["terminals"][ids] & last
        if len(marks["terminals"]) != steps:
            raise InputError(f'{place}: "{keys["terminals"]}" needs one flag for each episode. Fix it.')
        return marks | {"ids": ids}, name
    return marks, None


def _read_flags(archive: Archive, keys: dict[str, str], steps: int) -> Arrays:
    terminals, dones, timeouts = (
        flags(archive.read(keys[role]), archive.place, keys[role]) if role in keys else np.zeros(steps, bool)
        for role in ("terminals", "dones", "timeouts")
    )
    if "discounts" in keys:
        # In dm_env's way, only a true end has a discount of zero.
        terminals = archive.read(keys["discounts"]).ravel() == 0
    elif "terminals" not in keys:
        terminals = dones & ~timeouts
    # "Done" covers both ways of ending, so it stands for whichever the file does not name.
    return {
        "terminals": terminals,
        "timeouts": timeouts | (dones & ~terminals) if "dones" in keys else timeouts,
    }
