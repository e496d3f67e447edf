"""The statistics of one episode that calibration matches. No episode affects another's.

Each column gives one or more terms, such as its number or whether it is a certain class. A term's score is
its standardised value in a row. The statistics are sums of scores and of their products over an episode's
rows. Matching them matches the columns' means, their covariances between and within people, and
their changes. A `Basis` lists the terms. It is stored in model.json, so the order of `_blocks` is fixed.
"""

import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, model_validator

from privorl.data.episodes import Episodes
from privorl.data.rows import by_length, row_matrix

Matrix = tuple[tuple[float, ...], ...]
# The most terms, key terms and marginal terms that a stored basis may have.
MOST_TERMS, MOST_KEYS, MOST_MARGINALS = 40, 6, 400
LARGEST_SCORE = 6.0
# Memory is matched over the steps that lie between each two of these numbers back.
LAGS = (0, 1, 2, 3, 5, 10, 20, 40)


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
    # Whether statistics are of whole episodes. Otherwise each row has its own.
    episodic: bool
    # Terms whose products are matched. The first `moving` of them can change during an episode.
    terms: tuple[Term, ...] = Field(max_length=MOST_TERMS)
    moving: NonNegativeInt
    # The key terms, which are those of the reward or an action, by their places in `terms`.
    keys: tuple[NonNegativeInt, ...] = Field(max_length=MOST_KEYS)
    # Terms whose means alone are matched: over rows, and over `episode_values`.
    marginals: tuple[Term, ...] = Field(max_length=MOST_MARGINALS)
    totals: tuple[Term, ...] = Field(max_length=MOST_MARGINALS)
    # They whiten an episode's mean scores, and its rows' deviations from those.
    between: Matrix
    within: Matrix
    # For long episodes, each key term's usual share of steps that repeat the one before. With these, people's
    # habits and memory are matched too.
    repeats: tuple[float, ...] = ()

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if any(key >= len(self.terms) for key in self.keys):
            raise ValueError("a key is no term")
        if len(self.repeats) not in (0, len(self.keys)):
            raise ValueError("the repeats do not fit the keys")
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
    """Statistics of one kind."""

    # (episode, statistic), summed over the steps.
    sums: np.ndarray
    # For each statistic or for all: its `priorities`, and its `is_key`.
    priority: np.ndarray | int
    key: np.ndarray | int


def episode_values(data: Episodes) -> np.ndarray:
    """Each episode's length, whether it terminated, and its return."""
    return np.column_stack([data.lengths, data.terminated, data.returns])


def scores(terms: tuple[Term, ...], rows: np.ndarray) -> np.ndarray:
    """(row, term). A missing number scores 0."""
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
    result = np.empty((len(data), len(is_key(basis))), np.float32)
    for own in by_length(data):
        chosen = np.searchsorted(data.offsets, own[:, 0])
        blocks = [block.sums for block in _blocks(basis, z[own], marginals[own])]
        result[chosen] = np.hstack([*blocks, totals[chosen]])
    return result


def priorities(basis: Basis) -> np.ndarray:
    """From 0 to 2, how precisely each statistic is measured. Means and key terms matter most to analysts."""
    return _described(basis)[0]


def is_key(basis: Basis) -> np.ndarray:
    """Which statistics are of an action, the reward or an episode's totals."""
    return _described(basis)[1] > 0


def _described(basis: Basis) -> np.ndarray:
    """The priorities and the key flags, as two rows. They are read off the blocks of one blank step."""
    z, marginals = (np.zeros((1, 1, len(terms)), np.float32) for terms in (basis.terms, basis.marginals))
    blocks = [*_blocks(basis, z, marginals), _Block(np.zeros((1, len(basis.totals))), priority=1, key=1)]
    return np.hstack([np.broadcast_arrays(sums[0], priority, key)[1:] for sums, priority, key in blocks])


def _blocks(basis: Basis, z: np.ndarray, marginals: np.ndarray) -> Iterator[_Block]:
    """From the scores (episode, step, term) of equally long episodes."""
    count, length, size = z.shape
    keys = list(basis.keys)
    key = np.isin(np.arange(size), keys).astype(np.int64)

    def products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (a.mT @ b).reshape(count, -1)

    def covariances(x: np.ndarray, white: Matrix) -> _Block:
        width = len(white)
        whitened = x @ np.array(white, np.float32).reshape(width, width)
        i, j = np.triu_indices(width)
        return _Block(products(whitened, whitened)[:, i * width + j], key[i] + key[j], key[i] | key[j])

    # Means, and then covariances between episodes.
    means = z.mean(1, keepdims=True)
    yield _Block(z.sum(1), 1 + key, key)
    yield _Block(marginals.sum(1), priority=1, key=0)
    yield covariances(means * length**0.5, basis.between)

    # Action × outcome × each term, since an action's effect may differ by subgroup or with time.
    # The outcome is the last column that has a key term, which is the reward if there is one.
    outcomes = [n for n in keys if basis.terms[n].column == max(basis.terms[k].column for k in keys)]
    if actions := [n for n in keys if n not in outcomes]:
        yield _Block(products(z[..., actions] * z[..., outcomes[:1]], z), priority=0, key=1)
    if not basis.episodic:
        return

    # Covariances within episodes, and then the first step.
    moving = slice(basis.moving)
    yield covariances((z - means)[..., moving], basis.within)
    yield _Block(z[:, 0, moving], key[moving], key[moving])

    # The changes from step to step, their squares, and how often there is none.
    change = np.diff(z[..., moving], axis=1)
    for each in (change, np.square(change), change == 0):
        yield _Block(each.sum(1, dtype=np.float32), key[moving], key[moving])
    # How an action or a reward bears on each next change.
    yield _Block(products(z[:, :-1, keys], change), np.tile(key[moving], len(keys)), key=0)
    if not basis.repeats:
        return

    # How far the episode's habit of repeating is from the usual.
    own = z[..., keys]
    excess = ((own[:, 1:] == own[:, :-1]) - np.array(basis.repeats, np.float32)).sum(1)
    yield _Block(np.square(excess) / length, priority=2, key=1)
    # How each key term follows its own past, the past outcomes, and their products.
    outcome = z[..., outcomes[:1]]
    for earlier in (own, outcome, own * outcome):
        before = earlier.cumsum(1) - earlier
        beyond = [(own[:, lag:] * before[:, : max(length - lag, 0)]).sum(1) for lag in LAGS]
        for near, far in itertools.pairwise(beyond):
            yield _Block(near - far, priority=2, key=1)
