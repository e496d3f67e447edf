"""Draws episodes, a fragment at a time."""

import torch
from torch import Tensor

from privorl.models.conditional import CONTINUES, TERMINATES, draw
from privorl.models.discriminator import Discriminator
from privorl.models.drawing import Draw, as_episodes, decode_step, draw_starts
from privorl.models.generator import Generator, History
from privorl.models.random import Random

MOST_REWIND = 5
MOST_RESTARTS = 2
MOST_NUDGE = 8.0


class Rollout:
    """Episodes side by side, each at its own time, since a rejected step rewinds only its own episode."""

    def __init__(
        self, model: Generator, discriminator: Discriminator | None, count: int, random: Random, fit: bool
    ) -> None:
        self.model, self.discriminator, self.random, self.fit = model, discriminator, random, fit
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
        self.ends = torch.full_like(self.time, CONTINUES)
        # Drawn once, so that a rejected last step is redrawn as a last step.
        self.uniforms = random.uniform(self.longest, count)
        self.hazards = _hazards(featurizer.encoding.lengths).to(featurizer.device)
        self.decisiveness = 0.0
        self.fixed = torch.tensor(
            [c.static for c in featurizer.encoding.layout.actions], device=featurizer.device
        ).bool()
        # The states that are kept although the discriminator did not pass them.
        self.forced = torch.zeros(self.states.shape[:2], dtype=torch.bool, device=featurizer.device)

    def run(self) -> Draw:
        self._start(torch.arange(len(self.time), device=self.time.device))
        while len(batch := (self.ends == CONTINUES).nonzero()[:, 0]):
            self._extend(batch)
        taken = torch.arange(self.longest, device=self.time.device) < self.time[:, None]
        buffers = (self.states[:-1], self.actions[1:], self.rewards[1:], self.states[1:])
        steps = [buffer.transpose(0, 1)[taken] for buffer in buffers]
        # A step counts once, whether for its start or its outcome, and only if it stayed in its episode.
        self.forced[1] |= self.forced[0]
        forced = int(self.forced[1:].T[taken].sum())
        return Draw(as_episodes(self.model, steps, self.time, self.ends == TERMINATES), forced)

    def _start(self, batch: Tensor) -> None:
        self.time[batch], self.forced[0, batch] = 0, False
        for _ in range(round(3 * self.featurizer.config.effort)):
            self.states[0, batch] = draw_starts(self.model, len(batch), self.random)
            batch = (
                batch[~self.discriminator.allows(self.states[0, batch])] if self.discriminator else batch[:0]
            )
            if not len(batch):
                break
        self.forced[0, batch] = True

    def _extend(self, batch: Tensor) -> None:
        time = self.time[batch]
        state = self.states[time, batch]
        history = History(
            time, self.actions[time, batch], self.rewards[time, batch], self.running_sums[time, batch]
        )
        going = torch.ones_like(batch, dtype=torch.bool)

        def pick_end(step: int, logits: Tensor) -> Tensor:
            now = (time + step).clamp(max=self.longest - 1)
            if self.fit and going.any():
                self._fit_hazards(int(now[0]), logits[going])
            possible = self.hazards[now] > 0
            # A rewound episode gets no second chance to end, or the discriminator would shorten episodes.
            possible[:, 1:] &= (now >= self.furthest[batch])[:, None]
            logits = (logits + self.model.hazard_offsets[now]).masked_fill(~possible, -torch.inf)
            ends = draw(logits, self.uniforms[now, batch])
            going.logical_and_(ends == CONTINUES)
            return ends

        values, classes = self.model.draw_steps(state, history, self.random, pick_end)
        live = torch.arange(len(batch), device=batch.device)
        for step in range(values.shape[1]):
            live = live[self._take(batch[live], values[live, step], classes[live, step])]
            if not len(live):
                break

    def _fit_hazards(self, time: int, logits: Tensor) -> None:
        offsets = _match(logits, self.hazards[time])
        # The more the state decides whether an episode ends, the less may a noisy histogram overrule it.
        spread = (logits[:, TERMINATES] - logits[:, CONTINUES]).std(correction=0)
        self.decisiveness = max(self.decisiveness, float(spread))
        if self.hazards[time, CONTINUES] > 0:
            centre, room = float(offsets[CONTINUES]), MOST_NUDGE / (1 + self.decisiveness)
            offsets[TERMINATES].clamp_(centre - room, centre + room)
        self.model.hazard_offsets[time] = offsets

    def _take(self, batch: Tensor, values: Tensor, classes: Tensor) -> Tensor:
        """Records one step of each episode, and says which of them may take the fragment's next one."""
        time = self.time[batch]
        action, reward, after = decode_step(self.model, self.states[time, batch], values, classes)
        action = torch.where(self.fixed & (time[:, None] > 0), self.actions[time, batch], action)
        self.states[time + 1, batch], self.actions[time + 1, batch], self.rewards[time + 1, batch] = (
            after,
            action,
            reward,
        )
        if self.featurizer.remembers:
            self.running_sums[time + 1, batch] = self.running_sums[
                time, batch
            ] + self.featurizer.running_features(action, reward)

        ends = classes[:, 0]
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
        allowance = self.featurizer.config.effort * (self.furthest + 4 * MOST_REWIND)
        rewound = self.work[batch] < allowance[batch] * (1 + self.restarts[batch])
        # One episode forced through a wall teaches a shortcut, so a stuck one spends what others have saved.
        restarted = ~rewound & (self.restarts[batch] < MOST_RESTARTS) & (self.work.sum() < allowance.sum())
        back = 1 + (self.random.uniform(len(batch)) * (MOST_REWIND + 1)).long()
        self.time[batch] = (self.time[batch] - back * rewound).clamp(min=0)
        if restarted.any():
            self.restarts[batch[restarted]] += 1
            self._start(batch[restarted])
        undone = rewound | restarted
        self.ends[batch[undone]] = CONTINUES
        return undone


def _hazards(lengths: tuple[tuple[float, float], ...]) -> Tensor:
    """For each time, the chances that an episode still going continues, terminates and is truncated."""
    ending = torch.tensor(lengths, dtype=torch.float64)
    reaching = ending.sum(1).flip(0).cumsum(0).flip(0)
    continuing = torch.cat([reaching[1:], reaching.new_zeros(1)])
    return (torch.cat([continuing[:, None], ending], 1) / reaching[:, None]).float()


def _match(logits: Tensor, target: Tensor) -> Tensor:
    """Offsets under which the rows' mean probabilities are the target's, by proportional fitting."""
    offsets = torch.zeros_like(target)
    possible = target > 0
    if possible.sum() > 1:
        logits, wanted, found = logits[:, possible], target[possible], offsets[possible]
        for _ in range(40):
            correction = (wanted / (logits + found).softmax(-1).mean(0).clamp(min=1e-20)).log()
            found += correction
            if correction.abs().max() < 0.01:
                break
        offsets[possible] = found
    return offsets
