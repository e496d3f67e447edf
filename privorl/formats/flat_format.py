"""Writes D4RL's flat arrays."""

from pathlib import Path
from types import TracebackType
from typing import Any

import h5py
import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.layout import Column, Layout
from privorl.errors import InputError
from privorl.formats import record
from privorl.formats.coding import Coding, split
from privorl.formats.hdf5_output import Hdf5Output
from privorl.formats.spaces import leaves

CHUNK_BYTES = 1 << 16


def flat_arrays(episodes: Episodes) -> dict[str, np.ndarray]:
    layout = episodes.layout
    observed = layout.observations, layout.observation_space
    return {
        "observations": _flat(episodes.observations, *observed),
        "actions": _flat(episodes.actions, layout.actions, layout.action_space),
        "rewards": episodes.rewards.copy(),
        "next_observations": _flat(episodes.next_observations, *observed),
        "terminals": episodes.at_ends(episodes.terminated),
        "timeouts": episodes.at_ends(~episodes.terminated),
    }


def _flat(matrix: np.ndarray, columns: tuple[Column, ...], space: str | None) -> np.ndarray:
    """D4RL has no nested arrays, so a Dict or a Tuple stays one matrix."""
    coding = Coding(columns)
    stored = coding.store(matrix)
    found = leaves(space or coding.space(matrix.dtype), "The layout", "space")
    if len(found) == 1:
        return split(stored, found)[0]
    floats = [leaf.dtype for leaf in found if leaf.dtype.kind == "f"]
    return stored.astype(np.result_type(coding.dtype(np.dtype(np.float32)), *floats or [stored.dtype]))


def write_flat(episodes: Episodes, path: Path) -> None:
    """A whole data set with its episode ends, as NPZ or HDF5 by the suffix."""
    about: dict[str, Any] = {record.KEY: record.Record.of(episodes).to_json()}
    about |= dict(zip(record.SCORE_KEYS, episodes.reference_scores or (), strict=False))
    arrays = flat_arrays(episodes)
    if path.suffix.lower() == ".npz":
        with path.open("xb") as stream:
            np.savez(stream, **arrays, **about)  # type: ignore[arg-type]
        return
    with h5py.File(path, "x") as file:
        file.update(arrays)
        file.attrs.update(about)


def _no_episodes(layout: Layout) -> Episodes:
    observations, actions = (
        np.zeros((0, len(side)), np.float32) for side in (layout.observations, layout.actions)
    )
    rewards, lengths, flags = np.zeros(0, np.float32), np.zeros(0, np.int64), np.zeros(0, bool)
    return Episodes(layout, observations, actions, rewards, observations, lengths, flags, flags)


class TransitionWriter:
    """Streams transitions to an HDF5 file. Each row stands alone, so it is a terminal or a timeout."""

    def __init__(self, path: Path | str, layout: Layout) -> None:
        self.layout = layout
        try:
            self.output = Hdf5Output(path)
            self.file = self.output.file
        except FileExistsError as error:
            raise InputError(f"{path} already exists. Choose another place.") from error

    def __enter__(self) -> "TransitionWriter":
        return self

    def write(self, chunk: Episodes) -> None:
        if chunk.steps:
            self._append(chunk)

    def _append(self, chunk: Episodes) -> None:
        arrays = flat_arrays(chunk.recode(self.layout))
        arrays["timeouts"] = ~arrays["terminals"]
        for name, array in arrays.items():
            shape = array.shape[1:]
            if name not in self.file:
                rows = max(1, CHUNK_BYTES // (array.itemsize * int(np.prod(shape))))
                self.file.create_dataset(
                    name, (0, *shape), array.dtype, maxshape=(None, *shape), chunks=(rows, *shape)
                )
            dataset = self.file[name]
            start = len(dataset)
            dataset.resize(start + len(array), axis=0)
            dataset[start:] = array
            self.output.check()

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            if kind is None:
                if not len(self.file):
                    self._append(_no_episodes(self.layout))
                self.file.attrs[record.KEY] = record.Record(layout=self.layout).to_json()
        finally:
            self.output.close(keep=kind is None)
