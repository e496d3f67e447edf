"""Edits to a release whose hashes are then recomputed. Each is tried on the first format and today's."""

import json
import re
import shutil
from dataclasses import replace as changed
from pathlib import Path

import h5py
import numpy as np
import pytest
from release_parts import NOT_PRIVATE, edit_label, make_release, rehash
from safetensors.numpy import load_file, save_file

import privorl
from privorl.errors import PrivorlError
from privorl.privacy.plan import Fixed, Gaussian, Plan, total_epsilon
from privorl.release import claims
from privorl.release.card import render_card
from privorl.release.label import FORMAT, read_label
from privorl.release.model import open_model
from privorl.release.verify import require_verified, verify

FORMAT_1 = Path(__file__).parent / "released/release-1"
EPISODES, METADATA, WEIGHTS = "data/main_data.hdf5", "data/metadata.json", "model.safetensors"


@pytest.fixture(scope="module", params=[1, FORMAT])
def original(request, tmp_path_factory):
    """One table's model, with its release as stored and as written today."""
    if request.param == 1:
        return FORMAT_1
    return privorl.sample(FORMAT_1, size=5, seed=0, out=tmp_path_factory.mktemp("run")).release


@pytest.fixture
def release(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def only_problem(release):
    for name in json.loads((release / "privacy.json").read_text())["files"]:
        rehash(release, name)
    (problem,) = verify(release).problems
    return problem


def edit_json(path, change):
    content = json.loads(path.read_text(encoding="utf-8"))
    change(content)
    path.write_text(json.dumps(content))


def check_plan(label, model, mechanisms):
    """As if both the label and the model listed these mechanisms."""
    update = {"mechanisms": mechanisms}
    return claims.check_model(label.model_copy(update=update), changed(model, **update))


def redraw_card(release):
    card = render_card(read_label(release), open_model(release).layout)
    (release / "README.md").write_text(card, encoding="utf-8")


def test_a_category_renamed_in_the_model_and_the_card_fails(release):
    model = release / "model.json"
    model.write_text(model.read_text(encoding="utf-8").replace('"north"', '"west"', 1), encoding="utf-8")
    redraw_card(release)
    assert "does not record the layout" in only_problem(release)


def test_both_formats_verify_unedited(release):
    redraw_card(release)
    assert verify(release).problems == []


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "problem"),
    [
        ("README.md", r"at most [\d.]+%", "at most 2%", "card: README.md, line"),
        ("README.md", r"(?s)\A(.*)\Z", r"<!-- \1 -->\nε = 0.1", "card: README.md, line 1,"),
        ("README.md", r"(?s)### Not covered.*(?=### Checking)", "", "card: "),
        ("README.md", r"import d3rlpy", "import other", "card: "),
        ("README.md", r"\Z", "Nobody can be identified.", "card: "),
        ("model.json", r"(?s).+", "{}", "model: "),
        ("model.json", r"\A\{", '{"rows": [1],', "model: "),
        ("model.json", r"\A\{", '{"origin": "",', "other fields"),
        ("model.json", r'"mean": [\d.]+', '"mean": NaN', "NaN is not JSON"),
        ("model.json", r'"mean": [\d.]+', '"mean": 1e999', "model: "),
        ("model.json", r'"width": 16', '"width": 24', "another shape"),
        ("model.json", r'"width": 16, "depth": 1', '"width": 4096, "depth": 24', "is missing"),
        ("model.json", r'"scales": \[', '"scales": [{}, ', "model.json is missing or damaged"),
        ("model.json", r'"steps": 20', '"steps": 2000', "disagree on the settings steps"),
        ("model.json", r'"warnings": \[', '"warnings": ["δ is too large"', "leaves out a warning"),
        (METADATA, r"\A\{", '{"author": "Ann",', '"author" in data/metadata.json should be absent'),
        (METADATA, r"\A\{", '{"env_spec": "{}",', '"env_spec"'),
        (METADATA, r'(?<=\\"n\\": )41', "99", '"action_space"'),
        (METADATA, r'(?<="privorl": "\{)', r'\\"people\\":[0,0,1,2,3],', "and that alone"),
        ("synthetic.csv", r"\Apatient", "name", "the schema's columns"),
        ("synthetic.csv", r"\n0,", r"\n4711,", "line 2, is not the data"),
        ("synthetic.csv", r"north|south|city", "Oslo", "line 2, is not the data"),
        ("synthetic.csv", r"(north|south|city),", r"\1,1", "line 2, is not the data"),
        ("synthetic.csv", r".*\n\Z", "", "is not the data"),
        ("synthetic.csv", r"(.*\n)\Z", r"\1\1", "is not the data"),
    ],
)
def test_an_edited_text_fails(release, name, pattern, replacement, problem):
    text, count = re.subn(pattern, replacement, (release / name).read_text(encoding="utf-8"), count=1)
    assert count
    (release / name).write_text(text, encoding="utf-8")
    assert problem in only_problem(release)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda x: x["scales"][0].update(what="a whole family"), "the scales are not those"),
        (lambda x: x.update(unit="trajectory"), "the scales are not those"),
        (lambda x: x["attack"].update(false_positive_rate=0.5), "false-positive rate"),
        (lambda x: x.update(neighbours="Any two data sets."), '"neighbours"'),
        (lambda x: x.update(domain="All files."), '"domain"'),
        (lambda x: x.update(trust_model="Local."), '"trust_model"'),
        (lambda x: x["not_covered"].pop(), '"not_covered"'),
        (lambda x: x["treated_as_public"].pop(), '"treated_as_public"'),
        (lambda x: x["descriptions"].update(model="Encrypted."), '"descriptions"'),
        (lambda x: x["settings"].update(steps=2), "disagree on the settings steps"),
        (lambda x: x["settings"].update(epsilon=0.1), "disagree on the settings epsilon"),
        (lambda x: x.update(episodes_per_unit=9.0), '"episodes_per_unit"'),
        (lambda x: x["versions"].update(minari="0.4.0"), '"minari_version"'),
    ],
)
def test_an_edited_label_fails_even_with_a_card_to_match(release, change, problem):
    edit_label(release, change)
    redraw_card(release)
    assert problem in only_problem(release)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.update(created="<!--"),
        lambda x: x["versions"].update(torch="2 <!--"),
        lambda x: x.update(note="ε is 0.1 in practice"),
        lambda x: x["attack"].update(in_practice=0.01),
    ],
)
def test_a_label_has_no_room_for_markup_or_other_claims(release, change):
    edit_label(release, change)
    assert "not a valid label" in only_problem(release)


