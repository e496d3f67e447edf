"""Solves a regression's noisy normal equations, and says how far the solution can be trusted.

Nothing here sees data. The terms are whitened, so a model that is right about them has a Gram matrix near a
multiple of the identity.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from privorl.method.moments import power
from privorl.model.estimates import Z


@dataclass(frozen=True)
class Equations:
    """gram @ step = score, where the step leads from the present coefficients to the least-squares ones.

    Both sides are noisy sums over the units, of X'X and of X'(y − Xβ).
    """

    gram: np.ndarray
    score: np.ndarray
    # The noise's deviation in each entry. The Gram matrix's is from before it was made symmetric.
    gram_noise: float
    score_noise: float

    @cached_property
    def _spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """Shrunk toward their mean as far as noise explains their spread. Otherwise the steps diverge."""
        values, vectors = np.linalg.eigh(self.gram)
        excess = values - values.mean()
        from_noise = self.gram_noise**2 * (len(values) + 1) / 2
        kept = 1 - from_noise / max(np.mean(excess**2), from_noise)
        return (values.mean() + kept * excess).clip(self.gram_noise), vectors

    @property
    def inverse(self) -> np.ndarray:
        return power(*self._spectrum, -1)

    @property
    def step(self) -> np.ndarray:
        return self.inverse @ self.score

    @property
    def whitening(self) -> np.ndarray:
        """Scales down the directions that are larger than the rest.

        Small ones are left alone. They may be a subgroup that clipping weighs down, and scaling them up
        would only have it clipped harder.
        """
        values, vectors = self._spectrum
        return power((values / values.mean()).clip(1), vectors, -0.5)

    def interval(
        self, contrast: np.ndarray, spread: float, total_spread: float
    ) -> tuple[float, float] | None:
        """Fieller's (1954) interval for contrast @ step, or None if it is unbounded.

        One combination of the equations isolates the contrast. The interval has every value at which that
        combination is within its noise of zero. So it needs no step to have converged, and it is unbounded
        if noise hides whether any unit bears on the contrast. `spread` is the score's variance along that
        combination apart from noise, and `total_spread` the same over all directions.
        """
        along, step = self.inverse @ contrast, self.step
        along /= np.linalg.norm(along)
        # Moving the step by t * along changes the combination from `left` by -t * slope.
        left, slope = along @ (self.score - self.gram @ step), along @ self.gram @ along
        if slope <= Z * self.gram_noise or np.isinf(spread):
            return None
        # Noise in the Gram matrix multiplies the true step, which differs from ours by `step_error`.
        score_variance = self.score_noise**2 + total_spread / len(step)
        others = self.inverse - np.outer(along, along @ self.inverse)
        step_error = score_variance * np.square(others).sum()
        moved = along @ step
        variance = (
            self.score_noise**2 + spread + self.gram_noise**2 * (step @ step + moved**2 + step_error) / 2
        )
        # (left - t * slope)² = Z² * (variance + gram_noise² * (2 * t * moved + t²)), as a quadratic in t.
        doubt = (Z * self.gram_noise) ** 2
        a, b, c = slope**2 - doubt, left * slope + doubt * moved, left**2 - Z**2 * variance
        reach = np.sqrt(max(b**2 - a * c, 0))
        low, high = min((b - reach) / a, 0), max((b + reach) / a, 0)
        return float(contrast @ (step + low * along)), float(contrast @ (step + high * along))
