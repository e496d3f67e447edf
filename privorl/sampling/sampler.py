"""Draws a full batch of transitions or episodes, in place of any that a declared rule made it give up."""

from collections.abc import Callable
from functools import partial

from privorl.model.discriminator import Discriminator
from privorl.model.generator import Generator
from privorl.model.random import Random
from privorl.sampling.constrained import ConstrainedRollout
from privorl.sampling.constraints import Constraints
from privorl.sampling.drawing import Draw, Starts, draw_starts, enough, join
from privorl.sampling.hazards import HazardFit
from privorl.sampling.trajectories import Rollout
from privorl.sampling.transitions import draw_transitions

# Episodes drawn side by side, and the cells that their buffers may hold.
LARGEST_BATCH, MOST_CELLS = 2560, 20_000_000
TRANSITIONS_A_CHUNK = 65_536
# A rule cannot be met once this many episodes were given up, and this many more for each that kept it.
LOST_AT_FIRST, LOST_FOR_EACH = 150, 30
# Episodes that show how often the last time ends one.
PROBE = 1024


def chunk_size(model: Generator) -> int:
    """How many transitions or episodes to draw at once."""
    featurizer = model.featurizer
    if not featurizer.autoregressive:
        return TRANSITIONS_A_CHUNK
    width = featurizer.state.width + featurizer.action.width + featurizer.running_width + 3
    fitting = min(LARGEST_BATCH, MOST_CELLS // (width * len(featurizer.encoding.lengths)))
    return max(1, min(fitting, 8 * LARGEST_BATCH // featurizer.config.horizon))


class Sampler:
    def __init__(
        self,
        model: Generator,
        discriminator: Discriminator | None,
        random: Random,
        constraints: Constraints | None,
    ) -> None:
        self.model, self.discriminator, self.random, self.constraints = (
            model,
            discriminator,
            random,
            constraints,
        )
        self.starts: Starts = (
            constraints.starts if constraints else partial(draw_starts, model, random=random)
        )

    def draw(self, count: int) -> Draw:
        if self.model.featurizer.autoregressive:
            return self.fill(lambda size: self.rollout(size).run(), count, whole=True)
        arguments = (self.model, self.discriminator)
        return self.fill(
            lambda size: draw_transitions(*arguments, size, self.random, self.starts, self.constraints), count
        )

    def fit(self, count: int) -> Draw:
        """Episodes, for which it sets the model's hazard offsets."""
        fit, constraints = HazardFit(self.model), self.constraints
        if constraints and constraints.clock and constraints.clock.ends:
            probe = self.constrained(min(count, PROBE))
            probe.run(HazardFit(self.model))
            fit.leave_room(constraints.ending, probe.overruns)
        return self.rollout(count).run(fit)

    def rollout(self, count: int) -> Rollout:
        if self.constraints:
            return self.constrained(count)
        return Rollout(self.model, self.discriminator, count, self.random, self.starts)

    def constrained(self, count: int) -> ConstrainedRollout:
        assert self.constraints is not None
        return ConstrainedRollout(self.constraints, self.discriminator, count, self.starts)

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
