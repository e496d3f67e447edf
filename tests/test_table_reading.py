"""Tables as people really have them give the right values, or a message that names the cause."""

import contextlib
import datetime
import io
import tomllib
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from privorl.data import limits
from privorl.data.schema import read_schema
from privorl.errors import InputError
from privorl.formats.table import draft_schema, read_table

TABLE = """\
patient,visit date,glucose,ward,dose,reward,died
1,2024-01-02,5.5,Café,0,0,0
1,2024-01-15,,Café,2,-1.5,1
2,2024-02-01,1234.5,icu,1,0.25,0
"""
HEADER, *ROWS = TABLE.splitlines()
SCHEMA = {
    "person": "patient",
    "time": "visit date",
    "reward": "reward",
    "terminated": "died",
    "observations": {"glucose": {"missing": True}, "ward": {"type": "category", "static": True}},
    "actions": {"dose": {"values": [0, 1, 2]}},
}
JAN_2, FEB_1 = 19724, 19754


@pytest.fixture
def read(tmp_path):
    def read(content, schema=SCHEMA, **keys):
        path = tmp_path / "t.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, read_schema(schema | keys))

    return read


@pytest.fixture
def column(read):
    """Reads cells as one action column, each for another person."""

    def column(cells, entry=None, delimiter=",", **keys):
        rows = [f'{i}{delimiter}"{cell}"' for i, cell in enumerate(cells)]
        schema = {"person": "id", "actions": {"x": entry or {}}}
        return read("\n".join([f"id{delimiter}x", *rows]), schema, **keys)

    return column


def assert_is_the_table(data):
    rows = np.array([[5.5, 0, JAN_2, 0], [np.nan, 0, JAN_2, 13], [1234.5, 1, FEB_1, 0]])
    np.testing.assert_array_equal(data.observations, rows)
    # A last step never takes the next episode's first observation.
    np.testing.assert_array_equal(data.next_observations, rows[[1, 1, 2]])
    assert data.layout.observations[1].values == ("Café", "icu")
    assert data.actions.tolist() == [[0], [2], [1]]
    assert data.rewards.tolist() == [0, -1.5, 0.25]
    assert (data.lengths.tolist(), data.people.tolist()) == ([2, 1], [0, 1])
    assert (data.terminated.tolist(), data.has_final.tolist()) == ([True, False], [False, False])
    assert data.ambiguity is None


def dated(pattern):
    text = TABLE
    for day in ("2024-01-02", "2024-01-15", "2024-02-01"):
        text = text.replace(day, datetime.date.fromisoformat(day).strftime(pattern))
    return text


SAME = {
    "plain": TABLE,
    "semicolons and decimal commas": TABLE.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "thousands": TABLE.replace("1234.5", '"1,234.50"'),
    "tabs": TABLE.replace(",", "\t"),
    "spaces": TABLE.replace(",", " , "),
    "bom": TABLE.encode("utf-8-sig"),
    "decomposed accent": TABLE.replace("é", "e\u0301", 1),
    "crlf": TABLE.replace("\n", "\r\n"),
    "title": "Visits, by patient\nExported 2024-03-01,,,,,,\n\n" + TABLE,
    "empty rows": TABLE.replace("\n", "\n\n,,,,,,\n"),
    "header spelling": TABLE.replace(HEADER, " Patient ,VISIT_DATE,Glucose,Ward,Dose,Reward,Died"),
    "header again": "\n".join([HEADER, *ROWS[:2], HEADER, ROWS[2]]),
    "interleaved and out of order": "\n".join([HEADER, ROWS[1], ROWS[2], ROWS[0]]),
    "id as 1.0": TABLE.replace("\n1,", "\n1.0,", 1),
    "na": TABLE.replace(",,", ",NA,"),
    "error cell": TABLE.replace(",,", ",#DIV/0!,"),
    "words for flags": TABLE.replace(",0\n", ",FALSE\n").replace(",1\n", ",yes\n"),
    "flags as floats": TABLE.replace(",0\n", ",0.00000000\n").replace(",1\n", ",1.000000000000000000e+00\n"),
    "NumPy's header": "# " + TABLE,
    "Stata's missing value": TABLE.replace(",,", ",.b,"),
    "category as 2.0": TABLE.replace(",2,", ",2.00,"),
    **{
        pattern: dated(pattern)
        for pattern in (
            *("%d/%m/%Y", "%d.%m.%y", "%Y/%m/%d", "%d-%b-%y", '"%B %d, %Y"'),
            *("%d/%m/%Y 12:00 AM", "%Y-%m-%dT02:00:00+02:00"),
            *("%Y/%m/%d 1:00:00 AM GMT+1", "%d/%m/%Y 5:30 UTC+5:30", "%d/%m/%Y 3 AM (GMT+03:00)"),
            *("%a %b %d %Y 09:00:00 GMT+0900 (Japan Standard Time)", "%a %b %d 02:00:00 GMT+2 %Y"),
            *("%Y-%m-%d 01:00:00 +0100 CET", "%Y-%m-%d 00:00 UTC"),
        )
    },
}


