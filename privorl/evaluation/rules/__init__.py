"""Rules of the real data that synthetic rows break. They are read off its rows, and are not private."""

from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from scipy import special

from privorl.data.frame import Frame
from privorl.errors import InputError
from privorl.evaluation.comparisons.estimates import totals
from privorl.evaluation.rules.candidate import DIRTY, MIN_ROWS, Candidate, Kind
from privorl.evaluation.rules.columns import changes, orders, ranges
from privorl.evaluation.rules.combinations import MAX_CELLS, cells, limited_numbers
from privorl.evaluation.rules.identities import identities
from privorl.evaluation.rules.times import time_rules
from privorl.rules import parse_rule
from privorl.text import toml_line

# For each rule, of which there may be a thousand.
FALSE_ALARM = 1e-5
# The share of rows, beyond the real one, from which a broken rule is listed, and from which it matters.
LISTED, MATTERS = 0.001, 0.01
MAX_RULES = 100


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


def _is_broken(candidate: Candidate, real: Frame, synthetic: Frame) -> bool:
    theirs = candidate.breaks(synthetic) == 1
    if theirs.mean() < LISTED:
        return False
    ours = candidate.breaks(real)
    applies = np.isfinite(ours).sum()
    if applies < MIN_ROWS or np.nansum(ours) > DIRTY * applies:
        return False
    return theirs.mean() - (ours == 1).mean() >= LISTED and _beyond_chance(real, ours == 1, synthetic, theirs)


def _joined(parts: list[Candidate]) -> Candidate:
    return replace(
        parts[0],
        breach=", or ".join(part.breach for part in parts[:2]) + ", or the like" * (len(parts) > 2),
        breaks=lambda frame: np.any([part.breaks(frame) for part in parts], axis=0),
        rule=" and ".join(str(part.rule) for part in parts),
    )


def _line(candidate: Candidate, real: Frame) -> str | None:
    layout = real.data.layout
    if layout.table is None or candidate.rule is None:
        return candidate.line
    try:
        parse_rule(candidate.rule, layout)
    except InputError:
        # A name with a backtick, or a value with both kinds of quotes, cannot be written in a rule.
        return None
    return toml_line("rules", [candidate.rule])


def find_broken_rules(real: Frame, synthetic: Frame) -> tuple[BrokenRule, ...]:
    """From the most broken down."""
    of_real = (search(real) for search in (ranges, changes, orders, limited_numbers))
    candidates = chain(
        time_rules(real, synthetic), identities(real, synthetic), *of_real, cells(real, synthetic)
    )
    groups: dict[object, list[Candidate]] = {}
    for c in candidates:
        if _is_broken(c, real, synthetic):
            groups.setdefault(c.columns if c.kind == "combination" else id(c), []).append(c)
    rules = []
    for group in groups.values():
        c = _joined(group[:MAX_CELLS]) if len(group) > 1 else group[0]
        ours, theirs = (float((c.breaks(frame) == 1).mean()) for frame in (real, synthetic))
        rules.append((ours, theirs, c))
    rules.sort(key=lambda rule: rule[0] - rule[1])
    return tuple(
        BrokenRule(c.kind, c.columns, c.breach, a, b, _line(c, real), c.weight)
        for a, b, c in rules[:MAX_RULES]
    )
