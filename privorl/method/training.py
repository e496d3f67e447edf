"""Fine-tunes the generator on the sensitive data by DP-SGD."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor, nn

from privorl.config import Config
from privorl.method.curiosity import Curiosity
from privorl.method.mechanism import Context, Mechanism, Workload
from privorl.method.pretraining import Teacher
from privorl.model.encoding import Encoding
from privorl.model.fragments import make_batch, running_means
from privorl.model.generator import Batch, Featurizer, Generator
from privorl.model.optimiser import Optimiser
from privorl.privacy.dpsgd import Objective
from privorl.privacy.units import Sample

MOST_FRAGMENTS = 64
SPREAD_ROWS = 2048


@dataclass(frozen=True)
class TrainingSettings:
    least_share: float = 0.04
    # From this signal on, DP-SGD learns about as fast as training without noise.
    clear_signal: float = 5000.0
    # The noise multiplier above which a larger batch no longer buys anything.
    enough_noise: float = 1.6
    fewest_units: int = 128
    # For whole episodes of a table of people: the share of units that are not clipped, and the share of the
    # steps and of their rows that they take.
    cohort_clip_quantile: float = 0.9
    cohort_work: float = 0.5
    # The number of steps that `learning_rate` suits when the signal is just clear.
    usual_steps: int = 1200
    # A pre-trained network learns at the full rate once the signal times its spread reaches this.
    safe_signal: float = 300.0
    # The share of the steps that a narrow model needs after the world model has taught it whole episodes.
    taught_steps: float = 0.3
    # At transition level, this share of a batch is rare steps, which show an agent what its mistakes lead to.
    transition_curiosity: float = 0.03


def _seconds(work: Workload) -> float:
    novel = work.plain_step / 2 if work.config.finetuning_curiosity else 0
    return work.config.steps * (work.private_step + novel)


MODEL: Mechanism[TrainingSettings] = Mechanism(
    "model",
    "DP-SGD on the diffusion model.",
    # It also gets whatever the others leave.
    lambda problem: MODEL.tuned(problem.config).least_share,
    _seconds,
    TrainingSettings(),
)


def _settled(config: Config, has_excursions: bool) -> Config:
    """With the defaults that depend on whether excursions can supply the rare steps."""
    defaults = {}
    if not has_excursions:
        # The most novel of the model's own samples are its mistakes.
        defaults["finetuning_curiosity"] = 0.0
    elif config.finetuning_curiosity:
        # A high clip norm is there to spare the rare steps, and the noise grows with it.
        defaults["clip_quantile"] = Config.model_fields["clip_quantile"].default
    return config.model_copy(update={name: defaults[name] for name in defaults.keys() - config.chosen})


def finetune(run: Context, model: Generator, teacher: Teacher | None) -> Generator:
    # DP-SGD seldom sees a rare state, and would forget it.
    pools = (teacher.data, teacher.excursions) if teacher and teacher.excursions else ()
    config = _settled(run.config, has_excursions=bool(pools))
    model = model.copy(config=config)
    mechanism = run.curator.plan.gaussian(MODEL.name)
    expected_batch = mechanism.sample_rate * run.curator.count
    # Clipping hides the rare large rewards, so DP-SGD would blur a peak that the tables have found.
    keeps_rewards = teacher and teacher.knows_rewards and config.staged and model.featurizer.reward.drawn
    stages = len(model.step.stages) - bool(keeps_rewards)
    kept = set(model.step.stages[stages:].modules())
    trained = nn.ModuleList(x for x in model.modules() if isinstance(x, nn.Linear) and x not in kept)

    curiosity = Curiosity(model, mechanism.steps, run.random, *pools)
    novel = round(expected_batch * config.finetuning_curiosity / (1 - config.finetuning_curiosity))

    def novel_losses(step: int) -> Callable[[], Tensor]:
        return partial(model, curiosity.batch(step, novel), run.random, stages)

    objective = replace(
        model_objective(model, expected_batch, stages), public=novel_losses if novel else None
    )
    overall, by_stage = _rate_factors(run, model, teacher)
    factors = {trained: overall, **dict(zip(model.step.stages[:stages], by_stage, strict=False))}
    run.curator.train(MODEL.name, trained, objective, Optimiser(trained, config.learning_rate, factors))
    return model


def _rate_factors(run: Context, model: Generator, teacher: Teacher | None) -> tuple[float, list[float]]:
    """What multiplies the learning rate: everywhere, and once more in each of a step's denoisers."""
    curator, settings = run.curator, MODEL.tuned(run.config)
    mechanism = curator.plan.gaussian(MODEL.name)
    signal = mechanism.sample_rate * curator.count * math.sqrt(mechanism.steps / curator.budget.sites)
    signal /= max(mechanism.noise_multiplier, 1e-9)
    clarity = signal / settings.clear_signal
    # Under heavy noise Adam walks at random, as far as its rate times the root of its steps.
    overall = min(1.0, clarity * settings.usual_steps / mechanism.steps) ** 0.5
    if teacher is None:
        return overall, []
    if not teacher.public:
        # The world model saw this very data with less noise, so there is more to lose than to gain.
        overall *= min(1.0, clarity) ** 2

    def spreads() -> list[float]:
        examples = teacher.data.draw(SPREAD_ROWS // run.config.horizon, run.random).steps
        return model.step.spreads(examples, run.random)

    # DP noise makes the weights drift. A nearly deterministic network gets a lower learning rate, so that the
    # drift stays below its own output spread.
    found = curator.checkpoints.cluster.on_rank_zero(spreads)
    return overall, [min(1.0, spread * signal / settings.safe_signal) for spread in found]


def model_objective(model: Generator, expected_batch: float, stages: int | None = None) -> Objective:
    featurizer, config = model.featurizer, model.featurizer.config
    count = fragments_per_unit(featurizer, expected_batch)
    return Objective(
        "the model",
        lambda sample: model(draw_batch(featurizer, sample, count), sample.random, stages),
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
