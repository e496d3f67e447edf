"""Reads robomimic's HDF5 files, which hold a group for each demonstration."""

import re
from typing import Any

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.options import Options
from privorl.errors import InputError
from privorl.formats.archives import Hdf5Archive, is_hdf5, open_hdf5, printable
from privorl.formats.assembly import Arrays, assemble, flags
from privorl.formats.collector import Collector
from privorl.formats.columns import plain_layout
from privorl.formats.spaces import is_image


def load(source: Any, options: Options) -> Episodes | None:
    if not is_hdf5(source):
        return None
    with open_hdf5(source) as archive:
        names = archive.children("data") if archive.is_group("data") else []
        demos = sorted((len(name), name) for name in names if re.fullmatch("demo_[0-9]+", name))
        if not demos:
            return None
        collector, images = Collector(archive.place), set[str]()
        for _, name in demos:
            _collect(archive, name, collector, images)
    raw = collector.finish()
    if images:
        raw.notes.append(f"Not read: {', '.join(sorted(images))}.")
    return assemble(raw, plain_layout(raw, options), "robomimic", options)


def _collect(archive: Hdf5Archive, name: str, collector: Collector, images: set[str]) -> None:
    demo, place = f"data/{name}/", f"{archive.place}, {name}"

    def vectors(group: str) -> Arrays:
        arrays = {}
        for leaf in archive.leaves(demo + group):
            shape, dtype = archive.header(leaf)
            label = "observation" + printable(leaf[len(demo + group) :]).replace("/", ".")
            if is_image(shape[1:], dtype, declared=False):
                images.add(label)
            else:
                arrays[label] = archive.read(leaf)
        return arrays

    # A file holds only the simulator's states until observations are extracted from them.
    observations = vectors("obs" if archive.has(demo + "obs") else "states")
    if not observations:
        raise InputError(
            f"{place} has only images, and privorl models only vectors. Add features to its obs."
        )
    if archive.has(demo + "next_obs"):
        following = vectors("next_obs")
        observations = {key: np.concatenate([a, following[key][-1:]]) for key, a in observations.items()}
    actions = archive.read(demo + "actions")
    rewards, dones = (
        archive.read(demo + key) if archive.has(demo + key) else np.zeros(len(actions), np.float32)
        for key in ("rewards", "dones")
    )
    # "dones" is set for as long as the task is solved, so only the last one counts.
    terminated = bool(flags(dones, place, "dones")[-1:].any())
    collector.add(int(name.removeprefix("demo_")), observations, {"action": actions}, rewards, terminated)
