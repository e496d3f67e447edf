"""The last stage of every array reader: from the file's arrays to checked Episodes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.layout import Column, Layout
from privorl.data.limits import check_episode, check_values
from privorl.data.options import Options
from privorl.errors import InputError
from privorl.formats.archives import Archive, Variants
from privorl.formats.coding import Coding, Locate
from privorl.formats.grouping import with_people

# The parts of an observation or an action by name, each with a row for every step.
Arrays = dict[str, np.ndarray]
RESAVE = "Save all of it with one type and shape."


@dataclass
class Raw:
    """A file's numbers. Assembly takes them over, so that no second copy stays in memory."""

    place: str
    observations: Arrays
    actions: Arrays
    # None where the data has no rewards.
    rewards: np.ndarray | None
    lengths: np.ndarray
    terminated: np.ndarray
    has_final: np.ndarray
    # A file gives every step's next observation, or each episode's final one, or neither.
    following: Arrays | None = None
    finals: Arrays | None = None
    # The file's number or name for each episode. Messages name rows without it.
    ids: Sequence[int | str] | None = None
    # Each episode's person. Episodes are sorted by them, unless they are `in_order` already.
    people: np.ndarray | None = None
    in_order: bool = False
    # These six become the fields of Episodes with the same meaning.
    unread_ids: dict[str, frozenset[str]] = field(default_factory=dict)
    used_options: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    ambiguity: str | None = None
    scores: tuple[float, float] | None = None
    reading: dict[str, str] = field(default_factory=dict)
    # By role and name, for arrays that were joined from pieces.
    variants: dict[str, dict[str, Variants]] = field(default_factory=dict)
    # The float type of each role that a declared space fixes.
    floats: dict[str, np.dtype] = field(default_factory=dict)

    def locate(self, row: int) -> str:
        if self.ids is None:
            return f"{self.place}, row {row}"
        episode = int(np.searchsorted(np.cumsum(self.lengths), row, side="right"))
        return f"{self.place}, episode {self.ids[episode]}, step {row - self.lengths[:episode].sum()}"


def count_values(shape: tuple[int, ...], place: str, name: str) -> int:
    """Shapes (N,) and (N, 1) are the same thing."""
    if not shape or math.prod(shape) != shape[0]:
        raise InputError(
            f'{place}: "{name}" has shape {shape}. Save one value for each step, episode after episode.'
        )
    return shape[0]


def one_each(array: np.ndarray, place: str, name: str) -> np.ndarray:
    return array.reshape(count_values(array.shape, place, name))


def read_flags(archive: Archive, roles: Mapping[str, str], wanted: Sequence[str]) -> Arrays:
    """The flags of those of the `wanted` roles that the data has. A mask's zeros count as terminal flags."""
    found, place = {}, archive.place
    for role in (role for role in wanted if role in roles):
        name = roles[role]
        array = one_each(np.atleast_1d(archive.read(name)), place, name)
        found[role] = array == 0 if role == "masks" else flags(array, place, name)
    if (masked := found.get("masks")) is not None and (masked != found.setdefault("terminals", masked)).any():
        raise InputError(
            f'{place}: "{roles["terminals"]}" and the zeros of "{roles["masks"]}" mark different ends. '
            f"Pass --names dones={roles['terminals']} if that marks every kind of end, or --names "
            f"unread={roles['masks']}."
        )
    return found


def flags(array: np.ndarray, place: str, name: str) -> np.ndarray:
    if array.dtype != bool and (wrong := np.flatnonzero((array != 0) & (array != 1))).size:
        raise InputError(f'{place}, row {wrong[0]}: "{name}" is {array[wrong[0]]}. A flag must be 0 or 1.')
    return array.astype(bool, copy=False)


