"""Draws transitions and episodes. All of this is post-processing."""

from dataclasses import dataclass

import numpy as np
import torch

from privorl.data.episodes import Episodes, concatenate
from privorl.data.rules import Rule
from privorl.models.constraints import Constraints
from privorl.models.discriminator import Discriminator
from privorl.models.drawing import Draw
from privorl.models.generator import Generator
from privorl.models.random import Random
from privorl.models.returns import match_returns
from privorl.models.sampler import Sampler, chunk_size
from privorl.models.subgroup import Subgroup

MOST_REDRAWS = 2


@dataclass(frozen=True)
class Trained:
    model: Generator
    discriminator: Discriminator | None = None


@torch.no_grad()
def sample(
    model: Generator,
    discriminator: Discriminator | None,
    count: int,
    random: Random,
    fit_lengths: bool = False,
    where: Rule | None = None,
) -> Draw:
    """Exactly `count` transitions or episodes.

    `fit_lengths` is for a pilot. It sets the model's hazard offsets, and keeps rules only as far as it can.
    With `where`, every first step meets that rule.
    """
    if where:
        # The histogram of returns is the whole population's, so a subgroup is not matched to it.
        return Subgroup(Constraints(model, random), discriminator, where).draw(count)
    sampler = Sampler(model, discriminator, random, Constraints.if_any(model, random, not fit_lengths))
    if not model.featurizer.autoregressive:
        return sampler.draw(count)
    draws = [sampler.fit(count) if fit_lengths else sampler.draw(count)]

    def redraw() -> Episodes:
        draws.append(sampler.draw(count))
        return draws[-1].episodes

    # Further draws take only the effort that rejection left.
    cost = max(1, draws[0].work / draws[0].episodes.steps)
    redraws = 0 if fit_lengths else min(MOST_REDRAWS, int(model.featurizer.config.effort / cost) - 1)
    data = match_returns(draws[0].episodes, redraw, model.featurizer.encoding, redraws)
    forced = sum(d.forced for d in draws) / sum(d.episodes.steps for d in draws)
    return Draw(data, round(forced * data.steps))


def unfiltered(model: Generator, count: int, random: Random) -> Episodes:
    """Any number of samples with no discriminator. It fits the model's hazard offsets on the way."""
    sizes = [len(part) for part in np.array_split(np.arange(count), -(-count // chunk_size(model)))]
    return concatenate([sample(model, None, size, random, fit_lengths=True).episodes for size in sizes])
