"""The best of several runs costs all of them, so what is published leads with their total."""

import json
import math
import shutil
from pathlib import Path

import pandas as pd
import pytest
from release_parts import edit_label, make_release, rehash, tree
from released_files import unpack

import privorl
from privorl.privacy.plan import Fixed
from privorl.release.card import render_card
from privorl.run import ledger as ledgers


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A run with the id r1, whose ε is just under 2."""
    return make_release(tmp_path_factory.mktemp("run")).parent


@pytest.fixture
def run(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(original, Path("run"))


def spend(run_id, epsilon=2, source="owner-only-digest", ledger=None, unit="trajectory", **more):
    terms = {
        "source": source,
        "unit": unit,
        "epsilon": epsilon,
        "delta": 1e-6,
        "description": "/owner-only/run",
    }
    ledgers.charge(ledger and Path(ledger), run_id=run_id, **terms, **more)


def published(run, **options):
    """The total in a new copy, as `verify --json` gives it, and the card's first section."""
    copy = Path(f"copy-{len(list(Path().glob('copy-*')))}")
    privorl.publish(run, copy, yes=True, **options)
    result = privorl.verify(copy)
    assert result.problems == []
    return result.to_dict()["spent"], (copy / "README.md").read_text().split("\n## ")[0]


def figures(run, **options):
    spent, _ = published(run, **options)
    return spent["epsilon"], spent["runs"], spent["complete"]


@pytest.mark.parametrize("to", ["folder", "minari:clinic/walks-v0"])
def test_the_total_leads_the_question_and_the_card_and_names_no_data(run, to):
    spend("before", 0.1), spend("r1"), spend("unfinished and later", 0.2), spend("other", 5, "other data")
    before, questions = tree(run), []
    copy = Path(privorl.publish(run, to, confirm=lambda text: questions.append(text) or True).location)
    result = privorl.verify(copy)
    spent = result.to_dict()["spent"]
    assert result.ok and (spent["epsilon"], spent["delta"], spent["runs"]) == (2.3, 3e-6, 3)
    total, own = "All runs on the same data: ε = 2.3, δ = 3e-06", result.label.terms
    for text in questions[0], result.summary(), (copy / "README.md").read_text():
        assert 0 <= text.index(total) < text.index(own)
    assert not any(b"owner-only" in content for content in tree(copy).values())
    assert tree(run) == before and privorl.verify(run).to_dict()["spent"] is None


def test_a_run_without_privacy_is_disclosed_and_not_added(run):
    spend("r1"), spend("comparison", math.inf)
    spent, top = published(run)
    assert (spent["epsilon"], spent["runs"], spent["runs_without_privacy"]) == (2, 1, 1)
    assert "1 run(s) without privacy" in top


def test_a_total_over_different_units_is_for_the_smallest(run):
    spend("r1"), spend("steps", unit="transition")
    spent, top = published(run)
    assert (
        spent["units"] == ["transition", "trajectory"] and "protects one transition and nothing larger" in top
    )


@pytest.mark.parametrize("own", [None, "clinic.sqlite"])
def test_runs_on_the_same_data_count_whichever_ledger_they_name(run, own):
    for name in "clinic.sqlite", "study.sqlite":
        privorl.budget(name, limit_eps=50)
    spend("r1", ledger=own), spend("default", 1), spend("study", 4, ledger="study.sqlite")
    spend("same people", 8, "another extract", "study.sqlite"), spend("unrelated", 16, "other data")
    assert figures(run) == (15, 4, True)


def test_a_named_ledger_counts_whole_and_may_move(run, monkeypatch):
    privorl.budget("clinic.sqlite", limit_eps=50), privorl.budget("empty.sqlite", limit_eps=50)
    spend("r1", ledger="clinic.sqlite"), spend("mine", 1, "an extract", "clinic.sqlite")
    with monkeypatch.context() as colleague:
        colleague.setenv("PRIVORL_HOME", "colleague")
        spend("theirs", 4, "another extract", "clinic.sqlite")
    assert figures(run) == (7, 3, True)

    Path("clinic.sqlite").rename("moved.sqlite")
    spent, top = published(run)
    assert (spent["epsilon"], spent["complete"]) == (3, False) and "ε ≥ 3" in top and "not found" in top
    assert figures(run, ledger="moved.sqlite") == (7, 3, True)
    for wrong, cause in ("empty.sqlite", "does not hold run"), ("absent.sqlite", "no such ledger"):
        with pytest.raises(privorl.InputError, match=cause):
            privorl.publish(run, "out", yes=True, ledger=wrong)


