"""Refuses, before the charge, a run that would be unsafe or that the owner's own data shows to be hopeless.

These checks read the data without noise. They only ever refuse, and nothing that they compute is kept.
"""

import math
from functools import partial

import numpy as np
from scipy.special import ndtri

from privorl.data.episodes import Episodes
from privorl.data.rows import episode_rows, row_columns
from privorl.data.schema import require_person
from privorl.errors import InputError, PrivorlError
from privorl.method.budget import divide_budget
from privorl.method.encoding.measure import describe_lacking_ranges
from privorl.method.encoding.ranges import Range
from privorl.method.encoding.scales import find_ranges, needs_range
from privorl.method.pool import Pool
from privorl.method.shortage import UNITS
from privorl.privacy.curator import Curator
from privorl.privacy.plan import OverBudgetError, Plan
from privorl.privacy.selection import THRESHOLD_SHARE, Selection, make_plan, undeclared_columns
from privorl.privacy.sums import Noisy, Query
from privorl.privacy.units import Units
from privorl.rules import declared_analyses, declared_rules, quote
from privorl.rules.regression import LeastSquares
from privorl.run.job import Job
from privorl.runtime.checkpoints import Checkpoints
from privorl.runtime.cluster import Cluster

# δ times the units is how many of them a mechanism could expect to publish outright, and still meet δ.
MOST_EXPOSED = 0.1
# The rehearsal of the ranges assumes this many times the planned noise, so that the real search rarely fails.
MARGIN = 1.5
# A range that is this many times as wide as all the real values counts as not found.
TOO_WIDE = 10
# A column that would be released as a constant 0 is not found either, if this share of the units differs.
NOT_RARE = 0.1
# A column needs no rehearsal if the units that fill it number this many times the deviation of a sum's noise.
PLAINLY_ENOUGH = 500
NOT_CHARGED = "Nothing was charged."


def refuse_unsafe(job: Job) -> None:
    require_person(job.data.layout.table)
    count, budget = len(Units(job.data, job.budget.unit)), job.budget
    if math.isfinite(budget.epsilon) and budget.delta * count > MOST_EXPOSED * (1 + 1e-9):
        works = 10.0 ** math.floor(math.log10(MOST_EXPOSED / count))
        raise InputError(
            f"δ = {budget.delta:g} is too large for {count:,} {UNITS[budget.unit]}: a mechanism that "
            f"published one of them outright could meet it. Pass --delta {works:g} or less."
        )


def refuse_contradictions(data: Episodes) -> None:
    """What is declared is forced on every synthetic row, so most real rows have to keep it."""
    for check in data.checks:
        if check.kind in ("bounds", "grid", "clamped") and check.rows > data.steps / 2:
            raise InputError(
                f"{check}. That is most of the {data.steps:,} rows. Correct the schema. {NOT_CHARGED}"
            )
    if data.layout.table is None:
        for column, values in zip(data.layout.columns, row_columns(data), strict=True):
            low, high = (
                (-np.inf if column.low is None else column.low),
                (np.inf if column.high is None else column.high),
            )
            if np.count_nonzero((values < low) | (values > high)) > data.steps / 2:
                raise InputError(
                    f'Most values of "{column.name}" lie outside its bounds, {low:g} to {high:g}. Correct '
                    f"the bounds or the space. {NOT_CHARGED}"
                )
    if not (rules := declared_rules(data.layout)):
        return
    rows = episode_rows(data)
    verdicts = {rule.text: rule.evaluate(rows) for rule in rules}
    broken = {text: verdict == 0 for text, verdict in verdicts.items()}
    # A row in which a value is missing neither keeps a rule nor breaks it.
    mostly = [text for text in broken if broken[text].sum() > np.sum(verdicts[text] == 1)]
    if mostly or np.logical_or.reduce(list(broken.values())).mean() > 0.5:
        worst = max(mostly or broken, key=lambda text: broken[text].sum())
        others = "" if mostly else ", and most rows break one rule or another"
        raise InputError(
            f"{broken[worst].sum():,} of {data.steps:,} rows break the rule {quote(worst)}{others}. Every "
            f"synthetic row would be forced to keep it. Correct the rule or remove it. {NOT_CHARGED}"
        )


