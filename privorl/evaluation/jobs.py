"""Runs agents side by side, one thread each, and remembers the results on real data."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import joblib

from privorl.runtime.files import write_whole
from privorl.runtime.progress import progress, say
from privorl.tasks import cache_folder

FORMAT = 1
# A change to any of these makes remembered results stale.
_CODE = ("agents", "environment", "features", "fqe", "learners", "transformer")


@dataclass(frozen=True)
class Job:
    run: Callable[[], float]
    # All that decides the result, for one that is worth remembering.
    key: tuple[object, ...] | None = None


def _path(key: tuple[object, ...]) -> Path:
    digest = hashlib.sha256(json.dumps([FORMAT, version("d3rlpy"), version("torch"), *key]).encode())
    for module in _CODE:
        digest.update(Path(__file__).with_name(f"{module}.py").read_bytes())
    return cache_folder() / "evaluation" / f"{digest.hexdigest()}.json"


def _recall(job: Job) -> float | None:
    try:
        return None if job.key is None else float(json.loads(_path(job.key).read_text())["value"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _remember(job: Job, value: float) -> None:
    if job.key is None:
        return
    path = _path(job.key)
    try:
        content = json.dumps({"format": FORMAT, "private": False, "value": value})
        write_whole(path, content.encode(), 0o600)  # a result on real data is for its owner alone
    except OSError as error:
        say(f"{path.parent}: {error.strerror}. The real data's agent will be trained again next time.")


def _numbered(index: int, job: Job) -> tuple[int, float]:
    return index, job.run()


def run_all(jobs: list[Job], parallel: bool = True) -> list[float]:
    values = {i: value for i, job in enumerate(jobs) if (value := _recall(job)) is not None}
    todo = [i for i in range(len(jobs)) if i not in values]
    if values:
        say(f"Reusing {len(values)} results on the real data.")
    if todo:
        workers = min(len(todo), joblib.cpu_count()) if parallel else 1
        # Loky starts fresh interpreters without running the caller's script again. With no size limit,
        # arrays go through pipes, and no real data is written to a temporary folder.
        with (
            joblib.parallel_config("loky", inner_max_num_threads=1, max_nbytes=None),
            progress("Training agents", len(todo)) as advance,
        ):
            calls = (joblib.delayed(_numbered)(i, jobs[i]) for i in todo)
            for i, value in joblib.Parallel(workers, return_as="generator_unordered", batch_size=1)(calls):
                values[i] = value
                _remember(jobs[i], value)
                advance(1)
    return [values[i] for i in range(len(jobs))]
