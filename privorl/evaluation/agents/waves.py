"""Sines and cosines of the state, without which a small network cannot tell nearby places apart."""

import numpy as np
import torch
from torch import Tensor

# In radians for each deviation of a column.
FREQUENCIES = (1.5, 3.0, 6.0)
AMPLITUDE = 0.5
# In radians. A wave that turns further in a usual step is noise to the agent, and so is left out.
MAX_TURN = 0.75
MAX_WAVES = 24


class Waves:
    """Fitted to standardised numbers before and after each step. Only those that change slowly get waves."""

    def __init__(self, before: np.ndarray, after: np.ndarray) -> None:
        steps = (after - before).std(0)
        moving = [column for column in np.argsort(steps, kind="stable") if steps[column] > 0]
        waves = [
            (column, frequency)
            for frequency in FREQUENCIES
            for column in moving
            if frequency * steps[column] < MAX_TURN
        ][:MAX_WAVES]
        self.columns = torch.tensor([column for column, _ in waves], dtype=torch.int64)
        self.frequencies = torch.tensor([frequency for _, frequency in waves])

    def __call__(self, features: Tensor) -> Tensor:
        """Appends them to features that begin with those numbers. An exported policy runs this too."""
        if not len(self.columns):
            return features
        phases = features.index_select(1, self.columns) * self.frequencies
        return torch.cat([features, AMPLITUDE * phases.sin(), AMPLITUDE * phases.cos()], 1)
