"""Comparisons through time: what a choice remembers, and how means move in each subgroup."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from privorl.data.frame import Frame
from privorl.evaluation.comparisons import estimates
from privorl.evaluation.comparisons.comparison import Comparison
from privorl.evaluation.comparisons.estimates import Estimate
from privorl.evaluation.comparisons.quantities import (
    Quantity,
    Term,
    as_outcomes,
    grouping_columns,
    moving_columns,
    share_deviation,
    subgroups,
)
from privorl.evaluation.comparisons.timelines import Timelines, followed_columns
from privorl.evaluation.features import moments
from privorl.text import show

MEMORY_LAGS = (1, 2)
PERIODS = 10
# Each outcome gets a curve for everybody, and one for each subgroup of this many static columns.
MAX_OUTCOMES_OVER_TIME, MAX_GROUPINGS = 6, 2

Pair = Sequence[Timelines]


def compare_over_time(pair: Pair) -> Iterator[Comparison]:
    """`pair` is the real data and then the synthetic."""
    yield from _memory(pair)
    yield from _curves(pair)


def _memory(pair: Pair) -> Iterator[Comparison]:
    """How much one more unit of an earlier reward raises the chance of choosing as was chosen then."""
    frame = pair[0].frame
    if not frame.where("reward"):
        return
    [reward] = frame.where("reward")
    categories = [i for i in moving_columns(frame, "action") if frame.variables[i].is_category]
    for choice in as_outcomes(frame, categories, MAX_OUTCOMES_OVER_TIME):
        ours, theirs = (_pulls(data, choice, reward) for data in pair)
        scale = moments(choice(frame.values))[1] / moments(frame.values[:, reward])[1]
        by = Term(frame.variables[reward].name)
        for lag, real, synthetic in zip(MEMORY_LAGS, ours, theirs, strict=True):
            if real:
                back = "1 step back" if lag == 1 else f"{lag} steps back"
                question = f"the pull of {by.quoted} {back} on {choice.term.quoted}"
                yield Comparison(
                    "memory", choice.term, real, synthetic, scale, by, lag=lag, question=question
                )


def _pulls(data: Timelines, choice: Quantity, reward: int) -> list[Estimate | None]:
    """For each lag, the coefficient of the earlier reward, signed by whether this was the choice then.

    The regression holds the earlier choices and rewards fixed, so that a mere habit is not taken for memory.
    """
    chosen, rewards = data.values(choice), data.column(reward)
    signs = np.column_stack([2 * data.earlier(chosen, lag) - 1 for lag in MEMORY_LAGS])
    earned = np.column_stack([data.earlier(rewards, lag) for lag in MEMORY_LAGS])
    rows = np.flatnonzero(np.isfinite(signs * earned).all(1))
    if not len(rows):
        return [None] * len(MEMORY_LAGS)
    signs, earned = signs[rows], earned[rows]
    controls = np.hstack([signs, earned])
    fitted = estimates.regress(signs * earned, controls, chosen[rows, None], data.row_units[rows])
    return [fitted.get((term, 0)) for term in range(len(MEMORY_LAGS))]


def curve_outcomes(real: Frame) -> list[Quantity]:
    return as_outcomes(real, followed_columns(real), MAX_OUTCOMES_OVER_TIME)


def curve_groups(real: Frame) -> list[Quantity]:
    static = [i for i in grouping_columns(real) if real.variables[i].static]
    return [group for i in static[:MAX_GROUPINGS] for group in subgroups(real, i)]


def period_starts(real: Timelines, count: int) -> np.ndarray:
    """The first time of each period. Periods hold about equally many real rows."""
    return np.unique(np.quantile(real.times, np.arange(count) / count, method="higher"))


def rows_by_period(data: Timelines, starts: np.ndarray, group: Quantity | None) -> list[np.ndarray]:
    """The first and the last period also take the rows that lie beyond them."""
    periods = starts[1:].searchsorted(data.times, "right")
    members = np.arange(len(periods)) if group is None else np.flatnonzero(data.values(group) == 1)
    return [members[periods[members] == period] for period in range(len(starts))]


def _curves(pair: Pair) -> Iterator[Comparison]:
    real = pair[0]
    starts = period_starts(real, PERIODS)
    names = [_period_name(real, rows) for rows in rows_by_period(real, starts, None)]
    outcomes = {outcome: [data.values(outcome) for data in pair] for outcome in curve_outcomes(real.frame)}
    scales = {
        outcome: share_deviation(*values) if outcome.between else moments(values[0])[1]
        for outcome, values in outcomes.items()
    }
    for group in None, *curve_groups(real.frame):
        periods = [rows_by_period(data, starts, group) for data in pair]
        by = group.term if group else None
        share = sum(map(len, periods[0])) / len(real.times)
        where = f" where {by.quoted}" if by else ""
        for outcome, values in outcomes.items():
            what = f"the {'share with' if outcome.between else 'mean of'} {outcome.term.quoted}"
            for name, *rows in zip(names, *periods, strict=True):
                ours, theirs = (
                    estimates.mean(each[chosen], data.row_units[chosen])
                    for each, chosen, data in zip(values, rows, pair, strict=True)
                )
                if ours:
                    found = Comparison("curve", outcome.term, ours, theirs, scales[outcome], by, share=share)
                    yield replace(found, question=f"{what} at {name}{where}")


def _period_name(real: Timelines, rows: np.ndarray) -> str:
    ends = dict.fromkeys(map(real.clock.spell, (real.times[rows].min(), real.times[rows].max())))
    return f"{show(real.clock.name)} {' to '.join(ends)}"
