"""Draws transitions and episodes. All of this is post-processing."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from privorl.data.episodes import Episodes, concatenate
from privorl.models.block import CONTINUES, TERMINATES, draw
from privorl.models.discriminator import Critic
from privorl.models.encoding import UNKNOWN
from privorl.models.generator import Generator, Past
from privorl.models.random import Random

MOST_REWIND = 5
MOST_RESTARTS = 2
# Episodes drawn side by side, and the cells that their buffers may hold.
MOST_LANES, MOST_CELLS = 2560, 20_000_000
TRANSITIONS_A_CHUNK = 65_536
TRANSITION_LANES = 4096


@dataclass(frozen=True)
class Trained:
    model: Generator
    critic: Critic | None = None


@dataclass(frozen=True)
class Draw:
    episodes: Episodes
    # Steps that the critic did not pass, kept because the effort allowed was used up.
    forced: int = 0


def chunk_size(model: Generator) -> int:
    """How many transitions or episodes to draw at once."""
    vocabulary = model.vocabulary
    if not vocabulary.linked:
        return TRANSITIONS_A_CHUNK
    width = vocabulary.state.width + vocabulary.action.width + vocabulary.habit_width + 3
    lanes = min(MOST_LANES, MOST_CELLS // (width * len(vocabulary.encoding.lengths)))
    return max(1, min(lanes, 8 * MOST_LANES // vocabulary.config.horizon))


@torch.no_grad()
def sample(
    model: Generator, critic: Critic | None, count: int, random: Random, fit_lengths: bool = False
) -> Draw:
    """Exactly `count` transitions or episodes. `fit_lengths` also sets the model's hazard offsets."""
    if model.vocabulary.linked:
        return _Rollout(model, critic, count, random, fit_lengths).run()
    return _transitions(model, critic, count, random)


