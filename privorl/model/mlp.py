"""The default denoiser."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from einops import rearrange
from torch import Tensor, nn

from privorl.model.edm import OUTPUTS
from privorl.model.networks import (
    NOISE_FEATURES,
    OUTPUT_SCALE,
    FourierFeatures,
    Residual,
    noise_features,
    output_layer,
    rows,
)


class MlpDenoiser(nn.Module):
    """Sees a whole fragment at once."""

    def __init__(self, inputs: int, outputs: int, horizon: int, width: int, depth: int) -> None:
        super().__init__()
        self.first = nn.Linear(horizon * inputs, width)
        self.body = Residual(width, depth)
        self.last = output_layer(width, horizon * outputs)

    def forward(self, x: Tensor, context: Tensor | None) -> Tensor:
        hidden = self.first(rows(rearrange(x, "unit fragment step feature -> unit fragment (step feature)")))
        if context is not None:
            hidden = hidden + rows(context)
        # No activation at the end, so that linear dynamics pass straight through.
        return self.last(OUTPUT_SCALE * self.body(hidden)).view(*x.shape[:3], -1)


class FoldedMlp:
    """The denoiser of single steps, rearranged for a sampler's many calls on the same rows.

    What does not change between calls is computed once, and the last residual layer, which no activation
    follows, is folded into the output. Values are (number, row), so that narrow ones lie together in memory.
    """

    def __init__(
        self,
        mlp: MlpDenoiser,
        linked: nn.Linear | None,
        fourier: FourierFeatures,
        link: Tensor,
        given: Tensor,
    ) -> None:
        numbers, width = mlp.last.out_features // OUTPUTS, mlp.first.out_features
        of_values, of_given, self.of_noise, self.of_waves = mlp.first.weight.split(
            [numbers, given.shape[1], NOISE_FEATURES, fourier.width], 1
        )
        self.fourier, self.numbers = fourier, numbers
        self.fixed = torch.mm(of_given, given.T)
        if linked:
            self.fixed.addmm_(linked.weight, link.T)
        self.bias = mlp.first.bias + linked.bias if linked else mlp.first.bias
        # A row of ones under each input carries the bias.
        self.first = torch.column_stack([of_values, self.bias])
        self.inputs = given.new_ones((numbers + 1, len(given)))
        self.stack = given.new_empty((2 * width + 1, len(given)))
        self.stack[-1] = 1
        self.hidden, self.active, self.with_ones = (
            self.stack[:width],
            self.stack[width:-1],
            self.stack[width:],
        )
        *self.layers, folded = (torch.column_stack([x.weight, x.bias]) for x in mlp.body.layers)  # type: ignore[list-item]
        last = OUTPUT_SCALE * mlp.last.weight
        self.last = torch.column_stack([last, last @ folded])
        self.last[:, -1] += mlp.last.bias
        self._values, self._first_bias = self.inputs[:-1], self.first[:, -1]

    def __call__(self, y: Tensor, angle: float) -> Sequence[Tensor]:
        sigma, noise = _noise_at(angle, y.device)
        self._values.copy_(y)
        self._first_bias.copy_(torch.addmv(self.bias, self.of_noise, noise))
        torch.addmm(self.fixed, self.first, self.inputs, out=self.hidden)
        if self.fourier.width:
            self.hidden.addmm_(self.of_waves, self.fourier(y.T / math.cos(angle), sigma).T)
        for layer in self.layers:
            torch.ops.aten.hardswish.out(self.hidden, out=self.active)
            self.hidden.addmm_(layer, self.with_ones)
        torch.ops.aten.hardswish.out(self.hidden, out=self.active)
        return torch.mm(self.last, self.stack).view(OUTPUTS, self.numbers, -1).unbind()


@lru_cache(4096)
def _noise_at(angle: float, device: torch.device) -> tuple[Tensor, Tensor]:
    sigma = torch.tensor([math.tan(angle)], device=device)
    return sigma, noise_features(sigma)
