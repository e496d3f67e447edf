"""A conditional model of mixed values: the classes one after another, then the numbers by diffusion."""

import itertools
import math
from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import NamedTuple

import torch
from einops import reduce
from torch import Tensor, nn
from torch.nn.functional import hardswish, linear

from privorl.config import DENOISERS, Config
from privorl.data.rows import TRUNCATES
from privorl.model import edm
from privorl.model.codec import UNKNOWN, constant, one_hot
from privorl.model.mlp import FoldedMlp, MlpDenoiser
from privorl.model.networks import (
    NOISE_FEATURES,
    OUTPUT_SCALE,
    POSITION_FEATURES,
    FourierFeatures,
    Residual,
    noise_features,
    output_layer,
    position_features,
    rows,
)
from privorl.model.random import Random

HEAD_WIDTH = 64
CLASS_WEIGHT = 1.5
HUBER = 2.0
# Draws the class of a step's end from (position in the fragment, logits).
PickEnd = Callable[[int, Tensor], Tensor]
# From a stage's part, its values and the classes, to the values of the rows that they decode to.
Settle = Callable[[slice, Tensor, Tensor], Tensor]


class Examples(NamedTuple):
    link: Tensor  # (unit, fragment, feature)
    values: Tensor  # (unit, fragment, step, number)
    known: Tensor  # as values
    classes: Tensor  # (unit, fragment, step, variable)
    previous: Tensor  # the classes of the step before each step


class ConditionalDiffusion(nn.Module):
    """Draws some numbers by diffusion, given the link, the classes and the numbers drawn before."""

    def __init__(self, link: int, numbers: int, given: int, config: Config, steps: bool) -> None:
        super().__init__()
        self.numbers, self.config = numbers, config
        self.link = nn.Linear(link, config.width) if link else None
        # With no link, sharp edges have to come from the noisy values themselves.
        self.fourier = FourierFeatures(numbers, 0 if link else config.frequencies)
        inputs = numbers + self.fourier.width + given + NOISE_FEATURES
        name, horizon = (config.denoiser, config.horizon) if steps else ("mlp", 1)
        build = resolve_name(DENOISERS[name])
        self.denoiser = build(inputs, edm.OUTPUTS * numbers, horizon, config.width, config.depth)

    def _network(self, link: Tensor, given: Tensor) -> edm.Network:
        context = self.link(rows(link)).view(*link.shape[:2], -1) if self.link else None

        def network(x: Tensor, sigma: Tensor) -> Tensor:
            inputs = [edm.c_in(sigma) * x, given, noise_features(sigma).expand(*x.shape[:3], -1)]
            if self.fourier.width:
                inputs.append(self.fourier(x, sigma))
            return self.denoiser(torch.cat(inputs, -1), context)

        return network

    def forward(self, link: Tensor, given: Tensor, values: Tensor, known: Tensor, random: Random) -> Tensor:
        error = edm.squared_error(self._network(link, given), values, random) * known
        if self.link:
            # Pseudo-Huber, so that a rare jump such as a collision does not blur every ordinary step.
            error = 2 * HUBER * ((error + HUBER**2).sqrt() - HUBER)
        # Averaging before clipping lowers the variance and costs no privacy (Dockhorn et al. 2023).
        error = reduce(error, "unit fragment step number -> unit", "mean")
        # Many numbers must not crowd the classes out of a clipped gradient.
        return error * min(self.numbers, (8 * self.numbers) ** 0.5)

    def sample(self, link: Tensor, given: Tensor, random: Random) -> Tensor:
        sampler, angles = edm.SAMPLERS[self.config.sampler], edm.schedule(self.config.sampler_steps)
        if isinstance(self.denoiser, MlpDenoiser) and given.shape[2] == 1:
            folded = FoldedMlp(
                self.denoiser, self.link, self.fourier, link.flatten(0, 1), given.flatten(0, 2)
            )
            drawn = sampler(folded, random.normal(self.numbers, len(given) * given.shape[1]), angles)
            return drawn.T.unflatten(0, given.shape[:3])
        network = self._network(link, given)

        def at_angle(y: Tensor, angle: float) -> Sequence[Tensor]:
            sigma = y.new_full((1, 1, 1, 1), math.tan(angle))
            return network(y / math.cos(angle), sigma).chunk(edm.OUTPUTS, -1)

        return sampler(at_angle, random.normal(*given.shape[:3], self.numbers), angles)