@pytest.mark.parametrize("form", SAME)
def test_every_spelling_of_the_table_gives_the_same_values(read, form):
    assert_is_the_table(read(SAME[form]))


def typed():
    return pd.read_csv(io.StringIO(TABLE), parse_dates=["visit date"]).astype(
        {"died": bool, "patient": float}
    )


@pytest.mark.parametrize("kind", ["frame", "indexed", "nullable", "arrow", "objects", "parquet", "xlsx"])
def test_typed_sources_give_the_same_values(tmp_path, kind):
    frame, source = typed(), tmp_path / f"t.{kind}"
    if kind == "parquet":
        frame.astype({"ward": "category"}).set_index("patient").to_parquet(source)
    elif kind == "xlsx":
        with pd.ExcelWriter(source) as book:
            pd.DataFrame({"about": ["visits"]}).to_excel(book, sheet_name="Notes")
            frame.to_excel(book, sheet_name="Visits", startrow=2, startcol=1, index=False)
    else:
        source = {
            "frame": frame,
            "indexed": frame.set_index(["patient", "visit date"]),
            "nullable": frame.convert_dtypes(),
            "arrow": frame.convert_dtypes(dtype_backend="pyarrow"),
            "objects": frame.astype(object),
        }[kind]
    assert_is_the_table(read_table(source, read_schema(SCHEMA)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("5.5", "0Hi", 'line 2: "0Hi" in column "glucose" is not a number'),
        ("5.5", "inf", 'line 2: "inf" .* is infinite'),
        ("5.5", "1e999", "is infinite"),
        ("5.5", "-1e299", r'line 2: "-1e299" in column "glucose" is past the limit'),
        ("0.25", "5e18", 'column "reward" is past the limit'),
        ("5.5", "5%", "not a number"),
        ("5.5", '"5,5"', "another decimal mark"),
        ("5.5", "5,5", "line 2: 8 cells under a header of 7"),
        ("icu,1,0.25,0", "icu", "line 4: 4 cells.*short_rows"),
        ("icu", '"icu', "line 4: a quoted cell"),
        ("icu,1", "icu,", 'line 4: column "dose" has no value.*missing = true'),
        ("icu,1", "icu,7", '"7" .* not among the schema'),
        ("icu", "x" * 300, 'column "ward" is free text or an image'),
        ("0.25", "", "missing = true"),
        ("\n2,", "\n,", "line 4: .* not an id"),
        ("\n2,", "\nNaN,", "not an id"),
        ("\n2,", "\nTotal,", "row of totals"),
        ("\n2,", "\n1.23457E+17,", "lost its last digits"),
        ("2024-01-15", "2024-01-02", "line 3: .* repeats the time on line 2.*repeated_times"),
        ("2024-01-15", "15", "is a number, but other times are dates"),
        ("2024-01-15", "2024-02-30", "neither a number nor a date"),
        ("2024-01-15", "Jan 15", "neither a number nor a date"),
        ("2024-01-15", "", "line 3: .* not a time.*blank_times"),
        ("2024-01-15", "2024-01-15T00:00Z", "no time zone"),
        ("2024-01-15", "2024-01-15 9:00 AM GMT+1", "no time zone"),
        ("2024-01-15", "2024-01-15 9:00 CET+1", "neither a number nor a date"),
        ("2024-01-15", "2024-01-15 9:00 Etc/GMT+1", "neither a number nor a date"),
        ("2024-01-15", "03/04/2024", 'two ways.*date_order = "dmy" or date_order = "mdy"'),
        ("2024-01-15", "2023-01-15", "line 2: the episode goes on .* on line 3"),
        (",1\n", ",2\n", "neither true nor false"),
        ("Café,2", "icu,2", "line 3: .* differs from line 2.*static"),
        ("glucose", "glucoze", 'no column "glucose".*Did you mean "glucoze"'),
        (",ward", ",glucose", "columns 3 and 4 are both named"),
        (TABLE, "", "empty"),
        (TABLE, HEADER, "no rows"),
        (TABLE, "\0\1\2", "not a text file"),
    ],
)
def test_a_fault_is_refused_with_its_place_and_cause(read, old, new, message):
    with pytest.raises(InputError, match=message):
        read(TABLE.replace(old, new))


