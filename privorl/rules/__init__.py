"""Rules on a table's rows, and derived columns. An expression is parsed into a tree, and never run as code.

syntax, scope   text becomes a tree, whose names and kinds are checked
evaluation      a tree's value in many rows at once
rule, declared  a rule for a layout; the rules that a schema declares
regression      a declared analysis, and the rows that it reads
conflicts       proves that no row can meet some rules
propose/        suggests rules that some rows keep
mend/           makes drawn rows keep them
"""

from privorl.rules.declared import (
    checked_schema,
    declared_analyses,
    declared_rules,
    derived_columns,
    layout_scope,
    parse_rule,
)
from privorl.rules.evaluation import evaluate
from privorl.rules.rule import Rule, breaches, first_steps_meet
from privorl.rules.scope import Scope, variable
from privorl.rules.syntax import ExpressionError, Node, quote

__all__ = [
    "ExpressionError",
    "Node",
    "Rule",
    "Scope",
    "breaches",
    "checked_schema",
    "declared_analyses",
    "declared_rules",
    "derived_columns",
    "evaluate",
    "first_steps_meet",
    "layout_scope",
    "parse_rule",
    "quote",
    "variable",
]
