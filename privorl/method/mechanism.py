"""What each mechanism's module says about itself, and what it is given."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from privorl.config import Config
from privorl.data.layout import Layout
from privorl.method.planning import gaussian_mu
from privorl.method.pool import Pool
from privorl.model.random import Random
from privorl.privacy.curator import Curator
from privorl.privacy.plan import Budget

Settings = TypeVar("Settings")
LEAST_SHARE = 0.003


def width_of(layout: Layout) -> int:
    """Number columns and category values together."""
    return sum(len(column.values) or 1 for column in layout.columns)


def signal_of(count: float, budget: Budget) -> float:
    """The count times the budget's Gaussian-DP μ.

    A mean of unit vectors that took the whole budget would have noise of one over this.
    """
    if math.isinf(budget.epsilon):
        return math.inf
    return count * gaussian_mu(budget.epsilon, budget.delta) / budget.sites**0.5


@dataclass(frozen=True)
class Problem:
    """All that the plan may follow from. Each part is public or noised."""

    count: int
    layout: Layout
    budget: Budget
    config: Config
    public_steps: int = 0

    @property
    def signal(self) -> float:
        return signal_of(self.count, self.budget)

    @property
    def cohort(self) -> bool:
        """Whether it is a table of people, and not of a machine, which acts on a state of real numbers."""
        state = [column for column in self.layout.observations if not column.clock]
        machine = state and self.layout.actions and all(c.kind == "number" and not c.static for c in state)
        return self.layout.table is not None and not machine

    def share(self, need: float, most: float) -> float:
        """Of μ². It falls as the signal grows, but more slowly than the noise does."""
        return min(max(need / self.signal, LEAST_SHARE), most)


@dataclass(frozen=True)
class Workload:
    """A run's sizes and this machine's speeds, from which a dry run prices each mechanism."""

    config: Config
    # The sensitive data's rows and cells, and the rows of the release.
    rows: int
    cells: int
    released_rows: int
    # The mean and nearly the longest length of a drawn episode.
    mean_length: float
    longest: int
    # The seconds of a step of DP-SGD, of a step of pre-training, and of drawing (rows, batches).
    private_step: float
    plain_step: float
    drawing: Callable[[float, float], float]


@dataclass(frozen=True)
class Mechanism(Generic[Settings]):
    # As the plan and the label list it.
    name: str
    # What the card says of it.
    purpose: str
    # The share of the budget's μ² that it asks for. With none, it is left out of the plan.
    share: Callable[[Problem], float]
    seconds: Callable[[Workload], float]
    # A frozen dataclass of its tuned numbers.
    settings: Settings = None  # type: ignore[assignment]

    def tuned(self, config: Config) -> Settings:
        """With the values that the setting `tuning.NAME` gives."""
        given = {key: value for key, value in config.tuning.get(self.name, {}).items() if key != "share"}
        settings: Any = self.settings
        return replace(settings, **given) if given else settings

    def wanted(self, problem: Problem) -> float:
        """`tuning.NAME.share` multiplies the share, so 0 switches the mechanism off."""
        return self.share(problem) * problem.config.tuning.get(self.name, {}).get("share", 1)


@dataclass(frozen=True)
class Context:
    """What every stage works with, once the plan is frozen."""

    curator: Curator
    config: Config
    # For what needs no secrecy: pre-training and drawing samples.
    random: Random

    def has(self, mechanism: Mechanism) -> bool:
        return self.curator.plan.has(mechanism.name)

    def pool(self, mechanism: Mechanism) -> Pool:
        return Pool(self.curator, mechanism.name)
