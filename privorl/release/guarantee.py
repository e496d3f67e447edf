"""What a plan implies: the best attack, the guarantee at other scales, and the Rényi curve."""

import decimal
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from pydantic import BaseModel, Field

from privorl.privacy.accountant import loss_distribution
from privorl.privacy.plan import SMALLEST_NOISE, Fixed, Gaussian, Plan, Unit, as_steps, total_divergence
from privorl.release import earlier

FALSE_POSITIVE_RATE = 0.01
RENYI_ORDERS = (2, 3, 4, 6, 8, 12, 16, 32, 64)
# Past this ε the accountant's grid is large, and the attacker is all but certain anyway.
LARGEST_PROFILE_EPSILON = 100
USELESS_RATE = 0.99
# The chance that is cut off from a privacy profile, or lost to rounding.
PROFILE_ERROR = 1e-7
TWO_VERSIONS = (
    "which of two versions of {} was used, such as with or without one step. That is one {} removed and one "
    "added, so the bound is weaker"
)
OBSERVATION = (
    "the value of one observation. It ends one transition and starts the next, so changing it removes two "
    "transitions and adds two"
)


class Claim(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    pass


class AttackBound(Claim, frozen=True):
    """No test of whether one unit was in the data does better."""

    false_positive_rate: float = Field(gt=0, lt=1)
    true_positive_rate: float


class GroupBound(Claim, frozen=True):
    """The guarantee for something that takes `units` additions and removals. None means no bound."""

    what: str
    units: int | None = Field(None, ge=1)
    epsilon: float | None = None
    delta: float | None = None
    true_positive_rate: float | None = None
    vacuous: bool = True


class Renyi(Claim, frozen=True):
    """Holds but for an event of probability `delta`, which is that of the fixed steps."""

    orders: tuple[int, ...]
    divergences: tuple[float, ...]
    delta: float


def round_up(value: float, digits: int = 4) -> float:
    """A bound that is shown with fewer digits must not get smaller."""
    return float(decimal.Context(digits, decimal.ROUND_CEILING).create_decimal(str(value)))


def terms(epsilon: float, delta: float, relation: str = "=") -> str:
    """ε and δ as the card and the prompts show them, rounded up."""
    return f"ε {relation} {round_up(epsilon):g}, δ {relation} {round_up(delta):g}"


@functools.lru_cache(maxsize=16)  # writing, verifying and publishing all ask about one plan
def attack_curve(plan: Plan) -> Callable[[float], float]:
    """An upper bound on any attacker's true-positive rate, as a function of the false-positive rate."""
    assert plan.epsilon is not None
    epsilon = plan.epsilon
    fixed_epsilon, fixed_delta = _fixed(plan)
    gaussians = [m for m in plan.mechanisms if isinstance(m, Gaussian)]
    profiles = [_profile(gaussians, epsilon, present) for present in (True, False)]

    def bound(rate: float) -> float:
        plain = _grow(rate, epsilon) + plan.delta
        # By basic composition, the fixed steps multiply each line's slope and add to its offset.
        rate = _grow(rate, fixed_epsilon)
        best = max(np.min(slopes * rate + offsets, initial=1) for slopes, offsets in profiles)
        return float(min(1, plain, best + fixed_delta))

    return bound


def group(
    plan: Plan, curve: Callable[[float], float], what: str, units: int | None, rate: float
) -> GroupBound:
    """Group privacy: k units have (kε, δ(1 + e^ε + … + e^((k - 1)ε))), and the curve applies k times."""
    if units is None:
        return GroupBound(what=what)
    assert plan.epsilon is not None
    for _ in range(min(units, 1000)):
        rate = curve(rate)
        if rate >= USELESS_RATE and units > 1:
            break
    if units > 1 and (rate >= USELESS_RATE or units > 1000):
        rate = 1.0
    epsilon = max(plan.epsilon, 1e-12)
    terms = math.expm1(-units * epsilon) / math.expm1(-epsilon)
    delta = _grow(plan.delta * terms, (units - 1) * epsilon)
    return GroupBound(
        what=what,
        units=units,
        epsilon=units * plan.epsilon,
        delta=delta,
        true_positive_rate=rate,
        vacuous=delta >= 1 or rate >= USELESS_RATE,
    )


def groups(
    unit: Unit, steps_per_episode: float | None, label_format: int, sites: int = 1
) -> list[tuple[str, int | None]]:
    """The scales worth stating. Changing part of a unit removes it and adds another, which counts two."""
    if sites > 1:
        twice = "a person who is at two sites" if unit == "person" else "one unit that two sites both hold"
        return [*groups(unit, steps_per_episode, label_format), (twice, 2)]
    if unit == "person":
        versions = TWO_VERSIONS.format("a person's record", "record")
        return [
            ("one person, with all their episodes and steps", 1),
            (versions if label_format > 2 else earlier.PART_OF_PERSON, 2),
            ("10 people", 10),
        ]
    if unit == "trajectory":
        versions = TWO_VERSIONS.format("an episode", "episode")
        return [
            ("one episode, with all its steps", 1),
            (versions if label_format > 2 else earlier.PART_OF_EPISODE, 2),
            ("a person with 2 episodes", 2),
            ("a person with 10 episodes", 10),
            ("a person with any number of episodes", None),
        ]
    result: list[tuple[str, int | None]] = [
        ("one step (a transition)", 1),
        earlier.OBSERVATION.get(label_format, (OBSERVATION, 4)),
        ("10 steps", 10),
    ]
    if steps_per_episode is not None:
        steps = max(1, math.ceil(steps_per_episode))
        result.append((f"an episode of {steps:,} steps, about the mean length", steps))
    return [*result, ("an episode of any length", None), ("a person", None)]


def renyi(plan: Plan, orders: Sequence[int] = RENYI_ORDERS) -> Renyi:
    divergences = tuple(total_divergence(plan.mechanisms, order) for order in orders)
    return Renyi(orders=tuple(orders), divergences=divergences, delta=_fixed(plan)[1])


def _fixed(plan: Plan) -> tuple[float, float]:
    fixed = [m for m in plan.mechanisms if isinstance(m, Fixed)]
    return math.fsum(m.epsilon for m in fixed), math.fsum(m.delta for m in fixed)


def _grow(probability: float, epsilon: float) -> float:
    """min(1, probability · e^ε), without overflow."""
    return min(1.0, probability * math.exp(min(epsilon, 700)))


def _profile(mechanisms: Sequence[Gaussian], epsilon: float, present: bool) -> tuple[np.ndarray, np.ndarray]:
    """Lines with P(S | one neighbour) ≤ slope · P(S | the other) + offset for every event S."""
    noise = min((m.noise_multiplier for m in mechanisms), default=0)
    if epsilon > LARGEST_PROFILE_EPSILON or noise < SMALLEST_NOISE:
        return np.empty(0), np.empty(0)
    spacing = max(epsilon, 1e-3) / 200 / math.sqrt(100 + sum(m.steps for m in mechanisms))
    loss, mass = loss_distribution(as_steps(mechanisms), spacing, present, PROFILE_ERROR)

    # δ(t) = E[max(0, 1 - e^(t - loss))], for about 2,000 values of t at once.
    loss, mass = loss[loss > -8], mass[loss > -8]
    above, weighted = (np.cumsum(x[::-1])[::-1] for x in (mass, mass * np.exp(-loss)))
    last = int(np.searchsorted(loss, 8))
    at = slice(0, last, max(1, last // 2000))
    return np.exp(loss[at]), np.maximum(above[at] - np.exp(loss[at]) * weighted[at], 0) + PROFILE_ERROR
