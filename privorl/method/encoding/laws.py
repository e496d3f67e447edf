"""Finds laws: sums of the state's numbers and their squares that have next to no variance."""

import numpy as np

from privorl.data.episodes import Episodes
from privorl.method.moments import Means, every_step, power, spectrum
from privorl.method.pool import Pool
from privorl.method.significance import threshold
from privorl.method.world.columns import centre_and_size
from privorl.model.encoding import Encoding, Law
from privorl.privacy.sums import Products

# Each round resolves a variance some times smaller than the last could.
ROUNDS = 11
MOST_COLUMNS = 24
# A unit meets a law if its furthest state is within this distance of it, in halves of the columns' spans.
TOLERANCE = 0.015
# The share of the units that must be shown to meet it.
QUORUM = 0.6
TEST_SHARE = 0.12


def _lawful_columns(encoding: Encoding) -> list[int]:
    pairs = enumerate(zip(encoding.layout.observations, encoding.scales, strict=False))
    columns = [
        i
        for i, (column, scale) in pairs
        if column.kind == "number" and scale.span and scale.continuous and not (column.missing or scale.knee)
    ]
    return columns if 2 <= len(columns) <= MOST_COLUMNS else []


def find_laws(pool: Pool, encoding: Encoding) -> tuple[Law, ...]:
    """Whitening proposes them, and a fresh vote decides. A false law would bend every step."""
    if not (columns := _lawful_columns(encoding)):
        return ()
    means = Means(pool, every_step(encoding, pool.curator.count))
    centres, sizes = np.array([centre_and_size(*encoding.scales[i].span or ()) for i in columns]).T

    def terms(chunk: Episodes, rows: np.ndarray) -> np.ndarray:
        z = np.nan_to_num((chunk.observations[rows][:, columns] - centres) / sizes).clip(-3, 3)
        return np.hstack([np.ones((len(z), 1)), z, z * z])

    def whitened(chunk: Episodes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (terms(chunk, rows) @ white,) * 2

    white = np.eye(1 + 2 * len(columns))
    share = (1 - TEST_SHARE) * pool.left / ROUNDS
    for _ in range(ROUNDS):
        gram = means(whitened, share, white.size, len(white) / 2)
        values, directions, doubt = spectrum(gram)
        white = white @ power(values.clip(max(doubt / 4, 1e-3 * values.max(), 1e-12)), directions, -0.5)
    # What whitening stretched most had the least variance. Each law takes a degree of freedom from the state.
    proposed = np.linalg.svd(white)[0][:, : min(len(columns) // 2 + 1, len(columns) - 1)]
    constant, (linear, square) = proposed[0], proposed[1:].reshape(2, len(columns), -1)

    def votes(chunk: Episodes, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        x = terms(chunk, np.arange(chunk.steps))
        z = x[:, 1 : 1 + len(columns)]
        slopes = np.square(linear).sum(0) + 4 * z @ (linear * square) + 4 * z * z @ np.square(square)
        # Sampson's distance from the surface, where its slope is too steep for a thin spread to pass for it.
        distances = np.abs(x @ proposed) / np.sqrt(slopes.clip(1e-12))
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
        furthest = np.maximum.reduceat(distances, firsts)
        return firsts, np.ones((len(firsts), 1)), (1.5 - furthest / TOLERANCE).clip(0, 1) - 0.5

    voted = pool.sum(Products(votes, len(constant) ** 0.5 / 2))
    count = pool.curator.count
    # One state says less of a law than an episode does.
    quorum = 0.99 if encoding.steps_per_unit < 2 else QUORUM
    holds = voted.sums[0][0] - (quorum - 0.5) * count > threshold(voted.deviation, len(constant))
    shared = {"columns": columns, "centres": centres.tolist(), "sizes": sizes.tolist()}
    return tuple(
        Law(**shared, constant=constant[n], linear=linear[:, n].tolist(), square=square[:, n].tolist())
        for n in np.flatnonzero(holds)
    )
