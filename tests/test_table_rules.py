"""What a schema declares: how it is stored, counted in real rows and kept in written ones."""

import datetime
import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from release_parts import provenance, rehash, saver
from typer.testing import CliRunner

import privorl
from privorl.cli.commands import app
from privorl.data.episodes import ARRAYS
from privorl.data.schema import Schema, read_schema
from privorl.errors import InputError
from privorl.formats.table import TableWriter, read_written
from privorl.release.write import write_release
from privorl.rules import checked_schema
from privorl.sources import inspect

TABLE = """\
id,Child,year,age,stay,ward,bmi,weight,dose,died
1,yes,1970,17,1,east,20.1,58.1,0,0
1,yes,1972,19,0.5,east,20.8,60,1,1
2,,1971.5,,2,west,24.2,70,0,0
2,no,1990,40,3,west,99,70,1,0
"""
TOML = """\
person = "id"
terminated = "died"
time = { column = "year", min = 1968, max = 1988, step = 1, description = "Of the visit" }
rules = ["stay >= previous(stay)", "age <= 30", "not (died and child)"]

[about]
title = "Visits"

[derived]
band = "'=young' if child else '18'"
child = "age < 18"
bmi = { expression = "weight / 1.7 ** 2", description = "kg/m²" }
born = "year - age"

[observations]
age = { type = "integer", max = 30, missing = true, description = "Years" }
stay = {}
ward = { type = "category" }
weight = {}

[actions]
dose = { values = [0, 1] }
"""
PLAIN = {"person": "id", "observations": {"age": {}}, "actions": {"dose": {}}}


@pytest.fixture
def files(tmp_path):
    (tmp_path / "visits.csv").write_text(TABLE)
    (tmp_path / "schema.toml").write_text(TOML, encoding="utf-8")
    return tmp_path / "visits.csv", tmp_path / "schema.toml"


def write(folder, data):
    with TableWriter(folder / "synthetic.csv", data.layout) as writer:
        writer.write(data)
    return folder / "synthetic.csv"


def test_the_new_keys_survive_storage_and_are_absent_when_unused(files):
    schema = read_schema(files[1])
    assert Schema.model_validate_json(schema.model_dump_json()) == schema
    assert (schema.time, schema.about.title) == ("year", "Visits")
    assert schema.descriptions == {"age": "Years", "bmi": "kg/m²", "year": "Of the visit"}
    model = json.loads((Path(__file__).parent / "released/release-1/model.json").read_text())
    stored = model["encoding"]["layout"]["table"]
    assert Schema.model_validate(stored).model_dump(mode="json") == stored


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"time": {"min": 1}}, "time.column: name the column"),
        ({"time": {"column": "t", "mn": 1}}, 'Did you mean "min"'),
        ({"time": {"column": "t", "min": 3, "max": 1}}, "time: min is above max"),
        ({"time": {"column": "t", "step": 0}}, "time.step"),
        ({"time": {"column": "t", "step": "4m"}}, '"15min"'),
        ({"time": {"column": "t", "step": "1w"}}, "needs a min"),
        ({"time": {"column": "t", "step": "0.5s"}}, "whole number of seconds"),
        ({"time": {"column": "t", "step": "4h", "min": 0}}, "mixes numbers and dates"),
        ({"time": {"column": "t", "step": 1, "values": [1]}}, "Remove one"),
        ({"time": {"column": "t", "max": 1, "values": [2]}}, "outside min and max"),
        ({"rules": ["agee > 1"]}, 'rule "agee > 1": there is no column "agee". Did you mean "age"'),
        ({"rules": ["1 < 2"]}, "names no column"),
        ({"rules": ["id > 2"]}, "is an id"),
        ({"rules": [3]}, "list of quoted rules"),
        ({"derived": {"a": "b + 1", "b": "a - age"}}, r'"a" needs "b" needs "a"'),
        ({"derived": {"a": "previous(a)"}}, "depends on itself"),
        ({"derived": {"age": "dose"}}, "both an observation and derived"),
        ({"derived": {"a": "age >"}}, 'derived column "a"'),
        ({"derived": {"rules": ["age > 1"]}}, r"above \[derived\]"),
        ({"about": {"rules": ["age > 1"]}}, r"above \[about\]"),
        ({"about": {"licence": "mit"}}, 'Did you mean "license"'),
    ],
)
def test_a_faulty_declaration_is_named(keys, message):
    with pytest.raises(InputError, match=message):
        checked_schema(PLAIN | keys)


