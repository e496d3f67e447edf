"""Models take their randomness as an argument, so that sensitive units can be given a secret stream."""

import threading
from typing import Protocol

import numpy as np
import torch
from torch import Tensor


class Random(Protocol):
    def uniform(self, *shape: int) -> Tensor: ...

    def normal(self, *shape: int) -> Tensor: ...


class Seeded:
    """A reproducible stream, for public data and for sampling only."""

    def __init__(self, *key: int, device: torch.device | str = "cpu") -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(
            int(np.random.SeedSequence(key).generate_state(1)[0])
        )

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self.device)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device)


class Stoppable(Seeded):
    """For work in a thread, which no interrupt reaches. It ends at its next draw once `stop` is set."""

    def __init__(self, *key: int, device: torch.device | str, stop: threading.Event) -> None:
        super().__init__(*key, device=device)
        self._stop = stop

    def uniform(self, *shape: int) -> Tensor:
        return self._unless_stopped(super().uniform(*shape))

    def normal(self, *shape: int) -> Tensor:
        return self._unless_stopped(super().normal(*shape))

    def _unless_stopped(self, drawn: Tensor) -> Tensor:
        if self._stop.is_set():
            raise KeyboardInterrupt
        return drawn


def below(limit: int, count: int | tuple[int, ...], random: Random) -> Tensor:
    """Whole numbers from 0 to limit - 1. Two draws, since one float32 misses rows of a large set."""
    coarse, fine = random.uniform(*np.atleast_1d(count).tolist(), 2).double().unbind(-1)
    return ((coarse + fine * 2.0**-24) * limit).long().clamp_(max=limit - 1)
