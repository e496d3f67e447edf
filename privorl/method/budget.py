"""Divides the budget among the mechanisms, and sizes the networks. Both follow from a `Problem` alone."""

import math
from dataclasses import fields
from functools import partial

import numpy as np

from privorl.config import Config
from privorl.data.layout import Layout
from privorl.errors import InputError
from privorl.method.analyses import ANALYSES
from privorl.method.calibration import CALIBRATION
from privorl.method.encoding.measure import LAWS, LENGTHS, RANGES
from privorl.method.marginals import SHARES
from privorl.method.mechanism import Context, Mechanism, Problem
from privorl.method.planning import Allocation, calibrated
from privorl.method.rules import RULES
from privorl.method.shortage import check_selection
from privorl.method.tables import TABLES
from privorl.method.training import MODEL
from privorl.method.warm_start import WORLD
from privorl.model.random import Random
from privorl.privacy.curator import Curator
from privorl.privacy.plan import Budget, Gaussian
from privorl.runtime.threads import suit_threads

# These take what they ask for. The world model comes next, and DP-SGD gets the rest.
STATISTICS: tuple[Mechanism, ...] = (RANGES, SHARES, LENGTHS, RULES, CALIBRATION, LAWS, TABLES)
MECHANISMS: tuple[Mechanism, ...] = (*STATISTICS, WORLD, MODEL, ANALYSES)
# A model with so few steps is a trial, whose samples gain nothing from redraws or a fine sampler.
TRIAL_STEPS = 100
# Along one column of a noisy table. A triple's size is the cube of that.
MOST_TUNED_KNOTS = 128
# Zero switches these tuned numbers off. At zero any other might stop a run that has been charged.
SWITCHES = {
    TABLES.name: ("least_share", "margin", "rounds", "slack"),
    WORLD.name: (
        "least_share",
        "occupancy",
        "exits",
        "numbers_table",
        "classes_table",
        "imitation",
        "shrinkage",
        "precise",
    ),
    RULES.name: ("overlap", "weight_slack", "every_subject", "most_cells", "early_votes", "margin"),
    LENGTHS.name: ("returns_pull",),
    CALIBRATION.name: ("long_episode",),
    ANALYSES.name: ("margin", "rare"),
}


def freeze_plan(curator: Curator, config: Config, public_steps: int, random: Random) -> Context:
    """Draws the count and the categories, and settles all that follows from them."""
    curator.select(partial(divide_budget, config=config, public=public_steps))
    check_selection(curator)
    problem = Problem(curator.count, curator.layout, curator.budget, config, public_steps)
    # Stored, so that a resumed run builds the model that it began.
    stored = curator.checkpoints.record("settings", Config, partial(sized, problem))
    # The plan was made before the categories were chosen, and it decides the steps.
    steps = min(stored.steps, curator.plan.gaussian(MODEL.name).steps)
    settled = stored.model_copy(
        update={"micro_rows": config.micro_rows, "chosen": config.chosen, "steps": steps}
    )
    suit_threads(settled.width)
    return Context(curator, settled, random)


def divide_budget(
    count: int, layout: Layout, budget: Budget, config: Config, public: int = 0
) -> list[Gaussian]:
    """`public` is the number of public steps."""
    return calibrated(layout, budget, allocate(Problem(count, layout, budget, config, public)))


