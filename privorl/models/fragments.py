"""Cuts training examples out of episodes, encoding only the rows that a batch needs."""

import numpy as np
import torch
from torch import Tensor

from privorl.data.episodes import Episodes
from privorl.models.block import CONTINUES, TERMINATES, TRUNCATES, Examples
from privorl.models.encoding import UNKNOWN
from privorl.models.generator import HABIT_SCALE, Batch, Past, Vocabulary

CHUNK_ROWS = 100_000


class Corpus:
    def __init__(self, data: Episodes, vocabulary: Vocabulary) -> None:
        self.data, self.vocabulary = data, vocabulary
        self.ends = data.at_ends(data.terminated).astype(np.int8) * TERMINATES
        if vocabulary.linked:
            self.ends[data.at_ends(~data.terminated)] = TRUNCATES
        self.unknown_next = data.at_ends(~data.has_final)
        self.habits = self._mean_habits() if vocabulary.remembers else np.zeros((data.steps, 0), np.int16)

    def _mean_habits(self) -> np.ndarray:
        result = np.empty((self.data.steps, self.vocabulary.habit_width), np.int16)
        carried = np.zeros((1, result.shape[1]), np.int64)
        for first in range(0, self.data.steps, CHUNK_ROWS):
            rows = np.arange(first, min(first + CHUNK_ROWS, self.data.steps))
            habit = (
                self.vocabulary.habit(self.take(self.data.actions, rows), self._rewards(rows)).cpu().numpy()
            )
            running = np.cumsum(np.vstack([carried, habit]), 0)
            starts = self.data.offsets[self.episode_of(rows)]
            # Rows of an episode that began in an earlier chunk keep what was carried over.
            base = np.where((starts >= first)[:, None], running[(starts - first).clip(0)], 0)
            result[rows] = np.round((running[:-1] - base) / (rows - starts + 1)[:, None])
            carried = running[-1:] - base[-1:]
        assert HABIT_SCALE * 25 < 2**15
        return result

    def episode_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.data.offsets, rows, side="right") - 1

    def take(self, array: np.ndarray, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(array.take(rows, axis=0)).to(self.vocabulary.device)

    def _rewards(self, rows: np.ndarray) -> Tensor:
        return self.take(self.data.rewards, rows)[..., None]

    def states(self, rows: np.ndarray) -> Tensor:
        return self.take(self.data.observations, rows)

    def batch(self, start_rows: np.ndarray, rows: np.ndarray, weights: np.ndarray | None = None) -> Batch:
        """Both arrays are (unit, fragment)."""
        weights = np.ones(len(rows)) if weights is None else weights
        on_device = torch.from_numpy(weights).float().to(self.vocabulary.device)
        return Batch(self.starts(start_rows), self.fragments(rows), on_device)

    def starts(self, rows: np.ndarray) -> Examples:
        values, known, classes = self.vocabulary.state.encode(self.states(rows[..., None]))
        return Examples(
            values.new_zeros((*rows.shape, 0)), values, known, classes, torch.full_like(classes, UNKNOWN)
        )

    def fragments(self, rows: np.ndarray) -> Examples:
        """The fragments that begin at these rows, each with its link."""
        vocabulary, data = self.vocabulary, self.data
        span, past, beyond = rows[..., None], None, None
        if vocabulary.linked:
            episodes = self.episode_of(rows)
            time = rows - data.offsets[episodes]
            # A first step looks back at itself, never into the episode before.
            before = rows - (time > 0)
            elapsed = torch.from_numpy(time).to(vocabulary.device)
            habits = self.take(self.habits, rows).long() * (elapsed[..., None] + 1)
            past = Past(elapsed, self.take(data.actions, before), self._rewards(before), habits)
            if vocabulary.config.horizon > 1:
                span, last = (
                    span + np.arange(vocabulary.config.horizon),
                    data.offsets[episodes + 1][..., None] - 1,
                )
                beyond = torch.from_numpy(span > last).to(vocabulary.device)[..., None]
                span = np.minimum(span, last)

        states = self.states(span)
        after, after_known, after_classes = vocabulary.next_state.encode(
            self.take(data.next_observations, span), states
        )
        unknown = self.take(self.unknown_next, span)[..., None]
        parts = [
            vocabulary.action.encode(self.take(data.actions, span)),
            vocabulary.reward.encode(self._rewards(span)),
            (after, after_known & ~unknown, after_classes.masked_fill(unknown, UNKNOWN)),
        ]
        values, known, classes = (torch.cat(part, -1) for part in zip(*parts, strict=True))
        classes = torch.cat([self.take(self.ends, span).long()[..., None], classes], -1)
        if beyond is not None:
            known, classes = known & ~beyond, classes.masked_fill(beyond, UNKNOWN)

        state = states[..., 0, :]
        previous = torch.cat([vocabulary.previous(state, past)[..., None, :], classes[..., :-1, :]], -2)
        previous[..., 0] = CONTINUES
        return Examples(vocabulary.link(state, past), values, known, classes, previous)
