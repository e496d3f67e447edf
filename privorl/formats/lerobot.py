"""Reads LeRobot's folders of Parquet files."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds

from privorl.data.episodes import Episodes
from privorl.data.layout import Column
from privorl.data.limits import check_size
from privorl.errors import InputError
from privorl.formats.archives import reading
from privorl.formats.arrow import numbers
from privorl.formats.assembly import Arrays, Raw, Stack, assemble, flags, one_each, plain_layout
from privorl.formats.spaces import refuse_image

LEROBOT_VERSIONS = ("v2", "v3")


def load(folder: Any) -> Episodes | None:
    if not isinstance(folder, Path) or not (folder / "meta" / "info.json").is_file():
        return None
    place = str(folder)
    with reading(folder / "meta" / "info.json"):
        info = json.loads((folder / "meta" / "info.json").read_bytes())
        version, features = str(info["codebase_version"]), info["features"]
        if version.split(".")[0] not in LEROBOT_VERSIONS:
            raise InputError(
                f"{place} has LeRobot's format {version}, and privorl reads v2 and v3. Convert it."
            )
        numeric = [n for n, f in features.items() if f["dtype"].startswith(("float", "int", "uint", "bool"))]
        observed = [name for name in numeric if name.split(".")[0] == "observation"]
        acted = (
            ["action"] if "action" in numeric else [name for name in numeric if name.startswith("action.")]
        )
        for name in observed + acted:
            refuse_image(
                f'{place}, "{name}"', tuple(features[name]["shape"]), np.dtype(features[name]["dtype"])
            )
        width = sum(math.prod(features[name]["shape"]) for name in observed + acted)
    if not observed or not acted:
        raise InputError(
            f'{place} needs numbers in "observation.state" and "action", and has {", ".join(features)}. '
            "Images and text are not modelled: add features in their place."
        )
    extras = ["episode_index", *(n for n in ("frame_index", "next.reward", "next.done") if n in features)]
    columns = _read_parquet(folder, observed + acted + extras, width)

    # An episode's rows may lie in several files, and in any order.
    ids = one_each(columns.pop("episode_index"), place, "episode_index")
    frames = [one_each(columns.pop("frame_index"), place, "frame_index")] if "frame_index" in columns else []
    order = np.lexsort([*frames, ids])
    if (order[1:] < order[:-1]).any():
        for name in columns:
            columns[name] = columns[name][order]
    ids, lengths = np.unique(ids, return_counts=True)
    rewards = one_each(columns.pop("next.reward", np.zeros(len(order), np.float32)), place, "next.reward")
    done = flags(columns.pop("next.done", np.zeros(len(order), bool)), place, "next.done")
    del order, frames

    observations, actions = ({name: columns.pop(name) for name in names} for names in (observed, acted))
    terminated, has_final = done[np.cumsum(lengths) - 1], np.zeros(len(ids), bool)
    raw = Raw(place, observations, actions, rewards, lengths, terminated, has_final, ids=ids.tolist())
    if unread := [name for name in features if name not in observed + acted + extras]:
        raw.notes.append(f"Not read: {', '.join(unread)}.")
    if "next.reward" not in features:
        raw.notes.append('There is no "next.reward", so rewards are zero.')
    if info.get("total_frames", len(rewards)) != len(rewards):
        raw.notes.append(
            f"The metadata lists {info['total_frames']} steps, and the files hold {len(rewards)}."
        )
    layout = plain_layout(raw)
    named = {side: _named(getattr(layout, side), features) for side in ("observations", "actions")}
    return assemble(raw, layout.model_copy(update=named), "lerobot")


def _read_parquet(folder: Path, names: list[str], width: int) -> Arrays:
    datasets, rows = {}, 0
    for path in sorted(folder.glob("data/**/*.parquet")):
        with reading(path):
            datasets[path] = ds.dataset(str(path), format="parquet")
            rows += datasets[path].count_rows()
            if absent := [name for name in names if name not in datasets[path].schema.names]:
                raise InputError(
                    f'{path} has no column "{absent[0]}", which meta/info.json lists. Export it again.'
                )
    check_size(str(folder), rows, width)
    if not rows:
        raise InputError(f"{folder} has no steps in Parquet files under data/. Copy its whole folder.")
    stack = Stack()
    for path, dataset in datasets.items():
        with reading(path):
            for batch in dataset.to_batches(names, batch_size=16384, batch_readahead=1, use_threads=False):
                if len(batch):
                    table = pa.table(batch)
                    stack.add({n: numbers(table[n], str(path), n) for n in names}, len(table), str(path))
                    # The index, reward and flag columns are free.
                    check_size(str(folder), rows, stack.width - 4)
    return stack.take()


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
