"""Picks episodes from a larger pool, so that their statistics average near targets. None is repeated.

An episode's odds of being picked are exp(tilt · statistics), with the tilt that meets the targets. Of all the
ways to meet them, that is the closest to picking at random. It is entropy balancing (Hainmueller 2012) with
weights of at most one, which makes them chances of inclusion. targets.py says what the statistics are.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit


@dataclass(frozen=True)
class PickerSettings:
    """No setting changes these, since every stored model is sampled with them."""

    # Episodes drawn for each one that is kept, and the most that declared analyses may raise that to.
    pool: int = 4
    largest_pool: int = 32
    # Episodes kept at a time. With fewer the tilt has little to choose from, and more would fill the memory.
    fewest_kept: int = 32
    most_kept: int = 4096
    most_kept_with_analyses: int = 1024
    # Calibration's ridge for each of its statistics. Those of actions and rewards are met first.
    ridge: float = 0.3
    key_ridge: float = 0.01
    # A pool is large enough if it comes this close to each declared estimate, in its standard errors.
    close: float = 0.25
    # With no calibration, the terms' means are held as if known to this many of their deviations.
    amounts_error: float = 0.03
    # Beside declared analyses, the most that one deviation of a calibrated statistic may add to the log odds.
    strongest_pull: float = 0.5
    stages: int = 4
    iterations: int = 40


PICKER = PickerSettings()


@dataclass(frozen=True)
class Targets:
    # (episode, statistic) for the whole pool, in float32. Each statistic's deviation is about 1.
    vectors: np.ndarray
    # What the picked episodes should average.
    means: np.ndarray
    # The tilt that is expected, and how firmly it is held. A sample of far fewer episodes than a statistic's
    # ridge leaves that statistic to chance. Where targets conflict, the one with the smaller ridge wins.
    tilt: np.ndarray
    ridge: np.ndarray


def combined(parts: Sequence[Targets]) -> Targets:
    return Targets(*(np.hstack([getattr(part, field.name) for part in parts]) for field in fields(Targets)))


def softened(targets: Targets) -> Targets:
    """The same aims, with a pull that other targets can overcome.

    A target that the pool cannot reach has a huge tilt, which would decide every pick alone.
    """
    factor = (abs(targets.tilt) * targets.vectors.std(0) / PICKER.strongest_pull).clip(1)
    return replace(targets, tilt=targets.tilt / factor, ridge=targets.ridge * factor)


def balance(targets: Targets, count: float, start: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The tilt under which `count` episodes meet the targets on average, and each episode's log odds.

    It minimises the problem's convex dual over the tilt and an intercept, which sets the count.
    """
    vectors, ridge = targets.vectors, targets.ridge
    # Centred, and scaled by the curvature, the problem takes few iterations.
    centre = vectors.mean(0)
    scale = np.append(count * vectors.var(0) + ridge, count) ** -0.5
    wanted = np.append(count * targets.means - count * centre, count)

    def log_odds(point: np.ndarray) -> np.ndarray:
        tilt, intercept = point[:-1], point[-1]
        return vectors @ tilt.astype(np.float32) + (intercept - centre @ tilt)

    def dual(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        point = scaled * scale
        odds, moved = log_odds(point), point[:-1] - targets.tilt
        chances = expit(odds)
        sums = chances.astype(np.float32) @ vectors - chances.sum() * centre
        value = np.logaddexp(0, odds).sum() - point @ wanted + (ridge * moved) @ moved / 2
        gradient = np.append(sums + ridge * moved, chances.sum()) - wanted
        return value, gradient * scale

    even_odds = np.log(count / max(len(vectors) - count, 0.5))
    first = np.append(targets.tilt if start is None else start, even_odds)
    found = minimize(dual, first / scale, jac=True, method="L-BFGS-B", options={"maxiter": PICKER.iterations})
    return (scale * found.x)[:-1], log_odds(scale * found.x)


def weights(targets: Targets, count: float) -> np.ndarray:
    """Each episode's chance of being among `count` that are picked, scaled so that they add up to 1."""
    chances = expit(balance(targets, count)[1])
    return chances / chances.sum()


def pick(targets: Targets, count: int, luck: np.ndarray) -> np.ndarray:
    """The indices of `count` episodes that meet the targets. `luck` has a uniform number an episode.

    Half of the remaining pool is settled at a time, so that later picks make up for chance in earlier ones.
    """
    vectors, size = targets.vectors, len(targets.vectors)
    total, tilt, chosen, first = count * targets.means, targets.tilt, [], 0
    for stage in range(1, PICKER.stages + 1):
        last = size if stage == PICKER.stages else (first + size) // 2
        if count:
            tilt, odds = balance(replace(targets, vectors=vectors[first:], means=total / count), count, tilt)
            odds = odds[: last - first]
            # As many as the odds expect here, but enough that the rest of the pool can supply the others.
            taken = np.clip(round(expit(odds).sum()), count - (size - last), min(count, len(odds)))
            chosen.append(first + _draw(odds, taken, luck[first:last]))
            count, total = count - taken, total - vectors[chosen[-1]].sum(0)
        first = last
    return np.sort(np.concatenate(chosen))


def pick_by_tilt(targets: Targets, count: int, luck: np.ndarray) -> np.ndarray:
    """As `pick`, for a subgroup. The targets are the whole population's, so only their tilt applies."""
    return np.sort(_draw(targets.vectors @ targets.tilt, count, luck))


def _draw(log_odds: np.ndarray, count: int, luck: np.ndarray) -> np.ndarray:
    """Pareto sampling (Rosén 1997): exactly `count`, with nearly the chances that the odds give."""
    logistic_noise = np.log(luck.clip(1e-12) / (1 - luck).clip(1e-12))
    return np.argsort(-(log_odds + logistic_noise))[:count]
