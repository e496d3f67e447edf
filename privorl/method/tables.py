"""Select, measure, match: noisy tables of where real episodes go, and a critic that holds samples to them.

DP-SGD and regression are poor at what is local, such as a wall or the end of a range. A histogram is good at
just that.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import BaseModel
from scipy import sparse
from scipy.ndimage import uniform_filter
from scipy.optimize import isotonic_regression

from privorl.config import Config
from privorl.data.episodes import Episodes
from privorl.data.layout import Column
from privorl.method.mechanism import Context, Mechanism, Problem, Workload
from privorl.method.moments import Means, every_step
from privorl.method.pilot import pilot_count
from privorl.method.pool import Pool
from privorl.method.world.rollouts import Rollouts
from privorl.model.critic import TableCritic
from privorl.model.encoding import Encoding, Scale
from privorl.model.tables import MOST_TABLES, Grid, Table, voters
from privorl.privacy.sums import Cells
from privorl.runtime.checkpoints import Tensors
from privorl.sampling.lanes import Lanes
from privorl.sampling.pilot import Pilot
from privorl.sampling.sampler import Sampler, chunk_size

PILOT_ROWS = 40_000
MOST_TRIPLES = 2
MOST_SINGLES = MOST_TABLES - 1 - MOST_TRIPLES
# A knot counts as closed where sampling would keep fewer of its states than this.
CLOSED = 0.1


@dataclass(frozen=True)
class TableSettings:
    # At this signal, the tables get the share `critic_share` of the budget. At any other, they get less.
    signal: float = 1000.0
    least_share: float = 0.04
    # An episode votes at many knots, so it shows as much as this many transitions.
    transitions_an_episode: float = 8.0
    # Knots along a column: in a table of its own, and in the coarse tables by which pairs are selected.
    single_knots: int = 16
    coarse_knots: int = 14
    # A selected pair has this many along each column, times the root of its signal, and at most `most_knots`.
    fineness: float = 2.0
    most_knots: int = 72
    # Signal that the pair cannot use goes to triples: the pair, more coarsely, with one more column.
    triple_knots: int = 32
    third_knots: int = 8
    # Knots reach this share of a column's span beyond each of its ends.
    margin: float = 0.08
    # With less signal than this, a table of a pair would show only noise, so the single columns get it all.
    pair_signal: float = 200.0
    # Pairs are formed from this many columns, those whose own tables the samples miss most.
    paired: int = 4
    # Of the mechanism's budget, for the single columns and for selecting. The selected pair gets the rest.
    for_singles: float = 0.15
    for_selecting: float = 0.15
    # Samples are left alone where real data is at least this common beside them.
    tolerance: float = 0.6
    # Rejecting single transitions is cheap and distorts no path, so it is stricter.
    transition_tolerance: float = 0.8
    # A knot that no sample visits counts as if it had this many votes.
    unseen: float = 0.5
    # Samples must pass through closed knots this many times as often as real episodes could have, unseen.
    evident: float = 12.0
    # Rounds of matching, and the mean distance from the tables that a round may add by chance.
    rounds: int = 2
    slack: float = 0.005


def _share(problem: Problem) -> float:
    config = problem.config
    # For a cohort, calibration does more with less.
    wanted = config.critic and (not problem.cohort or "critic" in config.chosen)
    # The critic judges states alone.
    wanted = wanted and bool(problem.layout.observations)
    # With little signal, no table of a pair would show anything.
    settings = TABLES.tuned(config)
    ratio = _usable(problem.signal, problem.budget.unit, settings) / settings.signal
    return max(config.critic_share * min(ratio, 1 / ratio), settings.least_share) if wanted else 0


def _usable(signal: float, unit: str, settings: TableSettings) -> float:
    return signal / settings.transitions_an_episode if unit == "transition" else signal


def _seconds(work: Workload) -> float:
    return 2e-7 * work.cells + 3e-6 * work.rows


TABLES = Mechanism(
    "tables",
    "Noisy histograms of where the data lies. Samples that stray from them are drawn again.",
    _share,
    _seconds,
    TableSettings(),
)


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
        return _usable(self.pool.signal, self.pool.curator.budget.unit, self.settings)

    def select_and_measure(self, samples: Episodes) -> tuple[Table, ...]:
        settings, layout, ours = self.settings, self.encoding.layout, voters(samples, self.episodic)

        def worst_first(tables: list[Table]) -> list[Table]:
            removed = [table.compare(*ours)[0] @ (1 - _chances(table, *ours, settings)) for table in tables]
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
            tables.append(Table(**dict(grid), shares=_rounded(own / total), noise=noise / total))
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


def _chances(table: Table, rows: np.ndarray, lengths: np.ndarray, settings: TableSettings) -> np.ndarray:
    """One round of iterative proportional fitting, for samples that were drawn with the table's chances."""
    votes = table.votes(rows, lengths)
    total = max(votes.sum(), 1e-9)
    # As low as chance allows, but never nothing, so that an empty knot is closed in advance.
    ours = np.maximum(
        votes.sum(0) - np.sqrt(votes.power(2).sum(0)), settings.unseen * total / max(votes.nnz, 1)
    )
    ratio = _denoised(table) * total / ours
    tolerance = settings.tolerance if lengths.max() > 1 else settings.transition_tolerance
    return (np.array(table.chances or 1.0) * ratio / tolerance).clip(0, 1)


