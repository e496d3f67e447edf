"""Runs agents side by side, one thread each, and remembers the results on real data."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import joblib

from privorl.runtime.progress import progress, say
from privorl.tasks import cache_folder


@dataclass(frozen=True)
class Trial:
    run: Callable[[], float]
    # Everything that decides the result, which is cached under it. With None, it is not cached.
    key: tuple[object, ...] | None = None


def _result(key: object, code: str, run: Callable[[], float]) -> float:
    """`key` and `code` are arguments so that joblib's cache hashes them."""
    return run()


def _memory() -> Any:
    """`_result`, remembered by key and code in a folder that its owner alone can read."""
    folder = cache_folder() / "evaluation" / "results"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return joblib.Memory(folder, verbose=0).cache(_result, ignore=["run"])
    except OSError as error:
        say(f"{folder}: {error.strerror}. The real data's agent will be trained again next time.")
        return joblib.Memory(None).cache(_result)


def run_all(trials: list[Trial], parallel: bool = True, title: str = "Training agents") -> list[float]:
    # A change to the agents' code makes the cached results stale.
    folder = Path(__file__).parent
    sources = [path.read_bytes() for path in (*sorted(folder.glob("*.py")), folder.parent / "features.py")]
    code, remembered = joblib.hash([version("d3rlpy"), version("torch"), sources]), _memory()
    known = sum(t.key is not None and remembered.check_call_in_cache(t.key, code, t.run) for t in trials)
    if known:
        say(f"Reusing {known} results on the real data.")
    workers = min(len(trials) - known, joblib.cpu_count()) if parallel else 1
    calls = (joblib.delayed(_result if t.key is None else remembered)(t.key, code, t.run) for t in trials)
    values = []
    # Loky starts fresh interpreters without running the caller's script again. With no size limit,
    # arrays go through pipes, and no real data is written to a temporary folder.
    with (
        joblib.parallel_config("loky", inner_max_num_threads=1, max_nbytes=None),
        progress(title, len(trials)) as advance,
    ):
        for value in joblib.Parallel(workers or 1, return_as="generator", batch_size=1)(calls):
            values.append(value)
            advance(1)
    return values
