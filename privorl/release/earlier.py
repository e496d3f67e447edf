"""What labels of earlier formats said, where the present one differs. Verify needs it, so it only grows."""

from typing import Any

from privorl.privacy.plan import Plan

# Formats 1 and 2.
OTHER_RUNS = "Other runs on the same people. Each has its own ε and δ, and they add up."
PART_OF_PERSON = "one step, k steps or whole episodes of a person whose other data the attacker knows"
PART_OF_EPISODE = "one step or k steps of an episode whose other steps the attacker knows"
# By format, with its units. Format 1 counted too few: a change to each of two transitions is four.
OBSERVATION = {
    1: ("one observation, which is in two transitions: as s and as s′", 2),
    2: ("the value of one observation, which changes two transitions: as s and as s′", 4),
}

# Format 2, and later labels of a model that is as old.
MECHANISMS = {
    "count": "A noisy count of the units (OpenDP), which sets the plan and the default output size.",
    "ranges": "Noisy votes and histograms, which find each number's range, scale and recurring values.",
    "lengths": "Noisy histograms of episodes' lengths, endings and returns, and of a unit's amount of data.",
    "laws": "Noisy moments and a noisy vote, which find equations that every state meets.",
    "world-model": "Noisy sums for a small model of the dynamics, on whose rollouts training starts.",
    "shares": "Noisy counts of how often discrete values occur and repeat, which the model matches.",
    "rules": "Noisy moments and noisy votes, which find rules and a grid for time that nearly all rows keep.",
    "calibration": "Noisy means and products of the columns, which the synthetic rows are picked to match.",
    "model": "DP-SGD on the diffusion model, which clips each unit's gradient and adds noise to the sum.",
    "critic": "DP-SGD on a discriminator of real against synthetic states, which rejects poor samples. If it "
    "fails its trial, its other steps train the diffusion model.",
    "critic-calibration": "Noisy histograms of the discriminator's scores, which set its threshold.",
}

# Format 1.
COMPOSITION = (
    "The fixed mechanisms' ε and δ add up. The Gaussian ones compose with each other at the δ that is left, "
    "by Opacus's PRV accountant, or by its Rényi accountant where that gives less. A noise multiplier is "
    "relative to the mechanism's whole L2 sensitivity, and batches are Poisson samples."
)
TREATED_AS_PUBLIC = (
    "The schema or the declared spaces, with their bounds and listed categories.",
    "Column names and storage types.",
    "The environment's specification, if the source had one.",
    "The settings of the run.",
    "The public data used in pre-training, if any. The model may reproduce it.",
)
FIRST_MECHANISMS = {
    "count": "A noisy count of the units (OpenDP). It sets the sampling rate and the default output size.",
    "categories": "The choice of category values that the owner did not list (OpenDP). Rare ones drop out.",
    "ranges": "Noisy histograms over powers of two, which find each number column's range and skew.",
    "histograms": "Noisy histograms of the number columns, which narrow those ranges.",
    "points": "Noisy counts of values that recur exactly, such as zero or a bound.",
    "moments": "Noisy means and variances of clamped values, which set the columns' scales.",
    "lengths": "Noisy histograms of the episodes' lengths and endings, and of how much data a person has.",
    "shares": "Noisy counts of how often each discrete value occurs and repeats, which the model matches.",
    "model": "DP-SGD on the diffusion model: each unit's gradient is clipped, and the sum is noised.",
    "critic": "DP-SGD on a small classifier of real against synthetic states, which rejects poor samples.",
    "critic-calibration": "Noisy statistics of the critic's scores, which set its threshold for rejection.",
}


def descriptions(plan: Plan, label_format: int) -> dict[str, str]:
    """For a label with no `purposes`."""
    return FIRST_MECHANISMS if _has_first_method(plan, label_format) else MECHANISMS


def _has_first_method(plan: Plan, label_format: int) -> bool:
    """Whether these are format 1's mechanisms. A later label has them too if its model is that old."""
    return label_format == 1 or plan.has("histograms")


def on_guarantee(warning: str) -> bool:
    """privorl 0.1 warned of a δ that is now refused, and stored that among the notes on quality."""
    return warning.startswith(("ε", "δ"))


# These see every unit, so no sample rate can lower their cost.
ON_ALL_DATA = frozenset({*FIRST_MECHANISMS, *MECHANISMS} - {"count", "categories", "model", "critic"})


def needed_mechanisms(plan: Plan, label_format: int, settings: dict[str, Any], parts: set[str]) -> list[str]:
    """Those that made a model of privorl 0.1, which does not list them itself.

    `parts` has those of "observations", "critic", "rules" and "calibration" that the model has.
    """
    first = _has_first_method(plan, label_format)
    needed = ["ranges", "shares", *sorted(parts & {"rules", "calibration"})]
    if first:
        needed += ["histograms", "moments", "points"]
    if plan.unit != "transition":
        needed.append("lengths")
    # The first method trained a discriminator even where it then left it out of the release.
    if "critic" in parts or (first and settings.get("critic") and "observations" in parts):
        needed += ["critic", "critic-calibration"]
    return needed


def steps_fit(plan: Plan, label_format: int, settings: dict[str, Any], parts: set[str]) -> bool:
    """Whether the steps of the model and the discriminator are those that the settings ask for."""
    steps = settings["steps"]
    trained, judged = (plan.gaussian(name).steps if plan.has(name) else 0 for name in ("model", "critic"))
    if _has_first_method(plan, label_format):
        judging = "critic" in needed_mechanisms(plan, label_format, settings, parts)
        return (trained, judged) == (steps, max(1, round(settings["critic"] * steps)) if judging else 0)
    if "critic" in parts:
        return trained >= steps and judged > 0
    # With no discriminator to train, its steps may have gone to the model.
    return trained >= steps or trained + judged == steps
