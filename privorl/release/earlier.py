"""What labels of earlier formats said, where the present one differs. Verify needs it, so it only grows."""

from privorl.privacy.plan import Plan

# Formats 1 and 2.
OTHER_RUNS = "Other runs on the same people. Each has its own ε and δ, and they add up."
PART_OF_PERSON = "one step, k steps or whole episodes of a person whose other data the attacker knows"
PART_OF_EPISODE = "one step or k steps of an episode whose other steps the attacker knows"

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
# Too few: a change to each of two transitions is four units.
OBSERVATION = ("one observation, which is in two transitions: as s and as s′", 2)
MECHANISMS = {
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


def has_first_method(plan: Plan) -> bool:
    """Whether these are format 1's mechanisms. A later label has them too if its model is that old."""
    return plan.has("histograms")
