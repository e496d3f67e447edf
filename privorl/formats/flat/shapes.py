"""Checks what a flat file's headers claim, before its arrays are read."""

import math

from privorl.data.limits import check_size
from privorl.errors import InputError
from privorl.formats.archives import Archive
from privorl.formats.assembly import count_values
from privorl.formats.keys import Keys


def count_steps(archive: Archive, keys: Keys) -> int:
    if name := keys.roles.get("rewards"):
        return count_values(archive.shape(name), archive.place, name)
    return sum(archive.shape(next(iter(keys.parts["actions"].values())))[:1])


def check_shapes(archive: Archive, keys: Keys) -> int:
    """The number of steps, once all that the headers claim agrees and is within the limits."""
    place, roles, steps = archive.place, keys.roles, count_steps(archive, keys)
    shapes = {
        role: {
            leaf: archive.shape(leaf, text=role in ("episode_ids", "person"))
            for leaf in keys.parts.get(role, {name: name}).values()
        }
        for role, name in roles.items()
    }
    if not steps:
        raise InputError(f"{place} has no steps. Use a data set with at least one.")
    widths = [math.prod(shape[1:]) for role in ("observations", "actions") for shape in shapes[role].values()]
    check_size(place, steps, sum(widths))
    # These are checked once the episodes are known, as is one observation more for each episode.
    later = ("lengths", "ends", "splits", "person", *["terminals"] * ("splits" in roles))
    for role in (role for role in shapes if role not in later):
        for name, shape in shapes[role].items():
            rows = math.prod(shape[:1])
            extra = role == "observations" and "next_observations" not in roles and steps < rows <= 2 * steps
            if not shape or (rows != steps and not extra):
                raise disagree(
                    place, name, rows, steps, "the rewards" if "rewards" in roles else "the actions"
                )
    return steps


def disagree(place: str, name: str, rows: int, steps: int, counted: str = "the actions") -> InputError:
    return InputError(
        f'{place}: "{name}" has {rows:,} rows and {counted} have {steps:,}. The lengths must agree, '
        "except that observations may have one more row for each episode. "
        "Fix it, or leave it out if it is not needed."
    )
