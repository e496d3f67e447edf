"""Reads data that keeps each episode apart: a list, d3rlpy 2's buffers and dumps, or HDF5 groups."""

import sys
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import count, takewhile
from typing import Any

from privorl.data.episodes import Episodes
from privorl.data.options import Options
from privorl.errors import InputError
from privorl.formats.archives import Hdf5Archive, MemoryArchive, is_hdf5, open_hdf5
from privorl.formats.assembly import assemble
from privorl.formats.collector import Collector
from privorl.formats.columns import plain_layout
from privorl.formats.conventions import MANISKILL, NAMES, ROBOMIMIC
from privorl.formats.keys import parse_names


def is_episode(item: Any) -> bool:
    return isinstance(item, Mapping) or all(hasattr(item, name) for name in ("observations", "rewards"))


def load(source: Any, options: Options) -> Episodes | None:
    # An object of a library that was never imported cannot exist, so the check need not import it.
    d3rlpy = sys.modules.get("d3rlpy")
    if d3rlpy and isinstance(source, d3rlpy.dataset.ReplayBufferBase):
        return _read_list("The replay buffer", map(_fields, source.episodes), "d3rlpy-2", options)
    if isinstance(source, list | tuple):
        return _read_list("The list", map(_fields, source), "episodes", options)
    if not is_hdf5(source):
        return None
    with open_hdf5(source) as archive:
        if archive.has("columns") and (archive.has("num_episodes") or archive.has("total_size")):
            return _read_list(archive.place, _dumped(archive), "d3rlpy-2", options)
        return _read_groups(archive, options)


def _read_list(place: str, episodes: Iterator[Mapping[str, Any]], format: str, options: Options) -> Episodes:
    collector = Collector(place, options)
    for number, fields in enumerate(episodes):
        collector.add(number, MemoryArchive(fields, f"{place}, episode {number}", tuples=True))
    raw = collector.finish()
    return assemble(raw, plain_layout(raw, options), format, options)


def _fields(episode: Any) -> Mapping[str, Any]:
    if isinstance(episode, Mapping):
        return episode
    own = [*getattr(episode, "__dict__", ()), *getattr(episode, "_fields", ())]
    # An episode's flags and arrays may also be properties.
    names = [*own, *" ".join(NAMES.values()).split()]
    fields = {name: getattr(episode, name) for name in names if hasattr(episode, name) and name[0] != "_"}
    if type(episode).__module__.startswith("d3rlpy") and isinstance(fields["observations"], list):
        fields["observations"] = tuple(fields["observations"])
    return fields


def _dumped(archive: Hdf5Archive) -> Iterator[dict[str, Any]]:
    """The episodes that d3rlpy's `ReplayBuffer.dump` wrote."""
    version, columns = archive.read("version", text=True).item(), archive.read("columns", text=True)
    if not version.startswith(b"2."):
        raise InputError(
            f"{archive.place} has d3rlpy's format {version.decode()}, and privorl reads 2.x. Upgrade privorl."
        )
    names = {"observations", "actions", "rewards", "terminated", *(name.decode() for name in columns)}
    if version == b"2.0":
        # This format stacks the episodes, which all have one length.
        stacked = {name: archive.read(name, text=True, stacked=True) for name in names}
        for i in range(len(stacked["actions"])):
            yield {name: array[i] for name, array in stacked.items()}
        return

    def column(name: str) -> Any:
        # The parts of a tuple observation are numbered.
        parts = takewhile(archive.has, (f"{name}_{j}" for j in count()))
        return tuple(map(archive.read, parts)) or archive.read(name, text=True)

    for i in range(int(archive.read("num_episodes"))):
        yield {name: column(f"{name}_{i}") for name in names}


def _read_groups(archive: Hdf5Archive, options: Options) -> Episodes | None:
    named = [(pattern, None) for pattern in parse_names(options.names).get("episodes", ())]
    for pattern, convention in (*named, *((each.episodes, each) for each in (ROBOMIMIC, MANISKILL))):
        groups = [name for name in archive.groups(pattern.rpartition("/")[0]) if fnmatchcase(name, pattern)]
        if groups:
            collector = Collector(archive.place, options, convention)
            for name in sorted(groups, key=lambda name: (len(name), name)):
                collector.add(name, archive.group(name))
            raw = collector.finish()
            format = convention.tool.lower() if convention else "hdf5"
            return assemble(raw, plain_layout(raw, options), format, options)
        if convention is None and options.sensitive:
            raise InputError(f'{archive.place} has no group that matches "{pattern}". Check --names.')
    return None
