import base64
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pandas as pd
import pytest
from onnx.reference import ReferenceEvaluator
from release_parts import edit_label
from scipy import stats
from toy import TINY
from toy_panel import SCHEMA, judge, panel
from toy_world import spec, walks
from typer.testing import CliRunner

import privorl
from privorl.cli.commands import app
from privorl.data.layout import Column
from privorl.errors import InputError, PrivorlError
from privorl.evaluation.agents import experiment, learners
from privorl.evaluation.agents import utility as utilities
from privorl.evaluation.agents.experiment import SeedMean
from privorl.evaluation.agents.share import is_precise, share_interval
from privorl.evaluation.agents.simulator import Simulator
from privorl.evaluation.agents.utility import Utility, by_fqe, in_simulator
from privorl.evaluation.comparisons.measures import measure
from privorl.evaluation.evaluate import find_simulator
from privorl.evaluation.report import plots
from privorl.evaluation.report.page import render
from privorl.evaluation.report.plots.canvas import Picture
from privorl.evaluation.report.result import Evaluation
from privorl.tasks import cache_folder

HOSTILE = "$\\x$<script>价"
TABLE_SCHEMA = {
    "person": "who",
    "reward": "gain",
    "observations": {"x": {}},
    "actions": {"move": {"type": "category"}},
}
QUICK = {"agents": ["bc"], "seeds": 1, "updates": 5, "whole_episodes": True}


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    monkeypatch.setattr(plots.columns, "TSNE_POINTS", 20)
    monkeypatch.setattr(learners, "BATCH", 64)


def simulated(real, synthetic, **settings):
    with Simulator(spec(), real.layout) as simulator:
        return in_simulator(real, synthetic, simulator, **QUICK | settings)[0]


def test_the_interval_is_students():
    values = [1.0, 4.0, 2.5]
    assert SeedMean.of(values).interval == pytest.approx(
        tuple(stats.ttest_1samp(values, 0).confidence_interval())
    )
    assert SeedMean.of([1.0]).interval is None


def test_the_ends_of_a_shares_interval_are_where_a_paired_t_test_turns(monkeypatch):
    monkeypatch.setattr("privorl.evaluation.agents.share.UNSEEN_STRAY", 0)
    synthetic, real = np.array([41.0, 60, 52, 70]), np.array([80.0, 95, 77, 99])
    for end in share_interval(synthetic, real):
        assert stats.ttest_rel(synthetic, end * real).pvalue == pytest.approx(0.05)
    assert share_interval([1], [2]) is None and share_interval([1, 2, 3], [-5, 1, 9]) is None


# The true share, and a draw of a seed's gains on the synthetic and the real data.
AGENTS = {
    "steady": (0.9, lambda rng: rng.normal([72, 80], 4) + rng.normal(0, 5)),
    "middling": (0.6, lambda rng: rng.normal([48, 80], [14, 6])),
    "noisy": (1.0, lambda rng: rng.normal([220, 220], 80)),
    "skewed": (0.3, lambda rng: np.array([rng.exponential(30), 100])),
    "fails one time in ten": (0.9, lambda rng: np.array([100.0 * (rng.random() > 0.1), 100])),
    "fails one time in two": (0.5, lambda rng: np.array([100.0 * (rng.random() > 0.5), 100])),
}


@pytest.mark.parametrize("seeds", [3, None])
@pytest.mark.parametrize("kind", AGENTS)
def test_the_interval_covers_the_true_share_even_though_it_decides_when_to_stop(kind, seeds):
    (truth, draw), rng, covered = AGENTS[kind], np.random.default_rng(0), []
    for _ in range(300):
        gains = np.array([draw(rng) for _ in range(seeds or experiment.MOST_SEEDS)]).T
        for count in range(seeds or experiment.FIRST_SEEDS, gains.shape[1] + 1):
            synthetic, real = gains[:, :count]
            if is_precise(synthetic.mean() / real.mean(), interval := share_interval(synthetic, real)):
                break
        covered.append(interval is None or interval[0] <= truth <= interval[1])
    # The first seeds may all fall on one side of a coin, or miss a long tail, and nothing in them shows it.
    least = {("skewed", None): 0.86, ("fails one time in two", None): 0.84, ("fails one time in two", 3): 0.7}
    assert np.mean(covered) >= least.get((kind, seeds), 0.92)


