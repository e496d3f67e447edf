"""Draws episodes that keep the rules and the time grid."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from privorl.data.episodes import Episodes
from privorl.model.conditional import CONTINUES, TERMINATES, TRUNCATES
from privorl.model.discriminator import Discriminator
from privorl.sampling.constraints import REDRAWS, Constraints
from privorl.sampling.drawing import Draw, Starts
from privorl.sampling.rows import Draft
from privorl.sampling.trajectories import Rollout

# How often an episode is rewound for a declared rule, before it is made to end instead.
MOST_FAILURES = 3


class ConstrainedRollout(Rollout):
    """A step is drawn again, then repaired. Failing that, its episode is rewound, cut short or given up."""

    def __init__(
        self, constraints: Constraints, discriminator: Discriminator | None, count: int, starts: Starts
    ) -> None:
        super().__init__(constraints.model, discriminator, count, constraints.random, starts)
        self.constraints = constraints
        # The table's time at each state.
        self.clock = self.states.new_zeros(self.states.shape[:2])
        self.redraws, self.failures = torch.zeros_like(self.time), torch.zeros_like(self.time)
        # The step at which an episode has to end.
        self.limit = torch.full_like(self.time, self.longest)
        # At each time, the steps that were drawn to continue, and those of them that passed the last time.
        self._continuing, self._passing = np.zeros((2, self.longest))

    def begin(self) -> Draw:
        """First steps alone. Most may be rejected, so little is spent on any."""
        self.head_start = 2
        self._start(torch.arange(len(self.time), device=self.time.device))
        self._advance(1)
        return replace(self._result(), unfinished=(self.ends == CONTINUES)[self.time > 0].cpu().numpy())

    def resume(self, data: Episodes, unfinished: np.ndarray) -> Draw:
        """Goes on from these episodes, which stay as they are."""
        lanes = np.repeat(np.arange(len(data)), data.lengths)
        time = np.arange(data.steps) - data.offsets[lanes]
        arrays = (data.observations, data.actions, data.rewards[:, None], data.next_observations)
        state, action, reward, after = (self._tensor(x.astype(np.float64)) for x in arrays)
        self.states[time + 1, lanes] = after
        self.states[time, lanes], self.actions[time + 1, lanes], self.rewards[time + 1, lanes] = (
            state,
            action,
            reward,
        )
        if self.featurizer.remembers:
            self.running_sums[time + 1, lanes] = self.featurizer.running_features(action, reward)
            self.running_sums.cumsum_(0)
        if clock := self.constraints.clock:
            self.clock = self.states[0, :, clock.start] + self.states[:, :, clock.gap].cumsum(0)
        self.floor = self._tensor(data.lengths - ~data.has_final)
        self.time, self.furthest, self.most_restarts = self.floor.clone(), self.floor.clone(), 0
        ends = np.where(unfinished, CONTINUES, np.where(data.terminated, TERMINATES, TRUNCATES))
        self.ends = self._tensor(ends)
        self._advance(self.longest)
        return self._result()

    @property
    def overruns(self) -> Tensor:
        return self._tensor(self._passing / (self._continuing + 1)).float()

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.time.device)

    def _start(self, batch: Tensor) -> None:
        super()._start(batch)
        self.clock[0, batch] = self.constraints.first_times(self.states[0, batch])
        self.limit[batch] = self.longest

    def _end(self, batch: Tensor, time: Tensor, drawn: Tensor) -> Tensor:
        return drawn.masked_fill((time >= self.limit[batch]) & (drawn == CONTINUES), self.constraints.ending)

    def _draft(self, batch: Tensor, action: Tensor, reward: Tensor, ends: Tensor) -> Draft:
        form, time = self.constraints.form, self.time[batch]
        rows = form.pack(self.states[time, batch], action, reward, self.clock[time, batch], ends)
        done = (self.actions[time, batch], self.rewards[time, batch])
        before = form.pack(self.states[time - 1, batch], *done, self.clock[time - 1, batch], 0 * ends)
        first = (time == 0).cpu().numpy()
        before[first] = np.nan
        endings = self.hazards[time] > 0
        endings[:, CONTINUES] &= time < self.limit[batch]
        return Draft(rows, before, self.constraints.row_costs(first), endings.cpu().numpy())

    def _take(self, batch: Tensor, values: Tensor, classes: Tensor) -> Tensor:
        constraints, form, time = self.constraints, self.constraints.form, self.time[batch]
        action, reward, after, ends = self._decode(batch, values, classes)
        draft, needed = self._draft(batch, action, reward, ends), self._needed(batch)
        following = constraints.following(draft.rows, after.cpu().numpy(), needed)
        patient = (self.redraws[batch] < REDRAWS).cpu().numpy()
        again = self._keep_time(batch, draft, np.isinf(following[:, form.time]), patient & (needed > 0))
        verdict = constraints.step(draft, following, patient)

        again |= verdict.again
        failed = (verdict.failed | verdict.stuck) & ~again & constraints.strict
        self.redraws[batch] = (self.redraws[batch] + 1) * self._tensor(again)
        if failed.any():
            self._retreat(batch[failed], time[failed] + self._tensor(verdict.stuck[failed]))
        going = self._tensor(~again & ~failed)
        batch, time = batch[going], time[going]
        state, action, reward, _, ends = (x[going] for x in form.unpack(verdict.rows, time.device))
        after, _, _, later, _ = (x[going] for x in form.unpack(verdict.following, time.device))
        self.states[time, batch], self.clock[time + 1, batch] = state, later
        going[going.clone()] = self._record(batch, action, reward, after, ends)
        # The rest of a fragment follows from the values that were drawn, and not from the repaired ones.
        return going & ~self._tensor(verdict.repaired)

    def _needed(self, batch: Tensor) -> np.ndarray:
        """The rows that have to follow the present one. An episode that was rewound should be no shorter."""
        time, furthest = self.time[batch].cpu().numpy(), self.furthest[batch].cpu().numpy()
        return np.maximum(self.constraints.needed[time + 1], furthest - time)

    def _keep_time(self, batch: Tensor, draft: Draft, passed: np.ndarray, too_soon: np.ndarray) -> np.ndarray:
        """Ends the episodes whose next time is past the last. Says which steps to draw again."""
        ends, time = draft.rows[:, self.constraints.form.end], self.time[batch].cpu().numpy()
        over, fresh = passed & (ends == CONTINUES), (self.redraws[batch] == 0).cpu().numpy()
        np.add.at(self._continuing, time, fresh & (ends == CONTINUES))
        np.add.at(self._passing, time, fresh & over)
        draft.endings[passed, CONTINUES] = False
        draft.endings[passed, self.constraints.ending] = True
        ends[over] = self.constraints.ending
        if self.constraints.ending != TERMINATES:
            return over & too_soon
        # A termination shows in its own step, so that is drawn again as one.
        self.limit[batch[over & ~too_soon]] = self.time[batch[over & ~too_soon]]
        return over

    def _retreat(self, batch: Tensor, row: Tensor) -> None:
        """For episodes in which this row breaks a declared rule."""
        self.failures[batch] += 1
        cut = (self.failures[batch] > MOST_FAILURES) & (row > 1)
        self.limit[batch[cut]] = row[cut] - 1
        back = torch.where(cut, row - 1, row - 1 - self.failures[batch])
        self.time[batch] = back.clamp(min=self.floor[batch])
        self._give_up(
            batch[(row <= self.floor[batch].clamp(min=1)) | (self.failures[batch] > 4 * MOST_FAILURES)]
        )

    def _give_up(self, batch: Tensor) -> None:
        self.time[batch], self.ends[batch] = 0, TRUNCATES
