"""Finds and reads the real data that a run is compared with."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from privorl import sources
from privorl.data.episodes import Episodes, as_transitions
from privorl.data.fingerprint import matches
from privorl.data.layout import Layout
from privorl.data.options import Options
from privorl.data.rows import with_own_times
from privorl.errors import InputError
from privorl.formats.table import is_table
from privorl.release.label import MODEL
from privorl.release.model import ModelCard
from privorl.rules import first_steps_meet, parse_rule
from privorl.run.folder import Run
from privorl.runtime.checkpoints import load_record
from privorl.runtime.files import expanded
from privorl.text import show

READ_ALIKE = (
    "Pass the data and schema that the run was made from, with --real and --schema. "
    "For arrays, --ends, --finals, --actions and --names say how to read them."
)


def read_real_data(
    run: Run, synthetic: Episodes, real: Any, schema: Any, options: Options
) -> tuple[Episodes, tuple[str, ...]]:
    """The rows that the release stands for, and notes for the report. `real` replaces the run's source."""
    data, notes = _read(run, real, schema, options, synthetic), []
    _check_columns(data, synthetic)
    source = run.source()
    if real is None and source and not matches(data, source.fingerprint, synthetic.layout.table):
        changed = "The real data, or the way that it is read, has changed since the run was made."
        notes.append(f"{changed} {data.ambiguity or READ_ALIKE}")
    if has_own_times(run):
        data = with_own_times(data)
    elif run.level == "transition" and (table := data.layout.table) and table.time is not None:
        notes.append(
            f"In this release, {show(table.time)} is when a step's episode began, so it is not compared. "
            "A new run gives each row its own time."
        )
    if (where := run.label.where) is not None:
        data = _subgroup(data, where, synthetic, run.level == "trajectory")
        notes.append(f"The release is a subgroup, so the real data was cut down to the same rule: {where}")
    return data, tuple(notes)


def has_own_times(run: Run) -> bool:
    """Whether each transition holds its own time. In older releases it holds its episode's first."""
    return load_record(run.release / MODEL, ModelCard).encoding.own_times


def _read(run: Run, real: Any, schema: Any, given: Options, synthetic: Episodes) -> Episodes:
    source = run.source()
    data = real
    if data is None and source:
        data = source.data or list(source.parts) or None
    if data is None:
        raise InputError(f"{run.path} does not record where its real data is. Pass it with --real.")
    # The release holds the schema that its table was read by, even if the file has since been edited.
    if schema is None and synthetic.layout.table is not None and _is_table(data):
        schema = synthetic.layout.table
    own = source.options if source else Options()
    options = replace(own, **given.declared, level=run.level, sensitive=False)
    try:
        return sources.read(data, schema, options)
    except InputError as error:
        if real is not None:
            raise
        raise InputError(f"{error} {run.path} was made from this data; if it moved, pass --real.") from None


def _is_table(data: Any) -> bool:
    first = data[0] if sources.is_several(data) else data
    if isinstance(first, str | os.PathLike):
        return is_table(expanded(first))
    return isinstance(first, pd.DataFrame)


def _subgroup(real: Episodes, where: str, synthetic: Episodes, whole_episodes: bool) -> Episodes:
    if not whole_episodes:
        real = as_transitions(real)
    # The same arrays are named differently in each file format.
    named = real if real.layout.table else replace(real, layout=synthetic.layout)
    met = first_steps_meet(parse_rule(where, synthetic.layout), named)
    if not met.any():
        raise InputError(
            "The release is a subgroup that the real data lacks. Evaluate the run that it came from."
        )
    return real.select(met.nonzero()[0])


def _check_columns(real: Episodes, synthetic: Episodes) -> None:
    if fault := next(_differences(real.layout, synthetic.layout), None):
        raise InputError(f"The real data {fault}. {READ_ALIKE}")


def _differences(real: Layout, synthetic: Layout) -> Iterator[str]:
    """Names count only in a table: the same arrays are named differently in each file format."""
    named = real.table is not None and synthetic.table is not None
    for role in "observations", "actions":
        ours, theirs = getattr(real, role), getattr(synthetic, role)
        if len(ours) != len(theirs):
            yield f"has {len(ours)} columns of {role} and the run has {len(theirs)}"
        for a, b in zip(ours, theirs, strict=False):
            if named and a.name != b.name:
                yield f'has the column "{a.name}" where the run has "{b.name}"'
            if (a.kind == "category") != (b.kind == "category"):
                yield f'has "{a.name}" of type {a.kind}, and in the run it is {b.kind}'
            if a.hidden != b.hidden:
                yield f'and the run disagree on whether "{a.name}" is hidden'
