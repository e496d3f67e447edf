"""The two sides of a comparison: a revision with its settings, or another synthesizer."""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from privorl.errors import InputError
from privorl.runtime.files import new_folder
from scoring import ROOT
from scoring.methods import METHODS
from scoring.resampling import PREFIX, WITHOUT

DEFAULT = "default"
# The code that makes a release, as opposed to the code that measures one.
SYNTHESIS_CODE = ("privorl", "scripts/baselines")
_SETTING = re.compile(r"[\w.-]+=[\w.+-]+")
_NUMBER_OR_BOOLEAN = re.compile(r"[+-]?\d[\d._e+-]*|true|false")


@dataclass(frozen=True)
class Side:
    # A git commit, or the git tree of uncommitted work.
    revision: str
    # "default", settings such as "critic=0,steps=300", "without=hazards", or one of METHODS.
    variant: str = DEFAULT

    @property
    def without(self) -> str | None:
        """The part that this side leaves out when it samples the default's models again."""
        return self.variant.removeprefix(PREFIX) if self.variant.startswith(PREFIX) else None

    def __str__(self) -> str:
        if self.variant in METHODS:
            return self.variant
        return self.revision if self.variant == DEFAULT else f"{self.revision},{self.variant}"

    def settings_toml(self) -> str:
        lines = []
        for setting in self.variant.split(","):
            name, value = setting.split("=")
            literal = value if _NUMBER_OR_BOOLEAN.fullmatch(value) else f'"{value}"'
            lines.append(f"{name} = {literal}\n")
        return "".join(lines)

    def export(self, work: Path) -> Path:
        """A folder with this revision's package, which later edits cannot change."""
        target = work / "code" / self.revision
        if not target.exists():
            with new_folder(target) as folder:
                archive = _git("archive", self.revision, "privorl")
                subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        return target


# The real data is measured and scored as a release is, and stored under this name.
REAL = Side("real")


def parse_side(text: str) -> Side:
    if text in METHODS:
        return Side(working_revision(), text)
    revision, *settings = text.split(",")
    for setting in settings:
        if not _SETTING.fullmatch(setting):
            raise InputError(f'"{setting}" in "{text}" is no setting. Write NAME=VALUE, as in HEAD,critic=0.')
        if setting.startswith(PREFIX) and (len(settings) > 1 or setting.removeprefix(PREFIX) not in WITHOUT):
            raise InputError(f'In "{text}", {PREFIX} stands alone, with one of {", ".join(WITHOUT)}.')
    resolved = working_revision() if revision == "." else _resolve(revision)
    return Side(resolved, ",".join(sorted(settings)) or DEFAULT)


def working_revision() -> str:
    """HEAD, or where the code differs from it, the id that git gives to its present content."""
    if not _git("status", "--porcelain", *SYNTHESIS_CODE):
        return _resolve("HEAD")
    with tempfile.TemporaryDirectory() as folder:
        # With an index of its own, so that nothing is staged for the user.
        index = str(Path(folder, "index"))
        _git("add", *SYNTHESIS_CODE, GIT_INDEX_FILE=index)
        return _resolve(_git("write-tree", GIT_INDEX_FILE=index).decode().strip())


def _resolve(revision: str) -> str:
    try:
        found = _git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{}}").decode()[:7]
        _git("cat-file", "-e", f"{found}:privorl")
    except subprocess.CalledProcessError:
        raise InputError(
            f'"{revision}" is no revision of privorl in {ROOT}. Give a git revision, "." for the working '
            f"tree, or one of {', '.join(METHODS)}."
        ) from None
    return found


def _git(*arguments: str, **environment: str) -> bytes:
    command = ["git", *arguments]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, check=True
    ).stdout
