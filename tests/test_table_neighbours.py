"""Rule 10 for tables: whoever else is in the file, a unit is read the same, or the file is refused."""

import csv
import datetime
import random
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from privorl.data.schema import read_schema
from privorl.errors import InputError
from privorl.formats.table import read_table

DAY = datetime.datetime(2024, 1, 2)
ZONED = [DAY.replace(hour=hour, tzinfo=datetime.timezone(datetime.timedelta(hours=hour))) for hour in (0, 2)]
# For a column, cells that several readings fit, and cells that would sway a reader that asked everybody.
CASES = [
    ("number", ["1.234", "1,234"], ["0.5", "0,5", "1.234,5", "$3", "NA", 2.5]),
    ("number", [0.0, 1, "-"], [-0.0, 0.5, None, "1e3", True]),
    ("date", ["01/02/2024", "1.2.24"], ["13/02/2024", "02/13/2024", "2024-01-02T00:00Z", DAY]),
    ("time", ["01/02/2024", "18500101", "20240131", 3], ["13/02/2024", "02/13/2024", "2024-01-31", "5"]),
    ("time", ["1.234", DAY], ["0,5", "0.5", *ZONED]),
    ("label", [2.5, 1, ZONED[0]], [Decimal("2.500"), Decimal("1.00"), 1.0, True, ZONED[1], None]),
    ("label", ["Zürich", "1,5", "a\0b", "NA"], ["zürich", "1.5", "a\0c", "", "a;b;c;d;e;f;g;h"]),
    ("note", ["", '6"'], ["\udce9", '"tall', "tag;id;time;number;date;label;note;end"]),
]
UNITS = {
    "person": {"person": "id"},
    "episode": {"episode": "id"},
    "flagged episode": {"terminated": "end"},
    "row": {"max_steps": 1},
}
FORMATS = {",": "csv", ";": "csv", "\t": "tsv", "parquet": "parquet", "xlsx": "xlsx", "frame": None}
PLAIN = {"time": 1, "number": 1, "date": "2024-01-02", "label": "a", "note": "x"}
SCHEMA = {
    "time": "time",
    "repeated_times": "keep",
    "observations": {"number": {"missing": True}, "date": {"type": "date"}},
    "actions": {"tag": {}, "label": {"type": "category", "missing": True}},
}


def unit_rows(tag, kind, column, cell):
    steps = 1 if kind == "row" else 2
    return [{"tag": tag, "id": tag, **PLAIN, column: cell, "end": int(i == steps - 1)} for i in range(steps)]


def write(rows, form, path, base):
    """None where the format cannot hold the cells."""
    frame = pd.DataFrame(rows, dtype=object)
    if form == "frame":
        return frame
    if form == "xlsx":
        frame.map(lambda c: ascii(c) if c in ZONED or not str(c).isprintable() else c).to_excel(
            path, index=False
        )
    elif form == "parquet":
        try:
            # The storage types are the file's metadata, which a newcomer has to fit.
            types = pa.Table.from_pylist(base).schema
            texts = [name for name in types.names if types.field(name).type == pa.string()]
            rows = [row | {name: row[name] and str(row[name]) for name in texts} for row in rows]
            pq.write_table(pa.Table.from_pylist(rows, types), path)
        except (pa.ArrowException, UnicodeError, TypeError):
            return None
    else:
        with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            csv.writer(file, delimiter=form).writerows([rows[0], *(row.values() for row in rows)])
        # As a careless export leaves them.
        path.write_bytes(path.read_bytes().replace(b'"""tall"', b'"tall').replace(b'"6"""', b'6"'))
    return path


