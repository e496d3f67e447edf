"""Columns as the world model's linear parts see them."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from privorl.data.layout import Column
from privorl.method.world.linear import indicators, outputs
from privorl.model.codec import Codec
from privorl.model.encoding import Law, Scale


def centre_and_size(low: float, high: float) -> tuple[float, float]:
    """Zero is the centre if it is near the middle, since laws and policies are simplest around it."""
    centre = 0.0 if abs(low + high) < 0.3 * (high - low) else (low + high) / 2
    return centre, max(high - centre, centre - low) or 1.0


class Columns:
    """Some columns as a linear model sees them: numbers that span about ±1, and classes."""

    def __init__(
        self,
        columns: Sequence[Column],
        scales: Sequence[Scale],
        changing: bool = False,
        laws: Sequence[Law] = (),
    ) -> None:
        self.codec = Codec(columns, [_spanning(scale) for scale in scales], "cpu", changing, laws)
        self.sizes, self.count = self.codec.sizes, len(self.codec.drawn)
        self.numeric = [True] * len(self.codec.numbers) + [False] * sum(map(outputs, self.sizes))
        self.width = len(self.numeric)
        # The column that each input is of.
        self.owners = self.codec.numbers + [
            v.index for v in self.codec.variables for _ in range(outputs(v.size))
        ]
        self._drawn = [self.codec.numbers[n] for n in self.codec.drawn]

    def inputs(self, raw: np.ndarray) -> np.ndarray:
        rows = torch.from_numpy(raw)
        classes = np.nan_to_num(indicators(self.codec.classes(rows).numpy(), self.sizes))
        return np.hstack([self.codec.scores(rows).double().numpy(), classes])

    def targets(self, raw: np.ndarray, before: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The numbers, with NaN where a class says it all or a limit stopped a change, and the indicators."""
        rows = torch.from_numpy(raw)
        encoded = self.codec.encode(rows, None if before is None else torch.from_numpy(before))
        values, known, classes = (x.numpy() for x in encoded)
        for variable, chosen in zip(self.codec.variables, classes.T, strict=True):
            if variable.continuous:
                known[:, self._drawn.index(variable.index)] &= chosen == variable.size - 1
        if before is not None:
            low, high = (
                x[self.codec.drawn].to(rows.dtype).numpy() for x in (self.codec.low, self.codec.high)
            )
            known &= (low < raw[:, self._drawn]) & (raw[:, self._drawn] < high)
        return np.where(known, values, np.nan).astype(np.float64), indicators(classes, self.sizes)

    def moved(self, inputs: np.ndarray, changes: np.ndarray, state: "Columns") -> np.ndarray:
        """The inputs of a `state` after these changes to its numbers, with no rounding and no laws."""
        places = [state.codec.numbers.index(column) for column in self._drawn]
        carried, sizes = (x.numpy()[self.codec.drawn] for x in (self.codec.autoregression, self.codec.change))
        result = inputs.copy()
        result[:, places] = carried * inputs[:, places] + sizes * changes
        return result

    def limits(self) -> np.ndarray:
        """The lowest and the highest of each number."""
        raw = torch.zeros((2, self.codec.width), dtype=torch.float64)
        raw[:, self.codec.numbers] = torch.stack([self.codec.low, self.codec.high])
        return self.codec.encode(raw)[0].numpy() + np.array([[1e-5], [-1e-5]])

    def decode(self, values: np.ndarray, classes: np.ndarray, before: np.ndarray | None = None) -> np.ndarray:
        earlier = None if before is None else torch.from_numpy(before)
        return self.codec.decode(torch.from_numpy(values).float(), torch.from_numpy(classes), earlier).numpy()


def _spanning(scale: Scale) -> Scale:
    span = scale.span or (scale.low, scale.high)
    centre, size = centre_and_size(*(math.asinh(x / scale.knee) if scale.knee else x for x in span))
    # Clamping gives the values that pile up at a limit, so they need no class.
    piled = scale.continuous and {scale.low, scale.high} - {0}
    return scale.model_copy(
        update={
            "mean": centre,
            "deviation": size,
            "carry": float(scale.carry == 1),
            "change": scale.change * scale.deviation / size if scale.carry == 1 else 1.0,
            "atoms": tuple(atom for atom in scale.atoms if atom not in (piled or ())),
        }
    )
