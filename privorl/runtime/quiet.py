"""Keeps the notices of d3rlpy, gym and gymnasium-robotics off the user's terminal."""

import contextlib
import io
import sys
import warnings
from collections.abc import Iterator
from types import ModuleType


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def import_d3rlpy() -> ModuleType:
    """d3rlpy takes seconds to import, so it comes late. It also sets up structlog, which is the caller's."""
    import structlog

    if "d3rlpy" in sys.modules:
        return sys.modules["d3rlpy"]
    before = structlog.get_config() if structlog.is_configured() else None
    with silenced():
        import d3rlpy

    structlog.reset_defaults()
    if before:
        structlog.configure(**before)
    return d3rlpy
