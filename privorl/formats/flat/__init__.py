"""Reads files with one row for each step: D4RL, d3rlpy 1, Stable-Baselines and their like."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from privorl.data.episodes import Episodes
from privorl.data.layout import FOR_EVALUATION
from privorl.data.options import Options
from privorl.formats import record
from privorl.formats.archives import Archive, MemoryArchive, Room, is_hdf5, open_hdf5, open_npz, reading
from privorl.formats.assembly import assemble
from privorl.formats.columns import plain_layout
from privorl.formats.conventions import PRIVORL
from privorl.formats.flat.rows import Rows
from privorl.formats.flat.shapes import count_steps
from privorl.formats.joining import join
from privorl.formats.keys import Keys, find_keys

# What a file says about itself.
_ABOUT = (record.KEY, *record.SCORE_KEYS, *FOR_EVALUATION, "version", "discrete_action")


def load(source: Any, options: Options) -> Episodes | None:
    if isinstance(source, Mapping):
        # A TensorDict can hold the steps of several environments, side by side.
        batch = list(getattr(source, "batch_size", ()))
        archive = MemoryArchive(source.reshape(-1) if len(batch) > 1 else source)  # type: ignore[attr-defined]
        with reading(archive.place):
            return _read(archive, "arrays", options, stream=batch[-1] if len(batch) > 1 else None)
    if not isinstance(source, Path):
        return None
    with reading(source):
        paths = (source, source / "transitions.hdf5", source / "release" / "transitions.hdf5")
        path = next(filter(Path.is_file, paths), None)
        files = [path] if path else [] if (source / "meta").is_dir() else sorted(source.glob("[!.]*.npz"))
    if files and files[0].suffix.lower() == ".npz":
        room = Room(str(source), files)
        return join([_read_npz(file, room, options) for file in files], [str(file) for file in files])
    if path and is_hdf5(path):
        with open_hdf5(path) as hdf5:
            return _read(hdf5, "hdf5", options)
    return None


def _read_npz(path: Path, room: Room, options: Options) -> Episodes:
    with open_npz(path, room) as npz:
        return _read(npz, "npz", options)


def _read(archive: Archive, format: str, options: Options, stream: int | None = None) -> Episodes:
    stored = record.read_record(archive.attribute(record.KEY), archive.place)
    keys = find_keys(archive, options, PRIVORL if stored else None)
    _find_splits(archive, keys)
    for names in keys.unread, keys.unknown:
        names[:] = (name for name in names if name.lstrip("@") not in (*_ABOUT, keys.roles.get("splits")))
    raw = Rows(archive, keys, options, stream=stream).cut()
    raw.scores = record.read_scores(archive.attribute)
    if stored:
        layout = record.with_environment(stored.layout, archive.attribute, raw.notes)
        ours = partial(stored.apply, place=archive.place, total=len(raw.lengths))
        return assemble(raw, layout, format, options, ours)
    discrete = bool(archive.read("discrete_action")) if "discrete_action" in archive.names else None
    layout = plain_layout(raw, options, discrete)
    return assemble(raw, layout, format if discrete is None else "d3rlpy-1", options)


def _find_splits(archive: Archive, keys: Keys) -> None:
    """The imitation library lists where its episodes are split, and gives each a final observation."""
    if "indices" in keys.unread and len(splits := archive.header("indices")[0]) == 1:
        observed = archive.shape(next(iter(keys.parts["observations"].values())))
        if observed[:1] == (count_steps(archive, keys) + splits[0] + 1,):
            keys.roles["splits"] = "indices"
