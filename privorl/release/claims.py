"""Whether what a label says follows from its mechanisms, and agrees with the model beside it."""

import functools
import math
from collections.abc import Set

from privorl.privacy.plan import Gaussian, Plan, check_size, total_epsilon
from privorl.release import earlier, guarantee, wording
from privorl.release.guarantee import FALSE_POSITIVE_RATE, RENYI_ORDERS
from privorl.release.label import MODEL, Label, flat_settings, portable
from privorl.release.model import ModelFacts
from privorl.release.spent import Spent

# Room for another machine's floating point.
TOLERANCE = 1e-4
# The mechanism that made the weights.
TRAINING = "model"
_total_epsilon = functools.lru_cache(maxsize=16)(total_epsilon)


def at_least(what: str, stated: float | None, computed: float | None) -> None:
    if computed is None or stated is None or not stated >= computed * (1 - TOLERANCE):
        raise ValueError(f"the label gives {stated} for {what}, but its mechanisms give {computed}")


def _training_steps(label: Label) -> int:
    return sum(m.steps for m in label.mechanisms if isinstance(m, Gaussian) and m.name == TRAINING)


def recompute(label: Label) -> float:
    if not label.private or label.epsilon is None:
        raise ValueError("the run was not private, so there is no guarantee")
    if not _training_steps(label):
        raise ValueError(f'the label has no Gaussian "{TRAINING}" mechanism to account for the training')
    check_size(label.mechanisms)
    return _total_epsilon(label.mechanisms, label.delta)


def check_claims(label: Label) -> str:
    """Everything that the label derives from its plan, in figures and in words."""
    if label.private:
        _check_figures(label)
    elif label.epsilon is not None or label.attack or label.scales or label.renyi or label.spent:
        raise ValueError("the run was not private, and the label claims a guarantee")
    for name, words in wording.statements(label.plan, label.purposes, label.format, label.sites).items():
        if getattr(label, name) != words:
            raise ValueError(f'"{name}" is not what label format {label.format} says of such a run')
    if label.format == 1 and (label.reading or label.about.model_dump() or label.where is not None):
        raise ValueError('label format 1 has no "reading", no "about" and no "where"')
    if label.format == 1 and (label.sites > 1 or label.earlier_releases):
        raise ValueError('label format 1 has no "sites" and no "earlier_releases"')
    if label.format < 3 and (label.purposes or label.match):
        raise ValueError(f'label format {label.format} has no "purposes" and no "match"')
    if not all(map(label.plan.has, label.purposes)):
        raise ValueError('"purposes" describes a mechanism that the label does not list')
    if label.spent:
        _check_total(label, label.spent)
    return "the figures and the statements follow from the mechanisms and the unit"


def _check_total(label: Label, spent: Spent) -> None:
    """Only the curator's ledger could confirm it, but it has to include this run."""
    if label.format < 3:
        raise ValueError(f'label format {label.format} has no "spent"')
    if spent.epsilon < (label.epsilon or 0) or spent.delta < label.delta or label.unit not in spent.units:
        raise ValueError('"spent" does not cover this run')


def _check_figures(label: Label) -> None:
    plan, attack, renyi = label.plan, label.attack, label.renyi
    if attack is None or renyi is None or not label.scales:
        raise ValueError("the attacker's rate, the scales or the Rényi curve is missing")
    if attack.false_positive_rate != FALSE_POSITIVE_RATE or renyi.orders != RENYI_ORDERS:
        raise ValueError("the false-positive rate or the Rényi orders are not those of the format")

    curve = guarantee.attack_curve(plan)
    at_least("the attacker's rate", attack.true_positive_rate, curve(FALSE_POSITIVE_RATE))
    expected = guarantee.groups(label.unit, label.steps_per_episode, label.format, label.sites)
    if [(scale.what, scale.units) for scale in label.scales] != expected:
        raise ValueError(f"the scales are not those of the unit {label.unit}")
    for stated in label.scales:
        computed = guarantee.group(plan, curve, stated.what, stated.units, FALSE_POSITIVE_RATE)
        for name in ("epsilon", "delta", "true_positive_rate"):
            if stated.units or getattr(stated, name) is not None:
                at_least(f"the {name} of {stated.what}", getattr(stated, name), getattr(computed, name))
        if computed.vacuous and not stated.vacuous:
            raise ValueError(f"the bound for {stated.what} is vacuous, and the label does not say so")
    exact = guarantee.renyi(plan)
    at_least("the Rényi curve's δ", renyi.delta, exact.delta)
    for order, ours, theirs in zip(renyi.orders, exact.divergences, renyi.divergences, strict=True):
        at_least(f"the Rényi divergence of order {order}", theirs, ours)


