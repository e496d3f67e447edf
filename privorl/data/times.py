"""The times that a table's rows may have. Dates count in days since 1970."""

import datetime
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from privorl.data.keys import Keys

DAY = 86_400
# The years 1000 to 9999.
FIRST_DAY, LAST_DAY = -354_285, 2_932_896
_EPOCH = datetime.datetime(1970, 1, 1)
_SECONDS = {"s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hr": 3600, "hour": 3600}
_SECONDS |= {"d": DAY, "day": DAY, "w": 7 * DAY, "week": 7 * DAY}
_MONTHS = {"mo": 1, "month": 1, "q": 3, "quarter": 3, "y": 12, "year": 12}
_DURATION = re.compile(r"\s*([0-9]{1,9}(?:\.[0-9]+)?)?\s*([a-z]+?)(?:(?<=[a-z]{3})s)?\s*")


def days(moment: datetime.date) -> float:
    """Days since 1970. A time with a zone counts in UTC."""
    if not isinstance(moment, datetime.datetime):
        return float((moment - _EPOCH.date()).days)
    offset = moment.utcoffset() or datetime.timedelta()
    return (moment.replace(tzinfo=None) - _EPOCH - offset).total_seconds() / DAY


def moments(times: np.ndarray) -> np.ndarray:
    """Days since 1970 as NumPy's dates, to the second."""
    return np.rint(np.clip(times, FIRST_DAY, LAST_DAY + 1 - 1 / DAY) * DAY).astype("datetime64[s]")


def _bound(value: Any) -> Any:
    if isinstance(value, datetime.date):
        return days(value)
    if isinstance(value, str | bool):
        raise ValueError("write a number, or a date such as 2024-01-31, without quotes")
    return value


Bound = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_bound)]


class TimeGrid(Keys, frozen=True):
    """Bounds, and perhaps a list of times or a step that counts from `min`, or else from zero."""

    min: Bound | None = None
    max: Bound | None = None
    step: Annotated[Bound, Field(gt=0)] | None = None
    values: tuple[Bound, ...] | None = None
    # Whether `step` counts calendar months.
    months: bool = False

    later = ("min", "max", "step", "values", "months")
    internal = ("months",)

    @model_validator(mode="before")
    @classmethod
    def _duration(cls, data: Any) -> Any:
        step = data.get("step") if isinstance(data, Mapping) else None
        if isinstance(step, datetime.timedelta):
            return {**data, "step": step.total_seconds() / DAY}
        if not isinstance(step, str):
            return data
        match = _DURATION.fullmatch(step.lower())
        number, unit = (float(match[1] or 1), match[2]) if match else (0, "")
        if unit in _MONTHS:
            return {**data, "step": number * _MONTHS[unit], "months": True}
        if unit not in _SECONDS:
            raise ValueError(
                'step is not clear. Write a number without quotes, or for dates one like "30s", "15min", '
                '"4h", "1d", "2w", "3mo" or "1y"'
            )
        return {**data, "step": number * _SECONDS[unit] / DAY}

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max. Swap them")
        if self.months and (self.step is None or self.step % 1):
            raise ValueError("step is not a whole number of months. Write one, or count in days")
        if self.values is None:
            return self
        if self.step is not None:
            raise ValueError("step and values both give the grid. Remove one")
        if not self.values:
            raise ValueError("values is empty. List the times, or remove it")
        if len(set(self.values)) < len(self.values):
            raise ValueError("values lists the same time twice. Remove one")
        if not all(self._low <= value <= self._high for value in self.values):
            raise ValueError("a time in values lies outside min and max. Remove it, or the bounds")
        return self

    @property
    def _low(self) -> float:
        return -math.inf if self.min is None else self.min

    @property
    def _high(self) -> float:
        return math.inf if self.max is None else self.max

    @property
    def discrete(self) -> bool:
        return self.step is not None or self.values is not None

    @property
    def whole(self) -> bool:
        """Whether every allowed time is a whole number."""
        return self.discrete and not any(x % 1 for x in self.values or (self.min or 0, self.step or 0))

    @property
    def first(self) -> float:
        """The earliest allowed time, which may be infinite. `last` is the latest."""
        return self._low if self.values is None else min(self.values)

    @property
    def last(self) -> float:
        if self.values is not None:
            return max(self.values)
        if self.step is None or self.max is None:
            return self._high
        index = self._nearest(np.array(self.max))
        return min(float(self.at(index - (self.at(index) > self.max + self._slack(self.max)))), self.max)

    def at(self, index: np.ndarray) -> np.ndarray:
        """The times with these numbers on a discrete grid. Past the ends of a list they are infinite."""
        if self.values is not None:
            listed = np.array([-np.inf, *sorted(self.values), np.inf])
            return listed[np.clip(index + 1, 0, len(listed) - 1).astype(np.int64)]
        assert self.step is not None
        origin = self.min or 0.0
        if not self.months:
            times = origin + index * self.step
            # A step such as 0.1 gives times with as few digits. One such as 1/6 keeps them all.
            written = np.round(times, 9)
            return written if round(self.step, 9) == self.step and round(origin, 9) == origin else times
        month = np.datetime64(math.floor(origin), "D").astype("datetime64[M]")

        def start(offset: Any) -> np.ndarray:
            return (month + np.asarray(offset).astype(np.int64)).astype("datetime64[D]").astype(float)

        # A grid that starts on the last day of a month stays on last days.
        day = 31 if math.floor(origin) == start(1) - 1 else math.floor(origin) - start(0)
        return np.minimum(start(index * self.step) + day, start(index * self.step + 1) - 1) + origin % 1

    def _nearest(self, times: np.ndarray) -> np.ndarray:
        if self.values is not None:
            listed = np.sort(self.values)
            return np.searchsorted((listed[1:] + listed[:-1]) / 2, times).astype(float)
        assert self.step is not None
        return np.rint((times - (self.min or 0.0)) / (self.step * (365.2425 / 12 if self.months else 1)))

    def index(self, times: np.ndarray) -> np.ndarray:
        """The number of the nearest allowed time on a discrete grid, for `at`."""
        return self._nearest(np.clip(times, self.first, self.last))

    def snap(self, times: np.ndarray) -> np.ndarray:
        """The nearest allowed times."""
        return np.clip(self.at(self.index(times)) if self.discrete else times, self.first, self.last) + 0.0

    def advance(self, times: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        """The next row's time: nearest to `times + gaps`, and on a discrete grid at least one point on.

        It is infinite where that lies past the last time, so that the episode has to end.
        """
        later = times + gaps
        if self.discrete:
            if self.values is not None and len(self.values) > 1:
                # As on a regular grid, the last point takes what lies within half a step of it.
                before, last = sorted(self.values)[-2:]
                later = np.where(later > last + (last - before) / 2, np.inf, later)
            index = np.maximum(self._nearest(later), self._nearest(times) + 1)
            later = np.where(np.isinf(later), later, self.at(index))
        return np.where(later > self.last + self._slack(times), np.inf, np.minimum(later, self.last))

    def within(self, times: np.ndarray) -> np.ndarray:
        slack = self._slack(times)
        return (times >= self._low - slack) & (times <= self._high + slack)

    def allows(self, times: np.ndarray) -> np.ndarray:
        """Up to the rounding of a sum of gaps."""
        return abs(self.snap(times) - times) <= self._slack(times)

    def _slack(self, times: np.ndarray | float) -> np.ndarray:
        return np.minimum(1e-12 * (abs(np.asarray(times)) + abs(self.min or 0) + (self.step or 0)), 0.01)
