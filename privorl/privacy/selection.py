"""The first look at the data: a noisy count and the choice of categories, from which the plan is frozen."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel

from privorl.data.layout import Column, Layout
from privorl.errors import InputError
from privorl.privacy.noise import SecureStream
from privorl.privacy.plan import Allocation, Budget, Fixed, Plan, calibrate, check_reachable
from privorl.privacy.units import Units

# Divides the budget, given the noisy count and the layout with the chosen categories.
Divide = Callable[[int, Layout, Budget], Sequence[Allocation]]


class Selection(BaseModel, frozen=True):
    count: int
    # With only the chosen categories, so that all of it is public.
    layout: Layout
    plan: Plan


def select(units: Units, budget: Budget, divide: Divide) -> Selection:
    layout = units.data.layout
    fixed = fixed_steps(layout, budget)
    private = math.isfinite(budget.epsilon)
    count = max(1, _noisy_count(len(units), fixed[0]) if private else len(units))

    undeclared = sum(not column.declared for column in layout.columns)
    # One vote a unit and column, so that nobody can lift a category over the threshold alone.
    rows = units.draw_rows(np.arange(len(units) if undeclared else 0), 1, SecureStream())[:, 0]

    def settled(columns: tuple[Column, ...], array: np.ndarray) -> tuple[Column, ...]:
        result = list(columns)
        for i, column in enumerate(columns):
            if not column.declared:
                kept = list(column.values)
                if private:
                    codes = _frequent(
                        array[rows, i], fixed[1].epsilon / undeclared, fixed[1].delta / undeclared
                    )
                    kept = [column.values[code] for code in codes]
                # The reader's order could betray who came first, and so could its choice between 0 and -0.0.
                kept = [int(v) if isinstance(v, float) and v.is_integer() else v for v in kept]
                kept.sort(key=lambda value: (isinstance(value, str), value))
                result[i] = column.model_copy(update={"values": tuple(kept), "declared": True})
        return tuple(result)

    public = layout.model_copy(
        update={
            "observations": settled(layout.observations, units.data.observations),
            "actions": settled(layout.actions, units.data.actions),
        }
    )
    return Selection(count=count, layout=public, plan=calibrate(budget, fixed, divide(count, public, budget)))


def fixed_steps(layout: Layout, budget: Budget) -> list[Fixed]:
    if math.isinf(budget.epsilon):
        return []
    steps = [Fixed(name="count", epsilon=min(0.1, 0.04 * budget.epsilon))]
    if undeclared := sum(not column.declared for column in layout.columns):
        share = min(0.05 * undeclared, 0.2)
        steps.append(
            Fixed(name="categories", epsilon=min(share * budget.epsilon, 10.0), delta=budget.delta / 4)
        )
    return steps


def check_budget(layout: Layout, budget: Budget) -> None:
    """Refuses terms that no plan can meet, from public things only and so before the run is charged."""
    if fixed := fixed_steps(layout, budget):
        for step in fixed[1:]:
            undeclared = sum(not column.declared for column in layout.columns)
            _frequent(np.zeros(0), step.epsilon / undeclared, step.delta / undeclared)
        check_reachable(budget, fixed)


def _opendp() -> Any:
    import opendp.prelude as dp

    dp.enable_features("contrib")
    return dp


def _noisy_count(count: int, step: Fixed) -> int:
    dp = _opendp()
    measurement = dp.m.make_laplace(
        dp.atom_domain(T="i64"), dp.absolute_distance(T="i64"), (1 + 1e-9) / step.epsilon
    )
    assert measurement.map(1) <= step.epsilon
    return measurement(count)


def _frequent(votes: np.ndarray, epsilon: float, delta: float) -> list[int]:
    """The codes whose noisy number of votes passes a threshold that one unit reaches with chance below δ."""
    dp = _opendp()
    measurement = dp.m.make_laplace_threshold(
        dp.map_domain(dp.atom_domain(T=str), dp.atom_domain(T="i64")),
        dp.l01inf_distance(dp.absolute_distance(T="i64")),
        scale=(1 + 1e-9) / epsilon,
        threshold=2 + math.ceil(math.log(1 / delta) / epsilon),
    )
    spent = measurement.map((1, 1, 1))
    if spent[0] > epsilon or spent[1] > delta:
        raise InputError(
            "--delta is too small to choose categories privately. Raise it, or declare the values."
        )
    codes, counts = np.unique(votes[votes >= 0].astype(np.int64), return_counts=True)
    return [int(code) for code in measurement(dict(zip(map(str, codes), counts.tolist(), strict=True)))]
