"""A proposed rule is a bound on a weighted sum, or two conditions that never meet."""

import functools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from privorl.data.frame import Frame, Variable
from privorl.rules.syntax import ExpressionError, label, parse

# Real data has slips, so a rule may fail in this share of the rows that it applies to.
SLIPS = 0.01
# With fewer rows, much holds by chance.
MIN_ROWS = 30
# A release keeps six digits.
ROUNDING = 1e-5


@dataclass(frozen=True)
class Search:
    """How near the rows have to come to a rule for it to be proposed. The defaults suit real rows."""

    # Two values may meet this many times as often as they would in independent columns.
    of_chance: float = 0.05
    # A change or an order may occur this many times as often as its reverse.
    of_reverse: float = 0.03
    # The share of rows that would break an order in independent columns. With less, it only restates ranges.
    overlap: float = 0.1
    # Without any one of its terms, the error of a plain sum grows this many times. So does a weighted sum's.
    plain_growth: float = 3.0
    weighted_growth: float = 10.0
    # Rounder weights may add this much error, in deviations of the sum's subject.
    weight_slack: float = 1e-6
    # Whether a sum with fractional weights is solved for its other members too, whose weights may be whole.
    every_subject: bool = False


@dataclass(frozen=True)
class Term:
    """A variable of a frame, in a row or in the row before."""

    variable: Variable
    index: int
    previous: bool = False
    weight: float = 1.0

    @property
    def text(self) -> str:
        name = _written(self.variable.name)
        return f"previous({name})" if self.previous else name

    @property
    def is_ordered(self) -> bool:
        """Whether a rule can calculate with it. A category needs numbers for all its labels."""
        return not any(isinstance(label(value), str) for value in self.variable.values)

    def read(self, frame: Frame, with_previous: bool = False) -> np.ndarray:
        """A category gives its numbers, or its codes if it has text.

        In a rule `with_previous`, the frame's rows are the rows before, and those that follow are its own.
        """
        values = (frame.following if with_previous and not self.previous else frame.values)[:, self.index]
        if not (self.variable.is_category and self.is_ordered):
            return values
        numbers = np.array([*map(label, self.variable.values), np.nan])
        return numbers[np.nan_to_num(values, nan=-1).astype(np.int64)]


def terms_of(frame: Frame) -> list[Term]:
    """The variables that a rule can name. No name can hold a backtick."""
    named = enumerate(frame.variables)
    return [Term(v, index) for index, v in named if v.role != "ending" and "`" not in v.name]


@dataclass(frozen=True)
class Bound:
    """low <= subject - (the weighted terms + offset) <= high."""

    kind: Literal["change", "order", "identity"]
    subject: Term
    terms: tuple[Term, ...]
    low: float = -math.inf
    high: float = math.inf
    offset: float = 0.0

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(term.variable.name for term in (self.subject, *self.terms)))

    def errors(self, frame: Frame) -> np.ndarray:
        """The quantity that is bounded, in each row."""
        lagged = any(term.previous for term in self.terms)
        rest = sum(term.weight * term.read(frame, lagged) for term in self.terms)
        return self.subject.read(frame, lagged) - rest - self.offset

    @property
    def text(self) -> str:
        if self.low == self.high:
            return " == ".join(self.sides(self.low))
        if math.isinf(self.high):
            return " >= ".join(self.sides(self.low))
        if math.isinf(self.low):
            return " <= ".join(self.sides(self.high))
        subject, rest = self.sides()
        if self.low == -self.high:
            return f"abs({subject} - ({rest})) <= {constant(self.high)}"
        return f"{constant(self.low)} <= {subject} - ({rest}) <= {constant(self.high)}"

    def sides(self, added: float = 0.0) -> tuple[str, str]:
        """The subject and the rest as expressions."""
        subject, terms = self.subject.text, sorted(self.terms, key=lambda term: term.weight < 0)
        dates = [(term.weight, term.text) for term in terms if term.variable.date]
        weights = [weight for weight, _ in dates]
        # A date can only be compared with another or subtracted from one. Any other counts in days.
        if not (self.subject.variable.date and weights == [1]):
            subject = _in_days(subject) if self.subject.variable.date else subject
            if len(dates) == 2 and weights[0] == -weights[1]:
                dates = [(weights[0], f"({dates[0][1]} - {dates[1][1]})")]
            else:
                dates = [(weight, _in_days(text)) for weight, text in dates]
        parts = dates + [(term.weight, term.text) for term in terms if not term.variable.date]
        parts = [(w, text if abs(w) == 1 else f"{constant(abs(w))} * {text}") for w, text in parts]
        if offset := self.offset + added:
            parts.append((offset, constant(abs(offset))))
        rest = "".join(f" {'-' if weight < 0 else '+'} {text}" for weight, text in parts)
        return subject, rest[3:] if parts[0][0] > 0 else f"-{rest[3:]}"


class Condition(NamedTuple):
    term: Term
    op: Literal["==", "<", ">", "missing", "not missing"]
    # A number, or a category's code.
    value: float = 0.0

    @property
    def text(self) -> str:
        variable = self.term.variable
        if "missing" in self.op:
            test = f"{self.op}({_written(variable.name)})"
            # missing(previous(x)) would be true in an episode's first row.
            return f"previous({test})" if self.term.previous else test
        if not variable.is_category:
            literal = variable.spell(self.value) if variable.date else constant(self.value)
        elif isinstance(value := variable.values[int(self.value)], str):
            literal = f'"{value}"' if "'" in value else f"'{value}'"
        else:
            literal = str(value).lower()
        return f"{self.term.text} {self.op} {literal}"


@dataclass(frozen=True)
class Combination:
    """No row meets both conditions."""

    first: Condition
    second: Condition
    # How many fewer rows meet both than chance would give, in deviations of that count.
    deficit: float = 0.0

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(part.term.variable.name for part in (self.first, self.second)))

    @property
    def text(self) -> str:
        return f"not ({self.first.text} and {self.second.text})"


def constant(value: float) -> str:
    return f"{value + 0.0:.15g}"


def _in_days(date: str) -> str:
    return f"({date} - 1970-01-01)"


@functools.lru_cache(maxsize=1024)
def _written(name: str) -> str:
    """With backticks, unless the name alone reads as itself."""
    try:
        plain = (node := parse(name)).op == "column" and node.value == name
    except ExpressionError:
        plain = False
    return name if plain else f"`{name}`"


def limits(values: np.ndarray) -> tuple[float, float]:
    """The least and the greatest value, leaving out a few that lie far from the rest."""
    values = values[~np.isnan(values)]
    low, high = np.quantile(values, [SLIPS, 1 - SLIPS], method="nearest")
    near = values[(values >= low - (high - low)) & (values <= high + (high - low))]
    return float(near.min()), float(near.max())


def is_whole(values: np.ndarray) -> bool:
    return not (values % 1 > 0).any()


def round_out(value: float, width: float, up: bool) -> float:
    """To two digits of `width`, so that a bound is not one person's value."""
    places = 1 - math.floor(math.log10(width))
    return round((math.ceil if up else math.floor)(round(value * 10.0**places, 6)) / 10.0**places, places)
