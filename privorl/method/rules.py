"""Finds rules that a table's rows keep and the model's break.

Rules are proposed from the model's own samples and from noisy second moments. Then each real unit votes
against those that it breaks, and a rule falls once its votes stand out from the noise.
"""

import contextlib
import heapq
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from privorl.data.episodes import Episodes
from privorl.data.frame import Frame, frames
from privorl.data.rows import Rows, common_values, episode_rows
from privorl.data.times import TimeGrid
from privorl.method.mechanism import Context, Mechanism, Problem
from privorl.method.moments import Mean, power, spectrum
from privorl.method.pilot import pilot_rows, stored_pilot
from privorl.method.pool import Pool
from privorl.method.significance import threshold
from privorl.model.encoding import MOST_NODES, MOST_RULES, Encoding
from privorl.model.generator import Generator
from privorl.privacy.sums import Products
from privorl.rules import ExpressionError, Rule, layout_scope
from privorl.rules.propose.columns import changes, orders
from privorl.rules.propose.combinations import empty_cells
from privorl.rules.propose.ladders import Times, one_grid, paces, sum_ladders, tightest, time_ladders
from privorl.rules.propose.proposal import Bound, Combination, Search, Term, terms_of
from privorl.rules.propose.sums import by_dependence
from privorl.rules.propose.times import has_time, usual_times
from privorl.runtime.progress import say


@dataclass(frozen=True)
class RuleSettings(Search):
    # The rows that are drawn from the model to propose from.
    pilot_rows: int = 50_000
    # A model has learned a rule only in part, so the search is far more eager than in real rows.
    of_chance: float = 1.25
    of_reverse: float = float("inf")
    overlap: float = 0.0
    plain_growth: float = 1.5
    weighted_growth: float = 1.5
    weight_slack: float = 0.03
    every_subject: bool = True
    # Each rule that a unit breaks thins its other votes, so few columns and pairs of values are tried.
    most_numbers: int = 24
    most_cells: int = 150
    # The moments are of complete rows, so they leave out a column that is missing in more than this share.
    most_missing: float = 0.3
    # They are measured in rounds, each whitened by the last, and a unit's part is clipped to this norm.
    moment_rounds: int = 3
    moment_clip: float = 0.7
    # The shares of the budget for each early vote and for the last. The moments get the rest.
    early_votes: int = 4
    early_share: float = 0.1
    last_share: float = 0.3
    # A rule is kept if the model breaks it this many times as often as real units could have, unseen.
    margin: float = 2.0


class Found(BaseModel, frozen=True):
    rules: tuple[str, ...] = ()
    times: TimeGrid | None = None


def _share(problem: Problem) -> float:
    sought = problem.layout.table is not None and problem.config.calibration
    return problem.share(450, 0.06 if problem.cohort else 0.02) * sought


RULES: Mechanism[RuleSettings] = Mechanism(
    "rules",
    "Noisy moments and votes, which find rules and a grid for time that the table's rows keep.",
    _share,
    lambda work: work.drawing(pilot_rows(work.config, RULES.tuned(work.config).pilot_rows), 1),
    RuleSettings(),
)


def keep_rules(run: Context, model: Generator) -> Generator:
    """The model with the rules that are found in its encoding, where the sampler looks for them."""
    if not run.has(RULES):
        return model
    encoding, episodic = model.featurizer.encoding, model.featurizer.autoregressive
    say("Looking for rules that the rows keep")
    settings = RULES.tuned(run.config)
    pilot = stored_pilot(run, model, settings.pilot_rows, "rules-pilot")
    search = partial(find_rules, run.pool(RULES), encoding, pilot.episodes, episodic, settings)
    found = run.curator.checkpoints.record("found", Found, search)
    return pilot.model.copy(encoding.model_copy(update=dict(found)))


