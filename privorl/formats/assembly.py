"""The last stage of every array reader: from the file's arrays to checked Episodes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.layout import Column, Layout
from privorl.data.limits import check_episode, check_size
from privorl.errors import InputError
from privorl.formats.coding import EXACT_64, Coding, Locate, check_finite
from privorl.formats.spaces import column_names

# The parts of an observation or an action by name, each with a row for every step.
Arrays = dict[str, np.ndarray]


@dataclass
class Raw:
    """A file's numbers. Assembly takes them over, so that no second copy stays in memory."""

    place: str
    observations: Arrays
    actions: Arrays
    rewards: np.ndarray
    lengths: np.ndarray
    terminated: np.ndarray
    has_final: np.ndarray
    # A file gives every step's next observation, or each episode's final one, or neither.
    following: Arrays | None = None
    finals: Arrays | None = None
    # The file's number for each episode. Messages name rows without it.
    ids: Sequence[int] | None = None
    notes: list[str] = field(default_factory=list)
    ambiguity: str | None = None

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


def flags(array: np.ndarray, place: str, name: str) -> np.ndarray:
    array = one_each(array, place, name)
    if array.dtype != bool and (wrong := np.flatnonzero((array != 0) & (array != 1))).size:
        raise InputError(f'{place}, row {wrong[0]}: "{name}" is {array[wrong[0]]}. A flag must be 0 or 1.')
    return array.astype(bool, copy=False)


def plain_layout(raw: Raw, discrete_actions: bool | None = None) -> Layout:
    """For a file that declares no spaces. Kinds follow from types and shapes, never from values."""
    observations: list[Column] = []
    for name, array in raw.observations.items():
        later = [arrays[name] for arrays in (raw.following, raw.finals) if arrays]
        # One whole number a step is a state's index. A vector of them holds counts.
        observations += _columns(raw, name, [array, *later], array.dtype.kind in "iu" and array.ndim == 1)
    actions: list[Column] = []
    for name, array in raw.actions.items():
        discrete = array.dtype.kind in "iu" if discrete_actions is None else discrete_actions
        actions += _columns(raw, name, [array], discrete)
    return Layout(observations=tuple(observations), actions=tuple(actions))


def _columns(raw: Raw, name: str, arrays: list[np.ndarray], discrete: bool) -> list[Column]:
    first = arrays[0]
    # A single label has one name, whether it is stored as (N,) or as (N, 1).
    names = column_names(name, () if discrete and first.size == len(first) else first.shape[1:])
    if first.dtype == bool:
        return [Column(name=n, kind="category", values=(False, True)) for n in names]
    if not discrete:
        return [Column(name=n, kind="number" if first.dtype.kind == "f" else "integer") for n in names]
    check_finite(first.reshape(len(first), -1), names, raw.locate)
    columns = []
    for i, each in enumerate(names):
        labels = np.unique(np.concatenate([np.unique(a.reshape(len(a), -1)[:, i]) for a in arrays]))
        if (wrong := labels[(labels % 1 != 0) | (np.abs(labels.astype(float)) >= EXACT_64)]).size:
            raise InputError(
                f'{raw.place}: "{each}" is discrete but holds {wrong[0]}. Use whole numbers below 2^53.'
            )
        values = tuple(labels.astype(np.int64).tolist())
        columns.append(Column(name=each, kind="category", values=values, declared=False))
    return columns


def assemble(raw: Raw, layout: Layout, format: str, scores: tuple[float, float] | None = None) -> Episodes:
    steps, last = len(raw.rewards), np.cumsum(raw.lengths) - 1
    if not layout.actions:
        raise InputError(f"{raw.place}: the actions have no values. Save at least one for each step.")
    if not raw.ambiguity:
        check_episode(raw.place, int(raw.lengths.max()))
    check_finite(raw.rewards[:, None], ["reward"], raw.locate)
    rewards = raw.rewards.astype(np.result_type(np.float32, raw.rewards.dtype), copy=False)
    actions = _take(Coding(layout.actions), raw.actions, steps, raw.locate)
    coding = Coding(layout.observations)
    observations = _take(coding, raw.observations, steps, raw.locate)

    def after(row: int) -> str:
        return f"{raw.locate(row)}, next observation"

    if raw.following is not None:
        following = _take(coding, raw.following, steps, after).astype(observations.dtype, copy=False)
    else:
        following = np.empty_like(observations)
        following[:-1] = observations[1:]
        if raw.finals is not None:
            following[last] = _take(coding, raw.finals, len(last), lambda episode: after(last[episode]))
    unknown = last[~raw.has_final]
    following[unknown] = observations[unknown]

    notes = list(raw.notes)
    if len(unknown):
        notes.append(f"The observation after the last action is unknown in {len(unknown):,} episode(s).")
    notes += _outside(observations, layout.observations, "observation")
    notes += _outside(actions, layout.actions, "action")
    return Episodes(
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
        reference_scores=scores,
    )


