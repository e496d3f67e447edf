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
from privorl.method.world.rollouts import Rollouts
from privorl.model.fragments import FragmentDataset
from privorl.model.generator import Batch, Generator
from privorl.model.optimiser import Optimiser
from privorl.runtime.checkpoints import Tensors, strides

PRETRAINING_ROWS = 640
LARGEST_GRADIENT = 5.0
# Public data of this many steps teaches the dynamics better than an imprecise world model does.
AMPLE_PUBLIC = 20_000
# Terminations are rare and decide the task, so they fill about this share of a batch of rollouts.
TERMINAL_SHARE = 0.15
# From the step's number, a number of fragments, and how much more often terminations are drawn.
Source = Callable[[int, int, int], Batch]


class Teacher(NamedTuple):
    """The data that taught the model its dynamics."""

    data: FragmentDataset
    public: bool
    knows_rewards: bool = False
    # Steps from rare states, where those are precise enough to stand beside real ones.
    excursions: FragmentDataset | None = None


def learn_public(run: Context, model: Generator, public: Episodes | None) -> Generator:
    if public is None:
        return model
    model, steps = model.copy(), run.config.steps_for(run.config.pretraining)
    source = _public_source(run, model, public, steps)
    _fit(run, model, [source], steps, 1, ("pretraining", "pretrained"), "public data")
    return model


def learn_rollouts(
    run: Context, model: Generator, rollouts: Rollouts | None, public: Episodes | None
) -> tuple[Generator, Teacher | None]:
    featurizer, config = model.featurizer, run.config
    if rollouts is None:
        return model, Teacher(_dataset(public, model), public=True) if public else None
    model, steps, data = model.copy(), config.steps_for(config.warm_start), rollouts.episodes
    # Public data comes from other tasks, so it stays only where it knows the dynamics better.
    by_public = public is not None and not rollouts.knows_dynamics and public.steps >= AMPLE_PUBLIC
    dataset, ignored = FragmentDataset(data, featurizer), featurizer.step_parts[2] if by_public else range(0)
    rare = FragmentDataset(rollouts.excursions, featurizer) if len(rollouts.excursions) else None
    sources = [_source(dataset, ignored, Curiosity(model, steps, run.random, dataset, rare), run)]
    if public is not None and (not rollouts.knows_dynamics or config.public_rewards):
        sources.append(_public_source(run, model, public, steps))
    ends = int(data.terminated.sum()) * (config.horizon == 1)
    boost = min(max(1, round(TERMINAL_SHARE * data.steps / ends)), 50) if ends else 1
    _fit(run, model, sources, steps, boost, ("warming", "warm"), "the world model's rollouts")
    taught = _dataset(public, model) if public and by_public else dataset
    # In whole episodes, an excursion would pass for a start.
    precise = rare if rollouts.knows_dynamics and not featurizer.autoregressive else None
    return model, Teacher(taught, by_public, rollouts.knows_rewards, precise)


def _dataset(public: Episodes, model: Generator) -> FragmentDataset:
    return FragmentDataset(public.recode(model.featurizer.encoding.layout), model.featurizer)


def _public_source(run: Context, model: Generator, public: Episodes, steps: int) -> Source:
    # The rewards of another task are slow to unlearn.
    ignored, dataset = (
        range(0) if run.config.public_rewards else model.featurizer.step_parts[1],
        _dataset(public, model),
    )
    # Among a model's own samples the most novel are its mistakes, so real rows are preferred.
    pool = dataset if run.config.warm_start else None
    return _source(dataset, ignored, Curiosity(model, steps, run.random, pool), run)


def _source(dataset: FragmentDataset, ignored: range, curiosity: Curiosity, run: Context) -> Source:
    """The `ignored` numbers of a step carry no loss."""

    def batch(step: int, size: int, boost: int) -> Batch:
        drawn = dataset.draw(size, run.random, boost)
        if novel := min(round(run.config.curiosity * size), size - 1):
            drawn = curiosity.mixed_into(drawn, step, novel)
        drawn.steps.known[..., ignored.start : ignored.stop] = False
        return drawn

    return batch


def _fit(
    run: Context,
    model: Generator,
    sources: list[Source],
    steps: int,
    boost: int,
    names: tuple[str, str],
    title: str,
) -> None:
    """`names` are those of the unfinished checkpoint and the finished one."""
    config, random, saved = run.config, run.random, run.curator.checkpoints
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
