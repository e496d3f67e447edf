"""Episodes to pre-train on, from a private world model. They are as safe as public data."""

import numpy as np
import torch

from privorl.config import Config
from privorl.data.episodes import ARRAYS, Episodes
from privorl.method.budget import WIDEST_WORLD, width_of
from privorl.method.moments import ROWS
from privorl.method.pool import Pool
from privorl.method.world.fit import fit_world
from privorl.method.world.model import World
from privorl.model.encoding import Encoding
from privorl.privacy.curator import Curator
from privorl.runtime.checkpoints import Tensors
from privorl.runtime.progress import say
from privorl.sampling.returns import match_returns

# Rollouts give this many rows for each step of pre-training, up to a number of cells.
ROWS_A_STEP, MOST_CELLS = 64, 4_000_000
# Steps of pre-training that are worth one round of imitation, which takes longer with longer episodes.
STEPS_A_ROUND, MOST_ROUNDS, MOST_SEQUENTIAL_STEPS = 100, 12, 4000
# Logs mix skilled and careless episodes, and one policy is their average. These supply the returns it misses.
TEMPERATURES = (0.5, 1.3, 0.2)


def rows_read(config: Config) -> int:
    """By each sum. A short pre-training could not learn what more rows would add."""
    return min(ROWS, 200 * max(config.steps_for(config.warm_start), 25))


def world_rollouts(curator: Curator, encoding: Encoding, config: Config) -> Episodes | None:
    if not curator.plan.has("world-model") or width_of(encoding.layout) > WIDEST_WORLD:
        return None
    steps, episodic = config.steps_for(config.warm_start), config.level == "trajectory"

    def roll_out() -> Tensors:
        say("Fitting the world model")
        rng = np.random.default_rng(0)
        rounds = min(steps // STEPS_A_ROUND, MOST_ROUNDS, MOST_SEQUENTIAL_STEPS // len(encoding.lengths))
        world = fit_world(Pool(curator, "world-model"), encoding, episodic, rounds, rng, rows_read(config))
        rows = min(ROWS_A_STEP * steps, MOST_CELLS // len(encoding.layout.columns))
        count = max(16, round(rows / (encoding.mean_length if episodic else 1)))
        data = matched_rollouts(world, count, min(len(TEMPERATURES), rounds) if episodic else 0, rng)
        return {name: torch.from_numpy(getattr(data, name)) for name in ARRAYS}

    stored = curator.checkpoints.tensors("rollouts", roll_out)
    return Episodes(encoding.layout, **{name: stored[name].numpy() for name in ARRAYS})  # type: ignore[arg-type]


def matched_rollouts(world: World, count: int, redraws: int, rng: np.random.Generator) -> Episodes:
    temperatures = iter(TEMPERATURES)

    def redraw() -> Episodes:
        world.temperature = next(temperatures)
        return world.rollouts(count, rng)

    return match_returns(world.rollouts(count, rng), redraw, world.encoding, redraws)
