"""A release's model: model.json and model.safetensors."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import BaseModel, model_validator

from privorl.config import Config
from privorl.data.layout import Layout
from privorl.errors import InputError
from privorl.model.discriminator import Discriminator
from privorl.model.encoding import MOST_NODES, Encoding
from privorl.model.generator import Featurizer, Generator
from privorl.privacy.plan import Mechanism
from privorl.release.dictionary import Times
from privorl.release.label import MODEL, WEIGHTS, Provenance, portable, strict_json
from privorl.rules import declared_rules, parse_rule
from privorl.runtime.checkpoints import (
    Tensors,
    load_record,
    load_tensors,
    metadata,
    save_record,
    save_tensors,
)
from privorl.sampling.calibration import Calibration
from privorl.sampling.rollout import Trained

# Format 2 adds the columns' spans, the returns, the laws, the calibration and their settings.
# Format 3 adds tied times, transitions with their own time, and the mechanisms.
MODEL_FORMAT = 3
# What the header of the weights may hold.
METADATA = {"format", "privorl_format"}


class ModelCard(BaseModel, frozen=True, extra="forbid"):
    """model.json: what `sample` needs beside the weights."""

    encoding: Encoding
    config: Config
    warnings: tuple[str, ...]
    calibration: Calibration | None = None
    sites: int = 1
    # Those that made the model, so that a label cannot leave one out.
    mechanisms: tuple[Mechanism, ...] = ()

    @property
    def times(self) -> Times:
        return Times(self.encoding.own_times, self.encoding.ties)

    @model_validator(mode="after")
    def _calibration_fits(self) -> Self:
        if self.calibration:
            self.calibration.basis.check(len(self.encoding.layout.columns), self.config.level == "trajectory")
        return self

    @model_validator(mode="after")
    def _rules_fit(self) -> Self:
        layout = self.encoding.layout
        declared_rules(layout)  # which refuses faulty ones
        if any(parse_rule(text, layout).tree.size > MOST_NODES for text in self.encoding.rules):
            raise ValueError("a found rule is too long")
        return self


@dataclass(frozen=True)
class ModelFacts:
    """What a label has to agree with."""

    layout: Layout
    times: Times
    # As stored, without the defaults of later versions.
    settings: dict[str, Any]
    warnings: tuple[str, ...]
    steps_per_episode: float
    episodes_per_unit: float
    mechanisms: tuple[Mechanism, ...]
    # What shows the mechanisms of a model that does not list them. See earlier.needed_mechanisms.
    parts: set[str]
    sites: int


def _networks(trained: Trained) -> torch.nn.Module:
    return torch.nn.ModuleDict({"model": trained.model, "critic": trained.discriminator})  # type: ignore[dict-item]


def save_model(folder: Path, trained: Trained, provenance: Provenance) -> None:
    featurizer = trained.model.featurizer
    card = ModelCard(
        encoding=featurizer.encoding,
        config=featurizer.config,
        warnings=portable(provenance.warnings),
        calibration=trained.calibration,
        sites=provenance.sites,
        mechanisms=provenance.plan.mechanisms,
    )
    save_record(folder / MODEL, card, MODEL_FORMAT)
    save_tensors(folder / WEIGHTS, _networks(trained).state_dict())


def load_model(release: Path, card: ModelCard, device: torch.device | str = "cpu") -> Trained:
    tensors = load_tensors(release / WEIGHTS)
    # Before anything is built, as the settings alone can ask for many gigabytes.
    if card.config.depth * card.config.width**2 > sum(tensor.numel() for tensor in tensors.values()):
        raise _unfit(release, "it has too few weights")
    featurizer = Featurizer(card.encoding, card.config, device)
    judged = any(name.startswith("critic.") for name in tensors)
    with torch.random.fork_rng(devices=[]):
        trained = Trained(
            Generator(featurizer), Discriminator(featurizer) if judged else None, card.calibration
        )
    networks = _networks(trained)
    _check_weights(release, tensors, networks.state_dict())
    networks.load_state_dict(tensors)
    return trained


def _check_weights(release: Path, tensors: Tensors, fresh: Tensors) -> None:
    if odd := sorted(tensors.keys() ^ fresh.keys()):
        raise _unfit(release, f"{odd[0]} is {'missing' if odd[0] in fresh else 'no part of the model'}")
    for name, tensor in tensors.items():
        if (tensor.shape, tensor.dtype) != (fresh[name].shape, fresh[name].dtype):
            raise _unfit(release, f"{name} has another shape or type")
        # A threshold that was never set keeps the infinity that it starts with.
        if not (tensor.isfinite() | (tensor == fresh[name].cpu())).all():
            raise InputError(f"{release / WEIGHTS}: {name} is not finite. Get a fresh copy.")


def _unfit(release: Path, cause: str) -> InputError:
    return InputError(f"{release / WEIGHTS} does not fit {MODEL}: {cause}. Get a fresh copy.")


def open_model(release: Path) -> ModelFacts:
    """Raises unless the two files hold a model that can be sampled, and nothing else."""
    card = load_record(release / MODEL, ModelCard)
    stored, encoding = strict_json((release / MODEL).read_bytes()), card.encoding
    json.dumps(stored, allow_nan=False)  # a number such as 1e999 is read as infinity
    if not stored.keys() <= {"format", *ModelCard.model_fields}:
        raise ValueError(f"{MODEL} has other fields than its format")
    trained = load_model(release, card)
    if not metadata(release / WEIGHTS).keys() <= METADATA:
        raise ValueError(f"{WEIGHTS} has other metadata than its format")
    parts = {
        "observations": encoding.layout.observations,
        "critic": trained.discriminator is not None,
        "rules": encoding.rules or encoding.times,
        "calibration": card.calibration,
    }
    return ModelFacts(
        layout=encoding.layout,
        times=card.times,
        settings=stored["config"],
        warnings=card.warnings,
        steps_per_episode=encoding.mean_length,
        episodes_per_unit=encoding.episodes_per_unit,
        mechanisms=card.mechanisms,
        parts={name for name, part in parts.items() if part},
        sites=card.sites,
    )
