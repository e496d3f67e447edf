import json
import os
import shutil
import subprocess
import sys

import h5py
import pytest
from release_parts import LAYOUT, edit_label, make_release, rehash
from released_files import unpack

import privorl
from privorl.errors import InputError
from privorl.release.label import FORMAT
from privorl.release.verify import verify


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_release(tmp_path_factory.mktemp("run"))


@pytest.fixture
def release(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def problems(release):
    result = verify(release)
    assert not result.ok
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["ok"] is False
    assert "does not verify" in result.summary()
    return "\n".join(result.problems)


def test_a_copy_verifies_on_its_own(original, release):
    result = verify(str(release))
    assert result.ok
    assert result.recomputed_epsilon == pytest.approx(result.label.epsilon)
    assert result.label_sha256 == verify(original.parent).label_sha256


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda x: x.update(epsilon=x["epsilon"] * 0.99), "for ε, but its mechanisms give"),
        (lambda x: x.update(delta=1e-9), "for ε"),
        (lambda x: x.update(epsilon=None), "not private"),
        (lambda x: x.update(private=False), "not private"),
        (lambda x: x.update(unit="person"), "not those of the unit person"),
        (lambda x: x["mechanisms"][1].update(steps=8), "for ε"),
        (lambda x: x["mechanisms"][1].update(noise_multiplier=0), "give inf"),
        (lambda x: x["mechanisms"][1].update(steps=10**15), "cannot be checked"),
        (lambda x: x["mechanisms"].pop(1), '"model"'),
        (lambda x: x["mechanisms"][0].update(epsilon=-5), "not a valid label"),
        (lambda x: x["attack"].update(true_positive_rate=0.011), "attacker's rate"),
        (lambda x: x["scales"][2].update(epsilon=x["epsilon"]), "epsilon of a person with 2"),
        (lambda x: x["scales"][-1].update(vacuous=False), "is vacuous"),
        (lambda x: x["scales"][-1].update(epsilon=1.0), "epsilon of a person with any"),
        (lambda x: x["renyi"]["divergences"].reverse(), "Rényi divergence"),
        (lambda x: x.update(renyi=None), "missing"),
        (lambda x: x.update(steps=17), "total_steps"),
        (lambda x: x["files"].pop("model.json"), "model.json is not in the label"),
        (lambda x: x["files"].update({"../owner/report.html": "0" * 64}), "has no place"),
        (lambda x: x["files"].update({"/nowhere/\x1b[2J": "0" * 64}), r"/nowhere/\x1b[2J has no place"),
    ],
)
def test_a_label_that_claims_too_much_fails(release, change, problem):
    edit_label(release, change)
    assert problem in problems(release)


@pytest.mark.parametrize("start", ["", "[", '{"epsilon": 0.001,', '{"x": NaN,', "[" * 100_000], ids=range(5))
def test_a_label_that_is_not_strict_json_fails(release, start):
    path = release / "privacy.json"
    path.write_text(start + path.read_text()[1:])
    assert "not a valid label" in problems(release)


@pytest.mark.parametrize(("steps", "problem"), [(10**19, "cannot be checked"), (10**6, "for ε, but")])
def test_steps_that_never_run_do_not_hide_a_mechanism_with_next_to_no_noise(release, steps, problem):
    def pad(label):
        label["mechanisms"][2].update(noise_multiplier=0.02)
        padding = {"kind": "gaussian", "noise_multiplier": 1e3, "sample_rate": 1e-9, "steps": steps}
        label["mechanisms"].append({"name": "pad", **padding})

    edit_label(release, pad)
    assert problem in problems(release)


def test_a_wrong_path_and_a_newer_format_are_refused_and_a_lost_label_fails(release, tmp_path):
    with pytest.raises(InputError, match="holds no release"):
        verify(tmp_path / "absent")
    edit_label(release, lambda label: label.update(format=FORMAT + 1))
    with pytest.raises(InputError, match="Upgrade privorl"):
        verify(release)
    (release / "privacy.json").unlink()
    assert "privacy.json is missing" in problems(release)


def test_changed_missing_and_extra_files_are_each_named(release):
    with (release / "data/main_data.hdf5").open("ab") as file:
        file.write(b"\0")
    (release / "model.json").unlink()
    os.mkfifo(release / "model.json")  # reading it would hang
    (release / "README.md").unlink()
    (release / "data/.real.csv").touch()
    (release / "owner").mkdir()
    found = problems(release)
    for part in (
        "hdf5 does not match",
        "json is not a plain",
        "md is missing",
        ".real.csv is not",
        "owner is",
    ):
        assert part in found


@pytest.mark.parametrize("name", ["data", "model.json", "privacy.json"])
def test_a_link_fails_even_to_the_right_content(release, tmp_path, name):
    (release / name).symlink_to((release / name).rename(tmp_path / name))
    assert "is a link" in problems(release)


@pytest.mark.parametrize(
    ("name", "check"),
    [("data/main_data.hdf5", "data: "), ("model.safetensors", "model: "), ("README.md", "card: ")],
)
def test_a_damaged_file_fails_even_with_a_matching_hash(release, name, check):
    (release / name).write_bytes((release / name).read_bytes()[:40])
    rehash(release, name)
    assert problems(release).startswith(check)


def test_arrays_in_other_files_are_not_followed(tmp_path):
    release = make_release(tmp_path, "transition")
    outside = shutil.copy(release / "transitions.hdf5", tmp_path / "outside.hdf5")
    with h5py.File(release / "transitions.hdf5", "a") as file:
        del file["rewards"]
        file["rewards"] = h5py.ExternalLink(outside, "rewards")
    rehash(release, "transitions.hdf5")
    assert "rewards is missing, or is a link" in problems(release)


WITHOUT_TORCH = """
import sys, privorl
for n, run in enumerate(sys.argv[1:]):
    assert privorl.verify(run).problems == []
    privorl.publish(run, f"copy-{n}", yes=True)
assert "torch" not in sys.modules
"""


@pytest.mark.slow
def test_verifying_and_publishing_load_no_torch(original, tmp_path):
    unpack(2, tmp_path)
    table = privorl.sample(tmp_path / "finished/table", size=3, out=tmp_path / "table").path
    runs = [original, table, "finished/transition"]
    result = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *runs], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def test_code_named_by_an_environment_is_never_imported(tmp_path, monkeypatch):
    from gymnasium.envs.registration import EnvSpec

    (tmp_path / "named_by_spec.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    spec = EnvSpec("E-v0", "named_by_spec:Env").to_json()
    release = make_release(tmp_path, layout=LAYOUT.model_copy(update={"env_spec": spec}))
    assert verify(release).ok
    path = release / "data/metadata.json"
    metadata = json.loads(path.read_text())
    del metadata["action_space"]
    path.write_text(json.dumps(metadata))
    rehash(release, "data/metadata.json")
    assert "both spaces" in problems(release)
    assert not (tmp_path / "imported").exists()
