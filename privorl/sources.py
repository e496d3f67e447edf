"""Finds out what DATA is, and reads it."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from privorl import formats, tasks
from privorl.data.episodes import Episodes
from privorl.data.layout import Column
from privorl.data.limits import check_values
from privorl.data.options import Options
from privorl.errors import InputError
from privorl.formats import conversions
from privorl.formats.archives import reading
from privorl.formats.environment import with_environment
from privorl.formats.episodic import is_episode
from privorl.formats.joining import join
from privorl.formats.keys import NONE
from privorl.formats.minari import local_store
from privorl.formats.saving import check_target, save
from privorl.formats.unread import person_doubt, possible_people
from privorl.rules import checked_schema
from privorl.runtime.files import expanded, resolved

__all__ = ["check_target", "inspect", "is_several", "load", "read", "save"]

_MINARI_ID = re.compile(r"(\w[-\w]*/)*\w[-\w]*-v\d+")
# `inspect` lists no more of a column's categories than this.
SHOWN_VALUES = 50


def load(
    data: Any,
    schema: Any = None,
    *,
    ends: str | int | None = None,
    finals: str | None = None,
    actions: str | None = None,
    precision: int | None = None,
    person: str | None = None,
    names: str | None = None,
    shifted: str | None = None,
    env: Any = None,
) -> conversions.Episodes:
    """Reads a path, a Minari id, a task's name, a MinariDataset, a d3rlpy buffer, a DataFrame, a dict of
    arrays, a TensorDict, a list of episodes, or a list of any of the others as one data set.

    `schema` describes a table. `env`, a Gymnasium environment, its factory or its id, gives spaces and a
    simulator to data that has none. The others settle what arrays leave open: where episodes end, whether
    their final observations are "stored" or "unknown", whether actions are "discrete" or "continuous", and
    whether floats have 32 or 64 bits. `person` is the array of people's ids, or "none". `names` gives arrays
    their roles, as in "rewards=next/reward,terminals=done". `shifted` lists the roles whose rows hold what
    led to that row's observation, as in "actions,rewards".
    """
    return conversions.convertible(read(data, schema, Options.among(locals(), env=env)))


def is_several(data: Any) -> bool:
    """Whether this is a list of data sets, and not one of episodes."""
    return (
        isinstance(data, list | tuple)
        and bool(data)
        and all(
            isinstance(x, Episodes)
            or hasattr(x, "columns")
            or not (is_episode(x) or isinstance(x, list | tuple))
            for x in data
        )
    )


def read(data: Any, schema: Any, options: Options) -> Episodes:
    """Sensitive data that is read for a run is refused while an unread array could name people."""
    episodes = _read(data, schema, options)
    if options.sensitive and options.person not in (None, NONE) and episodes.people is None:
        raise InputError(
            f'--person cannot name "{options.person}" in this data. Pass it to privorl.load for Episodes, or '
            "write it in the schema for a table."
        )
    if options.person == NONE:
        episodes = replace(episodes, unread_ids={})
    if options.sensitive and options.level and (doubted := possible_people(episodes)):
        raise InputError(person_doubt(doubted))
    return episodes


def _read(data: Any, schema: Any, options: Options) -> Episodes:
    if is_several(data):
        return _read_several(data, schema, options)
    source = _find(data) if isinstance(data, str | os.PathLike) else data
    episodes = formats.read(source, replace(options, schema=schema))
    if schema is not None and episodes.layout.table is None:
        raise InputError(
            f"A schema describes a table, and this data is {episodes.format}. Leave out --schema."
        )
    if options.env is not None:
        episodes = with_environment(episodes, options.env)
    kinds = {"discrete" if column.kind == "category" else "continuous" for column in episodes.layout.actions}
    if options.actions and kinds != {options.actions}:
        raise InputError(
            f"This data declares its actions, and not as {options.actions}. Leave out --actions."
        )
    if options.level:
        _check_values(episodes)
    if isinstance(data, Episodes):
        return episodes
    unused = options.declared.keys() - episodes.used_options
    if options.sensitive and (fixed := sorted(unused & {"names", "shifted"})):
        raise InputError(f"This data's format says what each array means. Leave out --{fixed[0]}.")
    settled = (name for name in ("ends", "finals", "precision") if name in unused)
    notes = (f"--{name} was not used, because the data settles that itself." for name in settled)
    return replace(episodes, notes=(*episodes.notes, *notes))


def _read_several(data: Sequence[Any], schema: Any, options: Options) -> Episodes:
    named = [isinstance(x, str | os.PathLike) for x in data]
    names = [
        os.fspath(x) if path else f"Part {n}" for n, (x, path) in enumerate(zip(data, named, strict=True), 1)
    ]
    places = [resolved(x) if path else id(x) for x, path in zip(data, named, strict=True)]
    counts = Counter(places)
    if twice := [name for name, place in zip(names, places, strict=True) if counts[place] > 1]:
        raise InputError(f"{twice[0]} is given twice, so its episodes would count twice. Give it once.")
    if schema is not None:
        from privorl.formats import table

        found = [_find(x) if path else x for x, path in zip(data, named, strict=True)]
        if all(table.is_table(x) if isinstance(x, Path) else hasattr(x, "columns") for x in found):
            episodes = table.read_table(found, checked_schema(schema))
            return episodes if options.env is None else with_environment(episodes, options.env)
    return join([_read(part, schema, options) for part in data], names)


def _check_values(episodes: Episodes) -> None:
    """For data that no reader has checked: episodes in memory, and privorl's own copies of them."""
    layout = episodes.layout
    for matrix, columns in (
        (episodes.observations, layout.observations),
        (episodes.next_observations, layout.observations),
        (episodes.actions, layout.actions),
        (episodes.rewards[:, None], (layout.reward,)),
    ):
        check_values(matrix, [column.name for column in columns], "The data, row {}".format)


