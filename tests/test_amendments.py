"""A charged run can always be finished, and no noisy answer is drawn twice for that."""

import shutil

import gymnasium
import numpy as np
import pytest
from toy_visits import QUICK, SCHEMA, arrays, charges, released, stop_at, table

import privorl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("seeded_noise")]
WRITING, TRAINING = "privorl.run.sample.write_release", "privorl.privacy.dpsgd.DpSgd.step"


def answers(run):
    paths = [*run.glob("owner/checkpoints/*-[0-9]*.safetensors"), *run.glob("owner/checkpoints/own-*")]
    return {path.name: path.read_bytes() for path in paths if not path.name.startswith("samples")}


def finish(data, out, **options):
    before = answers(out)
    run = privorl.synthesize(data, **options, out=out, resume=True)
    assert privorl.verify(run).ok and [bool(charge.finished) for charge in charges()] == [True]
    assert before.items() <= answers(out).items()
    return run


@pytest.fixture
def unlucky(monkeypatch):
    """Stands for noise that defeats a run which its owner's data showed to be hopeful."""
    monkeypatch.setattr("privorl.run.synthesize.refuse_hopeless", lambda _: None)


@pytest.mark.parametrize("place", [TRAINING, WRITING])
def test_a_stopped_run_takes_corrected_rules_and_added_bounds(place, tmp_path):
    table().to_csv(path := tmp_path / "visits.csv", index=False)
    public = table(30, seed=1).assign(id=lambda data: data.id + 1000)
    options = QUICK | {"out": tmp_path / "run", "public": public}
    stop_at(place, path, schema=SCHEMA | {"rules": ["r < 1"]}, **options)
    schema = SCHEMA | {
        "rules": ["r > 0"],
        "observations": SCHEMA["observations"] | {"x": {"min": 46, "max": 55}},
    }
    stop_at(WRITING, path, schema=schema, resume=True, **options)
    found = released(finish(path, schema=schema, **options))
    assert found.r.min() > 0 and found.r.max() > 1 and found.x.between(46, 55).all()


def test_nothing_else_may_change_along_with_a_rule(tmp_path):
    options = QUICK | {"out": tmp_path / "run"}
    bounded = SCHEMA | {"observations": {"x": {"min": 0}}}
    stop_at(TRAINING, table(), schema=bounded, **options)
    corrected = bounded | {"rules": ["x > 10"]}
    for data, changes in [
        (table(seed=1), {}),
        (table(), {"observations": {"x": {}}}),
        (table(), {"observations": {"x": {"min": 0, "missing": True}}}),
        (table(), {"person": False, "episode": "id"}),
        (table(), {"max_steps": 2}),
    ]:
        with pytest.raises(privorl.InputError, match="has changed"):
            privorl.synthesize(data, schema=corrected | changes, resume=True, **options)
    finish(table(), schema=corrected, **options)


def test_a_table_whose_range_noise_hid_is_finished_with_bounds(tmp_path, unlucky):
    data, schema = table(20), SCHEMA | {"observations": {"x": {}}}
    options = QUICK | {"eps": 0.5, "out": tmp_path / "run"}
    for resume in (False, True):
        with pytest.raises(privorl.InputError, match=r'range of "x".*--resume'):
            privorl.synthesize(data, schema=schema, resume=resume, **options)
    assert not (tmp_path / "run/release").exists()
    schema |= {"observations": {"x": {"min": 30, "max": 70}}, "time": {"column": "t", "min": 0, "max": 30}}
    found = released(
        finish(data, schema=schema | {"reward": {"column": "r", "min": -3, "max": 4}}, **options)
    )
    assert 40 < found.x.mean() < 60 and found.x.std() > 2


def test_arrays_whose_values_and_ranges_noise_hid_are_finished_with_an_environment(tmp_path, unlucky):
    class Room(gymnasium.Env):
        observation_space, action_space = (
            gymnasium.spaces.Box(-5, 5, (2,), float),
            gymnasium.spaces.Discrete(2),
        )

    data, options = arrays(20, discrete=True), QUICK | {"eps": 0.5, "out": tmp_path / "run"}
    with pytest.raises(privorl.InputError, match=r"--env.*--resume"):
        privorl.synthesize(data, **options)
    with pytest.raises(privorl.InputError, match=r'range of "reward".*--resume'):
        privorl.synthesize(data, env=Room(), resume=True, **options)
    found = finish(data, env=Room(), bounds="reward=-4:4", **options).synthetic()
    assert found.layout.actions[0].values == (0, 1) and set(found.actions[:, 0]) == {0, 1}
    assert 1 < np.abs(found.observations).max() <= 5


def test_an_environment_can_be_added_after_training(tmp_path):
    data, options = arrays(discrete=True), QUICK | {"out": tmp_path / "run"}
    data["observations"] = np.tile(data["observations"] / 20, 2).astype(np.float32)
    stop_at(WRITING, data, **options)
    assert "CartPole-v1" in finish(data, env="CartPole-v1", **options).synthetic().layout.env_spec


def test_a_resumed_run_has_the_label_of_one_that_never_stopped(tmp_path):
    data, options = table(), QUICK | {"level": "transition", "schema": SCHEMA}
    first = privorl.synthesize(table(seed=1), **options, out=tmp_path / "first")
    whole = privorl.synthesize(data, **options, public=first, out=tmp_path / "whole")
    stop_at(WRITING, data, **options, public=first, out=tmp_path / "run")
    resumed = privorl.synthesize(data, **options, public=first, out=tmp_path / "run", resume=True)
    same = {"reading", "unit", "level", "earlier_releases", "public_data", "delta"}
    assert resumed.label.model_dump(include=same) == whole.label.model_dump(include=same)
    assert resumed.label.earlier_releases


def test_two_copies_of_a_stopped_run_give_one_release(tmp_path):
    stop_at(TRAINING, arrays(), **QUICK, out=tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    # This one has drawn all its noise, and the ledger does not yet show a release.
    stop_at(WRITING, arrays(), **QUICK, out=tmp_path / "run", resume=True)
    with pytest.raises(privorl.InputError):
        privorl.synthesize(arrays(), **QUICK, out=tmp_path / "copy", resume=True)
    finish(arrays(), tmp_path / "run", **QUICK)
    with pytest.raises(privorl.InputError):
        privorl.synthesize(arrays(), **QUICK, out=tmp_path / "copy", resume=True)
    assert not (tmp_path / "copy/release").exists()
