"""Reads a release's data, a block at a time, without running or following anything that it names."""

import contextlib
import csv
import itertools
import json
import math
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5i, h5l, h5o, h5s

from privorl.data.episodes import Episodes
from privorl.data.layout import FOR_EVALUATION, Column, Layout
from privorl.data.rows import episode_rows
from privorl.data.schema import Schema
from privorl.formats import record
from privorl.formats.coding import Coding
from privorl.formats.minari import hdf5_name
from privorl.formats.spaces import leaves
from privorl.formats.table import TableWriter, read_written
from privorl.formats.table.write import written_header
from privorl.release.label import MINARI, MODEL, TABLE, TRANSITIONS, Label, strict_json
from privorl.rules import declared_rules, first_steps_meet, parse_rule, quote

METADATA, EPISODES = f"{MINARI}/metadata.json", f"{MINARI}/main_data.hdf5"
# Minari's metadata that is free, or has a check of its own.
OWN = ("dataset_id", "dataset_size", "observation_space", "action_space", record.KEY)
ROWS_AT_ONCE = 16_384
# The shape of one row of each array.
Shapes = dict[str, tuple[int, ...]]


def open_data(release: Path, label: Label, layout: Layout) -> str:
    """Raises unless the files hold just what the label and the model's layout describe."""
    if (TABLE in label.files) != (layout.table is not None):
        raise ValueError(f"{TABLE} belongs in a release if {MODEL} has a table's schema, and only then")
    if not all(column.declared for column in layout.columns):
        raise ValueError(f"{MODEL} lists categories that were read off the sensitive data")
    read = _transitions if label.level == "transition" else _episodes
    where = None if label.where is None else parse_rule(label.where, layout, "the subgroup's rule")
    episodes = steps = 0
    with contextlib.ExitStack() as stack:
        again = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="privorl-")), TABLE)
        with TableWriter(again, layout) if layout.table else contextlib.nullcontext() as table:
            for block in read(release, label, layout):
                episodes, steps = episodes + len(block), steps + block.steps
                if where and not first_steps_meet(where, block).all():
                    raise ValueError(f"a first step does not meet the subgroup's rule {quote(where.text)}")
                if table:
                    table.write(block)
                    _check_arrays(block)
        _expect("episodes", episodes, label.episodes)
        _expect("steps", steps, label.steps)
        if layout.table:
            _compare_tables(release / TABLE, again, layout.table)
    if label.level == "transition":
        return f"{label.steps:,} transitions"
    return f"{label.episodes:,} episodes, {label.steps:,} steps"


def check_declared(release: Path, schema: Schema) -> str:
    """Reads the table as a recipient would, and counts as `inspect` does."""
    if failed := [str(check) for check in read_written(release / TABLE, schema).checks if check.rows]:
        raise ValueError(f"{TABLE} goes against its schema. {'. '.join(failed[:3])}")
    parts = {"rules": schema.rules, "times": schema.time_grid, "derived columns": schema.derived}
    return f"every row keeps to what the schema declares: {', '.join(name for name in parts if parts[name])}"


def _check_arrays(block: Episodes) -> None:
    """The arrays have more digits than the table, and their times are not compared with its own."""
    schema = block.layout.table
    if schema is None or not schema.declares:
        return
    rows = episode_rows(block)
    for rule in declared_rules(block.layout):
        if not rule.holds(rows).all():
            raise ValueError(f"the arrays break the rule {quote(rule.text)}")
    if schema.time is not None and schema.time_grid and not schema.time_grid.allows(rows[schema.time]).all():
        raise ValueError("the arrays have a time that the schema does not allow")


def _transitions(release: Path, label: Label, layout: Layout) -> Iterator[Episodes]:
    beside = _fields(layout, FOR_EVALUATION)
    with _open(release / TRANSITIONS, {record.KEY, *beside}) as file:
        if not all(np.array_equal(file.attrs[key], value) for key, value in beside.items()):
            raise ValueError(f"{TRANSITIONS} and {MODEL} disagree on the environment")
        _check_record(file.attrs[record.KEY], layout, TRANSITIONS)
        observed = _flat_shape(layout.observations, layout.observation_space)
        shapes: Shapes = {"observations": observed, "next_observations": observed}
        shapes |= {"actions": _flat_shape(layout.actions, layout.action_space)}
        found = _arrays(file["/"].id, shapes | dict.fromkeys(("rewards", "terminals", "timeouts"), ()))
        arrays = {name: h5py.Dataset(array) for name, (array, _, _) in found.items()}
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

    with _open(release / EPISODES, set()) as file:
        _expect("episodes", len(file), label.episodes)
        parts: list[dict[str, np.ndarray]] = []
        rows = 0
        for index in range(label.episodes):
            episode = _child(file.id, f"episode_{index}")
            arrays = _arrays(episode, shapes)
            steps = arrays["rewards"][1][0]
            if not steps or dict(h5py.Group(episode).attrs) != {"id": index, "total_steps": steps}:
                raise ValueError(f"/episode_{index} is empty, or has other attributes than its id and length")
            parts.append({})
            for name, (array, shape, dtype) in arrays.items():
                _expect(f"rows of /episode_{index}/{name}", shape[0], steps + (name in observed))
                parts[-1][name] = np.empty(shape, dtype)
                array.read(h5s.ALL, h5s.ALL, parts[-1][name])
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


