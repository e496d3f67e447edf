"""A release compares itself with its own noisy measurements, and its stored tables are checked when read."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import toy
from release_parts import rehash

import privorl
from privorl.sampling.drawing import Draw
from privorl.sampling.output import released

pytestmark = pytest.mark.slow

LENGTHS = "how long episodes are"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checked")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRIVORL_HOME", str(folder / "home"))
        toy.seed_noise(patch)
        options = {"level": "trajectory", "eps": 10, "steps": 5, "config": toy.TINY, "size": 1000}
        return privorl.synthesize(toy.walks(2000), **options, out=folder / "run")


def grades(run):
    return {match.about: match.grade for match in run.label.match}


def test_a_faithful_release_says_so_on_its_card(run):
    assert grades(run)[LENGTHS] == grades(run)["how often episodes terminate"] == "close"
    assert "poor" not in grades(run).values() and "Poor match" not in run.summary()
    assert f"| {LENGTHS} | close |" in (run.release / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("fault", "about"),
    [
        (lambda data: data.select(np.argsort(data.lengths)[: len(data) // 2].repeat(2)), LENGTHS),
        (lambda data: replace(data, terminated=data.terminated & False), "how often episodes terminate"),
        (lambda data: replace(data, observations=np.abs(data.observations)), "the values of x"),
    ],
)
def test_a_fault_in_sampling_is_named_on_the_card_and_in_the_summary(
    run, fault, about, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "privorl.run.sample.released", lambda *given: Draw(fault(released(*given).episodes), 0)
    )
    faulty = privorl.sample(run, size=400, seed=0, out=tmp_path / "faulty")
    assert grades(faulty)[about] == "poor" and f"Poor match, {about}" in faulty.summary()
    assert f"| {about} | **poor** |" in (faulty.release / "README.md").read_text(encoding="utf-8")
    assert privorl.verify(faulty).ok


def test_a_small_sample_or_a_subgroup_is_not_judged(run, tmp_path):
    assert not privorl.sample(run, size=20, seed=0, out=tmp_path / "few").label.match
    assert not privorl.sample(run, size=150, where="x > 0", seed=0, out=tmp_path / "part").label.match


def test_even_a_model_that_has_learned_little_keeps_rewards_near_the_real_ones(run):
    # The real ones are uniform from 0 to 1, and a normal law with their deviation reaches from -0.5 to 1.5.
    rewards = run.synthetic().rewards
    assert -0.2 < rewards.min() < 0.05 and 0.95 < rewards.max() < 1.2


def certain(table):
    return [1.0] * len(table["shares"])


@pytest.mark.parametrize(
    "damage",
    [
        lambda tables: tables[0]["shares"].pop(),
        lambda tables: tables[0]["knots"][0].reverse(),
        lambda tables: tables[0].update(knots=[[0.0]], shares=[1.0]),
        lambda tables: tables[0].update(columns=[0, 1]),
        lambda tables: tables[0].update(columns=[6]),
        lambda tables: tables[0].update(columns=[-1]),
        lambda tables: tables[0].update(columns=[3], chances=certain(tables[0])),  # of an action
        lambda tables: tables[0].update(chances=[0.5]),
        lambda tables: tables[0].update(chances=[2.0, *certain(tables[0])[1:]]),
        lambda tables: tables[0].update(noise=-1),
        lambda tables: tables[0].update(note="hidden"),
        lambda tables: tables.extend([tables[0]] * 100),
    ],
)
def test_a_damaged_table_is_refused(run, damage, tmp_path):
    release = shutil.copytree(run.release, tmp_path / "copy")
    model = json.loads((release / "model.json").read_text(encoding="utf-8"))

    def store():
        (release / "model.json").write_text(json.dumps(model))
        rehash(release, "model.json")

    store()
    assert privorl.verify(release).ok
    damage(model["tables"])
    store()
    assert "model.json" in " ".join(privorl.verify(release).problems)
    with pytest.raises(privorl.PrivorlError, match="does not verify"):
        privorl.sample(release, size=3, out=tmp_path / "more")
