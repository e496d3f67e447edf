"""The proposer's rules for the real rows, each with words for its breach."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice

import numpy as np

from privorl.data.frame import Frame
from privorl.data.rows import subsample
from privorl.evaluation.rules.candidate import Candidate, Kind
from privorl.rules import ExpressionError, Rule, layout_scope
from privorl.rules.propose.columns import changes, orders
from privorl.rules.propose.combinations import empty_cells, limited_numbers
from privorl.rules.propose.proposal import (
    MIN_ROWS,
    ROUNDING,
    Bound,
    Combination,
    Condition,
    Search,
    Term,
    constant,
    is_whole,
    limits,
    round_out,
    terms_of,
)
from privorl.rules.propose.sums import by_dependence, narrow_sums
from privorl.text import show

# The empty cells of a pair of columns that are tested, from the one that synthetic rows fill most.
MOST_CELLS = 6
# Rows times terms, in the search for identities.
SEARCH_CELLS = 100_000
# In deviations of the subject. A narrower miss, as any model has in exact physics, weighs less.
WIDE_MISS = 0.25


def proposed(real: Frame, synthetic: Frame) -> Iterator[Candidate]:
    scope, search, terms = layout_scope(real.data.layout), Search(), terms_of(real)
    categories = [term for term in terms if term.variable.is_category]
    numbers = [t for t in terms if t not in categories and np.isfinite(t.read(real)).sum() >= MIN_ROWS]

    def parsed(proposal: Bound | Combination, breach: str, weight: float = 1.0) -> Iterator[Candidate]:
        """Rows are judged by the very text that the owner may paste. The language may refuse it."""
        with contextlib.suppress(ExpressionError):
            rule = Rule(proposal.text, scope.condition(proposal.text))
            kind: Kind = proposal.kind if isinstance(proposal, Bound) else "combination"

            def breaks(frame: Frame) -> np.ndarray:
                return 1 - rule.evaluate(frame.named_following if rule.uses_previous else frame.named)

            yield Candidate(kind, proposal.columns, breach, breaks, rule.text, weight=weight)

    for bound in _identities(real, terms, search):
        yield from parsed(bound, *_missed(bound, real, synthetic))
    for term in terms:
        options = (c for bound in changes(real, term, search) for c in parsed(bound, _changed(bound)))
        # The strictest that holds says all that the others do.
        yield from islice((c for c in options if c.holds(real)), 1)
    for bound in orders(real, numbers, search):
        lower, upper = map(show, bound.columns)
        yield from parsed(bound, f"{lower} {'after' if bound.subject.variable.date else 'above'} {upper}")
    cells = list(limited_numbers(real, categories, numbers))
    for _, group in groupby(empty_cells(real, synthetic, categories, search), lambda cell: cell.columns):
        cells += islice(group, MOST_CELLS)
    for cell in cells:
        yield from parsed(cell, _met(cell))


def _identities(real: Frame, terms: list[Term], search: Search) -> Iterator[Bound]:
    """Within a row, and then with the row before among the numbers that are left."""
    free = by_dependence([term for term in terms if term.is_ordered])
    for lagged in False, True:
        before = [replace(term, previous=True) for term in free if lagged and not term.variable.static]
        if not free or (lagged and not before):
            return
        pool = free + before
        rows = subsample(len(real), min(max(SEARCH_CELLS // len(pool), 1000), 3000))
        raw = np.column_stack([term.read(real, lagged)[rows] for term in pool])
        for bound in narrow_sums(pool, raw, search):
            free.remove(bound.subject)
            yield _with_limits(bound, real)


def _with_limits(bound: Bound, real: Frame) -> Bound:
    """As wide as the real errors, around zero if that is among them."""
    errors = bound.errors(real)
    (low, high), middle = limits(errors), float(np.nanmedian(errors))
    if is_whole(errors):
        offset = 0.0 if low <= 0 <= high else round(middle)
        width = max(offset - low, high - offset)
    else:
        terms = (bound.subject, *bound.terms)
        sizes = (1 if t.variable.date else abs(t.weight) * np.nanmax(abs(t.read(real))) for t in terms)
        rounding = ROUNDING * float(sum(sizes))
        width = max((high - low) / 2, rounding)
        offset = 0 if abs(middle) <= width else round_out(middle, width * 10, up=True)
        width = round_out(max(offset - low, high - offset) + rounding, width, up=True)
    return replace(bound, low=-width, high=width, offset=offset)


def _missed(bound: Bound, real: Frame, synthetic: Frame) -> tuple[str, float]:
    """The words, and a weight that is below 1 where rows miss the identity only narrowly."""
    misses = abs(bound.errors(synthetic))
    typical = float(np.median(misses[misses > bound.high])) if (misses > bound.high).any() else 0.0
    distance = f"more than {constant(bound.high)} from" if bound.high else "other than"
    words = (
        f"{show(bound.columns[0])} {distance} {bound.sides()[1]}, typically by {float(f'{typical:.2g}'):g}"
    )
    return words, min(1, typical / (WIDE_MISS * float(np.nanstd(bound.subject.read(real)))))


def _changed(bound: Bound) -> str:
    name = show(bound.columns[0])
    if bound.offset:
        words = f"{name} not {'rising' if bound.offset > 0 else 'falling'} by {constant(abs(bound.offset))}"
    elif bound.low == bound.high:
        words = f"a change of {name}"
    else:
        words = f"{name} {'falling' if bound.low == 0 else 'rising'}"
    return f"{words} from the row before"


def _met(cell: Combination) -> str:
    def value(condition: Condition) -> str:
        return condition.op if "missing" in condition.op else condition.term.variable.spell(condition.value)

    def words(condition: Condition) -> str:
        sign = {"==": "= ", "<": "< ", ">": "> "}.get(condition.op, "")
        return f"{show(condition.term.variable.name)} {sign}{value(condition)}"

    if cell.first.term.previous:
        return f"{show(cell.columns[0])} going from {value(cell.first)} to {value(cell.second)}"
    return f"{words(cell.first)} with {words(cell.second)}"
