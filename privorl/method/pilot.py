"""Samples of the model that later queries are built from. They are stored, so a resumed run asks the same."""

from collections.abc import Callable

import torch

from privorl.config import Config
from privorl.data.episodes import ARRAYS, Episodes
from privorl.data.layout import Layout
from privorl.method.mechanism import Context
from privorl.model.generator import Generator
from privorl.runtime.checkpoints import Tensors
from privorl.sampling.pilot import Pilot, draw_pilot

FEWEST, MOST = 32, 16_000


def pilot_rows(config: Config, wanted: int) -> int:
    """Fewer for a model that had few steps, since it is only a trial."""
    return min(wanted, 100 * max(config.steps, config.steps_for(config.warm_start)) + 1000)


def pilot_count(model: Generator, rows: int) -> int:
    """The episodes or transitions that have about so many rows."""
    featurizer = model.featurizer
    rows = pilot_rows(featurizer.config, rows)
    return max(FEWEST, round(rows / featurizer.encoding.mean_length)) if featurizer.autoregressive else rows


def stored_pilot(run: Context, model: Generator, rows: int, key: str) -> Pilot:
    return stored(run, model, key, lambda: draw_pilot(model, min(pilot_count(model, rows), MOST), run.random))


def stored(run: Context, like: Generator, key: str, draw: Callable[[], Pilot]) -> Pilot:
    def tensors() -> Tensors:
        pilot = draw()
        return pilot.model.state_dict() | as_tensors(pilot.episodes)

    found, model = run.curator.checkpoints.post_processed(key, tensors), like.copy()
    model.load_state_dict({name: tensor for name, tensor in found.items() if name not in ARRAYS})
    return Pilot(as_episodes(found, like.featurizer.encoding.layout), model)


def as_tensors(data: Episodes) -> Tensors:
    return {name: torch.from_numpy(getattr(data, name)) for name in ARRAYS}


def as_episodes(tensors: Tensors, layout: Layout) -> Episodes:
    return Episodes(layout, **{name: tensors[name].numpy() for name in ARRAYS})  # type: ignore[arg-type]
