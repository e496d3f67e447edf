"""The scorecard: its statistics by seeded simulation, its measures on planted faults, and the command."""

import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scorecard
import toy
from scipy import stats
from scoring import ROOT, inference, measures
from scoring.cells import FULL, QUICK, data_arguments, parse_cell
from scoring.comparison import ALL_CELLS, SHARE, CellResults, compare
from scoring.panels import PANELS
from scoring.resampling import WITHOUT, sample_without
from scoring.sides import REAL, Side, parse_side
from scoring.store import MEASURES, Release, Store, score_step

import privorl
from privorl.config import make_config
from privorl.model.generator import Generator
from privorl.model.tables import Table
from privorl.sampling.output import Trained
from privorl.tasks import collect

needs_git = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")
STEPS = [score_step("default", number) for number in range(2)]


def simulated_cell(rng, name, releases, fall=0.0, synthesis=4.0, agents=3.0, failing=0.0):
    """Scores around 80, and five skewed measures that move together."""

    def release(shift):
        level = 80 - shift + synthesis * rng.normal() - 70 * (rng.random() < failing)
        errors = np.exp(0.3 * (rng.normal() + rng.normal(size=5)))
        scores = {step: {"score": level + agents * rng.normal()} for step in STEPS}
        return {MEASURES: {f"error {n}": error for n, error in enumerate(errors)}, **scores}

    real = {MEASURES: {f"error {n}": 0 for n in range(5)}, STEPS[0]: {"score": 100}}
    sides = [[release(shift) for _ in range(releases)] for shift in (0, fall)]
    return CellResults(name, real, sides, STEPS, STEPS[:1])


def alarms(lines):
    return {(line.cell, line.measure, line.verdict) for line in lines if line.is_real}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("releases", "noise"),
    [(3, {}), (3, {"synthesis": 15, "agents": 0.5}), (3, {"synthesis": 0}), (5, {"failing": 1 / 3})],
)
def test_equal_sides_seldom_show_any_gain_or_fall(releases, noise):
    """36 differences each time, of which one would pass a plain t test in most comparisons."""
    rng = np.random.default_rng(0)
    trials = [compare([simulated_cell(rng, str(n), releases, **noise) for n in range(6)]) for _ in range(200)]
    assert np.mean([bool(alarms(lines)) for lines in trials]) <= 0.075


def test_a_planted_fall_is_caught_in_its_own_cell():
    rng, found = np.random.default_rng(0), []
    for _ in range(100):
        found.append(alarms(compare([simulated_cell(rng, str(n), 5, fall=20 * (n == 2)) for n in range(6)])))
    assert np.mean([("2", SHARE, "FALL") in each for each in found]) >= 0.95
    assert np.mean([any(cell not in ("2", ALL_CELLS) for cell, *_ in each) for each in found]) <= 0.1


def test_a_small_gain_in_every_cell_shows_in_their_mean():
    rng = np.random.default_rng(0)
    found = [alarms(compare([simulated_cell(rng, str(n), 3, fall=-6) for n in range(12)])) for _ in range(50)]
    assert np.mean([(ALL_CELLS, SHARE, "GAIN") in each for each in found]) >= 0.9


def test_the_analysis_of_variance_finds_both_noises():
    rng = np.random.default_rng(0)
    sides = [mean + 4 * rng.normal(size=(4000, 1)) + 9 * rng.normal(size=(4000, 3)) for mean in (0, 50)]
    noise = inference.split_noise(*sides)
    assert (noise.synthesis, noise.agents) == pytest.approx((4, 9), rel=0.05)


def test_the_interval_is_students_on_the_releases_means():
    before, after = np.array([[1, 2], [5, 7], [9, 8.0]]), np.array([[4, 4], [12, 11], [20, 22], [9, 9.0]])
    ours, theirs = inference.difference(before, after, 0), stats.ttest_ind(after.mean(1), before.mean(1))
    interval = (ours.estimate - ours.margin, ours.estimate + ours.margin)
    assert (ours.p_value, *interval) == pytest.approx((theirs.pvalue, *theirs.confidence_interval()))


