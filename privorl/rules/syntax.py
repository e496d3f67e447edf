"""Text becomes a tree. Python's parser gives the grammar, and sees only operators and placeholders."""

import ast
import contextlib
import datetime
import difflib
import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from privorl.data.times import days
from privorl.text import show

MAX_LENGTH, MAX_DEPTH = 4000, 100
# A flag is true or false. A label is a category whose values may be numbers or text. A time is a number or a
# date, where only the table will tell.
Kind = Literal["flag", "integer", "number", "date", "time", "text", "label"]
Label = float | str

# The least and the most arguments.
FUNCTIONS = dict.fromkeys(("abs", "floor", "ceil", "log", "exp", "sqrt", "missing", "previous"), (1, 1))
FUNCTIONS |= dict.fromkeys(("year", "month", "day", "weekday", "hour"), (1, 1))
FUNCTIONS |= {"round": (1, 2), "min": (2, MAX_LENGTH), "max": (2, MAX_LENGTH)}
_OPERATORS: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//"}
_OPERATORS |= {ast.Mod: "%", ast.Pow: "**", ast.And: "and", ast.Or: "or", ast.Not: "not", ast.USub: "negate"}
_OPERATORS |= {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_TOKEN = re.compile(
    r"""(?P<space>\s+)
    | (?P<text>"[^"]*"|'[^']*')
    | (?P<quoted>`[^`]+`)
    | (?P<date>[0-9]{4}-[0-9]{2}-[0-9]{2}
        (?:[T\ ][0-9]{2}:[0-9]{2}(?::[0-9]{2})?(?:Z|[+-][0-9]{2}:[0-9]{2})?)?)
    | (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?(?![\w.]))
    | (?P<keyword>(?:and|or|not|in|if|else|AND|OR|NOT|IN)(?![\w.]))
    | (?P<truth>(?:true|false|True|False|TRUE|FALSE)(?![\w.]))
    | (?P<name>[^\W\d][\w.]*(?:\[[0-9]+\][\w.]*)*)
    | (?P<operator>\*\*|//|[=!<>]=|<(?!>)|>|[-+*/%(),\[\]])
    | (?P<other><>|=[<>]|\w+|.)""",
    re.VERBOSE | re.DOTALL,
)
_INSTEAD = {"=": "==", "<>": "!=", "=<": "<=", "=>": ">=", "&": "and", "|": "or", "!": "not", "~": "not"}
_INSTEAD |= {"^": "**", "≤": "<=", "≥": ">=", "≠": "!=", "−": "-", "×": "*", "{": "["}
_INSTEAD |= dict.fromkeys("“”‘’", "a straight quote")
_BACKTICKS = "A name with spaces or signs goes in `backticks`"
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})(?:\.[0-9]{0,17}[1-9]|\.0)?")


class ExpressionError(ValueError):
    """The cause and the remedy, with no final stop. The caller adds the place."""


@dataclass(frozen=True, eq=False)
class Node:
    """`op` is "constant", "column", an operator or a function. `value` is a constant or a column's name."""

    op: str
    args: tuple["Node", ...] = ()
    value: Label = ""
    kind: Kind = "number"
    # All that a category can be, where that is known.
    values: tuple[Label, ...] | None = None

    @cached_property
    def size(self) -> int:
        return 1 + sum(arg.size for arg in self.args)

    @cached_property
    def depth(self) -> int:
        return 1 + max((arg.depth for arg in self.args), default=0)

    @cached_property
    def key(self) -> str:
        """The same for trees that are written alike."""
        return f"{self.op} {self.kind} {self.value!r}({','.join(arg.key for arg in self.args)})"

    def walk(self) -> Iterator["Node"]:
        yield self
        for arg in self.args:
            yield from arg.walk()

    @cached_property
    def columns(self) -> frozenset[str]:
        return frozenset(str(node.value) for node in self.walk() if node.op == "column")

    @cached_property
    def uses_previous(self) -> bool:
        return any(node.op == "previous" for node in self.walk())


def quote(text: object, longest: int = 120) -> str:
    """An expression for a message, on one line."""
    return show(" ".join(str(text).split()), longest)


def label(value: bool | float | str) -> Label:
    """A category as expressions see it. 2 and "2" are one value, and so are true, "true" and 1."""
    if not isinstance(value, str):
        return float(value)
    text = " ".join(unicodedata.normalize("NFC", value).split())
    if text.casefold() in ("true", "false"):
        return float(text.casefold() == "true")
    return float(text) if _NUMBER.fullmatch(text) else text


def date(text: str) -> Node:
    with contextlib.suppress(ValueError):
        return Node("constant", value=days(datetime.datetime.fromisoformat(text)), kind="date")
    raise ExpressionError(f"{quote(text)} is not a date. Write one like 2024-01-31 or 2024-01-31 14:30")


