"""Reads a release's data, a block at a time, without running or following anything that it names."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.layout import FOR_EVALUATION, Column, Layout
from privorl.formats import record
from privorl.formats.coding import Coding
from privorl.formats.minari import hdf5_name
from privorl.formats.spaces import leaves
from privorl.release.analyses import SyntheticFits
from privorl.release.hdf5 import Contents, Shapes, has_attributes, open_file, open_group
from privorl.release.label import MINARI, MODEL, TABLE, TRANSITIONS, Label, strict_json
from privorl.rules import first_steps_meet, parse_rule, quote

METADATA, EPISODES = f"{MINARI}/metadata.json", f"{MINARI}/main_data.hdf5"
# Minari's metadata that is free, or has a check of its own.
OWN = ("dataset_id", "dataset_size", "observation_space", "action_space", record.KEY)
ROWS_AT_ONCE = 16_384


def open_data(release: Path, label: Label, layout: Layout, fits: SyntheticFits) -> str:
    """Raises unless the files hold just what the label and the model's layout describe. `fits` reads them."""
    if (TABLE in label.files) != (layout.table is not None):
        raise ValueError(f"{TABLE} belongs in a release if {MODEL} has a table's schema, and only then")
    if not all(column.declared for column in layout.columns):
        raise ValueError(f"{MODEL} lists categories that were read off the sensitive data")
    read = _transitions if label.level == "transition" else _episodes
    where = None if label.where is None else parse_rule(label.where, layout, "the subgroup's rule")
    blocks = fits.reading(read(release, label, layout))
    if layout.table:
        from privorl.release.table import compared_with_table

        blocks = compared_with_table(blocks, release, layout)
    episodes = steps = 0
    for block in blocks:
        episodes, steps = episodes + len(block), steps + block.steps
        if where and not first_steps_meet(where, block).all():
            raise ValueError(f"a first step does not meet the subgroup's rule {quote(where.text)}")
    _expect("episodes", episodes, label.episodes)
    _expect("steps", steps, label.steps)
    if label.level == "transition":
        return f"{label.steps:,} transitions"
    return f"{label.episodes:,} episodes, {label.steps:,} steps"


def _transitions(release: Path, label: Label, layout: Layout) -> Iterator[Episodes]:
    beside = _fields(layout, FOR_EVALUATION)
    with open_file(release / TRANSITIONS, {record.KEY, *beside}) as file:
        if not all(np.array_equal(file.attrs[key], value) for key, value in beside.items()):
            raise ValueError(f"{TRANSITIONS} and {MODEL} disagree on the environment")
        _check_record(file.attrs[record.KEY], layout, TRANSITIONS)
        observed = _flat_shape(layout.observations, layout.observation_space)
        shapes: Shapes = {"observations": observed, "next_observations": observed}
        shapes |= {"actions": _flat_shape(layout.actions, layout.action_space)}
        contents = Contents(shapes | dict.fromkeys(("rewards", "terminals", "timeouts"), ()))
        arrays = {name: h5py.Dataset(array.id) for name, array in contents.arrays(file["/"].id).items()}
        for name, array in arrays.items():
            _expect(f"rows of {name}", len(array), label.steps)
        for start in range(0, label.steps, ROWS_AT_ONCE):
            block = {name: array[start : start + ROWS_AT_ONCE] for name, array in arrays.items()}
            ones = np.ones(len(block["rewards"]), np.int64)
            before, after = (
                _restore(layout.observations, [block[name]]) for name in ("observations", "next_observations")
            )
            actions = _restore(layout.actions, [block["actions"]])
            ended = _ends(block["terminals"], block["timeouts"], ones)
            yield Episodes(layout, before, actions, _rewards(block, layout), after, ones, ended, ones > 0)


def _flat_shape(columns: tuple[Column, ...], space: str | None) -> tuple[int, ...]:
    found = leaves(space or Coding(columns).space(np.dtype(np.float32)), MODEL, "space")
    return found[0].shape if len(found) == 1 else (sum(leaf.width for leaf in found),)


