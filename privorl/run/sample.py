"""Draws a release from a private model. Nothing here sees sensitive data or costs budget."""

import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from privorl.config import Level
from privorl.data.episodes import Episodes
from privorl.data.options import Options
from privorl.errors import InputError
from privorl.method.pilot import as_episodes, as_tensors
from privorl.model.encoding import Encoding
from privorl.model.random import Stoppable
from privorl.release.label import Provenance
from privorl.release.networks import save_model
from privorl.release.verify import require_verified
from privorl.release.write import refuse_inside_release, write_release
from privorl.rules import Rule, parse_rule
from privorl.run.continuation import Continuation, continue_given
from privorl.run.folder import Run
from privorl.run.job import check_whole
from privorl.run.self_check import self_check
from privorl.runtime.checkpoints import FORMAT, Checkpoints, Tensors, save_record
from privorl.runtime.cluster import process_group
from privorl.runtime.files import expanded, refuse_existing
from privorl.runtime.progress import progress, say
from privorl.runtime.threads import side_by_side, sleeping_threads, spare_jobs, suit_threads
from privorl.sampling.drawing import Draw
from privorl.sampling.output import Trained, released
from privorl.sampling.sampler import chunk_size
from privorl.text import quality_note

MOST_SEED = 2**32 - 1


class Chunking(BaseModel, frozen=True):
    size: int


def default_size(noisy_count: int, encoding: Encoding, level: Level) -> int:
    per_unit = encoding.episodes_per_unit if level == "trajectory" else encoding.steps_per_unit
    return max(1, round(noisy_count * per_unit))


