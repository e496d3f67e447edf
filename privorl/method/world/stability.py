"""Keeps the world model's rollouts from running away.

Where columns nearly move together, large weights that cancel can fit the real steps as well as the true ones.
A rollout soon strays to where they no longer cancel. No single step shows that, but the noisy tables do.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from privorl.method.world.imitation import episodes_to_compare
from privorl.method.world.model import World
from privorl.method.world.rollouts import rollouts
from privorl.model.tables import Table, voters

# Shrinking costs precision, so it has to bring the distance from the tables down to this share.
CLEARLY_CLOSER = 2 / 3


def stabilised(world: World, tables: Sequence[Table]) -> World:
    """With the shrunk dynamics, if their rollouts match the tables clearly better."""
    fitted = world.dynamics.numbers
    if fitted is None or world.shrunk is None:
        return world
    shrunk = copy(world)
    numbers = replace(fitted, mean=replace(fitted.mean, weights=world.shrunk))
    shrunk.dynamics = replace(world.dynamics, numbers=numbers)

    def distance(model: World) -> float:
        # The same seed for both, so that chance decides less.
        ours = voters(rollouts(model, episodes_to_compare(model), np.random.default_rng(0)), episodic=True)
        return sum(table.distance(*ours) for table in tables)

    return shrunk if distance(shrunk) < CLEARLY_CLOSER * distance(world) else world