@pytest.mark.parametrize(
    ("cells", "delimiter", "keys", "expected"),
    [
        (["1.234"], ",", {}, [1.234]),
        (["1.234"], ";", {}, None),
        (["1,234"], ",", {}, None),
        (["1.234", "0,5"], ",", {}, None),
        (["1.234", "0,5"], ";", {}, [1234, 0.5]),
        (["1,234", "0.5"], ",", {}, [1234, 0.5]),
        (["1.234", "0.5"], "\t", {}, [1.234, 0.5]),
        (["1.234", "0,5"], "\t", {}, None),
        (["1.234", "0.5"], ";", {}, None),
        (["1.234", "1,234"], ";", {"decimal": ","}, [1234, 1.234]),
        (["３．５", "0.5-"], ",", {}, [3.5, -0.5]),
        (["−2", "1 000", "$3.50", "(4)", "1E-2", ".5"], ",", {}, [-2, 1000, 3.5, -4, 0.01, 0.5]),
    ],
)
def test_the_decimal_mark_is_never_guessed(column, cells, delimiter, keys, expected):
    if expected is None:
        with pytest.raises(InputError, match=r'two ways.*decimal = ","'):
            column(cells, delimiter=delimiter, **keys)
    else:
        assert column(cells, delimiter=delimiter, **keys).actions[:, 0].tolist() == expected