def find_rules(
    pool: Pool, encoding: Encoding, pilot: Episodes, episodic: bool, settings: RuleSettings = RULES.settings
) -> Found:
    """Successive elimination. Fewer rules are left in each round, so a unit's vote counts for more."""
    shares = [*[settings.early_share] * settings.early_votes, settings.last_share]
    # The share of the units that could break a rule and be lost in the last vote's noise.
    unseen = threshold(1 / pool.signal_at(settings.last_share), MOST_RULES)
    least = settings.margin * unseen * len(pilot)

    # A table's file has no final states, so the rules of its rows say nothing of them.
    frame = replace(frames(pilot, whole_episodes=episodic)[0], finals=False)
    proposals = _proposals(pool.part(1 - sum(shares)), frame, encoding, settings, least / len(pilot) / 2)
    alive = list(_on_ballot(proposals, pilot))
    # From the strictest down, which is the one that most of the model's episodes break.
    counts = _broken(alive, pilot, pilot.offsets[:-1]).sum(0)
    alive = [alive[n] for n in np.argsort(-counts, kind="stable") if counts[n] > least or alive[n].is_unused]
    for left, share in zip(range(len(shares), 0, -1), shares, strict=True):
        if left == min(2, len(shares)):
            alive = _with_listed_times(alive, frame)
        if voted := alive:
            votes = pool.sum(_votes(voted), share)
            limit = threshold(votes.deviation, len(voted))
            alive = [rule for rule, count in zip(voted, votes.sums[0][0], strict=True) if count < limit]

    strictest: dict[Hashable, _Tested] = {}
    for rule in alive:
        strictest.setdefault(rule.family, rule)
    survivors = list(strictest.values())
    # Clipped as real votes were, so that a false rule cannot pass because its votes were thinned.
    norms = np.sqrt(_broken(voted, pilot, pilot.offsets[:-1]).sum(1, keepdims=True).clip(1))
    counts = (_broken(survivors, pilot, pilot.offsets[:-1]) / norms).sum(0)
    return _merged([rule.proposal for rule, count in zip(survivors, counts, strict=True) if count > least])


Proposal = Bound | Combination | Times


def _proposals(
    pool: Pool, frame: Frame, encoding: Encoding, settings: RuleSettings, least: float
) -> Iterator[Proposal]:
    """`frame` holds the model's samples. A pair of values has to occur in the share `least` of them."""
    terms = terms_of(frame)
    time = next((term for term in terms if term.variable.role == "time"), None)
    categories = [term for term in terms if term.variable.is_category]
    numbers = [
        term for term in terms if term not in categories and len(common_values(term.read(frame), 2)) > 1
    ]
    numbers = numbers[: settings.most_numbers]
    columns = zip(encoding.layout.columns, encoding.scales, strict=True)
    few_valued = {column.name for column, scale in columns if not scale.continuous}
    discrete = [term for term in terms if term in categories or term.variable.name in few_valued]

    cells = empty_cells(frame, frame, discrete, settings, least)
    yield from heapq.nlargest(settings.most_cells, cells, key=lambda cell: cell.deficit)
    complete = by_dependence([x for x in numbers if np.isnan(x.read(frame)).mean() < settings.most_missing])
    if len(complete) > 1:
        yield from sum_ladders(frame, complete, *_noisy_moments(pool, frame, complete, settings), settings)
    yield from orders(frame, numbers, settings)
    for term in (*categories, *numbers):
        if term != time:
            yield from changes(frame, term, settings)
            yield from paces(frame, term, time) if term in numbers else ()
    if has_time(frame):
        yield from time_ladders(frame)


