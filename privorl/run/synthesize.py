"""`synthesize`: from the request to the release."""

import contextlib
import itertools
import re
import secrets
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from privorl.data.fingerprint import fingerprint, raw_fingerprint
from privorl.data.options import Options
from privorl.errors import InputError, PrivorlError
from privorl.formats.environment import Declared
from privorl.method import pipeline
from privorl.method.budget import MECHANISMS
from privorl.method.encoding.measure import blank_warnings
from privorl.method.shortage import selection_warnings
from privorl.model.random import Seeded
from privorl.privacy.curator import Curator
from privorl.privacy.plan import Budget
from privorl.privacy.selection import Selection, fixed_steps
from privorl.release.label import Provenance
from privorl.release.write import refuse_inside_release
from privorl.run import ledger as ledgers
from privorl.run import sites as joint
from privorl.run.dry_run import DryRun, rehearse
from privorl.run.folder import Run, Source
from privorl.run.job import Job, check_whole, name_of, prepare
from privorl.run.refusals import refuse_contradictions, refuse_hopeless, refuse_unanswerable, refuse_unsafe
from privorl.run.resume import (
    Request,
    charge_of,
    check_checkpoints,
    check_terms,
    identity,
    record,
    refuse_known_id,
    start_afresh,
    stored_request,
    take_amendments,
)
from privorl.run.sample import MOST_SEED, default_size, release_samples
from privorl.runtime.checkpoints import FORMAT, Checkpoints
from privorl.runtime.cluster import Cluster, process_group
from privorl.runtime.files import as_text, resolved
from privorl.runtime.progress import on_every_rank, say
from privorl.runtime.sites import ALONE
from privorl.runtime.threads import sleeping_threads
from privorl.sources import read
from privorl.tasks import uncached


def synthesize(
    data: Any = None,
    *,
    level: str,
    eps: float,
    delta: float | None = None,
    public: Any = None,
    schema: Any = None,
    ends: str | int | None = None,
    finals: str | None = None,
    actions: str | None = None,
    precision: int | None = None,
    person: str | None = None,
    names: str | None = None,
    shifted: str | None = None,
    config: Any = None,
    steps: int | None = None,
    size: int | None = None,
    seed: int | None = None,
    device: str = "auto",
    ledger: str | Path | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    dry_run: bool = False,
    env: Any = None,
    bounds: str | None = None,
    sites: bool = False,
    trusted_cluster: bool = False,
) -> Run | DryRun:
    """Trains a private model on `data` and writes a release to `out`, as `privorl synthesize` does."""
    check_whole("size", size, 1)
    check_whole("seed", seed, 0, MOST_SEED)
    book = None if ledger is None else resolved(ledger)
    options = Options.among(locals(), env=env)
    if sites:
        joint.check(eps, dry_run)
    joined = process_group(device, trusted=trusted_cluster or sites)
    with joined as group, on_every_rank(sites), sleeping_threads(), ExitStack() as held:
        peers = joint.join(group) if sites else ALONE
        cluster = Cluster(device=group.device) if sites else group
        run = cluster.on_rank_zero(lambda: _place(out, name_of(data), level, resume))
        begun = cluster.on_rank_zero(lambda: stored_request(run))
        with uncached() if dry_run else contextlib.nullcontext():
            job = prepare(
                data, level, eps, delta, public, schema, options, config, steps, peers.size > 1, bounds
            )
        job = replace(job, budget=cluster.on_rank_zero(lambda: _admitted(job, book, begun)))
        cluster.on_rank_zero(lambda: _refuse(run, job, begun, peers.size > 1))
        if dry_run:
            return cluster.on_rank_zero(lambda: rehearse(job, size, cluster.device))

        source = _source(data, job, schema, options, bounds)
        terms = {
            **job.config.model_dump(exclude={"micro_rows"}),
            "eps": repr(job.budget.epsilon),
            "delta": job.budget.delta,
            "size": size and int(size),
            "seed": seed and int(seed),
        }
        if len(set(cluster.gather((source.fingerprint, source.public_fingerprint, bounds, repr(terms))))) > 1:
            raise InputError(
                "The processes read different data or settings. Give every machine the same, or pass --sites "
                "if each has data of its own."
            )
        run_id = uuid.uuid4().hex
        if peers.size > 1:
            shared = terms | {"public data": source.public_fingerprint}
            job, run_id = joint.agree(peers, job, shared, begun.run_id if begun else None)
        terms |= {
            "ledger": book and str(book),
            "sites": f"{peers.rank} of {peers.size}" if peers.size > 1 else None,
        }

        def open_run() -> Request:
            _lock(run, held)
            if (request := stored_request(run)) is None:
                return _begin(run, source, terms, job, book, run_id)
            if not resume:
                raise InputError(f"Another run has started in {run.path}. Choose another --out.")
            if request.outdated and run.release.exists():
                return request
            if request.outdated:
                request = start_afresh(run, request, terms, source, job, book)
            check_terms(run, request, terms)
            take_amendments(run, source, job, partial(read, job.name if data is None else data))
            if charge_of(book, request) is None:
                _charge(run, request, source, job, book)
            ledgers.add_aliases(book, request.entry, source.aliases)
            return request

        with _resumable(run):
            request = cluster.on_rank_zero(open_run)
            saved = cluster.on_rank_zero(lambda: _folder(run, request, book))
            saved = replace(saved, cluster=cluster, sites=peers)
            if (giver := cluster.on_rank_zero(lambda: joint.holder(peers, run.release))) is None:
                _produce(run, job, request, size, saved, book)
            if peers.size > 1:
                if (selection := saved.load_record("census", Selection)) is None:
                    raise saved.unfit("census")
                joint.share_release(peers, run.release, giver or 0, selection.plan, request.run_id)
            cluster.on_rank_zero(lambda: ledgers.finish(book, request.entry))
        return run


