"""The language of rules and derived columns. An expression is parsed into a tree, and never run as code."""

from privorl.data.expressions.evaluation import Rows, evaluate, falsified
from privorl.data.expressions.scope import Scope, variable
from privorl.data.expressions.syntax import ExpressionError, Node, quote

__all__ = ["ExpressionError", "Node", "Rows", "Scope", "evaluate", "falsified", "quote", "variable"]
