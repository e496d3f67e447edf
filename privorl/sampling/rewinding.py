"""The check that keeps episodes out of states that the critic rules out."""

import torch
from torch import Tensor

from privorl.data.rows import CONTINUES, TERMINATES, TRUNCATES
from privorl.model.critic import Critic, TableCritic
from privorl.model.random import Random
from privorl.sampling.lanes import Lanes, Steps
from privorl.sampling.loop import Check

# A body with momentum is doomed some steps before it reaches a wall, so an episode goes back up to this far.
MOST_REWIND = 5
MOST_RESTARTS = 2
# Zero, but for rounding.
NO_CHANCE = 1e-12


class Rewinding(Check):
    """An episode is rewound while `effort` allows, then started afresh, and at last let through.

    At a state that the tables rule out it is truncated instead, or it would run away from there.
    """

    def __init__(
        self,
        critic: Critic,
        lanes: Lanes,
        random: Random,
        credit: int = 4 * MOST_REWIND,
        truncates: bool = False,
    ) -> None:
        """An episode may redraw as if it were `credit` steps longer. With `truncates`, it then just ends."""
        self.truncates = truncates
        self.critic, self.random, self.credit = critic, random, credit
        self.restarts = torch.zeros_like(lanes.time)
        # A prefix has to stay.
        self.most_restarts = MOST_RESTARTS if lanes.unstarted.all() else 0

    def refuses(self, starts: Tensor) -> Tensor:
        return ~self.critic.allows(starts, self.random)

    def __call__(self, lanes: Lanes, steps: Steps) -> Steps:
        batch, time = steps.lanes, lanes.time[steps.lanes]
        lanes.work[batch] += 1
        lanes.furthest[batch] = torch.maximum(lanes.furthest[batch], time + (steps.ends == CONTINUES))
        # The critic knows no state that follows a termination.
        objected = ~self.critic.allows(steps.after, self.random) & (steps.ends != TERMINATES)
        lanes.forced[time + 1, batch] = objected
        if not objected.any():
            return steps
        kept = ~objected
        kept[objected] = ~self._undo(lanes, batch[objected])
        forced = kept & objected & (steps.ends == CONTINUES)
        if isinstance(self.critic, TableCritic) and forced.any():
            kept[forced] = ~self._end(lanes, steps[forced])
        return steps[kept]

    def _end(self, lanes: Lanes, steps: Steps) -> Tensor:
        """Says which steps are drawn again as last steps, so that the other checks see the ending."""
        batch, time = steps.lanes, lanes.time[steps.lanes]
        # A real person may be where the tables saw nobody.
        free = (lanes.given[batch] == 0) & (time < lanes.limit[batch])
        ending = free & (self.critic.ratio(steps.after) < NO_CHANCE)
        lanes.limit[batch[ending]], lanes.cut[batch[ending]] = time[ending], True
        return ending

    def _undo(self, lanes: Lanes, batch: Tensor) -> Tensor:
        """Says which of these lanes it rewound or restarted."""
        allowance = lanes.featurizer.config.effort * (lanes.furthest + self.credit)
        rewound = lanes.work[batch] < allowance[batch] * (1 + self.restarts[batch])
        # One episode forced through a wall teaches a shortcut, so a stuck one spends what others have saved.
        affordable = lanes.work.sum() < allowance.sum()
        restarted = ~rewound & (self.restarts[batch] < self.most_restarts) & affordable
        back = (self.random.uniform(len(batch)) * (MOST_REWIND + 1)).long()
        lanes.rewind(batch, lanes.time[batch] - back * rewound)
        if self.truncates:
            # An episode keeps its first step in any case.
            stuck = ~rewound & (lanes.time[batch] > 0)
            lanes.ends[batch[stuck]] = TRUNCATES
            return rewound | stuck
        self.restarts[batch[restarted]] += 1
        lanes.unstarted[batch[restarted]] = True
        return rewound | restarted
