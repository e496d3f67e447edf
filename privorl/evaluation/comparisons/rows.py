"""Comparisons over a sample of rows: effects, subgroups, autocorrelations and distributions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from privorl.data.frame import Frame
from privorl.evaluation.comparisons import estimates
from privorl.evaluation.comparisons.comparison import Adjusted, Comparison, Kind
from privorl.evaluation.comparisons.estimates import Estimate
from privorl.evaluation.comparisons.quantities import (
    MAX_OUTCOMES,
    Quantity,
    Term,
    as_outcomes,
    contrasts,
    first_of_each,
    grouping_columns,
    levels,
    moving_columns,
    share_deviation,
    subgroups,
)
from privorl.evaluation.features import Features, moments

MAX_TERMS = 32
MAX_GROUPINGS = 12
# For the values of all the categories that a regression adjusts for.
MAX_INDICATORS = 100
LAGS = (1, 3)


def compare_rows(pair: Sequence[Frame]) -> Iterator[Comparison]:
    """`pair` is the real frame and then the synthetic one."""
    for ask in _effects, _subgroups, _autocorrelations, _shares:
        yield from ask(pair)


def _read(quantities: Sequence[Quantity], rows: np.ndarray) -> np.ndarray:
    return np.array([quantity(rows) for quantity in quantities]).reshape(len(quantities), len(rows)).T


def _controls(real: Frame, indices: list[int]) -> Callable[[np.ndarray], np.ndarray]:
    variables = [real.variables[i] for i in indices]
    categories = sum(variable.is_category for variable in variables)
    encode = Features(variables, real.values[:, indices], max(1, MAX_INDICATORS // max(categories, 1)))
    return lambda rows: encode(rows[:, indices])


def _regressions(
    pair: Sequence[Frame], kind: Kind, columns: list[int], outcomes: list[Quantity], adjusted: Adjusted
) -> Iterator[Comparison]:
    """Of `outcomes` on the contrasts of `columns`, adjusted for the other observations and actions."""
    real = pair[0]
    terms = first_of_each([contrasts(real, i) for i in columns], MAX_TERMS)
    if not terms or not outcomes:
        return
    state = real.where("time", "observation", "action")
    controls = _controls(real, [i for i in state if i not in {term.index for term in terms}])

    def fit(frame: Frame) -> dict[tuple[int, int], Estimate | None]:
        rows, known = frame.values, frame.values
        if adjusted == "baseline":
            # The first row of each row's episode.
            known = frame.take(frame.rows - frame.steps)
        others = [controls(known), *_unlisted(terms, rows)]
        if adjusted == "baseline":
            others.append(frame.steps)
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
        # Given the state, an action can only move the change to the next one, which may be far smaller.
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


def _unlisted(terms: list[Quantity], rows: np.ndarray) -> Iterator[np.ndarray]:
    """Flags the values of a category that have no term, which would otherwise count as its base."""
    for index, base in {term.index: term.base for term in terms if term.between}.items():
        listed = [term.between[1] for term in terms if term.between and term.index == index]
        yield ~np.isin(rows[:, index], np.array([base, *listed]))


def _effects(pair: Sequence[Frame]) -> Iterator[Comparison]:
    real = pair[0]
    actions, moving = real.where("action"), moving_columns(real, "action")
    plans: list[tuple[Adjusted, list[int]]] = [("state", actions)]
    if real.whole_episodes and real.data.lengths.max() > 1:
        # A treatment that never changes also acts through the later states, so those are not held fixed.
        plans += [("within", moving), ("baseline", [i for i in actions if i not in moving])]
    rewards = as_outcomes(real, real.where("reward", "ending"))
    states = as_outcomes(real, moving_columns(real, "observation"))
    for adjusted, columns in plans:
        # Every episode ends once, so within episodes an ending says nothing.
        earned = [r for r in rewards if adjusted != "within" or r.between is None]
        yield from _regressions(pair, "effect", columns, earned, adjusted)
        yield from _regressions(pair, "next_effect", columns, states, adjusted)


def _subgroups(pair: Sequence[Frame]) -> Iterator[Comparison]:
    real = pair[0]
    columns = grouping_columns(real)[:MAX_GROUPINGS]
    rewards = as_outcomes(real, real.where("reward", "ending"))
    yield from _regressions(pair, "gap", columns, rewards, "state")

    # With no reward, whatever is measured again and again is an outcome.
    measured = [] if real.where("reward") else moving_columns(real, "observation")
    outcomes = [*rewards, *as_outcomes(real, [*real.where("action"), *measured])][: MAX_OUTCOMES // 2]
    groups = [group for i in columns for group in subgroups(real, i)]
    members = [[np.flatnonzero(group(frame.values) == 1) for frame in pair] for group in groups]
    for outcome in outcomes:
        values = [outcome(frame.values) for frame in pair]
        scale = share_deviation(*values) if outcome.between else moments(values[0])[1]
        for group, rows in zip(groups, members, strict=True):
            ours, theirs = (
                estimates.mean(v[r], f.units[r]) for v, r, f in zip(values, rows, pair, strict=True)
            )
            if ours and group.index != outcome.index:
                yield Comparison(
                    "mean", outcome.term, ours, theirs, scale, group.term, share=len(rows[0]) / len(real)
                )


def _autocorrelations(pair: Sequence[Frame]) -> Iterator[Comparison]:
    real = pair[0]
    roles = ("observation", "action", "reward") if real.whole_episodes else ("observation",)
    quantities = as_outcomes(real, moving_columns(real, *roles))
    for lag in LAGS if real.whole_episodes else LAGS[:1]:
        later = [frame.following if lag == 1 else frame.ahead(lag) for frame in pair]
        for quantity in quantities:
            ours, theirs = (
                estimates.correlation(quantity(frame.values), quantity(rows), frame.units)
                for frame, rows in zip(pair, later, strict=True)
            )
            if ours:
                yield Comparison("autocorrelation", quantity.term, ours, theirs, 1.0, lag=lag)


def _shares(pair: Sequence[Frame]) -> Iterator[Comparison]:
    """Each column's distribution, in shares of rows that can be put into words."""
    real = pair[0]
    for i, variable in enumerate(real.variables):
        quantities = levels(real, i) if variable.is_category else []
        if not variable.is_category and not np.isnan(values := real.values[:, i]).all():
            low, middle, high = np.nanquantile(values, [0.1, 0.5, 0.9], method="lower")
            # Rounding must not move a common value across its own threshold.
            slack = 1e-5 * moments(values)[1] + 1e-7 * abs(middle)
            parts = {f"< {variable.spell(low)}": (-np.inf, low - slack)}
            parts |= {f"> {variable.spell(cut)}": (cut + slack, np.inf) for cut in (middle, high)}
            quantities = [
                Quantity(Term(variable.name, words), i, between) for words, between in parts.items()
            ]
        flags = {quantity.term: [quantity(frame.values) for frame in pair] for quantity in quantities}
        if variable.missing:
            flags[Term(variable.name, "missing")] = [np.isnan(frame.values[:, i]) * 1.0 for frame in pair]
        for term, both in flags.items():
            ours, theirs = (estimates.mean(v, frame.units) for v, frame in zip(both, pair, strict=True))
            if ours:
                yield Comparison("share", term, ours, theirs, share_deviation(*both))
