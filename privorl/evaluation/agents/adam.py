"""Adam for small networks, where torch.optim's bookkeeping takes longer than the step."""

import math
from collections.abc import Iterable

import torch
from torch import nn


class FlatAdam:
    """The parameters and their gradients become views of one buffer each.

    Over `updates`, if given, the rate falls to zero along a cosine, which steadies the final policy.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], rate: float, updates: int | None = None) -> None:
        parameters = list(dict.fromkeys(parameters))
        self.weights = nn.utils.parameters_to_vector(parameters).detach()
        self.gradient, self.momentum, self.variance = (torch.zeros_like(self.weights) for _ in range(3))
        sizes = [parameter.numel() for parameter in parameters]
        for parameter, data, grad in zip(
            parameters, self.weights.split(sizes), self.gradient.split(sizes), strict=True
        ):
            parameter.data, parameter.grad = data.view_as(parameter), grad.view_as(parameter)
        self.rate, self.updates, self.taken = rate, updates, 0

    def zero_grad(self) -> None:
        self.gradient.zero_()

    def step(self) -> None:
        rate = self.rate * ((1 + math.cos(math.pi * self.taken / self.updates)) / 2 if self.updates else 1)
        self.taken += 1
        self.momentum.lerp_(self.gradient, 0.1)
        self.variance.mul_(0.999).addcmul_(self.gradient, self.gradient, value=0.001)
        correction = (1 - 0.999**self.taken) ** 0.5
        size = self.variance.sqrt().add_(1e-8 * correction)
        self.weights.addcdiv_(self.momentum, size, value=-rate * correction / (1 - 0.9**self.taken))
