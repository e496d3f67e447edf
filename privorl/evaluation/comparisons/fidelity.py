"""The paper's two scores of likeness, as SDMetrics defines them. 1 is best."""

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.layout import Column, Layout
from privorl.data.rows import row_columns, subsample

# Enough for an error of about 0.003 in either score.
MAX_ROWS = 200_000
MAX_CELLS = 20_000_000


def step_columns(layout: Layout) -> list[Column]:
    return [*layout.columns, *(c.model_copy(update={"name": f"next {c.name}"}) for c in layout.observations)]


def step_table(data: Episodes) -> np.ndarray:
    """A row of `step_columns` for each step, or for a fixed sample of many."""
    width = len(data.layout.columns) + len(data.layout.observations)
    rows = subsample(data.steps, min(MAX_ROWS, MAX_CELLS // width))
    following = data.next_observations[rows]
    following[data.at_ends(~data.has_final)[rows]] = np.nan
    return np.column_stack([*(column[rows] for column in row_columns(data)), following])


def ks_complement(real: np.ndarray, synthetic: np.ndarray) -> float:
    """SciPy's ks_2samp cannot leave out its p-value, which makes it four times slower on large samples."""
    real, synthetic = np.sort(real), np.sort(synthetic)
    at = np.concatenate([real, synthetic])
    first, second = (values.searchsorted(at, "right") / len(values) for values in (real, synthetic))
    return 1 - float(np.abs(first - second).max())


def tv_complement(real: np.ndarray, synthetic: np.ndarray) -> float:
    codes = np.unique(np.concatenate([real, synthetic]), return_inverse=True)[1]
    weights = np.repeat([1 / len(real), -1 / len(synthetic)], [len(real), len(synthetic)])
    return 1 - float(np.abs(np.bincount(codes, weights)).sum()) / 2


def column_scores(real: Episodes, synthetic: Episodes) -> dict[int, float]:
    """By position in `step_columns`. Missing values are ignored, but a column of nothing else scores 0."""
    tables = step_table(real), step_table(synthetic.recode(real.layout))
    # At the coarser precision, or 0.1 in a float32 release would differ from 0.1 in a table.
    precision = min((table.dtype for table in tables), key=lambda dtype: dtype.itemsize)
    scores = {}
    for i, column in enumerate(step_columns(real.layout)):
        a, b = (table[~np.isnan(table[:, i]), i].astype(precision) for table in tables)
        # A log with no reward has zeros in its place, which would be a free point.
        if len(a) and (column is not real.layout.reward or a.any() or b.any()):
            score = tv_complement if column.kind == "category" else ks_complement
            scores[i] = score(a, b) if len(b) else 0.0
    return scores


def marginal(real: Episodes, synthetic: Episodes) -> float:
    """The mean over columns of KSComplement for numbers and TVComplement for categories."""
    scores = list(column_scores(real, synthetic).values())
    return float(np.mean(scores)) if scores else float("nan")


def _pearson(table: np.ndarray) -> np.ndarray:
    """Each pair over the rows where both are present; NaN where one is constant."""
    # pandas does the same in a loop over pairs, which is far slower than these products on wide data.
    present = np.isfinite(table).astype(np.float64)
    table = np.where(present, table, 0).astype(np.float64)
    table = (table - table.sum(0) / present.sum(0).clip(1)) * present
    with np.errstate(invalid="ignore", divide="ignore"):
        count, sums = present.T @ present, table.T @ present
        squares = (table**2).T @ present
        variance = squares - sums**2 / count
        variance[variance <= 1e-9 * squares] = np.nan
        return (table.T @ table - sums * sums.T / count) / np.sqrt(variance * variance.T)


def pearson_difference(real: np.ndarray, synthetic: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns that vary in the real table, and the synthetic minus the real correlations among them."""
    expected = _pearson(real)
    # A synthetic column that has collapsed to a constant correlates with nothing.
    difference = np.nan_to_num(_pearson(synthetic)) - expected
    varying = np.flatnonzero(np.isfinite(expected.diagonal()))
    return varying, difference[np.ix_(varying, varying)]


def correlation(real: Episodes, synthetic: Episodes) -> float:
    """The mean over pairs of numbers of CorrelationSimilarity; NaN where there is no pair."""
    numbers = [i for i, column in enumerate(step_columns(real.layout)) if column.kind != "category"]
    difference = pearson_difference(step_table(real)[:, numbers], step_table(synthetic)[:, numbers])[1]
    pairs = difference[np.triu_indices(len(difference), 1)]
    pairs = pairs[np.isfinite(pairs)]
    return 1 - float(np.abs(pairs).mean()) / 2 if len(pairs) else float("nan")
