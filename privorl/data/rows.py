"""Episodes as the rows of a table, one for each step.

By place, the columns are those of `Layout.columns`: the observations, the actions and the reward. By name,
they are those that the data's owner knows, so a table has its time and its end flags back. In both, a
category is its code and a missing value is NaN.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.layout import Layout, Value

# How a step ends. These are also the classes of the first variable that the model draws in a step.
CONTINUES, TERMINATES, TRUNCATES = range(3)


@dataclass(frozen=True)
class Rows:
    """Columns by name. One that is not given is missing in every row."""

    size: int
    columns: Mapping[str, np.ndarray]
    # For each category, the values that its codes stand for.
    labels: Mapping[str, tuple[Value, ...]] = field(default_factory=dict)
    # Each row's row before, or "above" where the rows follow each other.
    previous: "Rows | Literal['above'] | None" = None
    # The rows that start an episode, and so have none before them.
    first: np.ndarray | None = None

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.columns:
            return np.full(self.size, np.nan)
        return np.asarray(self.columns[name], np.float64)


def row_columns(data: Episodes) -> list[np.ndarray]:
    """One array for each of the layout's columns. Nothing is copied."""
    return [*data.observations.T, *data.actions.T, data.rewards]


def row_matrix(data: Episodes, own_times: bool = False) -> np.ndarray:
    """(step, column). With `own_times`, the column of the episode's start time holds the row's time."""
    matrix = np.hstack([data.observations, data.actions, data.rewards[:, None]], dtype=np.float64)
    if own_times and (times := row_times(data)) is not None:
        matrix[:, clock_places(data.layout)["start"]] = times
    return matrix


def named_rows(
    layout: Layout,
    observations: np.ndarray,
    actions: np.ndarray | None = None,
    rewards: np.ndarray | None = None,
    time: np.ndarray | None = None,
    *,
    terminated: np.ndarray | None = None,
    truncated: np.ndarray | None = None,
) -> Rows:
    """From arrays like those of `Episodes`. What is left out is missing, so a rule on it holds."""
    schema = layout.table
    others: list[tuple[str | None, np.ndarray | None]] = [(layout.reward.name, rewards)]
    if schema is not None:
        others = [(schema.reward.column if schema.reward else None, rewards), (schema.time, time)]
        others += [(schema.terminated, terminated), (schema.truncated, truncated)]
    columns = {name: values for name, values in others if name is not None and values is not None}
    for described, matrix in (layout.observations, observations), (layout.actions, actions):
        if matrix is not None:
            columns |= {column.name: matrix[:, i] for i, column in enumerate(described)}
    labels = {column.name: column.values for column in layout.columns if column.kind == "category"}
    return Rows(len(observations), columns, labels)


def episode_rows(data: Episodes) -> Rows:
    """Every step, by name."""
    rows = named_rows(
        data.layout,
        data.observations,
        data.actions,
        data.rewards,
        row_times(data),
        terminated=data.at_ends(data.terminated),
        truncated=data.at_ends(~data.terminated),
    )
    return replace(rows, previous="above", first=row_steps(data) == 0)


def row_steps(data: Episodes) -> np.ndarray:
    """Each row's place in its episode, from 0."""
    return np.arange(data.steps) - np.repeat(data.offsets[:-1], data.lengths)


def by_length(data: Episodes) -> Iterator[np.ndarray]:
    """The rows (episode, step) of equally long episodes."""
    for length in np.unique(data.lengths):
        yield data.offsets[:-1][data.lengths == length, None] + np.arange(length)


def clock_places(layout: Layout) -> dict[str, int]:
    """The observations that hold a table's time: "start" and "gap". Empty if there is no time."""
    return {column.clock: place for place, column in enumerate(layout.observations) if column.clock}


def row_times(data: Episodes) -> np.ndarray | None:
    """Each row's time, if the episodes have any. One that is on the declared grid is exactly on it."""
    if not (clock := clock_places(data.layout)):
        return None
    firsts = data.offsets[:-1]
    times = data.observations[:, clock["gap"]].astype(np.float64)
    times[firsts] = data.observations[firsts, clock["start"]]
    # One sum over all rows would pass each episode's rounding on to the next.
    for rows in by_length(data):
        times[rows] = times[rows].cumsum(1)
    grid = data.layout.table and data.layout.table.time_grid
    return np.where(grid.allows(times), grid.snap(times), times) if grid else times


def with_own_times(data: Episodes) -> Episodes:
    """For transition level, where each row is an episode of its own, and so starts at its own time."""
    if (times := row_times(data)) is None:
        return data
    start = clock_places(data.layout)["start"]
    observations, following = data.observations.copy(), data.next_observations.copy()
    observations[:, start] = following[:, start] = times
    return replace(data, observations=observations, next_observations=following)


def subsample(count: int, limit: int, seed: int = 0) -> np.ndarray:
    """At most `limit` rising indices below `count`."""
    if count <= limit:
        return np.arange(count)
    return np.sort(np.random.default_rng(seed).choice(count, limit, replace=False))


def common_values(codes: np.ndarray, limit: int) -> np.ndarray:
    """The `limit` most frequent, in rising order."""
    values, counts = np.unique(codes[np.isfinite(codes)], return_counts=True)
    return np.sort(values[np.argsort(-counts, kind="stable")[:limit]])