def assemble(
    raw: Raw,
    layout: Layout,
    format: str,
    options: Options,
    ours: Callable[[Episodes], Episodes] | None = None,
) -> Episodes:
    """`ours` applies the record of a file that privorl wrote. Such a file opens whatever its values."""
    steps, last = int(raw.lengths.sum()), np.cumsum(raw.lengths) - 1
    notes, reading = list(raw.notes), {"format": format, **raw.reading}
    if raw.rewards is None:
        layout = layout.model_copy(update={"reward": Column(name="reward", low=0, high=0)})
        raw.rewards, reading["rewards"] = np.zeros(steps, np.float32), "none, so zero"
        notes.append("There are no rewards, so they are zero.")
    if not layout.actions and not layout.table:
        raise InputError(f"{raw.place}: the actions have no values. Save at least one for each step.")
    if not raw.ambiguity:
        check_episode(raw.place, int(raw.lengths.max()))

    def take(columns: Sequence[Column], arrays: Arrays, rows: int, locate: Locate, floats: Any) -> np.ndarray:
        matrix = Coding(columns).restore(list(arrays.values()), rows, locate)
        arrays.clear()
        if not ours:
            check_values(matrix, [column.name for column in columns], locate)
        return matrix.astype(floats or matrix.dtype, copy=False)

    def first(role: str, columns: Sequence[Column], arrays: Arrays) -> np.ndarray:
        return take(columns, arrays, steps, raw.locate, _floats(raw, role, columns, arrays, options))

    def after(row: int) -> str:
        return f"{raw.locate(row)}, next observation"

    rewards = first("rewards", [Column(name="reward")], {"rewards": raw.rewards})[:, 0]
    actions = first("actions", layout.actions, raw.actions)
    observations = first("observations", layout.observations, raw.observations)
    if raw.following is not None:
        following = take(layout.observations, raw.following, steps, after, observations.dtype)
    else:
        following = np.empty_like(observations)
        following[:-1] = observations[1:]
        if raw.finals is not None:
            following[last] = take(layout.observations, raw.finals, len(last), lambda i: after(last[i]), None)
    unknown = last[~raw.has_final]
    following[unknown] = observations[unknown]

    if len(unknown):
        notes.append(f"The observation after the last action is unknown in {len(unknown):,} episode(s).")
    notes += _outside(observations, layout.observations, "observation")
    notes += _outside(actions, layout.actions, "action")
    if options.precision:
        reading["precision"] = f"{options.precision} bits, by --precision"
    episodes = Episodes(
        layout,
        observations,
        actions,
        rewards,
        following,
        raw.lengths.astype(np.int64, copy=False),
        raw.terminated,
        raw.has_final,
        format=format,
        notes=tuple(notes),
        ambiguity=raw.ambiguity,
        reference_scores=raw.scores,
        reading=reading,
        unread_ids=raw.unread_ids,
        used_options=frozenset({"precision", *raw.used_options}),
    )
    episodes = ours(episodes) if ours else episodes
    return episodes if raw.people is None else with_people(episodes, raw.people, raw.in_order)


def _floats(raw: Raw, role: str, columns: Sequence[Column], arrays: Arrays, options: Options) -> Any:
    """A role's float type, or None for the stored one. One wider piece must not widen all the others."""
    if options.precision:
        return np.dtype(f"float{options.precision}")
    if all(column.kind == "category" for column in columns):
        return None
    if role in raw.floats:
        return raw.floats[role]
    for name, variants in raw.variants.get(role, {}).items():
        if len({np.result_type(np.float32, dtype) for dtype, _ in (*variants, (arrays[name].dtype, ()))}) > 1:
            raise unlike(name, variants, "Pass --precision 32 or --precision 64.")
    return None


def refuse_mixed_ids(name: str, variants: Variants) -> None:
    """One float or word would change the type of every id or time, and so could join or reorder them."""
    if len({dtype.kind for dtype, _ in variants}) > 1:
        raise unlike(name, variants, RESAVE)


def unlike(name: str, variants: Variants, remedy: str) -> InputError:
    kinds = [f"{dtype} in rows of shape {shape} ({place})" for (dtype, shape), place in variants.items()]
    return InputError(f'"{name}" is stored in more than one way: {" and ".join(kinds[:4])}. {remedy}')


def _outside(matrix: np.ndarray, columns: Sequence[Column], name: str) -> list[str]:
    count = 0
    for i, column in enumerate(columns):
        if column.low is not None:
            count += int(np.count_nonzero(matrix[:, i] < column.low))
        if column.high is not None:
            count += int(np.count_nonzero(matrix[:, i] > column.high))
    note = f"{count:,} {name} value(s) lie outside the declared bounds. Synthetic data stays within them."
    return [note] if count else []
