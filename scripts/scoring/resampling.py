"""Ablations of what acts only in sampling. A release's own model is sampled again without one part.

Both sides then share their training, whose noise would hide so small a difference.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import privorl
from privorl.data.episodes import Episodes, concatenate
from privorl.model.random import Seeded
from privorl.release.label import MODEL
from privorl.release.model import ModelCard
from privorl.release.networks import load_model
from privorl.runtime.records import load_record
from privorl.sampling.output import Trained, released
from privorl.sampling.sampler import chunk_size, parts

PREFIX = "without="


def _zeroed(trained: Trained, buffers: str) -> Trained:
    model = trained.model.copy()
    for name, buffer in model.named_buffers():
        if name.rpartition(".")[2].startswith(buffers):
            buffer.zero_()
    return replace(trained, model=model)


def _encoded(trained: Trained, **update: object) -> Trained:
    encoding = trained.model.featurizer.encoding.model_copy(update=update)
    return replace(trained, model=trained.model.copy(encoding))


WITHOUT: dict[str, Callable[[Trained], Trained]] = {
    "critic": partial(replace, tables=()),
    "hazards": partial(_zeroed, buffers="hazard_offsets"),
    "returns": partial(_encoded, returns_pull=0.0),
    "shares": partial(_zeroed, buffers="offsets"),
}


def sample_without(part: str, release: Path, seed: int) -> Episodes:
    """As much data as the release has."""
    trained = WITHOUT[part](load_model(release, load_record(release / MODEL, ModelCard)))
    original, random = privorl.load(release), Seeded(seed)
    count = len(original) if trained.model.featurizer.autoregressive else original.steps
    sizes = parts(count, chunk_size(trained.model))
    return concatenate([released(trained, size, random).episodes for size in sizes])