def test_options_settle_what_is_unclear(read, column):
    assert column(["01/02/2024"], {"type": "date"}, date_order="dmy").actions[0, 0] == FEB_1
    assert column(["01/02/2024"], {"type": "date"}, date_order="mdy").actions[0, 0] == JAN_2
    with pytest.raises(InputError, match="does not fit date_order"):
        column(["13/02/2024"], {"type": "date"}, date_order="mdy")
    with pytest.raises(InputError, match="time_type"):
        read(dated("%Y%m%d"))
    assert_is_the_table(read(dated("%Y%m%d"), time_type="date"))
    tied = read(TABLE.replace("01-15", "01-02"), repeated_times="keep")
    assert (tied.actions[:, 0].tolist(), tied.observations[1, -1]) == ([0, 2, 1], 0)
    assert_is_the_table(read(dated("%m/%d/%Y"), date_order="mdy"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-32", "mac-roman"])
def test_text_that_is_not_utf_8_needs_its_encoding(read, encoding):
    with pytest.raises(InputError, match=r'line [12]: this is not utf-8 text.* encoding = "'):
        read(TABLE.encode(encoding))
    assert_is_the_table(read(TABLE.encode(encoding), encoding=encoding))


def test_the_line_of_a_stray_byte_is_named(read):
    with pytest.raises(InputError, match="line 9002: this is not utf-8"):
        read(b"a\r\n" + "é\r\n".encode() * 9000 + b"\xe9\r\n", {"actions": {"a": {}}})
    assert_is_the_table(read(TABLE.encode("utf-8-sig"), encoding="UTF8"))


@pytest.mark.parametrize(
    "units", ["id,date,mg/dl,,mg,,", "-,-,-,-,-,-,-", ",,(mmol/l),,[mg],,", "no.,,1/min,,,,"]
)
@pytest.mark.parametrize("as_frame", [False, True])
def test_a_row_of_units_never_becomes_a_person(read, units, as_frame):
    text = "\n".join([HEADER, units, *ROWS])
    lenient = {
        "person": "patient",
        "actions": {n: {"type": "category", "missing": True} for n in ("glucose", "dose")},
    }

    def load(schema):
        frame = pd.read_csv(io.StringIO(text))
        return read_table(frame, read_schema(schema)) if as_frame else read(text, schema)

    for schema in SCHEMA, lenient:
        with pytest.raises(InputError, match=r"(line 2|row 1): this row looks like units.*units_row = true"):
            load(schema)
    assert_is_the_table(load(SCHEMA | {"units_row": True}))


def test_a_first_row_of_words_can_be_declared_data(read):
    assert (
        len(
            read(
                "p,a\nann,low\n7,1", {"person": "p", "actions": {"a": {"type": "category"}}}, units_row=False
            )
        )
        == 2
    )


def test_stray_quotes_do_not_swallow_the_rows_between_them(read):
    schema = {"person": "p", "actions": {"a": {}}}
    text = 'p,a,note\n1,1,"tall\n2,2,\n3,3,6"\n'
    with pytest.raises(InputError, match=r"line 2: a quoted cell runs on.*multiline_cells"):
        read(text, schema)
    assert len(read(text, schema, multiline_cells=True)) == 1
    assert len(read('p,a,note\n1,1,"tall,\nand thin"\n2,2,\n', schema)) == 2


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.integers(0, 3), st.integers(0, 3), st.integers(1, 4), st.integers(1, 3), st.booleans(), st.data())
def test_a_newcomers_stray_quote_never_takes_another_row(
    tmp_path_factory, opens, closes, width, far, pad, draw
):
    rows = [[str(person), "1", "x", "x"] for person in range(4)]
    rows[far][closes] += '"'
    rows[far] = rows[far][: draw.draw(st.integers(2, 4))] if pad else rows[far]
    newcomer = ["9", "1", "x", "x"]
    newcomer[opens] = '"' + newcomer[opens]
    rows.insert(1, newcomer[:width])
    path = tmp_path_factory.getbasetemp() / "quotes.csv"
    path.write_text("\n".join(["p,a,b,c", *map(",".join, rows)]))
    schema = {"person": "p", "short_rows": "pad" if pad else "refuse"}
    schema["actions"] = {"a": {"type": "category", "missing": True}}
    with contextlib.suppress(InputError):
        assert len(read_table(path, read_schema(schema))) == 5


def test_offsets_from_gmt_put_rows_in_their_true_order(read):
    text = "p,t,a\n1,2021/03/01 11:00:00 AM GMT-5,2\n1,2021/03/01 9:00:00 AM GMT+1,1"
    data = read(text, {"person": "p", "time": "t", "actions": {"a": {}}})
    assert data.actions[:, 0].tolist() == [1, 2]
    assert (data.observations[1] % 1 * 24).tolist() == pytest.approx([8, 8])


def test_a_monitors_export_is_read_with_the_options_that_the_messages_name(read):
    text = "time,glucose,insulin,device\n,Test\n,70,\n1,110,,X\n2,LOW,,X\n3,,2,X\n4,High\n"
    glucose = {"missing": True}
    schema = {"time": "time", "observations": {"glucose": glucose}, "actions": {"insulin": {"missing": True}}}
    for keys, key, value in (
        (schema, "short_rows", "pad"),
        (glucose, "words", {"Low": 40, "High": 400, "Test": 0}),
        (schema, "blank_times", "skip"),
    ):
        with pytest.raises(InputError, match=f"{key} = "):
            read(text, schema)
        keys[key] = value
    data = read(text, schema)
    np.testing.assert_array_equal(data.observations[:, 0], [110, 40, np.nan, 400])
    assert [(check.kind, check.rows) for check in data.checks] == [("changed", 2)]


@pytest.mark.parametrize("typed", [False, True])
def test_declared_codes_are_missing_in_their_column_or_in_all(read, typed):
    text = "p,x,c,d\n-99,-99.0,Refused,-99\n1,9,9,2024-01-02\n2,5,-99,2024-01-02"
    columns = {
        "x": {"missing": True, "missing_values": [9]},
        "c": {"type": "category", "missing": True},
        "d": {"type": "date", "missing": True},
    }
    schema = {"person": "p", "missing_values": [-99, "refused"], "actions": columns}
    data = read_table(pd.read_csv(io.StringIO(text)), read_schema(schema)) if typed else read(text, schema)
    np.testing.assert_array_equal(data.actions, [[np.nan, 0, JAN_2], [5, np.nan, JAN_2], [np.nan] * 3])
    assert data.layout.actions[1].values == (9,)


EXCEPTIONS = {
    "person": "p",
    "time": "t",
    "observations": {"born": {"static": True}},
    "actions": {"a": {"type": "integer"}},
}


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("P,1,5,1.6 P,2,5,3", [[5, 2], [5, 3]]),
        ("P,1,5,4 P,2,5, P,3,5,6", [[5, 4], [5, 4], [5, 6]]),
        ("P,1,5, P,2,5,6", [[5, 6], [5, 6]]),
        ("P,1,5,1 P,2,7,2", [[5, 1], [5, 2]]),
        ("P,1,5,1 P,1,5,2", [[5, 1], [5, 2]]),
        ("P,,5,1 P,1,5,2", [[5, 2]]),
        ("P,1,5, P,2,5,", []),
    ],
)
def test_so_many_peoples_cells_are_mended_as_the_schema_allows(read, rows, expected):
    def table(*people):
        lines = ["p,t,born,a", "0,1,9,9", *(rows.replace("P", person) for person in people)]
        return read(" ".join(lines).replace(" ", "\n"), EXCEPTIONS, max_exceptions=1)

    data = table("1")
    assert np.c_[data.observations[:, 0], data.actions].tolist() == [[9, 9], *expected]
    assert data.notes and data.person_ids.tolist() == ["0", "1"][: len(data)]
    with pytest.raises(InputError, match="line "):
        table("1", "2")


