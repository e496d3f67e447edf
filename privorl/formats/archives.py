"""Named arrays in HDF5 and NPZ files, or in memory. A header is checked before its array is read."""

import contextlib
import math
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5s

from privorl.data.limits import check_size, check_unpacked
from privorl.errors import InputError, PrivorlError
from privorl.formats.spaces import refuse_image

# Deflate cannot shrink anything by more than 1,032 times.
MAX_COMPRESSION = 1100
# Stands for an array that cannot be opened.
UNREADABLE = np.zeros(1, "V1")
Shape = tuple[int, ...]
# Each type and row shape in which the pieces of one array are stored, with the first piece that has it.
Variants = dict[tuple[np.dtype, Shape], str]


def _bytes(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def as_utf8(name: str) -> str:
    """A name that is not UTF-8, made fit for a column."""
    return _bytes(name).decode(errors="backslashreplace")


@contextlib.contextmanager
def reading(place: str | Path) -> Iterator[None]:
    """Turns the many ways in which libraries fail on a damaged file into one message."""
    try:
        yield
    except (PrivorlError, MemoryError):
        raise
    except PermissionError as error:
        raise InputError(f"{place} cannot be read: permission denied. Check its permissions.") from error
    except Exception as error:
        raise InputError(
            f"{place} cannot be read, and may be cut off or damaged ({type(error).__name__}: {error}). "
            "Copy or export it again."
        ) from error


class Room:
    """Adds up the bytes that files' arrays claim, so that small files cannot exhaust the memory."""

    def __init__(self, place: str, paths: Sequence[Path]) -> None:
        self.place, self.packed, self.unpacked = place, sum(path.stat().st_size for path in paths), 0

    def add(self, size: int) -> None:
        check_unpacked(self.place, self.unpacked + size, self.packed)
        self.unpacked += size


class Archive(ABC):
    """Arrays under names such as "observations/position"."""

    names: list[str]

    def __init__(self, place: str, room: Room | None = None) -> None:
        self.place, self.room, self._counted = place, room, set[str]()

    @abstractmethod
    def header(self, name: str) -> tuple[Shape, np.dtype]:
        """What the file claims, unchecked."""

    @abstractmethod
    def _read(self, name: str) -> np.ndarray: ...

    @abstractmethod
    def attribute(self, name: str) -> Any:
        """A text, a number or a list about the whole file, or None."""

    def variants(self, name: str) -> Variants:
        """The types of the rows, where each can have its own."""
        return {}

    def is_gapped(self, name: str) -> bool:
        """Whether only some steps have it, so that a single unit may be why it is there."""
        return False

    def is_ragged(self, name: str) -> bool:
        return self.header(name) == ((), np.dtype(object))

    def is_list(self, name: str) -> bool:
        """Whether the array has rows, with a single value in each."""
        shape = self.header(name)[0]
        return bool(shape) and math.prod(shape[1:]) == 1

    def parts(self, leaves: Mapping[str, str], declared: bool = False) -> dict[str, np.ndarray]:
        """The arrays of an observation or an action, by label. `declared` is for data with spaces."""
        for leaf in leaves.values():
            shape, dtype = self.header(leaf)
            if not shape:
                raise InputError(
                    f'{self.place}: "{leaf}" is not an array of numbers, or its rows differ in length.'
                )
            refuse_image(f'{self.place}, "{leaf}"', shape[1:], dtype, declared)
        return {label: self.read(leaf) for label, leaf in leaves.items()}

    def read(self, name: str, text: bool = False, stacked: bool = False) -> np.ndarray:
        """With `text`, it may also hold words, as ids do. With `stacked`, its first axis counts episodes."""
        self.shape(name, text, stacked)
        return self._read(name)

    def shape(self, name: str, text: bool = False, stacked: bool = False) -> Shape:
        (shape, dtype), place, rows = self.header(name), f'{self.place}, "{name}"', 1 + stacked
        if dtype.kind not in ("biufSUO" if text else "biuf"):
            raise InputError(
                f"{place} holds text, objects or rows that differ in length, and is not an array of numbers. "
                "Save it as one, or leave it out."
            )
        refuse_image(place, shape[rows:], dtype)
        check_size(place, math.prod(shape[:rows]), math.prod(shape[rows:]))
        if self.room and name not in self._counted:
            if (size := math.prod(shape) * dtype.itemsize) > MAX_COMPRESSION * self.room.packed:
                raise InputError(
                    f"{place} claims the shape {shape}, more than the file can hold. Export it again."
                )
            self.room.add(size)
            self._counted.add(name)
        return shape


class Hdf5Archive(Archive):
    """A file or one of its groups. h5py's low level is several times faster for many short episodes.

    Links are refused, since they could bring another of the owner's files into a release.
    """

    def __init__(self, root: h5g.GroupID, place: str, room: Room | None) -> None:
        super().__init__(place, room)
        self.root, self._name = root, ""

    @cached_property
    def names(self) -> list[str]:  # type: ignore[override]
        """The arrays, and then the attributes, whose names start with "@"."""
        links: list[tuple[bytes, int]] = []
        attributes: list[bytes] = []
        self.root.links.visit(lambda name, info: links.append((name, info.type)), info=True)
        h5a.iterate(self.root, lambda name: attributes.append(b"@" + name))
        arrays = [name for name, kind in links if kind != h5l.TYPE_HARD or not self._is_group(name)]
        return [_text(name) for name in (*sorted(arrays, key=lambda name: name.split(b"/")), *attributes)]

    def has(self, name: str) -> bool:
        parts = _bytes(name).split(b"/")
        for depth in range(1, len(parts) + 1):
            path = b"/".join(parts[:depth])
            if not self.root.links.exists(path):
                return False
            if self.root.links.get_info(path).type != h5l.TYPE_HARD:
                raise self._elsewhere(name)
        return True

    def _is_group(self, name: bytes) -> bool:
        return h5g.get_objinfo(self.root, name).type == h5g.GROUP

    def groups(self, parent: str = "") -> list[str]:
        """The groups and the links that lie directly in `parent`."""
        if parent and not (self.has(parent) and self._is_group(_bytes(parent))):
            return []
        prefix, links = _bytes(parent and f"{parent}/"), self.root.links
        names = (prefix + name for name in h5g.open(self.root, prefix or b"."))
        return [_text(n) for n in names if links.get_info(n).type != h5l.TYPE_HARD or self._is_group(n)]

    def group(self, name: str, called: str = "") -> "Hdf5Archive":
        root = h5g.open(self.root, self._existing(name))
        return Hdf5Archive(root, f"{self.place}, {called or as_utf8(name)}", self.room)

    def header(self, name: str) -> tuple[Shape, np.dtype]:
        # The last array stays open, since it is usually read next.
        if name != self._name:
            stored = h5a.open(self.root, _bytes(name[1:])) if name[0] == "@" else self._dataset(name)
            self._header, self._open, self._name = (stored.shape, stored.dtype), stored, name
        return self._header

    def _read(self, name: str) -> np.ndarray:
        array = np.empty(*self.header(name))
        if name[0] == "@":
            self._open.read(array)
        else:
            self._open.read(h5s.ALL, h5s.ALL, array)
        return array

    def attribute(self, name: str) -> Any:
        return h5py.Group(self.root).attrs.get(name)

    def _dataset(self, name: str) -> h5d.DatasetID:
        dataset = h5d.open(self.root, self._existing(name))
        properties = dataset.get_create_plist()
        if properties.get_layout() == h5d.VIRTUAL or properties.get_external_count():
            raise self._elsewhere(name)
        return dataset

    def _existing(self, name: str) -> bytes:
        if not self.has(name):
            raise InputError(f'{self.place} has no "{name}". Copy or export it again.')
        return _bytes(name)

    def _elsewhere(self, name: str) -> InputError:
        return InputError(
            f'{self.place}, "{name}" is a link or lies in another file, which privorl does not follow. '
            "Copy the values into the file itself."
        )


class NpzArchive(Archive):
    def __init__(self, file: zipfile.ZipFile, place: str, room: Room) -> None:
        super().__init__(place, room)
        self.file = file
        self.files = {m.filename[:-4]: m for m in file.infolist() if m.filename.endswith(".npy")}
        self.names = sorted(self.files)

    def attribute(self, name: str) -> Any:
        return self.read(name, text=True).tolist() if name in self.files else None

    def header(self, name: str) -> tuple[Shape, np.dtype]:
        with self.file.open(self.files[name]) as stream:
            first = np.lib.format.read_magic(stream) == (1, 0)
            parse = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
            return parse(stream)[::2]

    def _read(self, name: str) -> np.ndarray:
        shape, dtype = self.header(name)
        if dtype.hasobject:
            raise InputError(
                f'{self.place}, "{name}" holds Python objects, which privorl does not unpickle. Save it as '
                "numbers, or as text with astype(str)."
            )
        if math.prod(shape) * dtype.itemsize > self.files[name].file_size:
            raise ValueError(f'"{name}" is shorter than its shape {shape} says')
        with self.file.open(self.files[name]) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)


