"""`synthesize`: from the request to the release."""

import contextlib
import itertools
import re
import secrets
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from pydantic import BaseModel

from privorl import pipeline
from privorl.config import as_begun
from privorl.data.fingerprint import WORDS, fingerprint, matches
from privorl.data.options import Options
from privorl.data.schema import Schema
from privorl.errors import InputError, PrivorlError
from privorl.estimation.budget import selection_warnings
from privorl.estimation.encoding import range_warnings
from privorl.formats.environment import Declared
from privorl.models.encoding import Encoding
from privorl.models.random import Seeded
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
from privorl.run.resume import check_checkpoints, true_plan
from privorl.run.sample import MOST_SEED, default_size, release_samples
from privorl.runtime.allocator import keep_freed_memory
from privorl.runtime.checkpoints import FORMAT, Checkpoints, load_record, save_record
from privorl.runtime.cluster import Cluster, process_group
from privorl.runtime.files import as_text, resolved, sha256
from privorl.runtime.progress import on_every_rank, say
from privorl.runtime.sites import ALONE
from privorl.runtime.threads import sleeping_threads
from privorl.tasks import uncached


class Request(BaseModel, frozen=True):
    """owner/request.json: what was asked for, which `--resume` has to repeat."""

    run_id: str
    seed: int
    terms: dict[str, Any]
    # Of the checkpoints, when the run began.
    checkpoint_format: int = 1

    @property
    def entry(self) -> str:
        """Its name in the ledger. Sites on one machine share the default one, so there each has its own."""
        site = self.terms.get("sites")
        return f"{self.run_id}, site {site}" if site and not self.terms["ledger"] else self.run_id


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
    sites: bool = False,
    trusted_cluster: bool = False,
) -> Run | DryRun:
    """Trains a private model on `data` and writes a release to `out`, as `privorl synthesize` does."""
    check_whole("size", size, 1)
    check_whole("seed", seed, 0, MOST_SEED)
    book = None if ledger is None else resolved(ledger)
    joined = process_group(device, trusted=trusted_cluster or sites)
    with joined as group, on_every_rank(sites), sleeping_threads(), ExitStack() as held:
        peers = joint.join(group, dry_run) if sites else ALONE
        cluster = Cluster(device=group.device) if sites else group
        run = cluster.on_rank_zero(lambda: _place(out, name_of(data), level, resume))
        begun = cluster.on_rank_zero(lambda: _begun(run)) if resume else None
        options = Options(ends, finals, actions, precision, person, names, shifted, env=env)
        with uncached() if dry_run else contextlib.nullcontext():
            job = prepare(data, level, eps, delta, public, schema, options, config, steps, peers.size > 1)
        job = replace(job, budget=cluster.on_rank_zero(lambda: _admitted(job, book, begun)))
        if begun:
            job = replace(job, config=as_begun(job.config, cluster.on_rank_zero(lambda: _request(run).terms)))
        if dry_run:
            return cluster.on_rank_zero(lambda: rehearse(job, size, cluster.device))

        source = Source(
            data=job.name,
            schema_file=name_of(schema),
            parts=job.parts,
            env=None if env is None else Declared.model_validate(job.data.layout, from_attributes=True),
            **options.declared,
            fingerprint=fingerprint(job.data),
            public_fingerprint=None if job.public is None else fingerprint(job.public),
        )
        terms = {
            **job.config.model_dump(exclude={"micro_rows"}),
            "eps": repr(job.budget.epsilon),
            "delta": job.budget.delta,
            "size": size and int(size),
            "seed": seed and int(seed),
        }
        if len(set(cluster.gather((source.fingerprint, source.public_fingerprint, repr(terms))))) > 1:
            raise InputError(
                "The processes read different data or settings. Give every machine the same, or pass --sites "
                "if each has data of its own."
            )
        run_id = uuid.uuid4().hex
        if peers.size > 1:
            job, run_id = joint.agree(peers, job, terms | {"public data": source.public_fingerprint}, begun)
        terms |= {
            "ledger": book and str(book),
            "sites": f"{peers.rank} of {peers.size}" if peers.size > 1 else None,
        }
        with _resumable(run):
            request = cluster.on_rank_zero(lambda: _open(run, source, terms, job, book, resume, run_id, held))
            sealed = cluster.on_rank_zero(lambda: _finished(book, request))
            saved = Checkpoints(
                run.owner / "checkpoints",
                cluster,
                sealed,
                request.run_id,
                request.checkpoint_format == 1,
                peers,
            )
            if (giver := cluster.on_rank_zero(lambda: joint.holder(peers, run.release))) is None:
                _produce(run, job, request, size, saved)
            if peers.size > 1:
                if (selection := saved.load_record("census", Selection)) is None:
                    raise saved.unfit("census")
                joint.share_release(peers, run.release, giver or 0, selection.plan, request.run_id)
            cluster.on_rank_zero(lambda: ledgers.finish(book, request.entry))
        return run


def _begun(run: Run) -> str | None:
    return _request(run).run_id if (run.owner / "request.json").exists() else None


def _request(run: Run) -> Request:
    return load_record(run.owner / "request.json", Request)


def _cost(job: Job) -> dict[str, Any]:
    budget = job.budget
    return {"epsilon": budget.epsilon, "delta": budget.delta, "fixed": fixed_steps(job.data.layout, budget)}


def _admitted(job: Job, ledger: Path | None, begun: str | None) -> Budget:
    """With whatever more the ledger asks of the plan."""
    if not begun:
        ledgers.check(ledger, unit=job.budget.unit, **_cost(job))
    return job.budget.model_copy(
        update={"divergences": ledgers.divergences(ledger, run_id=begun, **_cost(job))}
    )


