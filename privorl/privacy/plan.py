"""The frozen list of mechanisms: the one source for what runs and for what the label says."""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, Literal, assert_never

from pydantic import BaseModel, Field
from scipy.optimize import brentq

from privorl.privacy.accountant import composed_epsilon, gaussian_epsilon

Unit = Literal["transition", "trajectory", "person"]
# Below this multiplier a mechanism protects next to nothing, however large the budget is.
SMALLEST_NOISE = 0.25


class Budget(BaseModel, frozen=True):
    unit: Unit
    epsilon: float
    delta: float


class Fixed(BaseModel, frozen=True, extra="forbid"):
    """A step whose result decides later parameters. Its ε and δ are added to the rest."""

    name: str
    kind: Literal["fixed"] = "fixed"
    epsilon: float = Field(ge=0, allow_inf_nan=False)
    delta: float = Field(0.0, ge=0, lt=1)


class Gaussian(BaseModel, frozen=True, extra="forbid"):
    """Noised sums over Poisson samples. The multiplier is relative to the whole L2 sensitivity."""

    name: str
    kind: Literal["gaussian"] = "gaussian"
    noise_multiplier: float = Field(ge=0, allow_inf_nan=False)
    sample_rate: float = Field(1.0, gt=0, le=1)
    steps: int = Field(1, ge=1)


Mechanism = Annotated[Fixed | Gaussian, Field(discriminator="kind")]


class Plan(BaseModel, frozen=True, extra="forbid"):
    unit: Unit
    # None for a run without privacy, whose multipliers are all zero.
    epsilon: float | None
    delta: float
    mechanisms: tuple[Mechanism, ...]

    @property
    def private(self) -> bool:
        return self.epsilon is not None

    def has(self, name: str) -> bool:
        """A resumed run keeps the plan of the version that began it, which may lack today's mechanisms."""
        return any(m.name == name for m in self.mechanisms)

    def gaussian(self, name: str) -> Gaussian:
        (found,) = (m for m in self.mechanisms if isinstance(m, Gaussian) and m.name == name)
        return found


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


def by_kind(mechanisms: Sequence[Mechanism]) -> tuple[list[Fixed], list[Gaussian]]:
    """All accounting starts here, so that a kind which it does not know is an error, never free."""
    fixed, gaussians = [], []
    for mechanism in mechanisms:
        match mechanism:
            case Fixed():
                fixed.append(mechanism)
            case Gaussian():
                gaussians.append(mechanism)
            case _:
                assert_never(mechanism)
    return fixed, gaussians


def total_epsilon(mechanisms: Sequence[Mechanism], delta: float) -> float:
    """An upper bound on ε. Fixed steps add up, and the Gaussian ones compose at the δ that is left."""
    fixed, gaussians = by_kind(mechanisms)
    epsilon, delta = sum(m.epsilon for m in fixed), delta - sum(m.delta for m in fixed)
    if not gaussians and delta >= 0:
        return epsilon
    if delta < 1e-305 or any(m.noise_multiplier < 1e-3 for m in gaussians):
        return math.inf
    # Raising a tiny μ or rate only raises the bound. On all the data, squares of μ add up exactly.
    parts = [(max(1 / m.noise_multiplier, 1e-8), max(m.sample_rate, 1e-9), m.steps) for m in gaussians]
    mu = math.sqrt(sum(steps * each**2 for each, rate, steps in parts if rate == 1))
    if sampled := [part for part in parts if part[1] < 1]:
        return epsilon + composed_epsilon(sampled + [(mu, 1.0, 1)] * (mu > 0), delta)
    return epsilon + gaussian_epsilon(mu, delta)


def calibrate(budget: Budget, fixed: Sequence[Fixed], allocations: Sequence[Allocation]) -> Plan:
    """The least noise, to within 0.2% of ε, at which everything together stays inside (ε, δ)."""
    unit, epsilon, delta = budget.unit, budget.epsilon, budget.delta
    if len({*(m.name for m in fixed), *(a.name for a in allocations)}) < len(fixed) + len(allocations):
        raise ValueError("Each mechanism of a plan needs a name of its own.")
    if math.isinf(epsilon):
        return Plan(
            unit=unit, epsilon=None, delta=delta, mechanisms=tuple(a.at(math.inf) for a in allocations)
        )

    @functools.cache
    def at(log_mu: float) -> Plan:
        mechanisms: tuple[Mechanism, ...] = (*fixed, *(a.at(math.exp(log_mu)) for a in allocations))
        return Plan(unit=unit, epsilon=total_epsilon(mechanisms, delta), delta=delta, mechanisms=mechanisms)

    def excess(log_mu: float) -> float:
        return math.log(((at(log_mu).epsilon or 0) + 1e-9) / (0.999 * epsilon))

    low = high = math.log(gaussian_mu(epsilon, delta))
    while excess(low) > 0:
        low -= 0.3
    # Under a huge budget, every multiplier can reach its floor first.
    while excess(high) < 0 and at(high) != at(high + 0.3):
        high += 0.3
    plan = at(high if excess(high) <= 0 else brentq(excess, low, high, xtol=1e-4))
    return plan if (plan.epsilon or 0) <= epsilon else at(low)


def gaussian_mu(epsilon: float, delta: float) -> float:
    """Roughly one over the multiplier at which a single Gaussian mechanism spends (ε, δ)."""
    log = math.log(1 / delta)
    return 1.15 * math.sqrt(2) * (math.sqrt(log + epsilon) - math.sqrt(log))
