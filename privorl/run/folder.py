"""A run's folder: the release, and what only its owner may see."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from privorl.data.options import Options
from privorl.data.schema import Schema
from privorl.formats.conversions import Episodes, convertible
from privorl.formats.environment import Declared
from privorl.model.generator import Featurizer, Generator
from privorl.model.random import Seeded
from privorl.release.label import MODEL, Label, read_label
from privorl.release.match import poor_matches
from privorl.release.model import ModelCard
from privorl.release.networks import load_model
from privorl.release.wording import NOUNS
from privorl.rules import quote
from privorl.runtime.checkpoints import load_tensors
from privorl.runtime.files import expanded
from privorl.runtime.notebook import Shown
from privorl.runtime.records import load_record
from privorl.sampling.output import Trained
from privorl.sampling.pilot import draw_pilot
from privorl.sources import load
from privorl.text import printable

CHANGED_CELLS = "Not private: reading changed or left out some cells. `privorl inspect` shows which."


def keep_out_of_git(folder: Path) -> None:
    (folder / ".gitignore").write_text("# NOT PRIVATE. Nothing in this folder may be committed.\n*\n")


class Source(BaseModel, frozen=True):
    """owner/source.json: where the data was, so that `evaluate` finds it and `--resume` sees a change."""

    note: str = "NOT PRIVATE. This file identifies the sensitive data. Never share it."
    # None for data that was passed in memory.
    data: str | None
    schema_file: str | None
    ends: str | None = None
    finals: str | None = None
    actions: str | None = None
    precision: int | None = None
    person: str | None = None
    names: str | None = None
    shifted: str | None = None
    # The paths of data that came in several files, and what an environment declared for it.
    parts: tuple[str, ...] = ()
    env: Declared | None = None
    # The schema and the --bounds that the run last ran with.
    table: Schema | None = None
    bounds: str | None = None
    fingerprint: str
    # Of data in memory, whatever the schema.
    raw_fingerprint: str | None = None
    # Whether reading changed or left out any of a table's cells.
    changed_cells: bool = False
    public: tuple[str, ...] = ()
    public_fingerprint: str | None = None

    @property
    def aliases(self) -> list[str]:
        """All that the ledger may know this data by. Runs that share one are totalled together."""
        return [name for name in (self.fingerprint, self.raw_fingerprint, self.data, *self.parts) if name]

    @property
    def options(self) -> Options:
        return Options.among(dict(self), env=self.env)


@dataclass(frozen=True)
class Run(Shown, os.PathLike):
    """A finished run, or a release on its own. It can stand wherever its path can."""

    path: Path

    def __post_init__(self) -> None:
        path = expanded(self.path)
        inside = path.name == "release" and (path.parent / "owner").is_dir()
        object.__setattr__(self, "path", path.parent if inside else path)

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def release(self) -> Path:
        return self.path if (self.path / MODEL).exists() else self.path / "release"

    @property
    def owner(self) -> Path:
        return self.path / "owner"

    @property
    def request_file(self) -> Path:
        return self.owner / "request.json"

    @property
    def checkpoints(self) -> Path:
        return self.owner / "checkpoints"

    def make_owner(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self.owner.mkdir(mode=0o700, exist_ok=True)
        keep_out_of_git(self.owner)

    @cached_property
    def label(self) -> Label:
        return read_label(self.release)

    @property
    def level(self) -> str:
        return self.label.level

    @cached_property
    def _card(self) -> ModelCard:
        return load_record(self.release / MODEL, ModelCard)

    @property
    def _pretrained(self) -> Path:
        return self.checkpoints / "pretrained.safetensors"

    def synthetic(self) -> Episodes:
        return load(self.release)

    def source(self) -> Source | None:
        path = self.owner / "source.json"
        return load_record(path, Source) if path.exists() else None

    def public_only(self, size: int) -> Episodes | None:
        """Samples of the model as it was after pre-training on public data, if there was any."""
        if not self._pretrained.exists():
            return None
        model = Generator(Featurizer(self._card.encoding, self._card.config))
        model.load_state_dict(load_tensors(self._pretrained))
        return convertible(draw_pilot(model, size, Seeded(0)).episodes)

    def _trained(self, device: Any) -> Trained:
        return load_model(self.release, self._card, device)

    def to_dict(self) -> dict[str, Any]:
        fields = {
            "private",
            "unit",
            "level",
            "epsilon",
            "delta",
            "episodes",
            "steps",
            "where",
            "warnings",
            "match",
            "run_id",
            "sites",
        }
        return {
            "run": str(self.path),
            "release": str(self.release),
            **self.label.model_dump(mode="json", include=fields),
        }

    def summary(self) -> str:
        label = self.label
        size = f"{label.steps:,} transitions"
        if label.level == "trajectory":
            size = f"{label.episodes:,} episodes ({label.steps:,} steps)"
        if label.where is not None:
            size += f" of the subgroup {quote(label.where)}"
        guarantee = (
            f"{label.terms} for one {NOUNS[label.unit]}" if label.private else "NONE. Do not share this."
        )
        lines = [f"Wrote {size} to {self.release}", f"Guarantee: {guarantee}"]
        lines += map(printable, poor_matches(label.match))
        source = self.source()
        return "\n".join([*lines, CHANGED_CELLS] if source and source.changed_cells else lines)