def scripted(monkeypatch, spread, **settings):
    """The result of an agent that earns 80 ± `spread` from the synthetic data, and 100 from the real."""
    real, synthetic = replace(walks(5), reference_scores=(0, 100)), walks(5, 1)

    def score(data, agent, seed, env_spec):
        return 100 if data is real else 80 + spread * (-1) ** seed

    monkeypatch.setattr(utilities, "train_and_score", score)
    monkeypatch.setattr(experiment, "run_all", lambda trials, _: [trial.run() for trial in trials])
    return Evaluation("trajectory", simulated(real, synthetic, **{"seeds": None} | settings), ())


def test_seeds_are_added_until_the_share_is_precise_or_the_time_is_up(monkeypatch):
    [steady], [noisy] = (scripted(monkeypatch, spread).utility.agents for spread in (1, 25))
    assert len(steady.real.seeds) == 5 and 10 < len(noisy.real.seeds) < 20
    assert noisy.share_interval == pytest.approx((noisy.share - 0.145, noisy.share + 0.145), abs=0.005)
    assert len(scripted(monkeypatch, 25, seeds=7).utility.agents[0].real.seeds) == 7
    monkeypatch.setattr(experiment, "MOST_SECONDS", -1)
    assert len(scripted(monkeypatch, 25).utility.agents[0].real.seeds) == 5


def test_a_share_is_given_only_with_an_interval_that_tells_good_from_bad(monkeypatch):
    monkeypatch.setattr("privorl.evaluation.report.page.draw", lambda *_: {"returns": Picture("", "", "")})
    for spread, seeds, told in (1, 6, True), (25, 4, False), (0, 1, False):
        result = scripted(monkeypatch, spread, seeds=seeds)
        stored = result.to_dict()["utility"]["agents"][0]
        assert stored["share"] == pytest.approx(0.8) and (stored["share_interval"] is None) == (seeds == 1)
        for text in (
            " ".join(result.verdict()),
            result.summary(),
            render(result, "run", walks(5), walks(5), None),
        ):
            assert ("80%" in text, "71% to 89%" in text, "cannot tell" not in text) == (told,) * 3


def test_useless_data_scores_far_below_the_real_data():
    [result] = simulated(walks(skill=0.9), walks(), updates=60).agents
    assert result.real_normalised.mean == pytest.approx(100)
    assert result.share == pytest.approx(result.synthetic_normalised.mean / 100) and result.share < 0.5


def test_reference_returns_set_the_scale():
    [result] = simulated(replace(walks(), reference_scores=(-20, 0)), walks(seed=1)).agents
    assert result.synthetic_normalised.mean == pytest.approx(5 * (result.synthetic.mean + 20))


def test_only_the_same_real_data_and_settings_are_recalled_and_the_real_data_never_moves_the_other_agent(
    capsys,
):
    real, synthetic = walks(20), walks(20, 1)
    first = simulated(real, synthetic)
    rescaled = simulated(replace(real, observations=real.observations * 50), synthetic)
    simulated(real, synthetic, updates=6)
    assert "Reusing" not in capsys.readouterr().err
    assert rescaled.agents[0].synthetic == first.agents[0].synthetic
    assert simulated(real, synthetic) == first
    assert "Reusing 1 " in capsys.readouterr().err
    assert (cache_folder() / "evaluation/results").stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_workers_start_from_a_script_with_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os\n"
        "from privorl.evaluation.agents.trials import Trial, run_all\n"
        "print(os.getpid() in run_all([Trial(os.getpid), Trial(os.getpid)]))\n"
    )
    if len(os.sched_getaffinity(0)) < 2 if hasattr(os, "sched_getaffinity") else os.cpu_count() < 2:
        pytest.skip("needs two cores")
    env = {**os.environ, "LOKY_MAX_CPU_COUNT": "2"}
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.stdout == "False\n", done.stderr


