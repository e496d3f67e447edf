"""Exact or narrow linear identities among a row's numbers and those of the row before.

Each number in turn is regressed on the others, adding the best one at a time and then dropping all that it
can do without. Every fit leaves out its worst rows, so that a few slips do not hide a rule.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from privorl.data.frame import Frame, Variable
from privorl.data.rows import subsample
from privorl.evaluation.rules.candidate import (
    DIRTY,
    MIN_ROWS,
    ROUNDING,
    Candidate,
    amounts,
    constant,
    is_whole,
    limits,
    name,
    outside,
    round_out,
)
from privorl.text import show

SEARCH_CELLS = 100_000
MAX_TERMS = 8
# A term joins if it explains this share of what is left.
GAIN = 0.05
# Without any one of its terms, an identity's error grows this many times. A plain sum needs the first.
NARROW_SUM, NARROW = 3, 10
# In deviations of the subject. Below it, errors are those of float32.
EXACT = 1e-6
# In the same. Any model misses an exact law of physics by a little, which must not lead the verdict.
WIDE_MISS = 0.25


@dataclass(frozen=True)
class _Term:
    variable: Variable
    index: int
    previous: bool = False

    def read(self, frame: Frame, lagged: bool) -> np.ndarray:
        rows = frame.following if lagged and not self.previous else frame.values
        values = amounts(self.variable, rows[:, self.index])
        assert values is not None
        return values

    @property
    def text(self) -> str:
        return f"previous({name(self.variable)})" if self.previous else name(self.variable)


@dataclass(frozen=True)
class _Fit:
    slopes: np.ndarray
    error: float
    # The rows that it was fitted to.
    rows: np.ndarray


def _fit(table: np.ndarray, subject: int, terms: list[int]) -> _Fit:
    known = np.flatnonzero(~np.isnan(table[:, [subject, *terms]]).any(1))
    x, y = np.column_stack([np.ones(len(known)), table[:, terms][known]]), table[known, subject]
    kept = np.arange(len(known))
    for _ in range(3):
        slopes = np.linalg.lstsq(x[kept], y[kept])[0]
        errors = abs(y - x @ slopes)
        kept = np.argsort(errors)[: int(len(known) * (1 - 2 * DIRTY))]
    return _Fit(slopes[1:], max(float(np.square(errors[kept]).mean()) ** 0.5, EXACT), known[kept])


def _gains(table: np.ndarray, subject: int, terms: list[int]) -> np.ndarray:
    """Each column's squared partial correlation with the subject, on the rows where it is known."""
    z = np.column_stack([np.ones(len(table)), table[:, [*terms, subject]]])
    missing, x = np.isnan(table), np.nan_to_num(table)
    grams = np.tile(z.T @ z, (table.shape[1], 1, 1))
    for i in np.flatnonzero(missing.any(0)):
        grams[i] = (known := z[~missing[:, i]]).T @ known
    cross, counts = x.T @ z, grams[:, 0, 0]
    sides = np.stack([grams[:, :-1, -1], cross[:, :-1]], 2)
    explained = sides.mT @ np.linalg.solve(grams[:, :-1, :-1] + 1e-11 * np.eye(len(terms) + 1), sides)
    yy, xx = grams[:, -1, -1] - explained[:, 0, 0], np.square(x).sum(0) - explained[:, 1, 1]
    usable = (counts >= MIN_ROWS + 3 * len(terms)) & (np.minimum(xx, yy) > EXACT**2 * counts)
    with np.errstate(all="ignore"):
        # Few rows explain much by chance.
        return np.where(usable, (cross[:, -1] - explained[:, 0, 1]) ** 2 / (xx * yy) - 5 / counts, 0)


def _search(table: np.ndarray, subject: int, allowed: np.ndarray) -> tuple[list[int], float]:
    """The terms, and how many times the error grows without the least of them."""
    terms: list[int] = []
    fit = _Fit(np.zeros(0), 1, np.flatnonzero(~np.isnan(table[:, subject])))
    while len(terms) < MAX_TERMS and fit.error > EXACT:
        gains = np.where(allowed, _gains(table[fit.rows], subject, terms), 0)
        gains[[subject, *terms]] = 0
        if gains.max() < GAIN:
            break
        terms.append(int(gains.argmax()))
        fit = _fit(table, subject, terms)
    while terms and fit.error < 1 / NARROW_SUM:
        without = [_fit(table, subject, [t for t in terms if t != term]) for term in terms]
        least = int(np.argmin([other.error for other in without]))
        if without[least].error >= NARROW_SUM * fit.error:
            return terms, without[least].error / fit.error
        del terms[least]
        fit = without[least]
    return [], 1


