"""Steers the world model's policy until its rollouts visit what the real episodes visit.

A policy that is right on average can still let an unstable system drift off the data. So one noisy sum gives
the marginals of states and rewards, and their log ratio to the rollouts' serves as a reward. The policy is
improved inside the world model by mirror descent, as in GAIL (Ho and Ermon 2016) and Politex (Abbasi-Yadkori
et al. 2019).
"""

import numpy as np
from scipy.signal import lfilter

from privorl.data.episodes import Episodes
from privorl.method.moments import Means
from privorl.method.world.model import World
from privorl.method.world.parts import Steps, Value

# Each number is shared between its two nearest knots.
KNOTS = np.linspace(-1.4, 1.4, 15)
ROLLOUT_STEPS, FIT_ROWS = 25_000, 15_000
# The mean total variation between marginals that is left alone, beyond what noise explains.
CLOSE = 0.04
# A round changes the log chances of the proposed actions by at most this much, as a root mean square.
TRUST = 0.7


def imitate(means: Means, world: World, rounds: int, rng: np.random.Generator) -> None:
    """Sets the world's `value` to the best that it finds, which may be none."""

    def visits(data: Episodes, rows: np.ndarray) -> np.ndarray:
        numbers = world.marginal_scores(data.observations[rows], data.rewards[rows, None])
        distances = np.abs(numbers.clip(KNOTS[0], KNOTS[-1])[..., None] - KNOTS) / (KNOTS[1] - KNOTS[0])
        return (1 - distances).clip(0)

    def vectors(chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.ones((len(rows), 1)), visits(chunk, rows).reshape(len(rows), size)

    count = max(50, round(ROLLOUT_STEPS / world.encoding.mean_length))
    size = visits(world.rollouts(1, rng), np.arange(1)).size
    found = means(vectors, means.pool.left, size, 1.0)
    real = found.value.reshape(-1, len(KNOTS))
    noise = found.noise / max(real.sum(1).mean(), 1e-9)
    real = real.clip(0) / real.clip(1e-9).sum(1, keepdims=True)
    ending = sum(chance for chance, _ in world.encoding.lengths) / world.encoding.mean_length

    blank = Value.blank(world.state.width, rng)
    best, least, step, failures = None, np.inf, blank, 0
    for _ in range(rounds):
        data = world.rollouts(count, rng)
        seen = visits(data, np.arange(data.steps))
        ours = seen.mean(0)
        rarer = np.log((ending * data.steps + 1) / (data.terminated.sum() + 1)) if ending else 0.0
        distance = ((np.abs(real - ours) - noise).clip(0).sum(1) / 2).mean() + abs(rarer) / 5
        if distance < least:
            best, least = world.value, distance
            ratios = np.log((real + 0.01 + noise) / (ours + 0.01 + noise))
            rewards = np.einsum("rck,ck->r", seen, ratios) / len(real)
            rewards += 5 * rarer * data.at_ends(data.terminated) - rewards.mean()
            step = _evaluate(blank, world, data, rewards, rng)
            values = world.proposals(Steps.of(data, rng.choice(data.steps, 1000)), step, rng)[1]
            trust = TRUST * min(1, distance / (4 * CLOSE)) / 2**failures
            step = blank.plus(step, trust / (np.sqrt(values.var(1).mean()) + 1e-9))
        else:
            step, failures = blank.plus(step, 0.3), failures + 1
        if least < CLOSE or failures > 2:
            break
        world.value = (best or blank).plus(step, 1)
    world.value = best


def _evaluate(
    value: Value, world: World, data: Episodes, rewards: np.ndarray, rng: np.random.Generator
) -> Value:
    """The discounted rewards that follow each next state, by ridge regression."""
    discount = 1 - 1 / np.clip(world.encoding.mean_length / 6, 3, 40)
    parts = np.split(rewards, data.offsets[1:-1])
    future = np.concatenate([lfilter([1], [1, -discount], part[::-1])[::-1] for part in parts])
    rows = rng.choice(data.steps, FIT_ROWS)
    features = value.features(world.state.inputs(data.next_observations[rows]))
    gram = (features.T @ features).astype(np.float64) / len(rows) + 1e-3 * np.eye(features.shape[1])
    return value.with_weights(np.linalg.solve(gram, features.T @ (future[rows] - future.mean()) / len(rows)))
