"""Tells the owner when the data is too small for the budget."""

import math

from privorl.data.declarations import emptied
from privorl.errors import InputError
from privorl.method.mechanism import signal_of
from privorl.privacy.curator import Curator
from privorl.privacy.plan import Budget
from privorl.runtime.progress import say
from privorl.text import quality_note

# Below this signal, noise decides most of what the model learns.
ENOUGH_SIGNAL = 700
UNITS = {"transition": "transitions", "trajectory": "episodes", "person": "people"}


def check_selection(curator: Curator) -> None:
    """Warns of data that is too small, and stops a run that could release nothing."""
    for warning in selection_warnings(curator):
        say(quality_note(warning))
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
    needed = ENOUGH_SIGNAL / signal_of(1, budget)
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
