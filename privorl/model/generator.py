"""The generative model: one conditional model for first states, and one for the steps that follow a link."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from privorl.config import Config
from privorl.data.rows import CONTINUES
from privorl.model.codec import UNKNOWN, Codec, one_hot
from privorl.model.conditional import ConditionalModel, Examples, PickEnd
from privorl.model.encoding import Encoding
from privorl.model.memory import History, Memory
from privorl.model.networks import FourierFeatures
from privorl.model.random import Random


class Batch(NamedTuple):
    starts: Examples
    steps: Examples
    weights: Tensor  # (unit,)


class Featurizer:
    """Turns raw rows into the networks' inputs. No row affects another."""

    def __init__(self, encoding: Encoding, config: Config, device: torch.device | str = "cpu") -> None:
        self.encoding, self.config, self.device = encoding, config, torch.device(device)
        layout, scales = encoding.layout, encoding.scales
        if not config.relative:
            scales = tuple(s.model_copy(update={"carry": 0.0, "change": 1.0}) for s in scales)
        split = len(layout.observations)
        self.state = Codec(layout.observations, scales[:split], device, laws=encoding.laws)
        self.action = Codec(layout.actions, scales[split:-1], device)
        self.reward = Codec([layout.reward], scales[-1:], device)
        self.next_state = Codec(
            layout.observations, scales[:split], device, changing=True, laws=encoding.laws
        )
        self.step_codecs = (self.action, self.reward, self.next_state)
        # Where each codec's numbers lie among a step's values.
        edges = itertools.accumulate((len(codec.drawn) for codec in self.step_codecs), initial=0)
        self.step_parts = [range(*pair) for pair in itertools.pairwise(edges)]
        self.step_sizes = [3, *(size for codec in self.step_codecs for size in codec.sizes)]
        self.autoregressive = config.level == "trajectory"
        self.remembers = self.autoregressive and config.history
        self.fourier = FourierFeatures(len(self.state.numbers), config.frequencies).to(device)
        self.memory = Memory(encoding, self.state, self.action, self.reward)
        self.running_width = self.memory.width * self.remembers
        self.waves_of_time = FourierFeatures(1, config.frequencies).to(device)

    def features(self, state: Tensor) -> Tensor:
        scores = self.state.scores(state)
        parts = [scores, self.fourier(scores), one_hot(self.state.classes(state), self.state.sizes)]
        return torch.cat(parts, -1)

    def link(self, state: Tensor, history: History | None) -> Tensor:
        parts = [self.features(state)]
        if history is None:
            return torch.cat([*parts, parts[0].new_ones((*state.shape[:-1], 1))], -1)
        time = history.time[..., None].float()
        parts += [1 / (1 + time), (time / self.encoding.mean_length).log1p()]
        if self.remembers:
            last = self.memory.done(history.action, history.reward) * (time > 0)
            parts += [last, history.means * self.memory.gains]
        if self.remembers and self.memory.of_table:
            now = self.memory.now(state, history)
            parts += [now, self.waves_of_time(2 * now)]
        return torch.cat(parts, -1)

    def previous(self, state: Tensor, history: History | None) -> Tensor:
        """The classes of the step that led to this state, as far as the link knows them."""
        result = torch.full((*state.shape[:-1], len(self.step_sizes)), UNKNOWN, device=state.device)
        result[..., 0] = CONTINUES
        split = len(self.step_sizes) - len(self.next_state.sizes)
        result[..., split:] = self.next_state.classes(state)
        if history is not None and self.remembers:
            done = torch.cat([self.action.classes(history.action), self.reward.classes(history.reward)], -1)
            result[..., 1:split] = done.masked_fill(history.time[..., None] == 0, UNKNOWN)
        return result

    def blank(self, count: int) -> tuple[Tensor, History | None]:
        """Zero states with nothing behind them."""

        def zeros(*shape: int) -> Tensor:
            return torch.zeros((count, *shape), dtype=torch.float64, device=self.device)

        history = History(
            zeros().long(), zeros(self.action.width), zeros(1), zeros(self.running_width).float()
        )
        return zeros(self.state.width), history if self.autoregressive else None