def parse(text: str) -> Node:
    """A tree whose columns have not been looked up yet."""
    if len(text) > MAX_LENGTH:
        raise ExpressionError(f"it has {len(text):,} characters, and the limit is {MAX_LENGTH:,}. Split it")
    if not text.strip():
        raise ExpressionError("it is empty. Write an expression such as age >= 18")
    leaves: dict[str, Node] = {}
    tokens = []
    for match in _TOKEN.finditer(text):
        if match.lastgroup in ("keyword", "operator"):
            tokens.append(match[0].lower())
        elif match.lastgroup != "space":
            tokens.append(f"_{len(leaves)}")
            leaves[tokens[-1]] = _leaf(str(match.lastgroup), match[0])
    try:
        tree = ast.parse(" ".join(tokens), mode="eval").body
    except (RecursionError, MemoryError):
        raise _too_deep() from None
    except SyntaxError as error:
        if "nested" in error.msg:
            raise _too_deep() from None
        if any(tokens.count(left) != tokens.count(right) for left, right in ("()", "[]")):
            raise ExpressionError("its brackets do not match. Close each one") from None
        if "if" in tokens:
            raise ExpressionError("it cannot be read. Write a choice as A if CONDITION else B") from None
        if any(node.op == "column" and node.value == "is" for node in leaves.values()):
            raise ExpressionError("it cannot be read. Write == to compare, or missing(column)") from None
        raise ExpressionError(f"an operator or a value is missing. {_BACKTICKS}") from None
    return _convert(tree, leaves, 1)


def _too_deep() -> ExpressionError:
    return ExpressionError(f"it is nested more than {MAX_DEPTH} deep. Split it")


def _leaf(group: str, token: str) -> Node:
    if group in ("name", "quoted"):
        return Node("column", value=token.strip("`"))
    if group == "text":
        value = label(token[1:-1])
        return Node("constant", value=value, kind="text" if isinstance(value, str) else "label")
    if group == "date":
        return date(token)
    if group == "truth":
        return Node("constant", value=label(token), kind="flag")
    if group == "number":
        if math.isinf(float(token)):
            raise ExpressionError(f"{quote(token)} is too large. Write a smaller number")
        return Node("constant", value=float(token), kind="integer" if token.isdigit() else "number")
    if token in _INSTEAD:
        raise ExpressionError(f"{quote(token)} is not an operator here. Write {_INSTEAD[token]}")
    if token in ("'", '"', "`"):
        raise ExpressionError(f"the quote {token} is not closed. Close it")
    raise ExpressionError(f"{quote(token)} is not a number, a name or an operator. {_BACKTICKS}")


def _convert(tree: ast.expr, leaves: dict[str, Node], depth: int) -> Node:
    if depth > MAX_DEPTH:
        raise _too_deep()

    def each(*parts: ast.expr) -> tuple[Node, ...]:
        return tuple(_convert(part, leaves, depth + 1) for part in parts)

    match tree:
        case ast.Name(name):
            return leaves[name]
        case ast.UnaryOp(ast.UAdd(), operand):
            return each(operand)[0]
        case ast.UnaryOp(op, operand):
            (inner,) = each(operand)
            if isinstance(op, ast.USub) and inner.op == "constant" and inner.kind in ("integer", "number"):
                return Node("constant", value=-float(inner.value), kind=inner.kind)
            return Node(_OPERATORS[type(op)], (inner,))
        case ast.BinOp(left, op, right):
            return Node(_OPERATORS[type(op)], each(left, right))
        case ast.BoolOp(op, values):
            return Node(_OPERATORS[type(op)], each(*values))
        case ast.IfExp(test, body, orelse):
            return Node("if", each(test, body, orelse))
        case ast.Compare(left, [ast.In() | ast.NotIn() as op], [ast.List(items) | ast.Tuple(items)]) if items:
            among = Node("in", each(left, *items))
            return among if isinstance(op, ast.In) else Node("not", (among,))
        case ast.Compare(left, ops, rest):
            if not all(type(op) in _OPERATORS for op in ops):
                raise ExpressionError("in takes one list. Write it like ward in [1, 2]")
            sides = each(left, *rest)
            pairs = tuple(Node(_OPERATORS[type(op)], sides[i : i + 2]) for i, op in enumerate(ops))
            return pairs[0] if len(pairs) == 1 else Node("and", pairs)
        case ast.Call(ast.Name(name), args, []) if leaves[name].op == "column":
            return _call(str(leaves[name].value), each(*args))
        case ast.List() | ast.Tuple():
            raise ExpressionError(
                "a list belongs after in. Write decimals with a point, and no commas in 1000"
            )
    raise ExpressionError(f"an operator or a value is missing. {_BACKTICKS}")


def _call(name: str, args: tuple[Node, ...]) -> Node:
    if name not in FUNCTIONS:
        close = difflib.get_close_matches(name.lower(), FUNCTIONS, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The functions are {', '.join(sorted(FUNCTIONS))}"
        raise ExpressionError(f"there is no function {quote(name)}. {hint}")
    least, most = FUNCTIONS[name]
    if not least <= len(args) <= most:
        wanted = "one value" if most == 1 else "one or two values" if most == 2 else "two or more values"
        raise ExpressionError(f"{name} takes {wanted}, and has {len(args)}. Check its brackets")
    return Node(name, args)
