"""Generalised linear models on products of simple functions of their inputs: the parts of a world model."""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import expit

from privorl.model.tables import Grid

# Inputs are about ±1 at the ends of their range. Further out a polynomial would explode, so it goes flat.
LARGEST_INPUT = 2.0
# The functions of one number, beside itself, that `Basis.expand` gives.
BENDS = 6
MOST_TERMS = 320


@dataclass(frozen=True)
class Basis:
    """Says which inputs are numbers, the others being indicators, and how many of the first ones interact."""

    numeric: np.ndarray
    interacting: int

    def expand(self, inputs: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """(row, term). A term multiplies three factors: 0 is the constant, then come inputs and bends."""
        x = np.ascontiguousarray(inputs.T).clip(-LARGEST_INPUT, LARGEST_INPUT)
        numbers, factors = np.flatnonzero(self.numeric), {}
        for factor in np.unique(terms[terms > 0]):
            bend, number = divmod(factor - 1 - len(x), max(len(numbers), 1))
            factors[factor] = x[factor - 1] if factor <= len(x) else _bend(x[numbers[number]], bend)
        result = np.ones((len(terms), len(inputs)))
        for column, term in zip(result, terms, strict=True):
            for factor in term[term > 0]:
                column *= factors[factor]
        return result.T

    def linear(self, count: int) -> np.ndarray:
        """The constant, and the first `count` inputs."""
        return np.arange(1 + count)[:, None] * np.array([1, 0, 0])

    def candidates(self, rng: np.random.Generator) -> np.ndarray:
        """Terms from the simplest on. Of a kind that is too numerous, a random choice."""
        inputs = range(1, 1 + len(self.numeric))
        bends = range(inputs.stop, inputs.stop + BENDS * int(self.numeric.sum()))

        def products(degree: int) -> list[tuple[int, ...]]:
            some = inputs[: self.interacting]
            if len(some) ** degree > 40_000:
                return [tuple(sorted(term)) for term in rng.choice(some, (MOST_TERMS, degree))]
            return list(itertools.combinations_with_replacement(some, degree))

        kinds: list[list[tuple[int, ...]]] = [
            [(i,) for i in inputs],
            products(2),
            [(b,) for b in bends],
            products(3),
        ]
        terms: list[tuple[int, ...]] = []
        for kind, share in zip(kinds, (1.0, 0.7, 0.7, 1.0), strict=True):
            room = int(share * (MOST_TERMS - len(terms)))
            terms += [kind[i] for i in np.sort(rng.permutation(len(kind))[:room])]
        return np.array([(*term, 0, 0)[:3] for term in terms], np.int64).reshape(-1, 3)


def _bend(x: np.ndarray, kind: int) -> np.ndarray:
    """A kink and a step in the middle, and for each end a ramp from halfway and one close to it."""
    if kind < 2:
        return np.abs(x) if kind == 0 else (12 * x).clip(-1, 1)
    sign, start = (1, -1)[kind % 2], (0.45, 0.8)[kind // 4]
    return ((sign * x - start) / (1 - start)).clip(0, 3)


@dataclass(frozen=True)
class Lookup:
    """A function on one or two axes, given by its values at the knots of a grid."""

    axes: np.ndarray  # (input, axis)
    grid: Grid
    values: np.ndarray  # (knot, output)

    def spread(self, inputs: np.ndarray) -> sparse.csr_array:
        return self.grid.spread(inputs @ self.axes)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return self.grid.read(self.values, inputs @ self.axes)


@dataclass(frozen=True)
class Linear:
    basis: Basis
    terms: np.ndarray
    weights: np.ndarray  # (term, output)
    table: Lookup | None = None

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return self.basis.expand(inputs, self.terms) @ self.weights + (
            self.table(inputs) if self.table else 0
        )


@dataclass(frozen=True)
class Normal:
    """Correlated numbers whose means and log deviations follow the inputs."""

    mean: Linear
    log_deviation: Linear
    # The limits of the log deviation, and a square root of the standardised residuals' covariance.
    limits: tuple[np.ndarray, np.ndarray]
    root: np.ndarray

    def deviation(self, inputs: np.ndarray) -> np.ndarray:
        return np.exp(self.log_deviation(inputs).clip(*self.limits))

    def draw(self, inputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal((len(inputs), len(self.root))) @ self.root
        return self.mean(inputs) + noise * self.deviation(inputs)


@dataclass(frozen=True)
class Categorical:
    """Variables that are independent given the inputs, with a logit for each class against the rest."""

    logits: Linear
    sizes: list[int]
    # Added to the chances, and not to the logits, so that one step can reveal a class that they rule out.
    table: Lookup | None = None

    def chances(self, inputs: np.ndarray) -> np.ndarray:
        return (expit(self.logits(inputs)) + (self.table(inputs) if self.table else 0)).clip(0, 1)

    def draw(self, inputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        edges = np.cumsum([outputs(size) for size in self.sizes])[:-1]
        classes = []
        for size, chances in zip(self.sizes, np.split(self.chances(inputs), edges, 1), strict=True):
            chances = np.hstack([1 - chances, chances]) if size == 2 else chances
            classes.append(choose(chances, rng) if size > 1 else np.zeros(len(inputs), np.int64))
        return np.stack(classes, 1)


def outputs(size: int) -> int:
    """Of two classes, one says it all."""
    return size if size > 2 else size - 1


def indicators(classes: np.ndarray, sizes: list[int]) -> np.ndarray:
    """An indicator for each of the variables' `outputs`, and NaN where the class is unknown."""
    parts = [
        np.where(column[:, None] < 0, np.nan, column[:, None] == np.arange(size - outputs(size), size))
        for column, size in zip(classes.T, sizes, strict=True)
    ]
    return np.hstack([np.zeros((len(classes), 0)), *parts])


def choose(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    cumulative = (weights + 1e-12).cumsum(1)
    return (cumulative[:, :-1] <= rng.random((len(weights), 1)) * cumulative[:, -1:]).sum(1)
