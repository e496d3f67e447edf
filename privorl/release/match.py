"""How far a release is from its run's own noisy measurements. It needs no sensitive data, so it is free."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from privorl.release.guarantee import Claim

# The largest distances that still count as close and as fair. The card states them.
CLOSE, FAIR = 0.05, 0.15


class Match(Claim, frozen=True):
    # What was measured, in a recipient's words, such as "where states lie: x and y".
    about: str
    # The share of the synthetic data that would have to move to agree, beyond what noise explains.
    distance: float = Field(ge=0, le=1)

    @property
    def grade(self) -> Literal["close", "fair", "poor"]:
        return "close" if self.distance <= CLOSE else "fair" if self.distance <= FAIR else "poor"


def worst_first(matches: Iterable[Match]) -> list[Match]:
    return sorted(matches, key=lambda match: -match.distance)


def poor_matches(matches: Iterable[Match]) -> list[str]:
    """A sentence for each, for whoever made the release or is about to publish it."""
    return [
        f"Poor match, {match.about}: {match.distance:.0%} of the synthetic data would have to move to agree "
        "with the run's noisy measurement."
        for match in worst_first(matches)
        if match.grade == "poor"
    ]
