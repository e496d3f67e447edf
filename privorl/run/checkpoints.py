"""Results of finished stages and the state of unfinished training. Everything here is already noised."""

import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import safetensors
import safetensors.torch
import torch
from pydantic import BaseModel
from torch import Tensor

from privorl.errors import InputError
from privorl.models.optimiser import Optimiser
from privorl.runtime.cluster import Cluster
from privorl.runtime.files import write_whole
from privorl.runtime.progress import progress

FORMAT = 1
SECONDS_BETWEEN = 15
M = TypeVar("M", bound=BaseModel)
Tensors = dict[str, Tensor]


def save_tensors(path: Path, tensors: Tensors) -> None:
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_whole(path, safetensors.torch.save(copies, {"format": "pt", "privorl_format": str(FORMAT)}))


def load_tensors(path: Path) -> Tensors:
    try:
        with safetensors.safe_open(path, "pt") as file:
            check_format(path, int(file.metadata()["privorl_format"]))
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, FileNotFoundError, KeyError, TypeError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Restore it from a copy.") from None


def save_record(path: Path, record: BaseModel) -> None:
    write_whole(path, json.dumps({"format": FORMAT, **record.model_dump()}, ensure_ascii=False).encode())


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
    if version != FORMAT:
        raise InputError(
            f"{path} has format {version}, and this privorl reads format {FORMAT}. Upgrade privorl."
        )


class Checkpoints:
    """Only the leader touches the folder. With no folder, nothing is kept.

    A `sealed` folder belongs to a run that has spent its budget, so what it lacks is never computed again.
    """

    def __init__(self, folder: Path | None, cluster: Cluster, sealed: bool = False) -> None:
        self.folder, self.cluster, self.sealed = folder, cluster, sealed

    @property
    def alone(self) -> "Checkpoints":
        """For a stage that the leader runs while the others wait."""
        return Checkpoints(self.folder, Cluster(device=self.cluster.device), self.sealed)

    def _refuse_if_sealed(self, name: str) -> None:
        if self.sealed:
            raise InputError(
                f'This run has already written a release, and {self.folder} no longer holds its "{name}". '
                "Repeating that would spend the budget twice. Use `privorl sample`, or start a new run."
            )

    def record(self, name: str, kind: type[M], compute: Callable[[], M]) -> M:
        """Computed once, by the leader, and stored before anything can show or use it."""

        def once() -> M:
            if self.folder is None:
                return compute()
            path = self.folder / f"{name}.json"
            if not path.exists():
                self._refuse_if_sealed(name)
                save_record(path, compute())
            return load_record(path, kind)

        return self.cluster.lead(once)

    def tensors(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        """As `record`."""

        def once() -> Tensors:
            if (found := self.load(name)) is None:
                self._refuse_if_sealed(name)
                found = {key: tensor.detach().cpu().clone() for key, tensor in compute().items()}
                self.save(name, found)
            return found

        return self.cluster.lead(once)

    def has(self, name: str) -> bool:
        return self.folder is not None and (self.folder / f"{name}.safetensors").exists()

    def load(self, name: str) -> Tensors | None:
        return load_tensors(self.folder / f"{name}.safetensors") if self.folder and self.has(name) else None

    def save(self, name: str, tensors: Tensors) -> None:
        if self.folder and self.cluster.leads:
            save_tensors(self.folder / f"{name}.safetensors", tensors)

    def discard(self, name: str) -> None:
        if self.folder:
            (self.folder / f"{name}.safetensors").unlink(missing_ok=True)

    def steps(self, name: str, title: str, optimiser: Optimiser, repeatable: bool = False) -> Iterator[int]:
        """The numbers of the steps still to take. Afterwards the module holds its averaged weights.

        Steps are written off before they run, so a crash forfeits the last few instead of repeating them, and
        the sensitive data never meets more steps than the plan has.
        """
        state, total = optimiser.state, optimiser.steps
        state["spent"] = torch.zeros((), dtype=torch.long)
        for key, tensor in self.cluster.lead(
            lambda: self.load(name) or {k: v.cpu() for k, v in state.items()}
        ).items():
            state[key].copy_(tensor)
        step, stride = int(state["spent"]), 1
        with progress(title, max(1, total - step)) as advance:
            while step < total:
                self._refuse_if_sealed(name)
                began, stop = time.monotonic(), min(total, step + stride)
                state["spent"].fill_(step if repeatable else stop)
                self.save(name, state)
                for number in range(step, stop):
                    yield number
                    advance(1)
                affordable = int(SECONDS_BETWEEN * (stop - step) / (time.monotonic() - began + 1e-9))
                step, stride = stop, max(1, min(affordable, total // 25))
        state["spent"].fill_(total)
        self.save(name, state)
        optimiser.finish()
