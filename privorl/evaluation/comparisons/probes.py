"""Models fitted to real steps that catch what marginals and correlations cannot."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge
from sklearn.neighbors import NearestNeighbors

from privorl.data.episodes import Episodes
from privorl.data.rows import row_columns, row_matrix, subsample
from privorl.evaluation.features import MAX_FEATURE, Features, moments

FIT_ROWS = 20_000
TEST_ROWS = 5_000
# Wide data gets fewer rows, so that no probe takes more than seconds.
FIT_CELLS = 500_000
# With fewer rows than this, a probe says nothing.
MIN_ROWS = 10
SUPPORT_QUANTILE = 0.99
NOT_MEASURED = float("nan")


def halves(data: Episodes, seed: int = 0) -> tuple[Episodes, Episodes]:
    """Splits by person, or else by episode: steps of one unit on both sides would flatter every probe."""
    if len(data) == 1:
        first = data.steps // 2
        data = replace(
            data,
            lengths=np.array([first, data.steps - first]),
            terminated=np.append(False, data.terminated),
            has_final=np.append(True, data.has_final),
            people=None,
        )
    units = data.people if data.people is not None and data.people[-1] else np.arange(len(data))
    first_half = (np.random.default_rng(seed).permutation(units[-1] + 1) % 2 == 0)[units]
    return data.select(np.flatnonzero(first_half)), data.select(np.flatnonzero(~first_half))


def some(rows: np.ndarray, limit: int) -> np.ndarray:
    return rows[subsample(len(rows), limit)]


def moving_rows(data: Episodes) -> np.ndarray:
    """The steps with a true next observation. A terminal one is often a placeholder."""
    return np.flatnonzero(~data.at_ends(~data.has_final | data.terminated))


class Regression:
    """A linear fit, which extrapolates, and then trees for what it leaves."""

    def __init__(self, inputs: np.ndarray, targets: np.ndarray) -> None:
        self.scale = np.array([moments(column)[1] for column in targets.T])
        self.line = Ridge().fit(inputs.astype(np.float64), targets / self.scale)
        rest = targets / self.scale - self.line.predict(inputs).reshape(targets.shape)
        tried = min(inputs.shape[1], 12)
        self.trees = ExtraTreesRegressor(
            20, min_samples_leaf=3, max_features=tried, max_depth=24, random_state=0
        )
        self.trees.fit(inputs, rest[:, 0] if rest.shape[1] == 1 else rest)

    def check(self, inputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Its predictions, and each row's root mean square error, both in deviations of the real targets."""
        predicted = self.line.predict(inputs).reshape(targets.shape)
        predicted = predicted + self.trees.predict(inputs).reshape(targets.shape)
        errors = np.sqrt(np.square(targets / self.scale - predicted).mean(1))
        return predicted, errors.clip(max=MAX_FEATURE)

    def error(self, inputs: np.ndarray, targets: np.ndarray) -> float:
        return float(self.check(inputs, targets)[1].mean())


class Probes:
    """Models of `reference`, which score candidates: data sets in the same layout. NaN is too few rows."""

    def __init__(self, reference: Episodes) -> None:
        self.reference = reference
        layout = reference.layout
        self.observe = Features(layout.observations, reference.observations)
        self.act = Features(layout.actions, reference.actions)
        self.row = Features(layout.columns, row_matrix(reference))
        self.width = len(self.row.sources)
        self.fit_rows = min(FIT_ROWS, FIT_CELLS // self.width)

    def steps(self, data: Episodes, rows: np.ndarray) -> np.ndarray:
        """Observation, action and reward. All in float32 first, so that rounding gives no data set away."""
        return self.row(np.column_stack([column[rows] for column in row_columns(data)]).astype(np.float32))

    def choices(self, data: Episodes, rows: np.ndarray) -> np.ndarray:
        """Observation and action."""
        return np.hstack([self.observe(data.observations[rows]), self.act(data.actions[rows])])

    def changes(self, data: Episodes, rows: np.ndarray) -> np.ndarray:
        """From the observation to the next."""
        before, after = (
            array[rows].astype(np.float32) for array in (data.observations, data.next_observations)
        )
        return self.observe(after) - self.observe(before)

    def next_state_errors(self, candidates: list[Episodes]) -> list[float]:
        rows = some(moving_rows(self.reference), self.fit_rows)
        if len(rows) < MIN_ROWS:
            return [NOT_MEASURED] * len(candidates)
        model = Regression(self.choices(self.reference, rows), self.changes(self.reference, rows))
        tests = [(data, some(moving_rows(data), TEST_ROWS)) for data in candidates]
        return [
            model.error(self.choices(data, rows), self.changes(data, rows)) if len(rows) else NOT_MEASURED
            for data, rows in tests
        ]

    def _reward_examples(self, data: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ended = data.at_ends(data.terminated)[rows]
        return np.column_stack([self.choices(data, rows), ended]), np.nan_to_num(data.rewards[rows, None])

    @cached_property
    def _reward_model(self) -> Regression:
        rows = subsample(self.reference.steps, self.fit_rows)
        return Regression(*self._reward_examples(self.reference, rows))

    def check_rewards(self, data: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What the real data would pay at these steps, and how far off their rewards are, in deviations."""
        expected, errors = self._reward_model.check(*self._reward_examples(data, rows))
        return expected[:, 0], errors

    def reward_errors(self, candidates: list[Episodes]) -> list[float]:
        checks = (self.check_rewards(data, subsample(data.steps, TEST_ROWS)) for data in candidates)
        return [float(errors.mean()) for _, errors in checks]

    def outside_support(self, candidates: list[Episodes]) -> list[float]:
        """The share of states further from any reference state than 99% of the first candidate's are."""

        def states(data: Episodes, limit: int) -> np.ndarray:
            # Searches with one type of float on both sides are several times faster.
            return self.observe(data.observations[subsample(data.steps, limit)]).astype(np.float64)

        # In few dimensions a tree searches many more states in the same time, and sees thinner gaps.
        known = states(self.reference, 10 * self.fit_rows if self.width <= 12 else self.fit_rows)
        search = NearestNeighbors(n_neighbors=1).fit(np.unique(known, axis=0))
        distances = [search.kneighbors(states(data, TEST_ROWS))[0] for data in candidates]
        radius = np.quantile(distances[0], SUPPORT_QUANTILE, method="higher") + 1e-4
        return [float((distance > radius).mean()) for distance in distances]
