"""The one loop that draws episodes. A source proposes steps, and checks mend or refuse them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from privorl.data.rows import CONTINUES
from privorl.sampling.lanes import Lanes, Steps

# From a position in a proposed fragment and the rows that are still valid there, to their steps.
Fragment = Callable[[int, Tensor], Steps]
# A start is drawn this many times for each unit of `effort`, and then kept whatever the checks say.
STARTS_PER_EFFORT = 3


class Source(ABC):
    """The diffusion model, or the world model."""

    # The steps in a fragment.
    horizon = 1

    @abstractmethod
    def starts(self, count: int) -> Tensor: ...

    @abstractmethod
    def propose(self, lanes: Lanes, batch: Tensor) -> Fragment: ...


class Check(ABC):
    def refuses(self, starts: Tensor) -> Tensor:
        return torch.zeros(len(starts), dtype=torch.bool, device=starts.device)

    @abstractmethod
    def __call__(self, lanes: Lanes, steps: Steps) -> Steps:
        """The steps that may be taken. The other lanes are drawn again, from where the check leaves them."""


@torch.no_grad()
def roll_out(lanes: Lanes, source: Source, checks: Sequence[Check] = (), until: int | None = None) -> Lanes:
    """Fills the lanes until each has ended, or has reached the time `until`."""
    until = until or lanes.longest
    while True:
        _start(lanes, source, checks)
        batch = ((lanes.ends == CONTINUES) & (lanes.time < until)).nonzero()[:, 0]
        if not len(batch):
            return lanes
        fragment, rows = source.propose(lanes, batch), torch.arange(len(batch), device=batch.device)
        for position in range(source.horizon):
            steps = fragment(position, rows)
            for check in checks:
                steps = check(lanes, steps)
            lanes.record(steps)
            going = (steps.rows >= 0) & (steps.ends == CONTINUES) & (lanes.time[steps.lanes] < until)
            if not len(rows := steps.rows[going]):
                break


def _start(lanes: Lanes, source: Source, checks: Sequence[Check]) -> None:
    if not len(batch := lanes.unstarted.nonzero()[:, 0]):
        return
    lanes.unstarted[batch] = lanes.cut[batch] = lanes.forced[0, batch] = False
    lanes.time[batch], lanes.limit[batch] = 0, lanes.longest
    for _ in range(round(STARTS_PER_EFFORT * lanes.featurizer.config.effort)):
        starts = lanes.states[0, batch] = source.starts(len(batch))
        refused = torch.zeros_like(batch, dtype=torch.bool)
        for check in checks:
            refused |= check.refuses(starts)
        if not len(batch := batch[refused]):
            return
    lanes.forced[0, batch] = True
