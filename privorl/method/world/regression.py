"""Regression from noisy sums: choose terms, whiten them, and take Newton steps.

On whitened terms a gradient step is a Newton step. Its noise follows the residuals, so dynamics that are
nearly deterministic come out nearly exact.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import expit, log_ndtr, logit

from privorl.data.episodes import Episodes
from privorl.method.moments import Mean, Means, power, shrunk, spectrum
from privorl.method.significance import beyond_noise, threshold
from privorl.method.world.linear import Basis, Categorical, Linear, Lookup, Normal
from privorl.method.world.local import LocalFit, TablePlan, likely_pairs
from privorl.method.world.terms import RIDGE, Terms

# From a chunk and rows, the inputs and the targets. An unknown target is NaN.
Examples = Callable[[Episodes, np.ndarray], tuple[np.ndarray, np.ndarray]]
# A step of a fit, which takes a share of the budget, and its cost beside the other steps.
Move = tuple[Callable[[float], None], float]
# Of the grids on which a table is refined, one after another.
FINENESS = (0.25, 0.4, 0.6, 1.0, 1.0)
# With less signal than this, the terms need all of it.
TABLE_SIGNAL = 200
FEWEST_TERMS, MOST_TERMS = 12, 64
# A normal residual's mean size, in deviations.
MEAN_SIZE = 0.8
NEVER = -30.0
CLASS_ROUNDS = 3
# A row counts in full up to this many times the mean leverage. Beyond this signal, that grows with it.
LEVERAGE, AMPLE_SIGNAL = 4.0, 2000


@dataclass
class Regression(ABC):
    means: Means
    examples: Examples
    basis: Basis
    # Synthetic inputs, and groups of the places of those that are likely to matter, the likeliest first.
    reference: np.ndarray
    likely: Sequence[Sequence[int]]
    outputs: int
    table_plan: TablePlan

    def __post_init__(self) -> None:
        # The noise in a whitened Gram matrix's eigenvalues grows as the number of terms to the power 3/2.
        self.most = int(np.clip(0.3 * self.means.pool.signal ** (2 / 3), FEWEST_TERMS, MOST_TERMS))
        self.terms = Terms(self.basis, self.reference, self.outputs)
        # What divides each output's residuals, and the noise of the last step in those units.
        self.scales, self.noise = np.ones(self.outputs), 0.0
        plan = self.table_plan
        self.local = LocalFit(
            Means(self.means.pool, plan.rows),
            self._local_residuals,
            self.outputs,
            plan.rows_read,
            isinstance(self, ClassRegression),
        )
        # What divides each output's residuals in the table.
        self.table_scales = np.ones(self.outputs)

    @property
    def table(self) -> Lookup | None:
        found = self.local.table
        return found and replace(found, values=found.values * self.table_scales)

    def _local_residuals(self, chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs, _, residuals = self._look(chunk, rows)
        return inputs, residuals / self.table_scales

    def _predicted(self, inputs: np.ndarray, features: np.ndarray) -> np.ndarray:
        return features @ self.terms.weights + (table(inputs) if (table := self.table) else 0)

    @abstractmethod
    def residuals(self, predicted: np.ndarray, targets: np.ndarray) -> np.ndarray: ...

    def _add_likely(self, limit: int) -> bool:
        """Adds the groups that stay below so many terms, and says whether there were any."""
        places: list[int] = []
        for group in self.likely:
            places += group if len(places) + len(group) < limit else []
        if places:
            self.terms.add(self.basis.linear(len(self.basis.numeric))[1:][places])
        return bool(places)

    def _look(self, chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        inputs, targets = self.examples(chunk, rows)
        features = self.terms.expand(inputs)
        return inputs, features, np.nan_to_num(self.residuals(self._predicted(inputs, features), targets))

    def _run(self, moves: Sequence[Move], fraction: float = 1.0) -> None:
        """Spends this fraction of the pool on the moves by their costs. What one leaves goes to the rest."""
        pool = self.means.pool
        reserve = (1 - fraction) * pool.left
        self.choices_left = sum(move == self.choose for move, _ in moves)
        for number, (move, cost) in enumerate(moves):
            move((pool.left - reserve) * cost / sum(later for _, later in moves[number:]))

    def _table_moves(self, cost: float) -> list[Move]:
        """Beside other moves of this cost."""
        if self.means.pool.signal < TABLE_SIGNAL:
            return []
        each = cost * self.table_plan.share / (1 - self.table_plan.share) / (2 + len(FINENESS))
        refining: list[Move] = [
            (partial(self.local.refine, fineness=fineness), each) for fineness in FINENESS
        ]
        if len(self.table_plan.states) > 1:
            aligning = partial(self.local.align, states=self.table_plan.states), each / 5
            refining = [*refining[:2], aligning, refining[2], aligning, refining[3], aligning, refining[4]]
        return [(self._select_table, 2 * each), *refining] if each else []

    def _select_table(self, share: float) -> None:
        self.local.select(share, likely_pairs(self.terms.model, self.reference, self.table_plan.states))

    def choose(self, share: float) -> None:
        """Drops terms that do little, and adds those that the residuals follow."""
        self.terms.prune(self.scales, self.outputs * 1.5 * self.noise**2)
        room = -(-2 * (self.most - len(self.terms)) // (1 + self.choices_left))
        self.choices_left -= 1
        candidates = self.terms.candidates(seed=self.choices_left)
        if room < 1 or not len(candidates.terms):
            return

        def vectors(chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            inputs, features, residuals = self._look(chunk, rows)
            return candidates.expand(inputs, features), residuals / self.scales

        size = len(candidates.terms) * self.outputs
        found = self.means(vectors, share, size, size**0.5 / 2)
        self.terms.add(candidates.best(found.value / found.noise, room))

    def _whitening(self, gram: Mean) -> np.ndarray:
        white = self.terms.white
        values, directions, doubt = spectrum(gram, RIDGE * self.terms.level * white.T @ white)
        return power(shrunk(values, doubt), directions, -0.5)


@dataclass
class NumberRegression(Regression):
    # A target at one of these limits is known only to lie at or beyond it (Tobin 1958).
    low: np.ndarray | float = -np.inf
    high: np.ndarray | float = np.inf
    # Fits the usual case in the end, and lets rare jumps such as collisions go.
    robust: bool = False

    def fit(self) -> Normal:
        self.sizes = np.ones(self.outputs)
        self.leverage = LEVERAGE * max(1.0, self.means.pool.signal / AMPLE_SIGNAL)
        whiten, step, choose = (self.whiten, 0.8), (self.step, 1.0), (self.choose, 1.3)
        moves: list[Move] = [whiten, step] if self._add_likely(self.most) else [(self.step, 0.3)]
        moves += [choose, whiten, whiten, step, step]
        # The terms and the table take turns, so that each can give up what the other explains better.
        table, later = self._table_moves(12), [choose, whiten, step, step]
        moves += [*table[:-1], *later, *table[-1:]]
        if self.robust:
            moves += [choose, whiten, step, (self.huber_step, 1.0), (self.huber_step, 0.7)]
        else:
            self.most = int(1.5 * self.most)
        self._run(moves, 0.9 if self.robust else 0.8)
        return self._spread()

    def _select_table(self, share: float) -> None:
        self.table_scales = self.sizes
        super()._select_table(share)

    def residuals(self, predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self._censored(predicted, targets)[0]

    def _censored(self, predicted: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residual's expected value and size."""
        residuals = targets - predicted
        side = (targets >= self.high) * 1.0 - (targets <= self.low)
        if not side.any():
            return residuals, np.abs(residuals)
        deviation = self.sizes / MEAN_SIZE
        z = (side * np.nan_to_num(residuals) / deviation).clip(-30, 1e3)
        mills = np.exp(-(z**2) / 2 - log_ndtr(-z)) / (2 * np.pi) ** 0.5
        size = np.where(side, deviation * np.maximum(mills, MEAN_SIZE), np.abs(residuals))
        return np.where(side, side * deviation * mills, residuals), size

    def _sizes(self, chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The terms, and the residuals' sizes over their last known mean, with 1 for an unknown one."""
        inputs, targets = self.examples(chunk, rows)
        features = self.terms.expand(inputs)
        return features, np.nan_to_num(
            self._censored(self._predicted(inputs, features), targets)[1] / self.sizes, nan=1
        )

    def _bounded(self, white: np.ndarray) -> np.ndarray:
        """Whitened terms, weighed down in rows of high leverage (Mallows 1975).

        Clipping hides the few units with such rows from the Gram matrix, and steps would diverge in them.
        """
        most = self.leverage * len(self.terms)
        return white * (most / np.square(white).sum(1, keepdims=True).clip(most)) if self.robust else white

    def whiten(self, share: float) -> None:
        def vectors(chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            white = self.terms.expand(self.examples(chunk, rows)[0]) @ self.terms.white
            return self._bounded(white), white

        gram = self.means(vectors, share, len(self.terms) ** 2, len(self.terms) / 2)
        # Clipping makes the Gram matrix too small, and a step that is too long would diverge.
        self.terms.white = 0.92 * self.terms.white @ self._whitening(gram)

    def step(self, share: float, limit: float = np.inf) -> None:
        def vectors(chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            _, features, residuals = self._look(chunk, rows)
            return self._bounded(features @ self.terms.white), residuals.clip(
                -limit * self.sizes, limit * self.sizes
            ) / self.scales

        size = self.terms.weights.size
        slope = self.means(vectors, 0.87 * share, size, size**0.5 / 2)
        self.terms.weights = (
            self.terms.weights + self.terms.white @ beyond_noise(slope.value, slope.noise) * self.scales
        )
        self.noise = slope.noise

        # With many units, a wide clip costs nothing and takes in the rare large residuals.
        clip = self.outputs**0.5 * np.clip(self.means.pool.signal_at(0.13 * share) / 30, 1.7, 30)
        found = self.means.clipped(
            lambda *at: (np.ones((len(at[1]), 1)), self._sizes(*at)[1]), 0.13 * share, clip
        )
        self.sizes = (self.sizes * found.value[0].clip(2 * found.noise + 0.02)).clip(1e-4)
        # An output that is nearly exact gets some of the attention of a noisy one, but not as much.
        self.scales = self.sizes.clip(0.2 * self.sizes.max())

    def huber_step(self, share: float) -> None:
        self.step(share, 1.5)

    def _spread(self) -> Normal:
        def log_sizes(chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            features, sizes = self._sizes(chunk, rows)
            # The mean log of a normal residual's size is this far below the log of its mean size.
            return features @ self.terms.white, np.log(sizes.clip(0.02, 20)) + 0.38

        pool, size = self.means.pool, self.terms.weights.size
        slope = self.means(log_sizes, 0.6 * pool.left, size, size**0.5 / 2)
        weights, centre = (
            self.terms.white @ beyond_noise(slope.value, slope.noise),
            np.log(self.sizes / MEAN_SIZE),
        )
        weights[0] += centre
        mean, spread = (
            replace(self.terms.model, table=self.table),
            Linear(self.basis, self.terms.factors, weights),
        )
        plain = Normal(mean, spread, (centre - 3, centre + 1.5), np.eye(self.outputs))

        def standardised(chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            inputs, targets = self.examples(chunk, rows)
            residuals, sizes = self._censored(mean(inputs), targets)
            scores = np.nan_to_num(np.copysign(sizes, residuals) / plain.deviation(inputs)).clip(-3, 3)
            return scores, scores

        values, directions, doubt = spectrum(
            self.means(standardised, pool.left, self.outputs**2, self.outputs)
        )
        return Normal(mean, spread, plain.limits, power(shrunk(values, doubt).clip(max=4), directions, 0.5))


@dataclass
class ClassRegression(Regression):
    """Logistic regression by the bounded Newton steps of Gentle AdaBoost (Friedman et al. 2000)."""

    def fit(self, sizes: list[int]) -> Categorical:
        """Leaves most of the pool if no class is ever in doubt."""

        def targets(chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return np.ones((len(rows), 1)), np.nan_to_num(self.examples(chunk, rows)[1])

        found = self.means(targets, 0.06 * self.means.pool.left, self.outputs, 1 / 32)
        if self.outputs == len(sizes) and not (found.value > threshold(found.noise, self.outputs)).any():
            self.terms.weights += NEVER
            return Categorical(self.terms.model, sizes)
        shares = found.value.clip(found.noise, None).clip(1e-9, 0.95)
        self.terms.weights = logit(shares)
        self.terms.weigh(float(np.mean(2 * shares * (1 - shares))))
        # A change in a logit counts where the class is in doubt.
        self.scales *= self.terms.level**0.5
        step, choose = (self.step, 1.0), (self.choose, 1.0)
        sharpen = [(self.sharpen, 0.3)] * (self.outputs <= 3)
        self.most = max(8, self.most // 2)
        moves = [choose]
        if self._add_likely(2 * self.most):
            moves = [step]
        for _ in range(CLASS_ROUNDS):
            moves += [step, *sharpen, step, *sharpen, choose]
        moves += [step, *sharpen, step, *sharpen]
        self._run([*moves, *self._table_moves(sum(cost for _, cost in moves))])
        return Categorical(self.terms.model, sizes, self.table)

    def residuals(self, predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return targets - predicted

    def _predicted(self, inputs: np.ndarray, features: np.ndarray) -> np.ndarray:
        chances = expit(features @ self.terms.weights)
        return (chances + table(inputs)).clip(0, 1) if (table := self.table) else chances

    def _select_table(self, share: float) -> None:
        self.table_scales = np.full(self.outputs, self.terms.level**0.5)
        super()._select_table(share)

    def step(self, share: float) -> None:
        self.terms.white = self._newton(share, self.terms.white, self._whitening)

    def sharpen(self, share: float) -> None:
        """A step along the logits and the constant alone. With little noise, it finds a hard threshold."""
        directions = np.hstack([np.eye(len(self.terms), 1), self.terms.weights / 3]) / self.terms.level**0.5

        def whitening(gram: Mean) -> np.ndarray:
            values, vectors, doubt = spectrum(gram)
            return power(values.clip(0) + doubt / 2 + 1e-4 * values.max(initial=1e-9), vectors, -0.5)

        self._newton(share, directions, whitening)

    def _newton(
        self, share: float, directions: np.ndarray, whiten: Callable[[Mean], np.ndarray]
    ) -> np.ndarray:
        """Moves along these sums of terms, and returns them whitened.

        The Hessian and the gradient share one sum. Clipped alike, they give a weighted least-squares step.
        """
        count = directions.shape[1]
        gain = (count / self.outputs) ** 0.5 / self.terms.level**0.5

        def vectors(chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            _, features, residuals = self._look(chunk, rows)
            x = features @ directions
            # Twice the Hessian's weight at the optimum. It keeps in view the rare rows that are still wrong.
            weights = np.abs(residuals).mean(1, keepdims=True)
            return x, np.hstack([x * weights, gain * residuals])

        both = self.means(vectors, share, count * (count + self.outputs), count)
        whitening = whiten(Mean(both.value[:, :count], both.noise, both.clip))
        slope = beyond_noise(both.value[:, count:], both.noise) / gain
        self.terms.weights = self.terms.weights + 2 * directions @ whitening @ whitening @ slope
        return directions @ whitening
