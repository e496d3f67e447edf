"""The format of model.safetensors: the name and shape of each tensor, given what model.json says.

A recipient checks a release without torch, so the shapes are worked out here and not read off the networks.
tests/test_weights.py holds the two together. Whoever changes a network's shape changes a stored format, and
does so here too, behind a field of model.json whose default gives the old shape.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from privorl.config import Config
from privorl.data.layout import Column
from privorl.errors import InputError
from privorl.model.encoding import MOST_REMEMBERED_CLASSES, Encoding, Scale
from privorl.release.label import MODEL, WEIGHTS
from privorl.runtime.records import check_format, metadata, reading

Weights = dict[str, np.ndarray]
Shapes = Iterator[tuple[str, tuple[int, ...]]]
# What the file's header may hold.
METADATA = {"format", "privorl_format"}
# As in the modules of model/.
ENDINGS, HEAD_WIDTH, DENOISER_OUTPUTS = 3, 64, 3
NOISE_FEATURES, POSITION_FEATURES, MOST_FREQUENCIES = 6, 8, 24
CRITIC_WIDTH, CRITIC_BINS = 48, 40


def read_weights(release: Path, encoding: Encoding, config: Config) -> Weights:
    """Raises unless the file holds this model's tensors, all finite, and nothing else."""
    path = release / WEIGHTS
    with reading(path):
        header, weights = metadata(path), safetensors.numpy.load(path.read_bytes())
        check_format(path, int(header["privorl_format"]))
    if not header.keys() <= METADATA:
        raise InputError(f"{path} has other metadata than its format. Get a fresh copy.")
    expected = dict(shapes(encoding, config, has_critic(weights)))
    if odd := sorted(weights.keys() ^ expected.keys()):
        raise _unfit(path, f"{odd[0]} is {'missing' if odd[0] in expected else 'no part of the model'}")
    for name, array in weights.items():
        if (array.shape, array.dtype) != (expected[name], np.float32):
            raise _unfit(path, f"{name} has another shape or type")
        rejects_nothing = name == "critic.floor" and array == -np.inf
        if not (np.isfinite(array).all() or rejects_nothing):
            raise InputError(f"{path}: {name} is not finite. Get a fresh copy.")
    return weights


def has_critic(weights: Weights) -> bool:
    """Models of privorl 0.1 may come with a classifier that rejects impossible states."""
    return any(name.startswith("critic.") for name in weights)


def _unfit(path: Path, cause: str) -> InputError:
    return InputError(f"{path} does not fit {MODEL}: {cause}. Get a fresh copy.")


class _Variable(NamedTuple):
    classes: int
    of_category: bool = False
    # A category of very many values is two variables, its digits.
    first_digit: bool = False


class _Part(NamedTuple):
    """A state, an action or a reward, as model/codec.py encodes it."""

    numbers: int
    # Of the numbers, those that the diffusion draws.
    drawn: int
    variables: list[_Variable]


def shapes(encoding: Encoding, config: Config, critic: bool) -> Shapes:
    layout = encoding.layout
    columns, split = list(zip(layout.columns, encoding.scales, strict=True)), len(layout.observations)
    state, action, reward = _part(columns[:split]), _part(columns[split:-1]), _part(columns[-1:])
    next_state = _part([(c, scale) for c, scale in columns[:split] if not c.static], changing=True)
    features = state.numbers + _waves(state.numbers, config) + sum(v.classes for v in state.variables)

    stages = [action.drawn, next_state.drawn, reward.drawn]
    variables = [_Variable(ENDINGS), *action.variables, *reward.variables, *next_state.variables]
    link = features + _history(action, next_state, encoding, config)
    yield "model.hazard_offsets", (len(encoding.lengths), ENDINGS)
    yield from _conditional("model.start", 0, [state.drawn], state.variables, config)
    yield from _conditional("model.step", link, stages if config.staged else [sum(stages)], variables, config)
    if critic:
        yield from _linear("critic.first", features, CRITIC_WIDTH)
        yield from _residual("critic.body", CRITIC_WIDTH, 1)
        yield from _linear("critic.last", CRITIC_WIDTH, 1)
        yield "critic.edges", (CRITIC_BINS - 1,)
        yield "critic.ratios", (CRITIC_BINS,)
        yield "critic.floor", ()


def _history(action: _Part, changing: _Part, encoding: Encoding, config: Config) -> int:
    """The inputs that `Featurizer.link` adds to those of the state."""
    if config.level == "transition":
        return 1
    clock = 2
    if not config.history:
        return clock
    doing = action.numbers + sum(v.classes for v in action.variables if v.of_category)
    # What was done, what it earned, and their products: for the last step, and as running means.
    done = 2 * doing + 1
    if encoding.memory is None:
        return clock + 2 * done
    remembered = (v for v in changing.variables if v.of_category and v.classes <= MOST_REMEMBERED_CLASSES)
    seeing, repeats = changing.numbers + sum(v.classes for v in remembered), len(encoding.layout.actions)
    # The time that has passed, the table's time and its waves.
    times = 2 + _waves(1, config)
    return clock + (2 + len(encoding.memory)) * done + repeats + seeing + times


