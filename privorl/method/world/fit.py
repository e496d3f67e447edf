"""Fits the world model from noisy sums. Each part passes on the budget that it does not use."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from privorl.data.episodes import Episodes
from privorl.method.moments import ROWS, Means, Rows, every_step, power, spectrum
from privorl.method.pool import Pool
from privorl.method.world.columns import Columns
from privorl.method.world.exits import find_exits
from privorl.method.world.imitation import imitate
from privorl.method.world.linear import Categorical, Normal, outputs
from privorl.method.world.model import World
from privorl.method.world.parts import Part, States, Steps
from privorl.method.world.reference import scattered, visited
from privorl.method.world.regression import ClassRegression, NumberRegression
from privorl.model.encoding import Encoding

T = TypeVar("T")
# Each part's claim on the budget: for its numbers, and for its classes.
CLAIMS = {"policy": (2.5, 2.5), "dynamics": (5.0, 1.0), "ending": (0.0, 2.0), "reward": (1.5, 1.5)}
STARTS, OCCUPANCY, IMITATION, EXITS = 1.0, 0.3, 0.4, 1.0
# The share of scattered rows in a reference. Endings and rewards lie in rare states, so they get more.
FOR_DYNAMICS, FOR_OUTCOMES = 0.15, 0.6
USUAL_INDICATORS = 5
# With this much signal in steps, the few units that pass a span hold a negligible share of them.
MANY_STEPS = 10_000


def fit_world(
    pool: Pool, encoding: Encoding, episodic: bool, rounds: int, rng: np.random.Generator, rows: int = ROWS
) -> World:
    """`rounds` are those of imitation, and a sum reads about `rows` rows."""
    world = World(encoding, episodic)
    world.saturates = pool.signal * encoding.steps_per_unit >= MANY_STEPS
    may_end = pool.curator.plan.unit == "transition" or any(chance for chance, _ in encoding.lengths)
    # Attributes last for a whole episode, and the noise in their products grows with their number.
    breadth = float(np.clip(sum(map(outputs, world.state.sizes)) / USUAL_INDICATORS, 1, 8))
    claims = {"starts": STARTS * breadth, "occupancy": OCCUPANCY * episodic}
    for name, (numbers, classes) in CLAIMS.items():
        columns = getattr(world, name).columns
        claims[f"{name} numbers"] = numbers * bool(columns.count)
        claims[f"{name} classes"] = classes * (
            max(columns.sizes, default=1) > 1 and (name != "ending" or may_end)
        )
    moving = bool(
        episodic and encoding.mean_length >= 10 and world.dynamics.columns.count and encoding.layout.actions
    )
    claims["imitation"] = IMITATION * (moving and rounds > 1)
    claims["exits"] = EXITS * (moving and may_end)
    steps_rows = every_step(encoding, pool.curator.count, rows)

    def spend(name: str, fit: Callable[[Means], T], rows: Rows = steps_rows) -> T | None:
        if not claims[name]:
            return None
        part = pool.part(claims[name] / sum(claims.values()))
        claims[name], result = 0, fit(Means(part, rows))
        pool.give_back(part)
        return result

    first_steps = _first_steps(encoding) if episodic else steps_rows
    starts = spend("starts", lambda means: _fit_states(means, world.state), first_steps)
    assert starts is not None
    world.starts = starts
    anywhere = spend("occupancy", lambda means: _fit_states(means, world.state)) or starts

    steps = scattered(world, anywhere, rng)
    state, action = len(world.state.numeric), len(world.policy.columns.numeric)

    def fit(name: str, drawn: str, likely: int) -> None:
        part: Part = getattr(world, name)
        given = part.basis, part.inputs(steps), likely
        sizes, changing = part.columns.sizes, part is world.dynamics
        low, high = (-np.inf, np.inf) if changing else part.columns.limits()

        def revisit(so_far: Normal) -> np.ndarray:
            part.numbers = so_far
            return part.inputs(visited(world, anywhere, rng, FOR_DYNAMICS))

        def numbers(means: Means) -> Normal:
            terms = _examples(world, part, drawn, 0), *given, part.columns.count, low, high, changing
            return NumberRegression(means, *terms, revisit if changing and moving else None).fit()

        def classes(means: Means) -> Categorical:
            examples = _examples(world, part, drawn, 1)
            return ClassRegression(means, examples, *given, sum(map(outputs, sizes))).fit(sizes)

        part.classes = spend(f"{name} classes", classes)
        part.numbers = spend(f"{name} numbers", numbers)
        setattr(steps, drawn, part.draw(steps, rng))

    fit("policy", "action", likely=state)
    fit("dynamics", "after", likely=state + action)
    if moving:
        steps = visited(world, anywhere, rng, FOR_OUTCOMES)
    fit("ending", "terminated", likely=0)
    endings = _examples(world, world.ending, "terminated", 1)
    world.exits = spend("exits", lambda means: find_exits(means, world, endings), _last_steps(encoding)) or ()
    fit("reward", "reward", likely=0)
    spend("imitation", lambda means: imitate(means, world, rounds, rng))
    return world


def _first_steps(encoding: Encoding) -> Rows:
    return lambda chunk: (chunk.offsets[:-1], np.full(len(chunk), 1 / encoding.episodes_per_unit))


def _last_steps(encoding: Encoding) -> Rows:
    return lambda chunk: (chunk.offsets[1:] - 1, np.full(len(chunk), 1 / encoding.episodes_per_unit))


def _examples(
    world: World, part: Part, drawn: str, kind: int
) -> Callable[[Episodes, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """`kind` is 0 for the part's numbers and 1 for its classes."""

    def examples(chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        steps = Steps.of(chunk, rows) if world.episodic else world.blank(chunk.observations[rows])
        steps.action, steps.after = chunk.actions[rows], chunk.next_observations[rows]
        steps.terminated = chunk.at_ends(chunk.terminated)[rows, None].astype(np.float64)
        steps.reward = chunk.rewards[rows, None]
        changing, unknown = part is world.dynamics, chunk.at_ends(~chunk.has_final)[rows]
        targets = part.columns.targets(getattr(steps, drawn), steps.state if changing else None)[kind]
        if changing:
            targets[unknown] = np.nan
        elif part is not world.policy and unknown.any():
            # Many files lack the state that ended an episode, which is the one that says why.
            last = world.blank(steps.state[unknown])
            last.action = steps.action[unknown]
            steps.after[unknown] = world.expected(last)
        return part.inputs(steps), targets

    return examples


def _fit_states(means: Means, columns: Columns) -> States:
    """Second moments in three rounds. Starts often fill a tiny part of the range, and each round zooms in."""

    def whitened(chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = np.hstack([np.ones((len(rows), 1)), *columns.targets(chunk.observations[rows])])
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
