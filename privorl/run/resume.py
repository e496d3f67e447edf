"""What a run records when it begins, and whether a later command may finish it."""

import math
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from privorl.data.declarations import only_adds, with_bounds
from privorl.data.episodes import Episodes
from privorl.data.fingerprint import matches
from privorl.data.options import Options
from privorl.errors import InputError
from privorl.privacy.plan import Plan, total_epsilon
from privorl.privacy.selection import Selection, fixed_steps
from privorl.run import ledger as ledgers
from privorl.run.account import Charge
from privorl.run.folder import Run, Source
from privorl.run.job import Job
from privorl.runtime.checkpoints import Checkpoints
from privorl.runtime.files import sha256
from privorl.runtime.progress import say
from privorl.runtime.records import FORMAT, load_record, save_record

# For each format of checkpoints that sites could write, the release that wrote it.
RELEASE_OF_FORMAT = {
    2: "privorl 0.1.0 at revision db35ead",
    3: "privorl at revision 7fffcb7",
    4: "privorl at revision 771207b",
    5: "privorl at revision 24debe2",
}
# Reads the command's data again, with another schema and other options.
Reread = Callable[[Any, Options], Episodes]


class Request(BaseModel, frozen=True):
    """owner/request.json: what was asked for, which `--resume` has to repeat."""

    run_id: str
    seed: int
    terms: dict[str, Any]
    # The format that checkpoints had when the run began.
    checkpoint_format: int = 1

    @property
    def entry(self) -> str:
        """Its name in the ledger. Sites on one machine share the default one, so there each has its own."""
        site = self.terms.get("sites")
        return f"{self.run_id}, site {site}" if site and not self.terms["ledger"] else self.run_id

    @property
    def outdated(self) -> bool:
        return self.checkpoint_format < FORMAT


def stored_request(run: Run) -> Request | None:
    if not run.request_file.exists():
        return None
    request = load_record(run.request_file, Request)
    if not (request.outdated and request.terms.get("sites")):
        return request
    release = RELEASE_OF_FORMAT[request.checkpoint_format]
    if run.release.exists():
        raise InputError(
            f"{run.path} is a run among sites that an earlier release finished. If another site lacks the "
            f"result, resume with {release} at every site."
        )
    raise InputError(
        f"{run.path} is a run among sites that an earlier release stopped. The other sites have seen its "
        f"results, so it cannot start afresh on the same charge. Finish it with {release} at every site, or "
        "start a new run."
    )


def record(run: Run, source: Source, request: Request | None = None) -> None:
    save_record(run.owner / "source.json", source, FORMAT)
    if request:
        save_record(run.request_file, request, FORMAT)


def charge_of(ledger: Path | None, request: Request) -> Charge | None:
    return next((c for c in ledgers.budget(ledger).charges if c.run_id == request.entry), None)


def identity(source: Source) -> str:
    """What the ledger knows the data by. A file counts as one source whichever schema reads it."""
    return sha256(Path(source.data)) if source.data and Path(source.data).is_file() else source.fingerprint


def refuse_known_id(ledger: Path | None, request: Request, source: Source) -> None:
    """Another site may propose a run's id. With an earlier run's, the two would be totalled as one.

    Only the other sites of this very run, on this machine, may have charged it already.
    """
    for charge in ledgers.budget(ledger).charges if request.terms["sites"] else ():
        fellow = charge.run_id != request.run_id and not charge.finished and charge.source != identity(source)
        if charge.run_id.startswith(request.run_id) and not fellow:
            raise InputError(
                f"The ledger already holds run {request.run_id}. Resume that in its own folder, or start a "
                "new run at every site."
            )


def check_terms(run: Run, request: Request, terms: dict[str, Any]) -> None:
    if changed := [name for name, value in request.terms.items() if terms.get(name) != value]:
        raise InputError(
            f"{run.path} began with other settings ({', '.join(changed)}). Repeat them, or start a new run."
        )


