"""The denoiser of the PrivORL paper's trajectory level."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import hardswish, layer_norm, scaled_dot_product_attention

from privorl.model.networks import POSITION_FEATURES, output_layer, position_features


class TransformerDenoiser(nn.Module):
    """One token a step. Attention stays inside a fragment."""

    def __init__(self, inputs: int, outputs: int, horizon: int, width: int, depth: int) -> None:
        super().__init__()
        self.first = nn.Linear(inputs + POSITION_FEATURES, width)
        self.layers = nn.ModuleList(_TransformerLayer(width, horizon) for _ in range(depth))
        self.last = output_layer(width, outputs)

    def forward(self, x: Tensor, context: Tensor | None) -> Tensor:
        positions = position_features(x.shape[2], x.device).expand(*x.shape[:3], -1)
        hidden = self.first(torch.cat([x, positions], -1).flatten(1, 2))
        if context is not None:
            hidden = hidden + context.repeat_interleave(x.shape[2], 1)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.last(hidden).view(*x.shape[:3], -1)


class _TransformerLayer(nn.Module):
    def __init__(self, width: int, horizon: int) -> None:
        super().__init__()
        self.horizon = horizon
        self.attend, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = rearrange(
            self.attend(layer_norm(x, x.shape[-1:])),
            "unit (fragment step) (part head feature) -> part (unit fragment) head step feature",
            step=self.horizon,
            part=3,
            head=4,
        )
        attended = rearrange(
            scaled_dot_product_attention(query, key, value),
            "(unit fragment) head step feature -> unit (fragment step) (head feature)",
            unit=len(x),
        )
        x = x + self.merge(attended)
        return x + self.narrow(hardswish(self.widen(layer_norm(x, x.shape[-1:]))))
