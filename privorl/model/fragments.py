"""Turns windows of steps into training examples, encoding only the rows that a batch needs."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from privorl.data.episodes import Episodes
from privorl.data.rows import CONTINUES, TERMINATES, TRUNCATES
from privorl.data.windows import Windows, episode_of, windows
from privorl.model.codec import UNKNOWN, to_device
from privorl.model.conditional import Examples
from privorl.model.generator import Batch, Featurizer
from privorl.model.memory import History
from privorl.model.random import Random, below

CHUNK_ROWS = 100_000


class FragmentDataset:
    """Data that needs no protection, so that any of its rows can be asked for."""

    def __init__(self, data: Episodes, featurizer: Featurizer) -> None:
        self.data, self.featurizer = data, featurizer
        self._running_means = running_means(featurizer, data)
        self._terminal = data.offsets[1:][data.terminated] - 1

    def draw(self, count: int, random: Random, boost: int = 1) -> Batch:
        """A step that terminates is `boost` times as likely as another."""
        steps, terminal = self.data.steps, self._terminal
        rows = below(steps + (boost - 1) * len(terminal), count, random).cpu().numpy()
        rows[rows >= steps] = terminal[(rows[rows >= steps] - steps) // max(boost - 1, 1)]
        starts = (
            below(len(self.data) if self.featurizer.autoregressive else steps, count, random).cpu().numpy()
        )
        starts = self.data.offsets[starts] if self.featurizer.autoregressive else starts
        return self.batch(rows[:, None], starts[:, None])

    def batch(self, rows: np.ndarray, starts: np.ndarray | None = None) -> Batch:
        """The fragments that begin at `rows` (unit, fragment), and as many starts, by default their own."""
        data, featurizer = self.data, self.featurizer
        if starts is None:
            starts = data.offsets[episode_of(data, rows)] if featurizer.autoregressive else rows
        steps = windows(data, rows, featurizer.config.horizon, self._running_means, featurizer.autoregressive)
        return make_batch(featurizer, data.observations[starts], steps, np.ones(len(rows)))


def running_means(featurizer: Featurizer, data: Episodes) -> np.ndarray:
    """For each row, the memory's means before it."""
    result = np.empty((data.steps, featurizer.running_width), np.float16)
    firsts = np.unique(episode_of(data, np.arange(0, data.steps, CHUNK_ROWS)))
    for episodes in np.split(np.arange(len(data)), firsts[1:]) if featurizer.remembers else ():
        chunk, first = data.select(episodes), data.offsets[episodes[0]]
        result[first : first + chunk.steps] = featurizer.memory.means_before(chunk)
    return result


def make_batch(featurizer: Featurizer, starts: np.ndarray, steps: Windows, weights: np.ndarray) -> Batch:
    """`starts` are observations (unit, fragment, column). `steps` are annotated with `running_means`."""
    values, known, classes = featurizer.state.encode(_tensor(featurizer, starts[:, :, None]))
    no_link = values.new_zeros((*starts.shape[:2], 0))
    first = Examples(no_link, values, known, classes, torch.full_like(classes, UNKNOWN))
    return Batch(first, _fragments(featurizer, steps), _tensor(featurizer, weights).float())


def _fragments(featurizer: Featurizer, steps: Windows) -> Examples:
    tensor = partial(_tensor, featurizer)
    ends, history = TERMINATES * steps.terminated, None
    if featurizer.autoregressive:
        assert steps.before is not None and steps.annotations is not None
        ends = ends + TRUNCATES * steps.truncated
        time, action, reward = map(tensor, steps.before)
        history = History(time, action, reward[..., None], tensor(steps.annotations).float())

    states, unknown = tensor(steps.observations), tensor(steps.next_unknown[..., None])
    after, after_known, after_classes = featurizer.next_state.encode(tensor(steps.next_observations), states)
    parts = [
        featurizer.action.encode(tensor(steps.actions)),
        featurizer.reward.encode(tensor(steps.rewards[..., None])),
        (after, after_known & ~unknown, after_classes.masked_fill(unknown, UNKNOWN)),
    ]
    values, known, classes = (torch.cat(part, -1) for part in zip(*parts, strict=True))
    classes = torch.cat([tensor(ends[..., None]), classes], -1)
    if featurizer.config.horizon > 1:
        past_end = tensor(steps.past_end[..., None])
        known, classes = known & ~past_end, classes.masked_fill(past_end, UNKNOWN)

    state = states[..., 0, :]
    previous = torch.cat([featurizer.previous(state, history)[..., None, :], classes[..., :-1, :]], -2)
    previous[..., 0] = CONTINUES
    return Examples(featurizer.link(state, history), values, known, classes, previous)


def _tensor(featurizer: Featurizer, array: np.ndarray) -> Tensor:
    return to_device(array, featurizer.device)
