"""Simulated data sets, collected on first use and then cached."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import platformdirs
from filelock import FileLock

from privorl.data.episodes import ARRAYS, Episodes
from privorl.data.layout import Layout
from privorl.errors import InputError
from privorl.runtime.files import replacing

CACHE_FORMAT = 1
DEFAULT_TASK = "maze-medium"


@dataclass(frozen=True)
class Task:
    module: str
    episodes: int
    seed: int
    arguments: tuple[str, ...] = ()
    # The tasks that stand in for public data in the default run and in the benchmarks.
    public: tuple[str, ...] = ()


def _maze(name: str, episodes: int, seed: int) -> Task:
    others = tuple(f"maze-{other}" for other in ("open", "umaze", "medium", "large") if other != name)
    return Task("maze", episodes, seed, (name,), others)


TASKS = {
    "maze-open": _maze("open", 1000, 1),
    "maze-umaze": _maze("umaze", 5000, 2),
    "maze-medium": _maze("medium", 5000, 3),
    "maze-large": _maze("large", 5000, 4),
    "sepsis": Task("sepsis", 17_000, 5),
    "mountain-car": Task("control", 600, 8, ("mountain-car",)),
    "acrobot": Task("control", 1000, 9, ("acrobot",)),
    "hopper": Task("control", 1500, 10, ("hopper",)),
    "walker": Task("control", 2000, 11, ("walker",)),
    "reacher": Task("control", 2000, 12, ("reacher",)),
    "taxi": Task("control", 5000, 13, ("taxi",)),
    "halfcheetah": Task("halfcheetah", 200, 6, public=("halfcheetah-public",)),
    "halfcheetah-public": Task("halfcheetah", 50, 7),
}


def cache_folder() -> Path:
    return Path(os.getenv("PRIVORL_CACHE") or platformdirs.user_cache_path("privorl"))


_may_write = ContextVar("may_write", default=True)


@contextlib.contextmanager
def uncached() -> Iterator[None]:
    """Inside this, the cache is read but never written, as a dry run promises."""
    token = _may_write.set(False)
    try:
        yield
    finally:
        _may_write.reset(token)


def collect(name: str, episodes: int | None = None) -> Episodes:
    """A task's data set: its usual size from the cache, or any other size afresh."""
    if name not in TASKS:
        raise InputError(f'There is no task "{name}". Choose one of {", ".join(TASKS)}.')
    task = TASKS[name]

    def simulate() -> Episodes:
        # Simulators take seconds to import, and a warm cache needs none.
        module = import_module(f"privorl.tasks.{task.module}")
        return module.collect(*task.arguments, episodes or task.episodes, task.seed)

    return simulate() if episodes else _cached(cache_folder() / f"{name}-v{CACHE_FORMAT}.npz", simulate)


def _cached(path: Path, simulate: Callable[[], Episodes]) -> Episodes:
    if not path.exists():
        if not _may_write.get():
            return replace(simulate(), format="task")
        _store(path, simulate)
    try:
        with np.load(path, allow_pickle=False) as file:
            stored = json.loads(str(file["about"]))
            arrays = {name: file[name] for name in ARRAYS}
    except (OSError, ValueError, KeyError, EOFError, BadZipFile):
        raise InputError(
            f"The cached task {path} is damaged. Delete it, and it is collected again."
        ) from None
    scores = stored["scores"] and tuple(stored["scores"])
    return Episodes(Layout.model_validate(stored["layout"]), **arrays, format="task", reference_scores=scores)


def _store(path: Path, simulate: Callable[[], Episodes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            data = simulate()
            about = json.dumps({"layout": data.layout.model_dump(), "scores": data.reference_scores})
            with replacing(path) as partial:
                np.savez(partial, about=about, **{name: getattr(data, name) for name in ARRAYS})
