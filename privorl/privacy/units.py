"""Which rows belong to which unit of privacy."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from privorl.config import Level
from privorl.data.episodes import Episodes
from privorl.data.windows import Windows, windows
from privorl.errors import InputError
from privorl.privacy.noise import SecureStream
from privorl.privacy.plan import Unit

CHUNK_CELLS = 1_000_000


def unit_of(data: Episodes, level: Level) -> Unit:
    if data.people is None:
        return level
    # Otherwise one person would be several units.
    if (np.diff(data.people, prepend=0) < 0).any():
        raise InputError("Episodes.people must rise from 0. Sort the episodes by person.")
    return "person"


class Units:
    """A unit's rows lie together, and so do its episodes."""

    def __init__(self, data: Episodes, kind: Unit) -> None:
        self.data, self.kind = data, kind
        # Each unit's first episode, and then their number. Transitions are counted by row instead.
        self._episodes = np.arange(len(data) + 1)
        if kind == "person":
            assert data.people is not None and (np.diff(data.people) >= 0).all()
            self._episodes = np.append(np.flatnonzero(np.diff(data.people, prepend=-1)), len(data))
        self._rows = data.offsets[self._episodes]

    def __len__(self) -> int:
        return self.data.steps if self.kind == "transition" else len(self._rows) - 1

    def sizes(self, units: np.ndarray) -> np.ndarray:
        if self.kind == "transition":
            return np.ones(len(units), np.int64)
        return self._rows[units + 1] - self._rows[units]

    def draw_rows(self, units: np.ndarray, count: int, stream: SecureStream) -> np.ndarray:
        """`count` of each unit's rows, however many it has."""
        if self.kind == "transition":
            return units[:, None].repeat(count, 1)
        return _spread(self._rows[units], self._rows[units + 1], count, stream)

    def draw_starts(self, units: np.ndarray, count: int, stream: SecureStream) -> np.ndarray:
        """The first rows of `count` of each unit's episodes."""
        return self.data.offsets[_spread(self._episodes[units], self._episodes[units + 1], count, stream)]

    def chunks(self, width: int = 0) -> Iterator[tuple[Episodes, np.ndarray]]:
        """Views of whole units, with each row's unit numbered from 0. They keep statistics' memory small."""
        columns = len(self.data.layout.columns)
        return iter(self._usual_chunks) if width <= columns else self._cut(width)

    @cached_property
    def _usual_chunks(self) -> list[tuple[Episodes, np.ndarray]]:
        """Kept, so that their annotations serve one sum after another."""
        return list(self._cut(len(self.data.layout.columns)))

    def _cut(self, width: int) -> Iterator[tuple[Episodes, np.ndarray]]:
        data, stride = self.data, max(1, CHUNK_CELLS // width)
        cuts = np.unique(
            np.append(np.searchsorted(self._rows, np.arange(0, data.steps, stride)), len(self._rows) - 1)
        )
        for first, last in zip(cuts[:-1], cuts[1:], strict=True):  # noqa: RUF007
            rows, episodes = slice(*self._rows[[first, last]]), slice(*self._episodes[[first, last]])
            chunk = replace(
                data,
                observations=data.observations[rows],
                actions=data.actions[rows],
                rewards=data.rewards[rows],
                next_observations=data.next_observations[rows],
                lengths=data.lengths[episodes],
                terminated=data.terminated[episodes],
                has_final=data.has_final[episodes],
                people=None,
            )
            if self.kind == "transition":
                yield chunk, np.arange(chunk.steps)
            else:
                yield chunk, np.repeat(np.arange(last - first), np.diff(self._rows[first : last + 1]))


@dataclass(frozen=True)
class Sample:
    """All that a loss gets: draws from some units' own rows, with the unit as the first axis."""

    _all: Units
    _chosen: np.ndarray
    _annotations: np.ndarray | None
    random: SecureStream

    @property
    def sizes(self) -> np.ndarray:
        """Each unit's number of steps."""
        return self._all.sizes(self._chosen)

    def observations(self, count: int) -> np.ndarray:
        return self._all.data.observations.take(self._all.draw_rows(self._chosen, count, self.random), axis=0)

    def starts(self, count: int) -> np.ndarray:
        """The first observations of episodes."""
        self._needs_episodes(True)
        return self._all.data.observations[self._all.draw_starts(self._chosen, count, self.random)]

    def windows(self, count: int, length: int = 1) -> Windows:
        self._needs_episodes(length > 1)
        rows = self._all.draw_rows(self._chosen, count, self.random)
        return windows(self._all.data, rows, length, self._annotations, self._all.kind != "transition")

    def _needs_episodes(self, needed: bool) -> None:
        if needed and self._all.kind == "transition":
            raise ValueError("The other steps of a transition's episode are other units.")


def _spread(first: np.ndarray, last: np.ndarray, count: int, stream: SecureStream) -> np.ndarray:
    # One draw from each of `count` equal strata varies less than `count` free draws.
    fractions = (np.arange(count) + stream.fractions(len(first), count)) / count
    return np.minimum(
        first[:, None] + (fractions * (last - first)[:, None]).astype(np.int64), last[:, None] - 1
    )
