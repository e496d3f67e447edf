"""The frozen list of mechanisms: the one source for what runs and for what the label says."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, assert_never

from pydantic import BaseModel, Field

from privorl.errors import PrivorlError
from privorl.privacy import renyi, second_accountant
from privorl.privacy.accountant import Steps, composed_epsilon, gaussian_epsilon

Unit = Literal["transition", "trajectory", "person"]
# Below this multiplier a mechanism protects next to nothing, however large the budget is.
SMALLEST_NOISE = 0.25
# The accountants' time and rounding grow with these. No release has ever verified with more.
MOST_MECHANISMS, MOST_STEPS = 64, 10**7


class OverBudgetError(PrivorlError, ValueError):
    pass


class Budget(BaseModel, frozen=True):
    unit: Unit
    epsilon: float
    delta: float
    # Orders, each with a Rényi divergence that a ledger was charged and the plan must not pass.
    divergences: tuple[tuple[int, float], ...] = ()
    # Each adds the whole planned noise, so together they have the root of this times as much.
    sites: int = 1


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

    def noise_on_all(self, name: str) -> float:
        """The multiplier of a mechanism that meets all the data once."""
        mechanism = self.gaussian(name)
        if (mechanism.sample_rate, mechanism.steps) != (1, 1):
            raise ValueError(f'"{name}" is planned for training, so it cannot sum over all the data.')
        return mechanism.noise_multiplier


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


def check_size(mechanisms: Sequence[Mechanism]) -> None:
    steps = sum(m.steps for m in by_kind(mechanisms)[1])
    if len(mechanisms) > MOST_MECHANISMS or steps > MOST_STEPS:
        raise OverBudgetError(
            f"more than {MOST_MECHANISMS} mechanisms or {MOST_STEPS:,} steps cannot be checked"
        )


def total_epsilon(mechanisms: Sequence[Mechanism], delta: float) -> float:
    """An upper bound on ε. Fixed steps add up, and the Gaussian ones compose at the δ that is left."""
    fixed, gaussians = by_kind(mechanisms)
    epsilon, delta = sum(m.epsilon for m in fixed), delta - sum(m.delta for m in fixed)
    if not gaussians and delta >= 0:
        return epsilon
    if delta < 1e-305 or any(m.noise_multiplier < 1e-3 for m in gaussians):
        return math.inf
    parts = as_steps(gaussians)
    return epsilon + (
        composed_epsilon(parts, delta) if parts[0][1] < 1 else gaussian_epsilon(parts[0][0], delta)
    )


def as_steps(gaussians: Sequence[Gaussian]) -> list[Steps]:
    """The sampled ones, and then one for all those on all the data, whose squares of μ add up exactly."""
    # Raising a tiny μ or rate only raises the bound.
    parts = [(max(1 / m.noise_multiplier, 1e-8), max(m.sample_rate, 1e-9), m.steps) for m in gaussians]
    mu = math.sqrt(sum(steps * each**2 for each, rate, steps in parts if rate == 1))
    return [part for part in parts if part[1] < 1] + [(mu, 1.0, 1)] * (mu > 0)


def total_divergence(mechanisms: Sequence[Mechanism], order: int) -> float:
    """It holds but for an event whose chance is the fixed steps' δ."""
    fixed, gaussians = by_kind(mechanisms)
    sampled = (m.steps * renyi.of_gaussian(m.noise_multiplier, m.sample_rate, order) for m in gaussians)
    return sum(sampled) + sum(renyi.of_pure(m.epsilon, order) for m in fixed)


def freeze(budget: Budget, mechanisms: Sequence[Mechanism]) -> Plan:
    """Accounts for the mechanisms, whoever proposed them, and refuses more than the budget."""
    if len({m.name for m in mechanisms}) < len(mechanisms):
        raise ValueError("Each mechanism of a plan needs a name of its own.")
    epsilon = None if math.isinf(budget.epsilon) else _checked_epsilon(budget, mechanisms)
    if not all(total_divergence(mechanisms, order) <= most for order, most in budget.divergences):
        raise OverBudgetError("These mechanisms have a larger Rényi divergence than the ledger was charged.")
    return Plan(unit=budget.unit, epsilon=epsilon, delta=budget.delta, mechanisms=tuple(mechanisms))


def _checked_epsilon(budget: Budget, mechanisms: Sequence[Mechanism]) -> float:
    """Our accountant's ε, if it is within the budget and Opacus does not refute it."""
    check_size(mechanisms)
    epsilon = total_epsilon(mechanisms, budget.delta)
    if not epsilon <= budget.epsilon:
        raise OverBudgetError(f"These mechanisms cost ε = {epsilon:g}, and the budget is {budget.epsilon:g}.")
    fixed, gaussians = by_kind(mechanisms)
    if gaussians and second_accountant.refutes(
        tuple((m.noise_multiplier, m.sample_rate, m.steps) for m in gaussians),
        epsilon - sum(m.epsilon for m in fixed),
        budget.delta - sum(m.delta for m in fixed),
    ):
        raise OverBudgetError(
            f"privorl's accountant gives ε = {epsilon:g} for this plan, which is below Opacus's lower bound, "
            "so the plan does not run. One of the two has a fault. Please report it, with the settings."
        )
    return epsilon
