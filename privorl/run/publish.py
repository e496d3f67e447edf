"""`publish`: a release leaves with the total of all the runs on its data."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from privorl.errors import InputError, PrivorlError
from privorl.release.label import Label
from privorl.release.publish import Publication, send
from privorl.release.spent import Spent
from privorl.release.verify import verify
from privorl.run.account import UNITS, Account, Charge, Limits, Spending, add, on_same_data
from privorl.run.ledger import budget, default_ledger, is_default
from privorl.runtime.files import expanded, resolved
from privorl.runtime.progress import say


def publish(
    run: Path | str,
    to: Path | str,
    *,
    yes: bool = False,
    confirm: Callable[[str], bool] | None = None,
    ledger: Path | str | None = None,
) -> Publication:
    """Nothing is sent unless `yes` is set, or `confirm` returns True when shown what will leave.

    `ledger` is the one that the run was charged to, if that has moved.
    """
    result = verify(run)
    label, release = result.label, result.release
    if label is not None and not label.private:
        raise InputError(f"{run} was made without privacy, so it cannot be published. Use a finite --eps.")
    if label is None or not result.ok:
        raise PrivorlError(f"{release} does not verify, so nothing was sent. {'. '.join(result.problems)}.")

    spent = _total(label, _recorded_ledger(release), ledger)
    if label.spent:
        # A copy that is published again never claims less than it did.
        spent = max(label.spent, spent, key=lambda s: (s.epsilon, s.runs, s.runs_without_privacy, s.complete))
    if not spent.complete:
        say(f"The ledger of run {label.run_id!r} was not found. If you have it, pass --ledger FILE.")
    return send(result, spent, _last_verdict(release, label), to, yes=yes, confirm=confirm)


def _last_verdict(release: Path, label: Label) -> list[str]:
    """What `evaluate` said, so that nobody publishes a poor release for having forgotten it."""
    path = resolved(release).parent / "owner" / "evaluation.json"
    remedy = "`privorl evaluate` compares it with the real data."
    try:
        stored = json.loads(path.read_bytes()) if path.exists() else None
        if stored is None or stored.get("run_id", label.run_id) != label.run_id:
            return [f"This run was never evaluated here. {remedy}"]
        sentences = [f"  {sentence}" for sentence in stored["verdict"]]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return [f"{path} holds no verdict: it is damaged, or from privorl 0.1. {remedy}"]
    return ["The last evaluation said (this is not private, and is not sent):", *sentences]


def _total(label: Label, recorded: str | None, given: Path | str | None) -> Spent:
    """All of a named ledger, which is one population, and this user's other runs on any of the same data."""
    empty = Account(default_ledger(), Limits(), (), ())
    default = budget(None) if default_ledger().exists() else empty
    named = _named_ledger(label, default, recorded, given) or empty
    on_record = [*default.charges, *default.elsewhere]
    # With no record at all, the label itself shows one run.
    itself = Charge(label.run_id, "", label.unit, label.epsilon or 0, label.delta, "", label.created, None)
    known = named.charges or _entries(label, on_record) or [itself]
    linked = on_same_data(known, on_record, {**default.aliases, **named.aliases})
    runs = {_run_id(charge): charge for charge in linked}

    private = [charge for charge in runs.values() if math.isfinite(charge.epsilon)]
    in_named = {_run_id(charge) for charge in named.charges}
    costs: list[Spending | Charge] = [named.guaranteed, *(c for c in private if _run_id(c) not in in_named)]
    units = {label.unit, *(charge.unit for charge in private)}
    return Spent(
        epsilon=max(itself.epsilon, add(cost.epsilon for cost in costs)),
        delta=max(itself.delta, add(cost.delta for cost in costs)),
        runs=len(private),
        units=tuple(unit for unit in UNITS if unit in units),
        runs_without_privacy=len(runs) - len(private),
        complete=bool(_entries(label, [*named.charges, *default.charges])),
    )


def _named_ledger(
    label: Label, default: Account, recorded: str | None, given: Path | str | None
) -> Account | None:
    """The first that holds the run: the one given, the one in its owner/ folder, or one on record."""
    if given is not None and not _entries(label, budget(given).charges):
        raise InputError(
            f"{given} does not hold run {label.run_id!r}. Name the ledger that it was charged to."
        )
    noted = (charge.description for charge in _entries(label, default.elsewhere))
    for path in filter(None, (given, recorded, *noted)):
        if expanded(path).exists() and not is_default(path):
            account = budget(path)
            if _entries(label, account.charges):
                return account
    return None


def _recorded_ledger(release: Path) -> str | None:
    path = resolved(release).parent / "owner" / "request.json"
    try:
        return json.loads(path.read_bytes())["terms"]["ledger"] if path.exists() else None
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged or cannot be read. Restore it from a copy.") from None


def _entries(label: Label, charges: Sequence[Charge]) -> list[Charge]:
    return [charge for charge in charges if _run_id(charge) == label.run_id]


def _run_id(charge: Charge) -> str:
    """Sites on one machine share the default ledger, where each has an entry for their one run."""
    return charge.run_id.partition(", site ")[0]
