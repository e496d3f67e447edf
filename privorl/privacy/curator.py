"""The only holder of sensitive rows. Whatever it returns has passed through a mechanism of the plan."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from privorl.config import Config
from privorl.data.episodes import Episodes
from privorl.estimation.lengths import estimate_lengths
from privorl.estimation.marginals import share_tables
from privorl.estimation.scales import estimate_scales
from privorl.models.discriminator import BINS, Critic
from privorl.models.encoding import Encoding
from privorl.models.fragments import Corpus
from privorl.models.generator import Batch, Generator, Vocabulary
from privorl.models.optimiser import Optimiser
from privorl.models.random import below
from privorl.privacy.census import CRITIC_ROWS, Census
from privorl.privacy.dpsgd import DpSgd, Losses
from privorl.privacy.noise import SecureStream
from privorl.privacy.statistics import Noisy, Table, Tabulate, noisy_tables
from privorl.privacy.units import Units
from privorl.runtime.cluster import Cluster

MOST_FRAGMENTS = 64
CRITIC_RATE = 0.025


class Curator:
    def __init__(self, data: Episodes, census: Census, config: Config, cluster: Cluster) -> None:
        self._units = Units(data.recode(census.layout), census.plan.unit)
        self._census, self._config, self._cluster = census, config, cluster
        self._used: set[str] = set()

    def _claim(self, name: str) -> None:
        if name in self._used:
            raise ValueError(f'The plan allows one run of "{name}".')
        self._used.add(name)

    def _measure(self, name: str, tabulate: Tabulate) -> Noisy:
        self._claim(name)
        return noisy_tables(self._units, tabulate, self._census.plan.gaussian(name))

    def estimate_encoding(self) -> Encoding:
        layout, scales = estimate_scales(self._census.layout, self._census.count, self._measure)
        unit = self._census.plan.unit
        sizes = {} if unit == "transition" else estimate_lengths(unit, layout.max_steps, self._measure)
        return Encoding(layout=layout, scales=scales, **sizes)

    def measure_shares(self, vocabulary: Vocabulary) -> Noisy:
        return self._measure("shares", lambda chunk, _: share_tables(vocabulary, chunk))

    def measure_critic(self, critic: Critic) -> Noisy:
        def tabulate(chunk: Episodes, _: np.ndarray) -> list[Table]:
            bins = critic.bins(torch.tensor(chunk.observations, device=self._cluster.device))
            return [Table(BINS, bins.cpu().numpy(), cap=critic.vocabulary.encoding.steps_per_unit)]

        return self._measure("critic-calibration", tabulate)

    def model_trainer(self, model: Generator) -> DpSgd:
        batches = self._batches(model.vocabulary)
        rows = self._fragments(model.vocabulary) * self._config.horizon
        return self._trainer(
            "model",
            model,
            self._config.learning_rate,
            lambda units, stream: model(batches(units, stream), stream),
            rows,
        )

    def _fragments(self, vocabulary: Vocabulary) -> int:
        horizon = self._config.horizon
        return self._draws(
            "model", self._config.rows // horizon, vocabulary.encoding.steps_per_unit / horizon
        )

    def _batches(self, vocabulary: Vocabulary) -> Callable[[np.ndarray, SecureStream], Batch]:
        corpus, count = Corpus(self._units.data, vocabulary), self._fragments(vocabulary)

        def batch(units: np.ndarray, stream: SecureStream) -> Batch:
            rows = starts = self._units.draw_rows(units, count, stream)
            if vocabulary.linked:
                starts = self._units.draw_starts(units, max(1, count // 6), stream)
            return corpus.batch(starts, rows, self._weights(units, vocabulary.encoding))

        return batch

    def critic_trainer(self, critic: Critic, synthetic: Tensor) -> DpSgd:
        encoding, device = critic.vocabulary.encoding, self._cluster.device
        count = self._draws("critic", CRITIC_ROWS, encoding.steps_per_unit)

        def losses(units: np.ndarray, stream: SecureStream) -> Tensor:
            real = self._units.data.observations.take(self._units.draw_rows(units, count, stream), axis=0)
            rivals = synthetic[below(len(synthetic), len(units) * count, stream)].view(real.shape)
            weights = torch.from_numpy(self._weights(units, encoding)).float()
            return critic(torch.from_numpy(real).to(device), rivals, weights.to(device))

        return self._trainer("critic", critic, CRITIC_RATE, losses, 2 * count)

    def _draws(self, name: str, rows: int, usual: float) -> int:
        """How many fragments each unit gives to a step. It follows from noisy numbers only."""
        batch = self._census.plan.gaussian(name).sample_rate * self._census.count
        count = max(1, min(round(rows / batch), math.ceil(2 * usual - 1), MOST_FRAGMENTS))
        # Small matrix products are far quicker at multiples of eight.
        return count if count < 12 else 8 * round(count / 8)

    def _weights(self, units: np.ndarray, encoding: Encoding) -> np.ndarray:
        # A plain mean would make a step of a short episode count for more than one of a long episode.
        return np.minimum(self._units.sizes(units) / encoding.steps_per_unit, 8.0)

    def _trainer(
        self, name: str, module: Generator | Critic, rate: float, losses: Losses, rows: int
    ) -> DpSgd:
        self._claim(name)
        mechanism = self._census.plan.gaussian(name)
        return DpSgd(
            module,
            Optimiser(module, rate, mechanism.steps),
            mechanism,
            losses,
            units=len(self._units),
            noisy_units=self._census.count,
            micro_batch=max(1, self._config.micro_rows // rows),
            clip_quantile=self._config.clip_quantile,
            cluster=self._cluster,
        )
