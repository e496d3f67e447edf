"""Named arrays in HDF5 and NPZ files. A header is checked before its array is read."""

import contextlib
import math
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5l, h5s

from privorl.data.limits import check_size
from privorl.errors import InputError, PrivorlError
from privorl.formats.spaces import refuse_image

# Deflate cannot shrink anything by more than 1,032 times.
MAX_COMPRESSION = 1100
Shape = tuple[int, ...]
# Each type and row shape in which the pieces of one array are stored, with the first piece that has it.
Variants = dict[tuple[np.dtype, Shape], str]


def _bytes(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def printable(name: str) -> str:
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


class Archive(ABC):
    """Arrays of numbers under names such as "observations/position"."""

    place: str
    file_size: float = math.inf

    @abstractmethod
    def names(self) -> list[str]:
        """The names at the top."""

    def leaves(self, name: str) -> list[str]:
        """The array of this name, or the arrays in the group of this name."""
        return [name]

    def members(self, name: str) -> list[str]:
        """What lies in a group, with no look at it."""
        return self.leaves(name)

    def parts(self, name: str, root: str) -> dict[str, np.ndarray]:
        """The leaves, called "root.position" and so on, of data that declares no space."""
        arrays = {}
        for leaf in self.leaves(name):
            shape, dtype = self.header(leaf)
            refuse_image(f'{self.place}, "{leaf}"', shape[1:], dtype, declared=False)
            arrays[root + printable(leaf[len(name) :]).replace("/", ".")] = self.read(leaf)
        return arrays

    def variants(self, name: str) -> Variants:
        """The types of the rows, where each can have its own."""
        return {}

    @abstractmethod
    def header(self, name: str) -> tuple[Shape, np.dtype]:
        """What the file claims, unchecked."""

    @abstractmethod
    def read(self, name: str, text: bool = False) -> np.ndarray:
        """With `text`, it may also hold words, as ids do."""

    @abstractmethod
    def attribute(self, name: str) -> Any:
        """A text, a number or a list about the whole file, or None."""

    def shape(self, name: str, text: bool = False) -> Shape:
        return self._checked(name, *self.header(name), text)

    def _checked(self, name: str, shape: Shape, dtype: np.dtype, text: bool) -> Shape:
        place = f'{self.place}, "{name}"'
        if dtype.kind not in ("biufSUO" if text else "biuf"):
            raise InputError(
                f"{place} holds text or Python objects, and privorl reads only numbers. "
                "Save it as one array of numbers, or leave it out."
            )
        refuse_image(place, shape[1:], dtype)
        check_size(place, math.prod(shape[:1]), math.prod(shape[1:]))
        if math.prod(shape) * dtype.itemsize > MAX_COMPRESSION * self.file_size:
            raise InputError(
                f"{place} claims the shape {shape}, more than the file can hold. Export it again."
            )
        return shape


class Hdf5Archive(Archive):
    """Uses h5py's low level, which is several times faster for a file of many short episodes."""

    def __init__(self, file: h5py.File, path: Path) -> None:
        self.file, self.place, self.file_size = file, str(path), path.stat().st_size

    def names(self) -> list[str]:
        return self.children("/")

    def children(self, group: str) -> list[str]:
        names = (name if isinstance(name, bytes) else name.encode() for name in self.file[_bytes(group)])
        return [name.decode(errors="surrogateescape") for name in names]

    def has(self, name: str) -> bool:
        """Also refuses links, which could bring another of the owner's files into a release."""
        parts, links = _bytes(name).split(b"/"), self.file.id.links
        for depth in range(1, len(parts) + 1):
            path = b"/".join(parts[:depth])
            if not links.exists(path):
                return False
            if links.get_info(path).type != h5l.TYPE_HARD:
                raise self._elsewhere(name)
        return True

    def members(self, name: str) -> list[str]:
        inside = isinstance(self.file.get(name, getlink=True), h5py.HardLink) and self.is_group(name)
        return [f"{name}/{key}" for key in self.children(name)] if inside else []

    def is_group(self, name: str) -> bool:
        return self.has(name) and isinstance(self.file[_bytes(name)], h5py.Group)

    def leaves(self, name: str) -> list[str]:
        if self.is_group(name):
            return [leaf for key in sorted(self.children(name)) for leaf in self.leaves(f"{name}/{key}")]
        return [name]

    def header(self, name: str) -> tuple[Shape, np.dtype]:
        dataset = self._dataset(name)
        return dataset.shape, dataset.dtype

    def read(self, name: str, text: bool = False) -> np.ndarray:
        dataset = self._dataset(name)
        array = np.empty(self._checked(name, dataset.shape, dtype := dataset.dtype, text), dtype)
        dataset.read(h5s.ALL, h5s.ALL, array)
        return array

    def attribute(self, name: str) -> Any:
        return self.file.attrs.get(name)

    def text(self, name: str) -> str:
        """A data set that holds one short text."""
        dataset = self._dataset(name)
        if dataset.shape != () or dataset.dtype.itemsize > 1000:
            raise ValueError(f'"{name}" is not a short text')
        return h5py.Dataset(dataset).asstr()[()]

    def _dataset(self, name: str) -> h5d.DatasetID:
        if not self.has(name):
            raise InputError(f'{self.place} has no "{name}". Copy or export it again.')
        dataset = h5d.open(self.file.id, _bytes(name))
        properties = dataset.get_create_plist()
        if properties.get_layout() == h5d.VIRTUAL or properties.get_external_count():
            raise self._elsewhere(name)
        return dataset

    def _elsewhere(self, name: str) -> InputError:
        return InputError(
            f'{self.place}, "{name}" is a link or lies in another file, which privorl does not follow. '
            "Copy the values into the file itself."
        )


class NpzArchive(Archive):
    def __init__(self, file: zipfile.ZipFile, path: Path) -> None:
        self.file, self.place, self.file_size = file, str(path), path.stat().st_size
        self.files = {m.filename[:-4]: m for m in file.infolist() if m.filename.endswith(".npy")}

    def names(self) -> list[str]:
        return list(dict.fromkeys(name.split("/")[0] for name in self.files))

    def leaves(self, name: str) -> list[str]:
        return sorted(key for key in self.files if f"{key}/".startswith(f"{name}/"))

    def read(self, name: str, text: bool = False) -> np.ndarray:
        # Its Python objects are pickles.
        self.shape(name, text and self.header(name)[1].kind != "O")
        return self._read(name)

    def attribute(self, name: str) -> Any:
        return self._read(name).tolist() if name in self.files else None

    def header(self, name: str) -> tuple[Shape, np.dtype]:
        with self.file.open(self.files[name]) as stream:
            first = np.lib.format.read_magic(stream) == (1, 0)
            parse = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
            return parse(stream)[::2]

    def _read(self, name: str) -> np.ndarray:
        shape, dtype = self.header(name)
        room = min(self.files[name].file_size, MAX_COMPRESSION * self.file_size)
        if math.prod(shape) * dtype.itemsize > room:
            raise ValueError(f'"{name}" is shorter than its shape {shape} says')
        with self.file.open(self.files[name]) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)


