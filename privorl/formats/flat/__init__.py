"""Reads files with one row for each step: D4RL, d3rlpy 1, Stable-Baselines and their like."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from privorl.data.episodes import Episodes, id_texts
from privorl.data.layout import FOR_EVALUATION
from privorl.data.options import Options
from privorl.errors import InputError
from privorl.formats import record
from privorl.formats.archives import Archive, MemoryArchive, is_hdf5, open_hdf5, open_npz, reading
from privorl.formats.assembly import Raw, assemble
from privorl.formats.columns import plain_layout
from privorl.formats.flat.names import find_keys
from privorl.formats.flat.rows import Rows
from privorl.formats.grouping import changes

_ABOUT = (record.KEY, *record.SCORE_KEYS, *FOR_EVALUATION, "version", "discrete_action")


def load(source: Any, options: Options) -> Episodes | None:
    if isinstance(source, Mapping):
        with reading(MemoryArchive.place):
            return _read(MemoryArchive(source), "arrays", options)
    if not isinstance(source, Path):
        return None
    with reading(source):
        paths = (source, source / "transitions.hdf5", source / "release" / "transitions.hdf5")
        path = next(filter(Path.is_file, paths), None)
    if path and path.suffix.lower() == ".npz":
        with open_npz(path) as npz:
            return _read(npz, "npz", options)
    if path and is_hdf5(path):
        with open_hdf5(path) as hdf5:
            return _read(hdf5, "hdf5", options)
    return None


def _read(archive: Archive, format: str, options: Options) -> Episodes:
    place, present = archive.place, archive.names()
    stored = record.read_record(archive.attribute(record.KEY), place)
    keys = find_keys(archive, plain=bool(stored))
    rows = Rows(archive, keys, options, ours=bool(stored))
    raw, people = rows.cut()
    in_order = "person" in rows.marks
    del rows
    if unread := [name for name in present if name not in (*keys.values(), *_ABOUT)]:
        raw.notes.append(f"Not read: {', '.join(unread)}.")
    raw.scores = record.read_scores(archive.attribute)
    if stored:
        layout = record.with_environment(stored.layout, archive.attribute, raw.notes)
        return stored.apply(assemble(raw, layout, format, options, ours=True), place, len(raw.lengths))

    discrete = bool(archive.read("discrete_action")) if "discrete_action" in present else None
    unversioned = (
        format == "hdf5" and discrete is not None and "terminals" in present and "version" not in present
    )
    if unversioned and raw.following is None and raw.finals is None:
        people = None if people is None else people[raw.lengths > 1]
        _move_rewards(raw)
    layout = plain_layout(raw, options, discrete)
    episodes = assemble(raw, layout, format if discrete is None else "d3rlpy-1", options)
    if people is None:
        return episodes
    if not in_order:
        order = np.argsort(people, kind="stable")
        episodes, people = episodes.select(order), people[order]
    first = np.roll(changes(people), 1)
    return replace(episodes, people=np.cumsum(first) - 1, person_ids=id_texts(people[first]))


def _move_rewards(raw: Raw) -> None:
    """Up to d3rlpy 1.0.0, a row held the reward of the step before, and a last row was no step."""
    last, whole = np.cumsum(raw.lengths) - 1, raw.lengths > 1
    if not whole.any():
        raise InputError(f"{raw.place} has no steps: d3rlpy 1.0.0 takes two rows for one. Export it again.")
    raw.finals = {name: array[last[whole]] for name, array in raw.observations.items()}
    for arrays in raw.observations, raw.actions:
        arrays.update((name, np.delete(array, last, axis=0)) for name, array in arrays.items())
    raw.rewards = np.delete(raw.rewards, last + 1 - raw.lengths)
    raw.lengths, raw.terminated, raw.has_final = raw.lengths[whole] - 1, raw.terminated[whole], whole[whole]
    raw.ids = np.flatnonzero(whole).tolist()
    raw.reading |= {"final observations": "stored", "rewards": "from the next row, as up to d3rlpy 1.0.0"}
