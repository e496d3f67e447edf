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
from privorl.data.windows import episode_of
from privorl.method.encoding.measure import estimate_encoding
from privorl.method.planning import Allocation, calibrate
from privorl.method.training import model_objective
from privorl.model.fragments import FragmentDataset
from privorl.model.generator import Featurizer, Generator
from privorl.model.optimiser import Optimiser
from privorl.model.random import Seeded
from privorl.privacy.curator import Curator
from privorl.privacy.noise import SecureStream
from privorl.privacy.plan import Unit
from privorl.privacy.selection import Selection
from privorl.privacy.units import Units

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
    data: Episodes, curator: Curator, config: Config, steps: int, random: np.random.Generator
) -> MembershipAudit:
    budget = curator.budget
    pool = candidates(data.recode(curator.layout), budget.unit, random)
    units = Units(pool, budget.unit)
    prior = min(0.5, MEMBERS[budget.unit] / len(units))
    included = random.random(len(units)) < prior
    members = pool.select(np.flatnonzero(included if pool.people is None else included[pool.people]))

    # Scales come from all the data, as in a real run. They are the same whoever is a member.
    encoding = estimate_encoding(curator)
    encoding = encoding.model_copy(update={"steps_per_unit": pool.steps / len(units)})
    small = config.model_copy(update={**SIZES, "steps": steps, "horizon": min(config.horizon, EPISODE_STEPS)})
    featurizer = Featurizer(encoding, small, curator.device)
    count, seed = round(prior * len(units)), int(random.integers(2**31))
    rate = min(1.0, small.rows / small.horizon / count)

    def attack(epsilon: float, title: str) -> Attack:
        # The model gets the whole budget, which is more than a real run gives it.
        whole = Allocation(name="model", share=1, sample_rate=rate, steps=steps)
        plan = calibrate(budget.model_copy(update={"epsilon": epsilon}), [], [whole])
        selection = Selection(count=count, layout=curator.layout, plan=plan)
        torch.default_generator.manual_seed(seed)
        model = Generator(featurizer)
        objective = replace(model_objective(model, rate * count), title=title)
        holder = Curator.following(selection, members, curator.checkpoints)
        holder.train("model", model, objective, Optimiser(model, small.learning_rate))
        scores = -_losses(model, units, seed)
        return Attack(
            noise_multiplier=plan.gaussian("model").noise_multiplier,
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
        private=attack(budget.epsilon, "the private model of the membership test"),
        non_private=attack(math.inf, "its control, without privacy"),
    )


def candidates(data: Episodes, unit: Unit, random: np.random.Generator) -> Episodes:
    """A random choice of units, each cut to its first steps. A transition becomes a one-step episode."""
    total = len(Units(data, unit))
    chosen = np.sort(random.choice(total, min(total, MOST_UNITS), replace=False))
    people = None
    if unit == "transition":
        first, lengths = chosen, np.ones(len(chosen), np.int64)
        episodes = episode_of(data, chosen)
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
        person_ids=None,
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
    featurizer, stream = model.featurizer, SecureStream()
    dataset, losses = FragmentDataset(units.data, featurizer), []
    for part in np.array_split(np.arange(len(units)), math.ceil(len(units) / 64)):
        batch = dataset.batch(units.draw_rows(part, DRAWS, stream))
        losses.append(model(batch, _Shared(seed, featurizer.device)))
    return torch.cat(losses).nan_to_num().cpu().numpy()