class MemoryArchive(Archive):
    """A dict of arrays, such as D4RL's `get_dataset` returns."""

    place = "The dict of arrays"

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self.arrays = arrays

    def names(self) -> list[str]:
        return list(self.arrays)

    def header(self, name: str) -> tuple[Shape, np.dtype]:
        array = np.asarray(self.arrays[name])
        return array.shape, array.dtype

    def read(self, name: str, text: bool = False) -> np.ndarray:
        self.shape(name, text)
        return np.array(self.arrays[name])  # A copy, because readers work in place.

    def attribute(self, name: str) -> Any:
        return self.arrays.get(name)

    def variants(self, name: str) -> Variants:
        rows = () if hasattr(self.arrays[name], "__array__") else map(np.asarray, self.arrays[name])
        found: Variants = {}
        for i, row in enumerate(rows):
            found.setdefault((row.dtype, row.shape), f"{self.place}, row {i}")
        return found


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
        yield Hdf5Archive(file, path)


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[NpzArchive]:
    with reading(path), zipfile.ZipFile(path) as file:
        yield NpzArchive(file, path)


def is_hdf5(path: Any) -> bool:
    with reading(path):
        is_file = isinstance(path, Path) and path.is_file()
        return is_file and (path.suffix.lower() in (".hdf5", ".h5", ".hdf") or h5py.is_hdf5(path))
