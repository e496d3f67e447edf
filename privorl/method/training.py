"""Fine-tunes the generator on the sensitive data by DP-SGD."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor, nn

from privorl.data.layout import Layout
from privorl.method.curiosity import Curiosity
from privorl.method.mechanism import Context, Mechanism
from privorl.method.pretraining import Teacher
from privorl.model.encoding import Encoding
from privorl.model.fragments import make_batch, running_means
from privorl.model.generator import Batch, Featurizer, Generator
from privorl.model.optimiser import Optimiser
from privorl.privacy.dpsgd import Objective
from privorl.privacy.units import Sample

MOST_FRAGMENTS = 64
# The number of steps that `learning_rate` suits when the signal is just clear.
USUAL_STEPS = 1200
# A pre-trained network learns at the full rate once the signal times its spread reaches this.
SAFE_SIGNAL = 300
SPREAD_ROWS = 2048
USUAL_SPREAD, MOST_EMPHASIS = 0.5, 6.0


@dataclass(frozen=True)
class TrainingSettings:
    least_share: float = 0.04
    # From this signal on, DP-SGD learns about as fast as training without noise.
    clear_signal: float = 5000.0
    # The noise multiplier above which a larger batch no longer buys anything.
    enough_noise: float = 1.6
    fewest_units: int = 128


MODEL: Mechanism[TrainingSettings] = Mechanism(
    "model",
    "DP-SGD on the diffusion model.",
    # It also gets whatever the others leave.
    lambda problem: MODEL.tuned(problem.config).least_share,
    lambda work: work.config.steps * work.private_step,
    TrainingSettings(),
)


def usable_share(layout: Layout, unit: str) -> float:
    """Of DP-SGD's signal. One step's gradient is mostly chance, the more so the more numbers it has."""
    numbers = sum(column.kind == "number" for column in layout.columns)
    return max(1, numbers / 8) ** -2.5 if unit == "transition" else 1.0


def finetune(run: Context, model: Generator, teacher: Teacher | None) -> Generator:
    model, curator, config, random = model.copy(), run.curator, run.config, run.random
    mechanism, settings = curator.plan.gaussian(MODEL.name), MODEL.tuned(config)
    expected_batch, length = mechanism.sample_rate * curator.count, mechanism.steps
    signal = expected_batch * math.sqrt(length / curator.budget.sites) / max(mechanism.noise_multiplier, 1e-9)
    signal *= (usable := usable_share(model.featurizer.encoding.layout, curator.budget.unit))
    # Under heavy noise Adam walks at random, as far as its rate times the root of its steps.
    scales: dict[nn.Module, float] = {
        model: min(1.0, signal / settings.clear_signal * USUAL_STEPS / length) ** 0.5
    }

    def spreads() -> list[float]:
        assert teacher is not None
        return curator.checkpoints.cluster.on_rank_zero(
            lambda: model.step.spreads(teacher.data.draw(SPREAD_ROWS // config.horizon, random).steps, random)
        )

    def emphasise_reward(step: int) -> None:
        # An agent turns errors in the reward into false advantages. But the more precise its network is, the
        # smaller its gradients are beside the others', and the more they drown in the noise.
        if step % max(50, length // 12) == 0:
            model.step.stages[-1].emphasis = float(
                np.clip(USUAL_SPREAD / (spreads()[-1] + 1e-6), 1, max(1, usable * MOST_EMPHASIS))
            )  # type: ignore[assignment]

    if teacher is not None:
        if not teacher.public:
            # The world model saw this very data with less noise, so there is more to lose than to gain.
            scales[model] *= min(1.0, signal / settings.clear_signal) ** 2
        # The walk must also stay short beside what a network leaves to chance, or it blurs the dynamics.
        for stage, spread in zip(model.step.stages, spreads(), strict=True):
            scales[stage] = min(1.0, spread * signal / SAFE_SIGNAL)
    curiosity = Curiosity(model, length, random)
    novel = round(expected_batch * config.finetuning_curiosity / (1 - config.finetuning_curiosity))

    def novel_losses(step: int) -> Callable[[], Tensor]:
        return partial(model, curiosity.batch(step, novel), random)

    objective = replace(model_objective(model, expected_batch), public=novel_losses if novel else None)
    # In whole episodes, errors in the other networks add up from step to step, so they keep their share.
    if teacher and config.staged and model.featurizer.reward.drawn and not model.featurizer.autoregressive:
        objective = replace(objective, adapt=emphasise_reward)
    optimiser = Optimiser(model, config.learning_rate, scales)
    curator.train(MODEL.name, model, objective, optimiser)
    return model


def model_objective(model: Generator, expected_batch: float) -> Objective:
    featurizer, config = model.featurizer, model.featurizer.config
    count = fragments_per_unit(featurizer, expected_batch)
    return Objective(
        "the model",
        lambda sample: model(draw_batch(featurizer, sample, count), sample.random),
        micro_batch=max(1, config.micro_rows // (count * config.horizon)),
        clip_quantile=config.clip_quantile,
        annotate=partial(running_means, featurizer),
    )


def draw_batch(featurizer: Featurizer, sample: Sample, count: int) -> Batch:
    """`count` fragments of each unit."""
    steps = sample.windows(count, featurizer.config.horizon)
    starts = sample.starts(max(1, count // 6)) if featurizer.autoregressive else steps.observations[:, :, 0]
    return make_batch(featurizer, starts, steps, unit_weights(sample, featurizer.encoding))


def fragments_per_unit(featurizer: Featurizer, expected_batch: float) -> int:
    rows, horizon = featurizer.config.rows, featurizer.config.horizon
    return draws_per_unit(rows // horizon / expected_batch, featurizer.encoding.steps_per_unit / horizon)


def draws_per_unit(affordable: float, usual: float) -> int:
    """How many fragments each unit gives to a step, where it usually has `usual` of them."""
    count = max(1, min(round(affordable), math.ceil(2 * usual - 1), MOST_FRAGMENTS))
    # Small matrix products are far quicker at multiples of eight.
    return count if count < 12 else 8 * round(count / 8)


def unit_weights(sample: Sample, encoding: Encoding) -> np.ndarray:
    # A plain mean would make a step of a short episode count for more than one of a long episode.
    return np.minimum(sample.sizes / encoding.steps_per_unit, 8.0)