def _source(data: Any, job: Job, schema: Any, options: Options, bounds: str | None) -> Source:
    layout = job.read.layout
    return Source(
        data=job.name,
        schema_file=name_of(schema),
        parts=job.parts,
        env=None if options.env is None else Declared.model_validate(layout, from_attributes=True),
        **options.declared,
        table=layout.table,
        bounds=bounds,
        fingerprint=fingerprint(job.read),
        raw_fingerprint=None if job.name else raw_fingerprint(data, job.read),
        changed_cells=job.changed_cells,
        public=job.public_names,
        public_fingerprint=None if job.public is None else fingerprint(job.public),
    )


def _refuse(run: Run, job: Job, begun: Request | None, among_sites: bool) -> None:
    if run.release.exists():
        return
    refuse_unsafe(job)
    refuse_contradictions(job.data)
    # A run that has drawn its count goes on, since its noise may have been kind.
    drawn = begun and not begun.outdated and (run.checkpoints / "census.json").exists()
    if not drawn:
        refuse_unanswerable(job, has_all_data=not among_sites)
    if not drawn and not among_sites:
        refuse_hopeless(job)


def _cost(job: Job) -> dict[str, Any]:
    budget = job.budget
    return {"epsilon": budget.epsilon, "delta": budget.delta, "fixed": fixed_steps(job.data.layout, budget)}


def _admitted(job: Job, ledger: Path | None, begun: Request | None) -> Budget:
    """With whatever more the ledger asks of the plan."""
    if not begun:
        ledgers.check(ledger, unit=job.budget.unit, **_cost(job))
    divergences = ledgers.divergences(ledger, run_id=begun.run_id if begun else None, **_cost(job))
    return job.budget.model_copy(update={"divergences": divergences})


def _folder(run: Run, request: Request, ledger: Path | None) -> Checkpoints:
    """It is sealed for a run whose release was moved away, and for a copy of such a run's folder."""
    run.checkpoints.mkdir(exist_ok=True)
    charge = charge_of(ledger, request)
    return Checkpoints(run.checkpoints, Cluster(), bool(charge and charge.finished), request.run_id)


