"""The same questions, asked of real and synthetic data: effects, subgroups, persistence, shares."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from privorl.data.frame import Frame
from privorl.data.rows import common_values
from privorl.evaluation.comparisons import estimates
from privorl.evaluation.comparisons.estimates import Estimate
from privorl.evaluation.features import Features, moments

Kind = Literal["effect", "next_effect", "gap", "mean", "autocorrelation", "share"]
Adjusted = Literal["state", "within", "baseline"]

# The chance of any false alarm among the effects on the reward, and among the comparisons of each other kind.
FALSE_EFFECTS, FALSE_ALARMS = 0.01, 0.001
# The smallest difference that matters: in deviations of the outcome, or for a correlation as it stands.
MATTERS = {
    "effect": 0.05,
    "next_effect": 0.1,
    "gap": 0.05,
    "mean": 0.2,
    "autocorrelation": 0.1,
    "share": 0.25,
}
# An effect or a gap must also be off by this share of the real one.
RELATIVE = 0.2
MAX_LEVELS = 8
MAX_TERMS = 32
MAX_OUTCOMES = 64
MAX_GROUPINGS = 12
# For the values of all the categories that a regression adjusts for.
MAX_INDICATORS = 100
LAGS = (1, 3)


@dataclass(frozen=True)
class Term:
    """A column, or whether it meets a condition such as `= 1`."""

    column: str
    condition: str = ""

    def __str__(self) -> str:
        return f"{self.column} {self.condition}".rstrip()


@dataclass(frozen=True)
class Comparison:
    kind: Kind
    outcome: Term
    real: Estimate
    # None where the synthetic data has too few such rows.
    synthetic: Estimate | None
    # What a difference is measured in.
    scale: float
    # The action or the subgroup, and the value that it is set against. A number's effect is per unit.
    by: Term | None = None
    against: str | None = None
    adjusted: Adjusted | None = None
    lag: int | None = None
    # The share of real rows that have the value `by`.
    share: float | None = None
    # Beyond sampling error, and large enough to matter.
    differs: bool = False

    @property
    def difference(self) -> float:
        return abs(self.synthetic.value - self.real.value) if self.synthetic else 0.0

    @property
    def size(self) -> float:
        return self.difference / self.scale


@dataclass(frozen=True)
class _Reading:
    """How to read a term off a frame's rows."""

    term: Term
    index: int
    # The values above the first and up to the second count as 1. None takes the value itself.
    between: tuple[float, float] | None = None
    # A category's code that the term is set against.
    base: float | None = None

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        values = rows[:, self.index]
        if self.between is None:
            return values
        return np.where(np.isnan(values), np.nan, (values > self.between[0]) & (values <= self.between[1]))


def _levels(real: Frame, index: int) -> list[_Reading]:
    variable = real.variables[index]
    return [
        _Reading(Term(variable.name, f"= {variable.spell(code)}"), index, (code - 1, code))
        for code in common_values(real.values[:, index], MAX_LEVELS)
    ]


def _contrasts(real: Frame, index: int) -> list[_Reading]:
    """A number itself, or each common value of a category against the first that a tenth of rows have."""
    variable, values = real.variables[index], real.values[:, index]
    if not variable.is_category:
        return [_Reading(Term(variable.name), index)] if len(np.unique(values[~np.isnan(values)])) > 1 else []
    levels = _levels(real, index)
    if len(levels) < 2:
        return []
    at = int(np.argmax([min(np.nanmean(level(real.values)), 0.1) for level in levels]))
    base = common_values(values, MAX_LEVELS)[at]
    return [replace(level, base=base) for level in levels[:at] + levels[at + 1 :]]


def _outcomes(real: Frame, indices: Sequence[int]) -> list[_Reading]:
    """Where there are too many, each column keeps its first before any keeps a second."""
    columns = [_contrasts(real, i) for i in indices]
    columns = [_levels(real, c[0].index) if len(c) > 1 else c for c in columns]
    return _first_of_each(columns, MAX_OUTCOMES)


def _first_of_each(columns: list[list[_Reading]], limit: int) -> list[_Reading]:
    ranked = sorted(((rank, r) for column in columns for rank, r in enumerate(column)), key=lambda x: x[0])
    return sorted((reading for _, reading in ranked[:limit]), key=lambda reading: reading.index)


def _read(readings: Sequence[_Reading], rows: np.ndarray) -> np.ndarray:
    return np.array([reading(rows) for reading in readings]).reshape(len(readings), len(rows)).T


