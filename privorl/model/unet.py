"""A temporal U-Net (as in Janner et al. 2022), which the PrivORL paper compares with its transformer."""

import torch
from torch import Tensor, nn
from torch.nn.functional import hardswish, layer_norm, pad

from privorl.model.networks import POSITION_FEATURES, output_layer, position_features


class UnetDenoiser(nn.Module):
    """Halves a fragment's steps `depth` times, and doubles them again."""

    def __init__(self, inputs: int, outputs: int, horizon: int, width: int, depth: int) -> None:
        super().__init__()
        self.first = nn.Linear(inputs + POSITION_FEATURES, width)
        self.down, self.up = (nn.ModuleList(_Convolution(width) for _ in range(depth)) for _ in range(2))
        self.middle, self.last = _Convolution(width), output_layer(width, outputs)

    def forward(self, x: Tensor, context: Tensor | None) -> Tensor:
        positions = position_features(x.shape[2], x.device).expand(*x.shape[:3], -1)
        hidden, skipped = self.first(torch.cat([x, positions], -1)), []
        if context is not None:
            hidden = hidden + context[:, :, None]
        for layer in self.down:
            skipped.append(hidden := layer(hidden))
            hidden = hidden[:, :, ::2]
        hidden = self.middle(hidden)
        for layer, skip in zip(self.up, reversed(skipped), strict=True):
            hidden = layer(skip + hidden.repeat_interleave(2, 2)[:, :, : skip.shape[2]])
        return self.last(hidden)


class _Convolution(nn.Module):
    """Over three steps of one fragment. It is a Linear layer, since clipping covers only those."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(3 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        padded = pad(hardswish(layer_norm(x, x.shape[-1:])), (0, 0, 1, 1))
        return x + self.linear(torch.cat([padded[:, :, :-2], padded[:, :, 1:-1], padded[:, :, 2:]], -1))
