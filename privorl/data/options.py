"""What the owner declares about how DATA is read, where the file itself does not say."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from privorl.errors import InputError

ENDS = {
    "flags": "every terminal or timeout flag ends an episode",
    "runs": "a run of terminal flags ends one episode, as does a timeout",
    "restarts": "a terminal flag ends an episode unless the next row carries on from it, and a timeout does",
    "timeouts": "only timeouts end episodes",
    "jumps": "an episode ends wherever the next observation is not the next row's observation",
    "rows": "every row is an episode of its own",
    "single": "the whole file is one episode",
}
# The options that an owner can give.
READING = ("ends", "finals", "actions", "precision", "person", "names", "shifted")
_CHOICES = {"finals": ("stored", "unknown"), "actions": ("discrete", "continuous"), "precision": (32, 64)}


@dataclass(frozen=True)
class Options:
    # One of ENDS, or the steps in every episode.
    ends: str | int | None = None
    # Whether the next observation in an episode's last row is its final observation.
    finals: str | None = None
    actions: str | None = None
    # The bits of a float.
    precision: int | None = None
    # The array that says whose each step or episode is, or "none".
    person: str | None = None
    # Which array plays which role, as "rewards=next/reward,terminals=done".
    names: str | None = None
    # The roles whose rows hold what led to that row's observation, as "actions,rewards".
    shifted: str | None = None
    # That of the run which the data is read for.
    level: str | None = None
    # False for data that no run protects: public data, stand-ins, given episodes, and real data to compare.
    sensitive: bool = True
    # A table's, in any form that `read_schema` takes.
    schema: Any = None
    # A Gymnasium environment, its factory, its id or its spec's JSON, for data that declares no spaces.
    env: Any = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any], **others: Any) -> Self:
        """From the arguments of a public function, which names each of READING."""
        return cls(**{name: arguments[name] for name in READING}, **others)

    @property
    def declared(self) -> dict[str, Any]:
        """The options that the owner gave."""
        return {name: value for name in READING if (value := getattr(self, name)) is not None}

    def __post_init__(self) -> None:
        if self.ends is not None:
            text, rules = str(self.ends), ", ".join(ENDS)
            if text not in ENDS and not (text.isdecimal() and len(text) < 12 and int(text) > 0):
                raise InputError(f'--ends cannot be "{text}". Use {rules} or the steps in every episode.')
            object.__setattr__(self, "ends", text)
        for name, (one, other) in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, one, other):
                raise InputError(f'--{name} cannot be "{value}". Use {one} or {other}.')
        for name in ("person", "names", "shifted"):
            if not isinstance(value := getattr(self, name), str | None):
                raise InputError(f"--{name} takes text, and not {value!r}. See docs/formats.md.")
