"""For data in which a row holds the action or the reward that led to its observation."""

from collections.abc import Iterable

import numpy as np

from privorl.data.options import Options
from privorl.errors import InputError
from privorl.formats.assembly import Raw
from privorl.formats.keys import Keys, listed

_CHOICES = (
    "Pass --shifted actions,rewards if a row holds those that led to its observation (Dreamer 1 and 2, "
    "ExORL); --shifted rewards if that holds only for rewards (Dreamer 3); --shifted terminals if an "
    "episode's last row is only its final observation (RLDS); or --shifted none if every row is a step."
)


def apply_keys(raw: Raw, keys: Keys, unread: Iterable[str], options: Options) -> None:
    """The last step of every reader that finds its arrays by name."""
    raw.reading |= keys.reading
    if names := listed(unread):
        raw.notes.append(f"Not read: {names}.")
    if not keys.convention.fixed:
        raw.used_options |= {"names", "shifted"}
        _unshift(raw, keys, options)


def _unshift(raw: Raw, keys: Keys, options: Options) -> None:
    """Takes the shifted roles from the next row, and each episode's last row as its final observation."""
    has_finals = raw.following is not None or raw.has_final.all()
    if not options.shifted:
        if has_finals:
            return
        _check_first_rows(raw, keys)
    if not keys.shifted:
        return
    if has_finals or raw.has_final.any():
        raise InputError(
            f"{raw.place} has next or final observations, so it is not shifted. Pass --shifted none."
        )
    last, whole = np.cumsum(raw.lengths) - 1, raw.lengths > 1
    if not whole.any():
        raise InputError(f"{raw.place} has no steps: where rows are shifted, one takes two. Check --shifted.")

    def steps(role: str, array: np.ndarray) -> np.ndarray:
        return np.delete(array, last + 1 - raw.lengths if role in keys.shifted else last, axis=0)

    raw.finals = {name: array[last[whole]] for name, array in raw.observations.items()}
    for role, arrays in ("observations", raw.observations), ("actions", raw.actions):
        arrays.update((name, steps(role, array)) for name, array in arrays.items())
    raw.rewards = None if raw.rewards is None else steps("rewards", raw.rewards)
    raw.lengths, raw.terminated, raw.has_final = raw.lengths[whole] - 1, raw.terminated[whole], whole[whole]
    raw.people = None if raw.people is None else raw.people[whole]
    raw.ids = [i if raw.ids is None else raw.ids[i] for i in np.flatnonzero(whole).tolist()]
    raw.reading["final observations"] = "each episode's last row"
    raw.reading["shifted"] = ", ".join(keys.shifted) + (", by --shifted" if options.shifted else "")


def _check_first_rows(raw: Raw, keys: Keys) -> None:
    """Tools share these names and shift differently. Where actions are shifted, a first row has zeros."""
    expected = "actions" in keys.shifted
    if not expected and not keys.roles.keys() & {"starts", "masks"}:
        return
    blank = ~np.any([array.reshape(len(array), -1).any(1) for array in raw.actions.values()], 0)
    first = np.cumsum(raw.lengths) - raw.lengths
    only_first = blank[first].all() and np.count_nonzero(blank) == len(first)
    if expected and not blank[first].all():
        raise InputError(
            f"{raw.place} has Dreamer's names, but its episodes start with an action. {_CHOICES}"
        )
    if expected and only_first:
        # Every episode has one such row, so none was split or joined.
        raw.ambiguity = None
    elif only_first and not keys.shifted and any(array.dtype.kind == "f" for array in raw.actions.values()):
        raise InputError(f"{raw.place}: each episode starts with an action of zeros. {_CHOICES}")
