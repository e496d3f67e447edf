"""Rules on how a value changes from the row before, and that one number never passes another."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations

import numpy as np

from privorl.data.frame import Frame
from privorl.data.rows import subsample
from privorl.rules.propose.proposal import MIN_ROWS, ROUNDING, Bound, Search, Term, is_whole

# Every pair of numbers is compared, so only in this many rows.
SCREENED_ROWS = 2000


def change_of(term: Term) -> Bound:
    """With no limits yet."""
    return Bound("change", term, (replace(term, previous=True),))


def changes(frame: Frame, term: Term, search: Search) -> Iterator[Bound]:
    """From the strictest on: it never changes, it changes by a fixed step, it never falls or never rises."""
    bound = change_of(term)
    change = bound.errors(frame)
    known = change[~np.isnan(change)]
    if len(known) < MIN_ROWS:
        return
    step = float(np.median(known))
    changing = len(np.unique(frame.units[abs(change) > 0])) / len(np.unique(frame.units))
    if not step and changing <= search.of_reverse:
        yield replace(bound, low=0, high=0)
    if not term.is_ordered:
        return
    if step:
        step = float(f"{step:.6g}") if step % 1 else step
        size = 1.0 if term.variable.date else float(np.nanmax(abs(term.read(frame))))
        slack = 0.0 if is_whole(known) else float(f"{min(ROUNDING * size, abs(step) / 100):.1g}")
        if (abs(known - step) <= slack).mean() > 0.5:
            yield replace(bound, low=-slack, high=slack, offset=step)
    rises, falls = (known > 0).sum(), (known < 0).sum()
    if rises >= MIN_ROWS and falls / search.of_reverse <= rises:
        yield replace(bound, low=0)
    if falls >= MIN_ROWS and rises / search.of_reverse <= falls:
        yield replace(bound, high=0)


def orders(frame: Frame, numbers: Sequence[Term], search: Search) -> Iterator[Bound]:
    rows = frame.values[subsample(len(frame), SCREENED_ROWS)]
    shuffled = np.random.default_rng(0).permutation(rows)
    for lower, upper in permutations(numbers, 2):
        if lower.variable.date != upper.variable.date:
            continue
        a, b = rows[:, lower.index], rows[:, upper.index]
        below, above, by_chance = (a < b).mean(), (a > b).mean(), (a > shuffled[:, upper.index]).mean()
        if above < below * min(search.of_reverse, 0.5) and min(below, by_chance) >= search.overlap:
            yield Bound("order", lower, (upper,), high=0)