def _take(coding: Coding, arrays: Arrays, rows: int, locate: Locate) -> np.ndarray:
    matrix = coding.restore(list(arrays.values()), rows, locate)
    arrays.clear()
    return matrix


def _outside(matrix: np.ndarray, columns: Sequence[Column], name: str) -> list[str]:
    count = 0
    for i, column in enumerate(columns):
        if column.low is not None:
            count += int(np.count_nonzero(matrix[:, i] < column.low))
        if column.high is not None:
            count += int(np.count_nonzero(matrix[:, i] > column.high))
    note = f"{count:,} {name} value(s) lie outside the declared bounds. Synthetic data stays within them."
    return [note] if count else []


class Stack:
    """Named arrays that grow piece by piece. A bytearray grows in place, where joining would copy."""

    def __init__(self) -> None:
        self.buffers: dict[str, bytearray] = {}
        self.types: dict[str, tuple[np.dtype, tuple[int, ...]]] = {}
        self.rows = 0

    @property
    def width(self) -> int:
        return sum(math.prod(shape) for _, shape in self.types.values())

    def add(self, arrays: Mapping[str, np.ndarray], rows: int, place: str) -> None:
        if self.rows and arrays.keys() != self.buffers.keys():
            raise InputError(f"{place} has {list(arrays)}, unlike the episodes before it. Export it again.")
        for name, array in arrays.items():
            dtype, shape = self.types.setdefault(name, (array.dtype, array.shape[1:]))
            if len(array) != rows or array.size != rows * math.prod(shape):
                raise InputError(
                    f'{place}: "{name}" has shape {array.shape} where {(rows, *shape)} is expected. '
                    "The lengths and widths of its arrays must agree."
                )
            buffer = self.buffers.setdefault(name, bytearray())
            if array.dtype != dtype and (wider := np.result_type(dtype, array.dtype)) != dtype:
                buffer = self.buffers[name] = bytearray(np.frombuffer(buffer, dtype).astype(wider).data)
                dtype, self.types[name] = wider, (wider, shape)
            buffer += array.astype(dtype, copy=False).tobytes()
        self.rows += rows

    def take(self) -> Arrays:
        return {
            name: np.frombuffer(self.buffers.pop(name), dtype).reshape(self.rows, *shape)
            for name, (dtype, shape) in self.types.items()
        }


class Collector:
    """Gathers a file that stores each episode apart, with T or T + 1 observations for T actions."""

    def __init__(self, place: str) -> None:
        self.place = place
        self.observations, self.finals, self.actions, self.rewards = Stack(), Stack(), Stack(), Stack()
        self.episodes: list[tuple[int, int, bool, bool]] = []
        self.empty = 0

    def add(
        self, id: int, observations: Arrays, actions: Arrays, rewards: np.ndarray, terminated: bool
    ) -> None:
        place = f"{self.place}, episode {id}"
        steps = len(rewards := one_each(rewards, place, "rewards"))
        if not steps and not any(len(array) for array in actions.values()):
            self.empty += 1
            return
        check_episode(place, steps)
        self.actions.add(actions, steps, place)
        has_final = all(len(array) == steps + 1 for array in observations.values())
        self.observations.add({n: a[:-1] if has_final else a for n, a in observations.items()}, steps, place)
        self.finals.add({n: a[-1:] for n, a in observations.items()}, 1, place)
        self.rewards.add({"rewards": rewards}, steps, place)
        self.episodes.append((id, steps, terminated, has_final))
        check_size(self.place, self.rewards.rows, self.observations.width + self.actions.width)

    def finish(self) -> Raw:
        if not self.episodes:
            raise InputError(f"{self.place} has no steps. Use a data set with at least one.")
        ids, lengths, terminated, has_final = zip(*self.episodes, strict=True)
        return Raw(
            self.place,
            self.observations.take(),
            self.actions.take(),
            self.rewards.take()["rewards"],
            np.array(lengths),
            np.array(terminated),
            np.array(has_final),
            finals=self.finals.take(),
            ids=ids,
            notes=[f"{self.empty:,} episode(s) with no steps were left out."] if self.empty else [],
        )
