"""How each number column is modelled: from its range, a histogram over it, and counts of recurring values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.layout import Column, Layout
from privorl.data.rows import row_columns
from privorl.method.encoding.ranges import Range, estimate_ranges, with_rare_rewards
from privorl.method.pool import Pool
from privorl.method.significance import threshold
from privorl.model.codec import tolerance
from privorl.model.encoding import Scale
from privorl.privacy.sums import Histogram, Histograms

BINS = 12
# Bins crowd toward zero, at these shares of the largest size, to show a skew.
NEAR_ZERO = 4.0 ** np.arange(-6, -1)
CHANGES = 2.0 ** np.arange(-14, 3)
# An integer column with no more values than this is modelled by classes alone.
FEW_INTEGERS = 12
# A category with more values than this is modelled as two digits.
MANY_VALUES = 256
# The share of a column that a value needs to be a class of its own: at zero or an end, and elsewhere.
ANCHOR_SHARE, ATOM_SHARE = 0.02, 0.1
# Of a column that is released with no values.
BLANK = Scale(span=(0.0, 0.0), continuous=False)
# Seconds in the usual spacings of dates.
SPACINGS = np.r_[1:60, 60:3600:60, 3600:172_801:1800]


def bounds(layout: Layout, column: Column) -> tuple[float | None, float | None]:
    """The declared ones. Those of a table's time also bound its start and its gaps."""
    grid = layout.table and layout.table.time_grid
    if not column.clock or not grid or not math.isfinite(grid.last - grid.first):
        return column.low, column.high
    return (grid.first, grid.last) if column.clock == "start" else (0.0, grid.last - grid.first)


def needs_range(layout: Layout, column: Column) -> bool:
    """Whether only the data can tell where the column's values lie."""
    return column.kind != "category" and None in bounds(layout, column)


def find_ranges(pool: Pool, layout: Layout) -> dict[int, Range]:
    """By the column's place, for the number columns whose range was found."""
    columns = layout.columns
    numbers = [
        i for i, c in enumerate(columns) if c.kind != "category" and (c.low is None or c.low != c.high)
    ]
    if not numbers:
        return {}

    def values(chunk: Episodes, _: np.ndarray) -> list[np.ndarray]:
        raw = row_columns(chunk)
        return [raw[i] for i in numbers]

    rewards = pool.part(0.1) if numbers[-1] == len(columns) - 1 else None
    whole, needed = (
        [columns[i].kind == "integer" for i in numbers],
        [needs_range(layout, columns[i]) for i in numbers],
    )
    ranges = estimate_ranges(pool, values, whole, needed, search_share=0.65)
    if rewards:
        ranges[-1] = with_rare_rewards(rewards, ranges[-1])
    # A column with bounds need not be left blank, however few units have a value in it.
    found = zip(numbers, ranges, needed, strict=True)
    return {i: reach for i, reach, unbounded in found if reach and (unbounded or not reach.blank)}


def estimate_scales(pool: Pool, layout: Layout) -> tuple[Layout, tuple[Scale, ...]]:
    """Also marks a table's times and dates as whole numbers where they are."""
    ranges = find_ranges(pool, layout)
    estimates = [_Estimate.of(layout, i, reach) for i, reach in ranges.items() if not reach.blank]
    found = [estimate for estimate in estimates if not estimate.constant]
    if found:
        query = Histograms(len(found), lambda chunk, _: (e.histogram(chunk) for e in found))
        noisy = pool.sum(query, pool.left * 0.4)
        for estimate, counts in zip(found, noisy.sums, strict=True):
            estimate.read_histogram(counts, noisy.deviation)
        count = sum(1 + estimate.moves for estimate in found)
        noisy = pool.sum(Histograms(count, lambda *asked: (h for e in found for h in e.details(*asked))))
        answers = iter(noisy.sums)
        for estimate in found:
            estimate.read_points(next(answers), noisy.deviation)
            if estimate.moves:
                estimate.read_changes(next(answers), noisy.deviation)
    scales = dict.fromkeys(ranges, BLANK) | {estimate.index: estimate.scale() for estimate in estimates}
    whole, split = {estimate.index for estimate in estimates if estimate.whole}, len(layout.observations)
    columns = tuple(
        column.model_copy(update={"kind": "integer"}) if i in whole else column
        for i, column in enumerate(layout.columns)
    )
    layout = layout.model_copy(update={"observations": columns[:split], "actions": columns[split:-1]})
    return layout, tuple(scales.get(i) or blind(layout, column) for i, column in enumerate(columns))


