"""What broke, in plain words, and which of it a verdict leads with."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from privorl.evaluation.comparisons.comparison import COEFFICIENTS, Comparison
from privorl.evaluation.comparisons.measures import Measure
from privorl.evaluation.report.wording import (
    listed,
    number,
    percent,
)
from privorl.evaluation.rules import BrokenRule
from privorl.text import show

# The most findings of each topic in a verdict, so that one kind of fault cannot hide another.
# evaluation.json has always called the topic of a broken rule "law".
LEADING = {"effect": 2, "time": 1, "law": 4, "next_effect": 1, "subgroup": 1, "autocorrelation": 1}
LEADING |= {"share": 2, "classifier": 1, "reward": 2, "ending": 2}
LEADING |= {"total": 1, "time_gap": 1, "retention": 2, "habit": 2, "memory": 1, "curve": 2}
# The most statistics that one finding gives.
MAX_STATISTICS = 4
# A broken rule of less severity, such as an exact identity that is narrowly missed, never leads a verdict.
MINOR = 0.05
HEADINGS = {
    "effect": "Wrong effect",
    "next_effect": "Wrong dynamics",
    "gap": "Wrong subgroup",
    "mean": "Wrong subgroup",
    "autocorrelation": "Wrong persistence",
    "share": "Wrong distribution",
    "total": "Wrong totals",
    "time_gap": "Wrong timing",
    "retention": "Wrong retention",
    "habit": "Wrong habits",
    "memory": "Wrong memory",
    "curve": "Wrong course over time",
    "time": "Impossible times",
    "range": "Impossible values",
    "change": "Impossible changes",
    "identity": "Broken identity",
    "order": "Impossible rows",
    "combination": "Impossible rows",
}
# For each measure of what misleads an agent: its topic, its sentence, and how far above its figure for
# held-out real data it must be to rank with a lost effect. `Measure.close` decides if there is a finding.
MISLEADING = {
    "reward_error_richest": (
        "reward",
        "Wrong rewards: in the most rewarding states they are off by {0:.2f} deviations, against {1:.2f}",
        1.0,
    ),
    "reward_error_poorest": (
        "reward",
        "Wrong rewards: in the least rewarding states they are off by {0:.2f} deviations, against {1:.2f}",
        2.0,
    ),
    "rewards_beyond": (
        "reward",
        "Impossible rewards: {0:.2%} of synthetic rewards lie beyond the real extremes, against {1:.2%}",
        0.05,
    ),
    "false_terminations": (
        "ending",
        "False terminations: {0:.1%} of synthetic episodes end where real ones go on, against {1:.1%}",
        0.2,
    ),
    "missing_exits": (
        "ending",
        "Missing exits: {0:.0%} of the endings due in synthetic episodes never come, against {1:.0%}",
        0.5,
    ),
}


@dataclass(frozen=True)
class Finding:
    topic: str
    columns: tuple[str, ...]
    # Starts with a heading and a colon.
    text: str
    # A rule of thumb that only orders findings. About 1 for an effect that is lost or a rule that none keep.
    severity: float

    @property
    def minor(self) -> bool:
        return self.topic == "law" and self.severity < MINOR


def _figures(c: Comparison) -> tuple[str, str]:
    """The synthetic one and the real one."""
    assert c.synthetic is not None
    spell = percent if c.is_share else number
    return spell(c.synthetic.value), spell(c.real.value)


def _against(c: Comparison) -> str:
    return "{} in the synthetic data against {} in the real data".format(*_figures(c))


def _fate(c: Comparison) -> str:
    """What became of a coefficient."""
    assert c.synthetic is not None
    if c.real.may_be_zero:
        return "is stronger than the real data allows" if not c.synthetic.may_be_zero else "is off"
    ratio = c.synthetic.value / c.real.value
    if ratio < 0.15:
        return "is lost" if ratio > -0.15 or c.synthetic.may_be_zero else "is reversed"
    if ratio < 0.6:
        return "is about halved" if ratio > 0.45 else "is more than halved"
    return f"is {1 - ratio:.0%} too weak" if ratio < 1 else f"is {ratio:.1f} times too strong"


def _sentence(c: Comparison, adjustments: dict[str, str]) -> str:
    outcome = c.outcome.quoted
    if c.kind == "autocorrelation":
        earlier = "the step before" if c.lag == 1 else f"{c.lag} steps before"
        return f"the correlation of {outcome} with {earlier} is {_against(c)}."
    if c.by is None:
        return f"the share of rows with {outcome} is {_against(c)}."
    by = c.by.quoted
    if c.kind == "mean":
        what = "share with" if c.outcome.condition else "mean of"
        return f"where {by}, the {what} {outcome} is {_against(c)}."
    by = f"{by} (against {c.against})" if c.against else f"one more of {by}"
    outcome = f"the next {outcome}" if c.kind == "next_effect" else outcome
    what = f"gap in {outcome} for {by}" if c.kind == "gap" else f"effect of {by} on {outcome}"
    return f"the {what} {_fate(c)}. It is {_against(c)}, {adjustments[str(c.adjusted)]}."


def _severity(c: Comparison) -> float:
    """Effects on the reward can rank highest. What may only follow from another fault is capped lower."""
    assert c.synthetic is not None
    if c.kind in ("autocorrelation", "total", "time_gap", "retention", "habit"):
        return min(c.size, 0.6)
    # A small subgroup weighs less.
    weight = min(1, 4 * (c.share or 1)) ** 0.5
    if c.kind not in COEFFICIENTS:
        return min(c.size, 2) / 2 * weight
    wrong = min(1, c.difference / max(abs(c.real.value), abs(c.synthetic.value)))
    if c.kind == "effect":
        return 1.5 * wrong * min(1, 10 * c.size) * weight
    if c.kind == "memory":
        return 0.7 * wrong * min(1, 10 * c.size)
    return wrong * min(0.7, c.size) * weight


def _of_comparisons(group: list[Comparison], adjustments: dict[str, str]) -> Finding:
    worst = max(group, key=_severity)
    # The same question, adjusted in other ways.
    same = [c for c in group if (c.kind, c.by, c.outcome) == (worst.kind, worst.by, worst.outcome)]
    first, *others = same if worst.adjusted else [worst]
    text = f"{HEADINGS[first.kind]}: {_sentence(first, adjustments)}"
    for c in others:
        assert c.synthetic is not None
        how = adjustments[str(c.adjusted)].capitalize()
        text += f" {how}, it is {number(c.synthetic.value)} against {number(c.real.value)}."
    columns = tuple(term.column for term in (worst.by, worst.outcome) if term)
    return Finding(_topic(worst), columns, text, _severity(worst))


def _of_questions(group: list[Comparison]) -> Finding:
    """One finding gives several statistics, since a wrong mean says nothing of the tail."""
    worst = max(group, key=_severity)
    if worst.kind == "curve":
        # The worst point for everybody, and the worst in any subgroup.
        parts = ([c for c in group if c.by is None], [c for c in group if c.by is not None])
        group = [max(part, key=_severity) for part in parts if part]
    first, *others = group[:MAX_STATISTICS]
    text = f"{HEADINGS[first.kind]}: {first.question} is {_against(first)}."
    for c in others:
        synthetic, real = _figures(c)
        text += f" {str(c.question).replace('the', 'The', 1)} is {synthetic} against {real}."
    return Finding(worst.kind, (worst.outcome.column,), text, _severity(worst))


def _topic(c: Comparison) -> str:
    return "subgroup" if c.kind in ("gap", "mean") else c.kind


def _of_rules(rules: Sequence[BrokenRule]) -> Finding:
    """The shares are added up, so several rules must be broken in different rows."""
    first, *others = rules
    text = f"{HEADINGS[first.kind]}: {percent(first.synthetic)} of synthetic rows have {first.breach}."
    text += "".join(f" Another {percent(rule.synthetic)} have {rule.breach}." for rule in others)
    real = sum(rule.real for rule in rules)
    text += f" In the real data, {percent(real)} do." if real else " No real row does."
    excess = sum(rule.synthetic for rule in rules) - real
    return Finding("time" if first.kind == "time" else "law", first.columns, text, first.weight * excess**0.5)


def _of_classifier(measure: Measure) -> Finding:
    assert measure.synthetic is not None
    columns = tuple(name for name, share in measure.lead if share >= measure.lead[0][1] / 3)[:4]
    text = (
        f"Easy to tell apart: a classifier spots synthetic rows with an AUC of {measure.synthetic:.2f}, "
        f"mostly by {listed([show(name) for name in columns])}."
    )
    # It does not say what is wrong, so it ranks below every finding that does.
    return Finding("classifier", columns, text, 0)


def _of_misleading(measure: Measure) -> Finding:
    assert measure.synthetic is not None and measure.real is not None
    topic, sentence, grave = MISLEADING[measure.name]
    text = f"{sentence.format(measure.synthetic, max(measure.real, 0))} in held-out real data."
    return Finding(topic, measure.columns, text, min(1.5, (measure.synthetic - measure.real) / grave))


def find(
    comparisons: Sequence[Comparison],
    rules: Sequence[BrokenRule],
    fidelity: Sequence[Measure],
    adjustments: dict[str, str],
) -> list[Finding]:
    """One for each topic and set of columns, the worst first."""
    groups: dict[object, list[Comparison]] = {}
    # Impossible times also show as a wrong distribution, which would say the same again.
    said = {rule.columns[0] for rule in rules if rule.matters and rule.kind == "time"}
    for c in comparisons:
        if c.differs and not (c.kind == "share" and c.outcome.column in said):
            by = c.by.column if c.by and not c.question else None
            groups.setdefault((_topic(c), by, c.outcome.column), []).append(c)
    found = [
        _of_questions(group) if group[0].question else _of_comparisons(group, adjustments)
        for group in groups.values()
    ]
    found += [_of_rules([rule]) for rule in rules if rule.matters and rule.kind != "time"]
    if times := [rule for rule in rules if rule.matters and rule.kind == "time"]:
        found.append(_of_rules(sorted(times, key=lambda rule: rule.breach)))
    found += [_of_classifier(measure) for measure in fidelity if measure.lead and measure.close is False]
    found += [_of_misleading(m) for m in fidelity if m.name in MISLEADING and m.close is False]
    return sorted(found, key=lambda finding: (finding.minor, -finding.severity))


def leading(findings: Sequence[Finding]) -> list[Finding]:
    seen: Counter[str] = Counter()
    result = []
    for finding in findings:
        seen[finding.topic] += 1
        if seen[finding.topic] <= LEADING[finding.topic] and not finding.minor:
            result.append(finding)
    return result
