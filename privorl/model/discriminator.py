"""A classifier of real against synthetic states, whose verdicts remove states that cannot occur."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import hardswish, softplus

from privorl.model.generator import Featurizer
from privorl.model.networks import Residual, output_layer, rows

WIDTH = 48
BINS = 40
# A state is impossible where real data is this much rarer than synthetic data...
IMPOSSIBLE_RATIO = 0.35
# ...unless that rules out more than these shares of the real and of the synthetic states.
MOST_REAL_LOST, MOST_SYNTHETIC_LOST = 0.04, 0.65
# Telling nearly every sample from real data takes a quirk, and rejecting by that only distorts.
HOPELESS = 0.82


class Discriminator(nn.Module):
    edges: Tensor
    ratios: Tensor
    floor: Tensor

    def __init__(self, featurizer: Featurizer) -> None:
        super().__init__()
        self.featurizer = featurizer
        self.first = nn.Linear(featurizer.features(featurizer.blank(1)[0]).shape[-1], WIDTH)
        self.body = Residual(WIDTH, 1)
        self.last = output_layer(WIDTH, 1)
        # Clipping leaves logits badly calibrated, so they are read through a histogram of real logits.
        self.register_buffer("edges", torch.zeros(BINS - 1))
        self.register_buffer("ratios", torch.ones(BINS))
        self.register_buffer("floor", torch.tensor(-torch.inf))
        self.to(featurizer.device)

    def logits(self, states: Tensor) -> Tensor:
        return self.last(hardswish(self.body(self.first(self.featurizer.features(states)))))[..., 0]

    def forward(self, real: Tensor, synthetic: Tensor, weights: Tensor) -> Tensor:
        """One loss for each unit. Each brings its own synthetic states, so that clipping favours no side."""
        of_real, of_synthetic = self.logits(rows(torch.cat([real, synthetic.to(real.dtype)], 1))).chunk(2, 1)
        return weights * (softplus(-of_real) + softplus(of_synthetic)).mean(1)

    @torch.no_grad()
    def bins(self, states: Tensor) -> Tensor:
        return torch.cat([torch.bucketize(self.logits(part), self.edges) for part in states.split(16384)])

    @torch.no_grad()
    def set_edges(self, synthetic: Tensor) -> None:
        """Each bin then holds the same share of synthetic states."""
        logits = torch.cat([self.logits(part) for part in synthetic.split(16384)]).sort().values
        # Off the logits: discrete states tie there, and rounding varies with a row's place in a batch.
        self.edges.copy_(logits[torch.arange(1, BINS) * len(logits) // BINS] + 1e-3)

    def calibrate(self, real: np.ndarray, noise: float, synthetic: np.ndarray) -> bool:
        """From histograms of real states (noisy) and synthetic ones. Says whether it is of use."""
        from scipy.optimize import isotonic_regression

        synthetic = synthetic / synthetic.sum() + 1e-9
        ratios = isotonic_regression(real / max(real.sum(), 1) / synthetic, weights=synthetic).x.clip(0)
        ratios /= max(ratios @ synthetic, 1e-9)
        if synthetic[ratios < IMPOSSIBLE_RATIO].sum() > HOPELESS:
            return False
        doubt = 1.5 * noise * np.sqrt(np.arange(1, BINS + 1)) / max(real.sum(), 1)
        impossible = (
            (ratios < IMPOSSIBLE_RATIO)
            & (np.cumsum(ratios * synthetic) <= MOST_REAL_LOST + doubt)
            & (np.cumsum(synthetic) <= MOST_SYNTHETIC_LOST)
        )
        self.ratios.copy_(torch.from_numpy(ratios))
        self.floor.fill_(-torch.inf)
        if impossible.any():
            self.floor.copy_(self.edges[np.flatnonzero(impossible)[-1]])
        return True

    @torch.no_grad()
    def allows(self, states: Tensor) -> Tensor:
        return self.logits(states) > self.floor

    @torch.no_grad()
    def ratio(self, states: Tensor) -> Tensor:
        """How much more often states like these occur in real data than in synthetic data."""
        return self.ratios[self.bins(states)]
