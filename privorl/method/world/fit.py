"""Fits the world model from noisy sums. Each part passes on the budget that it does not use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from privorl.config import Config
from privorl.data.episodes import Episodes
from privorl.method.moments import Means, Rows, every_step, power, spectrum
from privorl.method.pool import Pool
from privorl.method.world.exits import find_exits
from privorl.method.world.linear import Categorical, Normal, outputs
from privorl.method.world.local import TablePlan
from privorl.method.world.model import World
from privorl.method.world.parts import Part, States, Steps
from privorl.method.world.reference import scattered, visited, walked
from privorl.method.world.regression import ClassRegression, NumberRegression
from privorl.model.encoding import Encoding

T = TypeVar("T")


@dataclass(frozen=True)
class WorldSettings:
    # Regression needs this much signal for each root of a column, and has no use for much more.
    signal: float = 800.0
    least_share: float = 0.15
    # Its time grows with the square of its inputs.
    widest: int = 256
    # A noisy sum reads about this many rows. More would add time, and little beside the noise.
    rows: int = 40_000
    # The sums for a table read this many times more.
    table_rows: int = 4
    # Each part's claim on the budget.
    starts: float = 1.0
    occupancy: float = 0.3
    policy: float = 2.5
    dynamics: float = 5.0
    state_classes: float = 1.0
    ending: float = 2.0
    exits: float = 1.6
    reward: float = 3.0
    reward_classes: float = 2.0
    # Of the ending's and the reward's claims, the share that may go to a table of what their terms miss.
    numbers_table: float = 0.6
    classes_table: float = 0.25
    # The shrunk dynamics may differ from the fitted ones by this share of a mean residual.
    shrinkage: float = 0.4
    # The most rounds in which the policy is steered toward the tables.
    imitation: int = 12
    # Dynamics or rewards count as known if less than this share of their deviation is left to chance.
    precise: float = 0.2


USUAL_INDICATORS = 5
NEAR_EXIT = 0.92
# With this much signal in steps, the few units that pass a span hold a negligible share of them.
MANY_STEPS = 10_000


def fit_parts(
    pool: Pool, encoding: Encoding, config: Config, settings: WorldSettings, rng: np.random.Generator
) -> World:
    world = World(encoding, config)
    episodic = world.episodic
    world.saturates = pool.signal * encoding.steps_per_unit >= MANY_STEPS
    may_end = pool.curator.plan.unit == "transition" or encoding.terminating > 0
    # Attributes last for a whole episode, and the noise in their products grows with their number.
    breadth = float(np.clip(sum(map(outputs, world.state.sizes)) / USUAL_INDICATORS, 1, 8))
    claims = {"starts": settings.starts * breadth, "occupancy": settings.occupancy * episodic}
    for name in "policy", "dynamics", "ending", "reward":
        columns, numbers = getattr(world, name).columns, getattr(settings, name)
        classes = {"dynamics": settings.state_classes, "reward": settings.reward_classes}.get(name, numbers)
        claims[f"{name} numbers"] = numbers * bool(columns.count)
        claims[f"{name} classes"] = classes * (
            max(columns.sizes, default=1) > 1 and (name != "ending" or may_end)
        )
    moving = world.is_controlled
    claims["exits"] = settings.exits * (moving and may_end)
    steps_rows = every_step(encoding, pool.curator.count, settings.rows)
    # A unit's rows spread over a table's knots, so reading more of them lowers its norm and the noise.
    rows_read = min(settings.table_rows * settings.rows, pool.curator.count * encoding.steps_per_unit)
    table_rows = every_step(encoding, pool.curator.count, round(rows_read))

    def spend(name: str, fit: Callable[[Means], T], rows: Rows = steps_rows) -> T | None:
        if not claims[name]:
            return None
        part = pool.part(claims[name] / sum(claims.values()))
        claims[name], result = 0, fit(Means(part, rows))
        pool.give_back(part)
        return result

    first_steps = _first_steps(encoding) if episodic else steps_rows
    starts = spend("starts", lambda means: _fit_states(means, world), first_steps)
    assert starts is not None
    world.starts = starts
    anywhere = world.anywhere = spend("occupancy", lambda means: _fit_states(means, world)) or starts

    steps = scattered(world, anywhere, rng)
    state, action = len(world.state.numeric), len(world.policy.columns.numeric)

    def fit(name: str, drawn: str, states: Sequence[int] = ()) -> None:
        part: Part = getattr(world, name)
        given = part.basis, part.inputs(steps)
        copies = [range(first, first + len(world.state.codec.numbers)) for first in states]
        for_numbers, for_classes = (
            TablePlan(share * bool(states), copies, table_rows, rows_read)
            for share in (settings.numbers_table, settings.classes_table)
        )
        sizes, changing = part.columns.sizes, part is world.dynamics
        low, high = (-np.inf, np.inf) if changing else part.columns.limits()

        def numbers(means: Means) -> Normal:
            examples, likely = _examples(world, part, drawn, 0), world.likely(part, may_end, numbers=True)
            regression = NumberRegression(
                means, examples, *given, likely, part.columns.count, for_numbers, low, high, robust=changing
            )
            fitted = regression.fit()
            if changing and settings.shrinkage:
                world.shrunk = regression.terms.shrunk(settings.shrinkage * regression.sizes)
            return fitted

        def classes(means: Means) -> Categorical:
            examples, likely = _examples(world, part, drawn, 1), world.likely(part, may_end, numbers=False)
            count = sum(map(outputs, sizes))
            return ClassRegression(means, examples, *given, likely, count, for_classes).fit(sizes)

        part.classes = spend(f"{name} classes", classes)
        part.numbers = spend(f"{name} numbers", numbers)
        setattr(steps, drawn, part.draw(steps, rng))

    fit("policy", "action")
    fit("dynamics", "after")
    if moving:
        steps = visited(world, anywhere, rng)
    elif not episodic and world.dynamics.columns.count:
        steps = walked(world, anywhere, rng)
    endings = _examples(world, world.ending, "terminated", 1)
    world.exits = spend("exits", lambda means: find_exits(means, world, endings), _last_steps(encoding)) or ()
    fit("ending", "terminated", states=[0])
    steps.terminated = world.terminations(steps, rng)
    fit("reward", "reward", states=[1 + state + action, 1])
    world.spreads = _spread(world.dynamics, steps), _spread(world.reward, steps)
    return world


def _spread(part: Part, steps: Steps) -> float:
    if part.numbers is None:
        return 1.0
    inputs = part.inputs(steps)
    chance = part.numbers.deviation(inputs).mean(0)
    return float(np.mean(chance / np.hypot(chance, part.numbers.mean(inputs).std(0))))


def _first_steps(encoding: Encoding) -> Rows:
    return lambda chunk: (chunk.offsets[:-1], np.full(len(chunk), 1 / encoding.episodes_per_unit))


def _last_steps(encoding: Encoding) -> Rows:
    return lambda chunk: (chunk.offsets[1:] - 1, np.full(len(chunk), 1 / encoding.episodes_per_unit))


def _examples(
    world: World, part: Part, drawn: str, kind: int
) -> Callable[[Episodes, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """`kind` is 0 for the part's numbers and 1 for its classes."""

    def examples(chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        steps = world.situations(chunk, rows)
        steps.action, steps.after = chunk.actions[rows], chunk.next_observations[rows]
        steps.terminated = chunk.at_ends(chunk.terminated)[rows, None].astype(np.float64)
        steps.reward = chunk.rewards[rows, None]
        changing, unknown = part is world.dynamics, chunk.at_ends(~chunk.has_final)[rows]
        targets = part.columns.targets(getattr(steps, drawn), steps.state if changing else None)[kind]
        if changing:
            targets[unknown] = np.nan
        elif part is not world.policy and unknown.any():
            # Many files lack the state that ended an episode, which is the one that says why.
            last = steps.take(np.flatnonzero(unknown))
            last.action = steps.action[unknown]
            steps.after[unknown] = world.expected(last)
        inputs = part.inputs(steps)
        if part is world.ending:
            # An exit explains these already, though its limit is known only roughly.
            targets[world.has_exited(inputs, NEAR_EXIT)] = np.nan
        return inputs, targets

    return examples


def _fit_states(means: Means, world: World) -> States:
    """Second moments in three rounds. Starts often fill a tiny part of the range, and each round zooms in."""
    columns = world.start

    def whitened(chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        steps = world.situations(chunk, rows)
        raw = np.hstack([steps.state, steps.traits], dtype=steps.state.dtype)
        x = np.hstack([np.ones((len(rows), 1)), *columns.targets(raw)])
        return (np.nan_to_num(x) @ white,) * 2

    white = np.eye(1 + columns.count + sum(map(outputs, columns.sizes)))
    for fraction in (0.25, 1 / 3, 1):
        inverse = np.linalg.inv(white)
        gram = means(whitened, fraction * means.pool.left, white.size, len(white) / 2)
        eigenvalues, directions, doubt = spectrum(gram)
        white = white @ power(
            eigenvalues.clip(max(doubt / 2, 1e-4 * eigenvalues.max(), 1e-12)), directions, -0.5
        )
    moments = inverse.T @ power(eigenvalues.clip(1e-12), directions, 1) @ inverse
    moments /= moments[0, 0]
    return States(columns, moments[0, 1:], moments[1:, 1:] - np.outer(moments[0, 1:], moments[0, 1:]))