@pytest.mark.parametrize(
    ("measure", "before", "after", "verdict", "worst"),
    [
        ("coverage", [0.80, 0.81, 0.82], [0.40, 0.41, 0.42], "FALL", 0.40),
        ("in_wall", [0.80, 0.81, 0.82], [0.40, 0.41, 0.42], "GAIN", 0.42),
        # The real answer is 0.5.
        ("an effect", [0.49, 0.50, 0.51], [0.10, 0.90, 0.91], "FALL", 0.91),
        ("in_wall", [0, 0, 0], [0.0002, 0.0002, 0.0002], "", 0.0002),
        ("in_wall", [0, 0, 0], [0.9], "not tested", 0.9),
    ],
)
def test_a_verdict_knows_which_way_is_better(measure, before, after, verdict, worst):
    sides = [[{MEASURES: {measure: value}} for value in side] for side in (before, after)]
    (line,) = compare([CellResults("cell", {MEASURES: {measure: 0.5}}, sides)])
    assert (line.verdict, line.worst(line.sides[1])) == (verdict, worst)


@pytest.fixture(scope="module")
def maze():
    return collect("maze-medium", 60)


@pytest.mark.slow
def test_each_planted_fault_moves_its_own_measure(maze):
    def measured(**faults):
        data = replace(maze, **faults)
        return measures.against_truth("maze-medium", maze, data) | measures.spread_of_states(maze, data)

    faultless = dict.fromkeys(["step_error", "in_wall", "true_reward_error", "true_rich_reward_error"], 0)
    faultless |= {"rich_states": 0.05, "coverage": 1, "diversity": 1}
    assert measured() == pytest.approx(faultless, abs=0.002)

    drift = 0.3 * (maze.next_observations - maze.observations).std(0)
    found = measured(next_observations=maze.next_observations + drift)
    assert found == pytest.approx(faultless | {"step_error": 0.3}, abs=0.002)

    peak = maze.rewards > np.quantile(maze.rewards, 0.95)
    found = measured(rewards=maze.rewards - peak * maze.rewards.std())
    blunted = {"true_reward_error": 0.05**0.5, "true_rich_reward_error": 1}
    assert found == pytest.approx(faultless | blunted, abs=0.005)

    cornered = maze.observations.copy()
    cornered[::2, :2] = 3.5
    found = measured(observations=cornered)
    assert found["in_wall"] == 0.5 and found["coverage"] < 1


@pytest.mark.parametrize("task", ["mountain-car", "pendulum", "cartpole"])
def test_the_simulators_agree_with_real_logs(task, request):
    if task == "mountain-car":
        real = collect(task, 10)
    else:
        real = privorl.load(request.getfixturevalue("samples") / f"d3rlpy_v1/{task}_v1.1.0.h5")
    found = measures.against_truth(task, real, real)
    assert found["step_error"] < 0.001 and found.get("true_reward_error", 0) < 0.001
    assert found.get("missed_endings", 0) == 0


def test_steps_that_go_on_where_the_simulator_ends_are_counted():
    real = collect("mountain-car", 10)
    endless = replace(real, terminated=np.zeros(len(real), bool))
    found = measures.against_truth("mountain-car", real, endless)
    assert found["missed_endings"] == real.terminated.sum() / real.steps > 0


def test_the_learning_rate_of_simulated_q_learners_is_found():
    rng, people, rows = np.random.default_rng(0), np.arange(500), []
    values = np.zeros((len(people), 2))
    for trial in range(100):
        choice = (rng.logistic(size=len(people)) < 4 * (values[:, 1] - values[:, 0])).astype(int)
        reward = (rng.random(len(people)) < 0.5).astype(int)
        values[people, choice] += 0.25 * (reward - values[people, choice])
        rows.append(pd.DataFrame({"participant": people, "trial": trial, "choice": choice, "reward": reward}))
    # Some people leave early, as a release's may.
    table = pd.concat(rows, ignore_index=True).query("trial < 60 or participant > 100")
    assert PANELS["choices"].answers(table)["Fitted Q-learning rate"] == pytest.approx(0.25, abs=0.02)


