"""What sampling asks of a critic."""

from typing import Protocol

from torch import Tensor


class Critic(Protocol):
    def allows(self, states: Tensor) -> Tensor:
        """Whether each state can occur."""

    def ratio(self, states: Tensor) -> Tensor:
        """How much more often states like these occur in real data than in the model's samples."""
