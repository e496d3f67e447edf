"""Proves, where that is quick, that no row can meet some rules. It never rejects rules that can be met.

Rules become linear inequalities under "and" and "or". A term that is not linear becomes a variable of which
only the range is known. The choices are searched, and each is tested exactly by Fourier-Motzkin elimination.
"""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from privorl.data.rows import Rows
from privorl.rules.evaluation import evaluate
from privorl.rules.inequalities import ONE, Either, Formula, Inequality, Linear, Search, combine
from privorl.rules.scope import COMPARISONS
from privorl.rules.syntax import Label, Node

_OPPOSITE = dict(zip(COMPARISONS, ("!=", "==", ">=", ">", "<=", "<"), strict=True))
_CALENDAR = {"month": (1, 12), "day": (1, 31), "weekday": (1, 7), "hour": (0, 23)}
# Each rises or falls with each argument, given the least value of the argument with this index.
_MONOTONE = dict.fromkeys(("*", "exp", "floor", "ceil", "round", "year"), (0, -math.inf))
_MONOTONE |= {"/": (1, 1e-300), "//": (1, 1e-300), "**": (0, 0), "log": (0, 0), "sqrt": (0, 0)}


@dataclass(frozen=True)
class Domain:
    """What a schema says of a column's values."""

    low: float | None = None
    high: float | None = None
    values: Sequence[Label] | None = None
    whole: bool = False
    missing: bool = False
    # How a value compares with the one in the row before, where that is known.
    change: str | None = None


def conflict(trees: Sequence[Node], domains: Mapping[str, Domain]) -> list[int]:
    """The indices of a few rules that only blanks could let hold together. Empty if none are found."""
    search = Search()

    def impossible(chosen: Sequence[int]) -> bool:
        if not search.spend(sum(trees[i].size for i in chosen)):
            return False
        problem = _Problem([trees[i] for i in chosen], domains)
        return not search.possible(problem.formulas, problem.whole)

    indices = range(len(trees))
    pairs = ([i, j] for i, j in itertools.combinations(indices, 2) if trees[i].columns & trees[j].columns)
    # Small sets come first, since the choices of unrelated rules can use up a search.
    for candidates in ([i] for i in indices), pairs:
        if found := next(filter(impossible, candidates), None):
            return found
        search = Search()
    groups: list[tuple[frozenset[str], list[int]]] = []
    for index, tree in enumerate(trees):
        linked = [group for group in groups if group[0] & tree.columns]
        members = sorted([index, *(i for _, others in linked for i in others)])
        groups = [group for group in groups if group not in linked]
        groups.append((tree.columns.union(*(columns for columns, _ in linked)), members))
    for _, members in groups:
        if len(members) > 1 and impossible(members):
            for index in list(members):
                if impossible(rest := [i for i in members if i != index]):
                    members = rest
            return members
    return []


def _exact(value: float) -> Linear:
    """As it was typed, so that 0.1 + 0.2 is 0.3."""
    return {ONE: Fraction(repr(float(value)))}


def _relation(op: str, left: Linear, right: Linear) -> Formula:
    if op == "==":
        return [_relation("<=", left, right), _relation(">=", left, right)]
    if op == "!=":
        return Either([_relation("<", left, right), _relation(">", left, right)])
    return Inequality(
        combine(left, right, -1) if ">" in op else combine(right, left, -1), strict="=" not in op
    )


