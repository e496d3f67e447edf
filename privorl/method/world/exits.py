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
# A state has reached a limit once it passes this share of it, since a bin is wider than many a last step.
REACHED = 0.98
# From a chunk and its last rows, the scores of the final states and whether they terminated.
Endings = Callable[[Episodes, np.ndarray], tuple[np.ndarray, np.ndarray]]


def find_exits(means: Means, world: World, endings: Endings) -> tuple[Exit, ...]:
    """Limits near which episodes terminate, and past which they do not go on."""
    piles = _piles(means, world, endings)
    exits = _confirmed(means, world, endings, piles) if piles else []
    return tuple(_needed(means, endings, exits) if len(exits) > 1 else exits)


def _piles(means: Means, world: World, endings: Endings) -> dict[Exit, float]:
    """Where terminal states pile up, from the inside out at each end, with their share of the units."""
    count = len(world.state.codec.numbers)

    def places(chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores, terminated = endings(chunk, rows)
        # The limit lies somewhere between the last state and the final one.
        middle = (scores[:, :count] + world.state.inputs(chunk.observations[rows])[:, :count]) / 2
        bins = np.searchsorted(EDGES, np.hstack([middle, -middle]))
        return terminated, (bins[..., None] == np.arange(1, len(EDGES) + 1)).reshape(len(rows), -1)

    found = means.clipped(places, 0.55 * means.pool.left, 1.0)
    shares, piles = found.value.reshape(2 * count, -1), {}
    # In pairs of bins, since a pile may lie on an edge.
    pairs = shares[:, :-1] + shares[:, 1:]
    for end, sure in enumerate(pairs > PROPOSED * 2**0.5 * found.noise):
        # Noise now and then makes a pile beyond the true one, so the two outermost are put to the vote.
        for last in np.flatnonzero(sure & ~np.append(sure[1:], False))[-2:]:
            near = slice(max(last, 1) - 1, last + 2)
            limit = np.average(EDGES[near] * (EDGES[1] / EDGES[0]) ** 0.5, weights=shares[end, near].clip(0))
            piles[Exit(end % count, 1 if end < count else -1, float(limit))] = pairs[end, last]
    return piles


def _confirmed(means: Means, world: World, endings: Endings, piles: dict[Exit, float]) -> list[Exit]:
    """At each end, the outermost limit at which an episode soon terminates. The commonest is first."""
    exits = list(piles)

    def votes(chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        states = world.state.inputs(chunk.observations)
        beyond = np.column_stack([own.passed(states, REACHED) for own in exits])
        steps = np.add.reduceat(beyond, chunk.offsets[:-1])
        soon = _ended_at(exits, *endings(chunk, rows)) & (steps <= LINGERING * world.encoding.mean_length)
        return np.ones((len(rows), 1)), np.where(soon, 1.0, -1.0 * (steps > 0))

    agreed = means.clipped(votes, 0.75 * means.pool.left, 1.0)
    support = dict(zip(exits, agreed.value[0], strict=True))
    passing = (own for own in exits if support[own] > max(piles[own] / 4, PROPOSED * agreed.noise))
    outermost = {(own.number, own.side): own for own in passing}
    return sorted(outermost.values(), key=lambda own: -support[own])


def _needed(means: Means, endings: Endings, exits: list[Exit]) -> list[Exit]:
    """Without those whose endings a commoner exit mostly explains: a fallen pole is also a fast one."""

    def votes(chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ended = _ended_at(exits, *endings(chunk, rows))
        return np.ones((len(rows), 1)), ended * np.where(ended.cumsum(1) == 1, 1.0, -1.0)

    agreed = means.clipped(votes, means.pool.left, 1.0).value[0]
    return [own for own, kept in zip(exits, agreed > 0, strict=True) if kept]


def _ended_at(exits: list[Exit], scores: np.ndarray, terminated: np.ndarray) -> np.ndarray:
    """(episode, exit)."""
    return np.column_stack([own.passed(scores, REACHED) for own in exits]) & (terminated > 0)
