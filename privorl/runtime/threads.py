"""Compute threads. Idle ones sleep, since by default they spin, and beside other work for each other."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import joblib
import torch
from threadpoolctl import ThreadpoolController

# In a narrower network, waking a second thread takes longer than the work that it would share.
SHARED_WIDTH = 128
# Further jobs side by side would mostly wait for Python's global lock.
MOST_JOBS = 2
T = TypeVar("T")


@contextlib.contextmanager
def sleeping_threads() -> Iterator[None]:
    """OMP_WAIT_POLICY is read when torch is imported, which a caller may have done long before."""
    pools = ThreadpoolController()
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        # OpenBLAS has a spinning pool of its own, and NumPy's products here are small.
        stack.enter_context(pools.select(internal_api="openblas").limit(limits=1))
        for pool in (
            () if "OMP_WAIT_POLICY" in os.environ else pools.select(user_api="openmp").lib_controllers
        ):
            if hasattr(pool.dynlib, "kmp_set_blocktime"):
                stack.callback(pool.dynlib.kmp_set_blocktime, pool.dynlib.kmp_get_blocktime())
                pool.dynlib.kmp_set_blocktime(0)
            elif pool.num_threads > 1 and hasattr(pool.dynlib, "GOMP_parallel"):
                stack.enter_context(_idle_team(pool.dynlib))
        yield


def suit_threads(width: int) -> None:
    """For a network of this width, until `sleeping_threads` ends. A user's own choice stands."""
    if width < SHARED_WIDTH and not _user_chose():
        torch.set_num_threads(1)


def spare_jobs() -> int:
    """How many jobs may run side by side on the cores that `suit_threads` left idle."""
    return min(MOST_JOBS, joblib.cpu_count()) if torch.get_num_threads() == 1 and not _user_chose() else 1


def side_by_side(
    jobs: Sequence[Callable[[], T]], workers: int, stop: threading.Event
) -> Generator[T, None, None]:
    """The results, in order. A thread cannot be interrupted, so a job has to give up once `stop` is set."""
    if min(workers, len(jobs)) < 2:
        yield from (job() for job in jobs)
        return
    with ThreadPoolExecutor(workers) as pool:
        try:
            # A few at a time, so that results never pile up in memory.
            for first in range(0, len(jobs), workers):
                yield from pool.map(lambda job: job(), jobs[first : first + workers])
        finally:
            stop.set()


def _user_chose() -> bool:
    return bool({"OMP_NUM_THREADS", "OMP_WAIT_POLICY"} & os.environ.keys())


@contextlib.contextmanager
def _idle_team(gomp: ctypes.CDLL) -> Iterator[None]:
    """GNU's OpenMP cannot be told to sleep once it is loaded.

    It stops spinning if it has more threads than CPUs, so this parks an idle team of that many.
    """
    done = threading.Event()

    def park() -> None:
        gomp.GOMP_parallel(gomp.omp_get_thread_num, None, gomp.omp_get_num_procs() + 1, 0)
        done.wait()

    thread = threading.Thread(target=park, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
