"""Fits the generator without noise: to public data, and then to the world model's rollouts."""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import torch

from privorl.data.episodes import Episodes
from privorl.data.rows import TERMINATES
from privorl.method.curiosity import Curiosity, concatenate_batches
from privorl.method.mechanism import Context
from privorl.model.fragments import FragmentDataset
from privorl.model.generator import Batch, Generator
from privorl.model.optimiser import Optimiser
from privorl.model.random import Random
from privorl.runtime.checkpoints import Checkpoints, Tensors, strides

PRETRAINING_ROWS = 640
LARGEST_GRADIENT = 5.0
# Terminations are rare and decide the task, so they fill about this share of a batch of rollouts.
TERMINAL_SHARE = 0.15
# From the step's number, a number of fragments, and how much more often terminations are drawn.
Source = Callable[[int, int, int], Batch]


class Teacher(NamedTuple):
    """The data that taught the model its dynamics."""

    data: FragmentDataset
    public: bool


def pretrain(
    run: Context, model: Generator, public: Episodes | None, rollouts: Episodes | None
) -> tuple[Generator, Teacher | None]:
    model, random, saved = model.copy(), run.random, run.curator.checkpoints
    featurizer, config = model.featurizer, model.featurizer.config
    reward = featurizer.step_parts[1]
    sources: list[Source] = []
    teacher = None

    def source(dataset: FragmentDataset, ignored: range, steps: int, lawful: bool) -> Source:
        curiosity = Curiosity(model, steps, random, dataset if lawful else None)

        def batch(step: int, size: int, boost: int) -> Batch:
            drawn = dataset.draw(size, random, boost)
            if novel := min(round(config.curiosity * size), size - 1):
                drawn = curiosity.mixed_into(drawn, step, novel)
            drawn.steps.known[..., ignored.start : ignored.stop] = False
            return drawn

        return batch

    if public is not None:
        dataset = FragmentDataset(public.recode(featurizer.encoding.layout), featurizer)
        teacher, steps = Teacher(dataset, public=True), config.steps_for(config.pretraining)
        # Public data mostly comes from other tasks, whose rewards are slow to unlearn.
        sources.append(source(dataset, range(0) if config.public_rewards else reward, steps, lawful=False))
        _fit(model, sources, steps, 1, ("pretraining", "pretrained"), "public data", random, saved)
    if rollouts is not None:
        dataset = FragmentDataset(rollouts, featurizer)
        teacher, steps = Teacher(dataset, public=False), config.steps_for(config.warm_start)
        sources.append(source(dataset, range(0), steps, lawful=True))
        ends = int(rollouts.terminated.sum()) * (config.horizon == 1)
        boost = min(max(1, round(TERMINAL_SHARE * rollouts.steps / ends)), 50) if ends else 1
        _fit(model, sources, steps, boost, ("warming", "warm"), "the world model's rollouts", random, saved)
    return model, teacher


def _fit(
    model: Generator,
    sources: list[Source],
    steps: int,
    boost: int,
    names: tuple[str, str],
    title: str,
    random: Random,
    saved: Checkpoints,
) -> None:
    """`names` are those of the unfinished checkpoint and the finished one."""
    config = model.featurizer.config
    size = max(32, PRETRAINING_ROWS // config.horizon) // len(sources)

    def fit() -> Tensors:
        # Drawing a class more often only adds a constant to its logit (Prentice and Pyke 1979).
        model.step.head_last.bias.data[TERMINATES] += math.log(boost)
        optimiser = Optimiser(model, config.learning_rate, soap=True)
        state = optimiser.state | {"spent": torch.tensor(0)}
        saved.restore(names[0], state, saved.load(names[0]) or state)
        for stride in strides(int(state["spent"]), steps, f"Pre-training on {title}"):
            for step in stride:
                batch = reduce(concatenate_batches, (source(step, size, boost) for source in sources))
                model(batch, random).mean().backward()
                optimiser.gradient.mul_((LARGEST_GRADIENT / optimiser.gradient.norm()).clamp(max=1))
                optimiser.step(step, steps)
            state["spent"].fill_(stride.stop)
            saved.save(names[0], state)
        optimiser.finish()
        model.step.head_last.bias.data[TERMINATES] -= math.log(boost)
        return model.state_dict()

    model.load_state_dict(saved.post_processed(names[1], fit))
