"""Continues given episodes. What becomes of one depends on the model and on that episode alone."""

from dataclasses import replace

import numpy as np
import torch
from einops import rearrange, repeat
from torch import Tensor

from privorl.data.episodes import Episodes
from privorl.data.rows import CONTINUES
from privorl.model.critic import Critic
from privorl.model.generator import Generator
from privorl.model.random import Random
from privorl.sampling.constraints import Constraints
from privorl.sampling.lanes import Lanes, Steps
from privorl.sampling.loop import Fragment, roll_out
from privorl.sampling.sampler import Sampler
from privorl.sampling.source import ModelSource

# Next states that are drawn after a given step, of which the one whose reward is nearest is kept.
CANDIDATES = 16


def continue_episodes(model: Generator, critic: Critic | None, given: Episodes, random: Random) -> Episodes:
    """Each episode with the steps that follow it. All must be shorter than the model's longest."""
    sampler = Sampler(model, critic, random, Constraints(model, random, separate=True))
    lanes = Lanes.after(model.featurizer, given, np.ones(len(given), bool))
    lanes.given = lanes.tensor(given.lengths)
    source = _GivenFirst(model, len(given), random, sampler.starts)
    return roll_out(lanes, source, sampler.checks(lanes)).result().episodes


class _GivenFirst(ModelSource):
    """Where the state after the last given step is unknown, that step is taken again with its own values."""

    def propose(self, lanes: Lanes, batch: Tensor) -> Fragment:
        given = batch[lanes.time[batch] < lanes.given[batch]]
        if not len(given):
            return super().propose(lanes, batch)
        steps = self._outcomes(lanes, given)
        return lambda *_: steps

    def _outcomes(self, lanes: Lanes, batch: Tensor) -> Steps:
        """The reward's number is drawn after the next state, so that is matched and cannot be set."""
        time, copies = lanes.time[batch], batch.repeat_interleave(CANDIDATES)
        action, reward = lanes.actions[time + 1, batch], lanes.rewards[time + 1, batch]
        done = [
            codec.encode(repeat(x, "row value -> (row n) value", n=CANDIDATES))
            for codec, x in ((lanes.featurizer.action, action), (lanes.featurizer.reward, reward))
        ]
        wanted, known, classes = (torch.cat(part, 1) for part in zip(*done, strict=True))
        past = lanes.state(copies), lanes.history(copies)
        values, classes = self.model.draw_outcomes(*past, wanted, known, classes, self.random)
        errors = ((values[:, : wanted.shape[1]] - wanted) * known).square().sum(1)
        nearest = rearrange(errors, "(row n) -> row n", n=CANDIDATES).argmin(1)
        chosen = CANDIDATES * torch.arange(len(batch), device=batch.device) + nearest
        steps = self.decode(lanes, batch, values[chosen], classes[chosen])
        ends = self.within_limit(lanes, batch, time, torch.full_like(batch, CONTINUES))
        return replace(steps, action=action, reward=reward, ends=ends)
