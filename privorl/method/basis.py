"""Chooses and standardises the statistics to calibrate, from the model's own samples. That costs nothing."""

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.layout import Column
from privorl.data.rows import row_matrix
from privorl.method.moments import power
from privorl.model.statistics import (
    MOST_KEYS,
    MOST_MARGINALS,
    Basis,
    Matrix,
    Term,
    emphasis,
    episode_values,
    scores,
    statistics,
)
from privorl.sampling.calibration import Calibration

# A column's classes beyond its commonest few come after every other column's.
FIRST_CLASSES = 4
QUANTILES = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97)
# An indicator that is rarer than this enters no product, and is scaled as if it were not so rare.
# Otherwise a few units would fill the clip norm.
RARE = 0.02
WHITENING_RIDGE = 0.05
# Long and unusual episodes are clipped first, and they carry much of an effect.
CLIP_QUANTILE = 0.95


def standardise(pool: Episodes, episodic: bool, most_terms: int) -> Calibration:
    """A calibration that asks for the pool as it is."""
    basis = _basis(pool, episodic, most_terms)
    x = statistics(basis, pool)
    centre, spread = x.mean(0), x.std(0)
    scale = emphasis(basis) / np.maximum(spread, 0.3 * np.median(spread) + 1e-6)
    clip = float(np.quantile(np.linalg.norm((x - centre) * scale, axis=1), CLIP_QUANTILE))
    zeros = (0.0,) * len(centre)
    return Calibration(
        basis=basis, centre=centre.tolist(), scale=scale.tolist(), clip=max(clip, 1), target=zeros, tilt=zeros
    )


def _basis(pool: Episodes, episodic: bool, most_terms: int) -> Basis:
    rows, columns, states = row_matrix(pool, episodic), pool.layout.columns, len(pool.layout.observations)
    ranked = []
    for index, column in enumerate(columns):
        role = 0 if index >= states else 1 if column.clock or column.static else 2
        for n, term in enumerate(_terms(index, column, rows)):
            rare = term.kind != "number" and min(term.mean, 1 - term.mean) < RARE
            ranked.append(((rare, n >= FIRST_CLASSES, role, n, -index), term))
    ordered = [term for _, term in sorted(ranked, key=lambda pair: pair[0])]
    most_terms = min(most_terms, max(1, sum(not rank[0] for rank, _ in ranked)))
    keys = [term for term in ordered[:most_terms] if term.column >= states][:MOST_KEYS]

    def fixed(term: Term) -> bool:
        column = columns[term.column]
        return not episodic or (column.static and not column.clock)

    terms = tuple(sorted(ordered[:most_terms], key=fixed))
    numbers = [n for n, column in enumerate(columns) if column.kind != "category"]
    marginals = (*ordered[most_terms:], *_quantiles(rows, numbers))[:MOST_MARGINALS]
    z, lengths = scores(terms, rows), pool.lengths if episodic else np.ones(len(rows), np.int64)
    means = np.repeat(np.add.reduceat(z, lengths.cumsum() - lengths) / lengths[:, None], lengths, 0)
    moving = sum(not fixed(term) for term in terms)
    return Basis(
        episodic=episodic,
        terms=terms,
        moving=moving,
        keys=tuple(map(terms.index, keys)),
        marginals=marginals,
        totals=_quantiles(episode_values(pool), [0, 1, 2]) if episodic else (),
        between=_whitening(means),
        within=_whitening((z - means)[:, :moving]),
    )


def _terms(index: int, column: Column, rows: np.ndarray) -> list[Term]:
    x, gaps = rows[:, index], [Term(column=index, kind="missing")] * column.missing
    if column.kind != "category":
        return _standard([Term(column=index, kind="number"), *gaps], rows)
    codes, counts = np.unique(x[~np.isnan(x)], return_counts=True)
    # The commonest class follows from the others.
    classes = [Term(column=index, kind="is", value=code) for code in codes[np.argsort(-counts)][1:]]
    return _standard([*classes[:1], *gaps, *classes[1:MOST_MARGINALS]], rows)


def _quantiles(rows: np.ndarray, columns: list[int]) -> tuple[Term, ...]:
    terms = []
    for index in columns:
        if len(x := rows[~np.isnan(rows[:, index]), index]):
            edges = np.unique(np.quantile(x, QUANTILES, method="lower"))
            # Just above, since a value that recurs may differ in its last digits.
            terms += [Term(column=index, kind="above", value=edge + 1e-6 * x.std()) for edge in edges]
    return tuple(_standard(terms, rows))


def _standard(terms: list[Term], rows: np.ndarray) -> list[Term]:
    """Without those that never vary."""
    result = []
    for term in terms:
        x = term.raw(rows).astype(np.float64)
        if len(x := x[~np.isnan(x)]) and np.ptp(x) > 0:
            deviation = x.std() if term.kind == "number" else max(x.std(), RARE**0.5)
            result.append(term.model_copy(update={"mean": float(x.mean()), "deviation": float(deviation)}))
    return result


def _whitening(x: np.ndarray) -> Matrix:
    """The symmetric one for the correlations, so that each result stays nearest to its own term."""
    sizes = np.sqrt(np.square(x, dtype=np.float64).mean(0)).clip(0.1)
    values, vectors = np.linalg.eigh((x / sizes).T @ (x / sizes) / len(x))
    return tuple(map(tuple, (power(values + WHITENING_RIDGE, vectors, -0.5) / sizes[:, None]).tolist()))
