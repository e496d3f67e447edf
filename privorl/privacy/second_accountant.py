"""What Opacus says of a plan: whether our accountant's ε is too low."""

import functools
import importlib
import logging
import math
import warnings
from collections.abc import Sequence
from types import ModuleType

import numpy as np

# A mechanism's noise multiplier, sample rate and steps.
Mechanism = tuple[float, float, int]
# The error that Opacus is allowed, as a share of ε. It is larger where the grid would pass MOST_POINTS.
EPSILON_ERROR, MOST_POINTS = 0.005, 2**19
# Each step's rounding in a plain FFT can add about this much to δ, so it sees no δ that is much smaller.
ROUNDING = 1e-14


@functools.lru_cache(maxsize=16)
def refutes(mechanisms: tuple[Mechanism, ...], epsilon: float, delta: float) -> bool:
    """Whether ε is below the lower bound of Opacus's PRV accountant (Gopi, Lee and Wutschitz 2021).

    A δ that is too small for it is raised. The lower bound then still holds, but is looser.
    """
    mechanisms = _merged(mechanisms)
    delta += ROUNDING * (100 + sum(steps for *_, steps in mechanisms))
    delta_error = delta / 1000
    # Opacus warns of its own choice of Rényi orders, and of logarithms in branches that it discards.
    with warnings.catch_warnings(action="ignore"):
        losses, chances, epsilon_error = _composed(mechanisms, EPSILON_ERROR * epsilon, delta_error)
    # Opacus's own search for ε takes e^loss, which overflows at a large ε. This asks the same at one point.
    above = losses > epsilon + epsilon_error
    estimate = chances[above] @ -np.expm1(epsilon + epsilon_error - losses[above])
    return not estimate - delta_error <= delta


def _merged(mechanisms: Sequence[Mechanism]) -> tuple[Mechanism, ...]:
    """Single sums over all the data are exactly one such sum, which saves a convolution for each."""
    precision = sum(noise**-2 for noise, rate, steps in mechanisms if rate == steps == 1)
    others = tuple((noise, rate, steps) for noise, rate, steps in mechanisms if not rate == steps == 1)
    return (*others, (precision**-0.5, 1.0, 1)) if precision else others


def _composed(
    mechanisms: Sequence[Mechanism], epsilon_error: float, delta_error: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """The privacy losses, their chances and the error in ε, as in PRVAccountant but on a bounded grid."""
    prv = _opacus_prv()
    variables = [prv.PoissonSubsampledGaussianPRV(rate, noise) for noise, rate, _ in mechanisms]
    steps = [steps for *_, steps in mechanisms]
    reach = prv.compute_safe_domain_size(variables, steps, epsilon_error, delta_error)
    error_per_spacing = math.sqrt(sum(steps) * math.log(12 / delta_error) / 2)
    spacing = max(epsilon_error / error_per_spacing, 2 * reach / MOST_POINTS)
    domain = prv.Domain.create_aligned(-reach, reach, spacing)
    truncated = (prv.TruncatedPrivacyRandomVariable(v, domain.t_min, domain.t_max) for v in variables)
    total = prv.compose_heterogeneous([prv.discretize(v, domain) for v in truncated], steps)
    return total.domain.ts, total.pmf, spacing * error_per_spacing


@functools.cache
def _opacus_prv() -> ModuleType:
    """Imported late, since that takes seconds."""
    # Opacus calls logging.basicConfig, which leaves the calling program's logging alone if it has a handler.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        return importlib.import_module("opacus.accountants.analysis.prv")
    finally:
        logging.root.removeHandler(placeholder)
