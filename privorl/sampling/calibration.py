"""Picks episodes from a larger pool, so that their statistics are near noisy targets. None is repeated.

An episode's odds are exp(tilt · statistics). This is entropy balancing (Hainmueller 2012) with weights of at
most one, which makes them chances of inclusion.
"""

from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat, model_validator
from scipy.optimize import minimize
from scipy.special import expit

from privorl.data.episodes import Episodes
from privorl.model.statistics import Basis, emphasis, is_key, statistics

# Episodes drawn for each one that is kept.
POOL = 4
# The tilt's ridge, in episodes for each statistic. A sample much smaller than that is left to chance.
# Where the pool cannot meet every target, those of actions and rewards come first.
RIDGE, KEY_RIDGE = 0.3, 0.01
STAGES, ITERATIONS = 4, 40


Bounded = Annotated[float, Field(ge=-1e9, le=1e9)]


class Calibration(BaseModel, frozen=True, extra="forbid"):
    basis: Basis
    # These standardise the statistics. The vector is then clipped, for real and synthetic episodes alike.
    centre: tuple[Bounded, ...]
    scale: tuple[Bounded, ...]
    clip: PositiveFloat
    target: tuple[Bounded, ...]
    tilt: tuple[Bounded, ...]

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if {len(x) for x in (self.centre, self.scale, self.target, self.tilt)} != {len(emphasis(self.basis))}:
            raise ValueError("the vectors do not fit the basis")
        return self

    def vectors(self, data: Episodes) -> np.ndarray:
        x = statistics(self.basis, data)
        x -= np.array(self.centre, np.float32)
        x *= np.array(self.scale, np.float32)
        x *= self.clip / np.maximum(np.sqrt(np.einsum("ij,ij->i", x, x)), self.clip)[:, None]
        return x


def balance(
    calibration: Calibration,
    vectors: np.ndarray,
    count: float,
    total: np.ndarray,
    start: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The tilt and the log odds under which `count` are included, and their vectors sum to about `total`."""
    ridge = np.where(is_key(calibration.basis), KEY_RIDGE, RIDGE) * vectors.shape[1]
    prior = np.array(calibration.tilt)
    # Centred, and scaled by the curvature, the problem takes few iterations.
    mean = vectors.mean(0)
    step = np.append(count * vectors.var(0) + ridge, count) ** -0.5

    def log_odds(x: np.ndarray) -> np.ndarray:
        return vectors @ x[:-1].astype(np.float32) + (x[-1] - mean @ x[:-1])

    def dual(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        x = scaled * step
        odds, moved, wanted = log_odds(x), x[:-1] - prior, np.append(total - count * mean, count)
        chances = expit(odds)
        sums = chances.astype(np.float32) @ vectors - chances.sum() * mean
        slope = np.append(sums + ridge * moved, chances.sum()) - wanted
        return np.logaddexp(0, odds).sum() - x @ wanted + (ridge * moved) @ moved / 2, slope * step

    first = np.append(prior if start is None else start, np.log(count / max(len(vectors) - count, 0.5)))
    x = step * minimize(dual, first / step, jac=True, method="L-BFGS-B", options={"maxiter": ITERATIONS}).x
    return x[:-1], log_odds(x)


def pick(calibration: Calibration, pool: Episodes, count: int, luck: np.ndarray, whole: bool) -> np.ndarray:
    """The indices of `count` episodes. `luck` is a uniform number for each of the pool's.

    The targets are for the `whole` population. A subgroup has the stored tilt alone.
    """
    vectors, prior = calibration.vectors(pool), np.array(calibration.tilt)
    noise = np.log(luck.clip(1e-12) / (1 - luck).clip(1e-12))
    if not whole:
        return np.sort(np.argsort(-(vectors @ prior + noise))[:count])
    # Half of what is left is settled at a time, so that later picks make up for the chance in earlier ones.
    total, tilt, chosen, first = count * np.array(calibration.target), prior, [], 0
    for stage in range(1, STAGES + 1):
        last = len(pool) if stage == STAGES else (first + len(pool)) // 2
        if count:
            tilt, odds = balance(calibration, vectors[first:], count, total, tilt)
            odds = odds[: last - first]
            taken = np.clip(round(expit(odds).sum()), count - (len(pool) - last), min(count, len(odds)))
            # Pareto sampling (Rosén 1997) gives an exact number with these chances.
            chosen.append(first + np.argsort(-(odds + noise[first:last]))[:taken])
            count, total = count - taken, total - vectors[chosen[-1]].sum(0)
        first = last
    return np.sort(np.concatenate(chosen))
