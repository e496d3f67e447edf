"""A dry run: the plan, time and size to expect. It uses the true count, so it is for the owner only."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from privorl.estimation import calibration, rules
from privorl.estimation.budget import divide_budget, size_warnings, sized
from privorl.estimation.marginals import PILOT_RATES, PILOT_STEPS
from privorl.estimation.pretraining import PRETRAINING_ROWS
from privorl.estimation.rejection import discriminator_objective
from privorl.estimation.training import model_objective
from privorl.models.calibration import POOL
from privorl.models.discriminator import Discriminator
from privorl.models.encoding import Encoding, Scale
from privorl.models.generator import Featurizer, Generator
from privorl.models.optimiser import Optimiser
from privorl.models.random import Seeded
from privorl.models.rollout import sample
from privorl.privacy.dpsgd import DpSgd, Objective
from privorl.privacy.plan import Fixed, Plan
from privorl.privacy.selection import make_plan
from privorl.privacy.units import Units
from privorl.release.wording import NOUNS
from privorl.run.job import Job
from privorl.runtime.allocator import keep_freed_memory
from privorl.runtime.cluster import Cluster
from privorl.runtime.notices import headed

# What an episode costs in Minari's HDF5 layout, however short it is.
EPISODE_BYTES, EPISODE_SECONDS = 1800, 0.0006
USUAL_REDRAWS = 1.8
# The warm start's time over that of its pre-training alone.
WORLD_COST = 1.7
# Drawing a table's rows with the rules that are found, over drawing them with none.
RULES_COST = 1.6


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    units: int
    size: int
    steps: int
    megabytes: float
    seconds: float
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        figures = {name: getattr(self, name) for name in ("units", "size", "steps", "megabytes", "seconds")}
        return {
            "dry_run": True,
            **self.plan.model_dump(mode="json"),
            **figures,
            "warnings": list(self.warnings),
        }

    def summary(self) -> str:
        plan = self.plan
        terms = f"ε = {plan.epsilon:.4g}, δ = {plan.delta:g}" if plan.private else "no privacy"
        lines = [
            "Dry run: nothing was spent or written. These figures use the true count, so do not share them.",
            f"Unit: one {NOUNS[plan.unit]} ({self.units:,} in the data). Expected plan, for {terms}:",
        ]
        for m in plan.mechanisms:
            if isinstance(m, Fixed):
                lines.append(f"  {m.name:<20}ε = {m.epsilon:g}, δ = {m.delta:g}")
            else:
                training = f", {m.steps:,} steps at rate {m.sample_rate:.3g}" if m.steps > 1 else ""
                lines.append(f"  {m.name:<20}noise multiplier {m.noise_multiplier:.3g}{training}")
        lines.append(f"Output: about {self.steps:,} steps, {self.megabytes:.1f} MB.")
        lines.append(f"Time: about {max(self.seconds / 60, 0.1):.1f} minutes on this machine.")
        return "\n".join([*lines, *map(headed, self.warnings)])


def forecast(job: Job, size: int | None, device: torch.device) -> Forecast:
    keep_freed_memory()
    data, public = job.data, job.public.steps if job.public and job.config.pretraining else 0
    count = len(Units(data, job.budget.unit))
    plan = make_plan(count, data.layout, job.budget, partial(divide_budget, config=job.config, public=public))
    config = sized(count, data.layout, job.budget, job.config, public)
    autoregressive = config.level == "trajectory"
    size = size or (len(data) if autoregressive else data.steps)
    steps, episodes = (round(size * data.steps / len(data)), size) if autoregressive else (size, 0)

    # Timed on blanks of the data's shape, so that no mechanism touches a sensitive value.
    blank = replace(
        data,
        **{
            n: np.zeros_like(getattr(data, n))
            for n in ("observations", "actions", "rewards", "next_observations")
        },
    )
    lengths = ((0.0, 0.0),) * (4 * config.horizon - 1) + ((0.0, 1.0),)
    scales = (Scale(),) * len(data.layout.columns)
    # Without the schema, whose rules a blank model might not meet.
    layout = data.layout.model_copy(update={"table": None})
    encoding = Encoding(layout=layout, scales=scales, lengths=lengths, steps_per_unit=data.steps / count)
    model = Generator(Featurizer(encoding, config, device))

    def step_seconds(name: str, module: torch.nn.Module, objective: Callable[[float], Objective]) -> float:
        mechanism, units = plan.gaussian(name), Units(blank, plan.unit)
        losses, optimiser = objective(mechanism.sample_rate * count), Optimiser(module, config.learning_rate)
        trainer = DpSgd(module, losses, optimiser, mechanism, units, count, Cluster(device=device))
        return _seconds(lambda: trainer.step(0))

    a_step = step_seconds("model", model, partial(model_objective, model))
    seconds = 10 + a_step * config.steps + episodes * EPISODE_SECONDS
    warm = plan.has("world-model") * config.warm_start
    free_steps = config.steps_for(bool(public) * config.pretraining + WORLD_COST * warm)
    seconds += a_step * min(1, 2 * PRETRAINING_ROWS / config.rows) * free_steps
    if plan.has("critic"):
        discriminator = Discriminator(model.featurizer)
        objective = partial(discriminator_objective, discriminator, model.featurizer.blank(1)[0])
        seconds += step_seconds("critic", discriminator, objective) * plan.gaussian("critic").steps
    batch, random = 1024 // config.horizon + 1, Seeded(0, device=device)
    a_draw = (
        _seconds(lambda: sample(model, None, batch, random)) / batch / (len(lengths) if autoregressive else 1)
    )
    drawn = steps * (USUAL_REDRAWS if plan.has("critic") else 1)
    if plan.has("calibration"):
        drawn = RULES_COST * (POOL * drawn + calibration.PILOT_STEPS) + rules.PILOT_STEPS
    seconds += a_draw * (drawn + PILOT_STEPS * len(PILOT_RATES))

    width = len(data.layout.columns) + (0 if autoregressive else len(data.layout.observations))
    weights = 4 * sum(parameter.numel() for parameter in model.parameters())
    megabytes = (steps * width * (16 if data.layout.table else 4) + episodes * EPISODE_BYTES + weights) / 1e6
    return Forecast(
        plan, count, size, steps, round(megabytes, 1), round(seconds), size_warnings(count, job.budget)
    )


def _seconds(work: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return sorted(once() for _ in range(3))[1]
