"""Sends a verified release to a folder, to Minari's local store or to the Hugging Face Hub."""

import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

from privorl.errors import InputError, PrivorlError
from privorl.release.contents import METADATA
from privorl.release.label import LABEL, Label, write_json
from privorl.release.markup import printable
from privorl.release.verify import verify
from privorl.release.wording import NOUNS
from privorl.release.write import refuse_inside_release
from privorl.runtime.files import expanded, new_folder, refuse_existing, sha256
from privorl.runtime.notices import headed
from privorl.runtime.progress import say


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
            if namespace := (self.dataset_id or "").rpartition("/")[0]:
                from minari.namespace import create_namespace, list_local_namespaces

                if namespace not in list_local_namespaces():
                    create_namespace(namespace)


def publish(
    run: Path | str, to: Path | str, *, yes: bool = False, confirm: Callable[[str], bool] | None = None
) -> Publication:
    """Nothing is sent unless `yes` is set, or `confirm` returns True when shown what will leave."""
    result = verify(run)
    label, release = result.label, result.release
    if label is not None and not label.private:
        raise InputError(f"{run} was made without privacy, so it cannot be published. Use a finite --eps.")
    if label is None or not result.ok:
        raise PrivorlError(f"{release} does not verify, so nothing was sent. {'. '.join(result.problems)}.")

    target = _target(to, label)
    hashes = {LABEL: result.label_sha256, **label.files}
    sizes = {name: (release / name).stat().st_size for name in sorted(hashes)}
    question = _describe(label, sizes, target)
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
            for name, expected in hashes.items():
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(release / name, folder / name)
                # The question may have been open for a long time.
                if sha256(folder / name) != expected:
                    raise PrivorlError(f"{release / name} changed after it was verified. Nothing was sent.")
            if target.dataset_id is not None:
                _rename_dataset(folder, target.dataset_id)
            digest = sha256(folder / LABEL)
    except OSError as error:
        raise PrivorlError(f"Could not publish to {to}: {error}. Fix that and publish again.") from None
    return Publication(str(to), target.location, target.dataset_id, tuple(sizes), sum(sizes.values()), digest)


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
    from minari.dataset.minari_dataset import parse_dataset_id

    from privorl.formats.minari import local_store

    if label.level == "transition":
        raise InputError(
            "Minari stores episodes, and this release holds separate transitions. Publish it to a folder or "
            "to hf://OWNER/NAME, or synthesize with --level trajectory."
        )
    try:
        parse_dataset_id(dataset_id)
        well_formed = "//" not in dataset_id
    except (ValueError, TypeError):  # the latter when the version is missing
        well_formed = False
    if not well_formed:
        raise InputError(
            f'"{printable(dataset_id)}" is not a Minari id. Write it like clinic/sepsis-v0, with no dots.'
        )
    # Minari takes any folder that has a data/ in it for a data set, and then fails to list the whole store.
    for parent in Path(dataset_id).parents[:-1]:
        if parent.name == "data" or (local_store() / parent / "data").exists():
            raise InputError(f'Minari cannot use "{parent}" as a namespace. Choose another one.')
    return Folder(local_store() / dataset_id, dataset_id)


def _describe(label: Label, sizes: dict[str, int], target: Target) -> str:
    from rich.filesize import decimal

    lines = [f"The release verifies, at {label.terms} for one {NOUNS[label.unit]}."]
    if label.where is not None:
        lines.append(f"It is a subgroup, and its label and card show the rule: {printable(label.where)}")
    lines += [headed(printable(warning)) for warning in label.warnings]
    lines += [f"These files will go to {target.location}:"]
    lines += [f"  {name:<24}{decimal(size):>10}" for name, size in sizes.items()]
    return "\n".join(filter(None, [*lines, target.remark]))


def _rename_dataset(folder: Path, dataset_id: str) -> None:
    """Minari finds a data set by the id in its metadata, so the copy's label needs a new hash."""
    metadata = json.loads((folder / METADATA).read_bytes())
    (folder / METADATA).write_text(json.dumps(metadata | {"dataset_id": dataset_id}), encoding="utf-8")
    label = json.loads((folder / LABEL).read_bytes())
    label["files"][METADATA] = sha256(folder / METADATA)
    write_json(folder / LABEL, label)