def inspect(data: Any, schema: Any = None, **options: Any) -> dict[str, Any]:
    """How `load` reads the data. It quotes the data, so it is for the owner only."""
    episodes = load(data, schema, **options)
    lengths, doubted = episodes.lengths, possible_people(episodes)
    return {
        "format": episodes.format,
        "people": None if episodes.people is None else int(episodes.people[-1]) + 1,
        "episodes": len(episodes),
        "steps": episodes.steps,
        "terminated": int(episodes.terminated.sum()),
        "lengths": {"min": int(lengths.min()), "mean": float(lengths.mean()), "max": int(lengths.max())},
        "observations": [_describe(column) for column in episodes.layout.observations],
        "actions": [_describe(column) for column in episodes.layout.actions],
        "reading": dict(episodes.reading),
        "checks": [asdict(check) for check in episodes.checks],
        "notes": [*episodes.notes, person_doubt(doubted)] if doubted else list(episodes.notes),
        "possible_people": doubted,
        "ambiguity": episodes.ambiguity,
    }


def _describe(column: Column) -> dict[str, Any]:
    described = {"name": column.name, "kind": column.kind} | column.model_dump(exclude_defaults=True)
    if column.kind == "category":
        described |= {"categories": len(column.values), "values": list(column.values[:SHOWN_VALUES])}
    return described


def _find(data: str | os.PathLike[str]) -> Path | Episodes:
    if not (name := os.fspath(data)):
        raise InputError("The name of the data is empty. Give a path, a Minari id or a task's name.")
    with reading(name):
        if (path := expanded(name)).is_dir() or path.is_file():
            return path
    if name in tasks.TASKS:
        return tasks.collect(name)
    if not _MINARI_ID.fullmatch(name):
        raise InputError(
            f"{name}: there is no such file or folder. Give a path, a Minari id such as D4RL/door/human-v2, "
            f"or one of the tasks {', '.join(tasks.TASKS)}."
        )
    if not (path := local_store() / name).is_dir():
        raise InputError(
            f"{name} is neither a path nor a Minari data set in {local_store()}. "
            f"privorl downloads nothing: fetch it with `minari download {name}`."
        )
    return path
