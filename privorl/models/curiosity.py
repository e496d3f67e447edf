"""Random network distillation (Burda et al. 2018) picks the model's most novel samples to train on."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from privorl.models.block import Examples
from privorl.models.fragments import Corpus
from privorl.models.generator import Batch, Generator
from privorl.models.random import Random, below
from privorl.models.rollout import unjudged

POOL_STEPS = 8192
CHOSEN_SHARE = 0.25
# Pools drawn in the course of one training.
POOLS = 10
PREDICTOR_UPDATES = 40


def random_rows(corpus: Corpus, count: int, random: Random) -> np.ndarray:
    return below(corpus.data.steps, count, random).cpu().numpy()


def single_fragments(corpus: Corpus, rows: np.ndarray) -> Batch:
    """A batch in which each fragment is a unit, as it may be for data that needs no protection."""
    starts = corpus.data.offsets[corpus.episode_of(rows)] if corpus.vocabulary.linked else rows
    return corpus.batch(starts[:, None], rows[:, None])


def joined(first: Batch, second: Batch) -> Batch:
    starts, steps = (
        Examples(*map(torch.cat, zip(a, b, strict=True))) for a, b in zip(first[:2], second[:2], strict=True)
    )
    return Batch(starts, steps, torch.cat([first.weights, second.weights]))


class Curiosity:
    """Sees nothing but the model's own samples, so it may also serve a model that is already private."""

    def __init__(self, model: Generator, steps: int, random: Random) -> None:
        self.model, self.random = model, random
        self.period = max(25, steps // POOLS)
        self.networks: tuple[nn.Module, nn.Module] | None = None
        self.pool: Corpus | None = None
        self.chosen = np.zeros(0, np.int64)

    def batch(self, step: int, count: int) -> Batch:
        if self.pool is None or step % self.period == 0:
            self._refresh()
        assert self.pool is not None
        return single_fragments(
            self.pool, self.chosen[below(len(self.chosen), count, self.random).cpu().numpy()]
        )

    def _refresh(self) -> None:
        vocabulary = self.model.vocabulary
        count = POOL_STEPS / (vocabulary.encoding.mean_length if vocabulary.linked else 1)
        self.pool = Corpus(unjudged(self.model, math.ceil(count), self.random), vocabulary)
        rows = np.arange(self.pool.data.steps)
        scores = vocabulary.state.scores(self.pool.states(rows))
        features = torch.cat(
            [scores, self.pool.fragments(rows[:, None]).values[:, 0, 0], scores.new_ones(len(rows), 1)], 1
        )
        self._learn(features)
        with torch.no_grad():
            ranked = self.novelty(features).argsort(descending=True)
        self.chosen = ranked[: max(1, round(CHOSEN_SHARE * len(rows)))].cpu().numpy()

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
