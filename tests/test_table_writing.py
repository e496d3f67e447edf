"""synthetic.csv is valid whatever the model drew, and the same schema reads it."""

import csv
import io
from dataclasses import replace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from privorl.data.episodes import Episodes
from privorl.data.schema import read_schema
from privorl.errors import InputError, PrivorlError
from privorl.formats.table import TableWriter, read_table, to_frame

TABLE = """\
Dose,name,Patient,stay,day,weight,visits,smoker,born,gain,died,left
low,Ann,77,5,2024-01-02,70.123456789,1,no,1960-05-01,0.5,0,0
high,Ann,77,5,2024-01-09,,2,no,1960-05-01,1,1,0
low,Bob,99,6,2024-03-01,80,3,yes,1975-12-31,0,0,1
"""
SCHEMA = {
    "person": "patient",
    "episode": "stay",
    "time": "day",
    "reward": {"column": "gain", "min": 0, "max": 1},
    "terminated": "died",
    "truncated": "left",
    "observations": {
        "weight": {"min": 30.0000001, "max": 200, "missing": True},
        "visits": {"type": "integer", "min": 0.5},
        "smoker": {"type": "boolean", "static": True},
        "born": {"type": "date", "static": True},
    },
    "actions": {"dose": {"values": ["low", "high"]}},
}


def source(**columns):
    return read_table(pd.read_csv(io.StringIO(TABLE)).assign(**columns), read_schema(SCHEMA))


def whole(layout, *names):
    columns = [
        c.model_copy(update={"kind": "integer"}) if c.name in names else c for c in layout.observations
    ]
    return layout.model_copy(update={"observations": tuple(columns)})


def write(folder, *chunks):
    with TableWriter(folder / "synthetic.csv", chunks[0].layout) as writer:
        for chunk in chunks:
            writer.write(replace(chunk, people=None))
    return folder / "synthetic.csv"


def test_the_file_has_the_users_columns_and_labels_with_new_ids(tmp_path):
    data = source()
    data = replace(data, layout=whole(data.layout, "born", "day (start)", "day (gap)"))
    assert write(tmp_path, data, data.select(np.array([1]))).read_text() == (
        "Dose,Patient,stay,day,weight,visits,smoker,born,gain,died,left\n"
        "low,0,0,2024-01-02,70.1235,1,False,1960-05-01,0.5,0,0\n"
        "high,0,0,2024-01-09,,2,False,1960-05-01,1.0,1,0\n"
        "low,1,1,2024-03-01,80.0,3,True,1975-12-31,0.0,0,1\n"
        "low,2,2,2024-03-01,80.0,3,True,1975-12-31,0.0,0,1\n"
    )


def test_a_frame_has_typed_columns_and_keeps_people_together():
    frame = to_frame(source(Patient=1), first_id=10)
    assert (frame.Patient.tolist(), frame.stay.tolist()) == ([10, 10, 10], [10, 10, 11])
    assert (frame.day[1], frame.weight[0]) == (pd.Timestamp("2024-01-09"), 70.123456789)
    assert (frame.smoker.dtype, frame.visits.dtype) == (bool, np.int64)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 999), st.sampled_from([0, 1e-9, 1, 1e4, 1e12, 1e30]), st.booleans(), st.booleans())
def test_whatever_is_drawn_gives_a_valid_table(tmp_path_factory, seed, scale, dates, integers):
    layout = (source() if dates else source(day=[1, 2, 3])).layout
    layout = whole(layout, "day (start)", "day (gap)") if integers else layout
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 6, 4)
    drawn = (rng.normal(size=(lengths.sum(), 6)) * scale).astype(np.float32)
    drawn[:, 2], actions = rng.integers(2, size=(2, len(drawn)))
    ended = rng.random(4) < 0.5
    data = Episodes(layout, drawn, actions[:, None], drawn[:, 0], drawn, lengths, ended, np.ones(4, bool))
    path = write(tmp_path_factory.mktemp("out"), data)

    # The reader refuses broken integers, static columns, times and flags, and notes any sorting or clamping.
    with mock.patch("privorl.data.limits.MAX_VALUE", np.inf):
        again = read_table(path, read_schema(SCHEMA))
    assert again.notes == ()
    assert (again.lengths.tolist(), again.terminated.tolist()) == (lengths.tolist(), ended.tolist())
    assert again.actions[:, 0].tolist() == actions.tolist()
    if integers:
        assert not (again.observations[:, -2:] % 1).any()