def unjudged(model: Generator, count: int, random: Random) -> Episodes:
    """Any number of samples with no critic. It fits the model's hazard offsets on the way."""
    sizes = [len(part) for part in np.array_split(np.arange(count), -(-count // chunk_size(model)))]
    return concatenate([sample(model, None, size, random, fit_lengths=True).episodes for size in sizes])


def _starts(model: Generator, count: int, random: Random) -> Tensor:
    vocabulary = model.vocabulary
    previous = torch.full((count, len(vocabulary.state.sizes)), UNKNOWN, device=vocabulary.device)
    values, classes = model.start.sample(previous[:, :0].float(), previous, random)
    return vocabulary.state.decode(values[:, 0], classes[:, 0])


def _decode_step(model: Generator, state: Tensor, values: Tensor, classes: Tensor) -> list[Tensor]:
    """The action, the reward and the next state."""
    codecs = model.vocabulary.step_codecs
    parts = zip(
        codecs,
        values.split([len(codec.drawn) for codec in codecs], -1),
        classes[:, 1:].split([len(codec.sizes) for codec in codecs], -1),
        strict=True,
    )
    return [codec.decode(v, c, state if codec.changing else None) for codec, v, c in parts]


def _episodes(model: Generator, steps: list[Tensor], lengths: Tensor, terminated: Tensor) -> Episodes:
    layout = model.vocabulary.encoding.layout
    # Tables hold dates and large whole numbers, which float32 would round.
    exact = layout.table or any(column.kind == "integer" for column in layout.columns)
    state, action, reward, after = (
        x.to(torch.float64 if exact else torch.float32).cpu().numpy() for x in steps
    )
    ended = terminated.cpu().numpy()
    return Episodes(
        layout, state, action, reward[:, 0], after, lengths.cpu().numpy(), ended, np.ones_like(ended)
    )


def _transitions(model: Generator, critic: Critic | None, count: int, random: Random) -> Draw:
    vocabulary = model.vocabulary
    parts, forced, missing = [], 0, count
    spare = (vocabulary.config.effort - 1) * max(count, 64)
    while missing:
        state = _starts(model, min(missing, TRANSITION_LANES), random)
        judge, tried = critic if spare > 0 else None, len(state)
        # Rejection sampling: a transition is kept with the chance of its less likely state.
        luck = random.uniform(tried)
        if judge:
            kept = luck < judge.ratio(state)
            state, luck = state[kept], luck[kept]
        if len(state):
            values, classes = model.draw_steps(state, None, random)
            terminated = classes[:, 0, 0] == TERMINATES
            part = [state, *_decode_step(model, state, values[:, 0], classes[:, 0]), terminated]
            if judge:
                # The critic has seen no state that follows a termination.
                kept = (luck < judge.ratio(part[3])) | terminated
                part = [x[kept] for x in part]
            elif critic:
                forced += len(state)
            parts.append(part)
            state = part[0]
        missing -= len(state)
        spare -= tried - len(state)
    *steps, terminated = (torch.cat(column) for column in zip(*parts, strict=True))
    return Draw(_episodes(model, steps, torch.ones(count, dtype=torch.long), terminated), forced)


class _Rollout:
    """Episodes side by side, each at its own time, since a rejected step rewinds only its own episode."""

    def __init__(
        self, model: Generator, critic: Critic | None, count: int, random: Random, fit: bool
    ) -> None:
        self.model, self.critic, self.random, self.fit = model, critic, random, fit
        vocabulary = self.vocabulary = model.vocabulary
        self.longest = len(vocabulary.encoding.lengths)
        state, past = vocabulary.blank(count)
        assert past is not None
        # Row t holds the state at time t, and the action, reward and habits that led to it.
        self.states, self.actions, self.rewards, self.habits = (
            x.new_zeros((self.longest + 1, *x.shape)) for x in (state, past.action, past.reward, past.habits)
        )
        self.time, self.furthest, self.work, self.restarts = (past.time.clone() for _ in range(4))
        self.ends = torch.full_like(self.time, CONTINUES)
        # Drawn once, so that a rejected last step is redrawn as a last step.
        self.luck = random.uniform(self.longest, count)
        self.hazards = _hazards(vocabulary.encoding.lengths).to(vocabulary.device)
        self.fixed = torch.tensor(
            [c.static for c in vocabulary.encoding.layout.actions], device=vocabulary.device
        ).bool()
        self.forced = 0

    def run(self) -> Draw:
        self._start(torch.arange(len(self.time), device=self.time.device))
        while len(lanes := (self.ends == CONTINUES).nonzero()[:, 0]):
            self._extend(lanes)
        taken = torch.arange(self.longest, device=self.time.device) < self.time[:, None]
        buffers = (self.states[:-1], self.actions[1:], self.rewards[1:], self.states[1:])
        steps = [buffer.transpose(0, 1)[taken] for buffer in buffers]
        return Draw(_episodes(self.model, steps, self.time, self.ends == TERMINATES), self.forced)

    def _start(self, lanes: Tensor) -> None:
        self.time[lanes] = 0
        for _ in range(round(3 * self.vocabulary.config.effort)):
            self.states[0, lanes] = _starts(self.model, len(lanes), self.random)
            lanes = lanes[~self.critic.allows(self.states[0, lanes])] if self.critic else lanes[:0]
            if not len(lanes):
                break
        self.forced += len(lanes)

    def _extend(self, lanes: Tensor) -> None:
        time = self.time[lanes]
        state = self.states[time, lanes]
        past = Past(time, self.actions[time, lanes], self.rewards[time, lanes], self.habits[time, lanes])
        going = torch.ones_like(lanes, dtype=torch.bool)

        def pick_end(step: int, logits: Tensor) -> Tensor:
            now = (time + step).clamp(max=self.longest - 1)
            if self.fit and going.any():
                self.model.hazard_offsets[now[0]] = _match(logits[going], self.hazards[now[0]])
            possible = self.hazards[now] > 0
            # A rewound episode gets no second chance to end, or the critic would shorten episodes.
            possible[:, 1:] &= (now >= self.furthest[lanes])[:, None]
            logits = (logits + self.model.hazard_offsets[now]).masked_fill(~possible, -torch.inf)
            ends = draw(logits, self.luck[now, lanes])
            going.logical_and_(ends == CONTINUES)
            return ends

        values, classes = self.model.draw_steps(state, past, self.random, pick_end)
        live = torch.arange(len(lanes), device=lanes.device)
        for step in range(values.shape[1]):
            live = live[self._take(lanes[live], values[live, step], classes[live, step])]
            if not len(live):
                break

    def _take(self, lanes: Tensor, values: Tensor, classes: Tensor) -> Tensor:
        """Records one step of each lane, and says which lanes may take the fragment's next one."""
        time = self.time[lanes]
        action, reward, after = _decode_step(self.model, self.states[time, lanes], values, classes)
        action = torch.where(self.fixed & (time[:, None] > 0), self.actions[time, lanes], action)
        self.states[time + 1, lanes], self.actions[time + 1, lanes], self.rewards[time + 1, lanes] = (
            after,
            action,
            reward,
        )
        if self.vocabulary.remembers:
            self.habits[time + 1, lanes] = self.habits[time, lanes] + self.vocabulary.habit(action, reward)

        ends = classes[:, 0]
        self.time[lanes], self.ends[lanes] = time + 1, ends
        going = ends == CONTINUES
        if self.critic:
            self.work[lanes] += 1
            self.furthest[lanes] = torch.maximum(self.furthest[lanes], time + going)
            objected = ~self.critic.allows(after) & (ends != TERMINATES)
            going[objected] &= ~self._undo(lanes[objected])
        return going

    def _undo(self, lanes: Tensor) -> Tensor:
        """Rewinds or restarts these lanes as far as the effort allows, and says which it did that to."""
        allowance = self.vocabulary.config.effort * (self.furthest + 4 * MOST_REWIND)
        rewound = self.work[lanes] < allowance[lanes] * (1 + self.restarts[lanes])
        # One episode forced through a wall teaches a shortcut, so a stuck one spends what others have saved.
        restarted = ~rewound & (self.restarts[lanes] < MOST_RESTARTS) & (self.work.sum() < allowance.sum())
        back = 1 + (self.random.uniform(len(lanes)) * (MOST_REWIND + 1)).long()
        self.time[lanes] = (self.time[lanes] - back * rewound).clamp(min=0)
        if restarted.any():
            self.restarts[lanes[restarted]] += 1
            self._start(lanes[restarted])
        undone = rewound | restarted
        self.ends[lanes[undone]] = CONTINUES
        self.forced += int((~undone).sum())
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
