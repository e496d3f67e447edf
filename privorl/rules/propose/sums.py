"""Exact or narrow linear identities.

Each number in turn is regressed on the others, adding the best one at a time and then dropping all that it
can do without. Every fit leaves out its worst rows, so that a few slips do not hide a rule.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from privorl.rules.propose.proposal import MIN_ROWS, SLIPS, Bound, Search, Term, limits

MOST_TERMS = 8
# A term joins if it explains this share of what is left.
GAIN = 0.05
# In deviations of the subject: the error of the widest sum that counts, and that of float32.
WIDEST, EXACT = 1 / 3, 1e-6


def by_dependence(terms: Sequence[Term]) -> list[Term]:
    """A number that moves comes first, as it more likely follows from the others than they do from it."""
    return sorted(terms, key=lambda term: (term.variable.role == "time", term.variable.static))


def narrow_sums(pool: Sequence[Term], raw: np.ndarray, search: Search) -> Iterator[Bound]:
    """With no limits yet. `raw` is (row, term). Earlier terms are tried first as a sum's subject.

    If the pool has terms of the row before, only the sums that use one are given.
    """
    table, scales = _standardised(raw)
    allowed, lagged = np.isfinite(table).sum(0) >= MIN_ROWS, any(term.previous for term in pool)
    for at, term in enumerate(pool):
        if term.previous or term.variable.is_category or not allowed[at]:
            continue
        found, growth = _select(table, at, allowed, search.plain_growth)
        members = [at, *found]
        # A value that stays near the last is persistence, and `changes` has the exact cases.
        if len({pool[i].index for i in members}) < 2 or lagged != any(pool[i].previous for i in found):
            continue
        # "stay == left - came" reads better than a sum for a date.
        subject = min(members, key=lambda i: (pool[i].previous, pool[i].variable.date))
        others = sorted(set(members) - {subject})
        fit = _fit(table, subject, others)
        weights = fit.slopes * scales[subject] / scales[others]
        weights = _roundest(weights, raw[fit.rows][:, others], raw[fit.rows, subject], search.weight_slack)
        if growth < search.weighted_growth and (abs(weights) != 1).any():
            continue
        terms = (replace(pool[i], weight=float(weight)) for i, weight in zip(others, weights, strict=True))
        yield Bound("identity", pool[subject], tuple(terms))
        if not (search.every_subject and (weights % 1).any()):
            # It now follows from the others, and would only give the same rule in other words.
            allowed &= [other.index != pool[subject].index for other in pool]


def _standardised(raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Without wild values, which would decide every fit. A constant column becomes unknown."""
    table, scales = np.full(raw.shape, np.nan), np.ones(raw.shape[1])
    for i, values in enumerate(raw.T):
        if np.isfinite(values).sum() >= MIN_ROWS:
            low, high = limits(values)
            if low < high:
                values = np.where((values >= low) & (values <= high), values, np.nan)
                scales[i] = np.nanstd(values)
                table[:, i] = (values - np.nanmean(values)) / scales[i]
    return table, scales


@dataclass(frozen=True)
class _Fit:
    slopes: np.ndarray
    error: float
    # The rows that it was fitted to.
    rows: np.ndarray


def _select(table: np.ndarray, subject: int, allowed: np.ndarray, needed: float) -> tuple[list[int], float]:
    """The terms, and how many times the error grows without the least of them, which is at least `needed`."""
    terms: list[int] = []
    fit = _Fit(np.zeros(0), 1, np.flatnonzero(~np.isnan(table[:, subject])))
    while len(terms) < MOST_TERMS and fit.error > EXACT:
        gains = np.where(allowed, _gains(table[fit.rows], subject, terms), 0)
        gains[[subject, *terms]] = 0
        if gains.max() < GAIN:
            break
        terms.append(int(gains.argmax()))
        fit = _fit(table, subject, terms)
    while terms and fit.error < WIDEST:
        without = [_fit(table, subject, [other for other in terms if other != term]) for term in terms]
        least = int(np.argmin([other.error for other in without]))
        if without[least].error >= needed * fit.error:
            return terms, without[least].error / fit.error
        del terms[least]
        fit = without[least]
    return [], 1


def _fit(table: np.ndarray, subject: int, terms: list[int]) -> _Fit:
    """Least trimmed squares."""
    known = np.flatnonzero(~np.isnan(table[:, [subject, *terms]]).any(1))
    x, y = np.column_stack([np.ones(len(known)), table[:, terms][known]]), table[known, subject]
    kept = np.arange(len(known))
    for _ in range(3):
        slopes = np.linalg.lstsq(x[kept], y[kept])[0]
        errors = abs(y - x @ slopes)
        kept = np.argsort(errors)[: int(len(known) * (1 - 2 * SLIPS))]
    return _Fit(slopes[1:], max(float(np.square(errors[kept]).mean()) ** 0.5, EXACT), known[kept])


def _gains(table: np.ndarray, subject: int, terms: list[int]) -> np.ndarray:
    """Each column's squared partial correlation with the subject, on the rows where it is known."""
    z = np.column_stack([np.ones(len(table)), table[:, [*terms, subject]]])
    missing, x = np.isnan(table), np.nan_to_num(table)
    grams = np.tile(z.T @ z, (table.shape[1], 1, 1))
    for i in np.flatnonzero(missing.any(0)):
        grams[i] = (known := z[~missing[:, i]]).T @ known
    cross, counts = x.T @ z, grams[:, 0, 0]
    # The parts of the subject's and the column's products that the present terms explain.
    sides = np.stack([grams[:, :-1, -1], cross[:, :-1]], 2)
    explained = sides.mT @ np.linalg.solve(grams[:, :-1, :-1] + 1e-11 * np.eye(len(terms) + 1), sides)
    yy, xx = grams[:, -1, -1] - explained[:, 0, 0], np.square(x).sum(0) - explained[:, 1, 1]
    usable = (counts >= MIN_ROWS + 3 * len(terms)) & (np.minimum(xx, yy) > EXACT**2 * counts)
    with np.errstate(all="ignore"):
        # Few rows explain much by chance.
        return np.where(usable, (cross[:, -1] - explained[:, 0, 1]) ** 2 / (xx * yy) - 5 / counts, 0)


def _roundest(weights: np.ndarray, x: np.ndarray, y: np.ndarray, slack: float) -> np.ndarray:
    """Whole weights if they fit about as well, or else those with the fewest digits that do."""
    allowed = 1.15 * (y - x @ weights).std() + slack * y.std()
    rounded = [np.array([float(f"{weight:.{digits}g}") for weight in weights]) for digits in range(1, 16)]
    options = (np.rint(rounded[0]), np.rint(weights), *rounded)
    return next((option for option in options if option.all() and (y - x @ option).std() <= allowed), weights)
