"""Columns as the dense, scaled arrays that networks take. Each codec knows only the data it was fitted to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from privorl.data.episodes import Episodes, recorded_steps
from privorl.data.layout import Column
from privorl.evaluation.waves import Waves

# The rarer values of a category share the all-zero code, which bounds the width.
MAX_ONE_HOT = 64
# In deviations. Keeps one wild value from swamping a batch.
MAX_FEATURE = 10.0


def usable_steps(data: Episodes) -> np.ndarray:
    """The rows that make a whole transition: the action, the reward and what came next are known."""
    unknown_next = data.at_ends(~data.has_final & ~data.terminated)
    return np.flatnonzero(~unknown_next & recorded_steps(data))


def has_reward(data: Episodes) -> bool:
    return bool(np.nan_to_num(data.rewards).any())


def moments(values: np.ndarray) -> tuple[float, float]:
    """The mean and deviation of the finite values; a deviation of 1 where they do not vary."""
    finite = values[np.isfinite(values)].astype(np.float64)
    if not len(finite):
        return 0.0, 1.0
    mean, deviation = float(finite.mean()), float(finite.std())
    return mean, deviation if deviation > 1e-7 * abs(mean) else 1.0


def common_values(codes: np.ndarray, limit: int) -> np.ndarray:
    values, counts = np.unique(codes[np.isfinite(codes)], return_counts=True)
    return np.sort(values[np.argsort(-counts, kind="stable")[:limit]])


class Features:
    """Standardises numbers, one-hot encodes categories, and makes a missing value the mean and a flag."""

    def __init__(self, columns: Sequence[Column], rows: np.ndarray, limit: int = MAX_ONE_HOT) -> None:
        self.numbers = [i for i, column in enumerate(columns) if column.kind != "category"]
        self.mean, self.deviation = np.array([moments(rows[:, i]) for i in self.numbers]).reshape(-1, 2).T
        self.missing = [i for i in range(len(columns)) if np.isnan(rows[:, i]).any()]
        self.categories = {
            i: common_values(rows[:, i], limit) for i, c in enumerate(columns) if c.kind == "category"
        }
        # The column that each feature comes from.
        self.sources = [*self.numbers, *self.missing, *(i for i, v in self.categories.items() for _ in v)]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        scaled = np.nan_to_num((rows[:, self.numbers] - self.mean) / self.deviation)
        parts = [scaled.clip(-MAX_FEATURE, MAX_FEATURE), np.isnan(rows[:, self.missing])]
        parts += [rows[:, [i]] == values for i, values in self.categories.items()]
        features = np.hstack(parts, dtype=np.float32)
        # A bandit log has no observations, and a network needs an input.
        return np.ascontiguousarray(features) if features.size else np.zeros((len(rows), 1), np.float32)


class StateFeatures(Features):
    """What an agent sees of an observation: its features, and waves of those that change slowly."""

    def __init__(self, episodes: Episodes, rows: np.ndarray, waves: bool) -> None:
        super().__init__(episodes.layout.observations, episodes.observations[rows])
        # A terminal observation is often a placeholder.
        moved = rows[~episodes.at_ends(episodes.terminated)[rows]]
        self.waves: Callable[[torch.Tensor], torch.Tensor] = torch.nn.Identity()
        if waves and len(moved):
            before, after = (
                Features.__call__(self, array[moved])[:, : len(self.numbers)]
                for array in (episodes.observations, episodes.next_observations)
            )
            self.waves = Waves(before, after)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return self.waves(torch.from_numpy(super().__call__(rows))).numpy()


def is_discrete(actions: Sequence[Column]) -> bool:
    return all(column.kind == "category" for column in actions)


class DiscreteActions:
    """Numbers the combinations of categories that occur, so labels may start anywhere and have gaps."""

    def __init__(self, rows: np.ndarray) -> None:
        self.combinations = np.unique(rows, axis=0)
        self.size = len(self.combinations)

    def encode(self, rows: np.ndarray) -> np.ndarray:
        """For rows among those it was fitted to."""
        index = np.unique(np.vstack([self.combinations, rows]), axis=0, return_inverse=True)[1]
        return index.reshape(-1, 1)[self.size :].astype(np.float32)

    def decode(self, encoded: np.ndarray) -> np.ndarray:
        return self.combinations[encoded.reshape(-1).astype(np.int64)]


class ContinuousActions:
    """Maps each number's range to [-1, 1]. A category among numbers becomes a score for each value."""

    def __init__(self, columns: Sequence[Column], rows: np.ndarray) -> None:
        self.columns = columns
        self.numbers = [i for i, column in enumerate(columns) if column.kind != "category"]
        self.categories = {
            i: common_values(rows[:, i], MAX_ONE_HOT) for i, c in enumerate(columns) if c.kind == "category"
        }
        self.low = np.array(
            [rows[:, i].min() if columns[i].low is None else columns[i].low for i in self.numbers]
        )
        self.high = np.array(
            [rows[:, i].max() if columns[i].high is None else columns[i].high for i in self.numbers]
        )
        self.size = len(self.numbers) + sum(len(values) for values in self.categories.values())

    def encode(self, rows: np.ndarray) -> np.ndarray:
        span = np.where(self.high > self.low, self.high - self.low, 1)
        parts = [((rows[:, self.numbers] - self.low) / span).clip(0, 1)]
        parts += [rows[:, [i]] == values for i, values in self.categories.items()]
        return 2 * np.hstack(parts, dtype=np.float32) - 1

    def decode(self, encoded: np.ndarray) -> np.ndarray:
        rows = np.zeros((len(encoded), len(self.columns)))
        at = len(self.numbers)
        rows[:, self.numbers] = self.low + (encoded[:, :at].clip(-1, 1) + 1) / 2 * (self.high - self.low)
        for i, values in self.categories.items():
            rows[:, i] = values[encoded[:, at : at + len(values)].argmax(1)]
            at += len(values)
        whole = [i for i in self.numbers if self.columns[i].kind == "integer"]
        rows[:, whole] = rows[:, whole].round()
        return rows


def action_codec(columns: Sequence[Column], rows: np.ndarray) -> DiscreteActions | ContinuousActions:
    return DiscreteActions(rows) if is_discrete(columns) else ContinuousActions(columns, rows)


@dataclass(frozen=True)
class Actor:
    """A trained d3rlpy agent between its codecs. It keeps none of the data."""

    impl: Any
    features: StateFeatures
    codec: DiscreteActions | ContinuousActions

    @torch.no_grad()
    def __call__(self, observations: np.ndarray, rewards: object = None) -> np.ndarray:
        chosen = self.impl.inner_predict_best_action(torch.from_numpy(self.features(observations)))
        return self.codec.decode(chosen.numpy())


class TrainingSet:
    """What an agent is given: the `rows` of `episodes` to learn from, encoded, and its two settings.

    An agent may pass `at_checkpoint` its policy a few times late in training, to have it scored.
    """

    def __init__(
        self,
        episodes: Episodes,
        rows: np.ndarray,
        actions: Sequence[Column],
        updates: int,
        discount: float,
        *,
        waves: bool,
        at_checkpoint: Callable[[Actor], None] | None,
    ) -> None:
        self.episodes, self.rows, self.updates, self.discount = episodes, rows, updates, discount
        self.at_checkpoint = at_checkpoint
        self.features = StateFeatures(episodes, rows, waves)
        self.codec = action_codec(actions, episodes.actions[rows])
        self.observations = self.features(episodes.observations[rows])
        self.actions = self.codec.encode(episodes.actions[rows])
        self.width = self.observations.shape[1]
