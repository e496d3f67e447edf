"""Samples for the method's own use. On the way, their lengths are fitted to the histogram."""

from typing import NamedTuple

import torch

from privorl.data.episodes import Episodes, concatenate
from privorl.model.critic import Critic
from privorl.model.generator import Generator
from privorl.model.random import Random
from privorl.sampling.constraints import Constraints
from privorl.sampling.hazards import HazardFit
from privorl.sampling.lanes import Lanes
from privorl.sampling.loop import Check, roll_out
from privorl.sampling.rule_check import RuleCheck
from privorl.sampling.sampler import Sampler, chunk_size, parts
from privorl.sampling.source import ModelSource

# Episodes that show how often a table's last time ends one.
PROBE = 1024


class Pilot(NamedTuple):
    episodes: Episodes
    # A copy of the model, with the hazard offsets that these episodes were drawn with.
    model: Generator


@torch.no_grad()
def draw_pilot(model: Generator, count: int, random: Random, critic: Critic | None = None) -> Pilot:
    """Rules are kept as far as they can be, and no episode is given up."""
    model, drawn = model.copy(), []
    for size in parts(count, chunk_size(model)):
        constraints = Constraints.if_any(model, random, strict=False)
        sampler = Sampler(model, critic, random, constraints)
        if not model.featurizer.autoregressive:
            drawn.append(sampler.draw(size).episodes)
            continue
        fit = HazardFit(model)
        if constraints and constraints.clock and constraints.clock.ends:
            probe = Lanes(model.featurizer, min(size, PROBE))
            rules = RuleCheck(constraints, probe)
            _in_step(sampler, probe, [rules], HazardFit(model))
            fit.leave_room(constraints.ending, probe.tensor(rules.overruns).float())
        lanes = Lanes(model.featurizer, size)
        _in_step(sampler, lanes, sampler.checks(lanes), fit)
        drawn.append(lanes.result().episodes)
        fit.finish()
        model.hazard_offsets.copy_(fit.offsets)
    return Pilot(concatenate(drawn), model)


def _in_step(sampler: Sampler, lanes: Lanes, checks: list[Check], fit: HazardFit) -> None:
    """Offsets are fitted to all the episodes at one time, so those that fell behind catch up first."""
    source = ModelSource(sampler.model, len(lanes), sampler.random, sampler.starts, fit)
    for first in range(0, lanes.longest, source.horizon):
        fit.due = set(range(first, first + source.horizon))
        roll_out(lanes, source, checks, first + source.horizon)
