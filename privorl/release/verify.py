"""Checks a release against its own label."""

import hashlib
import itertools
import math
import os
import stat
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from privorl.errors import InputError, PrivorlError
from privorl.release import claims, contents, spent, wording
from privorl.release.analyses import Answers, SyntheticFits, check_answers, read_answers
from privorl.release.card import render_card
from privorl.release.label import (
    ANALYSES,
    CARD,
    CONTINUATION,
    LABEL,
    MODEL,
    TABLE,
    TRANSITIONS,
    WEIGHTS,
    Label,
    NewerFormatError,
    label_bytes,
    parse_label,
)
from privorl.release.model import ModelFacts, open_model
from privorl.runtime.files import expanded, sha256
from privorl.runtime.notebook import Shown
from privorl.text import printable


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str


@dataclass(frozen=True)
class Verification(Shown):
    release: Path
    checks: tuple[Check, ...]
    label: Label | None = field(default=None, repr=False)
    # The label lists every other file's hash, so this one stands for the whole release.
    label_sha256: str | None = None
    recomputed_epsilon: float | None = None
    model: ModelFacts | None = field(default=None, repr=False)
    answers: Answers | None = field(default=None, repr=False)

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    @property
    def problems(self) -> list[str]:
        return [f"{check.name}: {check.detail}" for check in self.checks if not check.ok]

    def summary(self) -> str:
        lines = [f"{'ok' if c.ok else 'FAILED':<7}{c.name}: {c.detail}" for c in self.checks]
        if not self.ok or self.label is None:
            return "\n".join([*lines, "This release does not verify. Do not rely on its label."])
        verdict = f"Verified: {self.label.terms} for one {wording.NOUNS[self.label.unit]}."
        if self.label.sites > 1:
            verdict += f" It was made by {self.label.sites} sites, and a person at two of them counts twice."
        if self.label.spent:
            lines.append(spent.summary(self.label.spent, self.label.sites))
        return "\n".join([*lines, verdict, f"SHA-256 of {LABEL}: {self.label_sha256}"])

    def to_dict(self) -> dict[str, Any]:
        stated = ("private", "unit", "level", "epsilon", "delta", "run_id", "sites")
        return {
            "ok": self.ok,
            "release": str(self.release),
            **{name: getattr(self.label, name, None) for name in stated},
            "spent": self.label.spent.model_dump(mode="json") if self.label and self.label.spent else None,
            "recomputed_epsilon": self.recomputed_epsilon,
            "label_sha256": self.label_sha256,
            "checks": [asdict(check) for check in self.checks],
            "problems": self.problems,
        }


def find_release(path: Path | str) -> Path:
    path = expanded(path)
    if not os.path.lexists(path / LABEL) and (path / "release").is_dir():
        return path / "release"
    # A release that has lost its label is damaged, which is a failed check and not a wrong path.
    if any(os.path.lexists(path / name) for name in (LABEL, WEIGHTS)):
        return path
    if os.path.lexists(path / CONTINUATION):
        raise InputError(
            f"{path} is not a release: `sample --given` made it from real episodes, so it is not private for "
            "the people in them. Use the run that it was drawn from."
        )
    raise InputError(f"{path} holds no release. Give the folder of a finished run, or the one with {LABEL}.")