def blind(layout: Layout, column: Column) -> Scale:
    """From the declared bounds alone."""
    if len(column.values) > MANY_VALUES:
        return Scale(deviation=0.5, radix=math.isqrt(len(column.values)) + 1)
    low, high = bounds(layout, column)
    if low is None:
        low = -1.0 if high is None else high - max(2.0, abs(high))
    if high is None:
        high = low + max(2.0, abs(low))
    if column.kind == "integer" and high - low < FEW_INTEGERS:
        atoms = tuple(np.arange(math.ceil(low), high + 0.5).tolist())
        return Scale(low=low, high=high, mean=(low + high) / 2, atoms=atoms, continuous=False)
    return Scale(low=low, high=high, mean=(low + high) / 2, deviation=(high - low) / 4 or 1.0)


@dataclass
class _Estimate:
    """What is known of one column. Methods that take a chunk see data, and the others only noisy sums."""

    index: int
    column: Column
    reach: Range
    moves: bool
    is_reward: bool
    is_time: bool
    of_table: bool
    # What no value passes: the declared bounds, and zero if no value was seen beyond it.
    floor: float
    ceiling: float
    knee: float | None = None
    mean: float = 0.0
    deviation: float = 1.0
    change: float = math.inf
    sticky: bool = False
    atoms: tuple[float, ...] = ()
    continuous: bool = True
    whole: bool = False

    @classmethod
    def of(cls, layout: Layout, index: int, reach: Range) -> "_Estimate":
        column, schema = layout.columns[index], layout.table
        entry = schema and (schema.observations | schema.actions).get(column.name)
        floor = -math.inf if column.low is None else column.low
        ceiling = math.inf if column.high is None else column.high
        ends = {name: getattr(reach, name) for name in ("low", "high", "inner_low", "inner_high")}
        reach = replace(reach, **{name: min(max(end, floor), ceiling) for name, end in ends.items()})
        is_time = bool(column.clock or (entry and entry.type == "date"))
        return cls(
            index,
            column,
            reach,
            moves=index < len(layout.observations) and not column.static,
            is_reward=index == len(layout.columns) - 1,
            is_time=is_time,
            of_table=schema is not None,
            floor=max(floor, 0.0) if reach.low >= 0 else floor,
            ceiling=min(ceiling, 0.0) if reach.high <= 0 and reach.low < 0 else ceiling,
            whole=is_time and reach.low == reach.high and reach.low % 1 == 0,
        )

    @property
    def constant(self) -> bool:
        return self.reach.low == self.reach.high

    @property
    def width(self) -> float:
        return max(self.reach.high - self.reach.low, 1e-13 * abs(self.reach.high), 1e-30)

    def widened(self, share: float) -> tuple[float, float]:
        room = share * self.width
        return max(self.reach.low - room, self.floor), min(self.reach.high + room, self.ceiling)

    def _warp(self, x: np.ndarray | float) -> np.ndarray:
        x = np.clip(np.asarray(x, np.float64), *self.widened(self.reach.room))
        return np.arcsinh(x / self.knee) if self.knee else x

    @property
    def warped_width(self) -> float:
        return float(np.ptp(self._warp(np.array([self.reach.low, self.reach.high])))) or self.width

    def _edges(self) -> np.ndarray:
        low, high = self.widened(0.3)
        edges = np.linspace(low, max(high, low + self.width), BINS + 1)
        if self.is_reward or 0 in (self.floor, self.ceiling):
            near = max(abs(low), abs(high)) * np.r_[-NEAR_ZERO, NEAR_ZERO]
            edges = np.union1d(edges, near[(self.reach.low < near) & (near < self.reach.high)])
        return edges

    def histogram(self, chunk: Episodes) -> Histogram:
        """The last bin holds exact zeros."""
        x, edges = row_columns(chunk)[self.index], self._edges()
        rows = np.flatnonzero(~np.isnan(x))
        bins = np.where(x[rows] == 0, len(edges) - 1, np.searchsorted(edges[1:-1], x[rows]))
        return Histogram(len(edges), bins, rows)

    def read_histogram(self, counts: np.ndarray, noise: float) -> None:
        edges = self._edges()
        middles, others = (edges[:-1] + edges[1:]) / 2, counts[:-1]
        largest, clear = max(-self.reach.low, self.reach.high), threshold(noise * len(counts) ** 0.5)
        if others.sum() > clear and len(edges) > BINS + 1:
            order = np.argsort(np.abs(middles))
            median = abs(middles[order][np.argmax(others[order].cumsum() >= others.sum() / 2)])
            # A task's reward matters in its own units, so less of it is squeezed.
            of_task = self.is_reward and not self.of_table
            if median < largest / (12 if of_task else 6):
                self.knee = float(max(median / 2, largest / (64 if of_task else 4096)))
        # Where zero is the rule, the scale has to come from the other values.
        zeros = counts[-1] if edges[0] <= 0 <= edges[-1] and not counts[-1] > others.sum() > clear else 0
        weights, values = np.append(others, zeros), self._warp(np.append(middles, 0))
        low, high = self._warp(np.array([self.reach.low, self.reach.high]))
        self.mean, self.deviation = float(low + high) / 2, self.warped_width / 4
        if weights.sum() > clear:
            self.mean = float(np.clip(weights @ values / weights.sum(), low, high))
            variance = weights @ np.square(values - self.mean) / weights.sum()
            # The floor keeps the tails in view, and a task often lives in them.
            self.deviation = float(np.sqrt(max(variance, 0)).clip(self.warped_width / 6, self.warped_width))

    def _candidates(self) -> np.ndarray:
        """Round numbers, which is where constants tend to be."""
        low, high = self.widened(0.3)
        digits = -math.floor(math.log10(self.width / 100))
        digits = min(digits, 0) if self.column.kind == "integer" else digits
        grid = np.arange(math.floor(low * 10.0**digits), high * 10.0**digits + 1) / 10.0**digits
        usual = SPACINGS / 86_400 if self.column.clock == "gap" else []
        found = np.unique(np.r_[grid.round(digits), usual, 0, self.floor, self.ceiling])
        return found[(low <= found) & (found <= high)] + 0.0

    def details(self, chunk: Episodes, owners: np.ndarray) -> Iterator[Histogram]:
        x, candidates = row_columns(chunk)[self.index], np.append(self._candidates(), np.inf)
        rows = np.flatnonzero(~np.isnan(x))
        places = np.searchsorted((candidates[:-1] + candidates[1:]) / 2, x[rows]).clip(
            max=len(candidates) - 1
        )
        nearest = candidates.astype(x.dtype)[places]
        with np.errstate(invalid="ignore"):
            hit = np.abs(x[rows] - nearest) <= tolerance(self.column) * np.abs(nearest)
        # After the candidates come the other whole numbers, and then the rest.
        bins = np.where(hit, places, len(candidates) - 1 + (x[rows] != x[rows].round()))
        if self.is_reward:
            # A rare reward is the task, so it counts in full however few of a unit's steps earn it.
            firsts = np.unique(owners[rows] * (len(candidates) + 1) + bins, return_index=True)[1]
            rows, bins = rows[firsts], bins[firsts]
        yield Histogram(len(candidates) + 1, bins, rows)
        if self.moves:
            change = (self._warp(chunk.next_observations[:, self.index]) - self._warp(x)) / self.warped_width
            rows = np.flatnonzero(~np.isnan(change) & ~chunk.at_ends(~chunk.has_final))
            of, squares = owners[rows], np.square(change[rows])
            # A unit's steps all vote for its root mean square, so that a short burst of motion counts.
            typical = np.sqrt(np.bincount(of, squares) / np.bincount(of, squares > 0).clip(1))[of]
            yield Histogram(1 + len(CHANGES), (squares > 0) * (1 + np.searchsorted(CHANGES, typical)), rows)

    def read_points(self, counts: np.ndarray, noise: float) -> None:
        candidates, (low, high) = self._candidates(), self.widened(0.3)
        if self.column.kind == "integer":
            if self.ceiling - self.floor < FEW_INTEGERS:
                low, high = self.floor, self.ceiling
            if self.reach.high - self.reach.low < FEW_INTEGERS:
                self.atoms = tuple(np.arange(math.ceil(low), max(high, math.ceil(low)) + 1e-6).tolist())
                self.continuous = False
                return
        sure = np.where(counts > threshold(noise, len(counts)), counts, 0)
        # The units that hold faint candidates add to the rest, however noisy that sum is.
        rest = counts[sure == 0].sum()
        sure[-1] += rest if rest > threshold(noise * len(counts) ** 0.5) else 0
        ends = (
            (candidates <= self.reach.inner_low) | (candidates >= self.reach.inner_high) | (candidates == 0)
        )
        recurs = sure[:-2] > np.where(ends, ANCHOR_SHARE, ATOM_SHARE) * sure.sum()
        others = sure.sum() - sure[:-2][recurs].sum()
        # A rare value still counts where nothing but a few such values occur, as with a sparse reward.
        if not sure[-2:].any() and np.count_nonzero(sure) <= FEW_INTEGERS:
            recurs, others = sure[:-2] > 0, 0
        if self.column.clock == "gap":
            # Every episode's first row has no gap, however small a share of the rows that is.
            first = (candidates == 0) & ~recurs
            recurs, others = recurs | first, max(others - sure[:-2][first].sum(), 0)
        self.atoms = tuple(candidates[recurs].tolist())
        # Values that the atoms do not reach were seen by the search for the range.
        reached = self.atoms and self.atoms[0] <= self.reach.inner_low + self.width / 100
        self.continuous = bool(
            others or not reached or self.atoms[-1] < self.reach.inner_high - self.width / 100
        )
        fractions = np.r_[candidates % 1 != 0, False, True]
        # One fraction that stands out is lost in the noise of them all.
        together = counts[fractions].sum() > threshold(noise * fractions.sum() ** 0.5)
        fractional = together or sure[:-1][fractions[:-1]].any() or counts[-1] > threshold(noise, len(counts))
        self.whole = bool(self.is_time and sure.any() and not fractional and math.ceil(low) <= high)

    def read_changes(self, counts: np.ndarray, noise: float) -> None:
        sure = np.where(counts > threshold(noise, len(counts)), counts, 0)
        if sure[1:].any():
            # Each bin is an octave, and named by its upper edge.
            size = 0.72 * math.sqrt(sure[1:] @ CHANGES**2 / sure[1:].sum())
            self.change = size * self.warped_width / self.deviation
        self.sticky = bool(sure[0] > sure[1:].sum())

    def scale(self) -> Scale:
        if self.constant:
            value = round(self.reach.low) if self.column.kind == "integer" else self.reach.low
            return Scale(
                low=value, high=value, span=(value, value), mean=value, atoms=(value,), continuous=False
            )
        low, high = self.widened(self.reach.room)
        # Values pile up at a true limit, such as a top speed.
        if self.atoms and self.continuous:
            low = self.atoms[0] if self.reach.low <= self.atoms[0] <= self.reach.inner_low else low
            high = self.atoms[-1] if self.reach.inner_high <= self.atoms[-1] <= self.reach.high else high
        if self.whole or self.column.kind == "integer":
            low, high = math.ceil(low), max(math.ceil(low), math.floor(high))
        if len(self.atoms) == 1 and not self.continuous:
            self.knee, self.mean, self.deviation = None, self.atoms[0], 1.0
        # The correlation of one step with the next follows from how far the value moves.
        carry = max(1 - self.change**2 / 2, 0.0)
        persistent = carry > 0.8
        return Scale(
            low=min((low, *self.atoms)),
            high=max((high, *self.atoms)),
            span=(self.reach.low, self.reach.low + self.width),
            knee=self.knee,
            mean=self.mean,
            deviation=self.deviation,
            carry=1.0 if persistent else carry,
            change=self.change if persistent else math.sqrt(1 - carry**2),
            atoms=self.atoms,
            continuous=self.continuous,
            sticky=self.sticky and self.continuous,
        )
