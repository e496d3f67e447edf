"""The one mechanism behind every statistic: clip each unit's contribution, add them up, and add noise."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse

from privorl.data.episodes import Episodes
from privorl.privacy.noise import SecureStream
from privorl.privacy.units import Units

# A clip norm follows from noisy sums, which other sites can falsify. Within these limits neither it nor its
# noise underflows or overflows.
CLIP_LIMITS = 1e-30, 1e30
# More than all that a float64 sum of squares can lose to underflow. A huge factor would magnify that loss.
UNDERFLOW = 1e-290


@dataclass(frozen=True)
class Noisy:
    sums: list[np.ndarray]
    # Of the noise in each element.
    deviation: float


class Query(ABC):
    """The number and shapes of its sums must not depend on the data."""

    # What a row costs in memory, in columns, where that is more than the data has.
    width: int = 0

    @property
    @abstractmethod
    def sensitivity(self) -> float:
        """The most that one unit moves all of the sums together, in L2 norm."""

    @abstractmethod
    def clipped_sums(self, chunk: Episodes, owners: np.ndarray) -> Iterable[np.ndarray]:
        """Over a chunk of whole units. `owners` is each row's unit, numbered from 0."""

    def exact(self, units: Units) -> list[np.ndarray]:
        totals: list[np.ndarray] = []
        for chunk, owners in units.chunks(self.width):
            sums = [np.array(part, np.float64, order="C") for part in self.clipped_sums(chunk, owners)]
            totals = [a + b for a, b in zip(totals, sums, strict=True)] if totals else sums
        return [np.asarray(total) for total in totals]


def noisy_sums(units: Units, query: Query, noise_multiplier: float) -> Noisy:
    sums, deviation, stream = query.exact(units), noise_multiplier * query.sensitivity, SecureStream()
    for array in sums:
        stream.add_noise(torch.from_numpy(array).view(-1), deviation)
    # Without privacy, estimators still need a scale below which a sum counts as nothing.
    return Noisy(sums, deviation or 1e-7)


@dataclass(frozen=True)
class Histogram:
    """One histogram's entries for a chunk of data. An entry depends on its own unit alone."""

    size: int
    bins: np.ndarray
    # The row that each entry belongs to. By default there is an entry a row.
    rows: np.ndarray | None = None
    # An entry weighs 1 / max(cap, its unit's entries). A larger cap comes closer to weighing entries alike.
    cap: float = 1.0
    # Summed in place of ones, after clamping to [-1, 1].
    values: np.ndarray | None = None


@dataclass(frozen=True)
class Histograms(Query):
    """`count` histograms, in each of which a unit weighs at most 1 in L1 norm, and so in L2 norm."""

    count: int
    tabulate: Callable[[Episodes, np.ndarray], Iterable[Histogram]]

    @property
    def sensitivity(self) -> float:
        return math.sqrt(self.count)

    def clipped_sums(self, chunk: Episodes, owners: np.ndarray) -> Iterable[np.ndarray]:
        for _, histogram in zip(range(self.count), self.tabulate(chunk, owners), strict=True):
            of = owners if histogram.rows is None else owners[histogram.rows]
            weights = 1 / np.maximum(np.bincount(of), max(1.0, histogram.cap))[of]
            if histogram.values is not None:
                weights *= np.nan_to_num(histogram.values).clip(-1, 1)
            yield np.bincount(histogram.bins.clip(0, histogram.size - 1), weights, histogram.size)


