"""Measures one declared regression, with an interval for each coefficient.

    start from the pilot's coefficients, with the terms whitened as the pilot has them
    in each round:
        noisy histograms of the units' norms choose the clip norms
        one noisy sum gives X'X and X'(y − Xβ), with each unit's two parts clipped together
        solve for β, and whiten again
    one more noisy sum gives the spread between units, and how much clipping cut off

Clipping a unit's two parts together only lowers its weight. So each round is a weighted least squares, and
lands near the answer however far off it began. A poor pilot makes the intervals wider.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from privorl.data.episodes import Episodes
from privorl.method.intervals import Equations
from privorl.method.moments import OCTAVES, power, upper_quantile
from privorl.method.pool import Pool
from privorl.model.estimates import Estimate
from privorl.privacy.sums import Histogram, Histograms, Noisy, Products
from privorl.rules.regression import Regression, episode_owners, first_rows

# A chunk's cross products may take this many times the cells that a chunk of data has.
CHUNK_GROWTH = 16


@dataclass(frozen=True)
class RegressionSettings:
    # Each round has this many times the budget of the one before, since the last one decides the noise.
    rounds: int = 3
    growth: float = 2.5
    # Of a regression's μ², for the spread between units. The rounds have the rest.
    spread_share: float = 0.12
    # Of a round's share, for the histograms of norms.
    norms_share: float = 0.15
    # Of a clipped vector's squared norm, for X'X. The rest is for the score.
    gram_share: float = 0.4
    # The units that may be clipped, for each coefficient and each deviation of the noise in clip norms.
    clipped_units: float = 1.5
    # A variance is raised by this many deviations of its noise. Too small a one costs more coverage than
    # too large a one gains.
    margin: float = 1.0
    # Real scores this many times smaller than the pilot's tail suggest that the histograms miss one.
    hidden_tail: float = 32.0
    # If clipping cut off this many deviations more on one side, the bias has no known bound.
    lopsided: float = 3.5
    # The least variance that an indicator is whitened by. With less, clipping falls mostly on a small
    # subgroup, and biases its coefficient.
    rare: float = 0.15


@dataclass(frozen=True)
class Fit:
    """All that a round starts from. It follows from the pilot and from earlier noisy sums."""

    regression: Regression
    # Subtracted from the design's columns, so that their products keep their digits.
    origin: np.ndarray
    # From a chunk and each row's unit: (unit, column, column) of the design, less the origin.
    cross_products: Callable[[Episodes, np.ndarray], np.ndarray]
    # (coefficient, whitened term)
    white: np.ndarray
    coefficients: np.ndarray
    # The norms at which a unit's X'X alone, and its score alone, would be clipped.
    limits: np.ndarray
    # Rare events hide in the noise of the histograms, and would be clipped away. So the score's limit has a
    # floor. It becomes the pilot's `tail` once most real scores turn out to be far smaller than that.
    floor: float = 0.0
    tail: float = 0.0

    def units(self, chunk: Episodes, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each unit's whitened X'X and score."""
        products = self.cross_products(chunk, owners)
        with np.errstate(all="ignore"):
            left = self.white.T @ products[:, :-1]
            return left[..., :-1] @ self.white, left @ np.append(-self.coefficients, 1)

    def vectors(self, grams: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """A unit's two parts as one vector, which is clipped at norm 1."""
        return np.hstack([grams.reshape(len(grams), -1) / self.limits[0], scores / self.limits[1]])


def estimate(pool: Pool, fit: Fit, settings: RegressionSettings) -> dict[str, Estimate]:
    """By coefficient. It uses up the pool."""
    if fit.regression.needs_episodes and pool.curator.budget.unit == "transition":
        raise ValueError("The other steps of a transition's episode are other units.")
    parts = settings.growth ** np.arange(settings.rounds)
    for share in (pool.left * (1 - settings.spread_share) * parts / parts.sum()).tolist():
        measured = _with_limits(pool, fit, share, settings)
        equations = _equations(pool, measured, (1 - settings.norms_share) * share)
        fit = replace(
            measured,
            coefficients=fit.coefficients + fit.white @ equations.step,
            white=fit.white @ equations.whitening,
        )

    # Row j says how a whitened step changes coefficient j, with the origin put back.
    shift = np.eye(len(fit.coefficients))
    shift[0] -= fit.origin[:-1]
    contrasts, start = shift @ measured.white, shift @ measured.coefficients
    start[0] += fit.origin[-1]
    spreads = _spreads(pool, measured, equations, contrasts, settings)
    found = {}
    for name, contrast, begun, spread in zip(
        fit.regression.declared.coefficients, contrasts, start, spreads, strict=True
    ):
        ends = equations.interval(contrast, spread, spreads[np.isfinite(spreads)].sum())
        found[name] = (
            Estimate(estimate=begun + contrast @ equations.step, interval=(begun + ends[0], begun + ends[1]))
            if ends
            else Estimate()
        )
    return found


def _cross_products(
    regression: Regression, origin: np.ndarray, data: Episodes, owners: np.ndarray
) -> np.ndarray:
    design = regression.design(data, owners)
    columns, firsts = np.ascontiguousarray((design - design[:, :1] * origin).T), first_rows(owners)
    return np.stack([np.add.reduceat(column * columns, firsts, axis=1).T for column in columns], axis=1)


def from_pilot(regression: Regression, pilot: Episodes, per_unit: float, settings: RegressionSettings) -> Fit:
    """Where the first round starts. A unit has about `per_unit` of the pilot's episodes."""
    design = regression.design(pilot)
    design = design[design.any(1)]
    origin, rows = np.zeros(design.shape[1]), max(1, len(design))
    if not regression.declared.within:
        origin[1:] = design[:, 1:].sum(0) / rows
    x, y = (design - origin)[:, :-1], (design - origin)[:, -1]
    indicators = np.isin(design[:, :-1], (0, 1)).all(0)
    gram = x.T @ x / rows
    gram += np.diag((settings.rare - np.diag(gram)).clip(0) * indicators)
    sizes = np.sqrt(np.where(np.diag(gram) > 0, np.diag(gram), 1))
    values, vectors = np.linalg.eigh(gram / np.outer(sizes, sizes))
    # A combination of terms that never varies in the pilot is left at its size.
    white = power(np.where(values > 1e-9, values, 1), vectors, -0.5) / sizes[:, None]
    coefficients = white @ white.T @ (x.T @ y / rows)
    fit = Fit(
        regression, origin, partial(_cross_products, regression, origin), white, coefficients, np.ones(2)
    )
    norms = _norms(*fit.units(pilot, episode_owners(pilot)))
    usual = [np.median(each[each > 0]) if each.any() else 1 for each in norms]
    # Twice the mean of the norms weighted by themselves. With rare events, that is about one event's.
    tail = 2 * np.square(norms[1]).sum() / max(norms[1].sum(), 1e-100)
    # Where the outcome is true or false, a usual unit's score cannot pass this.
    reach = np.linalg.norm(x @ white, axis=1).sum() / len(pilot) if regression.outcome.kind == "flag" else 0
    return replace(fit, limits=2 * per_unit * np.array(usual), floor=per_unit * reach, tail=per_unit * tail)


def _norms(grams: np.ndarray, scores: np.ndarray) -> list[np.ndarray]:
    with np.errstate(all="ignore"):
        return [np.linalg.norm(grams, axis=(1, 2)), np.linalg.norm(scores, axis=1)]


def _with_limits(pool: Pool, fit: Fit, share: float, settings: RegressionSettings) -> Fit:
    """Counts the units' norms in octaves around the present limits, and sets those where few units pass."""
    middles = fit.limits[:, None] * 2.0 ** np.arange(-OCTAVES, OCTAVES + 1)

    def tabulate(chunk: Episodes, owners: np.ndarray) -> list[Histogram]:
        firsts = first_rows(owners)
        return [
            Histogram(len(bins), np.searchsorted(bins[1:] / 2**0.5, norms[norms > 0]), firsts[norms > 0])
            for bins, norms in zip(middles, _norms(*fit.units(chunk, owners)), strict=True)
        ]

    counts = pool.sum(Histograms(2, tabulate), settings.norms_share * share)
    noise = pool.curator.count / pool.signal_at((1 - settings.norms_share) * share)
    beyond = settings.clipped_units * len(fit.coefficients) * noise
    gram, score = (upper_quantile(counts.sums[n], counts.deviation, beyond, middles[n]) for n in (0, 1))
    floor = max(fit.floor, fit.tail) if score * settings.hidden_tail < fit.tail else fit.floor
    limits = np.array([gram, max(score, floor)]) / np.sqrt([settings.gram_share, 1 - settings.gram_share])
    return replace(fit, limits=limits, floor=floor)


def _sum(
    pool: Pool, fit: Fit, vectors: Callable[[np.ndarray, np.ndarray], np.ndarray], share: float
) -> Noisy:
    """Of one vector a unit, which follows from its X'X and score, and is clipped at norm 1."""

    def factors(chunk: Episodes, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        with np.errstate(all="ignore"):
            found = vectors(*fit.units(chunk, owners))
        return first_rows(owners), np.ones((len(found), 1)), found

    return pool.sum(Products(factors, 1.0, len(fit.origin) ** 2 // CHUNK_GROWTH), share)


def _equations(pool: Pool, fit: Fit, share: float) -> Equations:
    total, size = _sum(pool, fit, fit.vectors, share), len(fit.coefficients)
    gram, score = total.sums[0][0, :-size].reshape(size, size), total.sums[0][0, -size:]
    # However little noise there is, a sum could differ by one unit. So a few units give a wide interval.
    noise = max(total.deviation, 1) * fit.limits
    return Equations((gram + gram.T) / 2 * fit.limits[0], score * fit.limits[1], noise[0], noise[1])


def _within_one(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1)


def _spreads(
    pool: Pool, fit: Fit, equations: Equations, contrasts: np.ndarray, settings: RegressionSettings
) -> np.ndarray:
    """For each coefficient, the mean squared error of its combination of scores, apart from the noise.

    That is the sandwich estimator's variance, clustered by unit, plus the square of what clipping cut off.
    It is infinite where many units on one side lie beyond the clip norm, since they may lie far beyond it.
    """
    along = equations.inverse @ contrasts.T
    along /= np.linalg.norm(along, axis=0)

    def vectors(grams: np.ndarray, scores: np.ndarray) -> np.ndarray:
        weights = 1 / np.linalg.norm(fit.vectors(grams, scores), axis=1, keepdims=True).clip(1)
        residuals = (scores - grams @ equations.step) @ along / fit.limits[1]
        return np.hstack([np.square(_within_one(residuals)), _within_one((1 - weights) * residuals)])

    total = _sum(pool, fit, vectors, pool.left)
    squares, cut_off = total.sums[0].reshape(2, -1)
    variance = squares.clip(0) + settings.margin * total.deviation
    # Only what stands out from the noise. The margin allows for the rest.
    bias = (abs(cut_off) - total.deviation).clip(0)
    unknown = abs(cut_off) > settings.lopsided * max(total.deviation, 1)
    return np.where(unknown, np.inf, variance + bias**2) * fit.limits[1] ** 2
