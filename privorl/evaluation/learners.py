"""d3rlpy's algorithms, fed from tensors. Its own `fit` is slower and loses truncated steps."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from privorl.runtime.quiet import import_d3rlpy

if TYPE_CHECKING:
    import d3rlpy
else:
    d3rlpy = import_d3rlpy()

BATCH = 256
LEARNING_RATE = 2e-3
TAU = 0.05
# Discrete agents copy their target network, about as often as TAU renews a soft one.
TARGET_INTERVAL = 25


@contextlib.contextmanager
def one_fast_thread(seed: int) -> Iterator[None]:
    """Seeds torch and sets it up for small networks, then leaves the caller's settings as they were."""
    threads, validate = torch.get_num_threads(), torch.distributions.Distribution._validate_args
    torch.set_num_threads(1)
    # Adam's moments of dead units decay into denormals, which are many times slower.
    torch.set_flush_denormal(True)
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(False)
        torch.distributions.Distribution.set_default_validate_args(validate)


@dataclass
class FlatAdam(d3rlpy.optimizers.OptimizerFactory):
    """Fused Adam on one buffer that all the parameters are views of: a step is one call."""

    def create_optimizer(self, named_modules: Iterable[tuple[str, torch.nn.Module]], lr: float) -> Any:
        parameters = list(dict.fromkeys(p for _, module in named_modules for p in module.parameters()))
        flat = torch.nn.Parameter(torch.nn.utils.parameters_to_vector(parameters).detach())
        flat.grad = torch.zeros_like(flat)
        sizes = [parameter.numel() for parameter in parameters]
        # d3rlpy zeroes gradients in place, so backward keeps adding into these views.
        for parameter, data, grad in zip(
            parameters, flat.data.split(sizes), flat.grad.split(sizes), strict=True
        ):
            parameter.data, parameter.grad = data.view_as(parameter), grad.view_as(parameter)
        return torch.optim.Adam([flat], lr=lr, fused=True)

    @staticmethod
    def get_type() -> str:
        return "flat_adam"


def encoder(features: int, layers: int = 3) -> Any:
    """Narrow layers are a third faster, and enough for a few features."""
    return d3rlpy.models.VectorEncoderFactory([64 if features <= 16 else 128] * layers)


def decaying_adam(updates: int) -> FlatAdam:
    """A rate that ends at zero makes the final policy a steady one to report."""
    return FlatAdam(lr_scheduler_factory=d3rlpy.optimizers.CosineAnnealingLRFactory(T_max=updates))


def _continuous_config(agent: str, updates: int, network: Any, discount: float) -> Any:
    algos = d3rlpy.algos
    if agent == "bc":
        return algos.BCConfig(
            learning_rate=LEARNING_RATE, optim_factory=decaying_adam(updates), encoder_factory=network
        )
    config, own = {
        "iql": (algos.IQLConfig, {"expectile": 0.9, "weight_temp": 20.0, "value_encoder_factory": network}),
        "td3+bc": (algos.TD3PlusBCConfig, {}),
        # Rewards here are scaled small, so the penalty and the entropy bonus are small too.
        "cql": (
            algos.CQLConfig,
            {"conservative_weight": 0.5, "n_action_samples": 2, "alpha_learning_rate": 0.0, **_SOFT},
        ),
        "awac": (algos.AWACConfig, {"lam": 0.1}),
        "sac-n": (algos.SACConfig, {"n_critics": 10, **_SOFT}),
    }[agent]
    return config(
        actor_learning_rate=LEARNING_RATE,
        critic_learning_rate=LEARNING_RATE,
        # TD3+BC updates its actor on every second step.
        actor_optim_factory=decaying_adam(updates // 2 + 1 if agent == "td3+bc" else updates),
        critic_optim_factory=decaying_adam(updates),
        actor_encoder_factory=network,
        critic_encoder_factory=network,
        gamma=discount,
        tau=TAU,
        **own,
    )


_SOFT = {"initial_temperature": 0.05, "temp_learning_rate": LEARNING_RATE}


def _discrete_config(agent: str, updates: int, network: Any, discount: float) -> Any:
    algos = d3rlpy.algos
    shared = {
        "learning_rate": LEARNING_RATE,
        "optim_factory": decaying_adam(updates),
        "encoder_factory": network,
    }
    if agent == "bc":
        return algos.DiscreteBCConfig(**shared)
    config = algos.DiscreteCQLConfig if agent == "cql" else algos.DiscreteBCQConfig
    return config(gamma=discount, target_update_interval=TARGET_INTERVAL, **shared)


def build(agent: str, discrete: bool, features: int, actions: int, updates: int, discount: float) -> Any:
    """The implementation behind d3rlpy's algorithm, which takes tensors."""
    config = (_discrete_config if discrete else _continuous_config)(
        agent, updates, encoder(features), discount
    )
    algorithm = config.create(device="cpu:0")
    algorithm.create_impl((features,), actions)
    return algorithm.impl


def streamline(impl: Any) -> None:
    """Cuts repeated work from an update without changing its arithmetic."""
    for network in impl.modules.get_torch_modules().values():
        for module in network.modules():
            if isinstance(module, torch.nn.ReLU):
                module.inplace = True
        # d3rlpy walks each network twice an update to switch modes, and these behave alike in both.
        network.train = lambda mode=True, network=network: network
    if not hasattr(impl, "update_critic_target"):
        return
    targets, sources = (
        [parameter.data for parameter in network.parameters()]
        for network in (impl.modules.targ_q_funcs, impl.modules.q_funcs)
    )
    # IQL asks the target critics about each batch twice. Tensors hash by identity.
    forwarder = impl._targ_q_func_forwarder
    forwarder.compute_expected_q = remembered = functools.lru_cache(1)(forwarder.compute_expected_q)
    impl.modules.targ_q_funcs.requires_grad_(False)

    def update_critic_target() -> None:
        torch._foreach_lerp_(targets, sources, TAU)
        remembered.cache_clear()

    impl.update_critic_target = update_critic_target


def fit(impl: Any, transitions: tuple[np.ndarray, ...], updates: int) -> None:
    """Trains on scaled matrices of observations, actions, rewards, next observations and terminals."""
    tensors = [torch.from_numpy(np.ascontiguousarray(array, np.float32)) for array in transitions]
    ones = torch.ones(BATCH, 1)
    for step in range(updates):
        rows = torch.randint(len(tensors[0]), (BATCH,))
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


def best_actions(impl: Any, features: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        return impl.inner_predict_best_action(torch.from_numpy(features)).numpy()
