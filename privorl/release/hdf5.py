"""Opens a release's HDF5 arrays, and refuses anything beside or behind them.

A release of episodes has tens of thousands of small arrays. They take most of verify's time even by h5py's
low-level calls, and longer still by its objects.
"""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5i, h5l, h5s, h5t

from privorl.formats.archives import bound_cache

# The shape of one row of each array, by its path.
Shapes = dict[str, tuple[int, ...]]


class StoredType(NamedTuple):
    in_file: h5t.TypeID
    dtype: np.dtype
    in_memory: h5t.TypeID


class Array(NamedTuple):
    id: h5d.DatasetID
    shape: tuple[int, ...]
    type: StoredType

    def read(self) -> np.ndarray:
        values = np.empty(self.shape, self.type.dtype)
        self.id.read(h5s.ALL, h5s.ALL, values, self.type.in_memory)
        return values


@contextlib.contextmanager
def open_file(path: Path, attributes: set[str]) -> Iterator[h5py.File]:
    with h5py.File(path, "r") as file:
        if set(file.attrs) != attributes or file.userblock_size:
            raise ValueError(f"{path.name} has other attributes than those of the format, or a user block")
        bound_cache(file)
        yield file


class Contents:
    """What a group must hold: arrays of these shapes, and nothing else. One serves many groups."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = {name: shape for name, shape in shapes.items() if "/" not in name}
        inner: dict[str, Shapes] = {}
        for path in shapes.keys() - self.shapes.keys():
            name, _, rest = path.partition("/")
            inner.setdefault(name, {})[rest] = shapes[path]
        self.groups = {name: Contents(each) for name, each in inner.items()}
        self.links = {name.encode(): h5l.TYPE_HARD for name in (*self.shapes, *self.groups)}
        # Each array's type in the last group. Turning a type into NumPy's is slow, and comparing two is not.
        self._types: dict[str, StoredType] = {}

    def arrays(self, group: h5g.GroupID) -> dict[str, Array]:
        self._check_links(group)
        arrays = {name: self._array(group, name) for name in self.shapes}
        for name, contents in self.groups.items():
            inner = open_group(group, name)
            _refuse_attributes(inner)
            arrays |= {f"{name}/{path}": array for path, array in contents.arrays(inner).items()}
        return arrays

    def _check_links(self, group: h5g.GroupID) -> None:
        found: dict[bytes, int] = {}
        group.links.iterate(lambda name, info: found.update({name: info.type}), info=True)
        if found == self.links:
            return
        if missing := self.links.items() - found.items():
            raise ValueError(f"{min(missing)[0].decode()} is missing, or is a link")
        extra = min(found.keys() - self.links.keys()).decode(errors="replace")
        raise ValueError(f"{extra} in {_path(group)} has no place in a release")

    def _array(self, group: h5g.GroupID, name: str) -> Array:
        node = h5d.open(group, name.encode())
        _refuse_attributes(node)
        in_file, shape, known = node.get_type(), node.shape, self._types.get(name)
        if known is None or not in_file.equal(known.in_file):
            known = self._types[name] = StoredType(in_file, node.dtype, h5t.py_create(node.dtype))
        if known.dtype.kind not in "fiub" or not shape:
            raise ValueError(f"{_path(node)} is not an array of numbers")
        if shape[1:] != self.shapes[name]:
            raise ValueError(f"{_path(node)} has rows of shape {shape[1:]}, and not {self.shapes[name]}")
        properties = node.get_create_plist()
        elsewhere = properties.get_layout() == h5d.VIRTUAL or properties.get_external_count()
        # This also keeps a small file from taking hours to read.
        if elsewhere or node.get_storage_size() < math.prod(shape) * known.dtype.itemsize:
            raise ValueError(f"{_path(node)} is compressed, or is stored in another file or not at all")
        return Array(node, shape, known)


def open_group(parent: Any, name: str) -> h5g.GroupID:
    key = name.encode()
    if not parent.links.exists(key) or parent.links.get_info(key).type != h5l.TYPE_HARD:
        raise ValueError(f"{name} is missing, or is a link")
    return h5g.open(parent, key)


def has_attributes(group: h5g.GroupID, expected: dict[str, int]) -> bool:
    """Whether it has just these, each as a single number of that value."""
    if h5a.get_num_attrs(group) != len(expected):
        return False
    found = np.empty((), np.float64)
    for name, value in expected.items():
        if not h5a.exists(group, name.encode()) or (attribute := h5a.open(group, name.encode())).shape != ():
            return False
        attribute.read(found, h5t.NATIVE_DOUBLE)
        if found.item() != value:
            return False
    return True


def _refuse_attributes(node: Any) -> None:
    if h5a.get_num_attrs(node):
        raise ValueError(f"{_path(node)} has attributes")


def _path(node: Any) -> str:
    return str(h5i.get_name(node).decode(errors="replace"))
