"""A model's rules and time grid, and how its tensors become rows that they can mend."""

import numpy as np
import torch
from torch import Tensor

from privorl.data.rows import clock_places
from privorl.model.encoding import Scale
from privorl.model.generator import Generator
from privorl.model.random import Random
from privorl.rules import parse_rule
from privorl.rules.mend.clock import Clock
from privorl.rules.mend.draft import Spread
from privorl.rules.mend.mender import Mender
from privorl.sampling.drawing import draw_starts
from privorl.sampling.hazards import ending_at_limit

# How often a start or a step may be drawn again before it is repaired.
REDRAWS = 3


class Constraints(Mender):
    """The mender of one model's rows. Only a `strict` one gives up a row that it cannot mend."""

    def __init__(self, model: Generator, random: Random, strict: bool = True, separate: bool = False) -> None:
        self.model, self.random, self.strict = model, random, strict
        encoding = model.featurizer.encoding
        layout, spreads, clock = encoding.layout, [_spread(scale) for scale in encoding.scales], None
        if clock_places(layout):
            clock = Clock(layout, spreads, encoding.times, encoding.ties, longest=len(encoding.lengths))
        super().__init__(
            layout,
            [parse_rule(text, layout) for text in encoding.rules],
            spreads,
            clock,
            lambda count: random.uniform(count).cpu().double().numpy(),
            episodic=model.featurizer.autoregressive,
            separate=separate,
            # Earlier models keep the samples that they gave.
            rewards_first=encoding.memory is not None,
        )
        self.ending = ending_at_limit(encoding.lengths)
        # For each number of rows, how many more an episode needs to reach a length at which it can end.
        lengths = np.flatnonzero(np.any(encoding.lengths, 1)) + 1
        counts = np.arange(len(encoding.lengths) + 2)
        self.needed = np.append(lengths, counts[-1])[np.searchsorted(lengths, counts)] - counts

    @classmethod
    def if_any(cls, model: Generator, random: Random, strict: bool) -> "Constraints | None":
        encoding = model.featurizer.encoding
        schema = encoding.layout.table
        wanted = encoding.rules or encoding.times or (schema and (schema.rules or schema.time_grid))
        return cls(model, random, strict) if wanted else None

    def starts(self, count: int) -> Tensor:
        """A start that still breaks a declared rule fails with its first step."""
        states, pending = np.empty((count, self.form.state.stop)), np.arange(count)
        rows_after = self.needed[1] if self.episodic else 0
        for redraws in range(REDRAWS, -1, -1):
            drawn = draw_starts(self.model, len(pending), self.random).cpu().numpy()
            states[pending], again = self.start(drawn, redraws > 0, rows_after)
            if not len(pending := pending[again]):
                break
        return torch.from_numpy(states).to(self.model.featurizer.device)

    def first_times(self, states: Tensor) -> Tensor:
        return states[:, self.clock.start] if self.clock else states.new_zeros(len(states))

    def pack(self, state: Tensor, action: Tensor, reward: Tensor, time: Tensor, end: Tensor) -> np.ndarray:
        return torch.column_stack([state, action, reward, time, end.double()]).cpu().numpy()

    def unpack(self, rows: np.ndarray) -> list[Tensor]:
        form, x = self.form, torch.from_numpy(rows).to(self.model.featurizer.device)
        parts = (form.state, form.action, slice(form.reward, form.time), form.time)
        return [*(x[:, part] for part in parts), x[:, form.end].nan_to_num().long()]


def _spread(scale: Scale) -> Spread:
    # The bounds of a column with few values are its common ones, and a found rule may need a rare one.
    room = 0 if scale.continuous or scale.knee else np.floor(scale.deviation)
    centre = np.sinh(scale.mean) * scale.knee if scale.knee else scale.mean
    return Spread(
        scale.low, scale.high, room, centre, scale.deviation, scale.deviation * scale.change, scale.knee
    )
