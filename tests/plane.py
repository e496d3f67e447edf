"""A plane with a wall and a peak of reward, for tests of the noisy tables and the critic."""

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.layout import Layout, numbers

PLANE = Layout(observations=numbers("at", 2, -1, 1), actions=numbers("push", 2, -1, 1))
GOAL = np.array([0.6, -0.5])


def in_wall(at, depth=0.0):
    return (np.abs(at[..., 0]) < 0.25 - depth) & (at[..., 1] < 0.4 - depth)


def peak(at):
    return np.exp(-np.square(at - GOAL).sum(-1) / (2 * 0.12**2))


def on_the_plane(path, push):
    """`path` is (episode, time, column)."""
    before, after, no = path[:, :-1].reshape(-1, 2), path[:, 1:].reshape(-1, 2), np.zeros(len(path), bool)
    lengths = np.full(len(path), push.shape[1])
    return Episodes(PLANE, before, push.reshape(-1, 2), peak(after), after, lengths, no, ~no)


def backwards(tables, *_):
    """Chances that keep samples from where the real data is most common."""
    closed = (tuple(float(share < np.median(table.shares)) for share in table.shares) for table in tables)
    return tuple(
        table.model_copy(update={"chances": own}) if table.columns == (0,) else table
        for table, own in zip(tables, closed, strict=True)
    )
