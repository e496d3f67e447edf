"""Reads LeRobot's folders of Parquet files."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.layout import Column
from privorl.data.options import Options
from privorl.errors import InputError
from privorl.formats.archives import Archive, Room, reading
from privorl.formats.arrow import ArrowArchive, open_arrow
from privorl.formats.assembly import assemble
from privorl.formats.columns import plain_layout
from privorl.formats.conventions import LEROBOT
from privorl.formats.flat.rows import Rows
from privorl.formats.keys import Keys, find_keys

VERSIONS = ("v2", "v3")
# Where v3 lists the file of each episode.
_FILE = ("data/chunk_index", "data/file_index")


def load(folder: Any, options: Options) -> Episodes | None:
    if not isinstance(folder, Path) or not (folder / "meta" / "info.json").is_file():
        return None
    with reading(folder / "meta" / "info.json"):
        info = json.loads((folder / "meta" / "info.json").read_bytes())
        # Other tools write a file of this name too.
        if "codebase_version" not in info:
            return None
        if (version := str(info["codebase_version"])).split(".")[0] not in VERSIONS:
            raise InputError(
                f"{folder} has LeRobot's format {version}, and privorl reads v2 and v3. Convert it."
            )
        features = info["features"]
    with reading(folder):
        listed, paths, notes = _listed(folder)
        archive = ArrowArchive(str(folder), paths, Room(str(folder), paths))
        if "episode_index" not in archive.names:
            raise InputError(f"{folder} has no episodes in Parquet files under data/. Copy its whole folder.")
        keys, ids = _keys(archive, features, options), archive.read("episode_index", text=True).ravel()
        kept = np.isin(ids, listed) if listed else np.ones(len(ids), bool)
        if not kept.any():
            raise InputError(f"{folder} holds none of the episodes that its metadata lists. Copy all of it.")
        if left_out := np.count_nonzero(~kept):
            notes.append(f"{left_out:,} step(s) of episodes that the metadata does not list were left out.")
        raw = Rows(archive, keys, options, kept).cut()
    del archive
    raw.notes += notes
    if info.get("total_frames", steps := int(raw.lengths.sum())) != steps:
        raw.notes.append(f"The metadata lists {info['total_frames']} steps, and the files hold {steps}.")
    layout = plain_layout(raw, options)
    named = {side: _named(getattr(layout, side), features) for side in ("observations", "actions")}
    return assemble(raw, layout.model_copy(update=named), "lerobot", options)


def _listed(folder: Path) -> tuple[list[int], list[Path], list[str]]:
    """The episodes and the files that count, and notes. An earlier recording may have left others behind."""
    rows, lines = [], folder / "meta" / "episodes.jsonl"
    for path in folder.glob("meta/episodes/**/*.parquet"):
        with open_arrow(path) as table:
            wanted = [name for name in ("episode_index", *_FILE) if name in table.physical_schema.names]
            rows += table.to_table(columns=wanted).to_pylist()
    if not rows and lines.is_file():
        rows = [json.loads(line) for line in lines.read_bytes().splitlines() if line.strip()]
    listed, paths = [row["episode_index"] for row in rows], sorted(folder.glob("data/**/*.parquet"))
    files = {tuple(row[key] for key in _FILE) for row in rows if row.keys() >= set(_FILE)}
    others = [p for p in paths if tuple(map(int, re.findall("[0-9]+", p.parent.name + p.name))) not in files]
    if not files or not others:
        return listed, paths, []
    # LeRobot's converter listed a file's first episode under the file before, so its file may not be listed.
    missing = set(listed).difference(*map(_episodes_in, set(paths) - set(others)))
    stale = {path for path in others if not missing & _episodes_in(path)}
    notes = [f"{len(stale):,} file(s) that the metadata does not list were left out."] if stale else []
    return listed, [path for path in paths if path not in stale], notes


def _episodes_in(path: Path) -> set[int]:
    with open_arrow(path) as file:
        return set(np.ravel(file.to_table(columns=["episode_index"])[0].to_pylist()).tolist())


def _keys(archive: Archive, features: dict[str, Any], options: Options) -> Keys:
    """Observations and actions are numeric features, with the order and the names that the metadata gives."""
    numeric = [n for n, f in features.items() if f["dtype"].startswith(("float", "int", "uint", "bool"))]
    others = [n for n in archive.names if n not in numeric and not n.startswith(("observation", "action"))]
    archive.names = [*(name for name in numeric if name in archive.names), *others]
    keys = find_keys(archive, options, LEROBOT, flat=False)
    if absent := [
        n for n in numeric if n not in archive.names and n.startswith(("observation", "action", "next"))
    ]:
        raise InputError(
            f'{archive.place} has no column "{absent[0]}", which its metadata lists. Export it again.'
        )
    return replace(
        keys,
        parts={role: {leaf: leaf for leaf in leaves.values()} for role, leaves in keys.parts.items()},
        unread=[*keys.unread, *(name for name in features if name not in archive.names)],
    )


def _named(columns: tuple[Column, ...], features: dict[str, Any]) -> tuple[Column, ...]:
    """Calls "action[0]" "action.shoulder" where the metadata names each value."""
    renamed: dict[str, str] = {}
    for key, feature in features.items():
        names = feature.get("names")
        names = next(iter(names.values()), None) if isinstance(names, dict) else names
        if isinstance(names, list) and [len(set(map(str, names)))] == [len(names)] == feature.get("shape"):
            renamed |= {f"{key}[{i}]": f"{key}.{name}" for i, name in enumerate(names)}
    return tuple(
        column.model_copy(update={"name": renamed.get(column.name, column.name)}) for column in columns
    )