def test_a_label_that_claims_another_format_fails(release):
    edit_label(release, lambda x: x.update(format=2))
    redraw_card(release)
    assert any(problem.startswith("claims:") for problem in verify(release).problems)


def test_a_cheaper_plan_fails_even_with_every_figure_worked_out_again(tmp_path):
    mechanisms = read_label(make_release(tmp_path / "honest")).mechanisms
    cheaper = tuple(m.model_copy(update={"steps": 1}) if m.name == "model" else m for m in mechanisms)
    plan = Plan(unit="trajectory", epsilon=total_epsilon(cheaper, 1e-6), delta=1e-6, mechanisms=cheaper)
    assert "do not fit the 4 steps" in only_problem(make_release(tmp_path, plan=plan))


@pytest.mark.parametrize(
    ("name", "change", "problem"),
    [
        *((name, None, f"no mechanism for {name}") for name in ("count", "shares", "lengths", "critic")),
        ("moments", {"sample_rate": 0.01}, "on all the data"),
        ("categories", {"epsilon": 0.0}, "an ε of its own"),
        ("categories", {"delta": 0.0}, "a δ of its own"),
        ("model", {"steps": 19}, "do not fit the 20 steps"),
        ("critic", {"steps": 1}, "do not fit the 20 steps"),
    ],
)
def test_the_mechanisms_must_cover_the_work_that_the_model_shows(original, name, change, problem):
    label = read_label(original)
    kept = [m for m in label.mechanisms if m.name != name]
    kept += [m.model_copy(update=change) for m in label.mechanisms if m.name == name and change]
    with pytest.raises(ValueError, match=problem):
        claims.check_model(label.model_copy(update={"mechanisms": tuple(kept)}), open_model(original))


@pytest.mark.parametrize(
    ("vote", "threshold", "problem"),
    [
        ({"name": "other"}, {}, "no mechanism for categories"),
        ({"sample_rate": 0.1}, {}, "on all the data"),
        ({}, {"delta": 0}, "a δ of its own"),
        ({}, {"name": "other"}, "an ε of its own"),
    ],
)
def test_a_gaussian_vote_on_categories_needs_both_of_its_parts(tmp_path, vote, threshold, problem):
    label, model = read_label(release := make_release(tmp_path)), open_model(release)

    def check(vote, threshold):
        vote = Gaussian(**{"name": "categories", "noise_multiplier": 9} | vote)
        threshold = Fixed(**{"name": "category-threshold", "epsilon": 2e-7, "delta": 1e-7} | threshold)
        mechanisms = (*label.mechanisms, vote, threshold)
        return check_plan(label, model, mechanisms)

    assert check({}, {})
    with pytest.raises(ValueError, match=problem):
        check(vote, threshold)


def test_steps_that_went_from_the_discriminator_to_the_model_are_covered(tmp_path):
    label, model = read_label(release := make_release(tmp_path, purposes={})), open_model(release)
    others = [m for m in label.mechanisms if m.name != "model"]

    def check(**steps):
        training = (Gaussian(name=name, noise_multiplier=2, steps=count) for name, count in steps.items())
        return check_plan(label, model, (*others, *training))

    assert check(model=6) and check(model=3, critic=1)
    with pytest.raises(ValueError, match="do not fit"):
        check(model=2, critic=1)