def bandit(seed, mixed):
    """No observations. Only the second arm pays, and a third is never released."""
    rng, count = np.random.default_rng(seed), 400
    arms = rng.integers(3 if seed == 0 else 2, size=count).astype(float)
    values = ("a", "b", "c") if seed == 0 else ("b", "a")
    other = Column(name="dose") if mixed else Column(name="side", kind="category", values=(1, 5))
    data, nothing = walks(1), np.zeros((count, 0))
    layout = {"observations": (), "actions": (Column(name="arm", kind="category", values=values), other)}
    return replace(
        data,
        layout=data.layout.model_copy(update=layout),
        observations=nothing,
        next_observations=nothing,
        actions=np.column_stack([arms, rng.integers(2, size=count)]),
        rewards=(arms == values.index("b")).astype(float),
        lengths=np.ones(count, int),
        terminated=np.zeros(count, bool),
        has_final=np.zeros(count, bool),
    )


@pytest.mark.slow
@pytest.mark.parametrize("mixed", [False, True])
def test_fqe_finds_the_best_arm_of_a_bandit_log(mixed):
    real, synthetic = bandit(0, mixed), bandit(1, mixed)
    utility, _ = by_fqe(real, synthetic, **QUICK | {"agents": [], "updates": 120})
    assert utility.baseline == pytest.approx(real.rewards.mean())
    assert utility.agents[0].synthetic.mean == pytest.approx(1, abs=0.1)
    if not mixed:
        fidelity = tuple(measure(real, synthetic, whole_episodes=False))
        page = render(Evaluation("transition", utility, fidelity), "run", real, synthetic, None)
        assert "The data has no observations." in page


def test_a_log_with_no_reward_is_a_stated_skip():
    data = replace(walks(5), rewards=np.zeros(50))
    assert "no reward" in by_fqe(data, data, **QUICK)[0].skipped


@pytest.mark.slow
def test_a_log_with_no_actions_gets_its_comparisons_and_a_reason_for_the_missing_agents(tmp_path):
    table, schema = panel(150), {"person": "id", "time": "year", "observations": {"wage": {}}}
    options = {"level": "trajectory", "eps": float("inf"), "steps": 3, "size": 30, "config": TINY}
    run = privorl.synthesize(table, schema=schema, out=tmp_path / "run", **options)
    result = privorl.evaluate(run, real=table)
    assert any(line.startswith("No agent was trained. The data has no actions") for line in result.verdict())
    assert {"total", "retention", "time_gap", "habit", "curve"} <= {c.kind for c in result.comparisons}
    assert "Effects of actions" not in result.report.read_text(encoding="utf-8")


def test_no_agent_or_saved_policy_sees_a_hidden_column(tmp_path):
    """The hidden column says which arm pays. An agent that sees it earns 1, and any other about a half."""
    paying, arm, cue = np.random.default_rng(0).integers(2, size=(3, 1000))
    table = pd.DataFrame({"paying": paying, "cue": cue, "arm": arm, "won": 1 * (arm == paying)})

    def trained(hidden):
        schema = {"person": "id", "reward": "won", "actions": {"arm": {"values": [0, 1]}}}
        schema["observations"] = {"paying": {"hidden": hidden}, "cue": {}}
        data = privorl.load(table.assign(id=table.index), schema)
        utility, recipe = by_fqe(data, data, **QUICK | {"agents": [], "updates": 120})
        return Evaluation("trajectory", utility, (), recipe=recipe)

    seeing, blind = trained(False), trained(True)
    assert seeing.utility.agents[0].synthetic.mean > 0.9 > 0.6 > blind.utility.agents[0].synthetic.mean
    policy = blind.policy()
    saved = onnx.load(policy.save(tmp_path / "policy.onnx"))
    assert [c["name"] for c in json.loads(saved.metadata_props[0].value)["observations"]] == ["cue"]
    [actions] = ReferenceEvaluator(saved).run(None, {"observations": cue[:, None] * 1.0})
    np.testing.assert_array_equal(actions[:, 0], policy(table))


