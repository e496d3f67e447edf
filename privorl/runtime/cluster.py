"""The processes that torchrun started, or just this one."""

import contextlib
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from privorl.errors import InputError, PrivorlError
from privorl.runtime.link import Link, connect

T = TypeVar("T")
_alone = ContextVar("alone", default=False)


@dataclass(frozen=True)
class Cluster:
    rank: int = 0
    processes: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    link: Link | None = None

    @property
    def size(self) -> int:
        """The processes that are at work."""
        return 1 if _alone.get() else self.processes

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum_at_leader(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            with self._turn() as group:
                dist.reduce(tensor, 0, group=group)
        return tensor

    def copy_from_leader(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            with self._turn() as group:
                dist.broadcast(tensor, 0, group=group)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every process's value, in order of rank."""
        values = [value] * self.size
        if self.size > 1:
            with self._turn() as group:
                dist.all_gather_object(values, value, group=group)
        return values

    def on_rank_zero(self, compute: Callable[[], T]) -> T:
        """Runs on the leader, as a cluster of one. Every process gets its result, or its refusal."""
        if self.size == 1:
            return compute()
        box: list = [None]
        if self.leads:
            token = _alone.set(True)
            try:
                box[0] = compute()
            except PrivorlError as error:
                box[0] = error
            finally:
                _alone.reset(token)
        with self._turn() as group:
            dist.broadcast_object_list(box, 0, group=group, device=torch.device("cpu"))
        if isinstance(box[0], PrivorlError):
            raise box[0]
        return box[0]

    @contextlib.contextmanager
    def _turn(self) -> Iterator[dist.ProcessGroup | None]:
        assert self.link is not None
        with self.link.turn():
            yield self.link.group


@contextlib.contextmanager
def process_group(device: str, trusted: bool = False) -> Iterator[Cluster]:
    """The processes that were started together. Only a `trusted` group may span machines."""
    chosen = choose_device(device)
    if int(os.getenv("WORLD_SIZE", "1")) == 1:
        yield Cluster(device=chosen)
        return
    if not trusted and _spans_machines():
        raise InputError(
            "These processes may be on several machines, and would send each other unprotected values that "
            "come from the data. If the machines and their network are all as trusted as this one, add "
            "--trusted-cluster. If each has data of its own, use synthesize --sites. Nothing was sent."
        )
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    with connect("cpu:gloo,cuda:nccl" if chosen.type == "cuda" else "gloo") as link:
        yield Cluster(dist.get_rank(), dist.get_world_size(), chosen, link)


def _spans_machines() -> bool:
    """By what the launcher says, since asking the other processes would already be talking to them."""
    if local := os.getenv("LOCAL_WORLD_SIZE"):
        return int(local) < int(os.environ["WORLD_SIZE"])
    return os.getenv("MASTER_ADDR") not in ("127.0.0.1", "::1", "localhost")


def choose_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f'--device is "{name}". Choose auto, cpu or cuda.')
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("--device is cuda, but PyTorch finds no GPU here. Use --device cpu.")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    if (index := int(os.getenv("LOCAL_RANK", "0"))) >= torch.cuda.device_count():
        raise InputError("There are more processes here than GPUs. Start fewer, or use --device cpu.")
    return torch.device("cuda", index)
