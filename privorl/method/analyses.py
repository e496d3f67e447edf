"""Measures the regressions and means that a schema declares. regression.py says how."""

from pydantic import BaseModel

from privorl.method.mechanism import Context, Mechanism, Problem, Workload
from privorl.method.pilot import pilot_rows, stored_pilot
from privorl.method.pool import Pool
from privorl.method.regression import Fit, RegressionSettings, estimate, from_pilot
from privorl.model.estimates import Estimates
from privorl.model.generator import Generator
from privorl.rules import declared_analyses

PILOT_ROWS = 20_000


def _share(problem: Problem) -> float:
    declared = problem.layout.table.analyses.values() if problem.layout.table else ()
    coefficients = sum(len(analysis.coefficients) for analysis in declared)
    return problem.share(100 * coefficients, 0.3) if coefficients else 0


def _seconds(work: Workload) -> float:
    """The pilot. A model that is far off also needs a larger pool, which no dry run can foresee."""
    return work.drawing(pilot_rows(work.config, PILOT_ROWS), 1)


ANALYSES = Mechanism(
    "analyses",
    "Noisy sums for the declared regressions and means, which give their estimates and intervals.",
    _share,
    _seconds,
    RegressionSettings(),
)


class _Stored(BaseModel, frozen=True):
    estimates: Estimates


def measure_analyses(run: Context, model: Generator) -> Estimates:
    if not run.has(ANALYSES):
        return {}
    pilot = stored_pilot(run, model, PILOT_ROWS, "analyses-pilot").episodes
    encoding, episodic = model.featurizer.encoding, model.featurizer.autoregressive
    per_unit = encoding.episodes_per_unit if episodic else encoding.steps_per_unit
    settings, regressions = ANALYSES.tuned(run.config), declared_analyses(pilot.layout)

    def measure() -> _Stored:
        starts = [from_pilot(regression, pilot, per_unit, settings) for regression in regressions]
        return _Stored(estimates=estimate_all(run.pool(ANALYSES), starts, settings))

    return run.curator.checkpoints.record("estimates", _Stored, measure).estimates


def estimate_all(pool: Pool, starts: list[Fit], settings: RegressionSettings) -> Estimates:
    """Each analysis gets a part of the pool in proportion to its coefficients."""
    left, found = sum(len(start.coefficients) for start in starts), {}
    # In an order that sites share, however their schemas list them.
    for start in sorted(starts, key=lambda start: start.regression.name):
        found[start.regression.name] = estimate(pool.part(len(start.coefficients) / left), start, settings)
        left -= len(start.coefficients)
    return found
