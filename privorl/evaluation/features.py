"""Columns as the dense, scaled arrays that networks take. Agents and comparisons both use them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from privorl.data.episodes import Episodes, recorded_steps
from privorl.data.layout import Column
from privorl.data.rows import common_values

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


class Features:
    """Standardises numbers, one-hot encodes categories, and makes a missing value the mean and a flag."""

    def __init__(self, columns: Sequence[Column], rows: np.ndarray, limit: int = MAX_ONE_HOT) -> None:
        self.numbers = [i for i, column in enumerate(columns) if column.kind != "category"]
        scales = np.array([moments(rows[:, i]) for i in self.numbers]).reshape(-1, 2)
        self.mean, self.deviation = torch.from_numpy(scales.T.copy())
        self.missing = [i for i in range(len(columns)) if np.isnan(rows[:, i]).any()]
        self.categories = {
            i: torch.from_numpy(common_values(rows[:, i], limit)).double()
            for i, column in enumerate(columns)
            if column.kind == "category"
        }
        # The column that each feature comes from.
        self.sources = [*self.numbers, *self.missing, *(i for i, v in self.categories.items() for _ in v)]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return self.encode(torch.from_numpy(np.array(rows, np.float64, order="C"))).numpy()

    def encode(self, rows: Tensor) -> Tensor:
        """From float64 to float32. An exported policy runs this, so it keeps to operations that ONNX has."""
        parts = []
        if self.numbers:
            scaled = ((rows[:, self.numbers] - self.mean) / self.deviation).float()
            parts.append(scaled.masked_fill(scaled.isnan(), 0).clamp(-MAX_FEATURE, MAX_FEATURE))
        if self.missing:
            parts.append(rows[:, self.missing].float().isnan().float())
        parts += [(rows[:, i : i + 1] == codes).float() for i, codes in self.categories.items()]
        # A bandit log has no observations, and a network needs an input.
        return torch.cat(parts, 1) if self.sources else rows.new_zeros((rows.shape[0], 1)).float()
