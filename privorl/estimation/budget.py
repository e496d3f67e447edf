"""How the budget is divided, and whether it is enough. Both follow from noisy and public things."""

import math

from privorl.config import Config
from privorl.data.layout import Layout
from privorl.errors import InputError
from privorl.estimation.planning import Allocation, calibrated, gaussian_mu
from privorl.privacy.curator import Curator
from privorl.privacy.plan import Budget, Gaussian
from privorl.runtime.progress import say

# Statistics get the budget that brings their noise down to this share of the units, within limits.
WANTED_NOISE, LEAST_SHARE = 0.002, 0.003
# The noise multiplier above which a larger batch no longer buys anything.
ENOUGH_NOISE = 1.6
FEWEST_UNITS = 128
DISCRIMINATOR_ROWS = 3072
# Units times the budget's Gaussian-DP μ. Below this, noise decides most of what the model learns.
ENOUGH_SIGNAL = 1000


def divide_budget(count: int, layout: Layout, budget: Budget, config: Config) -> list[Gaussian]:
    mu = gaussian_mu(budget.epsilon, budget.delta)
    numbers = sum(column.kind != "category" for column in layout.columns)
    # Each statistic's rough number of histograms, and the most that it may take.
    statistics = {
        "ranges": (numbers, 0.1),
        "histograms": (numbers, 0.03),
        "moments": (4 * numbers, 0.07),
        "points": (numbers, 0.04),
        "shares": (400, 0.05),
    }
    if budget.unit != "transition":
        statistics["lengths"] = (60, 0.06)
    filtered = bool(config.critic and layout.observations)
    if filtered:
        statistics["critic-calibration"] = (4, 0.02)
    allocations = [
        Allocation(name=name, share=min(max(size / (WANTED_NOISE * count * mu) ** 2, LEAST_SHARE), most))
        for name, (size, most) in statistics.items()
    ]
    rest = 1 - sum(allocation.share for allocation in allocations)

    def training(name: str, share: float, steps: int, rows: int, batch: int | None = None) -> Allocation:
        # Averaging more of a unit's rows gives more signal for the same noise, so units are kept few.
        wanted = ENOUGH_NOISE * mu * math.sqrt(share / steps) * count
        batch = batch or (
            rows if budget.unit == "transition" else round(min(max(wanted, FEWEST_UNITS), rows))
        )
        return Allocation(name=name, share=share, sample_rate=min(1.0, batch / count), steps=steps)

    share = rest * config.critic_share if filtered else 0
    fragments = max(1, config.rows // config.horizon)
    allocations.append(training("model", rest - share, config.steps, fragments, config.batch))
    if filtered:
        allocations.append(training("critic", share, config.steps_for(config.critic), DISCRIMINATOR_ROWS))
    return calibrated(layout, budget, allocations)


def check_selection(curator: Curator) -> None:
    """Warns of data that is too small, and stops a run that could release nothing."""
    for warning in selection_warnings(curator):
        say(f"Warning: {warning}")
    if not curator.layout.table and _emptied(curator.layout):
        raise InputError(
            "No discrete value is common enough to release at this budget. Use more data, a larger --eps, "
            "or a format that declares its spaces, such as Minari's. This run stays charged."
        )


def selection_warnings(curator: Curator) -> tuple[str, ...]:
    return size_warnings(curator.count, curator.budget) + tuple(
        f'No value of "{name}" is common enough to release. List its values in the schema.'
        for name in _emptied(curator.layout)
    )


def _emptied(layout: Layout) -> list[str]:
    return [column.name for column in layout.columns if column.kind == "category" and not column.values]


def size_warnings(count: int, budget: Budget) -> tuple[str, ...]:
    needed = ENOUGH_SIGNAL / gaussian_mu(budget.epsilon, budget.delta) if math.isfinite(budget.epsilon) else 0
    units = {"transition": "transitions", "trajectory": "episodes", "person": "people"}[budget.unit]
    loose = (
        f"δ = {budget.delta:g} is too large for about {count:,} {units}: a mechanism that published one of "
        "them outright could meet it. Choose a --delta far below one over their number.",
    ) * (math.isfinite(budget.epsilon) and budget.delta * count >= 1)
    if count >= needed:
        return loose
    remedies = "a larger --eps, similar --public data, fewer columns, declared bounds and categories"
    if budget.unit == "trajectory":
        remedies += ", or --level transition if single steps are all that needs protecting"
    return (
        f"The data is too small for this budget: about {count:,} {units} at ε = {budget.epsilon:g}. "
        "The guarantee holds, but the synthetic data will be noisy. What would help: at least "
        f"{math.ceil(needed / 100) * 100:,} {units}, {remedies}.",
        *loose,
    )
