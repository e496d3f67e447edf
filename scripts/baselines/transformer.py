"""An autoregressive transformer of whole episodes on binned values, trained by privorl's DP-SGD.

It is pre-trained on the public data, which also gives it its bins and its episodes' length.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, hardswish, layer_norm, scaled_dot_product_attention

from baselines.marginals import Bins
from privorl.data.episodes import Episodes
from privorl.data.windows import Windows, windows
from privorl.method.planning import Allocation, calibrated
from privorl.model.networks import POSITION_FEATURES, FourierFeatures, output_layer, position_features
from privorl.model.optimiser import Optimiser
from privorl.privacy.curator import Curator
from privorl.privacy.dpsgd import Objective
from privorl.privacy.plan import Budget
from privorl.runtime.checkpoints import Checkpoints
from privorl.runtime.cluster import Cluster


@dataclass(frozen=True)
class Settings:
    bins: int = 48
    context: int = 8
    width: int = 64
    public_steps: int = 800
    steps: int = 600
    batch: int = 512
    rate: float = 1e-2


class Columns(nn.Module):
    """Some columns one after another, each given the context and the columns before it."""

    def __init__(self, public: np.ndarray, context: int, settings: Settings) -> None:
        super().__init__()
        self.bins, width = [Bins(column, settings.bins) for column in public.T], settings.width
        self.centre, self.spread = public.mean(0), public.std(0) + 1e-6
        self.hidden = nn.ModuleList(nn.Linear(context + n, width) for n in range(len(self.bins)))
        self.last = nn.ModuleList(output_layer(width, len(b.edges) + 1) for b in self.bins)

    def scores(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.nan_to_num((values - self.centre) / self.spread).clip(-6, 6)).float()

    def _logits(self, n: int, context: Tensor, scores: Tensor) -> Tensor:
        return self.last[n](hardswish(self.hidden[n](torch.cat([context, scores[..., :n]], -1))))

    def losses(self, context: Tensor, values: np.ndarray) -> Tensor:
        """(unit, step, column)."""
        scores, codes = self.scores(values), (b.encode(values[..., n]) for n, b in enumerate(self.bins))
        each = [
            cross_entropy(
                self._logits(n, context, scores).flatten(0, 1),
                torch.from_numpy(x).flatten(),
                reduction="none",
            )
            for n, x in enumerate(codes)
        ]
        return torch.stack(each, -1).view(values.shape)

    def draw(self, context: Tensor, rng: np.random.Generator) -> np.ndarray:
        values = np.zeros((len(context), len(self.bins)), np.float32)
        for n, bins in enumerate(self.bins):
            codes = self._logits(n, context, self.scores(values)).softmax(-1).multinomial(1)[:, 0]
            values[:, n] = bins.decode(codes.numpy(), rng)
        return values


class Model(nn.Module):
    """A token is a state. From it and those before come the action, the change of state and the reward."""

    def __init__(self, public: Episodes, settings: Settings) -> None:
        super().__init__()
        width, states = settings.width, public.observations
        self.start, self.fourier = Columns(states, 1, settings), FourierFeatures(states.shape[1], 5)
        self.step = Columns(
            _steps(states, public.actions, public.rewards, public.next_observations), width, settings
        )
        self.first = nn.Linear(states.shape[1] + self.fourier.width + POSITION_FEATURES, width)
        shapes = (width, 3 * width), (width, width), (width, 2 * width), (2 * width, width)
        self.layers = nn.ModuleList(nn.ModuleList(nn.Linear(*shape) for shape in shapes) for _ in range(2))

    def context(self, states: np.ndarray) -> Tensor:
        scores = self.start.scores(states)
        positions = position_features(scores.shape[1], scores.device).expand(len(scores), -1, -1)
        x = self.first(torch.cat([scores, self.fourier(scores), positions], -1))
        for attend, merge, widen, narrow in self.layers:
            parts = attend(layer_norm(x, x.shape[-1:])).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
            x = x + merge(scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2))
            x = x + narrow(hardswish(widen(layer_norm(x, x.shape[-1:]))))
        return x

    def forward(self, starts: np.ndarray, window: Windows, rewards: bool = True) -> Tensor:
        arrays = [
            x[:, 0] for x in (window.observations, window.actions, window.rewards, window.next_observations)
        ]
        steps = self.step.losses(self.context(arrays[0]), _steps(*arrays))[..., : None if rewards else -1]
        known = torch.from_numpy(~window.past_end[:, 0])
        return (steps.sum(2) * known).mean(1) + self.start.losses(torch.ones(len(starts), 1, 1), starts).sum(
            (1, 2)
        ) / 4


def _steps(states: np.ndarray, actions: np.ndarray, rewards: np.ndarray, after: np.ndarray) -> np.ndarray:
    return np.concatenate([actions, after - states, rewards[..., None]], -1)


def synthesize(
    data: Episodes, public: Episodes, epsilon: float, delta: float, seed: int, settings: Settings
) -> Episodes:
    torch.manual_seed(seed)
    rng, model = np.random.default_rng(seed), Model(public, settings)
    optimiser = Optimiser(model, settings.rate)
    for step in range(settings.public_steps):
        starts = public.observations[rng.choice(public.offsets[:-1], (64, 1))]
        window = windows(public, rng.integers(public.steps, size=(64, 1)), settings.context, None, False)
        model(starts, window, rewards=False).mean().backward()
        optimiser.step(step, settings.public_steps)
    optimiser.finish()

    def divide(count, layout, budget):
        training = Allocation(
            name="model", share=1, sample_rate=min(1, settings.batch / count), steps=settings.steps
        )
        return calibrated(layout, budget, [training])

    curator = Curator(
        data, Budget(unit="trajectory", epsilon=epsilon, delta=delta), Checkpoints(None, Cluster())
    )
    curator.select(divide)
    objective = Objective(
        "the transformer", lambda s: model(s.starts(1), s.windows(1, settings.context)), 1024, 0.5
    )
    curator.train("model", model, objective, Optimiser(model, settings.rate))
    return replace(_draw(model, public, curator.count, settings.context, rng), layout=curator.layout)


@torch.no_grad()
def _draw(model: Model, public: Episodes, count: int, context: int, rng: np.random.Generator) -> Episodes:
    length, split = int(np.median(public.lengths)), len(public.layout.actions)
    low, high = public.observations.min(0), public.observations.max(0)
    states, steps = [model.start.draw(torch.ones(count, 1), rng)], []
    for _ in range(length):
        steps.append(model.step.draw(model.context(np.stack(states[-context:], 1))[:, -1], rng))
        states.append((states[-1] + steps[-1][:, split:-1]).clip(low, high))
    before, after, taken = (
        np.stack(x, 1).reshape(count * length, -1) for x in (states[:-1], states[1:], steps)
    )
    ends = np.full(count, length), np.zeros(count, bool), np.ones(count, bool)
    return Episodes(public.layout, before, taken[:, :split], taken[:, -1], after, *ends)
