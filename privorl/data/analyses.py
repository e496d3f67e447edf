"""A regression or a mean that the owner declares under [analyses.NAME]. Here it is only text."""

from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from privorl.data.keys import Keys

# All of them share one part of the budget, and a regression's noise grows with the square of its terms.
MOST_ANALYSES, MOST_TERMS = 10, 20
# The name of the coefficient that every analysis has, unless it is `within`.
CONSTANT = "constant"

AnalysisName = Annotated[str, Field(min_length=1, max_length=200)]


class Analysis(Keys, frozen=True):
    """Least squares of `outcome` on `terms` and a constant. With no terms, that is the outcome's mean."""

    outcome: str
    terms: tuple[str, ...] = ()
    # Whether each person's means are removed first, which leaves no constant.
    within: bool = Field(default=False, strict=True)

    @property
    def coefficients(self) -> tuple[str, ...]:
        return self.terms if self.within else (CONSTANT, *self.terms)

    @field_validator("terms", mode="before")
    @classmethod
    def _one_term(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _answerable(self) -> Self:
        if len(self.terms) > MOST_TERMS:
            raise ValueError(f"it has {len(self.terms)} terms, and the limit is {MOST_TERMS}. Remove some")
        if self.within and not self.terms:
            raise ValueError("within = true leaves nothing of a mean. Add terms, or remove within")
        if CONSTANT in self.terms:
            raise ValueError(f"the constant is added for you. For a column of that name, write `{CONSTANT}`")
        return self
