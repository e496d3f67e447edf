"""Actions as a network gives them, and back. Each codec knows only the data that it was fitted to.

An exported policy runs `decode`, so that keeps to operations that ONNX has.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from privorl.data.layout import Column
from privorl.data.rows import common_values
from privorl.evaluation.features import MAX_ONE_HOT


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

    def decode(self, encoded: Tensor) -> Tensor:
        return torch.from_numpy(self.combinations.astype(np.float64))[encoded.reshape(-1).long()]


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

    def decode(self, encoded: Tensor) -> Tensor:
        at = len(self.numbers)
        low, span = torch.from_numpy(self.low), torch.from_numpy(self.high - self.low)
        numbers = (low + (encoded[:, :at].clamp(-1, 1) + 1) / 2 * span).double()
        decoded = dict(zip(self.numbers, numbers.unbind(1), strict=True))
        for i in self.numbers:
            if self.columns[i].kind == "integer":
                decoded[i] = decoded[i].float().round().double()
        for i, codes in self.categories.items():
            decoded[i] = torch.from_numpy(codes).double()[encoded[:, at : at + len(codes)].argmax(1)]
            at += len(codes)
        return torch.stack([decoded[i] for i in range(len(self.columns))], 1)


def action_codec(columns: Sequence[Column], rows: np.ndarray) -> DiscreteActions | ContinuousActions:
    return DiscreteActions(rows) if is_discrete(columns) else ContinuousActions(columns, rows)
