"""What the samplers of transitions and of episodes share."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from privorl.data.episodes import Episodes
from privorl.models.encoding import UNKNOWN
from privorl.models.generator import Generator
from privorl.models.random import Random


@dataclass(frozen=True)
class Draw:
    episodes: Episodes
    # Steps that the discriminator did not pass, kept because the effort allowed was used up.
    forced: int = 0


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


def as_episodes(model: Generator, steps: list[Tensor], lengths: Tensor, terminated: Tensor) -> Episodes:
    layout = model.featurizer.encoding.layout
    # Tables hold dates and large whole numbers, which float32 would round.
    exact = layout.table or any(column.kind == "integer" for column in layout.columns)
    state, action, reward, after = (
        x.to(torch.float64 if exact else torch.float32).cpu().numpy() for x in steps
    )
    ended = terminated.cpu().numpy()
    return Episodes(
        layout, state, action, reward[:, 0], after, lengths.cpu().numpy(), ended, np.ones_like(ended)
    )