def verify(path: Path | str) -> Verification:
    """Needs only the release. Damage gives a result that is not `ok`; a path with no release raises."""
    release = find_release(path)
    try:
        if (release / LABEL).is_symlink() or not (release / LABEL).is_file():
            raise InputError(f"{LABEL} is missing, or is a link")
        text = label_bytes(release / LABEL)
        label = parse_label(text, release / LABEL)
    except NewerFormatError:
        raise
    except (InputError, OSError) as error:
        return Verification(release, (Check("label", False, printable(error)),))

    erratum = ", which counts an observation as 2 units where it is 4"
    understated = label.format == 1 and label.unit == "transition" and label.private
    checks = [Check("label", True, f"format {label.format}{erratum if understated else ''}")]
    epsilon = math.inf
    model: ModelFacts | None = None
    answers: Answers | None = None

    def run(name: str, check: Callable[[], str]) -> bool:
        try:
            checks.append(Check(name, True, check()))
        except Exception as error:  # the readers of damaged files raise all kinds
            checks.append(Check(name, False, printable(error) or type(error).__name__))
        return checks[-1].ok

    def check_epsilon() -> str:
        nonlocal epsilon
        epsilon = claims.recompute(label)
        claims.at_least("ε", label.epsilon, epsilon)
        return f"the mechanisms give ε = {epsilon:.6g} at δ = {label.delta:g}"

    def check_model() -> str:
        nonlocal model, answers
        model = open_model(release)
        if (ANALYSES in label.files) != bool(model.estimates):
            raise ValueError(f"{ANALYSES} belongs in a release if {MODEL} has estimates, and only then")
        answers = read_answers(release) if model.estimates else None
        return claims.check_model(label, model)

    # Without privacy there is no guarantee, but what the label says of itself can still be checked.
    if run("guarantee", check_epsilon) or not label.private:
        run("claims", lambda: claims.check_claims(label))
    # Nothing is opened until it is known to be a plain file inside the release.
    if run("files", lambda: _check_files(release, label)):
        run("model", check_model)
    if model is not None:
        layout, times, estimates = model.layout, model.times, model.estimates
        run("card", lambda: _check_card(release, render_card(label, layout, times, answers)))
        fits = SyntheticFits(layout)
        opened = run("data", lambda: contents.open_data(release, label, layout, fits))
        if opened and (stated := answers):
            run("analyses", lambda: check_answers(stated, fits.answers(estimates)))
        if opened and (schema := layout.table) and schema.declares:
            from privorl.release import table

            run("rules", lambda: table.check_declared(release, schema))
    digest = hashlib.sha256(text).hexdigest()
    recomputed = epsilon if math.isfinite(epsilon) else None
    return Verification(release, tuple(checks), label, digest, recomputed, model, answers)


def require_verified(path: Path | str) -> None:
    """For whatever builds on a release. One made with --eps inf passes if it lacks only the guarantee."""
    result = verify(path)
    excused = "guarantee" if result.label is not None and not result.label.private else None
    if problems := [f"{c.name}: {c.detail}" for c in result.checks if not c.ok and c.name != excused]:
        raise PrivorlError(f"{result.release} does not verify, so get a fresh copy. {'; '.join(problems)}")


def _check_files(release: Path, label: Label) -> str:
    data = {TRANSITIONS} if label.level == "transition" else {contents.METADATA, contents.EPISODES}
    needed = {CARD, WEIGHTS, MODEL, *data}
    problems = [f"{name} is not in the label" for name in sorted(needed - label.files.keys())]
    # Only the format's own names are allowed, which also rules out any path that leaves the release.
    problems += [
        f"{name} has no place in a release"
        for name in sorted(label.files.keys() - needed - {TABLE, ANALYSES})
    ]
    listed = label.files.keys() & {*needed, TABLE, ANALYSES}
    folders = {Path(name).parent.as_posix() for name in listed}

    found, pending = set(), [release]
    while pending:
        for path in sorted(pending.pop().iterdir()):
            name, mode = path.relative_to(release).as_posix(), path.lstat().st_mode
            found.add(name)
            if stat.S_ISLNK(mode):
                problems.append(f"{name} is a link")
            elif stat.S_ISDIR(mode) and name in folders:
                pending.append(path)
            elif name not in listed | {LABEL}:
                problems.append(f"{name} is not a file that the label covers")
            elif not stat.S_ISREG(mode):
                problems.append(f"{name} is not a plain file")
            elif name != LABEL and sha256(path) != label.files[name]:
                problems.append(f"{name} does not match its hash")
    problems += [f"{name} is missing" for name in sorted(listed - found)]
    if problems:
        raise ValueError("; ".join(problems[:10]) + ("; and more" if len(problems) > 10 else ""))
    return f"{len(listed)} files match their hashes, and there are no others"


def _check_card(release: Path, expected: str) -> str:
    with (release / CARD).open(encoding="utf-8") as file:
        found = file.read(len(expected) + 1)
    if found != expected:
        pairs = itertools.zip_longest(found.split("\n"), expected.split("\n"))
        line = next(number for number, (ours, theirs) in enumerate(pairs, 1) if ours != theirs)
        raise ValueError(f"{CARD}, line {line}, is not what the label and the model give")
    return "is what the label and the model give, letter for letter"
