"""Means, quantiles, correlations and least squares, with errors that allow for a unit's rows being alike.

Each estimate is a sum over rows, and its error comes from the spread of the units' parts of that sum
(Liang and Zeger 1986). `units` never falls from one row to the next. None stands for too little data.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse, special

from privorl.data.rows import subsample

CONFIDENCE = 0.95
# An estimate that rests on fewer units has no error that could be trusted.
MIN_UNITS = 5
# Past this many rows × columns², over all the regressions of one call, the rows are sampled.
MAX_WORK = 4e9
COLLINEAR = 1e-10


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float
    # Degrees of freedom: few where a handful of units carry the estimate or its error.
    freedom: float
    rows: int

    @property
    def interval(self) -> tuple[float, float]:
        half = float(special.stdtrit(self.freedom, (1 + CONFIDENCE) / 2)) * self.error
        return self.value - half, self.value + half

    @property
    def may_be_zero(self) -> bool:
        return self.interval[0] <= 0 <= self.interval[1]


def p_value(a: Estimate, b: Estimate) -> float:
    """Welch's test. A small sample that happens to show little spread is given that of both together."""
    variances = np.array([a.error, b.error]) ** 2
    if not variances.sum():
        return float(a.value == b.value)
    pooled = variances[0] * a.rows / b.rows + variances[1] * b.rows / a.rows
    freedom = 1 / ((variances / variances.sum()) ** 2 / [a.freedom, b.freedom]).sum()
    return 2 * float(special.stdtr(freedom, -abs(a.value - b.value) / max(variances.sum(), pooled) ** 0.5))


def p_value_of_cut(samples: Sequence[tuple[np.ndarray, np.ndarray]], cut: float) -> float:
    """Tests whether two samples of values, each with its units, have the same share above `cut`.

    With a cut between their quantiles, this compares those as Mood's median test does. A test on the
    quantiles' own errors fails where values are tied.
    """
    a, b = (_share_above(values, units, cut) for values, units in samples)
    return p_value(a, b) if a and b else 1.0


def totals(values: np.ndarray, units: np.ndarray) -> np.ndarray:
    """A row for each unit."""
    starts = np.flatnonzero(np.diff(units, prepend=-1, append=-1))
    # Several times faster than np.add.reduceat, whose cost goes with the number of units.
    return sparse.csr_array((np.ones(len(units)), np.arange(len(units)), starts)) @ values


def _effective(weights: np.ndarray) -> float:
    """The effective sample size of these weights (Kish 1965)."""
    return float(1 / ((weights / weights.sum()) ** 2).sum()) if weights.any() else math.inf


def _estimate(value: float, parts: np.ndarray, units: float, rows: int, least: float = 0) -> Estimate | None:
    """`parts` are each unit's share of the error, `units` their effective number, and `least` a floor."""
    if units < MIN_UNITS:
        return None
    error = max(float(parts @ parts * units / (units - 1)) ** 0.5, least)
    # Satterthwaite's degrees of freedom. The squares of n normal parts have an effective size of n / 3.
    return Estimate(float(value), error, min(units - 1, 3 * _effective(parts**2)), rows)


def _of_influence(value: float, influence: np.ndarray, units: np.ndarray) -> Estimate | None:
    """For a statistic whose error is, to first order, the mean of its rows' `influence`."""
    rows = len(units)
    return _estimate(value, totals(influence, units) / rows, _effective(totals(np.ones(rows), units)), rows)


def mean(values: np.ndarray, units: np.ndarray) -> Estimate | None:
    known = ~np.isnan(values)
    if not known.any():
        return None
    value = values[known].mean()
    return _of_influence(value, values[known] - value, units[known])


def _share_above(values: np.ndarray, units: np.ndarray, cut: float) -> Estimate | None:
    return mean(np.where(np.isnan(values), np.nan, values > cut), units)


def quantile(values: np.ndarray, units: np.ndarray, level: float) -> Estimate | None:
    """With Woodruff's (1952) error: the interval of the share above it, read back as a range of values."""
    known = values[~np.isnan(values)]
    if len(known) * (1 - level) < MIN_UNITS:
        return None
    value = float(np.quantile(known, level, method="inverted_cdf"))
    if not (above := _share_above(values, units, value)):
        return None
    half = above.interval[1] - above.value
    low, high = np.quantile(known, np.clip([level - half, level + half], 0, 1), method="inverted_cdf")
    slope = float(high - low) / (2 * half) if half else 0.0
    return replace(above, value=value, error=above.error * slope)


def deviation(values: np.ndarray, units: np.ndarray) -> Estimate | None:
    """The standard deviation."""
    variance = None if np.isnan(values).all() else mean((values - np.nanmean(values)) ** 2, units)
    if not variance or not variance.value:
        return variance
    value = variance.value**0.5
    return replace(variance, value=value, error=variance.error / (2 * value))


