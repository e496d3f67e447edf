"""data/scorecard.csv, as the docs' tables see it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scoring import agents, measures
from scoring.cells import parse_cell
from scoring.sides import DEFAULT, REAL

# The revision whose releases the docs describe.
REVISION = "d348829"
# The cells that the fence and the learning rate of wide transitions affect most were measured again here.
LATER_REVISION = "15b0698"
BASELINES_REVISIONS = ("6725220", "abb35a7")
# The peer was measured by version 0.1. An analyst's answers need no agent, so those runs still serve.
PEER, PEER_RULER = "mostlyai", 1


@dataclass(frozen=True)
class Published:
    rows: pd.DataFrame

    @classmethod
    def present(cls, rows: pd.DataFrame) -> "Published":
        revisions = [REVISION, LATER_REVISION, *BASELINES_REVISIONS, REAL.revision]
        return cls(rows[rows.revision.isin(revisions) | (rows.variant == PEER)])

    def of(self, cell: str, variant: str = DEFAULT) -> pd.DataFrame:
        """The real data's rows have the task's name for a cell."""
        return self.rows[(self.rows.cell == cell) & (self.rows.variant == variant)]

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
