"""What earlier versions stored or offered must keep working. Stopped runs are in test_resume.py."""

import inspect
import json
import operator
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer
from onnx.reference import ReferenceEvaluator
from released_files import RELEASED, unpack
from safetensors.numpy import load_file
from scipy.spatial.distance import cdist

import privorl
from privorl.cli.commands import app

INTERFACES = {format: json.loads((RELEASED / f"interface-{format}.json").read_text()) for format in (1, 2)}
# What each finished run of format 2 has in its model.
FEATURES = {
    "trajectory": {"laws"},
    "transition": {"laws", "critic"},
    "critic": {"critic"},
    "sites": {"sites"},
    "table": {"declared rules", "rules", "times", "calibration"},
    "subgroup": {"declared rules", "rules", "times", "calibration"},
    "no_person": {"declared rules", "rules", "times", "calibration"},
    "table_transition": {"declared rules", "calibration"},
}
FINISHED = [(1, "trajectory"), (1, "transition"), (1, "table"), *((2, name) for name in FEATURES)]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Unpacks a format's files into the working folder, and gives the options of its runs."""
    monkeypatch.chdir(tmp_path)
    return lambda format: unpack(format, tmp_path)


def pinned(part):
    return [(format, name) for format, interface in INTERFACES.items() for name in interface[part]]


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


@pytest.mark.slow
@pytest.mark.parametrize(("format", "name"), FINISHED)
def test_a_finished_run_verifies_loads_samples_and_publishes(stored, format, name):
    stored(format)
    run = f"finished/{name}"
    original = privorl.verify(run)
    assert original.problems == [] and original.label.format == format
    data = privorl.load(run)
    assert len(data) == 12
    more = privorl.sample(run, size=20, out="more")
    assert privorl.verify(more).ok and more.label.plan == original.label.plan
    assert len(more.synthetic()) == 20 and more.synthetic().layout == data.layout
    privorl.publish(run, "shared", yes=True)
    shared = privorl.verify("shared")
    assert shared.problems == [] and shared.label.plan == original.label.plan
    assert shared.label.files | {"README.md": ""} == original.label.files | {"README.md": ""}


def features(release):
    model = json.loads((release / "model.json").read_text(encoding="utf-8"))
    encoding = model["encoding"]
    found = {name: encoding[name] for name in ("laws", "rules", "times")}
    found["declared rules"] = (encoding["layout"]["table"] or {}).get("rules")
    found["critic"] = any(name.startswith("critic.") for name in load_file(release / "model.safetensors"))
    found |= {"calibration": model["calibration"], "sites": model["sites"] > 1}
    return {name for name, value in found.items() if value}


def steps(arrays):
    names = "observations", "actions", "rewards", "next_observations"
    return np.nan_to_num(np.column_stack([arrays[name] for name in names]), nan=-1)


@pytest.mark.slow
@pytest.mark.parametrize("name", FEATURES)
def test_a_format_2_model_gives_the_samples_that_it_gave(stored, name):
    """Another CPU rounds otherwise, which can tip a choice and so change a few episodes altogether."""
    stored(2)
    more = privorl.sample(f"finished/{name}", size=60, seed=7, out="more")
    assert features(Path("finished", name, "release")) == features(more.release) == FEATURES[name]
    then, now = steps(np.load(f"samples/{name}.npz")), steps(vars(more.synthetic()))
    spread = then.std(0) + 1e-6
    nearest = cdist(now / spread, then / spread, "chebyshev").min(1)
    assert (nearest < 0.01).mean() > 0.75


def test_a_data_set_in_minaris_store_still_loads_and_verifies(stored, monkeypatch):
    stored(2)
    monkeypatch.setenv("MINARI_DATASETS_PATH", "published")
    assert privorl.verify("published/pinned/circles-v0").problems == []
    assert np.array_equal(
        privorl.load("pinned/circles-v0").rewards, privorl.load("finished/trajectory").rewards
    )


@pytest.mark.slow
@pytest.mark.parametrize(("format", "name", "agent"), [(1, "transition", None), (2, "trajectory", "bc")])
def test_a_run_is_evaluated_against_its_recorded_source(stored, format, name, agent):
    stored(format)
    path = Path("finished", name, "owner/evaluation.json")
    before = json.loads(path.read_text())
    result = privorl.evaluate(f"finished/{name}", agent=agent, seeds=1, updates=5)
    assert "has changed since" not in result.summary()
    after = json.loads(path.read_text())
    # Whatever reads the stored file still finds every key.
    assert after["format"] == before["format"] and keys(before) <= keys(after)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "notes"), [("no_person", 0), ("table_transition", 1)])
def test_a_table_with_no_person_or_with_no_times_of_its_own_is_evaluated(stored, monkeypatch, name, notes):
    stored(2)
    monkeypatch.setattr("privorl.evaluation.evaluate.render", lambda *_: "")
    result = privorl.evaluate(f"finished/{name}", no_agents=True)
    assert result.comparisons and ["so it is not compared" in note for note in result.notes] == [True] * notes


