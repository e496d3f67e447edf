"""data/scorecard.csv, as the docs' tables see it."""

from dataclasses import dataclass

import baselines
import numpy as np
import pandas as pd
from scoring import agents, measures
from scoring.cells import parse_cell
from scoring.sides import DEFAULT, REAL

# The revision whose releases the docs describe.
REVISION = "d348829"
# The measures of version 0.1, which hold the peer's answers.
EARLIER_RULER = 1


@dataclass(frozen=True)
class Published:
    rows: pd.DataFrame
    agents_ruler: int
    measures_ruler: int

    @classmethod
    def present(cls, rows: pd.DataFrame) -> "Published":
        """A baseline's code is its own, so any revision of it serves."""
        chosen = rows.revision.isin([REVISION, REAL.revision]) | rows.variant.isin(baselines.METHODS)
        return cls(rows[chosen], agents.RULER, measures.RULER)

    @classmethod
    def earlier(cls, rows: pd.DataFrame) -> "Published":
        revisions = rows.revision[rows.step.str.match(rf"\w+-{EARLIER_RULER}\b")]
        return cls(rows[rows.revision.isin(revisions)], EARLIER_RULER, EARLIER_RULER)

    def of(self, cell: str, variant: str = DEFAULT) -> pd.DataFrame:
        """The real data's rows have the task's name for a cell."""
        return self.rows[(self.rows.cell == cell) & (self.rows.variant == variant)]

    def scores(self, cell: str, variant: str = DEFAULT) -> np.ndarray:
        """Releases by agents, without any release that has fewer agents than another."""
        rows = self.of(cell, variant)
        rows = rows[rows.step.str.startswith(f"score-{self.agents_ruler}-{agents.DEFAULT_AGENT}-")]
        return rows.pivot(index="release", columns="step", values="value").dropna().to_numpy()

    def shares(self, cell: str, variant: str = DEFAULT) -> np.ndarray:
        """In percent of the real data's score."""
        scores = self.scores(cell, variant)
        return 100 * scores / self.scores(parse_cell(cell).task).mean() if len(scores) else scores

    def measures(self, cell: str, variant: str = DEFAULT) -> dict[str, np.ndarray]:
        """A value for each release, with the facts of its synthesis last."""
        rows = self.of(cell, variant)
        parts = [rows[rows.step == step] for step in (f"measures-{self.measures_ruler}", "synthesis")]
        by_measure = pd.concat(parts).groupby("measure", sort=False)
        return {str(name): own.value.to_numpy() for name, own in by_measure}


def made_by(rows: pd.DataFrame) -> str:
    return "Measured at " + ", ".join(f"`{name}`" for name in rows.revision.unique()) + "."