def _denoised(table: Table) -> np.ndarray:
    """Each share, shrunk toward the mean of the shares whose neighbours are like its own.

    The neighbours' noise is independent of its own. So an empty region comes out near zero, and one that is
    merely thin does not, although no single knot could tell them apart.
    """
    shares = np.reshape(table.shares, [len(axis) for axis in table.knots])
    around = uniform_filter(shares, 3, mode="constant") - shares / 3**shares.ndim
    order = np.argsort(around.ravel(), kind="stable")
    own = shares.ravel()[order]
    usual = isotonic_regression(own).x
    variance = isotonic_regression((own - usual) ** 2).x
    result = np.empty(table.size)
    result[order] = usual + (own - usual) * (1 - table.noise**2 / variance.clip(1e-300)).clip(0)
    return result.clip(0)


def shows_walls(tables: Sequence[Table], samples: Episodes, config: Config) -> bool:
    """Whether these samples plainly go where the table of a pair has no real episode.

    Short of that, those places may be only rare, and an agent learns from them how to recover.
    """
    ours, settings = voters(samples, config.level == "trajectory"), TABLES.tuned(config)
    return any(
        table.compare(*ours)[0] @ (_chances(table, *ours, settings) < CLOSED)
        > settings.evident * table.noise * table.size**0.5
        for table in tables
        if len(table.columns) == 2
    )


def refitted(tables: Sequence[Table], samples: Episodes, config: Config, walls: bool) -> tuple[Table, ...]:
    """The tables, with chances that should bring the model that drew these samples nearer to them."""
    ours, states = voters(samples, config.level == "trajectory"), len(samples.layout.observations)

    def refit(table: Table) -> Table:
        if max(table.columns) >= states or (len(table.columns) > 1 and not walls):
            return table
        chances = _chances(table, *ours, TABLES.tuned(config))
        return table.model_copy(update={"chances": _rounded(chances) if chances.min() < 1 else ()})

    return tuple(map(refit, tables))


def fenced(table: Table, known: np.ndarray) -> Table:
    """A table of one of the state's columns rules out what lies beyond both its knots and these states.

    No table can see a few runaway episodes, yet their huge values would set an agent's scales.
    """
    if len(table.columns) > 1 or table.columns[0] >= known.shape[1]:
        return table
    values = np.append(known[:, table.columns[0]], table.knots[0])
    return table.model_copy(update={"fence": (float(np.nanmin(values)), float(np.nanmax(values)))})


def is_no_worse(tables: Sequence[Table], after: Episodes, before: Episodes, config: Config) -> bool:
    """Rejection by these tables cannot mend every fault, and one that it makes worse is left alone."""

    def misfit(samples: Episodes) -> float:
        ours = voters(samples, config.level == "trajectory")
        # By the root mean square, so that mending one large fault outweighs several small shifts.
        distance = np.mean([table.distance(*ours) ** 2 for table in tables]) ** 0.5
        # A path through a wall misleads an agent, where a shift among real places does not.
        pairs = (table for table in tables if len(table.columns) > 1 and table.chances)
        return distance + sum(table.compare(*ours)[0] @ np.less(table.chances, CLOSED) for table in pairs)

    return bool(misfit(after) <= misfit(before) + TABLES.tuned(config).slack)


def match_tables(
    run: Context, pilot: Pilot, tables: tuple[Table, ...], taught: Rollouts | None
) -> tuple[Table, ...]:
    """With the chances and fences for the diffusion model, whose samples the pilot holds."""
    model, config = pilot.model, run.config
    count = min(pilot_count(model, PILOT_ROWS), chunk_size(model))
    if not tables or config.effort == 1:
        return tables
    plain = pilot.episodes.select(np.arange(min(count, len(pilot.episodes))))
    if taught is not None and model.featurizer.autoregressive:
        tables = tuple(fenced(table, taught.episodes.observations) for table in tables)
        walls = taught.has_walls
    else:
        # The world model scatters single transitions everywhere, so they say nothing of walls.
        walls = shows_walls(tables, plain, config)

    def draw(critic: TableCritic) -> Episodes:
        sampler = Sampler(model, critic, run.random, None)
        if model.featurizer.autoregressive:
            return sampler.complete(Lanes(model.featurizer, count), truncates=True).episodes
        return sampler.draw(count).episodes

    def fit() -> Tensors:
        best, samples = tables, plain
        for _ in range(TABLES.tuned(config).rounds):
            trial = refitted(best, samples, config, walls)
            critic = TableCritic.if_any(trial)
            if critic is None or not is_no_worse(trial, drawn := draw(critic), samples, config):
                break
            best, samples = trial, drawn
        return {str(n): torch.tensor(table.chances, dtype=torch.float64) for n, table in enumerate(best)}

    stored = run.curator.checkpoints.post_processed("matched", fit)
    chances = (tuple(stored[str(n)].tolist()) for n in range(len(tables)))
    return tuple(
        table.model_copy(update={"chances": own}) for table, own in zip(tables, chances, strict=True)
    )


def _rounded(values: np.ndarray) -> tuple[float, ...]:
    """Short, since they are stored as text."""
    return tuple(float(f"{value:.3g}") for value in values)
