"""Continues given episodes. What becomes of one depends on the model and on that episode alone."""

import numpy as np
import torch
from einops import rearrange, repeat
from torch import Tensor

from privorl.data.episodes import Episodes
from privorl.model.conditional import CONTINUES, TRUNCATES
from privorl.model.discriminator import Discriminator
from privorl.model.generator import Generator
from privorl.model.random import Random
from privorl.sampling.constrained import ConstrainedRollout
from privorl.sampling.constraints import Constraints
from privorl.sampling.hazards import HazardFit
from privorl.sampling.rows import Draft

# Next states that are drawn after a given step, of which the one whose reward is nearest is kept.
CANDIDATES = 16


@torch.no_grad()
def continue_episodes(
    model: Generator, discriminator: Discriminator | None, given: Episodes, random: Random
) -> Episodes:
    """Each episode with the steps that follow it. All must be shorter than the model's longest."""
    rollout = _Continuation(Constraints(model, random, separate=True), discriminator, given.lengths)
    return rollout.resume(given, np.ones(len(given), bool)).episodes


class _Continuation(ConstrainedRollout):
    """Where the state after the last given step is unknown, that step is taken again with its own values."""

    def __init__(
        self, constraints: Constraints, discriminator: Discriminator | None, known: np.ndarray
    ) -> None:
        super().__init__(constraints, discriminator, len(known), constraints.starts)
        self.known = self._tensor(known)

    def _extend(self, batch: Tensor, until: int, fit: HazardFit | None) -> None:
        given = self.time[batch] < self.known[batch]
        if given.any():
            self._take(batch[given], *self._outcomes(batch[given]))
        if not given.all():
            super()._extend(batch[~given], until, fit)

    def _outcomes(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """The reward's number is drawn after the next state, so that is matched and cannot be set."""
        state, history = self._link(batch.repeat_interleave(CANDIDATES))
        done = [
            codec.encode(repeat(x[self.known[batch], batch], "row value -> (row n) value", n=CANDIDATES))
            for codec, x in ((self.featurizer.action, self.actions), (self.featurizer.reward, self.rewards))
        ]
        wanted, known, classes = (torch.cat(part, 1) for part in zip(*done, strict=True))
        values, classes = self.model.draw_outcomes(state, history, wanted, known, classes, self.random)
        errors = ((values[:, : wanted.shape[1]] - wanted) * known).square().sum(1)
        nearest = rearrange(errors, "(row n) -> row n", n=CANDIDATES).argmin(1)
        chosen = CANDIDATES * torch.arange(len(batch), device=batch.device) + nearest
        return values[chosen], classes[chosen]

    def _decode(self, batch: Tensor, values: Tensor, classes: Tensor) -> list[Tensor]:
        action, reward, after, ends = super()._decode(batch, values, classes)
        time = self.time[batch]
        given = time < self.known[batch]
        action[given], reward[given] = (x[time + 1, batch][given] for x in (self.actions, self.rewards))
        return [action, reward, after, self._end(batch, time, ends.masked_fill(given, CONTINUES))]

    def _draft(self, batch: Tensor, action: Tensor, reward: Tensor, ends: Tensor) -> Draft:
        draft, time = super()._draft(batch, action, reward, ends), self.time[batch]
        draft.costs[(time == self.floor[batch]).cpu().numpy(), self.constraints.form.state] = np.inf
        draft.costs[(time < self.known[batch]).cpu().numpy()] = np.inf
        return draft

    def _needed(self, batch: Tensor) -> np.ndarray:
        return np.maximum(super()._needed(batch), (self.time[batch] < self.known[batch]).cpu().numpy())

    def _give_up(self, batch: Tensor) -> None:
        self.time[batch], self.ends[batch] = self.known[batch], TRUNCATES
