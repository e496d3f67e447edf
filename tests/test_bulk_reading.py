"""The quick ways to read a text table give what the careful ones do."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from privorl.data.schema import read_schema
from privorl.errors import InputError
from privorl.formats.table import bulk, delimited, spellings
from privorl.formats.table.figures import scan_numbers
from privorl.formats.table.grid import Grid

pytestmark = pytest.mark.slow

SCHEMA = read_schema({"observations": {"x": {}}, "actions": {"a": {}}})
CELLS = st.sampled_from(
    ["1", "2.5", "", " ", " 3", "4 ", '"5"', '""', ' "6"', "x", "a", "z", "é", "\xa0"] * 6
    + ['"7,8"', '"9', 'b"c', '"d""e"', '"f" ', "\x1a"]
)
ROWS = st.lists(CELLS, min_size=3, max_size=3).map(",".join)
LINES = st.one_of(
    ROWS, ROWS, ROWS, st.sampled_from(["", "x,z,a", ",,", '"x","z","a"']), ROWS, ROWS, st.just("1,2")
)


def outcome(path):
    try:
        grid = delimited.read_delimited(path, SCHEMA, None)
    except InputError as error:
        return str(error)
    return (
        {name: cells.tolist() for name, cells in grid.columns.items()},
        grid.lines.tolist(),
        grid.notes,
    )


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    st.sampled_from(["", "\ufeff", "Title|", "|Title||"]),
    st.lists(LINES, max_size=5),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
)
def test_arrow_gives_the_cells_and_lines_that_csv_does(tmp_path_factory, above, lines, end, closed):
    path = tmp_path_factory.getbasetemp() / "bulk.csv"
    path.write_bytes("|".join([above + "x,z,a", *lines, *[""] * closed]).replace("|", end).encode())
    quick = outcome(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "read_body", lambda *_: None)
        assert quick == outcome(path)


def test_a_regular_table_is_read_by_arrow_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(bulk, "BLOCK", 64)
    (path := tmp_path / "t.csv").write_text('"x","a"\n' + '"u", 1\n\n' * 50)
    body = bulk.read_body(path, ",", (1, ["x", "a"]), [0, 1])
    assert [set(cells.to_pylist()) for cells in body.columns] == [{"u"}, {"1"}]
    assert body.lines.tolist() == list(range(2, 102, 2))


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.from_regex(r"-?[0-9]{0,5}([.,][0-9]{0,4})?([eE]-?[0-9])?", fullmatch=True), min_size=1))
def test_numbers_in_bulk_have_the_readings_of_single_cells(cells):
    grid = Grid("t", "csv", {"x": pd.Series(cells, dtype="string[pyarrow]")}, {}, np.arange(len(cells)))
    readings = scan_numbers(grid, "x")
    np.testing.assert_array_equal(np.c_[readings.first, readings.second], [*map(spellings.number, cells)])