def _simplest(slopes: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The slopes with as few digits as fit about as well."""
    allowed = 1.15 * (y - x @ slopes).std() + EXACT * y.std()
    options = (np.array([float(f"{slope:.{digits}g}") for slope in slopes]) for digits in range(1, 16))
    return next((option for option in options if (y - x @ option).std() <= allowed), slopes)


def _expression(terms: list[_Term], slopes: np.ndarray, offset: float) -> str:
    parts = sorted(zip(slopes, terms, strict=True), key=lambda part: part[0] < 0)
    dates = [(slope, term.text) for slope, term in parts if term.variable.date]
    # A date can only be subtracted from another.
    if len(dates) == 2 and dates[0][0] == -dates[1][0]:
        dates = [(dates[0][0], f"({dates[0][1]} - {dates[1][1]})")]
    else:
        dates = [(slope, f"({text} - 1970-01-01)") for slope, text in dates]
    pieces = [
        (slope, text if abs(slope) == 1 else f"{constant(abs(slope))} * {text}")
        for slope, text in [*dates, *((slope, term.text) for slope, term in parts if not term.variable.date)]
    ]
    pieces += [(offset, constant(abs(offset)))] * bool(offset)
    text = "".join(f" {'-' if sign < 0 else '+'} {piece}" for sign, piece in pieces)
    return text[3:] if pieces[0][0] > 0 else f"-{text[3:]}"


def _errors(frame: Frame, subject: _Term, terms: list[_Term], slopes: np.ndarray) -> np.ndarray:
    lagged = any(term.previous for term in terms)
    return subject.read(frame, lagged) - slopes @ [term.read(frame, lagged) for term in terms]


def _candidate(
    real: Frame, synthetic: Frame, subject: _Term, terms: list[_Term], slopes: np.ndarray
) -> Candidate:
    errors = _errors(real, subject, terms, slopes)
    low, high = limits(errors)
    middle = float(np.nanmedian(errors))
    if is_whole(errors):
        offset = 0.0 if low <= 0 <= high else round(middle)
        width = max(offset - low, high - offset)
    else:
        sizes = [0 if t.variable.date else np.nanmax(abs(t.read(real, False))) for t in (subject, *terms)]
        rounding = ROUNDING * float(abs(np.append(1, slopes)) @ sizes)
        width = max((high - low) / 2, rounding)
        offset = 0 if abs(middle) <= width else round_out(middle, width * 10, up=True)
        width = round_out(max(offset - low, high - offset) + rounding, width, up=True)
    x, rest = subject.text, _expression(terms, slopes, offset)
    rule = f"abs({x} - ({rest})) <= {constant(width)}" if width else f"{x} == {rest}"
    distance = f"more than {constant(width)} from" if width else "other than"
    errors_of = partial(_errors, subject=subject, terms=terms, slopes=slopes)
    misses = abs(errors_of(synthetic) - offset)
    typical = float(np.median(misses[misses > width])) if (misses > width).any() else 0.0
    return Candidate(
        "identity",
        tuple(dict.fromkeys(term.variable.name for term in (subject, *terms))),
        f"{show(subject.variable.name)} {distance} {rest}, typically by {float(f'{typical:.2g}'):g}",
        lambda frame: outside(errors_of(frame), offset - width, offset + width),
        rule,
        weight=min(1, typical / (WIDE_MISS * float(np.nanstd(subject.read(real, False))))),
    )


def _standardised(raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Without wild values, which would decide every fit. A constant column becomes unknown."""
    table, scales = np.full(raw.shape, np.nan), np.ones(raw.shape[1])
    for i, values in enumerate(raw.T):
        if np.isfinite(values).sum() >= MIN_ROWS:
            values = np.where(outside(values, *limits(values)) == 0, values, np.nan)
            if np.nanmin(values) < np.nanmax(values):
                scales[i] = np.nanstd(values)
                table[:, i] = (values - np.nanmean(values)) / scales[i]
    return table, scales


def identities(real: Frame, synthetic: Frame) -> Iterator[Candidate]:
    free = [
        _Term(variable, i)
        for i, variable in enumerate(real.variables)
        if variable.role != "ending" and amounts(variable, np.zeros(0)) is not None
    ]
    # A number that moves is more likely to follow from the others than they are from it.
    free.sort(key=lambda term: (term.variable.role == "time", term.variable.static))
    for lagged in (False, True) if free else ():
        pool = [*free, *(_Term(t.variable, t.index, True) for t in free if lagged and not t.variable.static)]
        raw = np.column_stack([term.read(real, lagged) for term in pool])
        raw = raw[subsample(len(raw), min(max(SEARCH_CELLS // len(pool), 1000), 3000))]
        table, scales = _standardised(raw)
        allowed = np.isfinite(table).sum(0) >= MIN_ROWS
        for at, term in enumerate(pool):
            if term.previous or not allowed[at] or term.variable.is_category:
                continue
            found, narrowness = _search(table, at, allowed)
            members = [at, *found]
            # A value that stays near the last is persistence, and `changes` has the exact cases.
            if len({pool[i].index for i in members}) < 2 or lagged != any(pool[i].previous for i in found):
                continue
            subjects = [i for i in members if not (pool[i].previous or pool[i].variable.date)]
            if not subjects:
                continue
            subject, others = subjects[0], [i for i in members if i != subjects[0]]
            fit = _fit(table, subject, others)
            slopes = fit.slopes * scales[subject] / scales[others]
            slopes = _simplest(slopes, raw[fit.rows][:, others], raw[fit.rows, subject])
            if narrowness >= NARROW or (abs(slopes) == 1).all():
                yield _candidate(real, synthetic, pool[subject], [pool[i] for i in others], slopes)
                # It now follows from the others, and would only give the same rule in other words.
                allowed &= [other.index != pool[subject].index for other in pool]
                free = [other for other in free if other.index != pool[subject].index]