def test_categories_read_off_the_data_are_marked_and_keep_their_spelling(column):
    found = column(["1", "1.0", "007", "1.10", "0.5", "NA", " b ", "B"], {"type": "category"}).layout.actions[
        0
    ]
    assert found.values == (0.5, 1, "007", "1.10", "B", "NA", "b")
    assert not found.declared


def test_declared_kinds_are_kept_whatever_the_cells_are(column):
    assert column(["1", "2"]).layout.actions[0].kind == "number"
    assert column(["5", "1", "5.0"], {"values": [1, 3, 5]}).actions[:, 0].tolist() == [2, 0, 2]
    assert column(["M", "f"], {"values": ["f", "m"]}).actions[:, 0].tolist() == [1, 0]
    flags = column(["yes", "0"], {"type": "boolean"})
    assert (flags.layout.actions[0].values, flags.actions[:, 0].tolist()) == ((False, True), [1, 0])
    with pytest.raises(InputError, match="not a whole number"):
        column(["2.5"], {"type": "integer"})


def test_constant_empty_and_out_of_range_columns(column):
    assert column(["3", "3"]).actions.tolist() == [[3], [3]]
    assert np.isnan(column(["", ""], {"missing": True}).actions).all()
    with pytest.raises(InputError, match='column "x" is empty'):
        column(["", ""])
    clamped = column(["0.5", "1.0001"], {"min": -1, "max": 1})
    assert clamped.actions[:, 0].tolist() == [0.5, 1]
    assert [(c.kind, c.name, c.rows, c.first) for c in clamped.checks] == [("clamped", "x", 1, "line 3")]
    assert not column(["0.5"], {"min": -1, "max": 1}).checks


