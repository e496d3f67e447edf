"""privacy.json: what a release promises, and which files the promise covers."""

import importlib.metadata
import json
import math
import platform
import re
from datetime import UTC, datetime
from pathlib import Path, PurePath, PureWindowsPath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from privorl._version import __version__
from privorl.data.about import About
from privorl.data.layout import Layout
from privorl.errors import InputError
from privorl.privacy.plan import Mechanism, Plan, Unit
from privorl.release import guarantee, wording
from privorl.release.guarantee import FALSE_POSITIVE_RATE, AttackBound, GroupBound, Renyi
from privorl.release.match import Match
from privorl.release.spent import Spent
from privorl.runtime.files import as_text

FORMAT = 3
LABEL, CARD, TABLE = "privacy.json", "README.md", "synthetic.csv"
MINARI, TRANSITIONS = "data", "transitions.hdf5"
WEIGHTS, MODEL = "model.safetensors", "model.json"
# Only in a release whose schema declares analyses.
ANALYSES = "analyses.json"
# It marks the output of `sample --given`, which has no label.
CONTINUATION = "continuation.json"
LARGEST_LABEL = 16 << 20
LIBRARIES = ("scipy", "opendp", "torch", "numpy", "cryptography", "minari", "h5py", "safetensors")

Level = Literal["transition", "trajectory"]
# The card shows these as they are, so they must not hold markup.
Word = Annotated[str, Field(pattern=r"^[\w.+!-]+$")]


class EarlierRelease(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """A release that served as public data, with the guarantee that it was made under."""

    run_id: str
    unit: Unit
    epsilon: float = Field(ge=0)
    delta: float = Field(ge=0, lt=1)


class Provenance(BaseModel, frozen=True, extra="forbid", ser_json_inf_nan="constants"):
    """What a release says about the run behind it. All of it is public or was noised."""

    plan: Plan
    level: Level
    layout: Layout
    run_id: str
    # What each of the plan's mechanisms is for, by its name, in a sentence or two for the card.
    purposes: dict[str, str] = {}
    # How well the synthetic data agrees with the run's noisy measurements.
    match: tuple[Match, ...] = ()
    about: About = About()
    # For a subgroup, the rule that every first step meets.
    where: str | None = None
    # How the file was read, in short plain words. None of it may come from the rows.
    reading: dict[str, str] = {}
    public_data: tuple[str, ...] = ()
    earlier_releases: tuple[EarlierRelease, ...] = ()
    sites: int = 1
    spent: Spent | None = None
    settings: dict[str, Any] = {}
    warnings: tuple[str, ...] = ()
    steps_per_episode: float | None = Field(None, allow_inf_nan=False)
    episodes_per_unit: float | None = Field(None, allow_inf_nan=False)


class Label(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    format: int = Field(FORMAT, ge=1)
    private: bool
    unit: Unit
    epsilon: float | None = Field(ge=0)
    delta: float = Field(ge=0, lt=1)
    # Only in a published copy, and in what is sampled from one.
    spent: Spent | None = None
    mechanisms: tuple[Mechanism, ...]
    # The method's own words for its mechanisms. Empty for a model of privorl 0.1.
    purposes: dict[str, str] = {}
    level: Level
    run_id: str
    about: About = About()
    # The day alone: the time at which a run ends can depend on the data.
    created: str = Field(pattern=r"^\d{4}-\d\d-\d\d$")
    episodes: int = Field(ge=0)
    steps: int = Field(ge=0)
    # For a subgroup, the rule that every first step meets.
    where: str | None = None
    # The next nine state the guarantee, so a run without privacy leaves them out.
    definition: str | None = None
    neighbours: str | None = None
    domain: str | None = None
    composition: str | None = None
    post_processing: str | None = None
    descriptions: dict[str, str] = {}
    attack: AttackBound | None = None
    scales: tuple[GroupBound, ...] = ()
    renyi: Renyi | None = None
    trust_model: str
    sites: int = Field(1, ge=1)
    treated_as_public: tuple[str, ...]
    not_covered: tuple[str, ...]
    reading: dict[str, str] = {}
    public_data: tuple[str, ...]
    earlier_releases: tuple[EarlierRelease, ...] = ()
    steps_per_episode: float | None
    episodes_per_unit: float | None
    warnings: tuple[str, ...]
    match: tuple[Match, ...] = ()
    settings: dict[str, Any]
    versions: dict[Word, Word]
    # The SHA-256 of every file but the label itself.
    files: dict[str, str]

    @property
    def plan(self) -> Plan:
        return Plan(unit=self.unit, epsilon=self.epsilon, delta=self.delta, mechanisms=self.mechanisms)

    @property
    def terms(self) -> str:
        return "no privacy" if self.epsilon is None else guarantee.terms(self.epsilon, self.delta)


def _derived(
    plan: Plan, purposes: dict[str, str], steps_per_episode: float | None, sites: int
) -> dict[str, Any]:
    """The label's figures and sentences that follow from the plan."""
    fields = wording.statements(plan, purposes, FORMAT, sites)
    if not plan.private:
        return fields
    curve, rate = guarantee.attack_curve(plan), FALSE_POSITIVE_RATE
    groups = guarantee.groups(plan.unit, steps_per_episode, FORMAT, sites)
    return fields | {
        "attack": AttackBound(false_positive_rate=rate, true_positive_rate=curve(rate)),
        "scales": tuple(guarantee.group(plan, curve, what, units, rate) for what, units in groups),
        "renyi": guarantee.renyi(plan),
    }


def with_total(label: Label, spent: Spent) -> Label:
    """The label of a published copy. It has the present format, since no earlier one has room for a total."""
    derived = _derived(label.plan, label.purposes, label.steps_per_episode, label.sites)
    return label.model_copy(update={"format": FORMAT, "spent": spent, **derived})


def make_label(provenance: Provenance, episodes: int, steps: int) -> Label:
    """A label that lists no files yet."""
    plan = provenance.plan
    purposes = {name: words for name, words in provenance.purposes.items() if plan.has(name)}
    versions = {name: importlib.metadata.version(name) for name in LIBRARIES}
    return Label(
        private=plan.private,
        unit=plan.unit,
        epsilon=plan.epsilon,
        delta=plan.delta,
        spent=provenance.spent,
        mechanisms=plan.mechanisms,
        purposes=purposes,
        level=provenance.level,
        run_id=provenance.run_id,
        about=provenance.about,
        created=datetime.now(UTC).date().isoformat(),
        episodes=episodes,
        steps=steps,
        where=provenance.where,
        reading=portable(provenance.reading),
        public_data=portable(provenance.public_data),
        earlier_releases=provenance.earlier_releases,
        sites=provenance.sites,
        steps_per_episode=provenance.steps_per_episode,
        episodes_per_unit=provenance.episodes_per_unit,
        warnings=portable(provenance.warnings),
        match=provenance.match,
        settings=portable(provenance.settings),
        versions={"privorl": __version__, "python": platform.python_version(), **versions},
        files={},
        **_derived(plan, purposes, provenance.steps_per_episode, provenance.sites),
    )


def flat_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Each value of a nested table under a dotted name, as TOML allows it to be written."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{inner}": each for inner, each in flat_settings(value).items()}
        else:
            flat[name] = value
    return flat


def json_bytes(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, allow_nan=False) + "\n").encode()


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_bytes(json_bytes(content))


