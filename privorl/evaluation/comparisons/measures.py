"""Every fidelity measure, for the synthetic data beside real against real and the public-only model."""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from privorl.data.episodes import Episodes
from privorl.data.frame import ending_name
from privorl.evaluation.comparisons.classifier import fit_classifier
from privorl.evaluation.comparisons.fidelity import correlation, ks_complement, marginal
from privorl.evaluation.comparisons.misleading import (
    Scores,
    ending_faults,
    rewards_beyond,
    tail_reward_errors,
)
from privorl.evaluation.comparisons.probes import MIN_ROWS, NOT_MEASURED, Probes, halves
from privorl.evaluation.features import has_reward

# A classifier whose AUC is less than this above real against real has no lead to explain.
LEAST_AUC_LEAD = 0.05
# A measure that rests on few steps may be off by this many standard errors, besides its slack.
CHANCE_ERRORS = 3
TAILS = ("reward_error_richest", "reward_error_poorest")


@dataclass(frozen=True)
class Definition:
    title: str
    meaning: str
    higher_is_better: bool
    # A rule of thumb: how much worse than real against real still counts as close.
    slack: float


DEFINITIONS = {
    "marginal": Definition("Marginals", "Likeness of each column's distribution; 1 is best.", True, 0.05),
    "correlation": Definition("Correlations", "Likeness of pairwise correlations; 1 is best.", True, 0.02),
    "next_state_error": Definition(
        "Next-state error", "Under a model fitted to real data, in deviations of a real step.", False, 0.1
    ),
    "reward_error": Definition(
        "Reward error", "Under a model fitted to real data, in deviations of the reward.", False, 0.1
    ),
    "reward_error_richest": Definition(
        "Reward error, best states", "The same where real rewards are in their top 5%.", False, 0.2
    ),
    "reward_error_poorest": Definition(
        "Reward error, worst states", "The same where real rewards are in their bottom 5%.", False, 0.2
    ),
    "rewards_beyond": Definition(
        "Rewards beyond the extremes", "The share clearly above or below every real reward.", False, 0.0005
    ),
    "false_terminations": Definition(
        "False terminations", "Endings where real episodes go on, for each episode.", False, 0.005
    ),
    "missing_exits": Definition(
        "Missing exits",
        "The share of endings that real episodes would make and that do not come.",
        False,
        0.1,
    ),
    "outside_support": Definition(
        "States outside the support",
        "The share further from real states than 99% of real ones are.",
        False,
        0.04,
    ),
    "classifier_auc": Definition(
        "Classifier AUC",
        "Telling windows of steps from real ones: 0.5 is chance and 1 is always.",
        False,
        0.2,
    ),
    "return_distribution": Definition("Returns", "Likeness of the episodes' returns; 1 is best.", True, 0.1),
    "length_distribution": Definition(
        "Episode lengths", "Likeness of the episodes' lengths; 1 is best.", True, 0.1
    ),
}


@dataclass(frozen=True)
class Measure:
    name: str
    synthetic: float | None = None
    # One half of the real data against the other: what a perfect synthesizer would score.
    real: float | None = None
    public_only: float | None = None
    # Why there is no figure.
    skipped: str | None = None
    # The classifier's columns, each with the share of its lead that it loses without them.
    lead: tuple[tuple[str, float], ...] = ()
    # How much worse than real against real chance alone could make it.
    chance: float = 0.0
    # The column that it is about, where it is about one.
    columns: tuple[str, ...] = ()

    @property
    def definition(self) -> Definition:
        return DEFINITIONS[self.name]

    @property
    def close(self) -> bool | None:
        if self.synthetic is None or self.real is None:
            return None
        worse = self.real - self.synthetic if self.definition.higher_is_better else self.synthetic - self.real
        return worse <= self.definition.slack + self.chance


def return_distribution(real: Episodes, synthetic: Episodes) -> float:
    # Equal returns summed in another order or precision must still tie.
    scale = float(np.abs(real.returns).max()) or 1.0
    return ks_complement((real.returns / scale).round(5), (synthetic.returns / scale).round(5))


def length_distribution(real: Episodes, synthetic: Episodes) -> float:
    return ks_complement(real.lengths, synthetic.lengths)


