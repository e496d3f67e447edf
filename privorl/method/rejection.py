"""Trains and calibrates the discriminator by which sampling rejects states. Its mechanisms say "critic"."""

import numpy as np
import torch
from torch import Tensor

from privorl.data.episodes import Episodes
from privorl.method.mechanism import Context, Mechanism, Problem
from privorl.method.significance import threshold
from privorl.method.training import draws_per_unit, unit_weights
from privorl.model.codec import to_device
from privorl.model.discriminator import BINS, Discriminator
from privorl.model.optimiser import Optimiser
from privorl.model.random import below
from privorl.privacy.curator import Curator
from privorl.privacy.dpsgd import Objective
from privorl.privacy.sums import Histogram, Histograms
from privorl.privacy.units import Sample
from privorl.runtime.progress import say
from privorl.sampling.pilot import Pilot

DISCRIMINATOR_ROWS = 3072
CRITIC: Mechanism[None] = Mechanism(
    "critic-calibration",
    "Noisy histograms of the critic's scores on real states.",
    lambda problem: problem.share(15, 0.015) * _is_wanted(problem),
    lambda work: work.config.steps_for(work.config.critic) * work.private_step / 4,
)
LEARNING_RATE = 0.025
# The share of the discriminator's budget after which it has to show its use.
TRIAL = 0.35
LEAST_LACK = 0.02


def _is_wanted(problem: Problem) -> bool:
    config, useful = problem.config, problem.signal >= 2500 and not problem.cohort
    return bool(config.critic and problem.layout.observations and (useful or "critic" in config.chosen))


def spare_steps(curator: Curator) -> int:
    """The steps that are left after the trial. They go to the model if the discriminator fails it."""
    return int((1 - TRIAL) * curator.plan.gaussian("critic").steps)


def train_discriminator(run: Context, pilot: Pilot) -> Discriminator | None:
    """Of real states against these synthetic ones. None if a trial shows it to be of no use."""
    if not run.has(CRITIC):
        return None
    curator, featurizer = run.curator, pilot.model.featurizer
    synthetic = to_device(pilot.episodes.observations, featurizer.device)
    discriminator, mechanism, spare = (
        Discriminator(featurizer),
        curator.plan.gaussian("critic"),
        spare_steps(curator),
    )
    objective = discriminator_objective(discriminator, synthetic, mechanism.sample_rate * curator.count)

    def tabulate(chunk: Episodes, _: np.ndarray) -> list[Histogram]:
        bins = discriminator.bins(torch.tensor(chunk.observations, device=featurizer.device))
        return [Histogram(BINS, bins.cpu().numpy(), cap=featurizer.encoding.steps_per_unit)]

    def train(steps: int, share: float, suffix: str) -> tuple[np.ndarray, float, np.ndarray]:
        optimiser = Optimiser(discriminator, LEARNING_RATE)
        curator.train("critic", discriminator, objective, optimiser, steps, f"critic{suffix}")
        discriminator.set_edges(synthetic)
        real = curator.sum(
            "critic-calibration", Histograms(1, tabulate), share, f"critic-calibration{suffix}"
        )
        seen = np.bincount(discriminator.bins(synthetic).cpu().numpy(), minlength=BINS)
        return real.sums[0], real.deviation, seen

    real, noise, seen = train(mechanism.steps - spare, TRIAL if spare else 1, "")
    # The units that the lower half of the scores lacks.
    lack = (real.sum() * seen / seen.sum() - real)[: BINS // 2].sum()
    if spare and lack < max(threshold(noise * BINS**0.5 / 2), LEAST_LACK * real.sum()):
        say("Note: the discriminator cannot tell the samples from real data, so none are rejected by it.")
        return None
    if not discriminator.calibrate(real, noise, seen):
        say("Note: the discriminator tells nearly all samples from real data, so none are rejected by it.")
        return None
    if spare:
        discriminator.calibrate(*train(spare, 1 - TRIAL, "-rest"))
    return discriminator


def discriminator_objective(
    discriminator: Discriminator, synthetic: Tensor, expected_batch: float
) -> Objective:
    featurizer, config = discriminator.featurizer, discriminator.featurizer.config
    count = draws_per_unit(DISCRIMINATOR_ROWS / expected_batch, featurizer.encoding.steps_per_unit)

    def losses(sample: Sample) -> Tensor:
        real = to_device(sample.observations(count), featurizer.device)
        rivals = synthetic[below(len(synthetic), (len(real), count), sample.random)]
        weights = to_device(unit_weights(sample, featurizer.encoding), featurizer.device)
        return discriminator(real, rivals, weights.float())

    return Objective(
        "the discriminator", losses, max(1, config.micro_rows // (2 * count)), config.clip_quantile
    )