def release_samples(
    run: Run, trained: Trained, provenance: Provenance, size: int, seed: int, saved: Checkpoints
) -> None:
    """Chunks go to disk as they are drawn, so memory stays flat and a resumed run keeps them."""
    cluster, where = saved.cluster, _subgroup(provenance)
    suit_threads(trained.model.featurizer.config.width)
    fair = Chunking(size=min(chunk_size(trained.model), -(-size // cluster.size)))
    each = saved.record("chunking", Chunking, lambda: fair).size
    counts = {f"samples-{n}": min(each, size - first) for n, first in enumerate(range(0, size, each))}
    missing = cluster.on_rank_zero(
        lambda: [(n, name) for n, name in enumerate(counts) if not saved.has(name)]
    )
    stop = threading.Event()

    def draw(number: int, name: str) -> Tensors:
        random = Stoppable(seed, 1, number, device=cluster.device, stop=stop)
        return _tensors(released(trained, counts[name], random, where))

    jobs = [partial(draw, *chunk) for chunk in missing[cluster.rank :: cluster.size]]
    workers = spare_jobs() if cluster.device.type == "cpu" else 1
    with (
        progress("Sampling", max(1, sum(counts[name] for _, name in missing))) as advance,
        closing(side_by_side(jobs, workers, stop)) as drawn,
    ):
        for first in range(0, len(missing), cluster.size):
            shared = missing[first : first + cluster.size]
            for (_, name), tensors in zip(shared, cluster.gather(next(drawn, None)), strict=False):
                saved.save(name, tensors or {})
                advance(counts[name])
    cluster.on_rank_zero(lambda: _write(run, trained, provenance, list(counts), saved))


def _subgroup(provenance: Provenance) -> Rule | None:
    if provenance.where is None:
        return None
    rule = parse_rule(provenance.where, provenance.layout, "--where")
    if rule.uses_previous:
        raise InputError("--where is about a first step, and that has no previous one. Leave out previous().")
    return rule


def _tensors(draw: Draw) -> Tensors:
    return as_tensors(draw.episodes) | {"forced": torch.tensor(draw.forced)}


def _write(run: Run, trained: Trained, provenance: Provenance, names: list[str], saved: Checkpoints) -> None:
    def stored() -> Iterator[Tensors]:
        return (saved.load(name) or {} for name in names)

    forced, steps = (
        sum(x) for x in zip(*((int(t["forced"]), len(t["rewards"])) for t in stored()), strict=True)
    )
    # The model keeps no warning that is about these samples alone.
    of_model = provenance
    if forced:
        warning = (
            f"{forced:,} of {steps:,} steps may be less realistic than the rest. They would have "
            'been drawn again with more time, which the setting "effort" allows.'
        )
        say(quality_note(warning))
        provenance = provenance.model_copy(update={"warnings": (*provenance.warnings, warning)})

    # The noisy measurements are of the whole population, so they say nothing of a subgroup.
    if provenance.where is None:
        match = self_check(trained, as_episodes(next(stored()), provenance.layout))
        provenance = provenance.model_copy(update={"match": match})

    with progress("Writing the release", len(names)) as advance:

        def chunks() -> Iterator[Episodes]:
            for tensors in stored():
                yield as_episodes(tensors, provenance.layout)
                advance(1)

        write_release(
            run.path / "release",
            provenance,
            chunks(),
            lambda folder: save_model(folder, trained, of_model),
        )
    for name in names:
        saved.discard(name)


def sample(
    run: str | Path | Run,
    *,
    size: int | None = None,
    out: str | Path,
    where: str | None = None,
    given: Any = None,
    schema: Any = None,
    ends: str | int | None = None,
    finals: str | None = None,
    actions: str | None = None,
    precision: int | None = None,
    person: str | None = None,
    names: str | None = None,
    shifted: str | None = None,
    seed: int | None = None,
    device: str = "auto",
    trusted_cluster: bool = False,
) -> Run | Continuation:
    """More data from a run's model, as `privorl sample` does. It needs only the release.

    With `where`, it is a subgroup. With `given`, which is read as `load` reads it, it is `size`
    continuations of each real episode, and not a release.
    """
    check_whole("size", size, 1)
    check_whole("seed", seed, 0, MOST_SEED)
    old = Run(Path(run))
    options = Options.among(locals(), schema=schema)
    if not isinstance(where, str | None):
        raise InputError('--where takes a rule as text, such as "age >= 65".')
    if given is None:
        if unused := [*options.declared, *["schema"] * (schema is not None)]:
            raise InputError(f"--{unused[0]} says how --given is read. Leave it out, or pass --given.")
        if size is None:
            raise InputError("Pass --size, the number of episodes or transitions to write.")
        return _new_release(old, Run(Path(out)), size, where, seed, device, trusted_cluster)
    if where is not None:
        raise InputError("--where chooses first steps, and --given brings its own. Pass only one of them.")
    refuse_existing(target := expanded(out))
    refuse_inside_release(target)
    require_verified(old.path)
    with process_group(device, trusted_cluster) as cluster, sleeping_threads():
        return cluster.on_rank_zero(
            lambda: continue_given(old, given, options, size or 1, target, seed, cluster.device)
        )


def _new_release(
    old: Run, new: Run, size: int, where: str | None, seed: int | None, device: str, trusted: bool
) -> Run:
    refuse_existing(new.release)
    refuse_existing(new.owner)
    refuse_inside_release(new.owner)
    require_verified(old.path)
    label = old.label
    provenance = Provenance(
        plan=label.plan,
        where=where,
        # The measurements are of everybody, so they say nothing of a subgroup.
        layout=old._card.encoding.layout,
        warnings=old._card.warnings,
        **label.model_dump(
            include={
                "level",
                "run_id",
                "purposes",
                "about",
                "reading",
                "public_data",
                "earlier_releases",
                "sites",
                "spent",
                "settings",
                "steps_per_episode",
                "episodes_per_unit",
            }
        ),
    )
    _subgroup(provenance)
    with process_group(device, trusted) as cluster, sleeping_threads():
        chosen = cluster.on_rank_zero(lambda: secrets.randbelow(MOST_SEED) if seed is None else seed)
        new.path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".samples-", dir=new.path) as scratch:
            release_samples(
                new,
                old._trained(cluster.device),
                provenance,
                size,
                chosen,
                Checkpoints(Path(scratch), cluster),
            )
        if cluster.leads and (source := old.source()):
            # With these, `evaluate` works on the new run as it does on the old.
            new.make_owner()
            save_record(new.owner / "source.json", source, FORMAT)
            if old._pretrained.exists():
                new._pretrained.parent.mkdir()
                shutil.copyfile(old._pretrained, new._pretrained)
    return new
