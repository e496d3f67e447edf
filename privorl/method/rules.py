"""Finds laws that a table's rows keep and the model's break, by noisy votes on conjectures."""

import contextlib
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from privorl.data.episodes import Episodes
from privorl.data.rows import Rows, episode_rows
from privorl.data.times import TimeGrid
from privorl.errors import InputError
from privorl.method import conjectures
from privorl.method.conjectures import Bound
from privorl.method.identities import identities
from privorl.method.mechanism import Context, Mechanism, Problem
from privorl.method.pilot import pilot_rows, stored_pilot
from privorl.method.pool import Pool
from privorl.method.significance import threshold
from privorl.model.encoding import MOST_RULES, Encoding
from privorl.model.generator import Generator
from privorl.privacy.sums import Products
from privorl.rules import parse_rule
from privorl.runtime.progress import say

# Each round's share of the budget. Fewer conjectures are left in each, so a unit's vote counts for more.
ROUNDS = (0.1, 0.1, 0.1, 0.1, 0.3)
# A law is kept if the model breaks it this many times as often as real units could have, unseen.
MARGIN = 2
PILOT_STEPS = 50_000


class Found(BaseModel, frozen=True):
    rules: tuple[str, ...] = ()
    times: TimeGrid | None = None


class _Conjecture(NamedTuple):
    # A rule's text, a bound, a grid, or a time that never occurs.
    law: str | Bound | TimeGrid | float
    # Of those that share this, only the strictest that survives is kept.
    family: Hashable
    holds: Callable[[Rows], np.ndarray]


def _share(problem: Problem) -> float:
    sought = problem.layout.table is not None and problem.config.calibration
    return problem.share(450, 0.06 if problem.cohort else 0.02) * sought


RULES: Mechanism[None] = Mechanism(
    "rules",
    "Noisy moments and votes, which find rules and a grid for time that the table's rows keep.",
    _share,
    lambda work: work.drawing(pilot_rows(work.config, PILOT_STEPS), 1),
)


def keep_rules(run: Context, model: Generator) -> Generator:
    """The model with the rules that are found in its encoding, where the sampler looks for them."""
    if not run.has(RULES):
        return model
    featurizer = model.featurizer
    say("Looking for rules that the rows keep")
    pilot = stored_pilot(run, model, PILOT_STEPS, "rules-pilot")
    search = partial(
        find_rules, run.pool(RULES), featurizer.encoding, pilot.episodes, featurizer.autoregressive
    )
    found = run.curator.checkpoints.record("found", Found, search)
    return pilot.model.copy(featurizer.encoding.model_copy(update=dict(found)))


def find_rules(pool: Pool, encoding: Encoding, pilot: Episodes, episodic: bool) -> Found:
    """Successive elimination: a conjecture falls once the units that break it stand out from the noise."""
    per_episode, times = pool.curator.count / len(pilot), conjectures.usual_times(pilot) if episodic else ()
    noise = pool.curator.count / pool.signal_at(ROUNDS[-1])
    least = MARGIN * threshold(noise, MOST_RULES) / per_episode
    sums = identities(pool.part(1 - sum(ROUNDS)), pilot, episodic)
    laws: list[str | Bound] = [
        *conjectures.combinations(pilot, encoding, episodic, least / len(pilot) / 2),
        *sums,
    ]
    alive = _conjectures([*laws, *conjectures.bounds(pilot, episodic)], pilot, episodic, times)

    def broken(laws: list[_Conjecture]) -> np.ndarray:
        return _broken(laws, pilot, pilot.offsets[:-1])

    counts = broken(alive).sum(0)
    alive = [alive[n] for n in np.argsort(-counts, kind="stable") if counts[n] > least or _absent(alive[n])]
    for number, share in enumerate(ROUNDS, 1):
        if number == len(ROUNDS) - 1:
            absent = {c.law for c in alive if _absent(c)}
            alive = [c for c in alive if not _absent(c)]
            if listed := tuple(time for time in times if time not in absent):
                alive.insert(0, _on_grid(TimeGrid(values=listed), "step", pilot))
        if voted := alive:
            votes = pool.sum(_votes(alive), share)
            limit = threshold(votes.deviation, len(alive))
            alive = [c for c, count in zip(alive, votes.sums[0][0], strict=True) if count < limit]
    strictest = [*{c.family: c for c in reversed(alive)}.values()][::-1]
    # Clipped as real votes were, so that a false law cannot pass because its votes were thinned.
    counts = (broken(strictest) / np.sqrt(broken(voted).sum(1, keepdims=True).clip(1))).sum(0)
    return _merged([c for c, count in zip(strictest, counts, strict=True) if count > least])


