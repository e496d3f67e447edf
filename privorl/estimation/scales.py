"""Ranges, scales and recurring values of the number columns, in four noisy passes that narrow in."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.layout import Column, Layout
from privorl.estimation.support import occupied, pooled
from privorl.models.encoding import Scale
from privorl.privacy.sums import Histogram, Histograms, Noisy, Query

LOWEST_POWER, HIGHEST_POWER = -30, 62
POWERS = 2.0 ** np.arange(LOWEST_POWER, HIGHEST_POWER + 1)
LINEAR_BINS = 32
CHANGE_POWERS = 2.0 ** np.arange(-18, 2)
# An integer column with no more values than this is modelled by classes alone.
FEW_INTEGERS = 12
Measure = Callable[[str, Query], Noisy]


def estimate_scales(layout: Layout, count: int, measure: Measure) -> tuple[Layout, tuple[Scale, ...]]:
    """Also marks a table's times and dates as whole numbers where they are."""
    estimates = {i: _Estimate(layout, i, count) for i, c in enumerate(layout.columns) if c.kind != "category"}

    def all_columns(tabulate: Callable[[_Estimate, Episodes], Iterator[Histogram]]) -> Query:
        size = sum(3 + e.moves if tabulate is _Estimate.moments else 1 for e in estimates.values())
        return Histograms(size, lambda chunk, _: (h for e in estimates.values() for h in tabulate(e, chunk)))

    for name, tabulate, read in _PASSES:
        noisy = measure(name, all_columns(tabulate))
        tables = iter(noisy.sums)
        for estimate in estimates.values():
            read(estimate, tables, noisy.deviation)

    columns = [
        column.model_copy(update={"kind": "integer"}) if i in estimates and estimates[i].whole else column
        for i, column in enumerate(layout.columns)
    ]
    split = len(layout.observations)
    settled = {"observations": tuple(columns[:split]), "actions": tuple(columns[split:-1])}
    scales = tuple(estimates[i].scale() if i in estimates else Scale() for i in range(len(columns)))
    return layout.model_copy(update=settled), scales


