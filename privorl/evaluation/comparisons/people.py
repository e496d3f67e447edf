"""Comparisons of people: their totals, the gaps between their rows, how long they stay, and their habits.

Rows can be right on average while the people whom they make up are wrong. Where the data has no people, or
several episodes for each, episodes take their place.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.stats import rankdata

from privorl.evaluation.comparisons import estimates
from privorl.evaluation.comparisons.comparison import Comparison, Kind
from privorl.evaluation.comparisons.estimates import Estimate
from privorl.evaluation.comparisons.quantities import (
    Term,
    as_outcomes,
    share_deviation,
)
from privorl.evaluation.comparisons.timelines import Timelines, episodes_are_people, followed_columns
from privorl.evaluation.features import moments
from privorl.text import show

PERCENTILES = {"median": 0.5, "90th percentile": 0.9, "99th percentile": 0.99}
# Retention is read at these quantiles of the real people who have a second row.
RETENTION_POINTS = (0.25, 0.5, 0.75)
# With fewer values than this, a person's mean is luck and no habit.
HABIT_ROWS = 5
MAX_HABITS = 8
# Where people hardly differ, their spread is judged against this share of a row's deviation.
LEAST_SPREAD = 0.25
ROWS = "rows"

Pair = Sequence[Timelines]


@dataclass(frozen=True)
class Summary:
    """What is added up or averaged over each person's rows."""

    term: Term
    # Completes "a person's ...".
    words: str
    row_values: Callable[[Timelines], np.ndarray]


def compare_people(pair: Pair) -> Iterator[Comparison]:
    """`pair` is the real data and then the synthetic."""
    for ask in _totals, _time_gaps, _retention, _spreads_of_habits, _lasting_amounts:
        yield from ask(pair)


def nouns(real: Timelines) -> tuple[str, str]:
    return ("a person", "people") if episodes_are_people(real.frame.data) else ("an episode", "episodes")


def amounts(real: Timelines) -> list[Summary]:
    """The reward, and the other numbers that can be amounts because they are never negative."""
    found = []
    for i in followed_columns(real.frame):
        variable = real.frame.variables[i]
        if variable.is_category or variable.date:
            continue
        if variable.role == "reward" or not (real.column(i) < 0).any():
            words = f"sum of {show(variable.name)}"
            found.append(Summary(Term(variable.name), words, partial(Timelines.column, index=i)))
    return found


def habits(real: Timelines) -> list[Summary]:
    """Each column's mean or shares, and for a category how often it is the same as in the row before."""
    columns, found = followed_columns(real.frame), []
    for quantity in as_outcomes(real.frame, columns, MAX_HABITS):
        words = f"{'share of' if quantity.between else 'mean'} {quantity.term.quoted}"
        found.append(Summary(quantity.term, words, partial(Timelines.values, quantity=quantity)))
    for i in columns:
        if (variable := real.frame.variables[i]).is_category and not variable.static:
            words = f"rate of repeating {show(variable.name)}"
            found.append(Summary(Term(variable.name, "repeated"), words, partial(_repeats, index=i)))
    return found


def _repeats(data: Timelines, index: int) -> np.ndarray:
    codes = data.column(index)
    change = codes - data.earlier(codes, 1)
    return np.where(np.isnan(change), np.nan, change == 0)


def _mean_and_tail(
    kind: Kind, term: Term, subject: str, samples: Sequence[tuple[np.ndarray, np.ndarray]]
) -> Iterator[Comparison]:
    """Of each data set's values and their units. A difference counts in proportion to the real figure."""
    typical = moments(np.abs(samples[0][0]))[0] or 1.0
    ours, theirs = (estimates.mean(*sample) for sample in samples)
    if ours:
        yield Comparison(kind, term, ours, theirs, typical, question=f"the mean of {subject}")
    for name, level in PERCENTILES.items():
        ours, theirs = (estimates.quantile(*sample, level) for sample in samples)
        if ours:
            p_value = estimates.p_value_of_cut(samples, (ours.value + theirs.value) / 2) if theirs else None
            scale, question = max(abs(ours.value), typical), f"the {name} of {subject}"
            yield Comparison(kind, term, ours, theirs, scale, question=question, p_value=p_value)


