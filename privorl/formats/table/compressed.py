"""Text tables that were compressed. They are unpacked as they are read, and never onto the disk."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa

from privorl.data import limits
from privorl.errors import InputError


def _open_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        # macOS adds hidden files to every archive.
        files = [
            x for x in archive.infolist() if not x.is_dir() and not Path(x.filename).name.startswith(".")
        ]
        if len(files) != 1:
            raise InputError(f"{path} holds {len(files):,} files, and not one table. Unpack it.")
        return archive.open(files[0])


OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: io.BufferedReader(pa.CompressedInputStream(path.open("rb"), "zstd")),
    ".zip": _open_zip,
}


def open_bytes(path: Path) -> Any:
    return OPENERS[path.suffix.lower()](path) if path.suffix.lower() in OPENERS else path.open("rb")


def text_size(path: Path, most: int) -> int:
    """In bytes, or anything over `most`. A packed file is read through, since a stated size may be false."""
    size, packed = 0, path.stat().st_size
    if path.suffix.lower() not in OPENERS:
        return packed
    try:
        with open_bytes(path) as stream:
            while size <= most and (block := stream.read(2**22)):
                size += len(block)
                limits.check_unpacked(str(path), size, packed)
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be unpacked ({error}). Fetch or compress it again.") from None
    return size
