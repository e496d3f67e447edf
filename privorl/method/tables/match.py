"""Fits the chances with which a critic keeps states, so that samples match the noisy tables."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.ndimage import uniform_filter
from scipy.optimize import isotonic_regression

from privorl.config import Config
from privorl.data.episodes import Episodes
from privorl.method.mechanism import Context
from privorl.method.pilot import pilot_count
from privorl.method.tables import PILOT_ROWS, TABLES, TableSettings
from privorl.method.world.rollouts import Rollouts
from privorl.model.critic import TableCritic
from privorl.model.encoding import Encoding
from privorl.model.tables import Table, voters
from privorl.runtime.checkpoints import Tensors
from privorl.sampling.lanes import Lanes
from privorl.sampling.pilot import Pilot
from privorl.sampling.sampler import Sampler, chunk_size

# A knot counts as closed where sampling would keep fewer of its states than this.
CLOSED = 0.1


def keeping_chances(
    table: Table, rows: np.ndarray, lengths: np.ndarray, settings: TableSettings
) -> np.ndarray:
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
    """Whether these samples plainly go where no real episode does, in a pair's table or in a column's gap.

    Short of that, those places may be only rare, and an agent learns from them how to recover.
    """
    ours, settings = voters(samples, config.level == "trajectory"), TABLES.tuned(config)
    state = samples.layout.observations

    def is_passed(table: Table) -> bool:
        closed = keeping_chances(table, *ours, settings) < CLOSED
        if len(table.columns) == 1 and state[table.columns[0]].kind != "category":
            # A gap has open knots on both sides. A tail is no wall.
            closed &= (np.cumsum(~closed) > 0) & (np.cumsum(~closed[::-1])[::-1] > 0)
        return table.compare(*ours)[0] @ closed > settings.evident * table.noise * table.size**0.5

    return any(is_passed(t) for t in tables if len(t.columns) <= 2 and max(t.columns) < len(state))


def refitted(tables: Sequence[Table], samples: Episodes, config: Config, walls: bool) -> tuple[Table, ...]:
    """The tables, with chances that should bring the model that drew these samples nearer to them."""
    ours, states = voters(samples, config.level == "trajectory"), len(samples.layout.observations)

    def refit(table: Table) -> Table:
        if max(table.columns) >= states or (len(table.columns) > 1 and not walls):
            return table
        chances = keeping_chances(table, *ours, TABLES.tuned(config))
        return table.model_copy(update={"chances": rounded(chances) if chances.min() < 1 else ()})

    return tuple(map(refit, tables))


def fenced(table: Table, known: np.ndarray) -> Table:
    """A table of one of the state's columns rules out what lies beyond both its knots and these states.

    No table can see a few runaway episodes, yet their huge values would set an agent's scales.
    """
    if len(table.columns) > 1 or table.columns[0] >= known.shape[1]:
        return table
    values = np.append(known[:, table.columns[0]], table.knots[0])
    return table.model_copy(update={"fence": (float(np.nanmin(values)), float(np.nanmax(values)))})


def is_no_worse(
    tables: Sequence[Table], after: Episodes, before: Episodes, encoding: Encoding, config: Config
) -> bool:
    """Rejection by these tables cannot mend every fault, and one that it makes worse is left alone."""
    episodic, settings = config.level == "trajectory", TABLES.tuned(config)
    now, earlier = (abs(samples.terminated.mean() - encoding.terminating) for samples in (after, before))
    # Among many tables, the mean below would hide even the loss of half the endings.
    if episodic and now > earlier + settings.lost_endings:
        return False

    def misfit(samples: Episodes) -> float:
        ours = voters(samples, episodic)
        distances = [table.distance(*ours) for table in tables]
        if episodic:
            # The states before a fall are brief, so a critic can match every table by cutting all falls out.
            distances.append(samples.terminated.mean() - encoding.terminating)
        # By the root mean square, so that mending one large fault outweighs several small shifts.
        distance = np.square(distances).mean() ** 0.5
        # A path through a wall misleads an agent, where a shift among real places does not.
        pairs = (table for table in tables if len(table.columns) > 1 and table.chances)
        return distance + sum(table.compare(*ours)[0] @ np.less(table.chances, CLOSED) for table in pairs)

    return bool(misfit(after) <= misfit(before) + settings.slack)


def match_tables(
    run: Context, pilot: Pilot, tables: tuple[Table, ...], taught: Rollouts | None
) -> tuple[Table, ...]:
    """With the fences and any chances for the diffusion model, whose samples the pilot holds."""
    model, config, encoding = pilot.model, run.config, pilot.model.featurizer.encoding
    count = min(pilot_count(model, PILOT_ROWS), chunk_size(model))
    if not tables or config.effort == 1:
        return tables
    plain = pilot.episodes.select(np.arange(min(count, len(pilot.episodes))))
    if taught is not None and model.featurizer.autoregressive:
        tables = tuple(fenced(table, taught.episodes.observations) for table in tables)
        walls = taught.has_walls
        if taught.has_true_mishaps and not walls:
            return tables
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
            if critic is None or not is_no_worse(trial, drawn := draw(critic), samples, encoding, config):
                break
            best, samples = trial, drawn
        return {str(n): torch.tensor(table.chances, dtype=torch.float64) for n, table in enumerate(best)}

    stored = run.curator.checkpoints.post_processed("matched", fit)
    chances = (tuple(stored[str(n)].tolist()) for n in range(len(tables)))
    return tuple(
        table.model_copy(update={"chances": own}) for table, own in zip(tables, chances, strict=True)
    )


def rounded(values: np.ndarray) -> tuple[float, ...]:
    """Short, since they are stored as text."""
    return tuple(float(f"{value:.3g}") for value in values)
