"""From the stored results of one or two sides to a line for each cell and measure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from scoring import inference
from scoring.inference import Difference, Noise
from scoring.measures import Better, better
from scoring.store import MEASURES, SYNTHESIS, Steps

SHARE = "share of the real score"
ALL_CELLS = "mean over cells"
# Releases that agree more closely than this count as ties: in points of the real score, and for any measure.
SHARE_RESOLUTION = 1.0
MEASURE_RESOLUTION = 0.001


@dataclass(frozen=True)
class CellResults:
    name: str
    real: Steps
    # For each side, its releases that have all their steps.
    sides: Sequence[Sequence[Steps]]
    # The names of the steps that hold the agents' scores on a release, and on the real data.
    score_steps: Sequence[str] = ()
    real_score_steps: Sequence[str] = ()


@dataclass(frozen=True)
class Line:
    cell: str
    measure: str
    better: Better
    real: float | None
    # For each side, an array of releases by agents. A measure has one column.
    sides: Sequence[np.ndarray]
    # Of the values, or of their distances from the real value where nearer is better.
    difference: Difference | None = None
    is_real: bool = False

    def compared(self, values: np.ndarray) -> np.ndarray:
        return abs(values - self.real) if self.better == "nearer the real" else values

    def worst(self, side: np.ndarray) -> float:
        means = side.mean(1)
        compared = self.compared(means)
        return means[compared.argmin() if self.better == "higher" else compared.argmax()]

    @property
    def noise(self) -> Noise | None:
        sides = [side for side in self.sides if len(side) > 1]
        return inference.split_noise(*sides) if sides else None

    @property
    def verdict(self) -> str:
        if self.difference is None:
            return "not tested"
        improved = (self.difference.estimate > 0) == (self.better == "higher")
        if self.is_real:
            return "GAIN" if improved else "FALL"
        if abs(self.difference.estimate) > self.difference.margin:
            return "unproven, better" if improved else "unproven, worse"
        return ""


def compare(cells: Sequence[CellResults]) -> list[Line]:
    shares = [_tested(_share(cell), SHARE_RESOLUTION) for cell in cells if cell.score_steps]
    measures = [_tested(line, MEASURE_RESOLUTION) for cell in cells for line in _measures(cell)]
    if len(tested := [line for line in shares if line.difference]) > 1:
        overall = inference.average([line.difference for line in tested])
        shares.append(Line(ALL_CELLS, SHARE, "higher", 100, [], overall))
    # Scores matter most. As a family of their own, they are not drowned by the many measures.
    families = [family for family in (shares, measures) if family]
    return [line for family in families for line in _judged(family, inference.FALSE_ALARMS / len(families))]


def cpu_seconds(releases: Sequence[Steps]) -> float | None:
    """The mean over the syntheses that ran without a stop."""
    times = [steps.get(SYNTHESIS, {}).get("cpu_seconds") for steps in releases]
    timed = [seconds for seconds in times if seconds is not None]
    return float(np.mean(timed)) if timed else None


def real_score(cell: CellResults) -> float:
    return float(np.mean([cell.real[step]["score"] for step in cell.real_score_steps]))


def _share(cell: CellResults) -> Line:
    sides = []
    for releases in cell.sides:
        scores = [[steps[step]["score"] for step in cell.score_steps] for steps in releases]
        sides.append(100 * np.reshape(scores, (-1, len(cell.score_steps))) / real_score(cell))
    return Line(cell.name, SHARE, "higher", 100, sides)


def _measures(cell: CellResults) -> list[Line]:
    sides = [[steps[MEASURES] for steps in releases] for releases in cell.sides]
    lines = []
    for name in dict.fromkeys(name for releases in sides for values in releases for name in values):
        found = [np.reshape([one[name] for one in releases if name in one], (-1, 1)) for releases in sides]
        lines.append(Line(cell.name, name, better(name), cell.real[MEASURES].get(name), found))
    return lines


def _tested(line: Line, resolution: float) -> Line:
    if len(line.sides) < 2 or min(map(len, line.sides)) < 2:
        return line
    before, after = map(line.compared, line.sides)
    return replace(line, difference=inference.difference(before, after, resolution))


def _judged(family: Sequence[Line], false_alarms: float) -> list[Line]:
    differences = [line.difference for line in family if line.difference]
    verdicts = iter(inference.are_real(differences, false_alarms))
    return [replace(line, is_real=next(verdicts)) if line.difference else line for line in family]
