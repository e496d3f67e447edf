"""Draws a release's transitions or episodes. All of this is post-processing."""

from dataclasses import dataclass, field

import numpy as np
import torch

from privorl.data.episodes import Episodes
from privorl.model.calibration import Calibration
from privorl.model.critic import Critic, TableCritic
from privorl.model.discriminator import Discriminator
from privorl.model.estimates import Estimates
from privorl.model.generator import Generator
from privorl.model.random import Random
from privorl.model.tables import Table
from privorl.rules import Rule
from privorl.sampling.constraints import Constraints
from privorl.sampling.drawing import Draw, join
from privorl.sampling.picker import PICKER, pick, pick_by_tilt
from privorl.sampling.returns import match_returns
from privorl.sampling.sampler import Sampler, chunk_size, parts
from privorl.sampling.subgroup import Subgroup
from privorl.sampling.targets import Influences, all_targets

MOST_REDRAWS, FEW_EPISODES = 2, 200


@dataclass(frozen=True)
class Trained:
    model: Generator
    tables: tuple[Table, ...] = ()
    calibration: Calibration | None = None
    estimates: Estimates = field(default_factory=dict)
    discriminator: Discriminator | None = None

    @property
    def critic(self) -> Critic | None:
        return self.discriminator or TableCritic.if_any(self.tables)


@torch.no_grad()
def sample(
    model: Generator, critic: Critic | None, count: int, random: Random, where: Rule | None = None
) -> Draw:
    """Exactly `count` transitions or episodes. With `where`, every first step meets that rule."""
    if where:
        # The histogram of returns is the whole population's, so a subgroup is not matched to it.
        return Subgroup(Constraints(model, random), critic, where).draw(count)
    sampler = Sampler(model, critic, random, Constraints.if_any(model, random, strict=True))
    encoding, effort = model.featurizer.encoding, model.featurizer.config.effort
    if not (model.featurizer.autoregressive and encoding.returns[0] and encoding.returns_pull):
        return sampler.draw(count)
    # A step takes nearly as long for few episodes as for three times as many, so their redraws come along.
    copies = min(1 + MOST_REDRAWS, int(effort), chunk_size(model) // count)
    copies = max(1, copies) if count <= FEW_EPISODES else 1
    first = sampler.draw(copies * count)
    draws, *spare = ([first.select(part)] for part in np.arange(copies * count).reshape(copies, -1))

    def redraw() -> Episodes:
        draws.extend(spare.pop() if spare else [sampler.draw(count)])
        return draws[-1].episodes

    # Further draws take only the effort that rejection left.
    cost = max(1, first.work / first.episodes.steps)
    redraws = max(len(spare), min(MOST_REDRAWS, int(effort / cost) - 1))
    data = match_returns(draws[0].episodes, redraw, encoding, redraws)
    forced = sum(d.forced for d in draws) / sum(d.episodes.steps for d in draws)
    return Draw(data, round(forced * data.steps))


@torch.no_grad()
def released(trained: Trained, count: int, random: Random, where: Rule | None = None) -> Draw:
    """As `sample`, but with a calibration or declared analyses they are picked from a larger pool."""
    model, critic, calibration = trained.model, trained.critic, trained.calibration
    # The estimates are the whole population's, so a subgroup is not matched to them.
    estimates = {} if where else trained.estimates
    if calibration is None and not estimates:
        return sample(model, critic, count, random, where=where)
    sampler = (
        Subgroup(Constraints(model, random), critic, where)
        if where
        else Sampler(model, critic, random, Constraints.if_any(model, random, True))
    )

    def draw(size: int) -> Draw:
        return join([sampler.draw(n) for n in parts(size, chunk_size(model))], size)

    picked = []
    for size in parts(count, PICKER.most_kept_with_analyses if estimates else PICKER.most_kept):
        wanted = max(size, PICKER.fewest_kept)
        pool = draw(PICKER.pool * wanted)
        needed = Influences.of(pool.episodes, estimates).pool_needed() * wanted if estimates else 0
        if needed > len(pool.episodes):
            pool = join([pool, draw(needed - len(pool.episodes))], needed)
        targets = all_targets(pool.episodes, wanted, calibration, estimates)
        luck = random.uniform(len(pool.episodes)).cpu().numpy()
        chosen = (pick_by_tilt if where else pick)(targets, wanted, luck)
        picked.append(pool.select(chosen[:size]))
    return join(picked, count)
