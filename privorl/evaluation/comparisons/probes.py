"""Models fitted to real steps that catch what marginals and correlations cannot."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingClassifier
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

from privorl.data.episodes import Episodes
from privorl.data.rows import subsample
from privorl.evaluation.features import MAX_FEATURE, Features, moments

FIT_ROWS = 20_000
TEST_ROWS = 5_000
# Wide data gets fewer rows, so that no probe takes more than seconds.
FIT_CELLS = 500_000
# With fewer rows than this, a probe says nothing.
MIN_ROWS = 10
WINDOW = 4
SUPPORT_QUANTILE = 0.99
NOT_MEASURED = float("nan")
# A column with less of the classifier's lead is not named.
LEAST_LEAD = 0.02
LEAD_ROWS = 2000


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


def _some(rows: np.ndarray, limit: int) -> np.ndarray:
    return rows[subsample(len(rows), limit)]


def _moving_rows(data: Episodes) -> np.ndarray:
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


@dataclass(frozen=True)
class Classifier:
    """Boosted trees, and windows of units that they did not see."""

    model: HistGradientBoostingClassifier
    windows: np.ndarray
    # 0 for a real window, and 1 for the candidate's.
    truth: np.ndarray
    # The column that each feature of a window comes from.
    sources: np.ndarray

    @property
    def auc(self) -> float:
        return float(roc_auc_score(self.truth, self.model.decision_function(self.windows)))

    def lead(self) -> list[tuple[str, float]]:
        """The share of its lead that it loses when a column is shuffled, from the largest down.

        The lead is in log odds, since an AUC near 1 hardly moves while a second column gives the data away.
        """
        rows = subsample(len(self.truth), LEAD_ROWS)
        windows, drawn = self.windows[rows], self.truth[rows] == 1
        shuffled = np.random.default_rng(0).permutation(windows)

        def margin(names: list[str]) -> float:
            scores = self.model.decision_function(np.where(np.isin(self.sources, names), shuffled, windows))
            return float(scores[drawn].mean() - scores[~drawn].mean())

        whole, found, pending = margin([]), [], [list(dict.fromkeys(self.sources.tolist()))]
        # Halving passes over the many columns of wide data that it does not use.
        while pending and whole > 0:
            names = pending.pop()
            if (lost := 1 - margin(names) / whole) < LEAST_LEAD:
                continue
            if len(names) == 1:
                found.append((names[0], min(lost, 1.0)))
            else:
                pending += [names[: len(names) // 2], names[len(names) // 2 :]]
        return sorted(found, key=lambda item: -item[1])


class Probes:
    """Fitted to `reference`. A method scores candidates in its category codes, or gives NaN."""

    def __init__(self, reference: Episodes) -> None:
        self.reference = reference
        layout = reference.layout
        self.observe = Features(layout.observations, reference.observations)
        self.act = Features(layout.actions, reference.actions)
        self.reward = Features([layout.reward], reference.rewards[:, None])
        self.width = self.steps(reference, np.arange(1)).shape[1]
        self.fit_rows = min(FIT_ROWS, FIT_CELLS // self.width)

    def steps(self, data: Episodes, rows: np.ndarray) -> np.ndarray:
        """Observation, action and reward. All in float32 first, so that rounding gives no data set away."""
        parts = (
            (self.observe, data.observations),
            (self.act, data.actions),
            (self.reward, data.rewards[:, None]),
        )
        return np.hstack([encode(array[rows].astype(np.float32)) for encode, array in parts])

    def choices(self, data: Episodes, rows: np.ndarray) -> np.ndarray:
        return np.hstack([self.observe(data.observations[rows]), self.act(data.actions[rows])])

    def _changes(self, data: Episodes, rows: np.ndarray) -> np.ndarray:
        before, after = (
            array[rows].astype(np.float32) for array in (data.observations, data.next_observations)
        )
        return self.observe(after) - self.observe(before)

    def next_state_errors(self, candidates: list[Episodes]) -> list[float]:
        rows = _some(_moving_rows(self.reference), self.fit_rows)
        if len(rows) < MIN_ROWS:
            return [NOT_MEASURED] * len(candidates)
        model = Regression(self.choices(self.reference, rows), self._changes(self.reference, rows))
        tests = [(data, _some(_moving_rows(data), TEST_ROWS)) for data in candidates]
        return [
            model.error(self.choices(data, rows), self._changes(data, rows)) if len(rows) else NOT_MEASURED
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

    def _windows(self, data: Episodes, whole_episodes: bool) -> np.ndarray:
        """A step and the changes that follow it: trees cannot subtract. Blank past an episode's end."""
        limit = min(TEST_ROWS, self.fit_rows // WINDOW)
        if not whole_episodes:
            # Where no real step has a next observation, as in a bandit log, single steps are all there is.
            if len(_moving_rows(self.reference)) < MIN_ROWS:
                return self.steps(data, subsample(data.steps, limit))
            rows = _some(_moving_rows(data), limit)
            return np.hstack([self.steps(data, rows), self._changes(data, rows)])
        rows = subsample(data.steps, limit)
        ends = data.offsets[data.offsets.searchsorted(rows, "right")]
        steps = [self.steps(data, np.minimum(rows + i, ends - 1)) for i in range(WINDOW)]
        changes = [
            np.where((rows + i < ends)[:, None], steps[i] - steps[i - 1], np.nan) for i in range(1, WINDOW)
        ]
        return np.hstack([steps[0], *changes])

    def _sources(self) -> list[str]:
        """The name of the column behind each feature of a step. Both clocks stand for a table's time."""
        layout = self.reference.layout
        time = layout.table.time if layout.table else None
        parts = (
            (self.observe, layout.observations),
            (self.act, layout.actions),
            (self.reward, [layout.reward]),
        )
        return [
            name
            for features, columns in parts
            for name in [str(time) if columns[i].clock else columns[i].name for i in features.sources] or [""]
        ]

    def classifier_auc(self, candidate: Episodes, whole_episodes: bool) -> float:
        """How well boosted trees tell its windows from the reference's, on units that they did not see."""
        classifier = self.classifier(candidate, whole_episodes)
        return classifier.auc if classifier else NOT_MEASURED

    def classifier(self, candidate: Episodes, whole_episodes: bool) -> Classifier | None:
        if candidate.steps < 2 * MIN_ROWS:
            return None
        train, test = (
            [self._windows(data, whole_episodes) for data in pair]
            for pair in zip(halves(self.reference, 1), halves(candidate, 1), strict=True)
        )
        if min(map(len, train + test)) < MIN_ROWS:
            return None
        labels, truth = (np.repeat([0, 1], [len(part) for part in pair]) for pair in (train, test))
        # Blanks get a value that no feature has, because the trees refuse a column of nothing but blanks.
        seen, unseen = (np.nan_to_num(np.vstack(pair), nan=-3 * MAX_FEATURE) for pair in (train, test))
        model = HistGradientBoostingClassifier(max_iter=40, max_bins=63, early_stopping=False, random_state=0)
        # A window repeats the features of a step, or the first of them, which are the observations'.
        return Classifier(model.fit(seen, labels), unseen, truth, np.resize(self._sources(), seen.shape[1]))
