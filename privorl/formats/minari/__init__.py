"""Reads Minari data sets without Minari, which would build the file's environment."""

import json
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.layout import FOR_EVALUATION, Layout
from privorl.data.options import Options
from privorl.errors import InputError
from privorl.formats import record
from privorl.formats.archives import MemoryArchive, Room, open_hdf5, reading
from privorl.formats.assembly import assemble
from privorl.formats.collector import Collector
from privorl.formats.columns import plain_layout
from privorl.formats.conventions import MINARI
from privorl.formats.spaces import Leaf, declared_columns, leaves

MAIN_FILE, METADATA_FILE = "main_data.hdf5", "metadata.json"
ROOTS = ("observation", "action")
_ATTRIBUTES = ("total_episodes", "observation_space", "action_space", "env_spec", *FOR_EVALUATION)


def local_store() -> Path:
    """Minari's own function for this also creates the folder."""
    return Path(os.getenv("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")


def hdf5_name(root: str, leaf: Leaf) -> str:
    return "/".join([root, *(key if isinstance(key, str) else f"_index_{key}" for key in leaf.path)])


def load(source: Any, options: Options) -> Episodes | None:
    # An object of a library that was never imported cannot exist, so the check need not import it.
    if "minari" in sys.modules and isinstance(source, sys.modules["minari"].MinariDataset):
        return _read(Path(source.storage.data_path), options, source.episode_indices)
    if not isinstance(source, Path):
        return None
    with reading(source):
        if source.name == MAIN_FILE and source.is_file():
            with open_hdf5(source) as archive:
                return _read(source.parent, options) if archive.has("episode_0") else None
        top = source.parent if source.name == METADATA_FILE else source
        for folder in (top, top / "data", top / "release", top / "release" / "data"):
            is_arrow = (folder / METADATA_FILE).is_file() and (folder / "0").is_dir()
            if is_arrow or (folder / MAIN_FILE).is_file():
                return _read(folder, options)
    return None


def _read(folder: Path, options: Options, indices: Sequence[int] | np.ndarray | None = None) -> Episodes:
    """`folder` is the data set's `data` folder."""
    place = str(folder)
    with reading(folder):
        metadata = _read_metadata(folder)
        stored = record.read_record(metadata.get(record.KEY), place)
        texts = [metadata.get(f"{root}_space") for root in ROOTS]
        spaces = {root: leaves(text, place, root) for root, text in zip(ROOTS, texts, strict=True) if text}
        layout = stored.layout if stored else _declared_layout(spaces, texts, place)
        total = int(metadata["total_episodes"])
        # An episode that was chosen twice would count twice.
        chosen = range(total) if indices is None else list(dict.fromkeys(map(int, indices)))

        collector, storage = Collector(place, options, MINARI), metadata.get("data_format", "hdf5")
        stored_as = hdf5_name if storage == "hdf5" else lambda root, leaf: leaf.name(root)
        for root, found in spaces.items():
            collector.declared[f"{root}s"] = {leaf.name(root): stored_as(f"{root}s", leaf) for leaf in found}
        if storage == "hdf5":
            with open_hdf5(folder / MAIN_FILE) as archive:
                _check_total(place, total, sum(name.startswith("episode_") for name in archive.groups()))
                for id in chosen:
                    collector.add(id, archive.group(f"episode_{id}", f"episode {id}"))
        elif storage in ("arrow", "parquet"):
            _check_total(place, total, sum(path.name.isdecimal() for path in folder.iterdir()))
            if len(spaces) < len(ROOTS):
                raise InputError(f"{place} does not declare its spaces. Save it again with a current Minari.")
            room = Room(place, list(folder.glob(f"*/part-*.{storage}")))
            for id in chosen:
                with reading(folder / str(id)):
                    collector.add(
                        id, _arrow_episode(folder / str(id), f"{place}, episode {id}", storage, room)
                    )
        else:
            raise InputError(f'{place} uses the storage "{storage}". Save it as hdf5, arrow or parquet.')

        raw = collector.finish()
        if layout is None:
            raw.notes.append(
                "The data set does not declare its spaces, so the columns follow from its arrays."
            )
            layout = plain_layout(raw, options)
        else:
            raw.reading["columns"] = "by the declared spaces"
            raw.floats = {f"{root}s": _floats(found) for root, found in spaces.items()}
        if not stored:
            spec = record.parse_spec(metadata.get("env_spec"), raw.notes)
            layout = layout.model_copy(update={"env_spec": spec})
        layout = record.with_environment(layout, metadata.get, raw.notes)
        # The reference returns belong to the environment for evaluation.
        if layout.eval_env_spec or not metadata.get("eval_env_spec"):
            raw.scores = record.read_scores(metadata.get)
        ours = partial(stored.apply, place=place, total=total, indices=np.array(raw.ids)) if stored else None
        return assemble(raw, layout, "minari", options, ours)


def _arrow_episode(folder: Path, place: str, storage: str, room: Room) -> MemoryArchive:
    from privorl.formats.arrow import ArrowArchive

    paths = sorted(folder.glob(f"part-*.{storage}"), key=lambda path: (len(path.name), path.name))
    table = ArrowArchive(place, paths, room)
    about = json.loads(path.read_bytes()) if (path := folder / METADATA_FILE).exists() else {}
    # Beside the final observation, the other columns have a row of padding.
    if table.rows - (steps := about.get("total_steps", table.rows - 1)) not in (0, 1) or not paths:
        raise ValueError(f"it has {table.rows} rows for {steps} steps")
    padded = [name for name in table.names if name.startswith(("actions", "rewards", "terminations"))]
    return MemoryArchive(table.values | {name: table.read(name)[:steps] for name in padded} | about, place)


def _floats(found: list[Leaf]) -> np.dtype:
    return np.result_type(np.float32, *(leaf.dtype for leaf in found if leaf.space["type"] == "Box"))


def _read_metadata(folder: Path) -> dict[str, Any]:
    if (folder / METADATA_FILE).exists():
        with reading(folder / METADATA_FILE):
            return json.loads((folder / METADATA_FILE).read_bytes())
    # Before version 0.5, Minari kept it in the HDF5 file.
    with open_hdf5(folder / MAIN_FILE) as archive:
        if archive.attribute("total_episodes") is None:
            raise InputError(f"{folder} has no {METADATA_FILE}. Copy the data set's whole folder.")
        return {name: archive.attribute(name) for name in (*_ATTRIBUTES, *record.SCORE_KEYS)}


def _declared_layout(spaces: dict[str, list[Leaf]], texts: list[Any], place: str) -> Layout | None:
    if len(spaces) < len(ROOTS):
        return None
    observations, actions = (declared_columns(spaces[root], place, root) for root in ROOTS)
    return Layout(
        observations=observations, actions=actions, observation_space=texts[0], action_space=texts[1]
    )


def _check_total(place: str, claimed: int, found: int) -> None:
    if claimed != found:
        raise InputError(
            f"{place} holds {found:,} episodes, but its metadata says {claimed:,}. Copy or export it again."
        )
