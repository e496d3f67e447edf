"""What earlier versions stored or offered must keep working. Nothing in tests/released is regenerated."""

import inspect
import json
import operator
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import typer
from safetensors.numpy import load_file

import privorl
from privorl.cli.commands import app

RELEASED = Path(__file__).parent / "released"
INTERFACE = json.loads((RELEASED / "interface-1.json").read_text())
STAGES = "count scales pretraining model shares correction critic calibration sampling writing"
STOPPED = [
    *(f"trajectory-{stage}" for stage in STAGES.split()),
    *("transition-scales", "transition-model", "table-count", "table-scales", "table-model"),
]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The options of each stored run, whose files are in the working folder."""
    with tarfile.open(RELEASED / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("runs.json").read_text())


def keys(value, path=()):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, path)}
    items = value.items() if isinstance(value, dict) else ()
    return {path}.union(*(keys(item, (*path, key)) for key, item in items))


def test_a_format_1_release_verifies_loads_and_gives_more_samples(tmp_path):
    release = RELEASED / "release-1"
    assert privorl.verify(release).ok
    stored = privorl.load(release)
    table = privorl.load(release / "synthetic.csv", RELEASED / "schema-1.toml")
    assert len(stored) == 5 and table.lengths.tolist() == stored.lengths.tolist()
    more = privorl.load(privorl.sample(release, size=30, out=tmp_path / "more"))
    assert len(more) == 30 and more.layout == stored.layout


@pytest.mark.parametrize("name", ["trajectory", "transition", "table"])
def test_a_finished_format_1_run_verifies_loads_samples_and_publishes(stored, name):
    run = f"finished/{name}"
    assert privorl.verify(run).ok
    data = privorl.load(run)
    assert len(data) == 12
    more = privorl.sample(run, size=20, out="more")
    assert privorl.verify(more).ok and more.label.plan == privorl.verify(run).label.plan
    assert len(more.synthetic()) == 20 and more.synthetic().layout == data.layout
    privorl.publish(run, "shared", yes=True)
    assert privorl.verify("shared").label_sha256 == privorl.verify(run).label_sha256


def test_a_format_1_run_is_evaluated_against_its_recorded_source(stored):
    path = Path("finished/transition/owner/evaluation.json")
    before = json.loads(path.read_text())
    privorl.evaluate("finished/transition", seeds=1, updates=5)
    after = json.loads(path.read_text())
    # Whatever reads format 1 still finds every key.
    assert after["format"] == before["format"] == 1 and keys(before) <= keys(after)


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_format_1_run_finishes_at_no_new_charge(stored, name, monkeypatch):
    folder = Path("stopped", name)
    checkpoints = folder / "owner" / "checkpoints"
    before = Path(shutil.copytree(checkpoints, "before"))
    monkeypatch.setenv("PRIVORL_HOME", str(folder.resolve()))
    (charge,) = privorl.budget(None).charges
    assert charge.finished is None

    run = privorl.synthesize(**stored[name.partition("-")[0]], out=folder, resume=True)

    (after,) = privorl.budget(None).charges
    assert after.finished and (after.run_id, after.epsilon) == (charge.run_id, 10)
    assert privorl.verify(run).ok and len(run.synthetic()) == 12
    assert run.label.run_id == charge.run_id and run.label.epsilon <= 10
    if (before / "census.json").exists():
        frozen = json.loads((before / "census.json").read_text())["plan"]["mechanisms"]
        ran = run.label.model_dump()["mechanisms"]
        assert all(old.items() <= new.items() for old, new in zip(frozen, ran, strict=True))
    # An answer that was stored is never drawn again.
    for answer in ("census.json", "encoding.json", "shares.safetensors", "critic-calibration.safetensors"):
        if (before / answer).exists():
            assert (checkpoints / answer).read_bytes() == (before / answer).read_bytes()
    # Steps that were written off stay so.
    for training in ("model.safetensors", "critic.safetensors"):
        if (before / training).exists():
            old, new = load_file(before / training), load_file(checkpoints / training)
            assert new["updates"] - old["updates"] == new["spent"] - old["spent"]


def test_a_format_1_ledger_keeps_its_limits_and_its_spending(stored):
    book = privorl.budget("ledger.sqlite")
    assert (book.limits.epsilon, book.limits.delta, book.limits.unit) == (5, 1e-5, "trajectory")
    assert (book.spent.epsilon, book.spent.runs, book.remaining["epsilon"]) == (2, 1, 3)
    with pytest.raises(privorl.InputError, match="3 of the limit of 5"):
        privorl.synthesize(**stored["trajectory"], ledger="ledger.sqlite", out="refused")


def test_a_format_1_schema_reads_its_table(stored):
    data = privorl.load("visits.csv", "visits.toml")
    assert (len(data), data.steps, data.layout.actions[0].values) == (400, 1200, (0, 1, 2))
    assert np.array_equal(data.actions[:, 0], np.loadtxt("visits.csv", delimiter=",", skiprows=1, usecols=4))


@pytest.mark.parametrize("name", INTERFACE["functions"])
def test_released_parameters_keep_their_places_and_defaults(name):
    released = INTERFACE["functions"][name]
    now = inspect.signature(operator.attrgetter(name)(privorl)).parameters
    for place, (parameter, kind, default) in enumerate(released):
        assert default in (None, repr(now[parameter].default))
        if kind == "POSITIONAL_OR_KEYWORD":
            assert list(now)[place] == parameter and now[parameter].kind.name == kind
    required = {n for n, parameter in now.items() if parameter.default is parameter.empty}
    assert required <= {n for n, _, default in released if default is None}


def test_released_names_and_the_members_of_results_remain(stored):
    assert all(hasattr(privorl, name) for name in INTERFACE["names"])
    results = {
        "synthesize": privorl.sample("finished/transition", size=1, out="more"),
        "dry_run": privorl.synthesize(**stored["transition"], dry_run=True),
        "verify": privorl.verify("finished/table"),
        "budget": privorl.budget("ledger.sqlite"),
        "load": privorl.load("walks.npz"),
        "publish": privorl.publish("finished/table", "shared", yes=True),
    }
    for name, members in INTERFACE["results"].items():
        assert set(members) <= set(dir(results[name])), name


@pytest.mark.parametrize("name", INTERFACE["commands"])
def test_released_flags_remain_and_none_becomes_required(name):
    now = {p.opts[0]: p.required for p in typer.main.get_command(app).commands[name].params}
    released = dict(INTERFACE["commands"][name])
    assert released.keys() <= now.keys()
    assert all(released.get(flag) for flag, required in now.items() if required)
