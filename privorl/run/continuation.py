"""`sample --given`: real episodes, continued by a private model. The result is not a release."""

import contextlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from privorl import sources
from privorl.data.declarations import emptied, with_gaps
from privorl.data.episodes import Episodes
from privorl.data.layout import Layout
from privorl.data.options import Options
from privorl.errors import InputError
from privorl.formats import conversions
from privorl.formats.minari.write import MinariWriter
from privorl.formats.table import is_table
from privorl.formats.table.continued import ContinuedWriter
from privorl.formats.table.read import read_with_ids
from privorl.model.random import Random, Seeded
from privorl.privacy.noise import SecureStream
from privorl.release.label import CARD, CONTINUATION, MINARI, Label, write_json
from privorl.release.wording import NOUNS
from privorl.rules import checked_schema
from privorl.run.folder import Run, keep_out_of_git
from privorl.run.histories import shared_layout, with_given
from privorl.runtime.files import expanded, new_folder
from privorl.runtime.notebook import Shown
from privorl.runtime.progress import progress
from privorl.runtime.threads import suit_threads
from privorl.sampling.continuation import continue_episodes
from privorl.sampling.output import Trained
from privorl.sampling.sampler import chunk_size

FORMAT = 1
TABLE = "continued.csv"
# Why an episode gets no further step.
REASONS = {
    "terminated": "ended in a termination",
    "longest": "are as long as the model's longest episode",
    "blocked": "are at the last time, or have no next step that keeps the rules",
}


@dataclass(frozen=True)
class Continuation(Shown, os.PathLike):
    """Real episodes with synthetic steps after them. It can stand wherever its path can."""

    path: Path
    guarantee: str
    episodes: int
    given_steps: int
    added_steps: int
    # For each of REASONS, the episodes that were written as they were given.
    not_continued: dict[str, int]

    def __fspath__(self) -> str:
        return str(self.path)

    def synthetic(self) -> conversions.Episodes:
        return sources.load(self.path)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"path": str(self.path), "release": None, "private": False}

    def summary(self) -> str:
        size = f"{self.episodes:,} episodes ({self.given_steps:,} real steps, {self.added_steps:,} synthetic)"
        left = [f"Not continued: {n:,} that {REASONS[why]}." for why, n in self.not_continued.items() if n]
        return "\n".join([f"Wrote {size} to {self.path}", *left, self.guarantee])


def continue_given(
    run: Run, given: Any, options: Options, size: int, out: Path, seed: int | None, device: Any
) -> Continuation:
    """`size` continuations of each given episode, one after another."""
    if run.level != "trajectory":
        raise InputError(
            "--given continues episodes, and this run's model draws separate transitions. Use a run that was "
            "made with --level trajectory."
        )
    encoding = run._card.encoding
    data, ids = _read(given, options, encoding.layout)
    data = replace(data.recode(shared_layout(encoding.layout, data)), people=None)
    longest = (data.lengths >= len(encoding.lengths)) & ~data.terminated
    going = ~longest & ~data.terminated
    left = {
        "terminated": size * int(data.terminated.sum()),
        "longest": size * int(longest.sum()),
        "blocked": 0,
    }
    trained, total, steps = run._trained(device), size * len(data), 0
    suit_threads(trained.model.featurizer.config.width)
    each = chunk_size(trained.model)
    with new_folder(out) as folder:
        folder.chmod(0o700)
        keep_out_of_git(folder)
        with contextlib.ExitStack() as stack:
            arrays = stack.enter_context(
                MinariWriter(
                    folder / MINARI,
                    with_gaps(data.layout, emptied(encoding.layout)),
                    "privorl/not-a-release-v0",
                )
            )
            table = data.layout.table and stack.enter_context(
                ContinuedWriter(folder / TABLE, data.layout, ids)
            )
            advance = stack.enter_context(progress("Sampling", total))
            for first in range(0, total, each):
                chosen, numbers = np.divmod(np.arange(first, min(first + each, total)), size)
                real = data.select(chosen)
                # Not seeded by default: a person who guessed the seed could tell from their own steps
                # how many random numbers the others' episodes had used.
                random = (
                    SecureStream(device) if seed is None else Seeded(seed, 2, first // each, device=device)
                )
                chunk = _continued(trained, real, going[chosen], random)
                arrays.write(chunk)
                if table:
                    table.extend(chunk, real.lengths, chosen, numbers)
                left["blocked"] += int((going[chosen] & (chunk.lengths == real.lengths)).sum())
                steps += chunk.steps
                advance(len(chunk))
        if sum(left.values()) == total:
            causes = " or ".join(REASONS[why] for why, n in left.items() if n)
            raise InputError(
                f"Nothing can be continued: the episodes in --given {causes}. Give their earlier steps."
            )
        result = Continuation(
            out, _guarantee(run.label), total, size * data.steps, steps - size * data.steps, left
        )
        record = {name: value for name, value in result.to_dict().items() if name != "path"}
        record |= {"run_id": run.label.run_id, "size": size, "given_lengths": data.lengths.tolist()}
        write_json(folder / CONTINUATION, {"format": FORMAT, **record})
        (folder / CARD).write_text(
            f"# NOT A RELEASE: real episodes, continued\n\n{result.guarantee}\n", "utf-8"
        )
    return result


def _guarantee(label: Label) -> str:
    others = (
        f"For everybody else it has the run's guarantee, {label.terms} for one {NOUNS[label.unit]}."
        if label.private
        else "The run was made without privacy, so nobody else is protected either."
    )
    return (
        "NOT PRIVATE for the people given: this holds their real steps, and the rest depends on those. "
        f"Guard it as you guard their data, and do not publish it. {others}"
    )


def _read(given: Any, options: Options, layout: Layout) -> tuple[Episodes, pd.DataFrame]:
    """With each episode's ids, where it is a table."""
    source = expanded(given) if isinstance(given, str | os.PathLike) else given
    tabular = is_table(source) if isinstance(source, Path) else isinstance(source, pd.DataFrame)
    if tabular and layout.table is None:
        raise InputError("The run was made from arrays, and --given is a table. Give data like the run's.")
    if tabular:
        data, ids = read_with_ids(
            source, layout.table if options.schema is None else checked_schema(options.schema)
        )
    else:
        data, ids = (
            sources.read(given, options.schema, replace(options, level="trajectory", sensitive=False)),
            pd.DataFrame(),
        )
        if layout.table and layout.table.person is not None and data.people is not None:
            ids[layout.table.person] = data.people
    if data.ambiguity:
        raise InputError(data.ambiguity)
    return data, ids


def _continued(trained: Trained, real: Episodes, going: np.ndarray, random: Random) -> Episodes:
    if not going.any():
        return real
    model = trained.model
    known = real.recode(model.featurizer.encoding.layout)
    drawn = continue_episodes(model, trained.critic, known.select(np.flatnonzero(going)), random)
    return with_given(real, drawn, going)
