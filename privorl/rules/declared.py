"""Gives a schema's rules, derived columns and analyses their meaning. To `data/` they are only text."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from privorl.data.analyses import Analysis
from privorl.data.layout import Column, Layout
from privorl.data.schema import Entry, Schema, read_schema
from privorl.data.times import TimeGrid
from privorl.errors import InputError
from privorl.rules.regression import Regression
from privorl.rules.rule import Rule
from privorl.rules.scope import Scope, variable
from privorl.rules.syntax import ExpressionError, Node, quote

_SCHEMA = "The schema"


def checked_schema(source: str | os.PathLike[str] | Mapping[str, Any] | Schema) -> Schema:
    """Reads an owner's schema, and refuses it if its rules are faulty or no row could meet them."""
    if isinstance(source, Schema):
        return source
    schema, place = read_schema(source), _SCHEMA if isinstance(source, Mapping) else str(source)
    _regressions(schema, place)
    found = [quote(rule.text) for rule in _conflict(schema, _rules(schema, place))]
    if not found:
        return schema
    what = (
        f"rule {found[0]}" if len(found) == 1 else f"rules {', '.join(found[:-1])} and {found[-1]} together"
    )
    raise InputError(
        f"{place}: no row with values can meet {what}, given the columns' types, bounds and values. "
        "Correct the rule, or the columns."
    )


def declared_rules(layout: Layout) -> tuple[Rule, ...]:
    return () if layout.table is None else _rules(layout.table, _SCHEMA)


def declared_analyses(layout: Layout) -> tuple[Regression, ...]:
    return () if layout.table is None else _regressions(layout.table, _SCHEMA)


def derived_columns(schema: Schema) -> dict[str, Node]:
    """Each derived column's tree."""
    return _scope(schema, _SCHEMA).derived()


def parse_rule(text: str, layout: Layout, place: str = "The rule") -> Rule:
    """A rule that is not the schema's. It may name only the categories that `layout` lists."""
    try:
        return Rule(text, layout_scope(layout).condition(text))
    except ExpressionError as error:
        raise _fault(f"{place} {quote(text)}", error) from None


def layout_scope(layout: Layout) -> Scope:
    """The names that a rule on this layout may use."""
    if layout.table is None:
        scope, listed = Scope({}), [layout.reward, *layout.observations, *layout.actions]
    else:
        # Its derived columns are resolved by now, so they may name categories that have been withheld.
        scope, listed = _scope(layout.table, _SCHEMA), [c for c in layout.columns if c.kind == "category"]
    scope.columns = {**scope.columns, **{column.name: _of_column(column) for column in listed}}
    return scope


def _rules(schema: Schema, place: str) -> tuple[Rule, ...]:
    scope, rules = _scope(schema, place), []
    for text in schema.rules:
        try:
            rules.append(Rule(text, scope.condition(text)))
            if not rules[-1].columns:
                raise ExpressionError("it names no column. A name goes without quotes, or in `backticks`")
        except ExpressionError as error:
            raise _fault(f"{place}: rule {quote(text)}", error) from None
    return tuple(rules)


def _regressions(schema: Schema, place: str) -> tuple[Regression, ...]:
    scope = _scope(schema, place)
    return tuple(
        _regression(name, analysis, scope, schema.truncated, f"{place}: analysis {quote(name)}")
        for name, analysis in schema.analyses.items()
    )


def _regression(name: str, analysis: Analysis, scope: Scope, truncated: str | None, place: str) -> Regression:
    trees: dict[str, Node] = {}
    for text in (analysis.outcome, *analysis.terms):
        try:
            tree = scope.number(text)
            if not tree.columns:
                raise ExpressionError("it names no column. A name goes without quotes, or in `backticks`")
            if tree.key in trees:
                raise ExpressionError("it repeats the outcome or an earlier term. Remove it")
        except ExpressionError as error:
            raise _fault(f"{place}, {'term' if trees else 'outcome'} {quote(text)}", error) from None
        trees[tree.key] = tree
    outcome, *terms = trees.values()
    looks_around = any(tree.uses_previous or truncated in tree.columns for tree in trees.values())
    return Regression(name, analysis, outcome, tuple(terms), analysis.within or looks_around)


def _scope(schema: Schema, place: str) -> Scope:
    """The names that rules and derived columns may use."""
    columns = {name: _of_entry(name, entry) for name, entry in schema.entries.items()}
    if schema.reward is not None:
        columns[schema.reward.column] = variable(schema.reward.column, schema.reward.type)
    if schema.time is not None:
        columns[schema.time] = variable(schema.time, schema.time_type or "time")
    columns |= {name: variable(name, "flag") for name in (schema.terminated, schema.truncated) if name}
    reason = "is an id, and synthetic rows get new ones. Leave it out"
    ids = {name: reason for name in (schema.person, schema.episode) if name}
    scope = Scope(columns, {name: entry.expression for name, entry in schema.derived.items()}, ids)
    try:
        scope.derived()
    except ExpressionError as error:
        raise _fault(place, error) from None
    return scope


def _fault(place: str, error: ExpressionError) -> InputError:
    return InputError(f"{place}: {error}{'' if str(error).endswith('?') else '.'}")


def _of_entry(name: str, entry: Entry) -> Node:
    if entry.type == "boolean":
        return variable(name, "flag", (False, True))
    if (entry.type, entry.min, entry.max) == ("integer", 0, 1):
        return variable(name, "flag")
    return variable(name, "label" if entry.type == "category" else entry.type, entry.values)


def _of_column(column: Column) -> Node:
    if column.kind != "category":
        return variable(column.name, column.kind)
    return variable(column.name, "label", column.values if column.declared else None)


def _conflict(schema: Schema, rules: Sequence[Rule]) -> list[Rule]:
    """Some rules that no row can meet together, if that can be proved."""
    # With one row in each episode, a rule on the row before applies to no row.
    rules = [rule for rule in rules if schema.max_steps != 1 or not rule.uses_previous]
    if not rules:
        return []
    # Only an owner's schema with rules needs the solver, so nothing else waits for its import.
    from privorl.rules.conflicts import Domain, conflict

    domains = {name: Domain(values=(0, 1)) for name in (schema.terminated, schema.truncated) if name}
    for name, entry in schema.entries.items():
        values, change = _of_entry(name, entry).values, "==" if entry.static else None
        domains[name] = Domain(entry.min, entry.max, values, entry.type == "integer", entry.missing, change)
    if reward := schema.reward:
        whole = reward.type == "integer"
        domains[reward.column] = Domain(reward.min, reward.max, None, whole, reward.missing)
    if schema.time is not None:
        grid, change = schema.time_grid or TimeGrid(), ">=" if schema.repeated_times == "keep" else ">"
        domains[schema.time] = Domain(grid.first, grid.last, grid.values, grid.whole, change=change)
    return [rules[index] for index in conflict([rule.tree for rule in rules], domains)]
