"""A table's run that privorl 0.1 began can be finished, though the table is now read more strictly."""

import json
import tarfile
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pytest

import privorl
from privorl.data.fingerprint import fingerprint, matches
from privorl.data.schema import read_schema
from privorl.errors import InputError
from privorl.formats.table import read_table

LABELS = {"person": "p", "actions": {"a": {"type": "category"}}}
NUMBERS = {"person": "p", "actions": {"a": {}}}
# The table, its schema then, the option that it needs now, and the fingerprint that version 0.1.0 gave it.
CASES = {
    "cp1252": (
        "p,a\n1,Zürich".encode("cp1252"),
        LABELS,
        {"encoding": "cp1252"},
        "b28f6df7a75a5a64896f0d4388aff6ae8230b661c7a73d57fa20c15085e13ddf",
    ),
    "utf-16": (
        "p,a\n1,Zürich".encode("utf-16"),
        LABELS,
        {"encoding": "utf-16"},
        "b28f6df7a75a5a64896f0d4388aff6ae8230b661c7a73d57fa20c15085e13ddf",
    ),
    "ignored": (
        "p,a\n1,Zürich".encode(),
        LABELS | {"encoding": "cp1250"},
        {"encoding": None},
        "5a55e730f46cec9a9d398eab92bddb3f6954267f6fde254c30d2913257f391a3",
    ),
    "one column": (
        b"a\n0,5",
        {"actions": {"a": {}}},
        {"decimal": ","},
        "83cbc8b8415b7efe02e38bfcc8ad9c4fbf415a0f6e91d6ef7d5fcd8b26c96fa8",
    ),
    "decimal": (
        b"p;a\n1;1.234\n2;0.5",
        NUMBERS,
        {},
        "3c5b39561d2da85a15e6d2e2eb2d8f8bee332e520a77632419a281549b144788",
    ),
    "dates": (
        b"p,t,a\n1,1/2/2024,1\n2,1/13/2024,1\n3,20240131,1",
        NUMBERS | {"time": "t"},
        {},
        "9af604bd3348e8175edb24445c7c666f2c445fb4e4d2eefdfd4b68cf71c57e39",
    ),
    "units": (
        b"p,a\nid,mg\n1,2",
        LABELS,
        {},
        "995e80fdf266b4b781c71fbae4ae7b76f7882548c1185dadff7fc90f2e0d7c68",
    ),
    "quotes": (
        b'p,a,x\n1,1,"\n2,2,\n3,3,"',
        NUMBERS,
        {},
        "fd1a06de6853f459860a6faa63cc19c533b25ebe33e95dd53acbc91617ecfac9",
    ),
    "huge": (
        b"p,a\n1,1e299",
        NUMBERS,
        {},
        "0391a22e4566c0b4339a268297813ed0c982384970bdff80b33b2ada263c455c",
    ),
    "scale": (
        pd.DataFrame({"p": [1], "a": [Decimal("2.50")]}),
        LABELS,
        {},
        "63cba2512f090c3322f07de43a0fe90a6ec0c0665d2393e1ae9f6b713a98fc45",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_earlier_run_recognises_its_table(tmp_path, name):
    source, then, option, digest = CASES[name]
    if isinstance(source, bytes):
        (tmp_path / "t.csv").write_bytes(source)
        source = tmp_path / "t.csv"
    data = read_table(source, read_schema(then | option), earlier=True)
    assert matches(data, digest, read_schema(then) if name == "ignored" else None)
    data.actions[0, 0] = 7
    assert not matches(data, digest, read_schema(then))


def test_only_reading_options_may_differ():
    frame = pd.DataFrame({"p": [1], "a": [1.5]})
    digest = fingerprint(read_table(frame, read_schema(NUMBERS)))
    assert not matches(read_table(frame, read_schema(NUMBERS | {"max_steps": 9})), digest)


def test_a_stopped_run_finishes_at_no_new_charge_after_its_schema_gains_an_option(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / "released" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRIVORL_HOME", str(folder := tmp_path / "stopped" / "table-model"))
    options = json.loads(Path("runs.json").read_text())["table"] | {"out": folder, "resume": True}
    schema = Path("visits.toml").read_text()

    Path("visits.toml").write_text("units_row = true\n" + schema)
    with pytest.raises(InputError, match="has changed"):
        privorl.synthesize(**options)
    Path("visits.toml").write_text('encoding = "cp1252"\ndate_order = "mdy"\n' + schema)
    assert privorl.verify(privorl.synthesize(**options)).ok
    (charge,) = privorl.budget(None).charges
    assert charge.finished
