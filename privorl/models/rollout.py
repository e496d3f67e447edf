"""Draws transitions and episodes. All of this is post-processing."""

from dataclasses import dataclass

import numpy as np
import torch

from privorl.data.episodes import Episodes, concatenate
from privorl.models.discriminator import Discriminator
from privorl.models.drawing import Draw
from privorl.models.generator import Generator
from privorl.models.random import Random
from privorl.models.returns import match_returns
from privorl.models.trajectories import Rollout
from privorl.models.transitions import draw_transitions

MOST_REDRAWS = 2
# Episodes drawn side by side, and the cells that their buffers may hold.
LARGEST_BATCH, MOST_CELLS = 2560, 20_000_000
TRANSITIONS_A_CHUNK = 65_536


@dataclass(frozen=True)
class Trained:
    model: Generator
    discriminator: Discriminator | None = None


def chunk_size(model: Generator) -> int:
    """How many transitions or episodes to draw at once."""
    featurizer = model.featurizer
    if not featurizer.autoregressive:
        return TRANSITIONS_A_CHUNK
    width = featurizer.state.width + featurizer.action.width + featurizer.running_width + 3
    fitting = min(LARGEST_BATCH, MOST_CELLS // (width * len(featurizer.encoding.lengths)))
    return max(1, min(fitting, 8 * LARGEST_BATCH // featurizer.config.horizon))


@torch.no_grad()
def sample(
    model: Generator,
    discriminator: Discriminator | None,
    count: int,
    random: Random,
    fit_lengths: bool = False,
) -> Draw:
    """Exactly `count` transitions or episodes. `fit_lengths` also sets the model's hazard offsets."""
    if not model.featurizer.autoregressive:
        return draw_transitions(model, discriminator, count, random)
    first = Rollout(model, discriminator, count, random, fit_lengths)
    draws = [first.run()]

    def redraw() -> Episodes:
        draws.append(Rollout(model, discriminator, count, random, fit=False).run())
        return draws[-1].episodes

    # Further draws take only the effort that rejection left.
    cost = max(1, int(first.work.sum()) / draws[0].episodes.steps)
    redraws = 0 if fit_lengths else min(MOST_REDRAWS, int(model.featurizer.config.effort / cost) - 1)
    data = match_returns(draws[0].episodes, redraw, model.featurizer.encoding, redraws)
    forced = sum(d.forced for d in draws) / sum(d.episodes.steps for d in draws)
    return Draw(data, round(forced * data.steps))


def unfiltered(model: Generator, count: int, random: Random) -> Episodes:
    """Any number of samples with no discriminator. It fits the model's hazard offsets on the way."""
    sizes = [len(part) for part in np.array_split(np.arange(count), -(-count // chunk_size(model)))]
    return concatenate([sample(model, None, size, random, fit_lengths=True).episodes for size in sizes])
