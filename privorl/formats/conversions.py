"""Episodes as the objects of other libraries."""

from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from privorl.data import episodes as plain
from privorl.data.episodes import recorded_steps
from privorl.data.layout import Column
from privorl.errors import InputError
from privorl.formats.coding import Coding
from privorl.formats.flat.write import flat_arrays
from privorl.formats.minari import local_store
from privorl.formats.minari.write import check_id, make_namespace
from privorl.formats.saving import FLAT_SUFFIXES, save
from privorl.runtime.quiet import import_d3rlpy, silenced

if TYPE_CHECKING:
    import minari
    import pandas as pd


class Episodes(plain.Episodes):
    """A data set in memory, as privorl hands it to its callers: the plain record, with its conversions."""

    def to_minari(
        self, folder: Path | str | None = None, *, dataset_id: str | None = None
    ) -> "minari.MinariDataset":
        """Writes a Minari data set to a new folder, or under `dataset_id` to Minari's local store."""
        return _to_minari(self, folder, dataset_id)

    def to_d3rlpy(self) -> Any:
        """A d3rlpy ReplayBuffer, without hidden columns and the steps whose action is missing.

        A discrete action is its index in `layout.actions[0].values`.
        """
        return _to_d3rlpy(self.without_hidden())

    def to_d4rl(self) -> dict[str, np.ndarray]:
        """D4RL's observations, actions, rewards, next_observations, terminals and timeouts.

        They are for an agent, so hidden columns are left out.
        """
        return flat_arrays(self.without_hidden())

    def to_dataframe(self) -> "pd.DataFrame":
        """A row for each step, with categories by name. A table gets its own columns back."""
        return _to_dataframe(self)


def convertible(data: plain.Episodes) -> Episodes:
    """The same arrays, not copied."""
    if isinstance(data, Episodes):
        return data
    return Episodes(**{field.name: getattr(data, field.name) for field in fields(data)})


def _to_minari(
    episodes: plain.Episodes, folder: Path | str | None, dataset_id: str | None
) -> "minari.MinariDataset":
    import minari

    if dataset_id is not None:
        check_id(dataset_id)
    if folder is None:
        if dataset_id is None:
            raise InputError(
                "A Minari data set lives on disk. Pass a folder, or a dataset_id for Minari's local store."
            )
        folder = local_store() / dataset_id
        make_namespace(dataset_id)
    if Path(folder).suffix.lower() in FLAT_SUFFIXES:
        raise InputError(f"{folder}: a Minari data set is a folder. Choose a name without that suffix.")
    return minari.MinariDataset(save(episodes, folder, dataset_id=dataset_id) / "data")


def _to_d3rlpy(episodes: plain.Episodes) -> Any:
    if not episodes.layout.actions:
        raise InputError("This log of events has no action for an agent to learn. Use to_dataframe.")
    d3rlpy, episodes = import_d3rlpy(), _recorded_parts(episodes)
    layout, ends = episodes.layout, episodes.offsets[1:]
    observed, acted = Coding(layout.observations), Coding(layout.actions)
    dtype: np.dtype
    if len(layout.actions) == 1 and acted.labels:
        # d3rlpy numbers discrete actions from 0 with no gaps, as the codes do.
        acted.labels[0] = np.arange(size := len(acted.labels[0]))
        space, dtype = d3rlpy.ActionSpace.DISCRETE, np.dtype(np.int64)
    else:
        size, space, dtype = len(acted.names), d3rlpy.ActionSpace.CONTINUOUS, np.dtype(np.float32)

    # d3rlpy takes a truncated episode's last row only as a next observation, so the final one gets a row.
    padded = episodes.has_final & ~episodes.terminated
    at = ends[padded]
    observations = np.insert(episodes.observations, at, episodes.next_observations[at - 1], axis=0)
    actions = np.insert(episodes.actions, at, episodes.actions[at - 1], axis=0)
    arrays = (
        observed.store(observations).astype(np.float32, copy=False),
        acted.store(actions).astype(dtype, copy=False),
        np.insert(episodes.rewards, at, 0).astype(np.float32, copy=False)[:, None],
    )
    cuts = np.cumsum(episodes.lengths + padded)[:-1]
    pieces = zip(*(np.split(array, cuts) for array in arrays), episodes.terminated.tolist(), strict=True)
    # d3rlpy logs what it finds in each new buffer.
    with silenced():
        return d3rlpy.dataset.ReplayBuffer(
            d3rlpy.dataset.InfiniteBuffer(),
            episodes=[d3rlpy.dataset.Episode(*piece) for piece in pieces],
            action_space=space,
            action_size=size,
        )


def _recorded_parts(data: plain.Episodes) -> plain.Episodes:
    """Each run of recorded steps as an episode. One that meets a gap is truncated, and keeps its outcome."""
    kept = recorded_steps(data)
    if not kept.any():
        raise InputError("Every step has a missing action, so no agent can learn from it. Use to_dataframe.")
    last = data.at_ends(np.ones(len(data), bool))
    ends = (last | np.append(~kept[1:], True))[kept]
    known = tuple(column.model_copy(update={"missing": False}) for column in data.layout.actions)
    rows = slice(None) if kept.all() else kept
    return replace(
        data,
        layout=data.layout.model_copy(update={"actions": known}),
        observations=data.observations[rows],
        actions=data.actions[rows],
        rewards=data.rewards[rows],
        next_observations=data.next_observations[rows],
        lengths=np.diff(np.flatnonzero(ends), prepend=-1),
        terminated=data.at_ends(data.terminated)[kept][ends],
        has_final=~data.at_ends(~data.has_final)[kept][ends],
        people=None,
        person_ids=None,
    )


def _to_dataframe(episodes: plain.Episodes) -> "pd.DataFrame":
    import pandas as pd

    layout = episodes.layout
    if layout.table is not None:
        from privorl.formats.table import to_frame

        return to_frame(episodes)

    def values(column: Column, array: np.ndarray) -> Any:
        if column.kind != "category":
            return array
        codes = np.where(array >= 0, array, -1).astype(np.int64)
        return pd.Series(column.values).reindex(codes).to_numpy()

    columns = {
        "episode": np.repeat(np.arange(len(episodes)), episodes.lengths),
        "step": np.arange(episodes.steps) - np.repeat(episodes.offsets[:-1], episodes.lengths),
        **{c.name: values(c, episodes.observations[:, i]) for i, c in enumerate(layout.observations)},
        **{c.name: values(c, episodes.actions[:, i]) for i, c in enumerate(layout.actions)},
        "reward": episodes.rewards,
        "terminated": episodes.at_ends(episodes.terminated),
        "truncated": episodes.at_ends(~episodes.terminated),
    }
    return pd.DataFrame(columns)