def test_a_renyi_ledger_gives_the_sum_or_else_the_limit_that_it_enforces(run):
    privorl.budget("renyi.sqlite", limit_eps=5, limit_delta=1e-5, accounting="renyi")
    options = {"ledger": "renyi.sqlite", "fixed": [Fixed(name="count", epsilon=0.1)]}
    spend("r1", **options), spend("second", **options)
    assert figures(run) == (4, 2, True)
    spend("third", **options), spend("default", 0.5)
    assert privorl.budget("renyi.sqlite").spent.epsilon < 5
    spent, _ = published(run)
    assert (spent["epsilon"], spent["delta"], spent["runs"]) == (5.5, 1.1e-5, 4)


def test_a_moved_release_and_a_sample_count_as_their_run(run):
    spend("r1"), spend("second")
    more = privorl.sample(run, size=2, out="more")
    assert figures(more) == figures((run / "release").rename("moved")) == (4, 2, True)


def test_a_copy_that_is_published_again_or_sampled_never_claims_less(run, monkeypatch):
    spend("r1"), spend("second")
    privorl.publish(run, "first", yes=True)
    with monkeypatch.context() as recipient:
        recipient.setenv("PRIVORL_HOME", "recipient")
        privorl.publish("first", "again", yes=True)
        assert tree(Path("again")) == tree(Path("first"))
        assert figures(privorl.sample("first", size=2, out="more")) == (4, 2, True)
        assert not Path("recipient").exists()
    spend("third")
    assert figures("first") == (6, 3, True)


def test_with_no_ledger_the_card_says_that_there_may_be_more_runs(run):
    spent, top = published(run)
    assert (spent["epsilon"], spent["runs"]) == (privorl.verify(run).label.epsilon, 1)
    assert not spent["complete"] and "there may be more runs" in top


@pytest.mark.parametrize(
    ("change", "redraw", "problem"),
    [
        (lambda x: x["spent"].update(epsilon=2.0), False, "card:"),
        (lambda x: x["spent"].update(delta=1e-6), False, "card:"),
        (lambda x: x["spent"].update(runs=1), False, "card:"),
        (lambda x: x["spent"].update(complete=False), False, "card:"),
        (lambda x: x["spent"].update(runs_without_privacy=1), False, "card:"),
        (lambda x: x.pop("spent"), False, "card:"),
        (lambda x: x["spent"].update(epsilon=0.1), True, "does not cover this run"),
        (lambda x: x["spent"].update(delta=0.0), True, "does not cover this run"),
        (lambda x: x["spent"].update(units=["person"]), True, "does not cover this run"),
    ],
)
def test_an_edited_total_does_not_verify(run, change, redraw, problem):
    spend("r1"), spend("second")
    copy = Path(privorl.publish(run, "copy", yes=True).location)
    edit_label(copy, change)
    if redraw:
        result = privorl.verify(copy)
        (copy / "README.md").write_text(render_card(result.label, result.model.layout))
        rehash(copy, "README.md")
    (found,) = privorl.verify(copy).problems
    assert problem in found


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpack(2, tmp_path)


@pytest.mark.parametrize("name", ["table", "sites"])
def test_a_run_of_an_earlier_release_gets_its_total_too(stored, monkeypatch, name):
    monkeypatch.setenv("PRIVORL_HOME", f"finished/{name}")
    spend("rerun", 1, privorl.budget(None).charges[0].source, unit=privorl.budget(None).spent.unit)
    spent, top = published(f"finished/{name}")
    assert (spent["epsilon"], spent["runs"]) == (11, 2) and ("Other sites" in top) == (name == "sites")
    monkeypatch.setenv("PRIVORL_HOME", "another-machine")
    assert figures(f"finished/{name}", ledger=f"finished/{name}/ledger.sqlite") == (11, 2, True)


def test_an_earlier_run_finds_its_named_ledger_through_its_owners_folder(run):
    privorl.budget("clinic.sqlite", limit_eps=50)
    spend("r1", ledger="clinic.sqlite"), spend("second", ledger="clinic.sqlite")
    ledgers.default_ledger().unlink()
    (run / "owner").mkdir()
    (run / "owner/request.json").write_text(
        json.dumps({"terms": {"ledger": str(Path("clinic.sqlite").resolve())}})
    )
    assert figures(run) == figures(run / "release") == (4, 2, True)


@pytest.mark.slow
def test_a_file_that_is_saved_again_corrected_or_read_otherwise_is_the_same_data(stored):
    def synthesize(out, **changes):
        settings = stored["no_person"]["config"] | {"calibration": False}
        return privorl.synthesize(**stored["table"] | {"config": settings, "steps": 2} | changes, out=out)

    first, table = synthesize("first"), pd.read_csv("visits.csv")
    Path("other.toml").write_text(Path("visits.toml").read_text().replace("max = 120", "max = 99"))
    synthesize("second schema", schema="other.toml")
    table.to_csv("saved.csv", index=False, lineterminator="\r\n")
    synthesize("saved again", data="saved.csv")
    table[3:].to_csv("visits.csv", index=False)
    synthesize("corrected")
    assert figures(first) == (40, 4, True)
