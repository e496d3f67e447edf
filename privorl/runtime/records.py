"""Stored records in JSON, and the headers of files of tensors. Reading these needs no torch."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from privorl.errors import InputError
from privorl.runtime.files import write_whole

# Each checkpoint has a stamp: its run, its name and a checksum. Raise the format whenever the method asks
# other questions, since stored answers are known only by their position. Stopped runs then start afresh.
FORMAT = 6
M = TypeVar("M", bound=BaseModel)


def metadata(path: Path) -> dict[str, str]:
    """The header of a file of tensors. safetensors' own safe_open takes no path that is not UTF-8."""
    with reading(path), path.open("rb") as file:
        size = min(int.from_bytes(file.read(8), "little"), path.stat().st_size)
        return dict(json.loads(file.read(size))["__metadata__"])


def save_record(path: Path, record: BaseModel, version: int = 1, origin: str | None = None) -> None:
    content = record.model_dump()
    stamp = {} if origin is None else {"origin": origin, "sha256": digest(content)}
    write_whole(path, json.dumps({"format": version, **stamp, **content}).encode())


def load_record(path: Path, kind: type[M]) -> M:
    with reading(path):
        content = json.loads(path.read_bytes())
        check_format(path, content.pop("format"))
        if content.pop("origin", None) and content.pop("sha256") != digest(content):
            raise ValueError("its checksum does not match")
        return kind.model_validate(content)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the readers of damaged files raise all kinds
        raise InputError(f"{path} is missing or damaged. Restore it from a copy.") from error


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def check_format(path: Path, version: int) -> None:
    if not 1 <= version <= FORMAT:
        raise InputError(
            f"{path} has format {version}, and this privorl reads up to {FORMAT}. Upgrade privorl."
        )
