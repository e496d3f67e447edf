"""What a model remembers of an episode's earlier steps. No episode affects another's memory.

Each step leaves a trace, and the memory is a vector of sums of traces, some of which fade. Every model at
trajectory level has the plain sums of what was done and what that earned. A table's model has more:

- Fading sums of the same, which begin one step back, so that the recent past can count for more.
- Sums of the changing observations, and of how often each action repeated the one before.
- The time that has passed.

The means of the plain sums make people differ lastingly: a step is drawn given its episode's habits so far,
and then adds to them, as in Pólya's urn.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.signal import lfilter
from torch import Tensor

from privorl.data.episodes import Episodes
from privorl.data.rows import by_length, clock_places, row_steps
from privorl.model.codec import Codec, constant, one_hot, to_device
from privorl.model.encoding import MOST_REMEMBERED_CLASSES, Encoding, Scale

# Stored models were trained on traces that are multiples of one over this.
PRECISION = 256
LARGEST_SCORE = 5
GAIN = 2.0


class History(NamedTuple):
    """What a link holds besides the state."""

    time: Tensor  # steps taken so far
    action: Tensor
    reward: Tensor  # with a last axis of 1
    means: Tensor  # from Memory.means


class _Features:
    """Some of a codec's columns: the numbers' scores, and the categories' indicators."""

    def __init__(
        self, codec: Codec, columns: Sequence[int], centred: bool, most_classes: float = math.inf
    ) -> None:
        self.codec = codec
        self.numbers = tuple(n for n, column in enumerate(codec.numbers) if column in columns)
        self.categories = tuple(
            n
            for n, v in enumerate(codec.variables)
            if v.category and v.index in columns and v.size <= most_classes
        )
        self.sizes = [codec.sizes[n] for n in self.categories]
        # The column that each feature is of.
        self.columns = [codec.numbers[n] for n in self.numbers]
        self.columns += [codec.variables[n].index for n in self.categories for _ in range(codec.sizes[n])]
        self.width = len(self.columns)
        # A centred indicator of one of two classes is ±1, like a score.
        evenly = [1 / size for size in self.sizes for _ in range(size)]
        self.centre = torch.tensor(evenly, device=codec.low.device) if centred else None

    def __call__(self, raw: Tensor) -> Tensor:
        scores = self.codec.scores(raw)[..., constant(self.numbers, raw.device)]
        if not self.categories:
            return scores
        classes = self.codec.classes(raw)[..., constant(self.categories, raw.device)]
        indicators = one_hot(classes, self.sizes)
        return torch.cat([scores, indicators if self.centre is None else 2 * (indicators - self.centre)], -1)