def refuse_unanswerable(job: Job, has_all_data: bool) -> None:
    """Declared analyses that would spend budget on no answer. A site's own rows cannot show collinearity."""
    for regression in declared_analyses(job.data.layout):
        place, names = f"The analysis {quote(regression.name)}", regression.declared.coefficients
        if regression.needs_episodes and (job.config.level == "transition" or job.data.layout.max_steps == 1):
            raise InputError(
                f"{place} needs whole episodes, for within, previous or the column of truncations. Here "
                "each synthetic row stands alone. Remove those, or use --level trajectory with a max_steps "
                f"above 1. {NOT_CHARGED}"
            )
        if not has_all_data:
            continue
        fit = LeastSquares(len(names))
        for chunk, owners in Units(job.data, job.budget.unit).chunks(len(names)):
            fit.add(regression.design(chunk, owners))
        lost = [name for name, value in zip(names, fit.solve(), strict=True) if np.isnan(value)]
        if fit.empty and not regression.declared.within:
            cause = "has no row with a finite value for its outcome and all its terms. Correct them"
        else:
            terms = ", ".join(quote(name) for name in lost if name in regression.declared.terms)
            within = " within a person" * regression.declared.within
            cause = f"has terms that never vary{within}, or that follow from each other: {terms}. Remove one"
        if lost:
            raise InputError(f"{place} {cause}. {NOT_CHARGED}")


def refuse_hopeless(job: Job) -> None:
    """For a run that has all its data here, and has drawn nothing yet."""
    if math.isinf(job.budget.epsilon):
        return
    units = Units(job.data, job.budget.unit)
    public = job.public.steps if job.public and job.config.pretraining else 0
    divide = partial(divide_budget, config=job.config, public=public)
    try:
        plan = make_plan(len(units), job.data.layout, job.budget, divide)
    except OverBudgetError as error:
        raise PrivorlError(f"{error} {NOT_CHARGED}") from None
    size = f"{len(units):,} {UNITS[plan.unit]} at ε = {job.budget.epsilon:g}"
    remedies = [*_rare_values(units, plan), *_lost_ranges(units, plan)]
    if remedies:
        raise InputError(
            f"With {size}, {' Also, '.join(remedies)} More data or a larger --eps helps too. {NOT_CHARGED}"
        )


def _rare_values(units: Units, plan: Plan) -> list[str]:
    """A table's other categories may be withheld, and the label then says so. An action cannot be."""
    layout = units.data.layout
    if not (undeclared := undeclared_columns(layout)):
        return []
    deviation = plan.noise_on_all("categories") * math.sqrt(undeclared)
    enough = 1 - deviation * ndtri(THRESHOLD_SHARE * plan.delta / undeclared)
    # Each unit has one vote, which goes to the value in a random one of its rows.
    sizes = units.sizes(np.arange(len(units)))
    chances = np.repeat(1 / sizes, sizes)
    rare = []
    for place, (column, codes) in enumerate(zip(layout.columns, row_columns(units.data), strict=True)):
        if column.declared or (layout.table and place < len(layout.observations)):
            continue
        known = codes >= 0
        votes = np.bincount(codes[known].astype(np.int64), chances[known])
        if votes[votes > enough].sum() <= votes.sum() / 2:
            rare.append(f'"{column.name}"')
    if not rare:
        return []
    how = "List them in the schema, as values = [...]" if layout.table else "Declare them with --env"
    return [f"most values of {', '.join(rare)} are too rare to pass the threshold for release. {how}."]


def _lost_ranges(units: Units, plan: Plan) -> list[str]:
    data, layout = units.data, units.data.layout
    unbounded = [x for c, x in zip(layout.columns, row_columns(data), strict=True) if needs_range(layout, c)]
    longest = units.sizes(np.arange(len(units))).max()
    fewest = min(
        (
            len(units) if not np.isnan(x).any() else np.count_nonzero(~np.isnan(x)) / longest
            for x in unbounded
        ),
        default=math.inf,
    )
    if fewest > PLAINLY_ENOUGH * plan.noise_on_all("ranges") * math.sqrt(len(layout.columns)):
        return []
    selection = Selection(count=len(units), layout=layout, plan=plan)
    rehearsal = _Rehearsal.following(selection, data, Checkpoints(None, Cluster()))
    columns = row_columns(data)
    found = [
        place
        for place, reach in find_ranges(Pool(rehearsal, "ranges"), layout).items()
        if _is_faithful(reach, columns[place], units)
    ]
    lacking = describe_lacking_ranges(layout, found)
    return [f"noise would hide the range of {lacking}."] if lacking else []


def _is_faithful(reach: Range, values: np.ndarray, units: Units) -> bool:
    if reach.blank:
        return bool(np.isnan(values).all())
    if reach.low == reach.high == 0:
        owners = np.repeat(np.arange(len(units)), units.sizes(np.arange(len(units))))
        return len(np.unique(owners[np.abs(values) > 0])) < NOT_RARE * len(units)
    return reach.inner_high - reach.inner_low <= TOO_WIDE * float(np.nanmax(values) - np.nanmin(values))


class _Rehearsal(Curator):
    """Answers exactly, so that one data set always gets one verdict, and states the noise to allow for."""

    def sum(self, name: str, query: Query, share: float = 1.0, key: str | None = None) -> Noisy:
        deviation = self.plan.noise_on_all(name) / math.sqrt(share) * query.sensitivity
        return Noisy(query.exact(self._units), MARGIN * deviation)
