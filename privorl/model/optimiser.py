"""Adam or SOAP, with a falling rate and a moving average of the weights, on one flat vector."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from privorl.model.eigenbasis import Eigenbasis

BETAS = (0.9, 0.99)
AVERAGING = 0.99


class Optimiser:
    """The module's weights and gradients become views of `weights` and `gradient`.

    `scales` multiplies the learning rate in parts of the module. SOAP (Vyas et al. 2025) is Adam in the
    eigenbasis of each layer's gradients. It is more precise without noise, and no better with it.
    """

    def __init__(
        self, module: nn.Module, rate: float, scales: Mapping[nn.Module, float] = {}, soap: bool = False
    ) -> None:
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
        self._basis = Eigenbasis(module) if soap else None
        # All that a checkpoint needs.
        self.state: dict[str, Tensor] = {
            "weights": self.weights,
            "average": self.weights.clone(),
            "momentum": torch.zeros_like(self.weights),
            "variance": torch.zeros_like(self.weights),
            "updates": torch.zeros((), dtype=torch.long),
            **(self._basis.state if self._basis else {}),
        }

    @torch.no_grad()
    def step(self, number: int, steps: int) -> None:
        """Applies `gradient` at the rate for step `number` of `steps`, and clears it."""
        state, basis = self.state, self._basis
        momentum, variance, updates = state["momentum"], state["variance"], int(state["updates"].add_(1))
        gradient = basis.enter(self.gradient, updates, momentum, variance) if basis else self.gradient
        # torch.optim takes over a second to import, for these lines.
        momentum.lerp_(gradient, 1 - BETAS[0])
        variance.mul_(BETAS[1]).addcmul_(gradient, gradient, value=1 - BETAS[1])
        size = variance.div(1 - BETAS[1] ** updates).sqrt_().add_(1e-12)
        update = basis.leave(momentum, size) if basis else momentum / size
        schedule = min(1, (number + 1) / (0.02 * steps + 1)) * (1 - number / steps)
        self.weights.addcmul_(update, self._rates, value=-schedule / (1 - BETAS[0] ** updates))
        state["average"].lerp_(self.weights, 1 - min(AVERAGING, updates / (updates + 9)))
        self.gradient.zero_()

    def finish(self) -> None:
        self.weights.copy_(self.state["average"])
