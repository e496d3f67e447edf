"""Files and folders that appear complete or not at all, whatever kill or full disk comes between."""

import contextlib
import ctypes
import errno
import glob
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

from privorl.errors import InputError

_AT_FDCWD, _RENAME_NOREPLACE = -100, 1


def expanded(path: str | os.PathLike[str]) -> Path:
    """As in a shell, the ~ of an unknown user stays as it is. Path.expanduser would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def resolved(path: str | os.PathLike[str]) -> Path:
    """Path.resolve would raise on a loop of links."""
    return Path(os.path.realpath(expanded(path)))


def as_text(name: str | os.PathLike[str]) -> str:
    """A file's name for a record or a page, with a ? for each byte that is not UTF-8."""
    return os.fspath(name).encode(errors="replace").decode()


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def refuse_existing(target: Path) -> None:
    if os.path.lexists(target):
        raise InputError(f"{target} already exists, and privorl never overwrites. Choose another name.")


def write_whole(target: Path, content: bytes, mode: int = 0o666) -> None:
    """Creates or replaces a file."""
    with replacing(target) as path:
        path.touch(mode)
        path.write_bytes(content)


def replacing(target: Path) -> contextlib.AbstractContextManager[Path]:
    """Yields a free path. The file made there replaces `target` if the block ends without an error."""
    return _staged(target, Path.replace)


def creating(target: Path) -> contextlib.AbstractContextManager[Path]:
    """As `replacing`, for a file or a folder, and never in place of something else."""
    refuse_existing(target)
    return _staged(target, _rename_unless_taken)


@contextlib.contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """As `creating`, with an empty folder at the path."""
    with creating(target) as folder:
        folder.mkdir()
        yield folder


@contextlib.contextmanager
def _staged(target: Path, move: Callable[[Path, Path], object]) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name[:50]}.partial-"
    for leftover in target.parent.glob(glob.escape(prefix) + "*"):
        # A killed attempt has lost its lock. A live one still holds it, and is left alone.
        with contextlib.suppress(OSError), FileLock(leftover / "lock", timeout=0):
            shutil.rmtree(leftover)

    scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=target.parent))
    try:
        with FileLock(scratch / "lock"):
            # Writers choose a format by the suffix.
            content = scratch / f"content{target.suffix}"
            yield content
            for path in (*content.rglob("*"), content):
                _sync(path)
            move(content, target)
            _sync(target.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _sync(path: Path) -> None:
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _rename_unless_taken(source: Path, target: Path) -> None:
    """A plain rename would replace an empty folder. Linux can refuse that in the same step."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None, use_errno=True), "renameat2"):
        if not libc.renameat2(_AT_FDCWD, bytes(source), _AT_FDCWD, bytes(target), _RENAME_NOREPLACE):
            return
        if (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS):
            refuse_existing(target)
            raise OSError(code, os.strerror(code), str(target))
    refuse_existing(target)
    source.rename(target)
