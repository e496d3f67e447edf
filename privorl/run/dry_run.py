"""A dry run: the plan, time and size to expect. It uses the true count, so it is for the owner only."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from privorl.config import Config
from privorl.data.episodes import Episodes
from privorl.method.budget import MECHANISMS, divide_budget, sized
from privorl.method.encoding.scales import blind
from privorl.method.mechanism import Problem, Workload
from privorl.method.pretraining import PRETRAINING_ROWS
from privorl.method.shortage import size_warnings
from privorl.method.training import MODEL, model_objective
from privorl.model.encoding import Encoding
from privorl.model.generator import Featurizer, Generator
from privorl.model.optimiser import Optimiser
from privorl.model.random import Seeded
from privorl.privacy.dpsgd import DpSgd
from privorl.privacy.plan import Fixed, Plan
from privorl.privacy.selection import make_plan, public_layout
from privorl.privacy.units import Units
from privorl.release.guarantee import FALSE_POSITIVE_RATE, attack_curve
from privorl.release.wording import NOUNS
from privorl.run.folder import CHANGED_CELLS
from privorl.run.job import Job
from privorl.runtime.cluster import Cluster
from privorl.runtime.notebook import Shown
from privorl.sampling.output import sample
from privorl.sampling.sampler import LARGEST_BATCH
from privorl.text import quality_note

# What an episode costs in Minari's HDF5 layout, however short it is.
EPISODE_BYTES, EPISODE_SECONDS = 1800, 0.001
# Steps drawn for each that is kept, and the cost of keeping a table's rules.
USUAL_REDRAWS, RULES_COST = 1.3, 1.6
START_SECONDS = 8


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
        return "\n".join([*lines, *map(quality_note, self.warnings)])


def rehearse(job: Job, size: int | None, device: torch.device) -> DryRun:
    data, public = job.data, job.public.steps if job.public and job.config.pretraining else 0
    count = len(Units(data, job.budget.unit))
    plan = make_plan(count, data.layout, job.budget, partial(divide_budget, config=job.config, public=public))
    config = sized(Problem(count, public_layout(data.layout), job.budget, job.config, public))
    autoregressive = config.level == "trajectory"
    size = size or (len(data) if autoregressive else data.steps)
    steps, episodes = (round(size * data.steps / len(data)), size) if autoregressive else (size, 0)

    model = _blank_model(data, config, data.steps / count, device)
    work = _workload(model, data, plan, steps, steps / size)
    seconds = START_SECONDS + episodes * EPISODE_SECONDS
    seconds += sum(mechanism.seconds(work) for mechanism in MECHANISMS if plan.has(mechanism.name))
    seconds += bool(public) * config.steps_for(config.pretraining) * work.plain_step
    seconds += min(config.effort, USUAL_REDRAWS) * work.drawing(steps, math.ceil(size / LARGEST_BATCH))

    width = len(data.layout.columns) + (0 if autoregressive else len(data.layout.observations))
    weights = 4 * sum(parameter.numel() for parameter in model.parameters())
    megabytes = (steps * width * (16 if data.layout.table else 4) + episodes * EPISODE_BYTES + weights) / 1e6
    warnings = size_warnings(count, job.budget) + (CHANGED_CELLS,) * job.changed_cells
    return DryRun(plan, count, size, steps, round(megabytes, 1), round(seconds), warnings)


def _blank_model(data: Episodes, config: Config, steps_per_unit: float, device: torch.device) -> Generator:
    lengths = ((0.0, 0.0),) * (2 * config.horizon - 1) + ((0.0, 1.0),)
    # Without the schema, whose rules a blank model might not meet.
    layout = data.layout.model_copy(update={"table": None})
    scales = tuple(blind(layout, column) for column in layout.columns)
    encoding = Encoding(layout=layout, scales=scales, lengths=lengths, steps_per_unit=steps_per_unit)
    return Generator(Featurizer(encoding, config, device))


def _workload(model: Generator, data: Episodes, plan: Plan, released: int, mean_length: float) -> Workload:
    """Timed on blanks of the data's shape, so that no mechanism touches a sensitive value."""
    featurizer, config = model.featurizer, model.featurizer.config
    arrays = ("observations", "actions", "rewards", "next_observations")
    units = Units(replace(data, **{name: np.zeros_like(getattr(data, name)) for name in arrays}), plan.unit)
    mechanism, cluster = plan.gaussian(MODEL.name), Cluster(device=featurizer.device)
    objective = model_objective(model, mechanism.sample_rate * len(units))
    optimiser = Optimiser(model, config.learning_rate)
    trainer = DpSgd(model, objective, optimiser, mechanism, units, len(units), cluster)
    private_step = _seconds(lambda: trainer.step(0))
    # Much of a small batch's time is the same for any size.
    plain_step = private_step * min(1, 1.3 * (PRETRAINING_ROWS / config.rows) ** 0.5)

    # Each row takes some time, and so does each step of the longest episode, however few reach it.
    drawn = len(featurizer.encoding.lengths) if featurizer.autoregressive else 1
    random, batch = Seeded(0, device=featurizer.device), 1024 // config.horizon + 1
    a_step, many = (_seconds(partial(sample, model, None, n, random)) / drawn for n in (1, batch))
    a_row = max(many - a_step, many / 10) / batch
    longest = int(np.quantile(data.lengths, 0.98)) if featurizer.autoregressive else 1

    def drawing(rows: float, batches: float) -> float:
        return (rows * a_row + batches * longest * a_step) * (RULES_COST if data.layout.table else 1)

    sizes = data.steps, data.steps * len(data.layout.columns), released, mean_length, longest
    return Workload(config, *sizes, private_step, plain_step, drawing)


def _seconds(work: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return sorted(once() for _ in range(3))[1]