def allocate(problem: Problem) -> list[Allocation]:
    shares, config = _shares(problem), sized(problem)
    rest, settings = shares.pop(MODEL.name), MODEL.tuned(config)
    # Averaging more of a unit's rows gives more signal for the same noise, so units are kept few.
    wanted = settings.enough_noise * math.sqrt(problem.budget.sites * rest / config.steps) * problem.signal
    fragments = max(1, config.rows // config.horizon)
    units = round(min(max(wanted, settings.fewest_units), fragments))
    batch = config.batch or (fragments if problem.budget.unit == "transition" else units)
    rate = min(1.0, batch / problem.count)
    training = Allocation(name=MODEL.name, share=rest, sample_rate=rate, steps=config.steps)
    return [*(Allocation(name=name, share=share) for name, share in shares.items()), training]


def _shares(problem: Problem) -> dict[str, float]:
    """Of the budget's μ², for each mechanism that runs."""
    shares = {mechanism.name: mechanism.wanted(problem) for mechanism in STATISTICS}
    # No release is possible without its ranges. Where the models would get too little, others give way.
    others = [name for name in shares if name != RANGES.name]
    least = MODEL.share(problem)
    room = 1 - 2 * least - shares[RANGES.name]
    factor = room / max(room, sum(shares[name] for name in others))
    shares |= {name: factor * shares[name] for name in others}
    shares[WORLD.name] = min(WORLD.wanted(problem), 1 - least - sum(shares.values()))
    shares[MODEL.name] = 1 - sum(shares.values())
    # Declared analyses are paid for by all but the ranges, in proportion, and with at most half of theirs.
    paid = min(ANALYSES.wanted(problem) / (1 - shares[RANGES.name]), 0.5)
    shares |= {name: (1 - paid) * share for name, share in shares.items() if name != RANGES.name}
    shares[ANALYSES.name] = paid * (1 - shares[RANGES.name])
    return {name: share for name, share in shares.items() if share}


def sized(problem: Problem) -> Config:
    """Fills in the sizes that the owner left open, from the data's width and the signal left for DP-SGD."""
    config, shares, settings = problem.config, _shares(problem), MODEL.tuned(problem.config)
    signal = problem.signal * shares[MODEL.name] ** 0.5
    usable = signal * _share_for_growth(problem)
    growth = float(np.clip(min(len(problem.layout.columns) / 8, (usable / 12_000) ** 0.5), 1, 3))
    large = growth >= 1.5
    effort = shortened = 1.0
    if WORLD.name in shares:
        # Under heavy noise, fine-tuning hardly moves a model that began as the world model.
        effort = float(np.clip((signal / settings.clear_signal) ** 0.5, 0.1, 1))
        # Single transitions do not teach where the states lie.
        is_taught = config.level == "trajectory" and not problem.layout.table
        shortened = effort * (settings.taught_steps if is_taught else 1)
    sizes = {
        "width": 8 * round(config.width * growth / 8),
        "depth": config.depth + large,
        "sampler_steps": config.sampler_steps * (1 + large),
        "learning_rate": round(config.learning_rate / growth**0.5, 6),
        "steps": round(config.steps * (growth**0.5 if large else shortened)),
        "rows": round(config.rows * max(effort, 1 / 3)),
    }
    if problem.cohort and config.level == "trajectory" and WORLD.name in shares:
        # Clipping half of the people would shrink their tails and habits toward those of the usual person.
        sizes["clip_quantile"] = settings.cohort_clip_quantile
        sizes |= {name: round(sizes[name] * settings.cohort_work) for name in ("steps", "rows")}
    if config.level == "transition" and config.curiosity and {WORLD.name, TABLES.name} <= shares.keys():
        sizes["finetuning_curiosity"] = settings.transition_curiosity
    if config.steps <= TRIAL_STEPS:
        sizes |= {"effort": 1.0, "sampler_steps": min(config.sampler_steps, 4)}
    sizes = {name: size for name, size in sizes.items() if name not in config.chosen}
    # Pre-training is given as a share of the steps, and must not get shorter with them.
    ratio = max(1, config.steps / sizes.get("steps", config.steps))
    free = {name: round(getattr(config, name) * ratio, 3) for name in ("pretraining", "warm_start")}
    return config.model_copy(update=sizes | free)


def _share_for_growth(problem: Problem) -> float:
    """Of DP-SGD's signal. One step's gradient is mostly chance, the more so the more numbers it has."""
    numbers = sum(column.kind == "number" for column in problem.layout.columns)
    return max(1, numbers / 8) ** -2.5 if problem.budget.unit == "transition" else 1.0


def check_tuning(config: Config) -> None:
    """Refuses a `tuning` that names no tuned number, or with which a charged run could not finish."""
    known = {mechanism.name: mechanism for mechanism in MECHANISMS}
    for name, given in config.tuning.items():
        if name not in known:
            raise InputError(f'There is no mechanism "{name}" to tune. Choose from {", ".join(known)}.')
        settings = known[name].settings
        numbers = [field.name for field in fields(settings)] if settings else []
        optional = known[name] not in (RANGES, LENGTHS, MODEL, ANALYSES)
        for key, value in given.items():
            if key not in (allowed := ["share"] * optional + numbers):
                choice = f"Choose from {', '.join(allowed)}." if allowed else "It has none."
                raise InputError(f'"{name}" has no tuned number "{key}". {choice}')
            whole = isinstance(getattr(settings, key, 0.0), int)
            if value < 0 or (whole and not isinstance(value, int)):
                raise InputError(f"tuning.{name}.{key} must be a{' whole' * whole} number from 0.")
            too_few = 1 if key.endswith("_knots") else 0
            if value <= too_few and key not in ("share", *SWITCHES.get(name, ())):
                raise InputError(f"tuning.{name}.{key} must be above {too_few}.")
            if too_few and value > MOST_TUNED_KNOTS:
                raise InputError(f"tuning.{name}.{key} must be at most {MOST_TUNED_KNOTS}.")
    for name, fraction in _tuned_fractions(config).items():
        if fraction >= 1:
            raise InputError(f"tuning.{name} must be below 1.")


def _tuned_fractions(config: Config) -> dict[str, float]:
    tables, rules = TABLES.tuned(config), RULES.tuned(config)
    votes = rules.early_votes * rules.early_share + rules.last_share
    alone: list[tuple[Mechanism, tuple[str, ...]]] = [
        (WORLD, ("numbers_table", "classes_table")),
        (ANALYSES, ("spread_share", "norms_share", "gram_share")),
        (CALIBRATION, ("clip_quantile",)),
        (LENGTHS, ("returns_pull",)),
        (MODEL, ("cohort_clip_quantile", "transition_curiosity")),
    ]
    return {
        "tables.for_singles + for_selecting": tables.for_singles + tables.for_selecting,
        "rules.early_votes * early_share + last_share": votes,
        **{f"{m.name}.{key}": getattr(m.tuned(config), key) for m, keys in alone for key in keys},
    }
