"""Writes D4RL's flat arrays."""

from pathlib import Path

import h5py
import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.layout import Column, Layout
from privorl.formats import record
from privorl.formats.coding import Coding
from privorl.formats.hdf5_output import Hdf5Writer
from privorl.formats.spaces import leaves, split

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
    arrays, about = flat_arrays(episodes), record.about(episodes) | record.environment(episodes.layout)
    if path.suffix.lower() == ".npz":
        with path.open("xb") as stream:
            np.savez(stream, **arrays, **about)  # type: ignore[arg-type]
        return
    with h5py.File(path, "x") as file:
        file.update(arrays)
        file.attrs.update(about)


class TransitionWriter(Hdf5Writer):
    """Streams transitions to an HDF5 file. Each row stands alone, so it is a terminal or a timeout."""

    def __init__(self, path: Path | str, layout: Layout) -> None:
        super().__init__(Path(path))
        self.layout = layout
        self.file.attrs.update(
            {record.KEY: record.Record(layout=layout).to_json(), **record.environment(layout)}
        )

    def write(self, chunk: Episodes) -> None:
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
            self.check()