def test_a_simulator_need_not_give_a_hidden_column():
    data = walks(20)
    columns = (Column(name="outcome", hidden=True), *data.layout.observations)
    wider = replace(
        data,
        layout=data.layout.model_copy(update={"observations": columns}),
        observations=np.column_stack([data.rewards, data.observations]),
        next_observations=np.column_stack([data.rewards, data.next_observations]),
    )
    with find_simulator(spec(), wider)[0] as simulator:
        assert in_simulator(wider, wider, simulator, **QUICK)[0] == simulated(data, data)


def test_decision_transformer_is_refused_where_it_cannot_work():
    with pytest.raises(InputError, match="needs episodes"):
        simulated(walks(5), walks(5), agents=["dt"], whole_episodes=False)
    with pytest.raises(InputError, match="FQE cannot"):
        by_fqe(walks(5), walks(5), **QUICK | {"agents": ["dt"]})


def test_the_reward_is_drawn_over_the_columns_that_decide_it():
    data = walks(100)
    picture = plots.draw(Utility(None), data, walks(100, 1), None, True)["rewards"]
    texts = set(ElementTree.fromstring(base64.b64decode(picture.address.partition(",")[2])).itertext())
    assert {"x", "move", "real", "synthetic", "synthetic minus real"} <= texts and "noise" not in texts


def test_names_stay_text_in_the_page_and_its_figures():
    data = walks(10, discrete=True)
    columns = {
        "observations": (Column(name=HOSTILE), Column(name="x\0")),
        "actions": (Column(name="move", kind="category", values=("$\\y$", "<b>")),),
    }
    data = replace(data, layout=data.layout.model_copy(update=columns))
    result = Evaluation("trajectory", Utility(None, skipped="None."), (), notes=(HOSTILE,))
    page = render(result, HOSTILE, data, data, None)
    assert "<script" not in page and "&lt;script&gt;" in page and "http" not in page.replace("http-equiv", "")
    pictures = [ElementTree.fromstring(base64.b64decode(svg)) for svg in re.findall('base64,([^"]+)', page)]
    texts = {text for picture in pictures for text in picture.itertext()}
    assert {HOSTILE, "$\\y$", "<b>"} <= texts


