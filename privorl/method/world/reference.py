"""Synthetic steps that show a regression what its inputs look like, at no cost in budget.

Noisy Gram matrices cannot resolve terms that nearly move together, so terms are chosen and whitened on these.
"""

import numpy as np

from privorl.data.episodes import Episodes
from privorl.method.world.columns import Columns
from privorl.method.world.model import World
from privorl.method.world.parts import States, Steps
from privorl.method.world.rollouts import WorldSource
from privorl.sampling.lanes import Lanes
from privorl.sampling.loop import roll_out

ROWS = 3000
EPISODES, LONGEST = 150, 200
# At transition level there are no episodes, so a scattered state moves on by up to this many steps.
LONGEST_WALK = 16
# Endings and rewards lie in rare states, so this share of the rows is scattered.
SCATTERED = 0.6
# In halves of a span. A rough model that goes further has left the data.
FURTHEST = 1.1


def scattered(world: World, states: States, rng: np.random.Generator, count: int = ROWS) -> Steps:
    """Normal states, with any time and any past."""
    if world.traits.used:
        return _invented(world, states, rng, count)
    steps = world.blank(np.vstack([states.draw(count // 2, rng, spread) for spread in (1, 1.5)]))
    steps.time += rng.integers(len(world.encoding.lengths), size=len(steps.time))
    steps.last_action, steps.last_reward = (
        _anything(part.columns, len(steps.time), rng) for part in (world.policy, world.reward)
    )
    return steps


def visited(world: World, states: States, rng: np.random.Generator) -> Steps:
    """Steps of the policy in the dynamics alone, and a share of scattered ones for what those miss."""
    usual = _usual_reward(world)

    def complete(steps: Steps, rng: np.random.Generator) -> Steps:
        steps.action = world.act(steps, rng)
        steps.after = world.dynamics.draw(steps, rng)
        steps.terminated = (np.abs(world.state.inputs(steps.after)) >= FURTHEST).any(1, keepdims=True)
        steps.reward = np.full((len(steps.time), 1), usual)
        return steps

    chances = np.sum(world.encoding.lengths, 1)
    lengths = np.minimum(1 + rng.choice(len(chances), EPISODES, p=chances / chances.sum()), LONGEST)
    source = WorldSource(world, complete, lengths, rng)
    data = roll_out(Lanes(world.featurizer, EPISODES), source).result().episodes
    seen = world.situations(data, np.arange(data.steps))
    others = scattered(world, states, rng, round(SCATTERED * ROWS))
    steps = Steps.joined([seen.take(rng.integers(len(seen.time), size=ROWS - len(others.time))), others])
    steps.action = world.act(steps, rng)
    steps.after = world.dynamics.draw(steps, rng)
    return steps


def walked(world: World, states: States, rng: np.random.Generator) -> Steps:
    """As `visited`, for single transitions. Normal states alone would miss a curve that real ones follow."""
    steps = scattered(world, states, rng)
    left = rng.integers(LONGEST_WALK, size=ROWS) * (rng.random(ROWS) > SCATTERED)
    while True:
        steps.action = world.act(steps, rng)
        steps.after = world.dynamics.draw(steps, rng)
        left = (left - 1) * (np.abs(world.state.inputs(steps.after)) < FURTHEST).all(1)
        if not (left > 0).any():
            return steps
        steps.state = np.where(left[:, None] > 0, steps.after, steps.state)


def _invented(world: World, states: States, rng: np.random.Generator, count: int) -> Steps:
    """Steps of episodes that half the time repeat their first row, so that their memories differ."""
    chances = np.sum(world.encoding.lengths, 1)
    episodes = max(EPISODES, round(count / world.encoding.mean_length))
    lengths = 1 + rng.choice(len(chances), episodes, p=chances / chances.sum())
    total, firsts = lengths.sum(), np.repeat(lengths.cumsum() - lengths, lengths)
    rows = np.where(rng.random(total) < 0.5, firsts, np.arange(total))
    state = states.draw(total, rng)[rows, : len(world.encoding.layout.observations)]
    action, reward = (_anything(part.columns, total, rng)[rows] for part in (world.policy, world.reward))
    never = np.zeros(episodes, bool)
    data = Episodes(world.encoding.layout, state, action, reward[:, 0], state, lengths, never, never)
    return world.situations(data, rng.integers(total, size=count))


def _usual_reward(world: World) -> float:
    scale = world.encoding.scales[-1]
    return scale.knee * np.sinh(scale.mean) if scale.knee else scale.mean


def _anything(columns: Columns, count: int, rng: np.random.Generator) -> np.ndarray:
    classes = (rng.random((count, len(columns.sizes))) * columns.sizes).astype(np.int64)
    return columns.decode(rng.uniform(-1, 1, (count, columns.count)), classes)