class _Problem:
    def __init__(self, trees: Sequence[Node], domains: Mapping[str, Domain]) -> None:
        self.domains = domains
        # A value may be blank only if a rule asks whether it is. Otherwise blanks would excuse any rule.
        tests = [node for tree in trees for node in tree.walk() if node.op == "missing"]
        self.asked = frozenset().union(*(node.columns for node in tests))
        self.formulas: list[Formula] = []
        self.whole: set[Hashable] = set()
        self.ranges: dict[Hashable, tuple[float, float]] = {ONE: (1, 1)}
        self.known: dict[tuple[Node, bool, bool], Formula] = {}
        self.codes: dict[str, int] = {}
        rules = [self._condition(tree, True, False) for tree in trees]
        self.formulas = rules + self.formulas

    def _condition(self, node: Node, wanted: bool, back: bool) -> Formula:
        """True if the node may have the wanted truth, or may be unknown."""
        if (key := (node, wanted, back)) not in self.known:
            self.known[key] = self._translate(*key)
        return self.known[key]

    def _translate(self, node: Node, wanted: bool, back: bool) -> Formula:
        op, args = node.op, node.args
        if op in ("not", "derived"):
            return self._condition(args[0], wanted == (op != "not"), back)
        if op in ("and", "or"):
            parts = [self._condition(arg, wanted, back) for arg in args]
            return parts if (op == "and") == wanted else Either(parts)
        if op == "if":
            # With an unknown test either branch may be taken, so the test itself must excuse the rule too.
            branches = [
                [self._condition(args[0], test, back), self._condition(arg, wanted, back)]
                for test, arg in ((True, args[1]), (False, args[2]))
            ]
            return Either([*branches, self._blank(args[0], back)])
        if op == "in":
            return self._condition(
                Node("or", tuple(Node("==", (args[0], x)) for x in args[1:])), wanted, back
            )
        if op == "missing":
            if args[0].op == "column" and not back:
                return _relation("==", self._flag(str(args[0].value), back), _exact(wanted))
            return []
        if op not in COMPARISONS:
            op, args = "!=", (node, Node("constant", value=0.0))
        sides = [self._linear(arg, back) for arg in args]
        return Either([_relation(op if wanted else _OPPOSITE[op], *sides), self._blank(node, back)])

    def _blank(self, node: Node, back: bool) -> Formula:
        """True if the node may be unknown."""
        names = sorted(node.columns & self.asked)
        if names and not all(n.op in ("column", "constant", "+", "-", *COMPARISONS) for n in node.walk()):
            return []
        # Text among a category's numbers is unknown too.
        if any(n.kind == "label" for n in node.walk()) and not (node.op in ("==", "!=") and node.depth == 2):
            return []
        return Either([_relation("==", self._flag(name, back), _exact(1)) for name in names])

    def _flag(self, name: str, back: bool) -> Linear:
        return self._variable(("missing", name, back), 0, self.domains[name].missing, whole=True)

    def _variable(self, key: Hashable, low: float, high: float, whole: bool) -> Linear:
        term = {key: Fraction(1)}
        if key not in self.ranges:
            self.ranges[key] = low, high
            self.whole |= {key} if whole else set()
            self.formulas += [
                _relation(op, term, _exact(x)) for op, x in ((">=", low), ("<=", high)) if math.isfinite(x)
            ]
        return term

    def _number(self, value: Label) -> float:
        """Text is only ever tested for equality, so any number will do that no rule can name."""
        return 1e19 * self.codes.setdefault(value, len(self.codes) + 1) if isinstance(value, str) else value

    def _column(self, name: str, back: bool) -> Linear:
        domain, key = self.domains[name], ("column", name, back)
        if key in self.ranges:
            return {key: Fraction(1)}
        if domain.values is None:
            low = -math.inf if domain.low is None else domain.low
            term = self._variable(key, low, math.inf if domain.high is None else domain.high, domain.whole)
        else:
            values = [self._number(value) for value in domain.values]
            whole = not any(value % 1 for value in values)
            term = self._variable(key, min(values), max(values), whole)
            if not whole or max(values) - min(values) >= len(set(values)):
                self.formulas.append(Either([_relation("==", term, _exact(value)) for value in values]))
        if back and domain.change:
            self.formulas.append(_relation(domain.change, self._column(name, False), term))
        return term

    def _linear(self, node: Node, back: bool) -> Linear:
        op, args = node.op, node.args
        if op == "constant":
            return _exact(self._number(node.value))
        if op == "column":
            return self._column(str(node.value), back)
        if op in ("derived", "previous"):
            return self._linear(args[0], back or op == "previous")
        key = (_shape(node), back)
        if key in self.ranges:
            return {key: Fraction(1)}
        if op in (*COMPARISONS, "and", "or", "not", "in", "missing"):
            term = self._variable(key, 0, 1, whole=True)
            choices = (
                [self._condition(node, x, back), _relation("==", term, _exact(x))] for x in (True, False)
            )
            self.formulas.append(Either(list(choices)))
            return term
        terms = [self._linear(arg, back) for arg in args[op == "if" :]]
        if op in ("+", "-"):
            return combine(terms[0], terms[1], 1 if op == "+" else -1)
        if op == "negate":
            return combine({}, terms[0], -1)
        if op in ("*", "/") and (factor := _constant(terms[1])):
            return combine({}, terms[0], factor if op == "*" else 1 / factor)
        if op == "*" and (factor := _constant(terms[0])):
            return combine({}, terms[1], factor)
        if op == "abs":
            op, terms = "max", [terms[0], combine({}, terms[0], -1)]
        low, high = self._range(node, op, [self._span(term) for term in terms])
        term = self._variable(key, low, high, node.kind in ("flag", "integer"))
        if op in ("min", "max"):
            self.formulas += [_relation("<=" if op == "min" else ">=", term, other) for other in terms]
            self.formulas.append(Either([_relation("==", term, other) for other in terms]))
        elif op == "if":
            pairs = zip((True, False), terms, strict=True)
            self.formulas.append(
                Either([[self._condition(args[0], x, back), _relation("==", term, t)] for x, t in pairs])
            )
        return term

    def _span(self, term: Linear) -> tuple[float, float]:
        ends = [
            sorted(_float(weight) * end for end in self.ranges[key]) for key, weight in term.items() if weight
        ]
        return sum(low for low, _ in ends), sum(high for _, high in ends)

    def _range(self, node: Node, op: str, spans: list[tuple[float, float]]) -> tuple[float, float]:
        everything = -math.inf, math.inf
        if op in _CALENDAR:
            return _CALENDAR[op]
        if op == "%":
            return (0, spans[1][1]) if spans[1][0] > 0 else everything
        if op in ("min", "max", "if"):
            low, high = min(span[0] for span in spans), max(span[1] for span in spans)
            low = 0 if node.op == "abs" else low
        elif spans[_MONOTONE[op][0]][0] >= _MONOTONE[op][1]:
            # The extremes lie at the corners, which are widened since rounding makes steps.
            wide = [(a - 1e-12 * abs(a), b + 1e-12 * abs(b)) for a, b in spans]
            corners = np.array(list(itertools.product(*wide))).T
            args = [
                arg if arg.op == "constant" else Node("column", value=str(i))
                for i, arg in enumerate(node.args)
            ]
            rows = Rows(corners.shape[1], {str(i): values for i, values in enumerate(corners)})
            values = evaluate(Node(op, tuple(args)), rows)
            low, high = float(values.min()), float(values.max())
        else:
            square = op == "**" and node.args[1].op == "constant" and float(node.args[1].value) % 2 == 0
            return (0, math.inf) if square or op == "sqrt" else everything
        return (
            (low - 1e-12 * abs(low), high + 1e-12 * abs(high))
            if low <= high and math.inf not in (low, -high)
            else everything
        )


def _constant(term: Linear) -> Fraction | None:
    return term.get(ONE) if term.keys() <= {ONE} else None


def _float(value: Fraction) -> float:
    return float(value) if 1e-300 < abs(value) < 1e300 else math.nan


def _shape(node: Node) -> Hashable:
    return node.op, node.value, tuple(map(_shape, node.args))
