"""A run never goes on from a checkpoint that is damaged, or is another's."""

from pathlib import Path

import pytest
import toy

import privorl

pytestmark = pytest.mark.slow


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
