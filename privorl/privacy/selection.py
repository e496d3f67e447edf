"""The first look at the data: a noisy count, the plan that follows from it, and the choice of categories."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from pydantic import BaseModel
from scipy.special import ndtri

from privorl.data.layout import Column, Layout
from privorl.privacy.noise import GRID, SecureStream
from privorl.privacy.plan import Budget, Fixed, Gaussian, Plan, freeze
from privorl.privacy.units import Units

# Divides the budget, given the noisy count and a layout whose undeclared categories have no values yet.
Divide = Callable[[int, Layout, Budget], Sequence[Gaussian]]
# The share of δ for the chance that a value which one unit alone holds is chosen.
THRESHOLD_SHARE = 0.1


class Selection(BaseModel, frozen=True):
    count: int
    # With only the chosen categories, so that all of it is public.
    layout: Layout
    plan: Plan


def select(units: Units, budget: Budget, divide: Divide) -> Selection:
    layout, private = units.data.layout, math.isfinite(budget.epsilon)
    count = max(1, _noisy_count(len(units), fixed_steps(layout, budget)[0]) if private else len(units))
    plan, undeclared = make_plan(count, layout, budget, divide), undeclared_columns(layout)
    # One vote a unit and column, so that nobody can lift a category over the threshold alone.
    rows = units.draw_rows(np.arange(len(units) if undeclared else 0), 1, SecureStream())[:, 0]
    votes = np.hstack([units.data.observations[rows], units.data.actions[rows]])

    def chosen(index: int, column: Column) -> dict:
        kept = list(column.values)
        if private:
            deviation = plan.noise_on_all("categories") * math.sqrt(undeclared)
            risk = THRESHOLD_SHARE * budget.delta / undeclared
            kept = [kept[code] for code in _frequent(votes[:, index], deviation, risk)]
        # The reader's order could betray who came first, and so could its choice between 0 and -0.0.
        kept = [int(v) if isinstance(v, float) and v.is_integer() else v for v in kept]
        return {"values": tuple(sorted(kept, key=lambda v: (isinstance(v, str), v))), "declared": True}

    return Selection(count=count, layout=_updated(layout, chosen), plan=plan)


def make_plan(count: int, layout: Layout, budget: Budget, divide: Divide) -> Plan:
    """The plan follows from the count, whose ε is therefore added on, and never from the categories."""
    gaussians = divide(count, _updated(layout, lambda *_: {"values": ()}), budget)
    return freeze(budget, [*fixed_steps(layout, budget), *gaussians])


def fixed_steps(layout: Layout, budget: Budget) -> list[Fixed]:
    """The count comes first."""
    if math.isinf(budget.epsilon):
        return []
    count = Fixed(name="count", epsilon=min(0.1, 0.04 * budget.epsilon))
    # But for this chance, the choice of categories is post-processing of noisy counts of the others' values.
    risk = THRESHOLD_SHARE * budget.delta
    threshold = Fixed(name="category-threshold", epsilon=-math.log1p(-risk), delta=risk)
    return [count, threshold] if undeclared_columns(layout) else [count]


def undeclared_columns(layout: Layout) -> int:
    return sum(not column.declared for column in layout.columns)


def _updated(layout: Layout, update: Callable[[int, Column], dict]) -> Layout:
    columns = [c if c.declared else c.model_copy(update=update(i, c)) for i, c in enumerate(layout.columns)]
    split = len(layout.observations)
    return layout.model_copy(update={"observations": (*columns[:split],), "actions": (*columns[split:-1],)})


def _noisy_count(count: int, step: Fixed) -> int:
    import opendp.prelude as dp

    dp.enable_features("contrib")
    scale = (1 + 1e-9) / step.epsilon
    measurement = dp.m.make_laplace(dp.atom_domain(T="i64"), dp.absolute_distance(T="i64"), scale)
    assert measurement.map(1) <= step.epsilon
    return measurement(count)


def _frequent(votes: np.ndarray, deviation: float, risk: float) -> list[int]:
    """The codes whose noisy votes pass a threshold that one vote reaches with chance below `risk`."""
    codes, counts = np.unique(votes[votes >= 0].astype(np.int64), return_counts=True)
    noisy = torch.from_numpy(counts).double()
    SecureStream().add_noise(noisy, deviation)
    return codes[noisy.numpy() > 1 + deviation * (GRID - ndtri(risk))].tolist()