def test_a_huge_value_is_refused_unless_a_bound_takes_it_in(read, column):
    assert column(["1e299"], {"max": 5}).actions.tolist() == [[5]]
    with pytest.raises(InputError, match='"1e299" in column "t" is past the limit'):
        read("t,a\n1e299,1", {"time": "t", "actions": {"a": {}}})


def test_blank_rewards_and_static_cells_are_filled_only_when_the_schema_allows_it(read):
    text = TABLE.replace("-1.5", "").replace("Café,0", ",0")
    ward = {"ward": {"type": "category", "static": True, "missing": True}}
    data = read(text, reward={"column": "reward", "missing": True}, observations=ward)
    assert (data.rewards.tolist(), data.observations[:, 0].tolist()) == ([0, 0, 0.25], [0, 0, 1])
    assert len(data.notes) == 2


@pytest.mark.parametrize("cell", [b"\x89PNG", np.zeros((2, 2)), {"bytes": b""}])
def test_images_are_refused_by_name(cell):
    with pytest.raises(InputError, match=r'column "glucose" holds .* images'):
        read_table(typed().assign(glucose=[cell] * 3), read_schema(SCHEMA))


def steps(read, text, **keys):
    return read(text.replace(" ", "\n"), {"actions": {"a": {}}}, **keys)


def test_one_person_is_never_split_by_the_spelling_of_an_id(read):
    text = "p,a ab,0 AB,0 007,0 7,0 7.0,0 1e+05,0 100000,0 9007199254740993,0 9007199254740992,0"
    data = steps(read, text, person="p")
    assert data.lengths.tolist() == [3, 2, 2, 1, 1]
    assert data.person_ids.tolist() == ["7", "ab", "100000", "9007199254740992", "9007199254740993"]
    assert "exact_ids" in data.notes[0]
    assert len(steps(read, text, person="p", exact_ids=True)) == 7


def test_one_episode_id_under_two_people_is_two_episodes(read):
    data = steps(read, "p,e,a 2,1,0 1,1,1 1,2,2 1,1,3", person="p", episode="e")
    assert (data.lengths.tolist(), data.people.tolist()) == ([2, 1, 1], [0, 0, 1])
    assert (data.actions[:, 0].tolist(), data.observations.shape) == ([1, 3, 2, 0], (4, 0))
    assert not data.rewards.any()
    assert not data.terminated.any()


@pytest.mark.parametrize(("flags", "ended"), [("000", False), ("001", True), ("011", True), ("111", True)])
def test_a_flag_on_the_last_row_in_a_run_or_on_every_row_is_one_end(read, flags, ended):
    text = "e,a,end,cut " + " ".join(f"1,0,{flag},{i // 2}" for i, flag in enumerate(flags)) + " 2,0,1,0"
    data = steps(read, text, episode="e", terminated="end", truncated="cut")
    assert (data.lengths.tolist(), data.terminated.tolist(), data.people) == ([3, 1], [ended, True], None)


def test_a_long_episode_is_cut_and_then_counts_as_truncated(read):
    data = steps(read, "e,a,end 1,1,0 1,2,0 1,3,1 2,4,1", episode="e", terminated="end", max_steps=2)
    assert (data.actions[:, 0].tolist(), data.terminated.tolist()) == ([1, 2, 4], [False, True])
    assert [(check.kind, check.rows, check.first) for check in data.checks] == [("changed", 1, "line 4")]


