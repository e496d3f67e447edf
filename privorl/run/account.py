"""What a ledger's runs add up to, and whether another fits.

By default ε and δ add up. They are stored as the decimals that the user typed and summed as fractions, so
three runs at 0.1 fit a limit of 0.3. A Rényi ledger adds up divergences at one order, which is fixed when it
is created. That is a filter, so its limit holds for runs that are chosen adaptively (Feldman and Zrnic 2021;
Whitehouse et al. 2023 for steps with a δ of their own).
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

from privorl.errors import InputError
from privorl.privacy import renyi
from privorl.privacy.plan import Fixed, Unit

UNITS: tuple[Unit, ...] = ("transition", "trajectory", "person")  # each contains the one before
# The share of a Rényi ledger's limit on δ that runs' fixed steps may use. The rest turns divergence into ε.
FIXED_SHARE = 0.25
LARGEST_ORDER = 256


@dataclass(frozen=True)
class RenyiCost:
    """A divergence that holds but for an event of chance `delta`."""

    divergence: float
    delta: float

    @classmethod
    def of(cls, epsilon: float, delta: float, fixed: Sequence[Fixed], order: int) -> "RenyiCost":
        own = math.fsum(step.delta for step in fixed)
        return cls(renyi.allowance(epsilon, delta - own, [step.epsilon for step in fixed], order), own)


def room(epsilon: float, delta: float, order: int) -> float:
    """The largest divergence at this order that is within (ε, δ)."""
    return epsilon - renyi.conversion(order, (1 - FIXED_SHARE) * delta)


def best_order(epsilon: float, delta: float) -> int:
    """The Rényi order that admits the most Gaussian mechanisms."""
    return max(range(2, LARGEST_ORDER + 1), key=lambda order: room(epsilon, delta, order) / order)


@dataclass(frozen=True)
class Charge:
    run_id: str
    source: str
    unit: Unit
    epsilon: float
    delta: float
    description: str
    started: str
    # None while a run is going, and after it failed or was killed. It is charged all the same.
    finished: str | None
    renyi: RenyiCost | None = None


@dataclass(frozen=True)
class Limits:
    epsilon: float | None = None
    delta: float | None = None
    unit: Unit | None = None
    since: str | None = None


@dataclass(frozen=True)
class Spending:
    """Totals. They hold for `unit`, the smallest among the runs. A run without privacy makes ε infinite."""

    epsilon: float
    delta: float
    runs: int
    unit: Unit | None


@dataclass(frozen=True)
class Account:
    path: Path
    limits: Limits
    history: tuple[Limits, ...]
    charges: tuple[Charge, ...]
    # The order at which a Rényi ledger adds up divergences. None for a ledger that adds up ε.
    order: int | None = None
    # For each run, what identifies its data beside its source.
    aliases: Mapping[str, set[str]] = field(default_factory=dict, repr=False)
    # Of the default ledger: this user's runs that named another. The description is that ledger's path.
    elsewhere: tuple[Charge, ...] = field(default=(), repr=False)

    @property
    def accounting(self) -> str:
        return "renyi" if self.order else "sum"

    @property
    def spent(self) -> Spending:
        plain = spending(self.charges)
        if not (self.order and self.charges and (delta := self.limits.delta)):
            return plain
        epsilon = max(0.0, self._renyi.divergence + renyi.conversion(self.order, (1 - FIXED_SHARE) * delta))
        if plain.epsilon <= epsilon and plain.delta <= delta:
            return plain
        return Spending(
            epsilon, max(delta, (1 - FIXED_SHARE) * delta + self._renyi.delta), plain.runs, plain.unit
        )

    @property
    def guaranteed(self) -> Spending:
        """The private runs' total, which holds even if each was chosen in the light of earlier ones.

        A Rényi ledger promises that only of its limit, so `spent` may be less.
        """
        plain = spending([charge for charge in self.charges if math.isfinite(charge.epsilon)])
        if not self.order:
            return plain
        # A limit may have been lowered below what was already spent.
        epsilon = max(self.limits.epsilon or 0, self.spent.epsilon)
        delta = max(self.limits.delta or 0, self.spent.delta)
        return plain if plain.epsilon <= epsilon else Spending(epsilon, delta, plain.runs, plain.unit)

    @property
    def remaining(self) -> dict[str, float | None]:
        if not self.order:
            return {name: _left(self.limits, self.charges, name) for name in ("epsilon", "delta")}
        return {n: max(0.0, getattr(self.limits, n) - getattr(self.spent, n)) for n in ("epsilon", "delta")}

    @property
    def _renyi(self) -> RenyiCost:
        costs = [charge.renyi for charge in self.charges if charge.renyi]
        return RenyiCost(math.fsum(c.divergence for c in costs), math.fsum(c.delta for c in costs))

    def _fitting(self, epsilon: float, delta: float, cost: RenyiCost | None) -> dict[str, int]:
        """For each limit that binds, how many more such runs it admits."""
        limits, pairs = self.limits, dict[str, tuple[Any, Any]]()
        if self.order and cost and limits.epsilon is not None and limits.delta:
            left = room(limits.epsilon, limits.delta, self.order) - self._renyi.divergence
            pairs["epsilon"] = left, cost.divergence
            pairs["delta"] = FIXED_SHARE * limits.delta * (1 + 1e-12) - self._renyi.delta, cost.delta
        for name, amount in () if self.order else (("epsilon", epsilon), ("delta", delta)):
            if (limit := getattr(limits, name)) is not None:
                pairs[name] = _exact(limit) - _sum(self.charges, name), _exact(amount)
        return {
            name: int(left // each) if left > 0 else 0
            for name, (left, each) in pairs.items()
            if each or left < 0
        }

    @property
    def more_runs(self) -> int | None:
        """How many more runs like the last one fit. None with no run or no limit."""
        if not self.charges:
            return None
        last = self.charges[-1]
        if _unit_or_privacy_fault(self, last.unit, last.epsilon):
            return 0
        return min(self._fitting(last.epsilon, last.delta, last.renyi).values(), default=None)

    @property
    def notes(self) -> list[str]:
        notes, smallest = [], self.spent.unit
        if math.isinf(self.spent.epsilon):
            notes.append("A run had no privacy, so no total holds if its output was shared.")
        elif larger := [c for c in self.charges if c.unit != smallest]:
            doubled = float(_sum(self.charges, "epsilon") + _sum(larger, "epsilon"))
            notes.append(
                f"The runs have different units, so the total protects one {smallest} and nothing larger. "
                f"Against someone who knows the rest of the larger unit, ε is {doubled:g}."
            )
        if self.limits.unit and smallest and UNITS.index(smallest) < UNITS.index(self.limits.unit):
            notes.append(f"Runs from before the unit was required do not protect a whole {self.limits.unit}.")
        if self.limits.epsilon is not None and self.limits.delta is None:
            notes.append("δ has no limit. Set one with --limit-delta.")
        return notes

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON: an infinite ε is null, beside "private": false."""

        def strict(item: Spending | Charge) -> dict[str, Any]:
            private = math.isfinite(item.epsilon)
            return asdict(item) | {"epsilon": item.epsilon if private else None, "private": private}

        sources = dict.fromkeys(charge.source for charge in self.charges)
        return {
            "ledger": str(self.path),
            "accounting": self.accounting,
            "renyi_order": self.order,
            "more_runs": self.more_runs,
            "limits": asdict(self.limits),
            "spent": strict(self.spent),
            "remaining": self.remaining,
            "sources": {s: strict(spending([c for c in self.charges if c.source == s])) for s in sources},
            "runs": [strict(charge) for charge in self.charges],
            "history": [asdict(limits) for limits in self.history],
            "notes": self.notes,
        }


