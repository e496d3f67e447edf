"""What a run found out about its declared analyses. It is stored in model.json."""

import math
from statistics import NormalDist
from typing import Self

from pydantic import BaseModel, model_validator

# An interval reaches this many standard errors either side, for 95%.
Z = NormalDist().inv_cdf(0.975)


class Estimate(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """One coefficient. Where the data cannot bound it, all three numbers are None."""

    estimate: float | None = None
    # It allows for sampling error, the privacy noise and the bias of clipping.
    interval: tuple[float, float] | tuple[None, None] = (None, None)

    @property
    def half_width(self) -> float:
        low, high = self.interval
        return math.inf if low is None or high is None else (high - low) / 2

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        low, high = self.interval
        if self.estimate is None and low is None:
            return self
        if self.estimate is None or low is None or high is None or not low <= self.estimate <= high:
            raise ValueError("an estimate is not inside its interval")
        return self


# By analysis, and then by coefficient.
Estimates = dict[str, dict[str, Estimate]]