def _finished(ledger: Path | None, request: Request) -> bool:
    """True for a run whose release was moved away, and for a copy of its folder."""
    return any(c.finished for c in ledgers.budget(ledger).charges if c.run_id == request.entry)


def _produce(run: Run, job: Job, request: Request, size: int | None, saved: Checkpoints) -> None:
    saved.cluster.on_rank_zero(lambda: check_checkpoints(saved, job))
    curator = Curator(job.data, job.budget, saved)
    keep_freed_memory()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(request.seed)
        trained = pipeline.train(
            curator, job.config, job.public, Seeded(request.seed, 0, device=curator.device)
        )
    if not saved.sites.leads:
        say("Waiting for site 0 to draw the release")
        return

    featurizer = trained.model.featurizer
    encoding = featurizer.encoding = _described(featurizer.encoding, job.data.layout.table)
    measured = job.budget.unit != "transition"
    provenance = Provenance(
        plan=true_plan(curator.plan),
        level=job.config.level,
        layout=encoding.layout,
        run_id=request.run_id,
        about=job.about,
        reading=job.data.reading,
        public_data=job.public_names if job.config.pretraining else (),
        earlier_releases=job.earlier_releases if job.config.pretraining else (),
        sites=job.budget.sites,
        settings=featurizer.config.model_dump(),
        warnings=selection_warnings(curator) + range_warnings(encoding, curator.plan),
        steps_per_episode=encoding.mean_length if measured else None,
        episodes_per_unit=encoding.episodes_per_unit if measured else None,
    )
    size = size or default_size(curator.count, encoding, job.config.level)
    release_samples(run, trained, provenance, size, request.seed, replace(saved, sites=ALONE))


def _described(encoding: Encoding, schema: Schema | None) -> Encoding:
    """With the descriptions as they stand now, which may have been corrected since the checkpoint."""
    stored = encoding.layout.table
    if schema is None or stored is None or schema.descriptions == stored.descriptions:
        return encoding
    table = stored.model_copy(update={key: getattr(schema, key) for key in WORDS})
    return encoding.model_copy(update={"layout": encoding.layout.model_copy(update={"table": table})})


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
    begun = (run.owner / "request.json").exists()
    if (run.release.exists() or run.release.is_symlink()) and not (resume and begun):
        raise InputError(f"{run.release} already exists, and privorl never overwrites. Choose another --out.")
    if begun and not resume:
        raise InputError(
            f"{run.path} holds an unfinished run. Add --resume to continue it, or choose another --out."
        )
    return run


def _open(
    run: Run,
    source: Source,
    terms: dict[str, Any],
    job: Job,
    ledger: Path | None,
    resume: bool,
    run_id: str,
    held: ExitStack,
) -> Request:
    """Locks the folder, and charges the run unless this very run was charged before."""
    run.path.mkdir(parents=True, exist_ok=True)
    run.owner.mkdir(mode=0o700, exist_ok=True)
    try:
        held.enter_context(FileLock(run.owner / "lock", timeout=0))
    except Timeout:
        raise InputError(
            f"Another process is working in {run.path}. Wait for it, or choose another --out."
        ) from None

    path = run.owner / "request.json"
    fresh = not path.exists()
    if fresh:
        if any((run.owner / "checkpoints").glob("*")):
            raise InputError(f"{run.owner} holds checkpoints of an unknown run. Choose another --out.")
        seed = secrets.randbelow(MOST_SEED) if terms["seed"] is None else terms["seed"]
        save_record(run.owner / "source.json", source)
        save_record(path, Request(run_id=run_id, seed=seed, terms=terms, checkpoint_format=FORMAT))
    elif not resume:
        raise InputError(f"Another run has started in {run.path}. Choose another --out.")
    request, earlier = load_record(path, Request), run.source()
    if earlier is None or (
        earlier.fingerprint != source.fingerprint
        and not matches(job.data, earlier.fingerprint, _schema_of(run))
    ):
        if earlier and earlier.options.declared != source.options.declared:
            given = " ".join(f"--{name} {value}" for name, value in earlier.options.declared.items())
            raise InputError(f"{run.path} began with {given or 'no reading option'}. Read the data as then.")
        raise InputError(
            f"The data or its schema has changed since {run.path} began. Restore it, or start a new run."
        )
    if earlier.public_fingerprint != source.public_fingerprint and not (
        job.public and matches(job.public, earlier.public_fingerprint or "", _schema_of(run))
    ):
        raise InputError(
            f"The public data has changed since {run.path} began. Restore it, or start a new run."
        )
    if changed := [
        name for name, value in ({"sites": None} | request.terms).items() if terms.get(name) != value
    ]:
        raise InputError(
            f"{run.path} began with other settings ({', '.join(changed)}). Repeat them, or start a new run."
        )

    # A file counts as one source whichever schema reads it.
    identity = sha256(Path(job.name)) if job.name and Path(job.name).is_file() else earlier.fingerprint
    try:
        spent = ledgers.charge(
            ledger,
            run_id=request.entry,
            source=identity,
            description=as_text(resolved(run.path)),
            unit=job.budget.unit,
            new=fresh,
            **_cost(job),
        )
    except PrivorlError:
        if fresh:
            path.unlink()
        raise
    if spent.runs > 1 or ledger:
        where = "in this ledger" if ledger else "on this data"
        say(
            f"Spent {where} so far, this run included: ε = {spent.epsilon:g}, δ = {spent.delta:g} "
            f"in {spent.runs} run(s)."
        )
    (run.owner / "checkpoints").mkdir(exist_ok=True)
    return request


def _schema_of(run: Run) -> Schema | None:
    path = run.owner / "checkpoints" / "census.json"
    return load_record(path, Selection).layout.table if path.exists() else None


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
