import hashlib
import json
import math
import signal
import subprocess
import sys
import weakref

import pandas as pd
import pytest
from release_parts import LAYOUT, NOT_PRIVATE, chunk, make_release, provenance, saver, small_plan, tree

from privorl.data.layout import Column
from privorl.data.schema import read_schema
from privorl.errors import InputError, PrivorlError
from privorl.formats.table import read_table
from privorl.release.label import Provenance, read_label
from privorl.release.verify import verify
from privorl.release.write import write_release
from privorl.runtime.files import new_folder


@pytest.mark.parametrize(
    ("level", "data", "episodes"),
    [
        ("trajectory", {"data/main_data.hdf5", "data/metadata.json"}, 6),
        ("transition", {"transitions.hdf5"}, 16),
    ],
)
def test_the_label_lists_every_other_file_with_its_hash(tmp_path, level, data, episodes):
    release = make_release(tmp_path, level)
    files = tree(release)
    label = json.loads(files.pop("privacy.json"))
    assert set(files) == {"README.md", "model.safetensors", "model.json", *data}
    assert label["files"] == {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    assert (label["format"], label["private"], label["unit"], label["delta"]) == (3, True, level, 1e-6)
    assert label["mechanisms"][0] == {"name": "count", "kind": "fixed", "epsilon": 0.1, "delta": 0.0}
    assert (label["episodes"], label["steps"]) == (episodes, 16)
    assert read_label(release).plan == small_plan(level)
    assert verify(tmp_path).problems == []
    assert list(tmp_path.iterdir()) == [release]


@pytest.mark.parametrize("decimal", [".", ","])
def test_a_table_also_comes_back_as_a_table(tmp_path, decimal):
    frame = pd.DataFrame({"who": [7, 7, 9], "rate": [60.5, 61.5, 80.25], "dose": ["low", "high", "low"]})
    columns = {"observations": {"rate": {}}, "actions": {"dose": {"values": ["low", "high"]}}}
    episodes = read_table(frame, read_schema({"person": "who", "decimal": decimal, **columns}))
    origin = provenance(layout=episodes.layout, plan=small_plan("person"), episodes_per_unit=1.2)
    label = write_release(tmp_path / "release", origin, [episodes], saver(origin))
    table = pd.read_csv(tmp_path / "release/synthetic.csv", sep=None, engine="python", decimal=decimal)
    assert table[["rate", "dose"]].to_dict("list") == frame[["rate", "dose"]].to_dict("list")
    assert "synthetic.csv" in label.files
    assert verify(tmp_path).problems == []


def test_chunks_are_not_kept(tmp_path):
    seen = []

    def chunks():
        for seed in range(6):
            assert sum(reference() is not None for reference in seen) <= 2
            seen.append(weakref.ref((part := chunk(seed=seed)).observations))
            yield part

    assert write_release(tmp_path / "release", provenance(), chunks(), saver(provenance())).steps == 48


def test_a_failure_or_an_empty_sample_leaves_nothing(tmp_path):
    def full_disk(folder):
        raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        write_release(tmp_path / "release", provenance(), [chunk()], full_disk)
    with pytest.raises(PrivorlError, match="no data"):
        write_release(tmp_path / "release", provenance(), [], saver(provenance()))
    assert not list(tmp_path.iterdir())


KILLED = """
import os, pathlib, signal, sys
from privorl.runtime.files import new_folder
with new_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "half").write_text("x")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_what_a_killed_attempt_left_is_cleared(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "release"]).returncode == -signal.SIGKILL
    assert list(tmp_path.rglob("half"))
    assert not (tmp_path / "release").exists()
    assert [make_release(tmp_path)] == list(tmp_path.iterdir())


def test_even_an_empty_folder_that_appears_meanwhile_is_not_replaced(tmp_path):
    target = tmp_path / "release"
    with pytest.raises(InputError, match="already exists"):
        write_release(target, provenance(), [chunk()], lambda to: (saver(provenance())(to), target.mkdir()))
    with pytest.raises(InputError, match="already exists"):
        write_release(target, provenance(), [chunk()], saver(provenance()))
    assert list(tmp_path.rglob("*")) == [target]


def test_of_two_live_writers_the_first_to_finish_wins_with_all_its_files(tmp_path):
    first, second = new_folder(tmp_path / "out"), new_folder(tmp_path / "out")
    (first.__enter__() / "a").write_text("first")
    (second.__enter__() / "b").write_text("second")
    first.__exit__(None, None, None)
    with pytest.raises(InputError, match="already exists"):
        second.__exit__(None, None, None)
    assert tree(tmp_path) == {"out/a": b"first"}


def test_categories_read_off_the_data_are_refused(tmp_path):
    ward = Column(name="ward", kind="category", values=("rare disease",), declared=False)
    with pytest.raises(InputError, match='"ward"'):
        make_release(tmp_path, layout=LAYOUT.model_copy(update={"actions": (ward,)}))
    assert not list(tmp_path.iterdir())


def test_a_run_without_privacy_claims_nothing_in_strict_json(tmp_path):
    origin = provenance(plan=NOT_PRIVATE, settings={"eps": math.inf})
    assert Provenance.model_validate_json(origin.model_dump_json()) == origin
    write_release(tmp_path / "release", origin, [chunk()], saver(origin))
    label = json.loads((tmp_path / "release/privacy.json").read_text(), parse_constant=pytest.fail)
    assert (label["private"], label["epsilon"], label["attack"], label["scales"]) == (False, None, None, [])
    card = (tmp_path / "release/README.md").read_text()
    assert card.startswith("# NOT PRIVATE")
    assert "guarantee" not in card
    assert "not private" in verify(tmp_path).problems[0]


def test_no_folder_of_the_owner_reaches_a_release(tmp_path):
    release = make_release(
        tmp_path / "secret",
        public_data=("/home/secret place/open.h5", "D4RL/door/human-v2", r"C:\secret\old.npz"),
        settings={"files": {"schema": tmp_path / "secret" / "s.toml", "config": "~/secret/c.toml"}},
        warnings=("The file /srv/secret/x.h5 has 1/2 the columns.",),
    )
    assert not [name for name, content in tree(release).items() if b"secret" in content]
    label = read_label(release)
    assert label.public_data == ("open.h5", "D4RL/door/human-v2", "old.npz")
    assert label.warnings == ("The file x.h5 has 1/2 the columns.",)