def _absent(conjecture: _Conjecture) -> bool:
    return isinstance(conjecture.law, float)


def _conjectures(
    laws: list[str | Bound], pilot: Episodes, episodic: bool, times: np.ndarray | tuple[()]
) -> list[_Conjecture]:
    found = []
    for law in dict.fromkeys(laws):
        text, family = (law, law) if isinstance(law, str) else (law.text, law[:2])
        # The language cannot name every column and value.
        with contextlib.suppress(InputError):
            found.append(_Conjecture(law, family, parse_rule(text, pilot.layout).holds))
    for family, grids in conjectures.grids(pilot).items() if episodic else ():
        found += [_on_grid(grid, family, pilot) for grid in grids]
    for time in map(float, times):
        allows = _on_grid(TimeGrid(values=(time,)), time, pilot).holds
        found.append(_Conjecture(time, time, lambda rows, allows=allows: ~allows(rows)))  # type: ignore[misc]
    return found


def _on_grid(grid: TimeGrid, family: Hashable, pilot: Episodes) -> _Conjecture:
    schema = pilot.layout.table
    assert schema is not None
    return _Conjecture(grid, family, lambda rows: grid.allows(np.nan_to_num(rows[str(schema.time)])))


def _broken(laws: list[_Conjecture], data: Episodes, firsts: np.ndarray) -> np.ndarray:
    """(unit, law), for units that begin at these rows."""
    rows, result = episode_rows(data), np.zeros((len(firsts), len(laws)), bool)
    for n, law in enumerate(laws):
        result[:, n] = ~np.logical_and.reduceat(law.holds(rows), firsts)
    return result


def _votes(laws: list[_Conjecture]) -> Products:
    def factors(chunk: Episodes, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
        return firsts, np.ones((len(firsts), 1)), _broken(laws, chunk, firsts)

    return Products(factors, 1.0)


def _merged(kept: list[_Conjecture]) -> Found:
    """Two bounds on one expression become one rule, and the laws of time one grid."""
    rules = [c.law for c in kept if isinstance(c.law, str)]
    grids: dict[str, TimeGrid] = {}
    limits: dict[str, dict[int, Bound]] = {}
    for law, family, _ in kept:
        if isinstance(law, Bound):
            limits.setdefault(law.expression, {})[law.side] = law
        elif isinstance(law, TimeGrid):
            grids[str(family)] = law
    sums = []
    for expression, sides in limits.items():
        if len(sides) == 1:
            sums += [bound.text for bound in sides.values()]
        elif sides[-1].limit == sides[1].limit:
            sums.append(f"{expression} == {sides[1].limit:.15g}")
        elif sides[-1].limit < sides[1].limit:
            sums.append(f"{sides[-1].limit:.15g} <= {sides[1].text}")
    return Found(rules=(*sums, *rules)[:MOST_RULES], times=_one_grid(**grids) if grids else None)


def _one_grid(
    step: TimeGrid | None = None, first: TimeGrid | None = None, last: TimeGrid | None = None
) -> TimeGrid | None:
    if step and step.values:
        return step
    step = step or TimeGrid()
    low, high = float(step.snap(np.array(first.min))) if first else step.min, last.max if last else None
    if low is not None and high is not None and low > high:
        return None
    return TimeGrid(min=low, max=high, step=step.step, months=step.months)
