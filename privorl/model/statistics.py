"""The statistics of one episode that calibration matches. No episode affects another's."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, model_validator

from privorl.data.episodes import Episodes
from privorl.data.rows import by_length, row_matrix

Matrix = tuple[tuple[float, ...], ...]
# Products grow with the square of the terms, so those of the least use have their means matched alone.
MOST_TERMS, MOST_KEYS, MOST_MARGINALS = 40, 6, 400
LARGEST_SCORE = 6.0
# Analysts and agents ask most of actions and rewards, so products with those are measured more precisely.
EMPHASIS = 2.0


class Term(BaseModel, frozen=True, extra="forbid"):
    """A standard score: of a column of `row_matrix`, or of whether that is, or is above, `value`."""

    column: NonNegativeInt
    kind: Literal["number", "missing", "is", "above"]
    value: float = 0.0
    mean: float = 0.0
    deviation: PositiveFloat = 1.0

    def raw(self, rows: np.ndarray) -> np.ndarray:
        x = rows[:, self.column]
        if self.kind in ("number", "missing"):
            return x if self.kind == "number" else np.isnan(x)
        return x == self.value if self.kind == "is" else x > self.value


class Basis(BaseModel, frozen=True, extra="forbid"):
    episodic: bool
    # Terms whose products are matched. Those that change come first, and of those the reward and actions.
    terms: tuple[Term, ...] = Field(max_length=MOST_TERMS)
    moving: NonNegativeInt
    # Which of `terms` are of the reward or an action.
    keys: tuple[NonNegativeInt, ...] = Field(max_length=MOST_KEYS)
    # Terms whose means alone are matched, over rows and over `episode_values`.
    marginals: tuple[Term, ...] = Field(max_length=MOST_MARGINALS)
    totals: tuple[Term, ...] = Field(max_length=MOST_MARGINALS)
    # They whiten an episode's means, and its rows' deviations from those.
    between: Matrix
    within: Matrix

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if any(key >= len(self.terms) for key in self.keys):
            raise ValueError("a key is no term")
        shapes = np.shape(self.between)[::-1], np.shape(self.within)[::-1]
        for shape, size in zip(shapes, (len(self.terms), self.moving), strict=True):
            if shape != ((size, size) if size else (0,)) or size > len(self.terms):
                raise ValueError("a whitening does not fit the terms")
        return self

    def check(self, columns: int, episodic: bool) -> None:
        """A basis may come from anywhere, with a release."""
        ranges = ((self.terms, columns), (self.marginals, columns), (self.totals, 3))
        if episodic != self.episodic or any(term.column >= most for terms, most in ranges for term in terms):
            raise ValueError("the calibration does not fit the columns")


class _Block(NamedTuple):
    # (episode, statistic), over the steps.
    sums: np.ndarray
    emphasis: np.ndarray | float
    key: np.ndarray | int


def episode_values(data: Episodes) -> np.ndarray:
    return np.column_stack([data.lengths, data.terminated, data.returns])


def scores(terms: tuple[Term, ...], rows: np.ndarray) -> np.ndarray:
    """A missing number scores 0."""
    result = np.empty((len(terms), len(rows)), np.float32)
    for n, term in enumerate(terms):
        result[n] = ((term.raw(rows) - term.mean) / term.deviation).clip(-LARGEST_SCORE, LARGEST_SCORE)
    return np.nan_to_num(result.T, copy=False)


def statistics(basis: Basis, data: Episodes) -> np.ndarray:
    """A vector for each episode, or for each row where the basis is not of episodes."""
    rows = row_matrix(data, basis.episodic)
    z, marginals = scores(basis.terms, rows), scores(basis.marginals, rows)
    if not basis.episodic:
        return np.hstack([block.sums for block in _blocks(basis, z[:, None], marginals[:, None])])
    totals = scores(basis.totals, episode_values(data))
    result = np.empty((len(data), len(emphasis(basis))), np.float32)
    for own in by_length(data):
        chosen = np.searchsorted(data.offsets, own[:, 0])
        blocks = [block.sums for block in _blocks(basis, z[own], marginals[own])]
        result[chosen] = np.hstack([*blocks, totals[chosen]])
    return result


def emphasis(basis: Basis) -> np.ndarray:
    """How precisely each statistic is measured."""
    return _described(basis)[0]


def is_key(basis: Basis) -> np.ndarray:
    """Which statistics are of an action, the reward or an episode's totals."""
    return _described(basis)[1] > 0


def _described(basis: Basis) -> np.ndarray:
    blank = (np.zeros((1, 1, len(terms)), np.float32) for terms in (basis.terms, basis.marginals))
    blocks = [*_blocks(basis, *blank), _Block(np.zeros((1, len(basis.totals))), EMPHASIS, 1)]
    return np.hstack([np.broadcast_arrays(sums[0], weight, key)[1:] for sums, weight, key in blocks])


def _blocks(basis: Basis, z: np.ndarray, marginals: np.ndarray) -> Iterator[_Block]:
    """From scores (episode, step, term)."""
    count, length, size = z.shape
    keys = list(basis.keys)
    key = np.isin(np.arange(size), keys)
    weight = EMPHASIS**key

    def products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (a.mT @ b).reshape(count, -1)

    def gram(x: np.ndarray, white: Matrix) -> _Block:
        width = len(white)
        x, (i, j) = x @ np.array(white, np.float32).reshape(width, width), np.triu_indices(width)
        return _Block(products(x, x)[:, i * width + j], weight[i] * weight[j], key[i] | key[j])

    means = z.mean(1, keepdims=True)
    yield _Block(z.sum(1), EMPHASIS * weight, key)
    yield _Block(marginals.sum(1), EMPHASIS, 0)
    yield gram(means * length**0.5, basis.between)
    # An effect may differ by subgroup or with time, and a regression leaves out rows with a missing action.
    outcomes = [n for n in keys if basis.terms[n].column == max(basis.terms[k].column for k in keys)]
    if actions := [n for n in keys if n not in outcomes]:
        yield _Block(products(z[..., actions] * z[..., outcomes[:1]], z), 1, 1)
    if not basis.episodic:
        return
    moving = slice(basis.moving)
    yield gram((z - means)[..., moving], basis.within)
    yield _Block(z[:, 0, moving], weight[moving], key[moving])
    change = np.diff(z[..., moving], axis=1)
    for lagged in (change, np.square(change), change == 0):
        yield _Block(lagged.sum(1, dtype=np.float32), weight[moving], key[moving])
    yield _Block(products(z[:, :-1, keys], change), np.tile(weight[moving], len(keys)), 0)
