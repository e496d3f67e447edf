"""Runs of consecutive steps, copied out of their episodes."""

from typing import NamedTuple

import numpy as np

from privorl.data.episodes import Episodes


class Before(NamedTuple):
    """What led up to each window. At time 0, the action and reward are the window's own first ones."""

    time: np.ndarray
    action: np.ndarray
    reward: np.ndarray


class Windows(NamedTuple):
    """Arrays with the axes (unit, window, step). Past its episode's end, a window repeats the last step."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    next_unknown: np.ndarray
    past_end: np.ndarray
    # These have no axis of steps. They belong to a window's first one.
    annotations: np.ndarray | None
    before: Before | None


def windows(
    data: Episodes, rows: np.ndarray, length: int, annotations: np.ndarray | None, look_back: bool
) -> Windows:
    """The windows that begin at `rows`. `annotations` has an entry for each row of the data."""
    episodes = episode_of(data, rows)
    wanted, last = rows[..., None] + np.arange(length), data.offsets[episodes + 1][..., None] - 1
    span = np.minimum(wanted, last)
    ends, terminated = span == last, data.terminated[episodes][..., None]
    before = None
    if look_back:
        time = rows - data.offsets[episodes]
        before = Before(time, *(x.take(rows - (time > 0), axis=0) for x in (data.actions, data.rewards)))
    return Windows(
        observations=data.observations.take(span, axis=0),
        actions=data.actions.take(span, axis=0),
        rewards=data.rewards.take(span),
        next_observations=data.next_observations.take(span, axis=0),
        terminated=ends & terminated,
        truncated=ends & ~terminated,
        next_unknown=ends & ~data.has_final[episodes][..., None],
        past_end=wanted > last,
        annotations=None if annotations is None else annotations.take(rows, axis=0),
        before=before,
    )


def episode_of(data: Episodes, rows: np.ndarray) -> np.ndarray:
    return np.searchsorted(data.offsets, rows, side="right") - 1
