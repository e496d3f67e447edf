"""Suggests linear identities among a table's numbers and its time, from their noisy second moments."""

import math
from collections.abc import Iterator

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.rows import row_matrix
from privorl.method.conjectures import Bound, Number, number_columns, weighted_sum
from privorl.method.moments import Mean, power, spectrum
from privorl.method.pool import Pool
from privorl.privacy.sums import Products

ROUNDS, MOST_INPUTS = 3, 5
# A sum is worth a vote if it is left with less than this share of a column's variance.
NARROW = 0.06
# Only complete rows are read, so a column with more gaps than this is left out.
MOST_MISSING = 0.3


def identities(pool: Pool, pilot: Episodes, episodic: bool) -> list[Bound]:
    numbers = [x for x in number_columns(pilot, episodic) if np.isnan(x.values).mean() < MOST_MISSING]
    if len(numbers) < 2:
        return []
    centres, sizes = np.array([(np.nanmean(x.values), np.nanstd(x.values)) for x in numbers]).T

    def factors(chunk: Episodes, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        z = (row_matrix(chunk, episodic)[:, [x.column for x in numbers]] - centres) / sizes
        rows = np.flatnonzero(np.isfinite(z).all(1))
        x = np.hstack([np.ones((len(rows), 1)), z[rows]]) @ white
        # An identity holds under any weights, so each row is given the same norm (Tyler 1987).
        x /= np.linalg.norm(x, axis=1, keepdims=True).clip(1e-30)
        return rows, x, x / np.bincount(owners[rows])[owners[rows], None]

    white, count = np.eye(1 + len(numbers)), pool.curator.count
    for left in range(ROUNDS, 0, -1):
        noisy = pool.sum(Products(factors, 0.7), pool.left / left)
        values, directions, doubt = spectrum(Mean(noisy.sums[0] / count, noisy.deviation / count, 0.7))
        white = white @ power(values.clip(max(doubt / 4, 1e-4 * values.max(), 1e-12)), directions, -0.5)
    moments = np.linalg.pinv(white).T @ np.linalg.pinv(white)
    means = moments[0, 1:] / moments[0, 0]
    covariance = (moments[1:, 1:] / moments[0, 0] - np.outer(means, means)) * np.outer(sizes, sizes)
    bounds = []
    for weights in dict.fromkeys(_narrow_sums(covariance)):
        terms = [(weight, number) for weight, number in zip(weights, numbers, strict=True) if weight]
        spread = math.sqrt(max(np.array(weights) @ covariance @ weights, 1e-24))
        bounds += _ladder(terms, float((centres + means * sizes) @ weights), spread)
    return bounds


def _narrow_sums(covariance: np.ndarray) -> Iterator[tuple[float, ...]]:
    """Each column is regressed on a few others by forward selection. Whole coefficients are preferred."""
    size = len(covariance)

    def fit(target: int, inputs: list[int]) -> np.ndarray:
        weights = np.eye(size)[target]
        weights[inputs] = -np.linalg.lstsq(covariance[np.ix_(inputs, inputs)], covariance[inputs, target])[0]
        return weights

    def variance(weights: np.ndarray) -> float:
        return weights @ covariance @ weights

    for target in range(size):
        inputs: list[int] = []
        for _ in range(min(MOST_INPUTS, size - 1)):
            others = [[*inputs, n] for n in range(size) if n not in (target, *inputs)]
            inputs = min(others, key=lambda chosen: variance(fit(target, chosen)))
            exact = fit(target, inputs)
            if variance(exact) < NARROW * covariance[target, target]:
                close = variance(np.rint(exact)) < 2 * variance(exact) + 1e-3 * covariance[target, target]
                weights = np.rint(exact) if close else np.array([float(f"{x:.3g}") for x in exact])
                yield tuple(weights * np.sign(weights[weights != 0][0]) + 0.0)
                if close:
                    break


def _ladder(terms: list[tuple[float, Number]], centre: float, spread: float) -> list[Bound]:
    """Limits at growing distances, so that the vote can settle on the nearest that holds."""
    if all(number.whole and weight % 1 == 0 for weight, number in terms):
        limits = round(centre) + np.unique(np.rint(max(spread / 2, 1) * np.arange(-4, 5)))
    else:
        digit = 10.0 ** math.floor(math.log10(spread))
        # Parts that were rounded miss their total by a little.
        near_zero = digit * np.array([0, -1, 1, -0.1, 0.1, -0.01, 0.01])[: 7 * (abs(centre) < 2 * spread)]
        limits = np.r_[near_zero, digit * np.rint((centre + spread * np.array([-6, -3, 3, 6])) / digit)]
    sides = (
        (side, limit) for limit in limits for side in (1, -1) if side * (limit - centre) > -2 * spread - 1e-9
    )
    return [Bound(weighted_sum(terms), side, float(limit) + 0.0) for side, limit in sides]
