"""Schemas as owners write them, and as `privorl init` drafts them."""

import os
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from make_example_table import make_table
from typer.testing import CliRunner

from privorl.cli.commands import app
from privorl.data.layout import Layout
from privorl.data.schema import read_schema
from privorl.errors import InputError
from privorl.formats.table import draft_schema, read_table

ROOT = Path(__file__).parents[1]
CLINIC = ROOT / "data" / "clinic.csv"
FULL = """
person = "patient"
episode = "stay"
time = "hour"
reward = { column = "r", min = 0, max = 1 }
terminated = "died"
max_steps = 48
[observations]
heart_rate = { min = 20, max = 250, missing = true }
lactate = {}
visits = { type = "integer", min = 0 }
sex = { values = ["f", "m"], static = true }
ward = { type = "category" }
born = { min = 1970-01-11 }
[actions]
dose = { values = [0, 1.5, "2", true] }
"""


def drafted(source):
    return read_schema(tomllib.loads(draft_schema(source)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_keeps_its_meaning_through_a_layouts_json(tmp_path, encoding):
    (tmp_path / "s.toml").write_text(FULL, encoding)
    layout = Layout(observations=(), actions=(), table=read_schema(tmp_path / "s.toml"))
    again = Layout.model_validate_json(layout.model_dump_json())
    assert again == layout
    assert [type(value) for value in again.table.actions["dose"].values] == [int, float, str, bool]
    assert (again.table.observations["born"].type, again.table.observations["born"].min) == ("date", 10)
    assert (again.table.reward.column, again.table.reward.max) == ("r", 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("person =", "persn =", 'Did you mean "person"'),
        ("missing =", "mising =", 'observations.heart_rate: .*Did you mean "missing"'),
        ("[actions]", "[action]", 'Did you mean "actions"'),
        ("lactate = {}", "alk.phos = {}", 'Write "alk.phos"'),
        ("lactate = {}", 'decimal = ","', "top of the file"),
        ("lactate = {}", 'lactate = "number"', "in braces"),
        ("lactate = {}", "stay = {}", "both episode and an observation"),
        ("min = 20", "min = 300", "min is above max"),
        ("min = 20", "min = nan", "finite"),
        ("min = 20", 'min = "20"', "without quotes"),
        ('"f", "m"', '1, "1"', "same value twice"),
        ('"integer"', '"int"', "'integer'"),
        ("max_steps = 48", "max_steps = 0", "max_steps"),
        ("max_steps = 48", "format = 2\nfuture = 1", "Upgrade"),
        ("max_steps = 48", 'encoding = "klingon"', "not an encoding"),
        ("dose =", "# dose =", "no action"),
        ('"patient"', "patient", "line 2"),
    ],
)
def test_a_mistake_in_a_schema_is_named(tmp_path, old, new, message):
    (tmp_path / "s.toml").write_text(FULL.replace(old, new))
    with pytest.raises(InputError, match=message):
        read_schema(tmp_path / "s.toml")


def test_the_example_table_is_what_its_script_writes():
    assert CLINIC.read_text().startswith(make_table(50).to_csv(index=False, lineterminator="\n"))


def test_the_example_tables_draft_needs_no_edit_and_copies_no_cell():
    text, schema = draft_schema(CLINIC), drafted(CLINIC)
    assert (schema.person, schema.time, schema.reward.column, schema.terminated) == (
        "patient",
        "date",
        "reward",
        "done",
    )
    entries = schema.observations | schema.actions
    assert {name: (e.type, e.missing, e.static) for name, e in entries.items()} == {
        "site": ("category", False, True),
        "age": ("integer", False, True),
        "marker": ("number", True, False),
        "dose": ("category", False, False),
    }
    assert list(schema.actions) == ["dose"]
    assert "counts as public" in text
    assert "north" not in text
    assert not any(c.isdigit() for c in text.replace("format = 1", ""))
    assert len(read_table(CLINIC, schema)) == 3200


def test_a_draft_leaves_out_what_identifies_people_and_flags_what_is_unclear(tmp_path):
    rows = [f"{i};{i // 2};P{i // 2};seen on day {i};0{1 + i % 2}/03/2024;{i + 1},234;;a" for i in range(80)]
    header = "Export\n;CustomerID;Last name;remark;when;price;spare;offer\n"
    (tmp_path / "t.csv").write_text(header + "\n".join(rows))
    text, schema = draft_schema(tmp_path / "t.csv"), drafted(tmp_path / "t.csv")
    assert schema.names == ["CustomerID", "when", "price", "offer"]
    assert "# decimal =" in text
    assert "# date_order =" in text


def test_a_draft_does_not_take_somebodys_row_for_the_header(tmp_path):
    (tmp_path / "t.csv").write_text("17,Ann,3.5\n18,Bob,4.5\n")
    with pytest.raises(InputError, match="Add a header"):
        draft_schema(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("  1.0e+00  1.0e+00  -5.04e+00\n  1.1e+01  1.0e+00  1.4e+00\n", "holds data"),
        ("1.0e+00,-5.04e+00\n1.1e+01,1.4e+00\n", "holds data"),
        ("Ann,north,low,a,$3\nBob,north,low,b,$4\n", "holds data"),
        ("Ann north low 3\nBob north low 4\n", "Separate the cells"),
        ("id x action\n1 2.5 3\n", "Separate the cells"),
    ],
)
def test_no_spelling_of_a_first_row_of_data_gets_into_a_draft(tmp_path, text, message):
    (tmp_path / "t.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        draft_schema(tmp_path / "t.txt")


@pytest.mark.parametrize("item", ["item_id", "ArticleID", "productid", "ad", "arm_id", "action_id"])
def test_a_bandits_items_are_its_actions_and_its_rows_stand_alone(item):
    rows = np.arange(200)
    times = pd.Timestamp("2020-02-03") + pd.to_timedelta(rows, "min")
    log = pd.DataFrame({"timestamp": times, item: rows % 40, "click": rows % 2, "user_feature_0": "a"})
    schema = drafted(log)
    assert (schema.person, schema.max_steps, schema.reward.column) == (None, 1, "click")
    assert {name: entry.type for name, entry in schema.actions.items()} == {item: "category"}
    assert len(read_table(log, schema)) == 200
    schema = drafted(log.assign(user_id=rows // 4))
    assert (schema.person, schema.max_steps, list(schema.actions)) == ("user_id", None, [item])


@pytest.mark.parametrize("name", ["idcode", "idpers", "SUBJECTNO", "id_number", "caseid", "nr", "Teilnehmer"])
def test_a_panels_id_is_its_person_whatever_its_spelling(name):
    rows = np.arange(60)
    panel = pd.DataFrame(
        {"age": 20 + rows % 7 % 6, name: rows % 20, "year": 70 + rows // 20, "action": rows % 2}
    )
    schema = drafted(panel)
    assert (schema.person, schema.time, schema.repeated_times) == (name, "year", "refuse")


def test_repeated_times_with_no_id_are_left_to_the_owner():
    frame = pd.DataFrame({"year": [70, 71] * 3, "action": list("abcabc")})
    with pytest.raises(InputError, match="repeats the time"):
        read_table(frame, drafted(frame))


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (["1;1/2/2024;1", "2;1/13/2024;1"], {"date_order": "mdy", "time_type": "date"}),
        (["1;1;1.234", "2;1;0.5"], {"decimal": ".", "time_type": "number"}),
        (["1;20240131;1", "2;2024-01-31;1"], {"time_type": "date"}),
        (["no.;d;mg", "1;1;1", "2;1;1"], {"units_row": True}),
    ],
)
def test_a_draft_has_the_option_that_a_refusal_names(tmp_path, rows, options):
    (path := tmp_path / "t.csv").write_text(
        "\n".join(["patient;day;x;action", *(f"{row};" + "a" * row[0].isdigit() for row in rows)])
    )
    bare = {"person": "patient", "time": "day", "actions": {"x": {}}}
    with pytest.raises(InputError, match=f"{next(iter(options))} = "):
        read_table(path, read_schema(bare))
    assert options.items() <= tomllib.loads(draft_schema(path)).items()
    assert len(read_table(path, read_schema(bare | options))) == 2


def test_init_writes_down_the_encoding_that_it_is_given(tmp_path):
    (path := tmp_path / "t.csv").write_text("patient,Größe,action\n1,2,Zürich\n", "cp1252")
    with pytest.raises(InputError, match="--encoding cp1252"):
        draft_schema(path)
    with pytest.raises(InputError, match="not an encoding"):
        draft_schema(path, "klingon")
    CliRunner().invoke(app, ["init", str(path), "--encoding", "cp1252", "--out", str(tmp_path / "s.toml")])
    layout = read_table(path, read_schema(tmp_path / "s.toml")).layout
    assert (layout.observations[0].name, layout.actions[0].values) == ("Größe", ("Zürich",))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize(
    ("suffix", "write"), [("csv", "to_csv"), ("parquet", "to_parquet"), ("xlsx", "to_excel")]
)
def test_a_file_name_that_is_not_utf_8_is_drafted_and_read(tmp_path, suffix, write):
    getattr(pd.DataFrame({"patient": [1, 2], "action": ["a", "b"]}), write)(
        tmp_path / f"t.{suffix}", index=False
    )
    path = (tmp_path / f"t.{suffix}").rename(tmp_path / os.fsdecode(b"caf\xe9." + suffix.encode()))
    assert f"caf\ufffd.{suffix}".encode() in draft_schema(path).encode()
    assert len(read_table(path, drafted(path))) == 2


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.text(st.sampled_from('ab."\\#=[]{}\n\x1b\x7fé\u202e😀 '), max_size=12))
def test_any_column_name_stays_a_name_in_the_draft(name):
    frame = pd.DataFrame(
        {"id": [1, 1, 2], f"x{name}": [1.5, 2.5, 3.5], f"y{name}": np.nan, "action": list("aba")}
    )
    data = read_table(frame, drafted(frame))
    assert data.observations.tolist() == [[1.5], [2.5], [3.5]]


@pytest.mark.parametrize("from_draft", [False, True])
def test_tuna(samples, from_draft):
    path = samples / "tuna" / "Tuna.csv"
    data = read_table(
        path, drafted(path) if from_draft else read_schema(ROOT / "configs" / "schemas" / "tuna.toml")
    )
    assert (data.people.max() + 1, data.steps) == (3093, 13705)
    later = ~data.at_ends(True)[:-1]
    assert (np.diff(data.actions[:, 0]) == 0)[later].mean() == pytest.approx(0.740, abs=5e-4)


def test_nlsworks_draft_finds_its_people(samples):
    lines = draft_schema(samples / "nlswork" / "nlswork.csv").splitlines()
    assert {'person = "idcode"', 'time = "year"'} <= {line.partition("  #")[0] for line in lines}
    assert not any("repeated_times" in line for line in lines)


@pytest.mark.parametrize("from_draft", [False, True])
def test_pbcseq(samples, from_draft):
    path = samples / "pbcseq" / "pbcseq.csv"
    data = read_table(
        path, drafted(path) if from_draft else read_schema(ROOT / "configs" / "schemas" / "pbcseq.toml")
    )
    assert (data.people.max() + 1, data.steps) == (312, 1945)
    names = [column.name for column in data.layout.observations]
    assert np.isnan(data.observations[:, names.index("chol")]).sum() == 821
    assert data.observations[:2, names.index("day (gap)")].tolist() == [0, 192]
    assert {"age", "sex", "trt"} <= {column.name for column in data.layout.columns if column.static}
