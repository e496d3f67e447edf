"""Looks up an expression's columns, and checks that its parts fit together."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from privorl.rules.syntax import (
    MAX_DEPTH,
    ExpressionError,
    Kind,
    Label,
    Node,
    date,
    label,
    parse,
    quote,
)

# Of a tree with its derived columns written out, which could otherwise double with each of them.
MAX_NODES = 5000
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_CALENDAR = ("year", "month", "day", "weekday", "hour")
_WHOLE = ("flag", "integer")


def variable(name: str, kind: Kind, values: Iterable[bool | float | str] | None = None) -> Node:
    """A column. A category's `values` settle its kind."""
    if values is None:
        return Node("column", value=name, kind=kind)
    labels = tuple(map(label, values))
    numbers = [value for value in labels if not isinstance(value, str)]
    if len(numbers) < len(labels):
        kind = "label" if numbers else "text"
    elif set(numbers) <= {0, 1}:
        kind = "flag"
    else:
        kind = "number" if any(value % 1 for value in numbers) else "integer"
    return Node("column", value=name, kind=kind, values=labels)


@dataclass
class Scope:
    """The names that an expression may use."""

    columns: Mapping[str, Node]
    definitions: Mapping[str, str] = field(default_factory=dict)
    # Columns that exist but cannot be used, each with the reason.
    barred: Mapping[str, str] = field(default_factory=dict)
    _derived: dict[str, Node] = field(default_factory=dict)

    def condition(self, text: str) -> Node:
        tree = self._checked(parse(text))
        if tree.kind != "flag" and not (tree.kind == "label" and tree.values is None):
            raise ExpressionError(f"it gives {_noun(tree)}, not true or false. Compare it with something")
        return tree

    def number(self, text: str) -> Node:
        """True counts as 1, and a date as its days since 1970."""
        tree = self._checked(parse(text))
        if tree.kind in ("text", "label"):
            raise ExpressionError(f"it gives {_noun(tree)}, not a number. Compare it with a value, using ==")
        return tree

    def derived(self) -> dict[str, Node]:
        """Each derived column's tree. An error starts with the column's name."""
        if len(self._derived) == len(self.definitions):
            return self._derived
        name = ""
        try:
            waiting = {}
            for name, text in self.definitions.items():
                waiting[name] = parse(text)
            while waiting:
                ready = [name for name, tree in waiting.items() if tree.columns.isdisjoint(waiting)]
                if not ready:
                    ring = _ring(waiting)
                    name, path = ring[0], " needs ".join(map(quote, ring))
                    raise ExpressionError(f"it depends on itself ({path}). Compute it from other columns")
                for name in ready:
                    tree = self._checked(waiting.pop(name))
                    self._derived[name] = Node("derived", (tree,), name, tree.kind, tree.values)
        except ExpressionError as error:
            raise ExpressionError(f"derived column {quote(name)}: {error}") from None
        return self._derived

    def _checked(self, tree: Node) -> Node:
        if tree.size <= MAX_NODES:
            tree = self._resolve(tree)
        if tree.size > MAX_NODES or tree.depth > MAX_DEPTH + 1:
            raise ExpressionError("it is too large, with the derived columns that it uses. Simplify it")
        return tree

    def _resolve(self, node: Node) -> Node:
        if node.op == "column":
            return self._column(str(node.value))
        if node.op == "constant":
            return node
        return _typed(node.op, [self._resolve(arg) for arg in node.args])

    def _column(self, name: str) -> Node:
        if name in self.definitions:
            return self._derived.get(name) or self.derived()[name]
        if name in self.columns:
            return self.columns[name]
        if name in self.barred:
            raise ExpressionError(f"column {quote(name)} {self.barred[name]}")
        names = {known.casefold(): known for known in (*self.columns, *self.definitions)}
        close = [names[key] for key in difflib.get_close_matches(name.casefold(), names, n=1)]
        if any(name in (column.values or ()) for column in self.columns.values()):
            hint = f"A category's value goes in quotes, as in '{name}'"
        elif name.casefold() in ("none", "null", "na", "nan"):
            hint = "Write missing(column) to test for a missing value"
        elif close:
            hint = (
                f"Did you mean {quote(close[0])}?"
                if close[0].isidentifier()
                else f"Did you mean `{quote(close[0])[1:-1]}`?"
            )
        else:
            hint = f"The columns are {_some(list(names.values()))}"
        raise ExpressionError(f"there is no column {quote(name)}. {hint}")


def _ring(waiting: Mapping[str, Node]) -> list[str]:
    path = [next(iter(waiting))]
    while path[-1] not in path[:-1]:
        path.append(min(waiting[path[-1]].columns.intersection(waiting)))
    return path[path.index(path[-1]) :]


