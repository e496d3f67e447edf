"""Which terms a regression has. How terms relate to each other is read from synthetic inputs, at no cost."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag
from scipy.stats import chi2

from privorl.method.moments import power
from privorl.method.world.linear import Basis, Linear

RIDGE = 1e-4
RIDGES = np.geomspace(1e-7, 1e-2, 31)
# A term with less deviation than this beyond the others adds nothing.
LEAST_NEW = 0.02
# Choosing stops at a term that explains less than this share of what the best one does.
LEAST_GAIN = 0.04
# A term of one, two or three factors counts this much for what it explains. Simple terms extrapolate better.
PREFERENCE = np.array([1.0, 1.0, 0.9, 0.2])


@dataclass(frozen=True)
class Candidates:
    """Terms, less what the present ones explain of them, and standardised."""

    basis: Basis
    terms: np.ndarray
    mixing: np.ndarray
    spread: np.ndarray
    correlations: np.ndarray

    def expand(self, inputs: np.ndarray, present: np.ndarray) -> np.ndarray:
        fresh = self.basis.expand(inputs, self.terms).T
        fresh -= self.mixing.T @ present.T
        fresh /= self.spread[:, None]
        return fresh.clip(-6, 6, out=fresh).T

    def best(self, scores: np.ndarray, count: int) -> np.ndarray:
        """Orthogonal matching pursuit on correlations (term, output), in deviations of their noise."""
        gram, outputs = self.correlations, scores.shape[1]
        # The bar is what noise reaches among the terms up to each, so a simple term needs less evidence.
        chance = 0.1 / (8.0 + np.arange(len(scores)))
        bar_each, bar_all = chi2.isf(chance / outputs, 1), chi2.isf(chance, outputs)
        preference = PREFERENCE[(self.terms > 0).sum(1)]
        preference = preference * np.where(self.terms.max(1) > len(self.basis.numeric), 0.7, 1)
        chosen: list[int] = []
        least = 0.0
        while len(chosen) < count:
            mixing = np.linalg.solve(gram[np.ix_(chosen, chosen)] + 1e-6 * np.eye(len(chosen)), gram[chosen])
            left = 1 - (mixing * gram[chosen]).sum(0)
            rest = np.square(scores - mixing.T @ scores[chosen])
            evident = np.maximum(rest.max(1) / bar_each, rest.sum(1) / bar_all) > 1 + np.square(mixing).sum(0)
            gain = np.where(evident & (left > 0.05), preference * rest.sum(1) / left.clip(0.4), 0)
            if gain.max() <= least:
                break
            least = max(least, LEAST_GAIN * gain.max())
            chosen.append(int(gain.argmax()))
        return self.terms[chosen]


class Terms:
    """A linear model in the making. `white` whitens its terms under row weights whose mean is `level`."""

    def __init__(self, basis: Basis, reference: np.ndarray, outputs: int) -> None:
        self.basis, self.reference = basis, reference
        self.factors, self.weights = basis.linear(0), np.zeros((1, outputs))
        self.white, self.level = np.eye(1), 1.0

    def __len__(self) -> int:
        return len(self.factors)

    @property
    def model(self) -> Linear:
        return Linear(self.basis, self.factors, self.weights)

    def expand(self, inputs: np.ndarray) -> np.ndarray:
        return self.basis.expand(inputs, self.factors)

    def weigh(self, level: float) -> None:
        self.white, self.level = self.white * (self.level / level) ** 0.5, level

    def candidates(self, seed: int) -> Candidates:
        terms = self.basis.candidates(np.random.default_rng(seed))
        return self._beyond(terms[self._beyond(terms).spread > LEAST_NEW])

    def add(self, terms: np.ndarray) -> None:
        new = self._beyond(terms)
        values, directions = np.linalg.eigh(new.correlations)
        own = (
            power(values.clip(0) + 0.05, directions, -0.5)
            / new.spread.clip(LEAST_NEW)[:, None]
            / self.level**0.5
        )
        self.white = block_diag(self.white, own)
        self.white[: len(self), len(self) :] = -new.mixing @ own
        self.factors = np.vstack([self.factors, terms])
        self.weights = np.vstack([self.weights, np.zeros((len(terms), self.weights.shape[1]))])

    def prune(self, scales: np.ndarray, least: float) -> None:
        """Drops terms while that adds less than `least` to the squared error (Hassibi and Stork 1993)."""
        inverse = self.white @ self.white.T
        while len(self) > 1:
            costs = np.square(self.weights / scales).sum(1) / inverse.diagonal()
            if costs[term := 1 + int(costs[1:].argmin())] >= least:
                break
            shift, kept = inverse[term] / inverse[term, term], np.arange(len(self)) != term
            self.weights = (self.weights - np.outer(shift, self.weights[term]))[kept]
            inverse = (inverse - np.outer(shift, inverse[term]))[np.ix_(kept, kept)]
            self.factors = self.factors[kept]
        self.white = _floored_power(inverse, 0.5)

    def shrunk(self, limits: np.ndarray) -> np.ndarray:
        """The weights under the largest ridge that moves each output by at most its limit."""
        gram, weights = _floored_power(self.white @ self.white.T, -1), self.weights
        for ridge in RIDGES:
            trial = np.linalg.solve(gram + ridge * np.diag(np.arange(len(self)) > 0), gram @ self.weights)
            moved = trial - self.weights
            weights = np.where((moved * (gram @ moved)).sum(0) <= limits**2, trial, weights)
        return weights

    def _beyond(self, terms: np.ndarray) -> Candidates:
        present, others, count = (
            self.expand(self.reference),
            self.basis.expand(self.reference, terms),
            len(self.reference),
        )
        gram = present.T @ present / count + RIDGE * np.eye(len(self))
        mixing = np.linalg.solve(gram, present.T @ others / count)
        rest = others - present @ mixing
        spread = np.sqrt(np.square(rest).mean(0) + 1e-12)
        return Candidates(self.basis, terms, mixing, spread, rest.T @ rest / count / np.outer(spread, spread))


def _floored_power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    """Of a symmetric matrix that noise or rounding may have made singular."""
    values, directions = np.linalg.eigh(matrix)
    return power(values.clip(1e-12 * values.max()), directions, exponent)
