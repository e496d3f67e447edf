"""Works out a tree for many rows at once. True is 1, false is 0, and what is missing or unknown is NaN."""

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from privorl.data.rows import Rows
from privorl.data.times import DAY, moments
from privorl.rules.scope import COMPARISONS
from privorl.rules.syntax import Node, label

# Two sides are equal within this share of their terms' sizes, as 0.1 + 0.2 and 0.3 are.
TOLERANCE = 1e-13

_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "//": np.floor_divide,
    "%": np.mod,
    # NumPy takes NaN ** 0 and 1 ** NaN for 1.
    "**": lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, a**b),
    "negate": np.negative,
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "log": np.log,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "min": lambda *args: functools.reduce(np.minimum, args),
    "max": lambda *args: functools.reduce(np.maximum, args),
}
_LOGICAL = {*COMPARISONS, "and", "or", "not", "in", "missing"}
_CALENDAR: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "year": lambda t: t.astype("M8[Y]").astype(float) + 1970,
    "month": lambda t: t.astype("M8[M]").astype(float) % 12 + 1,
    "day": lambda t: (t.astype("M8[D]") - t.astype("M8[M]")).astype(float) + 1,
    "weekday": lambda t: (t.astype("M8[D]").astype(float) + 3) % 7 + 1,
    "hour": lambda t: t.astype("M8[h]").astype(float) % 24,
}


def _column(rows: Rows, name: str) -> np.ndarray:
    """A category gives its values: floats, or objects if there is text among them."""
    values = rows[name]
    if name not in rows.labels or name not in rows.columns:
        return values
    table = _table(rows.labels[name])
    return table[np.where((values >= 0) & (values < len(table)), values, -1).astype(np.int64)]


@functools.lru_cache(maxsize=1024)
def _table(values: tuple[bool | float | str, ...]) -> np.ndarray:
    labels = [*map(label, values), np.nan]
    return np.array(labels, object if any(isinstance(value, str) for value in labels) else float)


def evaluate(tree: Node, rows: Rows) -> np.ndarray:
    """A value for each row: floats, or objects where some are text."""
    with np.errstate(all="ignore"):
        return _Evaluation(rows).value(tree)


def falsified(trees: Sequence[Node], rows: Rows) -> np.ndarray:
    """(tree, row): where each condition is known to be false. Shared parts are worked out once."""
    evaluation, result = _Evaluation(rows), np.empty((len(trees), rows.size), bool)
    with np.errstate(all="ignore"):
        for n, tree in enumerate(trees):
            result[n] = evaluation.known(tree, False)
    return result


def _numbers(values: np.ndarray) -> np.ndarray:
    if values.dtype != object:
        return values
    return np.array([np.nan if isinstance(value, str) else value for value in values], float)


def _missing(values: np.ndarray) -> np.ndarray:
    return values != values


def _unless(unknown: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.where(unknown, np.nan, values)


def _any(flags: Iterable[np.ndarray]) -> np.ndarray:
    """Kleene's "or": one true part settles it, whatever is unknown."""
    return functools.reduce(lambda a, b: np.where((a == 1) | (b == 1), 1, a + b), flags)


class _Evaluation:
    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self._values: dict[str, np.ndarray] = {}

    def value(self, node: Node) -> np.ndarray:
        if node.key not in self._values:
            self._values[node.key] = self._value(node)
        return self._values[node.key]

    def known(self, node: Node, truth: bool) -> np.ndarray:
        """Where a condition is certainly true, or certainly false."""
        if node.op == "not":
            return self.known(node.args[0], not truth)
        if node.op in ("and", "or"):
            join = np.logical_and if truth == (node.op == "and") else np.logical_or
            return functools.reduce(join, (self.known(arg, truth) for arg in node.args))
        return self._flag(node) == truth

    def _number(self, node: Node) -> np.ndarray:
        return _numbers(self.value(node))

    def _flag(self, node: Node) -> np.ndarray:
        return self.value(node) if node.op in _LOGICAL else np.sign(abs(self._number(node)))

    def _value(self, node: Node) -> np.ndarray:
        op, args = node.op, node.args
        if op == "constant":
            return np.broadcast_to(
                np.array(node.value, object if node.kind == "text" else float), self.rows.size
            )
        if op == "column":
            return _column(self.rows, str(node.value))
        if op == "derived":
            values = self.value(args[0])
            return values if values.dtype == object else _unless(np.isinf(values), values)
        if op == "previous":
            return self._previous(args[0])
        if op == "missing":
            return _missing(self.value(args[0])).astype(float)
        if op == "not":
            return 1 - self._flag(args[0])
        if op == "or":
            return _any(map(self._flag, args))
        if op == "and":
            return 1 - _any(1 - self._flag(arg) for arg in args)
        if op == "if":
            test = self._flag(args[0])
            return _unless(np.isnan(test), np.where(test == 1, self.value(args[1]), self.value(args[2])))
        if op == "in":
            return _any(self._compare("==", args[0], arg) for arg in args[1:])
        if op in COMPARISONS:
            return self._compare(op, *args)
        numbers = [self._number(arg) for arg in args]
        if op == "-" and args[0].kind == args[1].kind == "date":
            # Days since 1970 are exact to a microsecond at best, which would show in hours = (b - a) * 24.
            return np.rint((numbers[0] - numbers[1]) * (1000 * DAY)) / (1000 * DAY)
        if op == "round":
            return np.round(numbers[0], int(args[1].value) if args[1:] else 0)
        if op in _CALENDAR:
            return _unless(~np.isfinite(numbers[0]), _CALENDAR[op](moments(numbers[0])))
        return _FUNCTIONS[op](*numbers)

    def _previous(self, node: Node) -> np.ndarray:
        before, first = self.rows.previous, self.rows.first
        if before is None:
            return np.full(self.rows.size, np.nan)
        values = evaluate(node, before) if isinstance(before, Rows) else np.roll(self.value(node), 1)
        return values if first is None else _unless(first, values)

    def _compare(self, op: str, left: Node, right: Node) -> np.ndarray:
        a, b = self.value(left), self.value(right)
        if op in ("==", "!=") and object in (a.dtype, b.dtype):
            return _unless(_missing(a) | _missing(b), (a == b) == (op == "=="))
        a, b = _numbers(a), _numbers(b)
        equal = a == b
        if not all(side.kind in ("flag", "integer") and not side.args for side in (left, right)):
            # The cap keeps large whole numbers apart.
            equal |= abs(a - b) <= np.fmin(TOLERANCE * (self._size(left) + self._size(right)), 0.01)
        if op in ("==", "!="):
            result = equal == (op == "==")
        else:
            result = np.where(equal, op in ("<=", ">="), a < b if "<" in op else a > b)
        return _unless(np.isnan(a) | np.isnan(b), result)

    def _size(self, node: Node) -> np.ndarray:
        """How large the parts of a value are. Its rounding error goes with that, also where they cancel."""
        if node.op in ("+", "-", "negate", "abs", "derived"):
            return functools.reduce(np.add, map(self._size, node.args))
        if node.op == "*":
            return self._size(node.args[0]) * self._size(node.args[1])
        if node.op == "/":
            return self._size(node.args[0]) / abs(self._number(node.args[1]))
        return abs(self._number(node))
