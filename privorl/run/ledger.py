"""A population's privacy budget, kept across runs in an SQLite file."""

import contextlib
import math
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import platformdirs

from privorl.errors import InputError, PrivorlError
from privorl.privacy.plan import Fixed, Unit
from privorl.run.account import (
    UNITS,
    Account,
    Charge,
    Limits,
    RenyiCost,
    Spending,
    admit,
    best_order,
    on_same_data,
    spending,
)
from privorl.runtime.files import as_text, expanded, resolved

# A ledger that adds up ε stays at format 1. A Rényi one has format 2, so that an older privorl refuses it.
FORMAT = 2
APPLICATION_ID = int.from_bytes(b"PvRL")
SECONDS_TO_WAIT = 60
_RUN_COLUMNS = """run_id TEXT PRIMARY KEY, source TEXT NOT NULL, unit TEXT NOT NULL, epsilon TEXT NOT NULL,
    delta TEXT NOT NULL, description TEXT NOT NULL, started TEXT NOT NULL, finished TEXT"""
_TABLES = (
    f"CREATE TABLE runs ({_RUN_COLUMNS})",
    # Rows are only ever added, and the last one is in force.
    "CREATE TABLE limits (epsilon TEXT, delta TEXT, unit TEXT, since TEXT NOT NULL)",
)
_RENYI_TABLES = (
    "CREATE TABLE renyi_order (value INTEGER NOT NULL)",
    "CREATE TABLE renyi_costs (run_id TEXT PRIMARY KEY, divergence REAL NOT NULL, delta REAL NOT NULL)",
)
# A ledger of either format gains these with its next charge. An older privorl ignores them.
_ADDED_TABLES = (
    "CREATE TABLE IF NOT EXISTS seals (run_id TEXT PRIMARY KEY, digest TEXT NOT NULL)",
    "CREATE TABLE IF NOT EXISTS aliases (run_id TEXT, alias TEXT, PRIMARY KEY (run_id, alias))",
    # In the default ledger, the runs that named another. The description is that ledger's path.
    f"CREATE TABLE IF NOT EXISTS runs_elsewhere ({_RUN_COLUMNS})",
)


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
    fixed: Sequence[Fixed] = (),
    new: bool = False,
    aliases: Iterable[str] = (),
) -> Spending:
    """Records a run with these `fixed` steps, or refuses it.

    Charging the same run again on the same terms costs nothing, so a `new` one must have a new id.
    `aliases` are what else identifies the data, such as its path. Runs that share one are totalled together.
    """
    _validate(unit, epsilon, delta)
    default = is_default(ledger)
    with _edit(ledger, create=default) as (database, state):
        earlier = next((c for c in state.charges if c.run_id == run_id), None)
        terms = (source, unit, float(epsilon), float(delta))
        if earlier is None:
            if cost := admit(state, unit, epsilon, delta, fixed):
                database.execute(
                    "INSERT INTO renyi_costs VALUES (?, ?, ?)", (run_id, cost.divergence, cost.delta)
                )
            row = (run_id, source, unit, repr(terms[2]), repr(terms[3]), description, _now())
            database.execute("INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, NULL)", row)
        elif new:
            raise InputError(
                f"{state.path} already holds run {run_id}. Resume that in its own folder, or start a new run."
            )
        elif (earlier.source, earlier.unit, earlier.epsilon, earlier.delta) != terms:
            raise InputError(
                f"{state.path}: run {run_id} was charged for other data or other terms (unit {earlier.unit}, "
                f"ε = {earlier.epsilon:g}, δ = {earlier.delta:g}). Resume it unchanged, or start a new run."
            )
        _add_aliases(database, run_id, aliases)
        state = _read(database, state.path)
    (own,) = (c for c in state.charges if c.run_id == run_id)
    # The default file mixes unrelated data sets. A named ledger is one population, whatever the file.
    if default:
        return spending(on_same_data([own], [*state.charges, *state.elsewhere], state.aliases))
    _note_elsewhere(own, state)
    return state.spent


