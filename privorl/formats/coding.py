"""Between the columns of Episodes and the numbers that an array file holds.

A category is stored as its own label if all of its labels are whole numbers, and as its code otherwise.
Agents cannot train on NaN, so a category's gap is the number after its last label, and a number's gap
is a filler with a 1 in an extra column at the end.
"""

import json
from collections.abc import Callable, Sequence

import numpy as np

from privorl.data.layout import Column
from privorl.errors import InputError, PrivorlError

# Past these, float32 and float64 skip whole numbers.
EXACT_32, EXACT_64 = 2**24, 2**53
# Rows checked at a time, so that temporary arrays stay small.
BLOCK = 1 << 16

# Names the place of a row.
Locate = Callable[[int], str]


def check_finite(array: np.ndarray, names: Sequence[str], locate: Locate) -> None:
    # The extremes show any NaN or infinity, and need no temporary array.
    if not np.isfinite([array.min(initial=0), array.max(initial=0)]).all():
        row, column = np.argwhere(~np.isfinite(array))[0]
        found = "NaN" if np.isnan(array[row, column]) else "infinite"
        raise InputError(
            f'{locate(int(row))}: "{names[column]}" is {found}. Fix the value or remove its '
            "episode. For data with gaps, use a table and mark the column as missing in its schema."
        )


def _stored_labels(column: Column) -> np.ndarray:
    """The stored number of each code, and then that of a gap if the column can have one."""
    whole = all(not isinstance(v, str) and abs(v) < EXACT_64 and v == int(v) for v in column.values)
    labels = [int(v) for v in column.values] if whole else list(range(len(column.values)))
    if column.missing or not labels:
        labels.append(max(labels, default=-1) + 1)
    return np.array(labels, np.int64)


