"""The critic keeps samples out of states where the model goes much more often than real episodes do."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from privorl.model.random import Random
from privorl.model.tables import Table


class Critic(Protocol):
    def ratio(self, states: Tensor) -> Tensor:
        """How often states like these occur in real data, over how often the model draws them."""

    def allows(self, states: Tensor, random: Random) -> Tensor:
        """Whether an episode may go on through each state."""


class TableCritic:
    """A state is kept with the least chance that any table gives it."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.objections = [(table, 1 - np.array(table.chances)) for table in tables if table.chances]
        self.fences = [(table.columns[0], *table.fence) for table in tables if table.fence]

    @classmethod
    def if_any(cls, tables: Sequence[Table]) -> "TableCritic | None":
        return cls(tables) if any(table.chances or table.fence for table in tables) else None

    def ratio(self, states: Tensor) -> Tensor:
        rows = states.cpu().numpy()
        objections = [table.read(objection, rows) for table, objection in self.objections]
        objections += [(rows[:, place] < low) | (rows[:, place] > high) for place, low, high in self.fences]
        worst = np.max([np.zeros(len(rows)), *objections], 0)
        return torch.from_numpy(1 - worst).to(states.device)

    def allows(self, states: Tensor, random: Random) -> Tensor:
        return random.uniform(len(states)) < self.ratio(states)