def _produce(
    run: Run, job: Job, request: Request, size: int | None, saved: Checkpoints, ledger: Path | None
) -> None:
    saved.cluster.on_rank_zero(lambda: check_checkpoints(saved, job))
    curator = Curator(job.data, job.budget, saved)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(request.seed)
        trained = pipeline.train(
            curator, job.config, job.public, Seeded(request.seed, 0, device=curator.device)
        )
    # Two copies of one stopped run draw different noise. Only one of them may become a release.
    saved.cluster.on_rank_zero(lambda: ledgers.seal(ledger, request.entry, curator.digest()))
    if not saved.sites.leads:
        say("Waiting for site 0 to draw the release")
        return

    featurizer = trained.model.featurizer
    encoding = featurizer.encoding
    measured = job.budget.unit != "transition"
    provenance = Provenance(
        plan=curator.plan,
        level=job.config.level,
        layout=encoding.layout,
        run_id=request.run_id,
        about=job.about,
        reading=job.data.reading,
        public_data=job.public_names if job.config.pretraining else (),
        earlier_releases=job.earlier_releases if job.config.pretraining else (),
        sites=job.budget.sites,
        purposes={mechanism.name: mechanism.purpose for mechanism in MECHANISMS},
        settings=featurizer.config.model_dump(),
        warnings=selection_warnings(curator) + blank_warnings(encoding),
        steps_per_episode=encoding.mean_length if measured else None,
        episodes_per_unit=encoding.episodes_per_unit if measured else None,
    )
    size = size or default_size(curator.count, encoding, job.config.level)
    release_samples(run, trained, provenance, size, request.seed, replace(saved, sites=ALONE))


def _place(out: str | Path | None, name: str | None, level: str, resume: bool) -> Run:
    if out is None:
        stem = re.sub(r"[^\w-]+", "-", f"{Path(name).stem if name else 'run'}-{level}")
        paths = (Path("runs", stem if n == 1 else f"{stem}-{n}") for n in itertools.count(1))
        taken = list(itertools.takewhile(Path.exists, paths))
        out = taken[-1] if resume and taken else Path("runs", f"{stem}-{len(taken) + 1}" if taken else stem)
    run = Run(Path(out))
    if run.path.exists() and not run.path.is_dir():
        raise InputError(f"{run.path} is a file. Give --out a new folder.")
    refuse_inside_release(run.owner)
    begun = run.request_file.exists()
    if (run.release.exists() or run.release.is_symlink()) and not (resume and begun):
        raise InputError(f"{run.release} already exists, and privorl never overwrites. Choose another --out.")
    if begun and not resume:
        raise InputError(
            f"{run.path} holds an unfinished run. Add --resume to continue it, or choose another --out."
        )
    return run


def _lock(run: Run, held: ExitStack) -> None:
    run.make_owner()
    try:
        held.enter_context(FileLock(run.owner / "lock", timeout=0))
    except Timeout:
        raise InputError(
            f"Another process is working in {run.path}. Wait for it, or choose another --out."
        ) from None


def _begin(
    run: Run, source: Source, terms: dict[str, Any], job: Job, ledger: Path | None, run_id: str
) -> Request:
    if any(run.checkpoints.glob("*")):
        raise InputError(f"{run.owner} holds checkpoints of an unknown run. Choose another --out.")
    seed = secrets.randbelow(MOST_SEED) if terms["seed"] is None else terms["seed"]
    request = Request(run_id=run_id, seed=seed, terms=terms, checkpoint_format=FORMAT)
    refuse_known_id(ledger, request, source)
    record(run, source, request)
    try:
        _charge(run, request, source, job, ledger)
    except PrivorlError:
        run.request_file.unlink()
        raise
    return request


def _charge(run: Run, request: Request, source: Source, job: Job, ledger: Path | None) -> None:
    spent = ledgers.charge(
        ledger,
        run_id=request.entry,
        source=identity(source),
        description=as_text(resolved(run.path)),
        unit=job.budget.unit,
        aliases=source.aliases,
        new=True,
        **_cost(job),
    )
    if spent.runs > 1 or ledger:
        where = "in this ledger" if ledger else "on this data"
        say(
            f"Spent {where} so far, this run included: ε = {spent.epsilon:g}, δ = {spent.delta:g} "
            f"in {spent.runs} run(s)."
        )


@contextlib.contextmanager
def _resumable(run: Run) -> Iterator[None]:
    advice = f"run the same command with --out {run.path} --resume"
    try:
        yield
    except OSError as error:
        raise PrivorlError(
            f"Could not write to {run.path}: {error.strerror or error}. Fix that, then {advice}."
        ) from None
    except KeyboardInterrupt:
        say(f"Stopped. To continue at no further cost in budget, {advice}.")
        raise
