"""Draws a full batch of transitions or episodes, in place of any that a declared rule made it give up."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from privorl.model.critic import Critic
from privorl.model.generator import Generator
from privorl.model.random import Random
from privorl.sampling.constraints import Constraints
from privorl.sampling.drawing import Draw, Starts, draw_starts, enough, join
from privorl.sampling.lanes import Lanes
from privorl.sampling.loop import Check, roll_out
from privorl.sampling.rewinding import Rewinding
from privorl.sampling.rule_check import RuleCheck
from privorl.sampling.source import ModelSource
from privorl.sampling.transitions import draw_transitions

# Episodes drawn side by side, and the cells that their buffers may hold.
LARGEST_BATCH, MOST_CELLS = 2560, 20_000_000
BATCH_ROWS, TRANSITIONS_A_CHUNK = 50_000, 65_536
# A rule cannot be met once this many episodes were given up, and this many more for each that kept it.
LOST_AT_FIRST, LOST_FOR_EACH = 150, 30


def chunk_size(model: Generator) -> int:
    """How many transitions or episodes to draw at once."""
    featurizer = model.featurizer
    if not featurizer.autoregressive:
        return TRANSITIONS_A_CHUNK
    width = featurizer.state.width + featurizer.action.width + featurizer.running_width + 3
    encoding, largest = featurizer.encoding, LARGEST_BATCH
    if encoding.memory is not None:
        # Most of a table's episodes may be short, and a batch lasts as long as its longest.
        largest = max(largest, round(BATCH_ROWS / encoding.mean_length))
    fitting = min(largest, MOST_CELLS // (width * len(encoding.lengths)))
    return max(1, min(fitting, 8 * LARGEST_BATCH // featurizer.config.horizon))


def parts(count: int, most: int) -> list[int]:
    """Nearly equal sizes of at most `most` that add up to `count`."""
    return [len(part) for part in np.array_split(np.arange(count), -(-count // most))]


class Sampler:
    def __init__(
        self, model: Generator, critic: Critic | None, random: Random, constraints: Constraints | None
    ) -> None:
        self.model, self.critic, self.random, self.constraints = model, critic, random, constraints
        self.starts: Starts = (
            constraints.starts if constraints else partial(draw_starts, model, random=random)
        )

    def checks(self, lanes: Lanes, **rewinding: Any) -> list[Check]:
        checks: list[Check] = [RuleCheck(self.constraints, lanes)] if self.constraints else []
        return [*checks, Rewinding(self.critic, lanes, self.random, **rewinding)] if self.critic else checks

    def complete(self, lanes: Lanes, until: int | None = None, **rewinding: Any) -> Draw:
        source = ModelSource(self.model, len(lanes), self.random, self.starts)
        return roll_out(lanes, source, self.checks(lanes, **rewinding), until).result()

    def draw(self, count: int) -> Draw:
        featurizer = self.model.featurizer
        if featurizer.autoregressive:
            return self.fill(lambda size: self.complete(Lanes(featurizer, size)), count, whole=True)
        arguments = (self.model, self.critic)
        return self.fill(
            lambda size: draw_transitions(*arguments, size, self.random, self.starts, self.constraints), count
        )

    def fill(self, draw: Callable[[int], Draw], count: int, whole: bool = False) -> Draw:
        """`draw` gives at most as many as it is asked for. They are `whole` episodes, or single steps."""
        draws, tried, rules = [draw(count)], count, self.constraints
        if rules is None or len(draws[0].episodes) == count:
            return draws[0]
        # An episode of one row is no sign that a rule on the previous row can be met.
        longer = whole and len(self.model.hazard_offsets) > 1 and any(r.uses_previous for r in rules.declared)
        while True:
            found = sum(len(part.episodes) for part in draws)
            kept = sum(int((part.episodes.lengths > longer).sum()) for part in draws)
            if tried - found > LOST_AT_FIRST + LOST_FOR_EACH * kept:
                raise rules.error()
            if found >= count and (kept or tried > 100 * LOST_AT_FIRST):
                return join(draws, count)
            size = enough(count - found, kept, tried, chunk_size(self.model))
            draws.append(draw(size))
            tried += size
