"""How the budget is divided, and whether it is enough. Both follow from noisy and public things.

The signal is the noisy count times the budget's Gaussian-DP μ. A mean of unit vectors that took all of the
budget would have noise of one over that.
"""

import math
from functools import partial

import numpy as np

from privorl.config import Config
from privorl.data.declarations import emptied
from privorl.data.layout import Layout
from privorl.errors import InputError
from privorl.method.encoding.laws import MOST_COLUMNS
from privorl.method.encoding.scales import needs_range
from privorl.method.planning import Allocation, calibrated, gaussian_mu
from privorl.model.statistics import MOST_TERMS
from privorl.privacy.curator import Curator
from privorl.privacy.plan import Budget, Gaussian
from privorl.privacy.selection import fixed_steps
from privorl.runtime.notices import headed
from privorl.runtime.progress import say

LEAST_SHARE, LEAST_WORLD, LEAST_TRAINING = 0.003, 0.03, 0.04
# The signal that finding one unbounded column takes, and the most of the budget that all of them may have.
LOCATING_SIGNAL, MOST_FOR_RANGES = 36, 0.7
# The noisy count may be too high by this many times the scale of its noise.
COUNT_DOUBT = 3
# With less signal than this for itself, a discriminator learns nothing.
JUDGING_SIGNAL = 300
# The noise multiplier above which a larger batch no longer buys anything.
ENOUGH_NOISE = 1.6
FEWEST_UNITS = 128
DISCRIMINATOR_ROWS = 3072
# Below this signal, noise decides most of what the model learns.
ENOUGH_SIGNAL = 700
# From this signal on, DP-SGD learns about as fast as training without noise.
CLEAR_SIGNAL = 5000
# The world model's time grows with the square of its inputs.
WIDEST_WORLD = 256
# Public data of this many steps teaches the dynamics better than a world model does.
AMPLE_PUBLIC = 20_000
# A model with so few steps is a trial, whose samples gain nothing from redraws or a fine sampler.
TRIAL_STEPS = 100
UNITS = {"transition": "transitions", "trajectory": "episodes", "person": "people"}


def width_of(layout: Layout) -> int:
    return sum(len(column.values) or 1 for column in layout.columns)


def _signal(count: float, budget: Budget) -> float:
    if math.isinf(budget.epsilon):
        return math.inf
    return count * gaussian_mu(budget.epsilon, budget.delta) / budget.sites**0.5


def usable_share(layout: Layout, unit: str) -> float:
    """Of DP-SGD's signal. One step's gradient is mostly chance, the more so the more numbers it has."""
    numbers = sum(column.kind == "number" for column in layout.columns)
    return max(1, numbers / 8) ** -2.5 if unit == "transition" else 1.0


def _statistics(count: int, layout: Layout, budget: Budget, config: Config, public: int) -> dict[str, float]:
    """Each one's share of μ². It falls as the signal grows, but more slowly than its noise does."""
    signal, unit = _signal(count, budget), budget.unit

    def share(need: float, most: float) -> float:
        return min(max(need / signal, LEAST_SHARE), most)

    numbers = sum(column.kind != "category" for column in layout.columns)
    classes = layout.table or any(column.kind != "number" for column in layout.observations)
    # No release is possible without its ranges, so with few units they take what they need.
    unbounded = sum(needs_range(layout, column) for column in layout.columns)
    counting = [step.epsilon for step in fixed_steps(layout, budget) if step.name == "count"]
    fewest = max(1, count - COUNT_DOUBT / counting[0]) if counting else count
    needed = min(unbounded * (LOCATING_SIGNAL / _signal(fewest, budget)) ** 2, MOST_FOR_RANGES)
    shares = {
        "ranges": max(needed, share(80 * numbers**0.5, min(0.075 * numbers**0.5, 0.4))),
        "shares": share(1000, 0.05 if classes else 0.015),
    }
    if unit != "transition":
        shares["lengths"] = share(50, 0.07)
    calibrating = layout.table is not None and config.calibration
    # A machine's state is all real numbers, and its dynamics need most of the budget. A cohort's is mixed.
    cohort = calibrating and any(c.kind != "number" or c.static for c in layout.observations if not c.clock)
    if calibrating:
        shares["rules"] = share(450, 0.06 if cohort else 0.02)
        shares["calibration"] = share(80 * min(width_of(layout), MOST_TERMS), 0.3 if cohort else 0.08)
    warm = config.warm_start and width_of(layout) <= WIDEST_WORLD
    if warm and 2 <= (real := sum(c.kind == "number" for c in layout.observations)) <= MOST_COLUMNS:
        shares["laws"] = share(28 * real**0.5, 0.12)
    _make_room(shares)
    if warm:
        # Regression needs far less signal than DP-SGD, and has no use for much more.
        wanted = max((800 / signal) ** 2 * len(layout.columns), LEAST_WORLD)
        if public < AMPLE_PUBLIC:
            shares["world-model"] = min(wanted, 1 - LEAST_TRAINING - sum(shares.values()))
    judged = signal * ((1 - sum(shares.values())) * config.critic_share) ** 0.5 >= JUDGING_SIGNAL
    # It guards the walls of a continuous space. For a cohort, calibration does more with less.
    if (
        config.critic
        and layout.observations
        and ((judged and not cohort) or "critic" in config.model_fields_set)
    ):
        shares["critic-calibration"] = share(15, 0.015)
    return shares


