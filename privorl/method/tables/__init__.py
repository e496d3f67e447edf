"""Select, measure, match: noisy tables of where real episodes go, and a critic that holds samples to them.

DP-SGD and regression are poor at what is local, such as a wall or the end of a range. A histogram is good at
just that.
"""

from dataclasses import dataclass

from privorl.method.mechanism import Mechanism, Problem, Workload

# The samples that are compared with the tables have about this many rows.
PILOT_ROWS = 40_000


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
    # Whatever else it gains, no round may move the share of episodes that terminate this much further off.
    lost_endings: float = 0.15


def _share(problem: Problem) -> float:
    config = problem.config
    # For a cohort, calibration does more with less.
    wanted = config.critic and (not problem.cohort or "critic" in config.chosen)
    # The critic judges states alone.
    wanted = wanted and bool(problem.layout.observations)
    # With little signal, no table of a pair would show anything.
    settings = TABLES.tuned(config)
    ratio = usable_signal(problem.signal, problem.budget.unit, settings) / settings.signal
    return max(config.critic_share * min(ratio, 1 / ratio), settings.least_share) if wanted else 0


def usable_signal(signal: float, unit: str, settings: TableSettings) -> float:
    return signal / settings.transitions_an_episode if unit == "transition" else signal


def _seconds(work: Workload) -> float:
    return 2e-7 * work.cells + 3e-6 * work.rows


TABLES = Mechanism(
    "tables",
    "Noisy histograms of where the data lies. Samples are matched to them.",
    _share,
    _seconds,
    TableSettings(),
)
