import json
import shutil

import minari
import numpy as np
import pytest
from minari.namespace import get_namespace_metadata, list_local_namespaces, update_namespace_metadata
from release_parts import NOT_PRIVATE, chunk, make_release, tree

import privorl
from privorl.errors import InputError, PrivorlError
from privorl.release.verify import verify
from privorl.run.publish import publish


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    run = make_release(tmp_path_factory.mktemp("run")).parent
    (run / "owner").mkdir()
    (run / "owner/report.html").write_text("not private")
    return run


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def test_a_folder_gets_exactly_the_files_that_were_shown(run, tmp_path):
    questions = []
    result = publish(run, tmp_path / "new/out", confirm=lambda text: questions.append(text) or True)
    arrived, original = tree(tmp_path / "new/out"), tree(run / "release")
    assert arrived.keys() == original.keys() and result.size == sum(map(len, arrived.values()))
    assert {name for name in arrived if arrived[name] != original[name]} == {"README.md", "privacy.json"}
    assert all(name in questions[0] for name in [*tree(run / "release"), "ε = ", str(tmp_path / "new/out")])
    assert json.loads(json.dumps(result.to_dict()))["files"] == sorted(tree(run / "release"))


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        (None, "never evaluated"),
        ('{"run_id": "r1", "verdict": ["Revenue is 43% too low.\\u001b[2J"]}', r"43% too low.\x1b[2J"),
        ('{"run_id": "other", "verdict": ["Revenue is right."]}', "never evaluated"),
        ('{"format": 1}', "holds no verdict"),
        ("[", "holds no verdict"),
    ],
)
def test_the_last_verdict_comes_before_the_question_and_is_not_sent(run, tmp_path, stored, shown):
    if stored:
        (run / "owner/evaluation.json").write_text(stored)
    questions = []
    publish(run, tmp_path / "out", confirm=lambda text: questions.append(text) or True)
    assert shown in questions[0] and "\x1b" not in questions[0]
    assert not any(b"Revenue" in content for content in tree(tmp_path / "out").values())


@pytest.mark.parametrize("confirm", [None, lambda text: False, lambda text: "no"])
def test_nothing_leaves_without_a_yes(run, tmp_path, confirm):
    with pytest.raises(InputError, match="Nothing was sent"):
        publish(run, tmp_path / "new/out", confirm=confirm)
    assert list(tmp_path.iterdir()) == [run]


def test_a_file_that_changes_while_the_question_is_open_is_not_sent(run, tmp_path):
    with pytest.raises(PrivorlError, match="changed after"):
        publish(run, tmp_path / "out", confirm=lambda text: (run / "release/model.json").write_text("x") > 0)
    assert list(tmp_path.iterdir()) == [run]


def test_a_release_with_a_link_is_not_sent(run, tmp_path):
    (run / "release/report.html").symlink_to(run / "owner/report.html")
    with pytest.raises(PrivorlError, match=r"report\.html is a link"):
        publish(run, tmp_path / "out", yes=True)
    assert list(tmp_path.iterdir()) == [run]


def test_a_run_without_privacy_is_refused(tmp_path):
    make_release(tmp_path, plan=NOT_PRIVATE)
    with pytest.raises(InputError, match="without privacy"):
        publish(tmp_path, tmp_path / "out", yes=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("to", "cause"),
    [
        ("empty", "already exists"),
        ("run/release/copy", "inside the release"),
        ("s3://bucket/x", "not a place"),
        ("", "not a place"),
        ("minari:../up-v0", "not a Minari id"),
        ("minari:no-version", "not a Minari id"),
        ("minari:data/x-v0", "as a namespace"),
    ],
)
def test_a_bad_target_is_refused_before_asking(run, tmp_path, monkeypatch, to, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match=cause):
        publish(run, to, confirm=pytest.fail)
    assert minari.list_local_datasets() == {}


@pytest.mark.parametrize(
    "to", ["other/release/x", "other/release/data/a/b", "link/x", "minari:a-v0", "begun/release"]
)
def test_nothing_is_published_into_another_release_or_run(run, tmp_path, monkeypatch, to):
    monkeypatch.chdir(tmp_path)
    other = shutil.copytree(run, tmp_path / "other") / "release"
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(other / "store"))
    (tmp_path / "link").symlink_to(other)
    (tmp_path / "begun/owner").mkdir(parents=True)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(InputError, match=r"inside the release|where the run"):
        publish(run, to, yes=True)
    assert sorted(tmp_path.rglob("*")) == before


def test_no_run_is_written_into_a_release(run):
    for out in run / "release/more", run / "release/data":
        with pytest.raises(InputError, match="inside the release"):
            privorl.sample(run, size=1, out=out)
        with pytest.raises(InputError, match="inside the release"):
            privorl.synthesize(chunk(), level="trajectory", eps=1, out=out)
    assert verify(run).ok


def test_minari_lists_and_loads_what_was_published_and_it_still_verifies(run):
    before = tree(run)
    result = publish(run, "minari:clinic/ward/sepsis-v2", yes=True)
    assert list(minari.list_local_datasets()) == ["clinic/ward/sepsis-v2"]
    assert list_local_namespaces() == ["clinic", "clinic/ward"]
    update_namespace_metadata("clinic/ward", "theirs")
    publish(run, "minari:clinic/ward/sepsis-v3", yes=True)
    assert get_namespace_metadata("clinic/ward") == {"description": "theirs"}
    dataset = minari.load_dataset("clinic/ward/sepsis-v2")
    np.testing.assert_array_equal(dataset[0].actions, chunk().actions[:3])
    arrived = verify(result.location)
    assert (arrived.ok, arrived.label_sha256) == (True, result.label_sha256)
    assert tree(run) == before
    with pytest.raises(InputError, match="already exists"):
        publish(run, "minari:clinic/ward/sepsis-v2", yes=True)
    with pytest.raises(InputError, match="as a namespace"):
        publish(run, "minari:clinic/ward/sepsis-v2/inner-v0", yes=True)


def test_transitions_are_not_passed_off_as_minari_episodes(tmp_path):
    make_release(tmp_path, "transition")
    with pytest.raises(InputError, match="--level trajectory"):
        publish(tmp_path, "minari:clinic/sepsis-v0", yes=True)