def _make_room(shares: dict[str, float]) -> None:
    """Where the statistics would leave too little for the models, all but the ranges give way."""
    others = [name for name in shares if name != "ranges"]
    room = 1 - LEAST_WORLD - LEAST_TRAINING - shares["ranges"]
    factor = min(1, room / sum(shares[name] for name in others))
    for name in others:
        shares[name] *= factor


def sized(count: int, layout: Layout, budget: Budget, config: Config, public: int = 0) -> Config:
    """Fills in the sizes that the owner left open, from the data's width and the signal left for DP-SGD."""
    signal = _signal(count, budget)
    shares = _statistics(count, layout, budget, config, public)
    signal *= (1 - sum(shares.values())) ** 0.5
    usable = signal * usable_share(layout, budget.unit)
    growth = float(np.clip(min(len(layout.columns) / 8, (usable / 12_000) ** 0.5), 1, 3))
    large = growth >= 1.5
    # Under heavy noise, fine-tuning hardly moves a model that began as the world model, so it is kept short.
    warm = "world-model" in shares
    effort = float(np.clip((signal / CLEAR_SIGNAL) ** 0.5, 0.2, 1)) if warm else 1
    sizes = {
        "width": 8 * round(config.width * growth / 8),
        "depth": config.depth + large,
        "sampler_steps": config.sampler_steps * (1 + large),
        "learning_rate": round(config.learning_rate / growth**0.5, 6),
        "steps": round(config.steps * (growth**0.5 if large else effort)),
        "rows": round(config.rows * max(effort, 1 / 3)),
    }
    if config.steps <= TRIAL_STEPS:
        sizes |= {"effort": 1.0, "sampler_steps": min(config.sampler_steps, 4)}
    sizes = {name: size for name, size in sizes.items() if name not in config.model_fields_set}
    # Training without noise never gets shorter, nor does the discriminator's, which is quick.
    ratio = max(1, config.steps / sizes.get("steps", config.steps))
    free = {name: round(getattr(config, name) * ratio, 3) for name in ("pretraining", "warm_start", "critic")}
    return config.model_copy(update=sizes | free)


def settle_sizes(curator: Curator, config: Config, public: int) -> Config:
    """Stored, so that a resumed run builds the model that it began."""
    sizes = partial(sized, curator.count, curator.layout, curator.budget, config, public)
    stored = curator.checkpoints.record("settings", Config, sizes)
    # The plan was made before the categories were chosen, and it decides the steps.
    steps = curator.plan.gaussian("model").steps
    return stored.model_copy(update={"micro_rows": config.micro_rows, "steps": min(stored.steps, steps)})


def divide_budget(
    count: int, layout: Layout, budget: Budget, config: Config, public: int = 0
) -> list[Gaussian]:
    """`public` is the number of public steps."""
    return calibrated(layout, budget, allocate(count, layout, budget, config, public))


def allocate(count: int, layout: Layout, budget: Budget, config: Config, public: int = 0) -> list[Allocation]:
    signal = _signal(count, budget)
    shares = _statistics(count, layout, budget, config, public)
    config, rest = sized(count, layout, budget, config, public), 1 - sum(shares.values())

    def training(name: str, share: float, steps: int, rows: int, batch: int | None = None) -> Allocation:
        # Averaging more of a unit's rows gives more signal for the same noise, so units are kept few.
        wanted = ENOUGH_NOISE * math.sqrt(budget.sites * share / steps) * signal
        batch = batch or (
            rows if budget.unit == "transition" else round(min(max(wanted, FEWEST_UNITS), rows))
        )
        return Allocation(name=name, share=share, sample_rate=min(1.0, batch / count), steps=steps)

    allocations = [Allocation(name=name, share=share) for name, share in shares.items()]
    share = rest * config.critic_share if "critic-calibration" in shares else 0
    fragments = max(1, config.rows // config.horizon)
    allocations.append(training("model", rest - share, config.steps, fragments, config.batch))
    if share:
        allocations.append(training("critic", share, config.steps_for(config.critic), DISCRIMINATOR_ROWS))
    return allocations


def check_selection(curator: Curator) -> None:
    """Warns of data that is too small, and stops a run that could release nothing."""
    for warning in selection_warnings(curator):
        say(headed(warning))
    if not curator.layout.table and emptied(curator.layout):
        raise InputError(
            "No discrete value is common enough to release at this budget. Declare the values with --env, "
            "and add --resume to finish this run at no new charge."
        )


def selection_warnings(curator: Curator) -> tuple[str, ...]:
    return size_warnings(curator.count, curator.budget) + tuple(
        f'No value of "{name}" is common enough to release. Listing them in the schema would keep them.'
        for name in emptied(curator.layout)
    )


def size_warnings(count: int, budget: Budget) -> tuple[str, ...]:
    needed = ENOUGH_SIGNAL / _signal(1, budget)
    units = UNITS[budget.unit]
    if count >= needed:
        return ()
    remedies = "a larger --eps, similar --public data, fewer columns, declared bounds and categories"
    if budget.unit == "trajectory":
        remedies += ", or --level transition if single steps are all that needs protecting"
    return (
        f"The data is too small for this budget: about {count:,} {units} at ε = {budget.epsilon:g}. "
        "So the synthetic data is noisy, though no less private. What would help: at least "
        f"{math.ceil(needed / 100) * 100:,} {units}, {remedies}.",
    )