def take_amendments(run: Run, source: Source, job: Job, reread: Reread) -> None:
    """Refuses other data. The same data may come with corrected rules, added bounds or an environment."""
    if (began := run.source()) is None:
        raise InputError(f"{run.owner} has lost its source.json. Restore it from a copy.")
    was, now = (each.table.analyses if each.table else {} for each in (began, source))
    if was != now:
        raise InputError(
            f"The schema's analyses have changed since {run.path} began, and its budget was divided for the "
            "old ones. Restore them, or start a new run."
        )
    unamended = began.bounds == source.bounds and matches(job.read, began.fingerprint, began.table)
    if not unamended:
        # The public data is read under the new declarations too, so only its names can be compared.
        same_public = began.public == source.public
    elif job.public is None or began.public_fingerprint is None:
        same_public = began.public_fingerprint == source.public_fingerprint
    else:
        same_public = matches(job.public, began.public_fingerprint, began.table)
    if not same_public:
        raise InputError(
            f"The public data has changed since {run.path} began. Restore it, or start a new run."
        )
    if unamended:
        return
    if began.options.declared != source.options.declared:
        given = " ".join(f"--{name} {value}" for name, value in began.options.declared.items())
        raise InputError(f"{run.path} began with {given or 'no reading option'}. Read the data as then.")
    if not _same_but_declared(began, job, reread):
        raise InputError(
            f"The data or its schema has changed since {run.path} began. A resumed run may correct rules, "
            "and add bounds or --env. Restore the rest, or start a new run."
        )
    # Stored samples were drawn under the old declarations. Drawing them again costs no budget.
    for path in run.checkpoints.glob("samples-*"):
        path.unlink()
    record(run, source)


def _same_but_declared(began: Source, job: Job, reread: Reread) -> bool:
    try:
        then = reread(began.table, replace(began.options, level=job.config.level))
    except InputError:
        return False
    if then.layout.table and began.table:
        # Episodes in memory bring their own schema.
        table = then.layout.table.model_copy(update={"rules": began.table.rules})
        then = replace(then, layout=then.layout.model_copy(update={"table": table}))
    same = matches(then, began.fingerprint, began.table)
    return same and only_adds(with_bounds(then.layout, began.bounds), job.data.layout)


def start_afresh(
    run: Run, old: Request, terms: dict[str, Any], source: Source, job: Job, ledger: Path | None
) -> Request:
    """The migration of a run that an earlier release stopped. It keeps its charge, and nothing else.

    Nothing of the first attempt left the owner's folder, so only the second one's release counts.
    """
    check_terms(run, old.model_copy(update={"terms": {"ledger": old.terms["ledger"]}}), terms)
    if charge := charge_of(ledger, old):
        _check_covered(run, charge, source, job)
        ledgers.reassign(ledger, old.entry, source=identity(source), unit=job.budget.unit)
    say(f"An earlier release began {run.path}. It starts afresh, at no new charge.")
    if run.checkpoints.exists():
        shutil.rmtree(run.checkpoints)
    seed = old.seed if terms["seed"] is None else terms["seed"]
    request = Request(run_id=old.run_id, seed=seed, terms=terms, checkpoint_format=FORMAT)
    record(run, source, request)
    return request


def _check_covered(run: Run, charge: Charge, source: Source, job: Job) -> None:
    budget, began = job.budget, run.source()
    if charge.finished:
        raise InputError(
            f"{run.path} has already written a release, and starting afresh would spend the budget twice. "
            "Use `privorl sample` on that release, or start a new run."
        )
    risk = sum(step.delta for step in fixed_steps(job.data.layout, budget))
    if (
        budget.epsilon > charge.epsilon
        or budget.delta > charge.delta
        or (charge.renyi and risk > charge.renyi.delta)
    ):
        raise InputError(
            f"{run.path} was charged for --eps {charge.epsilon:g} and --delta {charge.delta:g}, with the "
            "categories that it declared then. Ask for no more than that, or start a new run."
        )
    # Today's readers may read the same source otherwise, so only a file's own bytes can show a change.
    was_file = began is not None and began.fingerprint != charge.source
    if was_file and identity(source) != charge.source:
        raise InputError(f"The data has changed since {run.path} began. Restore it, or start a new run.")


def check_checkpoints(saved: Checkpoints, job: Job) -> None:
    """Before any is used, each has to be whole and this run's, and the plan has to fit the charge."""
    if (selection := saved.load_record("census", Selection)) and not _fits(selection.plan, job):
        raise saved.unfit("census")
    for name in saved.names():
        saved.load(name)


def _fits(plan: Plan, job: Job) -> bool:
    epsilon = total_epsilon(plan.mechanisms, plan.delta) if plan.private else math.inf
    return epsilon <= job.budget.epsilon and (plan.unit, plan.delta) == (job.budget.unit, job.budget.delta)