def test_a_rule_must_fit_the_type_of_time_that_the_table_has():
    frame = pd.DataFrame({"id": 1, "t": ["2024-01-31"], "age": 1, "dose": 1})
    with pytest.raises(InputError, match="mixes a date"):
        privorl.load(frame, PLAIN | {"time": "t", "rules": ["t > 5"]})


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_inspect_counts_the_real_rows_that_go_against_the_schema(files, suffix):
    path, frame = files[0].with_suffix(f".{suffix}"), pd.read_csv(files[0])
    getattr(frame, f"to_{suffix.replace('xlsx', 'excel')}")(path, index=False)
    found = {(check["kind"], check["name"]): check["rows"] for check in inspect(path, files[1])["checks"]}
    assert found == {
        ("rule", "stay >= previous(stay)"): 1,
        ("rule", "age <= 30"): 1,
        ("rule", "not (died and child)"): 0,
        ("clamped", "age"): 1,
        ("bounds", "year"): 1,
        ("grid", "year"): 1,
        ("derived", "child"): 1,
        ("derived", "bmi"): 1,
    }


def test_the_command_names_the_first_line(files):
    output = CliRunner().invoke(app, ["inspect", str(files[0]), "--schema", str(files[1])]).stdout
    assert 'Rows that break the rule "stay >= previous(stay)": 1, first on line 3\n' in output
    assert 'Rows that break the rule "not (died and child)": 0\n' in output


def test_declarations_change_no_row_that_is_read_and_nothing_in_the_log(files, capsys):
    schema = read_schema(files[1])
    bare = schema.model_copy(update={"rules": (), "derived": {}, "time_grid": None})
    ours, theirs = privorl.load(files[0], schema), privorl.load(files[0], bare)
    for name in ARRAYS:
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name))
    assert (ours.reading, ours.warnings) == (theirs.reading, theirs.warnings)
    with pytest.raises(InputError, match="With 2 people"):
        privorl.synthesize(files[0], schema=schema, level="trajectory", eps=1, dry_run=True)
    assert "Rows that" not in "".join(capsys.readouterr())


def test_derived_columns_keep_their_place_and_read_back(files, tmp_path):
    data = privorl.load(*files).select(np.array([0]))
    path = write(tmp_path, data)
    assert path.read_text() == (
        "id,Child,year,age,stay,ward,bmi,weight,dose,died,band,born\n"
        "0,True,1970,17,1.0,east,20.1038062284,58.1,0,0,'=young,1953\n"
        "0,False,1972,19,0.5,east,20.7612456747,60.0,1,1,18,1953\n"
    )
    checks = privorl.load(path, files[1]).checks
    assert [check.rows for check in checks if check.kind == "derived"] == [0] * 4


