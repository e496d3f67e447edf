"""An upper bound on the ε of subsampled Gaussian mechanisms together, for any δ.

It composes privacy loss distributions by FFT, as Opacus's PRV accountant does. That one under-reports once δ
nears the FFT's rounding error. Here the distributions are first tilted by e^(λ · loss), which brings the
losses that decide δ into the bulk, and what is cut off or rounded counts against us.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import fft, optimize, special

# A mechanism's μ (one over its noise multiplier), sample rate and steps.
Steps = tuple[float, float, int]
# The share of δ that each kind of tail may take, and the most points on a grid.
TAIL, MOST_POINTS = 1e-6, 2**21
# A step's chances add up to 1 but for rounding. Composing raises that sum to the power of the steps, so with
# enough of them a sum just below 1 would erase every loss. Each step's chances are raised by this share.
STEP_ROUNDING = 1e-12


def gaussian_epsilon(mu: float, delta: float) -> float:
    """For one mechanism on all the data: δ = Φ(μ/2 - ε/μ) - e^ε Φ(-μ/2 - ε/μ) (Balle and Wang 2018)."""

    def excess(epsilon: float) -> float:
        first, second = special.log_ndtr([mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu])
        return first + math.log(-math.expm1(epsilon + second - first)) - math.log(delta)

    most = mu * (mu / 2 + 1 + abs(special.ndtri(delta)))
    return 0.0 if excess(0) <= 0 else (1 + 1e-7) * optimize.brentq(excess, 0, most, xtol=1e-20)


def composed_epsilon(parts: Sequence[Steps], delta: float) -> float:
    total = sum(steps for _, _, steps in parts)
    if total > 1 / STEP_ROUNDING:
        return math.inf
    # A step's noise lies within this many deviations, but for a chance that is taken from δ.
    reach = -special.ndtri_exp(math.log(delta) + math.log(TAIL / 2 / total))
    span = max(np.ptp(_loss_range(mu, rate, reach)) for mu, rate, _ in parts)
    spacing = span / 1000
    for _ in range(2):
        rough = max(_Composition(parts, reach, spacing, True).renyi_bound(min(delta, 1e-3))[0], 1e-4)
        # Each step's grid adds at most spacing² / 4 to the variance of the loss, and half that to its mean.
        wanted = min(rough / 100, math.sqrt(rough) / 30) / math.sqrt(total + 100)
        spacing = max(wanted, 8 * span / MOST_POINTS)
    both = [_Composition(parts, reach, spacing, way).epsilon(delta * (1 - TAIL)) for way in (True, False)]
    # Unlike Python's max, NumPy's never drops a NaN.
    return float(np.max(both))


def loss_distribution(
    parts: Sequence[Steps], spacing: float, present: bool, error: float
) -> tuple[np.ndarray, np.ndarray]:
    """Losses and their chances, which tell an attacker no less than the real ones, but for `error` in all."""
    reach = -special.ndtri(error / 8 / sum(steps for _, _, steps in parts))
    span = max(np.ptp(_loss_range(mu, rate, reach)) for mu, rate, _ in parts)
    total = _Composition(parts, reach, max(spacing, 8 * span / MOST_POINTS), present)
    # Chernoff's bound on what lies outside the circle of losses, and so wraps around.
    low, high = (
        math.ceil(_least(lambda t: (total.log_mgf(side * t) - math.log(error / 8)) / t)[0] / total.spacing)  # noqa: B023
        for side in (-1, 1)
    )
    if (size := fft.next_fast_len(low + high + 1)) > 2 * MOST_POINTS:
        return loss_distribution(parts, total.spacing * size / MOST_POINTS, present, error)
    spectra = (fft.rfft(np.bincount(at % size, np.exp(logs), size)) ** n for at, logs, n in total.parts)
    return total.spacing * (np.arange(size) - low), np.roll(fft.irfft(math.prod(spectra), size).clip(0), low)


class _Composition:
    """The total loss of the data with the unit against the data without it, or the other way round."""

    def __init__(self, parts: Sequence[Steps], reach: float, spacing: float, present: bool) -> None:
        self.spacing = spacing
        self.parts = [(*_discretise(mu, rate, reach, spacing, present), steps) for mu, rate, steps in parts]

    def log_mgf(self, tilt: float) -> float:
        return sum(n * np.logaddexp.reduce(logs + tilt * self.spacing * at) for at, logs, n in self.parts)

    def renyi_bound(self, delta: float) -> tuple[float, float]:
        """ε by the best Rényi order 1 + λ (Canonne, Kamath and Steinke 2020), and that λ."""
        return _least(lambda t: (self.log_mgf(t) - math.log(delta) - math.log1p(t)) / t - math.log1p(1 / t))

    def epsilon(self, delta: float) -> float:
        bound, tilt = self.renyi_bound(delta)
        shift, spacing = self.log_mgf(tilt), self.spacing
        # The circle of losses is so long that next to nothing wraps around, from above or from below.
        top, more = _least(lambda t: (self.log_mgf(tilt + t) - shift - 2 * math.log(TAIL)) / t)
        size = fft.next_fast_len(
            math.ceil(min(max(top, -math.log(TAIL * delta) / tilt) / spacing + 2, MOST_POINTS))
        )
        spectrum = np.ones(size // 2 + 1, complex)
        for at, logs, steps in self.parts:
            spectrum *= (
                fft.rfft(np.bincount(at % size, special.softmax(logs + tilt * spacing * at), size)) ** steps
            )
        rounding = 1e-15 * (1 + sum(steps for *_, steps in self.parts) * np.abs(spectrum).mean())
        losses = spacing * np.arange(size)
        logs = np.log(fft.irfft(spectrum, size).clip(0) + rounding) + shift - tilt * losses
        beyond = self.log_mgf(tilt + more) - (tilt + more) * spacing * size

        def excess(epsilon: float) -> float:
            above = losses > epsilon
            terms = logs[above] + np.log(-np.expm1(epsilon - losses[above]))
            return special.logsumexp(np.append(terms, beyond)) - math.log(delta)

        if bound <= 0 or excess(0) <= 0:
            return 0.0
        return (
            bound
            if excess(bound) >= 0
            else (1 + 1e-7) * optimize.brentq(excess, 0, bound, xtol=1e-20, rtol=1e-8)
        )


def _loss_range(mu: float, rate: float, reach: float) -> np.ndarray:
    return np.logaddexp(special.log1p(-rate), math.log(rate) + mu * (mu / 2 + reach) * np.array([-1, 1]))


@np.errstate(divide="ignore", over="ignore")
def _discretise(
    mu: float, rate: float, reach: float, spacing: float, present: bool
) -> tuple[np.ndarray, np.ndarray]:
    """One step's losses in multiples of `spacing`, and the logarithms of their chances.

    Each interval's chance is split between its ends so as to keep its chance under both data sets. That only
    tells the attacker more ("connect the dots": Doroshenko et al. 2022).
    """
    low, high = _loss_range(mu, rate, reach) / spacing
    at = np.arange(math.floor(low) - 1, math.ceil(high) + 2)
    # The outputs, in deviations of the noise, that have these losses.
    unsampled = np.exp(special.log1p(-rate) - spacing * at).clip(max=1)
    cuts = (spacing * at + np.log1p(-unsampled) - math.log(rate)) / mu + mu / 2
    without, sampled = (
        np.where(z[:-1] > 0, -np.diff(special.ndtr(-z)), np.diff(special.ndtr(z))).clip(0)
        for z in (cuts, cuts - mu)
    )
    own, other = (1 - rate) * without + rate * sampled, without
    if not present:
        at, own, other = -at[::-1], other[::-1], own[::-1]
    upper = ((own - np.exp(np.log(other) + spacing * at[:-1])) / -math.expm1(-spacing)).clip(0, own)
    return at, np.log(np.append(own - upper, 0) + np.append(0, upper)) + STEP_ROUNDING


def _least(function: Callable[[float], float]) -> tuple[float, float]:
    """About the least value over positive numbers, and where that is."""
    found = optimize.minimize_scalar(
        lambda x: function(math.exp(x)), bounds=(-12, 16), options={"xatol": 0.02}
    )
    return float(found.fun), math.exp(found.x)
