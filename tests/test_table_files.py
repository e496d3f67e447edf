"""Tables that are compressed, saved by statistics programs, or spread over a folder."""

import gzip
import tomllib
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest

import privorl
from privorl.data import limits
from privorl.errors import InputError
from privorl.formats.table import TableWriter, draft_schema, read_written

TABLE = pd.DataFrame(
    {
        "pid": [1, 1, 2],
        "day": pd.to_datetime(["2024-01-02", "2024-01-15", "2024-02-01"]),
        "income": [5.5, np.nan, 1234.5],
        "arm": [2, 1, 1],
    }
)
LABELS = {"arm": {1: "drug", 2: "placebo"}}
SCHEMA = {
    "person": "pid",
    "time": "day",
    "observations": {"income": {"missing": True}},
    "actions": {"arm": {"values": [1, 2]}},
}
BY_FILE = SCHEMA | {"person": {"from": "file"}}


def assert_is_the_table(data):
    np.testing.assert_array_equal(
        data.observations, [[5.5, 19724, 0], [np.nan, 19724, 13], [1234.5, 19754, 0]]
    )
    assert (data.actions[:, 0].tolist(), data.people.tolist()) == ([1, 0, 0], [0, 1])


def save(path):
    if path.suffix == ".zst":
        path.write_bytes(pa.compress(TABLE.to_csv(index=False).encode(), "zstd", asbytes=True))
    elif path.suffix == ".dta":
        TABLE.to_stata(path, write_index=False, convert_dates={"day": "td"}, value_labels=LABELS)
    elif path.suffix in (".sav", ".zsav"):
        coded, missing = TABLE.fillna(-9), {"income": [-9]}
        compress = path.suffix == ".zsav"
        pyreadstat.write_sav(
            coded, path, variable_value_labels=LABELS, missing_ranges=missing, compress=compress
        )
    else:
        TABLE.to_csv(path, index=False, sep="\t" if ".tsv" in path.name else ",")
    return path


PACKED = ["t.csv.gz", "t.tsv.bz2", "t.csv.xz", "t.csv.zst", "t.zip"]
STATISTICAL = ["t.dta", "t.sav", "t.zsav"]


@pytest.mark.parametrize("name", PACKED)
def test_a_compressed_table_is_drafted_and_read_as_the_plain_one(tmp_path, name):
    assert_is_the_table(privorl.load(save(tmp_path / name), SCHEMA))
    assert draft_schema(tmp_path / name) == draft_schema(
        save(tmp_path / ("t.tsv" if "tsv" in name else "t.csv"))
    )


@pytest.mark.parametrize("name", STATISTICAL)
def test_stata_and_spss_give_their_labels_or_their_codes(tmp_path, name):
    path = save(tmp_path / name)
    assert_is_the_table(privorl.load(path, SCHEMA | {"actions": {"arm": {"values": ["drug", "placebo"]}}}))
    with pytest.raises(InputError, match="value_labels = false"):
        privorl.load(path, SCHEMA)
    assert_is_the_table(privorl.load(path, SCHEMA | {"value_labels": False}))
    assert_is_the_table(privorl.load(path, tomllib.loads(draft_schema(path))))


@pytest.mark.parametrize("name", PACKED + STATISTICAL)
@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.9])
def test_a_file_that_was_cut_off_is_refused(tmp_path, name, share):
    content = save(tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(share * len(content))])
    with pytest.raises(InputError, match=name):
        privorl.load(tmp_path / name, SCHEMA | {"value_labels": False})


def test_what_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED", 2**20)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"a\n" + b"1\n" * 2**20))
    with pytest.raises(InputError, match="unpacks to over 1 MiB"):
        privorl.load(tmp_path / "t.csv.gz", {"actions": {"a": {}}})


def test_an_archive_must_hold_one_table(tmp_path):
    with zipfile.ZipFile(save(tmp_path / "t.zip"), "a") as archive:
        archive.writestr("__MACOSX/._t.csv", "")
    assert_is_the_table(privorl.load(tmp_path / "t.zip", SCHEMA))
    with zipfile.ZipFile(tmp_path / "t.zip", "a") as archive:
        archive.writestr("more.csv", "")
    with pytest.raises(InputError, match="holds 2 files"):
        privorl.load(tmp_path / "t.zip", SCHEMA)


@pytest.mark.parametrize(
    "names", [("1.csv", "2.csv"), ("a/log.csv", "b/log.csv"), ("1.parquet", "2.parquet")]
)
def test_each_file_of_a_folder_or_a_list_can_be_a_person(tmp_path, names):
    files = [tmp_path / "people" / name for name in names]
    for file, (_, rows) in zip(files, TABLE.groupby("pid"), strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        # Only the second person's file stores the arm as a float.
        rows = rows.drop(columns="pid").astype({"arm": float if len(rows) == 1 else int})
        getattr(rows, f"to_{file.suffix[1:]}")(file, index=False)
    for other in "notes.md", "._1.csv":
        (tmp_path / "people" / other).write_text("not a table")
    for source in tmp_path / "people", files:
        assert_is_the_table(data := privorl.load(source, BY_FILE))
        assert data.person_ids.tolist() == [name.partition(".")[0] for name in names]
    assert len(privorl.load(files[0], BY_FILE)) == 1
    keys = tomllib.loads(draft_schema(tmp_path / "people").replace("# person = {", "person = {"))
    assert privorl.load(tmp_path / "people", keys).lengths.tolist() == [2, 1]

    with TableWriter(tmp_path / "synthetic.csv", data.layout) as writer:
        writer.write(data)
    assert_is_the_table(read_written(tmp_path / "synthetic.csv", data.layout.table))
    with pytest.raises(InputError, match='write person = "file"'):
        privorl.load(tmp_path / "synthetic.csv", BY_FILE)


def test_one_more_file_with_other_columns_does_not_change_a_folders_draft(tmp_path):
    for person in range(1, 21):
        TABLE.drop(columns="pid").to_csv(tmp_path / f"{person}.csv", index=False)
    expected = draft_schema(tmp_path)
    (tmp_path / "x.csv").write_text("day,arm,diagnosis\n2024-01-02,1.5,rare\n")
    assert draft_schema(tmp_path) == expected


def test_a_person_whose_rows_lie_in_several_files_of_a_folder_is_one(tmp_path):
    for name, rows in ("a", [0, 2]), ("b", []), ("c", [1]):
        TABLE.iloc[rows].to_csv(tmp_path / f"{name}.csv", index=False)
    assert_is_the_table(privorl.load(tmp_path, SCHEMA))
    (tmp_path / "c.csv").write_text("pid,day,income,arm\n1,2024-01-15,x,1")
    with pytest.raises(InputError, match=r"line 2 of .*c\.csv"):
        privorl.load(tmp_path, SCHEMA)