def test_a_frame_has_the_derived_columns_and_the_real_times(files):
    frame = privorl.load(*files).to_dataframe()
    assert frame.year.tolist() == [1970, 1972, 1971.5, 1990]
    assert frame.Child.tolist() == [True, False, None, False]
    np.testing.assert_array_equal(frame.bmi, frame.weight / 1.7**2)
    np.testing.assert_array_equal(frame.born, [1953, 1953, np.nan, 1960])


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.integers(0, 1000), st.sampled_from([1e-6, 1, 1e7]), st.sampled_from([".", ","]))
def test_rounding_keeps_rules_bounds_and_derived_columns_true(tmp_path_factory, seed, size, mark):
    random = np.random.default_rng(seed)
    a, b = size * random.normal(size=(2, 12))
    times = np.sort(random.uniform(1, 2, (4, 3))).ravel()
    frame = pd.DataFrame({"id": np.arange(12) // 3, "t": times, "a": a, "b": b, "total": a + b})
    frame = frame.assign(slow=size * (1 + 1e-9 * np.arange(12)), age=times + b, other=random.normal(size=12))
    schema = {
        "person": "id",
        "decimal": mark,
        "time": {"column": "t", "min": times.min(), "max": times.max()},
        "rules": ["total == a + b", "slow > previous(slow)", "age - t == b"],
        "derived": {"more": "3 * other + a"},
        "observations": {name: {} for name in ("a", "b", "total", "slow", "age")},
        "actions": {"other": {}},
    }
    data = privorl.load(frame, schema)
    path = write(tmp_path_factory.mktemp("table"), data)
    found = pd.read_csv(path, sep=";" if mark == "," else ",", decimal=mark, float_precision="round_trip")
    assert (found.total == found.a + found.b).all() and (found.groupby("id").slow.diff().dropna() > 0).all()
    assert found.t.between(times.min(), times.max()).all()
    np.testing.assert_allclose(found.more, 3 * found.other + found.a, rtol=1e-11)
    assert found.other.tolist() == [float(f"{x:.6g}") for x in frame.other]
    assert not any(check.rows for check in read_written(path, data.layout.table).checks)


@pytest.mark.parametrize(
    "grid, times",
    [
        ({"step": "4h"}, ["2024-01-31 20:00:00", "2024-02-01 00:00:00", "2025-02-01 08:00:00"]),
        ({"step": "1mo", "min": datetime.date(2024, 1, 31)}, ["2024-01-31", "2024-02-29", "2024-12-31"]),
        ({"step": 0.1}, ["0.1", "0.3", "1000000.7"]),
        ({"values": [0.123456789, 2, 7.000000001]}, ["0.123456789", "2.0", "7.000000001"]),
    ],
)
def test_times_on_the_grid_are_written_as_they_are(tmp_path, grid, times):
    frame = pd.DataFrame({"id": 1, "t": times, "age": 1, "dose": 1})
    data = privorl.load(frame, PLAIN | {"time": {"column": "t", **grid}})
    # As if the private estimate had wrongly found the times to be whole.
    columns = tuple(c.model_copy(update={"kind": "integer"}) for c in data.layout.observations)
    data = replace(data, layout=data.layout.model_copy(update={"observations": columns}))
    assert pd.read_csv(write(tmp_path, data), dtype=str).t.tolist() == times


def test_derived_dates_and_gaps_are_written_in_their_own_types(tmp_path):
    frame = pd.read_csv(io.StringIO("id,t,age,dose\n1,2024-02-27,1,1\n1,2024-03-02,1,1"))
    derived = {"due": "t + 3", "noon": "t + 0.5", "last": "previous(t)", "wait": "t - previous(t)"}
    data = privorl.load(frame, PLAIN | {"time": {"column": "t", "step": "1d"}, "derived": derived})
    path = write(tmp_path, data)
    assert path.read_text().splitlines()[1:] == [
        "0,2024-02-27,1.0,1.0,2024-03-01,2024-02-27 12:00:00,,",
        "0,2024-03-02,1.0,1.0,2024-03-05,2024-03-02 12:00:00,2024-02-27,4",
    ]
    assert not any(check.rows for check in read_written(path, data.layout.table).checks)


def release_of(run, level="trajectory", **columns):
    frame = pd.DataFrame({"t": [1, 2, 4], "age": [17.0, 18, 20], "dose": 1.0} | columns)
    keys = {"person": None, "time": {"column": "t", "max": 5, "step": 1}, "derived": {"child": "age < 18"}}
    data = privorl.load(frame, PLAIN | keys | {"rules": ["age - t == 16"]})
    if level == "transition":
        data = privorl.load(frame.assign(id=range(3)), dict(data.layout.table) | {"episode": "id"})
    origin = provenance(level, layout=data.layout)
    write_release(run / "release", origin, [replace(data, has_final=~data.has_final)], saver(origin))
    return run / "release"


@pytest.mark.parametrize("level", ["transition", "trajectory"])
def test_verify_checks_what_the_schema_declares(tmp_path, level):
    result = privorl.verify(release_of(tmp_path, level))
    assert result.problems == [] and "rules, times, derived columns" in result.summary()


@pytest.mark.parametrize(
    "columns, edit, problem",
    [
        ({"age": [17, 18, 20.0000001]}, ("", ""), 'arrays break the rule "age - t == 16"'),
        ({"t": [1, 2, 6], "age": [17, 18, 22]}, ("", ""), "a time that the schema does not allow"),
        ({}, ("0,4,", "0,3,"), 'break the rule "age - t == 16": 1, first on line 4'),
        ({}, ("0,4,", "0,4.5,"), "off its grid"),
        ({}, ("True", "False"), 'another "child" than its expression'),
    ],
)
def test_verify_refuses_rows_that_go_against_the_schema(tmp_path, columns, edit, problem):
    release = release_of(tmp_path, **columns)
    table = release / "synthetic.csv"
    table.write_text(table.read_text().replace(*edit))
    rehash(release, table.name)
    (found,) = privorl.verify(release).problems
    assert problem in found
