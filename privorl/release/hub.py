"""The Hugging Face Hub as a place to publish, in the layout that Minari downloads from.

The client finds the token itself (HF_TOKEN, or `hf auth login`), and nothing here stores it.
"""

import contextlib
import json
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, get_token

from privorl.errors import InputError, PrivorlError
from privorl.release.hub_metadata import front_matter
from privorl.release.label import CARD, LABEL, Label
from privorl.runtime.progress import say
from privorl.text import printable

INDEX = "namespace_metadata.json"
DEFAULT_FOLDER = "synthetic-v0"
# Seconds between attempts, unless the Hub asks for longer. Its rate limits reset within five minutes.
WAITS, LONGEST_WAIT = (2, 4, 8, 16), 301
LONGEST_REASON = 500
_PREFACE = "This is the card of the release in `"
# What both the Hub and Minari accept. The repository's name is Minari's namespace.
_NAME = r"[A-Za-z0-9](?:\w|-(?!-)){0,94}[A-Za-z0-9]"
_ADDRESS = re.compile(rf"hf://({_NAME})/({_NAME})(?:/([A-Za-z0-9][\w-]*-v\d+))?/?", re.ASCII)


class Hub:
    def __init__(self, address: str, label: Label) -> None:
        match = _ADDRESS.fullmatch(address)
        if not match:
            raise InputError(
                "--to is not a Hub address. Write hf://OWNER/NAME or hf://OWNER/NAME/DATASET-v0, with two or "
                "more letters, digits, - or _ in each name."
            )
        if not get_token():
            raise InputError("There is no Hugging Face token. Run `hf auth login`, or set HF_TOKEN.")
        self.owner, name, self.folder = match.groups(DEFAULT_FOLDER)
        self.repository = f"{self.owner}/{name}"
        self.stem, _, version = self.folder.rpartition("-v")
        self.version = int(version)
        self.api = HfApi()
        self.location = f"{self.api.endpoint}/datasets/{self.repository}"
        self.dataset_id = f"{name}/{self.folder}" if label.level == "trajectory" else None
        self.about = label.about
        self.remark = (
            f"They go in {self.folder}/, beside Minari's index. The card is the README if you wrote none.\n"
            "Anyone can download them, unless you have already made that repository as a private one."
        )

    @contextlib.contextmanager
    def receive(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="privorl-") as scratch:
            root = Path(scratch)
            (root / self.folder).mkdir()
            yield root / self.folder
            self._upload(root)

    def _front_page(self, card: bytes) -> bytes:
        lines = [f"{_PREFACE}{self.folder}/`.", "Any other version has a card of its own, in its folder."]
        if self.dataset_id:
            lines += [
                f"With `MINARI_REMOTE=hf://{self.owner}` set, "
                f'`minari.load_dataset("{self.dataset_id}", download=True)` fetches it.'
            ]
        return "\n".join([*lines, "", ""]).encode() + card

    def _readme(self, card: bytes, there: set[str], fetch: Callable[[str], bytes]) -> bytes:
        """An earlier version's card gives way, as its total is out of date. The owner's own words stay."""
        if CARD not in there:
            return f"{front_matter(self.about)}\n".encode() + self._front_page(card)
        if self.about.license:
            say("The repository's README keeps its metadata, so check the licence there.")
        readme = fetch(CARD)
        head, _, page = readme.partition(_PREFACE.encode())
        shown = page.partition(b"`")[0].decode(errors="replace") + CARD
        if page and shown in there and page.partition(b"\n\n")[2] == fetch(shown):
            return head + self._front_page(card)
        say("The repository keeps its README, so check any total of runs that it states.")
        return readme

    def _upload(self, root: Path) -> None:
        """The client retries its file transfers, but not the commit or the calls that lead up to it."""
        for wait in (*WAITS, None):
            try:
                return self._commit(root)
            except PrivorlError:
                raise
            except Exception as error:  # the client's own errors, and those of whichever transport it uses
                response = _response(error)
                status = getattr(response, "status_code", None)
                cause = f"HTTP {status}" if status else printable(type(error).__name__)
            # 412 says that the repository changed since it was looked at.
            if status and status < 500 and status not in (408, 412, 429):
                raise self._refusal(status, _reason(response))
            if wait is None or (wait := max(wait, _asked_wait(response))) > LONGEST_WAIT:
                raise PrivorlError(
                    f"The upload to {self.location} failed ({cause}). The files arrive together or not at "
                    "all, so run the same command again."
                )
            say(f"The upload failed ({cause}). Trying again in {wait} s.")
            time.sleep(wait)

    def _commit(self, root: Path) -> None:
        self.api.create_repo(self.repository, repo_type="dataset", exist_ok=True)
        state = self.api.dataset_info(self.repository)
        if state.siblings is None:
            raise PrivorlError(f"The Hub did not list the files of {self.location}. Publish again later.")
        there = {file.rfilename for file in state.siblings}
        paths = sorted(path for path in (root / self.folder).rglob("*") if path.is_file())
        files: dict[str, Path | bytes] = {path.relative_to(root).as_posix(): path for path in paths}

        def fetch(name: str) -> bytes:
            where: dict[str, Any] = {"repo_type": "dataset", "revision": state.sha, "cache_dir": root / "hub"}
            return Path(self.api.hf_hub_download(self.repository, name, **where)).read_bytes()

        if taken := {name for name in there if name.partition("/")[0] == self.folder}:
            # A commit can land though its reply is lost. The label holds the hash of every other file.
            label = f"{self.folder}/{LABEL}"
            if taken == files.keys() and fetch(label) == (root / label).read_bytes():
                return say(f"{self.location} has this release.")
            raise InputError(
                f"{self.location} already has files in {self.folder}/, and privorl never overwrites. "
                f"Name the next version, as in hf://{self.repository}/{self._next_version(there)}."
            )
        self._refuse_strangers(there)
        files[CARD] = self._readme((root / self.folder / CARD).read_bytes(), there, fetch)
        files[INDEX] = self._index(fetch(INDEX) if INDEX in there else b"{}")
        # One commit on top of the state just seen: all the files arrive or none do.
        self.api.create_commit(
            self.repository,
            [CommitOperationAdd(name, content) for name, content in files.items()],
            commit_message="Publish a differentially private release",
            repo_type="dataset",
            parent_commit=state.sha,
        )

    def _versions(self, there: set[str]) -> list[int]:
        pattern = re.compile(rf"{re.escape(self.stem)}-v(\d+)/{re.escape(LABEL)}")
        return [int(match[1]) for name in there if (match := pattern.fullmatch(name))]

    def _next_version(self, there: set[str]) -> str:
        return f"{self.stem}-v{max([self.version, *self._versions(there)]) + 1}"

    def _refuse_strangers(self, there: set[str]) -> None:
        if there - {".gitattributes", CARD} and not self._versions(there):
            raise InputError(
                f"{self.location} already has files, and no other version of {self.stem}. Use a new name."
            )
        if ".gitignore" in there:
            raise InputError(f"{self.location} has a .gitignore, which can drop files unseen. Remove it.")

    def _index(self, earlier: bytes) -> bytes:
        try:
            index = json.loads(earlier)
            listed = [*index.get("datasets", []), *filter(None, [self.dataset_id])]
            return json.dumps(index | {"datasets": list(dict.fromkeys(listed))}).encode()
        except (ValueError, TypeError, AttributeError):
            raise InputError(f"{INDEX} in {self.location} is not Minari's index. Fix or remove it.") from None

    def _refusal(self, status: int, reason: str) -> InputError:
        cause = f"HTTP {status}: {reason}" if reason else f"HTTP {status}"
        login = "Run `hf auth login`, or set HF_TOKEN, with a token that may write there."
        if status == 401:
            return InputError(f"The Hub refused the token for {self.repository} ({cause}). {login}")
        if status == 403:
            return InputError(
                f"The Hub refused the upload to {self.repository} ({cause}). Either {self.owner} has reached "
                f"a storage limit, so free some space or raise it, or the token lacks the right. {login}"
            )
        return InputError(
            f"The Hub refused the upload to {self.repository} ({cause}). Nothing was published, and the same "
            "request would be refused again. Change what the Hub objects to, or publish to a folder."
        )


def _response(error: BaseException) -> Any:
    while not hasattr(error, "response") and error.__cause__:
        error = error.__cause__
    return getattr(error, "response", None)


def _reason(response: Any) -> str:
    """The server's own words, without a token or a signed address that they may repeat."""
    try:
        body = response.json()
        errors = [error["message"] for error in body.get("errors", [])]
        text = "; ".join(errors) or body.get("error") or body.get("message") or ""
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError):  # not the Hub's JSON, or not read
        text = ""
    text = str(text or response.headers.get("X-Error-Message", ""))
    text = re.sub(r"(https?://[^\s?]*)\?\S+", r"\1", text.replace(get_token() or "\0", "[token]"))
    return printable(" ".join(text.split())[:LONGEST_REASON])


def _asked_wait(response: Any) -> int:
    """From Retry-After, or from the RateLimit header that the Hub sends in its place."""
    headers = getattr(response, "headers", {})
    asked = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
    asked = asked or re.search(r"\br *= *0 *; *t *= *(\d+)", headers.get("RateLimit", ""))
    return int(asked[1]) + 1 if asked else 0