class Memory:
    def __init__(self, encoding: Encoding, state: Codec, action: Codec, reward: Codec) -> None:
        self.device, self.reward = state.low.device, reward
        self.of_table, self.decays = encoding.memory is not None, encoding.memory or ()
        changing = [place for place, column in enumerate(encoding.layout.observations) if not column.static]
        self.doing = _Features(action, range(action.width), centred=self.of_table)
        self.seeing = _Features(state, changing, True, MOST_REMEMBERED_CLASSES)
        self.clock = _Clock(encoding)

        done = 2 * self.doing.width + 1
        # For each sum, the share of it that outlasts a step.
        self.kept: list[float] = []

        def block(width: int, kept: float = 1.0) -> slice:
            self.kept += [kept] * width
            return slice(len(self.kept) - width, len(self.kept))

        self.done_blocks = [block(done)]
        self.repeats, self.seen = (
            block(width * self.of_table) for width in (action.width, self.seeing.width)
        )
        self.done_blocks += [block(done, decay) for decay in self.decays]
        self.passed = block(self.of_table)
        self.width = len(self.kept)
        self._kept = torch.tensor(self.kept, dtype=torch.float64, device=self.device)
        self._averaged, self._weights = self._kept == 1, (1 - self._kept).float()
        # Means vary less than scores do, and under DP noise a network is slow to heed a small input.
        self.gains = torch.where(self._kept > 0, GAIN if self.of_table else 1.0, 1.0).float()
        self.gains[self.repeats] *= 2
        # The time that has passed is no mean.
        self._averaged[self.passed], self._weights[self.passed] = False, 1

    def done(self, action: Tensor, reward: Tensor, limit: float = math.inf) -> Tensor:
        """What was done, what it earned, and their products."""
        doing, earned = (
            self.doing(action).clamp(-limit, limit),
            self.reward.scores(reward).clamp(-limit, limit),
        )
        return torch.cat([doing, earned, doing * earned], -1)

    def after(self, sums: Tensor, state: Tensor, action: Tensor, reward: Tensor, before: History) -> Tensor:
        """The sums once this step has been taken."""
        done_before = self._done(before.action, before.reward) if self.decays else None
        traces = self._traces(
            state, action, self._done(action, reward), before.time, before.action, done_before
        )
        return self._kept * sums + traces

    def sums(self, data: Episodes) -> np.ndarray:
        """The same for all rows at once: the sums after each."""
        arrays = (data.observations, data.actions, data.rewards[:, None], row_steps(data))
        state, action, reward, time = (to_device(x, self.device) for x in arrays)
        done = self._done(action, reward)
        traces = self._traces(state, action, done, time, action.roll(1, 0), done.roll(1, 0))
        sums = traces.cpu().numpy().astype(np.float64)
        for rows in by_length(data):
            own, first = sums[rows], 0
            for kept, alike in itertools.groupby(self.kept):
                part = own[..., first : (first := first + len(list(alike)))]
                part[:] = part.cumsum(1) if kept == 1 else lfilter([1], [1, -kept], part, 1) if kept else part
            sums[rows] = own
        return sums

    def means(self, sums: Tensor, time: Tensor) -> Tensor:
        """Of `time` steps. A plain mean counts one more, of zeros, so that a short past says less."""
        return torch.where(self._averaged, sums.float() / (time[..., None] + 1), sums.float() * self._weights)

    def means_before(self, data: Episodes) -> np.ndarray:
        """For each row. Half precision is ample, and halves a large array."""
        sums, time = np.roll(self.sums(data), 1, 0), row_steps(data)
        sums[time == 0] = 0
        return self.means(*(to_device(x, self.device) for x in (sums, time))).half().cpu().numpy()

    def now(self, state: Tensor, history: History) -> Tensor:
        """A table's time, from about -1 at the earliest to 1 at the latest."""
        return (
            2 * (self.clock.start(state) + history.means[..., self.passed] + self.clock.gap(state)) - 1
        ).clamp(-4, 4)

    def _done(self, action: Tensor, reward: Tensor) -> Tensor:
        return (self.done(action, reward, LARGEST_SCORE) * PRECISION).round() / PRECISION

    def _traces(
        self,
        state: Tensor,
        action: Tensor,
        done: Tensor,
        time: Tensor,
        action_before: Tensor,
        done_before: Tensor | None,
    ) -> Tensor:
        if not self.of_table:
            return done
        follows = time[..., None] > 0
        repeats = (2.0 * (action == action_before) - 1) * follows
        fading = [] if done_before is None else [done_before * follows] * len(self.decays)
        seen = self.seeing(state).clamp(-LARGEST_SCORE, LARGEST_SCORE)
        return torch.cat([done, repeats, seen, *fading, self.clock.gap(state)], -1)


class _Clock:
    """Times as shares of the period that the episodes roughly cover. Without a time column, steps count."""

    def __init__(self, encoding: Encoding) -> None:
        self.places, self.first, self.period = (
            clock_places(encoding.layout),
            0.0,
            float(len(encoding.lengths)),
        )
        if self.places:
            start, gap = (encoding.scales[self.places[name]] for name in ("start", "gap"))
            (self.first, last), longest_gap = _span(start), _span(gap)[1]
            usual_gap = gap.knee * math.sinh(gap.mean) if gap.knee else gap.mean
            self.period = max(last - self.first + max(longest_gap, usual_gap * encoding.mean_length), 1e-30)

    def start(self, state: Tensor) -> Tensor:
        return self._share(state, "start", self.first) if self.places else self._steps(state, 0)

    def gap(self, state: Tensor) -> Tensor:
        return self._share(state, "gap", 0) if self.places else self._steps(state, 1)

    def _share(self, state: Tensor, name: str, origin: float) -> Tensor:
        share = (state[..., self.places[name], None].double() - origin) / self.period
        return share.nan_to_num(0.0).clamp(-LARGEST_SCORE, LARGEST_SCORE).float()

    def _steps(self, state: Tensor, count: int) -> Tensor:
        return torch.full((*state.shape[:-1], 1), count / self.period, device=state.device)


def _span(scale: Scale) -> tuple[float, float]:
    return scale.span or (scale.low, scale.high)
