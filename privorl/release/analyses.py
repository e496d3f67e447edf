"""analyses.json: each declared analysis as the run measured it, and as the released rows give it."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from privorl.data.episodes import Episodes
from privorl.data.layout import Layout
from privorl.model.estimates import Estimate, Estimates
from privorl.release.label import ANALYSES, MODEL, strict_json
from privorl.rules import declared_analyses, quote
from privorl.rules.regression import LeastSquares

# Room for another machine's floating point, as a share of a coefficient or of its interval.
TOLERANCE = 1e-6
LARGEST_FILE = 16 << 20


class Answer(Estimate, frozen=True):
    # None where the released rows do not determine the coefficient.
    synthetic: float | None

    def shown(self, value: float | None) -> str:
        """With as many decimals as give the interval's half-width two digits."""
        if value is None:
            return "none"
        if not 1e-12 < self.half_width < 1e12:
            return f"{value:.3g}"
        decimals = 1 - math.floor(math.log10(self.half_width))
        return f"{round(value, decimals) + 0.0:,.{max(decimals, 0)}f}"


class Answers(BaseModel, frozen=True, extra="forbid"):
    format: Literal[1]
    analyses: dict[str, dict[str, Answer]]


class SyntheticFits:
    """The declared analyses' least squares on released rows, which pass through a block at a time."""

    def __init__(self, layout: Layout) -> None:
        self._fits = [
            (each, LeastSquares(len(each.declared.coefficients))) for each in declared_analyses(layout)
        ]

    def reading(self, blocks: Iterable[Episodes]) -> Iterator[Episodes]:
        for block in blocks:
            for regression, fit in self._fits if len(block) else ():
                fit.add(regression.design(block))
            yield block

    def answers(self, estimates: Estimates) -> Answers:
        analyses = {
            each.name: {
                name: Answer(
                    **dict(estimates[each.name][name]), synthetic=None if math.isnan(value) else value
                )
                for name, value in zip(each.declared.coefficients, fit.solve().tolist(), strict=True)
            }
            for each, fit in self._fits
        }
        return Answers(format=1, analyses=analyses)


def read_answers(release: Path) -> Answers:
    if (release / ANALYSES).stat().st_size > LARGEST_FILE:
        raise ValueError(f"{ANALYSES} is too large")
    return Answers.model_validate(strict_json((release / ANALYSES).read_bytes()))


def check_answers(stated: Answers, expected: Answers) -> str:
    for name in stated.analyses | expected.analyses:
        theirs, ours = stated.analyses.get(name, {}), expected.analyses.get(name, {})
        if list(theirs) != list(ours) or not ours:
            raise ValueError(f"{ANALYSES} and {MODEL} disagree on the terms of {quote(name)}")
        for term, answer in ours.items():
            place = f"{quote(term)} of {quote(name)}"
            if (theirs[term].estimate, theirs[term].interval) != (answer.estimate, answer.interval):
                raise ValueError(f"{ANALYSES} and {MODEL} disagree on {place}")
            if not _alike(theirs[term].synthetic, answer):
                raise ValueError(f"the released rows do not give what {ANALYSES} says of {place}")
    return f"the estimates are those of {MODEL}, and the released rows give what is stated"


def _alike(stated: float | None, answer: Answer) -> bool:
    if stated is None or answer.synthetic is None:
        return stated is answer.synthetic
    room = TOLERANCE * (1 if answer.estimate is None else answer.half_width)
    return math.isclose(stated, answer.synthetic, rel_tol=TOLERANCE, abs_tol=room)
