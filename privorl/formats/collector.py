"""Joins the arrays of a file that stores them in pieces."""

import math
from collections.abc import Mapping

import numpy as np

from privorl.data.limits import check_episode, check_size
from privorl.errors import InputError
from privorl.formats.archives import Variants
from privorl.formats.assembly import Arrays, Raw, one_each


class Stack:
    """Named arrays that grow piece by piece. A bytearray grows in place, where joining would copy."""

    def __init__(self) -> None:
        self.buffers: dict[str, bytearray] = {}
        self.types: dict[str, tuple[np.dtype, tuple[int, ...]]] = {}
        self.variants: dict[str, Variants] = {}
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
            self.variants.setdefault(name, {}).setdefault((array.dtype, array.shape[1:]), place)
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
            reading={
                "episodes": "as the format stores them",
                "final observations": "where an episode has one",
            },
            variants={role: getattr(self, role).variants for role in ("observations", "actions", "rewards")},
        )