class MemoryArchive(Archive):
    """A dict of arrays, lists or tensors, perhaps nested. With `tuples`, a tuple of arrays is a group."""

    def __init__(self, arrays: Mapping[str, Any], place: str = "The dict of arrays", tuples: bool = False):
        super().__init__(place)
        self.values = dict(_flattened(arrays, "", tuples))
        self.names = list(self.values)
        self._arrays: dict[str, np.ndarray] = {}

    def _array(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            try:
                self._arrays[name] = np.asarray(self.values[name])
            except (ValueError, TypeError, RuntimeError):
                self._arrays[name] = np.asarray(None)
        return self._arrays[name]

    def header(self, name: str) -> tuple[Shape, np.dtype]:
        return self._array(name).shape, self._array(name).dtype

    def _read(self, name: str) -> np.ndarray:
        return self._array(name).copy()  # Readers work in place.

    def attribute(self, name: str) -> Any:
        return self.values.get(name)

    def is_gapped(self, name: str) -> bool:
        return isinstance(self.values[name], _Gapped)

    def variants(self, name: str) -> Variants:
        rows = map(np.asarray, self.values[name]) if isinstance(self.values[name], list | tuple) else ()
        found: Variants = {}
        for i, row in enumerate(rows):
            found.setdefault((row.dtype, row.shape), f"{self.place}, row {i}")
        return found


class _Gapped(list):
    """The values of a key that only some steps have."""


def _flattened(value: Any, name: str, tuples: bool) -> Iterator[tuple[str, Any]]:
    """A dict's parts by sorted key, and a tuple's by position. A list of dicts is a dict of lists."""
    listed = isinstance(value, list) or (
        isinstance(value, np.ndarray) and value.dtype == object and value.ndim
    )
    if listed and len(value) and all(isinstance(step, Mapping) for step in value):
        # Gymnasium gives some infos only on the steps where they apply.
        absent = False if name.startswith("info") else None
        everywhere = set(value[0]).intersection(*value)
        value = {
            key: (list if key in everywhere else _Gapped)(step.get(key, absent) for step in value)
            for key in set().union(*value)
        }
    parts: list[tuple[Any, Any]]
    if isinstance(value, Mapping):
        # Iterating over a TensorDict gives its rows.
        parts = [(key, value[key]) for key in sorted(value.keys(), key=str)]
    elif tuples and isinstance(value, tuple) and all(isinstance(x, np.ndarray | Mapping) for x in value):
        parts = list(enumerate(value))
    else:
        yield name, value.detach().cpu() if hasattr(value, "detach") else value
        return
    for key, part in parts:
        yield from _flattened(part, f"{name}/{key}" if name else str(key), tuples)


def bound_cache(file: h5py.File) -> None:
    """HDF5's cache of object headers otherwise grows to hundreds of megabytes over many episodes."""
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = 1 << 21
    file.id.set_mdc_config(config)


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator[Hdf5Archive]:
    with reading(path), h5py.File(path, "r") as file:
        bound_cache(file)
        yield Hdf5Archive(file["/"].id, str(path), Room(str(path), [path]))


@contextlib.contextmanager
def open_npz(path: Path, room: Room) -> Iterator[NpzArchive]:
    with reading(path), zipfile.ZipFile(path) as file:
        yield NpzArchive(file, str(path), room)


def is_hdf5(path: Any) -> bool:
    with reading(path):
        is_file = isinstance(path, Path) and path.is_file()
        return is_file and (path.suffix.lower() in (".hdf5", ".h5", ".hdf") or h5py.is_hdf5(path))
