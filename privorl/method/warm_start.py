"""Episodes to pre-train on, from a private world model. They are as safe as public data."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from privorl.config import Config
from privorl.data.episodes import Episodes, concatenate
from privorl.data.layout import Layout
from privorl.method.mechanism import Context, Mechanism, Problem, Workload, width_of
from privorl.method.pilot import as_episodes, as_tensors, pilot_count
from privorl.method.tables import PILOT_ROWS
from privorl.method.tables.match import fenced, is_no_worse, refitted, shows_walls
from privorl.method.world.fit import WorldSettings, fit_parts
from privorl.method.world.imitation import imitate
from privorl.method.world.model import World
from privorl.method.world.rollouts import Rollouts, excursions, rollouts
from privorl.method.world.stability import stabilised
from privorl.model.critic import TableCritic
from privorl.model.encoding import Encoding
from privorl.model.generator import Generator
from privorl.model.tables import Table
from privorl.runtime.checkpoints import Tensors
from privorl.runtime.progress import say
from privorl.sampling.pilot import draw_pilot

# Rollouts give this many rows for each step of pre-training, up to a number of cells.
ROWS_A_STEP, MOST_CELLS = 64, 4_000_000
# Steps of pre-training that are worth one round of imitation, which takes longer with longer episodes.
STEPS_A_ROUND, MOST_SEQUENTIAL_STEPS = 100, 4000
# Fits the world model when it is first called. A resumed run may have stored all that it needs of it.
LazyWorld = Callable[[], World]


def fits_world(layout: Layout, config: Config) -> bool:
    return bool(config.warm_start) and width_of(layout) <= WORLD.tuned(config).widest


def _share(problem: Problem) -> float:
    settings = WORLD.tuned(problem.config)
    if not fits_world(problem.layout, problem.config):
        return 0
    return max((settings.signal / problem.signal) ** 2 * len(problem.layout.columns), settings.least_share)


def _seconds(work: Workload) -> float:
    sums = 2e-4 * min(work.rows, _settings(work.config).rows) + 4e-6 * work.rows
    return sums + work.config.steps_for(work.config.warm_start) * work.plain_step


WORLD = Mechanism(
    "world-model",
    "Noisy sums and tables for a small model of the dynamics, on whose rollouts training starts.",
    _share,
    _seconds,
    WorldSettings(),
)


def _settings(config: Config) -> WorldSettings:
    """A short pre-training could not learn what more rows or more imitation would add."""
    settings, steps = WORLD.tuned(config), config.steps_for(config.warm_start)
    rows, imitation = (
        min(settings.rows, 200 * max(steps, 25)),
        min(settings.imitation, steps // STEPS_A_ROUND),
    )
    return replace(settings, rows=rows, imitation=imitation)


def fit_world(run: Context, encoding: Encoding) -> LazyWorld | None:
    if not run.has(WORLD) or not fits_world(encoding.layout, run.config):
        return None

    @cache
    def world() -> World:
        say("Fitting the world model")
        return fit_parts(
            run.pool(WORLD), encoding, run.config, _settings(run.config), np.random.default_rng(0)
        )

    return world


def best_samples(run: Context, world: LazyWorld | None, model: Generator) -> Episodes:
    """Of the world model, or else of the diffusion model as it is. Every site gets the same."""
    fitted, count = world and world(), pilot_count(model, PILOT_ROWS)

    def draw() -> Tensors:
        if fitted:
            return as_tensors(rollouts(fitted, count, np.random.default_rng(1)))
        return as_tensors(draw_pilot(model, count, run.random).episodes)

    # Stored, since they select the tables, and a resumed run must ask for the same ones.
    drawn = run.curator.checkpoints.post_processed("proposed", draw)
    return as_episodes(drawn, model.featurizer.encoding.layout)


def world_rollouts(
    run: Context, world: LazyWorld | None, encoding: Encoding, tables: Sequence[Table]
) -> Rollouts | None:
    if world is None:
        return None

    def roll_out() -> Tensors:
        fitted, saved = world(), run.curator.checkpoints
        drawn = saved.sites.tensors_from_leader(
            "rollouts", lambda: _joined(*matched_rollouts(fitted, tables, run.config))
        )
        kept = _has_true_mishaps(fitted, tables, run.config)
        return drawn | {"spreads": torch.tensor(fitted.spreads), "mishaps": torch.tensor(kept)}

    stored = run.curator.checkpoints.tensors("rollouts", roll_out)
    both, count = as_episodes(stored, encoding.layout), int(stored["usual"])
    usual, rare = map(both.select, np.split(np.arange(len(both)), [count]))
    dynamics, rewards = (stored["spreads"] < WORLD.tuned(run.config).precise).tolist()
    return Rollouts(usual, rare, bool(stored["walls"]), bool(stored["mishaps"]), dynamics, rewards)


def _joined(usual: Episodes, rare: Episodes, walls: bool) -> Tensors:
    facts = {"usual": torch.tensor(len(usual)), "walls": torch.tensor(walls)}
    return as_tensors(concatenate([usual, rare])) | facts


def _imitation_rounds(world: World, tables: Sequence[Table], config: Config) -> int:
    """The first round only measures, so one alone is none."""
    rounds = min(_settings(config).imitation, MOST_SEQUENTIAL_STEPS // len(world.encoding.lengths))
    return rounds if tables and rounds > 1 and world.is_controlled else 0


def _has_true_mishaps(world: World, tables: Sequence[Table], config: Config) -> bool:
    """With a steered policy and precise dynamics, a rare state is what a bad action really leads to.

    An agent learns from those to avoid the action, so they are rewound only where there are walls.
    """
    return _imitation_rounds(world, tables, config) > 0 and world.spreads[0] < WORLD.tuned(config).precise


def matched_rollouts(
    world: World, tables: Sequence[Table], config: Config, count: int | None = None
) -> tuple[Episodes, Episodes, bool]:
    """The first three of `Rollouts`, matched to the tables by imitation, by a critic, or by both."""
    rng, length = np.random.default_rng(2), world.featurizer.encoding.mean_length
    if rounds := _imitation_rounds(world, tables, config):
        singles = [table for table in tables if len(table.columns) == 1]
        world = imitate(stabilised(world, singles), singles, rounds, rng)

    rows = min(
        ROWS_A_STEP * config.steps_for(config.warm_start), MOST_CELLS // len(world.encoding.layout.columns)
    )
    count = count or max(16, round(rows / length))
    # Triples would narrow the rollouts, and agents learn from their rare states how to recover.
    tables = [table for table in tables if len(table.columns) <= 2]
    if world.episodic:
        # An exit may lie far past a span, and ends episodes by itself.
        free = {(world.state.codec.numbers[own.number],) for own in world.exits}
        nowhere = np.zeros((0, len(world.encoding.layout.observations)))
        tables = [table if table.columns in free else fenced(table, nowhere) for table in tables]
    plain = rollouts(world, count, rng, TableCritic.if_any(tables))
    walls = shows_walls(tables, plain, config)
    if walls or not _has_true_mishaps(world, tables, config):
        tables = refitted(tables, plain, config, walls)
    if not tables:
        return plain, plain.select(np.arange(0)), walls
    critic = TableCritic(tables)
    checked = rollouts(world, count, rng, critic) if critic.objections else plain
    usual = checked if is_no_worse(tables, checked, plain, world.encoding, config) else plain
    return usual, excursions(world, rows // 3, rng, critic), walls
