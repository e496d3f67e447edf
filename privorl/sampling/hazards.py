"""Fits how often episodes end at each time, so that their lengths match the noisy histogram."""

import torch
from torch import Tensor

from privorl.data.rows import CONTINUES, TERMINATES, TRUNCATES
from privorl.model.generator import Generator

MOST_NUDGE = 8.0
# So many episodes at one time are not all about to end.
CROWD = 16


class HazardFit:
    """Fits the offsets at each time that is `due`, from the logits of all the episodes that reach it."""

    def __init__(self, model: Generator) -> None:
        self.offsets, self.decisiveness = model.hazard_offsets.clone(), 0.0
        self.targets = hazards(model.featurizer.encoding.lengths).to(model.featurizer.device)
        self.due: set[int] = set()
        self._reached = 0
        self._crowd: Tensor | None = None

    def leave_room(self, ending: int, overruns: Tensor) -> None:
        """At each time, this share of the steps that continue is made to end by the last time."""
        continuing, own = self.targets[:, CONTINUES], self.targets[:, ending]
        room = torch.minimum(continuing * overruns / (1 - overruns).clamp(min=1e-3), 0.999 * own)
        continuing += room
        own -= room

    def __call__(self, time: int, logits: Tensor) -> None:
        if time not in self.due:
            return
        self.due.remove(time)
        self._reached = max(self._reached, time + 1)
        if self._crowd is None or len(logits) >= CROWD:
            self._crowd = logits
        self._fit(time, logits)

    def finish(self) -> None:
        """Fits the times that no episode reached. A larger draw would run past a time limit there."""
        for time in range(self._reached, len(self.targets)):
            if self._crowd is not None and self.targets[time, TRUNCATES] > 0:
                self._fit(time, self._crowd)

    def _fit(self, time: int, logits: Tensor) -> None:
        offsets = _match(logits, self.targets[time])
        # The more the state decides whether an episode ends, the less may a noisy histogram overrule it.
        spread = (logits[:, TERMINATES] - logits[:, CONTINUES]).std(correction=0)
        self.decisiveness = max(self.decisiveness, float(spread))
        if self.targets[time, CONTINUES] > 0:
            centre, room = float(offsets[CONTINUES]), MOST_NUDGE / (1 + self.decisiveness)
            offsets[TERMINATES].clamp_(centre - room, centre + room)
        self.offsets[time] = offsets


def ending_at_limit(lengths: tuple[tuple[float, float], ...]) -> int:
    """An episode that is cut short is truncated, unless the data knows no such ending."""
    return TRUNCATES if any(truncated for _, truncated in lengths) else TERMINATES


def hazards(lengths: tuple[tuple[float, float], ...]) -> Tensor:
    """For each time, the chances that an episode still going continues, terminates and is truncated."""
    ending = torch.tensor(lengths, dtype=torch.float64)
    reaching = ending.sum(1).flip(0).cumsum(0).flip(0)
    continuing = torch.cat([reaching[1:], reaching.new_zeros(1)])
    return (torch.cat([continuing[:, None], ending], 1) / reaching[:, None]).float()


def _match(logits: Tensor, target: Tensor) -> Tensor:
    """Offsets under which the rows' mean probabilities are the target's, by proportional fitting."""
    offsets = torch.zeros_like(target)
    possible = target > 0
    if possible.sum() > 1:
        logits, wanted, found = logits[:, possible], target[possible], offsets[possible]
        for _ in range(40):
            correction = (wanted / (logits + found).softmax(-1).mean(0).clamp(min=1e-20)).log()
            found += correction
            if correction.abs().max() < 0.01:
                break
        offsets[possible] = found
    return offsets
