"""Synthetic steps that show a regression what its inputs look like, at no cost in budget.

Noisy Gram matrices cannot resolve terms that nearly move together, as a swinging body's speed and height do.
Steps that the unfinished model itself takes have such ties, so terms are chosen and whitened on those.
"""

import numpy as np

from privorl.method.world.columns import Columns
from privorl.method.world.model import World
from privorl.method.world.parts import States, Steps

ROWS = 3000
EPISODES, LONGEST = 150, 200
# In halves of a span. A rough model that goes further has left the data.
FURTHEST = 1.1


def scattered(world: World, states: States, rng: np.random.Generator, count: int = ROWS) -> Steps:
    """Normal states, with any time and any past."""
    steps = world.blank(np.vstack([states.draw(count // 2, rng, spread) for spread in (1, 1.5)]))
    steps.time += rng.integers(len(world.encoding.lengths), size=len(steps.time))
    steps.last_action, steps.last_reward = (
        _anything(part.columns, len(steps.time), rng) for part in (world.policy, world.reward)
    )
    return steps


def visited(world: World, states: States, rng: np.random.Generator, share: float) -> Steps:
    """Steps of the policy in the dynamics alone, and a share of scattered ones for what those miss."""
    reaching = np.sum(world.encoding.lengths, 1)[::-1].cumsum()[::-1]
    steps, taken = world.blank(world.starts.draw(EPISODES, rng)), []
    usual = np.full((EPISODES, 1), _usual_reward(world))
    for time in range(min(len(reaching), LONGEST)):
        taken.append(steps)
        steps.action = world.act(steps, rng)
        after = world.dynamics.draw(steps, rng)
        on = (np.abs(world.state.inputs(after)) < FURTHEST).all(1)
        on &= rng.random(len(on)) * reaching[time] < reaching[min(time + 1, len(reaching) - 1)]
        if not on.any():
            break
        steps = Steps(after[on], steps.time[on] + 1, steps.action[on], usual[: on.sum()])
    seen = Steps.joined(taken)
    others = scattered(world, states, rng, round(share * ROWS))
    steps = Steps.joined([seen.take(rng.integers(len(seen.time), size=ROWS - len(others.time))), others])
    steps.action = world.act(steps, rng)
    steps.after = world.dynamics.draw(steps, rng)
    return steps


def _usual_reward(world: World) -> float:
    scale = world.encoding.scales[-1]
    return scale.knee * np.sinh(scale.mean) if scale.knee else scale.mean


def _anything(columns: Columns, count: int, rng: np.random.Generator) -> np.ndarray:
    classes = (rng.random((count, len(columns.sizes))) * columns.sizes).astype(np.int64)
    return columns.decode(rng.uniform(-1, 1, (count, columns.count)), classes)
