"""Messages and progress bars, on standard error."""

import contextlib
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

from privorl.runtime.notebook import in_notebook

# In a notebook without widgets, tqdm warns and draws a plain bar, which is just as good.
with warnings.catch_warnings(action="ignore"):
    from tqdm.auto import tqdm

T = TypeVar("T")
# Seconds between redraws. A log file keeps every one, so it gets few.
ON_SCREEN, IN_A_LOG = 0.25, 20


class _Bar(tqdm):
    """Leaves no thread behind, and no lock that would fix the caller's way of starting processes."""

    monitor_interval = 0
    _lock = threading.RLock()


# Each site has a terminal of its own, where the ranks of one curator share one.
_every_rank = ContextVar("every_rank", default=False)


@contextlib.contextmanager
def on_every_rank(wanted: bool) -> Iterator[None]:
    token = _every_rank.set(wanted)
    try:
        yield
    finally:
        _every_rank.reset(token)


def _is_quiet() -> bool:
    return os.getenv("RANK", "0") != "0" and not _every_rank.get()


def say(message: str) -> None:
    if not _is_quiet():
        _Bar.write(message, file=sys.stderr)


@contextlib.contextmanager
def progress(title: str, total: float) -> Iterator[Callable[[float], object]]:
    """Yields a function that takes the amount of work just done."""
    start, pause = time.monotonic(), ON_SCREEN if sys.stderr.isatty() or in_notebook() else IN_A_LOG
    with _Bar(
        desc=title,
        total=total,
        bar_format="{l_bar}{bar}| {remaining_s:.0f} s left",
        delay=pause,
        mininterval=pause,
        miniters=0,
        leave=False,
        disable=_is_quiet(),
    ) as bar:
        yield bar.update
    say(f"{title}: done in {time.monotonic() - start:.0f} s")


def track(items: Sequence[T], title: str) -> Iterator[T]:
    with progress(title, len(items)) as advance:
        for item in items:
            yield item
            advance(1)
