"""One statistic of both data sets, and whether the two differ."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from privorl.evaluation.comparisons import estimates
from privorl.evaluation.comparisons.estimates import Estimate
from privorl.evaluation.comparisons.quantities import (
    Term,
)

Kind = Literal[
    "effect",
    "next_effect",
    "gap",
    "mean",
    "autocorrelation",
    "share",
    "total",
    "time_gap",
    "retention",
    "habit",
    "memory",
    "curve",
]
Adjusted = Literal["state", "within", "baseline"]

# The chance of any false alarm among the effects on the reward, and among the comparisons of each other kind.
FALSE_EFFECTS, FALSE_ALARMS = 0.01, 0.001
# The smallest difference that matters, as a multiple of the comparison's scale.
MATTERS: dict[Kind, float] = {
    "effect": 0.05,
    "next_effect": 0.1,
    "gap": 0.05,
    "mean": 0.2,
    "autocorrelation": 0.1,
    "share": 0.25,
    "total": 0.1,
    "time_gap": 0.2,
    "retention": 0.1,
    "habit": 0.15,
    "memory": 0.02,
    "curve": 0.1,
}
# These are a regression's coefficients, which must also be off by this share of the real one.
COEFFICIENTS, RELATIVE = ("effect", "next_effect", "gap", "memory"), 0.2


@dataclass(frozen=True)
class Comparison:
    kind: Kind
    outcome: Term
    real: Estimate
    # None where the synthetic data has too few such rows.
    synthetic: Estimate | None
    # What a difference is measured in, which is mostly the outcome's deviation.
    scale: float
    # The action or the subgroup, and the value that it is set against. A number's effect is per unit.
    by: Term | None = None
    against: str | None = None
    adjusted: Adjusted | None = None
    lag: int | None = None
    # The share of real rows that have the value `by`.
    share: float | None = None
    # The statistic in words, for the kinds that follow people through time.
    question: str | None = None
    # Given where Welch's test of the two estimates would be wrong.
    p_value: float | None = None
    # Beyond sampling error, and large enough to matter.
    differs: bool = False

    @property
    def difference(self) -> float:
        return abs(self.synthetic.value - self.real.value) if self.synthetic else 0.0

    @property
    def size(self) -> float:
        return self.difference / self.scale

    @property
    def is_share(self) -> bool:
        return bool(self.outcome.condition) and self.kind in ("mean", "share", "retention", "curve")


def judged(comparisons: Sequence[Comparison]) -> tuple[Comparison, ...]:
    """With `differs` set. Each kind's tests share its chance of a false alarm (Bonferroni's correction)."""
    counts = Counter(c.kind for c in comparisons)

    def differs(c: Comparison) -> bool:
        if c.synthetic is None or c.size < MATTERS[c.kind]:
            return False
        if c.kind in COEFFICIENTS and c.difference < RELATIVE * abs(c.real.value):
            return False
        chance = FALSE_EFFECTS if c.kind == "effect" else FALSE_ALARMS
        p_value = estimates.p_value(c.real, c.synthetic) if c.p_value is None else c.p_value
        return p_value < chance / counts[c.kind]

    return tuple(replace(c, differs=differs(c)) for c in comparisons)
