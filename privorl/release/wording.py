"""The label's statements in plain words.

Verify compares a label and its card with these, letter for letter. So a change to released wording, here or
in the card, raises the label's format and keeps the old words, as earlier.py does.
"""

from typing import Any

from privorl.privacy.plan import Plan, Unit
from privorl.release import earlier

NOUNS: dict[Unit, str] = {"transition": "transition", "trajectory": "episode", "person": "person"}
NEIGHBOURS: dict[Unit, str] = {
    "transition": "Two data sets are neighbours if one is the other with one transition "
    "(s, a, r, s′, done) added or removed.",
    "trajectory": "Two data sets are neighbours if one is the other with one whole episode added or removed.",
    "person": "Two data sets are neighbours if one is the other with one whole person added or removed.",
}
DOMAIN = (
    "The guarantee is over data sets that privorl accepts, read in the same way. privorl refuses a file "
    "that it cannot read without guessing. Whether a file is refused is not protected."
)
TRUST_MODEL = (
    "Central: a trusted curator holds the sensitive data, runs privorl and shares this release alone. "
    "Recipients need not be trusted, and cannot query the sensitive data."
)
SEVERAL_SITES = (
    "Distributed: {} sites each held their own data, and added the whole noise of every mechanism before a "
    "count or a sum left them. So the guarantee holds for each site's units even if all the other sites "
    "collude, and recipients need not be trusted. A person who is at two sites counts twice."
)
COMPOSITION = (
    "The fixed mechanisms' ε and δ add up. The Gaussian ones compose with each other at the δ that is left, "
    "by their privacy loss distributions, or by their Rényi curve where that gives less. A "
    "noise multiplier is relative to the mechanism's whole L2 sensitivity, and batches are Poisson samples."
)
POST_PROCESSING = (
    "The synthetic data is sampled from the private model. Whatever is computed from this release without "
    "the sensitive data, any policy trained on it included, inherits the guarantee and its Rényi curve."
)
TREATED_AS_PUBLIC = (
    "The schema or the declared spaces, with their bounds and listed categories.",
    "Column names and storage types.",
    "How the file was read: its format, and the options that its metadata or the owner gave.",
    "The specifications and requirements of the environments, if the source had any.",
    "The settings of the run.",
    "The public data used in pre-training, if any. The model may reproduce it.",
)
OTHER_RUNS = (
    "Other runs on the same people, which add to this run's ε and δ. A published total has only the runs "
    "that were on record by then."
)
NOT_COVERED = (
    "Exploring the sensitive data to choose the schema or the settings, tuning on it, and choosing "
    "among runs by comparing them with it.",
    OTHER_RUNS,
    "The run's owner/ folder, with its evaluation and report, and the ledger.",
    "What the curator sees: error messages, run time and memory use.",
    "How the sensitive data is collected, stored and guarded.",
    "Facts about the population. They can be learned, and may apply to someone who is not in the data.",
    "Accuracy and fairness. Noise harms rare groups and rare events most.",
)
SITES_NOT_COVERED = "What the sites see of each other's timing, and whether one refuses to run or stops."
# The curator's own mechanisms. The method brings the words for all the others, as the label's `purposes`.
COUNT = {"count": "A noisy count of the units (OpenDP), which sets the plan and the default output size."}
VOTE = {
    "categories": "A noisy vote on category values that the owner did not list. Rare ones drop out.",
    "category-threshold": "The chance that the vote keeps a value that a single unit holds.",
}
UNNAMED = {
    "fixed": "A private step with an ε and δ of its own.",
    "gaussian": "Sums of each unit's bounded contribution, with Gaussian noise.",
}


def statements(plan: Plan, purposes: dict[str, str], label_format: int, sites: int = 1) -> dict[str, Any]:
    """The label's fields that are sentences. A run without privacy states no guarantee."""
    first = label_format == 1
    known = COUNT if purposes else earlier.descriptions(plan, label_format)
    known = known | VOTE if plan.has("category-threshold") else known
    guarantee = {
        "definition": "approximate differential privacy",
        "neighbours": NEIGHBOURS[plan.unit],
        "domain": None if first else DOMAIN,
        "composition": earlier.COMPOSITION if first else COMPOSITION,
        "post_processing": POST_PROCESSING,
    }
    other_runs = OTHER_RUNS if label_format > 2 else earlier.OTHER_RUNS
    not_covered = tuple(other_runs if line == OTHER_RUNS else line for line in NOT_COVERED)
    described = plan.mechanisms if plan.private else ()
    return {
        **(guarantee if plan.private else dict.fromkeys(guarantee)),
        "descriptions": {m.name: (known | purposes).get(m.name, UNNAMED[m.kind]) for m in described},
        "trust_model": TRUST_MODEL if sites == 1 else SEVERAL_SITES.format(sites),
        "treated_as_public": earlier.TREATED_AS_PUBLIC if first else TREATED_AS_PUBLIC,
        "not_covered": not_covered + (SITES_NOT_COVERED,) * (sites > 1),
    }
