"""The one in-memory form of a data set."""

import html
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from privorl.data.layout import Column, Layout

# The code of a category that a layout does not list.
UNLISTED = -1


@dataclass(frozen=True)
class Check:
    """How many of a table's rows go against one thing that its schema declares."""

    kind: str  # "rule", "bounds", "grid", "decimals" or "derived"
    name: str  # the rule, or the column
    fault: str  # completes "rows that ..."
    rows: int
    first: str | None  # the first one's line

    def __str__(self) -> str:
        return f"Rows that {self.fault}: {self.rows:,}" + f", first on {self.first}" * bool(self.first)


@dataclass(frozen=True, eq=False)
class Episodes:
    """Steps in flat float arrays, one episode after another. A step is one action taken."""

    layout: Layout = field(repr=False)
    observations: np.ndarray = field(repr=False)  # (steps, len(layout.observations))
    actions: np.ndarray = field(repr=False)  # (steps, len(layout.actions))
    rewards: np.ndarray = field(repr=False)  # (steps,)
    # Where an episode's final observation is unknown, its last row here repeats the last known one.
    next_observations: np.ndarray = field(repr=False)
    lengths: np.ndarray = field(repr=False)  # (episodes,) int64, each at least 1
    terminated: np.ndarray = field(repr=False)  # (episodes,) bool; the others were truncated
    has_final: np.ndarray = field(repr=False)  # (episodes,) bool
    # (episodes,) int64 from 0, never falling, so that one person's steps lie together.
    people: np.ndarray | None = field(default=None, repr=False)
    format: str = "memory"
    # What the reader decided, for `inspect`. They may quote the data, so they never reach a release.
    notes: tuple[str, ...] = ()
    # Why the episode boundaries cannot be trusted, and the option that settles them.
    ambiguity: str | None = None
    # The returns that score 0 and 100.
    reference_scores: tuple[float, float] | None = None
    # How the file was read, for the label. It follows from the format and the options, never from the rows.
    reading: Mapping[str, str] = field(default_factory=dict)
    # Doubts that come from names alone, so that a run's log may show them.
    warnings: tuple[str, ...] = ()
    # For `inspect`. Like the notes, they never reach a release or a log.
    checks: tuple[Check, ...] = ()
    # (people,) each person's id in the source, from `id_texts`. No release, copy or fingerprint holds them.
    person_ids: np.ndarray | None = field(default=None, repr=False)
    # Unread arrays that may name people, with some of their values. Unless it has people, such data is not
    # synthesized until the owner says who the person is.
    unread_ids: Mapping[str, frozenset[str]] = field(default_factory=dict, repr=False)
    # The reading options that had a say.
    used_options: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self.lengths)

    def _repr_html_(self) -> str:
        """No row is shown, since notebooks get passed around."""
        sizes = f"{len(self):,} episodes, {self.steps:,} steps, {int(self.terminated.sum()):,} terminated"
        roles = {"Observations": self.layout.observations, "Actions": self.layout.actions}
        names = (
            f"{role} ({len(columns)}): {textwrap.shorten(', '.join(c.name for c in columns), 200)}"
            for role, columns in roles.items()
        )
        return "<br>".join(map(html.escape, [sizes, *names]))

    @property
    def steps(self) -> int:
        return len(self.rewards)

    @cached_property
    def offsets(self) -> np.ndarray:
        """Each episode's first row, and then the number of rows."""
        return np.concatenate([[0], np.cumsum(self.lengths)])

    def annotated(self, annotate: Callable[["Episodes"], np.ndarray]) -> np.ndarray:
        """`annotate(self)`, worked out once. It stays with the rows, so whoever asks need keep nothing."""
        if annotate not in self._annotations:
            self._annotations[annotate] = annotate(self)
        return self._annotations[annotate]

    @cached_property
    def _annotations(self) -> dict[Callable[["Episodes"], np.ndarray], np.ndarray]:
        return {}

    @property
    def returns(self) -> np.ndarray:
        return np.add.reduceat(self.rewards, self.offsets[:-1], dtype=np.float64)

    def at_ends(self, flags: np.ndarray) -> np.ndarray:
        """A flag for each step: an episode's flag on its last step, and False elsewhere."""
        result = np.zeros(self.steps, bool)
        result[self.offsets[1:] - 1] = flags
        return result

    def select(self, episodes: np.ndarray) -> "Episodes":
        """The episodes with these indices, which must rise if there are people."""
        lengths = self.lengths[episodes]
        rows = np.repeat(self.offsets[episodes] - np.cumsum(lengths) + lengths, lengths)
        rows += np.arange(len(rows))
        people = person_ids = None
        if self.people is not None:
            kept, people = np.unique(self.people[episodes], return_inverse=True)
            person_ids = None if self.person_ids is None else self.person_ids[kept]
        return replace(
            self,
            **{name: getattr(self, name)[rows] for name in _STEP_ARRAYS},
            **{name: getattr(self, name)[episodes] for name in _EPISODE_ARRAYS},
            people=people,
            person_ids=person_ids,
        )

    def recode(self, layout: Layout) -> "Episodes":
        """The same steps under a layout with the same columns and other lists of categories."""
        mine = self.layout
        return replace(
            self,
            layout=layout,
            observations=_recode(self.observations, mine.observations, layout.observations),
            next_observations=_recode(self.next_observations, mine.observations, layout.observations),
            actions=_recode(self.actions, mine.actions, layout.actions),
        )

    def without_hidden(self) -> "Episodes":
        """What an agent may see: the same steps, without the observations that the schema hides."""
        shown = [place for place, column in enumerate(self.layout.observations) if not column.hidden]
        if len(shown) == len(self.layout.observations):
            return self
        columns = tuple(self.layout.observations[place] for place in shown)
        return replace(
            self,
            layout=self.layout.model_copy(update={"observations": columns, "observation_space": None}),
            observations=self.observations[:, shown],
            next_observations=self.next_observations[:, shown],
        )


