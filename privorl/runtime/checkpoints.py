"""Results of finished stages and the state of unfinished training. Everything here is already noised."""

import hashlib
import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import safetensors.torch
from pydantic import BaseModel
from torch import Tensor

from privorl.errors import InputError
from privorl.runtime.cluster import Cluster
from privorl.runtime.files import write_whole
from privorl.runtime.progress import progress
from privorl.runtime.records import FORMAT, check_format, digest, load_record, metadata, reading, save_record
from privorl.runtime.sites import ALONE, Sites

SECONDS_BETWEEN = 15
M = TypeVar("M", bound=BaseModel)
Tensors = dict[str, Tensor]


def save_tensors(path: Path, tensors: Tensors, version: int = 1, origin: str | None = None) -> None:
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    stamp = {} if origin is None else {"origin": origin, "sha256": _tensors_digest(copies)}
    write_whole(
        path, safetensors.torch.save(copies, {"format": "pt", "privorl_format": str(version), **stamp})
    )


def load_tensors(path: Path) -> Tensors:
    with reading(path):
        about, tensors = metadata(path), safetensors.torch.load(path.read_bytes())
        check_format(path, int(about["privorl_format"]))
        if "origin" in about and about["sha256"] != _tensors_digest(tensors):
            raise ValueError("its checksum does not match")
        return tensors


def _tensors_digest(tensors: Tensors) -> str:
    """A checksum of the values, so that it outlives a change in how safetensors lays a file out."""
    arrays = ((name, tensors[name].numpy()) for name in sorted(tensors))
    return digest([(n, a.dtype.name, a.shape, hashlib.sha256(a.tobytes()).hexdigest()) for n, a in arrays])


@dataclass(frozen=True)
class Checkpoints:
    """Only the leader touches the folder. With no folder, nothing is kept.

    A `sealed` folder belongs to a run that has spent its budget, so what it lacks is never computed again.
    """

    folder: Path | None
    cluster: Cluster
    sealed: bool = False
    run_id: str = ""
    # Each site has a folder of its own. One may have stopped a stage short of the others, so on resuming all
    # go through every stage again, with the answers that they stored.
    sites: Sites = ALONE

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
            elif self.sites.size > 1:
                compute()
            return found

        return self.cluster.on_rank_zero(once)

    def tensors(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        """As `record`."""

        def once() -> Tensors:
            if (found := self.load(name)) is None:
                self.refuse_if_sealed(name)
                found = {key: tensor.detach().cpu().clone() for key, tensor in compute().items()}
                self.save(name, found)
            elif self.sites.size > 1:
                compute()
            return found

        return self.cluster.on_rank_zero(once)

    def post_processed(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        """As `tensors`, for work that asks the curator nothing, which the leading site does for all."""
        alone = replace(self, sites=ALONE)
        found = self.sites.tensors_from_leader(name, lambda: alone.tensors(name, compute))
        if not self.sites.leads:
            self.save(name, found)
        return found

    def has(self, name: str) -> bool:
        return any(self._existing(name + suffix) for suffix in (".safetensors", ".json"))

    def names(self) -> list[str]:
        """The names under which tensors are stored."""
        return sorted(path.stem for path in self.folder.glob("*.safetensors")) if self.folder else []

    def digest(self, names: Iterable[str]) -> str:
        """One checksum for all the tensors that are stored under these names."""
        paths = (self._existing(f"{name}.safetensors") for name in sorted(names))
        return digest([metadata(path)["sha256"] for path in paths if path])

    def load(self, name: str) -> Tensors | None:
        if not (path := self._existing(f"{name}.safetensors")):
            return None
        found, about = load_tensors(path), metadata(path)
        self._check_origin(name, int(about["privorl_format"]), about.get("origin"))
        return found

    def load_record(self, name: str, kind: type[M]) -> M | None:
        if not (path := self._existing(f"{name}.json")):
            return None
        found, about = load_record(path, kind), json.loads(path.read_bytes())
        self._check_origin(name, about["format"], about.get("origin"))
        return found

    def save(self, name: str, tensors: Tensors) -> None:
        if self.folder and self.cluster.leads:
            save_tensors(self.folder / f"{name}.safetensors", tensors, FORMAT, f"{self.run_id}/{name}")

    def save_record(self, name: str, record: BaseModel) -> None:
        if self.folder and self.cluster.leads:
            save_record(self.folder / f"{name}.json", record, FORMAT, f"{self.run_id}/{name}")

    def restore(self, name: str, state: Tensors, found: Tensors) -> None:
        """Copies what was found under `name` into a training's `state`."""
        if {key: x.shape for key, x in found.items()} != {key: x.shape for key, x in state.items()}:
            raise self.unfit(name)
        if not (0 <= found["updates"] <= found["spent"] and all(x.isfinite().all() for x in found.values())):
            raise self.unfit(name)
        for key, tensor in state.items():
            tensor.copy_(found[key])

    def unfit(self, name: str) -> InputError:
        return InputError(
            f'The checkpoint "{name}" in {self.folder} is missing, damaged or from another run. '
            "Restore it from a copy, or start a new run."
        )

    def _check_origin(self, name: str, version: int, origin: str | None) -> None:
        if (version, origin) != (FORMAT, f"{self.run_id}/{name}"):
            raise self.unfit(name)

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
