"""Writes a release: complete or not at all."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from privorl.data.episodes import Episodes
from privorl.errors import InputError, PrivorlError
from privorl.release.analyses import SyntheticFits
from privorl.release.card import render_card
from privorl.release.label import (
    ANALYSES,
    CARD,
    LABEL,
    MINARI,
    MODEL,
    TABLE,
    TRANSITIONS,
    WEIGHTS,
    Label,
    Provenance,
    make_label,
    write_json,
)
from privorl.release.model import ModelCard
from privorl.runtime.files import new_folder, sha256
from privorl.runtime.records import load_record


def refuse_inside_release(path: Path) -> None:
    """A release that gains a file no longer verifies."""
    for folder in Path(os.path.realpath(path)).parents:
        if all(os.path.lexists(folder / name) for name in (LABEL, WEIGHTS)):
            raise InputError(f"{path} would be inside the release {folder}. Choose a folder outside it.")


def write_release(
    target: Path, provenance: Provenance, chunks: Iterable[Episodes], save_model: Callable[[Path], None]
) -> Label:
    """Streams the chunks into a new folder, and adds what `save_model` writes there, a card and a label."""
    for column in provenance.layout.columns:
        if not column.declared:
            raise InputError(
                f'The categories of column "{column.name}" come from the sensitive data, so they cannot be '
                "released. Declare them in the schema, or choose them privately first."
            )
    with new_folder(Path(target)) as folder:
        fits = SyntheticFits(provenance.layout)
        episodes, steps = _write_data(folder, provenance, fits.reading(chunks))
        save_model(folder)
        model = load_record(folder / MODEL, ModelCard)
        answers = fits.answers(model.estimates) if model.estimates else None
        if answers:
            write_json(folder / ANALYSES, answers.model_dump(mode="json"))
        label = make_label(provenance, episodes, steps)
        card = render_card(label, provenance.layout, model.times, answers)
        (folder / CARD).write_text(card, encoding="utf-8")
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        label = label.model_copy(
            update={"files": {p.relative_to(folder).as_posix(): sha256(p) for p in paths}}
        )
        write_json(folder / LABEL, label.model_dump(mode="json"))
    return label


def _write_data(folder: Path, provenance: Provenance, chunks: Iterable[Episodes]) -> tuple[int, int]:
    layout = provenance.layout
    episodes = steps = 0
    with contextlib.ExitStack() as stack:
        writers: list[Any] = []
        if provenance.level == "trajectory":
            from privorl.formats.minari.write import MinariWriter

            writers.append(stack.enter_context(MinariWriter(folder / MINARI, layout)))
        else:
            from privorl.formats.flat.write import TransitionWriter

            writers.append(stack.enter_context(TransitionWriter(folder / TRANSITIONS, layout)))
        if layout.table is not None:
            from privorl.formats.table import TableWriter

            writers.append(stack.enter_context(TableWriter(folder / TABLE, layout)))
        for chunk in filter(len, chunks):
            for writer in writers:
                writer.write(chunk)
            episodes += len(chunk)
            steps += chunk.steps
        if not steps:
            raise PrivorlError("Sampling gave no data, so nothing was released. Raise --size.")
    return episodes, steps