@pytest.mark.parametrize("times", [[0.25, 0.26, 7.5], [1.7e9, 1.7e9 + 1, 1.8e9], [1e-7, 3e-7, 2e-7]])
def test_times_keep_their_detail(tmp_path, times):
    assert pd.read_csv(write(tmp_path, source(day=times))).day.tolist() == times


@pytest.mark.parametrize("times", [["2024-01-02", "2024-01-02", "2024-03-01"], [0.5, 0.5, 7]])
def test_ties_are_written_where_the_schema_keeps_them(tmp_path, times):
    table = pd.read_csv(io.StringIO(TABLE)).assign(day=times)
    written = pd.read_csv(
        write(tmp_path, read_table(table, read_schema(SCHEMA | {"repeated_times": "keep"})))
    )
    assert written.day[0] == written.day[1] != written.day[2]


@pytest.mark.parametrize("values", [[999999.99, 1000000.01, 1e6], [1234567.89] * 3, [1e-12, 2e-12, 1.5e-12]])
def test_a_narrow_column_keeps_its_digits(tmp_path, values):
    data = read_table(pd.DataFrame({"p": 1, "a": values}), read_schema({"person": "p", "actions": {"a": {}}}))
    assert pd.read_csv(write(tmp_path, data), float_precision="round_trip").a.tolist() == values


def test_formulas_stay_text_and_negative_numbers_stay_numbers(tmp_path):
    values = ["=1+1", "+x", "-", "@a", "'=1+1", "-2+3", -2, -0.5]
    schema = read_schema({"person": "=id", "actions": {"@x": {"values": values}, "y": {}}})
    data = read_table(pd.DataFrame({"=id": 1, "@x": "-", "y": [-1.5] * 8}), schema)
    data.actions[:, 0] = range(8)
    path = write(tmp_path, data)
    header, *rows = csv.reader(path.read_text().splitlines())
    assert header == ["'=id", "'@x", "y"]
    assert [row[1] for row in rows] == ["'=1+1", "'+x", "'-", "'@a", "''=1+1", "'-2+3", "-2", "-0.5"]
    assert rows[0][2] == "-1.5"
    np.testing.assert_array_equal(read_table(path, schema).actions, data.actions)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.text("'=-+01.,;\"\n é", min_size=1, max_size=5).filter(str.strip), min_size=1, max_size=8),
    st.sampled_from([None, ","]),
)
def test_labels_come_back_the_same(tmp_path_factory, cells, decimal):
    actions = {"x": {"type": "category"}, "y": {}}
    schema = read_schema({"person": "p", "decimal": decimal, "actions": actions})
    data = read_table(pd.DataFrame({"p": 1, "x": cells, "y": 1.234}), schema)
    again = read_table(write(tmp_path_factory.mktemp("out"), data), schema)
    assert again.layout == data.layout
    np.testing.assert_array_equal(again.actions, data.actions)


@pytest.mark.parametrize(("missing", "cell"), [(False, "(withheld)"), (True, "")])
def test_a_column_whose_categories_were_all_too_rare_still_reads(tmp_path, missing, cell):
    schema = read_schema({"person": "p", "actions": {"x": {"type": "category", "missing": missing}}})
    data = read_table(pd.DataFrame({"p": [1], "x": ["rare"]}), schema)
    emptied = data.layout.actions[0].model_copy(update={"values": (), "declared": True})
    layout = data.layout.model_copy(update={"actions": (emptied,)})
    path = write(tmp_path, replace(data, layout=layout, actions=np.array([[np.nan]])))
    assert path.read_text() == f"p,x\n0,{cell}\n"
    assert read_table(path, schema).steps == 1


def test_episodes_that_no_column_tells_apart_get_one(tmp_path):
    data = read_table(pd.DataFrame({"a": [1.5, 2.5]}), read_schema({"actions": {"a": {}}}))
    assert write(tmp_path, data, data).read_text() == "episode,a\n0,1.5\n0,2.5\n1,1.5\n1,2.5\n"


def test_a_failed_write_leaves_no_file_and_nothing_is_overwritten(tmp_path):
    with pytest.raises(PrivorlError, match="not finite"):
        write(tmp_path, replace(source(), rewards=np.full(3, np.nan)))
    before = write(tmp_path, source()).read_text()
    with pytest.raises(InputError, match="exists"):
        write(tmp_path, source())
    assert (tmp_path / "synthetic.csv").read_text() == before
