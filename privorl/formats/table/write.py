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
from privorl.data.times import moments
from privorl.errors import InputError
from privorl.formats.table.rounding import tidy, written_rows
from privorl.formats.table.text import WITHHELD, clean, escape
from privorl.rules import Node, derived_columns, evaluate


def to_frame(episodes: Episodes, first_id: int = 0) -> pd.DataFrame:
    """The schema's columns in the source's order, with new ids from `first_id` and unrounded numbers."""
    return frame(episodes, first_id, as_text=False)


class TableWriter:
    """Writes a new CSV file, a chunk at a time. Ids run on from one chunk to the next."""

    def __init__(self, path: str | os.PathLike[str], layout: Layout) -> None:
        self.path, self.layout = Path(path), layout
        self._schema = _schema(layout)
        self.names = list(written_header(self._schema).values())
        self._episodes = 0

    def __enter__(self) -> Self:
        try:
            self._file = self.path.open("x", encoding="utf-8", newline="")
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}. Choose another path.") from None
        self._append(pd.DataFrame(columns=[*map(escape, self.names)]), header=True)
        return self

    def write(self, chunk: Episodes) -> None:
        if len(chunk):
            self._append(frame(chunk, self._episodes, as_text=True), header=False)
            self._episodes += len(chunk)

    def _append(self, table: pd.DataFrame, header: bool) -> None:
        # The schema must fit the new file too, and so does the spreadsheet of whoever wrote it.
        mark = self._schema.decimal or "."
        separator = ";" if mark == "," else ","
        table.to_csv(self._file, header=header, index=False, sep=separator, decimal=mark, lineterminator="\n")

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._file.close()
        if kind is not None:
            self.path.unlink()


def _schema(layout: Layout) -> Schema:
    if layout.table is None:
        raise InputError("These episodes were not read from a table, so they have no schema to write one by.")
    return layout.table


def written_header(schema: Schema) -> dict[str | None, str]:
    """Each column's name in the schema and in the file. An added column of ids has None."""
    header: dict[str | None, str] = dict(schema.header) or {name: clean(name) for name in schema.names}
    header |= {name: clean(name) for name in schema.derived if name not in header}
    if schema.person is not None or schema.episode is not None or schema.max_steps == 1:
        return header
    # The source had no ids, but its episodes must still be told apart.
    name = "episode"
    while name in header.values():
        name = f"new_{name}"
    return {None: name, **header}


def frame(episodes: Episodes, first_id: int, as_text: bool, real: bool = False) -> pd.DataFrame:
    layout, lengths = episodes.layout, episodes.lengths
    schema = _schema(layout)
    rows, mark = written_rows(episodes, schema, as_text, real), schema.decimal or "."
    columns: dict[str | None, Any] = {}
    dates = {name: entry.type == "date" for name, entry in schema.measured.items()}
    whole = {c.name for c in layout.columns if c.kind == "integer"}
    if schema.time is not None:
        dates[schema.time] = schema.time_type == "date"
        whole |= {schema.time} if _whole_times(layout, schema) else set()
    categories = {c.name: c for c in (*layout.observations, *layout.actions) if c.kind == "category"}
    for name, is_date in dates.items():
        if name in categories:
            columns[name] = _labels(categories[name], rows.columns[name], as_text, mark)
        else:
            columns[name] = _figures(rows[name], is_date, name in whole, as_text)
    for name, tree in derived_columns(schema).items():
        columns[name] = _derived(tree, evaluate(tree, rows), whole, as_text, mark)
    columns |= {
        name: rows[name].astype(np.int64)
        for name in (schema.terminated, schema.truncated)
        if name is not None
    }
    ids = np.arange(len(episodes))
    if schema.person is not None:
        people = ids if episodes.people is None else episodes.people
        columns[schema.person] = first_id + np.repeat(people, lengths)
    columns[schema.episode] = first_id + np.repeat(ids, lengths)
    return pd.DataFrame({spelled: columns[name] for name, spelled in written_header(schema).items()})


def _whole_times(layout: Layout, schema: Schema) -> bool:
    if schema.time_grid and schema.time_grid.discrete:
        return schema.time_grid.whole
    return all(column.kind == "integer" for column in layout.observations if column.clock)


def _derived(tree: Node, values: np.ndarray, whole: set[str], as_text: bool, mark: str) -> Any:
    if tree.kind not in ("flag", "text", "label"):
        is_date = tree.kind == "date"
        values = tidy(values) if as_text and not is_date else values
        return _figures(values, is_date, _is_whole(tree, whole), as_text)
    codes, found = pd.factorize(values)
    kind = bool if tree.kind == "flag" else int
    labels = tuple(v if isinstance(v, str) or v % 1 else kind(v) for v in found.tolist())
    column = Column(name=str(tree.value), kind="category", values=labels, missing=True)
    return _labels(column, np.where(codes < 0, np.nan, codes), as_text, mark)


def _is_whole(node: Node, whole: set[str]) -> bool:
    """From the columns' types alone, so that every chunk is written alike."""
    if node.kind in ("flag", "integer"):
        return True
    if node.op in ("column", "constant"):
        return node.value in whole if node.op == "column" else not float(node.value) % 1
    keeps = node.op in ("derived", "previous", "if", "+", "-", "*", "%", "negate", "abs", "min", "max")
    return keeps and all(_is_whole(arg, whole) for arg in node.args[node.op == "if" :])


def _figures(values: np.ndarray, is_date: bool, whole: bool, as_text: bool) -> Any:
    # A real table's times may be off their grid.
    whole = whole and not (values % 1 > 0).any()
    if not is_date:
        return _integers(values) if whole else values
    if not as_text:
        return moments(values)
    text = np.datetime_as_string(moments(values), "D" if whole else "s")
    return np.where(np.isnan(values), "", np.strings.replace(text, "T", " "))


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
