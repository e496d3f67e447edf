"""Reads LeRobot's folders of Parquet files."""

import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from privorl.data.episodes import Episodes
from privorl.data.layout import Column
from privorl.data.limits import check_size
from privorl.data.options import Options
from privorl.errors import InputError
from privorl.formats.archives import reading
from privorl.formats.arrow import numbers, open_arrow
from privorl.formats.assembly import Raw, assemble, flags, one_each, refuse_mixed_ids
from privorl.formats.collector import Stack
from privorl.formats.columns import plain_layout
from privorl.formats.grouping import changes, check_ids, refuse_repeats
from privorl.formats.spaces import refuse_image

VERSIONS = ("v2", "v3")
# The first name that a data set has is used.
KEYS = {
    "ids": ("episode_index",),
    "frames": ("frame_index",),
    "rewards": ("next.reward", "reward", "rewards"),
    "dones": ("next.done", "done"),
    "terminals": ("next.terminated", "terminated", "is_terminal"),
    "timeouts": ("next.truncated", "truncated"),
}
# Where v3 lists the file of each episode.
_FILE = ("data/chunk_index", "data/file_index")


def load(folder: Any, options: Options) -> Episodes | None:
    if not isinstance(folder, Path) or not (folder / "meta" / "info.json").is_file():
        return None
    with reading(folder / "meta" / "info.json"):
        info = json.loads((folder / "meta" / "info.json").read_bytes())
        observed, acted, keys = _choose(info, str(folder))
        features = info["features"]
        width = sum(math.prod(features[name]["shape"]) for name in observed + acted)
    paths, notes = sorted(folder.glob("data/**/*.parquet")), list[str]()
    with reading(folder / "meta"):
        listed, paths = _listed(folder, paths, notes)
    stack = _read_parquet(folder, paths, observed + acted + list(keys.values()), width)
    raw = _arrange(stack, str(folder), observed, acted, keys, listed)

    raw.notes += notes
    if unread := [name for name in features if name not in (*observed, *acted, *keys.values())]:
        raw.notes.append(f"Not read: {', '.join(unread)}.")
    if "rewards" not in keys:
        raw.notes.append('There is no "next.reward", so rewards are zero.')
    if info.get("total_frames", steps := len(raw.rewards)) != steps:
        raw.notes.append(f"The metadata lists {info['total_frames']} steps, and the files hold {steps}.")
    layout = plain_layout(raw, options)
    named = {side: _named(getattr(layout, side), features) for side in ("observations", "actions")}
    return assemble(raw, layout.model_copy(update=named), "lerobot", options)


def _choose(info: dict[str, Any], place: str) -> tuple[list[str], list[str], dict[str, str]]:
    """The features that are observations, those that are actions, and the one for each of KEYS."""
    version, features = str(info["codebase_version"]), info["features"]
    if version.split(".")[0] not in VERSIONS:
        raise InputError(f"{place} has LeRobot's format {version}, and privorl reads v2 and v3. Convert it.")
    numeric = [n for n, f in features.items() if f["dtype"].startswith(("float", "int", "uint", "bool"))]

    def under(*roots: str) -> list[str]:
        return next(filter(None, ([n for n in numeric if n.split(".")[0] == root] for root in roots)), [])

    observed = under("observation", "observations", "obs", "state", "states")
    acted = under("action", "actions")
    acted = [name for name in acted if "." not in name] or acted
    if not observed or not acted:
        raise InputError(
            f'{place} needs numbers in "observation.state" and "action", and has {", ".join(features)}. '
            "Images and text are not modelled: add features in their place."
        )
    for name in observed + acted:
        shape, dtype = tuple(features[name]["shape"]), np.dtype(features[name]["dtype"])
        refuse_image(f'{place}, "{name}"', shape, dtype)
    usable = [*features, "episode_index"]
    return observed, acted, {role: n for role, names in KEYS.items() for n in reversed(names) if n in usable}


