"""The default denoiser."""

from einops import rearrange
from torch import Tensor, nn

from privorl.models.networks import OUTPUT_SCALE, Residual, output_layer, rows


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
