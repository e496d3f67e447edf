"""A planned mechanism that answers many sums, each chosen in the light of the last (rule 11)."""

import itertools
from dataclasses import dataclass, field, replace

from privorl.privacy.curator import Curator
from privorl.privacy.sums import Noisy, Query


@dataclass
class Pool:
    """Numbers the sums and divides the budget. It is the curator that enforces the total."""

    curator: Curator
    name: str
    # Of the whole mechanism's μ².
    left: float = 1.0
    numbers: itertools.count = field(default_factory=itertools.count)

    def sum(self, query: Query, share: float | None = None) -> Noisy:
        """By default with all that is left."""
        share = self._take(self.left if share is None else share)
        return self.curator.sum(self.name, query, share * (1 - 1e-9), f"{self.name}-{next(self.numbers)}")

    def part(self, fraction: float) -> "Pool":
        """Sets this fraction of what is left aside."""
        return replace(self, left=self._take(fraction * self.left))

    def give_back(self, part: "Pool") -> None:
        self.left += part._take(part.left)

    @property
    def signal(self) -> float:
        return self.signal_at(self.left)

    def signal_at(self, share: float) -> float:
        """The units times this share's Gaussian-DP μ. A mean of unit vectors gets noise of one over that."""
        noise = self.curator.plan.gaussian(self.name).noise_multiplier * self.curator.budget.sites**0.5
        return self.curator.count * share**0.5 / max(noise, 1e-3)

    def _take(self, share: float) -> float:
        share = min(share, self.left)
        self.left -= share
        return share
