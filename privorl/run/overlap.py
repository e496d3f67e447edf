"""Refuses public data that holds sensitive records, since pre-training has no noise."""

from typing import NamedTuple

import numpy as np

from privorl.data.episodes import Episodes
from privorl.errors import InputError

LONGEST_RUN = 128
# Runs of steps are hashed in two halves. If this share of the halves occur only once, a whole run that two
# data sets share is no coincidence.
DISTINCT = 0.98
_MIX = np.uint64(0x9E3779B97F4A7C15)


def refuse_overlap(sensitive: Episodes, public: Episodes, name: str) -> None:
    """The two data sets must have the same layout.

    This compares exact values, so it cannot find a copy that was altered, nor a few short episodes in data
    so coarse that such episodes agree by chance.
    """
    if _overlap(sensitive, public):
        raise InputError(
            f"The public data ({name}) overlaps the sensitive data, and pre-training would copy those "
            "records into the model with no protection. Remove the shared records from the public data, or "
            "leave it out."
        )


def refuse_shared_people(sensitive: Episodes, public: Episodes, name: str) -> None:
    """Other records of the same people would be learned with no protection too."""
    if sensitive.person_ids is None or public.person_ids is None:
        return
    if shared := len(set(sensitive.person_ids) & set(public.person_ids)):
        raise InputError(
            f"The public data ({name}) shares {shared:,} person id(s) with the sensitive data, and "
            "pre-training has no protection. Remove those people from the public data. If they are other "
            "people who happen to have the same ids, give them new ones."
        )


class _Runs(NamedTuple):
    """Each run of steps: hashes of its two halves, and its first row. A step is halved by columns."""

    first: np.ndarray
    second: np.ndarray
    rows: np.ndarray

    @property
    def whole(self) -> np.ndarray:
        return _mix(_mix(self.first, np.uint64(1)), self.second)

    def doubled(self, length: int, data: Episodes) -> "_Runs":
        """From runs of this length. No run crosses the end of an episode."""
        ends = np.repeat(data.offsets[1:], data.lengths)[self.rows]
        kept, whole = np.flatnonzero(self.rows + 2 * length <= ends), self.whole
        return _Runs(whole[kept], whole[kept + length], self.rows[kept])


def _overlap(sensitive: Episodes, public: Episodes) -> bool:
    ours, theirs, length = _steps(sensitive), _steps(public), 1
    episodes = _episodes(sensitive, ours), _episodes(public, theirs)
    # Steps of very few kinds can add up to the same totals by chance.
    if (
        _same(*episodes)
        or (_same(ours, theirs) and len(np.unique(ours.whole)) > 4)
        or _beyond_chance(*episodes)
    ):
        return True
    # In coarse data, short runs of steps agree by chance, so runs grow until they identify a record.
    while len(ours.rows) and len(theirs.rows) and length <= LONGEST_RUN:
        if not np.isin(ours.whole, theirs.whole).any():
            return False
        if _beyond_chance(ours, theirs) or _shares_a_record(ours, theirs):
            return True
        ours, theirs, length = ours.doubled(length, sensitive), theirs.doubled(length, public), 2 * length
    return False


def _mix(hashes: np.ndarray, values: np.ndarray | np.uint64) -> np.ndarray:
    hashes = (hashes ^ values) * _MIX
    return hashes ^ (hashes >> np.uint64(29))


def _steps(data: Episodes) -> _Runs:
    """Observations and actions only. Rewards are often relabelled, and clocks restart in an excerpt."""
    halves = [np.ones(data.steps, np.uint64)] * 2
    observed = [
        x for x, column in zip(data.observations.T, data.layout.observations, strict=True) if not column.clock
    ]
    for n, x in enumerate((*observed, *data.actions.T) if observed else (*data.actions.T, data.rewards)):
        with np.errstate(over="ignore"):
            bits = (np.nan_to_num(x.astype(np.float32), nan=-1e38) + 0).view(np.uint32)
        halves[n % 2] = _mix(halves[n % 2], bits)
    return _Runs(halves[0], halves[1], np.arange(data.steps))


def _episodes(data: Episodes, steps: _Runs) -> _Runs:
    time = steps.rows - np.repeat(data.offsets[:-1], data.lengths)
    sums = np.add.reduceat(_mix(steps.whole, time.astype(np.uint64)), data.offsets[:-1])
    return _Runs(sums, np.zeros_like(sums), 2 * np.arange(len(data)))


def _same(ours: _Runs, theirs: _Runs) -> bool:
    return len(ours.rows) == len(theirs.rows) and np.array_equal(np.sort(ours.whole), np.sort(theirs.whole))


def _counts(hashes: np.ndarray) -> np.ndarray:
    """How often each one occurs."""
    _, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    return counts[inverse]


def _shares_a_record(ours: _Runs, theirs: _Runs) -> bool:
    """Whether both hold a run whose halves occur in no other run, where even halves rarely repeat."""

    def distinct(runs: _Runs) -> bool:
        counts = (np.unique(half, return_counts=True)[1] for half in (runs.first, runs.second))
        return all(np.mean(count == 1) >= DISTINCT and len(count) > 1 for count in counts)

    # One set may repeat its own records, so either may show that halves are rare. But a small public set
    # shows nothing, since it has few repeats by chance alone.
    if not distinct(ours) and not (len(theirs.rows) >= min(len(ours.rows), 1000) and distinct(theirs)):
        return False
    first, second, whole = (
        _counts(np.concatenate(pair))[: len(ours.rows)]
        for pair in ((ours.first, theirs.first), (ours.second, theirs.second), (ours.whole, theirs.whole))
    )
    own = _counts(ours.whole)
    # A step that many take, such as standing still at a fixed start, is nobody's record.
    rare = own <= 2 * np.median(own)
    return bool(((first == whole) & (second == whole) & (whole > own) & rare).any())


def _beyond_chance(ours: _Runs, theirs: _Runs) -> bool:
    """Of the runs that occur just twice in all, are too many split between the two sets?"""
    sizes = len(ours.rows), len(theirs.rows)
    twice = _counts(np.concatenate([ours.whole, theirs.whole])) == 2
    alone = np.concatenate([_counts(ours.whole), _counts(theirs.whole)]) == 1
    adjacent = np.diff(np.concatenate([ours.rows, theirs.rows]), prepend=-2) == 1
    # One long coincidence is many runs in a row, and counts once.
    split, within = (np.sum(x & ~(np.roll(x, 1) & adjacent)) / 2 for x in (twice & alone, twice & ~alone))
    odds = 2 * sizes[0] * sizes[1] / (sizes[0] ** 2 + sizes[1] ** 2)
    return bool(split > 2 * within * odds + 6 * np.sqrt((within + 1) * odds) + 2)
