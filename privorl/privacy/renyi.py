"""Rényi divergences at whole orders, and the limit that a run keeps to whichever count it draws."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import optimize, special

from privorl.privacy.accountant import gaussian_epsilon


def of_pure(epsilon: float, order: int) -> float:
    """An ε-DP step has at most ε, and at most αε²/2 (Bun and Steinke 2016)."""
    return min(epsilon, order * epsilon**2 / 2)


def of_gaussian(noise_multiplier: float, sample_rate: float, order: int) -> float:
    """One step on a Poisson sample. It bounds both directions (Mironov, Talwar and Zhang 2019)."""
    if not noise_multiplier:
        return math.inf
    if sample_rate == 1:
        return order / (2 * noise_multiplier**2)
    # log E[e^(k(k - 1) / 2σ²)] / (α - 1), for a binomial k. Opacus has this too, but verify loads no torch.
    k = np.arange(2, order + 1)
    log_choices = special.gammaln(order + 1) - special.gammaln(k + 1) - special.gammaln(order - k + 1)
    log_chances = log_choices + k * math.log(sample_rate) + (order - k) * math.log1p(-sample_rate)
    exponents = k * (k - 1) / 2 / noise_multiplier / noise_multiplier
    # The mean is taken of e^x - 1, so that rounding cannot erase a tiny divergence, which many steps add up.
    with np.errstate(divide="ignore"):
        excess = special.logsumexp(log_chances + exponents + np.log(-np.expm1(-exponents)))
    return float(np.logaddexp(0, excess)) / (order - 1)


def conversion(order: int, delta: float) -> float:
    """A divergence plus this is an ε at this δ (Canonne, Kamath and Steinke 2020, proposition 12)."""
    return math.log1p(-1 / order) - math.log(delta * order) / (order - 1)


def allowance(epsilon: float, delta: float, pure: Sequence[float], order: int) -> float:
    """The divergence of these pure steps, and of one Gaussian mechanism with the rest of (ε, δ)."""
    rest = epsilon - sum(pure)
    mu = optimize.brentq(
        lambda mu: gaussian_epsilon(mu, delta) - rest, 1e-5 * min(rest, 1), 2 * rest**0.5 + 10
    )
    return of_gaussian(1 / mu, 1, order) + sum(of_pure(each, order) for each in pure)
