"""A parsed rule, and where it holds."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.rows import Rows, named_rows
from privorl.rules.evaluation import evaluate, falsified
from privorl.rules.syntax import Node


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


def first_steps_meet(where: Rule, data: Episodes, unfinished: np.ndarray | None = None) -> np.ndarray:
    """For each episode. An `unfinished` one goes on after its last step here."""
    layout, first = data.layout, data.offsets[:-1]
    states, ends = data.observations[first], (data.lengths == 1) & (unfinished is None or ~unfinished)
    time = next((states[:, i] for i, c in enumerate(layout.observations) if c.clock == "start"), None)
    flags = {"terminated": ends & data.terminated, "truncated": ends & ~data.terminated}
    return where.met(named_rows(layout, states, data.actions[first], data.rewards[first], time, **flags))
