"""Finds out what DATA is, and reads it."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py

from privorl import tasks
from privorl.data.episodes import Episodes
from privorl.data.layout import Column
from privorl.errors import InputError
from privorl.formats.archives import MemoryArchive, open_hdf5, open_npz, reading
from privorl.formats.boundaries import ENDS, check_ends
from privorl.formats.d3rlpy_reader import is_dump, read_dump
from privorl.formats.flat_reader import read_flat
from privorl.formats.minari_format import MAIN_FILE, METADATA_FILE, local_store
from privorl.formats.minari_reader import is_minari, read_minari
from privorl.formats.saving import check_target, save

__all__ = ["ENDS", "check_target", "inspect", "load", "save"]

_MINARI_ID = re.compile(r"(\w[-\w]*/)*\w[-\w]*-v\d+")
_PICKLES = (".pkl", ".pickle", ".p", ".pt", ".pth", ".d3", ".joblib")
_FLAT_FORMATS = ("hdf5", "npz", "arrays", "d3rlpy-1")
# `inspect` lists no more of a column's categories than this.
SHOWN_VALUES = 50


def load(data: Any, schema: Any = None, *, ends: str | int | None = None) -> Episodes:
    """Reads a path, a Minari id, a task's name, a MinariDataset, a DataFrame or a dict of D4RL arrays.

    `schema` describes a table. `ends` says where a flat file's episodes end: one of `ENDS`, or their length.
    """
    ends = check_ends(ends)
    episodes = _read(data, schema, ends)
    if schema is not None and episodes.layout.table is None:
        raise InputError(
            f"A schema describes a table, and this data is {episodes.format}. Leave out --schema."
        )
    if ends and episodes.format not in _FLAT_FORMATS and not isinstance(data, Episodes):
        note = "--ends was not used, because the data marks its episodes."
        return replace(episodes, notes=(*episodes.notes, note))
    return episodes


def inspect(data: Any, schema: Any = None, *, ends: str | int | None = None) -> dict[str, Any]:
    """How the data is read. It quotes the data, so it is for the owner only."""
    episodes = load(data, schema, ends=ends)
    lengths = episodes.lengths
    return {
        "format": episodes.format,
        "people": None if episodes.people is None else int(episodes.people[-1]) + 1,
        "episodes": len(episodes),
        "steps": episodes.steps,
        "terminated": int(episodes.terminated.sum()),
        "lengths": {"min": int(lengths.min()), "mean": float(lengths.mean()), "max": int(lengths.max())},
        "observations": [_describe(column) for column in episodes.layout.observations],
        "actions": [_describe(column) for column in episodes.layout.actions],
        "notes": list(episodes.notes),
        "ambiguity": episodes.ambiguity,
    }


def _describe(column: Column) -> dict[str, Any]:
    described = {"name": column.name, "kind": column.kind} | column.model_dump(exclude_defaults=True)
    if column.kind == "category":
        described |= {"categories": len(column.values), "values": list(column.values[:SHOWN_VALUES])}
    return described


def _is_instance(data: Any, module: str, name: str) -> bool:
    """An object of a library that was never imported cannot exist, so the check need not import it."""
    return module in sys.modules and isinstance(data, getattr(sys.modules[module], name))


def _read(data: Any, schema: Any, ends: str | None) -> Episodes:
    if isinstance(data, Episodes):
        return data
    if _is_instance(data, "minari", "MinariDataset"):
        return read_minari(Path(data.storage.data_path), data.episode_indices)
    if _is_instance(data, "pandas", "DataFrame"):
        return _read_table(data, schema)
    if isinstance(data, Mapping):
        with reading(MemoryArchive.place):
            return read_flat(MemoryArchive(data), "arrays", ends)
    if not isinstance(data, str | os.PathLike):
        raise InputError(
            f"A {type(data).__name__} cannot be read. Pass a path, a Minari id, a task's name, Episodes, "
            "a MinariDataset, a DataFrame or a dict of arrays."
        )
    name = os.fspath(data)
    if not name:
        raise InputError("The name of the data is empty. Give a path, a Minari id or a task's name.")
    with reading(name):
        path = Path(name).expanduser()
        is_folder, is_file = path.is_dir(), path.is_file()
    if is_folder:
        return _read_folder(path, ends)
    if is_file:
        return _read_file(path, schema, ends)
    if name in tasks.TASKS:
        return tasks.collect(name)
    if _MINARI_ID.fullmatch(name):
        if (local_store() / name).is_dir():
            return _read_folder(local_store() / name, ends)
        raise InputError(
            f"{name} is neither a path nor a Minari data set in {local_store()}. "
            f"privorl downloads nothing: fetch it with `minari download {name}`."
        )
    raise InputError(
        f"{name}: there is no such file or folder. Give a path, a Minari id such as D4RL/door/human-v2, "
        f"or one of the tasks {', '.join(tasks.TASKS)}."
    )


def _read_folder(folder: Path, ends: str | None) -> Episodes:
    with reading(folder):
        for place in (folder, folder / "release"):
            for data in (place, place / "data"):
                if is_minari(data):
                    return read_minari(data)
            if (place / "transitions.hdf5").is_file():
                return _read_file(place / "transitions.hdf5", None, ends)
        if (folder / "meta" / "info.json").is_file():
            from privorl.formats.arrow_readers import read_lerobot

            return read_lerobot(folder)
    raise InputError(
        f"{folder} is not a Minari data set (data/{MAIN_FILE}), a LeRobot one (meta/info.json) or a finished "
        "run. Name the data set's own folder, or a file."
    )


def _read_file(path: Path, schema: Any, ends: str | None) -> Episodes:
    suffix = path.suffix.lower()
    if suffix in _PICKLES:
        raise InputError(
            f"{path} is a pickle, which can run code when it is opened, so privorl does not read it. "
            "Save its arrays with numpy.savez."
        )
    if suffix == ".npz":
        with open_npz(path) as npz:
            return read_flat(npz, "npz", ends)
    with reading(path):
        is_hdf5 = suffix in (".hdf5", ".h5", ".hdf") or h5py.is_hdf5(path)
    if is_hdf5:
        with open_hdf5(path) as archive:
            if path.name != MAIN_FILE or not archive.has("episode_0"):
                return read_dump(archive) if is_dump(archive) else read_flat(archive, "hdf5", ends)
    if path.name in (MAIN_FILE, METADATA_FILE) and is_minari(path.parent):
        return read_minari(path.parent)

    from privorl.formats.table import is_table

    if is_table(path):
        return _read_table(path, schema)
    raise InputError(f"{path} is in no format that privorl reads. Use HDF5, NPZ, CSV, TSV, Parquet or xlsx.")


def _read_table(source: Any, schema: Any) -> Episodes:
    # pandas takes a while to import, and array files do without it.
    from privorl.data.schema import read_schema
    from privorl.formats.table import read_table

    return read_table(source, None if schema is None else read_schema(schema))