def correlation(a: np.ndarray, b: np.ndarray, units: np.ndarray) -> Estimate | None:
    known = ~np.isnan(a + b)
    a, b = a[known], b[known]
    if not known.any() or not np.ptp(a) or not np.ptp(b):
        return None
    a, b = (a - a.mean()) / a.std(), (b - b.mean()) / b.std()
    value = (a * b).mean()
    return _of_influence(value, a * b - value * (a**2 + b**2) / 2, units[known])


def regress(
    terms: np.ndarray,
    controls: np.ndarray,
    outcomes: np.ndarray,
    units: np.ndarray,
    within: np.ndarray | None = None,
) -> dict[tuple[int, int], Estimate | None]:
    """Each term's coefficient for each outcome, adjusted for the controls and the other terms.

    It leaves out the rows where that term or that outcome is NaN. `within` numbers groups of rows, each
    inside one unit, whose means are removed.
    """
    term_sets, outcome_sets = list(_by_missing(terms)), list(_by_missing(outcomes))
    flags = [~known for _, known in term_sets if not known.all()]
    design = np.column_stack([np.nan_to_num(terms), controls, *flags])
    work = len(term_sets) * len(outcome_sets) * design.size * design.shape[1]
    # Whole units are dropped, since an estimate within them depends on their size.
    sampled = np.isin(units, subsample(units[-1] + 1, max(100, int(units[-1] * MAX_WORK / max(work, 1)) + 1)))
    result: dict[tuple[int, int], Estimate | None] = {}
    for these, has_term in term_sets:
        for those, has_outcome in outcome_sets:
            rows = np.flatnonzero(has_term & has_outcome & sampled)
            if len(rows):
                groups = None if within is None else within[rows]
                fitted = _fit(design[rows], these, outcomes[rows][:, those], units[rows], groups)
                result |= {(term, those[k]): estimate for term, k, estimate in fitted}
    return result


def _by_missing(matrix: np.ndarray) -> Iterator[tuple[list[int], np.ndarray]]:
    """Columns that are known in the same rows, which can share a regression."""
    found: dict[bytes, list[int]] = {}
    for i, column in enumerate(matrix.T):
        found.setdefault(np.isnan(column).tobytes(), []).append(i)
    return ((columns, ~np.isnan(matrix[:, columns[0]])) for columns in found.values())


def _centred(matrix: np.ndarray, groups: np.ndarray) -> np.ndarray:
    sizes = totals(np.ones(len(groups)), groups).astype(np.int64)
    # Subtracting a first row leaves exact zeros in a column that is constant in each group.
    matrix = matrix - np.repeat(matrix[np.cumsum(sizes) - sizes], sizes, axis=0)
    return matrix - np.repeat(totals(matrix, groups) / sizes[:, None], sizes, axis=0)


def _fit(
    design: np.ndarray, terms: list[int], outcomes: np.ndarray, units: np.ndarray, within: np.ndarray | None
) -> Iterator[tuple[int, int, Estimate | None]]:
    rows = len(units)
    groups = np.zeros(rows) if within is None else within
    x, y = _centred(design, groups), _centred(outcomes, groups)
    norms = np.linalg.norm(x, axis=0)
    x /= np.where(norms > 0, norms, 1)
    variances, axes = np.linalg.eigh(x.T @ x)
    variances, axes = variances[variances > COLLINEAR], axes[:, variances > COLLINEAR]
    spare = rows - len(variances) - len(np.unique(groups))
    if spare < max(len(variances), MIN_UNITS):
        return
    inverse = axes / variances @ axes.T
    coefficients = inverse @ (x.T @ y)
    residuals = y - x @ coefficients
    # A fit leans towards each unit, and so hides some of its error (Bell and McCaffrey 2002).
    sums = totals(x, units)
    leverage = (sums @ inverse * sums).sum(1) / totals(np.ones(rows), units)
    widen = (1 - leverage.clip(max=0.9)) ** -0.5
    noise = (np.square(residuals).sum(0) / spare) ** 0.5
    # A term that the other columns determine has no coefficient of its own.
    for term in (term for term in terms if np.square(axes[term]).sum() > 1 - 1e-6):
        weights = x @ inverse[term] / norms[term]
        parts = totals(weights[:, None] * residuals, units) * widen[:, None]
        count = _effective(totals(weights**2, units))
        # The classical error is a floor, for a small group that happens to show little spread.
        floors = noise * np.linalg.norm(weights)
        for k, value in enumerate(coefficients[term] / norms[term]):
            yield term, k, _estimate(value, parts[:, k], count, rows, float(floors[k]))