def _moving(real: Frame, *roles: str) -> list[int]:
    return [i for i in real.where(*roles) if not real.variables[i].static]


def _controls(real: Frame, indices: list[int]) -> Callable[[np.ndarray], np.ndarray]:
    variables = [real.variables[i] for i in indices]
    categories = sum(variable.is_category for variable in variables)
    encode = Features(variables, real.values[:, indices], max(1, MAX_INDICATORS // max(categories, 1)))
    return lambda rows: encode(rows[:, indices])


def _regressions(
    pair: Sequence[Frame], kind: Kind, columns: list[int], outcomes: list[_Reading], adjusted: Adjusted
) -> Iterator[Comparison]:
    """Of `outcomes` on the contrasts of `columns`, adjusted for the other observations and actions."""
    real = pair[0]
    terms = _first_of_each([_contrasts(real, i) for i in columns], MAX_TERMS)
    if not terms or not outcomes:
        return
    state = real.where("time", "observation", "action")
    controls = _controls(real, [i for i in state if i not in {term.index for term in terms}])

    def fit(frame: Frame) -> dict[tuple[int, int], Estimate | None]:
        rows, known = frame.values, frame.values
        if adjusted == "baseline":
            known = frame.take(frame.rows - frame.steps)
        others = [controls(known), *_unlisted(terms, rows), *[frame.steps] * (adjusted == "baseline")]
        targets = _read(outcomes, frame.following if kind == "next_effect" else rows)
        within = frame.episodes if adjusted == "within" else None
        causes = _read(terms, rows)
        if kind == "gap":
            # A row whose subgroup is unknown still tells of the others.
            others += [np.isnan(causes[:, j]) for j, term in enumerate(terms) if not term.between]
            causes = np.nan_to_num(causes)
        return estimates.regress(causes, np.column_stack(others), targets, frame.units, within)

    scales = [moments(outcome(real.values))[1] for outcome in outcomes]
    if kind == "next_effect" and adjusted != "baseline":
        # Given the state, all that an action can move is the step.
        steps = _read(outcomes, real.following) - _read(outcomes, real.values)
        scales = [min(scale, moments(step)[1]) for scale, step in zip(scales, steps.T, strict=True)]
    spreads = [moments(term(real.values)) for term in terms]
    ours, theirs = map(fit, pair)
    for (j, k), estimate in sorted(ours.items()):
        if estimate is not None:
            by, (share, spread) = terms[j], spreads[j]
            found = Comparison(kind, outcomes[k].term, estimate, theirs.get((j, k)), scales[k], by.term)
            if by.base is None:
                yield replace(found, adjusted=adjusted, scale=scales[k] / spread)
            else:
                yield replace(
                    found, adjusted=adjusted, against=real.variables[by.index].spell(by.base), share=share
                )


def _unlisted(terms: list[_Reading], rows: np.ndarray) -> Iterator[np.ndarray]:
    """Flags the values of a category that have no term, which would otherwise count as its base."""
    for index, base in {term.index: term.base for term in terms if term.between}.items():
        listed = [term.between[1] for term in terms if term.between and term.index == index]
        yield ~np.isin(rows[:, index], np.array([base, *listed]))


def _effects(pair: Sequence[Frame]) -> Iterator[Comparison]:
    real = pair[0]
    actions, moving = real.where("action"), _moving(real, "action")
    plans: list[tuple[Adjusted, list[int]]] = [("state", actions)]
    if real.whole_episodes and real.data.lengths.max() > 1:
        # A treatment that never changes also acts through the later states, so those are not held fixed.
        plans += [("within", moving), ("baseline", [i for i in actions if i not in moving])]
    rewards = _outcomes(real, real.where("reward", "ending"))
    states = _outcomes(real, _moving(real, "observation"))
    for adjusted, columns in plans:
        # Every episode ends once, so within episodes an ending says nothing.
        earned = [r for r in rewards if adjusted != "within" or r.between is None]
        yield from _regressions(pair, "effect", columns, earned, adjusted)
        yield from _regressions(pair, "next_effect", columns, states, adjusted)


def _thirds(real: Frame, index: int) -> list[_Reading]:
    variable, values = real.variables[index], real.values[:, index]
    low, high = np.nanquantile(values, [1 / 3, 2 / 3], method="lower")
    a, b = variable.spell(low), variable.spell(high)
    parts = {f"≤ {a}": (-np.inf, low), f"above {a}, up to {b}": (low, high), f"> {b}": (high, np.inf)}
    return [_Reading(Term(variable.name, words), index, between) for words, between in parts.items()]


def _subgroups(pair: Sequence[Frame]) -> Iterator[Comparison]:
    real = pair[0]
    variables = real.variables
    columns = [i for i in real.where("observation") if variables[i].static or variables[i].is_category]
    columns = [i for i in columns if _contrasts(real, i)]
    columns = sorted(columns, key=lambda i: (not variables[i].static, not variables[i].is_category))
    columns = columns[:MAX_GROUPINGS]
    rewards = _outcomes(real, real.where("reward", "ending"))
    yield from _regressions(pair, "gap", columns, rewards, "state")

    # With no reward, whatever is measured again and again is an outcome.
    measured = [] if real.where("reward") else _moving(real, "observation")
    outcomes = [*rewards, *_outcomes(real, [*real.where("action"), *measured])][: MAX_OUTCOMES // 2]
    groups = [g for i in columns for g in (_levels if variables[i].is_category else _thirds)(real, i)]
    members = [[np.flatnonzero(group(frame.values) == 1) for frame in pair] for group in groups]
    for outcome in outcomes:
        values = [outcome(frame.values) for frame in pair]
        scale = _spread(*values) if outcome.between else moments(values[0])[1]
        for group, rows in zip(groups, members, strict=True):
            ours, theirs = (
                estimates.mean(v[r], f.units[r]) for v, r, f in zip(values, rows, pair, strict=True)
            )
            if ours and group.index != outcome.index:
                yield Comparison(
                    "mean", outcome.term, ours, theirs, scale, group.term, share=len(rows[0]) / len(real)
                )


def _spread(real: np.ndarray, synthetic: np.ndarray) -> float:
    """Of a share halfway between the two, so that a rare value's small change stays small."""
    share = (moments(real)[0] + moments(synthetic)[0]) / 2
    return (share * (1 - share)) ** 0.5 or 1.0


def _autocorrelations(pair: Sequence[Frame]) -> Iterator[Comparison]:
    real = pair[0]
    roles = ("observation", "action", "reward") if real.whole_episodes else ("observation",)
    readings = _outcomes(real, _moving(real, *roles))
    for lag in LAGS if real.whole_episodes else LAGS[:1]:
        later = [frame.following if lag == 1 else frame.ahead(lag) for frame in pair]
        for reading in readings:
            ours, theirs = (
                estimates.correlation(reading(frame.values), reading(rows), frame.units)
                for frame, rows in zip(pair, later, strict=True)
            )
            if ours:
                yield Comparison("autocorrelation", reading.term, ours, theirs, 1.0, lag=lag)


def _shares(pair: Sequence[Frame]) -> Iterator[Comparison]:
    """Each column's distribution, in shares of rows that can be put into words."""
    real = pair[0]
    for i, variable in enumerate(real.variables):
        readings = _levels(real, i) if variable.is_category else []
        if not variable.is_category and not np.isnan(values := real.values[:, i]).all():
            low, middle, high = np.nanquantile(values, [0.1, 0.5, 0.9], method="lower")
            # Rounding must not move a common value across its own threshold.
            slack = 1e-5 * moments(values)[1] + 1e-7 * abs(middle)
            parts = {f"< {variable.spell(low)}": (-np.inf, low - slack)}
            parts |= {f"> {variable.spell(cut)}": (cut + slack, np.inf) for cut in (middle, high)}
            readings = [_Reading(Term(variable.name, words), i, between) for words, between in parts.items()]
        flags = {reading.term: [reading(frame.values) for frame in pair] for reading in readings}
        if variable.missing:
            flags[Term(variable.name, "missing")] = [np.isnan(frame.values[:, i]) * 1.0 for frame in pair]
        for term, both in flags.items():
            ours, theirs = (estimates.mean(v, frame.units) for v, frame in zip(both, pair, strict=True))
            if ours:
                yield Comparison("share", term, ours, theirs, _spread(*both))


def compare(real: Frame, synthetic: Frame) -> tuple[Comparison, ...]:
    found = [c for ask in (_effects, _subgroups, _autocorrelations, _shares) for c in ask((real, synthetic))]
    counts = {kind: sum(c.kind == kind for c in found) for kind in MATTERS}

    def differs(c: Comparison) -> bool:
        if c.synthetic is None or c.size < MATTERS[c.kind]:
            return False
        if c.adjusted and c.difference < RELATIVE * abs(c.real.value):
            return False
        chance = FALSE_EFFECTS if c.kind == "effect" else FALSE_ALARMS
        return estimates.p_value(c.real, c.synthetic) < chance / counts[c.kind]

    return tuple(replace(c, differs=differs(c)) for c in found)
