"""The check that makes episodes keep the rules and the time grid."""

import numpy as np
import torch
from torch import Tensor

from privorl.data.rows import CONTINUES, TERMINATES
from privorl.rules.mend.draft import FIXED, Draft
from privorl.sampling.constraints import REDRAWS, Constraints
from privorl.sampling.hazards import hazards
from privorl.sampling.lanes import Lanes, Steps
from privorl.sampling.loop import Check

# How often an episode is rewound for a declared rule, before it is made to end instead.
MOST_FAILURES = 3


class RuleCheck(Check):
    """A step is drawn again, then repaired. Failing that, its episode is rewound, cut short or given up."""

    def __init__(self, constraints: Constraints, lanes: Lanes) -> None:
        self.constraints, self.form = constraints, constraints.form
        self.endings = hazards(lanes.featurizer.encoding.lengths).to(lanes.time.device) > 0
        # The table's time at each state.
        self.clock = lanes.states.new_zeros(lanes.states.shape[:2])
        if clock := constraints.clock:
            self.clock += lanes.states[0, :, clock.start] + lanes.states[:, :, clock.gap].cumsum(0)
        self.redraws, self.failures = torch.zeros_like(lanes.time), torch.zeros_like(lanes.time)
        # At each time, the steps that were drawn to continue, and those of them that passed the last time.
        self._continuing, self._passing = np.zeros((2, lanes.longest))

    @property
    def overruns(self) -> np.ndarray:
        return self._passing / (self._continuing + 1)

    def __call__(self, lanes: Lanes, steps: Steps) -> Steps:
        constraints, form, batch, time = self.constraints, self.form, steps.lanes, lanes.time[steps.lanes]
        first = batch[(time == 0) & (lanes.given[batch] == 0)]
        self.clock[0, first] = constraints.first_times(lanes.states[0, first])

        draft, needed = self._draft(lanes, steps), self._needed(lanes, batch)
        following = constraints.following(draft.rows, steps.after.cpu().numpy(), needed)
        patient = (self.redraws[batch] < REDRAWS).cpu().numpy()
        too_late = np.isinf(following[:, form.time])
        # A model that knows the time has decided to go on in spite of it, so only its gap is at fault.
        insists = (needed > 0) | lanes.featurizer.memory.of_table
        again = self._keep_time(lanes, batch, draft, too_late, patient & insists)
        verdict = constraints.step(draft, following, patient)

        again |= verdict.again
        failed = (verdict.failed | verdict.stuck) & ~again & constraints.strict
        self.redraws[batch] = (self.redraws[batch] + 1) * lanes.tensor(again)
        if failed.any():
            self._retreat(lanes, batch[failed], time[failed] + lanes.tensor(verdict.stuck[failed]))

        state, action, reward, _, ends = constraints.unpack(verdict.rows)
        after, _, _, later, _ = constraints.unpack(verdict.following)
        kept = lanes.tensor(~again & ~failed)
        lanes.states[time[kept], batch[kept]] = state[kept]
        self.clock[time[kept] + 1, batch[kept]] = later[kept]
        # The rest of a fragment follows from the values that were drawn, and not from the repaired ones.
        rows = steps.rows.masked_fill(lanes.tensor(verdict.repaired), -1)
        return Steps(batch, action, reward, after, ends, rows)[kept]

    def _draft(self, lanes: Lanes, steps: Steps) -> Draft:
        pack, batch, time = self.constraints.pack, steps.lanes, lanes.time[steps.lanes]
        rows = pack(lanes.state(batch), steps.action, steps.reward, self.clock[time, batch], steps.ends)
        done = (lanes.actions[time, batch], lanes.rewards[time, batch])
        before = pack(lanes.states[time - 1, batch], *done, self.clock[time - 1, batch], 0 * steps.ends)
        first = (time == 0).cpu().numpy()
        before[first] = np.nan
        endings = self.endings[time]
        endings[:, CONTINUES] &= time < lanes.limit[batch]
        # A real person's values are never changed.
        costs, given = self.constraints.row_costs(first), lanes.given[batch]
        costs[((given > 0) & (time == lanes.floor[batch])).cpu().numpy(), self.form.state] = FIXED
        costs[(time < given).cpu().numpy()] = FIXED
        return Draft(rows, before, costs, endings.cpu().numpy())

    def _needed(self, lanes: Lanes, batch: Tensor) -> np.ndarray:
        """The rows that have to follow the present one. An episode that was rewound should be no shorter."""
        time = lanes.time[batch]
        owed = torch.maximum(lanes.furthest[batch], lanes.given[batch]) - time
        return np.maximum(self.constraints.needed[time.cpu().numpy() + 1], owed.cpu().numpy())

    def _keep_time(
        self, lanes: Lanes, batch: Tensor, draft: Draft, too_late: np.ndarray, too_soon: np.ndarray
    ) -> np.ndarray:
        """Ends the episodes whose next time is past the last. Says which steps to draw again."""
        ending, ends = self.constraints.ending, draft.rows[:, self.form.end]
        time, fresh = lanes.time[batch].cpu().numpy(), (self.redraws[batch] == 0).cpu().numpy()
        over = too_late & (ends == CONTINUES)
        np.add.at(self._continuing, time, fresh & (ends == CONTINUES))
        np.add.at(self._passing, time, over & ~too_soon)
        draft.endings[too_late, CONTINUES] = False
        draft.endings[too_late, ending] = True
        ends[over] = ending
        if ending != TERMINATES:
            return over & too_soon
        # A termination shows in its own step, so that is drawn again as one.
        ended = batch[over & ~too_soon]
        lanes.limit[ended] = lanes.time[ended]
        return over

    def _retreat(self, lanes: Lanes, batch: Tensor, row: Tensor) -> None:
        """For episodes in which this row breaks a declared rule."""
        self.failures[batch] += 1
        failures = self.failures[batch]
        cut = (failures > MOST_FAILURES) & (row > 1)
        lanes.limit[batch[cut]] = row[cut] - 1
        lanes.rewind(batch, torch.where(cut, row - 1, row - 1 - failures))
        hopeless = (row <= lanes.floor[batch].clamp(min=1)) | (failures > 4 * MOST_FAILURES)
        lanes.give_up(batch[hopeless])
