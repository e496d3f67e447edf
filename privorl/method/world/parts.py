"""The pieces of a world model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.windows import episode_of
from privorl.method.world.columns import Columns
from privorl.method.world.linear import Basis, Categorical, Normal, choose, indicators, outputs
from privorl.method.world.traits import Traits

VALUE_FEATURES = 256
# On the indicators' covariance, so that a rare class and its noise explain little.
RIDGE = 0.01


@dataclass
class Steps:
    """Raw rows, filled in the order in which a step is drawn."""

    state: np.ndarray
    time: np.ndarray
    last_action: np.ndarray
    last_reward: np.ndarray
    # For a table, the means in the episode's memory, and its traits.
    means: np.ndarray
    traits: np.ndarray
    action: np.ndarray = field(init=False)
    after: np.ndarray = field(init=False)
    terminated: np.ndarray = field(init=False)
    reward: np.ndarray = field(init=False)

    @classmethod
    def of(cls, data: Episodes, rows: np.ndarray, traits: Traits) -> "Steps":
        """The situations at these rows, each with its past."""
        episodes = episode_of(data, rows)
        time = rows - data.offsets[episodes]
        means = data.annotated(traits.memory.means_before)[rows] if traits.used else np.zeros((len(rows), 0))
        # A first step looks back at itself, never into the episode before.
        before = rows - (time > 0)
        past = data.actions[before], data.rewards[before, None], means.astype(np.float32)
        return cls(data.observations[rows], time, *past, data.annotated(traits.of)[episodes])

    @classmethod
    def joined(cls, parts: Sequence["Steps"]) -> "Steps":
        return cls(*map(np.concatenate, zip(*(part._known for part in parts), strict=True)))

    def take(self, rows: np.ndarray) -> "Steps":
        return Steps(*(array[rows] for array in self._known))

    @property
    def _known(self) -> list[np.ndarray]:
        return [getattr(self, own.name) for own in fields(self) if own.init]


@dataclass(frozen=True)
class Value:
    """A function of the state, on random Fourier features (Rahimi and Recht 2007)."""

    frequencies: np.ndarray
    phases: np.ndarray
    weights: np.ndarray

    @classmethod
    def blank(cls, width: int, rng: np.random.Generator) -> "Value":
        sizes = np.geomspace(1.5, 12, VALUE_FEATURES) / width**0.5
        frequencies = rng.standard_normal((width, VALUE_FEATURES)) * sizes
        return cls(frequencies.astype("f"), rng.uniform(0, 2 * np.pi, VALUE_FEATURES).astype("f"), 0 * sizes)

    def features(self, inputs: np.ndarray) -> np.ndarray:
        return np.cos(inputs.astype(np.float32) @ self.frequencies + self.phases)

    def with_weights(self, weights: np.ndarray) -> "Value":
        return replace(self, weights=weights.astype(np.float32))

    def plus(self, other: "Value", rate: float) -> "Value":
        return self.with_weights(self.weights + rate * other.weights)


class Exit(NamedTuple):
    """An episode terminates once `side` times the score of one of the state's numbers passes `limit`."""

    number: int
    side: int
    limit: float

    def passed(self, scores: np.ndarray, share: float = 1.0) -> np.ndarray:
        """Whether they are past this share of the limit."""
        return self.side * scores[:, self.number] > share * self.limit


@dataclass
class Part:
    """One part of a step, given what was drawn before it."""

    columns: Columns
    inputs: Callable[[Steps], np.ndarray]
    basis: Basis
    numbers: Normal | None = None
    classes: Categorical | None = None

    def draw(self, steps: Steps, rng: np.random.Generator) -> np.ndarray:
        inputs = self.inputs(steps)
        values = self.numbers.draw(inputs, rng) if self.numbers else np.zeros((len(inputs), 0))
        classes = np.zeros((len(inputs), len(self.columns.sizes)), np.int64)
        classes = self.classes.draw(inputs, rng) if self.classes else classes
        return self.columns.decode(values, classes, steps.state if self.columns.codec.changing else None)


@dataclass(frozen=True)
class States:
    """Each class by a linear probability model of those before it, and then normal numbers given them all."""

    columns: Columns
    # Of the numbers and then the indicators.
    mean: np.ndarray
    covariance: np.ndarray

    def _classes(self, count: int, rng: np.random.Generator) -> np.ndarray:
        split, sizes = self.columns.count, self.columns.sizes
        mean, covariance = self.mean[split:].clip(0, 1), self.covariance[split:, split:]
        classes, seen, first = np.zeros((count, len(sizes)), np.int64), np.zeros((count, len(mean))), 0
        for n, size in enumerate(sizes):
            before, own = slice(first), slice(first, first + outputs(size))
            slopes = np.linalg.solve(
                covariance[before, before] + RIDGE * np.eye(first), covariance[before, own]
            )
            chances = (mean[own] + seen[:, before] @ slopes).clip(0, 1)
            # Cutting at zero makes rare classes commoner than they are.
            chances = (chances * mean[own] / chances.mean(0).clip(1e-9)).clip(0, 1)
            classes[:, n] = choose(chances if size > 2 else np.c_[1 - chances.sum(1), chances], rng)
            seen[:, own], first = indicators(classes[:, [n]], [size]) - mean[own], own.stop
        return classes

    def draw(self, count: int, rng: np.random.Generator, spread: float = 1.0) -> np.ndarray:
        split, sizes = self.columns.count, self.columns.sizes
        classes = self._classes(count, rng)
        given, cross = self.covariance[split:, split:], self.covariance[split:, :split]
        slopes = np.linalg.solve(given + RIDGE * np.eye(len(given)), cross)
        values, directions = np.linalg.eigh(self.covariance[:split, :split] - cross.T @ slopes)
        # Cut off, since starts mostly come from a box and normal tails would lie outside it.
        noise = rng.standard_normal((count, split)).clip(-2.5, 2.5)
        # The symmetric root, so that every site draws the same whichever signs its eigenvectors have.
        noise = noise @ (directions * values.clip(0) ** 0.5) @ directions.T
        centre = self.mean[:split] + (indicators(classes, sizes) - self.mean[split:]) @ slopes
        return self.columns.decode(centre + spread * noise, classes)
