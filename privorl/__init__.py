"""Differentially private synthetic data for offline reinforcement learning.

The names in `__all__` are the public API. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from privorl._version import __version__ as __version__
from privorl.errors import InputError, PrivorlError

if TYPE_CHECKING:
    from privorl.auditing import audit
    from privorl.evaluation.evaluate import evaluate
    from privorl.evaluation.forecast import forecast
    from privorl.formats.conversions import Episodes
    from privorl.release.verify import verify
    from privorl.run.ledger import budget
    from privorl.run.publish import publish
    from privorl.run.sample import sample
    from privorl.run.synthesize import synthesize
    from privorl.sources import load

__all__ = [
    "Episodes",
    "InputError",
    "PrivorlError",
    "audit",
    "budget",
    "evaluate",
    "forecast",
    "load",
    "publish",
    "sample",
    "synthesize",
    "verify",
]

# Imported on first use, since torch alone takes seconds.
_HOMES = {
    "Episodes": "formats.conversions",
    "audit": "auditing",
    "budget": "run.ledger",
    "evaluate": "evaluation.evaluate",
    "forecast": "evaluation.forecast",
    "load": "sources",
    "publish": "run.publish",
    "sample": "run.sample",
    "synthesize": "run.synthesize",
    "verify": "release.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'privorl' has no attribute {name!r}")
    return getattr(import_module(f"privorl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
