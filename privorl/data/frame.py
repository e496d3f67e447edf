"""A bounded sample of a data set's rows, each beside the row after it, for statistics and searches."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.layout import Column
from privorl.data.rows import Rows, row_times, subsample
from privorl.data.times import DAY, moments

MAX_ROWS = 60_000
MAX_CELLS = 1_500_000
MAX_OBSERVATIONS = 64
MAX_ACTIONS = 24
# A sample of long episodes takes some rows of this many, since sampling error falls with their number.
SAMPLED_EPISODES = 300
# Where fewer people or episodes are longer than a stretch of rows, stretches stand in for them.
MIN_UNITS = 10
STRETCH = 100


class Variable(Column, frozen=True):
    """`static` says what the real data does, declared or not. Time counts as moving."""

    role: Literal["time", "observation", "action", "reward", "ending"]
    # Its place among the layout's observations or actions.
    place: int = 0
    date: bool = False

    @property
    def is_category(self) -> bool:
        return self.kind == "category"

    def spell(self, value: float) -> str:
        """A value as the table has it."""
        if self.is_category:
            return str(self.values[int(value)]) if value >= 0 else "(other)"
        if self.date:
            return str(moments(np.array(value))).removesuffix("T00:00:00").replace("T", " ")
        return f"{value:.0f}" if value == round(value) and abs(value) < 1e15 else f"{value:.6g}"


def ending_name(data: Episodes) -> str:
    schema = data.layout.table
    return (schema and schema.terminated) or "terminated"


def _variables(real: Episodes, timed: bool) -> tuple[Variable, ...]:
    layout, schema = real.layout, real.layout.table
    entries = schema.entries if schema else {}
    inside = ~real.at_ends(np.ones(len(real), bool))[:-1]
    result = []
    if schema and schema.time is not None and timed:
        result.append(Variable(name=schema.time, role="time", date=schema.time_type == "date"))
    for role, columns, array, limit in (
        ("observation", layout.observations, real.observations, MAX_OBSERVATIONS),
        ("action", layout.actions, real.actions, MAX_ACTIONS),
    ):
        places = [i for i, column in enumerate(columns) if not column.clock]
        for i in (places[at] for at in subsample(len(places), limit)):
            moves = (abs(np.diff(array[:, i]))[inside] > 0).any()
            if role == "observation":
                moves = moves or (abs(real.next_observations[:, i] - array[:, i]) > 0).any()
            date = columns[i].name in entries and entries[columns[i].name].type == "date"
            facts = {"role": role, "place": i, "date": date, "static": not moves}
            result.append(Variable(**columns[i].model_dump() | facts))
    if np.nan_to_num(real.rewards).any():
        result.append(Variable(**layout.reward.model_dump(), role="reward"))
    if real.terminated.any() and not real.at_ends(real.terminated).all():
        result.append(Variable(name=ending_name(real), role="ending", kind="category", values=(0, 1)))
    return tuple(result)


@dataclass(frozen=True, eq=False)
class Frame:
    """A bounded sample of the rows, with a column for each variable. A category is its code."""

    data: Episodes
    variables: tuple[Variable, ...]
    whole_episodes: bool
    # Whether final observations count. A synthetic table's file has none, though its arrays do.
    finals: bool

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, *roles: str) -> list[int]:
        return [i for i, variable in enumerate(self.variables) if variable.role in roles]

    @property
    def left_out(self) -> int:
        """How many columns are not among the variables."""
        layout = self.data.layout
        columns = sum(not column.clock for column in (*layout.observations, *layout.actions))
        return columns - len(self.where("observation", "action"))

    @cached_property
    def rows(self) -> np.ndarray:
        data, limit = self.data, min(MAX_ROWS, MAX_CELLS // len(self.variables))
        chosen = np.zeros(len(data), bool)
        chosen[subsample(len(data), max(SAMPLED_EPISODES, len(data) * limit // data.steps))] = True
        rows = np.flatnonzero(np.repeat(chosen, data.lengths))
        return rows[subsample(len(rows), limit)]

    @cached_property
    def episodes(self) -> np.ndarray:
        return self.data.offsets.searchsorted(self.rows, "right") - 1

    @cached_property
    def steps(self) -> np.ndarray:
        """Each row's place in its episode."""
        return self.rows - self.data.offsets[self.episodes]

    @cached_property
    def units(self) -> np.ndarray:
        """Rows with different numbers count as independent. The numbers never fall."""
        units = self.episodes if self.data.people is None else self.data.people[self.episodes]
        units = np.unique(units, return_inverse=True)[1]
        if units[-1] + 1 < MIN_UNITS and self.data.lengths.max() > STRETCH:
            return self.rows // max(STRETCH, self.data.steps // STRETCH)
        return units

    @cached_property
    def values(self) -> np.ndarray:
        return self.take(self.rows)

    @cached_property
    def following(self) -> np.ndarray:
        """The row after each, or NaN where there is none."""
        data, result = self.data, self.ahead(1)
        if self.finals:
            # A terminal observation is often a placeholder.
            last = data.at_ends(data.has_final & ~data.terminated)[self.rows]
            for i in self.where("observation"):
                result[last, i] = data.next_observations[self.rows[last], self.variables[i].place]
        return result

    @cached_property
    def is_followed(self) -> np.ndarray:
        return ~np.isnan(self.following).all(1)

    @cached_property
    def named(self) -> Rows:
        """For a rule to read."""
        return self._named(self.values)

    @cached_property
    def named_following(self) -> Rows:
        """For a rule on the row before to read: the following rows, which have these before them."""
        return replace(self._named(self.following), previous=self.named, first=~self.is_followed)

    def _named(self, values: np.ndarray) -> Rows:
        if self.data.observations.dtype == np.float32:
            values = _seven_digits(values)
        columns = {variable.name: column for variable, column in zip(self.variables, values.T, strict=True)}
        return Rows(len(self), columns, {v.name: v.values for v in self.variables if v.is_category})

    def ahead(self, lag: int) -> np.ndarray:
        result = self.take(np.minimum(self.rows + lag, self.data.steps - 1))
        result[self.steps + lag >= self.data.lengths[self.episodes]] = np.nan
        return result

    def take(self, rows: np.ndarray) -> np.ndarray:
        return np.array([self.column(i)[rows] for i in range(len(self.variables))], np.float64).T

    def column(self, index: int) -> np.ndarray:
        """At every step of the data, sampled or not."""
        data, variable = self.data, self.variables[index]
        if variable.role in ("observation", "action"):
            return getattr(data, f"{variable.role}s")[:, variable.place]
        if variable.role == "time":
            return self._times
        return data.rewards if variable.role == "reward" else data.at_ends(data.terminated)

    @cached_property
    def _times(self) -> np.ndarray:
        times = row_times(self.data)
        assert times is not None
        # Undoes the rounding errors of the sum of gaps.
        if self.variables[0].date:
            return np.rint(times * DAY) / DAY
        return times.round(13 - int(np.log10(abs(times).max() + 1)))


def _seven_digits(values: np.ndarray) -> np.ndarray:
    """Without the error that makes 0.1 in float32 differ from the 0.1 of a rule. Whole digits all stay."""
    scale = 10.0 ** np.clip(6 - np.floor(np.log10(np.where(abs(values) > 0, abs(values), 1))), 0, 60)
    return np.rint(values * scale) / scale


def frames(real: Episodes, *others: Episodes, whole_episodes: bool, own_times: bool = False) -> list[Frame]:
    """All in the real data's variables and codes. Single transitions have a time only with `own_times`."""
    variables = _variables(real, timed=whole_episodes or own_times)
    finals = bool(real.has_final.any()) or not whole_episodes
    return [Frame(data.recode(real.layout), variables, whole_episodes, finals) for data in (real, *others)]