def _unit_or_privacy_fault(state: Account, unit: Unit, epsilon: float) -> str | None:
    limits = state.limits
    if math.isinf(epsilon) and (limits.epsilon, limits.delta, limits.unit) != (None, None, None):
        return "has limits, and a run without privacy breaks any. Give a finite --eps."
    if limits.unit and UNITS.index(unit) < UNITS.index(limits.unit):
        remedy = (
            'Name a "person" column in the schema' if limits.unit == "person" else "Use --level trajectory"
        )
        return f"requires the unit {limits.unit}, but this run's is {unit}. {remedy}."
    return None


def admit(
    state: Account, unit: Unit, epsilon: float, delta: float, fixed: Sequence[Fixed]
) -> RenyiCost | None:
    """Refuses a run that does not fit. For a Rényi ledger, gives what it costs."""
    if fault := _unit_or_privacy_fault(state, unit, epsilon):
        raise InputError(f"{state.path} {fault}")
    cost = RenyiCost.of(epsilon, delta, fixed, state.order) if state.order else None
    fitting = state._fitting(epsilon, delta, cost)
    for name, symbol, option, amount in (("epsilon", "ε", "eps", epsilon), ("delta", "δ", "delta", delta)):
        if fitting.get(name, 1):
            continue
        limit, left = getattr(state.limits, name), state.remaining[name]
        if cost:
            raise InputError(
                f"{state.path}: by Rényi accounting, this run at {symbol} = {amount:.12g} would pass the "
                f"limit of {limit:.12g}. Lower --{option}, or have its owner raise it with privorl budget "
                f"--limit-{option}."
            )
        lower = f"Lower --{option}, or have" if left else "Have"
        raise InputError(
            f"{state.path}: this run needs {symbol} = {amount:.12g}, but {left:.12g} of the limit of "
            f"{limit:.12g} is left. {lower} its owner raise it with privorl budget --limit-{option}."
        )
    return cost


def _exact(amount: float) -> Fraction | float:
    return Fraction(repr(float(amount))) if math.isfinite(amount) else amount


def add(amounts: Iterable[float]) -> float:
    return float(sum(map(_exact, amounts)))


def _sum(charges: Sequence[Charge], name: str) -> Fraction | float:
    return sum((_exact(getattr(charge, name)) for charge in charges), Fraction())


def _left(limits: Limits, charges: Sequence[Charge], name: str) -> float | None:
    limit = getattr(limits, name)
    return None if limit is None else max(0.0, float(_exact(limit) - _sum(charges, name)))


def spending(charges: Sequence[Charge]) -> Spending:
    unit = min((charge.unit for charge in charges), key=UNITS.index, default=None)
    return Spending(float(_sum(charges, "epsilon")), float(_sum(charges, "delta")), len(charges), unit)


def on_same_data(
    known: Sequence[Charge], others: Sequence[Charge], aliases: Mapping[str, set[str]]
) -> list[Charge]:
    """The `known` runs, and those of `others` that share a source or an alias with one, at any remove."""

    def names(run: Charge) -> set[str]:
        return {run.source, *aliases.get(run.run_id, ())}

    found = {run.run_id: run for run in known}
    latest = known
    while latest:
        shared = set().union(*map(names, latest))
        latest = [run for run in others if run.run_id not in found and names(run) & shared]
        found |= {run.run_id: run for run in latest}
    return list(found.values())
