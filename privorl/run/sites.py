"""What sites settle before a run, and how all of them come to hold the one release."""

import math
import os
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, PositiveFloat

from privorl._version import __version__
from privorl.data.fingerprint import READING_KEYS, WORDS
from privorl.errors import InputError, PrivorlError
from privorl.privacy.plan import Plan
from privorl.privacy.selection import public_layout
from privorl.release.contents import EPISODES, METADATA
from privorl.release.label import ANALYSES, CARD, LABEL, MODEL, TABLE, TRANSITIONS, WEIGHTS, read_label
from privorl.release.verify import require_verified
from privorl.run.account import LARGEST_ORDER
from privorl.run.job import Job
from privorl.runtime.cluster import Cluster
from privorl.runtime.files import new_folder
from privorl.runtime.records import FORMAT
from privorl.runtime.sealing import site_secret
from privorl.runtime.sites import ALONE, Sites, out_of_step
from privorl.text import printable

FILES = (LABEL, CARD, MODEL, WEIGHTS, TABLE, ANALYSES, TRANSITIONS, METADATA, EPISODES)
BLOCK = 1 << 24
SHOWN = 6


class _Offer(BaseModel, frozen=True):
    """All of it is public. The ledger's order and its charge follow from the limits and --eps."""

    terms: dict[str, Any]
    reading: dict[str, str]
    divergences: tuple[tuple[int, PositiveFloat], ...] = Field(max_length=1)
    run_id: str = Field(pattern="^[0-9a-f]{32}$")
    begun: bool


def check(eps: float, dry_run: bool) -> None:
    """What a site refuses by itself, before it waits for the others."""
    if dry_run:
        raise InputError("A dry run sends nothing, so it cannot count the other sites. Leave out --sites.")
    if eps == math.inf:
        raise InputError(
            "With --sites, --eps inf would send the other sites this one's exact sums and every value of its "
            "categories. Give a finite --eps."
        )
    if "RANK" not in os.environ:
        raise InputError(
            "With --sites, torchrun starts each site's process: torchrun ... -m privorl synthesize"
        )
    site_secret()


def join(cluster: Cluster) -> Sites:
    if cluster.link is None:
        return ALONE
    return Sites.meet(cluster.rank, cluster.size, cluster.link, site_secret())


def agree(sites: Sites, job: Job, terms: dict[str, Any], begun: str | None) -> tuple[Job, str]:
    """The job for all the sites together, and the run's id. `begun` is that of this site's stopped run."""
    layout = public_layout(job.data.layout)
    ignored: Any = WORDS | dict.fromkeys(READING_KEYS, True)
    if layout.table:
        columns = layout.table.model_dump(mode="json", exclude=ignored) | {"order": list(layout.table.names)}
    else:
        columns = layout.model_dump(mode="json")
        columns |= {role: {c["name"]: c for c in columns[role]} for role in ("observations", "actions")}
    chosen = sorted(job.config.chosen - {"micro_rows", "level"})
    terms = terms | {
        "privorl's version": __version__,
        "format of checkpoints": FORMAT,
        "unit": job.budget.unit,
        "settings that were given": chosen,
        "about": job.about.model_dump(),
        "schema": columns,
        "columns": [[c.name, c.kind, c.missing, c.declared] for c in layout.columns],
    }
    own = _Offer(
        terms=dict(_flattened(terms)),
        reading=dict(job.data.reading),
        divergences=job.budget.divergences,
        run_id=begun or uuid.uuid4().hex,
        begun=bool(begun),
    )
    offers = sites.records("terms", own)
    for rank, offer in enumerate(offers):
        ours, theirs = offers[sites.rank].terms, offer.terms
        if names := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            more = f" and {len(names) - SHOWN} more" * (len(names) > SHOWN)
            raise InputError(
                f"This site and site {rank} differ in {printable(', '.join(names[:SHOWN]))}{more}. "
                "Give every site the same schema, settings and public data. Nothing was charged."
            )
    if len(resumed := {offer.run_id for offer in offers if offer.begun}) > 1:
        raise InputError(
            "The sites' folders hold different runs. Give each site the --out that it began with."
        )
    divergences = sorted({pair for offer in offers for pair in offer.divergences})
    if not all(2 <= order <= LARGEST_ORDER for order, _ in divergences):
        raise out_of_step("terms")
    # Nobody is charged until all have accepted the terms.
    sites.exchange("accepted", True)
    budget = job.budget.model_copy(update={"sites": sites.size, "divergences": tuple(divergences)})
    data = replace(job.data, reading=_readings([offer.reading for offer in offers]))
    return replace(job, data=data, budget=budget), resumed.pop() if resumed else offers[0].run_id


def _flattened(terms: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in terms.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _readings(readings: list[dict[str, str]]) -> dict[str, str]:
    if all(reading == readings[0] for reading in readings):
        return readings[0]
    return {f"site {rank}, {key}": made for rank, own in enumerate(readings) for key, made in own.items()}


def holder(sites: Sites, release: Path) -> int | None:
    """The first site that has the release already."""
    return next((rank for rank, has in enumerate(sites.exchange("done", release.exists())) if has), None)


def share_release(sites: Sites, release: Path, giver: int, plan: Plan, run_id: str) -> None:
    """A site keeps what it is given only if that verifies, and states the plan that the site itself ran."""
    blocks = _transfer(sites, release, giver)
    if release.exists():
        for _ in blocks:
            pass
        return
    with new_folder(release) as folder:
        for name, block in blocks:
            (folder / name).parent.mkdir(exist_ok=True)
            with (folder / name).open("ab") as file:
                file.write(block)
        require_verified(folder)
        label = read_label(folder)
        stated = label.mechanisms, label.unit, label.delta, label.run_id, label.sites
        if stated != (plan.mechanisms, plan.unit, plan.delta, run_id, sites.size):
            raise PrivorlError(
                f"The release from site {giver} does not state this run's plan, so it is not kept."
            )


def _transfer(sites: Sites, release: Path, giver: int) -> Iterator[tuple[str, bytes]]:
    for name in FILES:
        offset, path = 0, release / name
        while True:
            block = b""
            if sites.rank == giver and path.exists():
                with path.open("rb") as file:
                    file.seek(offset)
                    block = file.read(BLOCK)
            if not (block := sites.share(name, block)[giver]):
                break
            offset += len(block)
            yield name, block
