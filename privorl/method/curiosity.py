"""Random network distillation (Burda et al. 2018) picks the most novel synthetic states to train on."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from privorl.model.conditional import Examples
from privorl.model.fragments import FragmentDataset
from privorl.model.generator import Batch, Generator
from privorl.model.random import Random, below
from privorl.sampling.pilot import draw_pilot

POOL_STEPS = 8192
CHOSEN_SHARE = 0.5
# Pools drawn in the course of one training.
POOLS = 4
PREDICTOR_UPDATES = 40


def concatenate_batches(first: Batch, second: Batch) -> Batch:
    starts, steps = (
        Examples(*map(torch.cat, zip(a, b, strict=True))) for a, b in zip(first[:2], second[:2], strict=True)
    )
    return Batch(starts, steps, torch.cat([first.weights, second.weights]))


class Curiosity:
    """Chooses the steps among `candidates` that are least like the `familiar` ones.

    With neither, both are the model's own samples, as in the paper. The most novel of those are its mistakes.
    """

    def __init__(
        self,
        model: Generator,
        steps: int,
        random: Random,
        familiar: FragmentDataset | None = None,
        candidates: FragmentDataset | None = None,
    ) -> None:
        self.model, self.random, self.familiar, self.candidates = model, random, familiar, candidates
        self.period = max(25, steps // POOLS)
        self.networks: tuple[nn.Module, nn.Module] | None = None
        self.pool: FragmentDataset | None = None
        self.chosen = np.zeros(0, np.int64)

    def batch(self, step: int, count: int) -> Batch:
        if self.pool is None or step % self.period == 0:
            self._refresh()
        assert self.pool is not None
        return self.pool.batch(self.chosen[below(len(self.chosen), count, self.random).cpu().numpy(), None])

    def mixed_into(self, batch: Batch, step: int, count: int) -> Batch:
        """Novel steps replace `count` others. The starts stay, or rare states would become common."""
        novel = self.batch(step, count).steps
        steps = (torch.cat([ours, theirs[count:]]) for ours, theirs in zip(novel, batch.steps, strict=True))
        return batch._replace(steps=Examples(*steps))

    def _refresh(self) -> None:
        featurizer = self.model.featurizer
        count = math.ceil(POOL_STEPS / (featurizer.encoding.mean_length if featurizer.autoregressive else 1))
        familiar = self.familiar or FragmentDataset(
            draw_pilot(self.model, count, self.random).episodes, featurizer
        )
        self.pool = self.candidates or familiar
        self._learn(self._some_states(familiar)[1])
        rows, features = self._some_states(self.pool)
        with torch.no_grad():
            ranked = self.novelty(features).argsort(descending=True)
        self.chosen = rows[ranked[: round(CHOSEN_SHARE * len(rows))].cpu().numpy()]

    def _some_states(self, dataset: FragmentDataset) -> tuple[np.ndarray, Tensor]:
        """Rows and their features. Of the state alone, so that what follows it is as likely as it was."""
        featurizer, data = self.model.featurizer, dataset.data
        rows = below(data.steps, POOL_STEPS, self.random).cpu().numpy()
        if dataset is self.candidates and featurizer.autoregressive:
            # Candidates are cut short, which must not teach the model that episodes are.
            whole = rows[~data.at_ends(~data.terminated)[rows]]
            rows = whole if len(whole) else rows
        return rows, featurizer.link(torch.from_numpy(data.observations[rows]).to(featurizer.device), None)

    def novelty(self, features: Tensor) -> Tensor:
        assert self.networks is not None
        predictor, target = self.networks
        return (predictor(features) - target(features).detach()).square().mean(1)

    def _learn(self, features: Tensor) -> None:
        if self.networks is None:
            self.networks = (_network(features), _network(features))
        optimiser = torch.optim.Adam(self.networks[0].parameters(), 3e-3)
        for _ in range(PREDICTOR_UPDATES):
            optimiser.zero_grad()
            self.novelty(features[below(len(features), 256, self.random)]).mean().backward()
            optimiser.step()


def _network(features: Tensor) -> nn.Module:
    return nn.Sequential(nn.Linear(features.shape[1], 64), nn.ReLU(), nn.Linear(64, 32)).to(features.device)
