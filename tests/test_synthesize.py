import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pytest
import toy
from minari.data_collector import EpisodeBuffer

import privorl
from privorl.config import make_config
from privorl.evaluation.agents.training import train
from privorl.run.ledger import default_ledger

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("seeded_noise")]
CONFIGS = Path(__file__).parents[1] / "configs"
QUICK = {"level": "trajectory", "eps": 10, "steps": 5, "config": toy.TINY, "size": 20}


def minari_data(observations, actions, episodes, length=4):
    def drawn(space, count):
        if isinstance(space, gym.spaces.Dict):
            return {key: drawn(part, count) for key, part in space.items()}
        return np.array([space.sample() for _ in range(count)])

    ends = np.arange(length) == length - 1
    buffers = [
        EpisodeBuffer(
            observations=drawn(observations, length + 1),
            actions=drawn(actions, length),
            rewards=np.ones(length),
            terminations=ends & bool(n % 2),
            truncations=ends & (not n % 2),
        )
        for n in range(episodes)
    ]
    return lambda name: minari.create_dataset_from_buffers(
        name, buffers, observation_space=observations, action_space=actions
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_dict_and_discrete_spaces_come_back_in_plain_minari_and_sample_draws_more(tmp_path):
    states = gym.spaces.Dict({"at": gym.spaces.Box(-2, 3, (2,)), "room": gym.spaces.Discrete(3, start=1)})
    source = minari_data(states, gym.spaces.Discrete(4), 200)("test/rooms-v0")
    run = privorl.synthesize(source, **QUICK | {"size": 100}, out=tmp_path / "run")
    more = privorl.sample(run.release, size=7, out=tmp_path / "more")
    assert privorl.verify(more).ok and more.label.mechanisms == run.label.mechanisms
    assert len(privorl.budget(None).charges) == 1 and len(privorl.load(more)) == 7

    released = minari.MinariDataset(run.release / "data")
    assert released.observation_space == states and released.action_space == source.action_space
    for episode in released:
        assert all(states.contains({key: x[t] for key, x in episode.observations.items()}) for t in (0, -1))
        assert episode.terminations[-1] != episode.truncations[-1]
    assert 20 < sum(episode.terminations[-1] for episode in released) < 80
    with pytest.raises(privorl.InputError, match="never overwrites"):
        privorl.synthesize(source, **QUICK, out=run)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_kitchen_config_runs_on_data_with_the_real_spaces(tmp_path):
    from privorl.evaluation.agents.simulator import make_env

    env = make_env("FrankaKitchen-v1")
    for name in ("partial", "complete"):
        minari_data(env.observation_space, env.action_space, 6)(f"D4RL/kitchen/{name}-v2")
    options = {"config": CONFIGS / "kitchen.toml", "bounds": "observation=-9:9,reward=-9:9"}
    run = privorl.synthesize(level="transition", eps=10, steps=2, size=30, **options, out=tmp_path)
    assert run.label.public_data == ("D4RL/kitchen/complete-v2",)
    assert privorl.load(run).observations.shape == (30, gym.spaces.flatdim(env.observation_space))


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.name)
def test_every_shipped_config_is_valid_at_both_levels(path):
    assert [make_config(level, path).level for level in ("transition", "trajectory")] == [
        "transition",
        "trajectory",
    ]


