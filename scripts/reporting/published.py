"""data/scorecard.csv, as the docs' tables see it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scoring import agents, measures
from scoring.cells import parse_cell
from scoring.sides import DEFAULT, REAL

# The revisions whose releases the docs describe, the latest first. A cell comes from the latest that ran it.
REVISIONS = (
    "9ec5062",
    "f1066a7",
    "a21403e",
    "a2404a5",
    "84f84f6",
    "9593dac",
    "3149395",
    "4b4cce0",
    "1f07afe",
    "983f34b",
    "215f141",
    "abed4f4",
    "15b0698",
    "d348829",
)
BASELINES_REVISIONS = ("6725220", "abb35a7")
# The peer was measured by version 0.1. An analyst's answers need no agent, so those runs still serve.
PEER, PEER_RULER = "mostlyai", 1


@dataclass(frozen=True)
class Published:
    rows: pd.DataFrame

    @classmethod
    def present(cls, rows: pd.DataFrame) -> "Published":
        revisions = [*REVISIONS, *BASELINES_REVISIONS, REAL.revision]
        return cls(rows[rows.revision.isin(revisions) | (rows.variant == PEER)])

    def at(self, revision: str) -> "Published":
        return Published(self.rows[self.rows.revision.isin([revision, REAL.revision])])

    def of(self, cell: str, variant: str = DEFAULT) -> pd.DataFrame:
        """The real data's rows have the task's name for a cell."""
        rows = self.rows[(self.rows.cell == cell) & (self.rows.variant == variant)]
        return next((own for name in REVISIONS if len(own := rows[rows.revision == name])), rows)

    def scores(self, cell: str, variant: str = DEFAULT) -> np.ndarray:
        """Releases by agents, without any release that has fewer agents than another."""
        rows = self.of(cell, variant)
        rows = rows[rows.step.str.startswith(f"score-{agents.RULER}-{agents.DEFAULT_AGENT}-")]
        return rows.pivot(index="release", columns="step", values="value").dropna().to_numpy()

    def shares(self, cell: str, variant: str = DEFAULT) -> np.ndarray:
        """In percent of the real data's score."""
        scores = self.scores(cell, variant)
        return 100 * scores / self.scores(parse_cell(cell).task).mean() if len(scores) else scores

    def measures(self, cell: str, variant: str = DEFAULT) -> dict[str, np.ndarray]:
        """A value for each release, with the facts of its synthesis last."""
        rows, ruler = self.of(cell, variant), PEER_RULER if variant == PEER else measures.RULER
        parts = [rows[rows.step == step] for step in (f"measures-{ruler}", "synthesis")]
        by_measure = pd.concat(parts).groupby("measure", sort=False)
        return {str(name): own.value.to_numpy() for name, own in by_measure}


def made_by(rows: pd.DataFrame) -> str:
    return "Measured at " + ", ".join(f"`{name}`" for name in rows.revision.unique()) + "."
