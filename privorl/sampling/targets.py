"""What the picker aims at: a table's calibration, and the estimates of its declared analyses."""

from dataclasses import dataclass

import numpy as np

from privorl.data.episodes import Episodes
from privorl.model.calibration import Calibration
from privorl.model.estimates import Estimate, Estimates, Z
from privorl.model.statistics import is_key
from privorl.rules import declared_analyses
from privorl.rules.regression import Regression
from privorl.sampling.picker import PICKER, Targets, combined, softened, weights


def all_targets(pool: Episodes, count: int, calibration: Calibration | None, estimates: Estimates) -> Targets:
    """For picking `count` episodes. Where the pool cannot meet both, the estimates come first."""
    calibrated = calibration_targets(calibration, calibration.vectors(pool)) if calibration else None
    if calibrated and not estimates:
        return calibrated
    influences = Influences.of(pool, estimates)
    others = softened(calibrated) if calibrated else influences.same_amounts(count)
    return combined([influences.targets(count), others])


def calibration_targets(calibration: Calibration, vectors: np.ndarray) -> Targets:
    """`vectors` are the calibration's, of the pool."""
    ridge = np.where(is_key(calibration.basis), PICKER.key_ridge, PICKER.ridge) * vectors.shape[1]
    return Targets(vectors, np.array(calibration.target), np.array(calibration.tilt), ridge)


@dataclass(frozen=True)
class Influences:
    """How far each episode of a pool pulls each declared coefficient away from its estimate.

    These are the regressions' estimating equations. Episodes whose pulls add up to zero have exactly the
    estimates as their least squares.
    """

    # (episode, coefficient), each scaled to a root mean square of 1.
    vectors: np.ndarray
    # The estimates' standard errors, on the same scale.
    errors: np.ndarray
    # (episode, coefficient): how much of each term an episode has, standardised.
    amounts: np.ndarray

    @classmethod
    def of(cls, pool: Episodes, estimates: Estimates) -> "Influences":
        parts = [_influences(each, estimates[each.name], pool) for each in declared_analyses(pool.layout)]
        vectors, errors, amounts = map(np.hstack, zip(*parts, strict=True))
        return cls(vectors.astype(np.float32), errors, amounts.astype(np.float32))

    def targets(self, count: float) -> Targets:
        """A vague estimate pulls less: halfway, if it is as uncertain as a single episode's would be."""
        zeros = np.zeros(len(self.errors))
        return Targets(self.vectors, zeros, zeros, count * self.errors**2)

    def same_amounts(self, count: float) -> Targets:
        """Stands in for a calibration. Without either, the cheapest match leaves a subgroup out."""
        zeros = np.zeros(len(self.errors))
        return Targets(self.amounts, zeros, zeros, zeros + count * PICKER.amounts_error**2)

    def weights(self, pool: int) -> np.ndarray:
        """Those of the picker, if it kept one episode in `pool`."""
        count = len(self.vectors) / pool
        return weights(combined([self.targets(count), self.same_amounts(count)]), count)

    def pool_needed(self) -> int:
        """Episodes to draw for each one that is kept. The further off the model is, the more it takes."""
        pool = PICKER.pool
        # Half of the pool has to do, which leaves the picker room for the calibration.
        while pool < PICKER.largest_pool and not self._reached(pool // 2):
            pool *= 2
        return pool

    def _reached(self, pool: int) -> bool:
        return bool((abs(self.weights(pool) @ self.vectors) <= PICKER.close * self.errors).all())


def _influences(
    regression: Regression, estimates: dict[str, Estimate], pool: Episodes
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The fields of `Influences`, for one regression."""
    design = regression.design(pool)
    x, y = design[:, :-1], design[:, -1]
    found = [estimates[name] for name in regression.declared.coefficients]
    known = np.array([each.estimate is not None for each in found])
    residuals = y - x[:, known] @ np.array([each.estimate for each in found if each.estimate is not None])
    # A coefficient that has no estimate stays as the pool has it.
    residuals -= x[:, ~known] @ np.linalg.lstsq(x[:, ~known], residuals)[0]

    centred = not regression.declared.within and x.shape[1] > 1
    if centred:
        # The constant's pull then is on the outcome's level among these rows, and not at terms of zero.
        x[:, 1:] -= x[:, :1] * x[:, 1:].sum(0) / max(x[:, 0].sum(), 1)
    sizes = np.linalg.norm(x, axis=0).clip(1e-100)
    by_row = np.linalg.pinv(x / sizes, 1e-7).T / sizes * residuals[:, None]
    pulls = len(pool) * np.add.reduceat(by_row, pool.offsets[:-1])
    spread = np.sqrt(np.square(pulls).mean(0)).clip(1e-100)

    errors = np.array([each.half_width / Z for each in found]) / spread
    if centred:
        # The level has no interval of its own. It is known at least as well as any coefficient.
        errors[0] = errors[1:].min() if known[1:].any() else errors[0]
    amounts = np.add.reduceat(np.square(x) if regression.declared.within else x, pool.offsets[:-1])
    amounts -= amounts.mean(0)
    return pulls / spread, errors.clip(1e-6, 1e6), amounts / np.maximum(amounts.std(0), 1e-9 * sizes)
