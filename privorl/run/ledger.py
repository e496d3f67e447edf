"""A population's privacy budget, kept across runs in an SQLite file.

Runs add up by basic composition. Amounts are stored as the decimals that the user typed and summed as
fractions, so three runs at 0.1 fit a limit of 0.3.
"""

import contextlib
import math
import os
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path
from typing import Any

import platformdirs

from privorl.errors import InputError, PrivorlError
from privorl.privacy.plan import Unit
from privorl.runtime.files import expanded, resolved

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"PvRL")
UNITS: tuple[Unit, ...] = ("transition", "trajectory", "person")  # each contains the one before
SECONDS_TO_WAIT = 60
_TABLES = (
    """CREATE TABLE runs (run_id TEXT PRIMARY KEY, source TEXT NOT NULL, unit TEXT NOT NULL,
    epsilon TEXT NOT NULL, delta TEXT NOT NULL, description TEXT NOT NULL, started TEXT NOT NULL,
    finished TEXT)""",
    # Rows are only ever added, and the last one is in force.
    "CREATE TABLE limits (epsilon TEXT, delta TEXT, unit TEXT, since TEXT NOT NULL)",
)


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

    @property
    def spent(self) -> Spending:
        return _spending(self.charges)

    @property
    def remaining(self) -> dict[str, float | None]:
        return {name: _left(self.limits, self.charges, name) for name in ("epsilon", "delta")}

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
            "limits": asdict(self.limits),
            "spent": strict(self.spent),
            "remaining": self.remaining,
            "sources": {s: strict(_spending([c for c in self.charges if c.source == s])) for s in sources},
            "runs": [strict(charge) for charge in self.charges],
            "history": [asdict(limits) for limits in self.history],
            "notes": self.notes,
        }


def default_ledger() -> Path:
    return Path(os.getenv("PRIVORL_HOME") or platformdirs.user_data_dir("privorl")) / "ledger.sqlite"


def charge(
    ledger: Path | None,
    *,
    run_id: str,
    source: str,
    unit: Unit,
    epsilon: float,
    delta: float,
    description: str,
) -> Spending:
    """Records a run, or refuses it. Charging the same run again on the same terms costs nothing."""
    _validate(unit, epsilon, delta)
    default = _is_default(ledger)
    with _open(ledger, create=default) as (database, state):
        earlier = next((c for c in state.charges if c.run_id == run_id), None)
        terms = (source, unit, float(epsilon), float(delta))
        if earlier is None:
            _admit(state, unit, epsilon, delta)
            row = (run_id, source, unit, repr(terms[2]), repr(terms[3]), description, _now())
            database.execute("INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, NULL)", row)
        elif (earlier.source, earlier.unit, earlier.epsilon, earlier.delta) != terms:
            raise InputError(
                f"{state.path}: run {run_id} was charged for other data or other terms (unit {earlier.unit}, "
                f"ε = {earlier.epsilon:g}, δ = {earlier.delta:g}). Resume it unchanged, or start a new run."
            )
        # The default file mixes unrelated data sets. A named ledger is one population, whatever the file.
        charges = _read(database, state.path).charges
        return _spending([c for c in charges if c.source == source or not default])


def check(ledger: Path | None, *, unit: Unit, epsilon: float, delta: float) -> None:
    """Refuses as `charge` would, and writes nothing."""
    _validate(unit, epsilon, delta)
    if not _is_default(ledger):
        with _open(ledger) as (_, state):
            _admit(state, unit, epsilon, delta)


def finish(ledger: Path | None, run_id: str) -> None:
    with _open(ledger) as (database, state):
        query = "UPDATE runs SET finished = coalesce(finished, ?) WHERE run_id = ?"
        if not database.execute(query, (_now(), run_id)).rowcount:
            raise PrivorlError(f"{state.path}: run {run_id} was never charged here. Was the file replaced?")


def budget(
    ledger: Path | str | None,
    *,
    limit_eps: float | None = None,
    limit_delta: float | None = None,
    unit: Unit | None = None,
) -> Account:
    """Reports on a ledger. Any limit that is given is set first, which creates a missing ledger.

    `limit_eps=inf` and `limit_delta=1` lift those limits.
    """
    changes: dict[str, Any] = {}
    if limit_eps is not None:
        if not limit_eps >= 0:
            raise InputError(f"--limit-eps is {limit_eps}. Give a number from 0, or inf for no limit.")
        changes["epsilon"] = None if math.isinf(limit_eps) else float(limit_eps)
    if limit_delta is not None:
        if not 0 <= limit_delta <= 1:
            raise InputError(f"--limit-delta is {limit_delta}. Give a number from 0, or 1 for no limit.")
        changes["delta"] = None if limit_delta == 1 else float(limit_delta)
    if unit is not None:
        _validate(unit, 1, 0)
        changes["unit"] = unit
    default = _is_default(ledger)
    if changes and default:
        raise InputError(f"{default_ledger()} mixes all data sets and takes no limits. Name a new file.")

    with _open(ledger, create=default or bool(changes)) as (database, state):
        old = asdict(state.limits)
        if (new := old | changes) != old:
            amounts = (None if new[name] is None else repr(new[name]) for name in ("epsilon", "delta"))
            database.execute("INSERT INTO limits VALUES (?, ?, ?, ?)", (*amounts, new["unit"], _now()))
        return _read(database, state.path)


