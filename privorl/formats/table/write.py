"""Episodes become the user's table again, valid whatever a model drew."""

import math
import os
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from privorl.data.episodes import Episodes
from privorl.data.layout import Column, Layout, Value
from privorl.data.schema import Schema
from privorl.errors import InputError, PrivorlError
from privorl.formats.table.text import clean, escape, show

DIGITS = 6
# Stands for a category that was too rare to be released.
WITHHELD = "(withheld)"
# The years 1000 to 9999, in days since 1970.
_FIRST_DAY, _LAST_DAY = -354_285, 2_932_896
_DAY = 86_400


def to_frame(episodes: Episodes, first_id: int = 0) -> pd.DataFrame:
    """The schema's columns in the source's order, with new ids from `first_id` and unrounded numbers."""
    return _frame(episodes, first_id, as_text=False)


class TableWriter:
    """Writes a new CSV file, a chunk at a time. Ids run on from one chunk to the next."""

    def __init__(self, path: str | os.PathLike[str], layout: Layout) -> None:
        self.path, self.layout = Path(path), layout
        self._schema = _schema(layout)
        self._episodes = 0

    def __enter__(self) -> Self:
        try:
            self._file = self.path.open("x", encoding="utf-8", newline="")
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}. Choose another path.") from None
        names = [escape(spelled) for spelled in _header(self._schema).values()]
        self._append(pd.DataFrame(columns=names), header=True)
        return self

    def write(self, chunk: Episodes) -> None:
        if len(chunk):
            self._append(_frame(chunk, self._episodes, as_text=True), header=False)
            self._episodes += len(chunk)

    def _append(self, frame: pd.DataFrame, header: bool) -> None:
        # The schema must fit the new file too, and so does the spreadsheet of whoever wrote it.
        mark = self._schema.decimal or "."
        separator = ";" if mark == "," else ","
        frame.to_csv(self._file, header=header, index=False, sep=separator, decimal=mark, lineterminator="\n")

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._file.close()
        if kind is not None:
            self.path.unlink()


def _schema(layout: Layout) -> Schema:
    if layout.table is None:
        raise InputError("These episodes were not read from a table, so they have no schema to write one by.")
    return layout.table


def _header(schema: Schema) -> dict[str | None, str]:
    header: dict[str | None, str] = dict(schema.header) or {name: clean(name) for name in schema.names}
    if schema.person is not None or schema.episode is not None or schema.max_steps == 1:
        return header
    # The source had no ids, but its episodes must still be told apart.
    name = "episode"
    while name in header.values():
        name = f"new_{name}"
    return {None: name, **header}


def _frame(episodes: Episodes, first_id: int, as_text: bool) -> pd.DataFrame:
    layout, lengths = episodes.layout, episodes.lengths
    schema = _schema(layout)
    starts = np.repeat(episodes.offsets[:-1], lengths)
    columns: dict[str | None, Any] = {}
    clock: dict[str, tuple[Column, np.ndarray]] = {}
    arrays = (*episodes.observations.T, *episodes.actions.T)
    for column, drawn in zip((*layout.observations, *layout.actions), arrays, strict=True):
        values = np.asarray(drawn[starts] if column.static else drawn, np.float64)
        if column.clock:
            clock[column.clock] = column, _valid(column, values, rounded=False)
        elif column.kind == "category":
            columns[column.name] = _labels(column, values, as_text, schema.decimal or ".")
        elif schema.entries[column.name].type == "date":
            whole = column.kind == "integer"
            days = np.clip(_valid(column, values, rounded=False), _FIRST_DAY, _LAST_DAY)
            columns[column.name] = _dates(np.rint(days * _DAY), whole, as_text)
        else:
            columns[column.name] = _numbers(column, values, as_text)
    if schema.reward is not None:
        columns[schema.reward.column] = _numbers(layout.reward, episodes.rewards.astype(np.float64), as_text)
    if schema.time is not None:
        columns[schema.time] = _times(episodes, clock, schema.time_type == "date", as_text)
    for name, flags in (schema.terminated, episodes.terminated), (schema.truncated, ~episodes.terminated):
        if name is not None:
            columns[name] = episodes.at_ends(flags).astype(np.int64)
    ids = np.arange(len(episodes))
    if schema.person is not None:
        people = ids if episodes.people is None else episodes.people
        columns[schema.person] = first_id + np.repeat(people, lengths)
    columns[schema.episode] = first_id + np.repeat(ids, lengths)
    return pd.DataFrame({spelled: columns[name] for name, spelled in _header(schema).items()})


