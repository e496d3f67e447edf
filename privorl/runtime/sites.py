"""Sites that share no data and trust nobody. All that they send goes through here, sealed."""

import json
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from pydantic import BaseModel
from safetensors import SafetensorError
from torch import Tensor

from privorl.errors import InputError, PrivorlError
from privorl.runtime.link import Link
from privorl.runtime.sealing import SALT_BYTES, VARIABLE, Seal

M = TypeVar("M", bound=BaseModel)
Tensors = dict[str, Tensor]
LARGEST_MESSAGE = 1 << 30


@dataclass(frozen=True)
class Sites:
    """Every site makes the same calls in the same order. Site 0 leads, and does what needs no data."""

    rank: int = 0
    size: int = 1
    _: KW_ONLY
    link: Link | None = None
    seal: Seal | None = None

    @classmethod
    def meet(cls, rank: int, size: int, link: Link, secret: bytes) -> "Sites":
        """Agrees on this session's key, and has every site prove that it knows the secret."""
        salts = _broadcast_each(link, rank, os.urandom(SALT_BYTES))
        # Otherwise different lists could join to the same bytes, and so give the same key.
        if any(len(salt) != SALT_BYTES for salt in salts):
            raise out_of_step("key")
        seal = Seal(secret, salts)
        for sender, proof in enumerate(_broadcast_each(link, rank, seal.seal(rank, "key", b""))):
            if seal.open(sender, "key", proof) is None:
                raise InputError(
                    f"This site and site {sender} differ in {VARIABLE}. Give every site the same secret. "
                    "Nothing was sent or charged."
                )
        return cls(rank, size, link=link, seal=seal)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def exchange(self, topic: str, value: Any) -> list[Any]:
        """Every site's JSON value, in order of rank."""
        if self.size == 1:
            return [value]
        try:
            return [json.loads(text) for text in self.share(topic, json.dumps(value).encode())]
        except (ValueError, RecursionError):
            raise out_of_step(topic) from None

    def total(self, topic: str, noised: Sequence[Tensor], deviation: float) -> tuple[list[Tensor], float]:
        """The sums over the sites of tensors that each has noised, and the deviation of all that noise."""
        if self.size == 1:
            return list(noised), deviation
        own = {str(n): tensor for n, tensor in enumerate(noised)}
        every = [_unpack(topic, message) for message in self.share(topic, _pack(own))]
        shapes = [{name: (x.shape, x.dtype) for name, x in theirs.items()} for theirs in every]
        if any(shape != shapes[self.rank] for shape in shapes):
            raise out_of_step(topic)
        sums = [
            torch.stack([theirs[name] for theirs in every]).sum(0).to(x.device) for name, x in own.items()
        ]
        if not all(x.isfinite().all() for x in sums):
            raise out_of_step(topic)
        return sums, deviation * math.sqrt(self.size)

    def tensors_from_leader(self, topic: str, compute: Callable[[], Tensors]) -> Tensors:
        if self.size == 1:
            return compute()
        return _unpack(topic, self.share(topic, _pack(compute()) if self.leads else b"")[0])

    def copy_from_leader(self, topic: str, state: Tensors) -> None:
        """In place."""
        found = self.tensors_from_leader(topic, lambda: state)
        if {name: x.shape for name, x in found.items()} != {name: x.shape for name, x in state.items()}:
            raise out_of_step(topic)
        for name, tensor in () if self.leads else state.items():
            tensor.copy_(found[name])

    def records(self, topic: str, record: M) -> list[M]:
        """Every site's record of this kind."""
        try:
            return [record.model_validate(x) for x in self.exchange(topic, record.model_dump())]
        except ValueError:
            raise out_of_step(topic) from None

    def share(self, topic: str, content: bytes) -> list[bytes]:
        """Every site's bytes, in order of rank."""
        assert self.link is not None and self.seal is not None
        messages = _broadcast_each(self.link, self.rank, self.seal.seal(self.rank, topic, content))
        contents = []
        for sender, message in enumerate(messages):
            if (opened := self.seal.open(sender, topic, message)) is None:
                raise PrivorlError(
                    f'The message from site {sender} at "{topic}" was changed on the way, or is not the one '
                    "that is due, so the run stops. Check the network, and that each site runs in the folder "
                    "that it began with, and then add --resume."
                )
            contents.append(opened)
        return contents


ALONE = Sites()


def _broadcast_each(link: Link, rank: int, own: bytes) -> list[bytes]:
    """Every process's bytes. torch's own calls for objects would send pickles, which can run code."""
    messages = []
    with link.turn(len(own)) as sizes:
        if not all(0 < size <= LARGEST_MESSAGE for size in sizes):
            raise out_of_step("a message's size")
        for sender, size in enumerate(sizes):
            buffer = np.frombuffer(own, np.uint8).copy() if sender == rank else np.empty(size, np.uint8)
            dist.broadcast(torch.from_numpy(buffer), sender, group=link.group)
            messages.append(own if sender == rank else buffer.tobytes())
    return messages


def out_of_step(topic: str) -> PrivorlError:
    return PrivorlError(
        f'The sites disagree at "{topic}", so the run stops. Check that all run the same unmodified privorl, '
        "each in the folder that it began with, and then add --resume."
    )


def _pack(tensors: Tensors) -> bytes:
    return safetensors.torch.save(
        {name: x.detach().cpu().contiguous().clone() for name, x in tensors.items()}
    )


def _unpack(topic: str, message: bytes) -> Tensors:
    try:
        return safetensors.torch.load(message)
    except (SafetensorError, KeyError, ValueError):
        raise out_of_step(topic) from None
