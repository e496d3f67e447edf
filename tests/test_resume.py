"""Real processes that are killed, interrupted or starved of disk, each at a chosen point of one run."""

import collections
import json
import os
import pkgutil
import resource
import shutil
import signal
import sys

import pytest
import toy
from filelock import FileLock
from safetensors import safe_open

import privorl
from privorl.cli import main
from privorl.runtime import checkpoints

pytestmark = pytest.mark.slow

STEPS, SIZE = 50, 90
# Calls that ask the sensitive data something.
QUESTIONS = {
    "privorl.privacy.selection._noisy_count": lambda *_: "count",
    "privorl.privacy.curator.noisy_sums": lambda *_: "sum",
    "privorl.privacy.dpsgd.DpSgd.noised_sum": lambda trainer: trainer.mechanism.name,
    "privorl.run.sample._tensors": lambda _: "chunk",
}


def before(target, hook):
    place, name = target.rsplit(".", 1)
    owner = pkgutil.resolve_name(place)
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: (hook(*args), original(*args, **options))[1])


def command_line(folder, environment, arguments, target, call, fault):
    """privorl, which meets a fault just before the given call of `target`, and lists what it asked."""
    os.environ.update(environment)
    os.chdir(folder)
    sys.argv = ["privorl", *arguments]
    os.dup2(os.open("errors", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    asked, calls = os.open("asked", os.O_WRONLY | os.O_CREAT | os.O_APPEND), iter(range(1, 10**6))
    for question, name in QUESTIONS.items():
        before(question, lambda *args, name=name: os.write(asked, f"{name(*args)}\n".encode()))
    pkgutil.resolve_name("privorl.run.sample").chunk_size = lambda _: SIZE // 3

    def strike(*_):
        if next(calls) != call:
            return
        if fault == "disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        else:
            signal.raise_signal(fault)

    if target:
        before(target, strike)
    main()


class Site:
    def __init__(self, folder, level):
        self.folder, self.level, self.run = folder, level, folder / "run"
        toy.write_npz(folder / "data.npz", toy.walks(400))
        toy.write_npz(folder / "public.npz", toy.walks(30, 1))
        toy.write_config(
            folder / "tiny.toml", curiosity=0, pretraining=0.5, **{"tuning.tables.pair_signal": 1}
        )
        # A second charge would not fit.
        privorl.budget(folder / "ledger", limit_eps=15)

    def attempt(self, target=None, call=1, fault=signal.SIGKILL):
        arguments = f"""synthesize data.npz --level {self.level} --eps 10 --public public.npz
            --config tiny.toml --steps {STEPS} --size {SIZE} --device cpu --ledger ledger --out run
            --resume""".split()
        process = toy.start(command_line, self.folder, dict(os.environ), arguments, target, call, fault)
        process.join(240)
        process.kill()
        errors = (self.folder / "errors").read_text()
        assert "Traceback" not in errors, errors
        return process.exitcode, errors

    def synthesize(self, **changes):
        options = {"data": "data.npz", "public": "public.npz", "config": "tiny.toml", "ledger": "ledger"}
        options |= {
            "level": self.level,
            "eps": 10,
            "steps": STEPS,
            "size": SIZE,
            "out": self.run,
            "resume": True,
        }
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.folder)
            return privorl.synthesize(**options | changes, device="cpu")

    @property
    def asked(self):
        return collections.Counter((self.folder / "asked").read_text().split())

    @property
    def charges(self):
        return privorl.budget(self.folder / "ledger").charges

    def kept(self):
        paths = (self.run / "owner/checkpoints").iterdir()
        return {path.name: path.is_file() and path.read_bytes() for path in paths}


def test_a_run_survives_a_fault_in_every_stage_on_one_charge(tmp_path):
    site, finished = Site(tmp_path, "trajectory"), {}
    killed, interrupted = -signal.SIGKILL, 130
    faults = [
        ("privorl.run.ledger.charge", 1, signal.SIGKILL, killed),
        ("privorl.privacy.curator.Curator.sum", 3, signal.SIGKILL, killed),  # the statistics
        ("privorl.model.optimiser.Optimiser.step", 20, signal.SIGKILL, killed),  # pre-training
        ("privorl.model.optimiser.Optimiser.step", 2, signal.SIGINT, interrupted),
        (
            "privorl.method.tables.measure._Tabulation._measure",
            2,
            signal.SIGKILL,
            killed,
        ),  # before the fine table
        ("privorl.privacy.dpsgd.DpSgd.step", 13, signal.SIGKILL, killed),
        ("privorl.privacy.dpsgd.DpSgd.step", 7, signal.SIGINT, interrupted),
        ("privorl.privacy.dpsgd.DpSgd.step", 7, "disk", 1),
        ("pathlib.Path.replace", 3, signal.SIGKILL, killed),  # halfway through saving a checkpoint
        ("privorl.method.marginals.correct", 1, signal.SIGKILL, killed),
        ("privorl.method.pipeline.match_tables", 1, signal.SIGKILL, killed),
        ("privorl.sampling.output.sample", 2, signal.SIGKILL, killed),
        ("privorl.formats.minari.write.MinariWriter.write", 2, signal.SIGKILL, killed),
        ("privorl.formats.minari.write.MinariWriter.write", 2, "disk", 1),
        ("privorl.run.sample.save_model", 1, "disk", 1),
    ]
    for n, (target, call, fault, expected) in enumerate(faults):
        status, errors = site.attempt(target, call, fault)
        assert status == expected, (n, target, errors)
        assert fault == signal.SIGKILL or "--resume" in errors
        assert not (site.run / "release").exists()
        assert len(site.charges) == min(n, 1) and not any(charge.finished for charge in site.charges)
        # A noised result that was stored is never drawn again.
        for name, content in site.kept().items() if n else ():
            if name.split(".")[0] in (
                "census",
                "ranges",
                "encoding",
                "shares",
                "corrected",
                "tabulated",
                *(f"tables-{number}" for number in range(3)),
            ):
                assert finished.setdefault(name, content) == content

    assert site.attempt("privorl.run.ledger.finish")[0] == killed
    label = (site.run / "release/privacy.json").read_bytes()
    assert site.attempt()[0] == 0
    assert (site.run / "release/privacy.json").read_bytes() == label
    assert privorl.verify(site.run).ok and json.loads(label)["episodes"] == SIZE
    assert [bool(charge.finished) for charge in site.charges] == [True]
    assert sorted(path.name for path in site.run.iterdir()) == ["owner", "release"]
    assert not any("partial" in name for name in site.kept())

    asked = site.asked
    assert 0.75 * STEPS <= asked["model"] <= privorl.verify(site.run).label.plan.gaussian("model").steps
    assert {"tabulated", "tables-1"} <= {name.split(".")[0] for name in finished}
    spent = json.loads(site.kept()["spent.json"])["shares"].values()
    sums = sum(name not in ("categories", "model") for name, _ in spent)
    assert [asked[name] for name in ("count", "sum", "chunk")] == [1, sums, 3]

    # Optimiser states hold what follows from noised sums, and no generator's state or raw gradient.
    with safe_open(site.run / "owner/checkpoints/model.safetensors", "pt") as file:
        kept = set(file.keys())
    assert kept == {"weights", "average", "momentum", "variance", "updates", "clip", "spent", "share"}


def test_an_unfinished_run_resumes_only_unchanged_and_only_once(tmp_path):
    site = Site(tmp_path, "transition")
    assert site.attempt("privorl.privacy.dpsgd.DpSgd.step", 30)[0] == -signal.SIGKILL
    kept, changed = site.kept(), toy.walks(400)
    changed.rewards[123] += 1
    privorl.budget(tmp_path / "other-ledger", limit_eps=100)
    for changes, message in [
        ({"resume": False}, "--resume"),
        ({"eps": 4}, "eps"),
        ({"delta": 1e-7}, "delta"),
        ({"steps": STEPS + 1}, "steps"),
        ({"level": "trajectory"}, "level"),
        ({"config": toy.TINY | {"curiosity": 0, "rows": 100}}, "rows"),
        ({"size": 5}, "size"),
        ({"seed": 0}, "seed"),
        ({"ledger": "other-ledger"}, "ledger"),
        ({"ledger": None}, "ledger"),
        ({"public": None}, "public data has changed"),
        ({"data": toy.write_npz(tmp_path / "changed.npz", changed)}, "data or its schema has changed"),
    ]:
        with pytest.raises(privorl.InputError, match=message):
            site.synthesize(**changes)
    with FileLock(site.run / "owner/lock"):
        status, errors = site.attempt()
    assert status == 2 and "Another process" in errors
    assert site.kept() == kept and not privorl.budget(tmp_path / "other-ledger").charges

    shutil.copytree(site.run, tmp_path / "copy")
    status, errors = site.attempt("privorl.formats.flat.write.TransitionWriter.write", 2, "disk")
    assert status == 1 and "--resume" in errors, errors
    assert privorl.verify(site.synthesize()).ok

    # Neither a copy of the unfinished folder nor a finished one that lost a checkpoint may train again.
    with pytest.raises(privorl.InputError, match="budget twice"):
        site.synthesize(out="copy")
    (site.run / "release").rename(tmp_path / "shared")
    again = checkpoints.load_tensors(site.synthesize().release / "model.safetensors")
    shared = checkpoints.load_tensors(tmp_path / "shared/model.safetensors")
    assert all(again[name].equal(shared[name]) for name in shared)
    shutil.rmtree(site.run / "release")
    for name in ("tabulated.json", "model.safetensors", "census.json"):
        (site.run / "owner/checkpoints" / name).unlink()
        with pytest.raises(privorl.InputError, match="budget twice"):
            site.synthesize()
    assert len(site.charges) == 1
