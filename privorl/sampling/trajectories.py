"""Draws episodes, a fragment at a time."""

import torch
from torch import Tensor

from privorl.model.conditional import CONTINUES, TERMINATES, draw
from privorl.model.discriminator import Discriminator
from privorl.model.generator import Generator, History
from privorl.model.random import Random
from privorl.sampling.drawing import Draw, Starts, as_episodes, decode_step
from privorl.sampling.hazards import HazardFit, hazards

MOST_REWIND = 5
MOST_RESTARTS = 2


class Rollout:
    """Episodes side by side, each at its own time, since a rejected step rewinds only its own episode."""

    def __init__(
        self,
        model: Generator,
        discriminator: Discriminator | None,
        count: int,
        random: Random,
        starts: Starts,
    ) -> None:
        self.model, self.discriminator, self.random = model, discriminator, random
        self.starts = starts
        featurizer = self.featurizer = model.featurizer
        self.longest = len(featurizer.encoding.lengths)
        state, history = featurizer.blank(count)
        assert history is not None
        # Row t holds the state at time t, and the action, reward and running sums that led to it.
        self.states, self.actions, self.rewards, self.running_sums = (
            x.new_zeros((self.longest + 1, *x.shape))
            for x in (state, history.action, history.reward, history.running_sums)
        )
        self.time, self.furthest, self.work, self.restarts = (history.time.clone() for _ in range(4))
        # No episode is rewound beyond this.
        self.floor = torch.zeros_like(self.time)
        # An episode may redraw as if it were this many steps longer, and restart this often.
        self.head_start, self.most_restarts = 4 * MOST_REWIND, MOST_RESTARTS
        self.ends = torch.full_like(self.time, CONTINUES)
        # Drawn once, so that a rejected last step is redrawn as a last step.
        self.uniforms = random.uniform(self.longest, count)
        self.hazards = hazards(featurizer.encoding.lengths).to(featurizer.device)
        self.fixed = torch.tensor(
            [c.static for c in featurizer.encoding.layout.actions], device=featurizer.device
        ).bool()
        # The states that are kept although the discriminator did not pass them.
        self.forced = torch.zeros(self.states.shape[:2], dtype=torch.bool, device=featurizer.device)

    def run(self, fit: HazardFit | None = None) -> Draw:
        self._start(torch.arange(len(self.time), device=self.time.device))
        if fit is None:
            self._advance(self.longest)
        # Hazards are fitted to all the episodes at one time, so those that fell behind catch up first.
        for first in range(0, self.longest if fit else 0, horizon := self.featurizer.config.horizon):
            self._advance(first + horizon, fit)
        return self._result()

    def _advance(self, until: int, fit: HazardFit | None = None) -> None:
        while len(batch := ((self.ends == CONTINUES) & (self.time < until)).nonzero()[:, 0]):
            self._extend(batch, until, fit)
            fit = None

    def _result(self) -> Draw:
        taken = torch.arange(self.longest, device=self.time.device) < self.time[:, None]
        buffers = (self.states[:-1], self.actions[1:], self.rewards[1:], self.states[1:])
        steps = [buffer.transpose(0, 1)[taken] for buffer in buffers]
        # A step counts once, whether for its start or its outcome, and only if it stayed in its episode.
        self.forced[1] |= self.forced[0]
        forced = int(self.forced[1:].T[taken].sum())
        kept = self.time > 0
        data = as_episodes(self.model, steps, self.time[kept], self.ends[kept] == TERMINATES)
        return Draw(data, forced, int(self.work.sum()))

    def _start(self, batch: Tensor) -> None:
        self.time[batch], self.forced[0, batch] = 0, False
        for _ in range(round(3 * self.featurizer.config.effort)):
            self.states[0, batch] = self.starts(len(batch))
            batch = (
                batch[~self.discriminator.allows(self.states[0, batch])] if self.discriminator else batch[:0]
            )
            if not len(batch):
                break
        self.forced[0, batch] = True

    def _link(self, batch: Tensor) -> tuple[Tensor, History]:
        time = self.time[batch]
        buffers = (self.actions, self.rewards, self.running_sums)
        return self.states[time, batch], History(time, *(buffer[time, batch] for buffer in buffers))

    def _extend(self, batch: Tensor, until: int, fit: HazardFit | None) -> None:
        time = self.time[batch]
        going = torch.ones_like(batch, dtype=torch.bool)

        def pick_end(step: int, logits: Tensor) -> Tensor:
            now = (time + step).clamp(max=self.longest - 1)
            if fit and going.any():
                fit(int(now[0]), logits[going])
            possible = self.hazards[now] > 0
            # A rewound episode gets no second chance to end, or the discriminator would shorten episodes.
            possible[:, 1:] &= (now >= self.furthest[batch])[:, None]
            logits = (logits + self.model.hazard_offsets[now]).masked_fill(~possible, -torch.inf)
            ends = self._end(batch, now, draw(logits, self.uniforms[now, batch]))
            going.logical_and_(ends == CONTINUES)
            return ends

        values, classes = self.model.draw_steps(*self._link(batch), self.random, pick_end)
        live = torch.arange(len(batch), device=batch.device)
        for step in range(values.shape[1]):
            live = live[self._take(batch[live], values[live, step], classes[live, step])]
            if not len(live := live[self.time[batch[live]] < until]):
                break

    def _end(self, batch: Tensor, time: Tensor, drawn: Tensor) -> Tensor:
        return drawn

    def _decode(self, batch: Tensor, values: Tensor, classes: Tensor) -> list[Tensor]:
        """The action, the reward, the next state and the end."""
        time = self.time[batch]
        action, reward, after = decode_step(self.model, self.states[time, batch], values, classes)
        action = torch.where(self.fixed & (time[:, None] > 0), self.actions[time, batch], action)
        return [action, reward, after, classes[:, 0]]

    def _take(self, batch: Tensor, values: Tensor, classes: Tensor) -> Tensor:
        """Records one step of each episode, and says which of them may take the fragment's next one."""
        return self._record(batch, *self._decode(batch, values, classes))

    def _record(self, batch: Tensor, action: Tensor, reward: Tensor, after: Tensor, ends: Tensor) -> Tensor:
        time = self.time[batch]
        self.states[time + 1, batch], self.actions[time + 1, batch], self.rewards[time + 1, batch] = (
            after,
            action,
            reward,
        )
        if self.featurizer.remembers:
            self.running_sums[time + 1, batch] = self.running_sums[
                time, batch
            ] + self.featurizer.running_features(action, reward)

        self.time[batch], self.ends[batch] = time + 1, ends
        going = ends == CONTINUES
        if self.discriminator:
            self.work[batch] += 1
            self.furthest[batch] = torch.maximum(self.furthest[batch], time + going)
            objected = ~self.discriminator.allows(after) & (ends != TERMINATES)
            self.forced[time + 1, batch] = objected
            going[objected] &= ~self._undo(batch[objected])
        return going

    def _undo(self, batch: Tensor) -> Tensor:
        """Rewinds or restarts these episodes as far as the effort allows, and says which it did that to."""
        allowance = self.featurizer.config.effort * (self.furthest + self.head_start)
        rewound = self.work[batch] < allowance[batch] * (1 + self.restarts[batch])
        # One episode forced through a wall teaches a shortcut, so a stuck one spends what others have saved.
        restarted = (
            ~rewound & (self.restarts[batch] < self.most_restarts) & (self.work.sum() < allowance.sum())
        )
        back = 1 + (self.random.uniform(len(batch)) * (MOST_REWIND + 1)).long()
        self.time[batch] = (self.time[batch] - back * rewound).clamp(min=self.floor[batch])
        if restarted.any():
            self.restarts[batch[restarted]] += 1
            self._start(batch[restarted])
        undone = rewound | restarted
        self.ends[batch[undone]] = CONTINUES
        return undone
