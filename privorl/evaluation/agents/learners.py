"""d3rlpy's algorithms, fed from tensors. Its own `fit` is slower and loses truncated steps."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from sklearn.tree import DecisionTreeRegressor

from privorl.data.rows import subsample
from privorl.evaluation.agents import gradients
from privorl.evaluation.agents.adam import FlatAdam
from privorl.evaluation.agents.inputs import Actor, TrainingSet
from privorl.evaluation.agents.simulator import Policy
from privorl.evaluation.features import moments
from privorl.runtime.quiet import import_d3rlpy

if TYPE_CHECKING:
    import d3rlpy
else:
    d3rlpy = import_d3rlpy()
algos = d3rlpy.algos

BATCH = 256
LEARNING_RATE = 3e-3
# The target network's rate. With a higher one, or a higher expectile, IQL often fails on Pendulum.
TAU = 0.05
# Discrete agents copy their target network after this many updates.
TARGET_INTERVAL = 10
REWARD_DEVIATION = 0.2
EXPECTILE, TEMPERATURE = 0.9, 20.0
# The late checkpoints, as shares of the training. The final policy is one more.
CHECKPOINTS = (0.8, 0.85, 0.9, 0.95)
# The tree that finds the states with unusual rewards. Its leaves are too large for one step's luck to count.
TREE_ROWS, TREE_CELLS, LEAVES, LEAF_ROWS = 30_000, 500_000, 64, 100
# EDAC's critics, and the weight on the likeness of their slopes.
EDAC_CRITICS, DIVERSITY = 5, 0.3
_SOFT: dict[str, Any] = {"initial_temperature": 0.05, "temp_learning_rate": LEARNING_RATE}


@dataclass
class QuickAdam(d3rlpy.optimizers.OptimizerFactory):
    updates: int = 0

    def create(self, named_modules: Iterable[tuple[str, torch.nn.Module]], lr: float, compiled: bool) -> Any:
        return FlatAdam((p for _, module in named_modules for p in module.parameters()), lr, self.updates)

    @staticmethod
    def get_type() -> str:
        return "quick_adam"


def encoder(data: TrainingSet) -> Any:
    """Narrow layers are a third faster, and enough for a few features and their waves."""
    return d3rlpy.models.VectorEncoderFactory([64 if len(data.features.sources) <= 16 else 128] * 2)


def decaying_adam(updates: int) -> Any:
    return QuickAdam(updates=updates)


def iql(data: TrainingSet) -> Policy:
    own = {"expectile": EXPECTILE, "weight_temp": TEMPERATURE, "value_encoder_factory": encoder(data)}
    return _actor_critic(algos.IQLConfig, data, **own)


def td3_bc(data: TrainingSet) -> Policy:
    # It updates its actor on every second step.
    own: dict[str, Any] = {
        "actor_updates": data.updates // 2 + 1,
        "alpha": 5.0,
        "target_smoothing_sigma": 0.1,
    }
    return _actor_critic(algos.TD3PlusBCConfig, data, **own)


def cql(data: TrainingSet) -> Policy:
    # Rewards here are scaled small, so the penalty and the entropy bonus are small too.
    penalty: dict[str, Any] = {"conservative_weight": 0.5, "n_action_samples": 2, "alpha_learning_rate": 0.0}
    return _actor_critic(algos.CQLConfig, data, **penalty, **_SOFT)


def edac(data: TrainingSet) -> Policy:
    # Rewards here are scaled small, so the entropy bonus is held small too.
    entropy: dict[str, Any] = {"initial_temperature": 0.02, "temp_learning_rate": 0.0}
    return _actor_critic(algos.SACConfig, data, adapt=diversify, n_critics=EDAC_CRITICS, **entropy)


def diversify(impl: Any) -> None:
    """EDAC (An et al. 2021) is SAC-N whose critics are penalised for sloping alike along the action."""
    plain = impl.compute_critic_loss

    def compute_critic_loss(batch: Any, target: torch.Tensor) -> Any:
        loss, critics = plain(batch, target), impl.modules.q_funcs
        actions = batch.actions.repeat(len(critics), 1, 1).requires_grad_()
        total = torch.cat(
            [q(batch.observations, a).q_value for q, a in zip(critics, actions, strict=True)]
        ).sum()
        slopes = torch.autograd.grad(total, actions, create_graph=True)[0]
        slopes = slopes / (slopes.norm(dim=2, keepdim=True) + 1e-10)
        # The sum over pairs of different critics.
        likeness = slopes.sum(0).square().sum(1) - slopes.square().sum((0, 2))
        return type(loss)(loss.critic_loss + DIVERSITY * likeness.mean() / (len(critics) - 1))

    impl.compute_critic_loss = compute_critic_loss


def _actor_critic(
    config: Any, data: TrainingSet, *, actor_updates: int = 0, adapt: Any = None, **own: Any
) -> Policy:
    settings = config(
        actor_learning_rate=LEARNING_RATE,
        critic_learning_rate=LEARNING_RATE,
        actor_optim_factory=decaying_adam(actor_updates or data.updates),
        critic_optim_factory=decaying_adam(data.updates),
        actor_encoder_factory=encoder(data),
        critic_encoder_factory=encoder(data),
        gamma=data.discount,
        tau=TAU,
        **own,
    )
    return fit(settings, data, adapt)


def _one_network(config: Any, data: TrainingSet, **own: Any) -> Policy:
    network = {"optim_factory": decaying_adam(data.updates), "encoder_factory": encoder(data)}
    return fit(config(learning_rate=LEARNING_RATE, gamma=data.discount, **network, **own), data)


awac = partial(_actor_critic, algos.AWACConfig, lam=0.1)
sac_n = partial(_actor_critic, algos.SACConfig, n_critics=10, **_SOFT)
bc = partial(_one_network, algos.BCConfig)
discrete_bc = partial(_one_network, algos.DiscreteBCConfig)
discrete_cql = partial(_one_network, algos.DiscreteCQLConfig, target_update_interval=TARGET_INTERVAL)
discrete_bcq = partial(_one_network, algos.DiscreteBCQConfig, target_update_interval=TARGET_INTERVAL)


def build(config: Any, data: TrainingSet) -> Any:
    """The implementation behind d3rlpy's algorithm, which takes tensors."""
    algorithm = config.create(device="cpu:0")
    algorithm.create_impl((data.width,), data.codec.size)
    return algorithm.impl


