"""Results of finished stages and the state of unfinished training. Everything here is already noised."""

import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import safetensors
import safetensors.torch
from pydantic import BaseModel
from torch import Tensor

from privorl.errors import InputError
from privorl.runtime.cluster import Cluster
from privorl.runtime.files import write_whole
from privorl.runtime.progress import progress

# Checkpoints of format 2 list what was spent. The other files of a run and a release have format 1.
FORMAT = 2
SECONDS_BETWEEN = 15
M = TypeVar("M", bound=BaseModel)
Tensors = dict[str, Tensor]


def save_tensors(path: Path, tensors: Tensors, version: int = 1) -> None:
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_whole(path, safetensors.torch.save(copies, {"format": "pt", "privorl_format": str(version)}))


def load_tensors(path: Path) -> Tensors:
    try:
        with safetensors.safe_open(path, "pt") as file:
            check_format(path, int(file.metadata()["privorl_format"]))
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, FileNotFoundError, KeyError, TypeError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Restore it from a copy.") from None


def save_record(path: Path, record: BaseModel, version: int = 1) -> None:
    write_whole(path, json.dumps({"format": version, **record.model_dump()}, ensure_ascii=False).encode())


def load_record(path: Path, kind: type[M]) -> M:
    try:
        content = json.loads(path.read_bytes())
        check_format(path, content.pop("format"))
        return kind.model_validate(content)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is missing or damaged. Restore it from a copy.") from None


def check_format(path: Path, version: int) -> None:
    if not 1 <= version <= FORMAT:
        raise InputError(
            f"{path} has format {version}, and this privorl reads up to {FORMAT}. Upgrade privorl."
        )


class Checkpoints:
    """Only the leader touches the folder. With no folder, nothing is kept.

    A `sealed` folder belongs to a run that has spent its budget, so what it lacks is never computed again.
    """

    def __init__(self, folder: Path | None, cluster: Cluster, sealed: bool = False) -> None:
        self.folder, self.cluster, self.sealed = folder, cluster, sealed

    def refuse_if_sealed(self, name: str) -> None:
        if self.sealed:
            raise InputError(
                f'This run has already written a release, and {self.folder} no longer holds its "{name}". '
                "Repeating that would spend the budget twice. Use `privorl sample`, or start a new run."
            )

    def record(self, name: str, kind: type[M], compute: Callable[[], M]) -> M:
        """Computed once, by the leader, and stored before anything can show or use it."""

        def once() -> M:
            if (found := self.load_record(name, kind)) is None:
                self.refuse_if_sealed(name)
                found = compute()
                self.save_record(name, found)
            return found

        return self.cluster.on_rank_zero(once)

    def tensors(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        """As `record`."""

        def once() -> Tensors:
            if (found := self.load(name)) is None:
                self.refuse_if_sealed(name)
                found = {key: tensor.detach().cpu().clone() for key, tensor in compute().items()}
                self.save(name, found)
            return found

        return self.cluster.on_rank_zero(once)

    def has(self, name: str) -> bool:
        return any(self._existing(name + suffix) for suffix in (".safetensors", ".json"))

    def load(self, name: str) -> Tensors | None:
        return load_tensors(path) if (path := self._existing(f"{name}.safetensors")) else None

    def load_record(self, name: str, kind: type[M]) -> M | None:
        return load_record(path, kind) if (path := self._existing(f"{name}.json")) else None

    def save(self, name: str, tensors: Tensors) -> None:
        if self.folder and self.cluster.leads:
            save_tensors(self.folder / f"{name}.safetensors", tensors, FORMAT)

    def save_record(self, name: str, record: BaseModel) -> None:
        if self.folder and self.cluster.leads:
            save_record(self.folder / f"{name}.json", record, FORMAT)

    def restore(self, name: str, state: Tensors, found: Tensors) -> None:
        """Copies what was found under `name` into `state`."""
        for key, tensor in state.items():
            tensor.copy_(found[key])

    def discard(self, name: str) -> None:
        if path := self._existing(f"{name}.safetensors"):
            path.unlink()

    def _existing(self, name: str) -> Path | None:
        return self.folder / name if self.folder and (self.folder / name).exists() else None


def strides(first: int, total: int, title: str) -> Iterator[range]:
    """The steps that are left, in runs that are worth a checkpoint: some seconds, and at most 4% of all."""
    length = 1
    with progress(title, max(1, total - first)) as advance:
        while first < total:
            began, stride = time.monotonic(), range(first, min(total, first + length))
            yield stride
            advance(len(stride))
            affordable = int(SECONDS_BETWEEN * len(stride) / (time.monotonic() - began + 1e-9))
            first, length = stride.stop, max(1, min(affordable, total // 25))
