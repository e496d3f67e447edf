"""A drawn row as one vector, for rules to read: the state, the action, the reward, the time and the end."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from privorl.data.layout import Layout
from privorl.data.rows import Rows, named_rows
from privorl.model.conditional import TERMINATES, TRUNCATES
from privorl.rules import Node


@dataclass(frozen=True)
class Draft:
    """Rows that may still change."""

    rows: np.ndarray
    # The row before each, which is all NaN for an episode's first.
    before: np.ndarray
    # What it costs to move each value by its column's usual change. An infinite cost fixes it.
    costs: np.ndarray
    # Whether each row may continue, terminate and be truncated.
    endings: np.ndarray

    def __getitem__(self, chosen: np.ndarray) -> "Draft":
        return Draft(self.rows[chosen], self.before[chosen], self.costs[chosen], self.endings[chosen])


class RowFormat:
    def __init__(self, layout: Layout) -> None:
        self.layout, states = layout, len(layout.observations)
        self.reward, self.time, self.end, self.width = range(len(layout.columns) - 1, len(layout.columns) + 3)
        self.state, self.action = slice(0, states), slice(states, self.reward)
        self.static = np.array([*(column.static for column in layout.columns), False, False])
        every = np.arange(self.width)[None]
        places = self._named(every, every[:, self.end], every[:, self.end]).columns
        self.places = {name: int(place[0]) for name, place in places.items()}
        self._read: dict[Node, list[int]] = {}

    def blank(self, count: int) -> np.ndarray:
        return np.full((count, self.width), np.nan)

    def pack(self, state: Tensor, action: Tensor, reward: Tensor, time: Tensor, end: Tensor) -> np.ndarray:
        return torch.column_stack([state, action, reward, time, end.double()]).cpu().numpy()

    def unpack(self, rows: np.ndarray, device: torch.device) -> list[Tensor]:
        x = torch.from_numpy(rows).to(device)
        parts = (self.state, self.action, slice(self.reward, self.time), self.time)
        return [*(x[:, part] for part in parts), x[:, self.end].nan_to_num().long()]

    def named(self, rows: np.ndarray, before: np.ndarray | None = None) -> Rows:
        ends = rows[:, self.end]
        terminated, truncated = (np.where(np.isnan(ends), np.nan, ends == e) for e in (TERMINATES, TRUNCATES))
        named = self._named(rows, terminated, truncated)
        if before is None:
            return named
        return Rows(
            named.size, named.columns, named.labels, self.named(before), np.isnan(before[:, self.end])
        )

    def _named(self, rows: np.ndarray, terminated: np.ndarray, truncated: np.ndarray) -> Rows:
        parts = (rows[:, part] for part in (self.state, self.action, self.reward, self.time))
        return named_rows(self.layout, *parts, terminated=terminated, truncated=truncated)

    def read_by(self, tree: Node) -> list[int]:
        """The places that an expression reads in its own row."""
        if tree not in self._read:
            self._read[tree] = sorted({self.places[str(n.value)] for n in present(tree) if n.op == "column"})
        return self._read[tree]


def present(tree: Node) -> Iterator[Node]:
    """The nodes that are not about the previous row."""
    if tree.op != "previous":
        yield tree
        for arg in tree.args:
            yield from present(arg)
