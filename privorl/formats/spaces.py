"""Gymnasium spaces, in Minari's JSON, as flat columns."""

import functools
import itertools
import json
import math
import operator
from collections.abc import Iterator, Sequence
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


def split(stored: np.ndarray, leaves: Sequence[Leaf]) -> list[np.ndarray]:
    """A stored matrix as one array for each leaf, in the leaf's shape and type."""
    arrays, start = [], 0
    for leaf in leaves:
        part = stored[:, start : start + leaf.width]
        part = part if leaf.dtype.kind == "f" else np.rint(part)
        arrays.append(np.ascontiguousarray(part, leaf.dtype).reshape(len(stored), *leaf.shape))
        start += leaf.width
    return arrays


def flatten(value: Any, leaves: Sequence[Leaf]) -> np.ndarray:
    """A space's value as one row. Gymnasium's own would turn a discrete value into a one-hot code."""
    parts = (functools.reduce(operator.getitem, leaf.path, value) for leaf in leaves)
    return np.concatenate([np.asarray(part, np.float64).ravel() for part in parts])


def unflatten(row: np.ndarray, leaves: Sequence[Leaf]) -> Any:
    arrays = zip(leaves, split(row[None], leaves), strict=True)
    return _nested(
        [(leaf.path, int(x[0]) if leaf.space["type"] == "Discrete" else x[0, ...]) for leaf, x in arrays]
    )


def _nested(parts: list[tuple[tuple[str | int, ...], Any]]) -> Any:
    """From each leaf's path and value, in order."""
    if not (path := parts[0][0]):
        return parts[0][1]
    groups = itertools.groupby(parts, lambda part: part[0][0])
    inner = {key: _nested([(path[1:], value) for path, value in group]) for key, group in groups}
    return inner if isinstance(path[0], str) else tuple(inner.values())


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
