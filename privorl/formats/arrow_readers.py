"""Reads the two formats that are built on Arrow: Minari's Arrow or Parquet storage, and LeRobot."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from privorl.data.episodes import Episodes
from privorl.data.layout import Column
from privorl.data.limits import check_episode, check_size
from privorl.errors import InputError
from privorl.formats.archives import reading
from privorl.formats.assembly import Arrays, Collector, Raw, Stack, assemble, flags, one_each, plain_layout
from privorl.formats.spaces import Leaf, refuse_image

LEROBOT_VERSIONS = ("v2", "v3")
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def _numbers(column: pa.ChunkedArray, place: str, name: str) -> np.ndarray:
    """A column of numbers, or of equally long lists of them, with a row for each step."""
    shape = [len(column)]
    while not column.null_count and isinstance(column.type, _LISTS):
        sizes = pc.unique(pc.list_value_length(column)).to_pylist()
        if len(sizes) > 1:
            raise InputError(f'{place}: the lists in "{name}" differ in length. Pad them to one length.')
        shape.append(sizes[0] if sizes else 0)
        column = pc.list_flatten(column)
    if column.null_count:
        raise InputError(f'{place}: "{name}" has empty cells. Fill them or remove their episodes.')
    array = column.to_numpy()
    if array.dtype.kind not in "biuf":
        raise InputError(f'{place}: "{name}" holds text or images. Replace it with numbers, or leave it out.')
    return array.reshape(shape)


def collect_minari(
    folder: Path, storage: str, spaces: dict[str, list[Leaf]], chosen: Sequence[int], collector: Collector
) -> None:
    if len(spaces) < 2:
        raise InputError(f"{folder} does not declare its spaces. Save it again with a current Minari.")
    width = sum(leaf.width for found in spaces.values() for leaf in found)
    for id in chosen:
        episode, place = folder / str(id), f"{folder}, episode {id}"
        with reading(episode):
            files = sorted(episode.glob(f"part-*.{storage}"), key=lambda path: (len(path.name), path.name))
            dataset = ds.dataset([str(path) for path in files], format=storage)
            rows = dataset.count_rows()
            check_episode(place, rows - 1)
            check_size(str(folder), collector.rewards.rows + rows, width)
            # The whole table: Minari takes each batch of 32,768 rows for an episode.
            table = dataset.to_table(
                ["observations", "actions", "rewards", "terminations"], use_threads=False
            )
            # Beside the final observation, the other columns have a row of padding.
            about = episode / "metadata.json"
            steps = (
                json.loads(about.read_bytes()).get("total_steps", rows - 1) if about.exists() else rows - 1
            )
            if rows - steps not in (0, 1):
                raise ValueError(f"it has {rows} rows for {steps} steps")
            ended = flags(_numbers(table["terminations"], place, "terminations"), place, "terminations")
            collector.add(
                id,
                _leaves(table, "observation", spaces, place),
                _leaves(table[:steps], "action", spaces, place),
                _numbers(table["rewards"][:steps], place, "rewards"),
                bool(ended[:steps][-1:].any()),
            )


def _leaves(table: pa.Table, root: str, spaces: dict[str, list[Leaf]], place: str) -> Arrays:
    arrays = {}
    for leaf in spaces[root]:
        column = table[f"{root}s"]
        for key in leaf.path:
            column = pc.struct_field(column, [str(key)])
        arrays[leaf.name(root)] = _numbers(column, place, leaf.name(root))
    return arrays


def read_lerobot(folder: Path) -> Episodes:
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
                    stack.add({n: _numbers(table[n], str(path), n) for n in names}, len(table), str(path))
                    check_size(
                        str(folder), rows, stack.width - 4
                    )  # The index, reward and flag columns are free.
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