def _note_elsewhere(run: Charge, named: Account) -> None:
    """So that a later run on the same data counts this one, whichever ledger it names."""
    row = (run.run_id, run.source, run.unit, repr(run.epsilon), repr(run.delta))
    path = as_text(resolved(named.path))
    # A run that names its ledger must also work where the user's own folder is read-only.
    with contextlib.suppress(PrivorlError), _edit(None, create=True) as (database, _):
        query = "INSERT OR REPLACE INTO runs_elsewhere VALUES (?, ?, ?, ?, ?, ?, ?, NULL)"
        database.execute(query, (*row, path, run.started))
        # All the runs in one named ledger are on the same people.
        _add_aliases(database, run.run_id, [path, *named.aliases.get(run.run_id, ())])


def _add_aliases(database: sqlite3.Connection, run_id: str, aliases: Iterable[str]) -> None:
    rows = ((run_id, as_text(alias)) for alias in aliases)
    database.executemany("INSERT OR IGNORE INTO aliases VALUES (?, ?)", rows)


def check(
    ledger: Path | None, *, unit: Unit, epsilon: float, delta: float, fixed: Sequence[Fixed] = ()
) -> None:
    """Refuses as `charge` would, and writes nothing."""
    _validate(unit, epsilon, delta)
    if not is_default(ledger):
        with _open(ledger) as (_, state):
            admit(state, unit, epsilon, delta, fixed)


def divergences(
    ledger: Path | None, *, epsilon: float, delta: float, fixed: Sequence[Fixed], run_id: str | None = None
) -> tuple[tuple[int, float], ...]:
    """For a Rényi ledger, its order and the divergence that it charges this run."""
    if is_default(ledger) or not (state := budget(ledger)).order:
        return ()
    charged = next((c.renyi for c in state.charges if c.run_id == run_id), None)
    return ((state.order, (charged or RenyiCost.of(epsilon, delta, fixed, state.order)).divergence),)


def finish(ledger: Path | None, run_id: str) -> None:
    with _open(ledger) as (database, state):
        _charged(state, run_id)
        query = "UPDATE runs SET finished = coalesce(finished, ?) WHERE run_id = ?"
        database.execute(query, (_now(), run_id))


def add_aliases(ledger: Path | None, run_id: str, aliases: Iterable[str]) -> None:
    """For a resumed run, whose data may have moved or be read under another schema."""
    with _open(ledger) as (database, _):
        _add_aliases(database, run_id, aliases)


def seal(ledger: Path | None, run_id: str, digest: str) -> None:
    """Ties a charge to one set of noisy results, so that two copies of a stopped run cannot both finish."""
    with _edit(ledger) as (database, state):
        _charged(state, run_id)
        database.execute("INSERT OR IGNORE INTO seals VALUES (?, ?)", (run_id, digest))
        if database.execute("SELECT digest FROM seals WHERE run_id = ?", (run_id,)).fetchone() != (digest,):
            raise InputError(
                f"{state.path}: another copy of run {run_id} has finished training, and a release from this "
                "one too would spend the budget twice. Resume that copy, or start a new run."
            )


def reassign(ledger: Path | None, run_id: str, *, source: str, unit: Unit) -> None:
    """For an unfinished run that starts afresh, and now reads its data otherwise."""
    with _edit(ledger) as (database, state):
        run = _charged(state, run_id)
        if run.finished or database.execute("SELECT 1 FROM seals WHERE run_id = ?", (run_id,)).fetchone():
            raise InputError(
                f"{state.path}: run {run_id} has finished training, and starting afresh would spend the "
                "budget twice. Use `privorl sample` on its release. If it has none, finish it with the "
                "version of privorl that began it."
            )
        if UNITS.index(unit) < UNITS.index(run.unit):
            raise InputError(
                f"{state.path}: run {run_id} was charged for the unit {run.unit}, and would now protect only "
                f"one {unit}. Give it the level and the person that it began with, or start a new run."
            )
        database.execute("UPDATE runs SET source = ?, unit = ? WHERE run_id = ?", (source, unit, run_id))
        _add_aliases(database, run_id, [run.source])


def _charged(state: Account, run_id: str) -> Charge:
    for run in state.charges:
        if run.run_id == run_id:
            return run
    raise PrivorlError(f"{state.path}: run {run_id} was never charged here. Was the file replaced?")


