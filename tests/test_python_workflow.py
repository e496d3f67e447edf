"""Data, environments and agents as Python objects, and the policy that comes out."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import onnx
import pandas as pd
import pytest
import toy
import toy_world
from onnx.reference import ReferenceEvaluator
from scipy.stats import norm
from typer.testing import CliRunner

import privorl
from privorl.cli.commands import app
from privorl.data.layout import Column, Layout
from privorl.errors import InputError
from privorl.evaluation.agents.policy import TrainedPolicy
from privorl.evaluation.agents.training import find_agent, train
from privorl.evaluation.forecast import resized
from privorl.runtime.progress import progress
from privorl.runtime.quiet import import_d3rlpy

d3rlpy = import_d3rlpy()
QUICK = {"level": "trajectory", "steps": 3, "config": toy.TINY}


def pendulum():
    return gym.make("Pendulum-v1", g=5, max_episode_steps=6)


def rollouts(env, count, first=0):
    episodes = []
    for seed in range(first, first + count):
        env.action_space.seed(seed)
        start, actions = env.reset(seed=seed)[0], [env.action_space.sample() for _ in range(6)]
        states, rewards, *_ = zip(*map(env.step, actions), strict=True)
        episodes.append({"observations": [start, *states], "actions": actions, "rewards": list(rewards)})
    return episodes


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("runs"), privorl.load(rollouts(pendulum(), 300), env=pendulum())
    privorl.budget(ledger := folder / "ledger", limit_eps=100)
    outs = {10: folder / "a<b>", 3: folder / "other"}
    return data, [
        privorl.synthesize(data, eps=eps, out=out, ledger=ledger, **QUICK) for eps, out in outs.items()
    ]


def test_a_list_of_episodes_is_read_in_any_of_its_forms():
    episodes = rollouts(pendulum(), 3)
    episodes[1]["terminated"] = True
    data = privorl.load(episodes)
    assert data.lengths.tolist() == [6] * 3 and data.terminated.tolist() == [False, True, False]
    np.testing.assert_array_equal(data.next_observations[11], episodes[1]["observations"][6])
    split = [
        e | {"observations": e["observations"][:-1], "next_observations": e["observations"][1:]}
        for e in episodes
    ]
    for other in split, [SimpleNamespace(**e) for e in episodes]:
        np.testing.assert_array_equal(privorl.load(other).next_observations, data.next_observations)


def test_d3rlpys_data_sets_and_buffers_are_read_as_their_dumps(tmp_path):
    rng, ends = np.random.default_rng(0), np.arange(20) % 5 == 4
    arrays = rng.random((20, 3), np.float32), rng.integers(3, size=20), rng.random(20, np.float32)
    dataset = d3rlpy.dataset.MDPDataset(*arrays, ends & (np.arange(20) < 10), ends & (np.arange(20) >= 10))
    with (tmp_path / "dump.h5").open("w+b") as file:
        dataset.dump(file)
    expected = privorl.load(tmp_path / "dump.h5")
    for source in dataset, d3rlpy.dataset.create_fifo_replay_buffer(100, dataset.episodes), dataset.episodes:
        data = privorl.load(source)
        assert data.layout == expected.layout and data.terminated.tolist() == [True, True, False, False]
        np.testing.assert_array_equal(data.observations, arrays[0])
        np.testing.assert_array_equal(data.actions[:, 0], arrays[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": [1.0]}, "episode 1"),
        ({"actions": ["left"] * 6}, "not an array of numbers"),
        ({"terminals": [0, 1, 0, 0, 0, 0]}, "several episodes"),
        ({"dones": [0] * 6}, "time limit"),
    ],
)
def test_a_wrong_episode_is_named(change, message):
    first, second = rollouts(pendulum(), 2)
    with pytest.raises(InputError, match=message):
        privorl.load([first, second | change])


@pytest.mark.slow
def test_several_files_are_one_data_set_that_evaluate_finds_again(tmp_path):
    parts = [privorl.load(rollouts(pendulum(), 40, first)) for first in (0, 40)]
    paths = [str(tmp_path / f"{n}.npz") for n in "ab"]
    for path, part in zip(paths, parts, strict=True):
        np.savez(path, **part.to_d4rl())
    np.testing.assert_array_equal(privorl.load(paths).rewards[240:], parts[1].rewards)
    toy.write_config(tmp_path / "tiny.toml")
    options = "--level trajectory --eps 10 --steps 2 --env Pendulum-v1"
    options += f" --config {tmp_path}/tiny.toml --out {tmp_path}/run"
    assert (
        CliRunner().invoke(app, ["synthesize", *paths, *options.split()], catch_exceptions=False).exit_code
        == 0
    )
    assert not privorl.evaluate(tmp_path / "run", no_agents=True).notes
    with pytest.raises(InputError, match="given twice"):
        privorl.load([paths[0], paths[0]])
    with pytest.raises(InputError, match="cannot join"):
        privorl.load([parts[0], toy.walks(3)])


def test_a_person_whose_rows_lie_in_two_tables_is_one_unit(tmp_path):
    schema = {"person": "id", "time": "t", "observations": {"x": {}}, "actions": {"a": {"type": "category"}}}
    paths = [tmp_path / "march.csv", tmp_path / "april.csv"]
    paths[0].write_text("id,t,x,a\n1,1,0.5,u\n2,1,0.25,u\n")
    paths[1].write_text("id,t,x,a\n01,2,1.5,v\n")
    data = privorl.load(paths, schema)
    assert data.lengths.tolist() == [2, 1] and data.observations[:, 0].tolist() == [0.5, 1.5, 0.25]
    paths[1].write_text("id,t,x,a\n1,2,oops,v\n")
    with pytest.raises(InputError, match=r"line 2 of .*april\.csv"):
        privorl.load(paths, schema)


@pytest.mark.slow
def test_an_environment_gives_its_spaces_and_arguments(runs):
    data, (run, _) = runs
    assert (data.layout.actions[0].low, data.layout.actions[0].high) == (-2, 2)
    assert json.loads(data.layout.env_spec)["kwargs"]["g"] == 5
    assert np.abs(run.synthetic().actions).max() <= 2 and privorl.verify(run)
    pushes = [e | {"actions": np.ones(6)} for e in rollouts(gym.make("CartPole-v1"), 2)]
    cart = privorl.load(pushes, env="CartPole-v1")
    assert cart.layout.actions[0].values == (0, 1) and (cart.actions == 1).all()
    with pytest.raises(InputError, match="does not allow"):
        privorl.load([e | {"actions": np.full(6, 2)} for e in pushes], env="CartPole-v1")
    with pytest.raises(InputError, match="3 observation values and the data has 4"):
        privorl.load(pushes, env=pendulum)


@pytest.mark.slow
def test_an_object_and_a_factory_give_the_same_scores_and_the_policy_is_the_one_scored(runs):
    data, (run, _) = runs
    agents = [d3rlpy.algos.TD3PlusBCConfig(batch_size=16), "iql"]
    results = [
        privorl.evaluate(run, real=data, env=env, agent=agents, seeds=1, updates=3)
        for env in (pendulum(), pendulum)
    ]
    scores = [[a.synthetic.mean for a in result.utility.agents] for result in results]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)
    env, policy, total = pendulum(), results[0].policy(), 0
    for episode in range(50):
        observation = env.reset(seed=1_000_000 + episode)[0]
        for _ in range(6):
            observation, reward, *_ = env.step(policy(observation[None])[0])
            total += reward / 50
    assert total == pytest.approx(scores[0][0], rel=1e-4)

    other = replace(data, observations=3 * data.observations, rewards=-data.rewards)
    again = privorl.evaluate(run, real=other, env=pendulum, agent=agents, seeds=1, updates=3)
    saved = [
        r.policy("iql").save(run.path / f"{n}.onnx").read_bytes() for n, r in enumerate((results[1], again))
    ]
    assert saved[0] == saved[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": d3rlpy.algos.DQNConfig()}, "continuous actions"),
        ({"agent": d3rlpy.algos.IQLConfig}, "d3rlpy config"),
        ({"env": 5}, "Gymnasium environment"),
        ({"env": lambda: 1 / 0}, "could not be made"),
    ],
)
def test_a_wrong_agent_or_environment_gets_a_message(runs, options, message):
    with pytest.raises(InputError, match=message):
        privorl.evaluate(runs[1][0], real=runs[0], **options)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["ReBRACConfig", "PRDCConfig", "PLASConfig", "DecisionTransformerConfig"])
def test_configs_that_need_more_than_a_batch_are_trained_too(runs, config):
    small = {"context_size": 2, "num_layers": 1} if "Transformer" in config else {}
    agent = find_agent(getattr(d3rlpy.algos, config)(batch_size=8, **small), runs[0].layout.actions)
    policy = train(runs[0], agent, 0, discount=0.9, updates=2)
    actions = policy(runs[0].observations[:5], None)
    assert actions.shape == (5, 1) and (np.abs(actions) <= 2).all()


@pytest.mark.parametrize("actions", [slice(None), slice(1, 2)])
def test_a_saved_policy_acts_alike_without_privorl(actions, tmp_path):
    data = toy.walks(50)
    data.observations[::7, 1] = data.observations[::9, 2] = np.nan
    room, gear = (
        Column(name="room", kind="category", values=(5, 7, 9)),
        Column(name="gear", kind="category", values=("lo", "hi")),
    )
    layout = Layout(
        observations=(*data.layout.observations[:2], room), actions=(data.layout.actions[0], gear)[actions]
    )
    data = replace(data, layout=layout, actions=data.actions[:, actions])
    # Short steps, so that the agent sees waves of the numbers.
    data = replace(data, next_observations=data.observations + 0.01 * data.next_observations * [1, 1, 0])
    actor = train(data, "bc", 0, discount=0.9, updates=30)
    assert actor.features(data.observations).shape[1] > len(actor.features.sources)
    policy, expected, raw = (
        TrainedPolicy(actor, layout, {}),
        actor(data.observations),
        data.observations.astype(float),
    )
    raw[:, 2] = 5 + 2 * raw[:, 2]
    named = policy(pd.DataFrame(raw[:, ::-1], columns=["room", "y", "x"])).reshape(len(raw), -1)
    assert named[:, -1].tolist() == [gear.values[int(code)] for code in expected[:, -1]]
    model = onnx.load(policy.save(tmp_path / "policy.onnx"))
    onnx.checker.check_model(model, full_check=True)
    np.testing.assert_allclose(
        ReferenceEvaluator(model).run(None, {"observations": raw})[0], expected, atol=1e-5
    )
    assert json.loads(model.metadata_props[0].value)["actions"][-1]["values"] == ["lo", "hi"]
    with pytest.raises(InputError, match="a row of 3"):
        policy(raw[0])


@pytest.mark.slow
def test_several_runs_go_side_by_side_and_names_stay_text(runs):
    data, both = runs
    result = privorl.evaluate(both, real=data, no_agents=True)
    page = result.report.read_text()
    assert "a&lt;b&gt;" in page and "a<b>" not in page and all(run.label.terms in page for run in both)
    assert all(f"{each.fidelity[0].synthetic:.3f}" in result.summary() for each in result)
    assert len(json.loads(json.dumps(result.to_dict()))["runs"]) == 2
    with pytest.raises(InputError, match="no policy"):
        result[0].policy()
    assert "300 episodes" in data._repr_html_() and "a&lt;b&gt;" in both[0]._repr_html_()
    assert "Not private" in result[0]._repr_html_()


def test_progress_redraws_one_line_in_a_notebook(monkeypatch, capsys):
    monkeypatch.setitem(
        sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=1))
    )
    monkeypatch.setattr("privorl.runtime.progress.ON_SCREEN", 0)
    with progress("Work", 2) as advance:
        advance(1)
    shown = capsys.readouterr().err
    assert "\rWork:  50%|" in shown and "\x1b" not in shown and shown.count("\n") == 1


UNTOUCHED = """
import multiprocessing, threading, numpy, structlog, privorl
from privorl.runtime.progress import track
structlog.configure(processors=[structlog.processors.JSONRenderer()])
before = structlog.get_config()
arrays = {name: numpy.ones((4, 1)) for name in ("observations", "actions", "rewards")}
privorl.load(arrays, ends=2).to_d3rlpy()
assert structlog.get_config() == before
threads = threading.active_count()
assert list(track([1], "Work")) == [1] and threading.active_count() == threads
multiprocessing.set_start_method("spawn")
"""


@pytest.mark.slow
def test_a_call_leaves_the_callers_logging_threads_and_start_method_alone():
    result = subprocess.run([sys.executable, "-c", UNTOUCHED], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr


@pytest.mark.slow
def test_a_forecast_charges_nothing_and_has_the_dry_runs_attack_rate(runs, tmp_path):
    data, (run, _) = runs
    options = {"units": 450, "env": pendulum, "updates": 3, "out": tmp_path / "plot.png"}
    found = privorl.forecast(run, eps=[3, 1], **options, **QUICK)
    assert found.units == 450 and [p.epsilon for p in found.points] == [1, 3]
    assert found.plot.read_bytes().startswith(b"\x89PNG") and json.dumps(found.to_dict(), allow_nan=False)
    # A Gaussian mechanism with μ = 0.2367 is (1, 1e-6)-private.
    assert found.points[0].attack_rate == pytest.approx(norm.cdf(norm.ppf(0.01) + 0.2367), rel=0.08)
    dry = privorl.synthesize(data, eps=3, dry_run=True, **QUICK)
    assert dry.attack_rate == pytest.approx(found.points[1].attack_rate, rel=0.05)
    assert f"{dry.attack_rate:.1%}" in dry.summary() and not privorl.budget(None).charges


def test_a_forecast_shows_a_budget_that_would_be_refused(tmp_path):
    options = {"level": "trajectory", "no_agents": True, "out": tmp_path / "plot.png"}
    found = privorl.forecast(toy_world.walks(30), eps=0.05, **options)
    assert "would be refused" in found.summary() and "ε = 0.05" in found.points[0].refused


@pytest.mark.slow
def test_a_forecast_shows_a_range_that_noise_hid_as_a_refusal_with_nothing_to_resume(tmp_path, monkeypatch):
    monkeypatch.setattr("privorl.method.encoding.measure.describe_lacking_ranges", lambda *_: '"x"')
    options = {"level": "trajectory", "no_agents": True, "out": tmp_path / "plot.png"}
    found = privorl.forecast(toy_world.walks(1000), eps=10, **options)
    assert "would be refused" in found.summary() and found.points[0].refused == 'Noise hid the range of "x".'


def test_a_stand_in_is_resized_by_whole_people():
    data = replace(toy.walks(6), people=np.array([0, 0, 0, 1, 2, 2]))
    grown = resized(data, "person", 7, np.random.default_rng(0))
    assert np.bincount(grown.people).tolist()[:6] == [3, 1, 2] * 2 and grown.people[-1] == 6
    np.testing.assert_array_equal(grown.rewards[data.steps : 2 * data.steps], data.rewards)


@pytest.mark.slow
def test_the_example_goes_from_rollouts_to_a_policy(tmp_path):
    script = Path(__file__).parents[1] / "examples" / "rollouts_to_policy.py"
    subprocess.run([sys.executable, script, "--quick"], cwd=tmp_path, check=True)
    policy = ReferenceEvaluator(str(tmp_path / "runs/run-trajectory/policy.onnx"))
    torques = policy.run(None, {"observations": np.eye(3)})[0]
    assert torques.shape == (3, 1) and (np.abs(torques) <= 2).all()