def _totals(pair: Pair) -> Iterator[Comparison]:
    """For each person, so that a release of another size compares fairly."""
    person = nouns(pair[0])[0]
    ours, theirs = (estimates.mean(data.lengths * 1.0, data.units) for data in pair)
    if ours:
        question = f"the mean of {person}'s number of rows"
        yield Comparison("total", Term(ROWS), ours, theirs, ours.value, question=question)
    for amount in amounts(pair[0]):
        samples = [(data.sums(amount.row_values(data)), data.units) for data in pair]
        yield from _mean_and_tail("total", amount.term, f"{person}'s {amount.words}", samples)


def time_unit(real: Timelines) -> str:
    return "days" if real.clock.date else f"units of {show(real.clock.name)}"


def _time_gaps(pair: Pair) -> Iterator[Comparison]:
    real = pair[0]
    if real.is_irregular:
        subject = f"the {time_unit(real)} between rows"
        samples = [(data.gaps, data.row_units) for data in pair]
        yield from _mean_and_tail("time_gap", Term(real.clock.name), subject, samples)


def _retention(pair: Pair) -> Iterator[Comparison]:
    real, people = pair[0], nouns(pair[0])[1]

    def reaching(column: str, words: Callable[[str], str], both: list[np.ndarray]) -> Iterator[Comparison]:
        returned = both[0][real.lengths > 1]
        for cut in (
            np.unique(np.quantile(returned, RETENTION_POINTS, method="lower")) if len(returned) else ()
        ):
            flags = [(values >= cut) * 1.0 for values in both]
            ours, theirs = (estimates.mean(f, data.units) for f, data in zip(flags, pair, strict=True))
            if ours and cut > 0:
                term, question = Term(column, f"≥ {cut:g}"), f"the share of {people} {words(f'{cut:,g}')}"
                yield Comparison("retention", term, ours, theirs, share_deviation(*flags), question=question)

    yield from reaching(ROWS, lambda cut: f"with {cut} rows or more", [data.lengths for data in pair])
    if real.is_irregular:
        unit, spans = time_unit(real), [data.spans for data in pair]
        yield from reaching(real.clock.name, lambda cut: f"who go on for {cut} {unit} or more", spans)


def _spreads_of_habits(pair: Pair) -> Iterator[Comparison]:
    real, people = pair[0], nouns(pair[0])[1]
    for habit in habits(real):
        ours, theirs = (
            estimates.deviation(data.means(habit.row_values(data), HABIT_ROWS), data.units) for data in pair
        )
        if ours:
            scale = max(ours.value, LEAST_SPREAD * moments(habit.row_values(real))[1])
            question = f"the spread between {people} in their {habit.words}"
            yield Comparison("habit", habit.term, ours, theirs, scale, question=question)


def _lasting_amounts(pair: Pair) -> Iterator[Comparison]:
    """Whether those with the most in the first half of the real data's time also have the most later."""
    real, person = pair[0], nouns(pair[0])[0]
    times = np.unique(real.times)
    middle = times[times.searchsorted((times[0] + times[-1]) / 2)]
    when = f"{show(real.clock.name)} {real.clock.spell(middle)}"

    def correlations(data: Timelines, amount: Summary) -> tuple[Estimate | None, Estimate | None]:
        """Of the sums, and of their ranks."""
        values, early = amount.row_values(data), data.times < middle
        before, after = data.sums(values * early), data.sums(values * ~early)
        return (
            estimates.correlation(before, after, data.units),
            estimates.correlation(rankdata(before), rankdata(after), data.units),
        )

    for amount in amounts(real):
        (ours, our_ranks), (theirs, their_ranks) = (correlations(data, amount) for data in pair)
        if ours and our_ranks:
            # With a long tail, a few people decide the correlation of the sums, and no test of it has power.
            p_value = estimates.p_value(our_ranks, their_ranks) if their_ranks else None
            question = f"the correlation of {person}'s {amount.words} before and after {when}"
            yield Comparison("habit", amount.term, ours, theirs, 1.0, question=question, p_value=p_value)