def read_label(release: Path) -> Label:
    path = Path(release) / LABEL
    if not path.is_file():
        raise InputError(f"{release} has no {LABEL}. Give the folder of a finished run, or of its release.")
    return parse_label(label_bytes(path), path)


def label_bytes(path: Path) -> bytes:
    if path.stat().st_size > LARGEST_LABEL:
        raise InputError(f"{path} is too large to be a label. Get a fresh copy of the release.")
    return path.read_bytes()


class NewerFormatError(InputError):
    pass


def parse_label(text: bytes, place: Path) -> Label:
    try:
        raw = strict_json(text)
        version = raw.get("format") if isinstance(raw, dict) else None
        if not isinstance(version, int):
            raise ValueError('it has no "format" number')
        if version <= FORMAT:
            return Label.model_validate_json(text, strict=True)
    except (ValueError, RecursionError) as error:
        cause = str(error)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc']))!r}: {first['msg']}"
        raise InputError(
            f"{place} is not a valid label ({cause}). Get a fresh copy of the release."
        ) from None
    raise NewerFormatError(f"{place} has label format {version}, newer than {FORMAT}. Upgrade privorl.")


def strict_json(text: bytes | str) -> Any:
    return json.loads(text, object_pairs_hook=_unique, parse_constant=_refuse_constant)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # A person would read the first of two values, and a program the last.
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice")
    return result


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_FOLDERS = re.compile(r"""(?<![^\s"'(=])(?:~|\.\.?|[A-Za-z]:)?[/\\](?:[^\s/\\]+[/\\])+""")


def portable(value: Any) -> Any:
    """Strict JSON that names no folder of the owner's machine."""
    if isinstance(value, BaseModel):
        return portable(value.model_dump())
    if isinstance(value, dict):
        return {str(key): portable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [portable(item) for item in value]
    if isinstance(value, PurePath):
        return as_text(value.name)
    if isinstance(value, str):
        value = as_text(value)
        if re.match(r"(~|\.\.?|[A-Za-z]:)?[/\\]", value):
            return PureWindowsPath(value).name  # splits at either kind of slash
        return _FOLDERS.sub("", value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