def budget(
    ledger: Path | str | None,
    *,
    limit_eps: float | None = None,
    limit_delta: float | None = None,
    unit: Unit | None = None,
    accounting: str | None = None,
) -> Account:
    """Reports on a ledger. Any limit that is given is set first, which creates a missing ledger.

    `limit_eps=inf` and `limit_delta=1` lift those limits. `accounting` is "sum" or "renyi", and is fixed
    when the ledger is created.
    """
    if accounting not in (None, "sum", "renyi"):
        raise InputError(f'--accounting is "{accounting}". Choose sum or renyi.')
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
    default = is_default(ledger)
    if (changes or accounting == "renyi") and default:
        raise InputError(f"{default_ledger()} mixes all data sets and takes no limits. Name a new file.")

    both = InputError("A Rényi ledger needs a finite --limit-eps and a --limit-delta between 0 and 1.")
    order = None
    if (
        accounting == "renyi"
        and ledger
        and not (expanded(ledger).exists() and expanded(ledger).stat().st_size)
    ):
        if not (changes.get("epsilon") and changes.get("delta")):
            raise both
        order = best_order(changes["epsilon"], changes["delta"])

    with _open(ledger, default or bool(changes), order) as (database, state):
        if accounting not in (None, state.accounting):
            raise InputError(
                f"{state.path} was created with --accounting {state.accounting}, and that cannot change. "
                "Leave the option out, or name a new file."
            )
        old = asdict(state.limits)
        if (new := old | changes) != old:
            if state.order and (new["epsilon"] is None or not new["delta"]):
                raise both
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


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def is_default(ledger: Path | str | None) -> bool:
    return ledger is None or resolved(ledger) == resolved(default_ledger())


def _read(database: sqlite3.Connection, path: Path) -> Account:
    history = tuple(
        Limits(epsilon and float(epsilon), delta and float(delta), unit, since)
        for epsilon, delta, unit, since in database.execute("SELECT * FROM limits ORDER BY rowid")
    )
    order, costs = None, {}
    if database.execute("PRAGMA user_version").fetchone() == (2,):
        (order,) = database.execute("SELECT value FROM renyi_order").fetchone()
        costs = {run_id: RenyiCost(*cost) for run_id, *cost in database.execute("SELECT * FROM renyi_costs")}

    def rows(table: str) -> Iterable[Any]:
        there = database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (table,)).fetchone()
        return database.execute(f"SELECT * FROM {table} ORDER BY rowid") if there or table == "runs" else ()

    def runs(table: str) -> tuple[Charge, ...]:
        return tuple(
            Charge(run_id, source, unit, float(epsilon), float(delta), about, began, ended, costs.get(run_id))
            for run_id, source, unit, epsilon, delta, about, began, ended in rows(table)
        )

    aliases: dict[str, set[str]] = {}
    for run_id, alias in rows("aliases"):
        aliases.setdefault(run_id, set()).add(alias)
    limits = history[-1] if history else Limits()
    return Account(path, limits, history, runs("runs"), order, aliases, runs("runs_elsewhere"))


@contextlib.contextmanager
def _edit(ledger: Path | None, create: bool = False) -> Iterator[tuple[sqlite3.Connection, Account]]:
    """As `_open`, with every table. Merely reading a ledger adds none, so it may be read-only."""
    with _open(ledger, create) as (database, state):
        for statement in _ADDED_TABLES:
            database.execute(statement)
        yield database, state


@contextlib.contextmanager
def _open(
    ledger: Path | str | None, create: bool = False, order: int | None = None
) -> Iterator[tuple[sqlite3.Connection, Account]]:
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
            if is_default(ledger):
                path.touch(mode=0o600)  # it holds fingerprints of sensitive data
        address = f"{resolved(path).as_uri()}?mode={'rwc' if create else 'rw'}"
        connection = sqlite3.connect(address, SECONDS_TO_WAIT, uri=True, isolation_level=None)
        with contextlib.closing(connection) as database:
            database.execute("BEGIN IMMEDIATE")
            (application,) = database.execute("PRAGMA application_id").fetchone()
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if create and not path.stat().st_size:
                marks = (
                    f"PRAGMA application_id = {APPLICATION_ID}",
                    f"PRAGMA user_version = {2 if order else 1}",
                )
                more = (*_RENYI_TABLES, f"INSERT INTO renyi_order VALUES ({order})") if order else ()
                for statement in (*_TABLES, *more, *marks):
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
