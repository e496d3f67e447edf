"""Finds the least noise that a budget allows. It needs no trust: the curator accounts for the result."""

import functools
import math
from collections.abc import Sequence

from pydantic import BaseModel
from scipy.optimize import brentq

from privorl.data.layout import Layout
from privorl.privacy.plan import (
    SMALLEST_NOISE,
    Budget,
    Fixed,
    Gaussian,
    Mechanism,
    Plan,
    by_kind,
    total_divergence,
    total_epsilon,
)
from privorl.privacy.selection import fixed_steps, undeclared_columns


class Allocation(BaseModel, frozen=True):
    """A Gaussian mechanism that is yet to be calibrated, with its rough share of the Gaussian-DP μ²."""

    name: str
    share: float
    sample_rate: float = 1.0
    steps: int = 1

    def at(self, mu: float) -> Gaussian:
        # The Gaussian-DP limit (Bu et al. 2020) only divides the budget. The accountant checks the total.
        ratio = self.share * mu**2 / (self.sample_rate**2 * self.steps)
        noise = (ratio if self.sample_rate == 1 else math.log1p(ratio)) ** -0.5
        noise = float(f"{max(noise, SMALLEST_NOISE):.5g}") if math.isfinite(mu) else 0.0
        return Gaussian(
            name=self.name, noise_multiplier=noise, sample_rate=self.sample_rate, steps=self.steps
        )


def calibrated(layout: Layout, budget: Budget, allocations: Sequence[Allocation]) -> list[Gaussian]:
    """These mechanisms and the vote on categories, within what the fixed steps leave of the budget."""
    if (undeclared := undeclared_columns(layout)) and math.isfinite(budget.epsilon):
        allocations = [Allocation(name="categories", share=min(0.01 * undeclared, 0.04)), *allocations]
    return by_kind(calibrate(budget, fixed_steps(layout, budget), allocations).mechanisms)[1]


def calibrate(budget: Budget, fixed: Sequence[Fixed], allocations: Sequence[Allocation]) -> Plan:
    """The least noise, to within 0.2% of ε, at which everything together stays inside the budget."""
    unit, epsilon, delta = budget.unit, budget.epsilon, budget.delta
    if math.isinf(epsilon):
        return Plan(
            unit=unit, epsilon=None, delta=delta, mechanisms=tuple(a.at(math.inf) for a in allocations)
        )

    @functools.cache
    def at(log_mu: float) -> Plan:
        mechanisms: tuple[Mechanism, ...] = (*fixed, *(a.at(math.exp(log_mu)) for a in allocations))
        return Plan(unit=unit, epsilon=total_epsilon(mechanisms, delta), delta=delta, mechanisms=mechanisms)

    def excess(log_mu: float) -> float:
        plan = at(log_mu)
        shares = [total_divergence(plan.mechanisms, order) / most for order, most in budget.divergences]
        return math.log(max([((plan.epsilon or 0) + 1e-9) / epsilon, *shares]) / 0.999)

    low = high = math.log(gaussian_mu(epsilon, delta))
    while excess(low) > 0:
        low -= 0.3
    # Under a huge budget, every multiplier can reach its floor first.
    while excess(high) < 0 and at(high) != at(high + 0.3):
        high += 0.3
    found = high if excess(high) <= 0 else brentq(excess, low, high, xtol=1e-4)
    return at(found if excess(found) < -math.log(0.999) else low)


def gaussian_mu(epsilon: float, delta: float) -> float:
    """Roughly one over the multiplier at which a single Gaussian mechanism spends (ε, δ)."""
    log = math.log(1 / delta)
    return 1.15 * math.sqrt(2) * (math.sqrt(log + epsilon) - math.sqrt(log))
