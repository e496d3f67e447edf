"""A table's calibration: noisy targets for the statistics of its episodes. It is stored in model.json."""

from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat, model_validator

from privorl.data.episodes import Episodes
from privorl.model.statistics import Basis, is_key, statistics

Bounded = Annotated[float, Field(ge=-1e9, le=1e9)]


class Calibration(BaseModel, frozen=True, extra="forbid"):
    """Each tuple has a number for each statistic of the basis."""

    basis: Basis
    # These standardise the statistics. The vector is then clipped, for real and synthetic episodes alike.
    centre: tuple[Bounded, ...]
    scale: tuple[Bounded, ...]
    clip: PositiveFloat
    # The real episodes' mean vector, as far as noise shows it.
    target: tuple[Bounded, ...]
    # The picker's tilt that took the pilot there.
    tilt: tuple[Bounded, ...]

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if {len(x) for x in (self.centre, self.scale, self.target, self.tilt)} != {len(is_key(self.basis))}:
            raise ValueError("the vectors do not fit the basis")
        return self

    def vectors(self, data: Episodes) -> np.ndarray:
        """(episode, statistic), standardised and clipped."""
        x = statistics(self.basis, data)
        x -= np.array(self.centre, np.float32)
        x *= np.array(self.scale, np.float32)
        x *= self.clip / np.maximum(np.sqrt(np.einsum("ij,ij->i", x, x)), self.clip)[:, None]
        return x
