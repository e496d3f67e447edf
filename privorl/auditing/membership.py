"""The PrivORL paper's white-box attack: a unit with a low denoising loss is taken for a member."""

import math
from dataclasses import replace

import numpy as np
import torch
from sklearn.metrics import roc_auc_score, roc_curve
from torch import Tensor

from privorl.auditing.bound import guess_counts, lower_bound
from privorl.auditing.result import RATES, Attack, MembershipAudit
from privorl.config import Config
from privorl.data.episodes import Episodes
from privorl.models.fragments import Corpus
from privorl.models.generator import Generator, Vocabulary
from privorl.models.random import Seeded
from privorl.privacy.census import Budget, Census
from privorl.privacy.curator import Curator
from privorl.privacy.noise import SecureStream
from privorl.privacy.plan import Request, Unit, calibrate
from privorl.privacy.units import Units
from privorl.runtime.cluster import Cluster
from privorl.runtime.progress import track

# Few members, cut short, so that a model without privacy memorises them in seconds.
MEMBERS = {"transition": 256, "trajectory": 100, "person": 100}
EPISODE_STEPS, PERSON_EPISODES = 4, 2
FEWEST_UNITS, MOST_UNITS = 32, 2400
STEPS = 600
SIZES = {
    "width": 128,
    "depth": 2,
    "rows": 256,
    "micro_rows": 2048,
    "learning_rate": 6e-3,
    "clip_quantile": 0.9,
}
# The attack averages a unit's loss over this many noise levels.
DRAWS = 32


def audit_membership(
    data: Episodes,
    census: Census,
    budget: Budget,
    config: Config,
    steps: int,
    random: np.random.Generator,
    cluster: Cluster,
) -> MembershipAudit:
    pool = candidates(data.recode(census.layout), budget.unit, random)
    units = Units(pool, budget.unit)
    prior = min(0.5, MEMBERS[budget.unit] / len(units))
    included = random.random(len(units)) < prior
    members = pool.select(np.flatnonzero(included if pool.people is None else included[pool.people]))

    # Scales come from all the data, as in a real run. They are the same whoever is a member.
    encoding = Curator(data, census, config, cluster).estimate_encoding()
    encoding = encoding.model_copy(update={"steps_per_unit": pool.steps / len(units)})
    small = config.model_copy(update={**SIZES, "steps": steps, "horizon": min(config.horizon, EPISODE_STEPS)})
    vocabulary = Vocabulary(encoding, small, cluster.device)
    count, seed = round(prior * len(units)), int(random.integers(2**31))
    rate = min(1.0, small.rows / small.horizon / count)

    def attack(epsilon: float, title: str) -> Attack:
        # The model gets the whole budget, which is more than a real run gives it.
        request = Request(name="model", share=1, sample_rate=rate, steps=steps)
        plan = calibrate(budget.unit, epsilon, budget.delta, [], [request])
        own = Census(count=count, layout=census.layout, plan=plan, warnings=())
        torch.default_generator.manual_seed(seed)
        model = Generator(vocabulary)
        trainer = Curator(members, own, small, cluster).model_trainer(model)
        for step in track(range(steps), title):
            trainer.step(step)
        trainer.optimiser.finish()
        scores = -_losses(model, units, seed)
        return Attack(
            noise_multiplier=trainer.mechanism.noise_multiplier,
            true_positive_rates=true_positive_rates(scores, included),
            auc=float(roc_auc_score(included, scores)),
            bound=lower_bound(scores, included, prior, budget.delta, guess_counts(count)),
        )

    return MembershipAudit(
        members=int(included.sum()),
        non_members=int((~included).sum()),
        member_steps=members.steps,
        width=small.width,
        depth=small.depth,
        steps=steps,
        private=attack(budget.epsilon, "Membership (private model)"),
        non_private=attack(math.inf, "Membership (model without privacy)"),
    )


def candidates(data: Episodes, unit: Unit, random: np.random.Generator) -> Episodes:
    """A random choice of units, each cut to its first steps. A transition becomes a one-step episode."""
    total = len(Units(data, unit))
    chosen = np.sort(random.choice(total, min(total, MOST_UNITS), replace=False))
    people = None
    if unit == "transition":
        first, lengths = chosen, np.ones(len(chosen), np.int64)
        episodes = np.searchsorted(data.offsets, chosen, side="right") - 1
    else:
        episodes = chosen
        if data.people is not None:
            person = np.cumsum(np.diff(data.people, prepend=-1) > 0) - 1
            early = np.arange(len(data)) - np.searchsorted(person, person) < PERSON_EPISODES
            episodes = np.flatnonzero(early & np.isin(person, chosen))
            people = np.searchsorted(chosen, person[episodes])
        first, lengths = data.offsets[episodes], np.minimum(data.lengths[episodes], EPISODE_STEPS)
    rows = np.repeat(first - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())
    whole = first + lengths == data.offsets[episodes + 1]
    return replace(
        data,
        observations=data.observations[rows],
        actions=data.actions[rows],
        rewards=data.rewards[rows],
        next_observations=data.next_observations[rows],
        lengths=lengths,
        terminated=data.terminated[episodes] & whole,
        has_final=data.has_final[episodes] | ~whole,
        people=people,
    )


def true_positive_rates(scores: np.ndarray, included: np.ndarray) -> dict[str, float | None]:
    """None where a single false positive would already exceed the rate."""
    false, true, _ = roc_curve(included, scores, drop_intermediate=False)
    others = (~included).sum()
    return {
        name: float(true[false <= rate].max()) if others * rate >= 1 else None for name, rate in RATES.items()
    }


class _Shared:
    """The same draws for every unit, so that units' losses differ only by what they hold."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seeded = Seeded(seed, device=device)

    def uniform(self, *shape: int) -> Tensor:
        return self._seeded.uniform(*shape[1:]).expand(shape)

    def normal(self, *shape: int) -> Tensor:
        return self._seeded.normal(*shape[1:]).expand(shape)


@torch.no_grad()
def _losses(model: Generator, units: Units, seed: int) -> np.ndarray:
    vocabulary, stream = model.vocabulary, SecureStream()
    corpus, losses = Corpus(units.data, vocabulary), []
    for part in np.array_split(np.arange(len(units)), math.ceil(len(units) / 64)):
        rows = units.draw_rows(part, DRAWS, stream)
        starts = units.draw_starts(part, DRAWS, stream) if vocabulary.linked else rows
        losses.append(model(corpus.batch(starts, rows), _Shared(seed, vocabulary.device)))
    return torch.cat(losses).nan_to_num().cpu().numpy()
