"""Gymnasium spaces, in Minari's JSON, as flat columns."""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from privorl.data.layout import Column
from privorl.data.limits import MAX_CHOICES, MAX_WIDTH, check_size
from privorl.errors import InputError

# Environments write the largest float where they mean no bound.
UNBOUNDED = 1e30


class Leaf(NamedTuple):
    """One array of a space. Its path holds a Dict's keys and a Tuple's positions."""

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    space: dict[str, Any]

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    def name(self, root: str) -> str:
        return ".".join([root, *map(str, self.path)])


def is_image(shape: tuple[int, ...], dtype: np.dtype, declared: bool = True) -> bool:
    """As in Minari, a grid with a side below 32 is none. With no space to go by, colours count from 8."""
    sides = sorted(n for n in shape if n > 1)
    if len(sides) < 2:
        return False
    colours = not declared and dtype == np.uint8 and len(sides) == 3 and sides[0] == 3
    large = sides[-2] >= (8 if colours else 32)
    return math.prod(shape) > MAX_WIDTH or (large and (dtype == np.uint8 or len(sides) > 2))


def refuse_image(place: str, shape: tuple[int, ...], dtype: np.dtype, declared: bool = True) -> None:
    if is_image(shape, dtype, declared):
        raise InputError(
            f"{place} holds images of shape {shape}, and privorl models only vectors. "
            "Replace them with features, or leave them out. If it is a grid of cells, flatten it."
        )


def leaves(space: str, place: str, root: str) -> list[Leaf]:
    """A space's arrays, in the order of `gymnasium.spaces.flatten`."""
    found = list(_walk(json.loads(space), (), place, root))
    check_size(place, 0, sum(leaf.width for leaf in found))
    return found


def _walk(space: dict[str, Any], path: tuple[str | int, ...], place: str, root: str) -> Iterator[Leaf]:
    kind = space["type"]
    if kind in ("Dict", "Tuple"):
        parts = space["subspaces"]
        for key in sorted(parts) if kind == "Dict" else range(len(parts)):
            yield from _walk(parts[key], (*path, key), place, root)
        return
    named = f'{place}, "{".".join([root, *map(str, path)])}"'
    if kind == "Box":
        shape, dtype = tuple(space["shape"]), np.dtype(space["dtype"])
        refuse_image(named, shape, dtype)
    elif kind == "Discrete":
        shape, dtype = (), np.dtype(np.int64)
    elif kind == "MultiDiscrete":
        shape, dtype = np.shape(space["nvec"]), np.dtype(space.get("dtype", "int64"))
    elif kind == "MultiBinary":
        shape, dtype = tuple(np.atleast_1d(space["n"]).tolist()), np.dtype(np.int8)
    else:
        raise InputError(
            f"{named} is a {kind} space, and privorl models no text or other data without a fixed shape. "
            "Replace it with numbers, or leave it out."
        )
    yield Leaf(path, shape, dtype, space)


def column_names(name: str, shape: tuple[int, ...]) -> list[str]:
    return [f"{name}[{i}]" for i in range(math.prod(shape))] if shape else [name]


def declared_columns(found: list[Leaf], place: str, root: str) -> tuple[Column, ...]:
    columns: list[Column] = []
    choices = 0
    for leaf in found:
        names = column_names(leaf.name(root), leaf.shape)
        if leaf.space["type"] == "Box" and leaf.dtype.kind != "b":
            kind: Any = "number" if leaf.dtype.kind == "f" else "integer"
            for name, low, high in zip(names, _each(leaf, "low"), _each(leaf, "high"), strict=True):
                columns.append(Column(name=name, kind=kind, low=_bound(low, leaf), high=_bound(high, leaf)))
            continue
        key = {"Discrete": "n", "MultiDiscrete": "nvec"}.get(leaf.space["type"])
        counts = _each(leaf, key) if key else [2] * leaf.width
        choices += sum(map(abs, counts))
        if choices > MAX_CHOICES:
            raise InputError(
                f'{place}, "{leaf.name(root)}": the space has over {MAX_CHOICES:,} choices. '
                "Group them, or describe each by features."
            )
        for name, start, count in zip(names, _each(leaf, "start"), counts, strict=True):
            columns.append(Column(name=name, kind="category", values=tuple(range(start, start + count))))
    return tuple(columns)


def _each(leaf: Leaf, key: str) -> list[Any]:
    return np.broadcast_to(leaf.space.get(key, 0), leaf.shape).ravel().tolist()


def _bound(value: float, leaf: Leaf) -> float | None:
    # Gymnasium stores an integer Box's infinite bound as nearly the largest number of its type.
    wide = leaf.dtype.kind in "iu" and leaf.dtype.itemsize >= 4
    return value if abs(value) < (np.iinfo(leaf.dtype).max - 2 if wide else UNBOUNDED) else None
