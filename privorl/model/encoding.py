"""What a model knows of its data before any training. These records are stored in model.json."""

from typing import Annotated, Self

from pydantic import BaseModel, Field, model_validator

from privorl.data.layout import Layout
from privorl.data.limits import MAX_CHOICES, MAX_VALUE
from privorl.data.times import TimeGrid

# Found rules are few and short. A model may come from anywhere, and long ones would stall sampling.
MOST_RULES, MOST_NODES = 64, 60
# A table's model remembers how often each value of an observation occurred, if it has no more than so many.
MOST_REMEMBERED_CLASSES = 16


class Law(BaseModel, frozen=True, extra="forbid"):
    """constant + Σ (linear · z + square · z²) = 0, where z = (value - centre) / size in each of `columns`."""

    columns: tuple[int, ...]
    centres: tuple[float, ...]
    sizes: tuple[float, ...]
    constant: float
    linear: tuple[float, ...]
    square: tuple[float, ...]


class Scale(BaseModel, frozen=True, extra="forbid"):
    """How a number column is modelled. A category column keeps the defaults."""

    # No value passes these. Unless declared or seen to hold, they lie far outside the span.
    low: float = -1.0
    high: float = 1.0
    # How far the data was seen to reach. None where that was not found.
    span: tuple[float, float] | None = None
    # The asinh scale: a skewed column is modelled as asinh(value / knee). Field names are stored keys.
    knee: float | None = None
    mean: float = 0.0
    deviation: float = 1.0
    # The autoregressive coefficient: the next score is carry * score + change * (what the model draws).
    carry: float = 0.0
    change: float = 1.0
    # Values that recur exactly are classes, since a density cannot hit them.
    atoms: tuple[float, ...] = ()
    # Whether any other value occurs.
    continuous: bool = True
    # Whether "the same as before" is a class.
    sticky: bool = False
    # A category of very many values is modelled as two digits in this base.
    radix: int | None = Field(None, ge=2, le=MAX_CHOICES)


class Encoding(BaseModel, frozen=True, extra="forbid"):
    """All that the model knows of the data before training. Every part is public or noised."""

    layout: Layout
    scales: tuple[Scale, ...]  # one for each of layout.columns
    # For each length from 1, the chance that an episode is terminated there, and that it is truncated there.
    lengths: tuple[tuple[float, float], ...] = ((0.0, 1.0),)
    steps_per_unit: float = 1.0
    episodes_per_unit: float = 1.0
    # Most units have no more steps than this.
    most_steps: float = 1.0
    # Edges between the episodes' returns, and the share of episodes below, between and above them.
    returns: tuple[tuple[float, ...], tuple[float, ...]] = ((), (1.0,))
    # No bin's target falls by more than this share of the model's own, before the targets are rescaled.
    returns_pull: float = Field(1.0, ge=0, le=1)
    # Equations that every state meets.
    laws: tuple[Law, ...] = ()
    # Rules and a grid that were found in the data. Sampling keeps them where it can.
    rules: tuple[str, ...] = Field((), max_length=MOST_RULES)
    times: TimeGrid | None = None
    # Whether a gap of 0 gives two rows the same time.
    ties: bool = False
    # At transition level, whether a row's time is its own, and not the first of its episode.
    own_times: bool = False
    # Models stored without this redraw the few transitions whose state lies beyond a span.
    keeps_strays: bool = False
    # If set, the model has a table's longer memory. Each is the share of a fading sum that outlasts a step.
    memory: tuple[Annotated[float, Field(ge=0, lt=1)], ...] | None = Field(None, max_length=8)

    @model_validator(mode="after")
    def _grid_fits(self) -> Self:
        if (
            self.times
            and self.times.step
            and not 1e-9 <= self.times.step <= (12 if self.times.months else MAX_VALUE)
        ):
            raise ValueError("the step of the grid for time is out of range")
        if self.times and not any(column.clock for column in self.layout.observations):
            raise ValueError("there is a grid for time, but no time")
        return self

    @property
    def terminating(self) -> float:
        """The share of episodes that terminate."""
        return sum(chance for chance, _ in self.lengths)

    @property
    def mean_length(self) -> float:
        return sum(length * sum(chances) for length, chances in enumerate(self.lengths, 1))
