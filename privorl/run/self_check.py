"""Compares a release with its run's own noisy measurements. That needs no sensitive data, so it is free."""

from collections.abc import Iterator

import numpy as np

from privorl.data.episodes import Episodes
from privorl.model.tables import distances
from privorl.release.match import Match
from privorl.sampling.output import Trained

# Of the tables of single columns, the card shows only the worst.
SHOWN_COLUMNS = 3
# A smaller sample says too little.
FEWEST = 100


def self_check(trained: Trained, samples: Episodes) -> tuple[Match, ...]:
    if len(samples) < FEWEST:
        return ()
    found = [*_tables(trained, samples)]
    if trained.model.featurizer.autoregressive:
        found += _episodes(trained, samples)
    return tuple(Match(about=about, distance=round(min(distance, 1), 3)) for about, distance in found)


def _tables(trained: Trained, samples: Episodes) -> Iterator[tuple[str, float]]:
    columns, singles = samples.layout.columns, 0
    found = distances(trained.tables, samples, trained.model.featurizer.autoregressive)
    for distance, table in sorted(zip(found, trained.tables, strict=True), key=lambda pair: -pair[0]):
        names = [columns[place].name for place in table.columns]
        if len(names) > 1:
            yield f"where {' and '.join(names)} lie together", distance
        elif (singles := singles + 1) <= SHOWN_COLUMNS:
            yield f"the values of {names[0]}", distance


def _episodes(trained: Trained, samples: Episodes) -> Iterator[tuple[str, float]]:
    """Kolmogorov-Smirnov distances, less what chance gives a sample of this size."""
    encoding, count = trained.model.featurizer.encoding, len(samples)

    def gap(bins: np.ndarray, shares: np.ndarray) -> float:
        ours = np.bincount(bins, minlength=len(shares))[: len(shares)] / count
        return max(0.0, float(np.abs(np.cumsum(ours - shares)).max() - count**-0.5))

    chances = np.array(encoding.lengths)
    yield "how long episodes are", gap(samples.lengths - 1, chances.sum(1))
    if chances.sum(0).all():
        yield "how often episodes terminate", gap((~samples.terminated).astype(int), chances.sum(0))
    edges, shares = encoding.returns
    if edges:
        yield "what episodes earn in all", gap(np.searchsorted(edges, samples.returns), np.array(shares))
