"""Fits the generator: to public data without noise, and then to the sensitive data by DP-SGD."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from privorl.data.episodes import Episodes
from privorl.models.curiosity import Curiosity, concatenate_batches
from privorl.models.encoding import Encoding
from privorl.models.fragments import FragmentDataset, make_batch, running_means
from privorl.models.generator import Batch, Featurizer, Generator
from privorl.models.optimiser import Optimiser
from privorl.models.random import Random, below
from privorl.privacy.curator import Curator
from privorl.privacy.dpsgd import Objective
from privorl.privacy.units import Sample
from privorl.runtime.checkpoints import Checkpoints, Tensors, strides

PRETRAINING_ROWS = 512
MOST_FRAGMENTS = 64
# The signal-to-noise ratio of a whole training from which on the full learning rate serves best.
CLEAR_SIGNAL = 5000
DYNAMICS_RATE = 0.3


def pretrain(model: Generator, public: Episodes, random: Random, saved: Checkpoints) -> None:
    model.load_state_dict(saved.tensors("pretrained", lambda: _pretrain(model, public, random, saved)))


def _pretrain(model: Generator, public: Episodes, random: Random, saved: Checkpoints) -> Tensors:
    featurizer, config = model.featurizer, model.featurizer.config
    dataset = FragmentDataset(public.recode(featurizer.encoding.layout), featurizer)
    optimiser, steps = Optimiser(model, config.learning_rate), config.steps_for(config.pretraining)
    curiosity = Curiosity(model, steps, random)
    size = max(32, PRETRAINING_ROWS // config.horizon)
    novel = min(round(config.curiosity * size), size - 1)
    state = optimiser.state | {"spent": torch.tensor(0)}
    saved.restore("pretraining", state, saved.load("pretraining") or state)
    for stride in strides(int(state["spent"]), steps, "Pre-training on public data"):
        for step in stride:
            batch = dataset.batch(below(public.steps, size - novel, random).cpu().numpy()[:, None])
            if novel:
                batch = concatenate_batches(batch, curiosity.batch(step, novel))
            if not config.public_rewards:
                # Public data mostly comes from other tasks, whose rewards are slow to unlearn.
                batch.steps.known[..., list(featurizer.step_parts[1])] = False
            model(batch, random).mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            optimiser.step(step, steps)
        state["spent"].fill_(stride.stop)
        saved.save("pretraining", state)
    optimiser.finish()
    return model.state_dict()


def finetune(model: Generator, curator: Curator, pretrained: bool, random: Random) -> None:
    config, mechanism = model.featurizer.config, curator.plan.gaussian("model")
    expected_batch = mechanism.sample_rate * curator.count
    signal_to_noise = expected_batch * math.sqrt(mechanism.steps) / max(mechanism.noise_multiplier, 1e-9)
    # Under heavy noise Adam walks at random, so it takes smaller steps.
    rate_scale = min(1.0, signal_to_noise / CLEAR_SIGNAL) ** 0.5
    scales: dict[nn.Module, float] = {model: rate_scale}
    if pretrained and model.dynamics:
        # Noise soon ruins precise dynamics, which are also what best carries over from public data.
        scales[model.dynamics] = DYNAMICS_RATE * rate_scale
    curiosity = Curiosity(model, mechanism.steps, random)
    novel = round(expected_batch * config.finetuning_curiosity / (1 - config.finetuning_curiosity))

    def novel_losses(step: int) -> Callable[[], Tensor]:
        return partial(model, curiosity.batch(step, novel), random)

    objective = replace(model_objective(model, expected_batch), public=novel_losses if novel else None)
    curator.train("model", model, objective, Optimiser(model, config.learning_rate, scales))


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