@contextlib.contextmanager
def _open(path: Path, attributes: set[str]) -> Iterator[h5py.File]:
    with h5py.File(path, "r") as file:
        if set(file.attrs) != attributes or file.userblock_size:
            raise ValueError(f"{path.name} has other attributes than those of the format, or a user block")
        yield file


def _child(group: h5g.GroupID, name: str) -> Any:
    """By h5py's low-level calls, since its objects would take most of the time on many short episodes."""
    key = name.encode()
    if not group.links.exists(key) or group.links.get_info(key).type != h5l.TYPE_HARD:
        raise ValueError(f"{name} is missing, or is a link")
    return h5o.open(group, key)


def _arrays(group: Any, shapes: Shapes) -> dict[str, tuple[h5d.DatasetID, tuple[int, ...], np.dtype]]:
    """The arrays with these paths, each with its shape and type, where the group holds nothing else."""
    if not isinstance(group, h5g.GroupID):
        raise ValueError(f"{_path(group)} is not a group")
    names = {path.partition("/")[0] for path in shapes}
    nodes = {name: _child(group, name) for name in sorted(names)}
    if len(group) > len(names):
        raise ValueError(f"{min(set(h5py.Group(group)) - names)} in {_path(group)} has no place in a release")
    arrays: dict[str, tuple[h5d.DatasetID, tuple[int, ...], np.dtype]] = {}
    for name, node in nodes.items():
        if h5a.get_num_attrs(node):
            raise ValueError(f"{_path(node)} has attributes")
        if name not in shapes:
            inner = {path.partition("/")[2]: s for path, s in shapes.items() if path.startswith(f"{name}/")}
            arrays |= {f"{name}/{path}": array for path, array in _arrays(node, inner).items()}
            continue
        if (
            not isinstance(node, h5d.DatasetID)
            or (dtype := node.dtype).kind not in "fiub"
            or not (shape := node.shape)
        ):
            raise ValueError(f"{_path(node)} is not an array of numbers")
        if shape[1:] != shapes[name]:
            raise ValueError(f"{_path(node)} has rows of shape {shape[1:]}, and not {shapes[name]}")
        properties = node.get_create_plist()
        elsewhere = properties.get_layout() == h5d.VIRTUAL or properties.get_external_count()
        # This also keeps a small file from taking hours to read.
        if elsewhere or node.get_storage_size() < math.prod(shape) * dtype.itemsize:
            raise ValueError(f"{_path(node)} is compressed, or is stored in another file or not at all")
        arrays[name] = node, shape, dtype
    return arrays


def _path(node: Any) -> str:
    return str(h5i.get_name(node).decode(errors="replace"))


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


def _compare_tables(path: Path, again: Path, schema: Schema) -> None:
    """Up to rounding, and without the times, which are worked out from the arrays and not copied."""
    with contextlib.ExitStack() as stack:
        files = (stack.enter_context(p.open(newline="", encoding="utf-8-sig")) for p in (path, again))
        found, expected = (csv.reader(f, delimiter=";" if schema.decimal == "," else ",") for f in files)
        if next(found, None) != next(expected):
            raise ValueError(f"{TABLE} does not have the schema's columns")
        compared = [
            name is None or name not in (schema.time, *schema.derived) for name in written_header(schema)
        ]
        for ours, theirs in itertools.zip_longest(expected, found, fillvalue=list[str]()):
            if ours != theirs and not (len(ours) == len(theirs) and _alike(ours, theirs, compared)):
                raise ValueError(f"{TABLE}, line {found.line_num}, is not the data that the arrays hold")


def _alike(ours: list[str], theirs: list[str], compared: Iterable[bool]) -> bool:
    try:
        return all(
            a == b or math.isclose(float(a.replace(",", ".")), float(b.replace(",", ".")), rel_tol=1e-5)
            for a, b in itertools.compress(zip(ours, theirs, strict=True), compared)
        )
    except ValueError:
        return False


def _expect(what: str, found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(f"found {found:,} {what} where there should be {expected:,}")
