"""The cells of the utility study, and how each is made and measured."""

import math
import os
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import KDTree

import privorl
from privorl.data.episodes import Episodes, concatenate
from privorl.evaluation import fidelity
from privorl.evaluation.agents import train_and_score
from privorl.evaluation.environment import Simulator
from privorl.run.folder import Run
from privorl.sources import save
from privorl.tasks import TASKS

MAIN = "maze-medium"
LEVELS = ("transition", "trajectory")
OTHER_TASKS = ("maze-umaze", "maze-large", "halfcheetah")
# d3rlpy's own data sets: the file under PRIVORL_SAMPLES, the environment, the agent and the best return.
SAMPLES = {
    "pendulum": ("d3rlpy_v1/pendulum_v1.1.0.h5", "Pendulum-v1", "iql", 0.0),
    "cartpole": ("d3rlpy_v1/cartpole_v1.1.0.h5", "CartPole-v1", "cql", 500.0),
}
SETTINGS: dict[str, dict[str, Any]] = {
    "privorl": {},
    "curiosity": {"curiosity": 0.3},
    "no-curiosity": {},
    "curiosity-in-finetuning": {"finetuning_curiosity": 0.3},
    "no-pretraining": {"pretraining": 0},
    "no-critic": {"critic": 0},
    "public-only": {},
    "paper": {"preset": "paper"},
}
BASELINES = ("mst", "aim", "pate-gan", "pate-gan-pretrained")


@dataclass(frozen=True)
class Cell:
    task: str
    method: str
    level: str = ""
    epsilon: float = math.inf
    agent: str = "iql"
    seeds: int = 3

    def synthesis(self, seed: int) -> int:
        """Five seeds are spread over two synthesis runs. Otherwise each run gets three."""
        return seed % 2 if self.seeds == 5 else seed // 3

    def folder(self, work: Path, seed: int) -> Path:
        # The default has no curiosity, and the public-only model is a by-product of its run.
        method = "privorl" if SETTINGS.get(self.method) == {} else self.method
        return work / f"{self.task}_{method}_{self.level}_{self.epsilon:g}_{self.synthesis(seed)}"


def cells() -> list[Cell]:
    """In order of importance."""
    result = [Cell(MAIN, "real", seeds=5)]
    result += [Cell(MAIN, "privorl", level, eps, seeds=5) for eps in (10, 1) for level in LEVELS]
    for task, (_, _, agent, _) in SAMPLES.items():
        result += [
            Cell(task, "real", agent=agent),
            # Here synthesis runs differ more than agent seeds do.
            Cell(task, "privorl", "transition", 10, agent, seeds=9),
            Cell(task, "privorl", "trajectory", 10, agent),
        ]
    result += [Cell(MAIN, method, "trajectory", 10) for method in list(SETTINGS)[1:]]
    result += [Cell(MAIN, method, "transition", 10) for method in ("public-only", "paper", *BASELINES)]
    for task in OTHER_TASKS:
        result += [Cell(task, "real"), *(Cell(task, "privorl", level, 10) for level in LEVELS)]
    result += [Cell(MAIN, "privorl", level, 3) for level in LEVELS]
    result += [
        Cell(MAIN, "real", agent="td3+bc"),
        *(Cell(MAIN, "privorl", level, 10, "td3+bc") for level in LEVELS),
    ]
    ablations = [method for method in SETTINGS if method not in ("privorl", "public-only", "paper")]
    return result + [Cell(MAIN, method, "transition", 10) for method in ablations]


def source(task: str) -> str:
    return str(Path(os.environ["PRIVORL_SAMPLES"], SAMPLES[task][0])) if task in SAMPLES else task


@cache
def real_data(task: str) -> Episodes:
    return privorl.load(source(task))


def synthetic_data(cell: Cell, seed: int, work: Path) -> Episodes:
    """Made once and kept in `work`. A run that was stopped is resumed."""
    real, folder = real_data(cell.task), cell.folder(work, seed)
    public = list(TASKS[cell.task].public) if cell.task in TASKS else []
    if cell.method in BASELINES:
        import baselines

        path = folder.with_name(folder.name + ".hdf5")
        if not path.exists():
            joined = concatenate([privorl.load(name) for name in public])
            save(
                baselines.synthesize(cell.method, real, joined, cell.epsilon, 1e-8, cell.synthesis(seed)),
                path,
            )
        return privorl.load(path)

    if not (folder / "release").exists():
        began = time.process_time()
        privorl.synthesize(
            source(cell.task),
            level=cell.level,
            eps=cell.epsilon,
            public=public,
            config=SETTINGS[cell.method],
            seed=cell.synthesis(seed),
            out=folder,
            resume=True,
        )
        print(f"{folder.name}: {time.process_time() - began:.0f} CPU seconds", flush=True)
    run = Run(folder)
    if cell.method == "public-only":
        drawn = run.public_only(run.label.episodes)
        assert drawn is not None
        return drawn
    return run.synthetic()


def score(cell: Cell, data: Episodes, seed: int) -> dict[str, float]:
    real = real_data(cell.task)
    env = SAMPLES[cell.task][1] if cell.task in SAMPLES else real.layout.env_spec
    assert env is not None
    low, high = real.reference_scores or (_random_return(cell.task, env), SAMPLES[cell.task][3])
    earned = train_and_score(data, cell.agent, seed, env_spec=env)
    return {"score": round(100 * (earned - low) / (high - low), 1), "return": round(earned, 1)}


@cache
def _random_return(task: str, env: str) -> float:
    with Simulator(env, real_data(task).layout) as simulator:
        return simulator.random_return()


def describe(task: str, data: Episodes) -> dict[str, float]:
    """Fidelity, and for a maze what only its simulator can tell."""
    real, rng = real_data(task), np.random.default_rng(0)
    centre, spread = real.observations.mean(0), real.observations.std(0)

    def states(of: Episodes, count: int = 10_000) -> np.ndarray:
        return (of.observations[rng.choice(of.steps, count, replace=False)] - centre) / spread

    ours, theirs = states(data), states(real)
    real_radius = KDTree(theirs).query(theirs, 6)[0][:, -1]
    result = {
        "marginal": fidelity.marginal(real, data),
        "correlation": fidelity.correlation(real, data),
        # The share of real states with a synthetic one among their five nearest (Naeem et al. 2020).
        "coverage": np.mean(KDTree(ours).query(theirs)[0] <= real_radius),
        # How far a state is from its fifth neighbour, against the same in real data.
        "diversity": KDTree(ours).query(ours, 6)[0][:, -1].mean() / real_radius.mean(),
    }
    if task.startswith("maze-"):
        from privorl.tasks.maze import MazeEnv

        maze, rows = MazeEnv(task.removeprefix("maze-")), rng.choice(data.steps, 5000, replace=False)
        error = maze.advance(data.observations[rows], data.actions[rows])[0] - data.next_observations[rows]
        error /= (real.next_observations - real.observations).std(0)
        result["in_wall"] = maze.in_wall(data.observations).mean()
        result["step_error"] = np.median(np.sqrt(np.square(error).mean(1)))
    return {name: round(float(value), 4) for name, value in result.items()}
