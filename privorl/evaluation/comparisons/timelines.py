"""Whole episodes, for the statistics that a sample of single rows would distort."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.frame import Frame, Variable
from privorl.data.rows import row_steps, subsample
from privorl.evaluation.comparisons.quantities import (
    Quantity,
    contrasts,
    moving_columns,
)

# Larger data is sampled by whole episodes, of which it keeps at least this many.
MAX_ROWS, MIN_EPISODES = 500_000, 300
MAX_FOLLOWED = 6


def has_timelines(real: Frame) -> bool:
    return real.whole_episodes and real.data.lengths.max() > 1


def episodes_are_people(real: Episodes) -> bool:
    """A release does not say which episodes are one person's, so people are compared only if each has one."""
    return real.people is not None and real.people[-1] + 1 == len(real)


def followed_columns(real: Frame) -> list[int]:
    """What people earn and do. In a log without a reward or without actions, also what is measured."""
    columns = [*real.where("reward"), *real.where("action")]
    if not real.where("reward") or not real.where("action"):
        columns += moving_columns(real, "observation")
    return [i for i in columns if contrasts(real, i)][:MAX_FOLLOWED]


class Timelines:
    """Arrays here have a value for every row of the episodes, or one for every episode."""

    def __init__(self, frame: Frame) -> None:
        data = frame.data
        if data.steps > MAX_ROWS:
            data = data.select(subsample(len(data), max(MIN_EPISODES, len(data) * MAX_ROWS // data.steps)))
        self.frame, self.lengths = replace(frame, data=data), data.lengths
        self.steps = row_steps(data)
        # One person's episodes are not independent, so they count as one unit in an estimate's error.
        self.units = np.arange(len(data)) if data.people is None else data.people
        self.row_units = np.repeat(self.units, data.lengths)
        self.has_time = bool(frame.where("time"))
        self.clock = frame.variables[0] if self.has_time else Variable(name="step", role="time")
        self.times = self.column(0) if self.has_time else self.steps.astype(np.float64)

    def column(self, index: int) -> np.ndarray:
        return self.frame.column(index).astype(np.float64)

    def values(self, quantity: Quantity) -> np.ndarray:
        return quantity.of(self.column(quantity.index))

    def earlier(self, values: np.ndarray, lag: int) -> np.ndarray:
        """Each row gets the value from `lag` rows before it in its episode, or NaN."""
        return np.where(self.steps >= lag, np.roll(values, lag), np.nan)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Of each episode's known values."""
        return np.add.reduceat(np.nan_to_num(values), self.frame.data.offsets[:-1], dtype=np.float64)

    def means(self, values: np.ndarray, least: int) -> np.ndarray:
        """NaN for an episode with fewer than `least` known values."""
        counts = self.sums(~np.isnan(values))
        return np.where(counts >= least, self.sums(values) / counts.clip(1), np.nan)

    @cached_property
    def gaps(self) -> np.ndarray:
        """The time since the row before, in days where times are dates. NaN in an episode's first row."""
        return self._rounded(self.times - self.earlier(self.times, 1))

    @cached_property
    def spans(self) -> np.ndarray:
        """The time from each episode's first row to its last."""
        offsets = self.frame.data.offsets
        return self._rounded(self.times[offsets[1:] - 1] - self.times[offsets[:-1]])

    @property
    def is_irregular(self) -> bool:
        """Whether times say more than a count of rows does."""
        return len(np.unique(self.gaps[self.steps > 0])) > 1

    def _rounded(self, differences: np.ndarray) -> np.ndarray:
        """Equal differences of times must tie, whatever the rounding errors in the times."""
        return differences.round(11 - int(np.log10(np.abs(self.times).max() + 1)))