def _valid(column: Column, values: np.ndarray, rounded: bool) -> np.ndarray:
    low = -np.inf if column.low is None else column.low
    high = np.inf if column.high is None else column.high
    if column.kind == "integer":
        values, low, high = np.rint(values), np.ceil(low), np.floor(high)
    elif rounded:
        # Whole digits are never rounded away, and a narrow declared range keeps its detail.
        places = np.clip(DIGITS - 1 - _magnitude(np.minimum(abs(values), high - low)), 0, 300)
        values = np.rint(values * 10.0**places) / 10.0**places
    values = np.clip(values, low, high) + 0.0  # which turns -0.0 into 0.0
    if np.isinf(values).any() or (not column.missing and np.isnan(values).any()):
        raise PrivorlError(
            f"Column {show(column.name)} has values that are not finite, so no table was written."
        )
    return values


def _magnitude(values: np.ndarray) -> np.ndarray:
    """The exponent in scientific notation, or 0 where there is none."""
    return np.floor(np.log10(np.where(np.isfinite(values) & (values > 0), values, 1)))


def _numbers(column: Column, values: np.ndarray, rounded: bool) -> Any:
    values = _valid(column, values, rounded)
    return _integers(values) if column.kind == "integer" else values


def _integers(values: np.ndarray) -> Any:
    if (abs(values) >= 2**63).any():
        return np.array([None if math.isnan(value) else int(value) for value in values], object)
    return pd.array(values, "Int64") if np.isnan(values).any() else values.astype(np.int64)


def _labels(column: Column, codes: np.ndarray, as_text: bool, mark: str) -> pd.Series:
    names: list[Value | None] = [*column.values, WITHHELD, None]
    if as_text:
        names = [None if name is None else _spelled(name, mark) for name in names]
    size = len(column.values)
    index = np.where((codes >= 0) & (codes < size), codes, size)
    if column.missing:
        index[np.isnan(codes)] = size + 1
    return pd.Series(np.array(names, object)[index.astype(np.int64)]).infer_objects()


def _spelled(value: Value, mark: str) -> str:
    return repr(value).replace(".", mark) if isinstance(value, float) else escape(clean(str(value)))


def _dates(seconds: np.ndarray, whole: bool, as_text: bool) -> np.ndarray:
    moments = seconds.astype("datetime64[s]")
    if not as_text:
        return moments
    text = np.datetime_as_string(moments, "D" if whole else "s")
    return np.where(np.isnat(moments), "", np.strings.replace(text, "T", " "))


def _times(
    episodes: Episodes, clock: dict[str, tuple[Column, np.ndarray]], dates: bool, as_text: bool
) -> Any:
    """Counts in whole ticks, at least one for each step, so that no rounding can make two times equal."""
    whole = all(column.kind == "integer" for column, _ in clock.values())
    firsts, lengths = episodes.offsets[:-1], episodes.lengths
    start, gaps = clock["start"][1][firsts], np.maximum(clock["gap"][1], 0)
    gaps[firsts] = 0
    if dates:
        gaps = np.minimum(gaps, np.repeat((_LAST_DAY - _FIRST_DAY) // lengths - 1, lengths))
        start = np.clip(start, _FIRST_DAY, _LAST_DAY - np.add.reduceat(gaps, firsts) - lengths)
        per_unit = np.full(len(lengths), 1.0 if whole else _DAY)
    else:
        span = np.add.reduceat(gaps, firsts)
        places = np.maximum(DIGITS - 2 - _magnitude(np.where(span > 0, span / lengths, abs(start))), 0)
        # A float holds 15 digits, so ticks grow with very large times.
        room = 14 - _magnitude(abs(start) + span)
        per_unit = 10.0 ** np.minimum(0 if whole else np.minimum(places, 20), room)
    each = np.repeat(per_unit, lengths)
    steps = np.maximum(np.rint(gaps * each), 1).astype(np.int64)
    steps[firsts] = 0
    passed = np.cumsum(steps)
    ticks = np.repeat(np.rint(start * per_unit).astype(np.int64) - passed[firsts], lengths) + passed
    if dates:
        return _dates(ticks * (_DAY / each), whole, as_text)
    return _integers(np.rint(ticks / each)) if whole else ticks / each