class ConditionalModel(nn.Module):
    """With `ends`, this models steps, and the first variable says whether the episode goes on."""

    offsets: Tensor
    variable_of: Tensor
    output_order: Tensor

    def __init__(
        self,
        link: int,
        stages: Sequence[range],
        sizes: Sequence[int],
        config: Config,
        ends: bool,
        leading: Sequence[int] = (),
    ) -> None:
        """The `leading` variables are first digits."""
        super().__init__()
        self.sizes, self.ends, self.leading = list(sizes), ends, list(leading)
        self.horizon = config.horizon if ends else 1
        classes = sum(sizes)
        if sizes:
            inputs = 2 * classes + len(sizes) + (POSITION_FEATURES if self.horizon > 1 else 0)
            self.head_link = (
                nn.Sequential(nn.Linear(link, HEAD_WIDTH), Residual(HEAD_WIDTH, 2)) if link else None
            )
            self.head = nn.Linear(inputs, HEAD_WIDTH)
            # A logit for each class, and for each variable one more for repeating its previous class.
            self.head_last = output_layer(HEAD_WIDTH, classes + len(sizes))
        # Which of the values each stage draws, in the order of drawing.
        self.parts = [slice(part.start, part.stop) for part in stages if part]
        counts = [len(part) for part in stages if part]
        self.numbers = sum(counts)
        self.stages = nn.ModuleList(
            ConditionalDiffusion(link, count, classes + sum(counts[:n]), config, ends)
            for n, count in enumerate(counts)
        )
        # Added to the logits when sampling, by how the step ends, so that marginals match noisy targets.
        self.register_buffer("offsets", torch.zeros(3 if ends else 1, classes + len(sizes)))
        # A second digit has one more for each first digit, so that whole values are matched.
        for n in leading:
            self.register_buffer(f"offsets_{n + 1}", torch.zeros(3 if ends else 1, sizes[n], sizes[n + 1]))
        variable_of = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes, dtype=torch.long))
        self.register_buffer("variable_of", variable_of, persistent=False)
        order = torch.cat([variable_of, torch.arange(len(sizes))]).argsort(stable=True)
        self.register_buffer("output_order", order, persistent=False)

    def loss(self, examples: Examples, random: Random, stages: int | None = None) -> Tensor:
        """The mean loss of each unit's fragments, in the classes and in all `stages` or the first few."""
        link, values, known, classes, previous = examples
        # Sampling fills every place, so places with no true value are filled at random and carry no loss.
        total, filled = values.new_zeros(len(values)), classes
        if self.sizes:
            guesses = (random.uniform(*classes.shape) * constant(tuple(self.sizes), classes.device)).long()
            filled = torch.where(classes < 0, guesses, classes)
            total = CLASS_WEIGHT * self._class_loss(link, classes, filled, previous, random)
        given, values = self._indicators(filled), torch.where(known, values, random.normal(*values.shape))
        for stage, part in list(zip(self.stages, self.parts, strict=True))[:stages]:
            total = total + stage(link, given, values[..., part], known[..., part], random)
            given = torch.cat([given, values[..., part]], -1)
        return total

    @torch.no_grad()
    def spreads(self, examples: Examples, random: Random) -> list[float]:
        """For each stage, how far two draws given the same things lie apart. It is 1 before any training."""
        given, result = self._indicators(examples.classes), []
        for stage, part in zip(self.stages, self.parts, strict=True):
            first, second = (stage.sample(examples.link, given, random) for _ in range(2))  # type: ignore[operator]
            result.append(float((first - second).abs().mean()) * math.sqrt(math.pi) / 2)
            given = torch.cat([given, examples.values[..., part]], -1)
        return result

    def _indicators(self, classes: Tensor) -> Tensor:
        if self.ends:
            # Truncation says nothing about the step, and many files lack the observation that follows it.
            classes = torch.cat([classes[..., :1] % TRUNCATES, classes[..., 1:]], -1)
        return one_hot(classes, self.sizes)

    def _class_loss(
        self, link: Tensor, classes: Tensor, filled: Tensor, previous: Tensor, random: Random
    ) -> Tensor:
        # One pass teaches every later variable given a random prefix, where exact conditionals need one each.
        count = len(self.sizes)
        prefix = (random.uniform(*classes.shape[:3], 1).square() * count).long()
        hidden = torch.arange(count, device=classes.device) >= prefix
        shown = filled.masked_fill(hidden, UNKNOWN)
        logits = self._logits(self._head_context(link), shown, previous, slice(None))
        # One softmax for each variable. Bounded logits need no shift before the exponential.
        indicator = one_hot(classes.masked_fill(~hidden, UNKNOWN), self.sizes)
        members = torch.eye(count, device=logits.device)[self.variable_of]
        normaliser = (logits.exp() @ members).log() * (hidden & (classes >= 0))
        return (normaliser.sum(-1) - (logits * indicator).sum(-1)).mean((1, 2))

    def _head_context(self, link: Tensor) -> Tensor | float:
        return self.head_link(rows(link)).view(*link.shape[:2], 1, -1) if self.head_link else 0.0

    def _hidden(self, context: Tensor | float, shown: Tensor, previous: Tensor, steps: slice) -> Tensor:
        inputs = [one_hot(shown, self.sizes), one_hot(previous, self.sizes), flags := (shown >= 0).float()]
        if self.leading:
            # A second digit is likely to repeat only if the first has, so the flag's sign tells of that.
            leading = constant(tuple(self.leading), shown.device)
            flags[..., leading] *= 1 - 2 * (shown == previous)[..., leading].float()
        if self.horizon > 1:
            inputs.append(position_features(self.horizon, shown.device)[steps].expand(*shown.shape[:3], -1))
        return self.head(rows(torch.cat(inputs, -1))).view(*shown.shape[:3], -1) + context

    def _logits(self, context: Tensor | float, shown: Tensor, previous: Tensor, steps: slice) -> Tensor:
        hidden = self._hidden(context, shown, previous, steps)
        outputs = self.head_last(2 * OUTPUT_SCALE * hardswish(rows(hidden))).view(*shown.shape[:3], -1)
        logits, repeat = outputs.clamp(-25, 25).split([len(self.variable_of), len(self.sizes)], -1)
        return logits + one_hot(previous, self.sizes) * repeat.index_select(-1, self.variable_of)

    @torch.no_grad()
    def sample(
        self,
        link: Tensor,
        previous: Tensor,
        random: Random,
        pick_end: PickEnd | None = None,
        settle: Settle | None = None,
        first: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """For links (row, feature), values (row, step, number) and classes (row, step, variable).

        The classes in `first` that are not unknown are the first step's.
        """
        link = link[:, None]
        classes = torch.full((len(link), 1, self.horizon, len(self.sizes)), UNKNOWN, device=link.device)
        if self.sizes:
            self._choose(classes, self._head_context(link), previous, random, pick_end, first)
        given = self._indicators(classes)
        values = given.new_empty((*given.shape[:3], self.numbers))
        for stage, part in zip(self.stages, self.parts, strict=True):
            drawn = values[..., part] = stage.sample(link, given, random)  # type: ignore[operator]
            if settle:
                drawn = settle(part, drawn.flatten(0, 2), classes.flatten(0, 2)).view(drawn.shape)
            given = torch.cat([given, drawn], -1)
        return values[:, 0], classes[:, 0]

    def _choose(
        self,
        classes: Tensor,
        context: Tensor | float,
        previous: Tensor,
        random: Random,
        pick_end: PickEnd | None,
        first: Tensor | None,
    ) -> None:
        """As `_logits` for one variable after another, where each choice only adds to the hidden layer."""
        total, weights, last = len(self.variable_of), self.head.weight.T, self.head_last
        edges = list(itertools.accumulate(self.sizes, initial=0))
        effects = weights[:total] + weights[2 * total + self.variable_of]
        # Each variable's outputs together: its classes, and then its repeat.
        order, widths = self.output_order, [size + 1 for size in self.sizes]
        scaled, biases = (
            x.index_select(0, order).split(widths) for x in (2 * OUTPUT_SCALE * last.weight, last.bias)
        )
        offsets = self.offsets.index_select(1, order).split(widths, 1)
        for step in range(self.horizon):
            chosen = classes[:, 0, step]
            here = slice(step, step + 1)
            hidden = self._hidden(context, classes[:, :, here], previous[:, None, None], here)[:, 0, 0]
            before = one_hot(previous, self.sizes)
            for variable, (low, high) in enumerate(itertools.pairwise(edges)):
                outputs = linear(hardswish(hidden), scaled[variable], biases[variable]).clamp_(-25, 25)
                outputs += (
                    offsets[variable].index_select(0, chosen[:, 0])
                    if self.ends and variable
                    else offsets[variable][0]
                )
                logits = outputs[:, :-1] + before[:, low:high] * outputs[:, -1:]
                if variable - 1 in self.leading:
                    logits += self.get_buffer(f"offsets_{variable}")[
                        chosen[:, 0] if self.ends else 0, chosen[:, variable - 1]
                    ]
                if variable == 0 and pick_end:
                    picked = pick_end(step, logits)
                else:
                    picked = draw(logits, random.uniform(len(logits)))
                if first is not None and step == 0:
                    picked = first[:, variable].where(first[:, variable] != UNKNOWN, picked)
                chosen[:, variable] = picked
                hidden += effects.index_select(0, low + picked)
                if variable in self.leading:
                    hidden -= 2 * (picked == previous[:, variable])[:, None] * weights[2 * total + variable]
            previous = chosen


def draw(logits: Tensor, uniform: Tensor) -> Tensor:
    cumulative = logits.softmax(-1).cumsum(-1)
    return (cumulative[:, :-1] <= uniform[:, None] * cumulative[:, -1:]).sum(-1)