def _noisy_moments(
    pool: Pool, frame: Frame, numbers: Sequence[Term], settings: RuleSettings
) -> tuple[np.ndarray, np.ndarray]:
    """The real means and covariance, under weights that no linear identity depends on."""
    centres, sizes = np.array([(np.nanmean(x), np.nanstd(x)) for x in (t.read(frame) for t in numbers)]).T

    def factors(chunk: Episodes, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        named = episode_rows(chunk)
        z = (np.column_stack([named[term.variable.name] for term in numbers]) - centres) / sizes
        rows = np.flatnonzero(np.isfinite(z).all(1))
        x = np.hstack([np.ones((len(rows), 1)), z[rows]]) @ white
        # Each row is given the same norm, so that clipping loses little (Tyler 1987).
        x /= np.linalg.norm(x, axis=1, keepdims=True).clip(1e-30)
        return rows, x, x / np.bincount(owners[rows])[owners[rows], None]

    white, count, clip = np.eye(1 + len(numbers)), pool.curator.count, settings.moment_clip
    for left in range(settings.moment_rounds, 0, -1):
        noisy = pool.sum(Products(factors, clip), pool.left / left)
        values, directions, doubt = spectrum(Mean(noisy.sums[0] / count, noisy.deviation / count, clip))
        white = white @ power(values.clip(max(doubt / 4, 1e-4 * values.max(), 1e-12)), directions, -0.5)
    moments = np.linalg.pinv(white).T @ np.linalg.pinv(white)
    means = moments[0, 1:] / moments[0, 0]
    covariance = moments[1:, 1:] / moments[0, 0] - np.outer(means, means)
    return centres + means * sizes, covariance * np.outer(sizes, sizes)


class _Tested(NamedTuple):
    proposal: Proposal
    holds: Callable[[Rows], np.ndarray]

    @property
    def is_unused(self) -> bool:
        """Whether it says that one time never occurs."""
        return isinstance(self.proposal, Times) and self.proposal.says == "unused"

    @property
    def family(self) -> Hashable:
        """The rungs of a ladder share this."""
        match self.proposal:
            case Bound(_, subject, terms, low, high):
                return subject, terms, np.isinf(low), np.isinf(high)
            case Times(says, _):
                return says
        return self.proposal


def _on_ballot(proposals: Iterable[Proposal], pilot: Episodes) -> Iterator[_Tested]:
    """The units vote on the very text that sampling will keep."""
    scope, schema = layout_scope(pilot.layout), pilot.layout.table
    assert schema is not None
    for proposal in dict.fromkeys(proposals):
        if isinstance(proposal, Times):
            yield _Tested(proposal, partial(proposal.holds, str(schema.time)))
            continue
        # The language cannot say everything, and a model may hold only short rules. Merging may double one.
        with contextlib.suppress(ExpressionError):
            if 2 * ((tree := scope.condition(proposal.text)).size + 3) <= MOST_NODES:
                yield _Tested(proposal, Rule(proposal.text, tree).holds)


def _with_listed_times(alive: list[_Tested], frame: Frame) -> list[_Tested]:
    """The usual times that some units were seen to have become one list, for the last rounds to test."""
    unused = {rule.proposal for rule in alive if rule.is_unused}
    times = usual_times(frame).tolist() if has_time(frame) else []
    used = tuple(time for time in times if Times("unused", TimeGrid(values=(time,))) not in unused)
    listed = [Times("step", TimeGrid(values=used))] if used else []
    return [*_on_ballot(listed, frame.data), *(rule for rule in alive if not rule.is_unused)]


def _broken(rules: Sequence[_Tested], data: Episodes, firsts: np.ndarray) -> np.ndarray:
    """(unit, rule), for units that begin at these rows."""
    rows, result = episode_rows(data), np.zeros((len(firsts), len(rules)), bool)
    for n, rule in enumerate(rules):
        result[:, n] = ~np.logical_and.reduceat(rule.holds(rows), firsts)
    return result


def _votes(rules: Sequence[_Tested]) -> Products:
    def factors(chunk: Episodes, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
        return firsts, np.ones((len(firsts), 1)), _broken(rules, chunk, firsts)

    return Products(factors, 1.0)


def _merged(kept: Sequence[Proposal]) -> Found:
    bounds = tightest(rule for rule in kept if isinstance(rule, Bound))
    texts = [bound.text for bound in bounds] + [rule.text for rule in kept if isinstance(rule, Combination)]
    times = one_grid([rule for rule in kept if isinstance(rule, Times)])
    return Found(rules=tuple(texts[:MOST_RULES]), times=times)