def test_without_ids_rows_are_parted_only_where_that_is_certain(read):
    whole = steps(read, "a 1 2 3")
    assert (whole.lengths.tolist(), "max_steps = 1" in whole.ambiguity) == ([3], True)
    alone = steps(read, "a 1 2 3", max_steps=1)
    assert (alone.lengths.tolist(), alone.ambiguity) == ([1, 1, 1], None)
    flagged = steps(read, "a,end 1,0 2,1 3,0", terminated="end")
    assert (flagged.lengths.tolist(), flagged.terminated.tolist()) == ([2, 1], [True, False])
    with pytest.raises(InputError, match="an end flag follows another"):
        steps(read, "a,end 1,0 2,1 3,1 4,0", terminated="end")


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-9, 9)), min_size=1, unique=True), st.data())
def test_rows_in_any_order_are_grouped_as_pandas_groups_them(keys, draw):
    values = [draw.draw(st.floats(-limits.MAX_VALUE, limits.MAX_VALUE)) for _ in keys]
    frame = pd.DataFrame(keys, columns=["p", "t"]).assign(a=values)
    schema = read_schema({"person": "p", "time": "t", "decimal": ".", "actions": {"a": {}}})
    data, expected = (
        read_table(frame.map(repr).astype("string[pyarrow]"), schema),
        frame.sort_values(["p", "t"]),
    )
    assert data.actions[:, 0].tolist() == expected.a.tolist()
    assert data.lengths.tolist() == expected.groupby("p").size().tolist()
    assert data.observations[:, 1].tolist() == expected.groupby("p").t.diff().fillna(0).tolist()


def test_a_spreadsheets_error_cells_are_blank_and_its_day_numbers_are_not_guessed(tmp_path):
    frame = typed().assign(glucose=[1, "#DIV/0!", 2], **{"visit date": [45293, 45306, 45323]})
    frame.to_excel(tmp_path / "t.xlsx")
    for schema in SCHEMA, tomllib.loads(draft_schema(tmp_path / "t.xlsx")):
        with pytest.raises(InputError, match="may be a date or a number"):
            read_table(tmp_path / "t.xlsx", read_schema(schema))
    data = read_table(tmp_path / "t.xlsx", read_schema(SCHEMA | {"time_type": "number"}))
    np.testing.assert_array_equal(data.observations[:, [0, -1]], [[1, 0], [np.nan, 13], [2, 0]])
    assert "error cells" in data.notes[0]


def test_two_sheets_with_the_columns_need_a_choice(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        typed()[:1].to_excel(book, sheet_name="old")
        typed().to_excel(book, sheet_name="new")
    with pytest.raises(InputError, match="sheet = "):
        read_table(tmp_path / "t.xlsx", read_schema(SCHEMA))
    assert_is_the_table(read_table(tmp_path / "t.xlsx", read_schema(SCHEMA | {"sheet": "new"})))


@pytest.mark.parametrize("old", [b'<dimension ref="A1:B2"', b'<c r="B2"'])
def test_a_workbook_that_claims_a_huge_range_is_refused(tmp_path, old):
    book, small = openpyxl.Workbook(), io.BytesIO()
    book.active["A1"], book.active["B2"] = "a", 1
    book.save(small)
    with zipfile.ZipFile(small) as source, zipfile.ZipFile(tmp_path / "t.xlsx", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old, old.replace(b"B2", b"XFD1048576")))
    with pytest.raises(InputError, match="1,048,576 rows by 16,384 columns"):
        read_table(tmp_path / "t.xlsx", read_schema(SCHEMA))


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.xls", "absent.csv"])
def test_a_broken_or_absent_file_is_a_users_mistake(tmp_path, name):
    if name != "absent.csv":
        (tmp_path / name).write_text(TABLE)
    with pytest.raises(InputError, match=name):
        read_table(tmp_path / name, read_schema(SCHEMA))


def test_limits(read, tmp_path, monkeypatch):
    wide = {"actions": {f"a{i}": {} for i in range(limits.MAX_WIDTH + 1)}}
    with pytest.raises(InputError, match=f"{limits.MAX_WIDTH:,}"):
        read(TABLE, wide)
    monkeypatch.setattr(limits, "MAX_EPISODE_STEPS", 1)
    with pytest.raises(InputError, match="line 2: the episode that starts here has 2 rows"):
        read(TABLE)
    monkeypatch.setattr(limits, "MAX_STEPS", 2)
    typed().to_parquet(tmp_path / "t.parquet")
    for name in ("t.csv", "t.parquet"):
        with pytest.raises(InputError, match="3 steps"):
            read_table(tmp_path / name, read_schema(SCHEMA))
