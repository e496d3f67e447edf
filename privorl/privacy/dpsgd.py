"""One DP-SGD step, for the model at either level and for the critic."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from privorl.models.optimiser import Optimiser
from privorl.privacy.clipping import add_clipped
from privorl.privacy.noise import SecureStream
from privorl.privacy.plan import Gaussian
from privorl.runtime.cluster import Cluster

# Each unit also votes on whether it was clipped, which steers the clip norm (Andrew et al. 2021). The vote
# and the gradient are one vector of norm at most 1, so they are one Gaussian mechanism.
VOTE = 0.1
GRADIENT = math.sqrt(1 - VOTE**2)
CLIP_RATE = 0.1
# One loss for each of the given units, computed from that unit alone.
Losses = Callable[[np.ndarray, SecureStream], Tensor]


@dataclass
class DpSgd:
    module: nn.Module
    optimiser: Optimiser
    mechanism: Gaussian
    losses: Losses
    units: int
    noisy_units: int
    micro_batch: int
    clip_quantile: float
    cluster: Cluster

    def __post_init__(self) -> None:
        device = self.optimiser.weights.device
        self.stream = SecureStream(device)
        self.clip = self.optimiser.state.setdefault("clip", torch.ones((), device=device))
        self.expected_batch = self.mechanism.sample_rate * self.noisy_units

    @property
    def signal(self) -> float:
        """How far the whole training's clipped sums can stand out from its noise."""
        return (
            self.expected_batch * math.sqrt(self.mechanism.steps) / max(self.mechanism.noise_multiplier, 1e-9)
        )

    def sample(self) -> np.ndarray:
        """A Poisson sample of this process's units."""
        own = range(self.cluster.rank, self.units, self.cluster.size)
        return own.start + own.step * self.stream.poisson(len(own), self.mechanism.sample_rate)

    def clipped_sum(self, units: np.ndarray) -> Tensor:
        """The gradients and then the votes of every process's units. One unit moves this by at most 1."""
        votes = self.clip.new_zeros(1)
        for part in np.array_split(units, math.ceil(len(units) / self.micro_batch)) if len(units) else ():
            norms = add_clipped(self.module, lambda part=part: self.losses(part, self.stream), self.clip)  # type: ignore[misc]
            votes += (norms > self.clip).sum() - len(part) / 2
        total = torch.cat([GRADIENT * self.optimiser.gradient, 2 * VOTE * votes])
        self.optimiser.gradient.zero_()
        return self.cluster.sum_at_leader(total)

    def noised_sum(self) -> Tensor:
        total = self.clipped_sum(self.sample())
        if self.cluster.leads:
            self.stream.add_noise(total, self.mechanism.noise_multiplier)
        return self.cluster.copy_from_leader(total)

    def step(self, number: int, public: Callable[[], Tensor] | None = None) -> Tensor:
        """Takes step `number` and returns its noised sum. `public` gives losses that need no noise."""
        if not 0 <= number < self.mechanism.steps:
            raise ValueError(f"The plan allows {self.mechanism.steps} steps.")
        total = self.noised_sum()
        if public is not None:
            add_clipped(self.module, public, self.clip)
            self.cluster.copy_from_leader(self.optimiser.gradient)
        self.optimiser.gradient.add_(total[:-1], alpha=1 / GRADIENT).div_(self.expected_batch)
        self.optimiser.step(number)
        clipped = 0.5 + total[-1] / (2 * VOTE * self.expected_batch)
        # The noisier the vote, the slower the norm follows it.
        rate = CLIP_RATE / max(1, 2 * self.mechanism.noise_multiplier / (VOTE * self.expected_batch))
        self.clip.mul_(torch.exp(rate * (clipped - 1 + self.clip_quantile).clamp(-5, 5))).clamp_(1e-3, 1e3)
        return total