@pytest.mark.slow
def test_a_policy_file_gives_its_actions_and_a_new_one_is_used_in_the_same_way(stored):
    stored(2)
    recorded = np.load("policy.npz")
    policy = privorl.evaluate("finished/trajectory", agent="bc", seeds=1, updates=5).policy()
    policy.save("new.onnx")
    old, new = onnx.load("policy.onnx"), onnx.load("new.onnx")
    inputs = {"observations": recorded["observations"]}
    assert len(set(recorded["actions"])) > 1
    for model, expected in (old, recorded["actions"]), (new, policy(recorded["observations"])):
        (actions,) = ReferenceEvaluator(model).run(["actions"], inputs)
        assert np.array_equal(actions[:, 0], expected)
    then, now = (json.loads(model.metadata_props[0].value) for model in (old, new))
    assert then.items() <= now.items()


def test_a_format_1_ledger_keeps_its_limits_and_its_spending(stored):
    runs = stored(1)
    book = privorl.budget("ledger.sqlite")
    assert (book.limits.epsilon, book.limits.delta, book.limits.unit) == (5, 1e-5, "trajectory")
    assert (book.spent.epsilon, book.spent.runs, book.remaining["epsilon"]) == (2, 1, 3)
    with pytest.raises(privorl.InputError, match="3 of the limit of 5"):
        privorl.synthesize(**runs["trajectory"], ledger="ledger.sqlite", out="refused")


@pytest.mark.slow
@pytest.mark.parametrize(("accounting", "spent", "limits"), [("sum", 4, [4, 5]), ("renyi", 3.28072, [5])])
def test_a_format_2_ledger_keeps_its_limits_and_its_spending(stored, accounting, spent, limits):
    runs, ledger = stored(2), f"{accounting}.sqlite"
    before = Path(ledger).read_bytes()
    book = privorl.budget(ledger)
    assert Path(ledger).read_bytes() == before
    assert (book.accounting, book.spent.runs, book.limits.delta) == (accounting, 2, 1e-5)
    assert book.spent.epsilon == pytest.approx(spent, abs=1e-5)
    assert [each.epsilon for each in book.history] == limits
    with pytest.raises(privorl.InputError, match="limit of 5"):
        privorl.synthesize(**runs["quick"] | {"eps": 4.5}, ledger=ledger, out="refused")
    privorl.synthesize(**runs["quick"] | {"eps": 1}, ledger=ledger, out="admitted")
    assert privorl.budget(ledger).charges[:-1] == book.charges


def test_a_format_1_schema_reads_its_table(stored):
    stored(1)
    data = privorl.load("visits.csv", "visits.toml")
    assert (len(data), data.steps, data.layout.actions[0].values) == (400, 1200, (0, 1, 2))
    assert np.array_equal(data.actions[:, 0], np.loadtxt("visits.csv", delimiter=",", skiprows=1, usecols=4))


@pytest.mark.parametrize("schema", ["visits.toml", "no-person.toml"])
def test_a_schema_with_rules_and_words_reads_its_table(stored, schema):
    stored(2)
    data = privorl.load("visits.csv", schema)
    assert (len(data), data.steps, data.layout.table.rules) == (1500, 4500, ("cost >= dose",))
    assert np.array_equal(data.rewards, np.loadtxt("visits.csv", delimiter=",", skiprows=1, usecols=7))


@pytest.mark.parametrize(("format", "name"), pinned("functions"))
def test_released_parameters_keep_their_places_and_defaults(format, name):
    released = INTERFACES[format]["functions"][name]
    now = inspect.signature(operator.attrgetter(name)(privorl)).parameters
    for place, (parameter, kind, default) in enumerate(released):
        # Three seeds gave no trustworthy share, so `evaluate` now finds the number that it needs.
        assert default in (None, repr(now[parameter].default)) or (name, parameter) == ("evaluate", "seeds")
        if kind == "POSITIONAL_OR_KEYWORD":
            assert list(now)[place] == parameter and now[parameter].kind.name == kind
    required = {n for n, parameter in now.items() if parameter.default is parameter.empty}
    assert required <= {n for n, _, default in released if default is None}


@pytest.mark.slow
@pytest.mark.parametrize("format", INTERFACES)
def test_released_names_and_the_members_of_results_remain(stored, format):
    runs = stored(1)
    assert all(hasattr(privorl, name) for name in INTERFACES[format]["names"])
    results = {
        "synthesize": privorl.sample("finished/transition", size=1, out="more"),
        "dry_run": privorl.synthesize(**runs["transition"], dry_run=True),
        "verify": privorl.verify("finished/table"),
        "budget": privorl.budget("ledger.sqlite"),
        "load": privorl.load("walks.npz"),
        "publish": privorl.publish("finished/table", "shared", yes=True),
    }
    for name, members in INTERFACES[format]["results"].items():
        assert set(members) <= set(dir(results[name])), name
    for name, fields in INTERFACES[format].get("json", {}).items():
        assert set(fields) <= results[name].to_dict().keys(), name


@pytest.mark.parametrize(("format", "name"), pinned("commands"))
def test_released_flags_remain_and_none_becomes_required(format, name):
    now = {p.opts[0]: p.required for p in typer.main.get_command(app).commands[name].params}
    released = dict(INTERFACES[format]["commands"][name])
    assert released.keys() <= now.keys()
    assert all(released.get(flag) for flag, required in now.items() if required)
