"""What all the runs on a release's data have cost together, as a published copy states it."""

from pydantic import Field

from privorl.privacy.plan import Unit
from privorl.release.guarantee import Claim, terms
from privorl.release.wording import NOUNS


class Spent(Claim, frozen=True):
    """It is published, so it holds nothing that identifies the data or the ledger."""

    # Over the private runs, this one and unfinished ones included.
    epsilon: float = Field(ge=0)
    delta: float = Field(ge=0)
    runs: int = Field(ge=1)
    # Those runs' units, from the smallest.
    units: tuple[Unit, ...] = Field(min_length=1)
    runs_without_privacy: int = Field(0, ge=0)
    # False if the run's ledger was not found, so that there may be more runs.
    complete: bool = True

    @property
    def terms(self) -> str:
        return terms(self.epsilon, self.delta, "=" if self.complete else "≥")


def notes(spent: Spent, sites: int) -> list[str]:
    """How to read the total. The card has these, so they are a part of the label's format."""
    lines = []
    if spent.complete:
        lines.append("That is what the curator's ledger held when this was published.")
    else:
        lines.append("The run's ledger was not found when this was published, so there may be more runs.")
    if spent.runs > 1:
        lines.append("Cite this total: publishing the best of several runs costs all of them.")
    if len(spent.units) > 1:
        lines.append(
            f"The runs have different units, so the total protects one {NOUNS[spent.units[0]]} and nothing "
            "larger. Against someone who knows the rest of a larger unit, a run with that unit counts twice."
        )
    if spent.runs_without_privacy:
        lines.append(
            f"It leaves out {spent.runs_without_privacy:,} run(s) without privacy, which privorl does not "
            "publish. No total holds if the curator shared their output."
        )
    if sites > 1:
        lines.append("It counts the runs of the site that published. Other sites may have made more.")
    return lines


def summary(spent: Spent, sites: int) -> str:
    total = f"All runs on the same data: {spent.terms}, in {spent.runs:,} run(s)."
    return "\n  ".join([total, *notes(spent, sites)])
