"""Draws independent transitions."""

import math

import torch
from torch import Tensor

from privorl.models.conditional import TERMINATES
from privorl.models.discriminator import Discriminator
from privorl.models.drawing import Draw, as_episodes, decode_step, draw_starts
from privorl.models.encoding import Encoding
from privorl.models.generator import Generator
from privorl.models.random import Random

TRANSITION_BATCH = 4096
STRAY_SHARE = 0.005


def _without_strays(states: Tensor, encoding: Encoding) -> Tensor:
    """A few states beyond a span are ones that the model knows nothing of, and agents exploit its guesses.

    Where more lie there, they are the data's own tail, and stay.
    """
    spans = [scale.span or (-math.inf, math.inf) for scale in encoding.scales[: states.shape[1]]]
    low, high = states.new_tensor(spans).reshape(-1, 2).T
    beyond = (states < low) | (states > high)
    return states[~(beyond & (beyond.double().mean(0) < STRAY_SHARE)).any(1)]


def draw_transitions(
    model: Generator, discriminator: Discriminator | None, count: int, random: Random
) -> Draw:
    featurizer = model.featurizer
    parts, forced, missing = [], 0, count
    spare = (featurizer.config.effort - 1) * max(count, 64)
    while missing:
        state = _without_strays(
            draw_starts(model, min(missing, TRANSITION_BATCH), random), featurizer.encoding
        )
        judge, tried = discriminator if spare > 0 else None, len(state)
        # Rejection sampling: a transition is kept with the chance of its less likely state.
        uniforms = random.uniform(tried)
        if judge:
            kept = uniforms < judge.ratio(state)
            state, uniforms = state[kept], uniforms[kept]
        if len(state):
            values, classes = model.draw_steps(state, None, random)
            terminated = classes[:, 0, 0] == TERMINATES
            part = [state, *decode_step(model, state, values[:, 0], classes[:, 0]), terminated]
            if judge:
                # The discriminator has seen no state that follows a termination.
                kept = (uniforms < judge.ratio(part[3])) | terminated
                part = [x[kept] for x in part]
            elif discriminator:
                forced += len(state)
            parts.append(part)
            state = part[0]
        missing -= len(state)
        spare -= tried - len(state)
    *steps, terminated = (torch.cat(column) for column in zip(*parts, strict=True))
    return Draw(as_episodes(model, steps, torch.ones(count, dtype=torch.long), terminated), forced)
