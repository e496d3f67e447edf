"""The first look at the data: a noisy count, the plan that follows from it, and the choice of categories."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from pydantic import BaseModel, Field
from scipy.special import ndtri

from privorl.data.layout import Column, Layout, Value
from privorl.errors import InputError
from privorl.privacy.noise import GRID, SecureStream
from privorl.privacy.plan import Budget, Fixed, Gaussian, Plan, freeze
from privorl.privacy.units import Units
from privorl.runtime.checkpoints import Checkpoints
from privorl.runtime.sites import ALONE

M = TypeVar("M", bound=BaseModel)
# Divides the budget, given the noisy count and a layout whose undeclared categories have no values yet.
Divide = Callable[[int, Layout, Budget], Sequence[Gaussian]]
# The share of δ for the chance that a value which one unit alone holds is chosen.
THRESHOLD_SHARE = 0.1
# The search for the least noise can end this much apart on two machines, as a share of a multiplier.
SEARCH_TOLERANCE = 0.005


class Selection(BaseModel, frozen=True):
    count: int
    # With only the chosen categories, so that all of it is public.
    layout: Layout
    plan: Plan


class Count(BaseModel, frozen=True):
    # Another site may send any number, and a larger one would overflow.
    value: int = Field(ge=-(2**48), le=2**48)


class _Proposal(BaseModel, frozen=True):
    count: int
    gaussians: tuple[Gaussian, ...]


class _Chosen(BaseModel, frozen=True):
    # For each undeclared column, by its place.
    values: dict[int, tuple[Value, ...]]


def select(units: Units, budget: Budget, divide: Divide, saved: Checkpoints | None = None) -> Selection:
    layout, private = units.data.layout, math.isfinite(budget.epsilon)
    sites = saved.sites if saved else ALONE
    if sites.size > 1 and not private:
        raise InputError("A site sends nothing without noise. Give a finite --eps.")

    def pooled(key: str, kind: type[M], draw: Callable[[], M]) -> list[M]:
        """Every site's result. Its own is stored before it is sent, and is never drawn twice."""
        if saved is None or sites.size == 1:
            return [draw()]
        if saved.has("census") and not saved.has(key):
            raise saved.unfit(key)
        return sites.records(key, replace(saved, sites=ALONE).record(key, kind, draw))

    def own_count() -> Count:
        return Count(
            value=_noisy_count(len(units), fixed_steps(layout, budget)[0]) if private else len(units)
        )

    count = max(1, sum(each.value for each in pooled("own-count", Count, own_count)))

    def agreed(*asked: Any) -> Sequence[Gaussian]:
        proposals = pooled("own-plan", _Proposal, lambda: _Proposal(count=count, gaussians=divide(*asked)))
        if saved is None or sites.size == 1:
            return proposals[0].gaussians
        own = _with_most_noise(proposals[sites.rank], proposals)
        # Once anything has run, the others must not choose again in the light of its results.
        if own.count != count or replace(saved, sites=ALONE).record("plan", _Proposal, lambda: own) != own:
            raise InputError("The sites' plan has changed since this run began, so this site refuses it.")
        return own.gaussians

    plan = make_plan(count, layout, budget, agreed)
    chosen = pooled("own-categories", _Chosen, lambda: _vote(units, plan))

    def listed(index: int, _: Column) -> dict:
        return {
            "values": _ordered(v for each in chosen for v in each.values.get(index, ())),
            "declared": True,
        }

    return Selection(count=count, layout=_updated(layout, listed), plan=plan)


def _with_most_noise(own: _Proposal, proposals: Sequence[_Proposal]) -> _Proposal:
    """This site's own plan, with each multiplier rounded up to the sites' largest, so one label fits all."""

    def shape(proposal: _Proposal) -> tuple:
        return proposal.count, [(m.name, m.sample_rate, m.steps) for m in proposal.gaussians]

    noise = np.array([m.noise_multiplier for m in own.gaussians])
    most = noise
    for rank, proposal in enumerate(proposals):
        theirs = np.array([m.noise_multiplier for m in proposal.gaussians])
        if shape(proposal) != shape(own) or not np.allclose(theirs, noise, rtol=SEARCH_TOLERANCE, atol=0):
            raise InputError(
                f"This site refuses the plan of site {rank}, which is not the one that it worked out itself. "
                "Check that all run the same unmodified privorl."
            )
        most = np.maximum(most, theirs)
    raised = zip(own.gaussians, most.tolist(), strict=True)
    return _Proposal(
        count=own.count, gaussians=[m.model_copy(update={"noise_multiplier": n}) for m, n in raised]
    )


def _vote(units: Units, plan: Plan) -> _Chosen:
    layout, chosen = units.data.layout, {}
    undeclared = undeclared_columns(layout)
    # One vote a unit and column, so that nobody can lift a category over the threshold alone.
    rows = units.draw_rows(np.arange(len(units) if undeclared else 0), 1, SecureStream())[:, 0]
    votes = np.hstack([units.data.observations[rows], units.data.actions[rows]])
    for index, column in enumerate(layout.columns):
        if column.declared:
            continue
        kept = list(column.values)
        if plan.private:
            deviation = plan.noise_on_all("categories") * math.sqrt(undeclared)
            risk = THRESHOLD_SHARE * plan.delta / undeclared
            kept = [kept[code] for code in _frequent(votes[:, index], deviation, risk)]
        chosen[index] = _ordered(kept)
    return _Chosen(values=chosen)


def _ordered(values: Iterable[Value]) -> tuple[Value, ...]:
    """The reader's order could betray who came first, and so could its choice between 0 and -0.0."""
    plain = {int(v) if isinstance(v, float) and v.is_integer() else v for v in values}
    return tuple(sorted(plain, key=lambda v: (isinstance(v, str), v)))


def public_layout(layout: Layout) -> Layout:
    """Without the values that were read off the data."""
    return _updated(layout, lambda *_: {"values": ()})


def make_plan(count: int, layout: Layout, budget: Budget, divide: Divide) -> Plan:
    """The plan follows from the count, whose ε is therefore added on, and never from the categories."""
    gaussians = divide(count, public_layout(layout), budget)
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
