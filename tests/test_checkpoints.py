"""A run never goes on from a checkpoint that is damaged, or is another's."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import toy
from safetensors.numpy import load_file, save_file

import privorl
from privorl.runtime.checkpoints import metadata


def refused(options, name, content):
    """Resumes with other content in one checkpoint, and then puts its own back."""
    path = Path(options["out"], "owner/checkpoints", name)
    kept = path.read_bytes()
    assert content != kept
    path.write_bytes(content)
    with pytest.raises(privorl.InputError, match="damaged"):
        privorl.synthesize(**options, resume=True)
    assert not Path(options["out"], "release").exists()
    path.write_bytes(kept)


def test_a_changed_cut_misplaced_or_foreign_checkpoint_is_refused(tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    options = {"data": toy.walks(200), "level": "trajectory", "eps": 10, "config": toy.TINY, "steps": 2}
    with monkeypatch.context() as patch:
        patch.setattr("privorl.run.sample.write_release", stop)
        for name in "other", "run":
            options |= {"out": tmp_path / name, "size": 5}
            with pytest.raises(KeyboardInterrupt):
                privorl.synthesize(**options)
    ours, theirs = (tmp_path / name / "owner/checkpoints" for name in ("run", "other"))
    names = ["census.json", "spent.json", "encoding.json", "model.safetensors", "samples-0.safetensors"]
    for name in names:
        content = (ours / name).read_bytes()
        changed = bytearray(content)
        changed[max(map(content.rfind, b"01")) if name.endswith(".json") else -1] ^= 1
        misplaced = next(n for n in names if n != name and Path(n).suffix == Path(name).suffix)
        for wrong in changed, content[:-9], (ours / misplaced).read_bytes(), (theirs / name).read_bytes():
            refused(options, name, wrong)
    assert privorl.verify(privorl.synthesize(**options, resume=True)).ok


def test_a_format_1_checkpoint_must_fit_its_run_and_be_finite(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / "released/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    run = tmp_path / "stopped/trajectory-writing"
    monkeypatch.setenv("PRIVORL_HOME", str(run))
    options = json.loads(Path("runs.json").read_text())["trajectory"] | {"out": run}
    folder = shutil.copytree(run / "owner/checkpoints", tmp_path / "intact")

    # The state of pre-training is not read again once its result is there.
    for path in sorted(set(folder.glob("*.safetensors")) - {folder / "pretraining.safetensors"}):
        tensors = load_file(path)
        key = max((k for k in tensors if tensors[k].dtype.kind == "f"), key=lambda k: tensors[k].size)
        for wrong in np.full_like(tensors[key], np.inf), tensors[key][..., 1:]:
            save_file(tensors | {key: wrong}, "wrong", metadata(path))
            refused(options, path.name, Path("wrong").read_bytes())
    for name in "census.json", "encoding.json":
        refused(options, name, Path("stopped/table-model/owner/checkpoints", name).read_bytes())
    assert privorl.verify(privorl.synthesize(**options, resume=True)).ok