def test_a_dry_run_spends_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = toy.walks(300)
    report = privorl.synthesize(data, **QUICK | {"size": None}, dry_run=True).to_dict()
    assert report["units"] == 300 and report["steps"] == data.steps and report["seconds"] > 0
    assert 9.8 < report["epsilon"] <= 10 and "too small" in report["warnings"][0]
    assert not list(tmp_path.iterdir()) and not default_ledger().exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"eps": 0}, "--eps is 0"),
        ({"eps": -1}, "--eps is -1"),
        ({"eps": float("nan")}, "--eps is nan"),
        ({"delta": 1}, "--delta is 1"),
        ({"level": "episode"}, "transition or trajectory"),
        ({"steps": 0}, "--steps is 0"),
        ({"size": 0}, "--size is 0"),
        ({"device": "tpu"}, "auto, cpu or cuda"),
        ({"config": "fast"}, "neither a preset"),
        ({"config": {"widht": 64}}, "widht"),
        ({"public": "absent.hdf5"}, "no such file"),
        (
            {"public": {"observations": np.ones((9, 7)), "actions": np.ones((9, 2)), "rewards": np.ones(9)}},
            "has 7 obs",
        ),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_spent_or_written(options, cause, tmp_path):
    with pytest.raises(privorl.InputError, match=cause):
        privorl.synthesize(toy.walks(20), **QUICK | options, out=tmp_path / "run")
    assert not (tmp_path / "run").exists() and not default_ledger().exists()


def test_a_batch_larger_than_the_data_takes_every_unit_and_the_paper_preset_runs(tmp_path):
    config = toy.TINY | {"preset": "paper", "batch": 5000, "critic": 0}
    run = privorl.synthesize(
        toy.walks(60), **QUICK | {"config": config}, public=toy.walks(30, seed=1), out=tmp_path
    )
    assert (
        run.label.plan.gaussian("model").sample_rate == 1 and run.label.settings["denoiser"] == "transformer"
    )
    assert len(privorl.load(run)) == len(run.public_only(20)) == 20


def test_a_habit_that_follows_earlier_actions_and_rewards_survives(tmp_path):
    # Win-stay, lose-shift, in a log with no observations at all.
    rng = np.random.default_rng(0)
    won, choice, choices = rng.random((4000, 6)) < 0.5, rng.integers(3, size=4000), []
    for step in range(6):
        choices.append(choice)
        choice = np.where(rng.random(4000) < np.where(won[:, step], 0.9, 0.2), choice, (choice + 1) % 3)
    table = pd.DataFrame(
        {"who": np.arange(4000).repeat(6), "arm": np.array(list("abc"))[np.transpose(choices)].ravel()}
    )
    table["won"] = won.ravel().astype(int)
    table.loc[0, "arm"] = "held by one person"
    schema = {"person": "who", "reward": "won", "actions": {"arm": {"type": "category"}}}
    config = {"width": 32, "depth": 1, "rows": 1024}
    run = privorl.synthesize(
        table, schema=schema, level="trajectory", eps=10, steps=300, config=config, out=tmp_path
    )

    synthetic = pd.read_csv(run.release / "synthetic.csv")
    assert run.label.unit == "person" and set(synthetic.arm) == set("abc") and set(synthetic.won) == {0, 1}
    following = synthetic.groupby("who").arm.shift(-1).dropna()
    stays = (following == synthetic.arm[following.index]).groupby(synthetic.won).mean()
    np.testing.assert_allclose(stays, [0.2, 0.9], atol=0.1)


