"""What privorl adds to the array files that it writes, so that they load exactly as they were."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from privorl.data.episodes import Episodes
from privorl.data.layout import FOR_EVALUATION, Layout
from privorl.errors import InputError

# The record's name among a file's attributes, or in Minari's metadata.
KEY = "privorl"
FORMAT = 1
SCORE_KEYS = ("ref_min_score", "ref_max_score")


class Record(BaseModel, frozen=True, extra="forbid"):
    """A release has the format and the layout. The rest is only for copies of real data."""

    format: int = FORMAT
    layout: Layout
    # One entry for each episode.
    has_final: list[bool] | None = None
    people: list[int] | None = None
    ambiguous: bool | None = None

    def to_json(self) -> str:
        empty: dict[str, Any] = {name: True for name, value in self if value is None}
        return self.model_dump_json(exclude=empty | {"layout": FOR_EVALUATION})

    def apply(
        self, episodes: Episodes, place: str, total: int, indices: np.ndarray | None = None
    ) -> Episodes:
        """Gives back what the arrays cannot say, for the episodes read out of the file's `total`."""
        if any(entries is not None and len(entries) != total for entries in (self.has_final, self.people)):
            raise InputError(
                f"{place}: episodes were added or removed since privorl wrote it. Convert it again."
            )
        chosen = slice(None) if indices is None else indices
        if self.has_final is not None:
            episodes = replace(episodes, has_final=np.array(self.has_final)[chosen])
        if self.people is not None:
            people = np.unique(np.array(self.people)[chosen], return_inverse=True)[1]
            if (np.diff(people) < 0).any():
                raise InputError(
                    f"{place}: a person's episodes do not lie together. Sort the episode indices."
                )
            episodes = replace(episodes, people=people)
        if self.ambiguous:
            episodes = replace(
                episodes,
                ambiguity=f"{place} was converted from data whose episode ends were ambiguous. "
                "Use the original file with --ends.",
            )
        return episodes


def read_record(text: str | bytes | None, place: str) -> Record | None:
    if text is None:
        return None
    stored = json.loads(text)
    if stored["format"] > FORMAT:
        raise InputError(
            f"{place} has format {stored['format']}, and this privorl reads up to {FORMAT}. Upgrade privorl."
        )
    try:
        return Record.model_validate(stored)
    except ValidationError as error:
        raise InputError(f'{place}: its "{KEY}" record is damaged. Copy or export it again.') from error


def read_scores(attribute: Callable[[str], Any]) -> tuple[float, float] | None:
    low, high = map(attribute, SCORE_KEYS)
    return None if low is None or high is None else (float(low), float(high))


def about(episodes: Episodes) -> dict[str, Any]:
    """The attributes or the metadata of a whole copy."""
    record = Record(
        layout=episodes.layout,
        has_final=None if episodes.has_final.all() else episodes.has_final.tolist(),
        people=None if episodes.people is None else episodes.people.tolist(),
        ambiguous=True if episodes.ambiguity else None,
    )
    scores = map(float, episodes.reference_scores or ())
    return {KEY: record.to_json(), **dict(zip(SCORE_KEYS, scores, strict=False))}


def environment(layout: Layout) -> dict[str, Any]:
    """What a file keeps beside the record."""
    return layout.model_dump(mode="json", include=FOR_EVALUATION)


def with_environment(layout: Layout, attribute: Callable[[str], Any], notes: list[str]) -> Layout:
    listed = attribute("requirements")
    listed = [listed] if isinstance(listed, str) else [] if listed is None else listed
    spec = parse_spec(attribute("eval_env_spec"), notes)
    return layout.model_copy(update={"eval_env_spec": spec, "requirements": tuple(map(str, listed))})


def parse_spec(text: str | None, notes: list[str]) -> str | None:
    """Parsed, so that a release that carries it will open, but never built."""
    if text is None:
        return None
    from gymnasium.envs.registration import EnvSpec

    try:
        spec = {
            k: v for k, v in json.loads(text).items() if k not in ("autoreset", "apply_api_compatibility")
        }
        return EnvSpec.from_json(json.dumps(spec)).to_json()
    except (ValueError, TypeError, KeyError, AttributeError):
        notes.append("The description of an environment cannot be parsed, and is left out.")
        return None