def _listed(folder: Path, paths: list[Path], notes: list[str]) -> tuple[list[int] | None, list[Path]]:
    """The episodes and the files that count. An earlier recording may have left others behind."""
    rows, lines = [], folder / "meta" / "episodes.jsonl"
    for path in folder.glob("meta/episodes/**/*.parquet"):
        with open_arrow(path) as table:
            wanted = [name for name in ("episode_index", *_FILE) if name in table.physical_schema.names]
            rows += table.to_table(columns=wanted).to_pylist()
    if not rows and lines.is_file():
        rows = [json.loads(line) for line in lines.read_bytes().splitlines() if line.strip()]
    files = {tuple(row[key] for key in _FILE) for row in rows if row.keys() >= set(_FILE)}
    counted = [p for p in paths if tuple(map(int, re.findall("[0-9]+", p.parent.name + p.name))) in files]
    if files and len(counted) < len(paths):
        notes.append(f"{len(paths) - len(counted):,} file(s) that the metadata does not list were left out.")
    return [row["episode_index"] for row in rows] or None, counted if files else paths


def _read_parquet(folder: Path, paths: list[Path], names: list[str], width: int) -> Stack:
    rows = 0
    for path in paths:
        with reading(path), open_arrow(path) as file:
            rows += file.count_rows()
            if absent := [name for name in names if name not in file.physical_schema.names]:
                raise InputError(
                    f'{path} has no column "{absent[0]}", which meta/info.json lists. Export it again.'
                )
    check_size(str(folder), rows, width)
    if not rows:
        raise InputError(f"{folder} has no steps in Parquet files under data/. Copy its whole folder.")
    stack = Stack()
    for path in paths:
        with reading(path), open_arrow(path) as file:
            batches = file.to_batches(columns=names, batch_size=16384, batch_readahead=1, use_threads=False)
            for table in map(pa.table, filter(len, batches)):
                stack.add({n: numbers(table[n], str(path), n) for n in names}, len(table), str(path))
                # The index, reward and flag columns are free.
                check_size(str(folder), rows, stack.width - len(KEYS))
    return stack


def _arrange(
    stack: Stack,
    place: str,
    observed: list[str],
    acted: list[str],
    keys: dict[str, str],
    listed: list[int] | None,
) -> Raw:
    """An episode's rows may lie in several files, and in any order."""
    columns, notes = stack.take(), []
    columns |= {name: one_each(columns[name], place, name) for name in keys.values()}
    check_ids(columns[keys["ids"]], place, keys["ids"])
    indices = [keys[role] for role in ("frames", "ids") if role in keys]
    for name in indices:
        refuse_mixed_ids(name, stack.variants[name])
    order = np.lexsort([columns[name] for name in indices])
    if listed is not None:
        order = order[np.isin(columns[keys["ids"]], listed)[order]]
    if not len(order):
        raise InputError(
            f"{place} holds none of the episodes that its metadata lists. Copy its whole folder."
        )
    if len(order) < stack.rows:
        notes.append(
            f"{stack.rows - len(order):,} step(s) of episodes that the metadata does not list were left out."
        )
    if len(order) < stack.rows or (order[1:] < order[:-1]).any():
        columns.update((name, array[order]) for name, array in columns.items())
    ids = columns[keys["ids"]]
    last = changes(ids)
    if "frames" in keys:
        refuse_repeats(ids, columns[keys["frames"]], last, place, keys["frames"])

    no = np.zeros(len(ids), bool)
    terminals, dones, timeouts = (
        flags(columns[keys[role]], place, keys[role]) if role in keys else no
        for role in ("terminals", "dones", "timeouts")
    )
    terminated = (terminals if "terminals" in keys else dones & ~timeouts)[last]
    rewards = columns[keys["rewards"]] if "rewards" in keys else no.astype(np.float32)
    observations, actions = ({name: columns.pop(name) for name in names} for names in (observed, acted))
    lengths = np.diff(np.flatnonzero(last), prepend=-1)
    raw = Raw(place, observations, actions, rewards, lengths, terminated, no[last], ids=ids[last].tolist())
    raw.notes, raw.reading = notes, {"episodes": 'marked by "episode_index"', "final observations": "unknown"}
    raw.variants = {
        "observations": {name: stack.variants[name] for name in observed},
        "actions": {name: stack.variants[name] for name in acted},
        "rewards": {"rewards": stack.variants.get(keys.get("rewards", ""), {})},
    }
    return raw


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