def test_people_are_the_unit_at_transition_level_too(tmp_path):
    data = replace(toy.walks(600), people=np.arange(600) // 2)
    run = privorl.synthesize(data, **QUICK | {"level": "transition", "size": None}, out=tmp_path)
    assert run.label.unit == "person" and run.label.delta == 1e-6
    assert run.label.steps == pytest.approx(data.steps, rel=0.35)


@pytest.mark.parametrize(
    ("path", "level", "agent"),
    [
        ("minari_door_human/D4RL/door/human-v2", "transition", "iql"),
        ("d4rl_maze2d/maze2d-umaze-v1.hdf5", "transition", "iql"),
        ("d3rlpy_v1/pendulum_v1.1.0.h5", "trajectory", "iql"),
        ("d3rlpy_v1/cartpole_v1.1.0.h5", "trajectory", "cql"),
    ],
)
def test_real_files_give_releases_that_train_an_agent(samples, path, level, agent, tmp_path):
    run = privorl.synthesize(samples / path, **QUICK | {"level": level}, out=tmp_path)
    real, synthetic = privorl.load(samples / path), privorl.load(run)
    actions = train(synthetic, agent, 0, discount=0.9, updates=3)(real.observations[:5], None)
    assert actions.shape == real.actions[:5].shape and np.isfinite(actions).all()


def test_pbcseq_gives_a_valid_table_with_gaps_and_a_warning(samples, tmp_path):
    schema = CONFIGS / "schemas" / "pbcseq.toml"
    run = privorl.synthesize(
        samples / "pbcseq/pbcseq.csv", schema=schema, **QUICK | {"size": 100}, out=tmp_path
    )
    table = pd.read_csv(run.release / "synthetic.csv")
    assert "too small" in run.label.warnings[0] and 0 < table.chol.isna().mean() < 1
    assert (table.groupby("id").day.diff().dropna() > 0).all()
    assert (table.groupby("id")[["sex", "age", "trt"]].nunique() == 1).all(axis=None)
    assert privorl.load(run.release / "synthetic.csv", schema).steps == len(table)


def command(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_help_imports_nothing_heavy():
    result = command("-X", "importtime", "-m", "privorl", "--help")
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "synthesize" in result.stdout and "typer" in imported
    assert not imported & {"torch", "numpy", "pandas", "pydantic"}


def test_collect_writes_what_inspect_reads_and_a_mistake_gets_one_message(tmp_path):
    out = str(tmp_path / "maze")
    assert command("-m", "privorl", "collect", "maze-umaze", "--episodes", "2", "--out", out).returncode == 0
    found = json.loads(command("-m", "privorl", "inspect", out, "--json").stdout)
    assert (found["people"], found["episodes"], found["steps"]) == (None, 2, 192)
    result = command("-m", "privorl", "inspect", out + ".hdf5")
    assert result.returncode == 2 and not result.stdout and result.stderr.count("\n") == 1


@pytest.mark.parametrize("level", ["transition", "trajectory"])
def test_an_awkward_table_comes_back_valid(level, tmp_path):
    rng, count = np.random.default_rng(0), 12_000
    table = pd.DataFrame(
        {
            "who": np.arange(count) // 4,
            "stay": np.arange(count) // 2,
            "hour": 4 * (np.arange(count) % 2),
            "constant": 7.3,
            "empty": np.nan,
            "cost": rng.lognormal(5, 2, count) * (rng.random(count) < 0.3),
            "alone": [f"name {n}" for n in range(count)],
            "awake": rng.random(count) < 0.5,
            "flow": np.where(rng.random(count) < 0.2, 1.0001, rng.uniform(-1, 1, count)),
            "pills": rng.integers(4, size=count),
            "route": rng.choice(["=oral", "drip"], count),
        }
    )
    table.loc[0, "cost"] = 1e18
    observations = {
        "constant": {},
        "empty": {"missing": True},
        "cost": {"min": 0},
        "alone": {"type": "category"},
    }
    actions = {"flow": {"min": -1, "max": 1}, "pills": {"type": "integer"}, "route": {"type": "category"}}
    schema = {"person": "who", "episode": "stay", "time": "hour", "actions": actions}
    schema["observations"] = observations | {"awake": {"type": "boolean"}}
    run = privorl.synthesize(table, schema=schema, **QUICK | {"level": level, "size": 2000}, out=tmp_path)

    found = pd.read_csv(run.release / "synthetic.csv")
    assert list(found) == list(table)
    assert (found.constant == 7.3).all() and found["empty"].isna().mean() > 0.9
    assert found.cost.between(0, 1e7).all() and (found.cost == 0).mean() == pytest.approx(0.7, abs=0.1)
    assert found.flow.between(-1, 1).all() and found.pills.dtype.kind == found.hour.dtype.kind == "i"
    assert not found.alone.str.contains("name").any() and set(found.route) == {"'=oral", "drip"}