def test_the_purchase_statistics_of_a_log_small_enough_to_count():
    dates = ["1997-01-01", "1997-01-11", "1997-10-01", "1997-02-01", "1997-03-01", "1997-03-01"]
    table = pd.DataFrame({"users_id": [1, 1, 1, 2, 3, 3], "date": dates, "amt": [50, 50, 100, 10, 5, 5]})
    found = list(PANELS["cdnow"].answers(table[::-1]).values())
    assert found == pytest.approx([1 / 3, 220e-6, 10, 196.2, 1])


def test_every_listed_cell_has_the_name_that_it_is_stored_under():
    assert [parse_cell(name).name for name in FULL] == list(FULL) and set(QUICK) <= set(FULL)


@pytest.mark.parametrize(
    ("name", "public"),
    [
        ("halfcheetah_transition_10", 0),
        ("halfcheetah_transition_10_public", 1),
        ("maze-umaze_transition_10", 3),
        ("maze-umaze_transition_10_no-public", 0),
    ],
)
def test_a_cells_name_says_where_it_departs_from_the_usual_public_data(name, public):
    assert parse_cell(name).name == name and len(parse_cell(name).public) == public


@needs_git
def test_a_side_can_retune_a_mechanism_or_switch_it_off():
    side = parse_side("HEAD,tuning.tables.share=0,tuning.world-model.imitation=0")
    config = make_config("trajectory", tomllib.loads(side.settings_toml()))
    assert config.tuning == {"tables": {"share": 0}, "world-model": {"imitation": 0}}


@pytest.mark.parametrize("part", WITHOUT)
def test_resampling_leaves_out_its_own_part_and_no_other(part):
    model = Generator(toy.network(Generator, "transition").featurizer)
    model.hazard_offsets += 1
    model.step.offsets += 1
    trained = Trained(model, (Table(columns=[0], knots=[[0, 1]], shares=[1, 0], noise=0, chances=[1, 0]),))

    def acting(trained):
        model, encoding = trained.model, trained.model.featurizer.encoding
        found = {
            "critic": trained.critic,
            "hazards": model.hazard_offsets.any(),
            "returns": encoding.returns_pull,
            "shares": model.step.offsets.any(),
        }
        return {name for name, acts in found.items() if acts}

    assert acting(WITHOUT[part](trained)) == set(WITHOUT) - {part}
    assert acting(trained) == set(WITHOUT)


def test_a_revision_gets_a_schema_without_the_keys_that_it_does_not_know(tmp_path):
    (old := tmp_path / "old/privorl/data").mkdir(parents=True)
    (old / "schema.py").write_text("class Schema:\n    person: str\n")
    whole, cut = (
        tomllib.loads(Path(data_arguments("trial", tmp_path, code)[-1]).read_text())
        for code in (ROOT, tmp_path / "old")
    )
    assert whole.pop("analyses") and cut == whole


def options(folder):
    return ["--work", str(folder / "work"), "--published", str(folder / "published.csv"), "--jobs", "1"]


