"""Draws transitions and episodes. All of this is post-processing."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from privorl.data.episodes import Episodes, concatenate
from privorl.models.conditional import CONTINUES, TERMINATES, draw
from privorl.models.discriminator import Discriminator
from privorl.models.encoding import UNKNOWN, Encoding
from privorl.models.generator import Generator, History
from privorl.models.random import Random
from privorl.models.returns import match_returns

MOST_REWIND = 5
MOST_RESTARTS = MOST_REDRAWS = 2
MOST_NUDGE = 8.0
# Episodes drawn side by side, and the cells that their buffers may hold.
LARGEST_BATCH, MOST_CELLS = 2560, 20_000_000
TRANSITIONS_A_CHUNK = 65_536
TRANSITION_BATCH = 4096
STRAY_SHARE = 0.005


@dataclass(frozen=True)
class Trained:
    model: Generator
    discriminator: Discriminator | None = None


@dataclass(frozen=True)
class Draw:
    episodes: Episodes
    # Steps that the discriminator did not pass, kept because the effort allowed was used up.
    forced: int = 0


def chunk_size(model: Generator) -> int:
    """How many transitions or episodes to draw at once."""
    featurizer = model.featurizer
    if not featurizer.autoregressive:
        return TRANSITIONS_A_CHUNK
    width = featurizer.state.width + featurizer.action.width + featurizer.running_width + 3
    fitting = min(LARGEST_BATCH, MOST_CELLS // (width * len(featurizer.encoding.lengths)))
    return max(1, min(fitting, 8 * LARGEST_BATCH // featurizer.config.horizon))


@torch.no_grad()
def sample(
    model: Generator,
    discriminator: Discriminator | None,
    count: int,
    random: Random,
    fit_lengths: bool = False,
) -> Draw:
    """Exactly `count` transitions or episodes. `fit_lengths` also sets the model's hazard offsets."""
    if not model.featurizer.autoregressive:
        return _transitions(model, discriminator, count, random)
    first = _Rollout(model, discriminator, count, random, fit_lengths)
    draws = [first.run()]

    def redraw() -> Episodes:
        draws.append(_Rollout(model, discriminator, count, random, fit=False).run())
        return draws[-1].episodes

    # Further draws take only the effort that rejection left.
    cost = max(1, int(first.work.sum()) / draws[0].episodes.steps)
    redraws = 0 if fit_lengths else min(MOST_REDRAWS, int(model.featurizer.config.effort / cost) - 1)
    data = match_returns(draws[0].episodes, redraw, model.featurizer.encoding, redraws)
    forced = sum(d.forced for d in draws) / sum(d.episodes.steps for d in draws)
    return Draw(data, round(forced * data.steps))


def unfiltered(model: Generator, count: int, random: Random) -> Episodes:
    """Any number of samples with no discriminator. It fits the model's hazard offsets on the way."""
    sizes = [len(part) for part in np.array_split(np.arange(count), -(-count // chunk_size(model)))]
    return concatenate([sample(model, None, size, random, fit_lengths=True).episodes for size in sizes])


def _starts(model: Generator, count: int, random: Random) -> Tensor:
    featurizer = model.featurizer
    previous = torch.full((count, len(featurizer.state.sizes)), UNKNOWN, device=featurizer.device)
    values, classes = model.start.sample(previous[:, :0].float(), previous, random)
    return featurizer.state.decode(values[:, 0], classes[:, 0])


def _decode_step(model: Generator, state: Tensor, values: Tensor, classes: Tensor) -> list[Tensor]:
    """The action, the reward and the next state."""
    codecs = model.featurizer.step_codecs
    parts = zip(
        codecs,
        values.split([len(codec.drawn) for codec in codecs], -1),
        classes[:, 1:].split([len(codec.sizes) for codec in codecs], -1),
        strict=True,
    )
    return [codec.decode(v, c, state if codec.changing else None) for codec, v, c in parts]


def _episodes(model: Generator, steps: list[Tensor], lengths: Tensor, terminated: Tensor) -> Episodes:
    layout = model.featurizer.encoding.layout
    # Tables hold dates and large whole numbers, which float32 would round.
    exact = layout.table or any(column.kind == "integer" for column in layout.columns)
    state, action, reward, after = (
        x.to(torch.float64 if exact else torch.float32).cpu().numpy() for x in steps
    )
    ended = terminated.cpu().numpy()
    return Episodes(
        layout, state, action, reward[:, 0], after, lengths.cpu().numpy(), ended, np.ones_like(ended)
    )


def _without_strays(states: Tensor, encoding: Encoding) -> Tensor:
    """A few states beyond a span are ones that the model knows nothing of, and agents exploit its guesses.

    Where more lie there, they are the data's own tail, and stay.
    """
    spans = [scale.span or (-math.inf, math.inf) for scale in encoding.scales[: states.shape[1]]]
    low, high = states.new_tensor(spans).reshape(-1, 2).T
    beyond = (states < low) | (states > high)
    return states[~(beyond & (beyond.double().mean(0) < STRAY_SHARE)).any(1)]


def _transitions(model: Generator, discriminator: Discriminator | None, count: int, random: Random) -> Draw:
    featurizer = model.featurizer
    parts, forced, missing = [], 0, count
    spare = (featurizer.config.effort - 1) * max(count, 64)
    while missing:
        state = _without_strays(_starts(model, min(missing, TRANSITION_BATCH), random), featurizer.encoding)
        judge, tried = discriminator if spare > 0 else None, len(state)
        # Rejection sampling: a transition is kept with the chance of its less likely state.
        uniforms = random.uniform(tried)
        if judge:
            kept = uniforms < judge.ratio(state)
            state, uniforms = state[kept], uniforms[kept]
        if len(state):
            values, classes = model.draw_steps(state, None, random)
            terminated = classes[:, 0, 0] == TERMINATES
            part = [state, *_decode_step(model, state, values[:, 0], classes[:, 0]), terminated]
            if judge:
                # The discriminator has seen no state that follows a termination.
                kept = (uniforms < judge.ratio(part[3])) | terminated
                part = [x[kept] for x in part]
            elif discriminator:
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
        return Draw(_episodes(self.model, steps, self.time, self.ends == TERMINATES), forced)

    def _start(self, batch: Tensor) -> None:
        self.time[batch], self.forced[0, batch] = 0, False
        for _ in range(round(3 * self.featurizer.config.effort)):
            self.states[0, batch] = _starts(self.model, len(batch), self.random)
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
        action, reward, after = _decode_step(self.model, self.states[time, batch], values, classes)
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
