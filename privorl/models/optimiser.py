"""Adam with a falling rate and a moving average of the weights, on one flat vector."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.optim.adam import adam

BETAS = (0.9, 0.99)
AVERAGING = 0.99


class Optimiser:
    """The module's weights and gradients become views of `weights` and `gradient`.

    `scales` multiplies the learning rate in parts of the module.
    """

    def __init__(self, module: nn.Module, rate: float, scales: Mapping[nn.Module, float] = {}) -> None:
        parameters = list(module.parameters())
        self.weights = parameters_to_vector(parameters).detach()
        self.gradient, self._rates = torch.zeros_like(self.weights), torch.full_like(self.weights, rate)

        def views(vector: Tensor) -> dict[Tensor, Tensor]:
            parts = vector.split([parameter.numel() for parameter in parameters])
            return {p: part.view_as(p) for p, part in zip(parameters, parts, strict=True)}

        weights, gradients, rates = map(views, (self.weights, self.gradient, self._rates))
        for parameter in parameters:
            parameter.data, parameter.grad = weights[parameter], gradients[parameter]
        for part, scale in scales.items():
            for parameter in part.parameters():
                rates[parameter].mul_(scale)
        # All that a checkpoint needs.
        self.state: dict[str, Tensor] = {
            "weights": self.weights,
            "average": self.weights.clone(),
            "momentum": torch.zeros_like(self.weights),
            "variance": torch.zeros_like(self.weights),
            "updates": torch.zeros((), dtype=torch.long),
        }

    @torch.no_grad()
    def step(self, number: int, steps: int) -> None:
        """Applies `gradient` at the rate for step `number` of `steps`, and clears it."""
        state, update = self.state, torch.zeros_like(self.weights)
        moments = [state["momentum"]], [state["variance"]]
        # Torch's schedulers count their own calls, so they cannot skip the steps that a crash forfeits.
        schedule = min(1, (number + 1) / (0.02 * steps + 1)) * (1 - number / steps)
        adam(
            [update],
            [self.gradient],
            *moments,
            max_exp_avg_sqs=[],
            state_steps=[state["updates"]],
            foreach=False,
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=schedule,
            weight_decay=0,
            eps=1e-12,
            maximize=False,
        )
        self.weights.addcmul_(update, self._rates)
        # AveragedModel would copy the module and loop over its parameters, for this one line.
        updates = int(state["updates"])
        state["average"].lerp_(self.weights, 1 - min(AVERAGING, updates / (updates + 9)))
        self.gradient.zero_()

    def finish(self) -> None:
        self.weights.copy_(self.state["average"])
