"""Rules and derived columns, on the rows of any layout."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.expressions import ExpressionError, Node, Rows, Scope, evaluate, falsified, quote, variable
from privorl.data.layout import Column, Layout
from privorl.errors import InputError


@dataclass(frozen=True)
class Rule:
    text: str
    # Derived columns are written out in it.
    tree: Node

    @property
    def columns(self) -> frozenset[str]:
        """The modelled columns that it depends on, in either row."""
        return self.tree.columns

    @property
    def uses_previous(self) -> bool:
        return self.tree.uses_previous

    def evaluate(self, rows: Rows) -> np.ndarray:
        """1 or 0 for each row, or NaN where a missing value leaves it unknown."""
        return evaluate(Node("and", (self.tree,)), rows)

    def holds(self, rows: Rows) -> np.ndarray:
        """True or unknown, as a schema's rule has to be."""
        return ~falsified([self.tree], rows)[0]

    def met(self, rows: Rows) -> np.ndarray:
        """Known to be true, as a filter has to be."""
        return self.evaluate(rows) == 1


def breaches(rules: Iterable[Rule], rows: Rows) -> np.ndarray:
    """(rule, row): where each does not hold."""
    return falsified([rule.tree for rule in rules], rows)


def declared_rules(layout: Layout) -> tuple[Rule, ...]:
    if layout.table is None or not layout.table.rules:
        return ()
    scope = layout.table.scope()
    return tuple(Rule(text, scope.condition(text)) for text in layout.table.rules)


def parse_rule(text: str, layout: Layout, place: str = "The rule") -> Rule:
    """A rule that is not the schema's. It may name only the categories that `layout` lists."""
    scope = Scope({}) if layout.table is None else layout.table.scope()
    # Derived columns may name categories that have since been withheld.
    scope.derived()
    listed = {c.name: _variable(c) for c in _named(layout) if layout.table is None or c.kind == "category"}
    scope.columns = {**scope.columns, **listed}
    try:
        return Rule(text, scope.condition(text))
    except ExpressionError as error:
        raise InputError(f"{place} {quote(text)}: {error}{'' if str(error).endswith('?') else '.'}") from None


def _named(layout: Layout) -> tuple[Column, ...]:
    columns = (*layout.observations, *layout.actions)
    return (layout.reward, *columns) if layout.table is None else columns


def _variable(column: Column) -> Node:
    if column.kind != "category":
        return variable(column.name, column.kind)
    return variable(column.name, "label", column.values if column.declared else None)


def named_rows(
    layout: Layout,
    observations: np.ndarray,
    actions: np.ndarray | None = None,
    rewards: np.ndarray | None = None,
    time: np.ndarray | None = None,
    *,
    terminated: np.ndarray | None = None,
    truncated: np.ndarray | None = None,
    previous: Rows | None = None,
    first: np.ndarray | None = None,
) -> Rows:
    """Steps as `Episodes` holds them. What is left out is missing, so a rule on it holds."""
    schema = layout.table
    others: list[tuple[str | None, np.ndarray | None]] = [(layout.reward.name, rewards)]
    if schema is not None:
        others = [(schema.reward.column if schema.reward else None, rewards), (schema.time, time)]
        others += [(schema.terminated, terminated), (schema.truncated, truncated)]
    columns = {name: values for name, values in others if name is not None and values is not None}
    for described, matrix in (layout.observations, observations), (layout.actions, actions):
        if matrix is not None:
            columns |= {column.name: matrix[:, i] for i, column in enumerate(described)}
    labels = {column.name: column.values for column in _named(layout) if column.kind == "category"}
    return Rows(len(observations), columns, labels, previous, first)


def episode_rows(episodes: Episodes, time: np.ndarray | None = None) -> Rows:
    """Every step. `time` stands in for the sums of the episodes' gaps."""
    rows = named_rows(
        episodes.layout,
        episodes.observations,
        episodes.actions,
        episodes.rewards,
        row_times(episodes) if time is None else time,
        terminated=episodes.at_ends(episodes.terminated),
        truncated=episodes.at_ends(~episodes.terminated),
    )
    first = np.zeros(episodes.steps, bool)
    first[episodes.offsets[:-1]] = True
    return Rows(rows.size, rows.columns, rows.labels, "above", first)


def first_steps_meet(where: Rule, data: Episodes, unfinished: np.ndarray | None = None) -> np.ndarray:
    """For each episode. An `unfinished` one goes on after its last step here."""
    layout, first = data.layout, data.offsets[:-1]
    states, ends = data.observations[first], (data.lengths == 1) & (unfinished is None or ~unfinished)
    time = next((states[:, i] for i, c in enumerate(layout.observations) if c.clock == "start"), None)
    flags = {"terminated": ends & data.terminated, "truncated": ends & ~data.terminated}
    return where.met(named_rows(layout, states, data.actions[first], data.rewards[first], time, **flags))


def with_own_times(episodes: Episodes) -> Episodes:
    """For transition level, where each row is an episode of its own, and so starts at its own time."""
    if (times := row_times(episodes)) is None:
        return episodes
    start = [column.clock for column in episodes.layout.observations].index("start")
    observations, following = episodes.observations.copy(), episodes.next_observations.copy()
    observations[:, start] = following[:, start] = times
    return replace(episodes, observations=observations, next_observations=following)


def row_times(episodes: Episodes) -> np.ndarray | None:
    """Each row's time, if the episodes have any. One that is on the declared grid is exactly on it."""
    clock = {column.clock: i for i, column in enumerate(episodes.layout.observations) if column.clock}
    if not clock:
        return None
    firsts = episodes.offsets[:-1]
    times = episodes.observations[:, clock["gap"]].astype(np.float64)
    times[firsts] = episodes.observations[firsts, clock["start"]]
    # One sum over all rows would pass each episode's rounding on to the next.
    for length in np.unique(episodes.lengths):
        rows = firsts[episodes.lengths == length, None] + np.arange(length)
        times[rows] = times[rows].cumsum(1)
    grid = episodes.layout.table and episodes.layout.table.time_grid
    return np.where(grid.allows(times), grid.snap(times), times) if grid else times
