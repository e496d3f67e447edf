"""Gradient canaries through the real DP-SGD step, and through three broken ones."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from privorl.auditing.bound import Bound, ceiling, guess_counts, lower_bound
from privorl.auditing.result import CanaryAudit
from privorl.data.episodes import Episodes
from privorl.data.layout import Layout, numbers
from privorl.model.optimiser import Optimiser
from privorl.privacy.dpsgd import DpSgd, Objective
from privorl.privacy.plan import Gaussian, Plan, total_epsilon
from privorl.privacy.units import Sample, Units
from privorl.runtime.cluster import Cluster
from privorl.runtime.progress import track

CONTROLS = ("no noise", "a quarter of the noise", "clipping per fragment")
FRAGMENTS = 8
# A canary owns one weight of a square Linear layer. A bound of ε needs about 5 e^ε canaries, but only those
# that join cost a gradient, so few of them do.
SMALLEST_SIDE, LARGEST_SIDE, CANARIES_PER_ODDS = 176, 368, 8
JOINING = 2048
# Each canary that joins costs the bound δ of its risk of error, so fewer join at a large δ.
DELTA_RISK = 0.007
# Above any clip norm, so that a canary uses all of its sensitivity, and next to none of it on the bias.
LOUDNESS = 1e4


class _ClipsEachFragment(DpSgd):
    """What flattening (unit, fragment) inside a model does: each fragment passes for a unit."""

    def sample(self) -> np.ndarray:
        return super().sample().repeat(FRAGMENTS)


def audit_canaries(plan: Plan, random: np.random.Generator, cluster: Cluster) -> CanaryAudit:
    assert plan.epsilon is not None
    mechanism = plan.gaussian("model")
    wanted = math.sqrt(CANARIES_PER_ODDS * math.exp(min(plan.epsilon, 20)))
    side = min(max(math.ceil(wanted), SMALLEST_SIDE), LARGEST_SIDE)
    # In a short run most units are never sampled, so more have to join for as many to leave a trace.
    sampled = 1 - (1 - mechanism.sample_rate) ** mechanism.steps
    joining = min(JOINING * (SMALLEST_SIDE / side) / sampled, DELTA_RISK / plan.delta)
    prior = min(0.5, joining / side**2)
    counts = guess_counts(side**2 * prior * sampled)

    def attack(trainer: str) -> Bound:
        included = random.random(side**2) < prior
        scores = _scores(_trainer(trainer, mechanism, side, included, cluster), side**2, trainer)
        return lower_bound(scores, included, prior, plan.delta, counts)

    return CanaryAudit(
        mechanism=mechanism,
        claim=total_epsilon([mechanism], plan.delta),
        canaries=side**2,
        prior=prior,
        ceiling=ceiling(side**2, prior, plan.delta, counts),
        real=attack("real"),
        controls={name: attack(name) for name in CONTROLS},
    )


def _trainer(name: str, mechanism: Gaussian, side: int, included: np.ndarray, cluster: Cluster) -> DpSgd:
    layer = nn.Linear(side, side).to(cluster.device)
    units = Units(numbered(np.flatnonzero(included)), "transition")
    loud = LOUDNESS * torch.eye(side, device=cluster.device)
    kind, fragments = (_ClipsEachFragment, 1) if name == "clipping per fragment" else (DpSgd, FRAGMENTS)
    noise = mechanism.noise_multiplier * {"no noise": 0, "a quarter of the noise": 0.25}.get(name, 1)

    def losses(sample: Sample) -> Tensor:
        own = torch.from_numpy(sample.observations(fragments)[..., 0]).long().to(cluster.device)
        return layer(loud[own % side]).gather(2, (own // side)[..., None]).mean((1, 2))

    objective = Objective(name, losses, micro_batch=1024 // fragments, clip_quantile=0.5)
    mechanism = mechanism.model_copy(update={"noise_multiplier": noise})
    return kind(layer, objective, Optimiser(layer, 1e-3), mechanism, units, max(1, len(units)), cluster)


def numbered(places: np.ndarray) -> Episodes:
    """An episode of one step for each canary, whose observation is its number."""
    layout, ended = Layout(observations=numbers("canary", 1), actions=()), np.ones(len(places), bool)
    states, lengths = places[:, None].astype(np.float64), np.ones(len(places), np.int64)
    return Episodes(layout, states, states[:, :0], states[:, 0], states, lengths, ended, ended)


def _scores(trainer: DpSgd, canaries: int, name: str) -> np.ndarray:
    """Each canary's log likelihood ratio, from the noised sums alone. Every trainer meets the same attack."""
    rate = trainer.mechanism.sample_rate
    total = torch.zeros(canaries, device=trainer.cluster.device)
    absent = total.new_tensor(1 - rate).log()
    for step in track(range(trainer.mechanism.steps), f"Canaries ({name})"):
        seen = trainer.step(step)[:canaries]
        # Nearly all of a sum is noise, so the attacker measures the noise and need not trust the plan.
        variance = (seen.dot(seen) / canaries).clamp(min=0.01)
        total += torch.logaddexp((seen - 0.5).div_(variance).add_(math.log(rate)), absent)
    return total.cpu().numpy()
