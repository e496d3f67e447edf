"""Calibrates a table's model to noisy moments of its rows, since clipped gradients shrink effects.

One noisy sum says how the real episodes' statistics differ from a pilot's. The differences are shrunk as far
as noise explains them, and the release is picked to meet the result. basis.py chooses the statistics.
"""

import numpy as np
from scipy.special import softmax
from scipy.stats import norm

from privorl.data.episodes import Episodes
from privorl.data.rows import row_matrix
from privorl.method.basis import CalibrationSettings, standardise
from privorl.method.mechanism import Context, Mechanism, Problem, Workload, width_of
from privorl.method.pilot import pilot_rows, stored_pilot
from privorl.method.pool import Pool
from privorl.model.calibration import Calibration
from privorl.model.estimates import Estimates
from privorl.model.generator import Generator
from privorl.model.statistics import MOST_TERMS, is_key
from privorl.privacy.sums import Products
from privorl.sampling.picker import PICKER, balance
from privorl.sampling.sampler import LARGEST_BATCH
from privorl.sampling.targets import Influences, calibration_targets

# A chunk's statistics may take this many times the cells that a chunk of data has.
CHUNK_GROWTH = 16


def _share(problem: Problem) -> float:
    if problem.layout.table is None or not problem.config.calibration:
        return 0
    return problem.share(80 * min(width_of(problem.layout), MOST_TERMS), 0.3 if problem.cohort else 0.08)


def _seconds(work: Workload) -> float:
    """The pilot, and the part of the pool that is not picked."""
    spare = (PICKER.pool - 1) * work.released_rows
    batches = 1 + spare / work.mean_length / LARGEST_BATCH
    return work.drawing(spare + pilot_rows(work.config, CALIBRATION.tuned(work.config).pilot_rows), batches)


CALIBRATION: Mechanism[CalibrationSettings] = Mechanism(
    "calibration",
    "Noisy means and products of the table's columns, which the synthetic rows are picked to match.",
    _share,
    _seconds,
    CalibrationSettings(),
)


def calibrate(run: Context, model: Generator, estimates: Estimates) -> tuple[Generator, Calibration | None]:
    """With the model whose hazard offsets fit the rules that were found."""
    if not run.has(CALIBRATION):
        return model, None
    settings = CALIBRATION.tuned(run.config)
    pilot, model = stored_pilot(run, model, settings.pilot_rows, "calibration-pilot")
    if not np.nan_to_num(np.diff(row_matrix(pilot, False), axis=0)).any():
        return model, None
    encoding, episodic = model.featurizer.encoding, model.featurizer.autoregressive
    per_unit = encoding.episodes_per_unit if episodic else encoding.steps_per_unit
    return model, run.curator.checkpoints.record(
        "calibrated",
        Calibration,
        lambda: measure(run.pool(CALIBRATION), pilot, episodic, per_unit, estimates, settings),
    )


def measure(
    pool: Pool,
    pilot: Episodes,
    episodic: bool,
    per_unit: float,
    estimates: Estimates,
    settings: CalibrationSettings,
) -> Calibration:
    """One noisy sum of the real statistics less the pilot's. A unit has `per_unit` episodes or rows."""
    terms = int(np.clip(settings.terms_per_root_signal * pool.signal**0.5, settings.fewest_terms, MOST_TERMS))
    calibration = standardise(pilot, episodic, terms, settings)
    vectors = calibration.vectors(pilot)
    ours = vectors.mean(0)
    if estimates:
        # Shrunk toward the pilot as it was drawn, the targets would pull against the declared analyses.
        influences = Influences.of(pilot, estimates)
        ours = influences.weights(influences.pool_needed()) @ vectors

    def factors(chunk: Episodes, _: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows = chunk.offsets[:-1] if episodic else np.arange(chunk.steps)
        return rows, np.full((len(rows), 1), 1 / per_unit), calibration.vectors(chunk) - ours

    width = len(ours) * len(pilot) // pilot.steps // CHUNK_GROWTH
    noisy, count = (
        pool.sum(Products(factors, settings.clip_room * calibration.clip, width)),
        pool.curator.count,
    )
    target, key = ours.astype(np.float64), is_key(calibration.basis)
    for kind in (key, ~key):
        target[kind] += _shrunk(noisy.sums[0][0, kind] / count, noisy.deviation / count, settings.em_rounds)
    calibration = calibration.model_copy(update={"target": tuple(target.tolist())})
    tilt, _ = balance(calibration_targets(calibration, vectors), len(vectors) / PICKER.pool)
    return calibration.model_copy(update={"tilt": tuple(tilt.tolist())})


def _shrunk(gaps: np.ndarray, noise: float, rounds: int) -> np.ndarray:
    """Posterior means under a mixture of centred normals that is fitted to the gaps by EM (Stephens 2017)."""
    if not noise or not len(gaps):
        return gaps
    variances = noise**2 * (1 + np.r_[0, 4.0 ** np.arange(-1, 12)])
    likelihoods = softmax(norm.logpdf(gaps[:, None], scale=variances**0.5), 1)
    shares = np.ones(len(variances))
    for _ in range(rounds):
        posterior = likelihoods * shares / (likelihoods @ shares)[:, None]
        shares = posterior.mean(0)
    return gaps * (posterior @ (1 - noise**2 / variances))
