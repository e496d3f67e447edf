"""What is declared about arrays reaches every command and the release."""

import contextlib
import sqlite3
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
import toy
from released_files import unpack
from test_episode_files import edit_metadata, episode, write_minari
from test_flat_files import steps, write
from typer.testing import CliRunner

import privorl
from privorl import sources
from privorl.cli.commands import app
from privorl.data.fingerprint import fingerprint
from privorl.errors import InputError

pytestmark = pytest.mark.slow

QUICK = {"eps": 10, "config": toy.TINY, "steps": 2, "size": 8}


def test_declared_actions_reach_every_command(tmp_path, seeded_noise, monkeypatch):
    rows = np.arange(600)
    path = write(tmp_path / "a.npz", steps(600, actions=rows % 2.0, timeouts=rows % 3 == 2))
    shown = CliRunner().invoke(app, ["inspect", str(path), "--actions", "discrete"]).output
    assert "action: category, 2 values" in shown and "discrete, by --actions" in shown

    options = QUICK | {"level": "trajectory", "out": tmp_path / "run"}
    run = privorl.synthesize(path, actions="discrete", **options)
    assert run.synthetic().layout.actions[0].values == (0, 1)
    assert run.label.reading["actions"] == "discrete, by --actions"
    with pytest.raises(InputError, match="began with --actions discrete"):
        privorl.synthesize(path, resume=True, **options)
    assert privorl.synthesize(path, actions="discrete", resume=True, **options) == run
    assert not privorl.evaluate(run, seeds=1, updates=2).notes
    with pytest.raises(InputError, match="of type number"):
        privorl.evaluate(run, actions="continuous")
    with pytest.raises(InputError, match="discrete but holds"):
        privorl.audit(steps(), level="transition", eps=1, actions="discrete")


@pytest.mark.parametrize("level", ["transition", "trajectory"])
def test_a_person_array_is_the_releases_unit(tmp_path, level):
    arrays = steps(600, person=np.arange(600) % 100, terminals=np.arange(600) % 7 == 0)
    run = privorl.synthesize(arrays, level=level, out=tmp_path / "run", **QUICK)
    assert run.label.unit == "person" and privorl.verify(run).ok


def test_a_stopped_run_finishes_at_no_new_charge_once_its_person_is_settled(tmp_path, monkeypatch):
    options = unpack(1, tmp_path)["transition"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRIVORL_HOME", str(folder := tmp_path / "stopped" / "transition-model"))
    # Version 0.1.0 left this array unread. The ledger is made to name the file that holds it.
    np.savez("walks.npz", **dict(np.load("walks.npz")), visitor=np.arange(2000) // 10)
    with contextlib.closing(sqlite3.connect(folder / "ledger.sqlite")) as ledger, ledger:
        ledger.execute("UPDATE runs SET source = ?", [sha256(Path("walks.npz").read_bytes()).hexdigest()])
    before = privorl.budget(None).spent
    with pytest.raises(InputError, match="--person visitor"):
        privorl.synthesize(**options, out=folder, resume=True)
    run = privorl.synthesize(**options, person="none", out=folder, resume=True)
    assert run.label.reading["people"] == "none, by --person" and privorl.verify(run).ok
    assert privorl.budget(None).spent.epsilon == before.epsilon > 0


def test_an_unread_id_stops_a_run_before_its_charge_and_the_options_reach_every_command(
    tmp_path, seeded_noise
):
    rows = np.arange(1800)
    arrays = steps(1800, timeouts=rows % 3 == 2, visitor=rows // 6)
    path = write(tmp_path / "a.npz", {"gain" if name == "rewards" else name: a for name, a in arrays.items()})
    shown = CliRunner().invoke(app, ["inspect", str(path), "--names", "rewards=gain"]).output
    assert "--person visitor" in shown
    options = QUICK | {
        "level": "trajectory",
        "out": tmp_path / "run",
        "names": "rewards=gain",
        "shifted": "rewards",
    }
    with pytest.raises(InputError, match="--person visitor"):
        privorl.synthesize(path, **options)
    assert not (tmp_path / "run").exists()
    run = privorl.synthesize(path, person="visitor", **options)
    assert (run.label.unit, run.label.reading["shifted"]) == ("person", "rewards, by --shifted")
    assert privorl.verify(run).ok and not privorl.evaluate(run, no_agents=True).notes


@pytest.mark.parametrize("level", ["transition", "trajectory"])
def test_data_with_no_rewards_releases_zeros(tmp_path, level, seeded_noise):
    arrays = steps(3000, timeouts=np.arange(3000) % 3 == 2)
    del arrays["rewards"]
    run = privorl.synthesize(arrays, level=level, out=tmp_path / "run", **QUICK | {"eps": 3})
    assert not run.synthetic().rewards.any() and privorl.verify(run).ok


def test_huge_values_in_memory_are_refused_before_a_run(tmp_path):
    data = toy.walks(9)
    data = replace(data, rewards=np.full(data.steps, 1e299))
    with pytest.raises(InputError, match=r'row 0: 1e\+299 in "reward" is past the limit'):
        privorl.synthesize(data, level="transition", out=tmp_path / "run", **QUICK)


@pytest.mark.parametrize("level", ["transition", "trajectory"])
def test_agents_play_in_the_environment_for_evaluation_and_releases_keep_it(tmp_path, level, seeded_noise):
    short, long = (gym.make("Pendulum-v1", max_episode_steps=n) for n in (2, 40))
    sides = short.observation_space, short.action_space
    for side in sides:
        side.seed(0)
    folder = write_minari(tmp_path / "in", [episode(2, *sides) for _ in range(20)], *sides)
    edit_metadata(folder, env_spec=short.spec.to_json())
    before = fingerprint(privorl.load(folder))
    edit_metadata(folder, eval_env_spec=long.spec.to_json(), requirements=["gymnasium>=1.0"])
    assert fingerprint(privorl.load(folder)) == before

    run = privorl.synthesize(folder, level=level, out=tmp_path / "run", **QUICK)
    more = privorl.sample(run, size=3, out=tmp_path / "more")
    assert privorl.verify(run).ok and privorl.verify(more).ok
    copy = sources.load(sources.save(more.synthetic(), tmp_path / "copy.npz"))
    assert (copy.layout.eval_env_spec, copy.layout.requirements) == (long.spec.to_json(), ("gymnasium>=1.0",))
    if level == "trajectory":
        dataset = minari.MinariDataset(more.release / "data")
        assert dataset.recover_environment(eval_env=True).spec.max_episode_steps == 40
        assert dataset.storage.metadata["requirements"] == ["gymnasium>=1.0"]
        # A step costs at most 16.3, so this return takes more than two.
        (result,) = privorl.evaluate(run, agent="bc", seeds=1, updates=2).utility.agents
        assert result.real.mean < -33
