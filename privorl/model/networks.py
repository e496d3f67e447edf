"""The parts that networks share.

Every parameter is in a Linear layer that runs once a pass, with the unit as its input's first axis, and
nothing mixes units. Clipping relies on this.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import hardswish

from privorl.model.edm import c_in, c_noise

NOISE_FEATURES = 6
POSITION_FEATURES = 8
# Wide data gets fewer frequencies a column, since each input dilutes a clipped gradient.
MOST_FREQUENCIES = 24
# At full scale the last layer's gradient takes most of the clip norm, and the others learn from noise.
OUTPUT_SCALE = 0.2


def rows(x: Tensor) -> Tensor:
    """(unit, ..., feature) as (unit, row, feature), or as (unit, feature) when a unit has one row."""
    return x.flatten(1, -2).squeeze(1)


class FourierFeatures(nn.Module):
    """Sines and cosines of each column, which let a small network learn sharp edges (Tancik et al. 2020)."""

    frequencies: Tensor

    def __init__(self, columns: int, most: int) -> None:
        super().__init__()
        count = min(most, MOST_FREQUENCIES // max(columns, 1))
        self.register_buffer("frequencies", 1.5 * 1.6 ** torch.arange(count), persistent=False)
        self.width = 2 * columns * count

    def forward(self, x: Tensor, blur: Tensor | None = None) -> Tensor:
        phase = x[..., None, :] * self.frequencies[:, None]
        waves = torch.cat([phase.sin(), phase.cos()], -1)
        if blur is not None:
            # Their mean under noise of this deviation: waves finer than the noise fade out.
            waves = waves * torch.exp(
                -0.5 * (blur[..., None] * self.frequencies[:, None]).square().clamp(max=60)
            )
        return waves.flatten(-2)


class Residual(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + layer(hardswish(x))
        return x


def output_layer(width: int, outputs: int) -> nn.Linear:
    """Starts at zero, so that an untrained model draws from the estimated scales."""
    layer = nn.Linear(width, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def noise_features(sigma: Tensor) -> Tensor:
    level, scale = 2 * c_noise(sigma), c_in(sigma)
    return torch.cat(
        [level, scale, sigma * scale, (2 * level).sin(), (2 * level).cos(), (4 * level).sin()], -1
    )


def position_features(horizon: int, device: torch.device) -> Tensor:
    phase = torch.arange(horizon, device=device)[:, None] * 0.4 ** torch.arange(
        POSITION_FEATURES // 2, device=device
    )
    return torch.cat([phase.sin(), phase.cos()], -1)