def _reasons_to_skip(real: Episodes, whole_episodes: bool) -> dict[str, str]:
    reasons: dict[str, str] = {}
    if not whole_episodes:
        single = "A transition-level release has no episodes."
        reasons |= dict.fromkeys(("return_distribution", "length_distribution"), single)
    if not has_reward(real):
        rewards = ("reward_error", *TAILS, "rewards_beyond", "return_distribution")
        reasons |= dict.fromkeys(rewards, "The real data has no reward.")
    elif np.nanmin(real.rewards) == np.nanmax(real.rewards):
        reasons |= dict.fromkeys(TAILS, "Every real reward is the same.")
    if not real.terminated.any():
        reasons["missing_exits"] = "No real episode terminates."
    if all(column.clock for column in real.layout.observations):
        reasons |= dict.fromkeys(("next_state_error", "outside_support"), "The data has no observations.")
    return reasons


def measure(
    real: Episodes, synthetic: Episodes, public_only: Episodes | None = None, *, whole_episodes: bool
) -> list[Measure]:
    if real.steps < 2 * MIN_ROWS:
        return [
            Measure(name, skipped=f"The real data has under {2 * MIN_ROWS} steps.") for name in DEFINITIONS
        ]
    reference, held_out = halves(real)
    others = [data.recode(real.layout) for data in (synthetic, public_only) if data is not None]
    candidates = [held_out, *others]
    probes = Probes(reference)

    def likeness(score: Callable[[Episodes, Episodes], float]) -> Callable[[], list[float]]:
        return lambda: [score(reference, held_out), *(score(real, data) for data in others)]

    scorers = {
        "marginal": likeness(marginal),
        "correlation": likeness(correlation),
        "next_state_error": lambda: probes.next_state_errors(candidates),
        "reward_error": lambda: probes.reward_errors(candidates),
        "outside_support": lambda: probes.outside_support(candidates),
        "return_distribution": likeness(return_distribution),
        "length_distribution": likeness(length_distribution),
    }
    reasons = _reasons_to_skip(real, whole_episodes)
    # On problems this small, threads wait for each other for longer than they work.
    with threadpool_limits(1):
        found = {name: _measured(name, scorer()) for name, scorer in scorers.items() if name not in reasons}
        found["classifier_auc"] = _classified(probes, candidates, whole_episodes)
        found |= _misleading(probes, real, candidates, reasons)
    return [found.get(name) or Measure(name, skipped=reasons[name]) for name in DEFINITIONS]


def _classified(probes: Probes, candidates: list[Episodes], whole_episodes: bool) -> Measure:
    classifiers = [fit_classifier(probes, data, whole_episodes) for data in candidates]
    found = _measured("classifier_auc", [c.auc if c else NOT_MEASURED for c in classifiers])
    if classifiers[1] is None or classifiers[1].auc < max(found.real or 0, 0.5) + LEAST_AUC_LEAD:
        return found
    return replace(found, lead=tuple(classifiers[1].lead()))


def _misleading(
    probes: Probes, real: Episodes, candidates: list[Episodes], skipped: Container[str]
) -> dict[str, Measure]:
    held_out, *others = candidates
    beyond = [rewards_beyond(probes.reference, held_out), *(rewards_beyond(real, data) for data in others)]
    of_rewards = {"rewards_beyond": beyond}
    if TAILS[0] not in skipped:
        of_rewards |= dict(zip(TAILS, tail_reward_errors(probes, candidates), strict=True))
    false, missing = ending_faults(probes, real, candidates)
    of_endings = {"false_terminations": false, "missing_exits": missing}
    return {
        name: _estimated(name, scores, column)
        for column, group in ((real.layout.reward.name, of_rewards), (ending_name(real), of_endings))
        for name, scores in group.items()
        if name not in skipped
    }


def _estimated(name: str, scores: Scores, column: str) -> Measure:
    found = _measured(name, [score.value if score else NOT_MEASURED for score in scores])
    error = math.hypot(*(score.error for score in scores[:2] if score))
    return replace(found, chance=CHANCE_ERRORS * error, columns=(column,))


def _measured(name: str, scores: list[float]) -> Measure:
    real, synthetic, *public_only = (float(score) if math.isfinite(score) else None for score in scores)
    if synthetic is None:
        few = "numeric columns vary" if name == "correlation" else "steps can be compared"
        return Measure(name, skipped=f"Too few {few}.")
    return Measure(name, synthetic, real, public_only[0] if public_only else None)