@pytest.mark.slow
@pytest.mark.parametrize("purposes", [{"model": "Trains."}, {}])
def test_a_label_cannot_leave_out_a_mechanism_that_verify_has_never_heard_of(tmp_path, purposes):
    plan = read_label(make_release(tmp_path / "short")).plan
    mechanisms = (*plan.mechanisms, Gaussian(name="new", noise_multiplier=9))
    longer = Plan(unit=plan.unit, epsilon=total_epsilon(mechanisms, 1e-6), delta=1e-6, mechanisms=mechanisms)
    honest = make_release(tmp_path / "honest", plan=longer, purposes=purposes)
    assert verify(honest).problems == []
    forged = make_release(tmp_path / "forged", plan=plan, purposes=purposes)
    shutil.copy(honest / "model.json", forged)
    assert "disagree on the mechanisms" in only_problem(forged)


def test_a_unit_that_the_model_rules_out_fails(tmp_path):
    plan = read_label(make_release(tmp_path / "steps", "transition")).plan
    assert "cannot have the transition" in only_problem(make_release(tmp_path, plan=plan))
    release = shutil.copytree(FORMAT_1, tmp_path / "table")
    edit_json(release / "model.json", lambda x: x["encoding"]["layout"]["table"].update(person=None))
    with pytest.raises(ValueError, match="names no person"):
        claims.check_model(read_label(release), open_model(release))


def replace(group, name, array, **options):
    del group[name]
    group.create_dataset(name, data=array, **options)


def link(group, name, target):
    del group[name]
    group[name] = h5py.SoftLink(target)


def fill(group, name, value):
    group[name][0] = value


ARRAY_EDITS = [
    (lambda g: g.create_dataset("real", data=[1.0]), "real in /"),
    (lambda g: g.create_group("infos"), "infos in /"),
    (lambda g: g.attrs.update(note="x"), "attributes"),
    (lambda g: g.file.attrs.update(note="x"), "attributes"),
    (lambda g: g["rewards"].attrs.update(note="x"), "has attributes"),
    (lambda g: fill(g, "rewards", np.nan), "not finite"),
    (lambda g: fill(g, "observations", np.inf), "is infinite"),
    (lambda g: replace(g, "observations", np.tile(g["observations"], 2)), "has rows of shape"),
    (lambda g: replace(g, "rewards", g["rewards"][()].astype("S9")), "not an array of numbers"),
    (lambda g: replace(g, "rewards", None, shape=g["rewards"].shape, dtype="f4"), "or not at all"),
]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        *ARRAY_EDITS,
        (lambda g: g.file.create_dataset("real", data=[1.0]), "found 6 episodes"),
        (lambda g: g.attrs.update(id=7), "other attributes"),
        (lambda g: g.attrs.update(id=[1, 4711]), "other attributes"),
        (lambda g: link(g, "actions", "/episode_0/actions"), "is a link"),
        (lambda g: replace(g, "rewards", np.full(g["rewards"].shape, np.inf)), "not finite"),
        (lambda g: fill(g, "actions", 7), "not among its declared values"),
        (lambda g: replace(g, "truncations", g["terminations"][()]), "one flag"),
    ],
)
def test_edited_episodes_fail(release, change, problem):
    with h5py.File(release / EPISODES, "a") as file:
        change(file["episode_1"])
    assert problem in only_problem(release)


@pytest.mark.slow
@pytest.mark.parametrize(("change", "problem"), ARRAY_EDITS)
def test_edited_transitions_fail(tmp_path, change, problem):
    release = make_release(tmp_path, "transition")
    with h5py.File(release / "transitions.hdf5", "a") as file:
        change(file)
    assert problem in only_problem(release)


def test_a_table_cannot_be_taken_away(release):
    (release / "synthetic.csv").unlink()
    edit_label(release, lambda label: label["files"].pop("synthetic.csv"))
    assert "synthetic.csv belongs" in only_problem(release)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda x, name, _: x[name].fill(np.nan), "not finite"),
        (lambda x, name, _: x[name].fill(-np.inf), "not finite"),
        (lambda x, name, _: x.update({name: x[name][1:]}), "another shape"),
        (lambda x, name, _: x.update({name: x[name].astype(np.float64)}), "or type"),
        (lambda x, name, _: x.pop(name), "is missing"),
        (lambda x, name, _: x.update(rows=x[name]), "rows is no part"),
        (lambda x, name, header: header.update(note="x"), "other metadata"),
    ],
)
def test_edited_weights_fail(release, change, problem):
    tensors, header = load_file(release / WEIGHTS), {"format": "pt", "privorl_format": "1"}
    change(tensors, max(name for name in tensors if name.endswith("weight")), header)
    save_file(tensors, release / WEIGHTS, header)
    assert problem in only_problem(release)


def test_a_run_without_privacy_can_be_built_on_only_while_it_is_intact(tmp_path):
    release = make_release(tmp_path, plan=NOT_PRIVATE)
    require_verified(release)
    edit_label(release, lambda label: label.update(epsilon=1.0))
    with pytest.raises(PrivorlError, match="claims a guarantee"):
        require_verified(release)
