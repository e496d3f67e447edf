"""Proves that no row can meet some rules, with the Z3 solver. It never rejects rules that can be met.

What Z3 cannot express, such as a logarithm, becomes a free variable with a few facts that are sure to hold.
"""

import functools
import operator
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import z3

from privorl.rules.syntax import Label, Node

# The time limit for translating, and again for solving. Rules not proved impossible by then are accepted.
SECONDS = 3.0
# Text is only tested for equality, so each text stands as a multiple of a number that no label can be.
_TEXT = 10**19
_COMPARE = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}
_COMPARE |= {">": operator.gt, ">=": operator.ge}
_ARITHMETIC: dict[str, Any] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": lambda a, b: _floor(a / b),
    "%": lambda a, b: a - b * _floor(a / b),
    "negate": operator.neg,
    "abs": lambda x: z3.If(x < 0, -x, x),
    "floor": lambda x: _floor(x),
    "ceil": lambda x: -_floor(-x),
    "min": lambda *xs: functools.reduce(lambda a, b: z3.If(a < b, a, b), xs),
    "max": lambda *xs: functools.reduce(lambda a, b: z3.If(a > b, a, b), xs),
}
# What is sure of a function's result `y`, given its arguments.
_FACTS: dict[str, Any] = {
    "**": lambda y, x, _: z3.Implies(x >= 0, y >= 0),
    "sqrt": lambda y, x: z3.Implies(x >= 0, z3.And(y >= 0, y * y == x)),
    "exp": lambda y, x: z3.And(y >= 0, y >= 1 + x, z3.Implies(x <= 0, y <= 1)),
    "log": lambda y, x: z3.Implies(x >= 0, z3.And(y <= x - 1, (y >= 0) == (x >= 1))),
    "year": lambda y, days: z3.And(y > 1968.99 + days / 365.2425, y < 1970.01 + days / 365.2425),
    "month": lambda y, _: z3.And(y >= 1, y <= 12),
    "day": lambda y, _: z3.And(y >= 1, y <= 31),
    "weekday": lambda y, _: z3.And(y >= 1, y <= 7),
    "hour": lambda y, _: z3.And(y >= 0, y <= 23),
}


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
    deadline = time.monotonic() + SECONDS
    # A value may be blank only if a rule asks whether it is. Otherwise blanks would excuse any rule.
    asked = {name for tree in trees for node in tree.walk() if node.op == "missing" for name in node.columns}
    row, switches = _Row(domains, asked), {}
    for index, tree in enumerate(trees):
        if time.monotonic() < deadline:
            switches[index] = z3.FreshBool(ctx=row.context)
            row.solver.add(z3.Implies(switches[index], z3.Not(row.is_known(tree, False))))

    deadline = time.monotonic() + SECONDS

    def impossible(chosen: Sequence[int]) -> bool:
        row.solver.set(timeout=max(round(1000 * (deadline - time.monotonic())), 1), ctrl_c=False)
        return bool(row.solver.check([switches[index] for index in chosen]) == z3.unsat)

    if not impossible(list(switches)):
        return []
    blamed = {switch.get_id() for switch in row.solver.unsat_core()}
    core = [index for index, switch in switches.items() if switch.get_id() in blamed]
    # Z3's core may hold rules that play no part.
    for index in tuple(core):
        if impossible(rest := [other for other in core if other != index]):
            core = rest
    return core


class _Value(NamedTuple):
    # True is 1, and false is 0.
    number: z3.ArithRef
    unknown: z3.BoolRef


