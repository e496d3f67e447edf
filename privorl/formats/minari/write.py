"""Writes Minari's HDF5 layout directly: its own writer is slow and large for short episodes."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from h5py import h5a, h5d, h5g, h5p, h5s, h5t

from privorl.data.episodes import Episodes
from privorl.data.layout import Layout
from privorl.errors import InputError
from privorl.formats import record
from privorl.formats.archives import bound_cache
from privorl.formats.coding import Coding
from privorl.formats.hdf5_output import Hdf5Writer
from privorl.formats.minari import MAIN_FILE, METADATA_FILE, hdf5_name
from privorl.formats.spaces import leaves, split
from privorl.text import show


def check_id(dataset_id: str) -> None:
    from minari.dataset.minari_dataset import parse_dataset_id

    try:
        parse_dataset_id(dataset_id)
        well_formed = "//" not in dataset_id
    except (ValueError, TypeError):  # the latter when the version is missing
        well_formed = False
    if not well_formed:
        raise InputError(
            f"{show(dataset_id)} is not a Minari id. Write it like clinic/sepsis-v0, with no dots."
        )


def make_namespace(dataset_id: str) -> None:
    """In Minari's local store, unless it is there or the id has none."""
    from minari.namespace import create_namespace, list_local_namespaces

    if (namespace := dataset_id.rpartition("/")[0]) and namespace not in list_local_namespaces():
        create_namespace(namespace)


class MinariWriter(Hdf5Writer):
    """Streams episodes into `folder`, which then opens with `minari.MinariDataset(folder)`."""

    def __init__(self, folder: Path | str, layout: Layout, dataset_id: str = "privorl/synthetic-v0") -> None:
        check_id(dataset_id)
        self.folder, self.layout = Path(folder), layout
        if any((self.folder / name).exists() for name in (MAIN_FILE, METADATA_FILE)):
            raise InputError(f"{folder} already holds a data set. Choose another place.")
        self.observations, self.actions = Coding(layout.observations), Coding(layout.actions)
        self.metadata: dict[str, Any] = {
            "dataset_id": dataset_id,
            "total_episodes": 0,
            "total_steps": 0,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "minari_version": version("minari"),
            record.KEY: record.Record(layout=layout).to_json(),
            **record.environment(layout),
        }
        if layout.env_spec:
            self.metadata["env_spec"] = layout.env_spec
        self._set_spaces(np.dtype(np.float32), np.dtype(np.float32))
        self.folder.mkdir(parents=True, exist_ok=True)
        # HDF5 1.8's groups are a quarter of the size of the oldest ones.
        super().__init__(self.folder / MAIN_FILE, libver=("v108", "v108"))
        bound_cache(self.file)
        self._for_groups, self._for_arrays = h5p.create(h5p.GROUP_CREATE), h5p.create(h5p.DATASET_CREATE)
        for properties in (self._for_groups, self._for_arrays):
            properties.set_obj_track_times(False)

    def _set_spaces(self, observed: np.dtype, acted: np.dtype) -> None:
        self.metadata["observation_space"] = self.layout.observation_space or self.observations.space(
            observed
        )
        self.metadata["action_space"] = self.layout.action_space or self.actions.space(acted)

    def _arrays(self, root: str, coding: Coding, matrix: np.ndarray) -> dict[str, np.ndarray]:
        found = leaves(self.metadata[f"{root[:-1]}_space"], "The layout", root)
        arrays = split(coding.store(matrix), found)
        return {hdf5_name(root, leaf): array for leaf, array in zip(found, arrays, strict=True)}

    def write(self, chunk: Episodes) -> None:
        if not len(chunk):
            return
        chunk, offsets = chunk.recode(self.layout), chunk.offsets
        if not self.metadata["total_episodes"]:
            self._set_spaces(chunk.observations.dtype, chunk.actions.dtype)
        with_finals = np.insert(
            chunk.observations, offsets[1:], chunk.next_observations[offsets[1:] - 1], axis=0
        )
        observed = self._arrays("observations", self.observations, with_finals)
        stepped = self._arrays("actions", self.actions, chunk.actions) | {
            "rewards": np.ascontiguousarray(chunk.rewards),
            "terminations": chunk.at_ends(chunk.terminated),
            "truncations": chunk.at_ends(~chunk.terminated),
        }
        names = [name.split("/") for name in observed | stepped]
        groups = sorted({"/".join(name[:depth]) for name in names for depth in range(1, len(name))})
        types = {
            name: h5t.py_create(array.dtype, logical=True) for name, array in (observed | stepped).items()
        }
        scalar = h5s.create(h5s.SCALAR)

        for i, (start, stop) in enumerate(zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True)):
            id = self.metadata["total_episodes"] + i
            episode = h5g.create(self.file.id, b"episode_%d" % id, gcpl=self._for_groups)
            for key, value in ((b"id", id), (b"total_steps", stop - start)):
                h5a.create(episode, key, h5t.NATIVE_INT64, scalar).write(np.array(value, np.int64))
            for name in groups:
                h5g.create(episode, name.encode(), gcpl=self._for_groups)
            for arrays, rows in ((observed, slice(start + i, stop + i + 1)), (stepped, slice(start, stop))):
                for name, array in arrays.items():
                    shape = h5s.create_simple(array[rows].shape)
                    dataset = h5d.create(episode, name.encode(), types[name], shape, dcpl=self._for_arrays)
                    dataset.write(h5s.ALL, h5s.ALL, array[rows], mtype=types[name])
            self.check()
        self.metadata["total_episodes"] += len(chunk)
        self.metadata["total_steps"] += chunk.steps

    def __exit__(self, kind: type | None, *_: object) -> None:
        super().__exit__(kind)
        if kind is None:
            self.metadata["dataset_size"] = round(self.path.stat().st_size / 1e6, 1)
            (self.folder / METADATA_FILE).write_text(json.dumps(self.metadata), encoding="utf-8")