@needs_git
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no-such-revision"], "is no revision"),
        (["HEAD,critic"], "is no setting"),
        (["HEAD,without=nothing"], "one of critic, hazards"),
        (["HEAD,without=hazards,critic=0"], "stands alone"),
        (["HEAD", "--cells", "pendulum"], "is no cell"),
        (["HEAD", "--cells", "hopper_trajectory_1_public"], "has no public data"),
        (["HEAD", "--cells", "pendulum_trajectory_1"], "Set PRIVORL_SAMPLES"),
        (["mst", "--cells", "maze-medium_trajectory_1"], "works at transition level"),
        (["HEAD", "--releases", "0"], "invalid positive value"),
    ],
)
def test_bad_input_is_refused_before_any_synthesis(arguments, message, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("PRIVORL_SAMPLES", raising=False)
    with pytest.raises(SystemExit, match="2"):
        scorecard.main([*arguments, *options(tmp_path)])
    assert message in capsys.readouterr().err and not (tmp_path / "work" / "results").exists()


@needs_git
def test_a_side_meets_other_releases_of_itself_and_a_fall_fails_the_command(tmp_path, capsys):
    store, cell = Store(tmp_path / "work", tmp_path / "published.csv"), "maze-medium_trajectory_1"
    store.record(Release(REAL, "maze-medium"), MEASURES, {"in_wall": 0})
    for number, in_wall in enumerate([0.01, 0.02, 0.03, 0.31, 0.32, 0.33]):
        store.record(Release(parse_side("HEAD"), cell, number), MEASURES, {"in_wall": in_wall})
    assert scorecard.main(["HEAD", "HEAD", "--quick", "--cells", cell, *options(tmp_path)]) == 1
    assert "| in_wall | 0 | 0.020 (0.030) | 0.320 (0.330) | 0.300 ± 0.023 | FALL |" in capsys.readouterr().out


def test_a_release_made_again_takes_no_result_from_the_published_one(tmp_path):
    release, published = Release(Side("1234567"), "cell"), tmp_path / "published.csv"
    first, second = (Store(tmp_path / name, published) for name in ("first", "second"))
    first.record(release, MEASURES, {"in_wall": 0.25})
    first.publish([release])
    assert second.load(release) == {MEASURES: {"in_wall": 0.25}}
    second.record(release, "synthesis", {"cpu_seconds": 3})
    assert second.load(release) == {"synthesis": {"cpu_seconds": 3}}


@pytest.mark.slow
@needs_git
def test_a_failed_synthesis_is_named_and_never_scored(tmp_path, capsys):
    arguments = [".,no_such_setting=1", "--cells", "trial_trajectory_10", "--releases", "1"]
    assert scorecard.main([*arguments, *options(tmp_path)]) == 1
    printed = capsys.readouterr()
    assert "The synthesis failed" in printed.err and "## Missing" in printed.out and "|" not in printed.out


@pytest.mark.slow
@needs_git
def test_the_command_synthesizes_measures_scores_and_resumes(tmp_path):
    tiny, cell = ".,steps=2,warm_start=0,critic=0,effort=1,sampler_steps=2", "mountain-car_trajectory_10"

    def command(*more):
        arguments = [tiny, "--cells", cell, "--releases", "1", *options(tmp_path), *more]
        script = ROOT / "scripts" / "scorecard.py"
        return subprocess.run(
            [sys.executable, script, *arguments], capture_output=True, text=True, check=True
        )

    assert "| step_error | 0 |" in command("--quick").stdout
    store = Store(tmp_path / "work")
    release = Release(parse_side(tiny), cell)
    model = store.folder(release) / "run" / "release" / "model.safetensors"
    made = model.stat().st_mtime_ns
    assert store.local(release)[MEASURES]["step_error"] > 0.1
    assert not (tmp_path / "published.csv").exists()

    assert len(sample_without("hazards", model.parent, 0)) == len(privorl.load(model.parent))

    # Stored scores stand for the real data's, which spares three trainings.
    for number in range(scorecard.REAL_SEEDS):
        store.record(Release(REAL, "mountain-car"), score_step("bc", number), {"score": 50})
    scored = command("--agent", "bc", "--seeds", "1", "--save")
    share = 2 * store.local(release)[score_step("bc", 0)]["score"]
    row = next(line for line in scored.stdout.splitlines() if line.startswith(f"| {cell} | 50.0 |"))
    assert float(row.split()[5].replace("−", "-")) == pytest.approx(share, abs=0.5)
    assert model.stat().st_mtime_ns == made

    elsewhere = command("--agent", "bc", "--seeds", "1", "--work", tmp_path / "empty")
    assert elsewhere.stdout == scored.stdout and not (tmp_path / "empty").exists()