def _typed(op: str, args: list[Node]) -> Node:
    kind: Kind = "flag"
    values = None
    if op == "previous":
        if args[0].uses_previous:
            raise ExpressionError("previous looks back one row, and this looks back two. Use it once")
        kind, values = args[0].kind, args[0].values
    elif op in ("and", "or", "not"):
        for arg in args:
            _need_condition(arg)
    elif op == "if":
        _need_condition(args[0])
        args[1:] = _alike(args[1:])
        kind = _common(args[1:])
        listed = [(arg.value,) if arg.op == "constant" else arg.values for arg in args[1:]]
        if kind in ("text", "label") and listed[0] and listed[1]:
            values = tuple(dict.fromkeys(listed[0] + listed[1]))
    elif op in (*COMPARISONS, "in"):
        args = _alike(args)
        if op in ("==", "!=", "in"):
            _check_values(args)
        else:
            _need_numbers(op, args, dates=True)
    elif op in ("min", "max"):
        args = _alike(args)
        _need_numbers(op, args, dates=True)
        kind = "number" if _common(args) == "label" else _common(args)
    elif op in _CALENDAR:
        if args[0].kind not in ("date", "time"):
            raise ExpressionError(f"{op} takes a date, and has {_noun(args[0])}. Give it a column of dates")
        kind = "integer"
    elif op in ("+", "-"):
        kind = _sum(op, args)
    elif op != "missing":
        _need_numbers(op, args, dates=False)
        if op == "round" and args[1:] and (args[1].op != "constant" or args[1].value not in range(-15, 16)):
            raise ExpressionError("round takes a number of decimals up to 15. Write it like round(dose, 2)")
        keeps = op in ("*", "%", "abs", "negate") and all(arg.kind in _WHOLE for arg in args)
        rounds = op in ("//", "floor", "ceil") or (
            op == "round" and all(float(a.value) <= 0 for a in args[1:])
        )
        kind = "integer" if keeps or rounds else "number"
    return Node(op, tuple(args), kind=kind, values=values)


def _sum(op: str, args: list[Node]) -> Kind:
    if op == "-" and args[0].kind in ("date", "time"):
        args[1] = _as_date(args[1])
    _need_numbers(op, args, dates=True)
    left, right = (arg.kind for arg in args)
    if right == "date" and (left == "date" if op == "+" else left not in ("date", "time")):
        raise ExpressionError(f"{op} cannot join {_noun(args[0])} and {_noun(args[1])}. Dates move by days")
    if "date" in (left, right):
        return "number" if op == "-" and right in ("date", "time") else "date"
    if "time" in (left, right):
        return "time"
    return "integer" if left in _WHOLE and right in _WHOLE else "number"


def _as_date(node: Node) -> Node:
    return date(str(node.value)) if node.op == "constant" and node.kind == "text" else node


def _alike(args: list[Node]) -> list[Node]:
    """Values that can be compared or stand in for each other. Beside a date, quoted text is a date."""
    if any(arg.kind in ("date", "time") for arg in args):
        args = [_as_date(arg) for arg in args]
    families = {"text": {"text"}, "date": {"date"}, "label": {"text", "number"}, "time": {"date", "number"}}
    for arg in args[1:]:
        if not families.get(args[0].kind, {"number"}) & families.get(arg.kind, {"number"}):
            _check_values([args[0], arg])
            remedy = (
                "Write a date like 2024-01-31, or take year(...)"
                if "date" in (args[0].kind, arg.kind)
                else "Use values of one kind"
            )
            raise ExpressionError(f"it mixes {_noun(args[0])} with {_noun(arg)}. {remedy}")
    return args


def _common(args: Sequence[Node]) -> Kind:
    order: tuple[Kind, ...] = ("flag", "integer", "number", "time", "date", "text", "label")
    return max((arg.kind for arg in args), key=order.index)


def _check_values(args: Sequence[Node]) -> None:
    """A value that a category does not list is a slip of the pen."""
    for column, other in (pair for arg in args[1:] for pair in ((args[0], arg), (arg, args[0]))):
        if column.values is not None and other.op == "constant" and other.value not in column.values:
            texts = {value.casefold(): value for value in column.values if isinstance(value, str)}
            close = difflib.get_close_matches(str(other.value).casefold(), texts, n=1)
            hint = (
                f"Did you mean {quote(texts[close[0]])}?"
                if close
                else f"Its values are {_some(column.values)}"
            )
            raise ExpressionError(f"{_show(other.value)} is not a value of {_name(column)}. {hint}")


def _need_condition(node: Node) -> None:
    """A plain column of numbers may hold 0 and 1, so it counts as true where it is not 0."""
    source = node.args[0] if node.op == "previous" else node
    plain = source.op == "column" and source.values is None and source.kind in ("integer", "number", "label")
    if node.kind != "flag" and not plain:
        raise ExpressionError(f"{_noun(node)} is neither true nor false. Compare with == or in [...]")


def _need_numbers(op: str, args: Sequence[Node], dates: bool) -> None:
    for arg in args:
        if arg.kind == "text" or (arg.kind == "date" and not dates):
            remedy = "Compare it with == or in [...]" if arg.kind == "text" else "Subtract a date to get days"
            raise ExpressionError(
                f"{'-' if op == 'negate' else op} takes numbers, and has {_noun(arg)}. {remedy}"
            )


def _name(node: Node) -> str:
    node = node.args[0] if node.op == "previous" else node
    return f"column {quote(node.value)}" if node.op in ("column", "derived") else "the choice"


def _noun(node: Node) -> str:
    noun = {"flag": "true or false", "date": "a date", "text": "text", "label": "a category"}.get(
        node.kind, "a number"
    )
    if node.op == "constant" and node.kind != "date":
        return f"{noun} ({_show(node.value)})"
    return f"{noun} ({_name(node)})" if node.op in ("column", "derived") else noun


def _show(value: Label) -> str:
    return quote(value) if isinstance(value, str) else f"{value:.15g}"


def _some(values: Sequence[Label]) -> str:
    return ", ".join(map(_show, values[:12])) + " and others" * (len(values) > 12)
