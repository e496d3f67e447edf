"""Chooses and standardises the statistics to calibrate, from the model's own samples. That costs nothing."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.layout import Column
from privorl.data.rows import row_matrix, row_steps
from privorl.method.moments import power
from privorl.model.calibration import Calibration
from privorl.model.statistics import (
    MOST_KEYS,
    MOST_MARGINALS,
    Basis,
    Matrix,
    Term,
    episode_values,
    priorities,
    scores,
    statistics,
)

# The shares of a number's values below these are matched, which gives it its shape.
QUANTILES = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97)


@dataclass(frozen=True)
class CalibrationSettings:
    pilot_rows: int = 60_000
    # Products grow with the square of the terms, and each one's noise with the root of their number.
    terms_per_root_signal: float = 0.75
    fewest_terms: int = 4
    # A column's classes beyond its commonest few come after every other column's.
    first_classes: int = 4
    # An indicator that is rarer than this enters no product, and is scaled as if it were not so rare.
    # Otherwise a few units would fill the clip norm.
    rare: float = 0.02
    whitening_ridge: float = 0.05
    # No statistic is scaled as if its deviation were below this share of the median one.
    least_spread: float = 0.3
    # Each level of a statistic's priority makes it this many times as precise as the others.
    emphasis: float = 2.0
    # Long and unusual episodes are clipped first, and they carry much of an effect.
    clip_quantile: float = 0.95
    # Centring moves a clipped vector a little, and should not have it clipped again.
    clip_room: float = 1.05
    em_rounds: int = 100
    # From this mean length on, habits and memory are matched.
    long_episode: float = 12.0


class _Rank(NamedTuple):
    """Terms that sort first get their products matched."""

    rare: bool
    late_class: bool
    # 0 for the reward and the actions, 1 for the time and static columns, and 2 for the other observations.
    role: int
    place_in_column: int
    # Negative, so that the reward comes before the actions.
    column: int


def standardise(
    pilot: Episodes, episodic: bool, most_terms: int, settings: CalibrationSettings
) -> Calibration:
    """A calibration that asks for the pilot as it is."""
    basis = _basis(pilot, episodic, most_terms, settings)
    x = statistics(basis, pilot)
    centre, spread = x.mean(0), x.std(0)
    spread = np.maximum(spread, settings.least_spread * np.median(spread) + 1e-6)
    scale = settings.emphasis ** priorities(basis) / spread
    clip = float(np.quantile(np.linalg.norm((x - centre) * scale, axis=1), settings.clip_quantile))
    zeros = (0.0,) * len(centre)
    return Calibration(
        basis=basis, centre=centre.tolist(), scale=scale.tolist(), clip=max(clip, 1), target=zeros, tilt=zeros
    )


def _basis(pilot: Episodes, episodic: bool, most_terms: int, settings: CalibrationSettings) -> Basis:
    rows, columns, states = row_matrix(pilot, episodic), pilot.layout.columns, len(pilot.layout.observations)
    ranked = _ranked_terms(rows, columns, states, settings)
    most_terms = min(most_terms, max(1, sum(not rank.rare for rank, _ in ranked)))
    ordered = [term for _, term in ranked]
    chosen, others = ordered[:most_terms], ordered[most_terms:]

    def fixed(term: Term) -> bool:
        column = columns[term.column]
        return not episodic or (column.static and not column.clock)

    terms = tuple(sorted(chosen, key=fixed))
    moving = sum(not fixed(term) for term in terms)
    keys = [terms.index(term) for term in chosen if term.column >= states][:MOST_KEYS]
    numbers = [n for n, column in enumerate(columns) if column.kind != "category"]

    z, lengths = scores(terms, rows), pilot.lengths if episodic else np.ones(len(rows), np.int64)
    episode_means = np.add.reduceat(z, lengths.cumsum() - lengths) / lengths[:, None]
    means = np.repeat(episode_means, lengths, 0)
    long = episodic and pilot.steps >= settings.long_episode * len(pilot)
    return Basis(
        episodic=episodic,
        terms=terms,
        moving=moving,
        keys=tuple(keys),
        marginals=(*others, *_quantile_terms(rows, numbers, settings.rare))[:MOST_MARGINALS],
        totals=_quantile_terms(episode_values(pilot), [0, 1, 2], settings.rare) if episodic else (),
        between=_whitening(means, settings.whitening_ridge),
        within=_whitening((z - means)[:, :moving], settings.whitening_ridge),
        repeats=_repeats(z[:, keys], pilot) if long else (),
    )


def _repeats(z: np.ndarray, pilot: Episodes) -> tuple[float, ...]:
    later = np.flatnonzero(row_steps(pilot))
    return tuple((z[later] == z[later - 1]).mean(0).tolist())


def _ranked_terms(
    rows: np.ndarray, columns: tuple[Column, ...], states: int, settings: CalibrationSettings
) -> list[tuple[_Rank, Term]]:
    ranked = []
    for index, column in enumerate(columns):
        role = 0 if index >= states else 1 if column.clock or column.static else 2
        for place, term in enumerate(_standardised(_column_terms(index, column, rows), rows, settings.rare)):
            rare = term.kind != "number" and min(term.mean, 1 - term.mean) < settings.rare
            ranked.append((_Rank(rare, place >= settings.first_classes, role, place, -index), term))
    return sorted(ranked, key=lambda pair: pair[0])


def _column_terms(index: int, column: Column, rows: np.ndarray) -> list[Term]:
    """The most telling first."""
    x, gaps = rows[:, index], [Term(column=index, kind="missing")] if column.missing else []
    if column.kind != "category":
        return [Term(column=index, kind="number"), *gaps]
    codes, counts = np.unique(x[~np.isnan(x)], return_counts=True)
    # The commonest class follows from the others.
    classes = [Term(column=index, kind="is", value=code) for code in codes[np.argsort(-counts)][1:]]
    return [*classes[:1], *gaps, *classes[1:MOST_MARGINALS]]


def _quantile_terms(rows: np.ndarray, columns: list[int], rare: float) -> tuple[Term, ...]:
    terms = []
    for index in columns:
        if len(x := rows[~np.isnan(rows[:, index]), index]):
            edges = np.unique(np.quantile(x, QUANTILES, method="lower"))
            # Just above, since a value that recurs may differ in its last digits.
            terms += [Term(column=index, kind="above", value=edge + 1e-6 * x.std()) for edge in edges]
    return tuple(_standardised(terms, rows, rare))


def _standardised(terms: list[Term], rows: np.ndarray, rare: float) -> list[Term]:
    """With their means and deviations in these rows, and without those that never vary."""
    result = []
    for term in terms:
        x = term.raw(rows).astype(np.float64)
        if len(x := x[~np.isnan(x)]) and np.ptp(x) > 0:
            deviation = x.std() if term.kind == "number" else max(x.std(), rare**0.5)
            result.append(term.model_copy(update={"mean": float(x.mean()), "deviation": float(deviation)}))
    return result


def _whitening(x: np.ndarray, ridge: float) -> Matrix:
    """The symmetric one for the correlations, so that each result stays nearest to its own term."""
    sizes = np.sqrt(np.square(x, dtype=np.float64).mean(0)).clip(0.1)
    values, vectors = np.linalg.eigh((x / sizes).T @ (x / sizes) / len(x))
    return tuple(map(tuple, (power(values + ridge, vectors, -0.5) / sizes[:, None]).tolist()))