def check_model(label: Label, model: ModelFacts) -> str:
    # A model that is sampled again gains the settings that were added since its run.
    stated, stored = flat_settings(label.settings), flat_settings(model.settings)
    names = {*stated, "level", "steps", *(stored if label.format == 1 else ())}
    if changed := sorted(n for n in names if n not in stated or n not in stored or stated[n] != stored[n]):
        raise ValueError(f"the label and {MODEL} disagree on the settings {', '.join(changed)}")
    if label.sites != model.sites:
        raise ValueError(f"the label and {MODEL} disagree on the number of sites")
    if label.level != model.settings["level"]:
        raise ValueError(f"the label's level is {label.level}, and the model's is not")
    if any({warning, portable(warning)}.isdisjoint(label.warnings) for warning in model.warnings):
        raise ValueError(f"the label leaves out a warning that is in {MODEL}")
    for name in "steps_per_episode", "episodes_per_unit":
        mean = getattr(label, name)
        if mean is not None and not math.isclose(mean, getattr(model, name), rel_tol=TOLERANCE):
            raise ValueError(f'the label and {MODEL} disagree on "{name}"')
    _check_unit(label, model)
    if label.private:
        _check_mechanisms(label, model)
    return "the weights are finite and fit the settings, and those agree with the label"


def _check_unit(label: Label, model: ModelFacts) -> None:
    if (label.unit, label.level) == ("transition", "trajectory"):
        raise ValueError("a model of whole episodes cannot have the transition as its unit")
    if label.unit == "person" and model.layout.table is not None and model.layout.table.person is None:
        raise ValueError("the unit is the person, and the table's schema names no person")


def _check_mechanisms(label: Label, model: ModelFacts) -> None:
    """The mechanisms must cover the work that the model shows."""
    plan, steps = label.plan, model.settings["steps"]
    if label.purposes:
        _check_kinds(plan, needed=[], on_all_data=set())
        fits = _training_steps(label) >= steps
    else:
        stored = plan, label.format, model.settings, model.parts
        _check_kinds(plan, earlier.needed_mechanisms(*stored), earlier.ON_ALL_DATA)
        fits = earlier.steps_fit(*stored)
    if not fits:
        raise ValueError(f"the steps of the mechanisms do not fit the {steps:,} steps of the settings")
    if (label.purposes or model.mechanisms) and label.mechanisms != model.mechanisms:
        raise ValueError(f"the label and {MODEL} disagree on the mechanisms")


def _check_kinds(plan: Plan, needed: list[str], on_all_data: Set[str]) -> None:
    """Beside those that are given, every run has the curator's count, and may have its vote on categories."""
    needed, fixed = ["count", *needed], {"count", "categories"}
    # The vote was once a fixed step. Now it is Gaussian, with a fixed threshold.
    if plan.has("category-threshold"):
        fixed, on_all_data = {"count", "category-threshold"}, {*on_all_data, "categories"}
        needed.append("categories")
    if missing := [name for name in needed if not plan.has(name)]:
        raise ValueError(f"the label has no mechanism for {', '.join(missing)}")
    for m in plan.mechanisms:
        if m.name in on_all_data and not (isinstance(m, Gaussian) and m.sample_rate == 1):
            raise ValueError(f'"{m.name}" is not listed as a Gaussian mechanism on all the data')
        if m.name in fixed and not getattr(m, "epsilon", 0) > 0:
            raise ValueError(f'"{m.name}" is not listed with an ε of its own')
        if m.name in fixed - {"count"} and not getattr(m, "delta", 0) > 0:
            raise ValueError(f'"{m.name}" is not listed with a δ of its own')
