"""The default agents' updates with their gradients written out. On networks this small, autograd's own work
takes longer than the products. Tests compare the weights with those that d3rlpy's updates give.
"""

from typing import Any

import torch
from torch import Tensor, nn


class Mlp:
    """A module's Linear layers, with ReLU between them. `backward` overwrites their gradients."""

    def __init__(self, module: nn.Module) -> None:
        layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
        self.layers = [(layer.weight.data, layer.weight.data.T, layer.bias.data) for layer in layers]
        self.gradients: list[Any] = [(layer.weight.grad, layer.bias.grad) for layer in layers]
        self.inputs: list[Tensor] = []

    def __call__(self, x: Tensor) -> Tensor:
        self.inputs = [x]
        for _, transposed, bias in self.layers[:-1]:
            self.inputs.append(x := torch.addmm(bias, x, transposed).relu_())
        _, transposed, bias = self.layers[-1]
        return torch.addmm(bias, x, transposed)

    def backward(self, slope: Tensor) -> None:
        """From the loss's slope at the outputs of the last call."""
        for n in range(len(self.layers) - 1, -1, -1):
            weight, bias = self.gradients[n]
            torch.mm(slope.T, self.inputs[n], out=weight)
            torch.sum(slope, 0, out=bias)
            if n:
                slope = torch.ops.aten.threshold_backward.default(
                    slope @ self.layers[n][0], self.inputs[n], 0
                )


class Iql:
    def __init__(self, impl: Any) -> None:
        self.impl, modules = impl, impl.modules
        self.critics, self.targets = (list(map(Mlp, x)) for x in (modules.q_funcs, modules.targ_q_funcs))
        self.value, self.actor = Mlp(modules.value_func), Mlp(modules.policy)

    @torch.no_grad()
    def __call__(self, batch: Any, step: int) -> None:
        impl, states, size = self.impl, batch.observations, len(batch.observations)
        pairs = torch.cat([states, batch.actions], 1)
        wanted = batch.rewards.addcmul(
            self.value(batch.next_observations), 1 - batch.terminals, value=impl._gamma
        )
        for critic in self.critics:
            critic.backward(critic(pairs).sub_(wanted).mul_(2 / size))
        least = torch.minimum(*(target(pairs) for target in self.targets))
        excess = self.value(states).sub_(least)
        self.value.backward(
            excess * torch.where(excess > 0, 1 - impl._expectile, impl._expectile) * (2 / size)
        )
        impl.modules.critic_optim.step()

        weights = least.sub_(self.value(states)).mul_(impl._weight_temp).exp_().clamp_(max=impl._max_weight)
        policy = impl.modules.policy
        share, span = policy._logstd.sigmoid(), policy._max_logstd - policy._min_logstd
        precision = (-2 * (policy._min_logstd + share * span)).exp_()
        mean = self.actor(states).tanh_()
        error = mean - batch.actions
        slope = error * precision * weights.div_(size)
        self.actor.backward(slope * (1 - mean * mean))
        policy._logstd.grad.copy_((weights - slope * error).sum(0) * span * share * (1 - share))
        impl.modules.actor_optim.step()
        impl.update_critic_target()


class DiscreteCql:
    def __init__(self, impl: Any) -> None:
        self.impl, self.critic, self.target = impl, Mlp(impl.modules.q_funcs), Mlp(impl.modules.targ_q_funcs)

    @torch.no_grad()
    def __call__(self, batch: Any, step: int) -> None:
        impl, taken = self.impl, batch.actions.long()
        best = self.critic(batch.next_observations).argmax(1, keepdim=True)
        later = self.target(batch.next_observations).gather(1, best)
        wanted = batch.rewards.addcmul(later, 1 - batch.terminals, value=impl._gamma)
        values = self.critic(batch.observations)
        # Huber's loss for the action taken, and the penalty logsumexp(values) - its value.
        own = values.gather(1, taken).sub_(wanted).clamp_(-1, 1).sub_(impl._alpha)
        self.critic.backward(values.softmax(1).mul_(impl._alpha).scatter_add_(1, taken, own).div_(len(taken)))
        impl.modules.optim.step()
        if step % impl._target_update_interval == 0:
            for ours, theirs in zip(self.target.layers, self.critic.layers, strict=True):
                ours[0].copy_(theirs[0])
                ours[2].copy_(theirs[2])
