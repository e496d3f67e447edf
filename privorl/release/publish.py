"""Sends a verified release to a folder, to Minari's local store or to the Hugging Face Hub."""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from privorl.errors import InputError, PrivorlError
from privorl.formats.minari import local_store
from privorl.formats.minari.write import check_id, make_namespace
from privorl.release.card import render_card
from privorl.release.contents import METADATA
from privorl.release.earlier import on_guarantee
from privorl.release.label import CARD, LABEL, Label, json_bytes, with_total
from privorl.release.match import poor_matches
from privorl.release.spent import Spent, summary
from privorl.release.verify import Verification
from privorl.release.wording import NOUNS
from privorl.release.write import refuse_inside_release
from privorl.runtime.files import expanded, new_folder, refuse_existing, sha256
from privorl.runtime.progress import say
from privorl.text import printable, quality_note


@dataclass(frozen=True)
class Publication:
    to: str
    # A folder, or the address of a repository.
    location: str
    dataset_id: str | None
    files: tuple[str, ...]
    size: int
    # Of the label as it arrived, for a recipient to compare with what `verify` shows.
    label_sha256: str

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"files": list(self.files)}


class Target(Protocol):
    location: str
    # The id under which Minari will find the data, where it will.
    dataset_id: str | None
    remark: str

    def receive(self) -> AbstractContextManager[Path]:
        """Yields an empty folder, and delivers what it holds at the end of the block."""


class Folder:
    def __init__(self, path: Path, dataset_id: str | None = None) -> None:
        refuse_existing(path)
        refuse_inside_release(path)
        if path.name == "release" and (path.parent / "owner").is_dir():
            raise InputError(f"{path} is where the run in {path.parent} writes. Choose another folder.")
        self.path, self.location, self.dataset_id = path, str(path), dataset_id
        self.remark = f"Minari will find it as {dataset_id}." if dataset_id else ""

    @contextmanager
    def receive(self) -> Iterator[Path]:
        with new_folder(self.path) as folder:
            yield folder
            if self.dataset_id:
                make_namespace(self.dataset_id)


def send(
    verified: Verification,
    spent: Spent,
    verdict: list[str],
    to: Path | str,
    *,
    yes: bool,
    confirm: Callable[[str], bool] | None,
) -> Publication:
    """The copy's label and card state `spent`. The release itself stays as it is.

    The `verdict` is not private. It is only shown to the owner, with the question.
    """
    assert verified.label is not None and verified.model is not None
    release, label = verified.release, with_total(verified.label, spent)
    target = _target(to, label)
    rewritten = {
        CARD: render_card(label, verified.model.layout, verified.model.times, verified.answers).encode()
    }
    if target.dataset_id is not None:
        # Minari finds a data set by the id in its metadata.
        metadata = (release / METADATA).read_bytes()
        _refuse_changed(release / METADATA, _digest(metadata), label.files[METADATA])
        rewritten[METADATA] = json.dumps(json.loads(metadata) | {"dataset_id": target.dataset_id}).encode()
    hashes = label.files | {name: _digest(content) for name, content in rewritten.items()}
    rewritten[LABEL] = json_bytes(label.model_dump(mode="json") | {"files": hashes})

    copied = sorted(hashes.keys() - rewritten.keys())
    sizes = {name: (release / name).stat().st_size for name in copied}
    sizes |= {name: len(content) for name, content in rewritten.items()}
    question = _describe(label, spent, verdict, sizes, target)
    if yes:
        say(question)
    elif confirm is None:
        say(question)
        raise InputError(
            "Nothing was sent: publishing needs confirmation. Pass --yes, or yes=True in Python."
        )
    elif confirm(question) is not True:
        raise InputError("Nothing was sent: publishing was not confirmed.")

    try:
        with target.receive() as folder:
            for name in sizes:
                (folder / name).parent.mkdir(exist_ok=True)
            for name, content in rewritten.items():
                (folder / name).write_bytes(content)
            for name in copied:
                shutil.copyfile(release / name, folder / name)
                # The question may have been open for a long time.
                _refuse_changed(release / name, sha256(folder / name), hashes[name])
    except OSError as error:
        raise PrivorlError(f"Could not publish to {to}: {error}. Fix that and publish again.") from None
    files, size = tuple(sorted(sizes)), sum(sizes.values())
    return Publication(str(to), target.location, target.dataset_id, files, size, _digest(rewritten[LABEL]))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _refuse_changed(path: Path, found: str, expected: str) -> None:
    if found != expected:
        raise PrivorlError(f"{path} changed after it was verified. Nothing was sent.")


def _target(to: Path | str, label: Label) -> Target:
    text = to if isinstance(to, str) else ""
    if text.startswith("hf://"):
        from privorl.release.hub import Hub

        return Hub(text, label)
    if text.startswith("minari:"):
        return _minari_store(text.removeprefix("minari:"), label)
    # One letter before a colon is a Windows drive.
    if to == "" or re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/|hf:", text):
        raise InputError("--to is not a place that privorl knows. Give FOLDER, minari:ID or hf://OWNER/NAME.")
    return Folder(expanded(to))


def _minari_store(dataset_id: str, label: Label) -> Folder:
    if label.level == "transition":
        raise InputError(
            "Minari stores episodes, and this release holds separate transitions. Publish it to a folder or "
            "to hf://OWNER/NAME, or synthesize with --level trajectory."
        )
    check_id(dataset_id)
    # Minari takes any folder that has a data/ in it for a data set, and then fails to list the whole store.
    for parent in Path(dataset_id).parents[:-1]:
        if parent.name == "data" or (local_store() / parent / "data").exists():
            raise InputError(f'Minari cannot use "{parent}" as a namespace. Choose another one.')
    return Folder(local_store() / dataset_id, dataset_id)


def _describe(label: Label, spent: Spent, verdict: list[str], sizes: dict[str, int], target: Target) -> str:
    lines = [summary(spent, label.sites)]
    lines += [f"This run's release verifies, at {label.terms} for one {NOUNS[label.unit]}."]
    if label.where is not None:
        lines.append(f"It is a subgroup, and its label and card show the rule: {printable(label.where)}")
    for warning in label.warnings:
        words = printable(warning)
        lines.append(f"Warning on the guarantee: {words}" if on_guarantee(warning) else quality_note(words))
    lines += map(printable, [*poor_matches(label.match), *verdict])
    lines += [f"These files will go to {target.location}:"]
    lines += [f"  {name:<24}{tqdm.format_sizeof(size, 'B'):>10}" for name, size in sorted(sizes.items())]
    return "\n".join(filter(None, [*lines, target.remark]))
