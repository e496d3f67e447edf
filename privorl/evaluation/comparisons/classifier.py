"""A classifier that tries to tell short windows of synthetic steps from real ones."""

from dataclasses import dataclass

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

from privorl.data.episodes import Episodes
from privorl.data.rows import subsample
from privorl.evaluation.comparisons.probes import MIN_ROWS, TEST_ROWS, Probes, halves, moving_rows, some
from privorl.evaluation.features import MAX_FEATURE

WINDOW = 4
# A column with less than this share of the classifier's lead is not named.
LEAST_LEAD = 0.02
LEAD_ROWS = 2000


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
        """Permutation importances: the share of its lead that is lost when a column is shuffled.

        The lead is the gap in mean log odds between synthetic and real windows. An AUC would hardly move
        while a second column still gives the data away. The largest share comes first.
        """
        rows = subsample(len(self.truth), LEAD_ROWS)
        windows, drawn = self.windows[rows], self.truth[rows] == 1
        shuffled = np.random.default_rng(0).permutation(windows)

        def margin(names: list[str]) -> float:
            scores = self.model.decision_function(np.where(np.isin(self.sources, names), shuffled, windows))
            return float(scores[drawn].mean() - scores[~drawn].mean())

        whole, found, pending = margin([]), [], [list(dict.fromkeys(self.sources.tolist()))]
        # Columns are shuffled in groups, and only a group that matters is halved. That is quick on wide data.
        while pending and whole > 0:
            names = pending.pop()
            if (lost := 1 - margin(names) / whole) < LEAST_LEAD:
                continue
            if len(names) == 1:
                found.append((names[0], min(lost, 1.0)))
            else:
                pending += [names[: len(names) // 2], names[len(names) // 2 :]]
        return sorted(found, key=lambda item: -item[1])


def fit_classifier(probes: Probes, candidate: Episodes, whole_episodes: bool) -> Classifier | None:
    """None where either data set has too few steps."""
    if candidate.steps < 2 * MIN_ROWS:
        return None
    train, test = (
        [_windows(probes, data, whole_episodes) for data in pair]
        for pair in zip(halves(probes.reference, 1), halves(candidate, 1), strict=True)
    )
    if min(map(len, train + test)) < MIN_ROWS:
        return None
    labels, truth = (np.repeat([0, 1], [len(part) for part in pair]) for pair in (train, test))
    # Blanks get a value that no feature has, because the trees refuse a column of nothing but blanks.
    seen, unseen = (np.nan_to_num(np.vstack(pair), nan=-3 * MAX_FEATURE) for pair in (train, test))
    model = HistGradientBoostingClassifier(max_iter=40, max_bins=63, early_stopping=False, random_state=0)
    return Classifier(model.fit(seen, labels), unseen, truth, _sources(probes, whole_episodes))


def _single_steps(probes: Probes) -> bool:
    """Whether the real steps lack next observations, as those of a bandit log do."""
    return len(moving_rows(probes.reference)) < MIN_ROWS


def _windows(probes: Probes, data: Episodes, whole_episodes: bool) -> np.ndarray:
    """A step and the changes that follow it, since trees cannot subtract. Blank past an episode's end."""
    limit = min(TEST_ROWS, probes.fit_rows // WINDOW)
    if not whole_episodes:
        if _single_steps(probes):
            return probes.steps(data, subsample(data.steps, limit))
        rows = some(moving_rows(data), limit)
        return np.hstack([probes.steps(data, rows), probes.changes(data, rows)])
    rows = subsample(data.steps, limit)
    ends = data.offsets[data.offsets.searchsorted(rows, "right")]
    steps = [probes.steps(data, np.minimum(rows + i, ends - 1)) for i in range(WINDOW)]
    changes = [
        np.where((rows + i < ends)[:, None], steps[i] - steps[i - 1], np.nan) for i in range(1, WINDOW)
    ]
    return np.hstack([steps[0], *changes])


def _sources(probes: Probes, whole_episodes: bool) -> np.ndarray:
    """The name of the column behind each feature of a window. Both clocks stand for a table's time."""
    layout = probes.reference.layout
    time = str(layout.table.time) if layout.table else ""
    names = [time if column.clock else column.name for column in layout.columns]
    step = [names[i] for i in probes.row.sources]
    if whole_episodes:
        return np.array(step * WINDOW)
    if _single_steps(probes):
        return np.array(step)
    # With no observations, the change is one feature of zeros.
    return np.array(step + ([names[i] for i in probes.observe.sources] or [""]))
