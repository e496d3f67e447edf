"""Finds the limits at which episodes terminate, such as the edge of a track.

A rare cause of termination is lost in the noise of the ending's regression, and an agent that never meets it
walks straight into it. A histogram of final states sees it in far fewer units.
"""

from collections.abc import Callable

import numpy as np

from privorl.data.episodes import Episodes
from privorl.method.moments import Means
from privorl.method.world.model import World
from privorl.method.world.parts import Exit

# Scores are ±1 at the ends of a span. That leaves out what few episodes reach, so bins go far past it.
EDGES = np.geomspace(0.6, 2.6, 26)
# A pile, and then a fresh vote on it, must each pass this many deviations of noise.
PROPOSED = 3.0
# A limit is known only roughly, so an episode may spend this share of the usual length beyond it.
LINGERING = 0.1
# A final state has reached a limit once it passes this share of it. A bin is wider than many a last step.
NEAR_EXIT = 0.92
# From a chunk and its last rows, the scores of the final states and whether they terminated.
Endings = Callable[[Episodes, np.ndarray], tuple[np.ndarray, np.ndarray]]


def find_exits(means: Means, world: World, endings: Endings) -> tuple[Exit, ...]:
    """The outermost piles of terminal states, where a vote confirms that who gets there soon terminates."""
    count = len(world.state.codec.numbers)

    def piles(chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores, terminated = endings(chunk, rows)
        # The limit lies somewhere between the last state and the final one.
        middle = (scores[:, :count] + world.state.inputs(chunk.observations[rows])[:, :count]) / 2
        bins = np.searchsorted(EDGES, np.hstack([middle, -middle]))
        return terminated, (bins[..., None] == np.arange(1, len(EDGES) + 1)).reshape(len(rows), -1)

    found = means.clipped(piles, 0.6 * means.pool.left, 1.0)
    shares, exits, sizes = found.value.reshape(2 * count, -1), [], []
    # In pairs of bins, since a pile may lie on an edge.
    pairs = shares[:, :-1] + shares[:, 1:]
    for end, sure in enumerate(pairs > PROPOSED * 2**0.5 * found.noise):
        # Noise now and then makes a pile beyond the true one, so the two outermost are put to the vote.
        for last in np.flatnonzero(sure & ~np.append(sure[1:], False))[-2:]:
            near = slice(max(last, 1) - 1, last + 2)
            limit = np.average(EDGES[near] * (EDGES[1] / EDGES[0]) ** 0.5, weights=shares[end, near].clip(0))
            exits.append(Exit(end % count, 1 if end < count else -1, float(limit)))
            sizes.append(shares[end, near].sum())
    if not exits:
        return ()
    order = np.argsort(sizes)[::-1]
    exits = [exits[n] for n in order]

    def votes(chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (scores, terminated), states = endings(chunk, rows), world.state.inputs(chunk.observations)
        ended = np.column_stack([own.passed(scores, NEAR_EXIT) for own in exits]) * terminated
        steps = np.add.reduceat(np.column_stack([own.passed(states) for own in exits]), chunk.offsets[:-1])
        soon = (ended > 0) & (steps <= LINGERING * world.encoding.mean_length)
        # An ending speaks only for the commonest exit that explains it. A falling pole is also a fast one.
        return np.ones((len(rows), 1)), np.where(soon, soon.cumsum(1) == 1, -1.0 * (steps > 0))

    agreed = means.clipped(votes, means.pool.left, 1.0)
    least = np.maximum(np.array(sizes)[order] / 4, PROPOSED * agreed.noise)
    return tuple(own for own, kept in zip(exits, agreed.value[0] > least, strict=True) if kept)
