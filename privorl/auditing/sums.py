"""Canaries through the real `Curator.sum`, in adaptive shares of one pool, and through two broken ones."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from privorl.auditing.bound import Bound, ceiling, guess_counts, lower_bound
from privorl.auditing.canaries import numbered
from privorl.auditing.result import CanaryAudit
from privorl.data.episodes import Episodes
from privorl.method.tables.measure import votes_query
from privorl.model.tables import Grid
from privorl.privacy.curator import Curator
from privorl.privacy.plan import Gaussian, Plan, total_epsilon
from privorl.privacy.selection import Selection
from privorl.privacy.sums import Cells, Histogram, Histograms, Products, Query
from privorl.runtime.checkpoints import Checkpoints
from privorl.runtime.cluster import Cluster

CONTROLS = ("no clipping", "the whole pool a share")
# The code is the same under any noise, and under this much either fault stands well above the claim.
POOL, DELTA = Gaussian(name="pool", noise_multiplier=2), 1e-6
SIDE, PRIOR, ROWS, SHARES = 80, 0.5, 4, 16
CANARIES = SIDE**2
# From a chunk to the element that each of its rows aims at.
Places = Callable[[Episodes], np.ndarray]


def _histograms(places: Places) -> Query:
    return Histograms(1, lambda chunk, _: [Histogram(CANARIES, places(chunk))])


def _products(places: Places) -> Query:
    def factors(chunk: Episodes, _: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        row, column = np.divmod(places(chunk), SIDE)
        return np.arange(chunk.steps), np.eye(SIDE)[row], np.eye(SIDE)[column]

    return Products(factors, 1.0)


def _tables(places: Places) -> Query:
    """The method's own query, for two tables at once. A canary votes at its own knot of each."""
    grid = Grid(columns=(0, 1), knots=[list(range(SIDE))] * 2)
    query = votes_query([grid, grid], episodic=True, per_unit=1)

    def entries(chunk: Episodes, owners: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
        state, reward = np.divmod(places(chunk).astype(np.float64), SIDE)
        return query.entries(replace(chunk, observations=state[:, None], rewards=reward), owners)

    return replace(query, entries=entries)


# For each kind of query, one in which a single row takes up the whole sensitivity. Its answer is one or more
# vectors of CANARIES elements.
QUERIES: dict[type[Query], Callable[[Places], Query]] = {
    Histograms: _histograms,
    Products: _products,
    Cells: _tables,
}


@dataclass(frozen=True)
class _Unclipped(Query):
    """Each row passes for a unit, so nothing bounds what a unit's rows add up to."""

    query: Query

    @property
    def sensitivity(self) -> float:
        return self.query.sensitivity

    def clipped_sums(self, chunk: Episodes, owners: np.ndarray) -> Iterable[np.ndarray]:
        return self.query.clipped_sums(chunk, np.arange(len(owners)))


def audit_sums(random: np.random.Generator) -> dict[str, CanaryAudit]:
    counts = guess_counts(CANARIES * PRIOR)

    def attack(make: Callable[[Places], Query], fault: str | None = None) -> Bound:
        included = random.random(CANARIES) < PRIOR
        # People with several episodes, since a table's votes have norm one in any single episode.
        episodes, people = np.flatnonzero(included).repeat(ROWS), np.arange(included.sum()).repeat(ROWS)
        scores = _scores(replace(numbered(episodes), people=people), make, fault)
        return lower_bound(scores, included, PRIOR, DELTA, counts)

    return {
        kind.__name__: CanaryAudit(
            mechanism=POOL,
            claim=total_epsilon([POOL], DELTA),
            canaries=CANARIES,
            prior=PRIOR,
            ceiling=ceiling(CANARIES, PRIOR, DELTA, counts),
            real=attack(make),
            controls={fault: attack(make, fault) for fault in CONTROLS},
        )
        for kind, make in QUERIES.items()
    }


def _scores(data: Episodes, make: Callable[[Places], Query], fault: str | None) -> np.ndarray:
    """Each canary's answers, weighted by precision. Each query and share follows from the last answer."""
    plan = Plan(unit="person", epsilon=total_epsilon([POOL], DELTA), delta=DELTA, mechanisms=(POOL,))
    selection = Selection(count=len(data) // ROWS, layout=data.layout, plan=plan)

    def fresh() -> Curator:
        return Curator.following(selection, data, Checkpoints(None, Cluster()))

    curator, total, left, shift = fresh(), np.zeros(CANARIES), 1.0, 0
    for remaining in range(SHARES, 0, -1):

        def places(chunk: Episodes, shift: int = shift) -> np.ndarray:
            return (chunk.observations[:, 0].astype(np.int64) + shift) % CANARIES

        share = left if remaining == 1 else left / remaining * (0.5 + shift / CANARIES)
        query = _Unclipped(make(places)) if fault == "no clipping" else make(places)
        if fault == "the whole pool a share":
            noisy = fresh().sum(POOL.name, query)
        else:
            noisy = curator.sum(POOL.name, query, share, key=f"share-{remaining}")
        # The attacker measures the noise, and need not trust the curator's word for it.
        seen = noisy.sums[0].reshape(-1, CANARIES).sum(0) / query.sensitivity
        total += np.roll(seen, -shift) / max(seen.var(), 0.01)
        left, shift = left - share, int(seen.argmax())
    return total
