"""PrivSyn (Zhang et al. 2021): chosen pairs' noisy marginals, which random records are moved to match."""

import itertools

import numpy as np
import torch
from scipy.optimize import brentq

from baselines.marginals import Bins
from privorl.privacy.accountant import gaussian_epsilon
from privorl.privacy.noise import SecureStream

BINS, ROUNDS = 20, 40
# The paper's shares of the budget: single columns, the choice of pairs, and the pairs.
SHARES = 0.1, 0.1, 0.8
# One record moves a pair's distance from independence by at most this (their lemma 4).
DEPENDENCE_SENSITIVITY = 4


def largest_mu(epsilon: float, delta: float) -> float:
    return (1 - 1e-6) * brentq(lambda mu: gaussian_epsilon(mu, delta) - epsilon, 1e-6, 100)


def synthesize(
    rows: np.ndarray, public: np.ndarray, epsilon: float, delta: float, rng: np.random.Generator
) -> np.ndarray:
    bins = [Bins(column, BINS) for column in public.T]
    codes = np.column_stack([b.encode(column) for b, column in zip(bins, rows.T, strict=True)])
    sizes, (singles_mu, choice_mu, pairs_mu) = (
        [len(b.edges) + 1 for b in bins],
        largest_mu(epsilon, delta) * np.sqrt(SHARES),
    )

    def table(i: int, j: int) -> np.ndarray:
        return np.bincount(codes[:, i] * sizes[j] + codes[:, j], minlength=sizes[i] * sizes[j]).reshape(
            sizes[i], -1
        )

    singles = [
        noised(np.bincount(x, minlength=n), len(sizes) ** 0.5 / singles_mu)
        for x, n in zip(codes.T, sizes, strict=True)
    ]
    count = max(1, round(np.mean([single.sum() for single in singles])))
    singles = [single.clip(1e-3) / single.clip(1e-3).sum() for single in singles]
    pairs = list(itertools.combinations(range(len(sizes)), 2))
    distances = [
        np.abs(t - np.outer(t.sum(1), t.sum(0)) / max(len(codes), 1)).sum()
        for t in itertools.starmap(table, pairs)
    ]
    dependence = noised(np.array(distances), DEPENDENCE_SENSITIVITY * len(pairs) ** 0.5 / choice_mu)
    cells = np.array([sizes[i] * sizes[j] for i, j in pairs])
    chosen = _choose(dependence, cells, pairs_mu)

    targets = {}
    for n, share in zip(chosen, _shares(cells[chosen]), strict=True):
        i, j = pairs[n]
        targets[i, j] = _consistent(noised(table(i, j), 1 / (pairs_mu * share**0.5)), singles[i], singles[j])
    records = np.column_stack([rng.choice(len(single), count, p=single) for single in singles])
    for number, pair in itertools.product(range(ROUNDS), targets):
        _update(records, pair, count * targets[pair], 0.84 ** (number // 2), rng)
    return np.column_stack([b.decode(x, rng) for b, x in zip(bins, records.T, strict=True)])


def noised(values: np.ndarray, deviation: float) -> np.ndarray:
    result = values.astype(np.float64)
    SecureStream().add_noise(torch.from_numpy(result).view(-1), deviation)
    return result


def _shares(cells: np.ndarray) -> np.ndarray:
    return cells ** (2 / 3) / (cells ** (2 / 3)).sum()


def _choose(dependence: np.ndarray, cells: np.ndarray, mu: float) -> list[int]:
    """Greedily, while the noise in the chosen pairs and the dependence in the others fall together."""

    def error(chosen: list[int]) -> float:
        noise = cells[chosen] * (2 / np.pi / _shares(cells[chosen])) ** 0.5 / mu
        return noise.sum() - dependence[chosen].sum()

    chosen: list[int] = []
    while larger := [[*chosen, n] for n in range(len(cells)) if n not in chosen]:
        if error(best := min(larger, key=error)) >= error(chosen):
            break
        chosen = best
    return chosen


def _consistent(noisy: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Shares that are positive and agree with the single columns."""
    excess = brentq(
        lambda level: (noisy - level).clip(0).sum() - max(noisy.sum(), 1),
        noisy.min() - 1 - abs(noisy.sum()),
        noisy.max(),
    )
    shares = (noisy - excess).clip(1e-6)
    for _ in range(30):
        shares *= (first / shares.sum(1))[:, None]
        shares *= second / shares.sum(0)
    return shares


def _update(
    records: np.ndarray, pair: tuple[int, int], target: np.ndarray, rate: float, rng: np.random.Generator
) -> None:
    """A cell that lacks records grows by at most `rate`, out of the cells with too many."""
    cells, wanted = records[:, pair[0]] * target.shape[1] + records[:, pair[1]], target.ravel()
    counts = np.bincount(cells, minlength=len(wanted))
    lack, spare = np.minimum(wanted - counts, rate * np.maximum(counts, 1)).clip(0), (counts - wanted).clip(0)
    if not lack.any() or not spare.any():
        return
    moved = np.flatnonzero(
        rng.random(len(cells)) < (spare / counts.clip(1) * min(1, lack.sum() / spare.sum()))[cells]
    )
    into = rng.choice(len(wanted), len(moved), p=lack / lack.sum())
    # Half become copies of a record that is there, which keeps its other columns together.
    copied = (rng.random(len(moved)) < 0.5) & (counts[into] > 0)
    order, starts = np.argsort(cells.astype(np.uint16), kind="stable"), counts.cumsum() - counts
    records[moved[copied]] = records[order[starts[into[copied]] + rng.integers(counts[into[copied]])]]
    records[moved[:, None], pair] = np.column_stack(np.divmod(into, target.shape[1]))
