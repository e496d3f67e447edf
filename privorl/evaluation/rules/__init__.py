"""Rules of the real data that synthetic rows break. They are read off its rows, and are not private.

`privorl.rules.propose` says what the real rows may keep, and here each candidate is tested exactly.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from privorl.data.frame import Frame
from privorl.evaluation.comparisons.estimates import totals
from privorl.evaluation.rules.candidate import Candidate, Kind
from privorl.evaluation.rules.proposed import MOST_CELLS, proposed
from privorl.evaluation.rules.schema_keys import ranges, time_rules
from privorl.text import toml_line

# For each rule, of which there may be a thousand.
FALSE_ALARM = 1e-5
# The share of rows, beyond the real one, from which a broken rule is listed, and from which it matters.
LISTED, MATTERS = 0.001, 0.01
MOST_LISTED = 100


@dataclass(frozen=True)
class BrokenRule:
    kind: Kind
    columns: tuple[str, ...]
    # Completes "rows have ...".
    breach: str
    # The shares of rows that break it.
    real: float
    synthetic: float
    # For a table's schema.
    line: str | None
    # Below 1 where rows miss it only narrowly.
    weight: float

    @property
    def matters(self) -> bool:
        return self.synthetic - self.real >= MATTERS


def find_broken_rules(real: Frame, synthetic: Frame) -> tuple[BrokenRule, ...]:
    """From the most broken down."""
    groups: dict[object, list[Candidate]] = {}
    for c in (*time_rules(real, synthetic), *ranges(real), *proposed(real, synthetic)):
        if _is_broken(c, real, synthetic):
            # The combinations of two columns make one rule.
            groups.setdefault(c.columns if c.kind == "combination" else id(c), []).append(c)
    rules = []
    for c in (_joined(group[:MOST_CELLS]) for group in groups.values()):
        ours, theirs = (float((c.breaks(frame) == 1).mean()) for frame in (real, synthetic))
        line = toml_line("rules", [c.rule]) if c.rule and real.data.layout.table else c.line
        rules.append(BrokenRule(c.kind, c.columns, c.breach, ours, theirs, line, c.weight))
    return tuple(sorted(rules, key=lambda rule: rule.real - rule.synthetic)[:MOST_LISTED])


def _is_broken(candidate: Candidate, real: Frame, synthetic: Frame) -> bool:
    theirs = candidate.breaks(synthetic) == 1
    if theirs.mean() < LISTED or not candidate.holds(real):
        return False
    ours = candidate.breaks(real) == 1
    return theirs.mean() - ours.mean() >= LISTED and _beyond_chance(real, ours, synthetic, theirs)


def _beyond_chance(real: Frame, ours: np.ndarray, synthetic: Frame, theirs: np.ndarray) -> bool:
    """The exact test of two rates, on as many independent rows as each data set is worth (Kish 1965)."""
    share, units = theirs.mean(), synthetic.units
    sizes = [(totals(np.ones(len(f)), f.units) ** 2).sum() / len(f) for f in (real, synthetic)]
    # How alike one unit's rows are in breaking the rule. Where that cannot be told, they count as one row.
    alike = 1.0
    if share < 1 and sizes[1] > 1:
        inflation = (totals(theirs - share, units) ** 2).sum() / (len(theirs) * share * (1 - share))
        alike = float(np.clip((inflation - 1) / (sizes[1] - 1), 0, 1))
    a, b = (len(f) / (1 + (size - 1) * alike) for f, size in zip((real, synthetic), sizes, strict=True))
    return bool(special.betainc(share * b, ours.mean() * a + 1, b / (a + b)) < FALSE_ALARM)


def _joined(parts: list[Candidate]) -> Candidate:
    if len(parts) == 1:
        return parts[0]
    return replace(
        parts[0],
        breach=", or ".join(part.breach for part in parts[:2]) + (", or the like" if parts[2:] else ""),
        breaks=lambda frame: np.any([part.breaks(frame) == 1 for part in parts], axis=0),
        rule=" and ".join(str(part.rule) for part in parts),
    )
