"""One DP-SGD step, for any module and any unit."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from privorl.data.episodes import Episodes
from privorl.privacy.clipping import add_clipped, check_covered
from privorl.privacy.noise import SecureStream
from privorl.privacy.plan import Gaussian
from privorl.privacy.units import Sample, Units
from privorl.runtime.cluster import Cluster
from privorl.runtime.sites import ALONE, Sites

# Each unit also votes on whether it was clipped, which steers the clip norm (Andrew et al. 2021). The vote
# and the gradient are one vector of norm at most 1, so they are one Gaussian mechanism.
VOTE = 0.1
GRADIENT = math.sqrt(1 - VOTE**2)
CLIP_RATE, CLIP_LIMITS = 0.1, (1e-3, 1e3)


@dataclass(frozen=True)
class Objective:
    title: str
    # One loss for each unit of the sample, computed from that unit alone.
    losses: Callable[[Sample], Tensor]
    # Units a pass. It sets memory and speed, and not the result.
    micro_batch: int
    # The clip norm follows this quantile of the units' gradient norms.
    clip_quantile: float
    # An entry for each row, from its own unit alone, which is computed once and comes with its windows.
    annotate: Callable[[Episodes], np.ndarray] | None = None
    # For a step's number, a function that gives further losses. They are clipped alike, and need no noise.
    public: Callable[[int], Callable[[], Tensor]] | None = None


class Optimiser(Protocol):
    """Post-processing. The parameters' `grad` are views of `gradient`, which `step` applies and clears."""

    weights: Tensor
    gradient: Tensor
    # All that a checkpoint needs.
    state: dict[str, Tensor]

    def step(self, number: int, steps: int) -> None: ...

    def finish(self) -> None: ...


@dataclass
class DpSgd:
    module: nn.Module
    objective: Objective
    optimiser: Optimiser
    mechanism: Gaussian
    units: Units
    noisy_count: int
    cluster: Cluster
    sites: Sites = ALONE

    def __post_init__(self) -> None:
        check_covered(self.module)
        self.stream, self.clip = SecureStream(self.cluster.device), torch.ones((), device=self.cluster.device)
        self.steps, self.expected_batch = self.mechanism.steps, self.mechanism.sample_rate * self.noisy_count
        annotate, chunks = self.objective.annotate, self.units.chunks()
        self.annotations = np.concatenate([annotate(chunk) for chunk, _ in chunks]) if annotate else None

    def sample(self) -> np.ndarray:
        """A Poisson sample of this process's units."""
        own = range(self.cluster.rank, len(self.units), self.cluster.size)
        return own.start + own.step * self.stream.poisson(len(own), self.mechanism.sample_rate)

    def clipped_sum(self, units: np.ndarray) -> Tensor:
        """The gradients and then the votes of every process's units. One unit moves this by at most 1."""
        votes = self.clip.new_zeros(1)
        parts = math.ceil(len(units) / self.objective.micro_batch)
        try:
            for part in np.array_split(units, parts) if parts else ():
                losses = partial(
                    self.objective.losses, Sample(self.units, part, self.annotations, self.stream)
                )
                norms = add_clipped(self.module, losses, self.clip)
                if norms.shape != part.shape:
                    raise ValueError("Clipping needs one loss for each unit.")
                votes += (norms > self.clip).sum() - len(part) / 2
            total = torch.cat([GRADIENT * self.optimiser.gradient, 2 * VOTE * votes])
        finally:
            self.optimiser.gradient.zero_()
        return self.cluster.sum_at_leader(total)

    def noised_sum(self) -> Tensor:
        total = self.clipped_sum(self.sample())
        if self.cluster.leads:
            self.stream.add_noise(total, self.mechanism.noise_multiplier)
        return self.cluster.copy_from_leader(total)

    def step(self, number: int) -> Tensor:
        """Takes step `number` and returns its noised sum."""
        if not 0 <= number < self.steps:
            raise ValueError(f"The plan allows {self.steps} steps.")
        (total,), noise = self.sites.total(
            f"step {number}", [self.noised_sum()], self.mechanism.noise_multiplier
        )
        if self.objective.public:
            add_clipped(self.module, self.objective.public(number), self.clip)
            self.cluster.copy_from_leader(self.optimiser.gradient)
        self.optimiser.gradient.add_(total[:-1], alpha=1 / GRADIENT).div_(self.expected_batch)
        self.optimiser.step(number, self.steps)
        # Rounding differs between machines, and would drive their weights apart.
        self.cluster.copy_from_leader(self.optimiser.weights)
        self.sites.copy_from_leader("weights", {"weights": self.optimiser.weights})
        clipped = 0.5 + total[-1] / (2 * VOTE * self.expected_batch)
        # The noisier the vote, the slower the norm follows it.
        rate = CLIP_RATE / max(1, 2 * noise / (VOTE * self.expected_batch))
        excess = clipped - 1 + self.objective.clip_quantile
        self.clip.mul_(torch.exp(rate * excess.clamp(-5, 5))).clamp_(*CLIP_LIMITS)
        return total
