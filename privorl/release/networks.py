"""Saves a trained model in a release, and builds it again. It is the only part of release/ with torch."""

from pathlib import Path

import torch

from privorl.model.discriminator import Discriminator
from privorl.model.generator import Featurizer, Generator
from privorl.release.label import MODEL, WEIGHTS, Provenance, portable
from privorl.release.model import MODEL_FORMAT, ModelCard
from privorl.release.weights import has_critic, read_weights
from privorl.runtime.checkpoints import save_tensors
from privorl.runtime.records import save_record
from privorl.sampling.output import Trained


def _networks(trained: Trained) -> torch.nn.Module:
    return torch.nn.ModuleDict({"model": trained.model, "critic": trained.discriminator})  # type: ignore[dict-item]


def save_model(folder: Path, trained: Trained, provenance: Provenance) -> None:
    featurizer = trained.model.featurizer
    card = ModelCard(
        encoding=featurizer.encoding,
        config=featurizer.config,
        warnings=portable(provenance.warnings),
        tables=trained.tables,
        calibration=trained.calibration,
        estimates=trained.estimates,
        sites=provenance.sites,
        mechanisms=provenance.plan.mechanisms,
    )
    save_record(folder / MODEL, card, MODEL_FORMAT)
    save_tensors(folder / WEIGHTS, _networks(trained).state_dict())


def load_model(release: Path, card: ModelCard, device: torch.device | str = "cpu") -> Trained:
    # Checked before anything is built, as the settings alone can ask for many gigabytes.
    weights = read_weights(release, card.encoding, card.config)
    featurizer = Featurizer(card.encoding, card.config, device)
    with torch.random.fork_rng(devices=[]):
        trained = Trained(
            Generator(featurizer),
            card.tables,
            card.calibration,
            card.estimates,
            Discriminator(featurizer) if has_critic(weights) else None,
        )
    _networks(trained).load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return trained