def as_read(data, tags):
    """All that reaches the mechanisms or the label, apart from the other units' rows."""
    label, rows = data.layout.actions[1], []
    for tag in tags:
        mine = data.select(np.flatnonzero(data.actions[data.offsets[:-1], 0] == tag))
        names = [None if np.isnan(code) else label.values[int(code)] for code in mine.actions[:, 1]]
        arrays = mine.observations, mine.next_observations, mine.lengths, mine.terminated, mine.has_final
        rows.append(repr([names, *(array.tolist() for array in arrays)]))
    layout = data.layout.model_dump(exclude={"actions": {1: {"values"}}})
    return rows, layout, dict(data.reading), data.warnings, data.ambiguity


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMATS)
def test_a_unit_is_read_the_same_whoever_joins_it(tmp_path, form):
    rng, compared = random.Random(0), 0
    path = tmp_path / f"t.{FORMATS[form]}"
    cases = [(column, cell, others) for column, cells, others in CASES for cell in cells]
    for column, cell, others in cases:
        kind = rng.choice(list(UNITS))
        encoding = "cp1252" if cell == "Zürich" else None
        schema = read_schema(SCHEMA | UNITS[kind] | {"encoding": encoding})
        base = [unit_rows(tag, kind, column, cell) for tag in (3, 5)]
        newcomers = [unit_rows(rng.choice([1, 4, 9]), kind, column, other) for other in others]
        newcomers[-1] = [row | {"note": "\udce9"} for row in newcomers[-1]] if encoding else newcomers[-1]
        readings = []
        for newcomer in [[], *newcomers]:
            at = rng.choice([0, 0, 1, 2])
            rows = [row for unit in (*base[:at], newcomer, *base[at:]) for row in unit]
            source = write(rows, form, path, base[0])
            try:
                readings += [] if source is None else [as_read(read_table(source, schema), (3, 5))]
            except InputError:
                continue
        assert all(reading == readings[0] for reading in readings), (kind, column, cell)
        compared += max(0, len(readings) - 1)
    assert compared >= 25


def load(tmp_path, text, **keys):
    (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(tmp_path / "t.csv", read_schema(keys))


@pytest.mark.parametrize("note", [b"x", b"\xe9"])
def test_a_declared_encoding_is_obeyed_whatever_the_bytes_suggest(tmp_path, note):
    text = "city,note\nZürich,".encode() + note
    data = load(tmp_path, text, encoding="cp1252", actions={"city": {"type": "category"}})
    assert (data.layout.actions[0].values, data.reading["encoding"]) == (("ZÃ¼rich",), "cp1252")


@pytest.mark.parametrize("stored", [False, True])
def test_the_first_persons_spelling_is_not_everybodys(tmp_path, stored):
    amounts = [Decimal("2.500"), Decimal("2.5"), Decimal("10")]
    frame = pd.DataFrame(
        {"p": [1, 2, 3], "a": amounts, "b": pd.Series([*ZONED[::-1], ZONED[0]], dtype=object)}
    )
    frame.to_parquet(path := tmp_path / "t.parquet")
    schema = read_schema({"person": "p", "actions": {name: {"type": "category"} for name in "ab"}})
    columns = read_table(path if stored else frame, schema).layout.actions
    assert [column.values for column in columns] == [(2.5, 10), ("2024-01-02 00:00:00+00:00",)]


def test_rows_do_not_choose_the_delimiter_of_a_single_column(tmp_path):
    keys = {"max_steps": 1, "actions": {"a": {}}}
    assert load(tmp_path, "a\n1.234", **keys).actions.tolist() == [[1.234]]
    with pytest.raises(InputError, match='decimal = ","'):
        load(tmp_path, "a\n1.234\n0,5", **keys)
    assert load(tmp_path, "a\n1.234\n0,5", decimal=",", **keys).actions.tolist() == [[1234], [0.5]]


def test_only_a_persons_own_cells_overturn_the_default(tmp_path):
    text, keys = "p,d\n1,1/2/1970\n1,1/13/1970\n", {"actions": {"d": {"type": "date"}}}
    data = load(tmp_path, text, person="p", **keys)
    assert data.actions.tolist() == [[1], [12]]
    assert data.reading["order of day and month"] == "day first, unless a person's own cells show otherwise"
    with pytest.raises(InputError, match=r'line 4: .*date_order = "mdy".*this person'):
        load(tmp_path, text + "2,1/2/1970", person="p", **keys)
    # At transition level, an episode's rows are different units.
    with pytest.raises(InputError, match=r'line 2: .*date_order = "mdy".*this row'):
        load(tmp_path, text, episode="p", **keys)
