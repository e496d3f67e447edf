"""Steers the world model's policy until its rollouts visit what the real episodes visit.

A policy that is right on average can still let an unstable system drift off the data. So the log ratio of
the noisy tables to the rollouts' own serves as a reward. The policy is improved inside the world model by
mirror descent, as in GAIL (Ho and Ermon 2016) and Politex (Abbasi-Yadkori et al. 2019).
"""

from collections.abc import Sequence
from copy import copy

import numpy as np
from scipy.signal import lfilter

from privorl.data.episodes import Episodes
from privorl.method.world.model import World
from privorl.method.world.parts import Value
from privorl.method.world.rollouts import rollouts
from privorl.model.tables import Table, excess, voters

# Added to both sides of a ratio, as a share of a table's mean, so that empty knots count for little.
FLOOR = 0.15
ROLLOUT_STEPS, FIT_ROWS = 25_000, 15_000
# A mean distance from the tables that is left alone.
CLOSE = 0.025
# A round changes the log chances of the proposed actions by at most this much, as a root mean square.
TRUST = 0.7


def episodes_to_compare(world: World) -> int:
    """How many rollouts are set against the tables."""
    return max(50, round(ROLLOUT_STEPS / world.encoding.mean_length))


def imitate(world: World, tables: Sequence[Table], rounds: int, rng: np.random.Generator) -> World:
    """With the best value function that it finds, which may be none."""
    world, count = copy(world), episodes_to_compare(world)
    ending = world.encoding.terminating / world.encoding.mean_length

    blank = Value.blank(world.state.width, rng)
    best, least, step, failures = None, np.inf, blank, 0
    for _ in range(rounds):
        data = rollouts(world, count, rng)
        rows, lengths = voters(data, episodic=True)
        compared = [
            (table, np.clip(table.shares, 0, None), *table.compare(rows, lengths)) for table in tables
        ]
        rarer = np.log((ending * data.steps + 1) / (data.terminated.sum() + 1)) if ending else 0.0
        distance = np.mean([excess(ours, real, doubt) for _, real, ours, doubt in compared]) + abs(rarer) / 5
        if distance < least:
            best, least, rewards = world.value, distance, np.zeros(data.steps)
            for table, real, ours, doubt in compared:
                floor = doubt + FLOOR / table.size
                rewards += table.read(np.log((real + floor) / (ours + floor)), rows) / len(tables)
            rewards += 5 * rarer * data.at_ends(data.terminated) - rewards.mean()
            step = _evaluate(blank, world, data, rewards, rng)
            values = world.proposals(world.situations(data, rng.choice(data.steps, 1000)), step, rng)[1]
            trust = TRUST * min(1, distance / (4 * CLOSE)) / 2**failures
            step = blank.plus(step, trust / (np.sqrt(values.var(1).mean()) + 1e-9))
        else:
            step, failures = blank.plus(step, 0.3), failures + 1
        if least < CLOSE or failures > 2:
            break
        world.value = (best or blank).plus(step, 1)
    world.value = best
    return world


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
