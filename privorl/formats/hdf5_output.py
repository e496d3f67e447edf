"""A new HDF5 file that survives a full disk. HDF5 drops some write errors, and crashes after others."""

import io
from pathlib import Path
from typing import Any, Self

import h5py

from privorl.errors import InputError


class _Sink(io.FileIO):
    """Keeps the first error from HDF5."""

    error: OSError | None = None

    def write(self, content: Any) -> int:
        left = whole = memoryview(content).cast("B")
        try:
            while left and not self.error:
                left = left[super().write(left) :]
        except OSError as error:
            self.error = error.with_traceback(None)
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error.with_traceback(None)
            return 0


class Hdf5Writer:
    """As a context manager, it removes its file unless all of it was written."""

    def __init__(self, path: Path, **options: Any) -> None:
        try:
            self.path, self._sink = path, _Sink(path, "x+")
        except FileExistsError as error:
            raise InputError(f"{path} already exists. Choose another place.") from error
        self.file = h5py.File(self._sink, "w", **options)

    def check(self) -> None:
        """Call this often: after an error, nothing more reaches the disk."""
        if self._sink.error:
            raise self._sink.error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        try:
            with self._sink:
                self.file.close()
        finally:
            if kind or self._sink.error:
                self.path.unlink()
            self.check()