def streamline(impl: Any) -> None:
    """Cuts repeated work from an update without changing its arithmetic."""
    for network in impl.modules.get_torch_modules().values():
        for module in network.modules():
            if isinstance(module, torch.nn.ReLU):
                module.inplace = True
        # d3rlpy walks each network twice an update to switch modes, and these behave alike in both.
        network.train = lambda mode=True, network=network: network
    if isinstance(impl, algos.qlearning.torch.DiscreteCQLImpl):
        impl.inner_update = gradients.DiscreteCql(impl)
    if not hasattr(impl, "update_critic_target"):
        return
    targets, sources = (
        [parameter.data for parameter in network.parameters()]
        for network in (impl.modules.targ_q_funcs, impl.modules.q_funcs)
    )
    impl.modules.targ_q_funcs.requires_grad_(False)
    impl.update_critic_target = partial(torch._foreach_lerp_, targets, sources, TAU)
    if isinstance(impl, algos.qlearning.torch.IQLImpl):
        impl.inner_update = gradients.Iql(impl)


def scaled_rewards(rewards: np.ndarray, terminals: np.ndarray, discount: float) -> np.ndarray:
    """Centred, with a fixed deviation, and with the same best policy as before."""
    # Subtracting the mean from each reward would change what an early end is worth, which is the whole task
    # in CartPole. So a terminal step also loses the discounted mean of all the steps that never come.
    mean = moments(rewards)[0]
    centred = rewards - mean - terminals * mean * discount / (1 - discount)
    return centred * REWARD_DEVIATION / moments(centred)[1]


def priorities(observations: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """How often to draw each step: up to half of a batch goes to states whose rewards are unusual.

    Those few states decide a task. A weight follows from the state and never from the step's own reward,
    which would make a gamble look better than it is.
    """
    usual = np.median(rewards)
    if not (spread := np.abs(rewards - usual).mean()):
        return np.ones(len(rewards))
    rows = subsample(len(rewards), min(TREE_ROWS, TREE_CELLS // observations.shape[1] + 1))
    tree = DecisionTreeRegressor(max_leaf_nodes=LEAVES, min_samples_leaf=LEAF_ROWS, random_state=0)
    return 1 + np.abs(tree.fit(observations[rows], rewards[rows]).predict(observations) - usual) / spread


def fit(config: Any, data: TrainingSet, adapt: Any = None) -> Policy:
    impl, episodes = build(config, data), data.episodes
    streamline(impl)
    if adapt:
        adapt(impl)
    ended = episodes.at_ends(episodes.terminated)[data.rows]
    earned = scaled_rewards(episodes.rewards[data.rows], ended, data.discount)
    reached = data.features(episodes.next_observations[data.rows])
    arrays = data.observations, data.actions, earned[:, None], reached, ended[:, None]
    tensors = [torch.from_numpy(np.ascontiguousarray(array, np.float32)) for array in arrays]
    ones = torch.ones(BATCH, 1)
    weights = priorities(data.observations[:, : len(data.features.sources) or 1], earned)
    cumulative = torch.from_numpy(weights.cumsum())
    actor = Actor(impl, data.features, data.codec)
    checkpoints = {int(share * data.updates) for share in CHECKPOINTS} - {0}
    for step in range(data.updates):
        if data.at_checkpoint and step in checkpoints:
            data.at_checkpoint(actor)
        rows = torch.searchsorted(cumulative, cumulative[-1] * torch.rand(BATCH, dtype=torch.float64))
        observations, actions, rewards, following, terminals = (t.index_select(0, rows) for t in tensors)
        batch = d3rlpy.TorchMiniBatch(
            observations=observations,
            actions=actions,
            rewards=rewards,
            next_observations=following,
            terminals=terminals,
            intervals=ones,
            device="cpu:0",
            # None of these algorithms reads the next two.
            next_actions=actions,
            returns_to_go=rewards,
        )
        impl.inner_update(batch, step)
    return actor
