"""Draws the episodes whose first step meets a rule, by rejection before the rest is rolled out."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from privorl.errors import InputError
from privorl.model.critic import Critic
from privorl.rules import Node, Rule, first_steps_meet, quote
from privorl.sampling.constraints import Constraints
from privorl.sampling.drawing import Draw, enough, join
from privorl.sampling.lanes import Lanes
from privorl.sampling.sampler import Sampler, chunk_size

# The least share of the model's draws that a rule must keep: for a few episodes, and for a full batch.
RAREST, RAREST_FOR_MANY, MOST_DRAWS = 1e-4, 1e-3, 1_000_000
# Where none of n draws met a rule, its share is below 3 / n with 95% confidence.
BENEFIT_OF_DOUBT = 3
LARGEST_BATCH, FIRST_BATCH = 16_384, 256


class Subgroup(Sampler):
    def __init__(self, constraints: Constraints, critic: Critic | None, where: Rule) -> None:
        super().__init__(constraints.model, critic, constraints.random, constraints)
        self.where, self.form, self.any_starts = where, constraints.form, self.starts
        self.first_times = constraints.first_times
        # A start that fails while the action is unknown fails with any, unless the rule asks what is missing.
        if all(self._about_starts(node) for node in where.tree.walk() if node.op == "missing"):
            self.starts = self._starts
        self.rarest = RAREST
        self.spare = self.model.featurizer.blank(0)[0]
        self.starts_drawn = self.starts_met = self.steps_drawn = self.steps_met = 0

    def draw(self, count: int) -> Draw:
        self.rarest = min(max(RAREST, count / MOST_DRAWS), RAREST_FOR_MANY)
        if not self.model.featurizer.autoregressive:
            return self._first_steps(count)

        def episodes(size: int) -> Draw:
            begun = self._first_steps(size)
            assert begun.unfinished is not None
            result = self.complete(Lanes.after(self.model.featurizer, begun.episodes, begun.unfinished))
            return replace(result, forced=result.forced + begun.forced)

        return self.fill(episodes, count, whole=True)

    def _about_starts(self, tree: Node) -> bool:
        return all(
            place < self.form.state.stop or place == self.form.time for place in self.form.read_by(tree)
        )

    def _starts(self, count: int) -> Tensor:
        while len(self.spare) < count:
            size = enough(count - len(self.spare), self.starts_met, self.starts_drawn, LARGEST_BATCH)
            states = self.any_starts(max(size, FIRST_BATCH))
            rows = self.form.blank(len(states))
            rows[:, self.form.state] = states.cpu().numpy()
            rows[:, self.form.time] = self.first_times(states).cpu().numpy()
            truth = self.where.evaluate(self.form.named(rows))
            possible = truth == 1 if self._about_starts(self.where.tree) else truth != 0
            self.spare = torch.cat([self.spare, states[possible]])
            self.starts_drawn += len(states)
            self.starts_met += int(possible.sum())
            self._check_share()
        states, self.spare = self.spare[:count], self.spare[count:]
        return states

    def _begin(self, count: int) -> Draw:
        # Most first steps may miss the subgroup, so little is spent on redrawing any.
        return self.complete(Lanes(self.model.featurizer, count), until=1, credit=2)

    def _first_steps(self, count: int) -> Draw:
        draws: list[Draw] = []
        while (missing := count - sum(len(draw.episodes) for draw in draws)) > 0:
            most = min(chunk_size(self.model), FIRST_BATCH + 4 * self.steps_drawn)
            size = enough(missing, self.steps_met, self.steps_drawn, most)
            if self.model.featurizer.autoregressive:
                drawn = self.fill(self._begin, size)
            else:
                drawn = super().draw(size)
            met = first_steps_meet(self.where, drawn.episodes, drawn.unfinished)
            draws.append(drawn.select(np.flatnonzero(met)))
            self.steps_drawn, self.steps_met = self.steps_drawn + size, self.steps_met + int(met.sum())
            self._check_share()
        return join(draws, count)

    def _check_share(self) -> None:
        counts = (self.starts_met, self.starts_drawn), (self.steps_met, self.steps_drawn)
        if np.prod([min(1, (met + BENEFIT_OF_DOUBT) / max(drawn, 1)) for met, drawn in counts]) < self.rarest:
            what = "first steps" if self.model.featurizer.autoregressive else "transitions"
            raise InputError(
                f"--where {quote(self.where.text)}: fewer than 1 in {1 / self.rarest:,.0f} of the model's "
                f"{what} meet it. Widen the rule. For a measured value, give a range and not ==."
            )
