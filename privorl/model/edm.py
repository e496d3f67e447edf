"""EDM (Karras et al. 2022) for standardised data, with two departures.

EDM fixes the data's mean at 0 and its deviation σ_data in c_skip and c_out. Here the network also gives both
for each element, starting from 0 and 1. Dynamics are often nearly deterministic, and with a fixed σ_data the
network would have to amplify tiny errors by 1 / σ, which leaves little of a clipped gradient for the rest.

The samplers solve EDM's probability flow dx/dσ = (x - D(x; σ)) / σ in the angle θ = arctan σ. Then
c_in = cos θ, and the network's input y = c_in · x follows dy/dθ = (y cos θ - D) / sin θ. That is zero for
standard normal data, so few steps suffice.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from privorl.model.random import Random

# From the noisy values x and their σ to three outputs for each element. It scales x by c_in itself.
Network = Callable[[Tensor, Tensor], Tensor]
# For sampling: from y and θ to the three outputs, each shaped like y.
AtAngle = Callable[[Tensor, float], Sequence[Tensor]]
OUTPUTS = 3
P_MEAN, P_STD = -0.7, 1.2
SIGMA_MIN, SIGMA_MAX, RHO = 0.04, 12.0, 5 / 3
# Caps EDM's loss weight at low noise (as in Hang et al. 2023).
WEIGHT_FLOOR = 0.2


def c_in(sigma: Tensor) -> Tensor:
    return (1 + sigma.square()).rsqrt()


def c_noise(sigma: Tensor) -> Tensor:
    return sigma.log() / 4


def denoise(network: Network, x: Tensor, sigma: Tensor) -> Tensor:
    """D(x; σ) = mean + c_skip · (x - mean) + c_out · F, their equation 7 about a learned mean."""
    mean, half_log_sigma_data, residual = network(x, sigma).chunk(OUTPUTS, -1)
    # σ_data² / (σ² + σ_data²), in a form that cannot overflow.
    c_skip = torch.sigmoid(2 * (2 * half_log_sigma_data - sigma.log()).clamp(-15, 15))
    c_out = sigma * c_skip.sqrt()
    return torch.lerp(mean, x, c_skip) + c_out * residual


def squared_error(network: Network, clean: Tensor, random: Random) -> Tensor:
    """Their equation 8, for each element of (unit, fragment, step, feature). Their λ(σ) is 1 / (σ c_in)²."""
    sigma = torch.exp(P_MEAN + P_STD * random.normal(*clean.shape[:2], 1, 1))
    error = denoise(network, clean + sigma * random.normal(*clean.shape), sigma) - clean
    return error.square() / ((sigma * c_in(sigma)).square() + WEIGHT_FLOOR**2)


def schedule(steps: int, rho: float = RHO) -> list[float]:
    """Their equation 5, in θ. The larger `rho`, the more steps crowd toward low noise."""
    first, last = (math.atan(sigma) ** (1 / rho) for sigma in (SIGMA_MAX, SIGMA_MIN))
    return [(first + (last - first) * n / (steps - 1)) ** rho for n in range(steps)]


def multistep(network: AtAngle, noise: Tensor, angles: Sequence[float]) -> Tensor:
    """Second-order Adams-Bashforth, one call a step."""
    y, earlier = noise, None
    for n in range(len(angles) - 1):
        slope = _slope(network, y, angles[n])
        stride = angles[n] - angles[n + 1]
        bend = 0 if earlier is None else stride**2 / (2 * (angles[n - 1] - angles[n]))
        y = y.add(slope, alpha=stride + bend)
        if earlier is not None:
            y.sub_(earlier, alpha=bend)
        earlier = slope
    return _denoise_at(network, y, angles[-1])


def heun(network: AtAngle, noise: Tensor, angles: Sequence[float]) -> Tensor:
    """Their algorithm 1, which the PrivORL paper uses: two calls a step."""
    y = noise
    for now, then in itertools.pairwise(angles):
        slope = _slope(network, y, now)
        y = y + (now - then) * (slope + _slope(network, y + (now - then) * slope, then)) / 2
    return _denoise_at(network, y, angles[-1])


SAMPLERS = {"multistep": multistep, "heun": heun}


def _denoise_at(network: AtAngle, y: Tensor, angle: float) -> Tensor:
    """`denoise`, in the few operations that one σ for all rows and no gradient allow."""
    sigma, (mean, half_log_sigma_data, residual) = math.tan(angle), network(y, angle)
    c_skip = half_log_sigma_data.mul(4).sub_(2 * math.log(sigma)).clamp_(-30, 30).sigmoid_()
    return mean.lerp(y / math.cos(angle), c_skip).addcmul_(c_skip.sqrt_(), residual, value=sigma)


def _slope(network: AtAngle, y: Tensor, angle: float) -> Tensor:
    """-dy/dθ."""
    return _denoise_at(network, y, angle).sub_(y, alpha=math.cos(angle)).div_(math.sin(angle))
