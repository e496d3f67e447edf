"""Noisy means of products, clipped where the units thin out, and whitening by them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from privorl.data.episodes import Episodes
from privorl.method.pool import Pool
from privorl.method.significance import threshold
from privorl.model.encoding import Encoding
from privorl.privacy.noise import SecureStream
from privorl.privacy.sums import (
    Cells,
    Entries,
    Factors,
    Histogram,
    Histograms,
    Products,
    unit_cells,
    unit_norms,
)

# Units' norms are counted in octaves, this far either side of a guess.
OCTAVES = 7
NORMS_SHARE = 0.15
# A sum reads about this many rows. More would add time, and little beside the noise.
ROWS = 60_000
# From a chunk, rows and their weights. A usual unit's weights add up to one.
Rows = Callable[[Episodes], tuple[np.ndarray, np.ndarray]]
# From a chunk and those rows, two vectors for each. Their outer products are averaged.
Vectors = Callable[[Episodes, np.ndarray], tuple[np.ndarray, np.ndarray]]
# From a chunk and each row's unit: each unit's norm at one of its rows, and 0 at the others.
Norms = Callable[[Episodes, np.ndarray], np.ndarray]


def every_step(encoding: Encoding, count: int, most: int = ROWS) -> Rows:
    # One row says little of a unit, so each gives a few, unless there are more units than rows to read.
    few = 4 * min(1.0, most / count) * (encoding.steps_per_unit > 1)
    rate = min(1.0, max(most / count, few) / encoding.steps_per_unit)

    def rows(chunk: Episodes) -> tuple[np.ndarray, np.ndarray]:
        # Endings are rare and matter, so all of them are read.
        endings = chunk.offsets[1:][chunk.terminated] - 1
        taken = np.union1d(SecureStream().poisson(chunk.steps, rate), endings)
        return taken, np.where(np.isin(taken, endings), 1, 1 / rate) / encoding.steps_per_unit

    return rows


@dataclass(frozen=True)
class Mean:
    value: np.ndarray
    # The noise's deviation in each entry.
    noise: float
    clip: float


@dataclass(frozen=True)
class Means:
    """Asks a pool for means over the units."""

    pool: Pool
    rows: Rows

    def __call__(self, vectors: Vectors, share: float, size: int, guess: float) -> Mean:
        """Clips at a private quantile of the norms, so that the noise shrinks as residuals do.

        `size` is the number of entries, and `guess` a rough norm for one unit.
        """
        factors = self._factors(vectors)
        clip = self._clip(lambda *at: unit_norms(*factors(*at), at[1]), share, size, guess)
        return self.clipped(vectors, (1 - NORMS_SHARE) * share, clip)

    def cells(self, entries: Entries, share: float, size: float, guess: float, width: int = 0) -> Mean:
        """The same for sparse vectors. `size` is the number of their entries that matter."""

        def norms(chunk: Episodes, owners: np.ndarray) -> np.ndarray:
            firsts = np.diff(owners, prepend=-1) > 0
            return firsts * unit_cells(*entries(chunk, owners), owners)[1][owners]

        clip = self._clip(norms, share, size, guess)
        return self._mean(Cells(entries, clip, width), (1 - NORMS_SHARE) * share)

    def clipped(self, vectors: Vectors, share: float, clip: float) -> Mean:
        return self._mean(Products(self._factors(vectors), clip), share)

    def _mean(self, query: Products | Cells, share: float) -> Mean:
        total, count = self.pool.sum(query, share), self.pool.curator.count
        return Mean(total.sums[0] / count, total.deviation / count, query.clip)

    def _clip(self, norms: Norms, share: float, size: float, guess: float) -> float:
        middles = guess * 2.0 ** np.arange(-OCTAVES, OCTAVES + 1)

        def tabulate(chunk: Episodes, owners: np.ndarray) -> list[Histogram]:
            own = norms(chunk, owners)
            rows = np.flatnonzero(own)
            return [Histogram(len(middles), np.searchsorted(middles[1:] / 2**0.5, own[rows]), rows)]

        counts = self.pool.sum(Histograms(1, tabulate), NORMS_SHARE * share)
        # Clipping one more unit should cost as much in bias as it saves in noise (Amin et al. 2019).
        clipped = 2 * size**0.5 * counts.deviation * (NORMS_SHARE / (1 - NORMS_SHARE)) ** 0.5
        return upper_quantile(counts.sums[0], counts.deviation, clipped, middles)

    def _factors(self, vectors: Vectors) -> Factors:
        def factors(chunk: Episodes, _: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            rows, weights = self.rows(chunk)
            left, right = vectors(chunk, rows)
            return rows, left, right * weights[:, None]

        return factors


def upper_quantile(counts: np.ndarray, noise: float, beyond: float, middles: np.ndarray) -> float:
    """The norm that about `beyond` units pass, looking no further than one bin past those that stand out."""
    peak = int(np.convolve(counts, [1, 2, 1], "same").argmax())
    last = max([peak, *np.flatnonzero(counts > threshold(noise, len(counts)))])
    sure = np.where(
        abs(np.arange(len(counts)) - (peak + last - 1) / 2) <= (last - peak + 3) / 2, counts.clip(1e-9), 0
    )
    above = np.append(sure[::-1].cumsum()[::-1], 0)
    wanted = min(max(beyond, 1e-3), 0.3 * above[0])
    place = int(np.flatnonzero(above > wanted)[-1])
    return float(middles[place] * 2 ** (0.5 - (wanted - above[place + 1]) / sure[place]))


def spectrum(gram: Mean, ridge: np.ndarray | float = 0.0) -> tuple[np.ndarray, np.ndarray, float]:
    """A noisy symmetric matrix's eigenvalues and eigenvectors, and how far noise may move the values."""
    values, vectors = np.linalg.eigh((gram.value + gram.value.T) / 2 + ridge)
    # Wigner's semicircle, for entries that are each the mean of two draws.
    return values, vectors, gram.noise * (2 * len(values)) ** 0.5


def shrunk(values: np.ndarray, doubt: float) -> np.ndarray:
    """Eigenvalues, each moved toward their mean by about as much as noise has spread them."""
    level = max(values.mean(), doubt / 2, 1e-12)
    excess = values - level
    return (level + np.sign(excess) * (np.abs(excess) - doubt / 2).clip(0)).clip(max(doubt / 2, 1e-6 * level))


def power(values: np.ndarray, vectors: np.ndarray, exponent: float) -> np.ndarray:
    """The symmetric form, which no choice of the eigenvectors' signs can change between processes."""
    return (vectors * values**exponent) @ vectors.T