def _validate(unit: str, epsilon: float, delta: float) -> None:
    if unit not in UNITS:
        raise InputError(f'"{unit}" is not a unit of privacy. Choose from {", ".join(UNITS)}.')
    if not (epsilon > 0 and 0 <= delta < 1):
        raise InputError(
            f"Cannot charge ε = {epsilon}, δ = {delta}. Give ε above 0, and δ from 0 to below 1."
        )


def _admit(state: Account, unit: Unit, epsilon: float, delta: float) -> None:
    limits = state.limits
    if math.isinf(epsilon) and (limits.epsilon, limits.delta, limits.unit) != (None, None, None):
        raise InputError(
            f"{state.path} has limits, and a run without privacy breaks any. Give a finite --eps."
        )
    if limits.unit and UNITS.index(unit) < UNITS.index(limits.unit):
        remedy = (
            'Name a "person" column in the schema' if limits.unit == "person" else "Use --level trajectory"
        )
        raise InputError(f"{state.path} requires the unit {limits.unit}, but this run's is {unit}. {remedy}.")
    for name, symbol, option, amount in (("epsilon", "ε", "eps", epsilon), ("delta", "δ", "delta", delta)):
        limit = getattr(limits, name)
        if limit is not None and _sum(state.charges, name) + _exact(amount) > _exact(limit):
            left = state.remaining[name]
            lower = f"Lower --{option}, or have" if left else "Have"
            raise InputError(
                f"{state.path}: this run needs {symbol} = {amount:.12g}, but {left:.12g} of the limit of "
                f"{limit:.12g} is left. {lower} its owner raise it with privorl budget --limit-{option}."
            )


def _exact(amount: float) -> Fraction | float:
    return Fraction(repr(float(amount))) if math.isfinite(amount) else amount


def _sum(charges: Sequence[Charge], name: str) -> Fraction | float:
    return sum((_exact(getattr(charge, name)) for charge in charges), Fraction())


def _left(limits: Limits, charges: Sequence[Charge], name: str) -> float | None:
    limit = getattr(limits, name)
    return None if limit is None else max(0.0, float(_exact(limit) - _sum(charges, name)))


def _spending(charges: Sequence[Charge]) -> Spending:
    unit = min((charge.unit for charge in charges), key=UNITS.index, default=None)
    return Spending(float(_sum(charges, "epsilon")), float(_sum(charges, "delta")), len(charges), unit)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _is_default(ledger: Path | str | None) -> bool:
    return ledger is None or resolved(ledger) == resolved(default_ledger())


def _read(database: sqlite3.Connection, path: Path) -> Account:
    history = tuple(
        Limits(epsilon and float(epsilon), delta and float(delta), unit, since)
        for epsilon, delta, unit, since in database.execute("SELECT * FROM limits ORDER BY rowid")
    )
    charges = tuple(
        Charge(run_id, source, unit, float(epsilon), float(delta), *rest)
        for run_id, source, unit, epsilon, delta, *rest in database.execute(
            "SELECT * FROM runs ORDER BY rowid"
        )
    )
    return Account(path, history[-1] if history else Limits(), history, charges)


@contextlib.contextmanager
def _open(ledger: Path | str | None, create: bool = False) -> Iterator[tuple[sqlite3.Connection, Account]]:
    """One transaction. It takes the write lock before reading, so two runs cannot both see room."""
    path = default_ledger() if ledger is None else expanded(ledger)
    foreign = InputError(f"{path} is not a privorl ledger. Check the path, or name a new file.")
    if path.is_dir():
        raise foreign
    # A mistyped path must not pass for a population that has spent nothing.
    if not create and not path.exists():
        raise InputError(f"{path}: no such ledger. Create it with: privorl budget LEDGER --limit-eps E")
    try:
        if create:
            path.parent.mkdir(parents=True, exist_ok=True)
            if _is_default(ledger):
                path.touch(mode=0o600)  # it holds fingerprints of sensitive data
        address = f"{resolved(path).as_uri()}?mode={'rwc' if create else 'rw'}"
        connection = sqlite3.connect(address, SECONDS_TO_WAIT, uri=True, isolation_level=None)
        with contextlib.closing(connection) as database:
            database.execute("BEGIN IMMEDIATE")
            (application,) = database.execute("PRAGMA application_id").fetchone()
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if create and not path.stat().st_size:
                marks = f"PRAGMA application_id = {APPLICATION_ID}", f"PRAGMA user_version = {FORMAT}"
                for statement in (*_TABLES, *marks):
                    database.execute(statement)
            elif application != APPLICATION_ID:
                raise foreign
            elif version > FORMAT:
                raise InputError(f"{path} has ledger format {version}, newer than {FORMAT}. Upgrade privorl.")
            yield database, _read(database, path)
            database.execute("COMMIT")
    except (sqlite3.Error, OSError) as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
            raise foreign from None
        raise PrivorlError(
            f"{path}: cannot use the ledger ({error}). Check that it is intact and writable, and try again."
        ) from None