def _episodes(release: Path, label: Label, layout: Layout) -> Iterator[Episodes]:
    metadata = _metadata(release, label, layout)
    observed, acted = (
        {hdf5_name(root, leaf): leaf.shape for leaf in leaves(metadata[f"{root[:-1]}_space"], METADATA, root)}
        for root in ("observations", "actions")
    )
    shapes: Shapes = observed | acted | dict.fromkeys(("rewards", "terminations", "truncations"), ())

    def joined(parts: list[dict[str, np.ndarray]]) -> Episodes:
        block = {name: np.concatenate([part[name] for part in parts]) for name in shapes}
        lengths = np.array([len(part["rewards"]) for part in parts])
        states = _restore(layout.observations, [block[name] for name in observed])
        finals = np.cumsum(lengths + 1) - 1
        before, after = np.delete(states, finals, 0), np.delete(states, finals - lengths, 0)
        actions = _restore(layout.actions, [block[name] for name in acted])
        ended = _ends(block["terminations"], block["truncations"], lengths)
        return Episodes(layout, before, actions, _rewards(block, layout), after, lengths, ended, lengths > 0)

    with open_file(release / EPISODES, set()) as file:
        _expect("episodes", len(file), label.episodes)
        parts: list[dict[str, np.ndarray]] = []
        contents, rows = Contents(shapes), 0
        for index in range(label.episodes):
            episode = open_group(file.id, f"episode_{index}")
            arrays = contents.arrays(episode)
            steps = arrays["rewards"].shape[0]
            if not steps or not has_attributes(episode, {"id": index, "total_steps": steps}):
                raise ValueError(f"/episode_{index} is empty, or has other attributes than its id and length")
            for name, array in arrays.items():
                _expect(f"rows of /episode_{index}/{name}", array.shape[0], steps + (name in observed))
            parts.append({name: array.read() for name, array in arrays.items()})
            if (rows := rows + steps) >= ROWS_AT_ONCE or index == label.episodes - 1:
                yield joined(parts)
                parts, rows = [], 0


def _metadata(release: Path, label: Label, layout: Layout) -> dict[str, Any]:
    import minari

    metadata = strict_json((release / METADATA).read_bytes())
    # Without the spaces, Minari would build the environment, and so import whatever its spec names.
    if not all(isinstance(metadata.get(key), str) for key in ("observation_space", "action_space")):
        raise ValueError(f"{METADATA} does not state both spaces")
    expected = {
        "total_episodes": label.episodes,
        "total_steps": label.steps,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "minari_version": label.versions.get("minari"),
        **_fields(layout, {"env_spec", *FOR_EVALUATION}),
    }
    for key in sorted({*expected, *metadata} - {*OWN}):
        if metadata.get(key, ...) != expected.get(key):
            raise ValueError(f'"{key}" in {METADATA} should be {str(expected.get(key, "absent"))[:80]}')
    _check_record(metadata.get(record.KEY), layout, METADATA)
    for key, columns in ("observation_space", layout.observations), ("action_space", layout.actions):
        fitting = [getattr(layout, key) or Coding(columns).space(np.dtype(floats)) for floats in ("f4", "f8")]
        if json.loads(metadata[key]) not in map(json.loads, fitting):
            raise ValueError(f'"{key}" in {METADATA} is not that of the columns in {MODEL}')
    minari.MinariDataset(release / MINARI)
    return metadata


def _fields(layout: Layout, names: set[str]) -> dict[str, Any]:
    return {key: value for key, value in layout.model_dump(mode="json", include=names).items() if value}


def _check_record(text: str | None, layout: Layout, place: str) -> None:
    found = record.read_record(text, place)
    if found is None or found.to_json() != record.Record(format=found.format, layout=layout).to_json():
        raise ValueError(f"{place} does not record the layout in {MODEL}, and that alone")


def _restore(columns: tuple[Column, ...], arrays: list[np.ndarray]) -> np.ndarray:
    """Refuses values that are not finite, and categories that the layout does not list."""
    return Coding(columns).restore(arrays, len(arrays[0]), lambda row: "an array")


def _rewards(block: dict[str, np.ndarray], layout: Layout) -> np.ndarray:
    rewards = block["rewards"]
    if (np.isinf(rewards) | (np.isnan(rewards) & (not layout.reward.missing))).any():
        raise ValueError("a reward is not finite")
    return rewards


def _ends(terminated: np.ndarray, truncated: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    last, flags = np.cumsum(lengths) - 1, np.stack([terminated, truncated]) != 0
    if not np.array_equal(np.nonzero(flags.T)[0], last):
        raise ValueError("an episode does not have one flag, at its last step")
    return flags[0, last]


def _expect(what: str, found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(f"found {found:,} {what} where there should be {expected:,}")
