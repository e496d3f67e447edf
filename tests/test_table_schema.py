"""Schemas as owners write them, and as `privorl init` drafts them."""

import os
import re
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
from privorl.data.fingerprint import fingerprint
from privorl.data.layout import Layout
from privorl.data.schema import read_schema, require_person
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
        ('"patient"', "true", "person is not clear"),
        ('"patient"', '{ from = "folder" }', "person is not clear"),
        ("max_steps = 48", "missing_values = -99", "missing_values: write a list"),
        ('type = "category"', 'type = "category", words = { Low = 1 }', "words stand for numbers"),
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
        ("dose = {", "dose = { hidden = true,", 'action "dose" is hidden'),
        ('"integer"', '"integer", decimals = 2', "decimals are for"),
        ("lactate = {}", "lactate = { decimals = -1 }", "lactate.decimals"),
        ("lactate = {}", "lactate = { decimals = 1, min = 0.11, max = 0.19 }", "so few decimals"),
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
    assert not any(c.isdigit() for c in re.sub("format = 1|max_exceptions = 4|decimals = 2 gives", "", text))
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


@pytest.mark.parametrize(
    "name", ["idcode", "idpers", "SUBJECTNO", "id_number", "users_id", "nr", "caseid", "Teilnehmer"]
)
def test_a_panels_id_is_found_and_is_its_person_only_if_the_name_says_so(name):
    rows = np.arange(60)
    panel = pd.DataFrame(
        {"age": 20 + rows % 7 % 6, name: rows % 20, "year": 70 + rows // 20, "action": rows % 2}
    )
    schema = drafted(panel)
    ids = (None, name) if name in ("caseid", "Teilnehmer") else (name, None)
    assert (schema.person, schema.episode, schema.time, schema.repeated_times) == (*ids, "year", "refuse")


@pytest.mark.parametrize("name", ["session", "trip_id", "id", "row_id", "lap"])
def test_an_unedited_draft_is_not_run_on_the_guess_that_there_is_no_person(name):
    rows = np.arange(600)
    log = pd.DataFrame({name: rows if name == "row_id" else rows // 3, "action": rows / 7})
    log["driver"] = [f"Driver {row // 3 % 20}" for row in rows]
    keys = tomllib.loads(draft_schema(log))
    with pytest.raises(InputError, match="does not say who the person is"):
        require_person(read_schema(keys))
    require_person(read_schema(keys | {"person": False}))


def test_no_person_is_stored_and_changes_nothing_that_is_read():
    frame, keys = pd.DataFrame({"e": [1, 2], "a": 0.5}), {"episode": "e", "actions": {"a": {}}}
    silent, stated = (read_table(frame, read_schema(keys | more)) for more in ({}, {"person": False}))
    assert stated.people is None and fingerprint(stated) == fingerprint(silent)
    require_person(Layout.model_validate_json(stated.layout.model_dump_json()).table)
    assert "no_person" not in silent.layout.model_dump_json()


@pytest.mark.parametrize(
    "header", [("case:concept:name", "concept:name", "time:timestamp"), ("Case ID", "Activity", "Timestamp")]
)
def test_an_event_logs_cases_are_its_episodes(header):
    start = pd.Timestamp("2024-01-01")
    rows = [(f"c{n // 4}", "abcd"[n % 4], start + pd.Timedelta(hours=n)) for n in range(160)]
    schema = drafted(log := pd.DataFrame(rows, columns=header))
    assert (schema.episode, *schema.actions, schema.time) == header
    assert read_table(log, schema).lengths.tolist() == [4] * 40


def visits(rng, person):
    """Rows with every kind of column that a draft tells apart."""
    fixed = {"patient": person, "age": rng.integers(20, 90), "sex": rng.choice(["f", "m"])}
    return [
        fixed
        | {"day": f"2024-01-{10 + 2 * n}", "cost": rng.integers(500), "stage": rng.integers(1, 6)}
        | {"level": round(rng.normal(), 2), "smokes": rng.random() < 0.5, "dose": rng.integers(3) * 10}
        | {"lab": rng.choice(["", *"123456789"]), "spare": "", "reward": rng.integers(9), "died": 0}
        for n in range(rng.integers(2, 6))
    ]


# A newcomer with any of the first kind is still read by the others' draft.
MENDED = ["", "NA", "2.5", "1.234", "007", "123456"]
REFUSED = ["1,234", "0,5", "abc", "x" * 300, "13/01/2024", "01/02/2024", "true", "inf", '"tall', '6"']


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_one_more_person_does_not_change_the_draft(tmp_path, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "t.csv"
    others = [visits(rng, person) for person in range(rng.integers(40, 80))]
    names, delimiter = list(others[0][0]), ";,"[seed % 2]

    def draft(people):
        rows = [names, *(row.values() for person in people for row in person)]
        path.write_text("".join(delimiter.join(map(str, row)) + "\n" for row in rows))
        return draft_schema(path)

    expected = draft(others)
    schema = read_schema(tomllib.loads(expected))
    assert [schema.entries[name].type for name in ("cost", "stage", "level")] == [
        "integer",
        "category",
        "number",
    ]
    for cell in MENDED + [cell for cell in REFUSED if delimiter not in cell]:
        # The newcomer may have more rows than all the others together, and then repeats times.
        newcomer = [dict(row) for row in visits(rng, 999) * rng.choice([1, 200])]
        columns = ["age", "cost", "level", "dose", "reward", "spare"] if cell in MENDED else names[1:]
        for name in rng.choice(columns, 3):
            for row in newcomer[: 1 if '"' in cell else rng.choice([1, len(newcomer)])]:
                row[name] = cell
            if '"' in cell:
                break
        at = rng.choice([0, 9, len(others)])
        closing = [[others[-1][0] | {"died": '0"'}]] if cell == '"tall' else []
        assert draft([*others[:at], newcomer, *others[at:], *closing]) == expected, (cell, newcomer[0])
        if cell in MENDED and delimiter == ",":
            assert len(read_table(path, schema)) >= len(others)


def test_repeated_times_with_no_id_are_left_to_the_owner():
    frame = pd.DataFrame({"year": [70, 71] * 6, "action": list("abc") * 4})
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
    assert len(read_table(path, drafted(path))) == 2


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.text(st.sampled_from('ab."\\#=[]{}\n\x1b\x7fé\u202e😀 '), max_size=12))
def test_any_column_name_stays_a_name_in_the_draft(name):
    frame = pd.DataFrame(
        {"id": [1, 1, 2], f"x{name}": [1.5, 2.5, 3.5], f"y{name}": np.nan, "action": list("aba")}
    )
    data = read_table(frame, drafted(frame))
    assert data.observations.tolist() == [[1.5], [2.5], [3.5]]


@pytest.mark.slow
@pytest.mark.parametrize("from_draft", [False, True])
def test_tuna(samples, from_draft):
    path = samples / "tuna" / "Tuna.csv"
    data = read_table(
        path, drafted(path) if from_draft else read_schema(ROOT / "configs" / "schemas" / "tuna.toml")
    )
    assert (data.people.max() + 1, data.steps) == (3093, 13705)
    later = ~data.at_ends(True)[:-1]
    assert (np.diff(data.actions[:, 0]) == 0)[later].mean() == pytest.approx(0.740, abs=5e-4)


@pytest.mark.slow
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
