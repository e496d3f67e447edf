"""Episodes that are drawn side by side. Each has a lane, and its own time, since a check may rewind it."""

from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from privorl.data.episodes import Episodes
from privorl.data.rows import CONTINUES, TERMINATES, TRUNCATES
from privorl.model.generator import Featurizer
from privorl.model.memory import History
from privorl.sampling.drawing import Draw, as_episodes


@dataclass(frozen=True)
class Steps:
    """One proposed step for each of some lanes."""

    lanes: Tensor
    action: Tensor
    reward: Tensor
    after: Tensor
    ends: Tensor
    # Each lane's row in the fragment that was proposed, or -1 once the rest of that fragment is void.
    rows: Tensor

    def __getitem__(self, chosen: Tensor) -> "Steps":
        return Steps(*(getattr(self, field.name)[chosen] for field in fields(self)))


class Lanes:
    def __init__(self, featurizer: Featurizer, count: int) -> None:
        self.featurizer, self.longest = featurizer, len(featurizer.encoding.lengths)
        state, history = featurizer.blank(count)
        assert history is not None
        # Row t holds the state at time t, and the action, reward and memory's sums that led to it.
        self.states, self.actions, self.rewards, self.sums = (
            x.new_zeros((self.longest + 1, *x.shape))
            for x in (state, history.action, history.reward, history.means.double())
        )
        self.time = history.time.clone()
        self.ends = torch.full_like(self.time, CONTINUES)
        self.unstarted = torch.ones_like(self.time, dtype=torch.bool)
        # No lane is rewound to before its floor. Its first `given` actions and rewards are a real person's.
        self.floor, self.given = torch.zeros_like(self.time), torch.zeros_like(self.time)
        # A lane that was rewound may not end before it is back at its furthest, and must end at its limit.
        self.furthest, self.limit = torch.zeros_like(self.time), torch.full_like(self.time, self.longest)
        # Lanes that the critic cut short. They are truncated, since a termination could earn a goal's reward.
        self.cut = torch.zeros_like(self.unstarted)
        # The states that were kept although a check objected, and the steps that each lane has tried.
        self.forced = torch.zeros(self.states.shape[:2], dtype=torch.bool, device=featurizer.device)
        self.work = torch.zeros_like(self.time)

    @classmethod
    def after(cls, featurizer: Featurizer, prefix: Episodes, unfinished: np.ndarray) -> "Lanes":
        """Lanes that go on from these episodes. A last step whose outcome is unknown is taken again."""
        self = cls(featurizer, len(prefix))
        lanes = np.repeat(np.arange(len(prefix)), prefix.lengths)
        time = np.arange(prefix.steps) - prefix.offsets[lanes]
        arrays = (prefix.observations, prefix.actions, prefix.rewards[:, None], prefix.next_observations)
        state, action, reward, after = (self.tensor(x.astype(np.float64)) for x in arrays)
        self.states[time + 1, lanes] = after
        self.states[time, lanes] = state
        self.actions[time + 1, lanes], self.rewards[time + 1, lanes] = action, reward
        if featurizer.remembers:
            self.sums[time + 1, lanes] = self.tensor(featurizer.memory.sums(prefix))
        self.floor = self.tensor(prefix.lengths - ~prefix.has_final)
        self.time, self.furthest = self.floor.clone(), self.floor.clone()
        endings = np.where(prefix.terminated, TERMINATES, TRUNCATES)
        self.ends = self.tensor(np.where(unfinished, CONTINUES, endings))
        self.unstarted[:] = False
        return self

    def __len__(self) -> int:
        return len(self.time)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.time.device)

    def state(self, batch: Tensor) -> Tensor:
        return self.states[self.time[batch], batch]

    def history(self, batch: Tensor) -> History:
        time = self.time[batch]
        action, reward, sums = (x[time, batch] for x in (self.actions, self.rewards, self.sums))
        means = self.featurizer.memory.means(sums, time) if self.featurizer.remembers else sums
        return History(time, action, reward, means)

    def record(self, steps: Steps) -> None:
        batch, time = steps.lanes, self.time[steps.lanes]
        self.states[time + 1, batch] = steps.after
        self.actions[time + 1, batch], self.rewards[time + 1, batch] = steps.action, steps.reward
        if self.featurizer.remembers:
            step = self.state(batch), steps.action, steps.reward, self.history(batch)
            self.sums[time + 1, batch] = self.featurizer.memory.after(self.sums[time, batch], *step)
        self.time[batch], self.ends[batch] = time + 1, steps.ends

    def rewind(self, batch: Tensor, time: Tensor) -> None:
        self.time[batch] = time.clamp(min=self.floor[batch])

    def give_up(self, batch: Tensor) -> None:
        """All that was drawn in these lanes is dropped."""
        self.time[batch], self.ends[batch] = self.given[batch], TRUNCATES

    def result(self) -> Draw:
        taken = torch.arange(self.longest, device=self.time.device) < self.time[:, None]
        buffers = (self.states[:-1], self.actions[1:], self.rewards[1:], self.states[1:])
        steps = [buffer.transpose(0, 1)[taken] for buffer in buffers]
        # A step counts once, whether its start or its outcome was forced.
        forced = self.forced[1:].clone()
        forced[0] |= self.forced[0]
        kept = self.time > 0
        layout, ends = self.featurizer.encoding.layout, self.ends[kept]
        data = as_episodes(layout, steps, self.time[kept], ends == TERMINATES)
        unfinished = (ends == CONTINUES).cpu().numpy()
        return Draw(data, int(forced.T[taken].sum()), int(self.work.sum()), unfinished)
