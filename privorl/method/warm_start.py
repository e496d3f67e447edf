"""Episodes to pre-train on, from a private world model. They are as safe as public data."""

from dataclasses import dataclass

import numpy as np

from privorl.config import Config
from privorl.data.episodes import Episodes
from privorl.data.layout import Layout
from privorl.method.mechanism import Context, Mechanism, Problem, Workload, width_of
from privorl.method.moments import ROWS
from privorl.method.pilot import as_episodes, as_tensors
from privorl.method.world.fit import fit_world
from privorl.method.world.model import World
from privorl.model.encoding import Encoding
from privorl.runtime.checkpoints import Tensors
from privorl.runtime.progress import say
from privorl.sampling.returns import match_returns

# Rollouts give this many rows for each step of pre-training, up to a number of cells.
ROWS_A_STEP, MOST_CELLS = 64, 4_000_000
# Steps of pre-training that are worth one round of imitation, which takes longer with longer episodes.
STEPS_A_ROUND, MOST_ROUNDS, MOST_SEQUENTIAL_STEPS = 100, 12, 4000
# Logs mix skilled and careless episodes, and one policy is their average. These supply the returns it misses.
TEMPERATURES = (0.5, 1.3, 0.2)


@dataclass(frozen=True)
class WorldSettings:
    # Regression needs this much signal for each root of a column, and has no use for much more.
    signal: float = 800.0
    least_share: float = 0.03
    # Its time grows with the square of its inputs.
    widest: int = 256
    # Public data of this many steps teaches the dynamics better than a world model does.
    ample_public: int = 20_000


def fits_world(layout: Layout, config: Config) -> bool:
    return bool(config.warm_start) and width_of(layout) <= WORLD.tuned(config).widest


def _share(problem: Problem) -> float:
    settings = WORLD.tuned(problem.config)
    if not fits_world(problem.layout, problem.config) or problem.public_steps >= settings.ample_public:
        return 0
    return max((settings.signal / problem.signal) ** 2 * len(problem.layout.columns), settings.least_share)


def _seconds(work: Workload) -> float:
    sums = 2e-4 * min(work.rows, rows_read(work.config)) + 4e-6 * work.rows
    return sums + work.config.steps_for(work.config.warm_start) * work.plain_step


WORLD = Mechanism(
    "world-model",
    "Noisy sums for a small model of the dynamics, on whose rollouts training starts.",
    _share,
    _seconds,
    WorldSettings(),
)


def rows_read(config: Config) -> int:
    """By each sum. A short pre-training could not learn what more rows would add."""
    return min(ROWS, 200 * max(config.steps_for(config.warm_start), 25))


def world_rollouts(run: Context, encoding: Encoding) -> Episodes | None:
    config = run.config
    if not run.has(WORLD) or not fits_world(encoding.layout, config):
        return None
    steps, episodic = config.steps_for(config.warm_start), config.level == "trajectory"

    def roll_out() -> Tensors:
        say("Fitting the world model")
        rng = np.random.default_rng(0)
        rounds = min(steps // STEPS_A_ROUND, MOST_ROUNDS, MOST_SEQUENTIAL_STEPS // len(encoding.lengths))
        world = fit_world(run.pool(WORLD), encoding, episodic, rounds, rng, rows_read(config))
        rows = min(ROWS_A_STEP * steps, MOST_CELLS // len(encoding.layout.columns))
        count = max(16, round(rows / (encoding.mean_length if episodic else 1)))
        data = matched_rollouts(world, count, min(len(TEMPERATURES), rounds) if episodic else 0, rng)
        return as_tensors(data)

    return as_episodes(run.curator.checkpoints.tensors("rollouts", roll_out), encoding.layout)


def matched_rollouts(world: World, count: int, redraws: int, rng: np.random.Generator) -> Episodes:
    temperatures = iter(TEMPERATURES)

    def redraw() -> Episodes:
        world.temperature = next(temperatures)
        return world.rollouts(count, rng)

    return match_returns(world.rollouts(count, rng), redraw, world.encoding, redraws)