_STEP_ARRAYS = ("observations", "actions", "rewards", "next_observations")
_EPISODE_ARRAYS = ("lengths", "terminated", "has_final")
ARRAYS = _STEP_ARRAYS + _EPISODE_ARRAYS


def id_texts(ids: Iterable[Any]) -> np.ndarray:
    """Ids as text that does not depend on how a file stored them: 7, 7.0, "7" and b"007" all give "7"."""
    texts = []
    for id in ids:
        text = (id.decode(errors="backslashreplace") if isinstance(id, bytes) else str(id)).strip()
        if isinstance(id, float | np.floating) and float(id).is_integer():
            text = str(int(id))
        elif whole := re.fullmatch(r"0*([0-9]+)(\.0*)?", text):
            text = whole[1]
        texts.append(text)
    return np.array(texts, object)


def recorded_steps(data: Episodes) -> np.ndarray:
    """A flag for each step whose action and reward are known. An agent learns from no other."""
    return np.isfinite(data.actions).all(1) & np.isfinite(data.rewards)


def as_transitions(data: Episodes) -> Episodes:
    """Each step as an episode of its own."""
    return replace(
        data,
        lengths=np.ones(data.steps, np.int64),
        terminated=data.at_ends(data.terminated),
        has_final=~data.at_ends(~data.has_final),
        people=None if data.people is None else np.repeat(data.people, data.lengths),
    )


def concatenate(parts: Sequence[Episodes]) -> Episodes:
    """Joins parts that share a layout. People are dropped."""
    if len(parts) == 1:
        return replace(parts[0], people=None, person_ids=None)
    arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in ARRAYS}
    return Episodes(parts[0].layout, **arrays)  # type: ignore[arg-type]


def with_values_of(layout: Layout, parts: Sequence[Episodes]) -> Layout:
    """Each column that is not declared lists the values that any of the parts has there."""

    def listed(place: int, column: Column) -> Column:
        values = {value for part in parts for value in part.layout.columns[place].values}
        ordered = tuple(sorted(values, key=lambda value: (isinstance(value, str), value)))
        return column if column.declared else column.model_copy(update={"values": ordered})

    columns, split = [listed(*pair) for pair in enumerate(layout.columns)], len(layout.observations)
    return layout.model_copy(update={"observations": (*columns[:split],), "actions": (*columns[split:-1],)})


def _recode(array: np.ndarray, old: Sequence[Column], new: Sequence[Column]) -> np.ndarray:
    changed = [i for i, (a, b) in enumerate(zip(old, new, strict=True)) if a.values != b.values]
    if changed:
        array = array.copy()
    for i in changed:
        codes = {value: code for code, value in enumerate(new[i].values)}
        table = np.array([*(codes.get(value, UNLISTED) for value in old[i].values), UNLISTED])
        present = ~np.isnan(array[:, i])
        array[present, i] = table[array[present, i].astype(np.int64)]
    return array