def _leading(codecs: Sequence[Codec], first: int) -> list[int]:
    variables = (variable for codec in codecs for variable in codec.variables)
    return [n for n, variable in enumerate(variables, first) if variable.leading]


class Generator(nn.Module):
    """PrivORL-n draws a state and one step from it. PrivORL-j draws a start, then fragment on fragment."""

    hazard_offsets: Tensor

    def __init__(self, featurizer: Featurizer) -> None:
        super().__init__()
        self.featurizer = featurizer
        config, state = featurizer.config, featurizer.state
        self.start = ConditionalModel(
            0, [range(len(state.drawn))], state.sizes, config, False, _leading([state], 0)
        )
        link = featurizer.link(*featurizer.blank(1)).shape[-1]
        action, reward, change = featurizer.step_parts
        # Given the exact action, the next state is often almost certain, and so is learned precisely.
        stages = [action, change, reward] if config.staged else [range(change.stop)]
        self.step = ConditionalModel(
            link, stages, featurizer.step_sizes, config, True, _leading(featurizer.step_codecs, 1)
        )
        # Added to the logits of a step's end at each time, so that lengths match their noisy histogram.
        self.register_buffer("hazard_offsets", torch.zeros(len(featurizer.encoding.lengths), 3))
        self.to(featurizer.device)

    def copy(self, encoding: Encoding | None = None, config: Config | None = None) -> "Generator":
        """With the same weights, and perhaps other rules, bounds or settings that leave their shapes."""
        old = self.featurizer
        with torch.random.fork_rng(devices=[]):
            model = Generator(Featurizer(encoding or old.encoding, config or old.config, old.device))
        model.load_state_dict(self.state_dict())
        return model

    def draw_steps(
        self, state: Tensor, history: History | None, random: Random, pick_end: PickEnd | None = None
    ) -> tuple[Tensor, Tensor]:
        """The values and classes of one fragment from each state."""
        featurizer, codec = self.featurizer, self.featurizer.action

        def settle(part: slice, values: Tensor, classes: Tensor) -> Tensor:
            if part != slice(0, len(codec.drawn)):
                return values
            return codec.encode(codec.decode(values, classes[:, 1 : 1 + len(codec.sizes)]))[0]

        link, previous = featurizer.link(state, history), featurizer.previous(state, history)
        return self.step.sample(link, previous, random, pick_end, settle)

    def draw_outcomes(
        self, state: Tensor, history: History, values: Tensor, known: Tensor, classes: Tensor, random: Random
    ) -> tuple[Tensor, Tensor]:
        """One step from each state that continues, given its action and reward as `Codec.encode` has them."""
        featurizer, numbers = self.featurizer, len(self.featurizer.action.drawn)
        given = torch.full((len(state), len(featurizer.step_sizes)), UNKNOWN, device=state.device)
        given[:, 0], given[:, 1 : 1 + classes.shape[1]] = CONTINUES, classes

        def settle(part: slice, drawn: Tensor, _: Tensor) -> Tensor:
            if part == slice(0, numbers):
                first = drawn[:: self.step.horizon]
                first.copy_(values[:, part].where(known[:, part], first))
            return drawn

        link, previous = featurizer.link(state, history), featurizer.previous(state, history)
        drawn, chosen = self.step.sample(link, previous, random, None, settle, given)
        return drawn[:, 0], chosen[:, 0]

    def forward(self, batch: Batch, random: Random, stages: int | None = None) -> Tensor:
        """One loss for each unit."""
        starts, steps = self.start.loss(batch.starts, random), self.step.loss(batch.steps, random, stages)
        if self.featurizer.autoregressive:
            # An episode has one start however long it is, and many steps to learn from.
            return 0.25 * starts + batch.weights * steps
        return batch.weights * (starts + steps)