def _part(columns: Sequence[tuple[Column, Scale]], changing: bool = False) -> _Part:
    scales = [scale for column, scale in columns if column.kind != "category"]
    variables = [v for column, scale in columns for v in _variables(column, scale, changing)]
    return _Part(len(scales), sum(scale.continuous for scale in scales), variables)


def _variables(column: Column, scale: Scale, changing: bool) -> list[_Variable]:
    if column.kind == "category":
        classes = max(1, len(column.values) + column.missing)
        if scale.radix:
            return [_Variable(math.ceil(classes / scale.radix), True, True), _Variable(scale.radix, True)]
        return [_Variable(classes, True)]
    classes = max(1, len(scale.atoms) + column.missing + scale.continuous) + (changing and scale.sticky)
    return [] if classes == 1 and scale.continuous else [_Variable(classes)]


def _waves(numbers: int, config: Config) -> int:
    return 2 * numbers * min(config.frequencies, MOST_FREQUENCIES // max(numbers, 1))


def _conditional(
    name: str, link: int, stages: list[int], variables: list[_Variable], config: Config
) -> Shapes:
    """The model of first states has no link, and always a plain network over one step."""
    denoiser, horizon, endings = (config.denoiser, config.horizon, ENDINGS) if link else ("mlp", 1, 1)
    classes = sum(v.classes for v in variables)
    yield f"{name}.offsets", (endings, classes + len(variables))
    for n, variable in enumerate(variables):
        if variable.first_digit:
            yield f"{name}.offsets_{n + 1}", (endings, variable.classes, variables[n + 1].classes)
    if variables:
        positions = POSITION_FEATURES if horizon > 1 else 0
        yield from _linear(f"{name}.head", 2 * classes + len(variables) + positions, HEAD_WIDTH)
        yield from _linear(f"{name}.head_last", HEAD_WIDTH, classes + len(variables))
    if variables and link:
        yield from _linear(f"{name}.head_link.0", link, HEAD_WIDTH)
        yield from _residual(f"{name}.head_link.1", HEAD_WIDTH, 2)
    given = classes
    for n, numbers in enumerate(filter(None, stages)):
        if link:
            yield from _linear(f"{name}.stages.{n}.link", link, config.width)
        inputs = numbers + given + NOISE_FEATURES + (0 if link else _waves(numbers, config))
        sizes = inputs, DENOISER_OUTPUTS * numbers, horizon, config.width, config.depth
        yield from _DENOISERS[denoiser](f"{name}.stages.{n}.denoiser", *sizes)
        given += numbers


def _mlp(name: str, inputs: int, outputs: int, horizon: int, width: int, depth: int) -> Shapes:
    yield from _linear(f"{name}.first", horizon * inputs, width)
    yield from _residual(f"{name}.body", width, depth)
    yield from _linear(f"{name}.last", width, horizon * outputs)


def _transformer(name: str, inputs: int, outputs: int, horizon: int, width: int, depth: int) -> Shapes:
    yield from _linear(f"{name}.first", inputs + POSITION_FEATURES, width)
    for n in range(depth):
        yield from _linear(f"{name}.layers.{n}.attend", width, 3 * width)
        yield from _linear(f"{name}.layers.{n}.merge", width, width)
        yield from _linear(f"{name}.layers.{n}.widen", width, 2 * width)
        yield from _linear(f"{name}.layers.{n}.narrow", 2 * width, width)
    yield from _linear(f"{name}.last", width, outputs)


def _unet(name: str, inputs: int, outputs: int, horizon: int, width: int, depth: int) -> Shapes:
    yield from _linear(f"{name}.first", inputs + POSITION_FEATURES, width)
    for layer in ["middle", *(f"{way}.{n}" for way in ("down", "up") for n in range(depth))]:
        yield from _linear(f"{name}.{layer}.linear", 3 * width, width)
    yield from _linear(f"{name}.last", width, outputs)


_DENOISERS = {"mlp": _mlp, "transformer": _transformer, "unet": _unet}


def _residual(name: str, width: int, depth: int) -> Shapes:
    for n in range(depth):
        yield from _linear(f"{name}.layers.{n}", width, width)


def _linear(name: str, inputs: int, outputs: int) -> Shapes:
    yield f"{name}.weight", (outputs, inputs)
    yield f"{name}.bias", (outputs,)
