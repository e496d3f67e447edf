"""Keeps the notices of d3rlpy, gym and gymnasium-robotics off the user's terminal."""

import contextlib
import io
import logging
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
    """d3rlpy takes seconds to import and logs every call, so it comes late and muted."""
    with silenced():
        import d3rlpy
        import structlog

    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    return d3rlpy
