"""Selects the columns where samples miss the real data most, and measures noisy tables over them."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from pydantic import BaseModel
from scipy import sparse

from privorl.data.episodes import Episodes
from privorl.data.layout import Column
from privorl.method.mechanism import Context
from privorl.method.moments import Means, every_step
from privorl.method.pool import Pool
from privorl.method.tables import TABLES, TableSettings, usable_signal
from privorl.method.tables.match import keeping_chances, rounded
from privorl.model.encoding import Encoding, Scale
from privorl.model.tables import MOST_TABLES, Grid, Table, voters
from privorl.privacy.sums import Cells

MOST_TRIPLES = 2
MOST_SINGLES = MOST_TABLES - 1 - MOST_TRIPLES


class _Stored(BaseModel):
    tables: tuple[Table, ...]


def measure_tables(run: Context, encoding: Encoding, draw: Callable[[], Episodes]) -> tuple[Table, ...]:
    """One for each column, and finer ones around the pair of the state's columns that samples miss most."""
    if not run.has(TABLES):
        return ()

    def measure() -> _Stored:
        return _Stored(tables=_Tabulation(run, encoding).select_and_measure(draw()))

    return run.curator.checkpoints.record("tabulated", _Stored, measure).tables


def votes_query(grids: Sequence[Grid], episodic: bool, per_unit: float) -> Cells:
    """The votes in one grid after another. A usual unit has `per_unit` voters."""

    def votes(chunk: Episodes, _: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
        rows, lengths = voters(chunk, episodic)
        each = sparse.hstack([grid.votes(rows, lengths) for grid in grids], "csr")
        return lengths.cumsum() - lengths, each / per_unit

    return Cells(votes, len(grids) ** 0.5, sum(2 ** len(grid.columns) for grid in grids))


class _Tabulation:
    def __init__(self, run: Context, encoding: Encoding) -> None:
        self.encoding, self.config, self.settings = encoding, run.config, TABLES.tuned(run.config)
        self.pool: Pool = run.pool(TABLES)
        self.episodic = run.config.level == "trajectory"

    @property
    def _signal(self) -> float:
        return usable_signal(self.pool.signal, self.pool.curator.budget.unit, self.settings)

    def select_and_measure(self, samples: Episodes) -> tuple[Table, ...]:
        settings, layout, ours = self.settings, self.encoding.layout, voters(samples, self.episodic)

        def worst_first(tables: list[Table]) -> list[Table]:
            removed = [
                table.compare(*ours)[0] @ (1 - keeping_chances(table, *ours, settings)) for table in tables
            ]
            return [tables[n] for n in np.argsort(removed, kind="stable")[::-1]]

        columns = zip(layout.columns, self.encoding.scales, strict=True)
        usable = [place for place, column in enumerate(columns) if _is_tabulated(*column, settings)]
        # Each further table adds to the noise of all.
        usable = usable[: MOST_SINGLES - 1] + usable[MOST_SINGLES - 1 :][-1:]
        of_state = sum(place < len(layout.observations) for place in usable)
        has_pairs = of_state > 1 and self._signal >= settings.pair_signal
        share = settings.for_singles if has_pairs else 1
        singles = self._measure([(place,) for place in usable], (settings.single_knots,), share)
        if not has_pairs:
            return tuple(singles)

        worst = worst_first(singles[:of_state])[: max(2, settings.paired)]
        missed = sorted(table.columns[0] for table in worst)
        pairs: list[tuple[int, ...]] = list(itertools.combinations(missed, 2))
        if len(pairs) > 1:
            coarse = self._measure(pairs, (settings.coarse_knots,) * 2, settings.for_selecting)
            pairs = [worst_first(coarse)[0].columns]
        affordable = settings.fineness * self._signal**0.5
        # The share of what is left that the pair needs at its finest. It always keeps some.
        needed = max((settings.most_knots / max(affordable, settings.most_knots)) ** 2, 0.01)
        triples = self._triples(pairs[0], missed, (1 - needed) * self.pool.left) if needed < 0.5 else []
        knots = round(min(max(self.config.critic * affordable, 4), settings.most_knots))
        fine = self._measure(pairs, (knots, knots), self.pool.left)
        return (*singles, *fine, *triples)

    def _triples(self, pair: tuple[int, ...], missed: list[int], share: float) -> list[Table]:
        """They show how a further number depends on the pair, as a speed does on a place."""
        columns, settings = self.encoding.layout.columns, self.settings
        thirds = [place for place in missed if place not in pair and columns[place].kind != "category"]
        shape = (settings.triple_knots, settings.triple_knots, settings.third_knots)
        return self._measure([(*pair, place) for place in thirds[:MOST_TRIPLES]], shape, share)

    def _measure(self, sets: Sequence[tuple[int, ...]], shape: tuple[int, ...], share: float) -> list[Table]:
        """`shape` has the number of knots along each column of a set."""
        if not sets:
            return []
        encoding, episodic, pool = self.encoding, self.episodic, self.pool
        grids = [Grid(columns=own, knots=list(map(self._knots, own, shape))) for own in sets]
        per_unit = encoding.episodes_per_unit if episodic else encoding.steps_per_unit
        query = votes_query(grids, episodic, per_unit)
        if episodic or per_unit == 1:
            found = pool.sum(query, share)
            sums, noise = found.sums[0], found.deviation
        else:
            # A unit's many rows spread over the knots, so its norm is far below one.
            mean = Means(pool, every_step(encoding, pool.curator.count)).cells(
                query.entries, share, shape[0], query.clip, query.width
            )
            sums, noise = mean.value, mean.noise
        tables = []
        for grid, own in zip(grids, np.split(sums, np.cumsum([g.size for g in grids])[:-1]), strict=True):
            total = max(own.sum(), noise * grid.size**0.5)
            tables.append(Table(**dict(grid), shares=rounded(own / total), noise=noise / total))
        return tables

    def _knots(self, place: int, count: int) -> list[float]:
        column, scale = self.encoding.layout.columns[place], self.encoding.scales[place]
        if column.kind == "category":
            return list(range(len(column.values)))
        assert scale.span is not None
        low, high = np.arcsinh(np.divide(scale.span, scale.knee)) if scale.knee else scale.span
        room = self.settings.margin * (high - low)
        even = np.linspace(low - room, high + room, count)
        values = (scale.knee * np.sinh(even) if scale.knee else even).clip(scale.low, scale.high)
        return np.unique(values.round() if column.kind == "integer" else values).tolist()


def _is_tabulated(column: Column, scale: Scale, settings: TableSettings) -> bool:
    """No redrawing of a step can mend a static column, and the time has rules of its own."""
    if column.static or column.clock:
        return False
    if column.kind == "category":
        return 1 < len(column.values) <= settings.most_knots
    low, high = np.clip(scale.span or (0, 0), scale.low, scale.high)
    return bool(high - low >= (1 if column.kind == "integer" else 1e-9 * max(abs(low), abs(high), 1e-200)))
