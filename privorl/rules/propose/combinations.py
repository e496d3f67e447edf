"""Values that never meet: of two columns, of one column in turn, or a category's value and some numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from privorl.data.frame import Frame
from privorl.data.rows import common_values
from privorl.rules.propose.proposal import (
    MIN_ROWS,
    Combination,
    Condition,
    Search,
    Term,
    is_whole,
    limits,
    round_out,
    terms_of,
)

# Only a column's most common values are tried.
MOST_CLASSES = 24
# Two values that never meet are no surprise unless independent columns would join them in this many units.
EXPECTED_UNITS = 5
# A value limits a number if it rules out this share of the rows,
RULED_OUT = 0.1
# and the last 2% of its own rows lie within this many deviations of the limit. A mere trend thins out.
SHARP = 0.1
# Categories times numbers times rows. The categories beyond it are not tried as limits of numbers.
MOST_WORK = 20_000_000


class _Classes:
    """Conditions on one column, of which a row meets at most one: its values, or missing and not missing."""

    def __init__(self, term: Term, conditions: list[Condition], frames: Sequence[Frame]) -> None:
        self.term, self.conditions = term, conditions
        # For each frame, the number of the condition that each row meets, and that the row after it meets.
        self.now = [self._met(frame.values) for frame in frames]
        self.next = [
            np.where(frame.is_followed, self._met(frame.following), MOST_CLASSES) for frame in frames
        ]

    def _met(self, rows: np.ndarray) -> np.ndarray:
        """MOST_CLASSES where none is."""
        values = rows[:, self.term.index]
        if self.conditions[0].op == "not missing":
            return np.isnan(values).astype(np.int64)
        listed = np.array([condition.value for condition in self.conditions])
        return np.where(np.isin(values, listed), listed.searchsorted(values), MOST_CLASSES)

    @property
    def has_turns(self) -> bool:
        """Of a constant or a flag, `changes` says in plainer words which value follows which."""
        if self.conditions[0].op == "not missing":
            return True
        return not self.term.variable.static and (len(self.conditions) > 2 or not self.term.is_ordered)


def _values(frame: Frame, term: Term) -> list[Condition]:
    """Without a category's unlisted values, and text with both kinds of quotes, which no rule can name."""
    values, variable = common_values(frame.values[:, term.index], MOST_CLASSES).tolist(), term.variable
    if variable.is_category:
        values = [x for x in values if x >= 0 and not {"'", '"'} <= set(str(variable.values[int(x)]))]
    return [Condition(term, "==", float(value)) for value in values]


def empty_cells(
    keeping: Frame, breaking: Frame, discrete: Sequence[Term], search: Search, least: float = 0.0
) -> Iterator[Combination]:
    """Pairs that are rare in `keeping`, and occur in more than the share `least` of `breaking`'s rows.

    The values of the `discrete` columns are tried, and whether any column is missing. Within a pair of
    columns, the pairs that `breaking` has most often come first.
    """
    conditions = [_values(keeping, term) for term in discrete]
    blank = [term for term in terms_of(keeping) if np.isnan(keeping.values[:, term.index]).any()]
    conditions += [[Condition(term, "not missing"), Condition(term, "missing")] for term in blank]
    classes = [_Classes(own[0].term, own, (keeping, breaking)) for own in conditions if len(own) > 1]
    pairs = [(a, b) for a, b in combinations(classes, 2) if a.term != b.term]
    rows_per_unit = len(keeping) / len(np.unique(keeping.units))
    for a, b in pairs + [(own, own) for own in classes if own.has_turns]:
        in_turn = a is b
        counts, drawn = map(_cross_table, a.now, b.next if in_turn else b.now)
        expected = np.outer(counts.sum(1), counts.sum(0)) / max(counts.sum(), 1)
        rare = (counts <= search.of_chance * expected) & (expected >= EXPECTED_UNITS * rows_per_unit)
        if in_turn:
            # A value that lasts makes every change rare, so a change is also set against its reverse.
            rare &= counts / search.of_reverse <= counts.T
        cells = [(i, j) for i, j in np.argwhere(rare & (drawn > least * len(breaking)))]
        for i, j in sorted(cells, key=lambda cell: -drawn[cell]):
            first = a.conditions[i]._replace(term=replace(a.term, previous=in_turn))
            yield Combination(first, b.conditions[j], (expected[i, j] - counts[i, j]) / expected[i, j] ** 0.5)


def _cross_table(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    side = MOST_CLASSES + 1
    return np.bincount(a * side + b, minlength=side**2).reshape(side, side)[:-1, :-1]


def limited_numbers(
    frame: Frame, categories: Sequence[Term], numbers: Sequence[Term]
) -> Iterator[Combination]:
    """Where a category has some value, a number stops at a limit. The limit is read off the rows."""
    categories = categories[: MOST_WORK // (len(frame) * len(numbers) + 1)]
    groups = [
        (c, frame.values[:, term.index] == c.value) for term in categories for c in _values(frame, term)
    ]
    for number in numbers:
        values = number.read(frame)
        known, whole = ~np.isnan(values), is_whole(values)
        ordered = np.sort(values[known])
        spread = float(ordered.std())
        for condition, rows in groups:
            own = values[rows & known]
            if len(own) < MIN_ROWS or not spread:
                continue
            ends = zip(
                (False, True), limits(own), np.quantile(own, [0.02, 0.98], method="nearest"), strict=True
            )
            for upper, limit, near in ends:
                below = ordered.searchsorted(limit, "right" if upper else "left") / len(ordered)
                if (1 - below if upper else below) >= RULED_OUT and abs(limit - near) <= SHARP * spread:
                    # Dates go to whole days.
                    limit = (
                        limit if whole else round_out(limit, 10 if number.variable.date else spread, upper)
                    )
                    yield Combination(condition, Condition(number, ">" if upper else "<", limit))
