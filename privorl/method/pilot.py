"""Samples of the model that later queries are built from. They are stored, so a resumed run asks the same."""

import torch

from privorl.data.episodes import ARRAYS, Episodes
from privorl.model.generator import Generator
from privorl.model.random import Random
from privorl.runtime.checkpoints import Checkpoints, Tensors
from privorl.sampling.rollout import unfiltered

FEWEST, MOST = 32, 16_000


def stored_pilot(model: Generator, steps: int, random: Random, saved: Checkpoints, key: str) -> Episodes:
    """Of about so many steps. Drawing them fits the model's hazard offsets, which are stored too."""
    featurizer = model.featurizer
    steps = min(steps, 100 * featurizer.config.steps + 1000)
    length = featurizer.encoding.mean_length if featurizer.autoregressive else 1

    def draw() -> Tensors:
        data = unfiltered(model, min(max(FEWEST, round(steps / length)), MOST), random)
        return model.state_dict() | {name: torch.from_numpy(getattr(data, name)) for name in ARRAYS}

    stored = saved.post_processed(key, draw)
    arrays = {name: stored.pop(name).numpy() for name in ARRAYS}
    model.load_state_dict(stored)
    return Episodes(featurizer.encoding.layout, **arrays)  # type: ignore[arg-type]