class _Row:
    """A row and the one before it as variables. It gives a tree the meaning that `evaluate` gives it."""

    def __init__(self, domains: Mapping[str, Domain], may_be_blank: set[str]) -> None:
        self.domains, self.may_be_blank = domains, may_be_blank
        self.context = z3.Context()
        self.solver = z3.Solver(ctx=self.context)
        self._never = z3.BoolVal(False, self.context)
        self._values: dict[tuple[str, bool], _Value] = {}
        self._texts: dict[str, int] = {}

    def is_known(self, node: Node, truth: bool, previous: bool = False) -> z3.BoolRef:
        """That a condition is certainly true, or certainly false."""
        value = self._as_number(node, previous)
        return z3.And(z3.Not(value.unknown), value.number != 0 if truth else value.number == 0)

    def _value(self, node: Node, previous: bool) -> _Value:
        key = (f"`{node.value}`" if node.op == "column" else node.key, previous)
        if key not in self._values:
            self._values[key] = self._translate(node, previous)
        return self._values[key]

    def _as_number(self, node: Node, previous: bool) -> _Value:
        """Text among a category's numbers is unknown as a number."""
        number, unknown = self._value(node, previous)
        return _Value(number, z3.Or(unknown, number >= _TEXT) if node.kind == "label" else unknown)

    def _translate(self, node: Node, previous: bool) -> _Value:
        op, args = node.op, node.args
        if op == "constant":
            return _Value(self._constant(node.value), self._never)
        if op == "column":
            return self._column(node, previous)
        if op in ("derived", "previous"):
            return self._value(args[0], previous or op == "previous")
        if op == "missing":
            # Arithmetic may fail, and a first row has none before it.
            if args[0].op != "column" or previous:
                return self._flag(z3.FreshBool(ctx=self.context), self._never)
            return self._flag(self._value(args[0], previous).unknown, self._never)
        if op == "in":
            return self._value(Node("or", tuple(Node("==", (args[0], x)) for x in args[1:])), previous)
        if op in ("and", "or", "not"):
            true, false = ([self.is_known(arg, truth, previous) for arg in args] for truth in (True, False))
            if op == "not":
                true, false = false, true
            holds, fails = (z3.Or(true), z3.And(false)) if op == "or" else (z3.And(true), z3.Or(false))
            return self._flag(holds, z3.Not(z3.Or(holds, fails)))
        if op == "if":
            test, yes, no = self._as_number(args[0], previous), *(self._value(x, previous) for x in args[1:])
            number, unknown = (z3.If(test.number != 0, a, b) for a, b in zip(yes, no, strict=True))
            return _Value(number, z3.Or(test.unknown, unknown))
        read = self._value if op in ("==", "!=") else self._as_number
        numbers, unknowns = zip(*(read(arg, previous) for arg in args), strict=True)
        if op in _COMPARE:
            return self._flag(_COMPARE[op](*numbers), z3.Or(unknowns))
        return _Value(self._function(node, numbers), z3.Or(unknowns))

    def _function(self, node: Node, numbers: Sequence[z3.ArithRef]) -> z3.ArithRef:
        if node.op in _ARITHMETIC:
            return _ARITHMETIC[node.op](*numbers)
        second = node.args[1].value if node.args[1:] and node.args[1].op == "constant" else None
        if node.op == "**" and second in (2, 3, 4):
            return z3.Product([numbers[0]] * int(second))
        if node.op == "round":
            scale, digits = self._constant(10.0 ** float(second or 0)), self._variable(whole=True)
            self.solver.add(_ARITHMETIC["abs"](digits - scale * numbers[0]) <= 0.500001)
            return digits / scale
        result = self._variable(whole=node.kind == "integer")
        self.solver.add(_FACTS[node.op](result, *numbers))
        return result

    def _column(self, node: Node, previous: bool) -> _Value:
        domain = self.domains[str(node.value)]
        x = self._variable(domain.whole)
        for op, bound in (">=", domain.low), ("<=", domain.high):
            if bound is not None and abs(bound) < float("inf"):
                self.solver.add(_COMPARE[op](x, self._constant(bound)))
        if domain.values is not None:
            self.solver.add(z3.Or([x == self._constant(value) for value in domain.values]))
        if previous and domain.change:
            self.solver.add(_COMPARE[domain.change](self._value(node, False).number, x))
        blank = domain.missing and node.value in self.may_be_blank
        return _Value(x, z3.FreshBool(ctx=self.context) if blank else self._never)

    def _variable(self, whole: bool) -> z3.ArithRef:
        return z3.ToReal(z3.FreshInt(ctx=self.context)) if whole else z3.FreshReal(ctx=self.context)

    def _constant(self, value: Label) -> z3.ArithRef:
        """As it was typed, so that 0.1 + 0.2 is 0.3."""
        if isinstance(value, str):
            return z3.RealVal(_TEXT * self._texts.setdefault(value, len(self._texts) + 1), self.context)
        return z3.RealVal(Fraction(repr(float(value))), self.context)

    def _flag(self, holds: z3.BoolRef, unknown: z3.BoolRef) -> _Value:
        return _Value(z3.If(holds, self._constant(1), self._constant(0)), unknown)


def _floor(x: z3.ArithRef) -> z3.ArithRef:
    return z3.ToReal(z3.ToInt(x))
