"""The world model as a source of steps for the one sampling loop."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from privorl.data.episodes import Episodes, concatenate
from privorl.data.rows import CONTINUES, TERMINATES, TRUNCATES
from privorl.method.world.model import World
from privorl.method.world.parts import Steps
from privorl.model.critic import Critic
from privorl.model.random import Seeded
from privorl.sampling import lanes as sampling
from privorl.sampling.lanes import Lanes
from privorl.sampling.loop import Fragment, Source, roll_out
from privorl.sampling.rewinding import Rewinding
from privorl.sampling.sampler import MOST_CELLS, parts

# An excursion's length, and how many times as widely as usual states its starts are scattered.
EXCURSION_STEPS, SCATTERS = 6, (1.5, 3.0)
# Fills in the action, the next state, the termination and the reward.
Complete = Callable[[Steps, np.random.Generator], Steps]


class Rollouts(NamedTuple):
    episodes: Episodes
    # For curiosity to choose from.
    excursions: Episodes
    # Whether the tables showed places that the world model has to be kept out of.
    has_walls: bool
    # Whether its rare states come from actions, and not from its own errors.
    has_true_mishaps: bool
    # Whether the world model left little to chance in these.
    knows_dynamics: bool
    knows_rewards: bool


class WorldSource(Source):
    """An episode that has not terminated is truncated at a length that is drawn beforehand."""

    def __init__(
        self, world: World, complete: Complete, lengths: np.ndarray, rng: np.random.Generator
    ) -> None:
        self.world, self.complete, self.lengths, self.rng = world, complete, torch.from_numpy(lengths), rng
        self.traits: Tensor | None = None

    def starts(self, count: int) -> Tensor:
        drawn = torch.from_numpy(self.world.starts.draw(count, self.rng))
        states, traits = drawn.tensor_split([len(self.world.encoding.layout.observations)], 1)
        # The first starts are those of all the lanes. One that a critic replaces keeps its traits.
        if self.traits is None:
            self.traits = traits
            if self.world.traits.has_length:
                # The trait only ranks the episodes, so the lengths keep their histogram and its tail.
                self.lengths[traits[:, -1].argsort()] = self.lengths.sort().values
                traits[:, -1] = self.lengths
        return states

    def propose(self, lanes: Lanes, batch: Tensor) -> Fragment:
        assert self.traits is not None
        history = lanes.history(batch)
        known = [x.numpy() for x in (lanes.state(batch), *history, self.traits[batch])]
        steps = self.complete(Steps(*known), self.rng)
        ends = torch.where(history.time + 1 >= self.lengths[batch], TRUNCATES, CONTINUES)
        ends[torch.from_numpy(steps.terminated[:, 0] > 0)] = TERMINATES
        action, reward, after = map(torch.from_numpy, (steps.action, steps.reward, steps.after))
        proposed = sampling.Steps(batch, action, reward, after, ends, torch.full_like(batch, -1))
        return lambda *_: proposed


def excursions(world: World, rows: int, rng: np.random.Generator, critic: Critic) -> Episodes:
    """Short episodes from widely scattered states. The critic keeps those that can be real."""
    scattered, length, drawn = copy(world), min(EXCURSION_STEPS, len(world.featurizer.encoding.lengths)), []
    for scatter in SCATTERS:
        scattered.starts = replace(world.anywhere, covariance=scatter**2 * world.anywhere.covariance)
        drawn.append(rollouts(scattered, max(1, rows // length // len(SCATTERS)), rng, critic, length))
    data = concatenate(drawn)
    # The loop keeps a start in the end, whatever the critic says.
    chances = critic.ratio(torch.from_numpy(data.observations[data.offsets[:-1]])).numpy()
    return data.select(np.flatnonzero(rng.random(len(data)) < chances))


def rollouts(
    world: World,
    count: int,
    rng: np.random.Generator,
    critic: Critic | None = None,
    longest: int | None = None,
) -> Episodes:
    """Episodes, or at transition level episodes of one step."""
    chances = np.array(world.featurizer.encoding.lengths)
    truncation = chances[:, 1] / chances.sum(1)[::-1].cumsum()[::-1]
    truncation[-1] = 1
    ended_by = 1 - np.cumprod(1 - truncation)
    random, drawn = Seeded(int(rng.integers(2**32))), []
    cells = len(chances) * (len(world.encoding.layout.columns) + world.featurizer.running_width)
    for size in parts(count, max(1, MOST_CELLS // cells)):
        lanes = Lanes(world.featurizer, size)
        lengths = np.minimum(1 + np.searchsorted(ended_by, rng.random(size)), longest or len(chances))
        checks = [Rewinding(critic, lanes, random, truncates=True)] if critic else []
        drawn.append(
            roll_out(lanes, WorldSource(world, world.complete, lengths, rng), checks).result().episodes
        )
    return concatenate(drawn)
