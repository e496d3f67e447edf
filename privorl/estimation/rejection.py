"""Trains and calibrates the discriminator by which sampling rejects states. Its mechanisms say "critic"."""

import numpy as np
import torch
from torch import Tensor

from privorl.data.episodes import Episodes
from privorl.estimation.budget import DISCRIMINATOR_ROWS
from privorl.estimation.training import draws_per_unit, unit_weights
from privorl.models.discriminator import BINS, Discriminator
from privorl.models.generator import Featurizer
from privorl.models.optimiser import Optimiser
from privorl.models.random import below
from privorl.privacy.curator import Curator
from privorl.privacy.dpsgd import Objective
from privorl.privacy.sums import Histogram, Histograms
from privorl.privacy.units import Sample
from privorl.runtime.progress import say

LEARNING_RATE = 0.025


def train_discriminator(curator: Curator, featurizer: Featurizer, synthetic: Tensor) -> Discriminator | None:
    """Of real states against these synthetic ones. None if it turns out to be of no use."""
    discriminator = Discriminator(featurizer)
    expected_batch = curator.plan.gaussian("critic").sample_rate * curator.count
    objective = discriminator_objective(discriminator, synthetic, expected_batch)
    curator.train("critic", discriminator, objective, Optimiser(discriminator, LEARNING_RATE))
    discriminator.set_edges(synthetic)

    def tabulate(chunk: Episodes, _: np.ndarray) -> list[Histogram]:
        bins = discriminator.bins(torch.tensor(chunk.observations, device=featurizer.device))
        return [Histogram(BINS, bins.cpu().numpy(), cap=featurizer.encoding.steps_per_unit)]

    real = curator.sum("critic-calibration", Histograms(1, tabulate))
    seen = np.bincount(discriminator.bins(synthetic).cpu().numpy(), minlength=BINS)
    if discriminator.calibrate(real.sums[0], real.deviation, seen):
        return discriminator
    say("Note: the discriminator tells nearly all samples from real data, so none are rejected by it.")
    return None


def discriminator_objective(
    discriminator: Discriminator, synthetic: Tensor, expected_batch: float
) -> Objective:
    featurizer, config = discriminator.featurizer, discriminator.featurizer.config
    count = draws_per_unit(DISCRIMINATOR_ROWS / expected_batch, featurizer.encoding.steps_per_unit)

    def losses(sample: Sample) -> Tensor:
        real = torch.from_numpy(sample.observations(count)).to(featurizer.device)
        rivals = synthetic[below(len(synthetic), (len(real), count), sample.random)]
        weights = torch.from_numpy(unit_weights(sample, featurizer.encoding)).float()
        return discriminator(real, rivals, weights.to(featurizer.device))

    return Objective(
        "the discriminator", losses, max(1, config.micro_rows // (2 * count)), config.clip_quantile
    )
