"""Checks a release against its own label."""

import functools
import hashlib
import math
import os
import re
import stat
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from privorl.errors import InputError
from privorl.privacy.plan import Gaussian, total_epsilon
from privorl.release import contents, guarantee, wording
from privorl.release.card import printable
from privorl.release.label import (
    CARD,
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
from privorl.runtime.files import sha256

# The accountant's grid grows with these, and a label may come from anywhere.
MOST_MECHANISMS, MOST_STEPS, MOST_ORDERS = 64, 10**7, 64
# Room for another machine's floating point.
TOLERANCE = 1e-4
_total_epsilon = functools.lru_cache(maxsize=16)(total_epsilon)


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str


@dataclass(frozen=True)
class Verification:
    release: Path
    checks: tuple[Check, ...]
    label: Label | None = field(default=None, repr=False)
    # The label lists every other file's hash, so this one stands for the whole release.
    label_sha256: str | None = None
    recomputed_epsilon: float | None = None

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
        return "\n".join([*lines, verdict, f"SHA-256 of {LABEL}: {self.label_sha256}"])

    def to_dict(self) -> dict[str, Any]:
        stated = ("private", "unit", "level", "epsilon", "delta", "run_id")
        return {
            "ok": self.ok,
            "release": str(self.release),
            **{name: getattr(self.label, name, None) for name in stated},
            "recomputed_epsilon": self.recomputed_epsilon,
            "label_sha256": self.label_sha256,
            "checks": [asdict(check) for check in self.checks],
            "problems": self.problems,
        }


def find_release(path: Path | str) -> Path:
    path = Path(path)
    if not os.path.lexists(path / LABEL) and (path / "release").is_dir():
        return path / "release"
    # A release that has lost its label is damaged, which is a failed check and not a wrong path.
    if any(os.path.lexists(path / name) for name in (LABEL, WEIGHTS)):
        return path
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

    checks = [Check("label", True, f"format {label.format}")]
    epsilon = math.inf

    def run(name: str, check: Callable[[], str]) -> bool:
        try:
            checks.append(Check(name, True, check()))
        except Exception as error:  # the readers of damaged files raise all kinds
            checks.append(Check(name, False, printable(error) or type(error).__name__))
        return checks[-1].ok

    def check_epsilon() -> str:
        nonlocal epsilon
        epsilon = _recompute(label)
        _at_least("ε", label.epsilon, epsilon)
        return f"the mechanisms give ε = {epsilon:.6g} at δ = {label.delta:g}"

    if run("guarantee", check_epsilon):
        run("claims", lambda: _check_claims(label))
    # Nothing is opened until it is known to be a plain file inside the release.
    if run("files", lambda: _check_files(release, label)):
        run("card", lambda: _check_card(release, label))
        run("data", lambda: contents.open_data(release, label))
        run("model", lambda: contents.open_model(release))
    digest = hashlib.sha256(text).hexdigest()
    return Verification(release, tuple(checks), label, digest, epsilon if math.isfinite(epsilon) else None)


def _at_least(what: str, stated: float | None, computed: float | None) -> None:
    if computed is None or stated is None or not stated >= computed * (1 - TOLERANCE):
        raise ValueError(f"the label gives {stated} for {what}, but its mechanisms give {computed}")


def _recompute(label: Label) -> float:
    if not label.private or label.epsilon is None:
        raise ValueError("the run was not private, so there is no guarantee")
    gaussians = [m for m in label.mechanisms if isinstance(m, Gaussian)]
    if not any(m.name == "model" for m in gaussians):
        raise ValueError('the label has no Gaussian "model" mechanism, so nothing accounts for the training')
    if len(label.mechanisms) > MOST_MECHANISMS or sum(m.steps for m in gaussians) > MOST_STEPS:
        raise ValueError(f"more than {MOST_MECHANISMS} mechanisms or {MOST_STEPS:,} steps cannot be checked")
    return _total_epsilon(label.mechanisms, label.delta)


def _check_claims(label: Label) -> str:
    """Everything that the label derives from its mechanisms."""
    plan, attack, renyi = label.plan, label.attack, label.renyi
    if attack is None or renyi is None or not label.scales:
        raise ValueError("the attacker's rate, the scales or the Rényi curve is missing")
    orders_fit = len(renyi.orders) <= MOST_ORDERS and all(2 <= order <= 1024 for order in renyi.orders)
    if not orders_fit:
        raise ValueError("the Rényi orders are out of range")

    curve, rate = guarantee.attack_curve(plan), attack.false_positive_rate
    _at_least("the attacker's rate", attack.true_positive_rate, curve(rate))
    expected = guarantee.groups(label.unit, label.steps_per_episode)
    if [scale.units for scale in label.scales] != [units for _, units in expected]:
        raise ValueError(f"the scales are not those of the unit {label.unit}")
    for stated in label.scales:
        computed = guarantee.group(plan, curve, stated.what, stated.units, rate)
        for name in ("epsilon", "delta", "true_positive_rate"):
            if getattr(stated, name) is not None:
                _at_least(f"the {name} of {stated.what}", getattr(stated, name), getattr(computed, name))
        if computed.vacuous and not stated.vacuous:
            raise ValueError(f"the bound for {stated.what} is vacuous, and the label does not say so")
    exact = guarantee.renyi(plan, renyi.orders)
    _at_least("the Rényi curve's δ", renyi.delta, exact.delta)
    for order, ours, theirs in zip(renyi.orders, exact.divergences, renyi.divergences, strict=True):
        _at_least(f"the Rényi divergence of order {order}", theirs, ours)
    return "the attacker's rate, the scales and the Rényi curve follow from the mechanisms"


def _check_files(release: Path, label: Label) -> str:
    data = {TRANSITIONS} if label.level == "transition" else {contents.METADATA, contents.EPISODES}
    needed = {CARD, WEIGHTS, MODEL, *data}
    problems = [f"{name} is not in the label" for name in sorted(needed - label.files.keys())]
    # Only the format's own names are allowed, which also rules out any path that leaves the release.
    problems += [
        f"{name} has no place in a release" for name in sorted(label.files.keys() - needed - {TABLE})
    ]
    listed = label.files.keys() & {*needed, TABLE}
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


def _check_card(release: Path, label: Label) -> str:
    if not label.private:
        return "not checked, as the run was not private"
    bold = re.findall(r"\*\*(.+?)\*\*", (release / CARD).read_text(encoding="utf-8"))
    if bold[:2] != [label.terms, f"one {wording.NOUNS[label.unit]}"]:
        raise ValueError(f"{CARD} does not open with the label's ε, δ and unit")
    return "opens with the label's ε, δ and unit"
