"""What an agent is given to learn from, and the trained agent that takes the same inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from privorl.data.episodes import Episodes
from privorl.data.layout import Column
from privorl.evaluation.agents.actions import ContinuousActions, DiscreteActions, action_codec
from privorl.evaluation.agents.waves import Waves
from privorl.evaluation.features import Features


class StateFeatures(Features):
    """What an agent sees of an observation: its features, and waves of those that change slowly."""

    def __init__(self, episodes: Episodes, rows: np.ndarray, waves: bool) -> None:
        super().__init__(episodes.layout.observations, episodes.observations[rows])
        # A terminal observation is often a placeholder.
        moved = rows[~episodes.at_ends(episodes.terminated)[rows]]
        self.waves: Callable[[Tensor], Tensor] = torch.nn.Identity()
        if waves and len(moved):
            before, after = (
                self(array[moved])[:, : len(self.numbers)]
                for array in (episodes.observations, episodes.next_observations)
            )
            self.waves = Waves(before, after)

    def encode(self, rows: Tensor) -> Tensor:
        return self.waves(super().encode(rows))


@dataclass(frozen=True)
class Actor:
    """A trained d3rlpy agent between its codecs. It keeps none of the data."""

    impl: Any
    features: StateFeatures
    codec: DiscreteActions | ContinuousActions

    @torch.no_grad()
    def __call__(self, observations: np.ndarray, rewards: object = None) -> np.ndarray:
        return self.act(torch.from_numpy(np.array(observations, np.float64))).numpy()

    def act(self, observations: Tensor) -> Tensor:
        return self.codec.decode(self.impl.inner_predict_best_action(self.features.encode(observations)))


class TrainingSet:
    """What an agent is given: the `rows` of `episodes` to learn from, encoded, and its two settings.

    An agent may pass `at_checkpoint` its policy a few times late in training, to have it scored.
    """

    def __init__(
        self,
        episodes: Episodes,
        rows: np.ndarray,
        actions: Sequence[Column],
        updates: int,
        discount: float,
        *,
        waves: bool,
        at_checkpoint: Callable[[Actor], None] | None,
    ) -> None:
        self.episodes, self.rows, self.updates, self.discount = episodes, rows, updates, discount
        self.at_checkpoint = at_checkpoint
        self.features = StateFeatures(episodes, rows, waves)
        self.codec = action_codec(actions, episodes.actions[rows])
        self.observations = self.features(episodes.observations[rows])
        self.actions = self.codec.encode(episodes.actions[rows])
        self.width = self.observations.shape[1]
