"""Calibrates a table's model to noisy moments of its rows, since clipped gradients shrink effects."""

import numpy as np
from scipy.special import softmax
from scipy.stats import norm

from privorl.data.episodes import Episodes
from privorl.data.rows import row_matrix
from privorl.method.basis import standardise
from privorl.method.mechanism import Context, Mechanism, Problem, Workload, width_of
from privorl.method.pilot import pilot_rows, stored_pilot
from privorl.method.pool import Pool
from privorl.model.generator import Generator
from privorl.model.statistics import MOST_TERMS, is_key
from privorl.privacy.sums import Products
from privorl.sampling.calibration import POOL, Calibration, balance
from privorl.sampling.sampler import LARGEST_BATCH

PILOT_STEPS = 60_000
# Products grow with the square of the terms, and each one's noise with the root of their number.
TERMS_PER_ROOT_SIGNAL = 0.75
# Centring moves a clipped vector a little, and should not have it clipped again.
ROOM = 1.05
EM_ROUNDS = 100
# A chunk's statistics may take this many times the cells that a chunk of data has.
CHUNK_GROWTH = 16


def _share(problem: Problem) -> float:
    if problem.layout.table is None or not problem.config.calibration:
        return 0
    return problem.share(80 * min(width_of(problem.layout), MOST_TERMS), 0.3 if problem.cohort else 0.08)


def _seconds(work: Workload) -> float:
    """The pilot, and the part of the pool that is not picked."""
    spare = (POOL - 1) * work.released_rows
    batches = 1 + spare / work.mean_length / LARGEST_BATCH
    return work.drawing(spare + pilot_rows(work.config, PILOT_STEPS), batches)


CALIBRATION: Mechanism[None] = Mechanism(
    "calibration",
    "Noisy means and products of the table's columns, which the synthetic rows are picked to match.",
    _share,
    _seconds,
)


def calibrate(run: Context, model: Generator) -> tuple[Generator, Calibration | None]:
    """With the model whose hazard offsets fit the rules that were found."""
    if not run.has(CALIBRATION):
        return model, None
    pilot, model = stored_pilot(run, model, PILOT_STEPS, "calibration-pilot")
    if not np.nan_to_num(np.diff(row_matrix(pilot, False), axis=0)).any():
        return model, None
    encoding, episodic = model.featurizer.encoding, model.featurizer.autoregressive
    per_unit = encoding.episodes_per_unit if episodic else encoding.steps_per_unit
    return model, run.curator.checkpoints.record(
        "calibrated", Calibration, lambda: measure(run.pool(CALIBRATION), pilot, episodic, per_unit)
    )


def measure(pool: Pool, pilot: Episodes, episodic: bool, per_unit: float) -> Calibration:
    """One noisy sum of the real statistics less the pilot's. A unit has `per_unit` episodes or rows."""
    terms = int(np.clip(TERMS_PER_ROOT_SIGNAL * pool.signal**0.5, 4, MOST_TERMS))
    calibration = standardise(pilot, episodic, terms)
    vectors = calibration.vectors(pilot)
    ours = vectors.mean(0)

    def factors(chunk: Episodes, _: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows = chunk.offsets[:-1] if episodic else np.arange(chunk.steps)
        return rows, np.full((len(rows), 1), 1 / per_unit), calibration.vectors(chunk) - ours

    width = len(ours) * len(pilot) // pilot.steps // CHUNK_GROWTH
    noisy, count = pool.sum(Products(factors, ROOM * calibration.clip, width)), pool.curator.count
    target, key = ours.astype(np.float64), is_key(calibration.basis)
    for kind in (key, ~key):
        target[kind] += _shrunk(noisy.sums[0][0, kind] / count, noisy.deviation / count)
    kept = len(vectors) / POOL
    tilt, _ = balance(calibration, vectors, kept, kept * target)
    return calibration.model_copy(update={"target": tuple(target.tolist()), "tilt": tuple(tilt.tolist())})


def _shrunk(gaps: np.ndarray, noise: float) -> np.ndarray:
    """Posterior means under a mixture of centred normals that is fitted to the gaps by EM (Stephens 2017)."""
    if not noise or not len(gaps):
        return gaps
    variances = noise**2 * (1 + np.r_[0, 4.0 ** np.arange(-1, 12)])
    likelihoods = softmax(norm.logpdf(gaps[:, None], scale=variances**0.5), 1)
    shares = np.ones(len(variances))
    for _ in range(EM_ROUNDS):
        posterior = likelihoods * shares / (likelihoods @ shares)[:, None]
        shares = posterior.mean(0)
    return gaps * (posterior @ (1 - noise**2 / variances))
