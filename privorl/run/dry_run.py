"""A dry run: the plan, time and size to expect. It uses the true count, so it is for the owner only."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from privorl.data.episodes import Episodes
from privorl.method.budget import divide_budget, size_warnings, sized
from privorl.method.encoding.scales import blind
from privorl.method.marginals import PILOT_STEPS, pilot_rates
from privorl.method.pretraining import PRETRAINING_ROWS
from privorl.method.rejection import discriminator_objective
from privorl.method.training import model_objective
from privorl.method.warm_start import rows_read
from privorl.model.discriminator import Discriminator
from privorl.model.encoding import Encoding
from privorl.model.generator import Featurizer, Generator
from privorl.model.optimiser import Optimiser
from privorl.model.random import Seeded
from privorl.privacy.dpsgd import DpSgd, Objective
from privorl.privacy.plan import Fixed, Plan
from privorl.privacy.selection import make_plan, public_layout
from privorl.privacy.units import Units
from privorl.release.guarantee import FALSE_POSITIVE_RATE, attack_curve
from privorl.release.wording import NOUNS
from privorl.run.folder import CHANGED_CELLS
from privorl.run.job import Job
from privorl.runtime.allocator import keep_freed_memory
from privorl.runtime.cluster import Cluster
from privorl.runtime.notebook import Shown
from privorl.runtime.notices import headed
from privorl.sampling.calibration import POOL
from privorl.sampling.rollout import sample
from privorl.sampling.sampler import LARGEST_BATCH

# What an episode costs in Minari's HDF5 layout, however short it is.
EPISODE_BYTES, EPISODE_SECONDS = 1800, 0.001
# Steps drawn for each that is kept, with a discriminator and without.
USUAL_REDRAWS = 2.5, 1.6
# Drawing a table's rows with the rules that are found, over drawing them with none.
RULES_COST = 1.6
# Rough seconds of the noisy sums: for each cell, and for the world model each row that it reads and skips.
START_SECONDS, CELL_SECONDS, READ_SECONDS, SKIP_SECONDS = 8, 4e-7, 2e-4, 4e-6


@dataclass(frozen=True)
class DryRun(Shown):
    plan: Plan
    units: int
    size: int
    steps: int
    megabytes: float
    seconds: float
    warnings: tuple[str, ...]

    @property
    def attack_rate(self) -> float | None:
        return attack_curve(self.plan)(FALSE_POSITIVE_RATE) if self.plan.private else None

    def to_dict(self) -> dict[str, Any]:
        figures = {name: getattr(self, name) for name in ("units", "size", "steps", "megabytes", "seconds")}
        attack = {"false_positive_rate": FALSE_POSITIVE_RATE, "true_positive_rate": self.attack_rate}
        return {
            "dry_run": True,
            **self.plan.model_dump(mode="json"),
            **figures,
            "attack": attack if self.plan.private else None,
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
        if self.attack_rate is not None:
            lines.append(
                f"An attacker who is wrong about {FALSE_POSITIVE_RATE:.0%} of outsiders finds at most "
                f"{self.attack_rate:.1%} of those in the data."
            )
        lines.append(f"Output: about {self.steps:,} steps, {self.megabytes:.1f} MB.")
        lines.append(f"Time: about {max(self.seconds / 60, 0.1):.1f} minutes on this machine.")
        return "\n".join([*lines, *map(headed, self.warnings)])


def rehearse(job: Job, size: int | None, device: torch.device) -> DryRun:
    keep_freed_memory()
    data, public = job.data, job.public.steps if job.public and job.config.pretraining else 0
    count = len(Units(data, job.budget.unit))
    plan = make_plan(count, data.layout, job.budget, partial(divide_budget, config=job.config, public=public))
    config = sized(count, public_layout(data.layout), job.budget, job.config, public)
    autoregressive = config.level == "trajectory"
    size = size or (len(data) if autoregressive else data.steps)
    steps, episodes = (round(size * data.steps / len(data)), size) if autoregressive else (size, 0)

    lengths = ((0.0, 0.0),) * (2 * config.horizon - 1) + ((0.0, 1.0),)
    # Without the schema, whose rules a blank model might not meet.
    layout = data.layout.model_copy(update={"table": None})
    scales = tuple(blind(layout, column) for column in layout.columns)
    encoding = Encoding(layout=layout, scales=scales, lengths=lengths, steps_per_unit=data.steps / count)
    model = Generator(Featurizer(encoding, config, device))
    seconds = START_SECONDS + episodes * EPISODE_SECONDS + data.steps * len(layout.columns) * CELL_SECONDS
    if plan.has("world-model"):
        seconds += min(data.steps, rows_read(config)) * READ_SECONDS + data.steps * SKIP_SECONDS
    seconds += _training_seconds(model, data, plan, bool(public)) + _sampling_seconds(
        model, data, plan, size, steps
    )

    width = len(data.layout.columns) + (0 if autoregressive else len(data.layout.observations))
    weights = 4 * sum(parameter.numel() for parameter in model.parameters())
    megabytes = (steps * width * (16 if data.layout.table else 4) + episodes * EPISODE_BYTES + weights) / 1e6
    warnings = size_warnings(count, job.budget) + (CHANGED_CELLS,) * job.changed_cells
    return DryRun(plan, count, size, steps, round(megabytes, 1), round(seconds), warnings)


def _training_seconds(model: Generator, data: Episodes, plan: Plan, public: bool) -> float:
    """Timed on blanks of the data's shape, so that no mechanism touches a sensitive value."""
    arrays = ("observations", "actions", "rewards", "next_observations")
    units = Units(replace(data, **{name: np.zeros_like(getattr(data, name)) for name in arrays}), plan.unit)
    featurizer, config = model.featurizer, model.featurizer.config

    def seconds(name: str, module: torch.nn.Module, objective: Callable[[float], Objective]) -> float:
        mechanism, cluster = plan.gaussian(name), Cluster(device=featurizer.device)
        losses, optimiser = (
            objective(mechanism.sample_rate * len(units)),
            Optimiser(module, config.learning_rate),
        )
        trainer = DpSgd(module, losses, optimiser, mechanism, units, len(units), cluster)
        return mechanism.steps * _seconds(lambda: trainer.step(0))

    total = seconds("model", model, partial(model_objective, model))
    free = public * config.pretraining + plan.has("world-model") * config.warm_start
    # Much of a small batch's time is the same for any size.
    total *= 1 + free * min(1, 1.3 * (PRETRAINING_ROWS / config.rows) ** 0.5)
    if plan.has("critic"):
        discriminator = Discriminator(featurizer)
        total += seconds(
            "critic", discriminator, partial(discriminator_objective, discriminator, featurizer.blank(1)[0])
        )
    return total


