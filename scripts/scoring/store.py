"""Results, kept so that no step is run twice.

A release has the folder results/REVISION/VARIANT/CELL/NUMBER under the work folder, with one JSON file for
each finished step. data/scorecard.csv holds published results, which serve where there is no such folder.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from privorl.runtime.files import replacing, write_whole
from scoring import ROOT, agents, measures
from scoring.sides import REAL, Side

PUBLISHED = ROOT / "data" / "scorecard.csv"
KEY = ["revision", "variant", "cell", "release"]
SYNTHESIS = "synthesis"
MEASURES = f"measures-{measures.RULER}"

# The values that one step gave, and those of all of a release's steps by the steps' names.
Values = dict[str, float]
Steps = dict[str, Values]


def score_step(agent: str, number: int) -> str:
    return f"score-{agents.RULER}-{agent}-{number}"


@dataclass(frozen=True)
class Release:
    side: Side
    # The cell's name, or the task's for the real data.
    cell: str
    number: int = 0

    def __str__(self) -> str:
        return f"{self.side}, {self.cell}, release {self.number}"

    @property
    def key(self) -> tuple[str, str, str, int]:
        return self.side.revision, self.side.variant, self.cell, self.number


def read_published(path: Path = PUBLISHED) -> pd.DataFrame:
    if not path.exists():
        return pd.DataFrame(columns=[*KEY, "step", "measure", "value"])
    return pd.read_csv(path, dtype={"revision": str})


def steps_in(rows: pd.DataFrame) -> Steps:
    """From the published rows of one release."""
    by_step = rows.groupby("step")
    return {str(step): dict(zip(own.measure, own.value, strict=True)) for step, own in by_step}


@dataclass(frozen=True)
class Store:
    work: Path
    published: Path = PUBLISHED

    def folder(self, release: Release) -> Path:
        return self.work.joinpath("results", *map(str, release.key))

    def local(self, release: Release) -> Steps:
        files = self.folder(release).glob("*.json")
        return {file.stem: json.loads(file.read_text(encoding="utf-8")) for file in files}

    def load(self, release: Release) -> Steps:
        """Local and published steps are of different syntheses, so only the real data's are mixed."""
        local, published = self.local(release), self._published.get(release.key, {})
        return published | local if release.side == REAL else local or published

    def record(self, release: Release, step: str, values: Values) -> None:
        rounded = {name: float(f"{value:.6g}") for name, value in values.items() if math.isfinite(value)}
        write_whole(self.folder(release) / f"{step}.json", json.dumps(rounded).encode())

    def publish(self, releases: Iterable[Release]) -> None:
        """Copies these releases' results into the published file, in place of any that it has."""
        added = {release.key: self.load(release) for release in releases}
        rows = [
            (*key, step, measure, value)
            for key, steps in sorted((self._published | added).items())
            for step, values in sorted(steps.items())
            for measure, value in values.items()
        ]
        with replacing(self.published) as partial:
            table = pd.DataFrame(rows, columns=[*KEY, "step", "measure", "value"])
            table.to_csv(partial, index=False, lineterminator="\n")

    @cached_property
    def _published(self) -> dict[tuple, Steps]:
        return {key: steps_in(rows) for key, rows in read_published(self.published).groupby(KEY)}
