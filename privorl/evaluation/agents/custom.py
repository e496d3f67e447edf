"""Trains the caller's own d3rlpy config by d3rlpy's `fit`, so that every algorithm gets what it needs."""

import copy
import dataclasses
from typing import Any

import numpy as np
import torch

from privorl.data.layout import Column, Layout, numbers
from privorl.errors import InputError
from privorl.evaluation.agents.actions import DiscreteActions
from privorl.evaluation.agents.inputs import Actor, TrainingSet
from privorl.evaluation.agents.learners import d3rlpy
from privorl.evaluation.agents.simulator import Policy
from privorl.evaluation.agents.transformer import TARGET_QUANTILE
from privorl.formats.conversions import convertible
from privorl.runtime.quiet import silenced

_TRANSFORMER = d3rlpy.algos.TransformerConfig


def describe(config: Any, discrete: bool) -> tuple[str, bool]:
    """Its name, and whether it needs whole episodes."""
    kind = config.__name__ if isinstance(config, type) else type(config).__name__
    if not isinstance(config, d3rlpy.base.LearnableConfig) or isinstance(config, d3rlpy.ope.FQEConfig):
        raise InputError(
            f'agent is a {kind}. Pass a name such as "iql", or a d3rlpy config such as IQLConfig().'
        )
    wrong = d3rlpy.ActionSpace.CONTINUOUS if discrete else d3rlpy.ActionSpace.DISCRETE
    if config.create().get_action_type() == wrong:
        actions = "discrete" if discrete else "continuous"
        raise InputError(f"{kind} cannot take this data's {actions} actions. Pass a config that can.")
    return f"{kind.removesuffix('Config')} (own config)", isinstance(config, _TRANSFORMER)


def fit(config: Any, seed: int, data: TrainingSet) -> Policy:
    # The codecs do this scaling, from the agent's own data. A scaler that was given may know the real data.
    plain = dataclasses.replace(copy.deepcopy(config), observation_scaler=None, action_scaler=None)
    before = np.random.get_state()
    np.random.seed(seed)
    try:
        with silenced():
            algorithm, logger = plain.create(device="cpu:0"), d3rlpy.logging.NoopAdapterFactory()
            algorithm.fit(
                _buffer(data), data.updates, data.updates, logger_adapter=logger, show_progress=False
            )
    # The config may hold the caller's own networks, which may raise anything.
    except Exception as error:
        raise InputError(f"{type(config).__name__} could not be trained on this data: {error!r}") from error
    finally:
        np.random.set_state(before)
    if isinstance(config, _TRANSFORMER):
        return _Stateful(algorithm, data)
    algorithm.impl.modules.set_eval()
    return Actor(algorithm.impl, data.features, data.codec)


def _buffer(data: TrainingSet) -> Any:
    episodes, size = data.episodes, data.codec.size
    actions = np.full((episodes.steps, data.actions.shape[1]), np.nan, np.float32)
    actions[data.rows] = data.actions
    choice = (Column(name="action", kind="category", values=tuple(range(size))),)
    columns = choice if isinstance(data.codec, DiscreteActions) else numbers("action", size)
    return dataclasses.replace(
        convertible(episodes),
        layout=Layout(observations=numbers("observation", data.width), actions=columns),
        observations=data.features(episodes.observations),
        next_observations=data.features(episodes.next_observations),
        actions=actions,
    ).to_d3rlpy()


class _Stateful:
    """One of d3rlpy's wrappers for each episode that is being played."""

    def __init__(self, algorithm: Any, data: TrainingSet) -> None:
        self.algorithm, self.features, self.codec = algorithm, data.features, data.codec
        self.target = float(np.nanquantile(data.episodes.returns, TARGET_QUANTILE))
        self.players: list[Any] = []

    def __call__(self, observations: np.ndarray, rewards: np.ndarray | None) -> np.ndarray:
        if rewards is None:
            self.players = [self.algorithm.as_stateful_wrapper(self.target) for _ in observations]
            rewards = np.zeros(len(observations))
        steps = zip(self.players, self.features(observations), rewards, strict=True)
        chosen = np.array([player.predict(features, float(reward)) for player, features, reward in steps])
        return self.codec.decode(torch.from_numpy(chosen)).numpy()
