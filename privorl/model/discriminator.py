"""The critic that models of format 1 and 2 may hold: a classifier of real against synthetic states."""

import torch
from torch import Tensor, nn
from torch.nn.functional import hardswish

from privorl.model.generator import Featurizer
from privorl.model.networks import Residual, output_layer
from privorl.model.random import Random

WIDTH, BINS = 48, 40


class Discriminator(nn.Module):
    # Bins of its logits, the density ratio in each, and the logit below which a state cannot occur.
    edges: Tensor
    ratios: Tensor
    floor: Tensor

    def __init__(self, featurizer: Featurizer) -> None:
        super().__init__()
        self.featurizer = featurizer
        self.first = nn.Linear(featurizer.features(featurizer.blank(1)[0]).shape[-1], WIDTH)
        self.body = Residual(WIDTH, 1)
        self.last = output_layer(WIDTH, 1)
        self.register_buffer("edges", torch.zeros(BINS - 1))
        self.register_buffer("ratios", torch.ones(BINS))
        self.register_buffer("floor", torch.tensor(-torch.inf))
        self.to(featurizer.device)

    @torch.no_grad()
    def logits(self, states: Tensor) -> Tensor:
        return self.last(hardswish(self.body(self.first(self.featurizer.features(states)))))[..., 0]

    def ratio(self, states: Tensor) -> Tensor:
        return self.ratios[torch.bucketize(self.logits(states), self.edges)]

    def allows(self, states: Tensor, random: Random) -> Tensor:
        return self.logits(states) > self.floor
