"""The frozen list of mechanisms: the one source for what runs and for what the label says."""

import math
import warnings
from collections.abc import Sequence
from typing import Annotated, Literal, assert_never

from pydantic import BaseModel, Field

from privorl.errors import InputError

Unit = Literal["transition", "trajectory", "person"]
ORDERS = (*(1 + n / 10 for n in range(1, 100)), *range(11, 64), 96, 128, 192, 256, 512, 1024)
# Below this multiplier the PRV accountant overflows, and above this ε its grid takes gigabytes.
SMALLEST_NOISE = 0.25
LARGEST_PRV_EPSILON = 400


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


def renyi_curve(mechanisms: Sequence[Mechanism], orders: Sequence[float] = ORDERS) -> list[float]:
    """The Rényi divergence at each order of the Gaussian mechanisms together."""
    from opacus.accountants.analysis.rdp import compute_rdp

    curves = [
        compute_rdp(q=m.sample_rate, noise_multiplier=m.noise_multiplier, steps=m.steps, orders=list(orders))
        for m in by_kind(mechanisms)[1]
    ]
    return [float(sum(curve[i] for curve in curves)) for i in range(len(orders))]


def total_epsilon(mechanisms: Sequence[Mechanism], delta: float) -> float:
    """An upper bound on ε. Fixed steps add up, and the Gaussian ones compose at the δ that is left."""
    from opacus.accountants import PRVAccountant
    from opacus.accountants.analysis.rdp import get_privacy_spent

    fixed, gaussians = by_kind(mechanisms)
    epsilon, delta = sum(m.epsilon for m in fixed), delta - sum(m.delta for m in fixed)
    history = [(m.noise_multiplier, m.sample_rate, m.steps) for m in gaussians]
    if not history and delta >= 0:
        return epsilon
    if delta <= 0 or any(noise == 0 for noise, _, _ in history):
        return math.inf

    with warnings.catch_warnings(action="ignore"):
        orders = [1.05, 1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1024]
        bound = max(
            0.0, get_privacy_spent(orders=orders, rdp=renyi_curve(mechanisms, orders), delta=delta)[0]
        )
        if 0 < bound < LARGEST_PRV_EPSILON and min(history)[0] >= SMALLEST_NOISE:
            accountant = PRVAccountant()
            accountant.history = _merged(history)
            try:
                # The slack is absolute, so it has to follow ε.
                tight = accountant.get_epsilon(delta, eps_error=max(bound / 250, 1e-3))
            except (RuntimeError, ValueError):
                tight = math.inf  # PRV gives up at a tiny δ; the Rényi bound still holds
            if tight >= 0:
                bound = min(bound, tight)
    return float(epsilon + bound)


def _merged(history: list[tuple[float, float, int]]) -> list[tuple[float, float, int]]:
    """Gaussian mechanisms on all the data compose exactly into one, which saves the accountant work."""
    precision = sum(steps / noise**2 for noise, rate, steps in history if rate == 1)
    if not 0 < precision <= SMALLEST_NOISE**-2:
        return history
    return [(precision**-0.5, 1.0, 1), *(entry for entry in history if entry[1] < 1)]


def calibrate(budget: Budget, fixed: Sequence[Fixed], allocations: Sequence[Allocation]) -> Plan:
    """The least noise, to within 1% of ε, at which everything together stays inside (ε, δ)."""
    unit, epsilon, delta = budget.unit, budget.epsilon, budget.delta
    if len({*(m.name for m in fixed), *(a.name for a in allocations)}) < len(fixed) + len(allocations):
        raise ValueError("Each mechanism of a plan needs a name of its own.")
    if math.isinf(epsilon):
        return Plan(
            unit=unit, epsilon=None, delta=delta, mechanisms=tuple(a.at(math.inf) for a in allocations)
        )

    before = sum(m.epsilon for m in fixed)
    aim = 0.996 * (epsilon - before)
    best: Plan | None = None
    safe, unsafe, mu = 0.0, math.inf, gaussian_mu(aim, delta)
    # ε is nearly a power of μ, so this takes about three runs of the accountant. SciPy's root finders need a
    # bracket and several times as many, and may stop on the unsafe side.
    for _ in range(30):
        mechanisms: tuple[Fixed | Gaussian, ...] = (*fixed, *(a.at(mu) for a in allocations))
        spent = total_epsilon(mechanisms, delta)
        if spent <= epsilon:
            stalled = best is not None and best.mechanisms == mechanisms
            best, safe = Plan(unit=unit, epsilon=spent, delta=delta, mechanisms=mechanisms), mu
            if spent >= 0.99 * epsilon or stalled:
                break
        else:
            unsafe = mu
        guess = mu * min(4, aim / max(spent - before, 1e-12)) ** 0.8
        mu = guess if safe < guess < unsafe else (safe + unsafe) / 2
    if best is None:
        raise _unreachable(budget)
    return best


def check_reachable(budget: Budget, fixed: Sequence[Fixed]) -> None:
    """The accountants have a floor, which at a tiny δ can lie above ε."""
    if (
        total_epsilon((*fixed, Gaussian(name="any", noise_multiplier=1e5)), budget.delta)
        > 0.9 * budget.epsilon
    ):
        raise _unreachable(budget)


def _unreachable(budget: Budget) -> InputError:
    return InputError(
        f"No amount of noise reaches ε = {budget.epsilon:g} at δ = {budget.delta:g}. Raise --eps or --delta."
    )


def gaussian_mu(epsilon: float, delta: float) -> float:
    """Roughly one over the multiplier at which a single Gaussian mechanism spends (ε, δ)."""
    log = math.log(1 / delta)
    return 1.15 * math.sqrt(2) * (math.sqrt(log + epsilon) - math.sqrt(log))
