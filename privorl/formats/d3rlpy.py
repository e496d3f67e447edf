"""Reads what d3rlpy 2's `ReplayBuffer.dump` writes: HDF5 arrays named by column and episode."""

from itertools import count, takewhile
from typing import Any

from privorl.data.episodes import Episodes
from privorl.data.options import Options
from privorl.errors import InputError
from privorl.formats.archives import Hdf5Archive, is_hdf5, open_hdf5
from privorl.formats.assembly import assemble
from privorl.formats.collector import Collector
from privorl.formats.columns import plain_layout


def load(source: Any, options: Options) -> Episodes | None:
    if not is_hdf5(source):
        return None
    with open_hdf5(source) as archive:
        return _read(archive, options) if archive.has("num_episodes") and archive.has("columns") else None


def _read(archive: Hdf5Archive, options: Options) -> Episodes:
    if not (version := archive.text("version")).startswith("2."):
        raise InputError(
            f"{archive.place} has d3rlpy's format {version}, and privorl reads 2.x. Upgrade privorl."
        )
    collector = Collector(archive.place)
    for i in range(int(archive.read("num_episodes"))):
        # The parts of a tuple observation are numbered.
        parts = takewhile(archive.has, (f"observations_{i}_{j}" for j in count()))
        observations = {f"observation.{j}": archive.read(name) for j, name in enumerate(parts)}
        collector.add(
            i,
            observations or {"observation": archive.read(f"observations_{i}")},
            {"action": archive.read(f"actions_{i}")},
            archive.read(f"rewards_{i}"),
            bool(archive.read(f"terminated_{i}")),
        )
    raw = collector.finish()
    return assemble(raw, plain_layout(raw, options), "d3rlpy-2", options)
