"""What the samplers of transitions and of episodes share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from privorl.data.episodes import Episodes, concatenate
from privorl.data.layout import Layout
from privorl.model.codec import UNKNOWN
from privorl.model.generator import Generator
from privorl.model.random import Random

# Draws this many first states.
Starts = Callable[[int], Tensor]


@dataclass(frozen=True)
class Draw:
    episodes: Episodes
    # Steps that the critic did not pass, kept because the effort allowed was used up.
    forced: int = 0
    # Steps that were shown to the critic.
    work: int = 0
    # For episodes that were only begun, which of them go on.
    unfinished: np.ndarray | None = None

    def select(self, chosen: np.ndarray) -> "Draw":
        data = self.episodes.select(chosen)
        forced = round(self.forced * data.steps / self.episodes.steps)
        return Draw(data, forced, self.work, None if self.unfinished is None else self.unfinished[chosen])


def join(draws: Sequence[Draw], count: int) -> Draw:
    """The first `count` episodes of the draws."""
    data = concatenate([draw.episodes for draw in draws])
    begun = [draw.unfinished for draw in draws if draw.unfinished is not None]
    forced, work = sum(draw.forced for draw in draws), sum(draw.work for draw in draws)
    return Draw(data, forced, work, np.concatenate(begun) if begun else None).select(np.arange(count))


def enough(missing: int, found: int, tried: int, most: int) -> int:
    """How many more to draw, at the rate so far."""
    return min(most, math.ceil(max(missing, 1) * (tried + 1) / (found + 1)))


def draw_starts(model: Generator, count: int, random: Random) -> Tensor:
    featurizer = model.featurizer
    previous = torch.full((count, len(featurizer.state.sizes)), UNKNOWN, device=featurizer.device)
    values, classes = model.start.sample(previous[:, :0].float(), previous, random)
    return featurizer.state.decode(values[:, 0], classes[:, 0])


def decode_step(model: Generator, state: Tensor, values: Tensor, classes: Tensor) -> list[Tensor]:
    """The action, the reward and the next state."""
    codecs = model.featurizer.step_codecs
    parts = zip(
        codecs,
        values.split([len(codec.drawn) for codec in codecs], -1),
        classes[:, 1:].split([len(codec.sizes) for codec in codecs], -1),
        strict=True,
    )
    return [codec.decode(v, c, state if codec.changing else None) for codec, v, c in parts]


def as_episodes(layout: Layout, steps: list[Tensor], lengths: Tensor, terminated: Tensor) -> Episodes:
    # Tables hold dates and large whole numbers, which float32 would round.
    exact = layout.table or any(column.kind == "integer" for column in layout.columns)
    state, action, reward, after = (
        x.to(torch.float64 if exact else torch.float32).cpu().numpy() for x in steps
    )
    ended = terminated.cpu().numpy()
    return Episodes(
        layout, state, action, reward[:, 0], after, lengths.cpu().numpy(), ended, np.ones_like(ended)
    )