# From a chunk and each row's unit: some of its rows in rising order, and two vectors for each of those.
Factors = Callable[[Episodes, np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Products(Query):
    """One matrix. A unit adds up the outer products of its rows' vectors, and that sum is clipped."""

    factors: Factors
    clip: float
    width: int = 0

    @property
    def sensitivity(self) -> float:
        return float(np.clip(np.nan_to_num(self.clip), *CLIP_LIMITS))

    def clipped_sums(self, chunk: Episodes, owners: np.ndarray) -> Iterable[np.ndarray]:
        rows, left, right = self.factors(chunk, owners)
        total, clip = np.zeros((left.shape[1], right.shape[1])), self.sensitivity
        for _, norms, parts in _by_unit(rows, left, right, owners):
            kept = slice(None) if np.isfinite(norms).all() else np.isfinite(norms)
            scale = (1 - 1e-9) * clip / np.maximum(norms[kept], clip)
            # What is added is what was measured, so rows that cancel cannot swamp the other units.
            last = parts[-1][kept] * scale[:, None, None]
            total += parts[0][kept, 0].T @ last[:, 0] if len(parts) == 2 else last.sum(0)
        return [total]


# From a chunk and each row's unit: some of its rows, and a sparse vector for each of those.
Entries = Callable[[Episodes, np.ndarray], tuple[np.ndarray, sparse.csr_array]]


@dataclass(frozen=True)
class Cells(Query):
    """One long vector, of which a row touches few cells. A unit adds up its rows, and that sum is clipped."""

    entries: Entries
    clip: float
    width: int = 0

    @property
    def sensitivity(self) -> float:
        return float(np.clip(np.nan_to_num(self.clip), *CLIP_LIMITS))

    def clipped_sums(self, chunk: Episodes, owners: np.ndarray) -> Iterable[np.ndarray]:
        vectors, norms = unit_cells(*self.entries(chunk, owners), owners)
        return [vectors.T @ ((1 - 1e-9) * self.sensitivity / np.maximum(norms, self.sensitivity))]


def unit_cells(
    rows: np.ndarray, entries: sparse.csr_array, owners: np.ndarray
) -> tuple[sparse.csr_array, np.ndarray]:
    """Each unit's vector, and the norm that `Cells` clips."""
    members = (np.ones(len(rows)), (owners[rows], np.arange(len(rows))))
    vectors = sparse.csr_array(members, shape=(owners[-1] + 1, len(rows))) @ entries
    # Within these limits no square overflows, and one that underflows is far below any clip norm.
    vectors.data = np.nan_to_num(vectors.data).clip(-1e100, 1e100)
    return vectors, np.sqrt(vectors.power(2).sum(1))


def unit_norms(rows: np.ndarray, left: np.ndarray, right: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """The norm that `Products` clips, at each unit's first row of these, and 0 at every other row."""
    result = np.zeros(len(owners))
    for firsts, norms, _ in _by_unit(rows, left, right, owners):
        result[firsts] = norms
    return result


def _by_unit(
    rows: np.ndarray, left: np.ndarray, right: np.ndarray, owners: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, tuple[np.ndarray, ...]]]:
    """Units with equally many rows: their first rows, norms, and matrices, or for one row its factors."""
    if (np.diff(rows, prepend=0) < 0).any():
        raise ValueError("The rows must rise, or one unit would pass for several.")
    left, right = np.asarray(left, np.float64), np.asarray(right, np.float64)
    firsts = np.flatnonzero(np.diff(owners[rows], prepend=-1))
    counts = np.diff(firsts, append=len(rows))
    for count in np.unique(counts):
        alike = firsts[counts == count]
        cells = count * (left.shape[1] + right.shape[1]) + (count > 1) * left.shape[1] * right.shape[1]
        for part in np.array_split(alike, -(-len(alike) * cells // 2**18)):
            a, b = (x[part[:, None] + np.arange(count)] for x in (left, right))
            with np.errstate(all="ignore"):
                matrices = (a, b) if count == 1 else (a.mT @ b,)
                squares = math.prod(_squared_norms(m) for m in matrices)
            yield rows[part], np.sqrt(squares), matrices


def _squared_norms(matrices: np.ndarray) -> np.ndarray:
    """Upper bounds, which are 0 only for a matrix of zeros."""
    squares = np.einsum("uij,uij->u", matrices, matrices)
    tiny = squares < UNDERFLOW
    squares[tiny] += UNDERFLOW * matrices[tiny].any((1, 2))
    return squares
