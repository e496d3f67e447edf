"""From one run's guesses to a lower bound on ε (Steinke, Nasr and Jagielski 2023).

Each candidate joins the data on its own with chance `prior`. Under ε-DP, a guess of "member" is right with
chance at most q = prior e^ε / (prior e^ε + 1 - prior), whatever the output and the earlier candidates, so the
number of right guesses is at most binomial. With δ, one candidate's chance exceeds q by at most
prior (1 - prior) δ on average, and a union bound adds that for each. docs/audit.md has the steps.
"""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel
from scipy.optimize import brentq
from scipy.special import expit, logit
from scipy.stats import binom

CONFIDENCE = 0.95
# The numbers of guesses, as shares of the members that can be found. Few suit a weak leak, many a strong one.
GUESS_SHARES = (0.9, 0.3, 0.1, 0.03)


class Bound(BaseModel, frozen=True):
    epsilon: float
    guesses: int
    correct: int


def p_value(epsilon: float, delta: float, candidates: int, prior: float, guesses: int, correct: int) -> float:
    """At least the chance of this many right guesses against an (ε, δ)-DP mechanism. It rises with ε."""
    wrong = expit(-epsilon - logit(prior))
    return float(binom.cdf(guesses - correct, guesses, wrong) + candidates * prior * (1 - prior) * delta)


def refuted_epsilon(
    delta: float, candidates: int, prior: float, guesses: int, correct: int, risk: float
) -> float:
    """Every smaller ε is refuted, with a chance of error of at most `risk`."""

    def excess(epsilon: float) -> float:
        return p_value(epsilon, delta, candidates, prior, guesses, correct) - risk

    return 0.0 if excess(0) >= 0 else float(brentq(excess, 0, 60))


def guess_counts(findable: float) -> list[int]:
    return sorted({math.ceil(share * findable) for share in GUESS_SHARES}, reverse=True)


def lower_bound(
    scores: np.ndarray, included: np.ndarray, prior: float, delta: float, counts: Sequence[int]
) -> Bound:
    """Guesses the highest scores. `counts` are fixed before the run, and share the risk (Bonferroni)."""
    # Ties fall by position, which says nothing of membership.
    found = np.cumsum(included[np.argsort(-scores, kind="stable")])
    risk = (1 - CONFIDENCE) / len(counts)
    bounds = [
        Bound(
            epsilon=refuted_epsilon(delta, len(scores), prior, count, int(found[count - 1]), risk),
            guesses=count,
            correct=int(found[count - 1]),
        )
        for count in counts
    ]
    return max(bounds, key=lambda bound: bound.epsilon)


def ceiling(candidates: int, prior: float, delta: float, counts: Sequence[int]) -> float:
    """The bound if every guess were right."""
    return refuted_epsilon(delta, candidates, prior, max(counts), max(counts), (1 - CONFIDENCE) / len(counts))
