"""The cells of the scorecard. A cell is a data set, a level and a budget."""

import os
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import pandas as pd
import tomlkit

import privorl
from privorl.data.episodes import Episodes
from privorl.errors import InputError
from privorl.runtime.files import replacing
from privorl.tasks import TASKS
from scoring import ROOT
from scoring.panels import PANELS


@dataclass(frozen=True)
class SampleLog:
    """One of d3rlpy's own data sets, which name no environment."""

    file: str
    env: str
    best_return: float


SAMPLE_LOGS = {
    "pendulum": SampleLog("d3rlpy_v1/pendulum_v1.1.0.h5", "Pendulum-v1", 0.0),
    "cartpole": SampleLog("d3rlpy_v1/cartpole_v1.1.0.h5", "CartPole-v1", 500.0),
}
# Keys of a schema that older revisions lack, and that a release can do without.
LATER_KEYS = ("analyses",)
_NAME = re.compile(r"([\w-]+?)_(trajectory|transition)_(\d+(?:\.\d+)?)(_no-public|_public)?")


@dataclass(frozen=True)
class Cell:
    task: str
    level: str
    epsilon: float
    # Whether it has its task's public data, which by default only the mazes do.
    has_public: bool

    @property
    def name(self) -> str:
        suffix = "_public" if self.has_public else "_no-public"
        is_usual = self.has_public == self.task.startswith("maze-")
        return f"{self.task}_{self.level}_{self.epsilon:g}" + ("" if is_usual else suffix)

    @property
    def public(self) -> tuple[str, ...]:
        return TASKS[self.task].public if self.has_public else ()


def parse_cell(name: str) -> Cell:
    tasks = [*SAMPLE_LOGS, *TASKS, *PANELS]
    match = _NAME.fullmatch(name)
    if not match or match[1] not in tasks or not float(match[3]):
        raise InputError(
            f'"{name}" is no cell. Write TASK_LEVEL_EPSILON, such as pendulum_trajectory_10, and add '
            f"_no-public for a maze or _public for halfcheetah. The tasks are {', '.join(tasks)}."
        )
    task, suffix = match[1], match[4]
    if suffix == "_public" and not (task in TASKS and TASKS[task].public):
        raise InputError(f'"{name}" is no cell, since {task} has no public data.')
    has_public = suffix == "_public" if suffix else task.startswith("maze-")
    return Cell(task, match[2], float(match[3]), has_public)


# Discrete actions and exits, walls and a peak of reward, and a cohort: the cheapest cell of each kind.
QUICK = (
    "cartpole_trajectory_3",
    "maze-medium_trajectory_1_no-public",
    "psid_trajectory_10",
)
FULL = (
    "pendulum_trajectory_10",
    "pendulum_trajectory_3",
    "pendulum_transition_10",
    "cartpole_trajectory_10",
    "cartpole_trajectory_3",
    "cartpole_transition_10",
    "mountain-car_trajectory_10",
    "acrobot_trajectory_10",
    "hopper_trajectory_10",
    "walker_trajectory_10",
    "reacher_trajectory_10",
    "maze-medium_trajectory_10",
    "maze-medium_trajectory_10_no-public",
    "maze-medium_trajectory_1",
    "maze-medium_trajectory_1_no-public",
    "maze-medium_transition_10",
    "maze-umaze_trajectory_10",
    "maze-umaze_transition_10",
    "maze-large_trajectory_10",
    "maze-large_transition_10",
    "nlswork_trajectory_10",
    "psid_trajectory_10",
    "choices_trajectory_10",
    "cdnow_trajectory_10",
)


def sample_file(name: str) -> Path:
    folder = os.getenv("PRIVORL_SAMPLES")
    if not folder or not Path(folder, name).is_file():
        raise InputError(
            f"$PRIVORL_SAMPLES/{name} is missing. Set PRIVORL_SAMPLES to the folder that holds it, "
            "or choose other cells."
        )
    return Path(folder, name).resolve()


def source(task: str) -> str:
    """What `privorl.load` takes for a task that is no panel."""
    return str(sample_file(SAMPLE_LOGS[task].file)) if task in SAMPLE_LOGS else task


@lru_cache(maxsize=2)
def real_data(task: str) -> Episodes:
    return privorl.load(source(task))


def panel_files(task: str, work: Path) -> tuple[Path, Path]:
    """The table, as a plain CSV file that every revision reads, and its schema."""
    schema = ROOT / "configs" / "schemas" / f"{task}.toml"
    origin = PANELS[task].source
    if not schema.exists():
        schema = sample_file(f"{task}/schema.toml")
    if isinstance(origin, str) and origin.endswith(".csv"):
        return sample_file(origin), schema

    table = work / "data" / f"{task}.csv"
    if not table.exists():
        rows = pd.read_csv(sample_file(origin), dtype=str) if isinstance(origin, str) else origin()
        with replacing(table) as partial:
            rows.to_csv(partial, index=False)
    return table, schema


def data_arguments(task: str, work: Path, code: Path = ROOT) -> list[str]:
    """The part of a `privorl synthesize` command that names the data, for the package in `code`."""
    if task not in PANELS:
        return [source(task)]
    table, schema = panel_files(task, work)
    return [str(table), "--schema", str(_readable_by(code, schema, work / "data" / f"{task}.toml"))]


def _readable_by(code: Path, schema: Path, copy: Path) -> Path:
    """The schema, or a copy without the later keys that this revision would refuse."""
    fields = (code / "privorl" / "data" / "schema.py").read_text(encoding="utf-8")
    document = tomlkit.parse(schema.read_text(encoding="utf-8"))
    unknown = [key for key in LATER_KEYS if key in document and f"\n    {key}:" not in fields]
    if not unknown:
        return schema
    for key in unknown:
        del document[key]
    copy = copy.with_stem("_without-".join([copy.stem, *unknown]))
    with replacing(copy) as partial:
        partial.write_text(tomlkit.dumps(document), encoding="utf-8")
    return copy