class Coding:
    """The observations' or the actions' columns, as stored."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = columns
        self.labels = {i: _stored_labels(c) for i, c in enumerate(columns) if c.kind == "category"}
        self.gaps = [i for i, c in enumerate(columns) if c.missing and c.kind != "category"]
        # Agents need an input, so no columns are stored as one column of zeros.
        flags = [f"{columns[i].name} is missing" for i in self.gaps]
        self.names = [c.name for c in columns] + flags or ["zero"]

    @property
    def missing_marks(self) -> dict[int, int]:
        """Each stored column that can show a missing value, and the number with which it does."""
        listed = {i: len(self.columns[i].values) for i in self.labels}
        codes = {i: int(labels[-1]) for i, labels in self.labels.items() if len(labels) > listed[i]}
        return codes | dict.fromkeys(range(len(self.columns), len(self.columns) + len(self.gaps)), 1)

    @property
    def hidden(self) -> list[int]:
        """The stored columns that an agent may not see: the hidden ones, and their flags."""
        sources = [*range(len(self.columns)), *self.gaps]
        return [place for place, source in enumerate(sources) if self.columns[source].hidden]

    def dtype(self, floats: np.dtype) -> np.dtype:
        """The float type that holds every stored value."""
        large = any(np.abs(labels).max() > EXACT_32 for labels in self.labels.values())
        return np.result_type(np.float64 if large else np.float32, floats)

    def space(self, floats: np.dtype) -> str:
        """A space in Minari's JSON, for data that declared none."""
        if self.labels and len(self.labels) == len(self.columns):
            start = [int(labels.min()) for labels in self.labels.values()]
            count = [int(np.ptp(labels)) + 1 for labels in self.labels.values()]
            if len(start) == 1:
                return json.dumps({"type": "Discrete", "dtype": "int64", "start": start[0], "n": count[0]})
            return json.dumps({"type": "MultiDiscrete", "dtype": "int64", "start": start, "nvec": count})
        bounds = [self._bounds(i) for i in range(len(self.columns))]
        bounds += [(0, 1)] * (len(self.names) - len(bounds))
        dtype = self.dtype(floats)
        low, high = np.array(bounds, dtype).T.tolist()
        return json.dumps({"type": "Box", "dtype": dtype.name, "shape": [len(low)], "low": low, "high": high})

    def _bounds(self, index: int) -> tuple[float, float]:
        if index in self.labels:
            return self.labels[index].min(), self.labels[index].max()
        low, high = self.columns[index].low, self.columns[index].high
        return -np.inf if low is None else low, np.inf if high is None else high

    def filler(self, index: int) -> float:
        """What stands for a missing number."""
        return float(np.clip(0, *self._bounds(index)))

    def store(self, matrix: np.ndarray) -> np.ndarray:
        """A matrix of Episodes as stored numbers, one column for each of `names`."""
        stored = np.zeros((len(matrix), len(self.names)), self.dtype(matrix.dtype))
        stored[:, : len(self.columns)] = matrix
        for i, labels in self.labels.items():
            count = len(self.columns[i].values)
            codes = np.where(matrix[:, i] >= 0, matrix[:, i], count).astype(np.int64)
            if codes.max(initial=0) >= len(labels):
                raise PrivorlError(
                    f'"{self.names[i]}" holds a gap or a category that its layout does not list.'
                )
            stored[:, i] = labels[codes]
        for extra, i in enumerate(self.gaps, len(self.columns)):
            stored[:, extra] = gap = np.isnan(matrix[:, i])
            stored[gap, i] = self.filler(i)
        if not np.isfinite(stored).all():
            name = self.names[np.isfinite(stored).all(0).argmin()]
            raise PrivorlError(f'"{name}" holds NaN or infinity, which its layout does not allow.')
        return stored

    def restore(self, arrays: Sequence[np.ndarray], rows: int, locate: Locate) -> np.ndarray:
        """Stored arrays, side by side, as a matrix of Episodes. One array of floats is reused, not copied."""
        if not self.columns:
            return np.zeros((rows, 0), np.float32)
        parts = [array.reshape(rows, -1) for array in arrays]
        starts = np.cumsum([0, *(part.shape[1] for part in parts)]).tolist()
        if starts[-1] != len(self.names):
            raise InputError(
                f"{locate(0)}: there are {starts[-1]} values where {len(self.names)} are declared, "
                f'starting with "{self.names[0]}". Export the data again.'
            )
        spans = [range(starts[k], starts[k + 1]) for k in range(len(parts))]
        measured = [p.dtype for p, span in zip(parts, spans, strict=True) if set(span) - self.labels.keys()]
        dtype = np.result_type(np.float32, *measured)
        reuse = len(parts) == 1 and parts[0].dtype == dtype and parts[0].flags.carray
        matrix = parts[0] if reuse else np.empty((rows, starts[-1]), dtype)
        for part, span in zip(parts, spans, strict=True):
            check_finite(part, self.names[span.start :], locate)
            if not reuse:
                matrix[:, span.start : span.stop] = part
            for i in self.labels.keys() & span:
                self._to_codes(i, part[:, i - span.start], matrix[:, i], locate)
        for extra, i in enumerate(self.gaps, len(self.columns)):
            matrix[matrix[:, extra] != 0, i] = np.nan
        return np.ascontiguousarray(matrix[:, : len(self.columns)])

    def _to_codes(self, index: int, stored: np.ndarray, out: np.ndarray, locate: Locate) -> None:
        labels, column = self.labels[index], self.columns[index]
        order = np.argsort(labels)
        for start in range(0, len(stored), BLOCK):
            block = stored[start : start + BLOCK]
            codes = order[np.searchsorted(labels, block, sorter=order).clip(max=len(labels) - 1)]
            if (wrong := np.flatnonzero(labels[codes] != block)).size:
                raise InputError(
                    f'{locate(start + int(wrong[0]))}: "{column.name}" is {block[wrong[0]]}, not among '
                    f"its declared values from {labels.min()} to {labels.max()}. Fix the value or the space."
                )
            out[start : start + BLOCK] = np.where(codes < len(column.values), codes, np.nan)