@dataclass
class _Estimate:
    """What is known of one column. Methods that take a chunk see data; the others see only noisy tables."""

    layout: Layout
    index: int
    count: int
    low: float = -1.0
    high: float = 1.0
    knee: float | None = None
    # Mostly zero, so that the scale must come from the other values.
    sparse: bool = False
    # Where the bulk of the (unskewed) values lies.
    window: tuple[float, float] = (-1.0, 1.0)
    mean: float = 0.0
    deviation: float = 1.0
    change: float = math.inf
    sticky: bool = False
    candidates: list[float] = field(default_factory=list)
    atoms: tuple[float, ...] = ()
    continuous: bool = True
    whole: bool = False

    @property
    def column(self) -> Column:
        return self.layout.columns[self.index]

    @property
    def moves(self) -> bool:
        return self.index < len(self.layout.observations) and not self.column.static

    @property
    def is_time(self) -> bool:
        schema = self.layout.table
        entry = schema and (schema.observations | schema.actions).get(self.column.name)
        return bool(self.column.clock or (entry and entry.type == "date"))

    def _raw(self, chunk: Episodes) -> np.ndarray:
        split = len(self.layout.observations)
        if self.index < split:
            return chunk.observations[:, self.index]
        return (
            chunk.actions[:, self.index - split]
            if self.index - split < chunk.actions.shape[1]
            else chunk.rewards
        )

    def _warp(self, x: np.ndarray | float) -> np.ndarray:
        x = np.clip(np.asarray(x, np.float64), self.low, self.high)
        return np.arcsinh(x / self.knee) if self.knee else x

    def _unwarp(self, x: float) -> float:
        return math.sinh(x) * self.knee if self.knee else x

    def _positions(self, chunk: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """The rows that inform the scale, and where they lie in the window, from 0 to 1."""
        x = self._raw(chunk)
        rows = np.flatnonzero(~np.isnan(x) & ((x != 0) | (not self.sparse)))
        return rows, ((self._warp(x[rows]) - self.window[0]) / (self.window[1] - self.window[0])).clip(0, 1)

    def magnitudes(self, chunk: Episodes) -> Iterator[Histogram]:
        x = self._raw(chunk)
        rows = np.flatnonzero(~np.isnan(x))
        x = x[rows]
        # Bin 0 is zero, then come the octaves of positive values, then those of negative ones.
        octave = np.searchsorted(POWERS, np.abs(x)).clip(max=len(POWERS) - 1)
        yield Histogram(1 + 2 * len(POWERS), np.where(x == 0, 0, 1 + octave + (x < 0) * len(POWERS)), rows)

    def read_magnitudes(self, tables: Iterator[np.ndarray], noise: float) -> None:
        table, column = next(tables), self.column
        zero, sides = table[0], table[1:].reshape(2, -1)
        spans = _occupied_octaves(sides, noise)
        # Where noise could hide a tail, leave room for one.
        room = 1 if noise < 2e-4 * self.count else 2
        points = [0.0] if zero > 3.5 * noise else []
        for sign, span in zip((1, -1), spans, strict=True):
            if span:
                inner = sign * POWERS[span[0]] / 2 / room if span[0] else 0.0
                points += [inner, sign * POWERS[span[1]] * room]
                self.candidates.append(sign * POWERS[span[1]])
        low, high = (min(points), max(points)) if points else (-1.0, 1.0)
        if low == high:
            low, high = -1.0, 1.0
        self.low = float(low if column.low is None else column.low)
        self.high = float(high if column.high is None else column.high)
        if self.low >= self.high and (column.low is None or column.high is None):
            reach = max(1.0, abs(self.low), abs(self.high))
            self.low, self.high = (
                (self.high - reach, self.high) if column.low is None else (self.low, self.low + reach)
            )
        if column.kind == "integer":
            self.low, self.high = math.ceil(self.low), max(math.ceil(self.low), math.floor(self.high))

        masses = [
            side[span[0] : span[1] + 1].clip(0) for side, span in zip(sides, spans, strict=True) if span
        ]
        self.sparse = bool(masses) and zero > sum(mass.sum() for mass in masses)
        if len(masses) == 1:
            first, last = spans[0] or spans[1]  # type: ignore[misc]
            median = first + int(np.searchsorted(masses[0].cumsum(), masses[0].sum() / 2))
            if last - median >= 4:
                # A reward matters in its own units, so less of it is squeezed.
                octaves = 6 if self.column is self.layout.reward else 12
                self.knee = float(POWERS[max(median - 1, last - octaves)])
        self.window = _interval(float(self._warp(self.low)), float(self._warp(self.high)))

    def histogram(self, chunk: Episodes) -> Iterator[Histogram]:
        rows, positions = self._positions(chunk)
        yield Histogram(LINEAR_BINS, (positions * LINEAR_BINS).astype(np.int64), rows)

    def read_histogram(self, tables: Iterator[np.ndarray], noise: float) -> None:
        table = next(tables)
        edges = np.linspace(*self.window, LINEAR_BINS + 1)
        mode = int(table.argmax())
        self.candidates.append(_roundest(self._unwarp(edges[mode]), self._unwarp(edges[mode + 1])))
        if span := occupied(table, noise):
            self.window = float(edges[max(span[0] - 1, 0)]), float(edges[min(span[1] + 2, LINEAR_BINS)])

    def moments(self, chunk: Episodes) -> Iterator[Histogram]:
        rows, positions = self._positions(chunk)
        x, bins = 2 * positions - 1, np.zeros(len(rows), np.int64)
        yield from (
            Histogram(1, bins, rows),
            Histogram(1, bins, rows, values=x),
            Histogram(1, bins, rows, values=x * x),
        )
        if self.moves:
            change = np.abs(self._warp(chunk.next_observations[:, self.index]) - self._warp(self._raw(chunk)))
            rows = np.flatnonzero(~np.isnan(change) & ~chunk.at_ends(~chunk.has_final))
            change = change[rows] / (self.window[1] - self.window[0])
            bins = np.where(change == 0, 0, 1 + np.searchsorted(CHANGE_POWERS, change))
            yield Histogram(1 + len(CHANGE_POWERS), bins, rows)

    def read_moments(self, tables: Iterator[np.ndarray], noise: float) -> None:
        count, total, squares = (float(next(tables)[0]) for _ in range(3))
        count = max(count, 3 * noise)
        mean, half = min(max(total / count, -1), 1), (self.window[1] - self.window[0]) / 2
        variance = min(max(squares / count - mean**2, noise / count, 1e-6), 1)
        self.mean, self.deviation = self.window[0] + half * (1 + mean), half * math.sqrt(variance)
        if self.sparse:
            self.deviation = max(self.deviation, abs(self.mean) / 3)
        doubt = 4 * half * noise / count
        self.candidates.append(_roundest(self._unwarp(self.mean - doubt), self._unwarp(self.mean + doubt)))
        if self.moves:
            table = next(tables)
            mass = np.zeros(len(CHANGE_POWERS))
            if span := occupied(table[1:], noise):
                mass[span[0] : span[1] + 1] = table[1 + span[0] : 2 + span[1]].clip(0)
            if mass.any():
                self.change = (
                    2 * half * 0.72 * math.sqrt(mass @ CHANGE_POWERS**2 / mass.sum()) / self.deviation
                )
            self.sticky = table[0] > max(mass.sum(), 4 * noise)
        proposed = {0.0, 1.0, -1.0, self.low, self.high, *self.candidates}
        if self.column.kind == "integer":
            few = self.high - self.low < FEW_INTEGERS
            proposed = set(np.arange(self.low, self.high + 1)) if few else {x for x in proposed if x % 1 == 0}
        self.candidates = sorted(float(x) for x in proposed if self.low <= x <= self.high)

    def points(self, chunk: Episodes) -> Iterator[Histogram]:
        x = self._raw(chunk)
        rows = np.flatnonzero(~np.isnan(x))
        x = x[rows]
        # After the candidates come the other whole numbers, and then the rest.
        bins = len(self.candidates) + (x != np.round(x))
        for n, candidate in reversed(list(enumerate(self.candidates))):
            bins[x == candidate] = n
        yield Histogram(len(self.candidates) + 2, bins, rows)

    def read_points(self, tables: Iterator[np.ndarray], noise: float) -> None:
        table, candidates = next(tables), np.array(self.candidates)
        if self.column.kind == "integer" and self.high - self.low < FEW_INTEGERS:
            self.atoms, self.continuous = tuple(self.candidates), False
            return
        counts = table[:-2]
        others = table[-2:].sum()
        # A rare value still counts when little else occurs, as with a sparse reward.
        recurring = (counts > 4 * noise) & (counts > min(0.02 * table.sum(), 0.25 * others))
        self.atoms = tuple(candidates[recurring].tolist())
        self.continuous = bool(not self.atoms or others > min(4 * noise, 0.2 * table.sum()))
        fractional = table[-1] + counts[candidates % 1 != 0].sum()
        if self.is_time and fractional < min(4 * noise, 0.3 * table.sum()) and self.high - self.low >= 1:
            self.whole, self.low, self.high = True, math.ceil(self.low), math.floor(self.high)
            self.atoms = tuple(atom for atom in self.atoms if atom % 1 == 0)

    def scale(self) -> Scale:
        # The correlation of one step with the next follows from how far the value moves.
        carry = max(1 - self.change**2 / 2, 0.0)
        persistent = carry > 0.8
        return Scale(
            low=self.low,
            high=self.high,
            knee=self.knee,
            mean=self.mean,
            deviation=self.deviation,
            carry=1.0 if persistent else carry,
            change=self.change if persistent else math.sqrt(1 - carry**2),
            atoms=self.atoms,
            continuous=self.continuous,
            sticky=bool(self.sticky and self.continuous),
        )


_PASSES = (
    ("ranges", _Estimate.magnitudes, _Estimate.read_magnitudes),
    ("histograms", _Estimate.histogram, _Estimate.read_histogram),
    ("moments", _Estimate.moments, _Estimate.read_moments),
    ("points", _Estimate.points, _Estimate.read_points),
)


def _occupied_octaves(sides: np.ndarray, noise: float) -> list[tuple[int, int] | None]:
    """For each sign. Weak evidence counts only near strong evidence.

    Among so many empty bins noise often passes for data, and one false high octave squashes the column.
    """
    strong = sides > 5.5 * noise
    if not strong.any():
        sums = np.stack([pooled(side) for side in sides])
        strong = sums == sums.max()
    octaves, spans = np.arange(len(POWERS)), []
    for side, own in zip(sides, strong, strict=True):
        anchors, reach = (octaves[own], 6) if own.any() else (octaves[strong.any(0)], 2)
        near = (anchors[0] - reach <= octaves) & (octaves <= anchors[-1] + reach)
        spans.append(occupied(side * near, noise))
    return spans


def _interval(low: float, high: float) -> tuple[float, float]:
    return (low, high) if high > low else (low - max(1.0, abs(low)), high + max(1.0, abs(low)))


def _roundest(low: float, high: float) -> float:
    """The number with the fewest digits between the two, which is where constants tend to be."""
    middle = (low + high) / 2
    return next((x for digits in range(-18, 16) if low <= (x := round(middle, digits)) <= high), middle)
