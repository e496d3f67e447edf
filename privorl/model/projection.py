"""Projects states onto the equations that they have to meet."""

from collections.abc import Sequence

import torch
from torch import Tensor

from privorl.model.encoding import Law

NEWTON_STEPS = 3


class Projection:
    """Onto laws over the same columns. Each column moves in proportion to its `slack`."""

    def __init__(self, laws: Sequence[Law], slack: Tensor) -> None:
        self.columns = list(laws[0].columns)
        self.centres, self.sizes = slack.new_tensor(laws[0].centres), slack.new_tensor(laws[0].sizes)
        self.constant, self.linear, self.square = (
            slack.new_tensor([getattr(law, name) for law in laws])
            for name in ("constant", "linear", "square")
        )
        self.freedom = (slack[self.columns] / self.sizes).square()

    def __call__(self, raw: Tensor) -> Tensor:
        z = (raw[:, self.columns] - self.centres) / self.sizes
        identity = torch.eye(len(self.constant), dtype=z.dtype, device=z.device)
        for _ in range(NEWTON_STEPS):
            excess = self.constant + z @ self.linear.T + z.square() @ self.square.T
            slopes = self.linear + 2 * z[:, None] * self.square
            moves = slopes * self.freedom
            # Damped, since a law's slope vanishes at the centre of its circle.
            normal = moves @ slopes.mT + (1e-4 * self.freedom.mean() + 1e-30) * identity
            z = z - (moves.mT @ torch.linalg.solve(normal, excess[..., None]))[..., 0].clamp(-1, 1)
        result = raw.clone()
        result[:, self.columns] = z * self.sizes + self.centres
        return result