def _sampling_seconds(model: Generator, data: Episodes, plan: Plan, size: int, steps: int) -> float:
    """Each row takes some time, and so does each step of the longest episode, however few reach it."""
    featurizer, config = model.featurizer, model.featurizer.config
    drawn = len(featurizer.encoding.lengths) if featurizer.autoregressive else 1
    random, batch = Seeded(0, device=featurizer.device), 1024 // config.horizon + 1
    few, many = (_seconds(partial(sample, model, None, n, random)) / drawn for n in (1, batch))
    a_row = max(many - few, many / 10) / batch
    longest = int(np.quantile(data.lengths, 0.98)) if featurizer.autoregressive else 1

    def seconds(rows: float, passes: float) -> float:
        return rows * a_row + passes * longest * few

    pilots, mean = len(pilot_rates(config.steps, longest)), steps / size
    pilot_rows = max(32 * mean, min(PILOT_STEPS, 100 * config.steps + 1000))
    total = pilots * seconds(pilot_rows, 1)
    if plan.has("calibration"):
        passes = 2 + math.ceil(POOL * size / LARGEST_BATCH)
        return total + RULES_COST * seconds(POOL * steps + 2 * pilot_rows, passes)
    redraws = min(config.effort, USUAL_REDRAWS[not plan.has("critic")])
    return total + redraws * seconds(steps, math.ceil(size / LARGEST_BATCH))


def _seconds(work: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return sorted(once() for _ in range(3))[1]
