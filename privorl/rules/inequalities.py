"""Whether linear inequalities under "and" and "or" may have a solution, in exact arithmetic."""

import math
from collections import Counter
from collections.abc import Hashable, Set
from dataclasses import dataclass
from fractions import Fraction

# A weight for each variable. The constant is the weight of ONE.
Linear = dict[Hashable, Fraction]
ONE = "1"
# How many terms a search may handle. Past it, everything counts as possible.
EFFORT = 100_000
MAX_CHOICES = 200


@dataclass(frozen=True)
class Inequality:
    """The term is at least zero, or above it if strict."""

    term: Linear
    strict: bool


@dataclass(frozen=True)
class Either:
    options: list["Formula"]


# All of a list's parts hold.
Formula = Inequality | Either | list["Formula"]


def combine(left: Linear, right: Linear, factor: Fraction | int) -> Linear:
    """left + factor * right."""
    total = dict(left)
    for key, weight in right.items():
        total[key] = total.get(key, 0) + factor * weight
    return {key: weight for key, weight in total.items() if weight}


def _split(formula: Formula) -> tuple[list[Inequality], list[Either]]:
    """The inequalities that must hold, and the choices that are left."""
    if isinstance(formula, Inequality):
        return [formula], []
    if isinstance(formula, Either):
        options = [option for option in formula.options if option != Either([])]
        return _split(options[0]) if len(options) == 1 else ([], [Either(options)])
    parts = [_split(part) for part in formula]
    return [row for rows, _ in parts for row in rows], [choice for _, choices in parts for choice in choices]


class Search:
    def __init__(self) -> None:
        self.effort = EFFORT

    def spend(self, effort: int) -> bool:
        self.effort -= effort
        return self.effort > 0

    def possible(self, formula: Formula, whole: Set[Hashable], depth: int = 0) -> bool:
        """False only with a proof. `whole` are the variables that are integers."""
        rows, choices = _split(formula)
        if not self._solvable(rows, whole):
            return False
        if not choices or depth > MAX_CHOICES or not self.spend(len(choices)):
            return True
        first, *rest = sorted(choices, key=lambda choice: len(choice.options))
        return any(self.possible([*rows, option, *rest], whole, depth + 1) for option in first.options)

    def _solvable(self, rows: list[Inequality], whole: Set[Hashable]) -> bool:
        """Fourier-Motzkin: each pair of a lower and an upper bound on a variable gives a row without it."""
        if not self.spend(sum(len(row.term) for row in rows)):
            return True
        rows = [_tightened(row, whole) for row in rows]
        while True:
            constants = ((row.term.get(ONE, 0), row.strict) for row in rows if row.term.keys() <= {ONE})
            if any(value < 0 or (strict and value == 0) for value, strict in constants):
                return False
            rows = [row for row in rows if row.term.keys() - {ONE}]
            if not rows:
                return True
            uses = Counter(key for row in rows for key in row.term if key != ONE)
            key = min(uses, key=uses.__getitem__)
            lower, upper = ([row for row in rows if sign * row.term.get(key, 0) > 0] for sign in (1, -1))
            if not self.spend(len(rows) // 4 + len(upper) * sum(len(row.term) for row in lower)):
                return True
            rows = [row for row in rows if key not in row.term] + [
                _tightened(
                    Inequality(combine(a.term, b.term, -a.term[key] / b.term[key]), a.strict or b.strict),
                    whole,
                )
                for a in lower
                for b in upper
            ]


def _tightened(row: Inequality, whole: Set[Hashable]) -> Inequality:
    """Among whole numbers, x > 0.5 is x >= 1."""
    weights = {key: weight for key, weight in row.term.items() if key != ONE}
    if not weights or not weights.keys() <= whole:
        return row
    numerators, denominators = zip(*(weight.as_integer_ratio() for weight in weights.values()), strict=True)
    scale = Fraction(math.lcm(*denominators), math.gcd(*numerators))
    constant = row.term.get(ONE, 0) * scale
    rounded = math.ceil(constant) - 1 if row.strict else math.floor(constant)
    return Inequality(combine({ONE: Fraction(rounded)}, weights, scale), strict=False)