@pytest.fixture(scope="module")
def table_run(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("table"), walks(400, discrete=True)
    frame = pd.DataFrame(
        {
            "who": np.arange(data.steps) // 10,
            "x": data.observations[:, 1],
            "move": np.where(data.actions[:, 0], "right", "left"),
            "gain": data.rewards,
        }
    )
    frame.to_csv(folder / "log.csv", index=False)
    options = {"schema": TABLE_SCHEMA, "level": "trajectory", "eps": float("inf"), "steps": 3, "size": 20}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRIVORL_HOME", str(folder / "home"))
        return privorl.synthesize(folder / "log.csv", out=folder / "run", **options)


@pytest.mark.slow
def test_a_run_is_evaluated_with_no_other_argument_and_only_owner_changes(table_run):
    before = {path: path.stat().st_mtime_ns for path in table_run.release.rglob("*")}
    result = privorl.evaluate(table_run.path, seeds=2, updates=5)
    stored = json.loads((table_run.owner / "evaluation.json").read_text())
    assert stored == result.to_dict() and stored["private"] is False and stored["notes"] == []
    assert stored["run_id"] == table_run.label.run_id
    assert stored["utility"]["method"] == "fqe" and stored["utility"]["agents"][0]["agent"] == "cql"
    assert stored["fidelity"]["classifier_auc"]["close"] is False
    page = Path(stored["report"]).read_text(encoding="utf-8")
    assert page.index("Not private") < page.index("Verdict") < page.index("<img")
    assert result.verdict()[0] in result.summary()
    assert before == {path: path.stat().st_mtime_ns for path in table_run.release.rglob("*")}


@pytest.mark.slow
def test_no_agents_gives_the_rest_of_the_report(table_run, monkeypatch):
    monkeypatch.setattr("privorl.evaluation.agents.utility.run_all", None)
    done = CliRunner().invoke(app, ["evaluate", str(table_run.path), "--no-agents", "--json"])
    stored = json.loads(done.stdout)
    assert stored["utility"]["agents"] == [] and stored["verdict"][0] == stored["findings"][0]["text"]
    assert {"effect", "next_effect", "autocorrelation"} <= {c["kind"] for c in stored["comparisons"]}
    assert stored["classifier_columns"] and stored["classifier_columns"].keys() <= {"x", "move", "gain"}
    assert "Effects of actions" in Path(stored["report"]).read_text(encoding="utf-8")


@pytest.mark.slow
def test_names_stay_text_in_findings_and_lines_to_paste():
    name = "<script>\u202e"
    real, synthetic = panel(200), panel(200, 1).assign(experience=lambda t: t.experience[::-1].values)
    schema = SCHEMA | {"observations": {name: {}}}
    pair = [privorl.load(table.rename(columns={"experience": name}), schema) for table in (real, synthetic)]
    result = judge(*pair)
    assert result.broken_rules[0].columns == (name,) and result.broken_rules[0].line in result.summary()
    assert "\u202e" not in result.summary() and "<script" not in render(result, "run", *pair, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": 0}, "--seeds"),
        ({"no_agents": True, "agent": "bc"}, "Leave one out"),
        ({"real": walks(3)}, "2 columns of observations"),
        ({"agent": "ppo"}, "no agent"),
        ({"schema": TABLE_SCHEMA | {"observations": {"x": {"hidden": True}}}}, 'whether "x" is hidden'),
    ],
)
def test_bad_options_are_refused(table_run, options, message):
    with pytest.raises(InputError, match=message):
        privorl.evaluate(table_run, **options)


@pytest.mark.slow
def test_a_report_never_goes_inside_a_release(table_run, tmp_path):
    shutil.copytree(table_run.release, tmp_path / "shared")
    with pytest.raises(InputError, match="release on its own"):
        privorl.evaluate(tmp_path / "shared", real=table_run.source().data)
    shutil.copytree(table_run.release, tmp_path / "run" / "release")
    with pytest.raises(InputError, match="--real"):
        privorl.evaluate(tmp_path / "run")


@pytest.mark.slow
def test_a_release_that_does_not_verify_is_not_evaluated(table_run, tmp_path):
    run = shutil.copytree(table_run.path, tmp_path / "run", ignore=shutil.ignore_patterns("report.html"))
    edit_label(run / "release", lambda label: label["settings"].update(steps=1))
    with pytest.raises(PrivorlError, match=r"does not verify.*settings steps"):
        privorl.evaluate(run)
    assert not (run / "owner/report.html").exists()


@pytest.mark.slow
def test_the_environment_comes_from_the_real_data_and_never_from_the_release(tmp_path, monkeypatch):
    monkeypatch.setattr("privorl.evaluation.evaluate.render", lambda *_: "")
    plain = walks(30)
    named = replace(plain, layout=plain.layout.model_copy(update={"env_spec": spec()}))
    run = privorl.synthesize(
        named, level="transition", eps=float("inf"), steps=3, size=100, out=tmp_path / "run"
    )
    assert run.synthetic().layout.env_spec
    methods = [privorl.evaluate(run, real=real, seeds=1, updates=2).utility.method for real in (named, plain)]
    assert methods == ["simulator", "fqe"]
