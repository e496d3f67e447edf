"""A flat file's rows: in what order they go, and whose they are."""

import math

import numpy as np

from privorl.data.options import Options
from privorl.errors import InputError
from privorl.formats import unread
from privorl.formats.archives import Archive
from privorl.formats.assembly import Arrays, Raw
from privorl.formats.conventions import LEROBOT
from privorl.formats.flat import cutting, doubts
from privorl.formats.flat.ends import find_follows
from privorl.formats.flat.marks import read_ids, read_marks
from privorl.formats.flat.shapes import check_shapes, disagree
from privorl.formats.grouping import changes, group, refuse_repeats
from privorl.formats.keys import Keys
from privorl.formats.shifting import apply_keys

_FLAGS = {"terminals", "timeouts", "dones", "masks", "ends"}


class Rows:
    """Only the rows that are `kept` count. After every `stream` rows, another environment's begin."""

    def __init__(
        self,
        archive: Archive,
        keys: Keys,
        options: Options,
        kept: np.ndarray | None = None,
        stream: int | None = None,
    ) -> None:
        self.place = place = archive.place
        # In a file that privorl wrote, every flag is an end.
        self.keys, self.options, self.ours, roles = keys, options, keys.convention.fixed, keys.roles
        self.steps = steps = check_shapes(archive, keys)
        parts = {role: archive.parts(leaves) for role, leaves in keys.parts.items()}
        self.observations, self.actions = parts["observations"], parts["actions"]
        self.following = parts.get("next_observations")
        if self.following is not None and _sizes(self.following) != _sizes(self.observations):
            raise InputError(
                f'{place}: "{roles["next_observations"]}" and "{roles["observations"]}" must have one shape.'
            )
        self.extra = any(len(array) != steps for array in self.observations.values())
        self.notes: list[str] = []
        self.variants = {
            role: {label: archive.variants(leaf) for label, leaf in keys.parts[role].items()}
            for role in ("observations", "actions")
        }
        # These have a value for each row, and are reordered with the arrays above.
        self.marks, self.marker = read_marks(archive, roles, steps)
        if name := roles.get("rewards"):
            self.marks["rewards"] = archive.read(name).reshape(steps)
            self.variants["rewards"] = {"rewards": archive.variants(name)}
        self.person = read_ids(archive, roles["person"]) if "person" in roles else None
        if self.person is not None and len(self.person) == steps and not self.extra:
            self.marks["person"] = self.person
        self.unread = unread.look(archive, keys, steps, options)
        self.unread_rows = {
            n: self.unread.pop(n) for n in list(self.unread) if len(self.unread[n]) == steps > 1
        }
        if stream:
            self.marks["timeouts"][stream - 1 :: stream] = True
        kept = self.marks.pop("valid", True) & (np.ones(steps, bool) if kept is None else kept)
        if not kept.all():
            self._move(np.flatnonzero(kept), "some rows are padding")

    def cut(self) -> Raw:
        options, place = self.options, self.place
        unfilled = self._unfilled()
        follows = in_file = self._follows()
        moved = self._group()
        if moved is not None:
            follows, in_file = self._follows(), None if in_file is None else in_file[moved]
        cut = self._cut(follows)
        unread_ids = self._unread_ids(cut, follows, moved is not None)
        if self.person is not None:
            # However a person's rows are cut, they stay one unit.
            cut = cut._replace(doubt=None)
        if inside := np.count_nonzero(self.marks["terminals"] & ~cut.last):
            self.notes.append(f"{inside:,} terminal flag(s) lie inside episodes and are not kept.")
        finals = _take_finals(self.observations, np.flatnonzero(cut.last), self.steps, place)
        known = self._has_finals(cut, in_file) if self.following is not None else finals is not None
        if options.level == "transition" and self.following and self.person is None:
            cut = cutting.for_transitions(cut, self.marks)

        last = np.flatnonzero(cut.last)
        lengths, rewards = np.diff(last, prepend=-1), self.marks.get("rewards")
        terminated, has_final = cut.terminals[last], np.full(len(last), known)
        raw = Raw(place, self.observations, self.actions, rewards, lengths, terminated, has_final)
        raw.following, raw.finals, raw.variants = self.following, finals, self.variants
        raw.notes, raw.ambiguity, raw.unread_ids = self.notes, unfilled or cut.doubt, unread_ids
        raw.people, raw.in_order = self._people(cut.last, moved is not None), "person" in self.marks
        if self.keys.convention is LEROBOT:
            raw.ids = self.marks["ids"][last].tolist()
        told = ", by --finals" if options.finals and self.following else ""
        raw.used_options = {*["finals"] * bool(told), *["ends"] * bool(cut.rule and not self.ours)}
        words = "as privorl recorded them" if self.ours else ("stored" if known else "unknown") + told
        raw.reading = {"episodes": cut.words, "final observations": words}
        apply_keys(raw, self.keys, self.keys.unread, options)
        return raw

    def _arrays(self) -> list[Arrays]:
        return [self.observations, self.actions, self.following or {}, self.marks]

    def _move(self, rows: np.ndarray, cause: str) -> None:
        if self.extra or not len(rows):
            raise InputError(f"{self.place}: {cause}, so it needs steps with one observation each. Fix it.")
        self.steps = len(rows)
        for arrays in (*self._arrays(), self.unread_rows):
            arrays.update((name, array[rows]) for name, array in arrays.items())

    def _unread_ids(
        self, cut: cutting.Cut, follows: np.ndarray | None, moved: bool
    ) -> dict[str, frozenset[str]]:
        """The unread arrays that could name people: by row, by episode, or for the whole file."""
        few: float = 0 if cut.doubt or moved else unread.FEW_LEVELS
        if follows is not None and follows[~cut.last].all():
            few = math.inf
        found = {n: a for n, a in self.unread_rows.items() if unread.could_be_ids(a, cut.last, few)}
        sizes = (1, episodes := np.count_nonzero(cut.last), self.steps + episodes)
        found |= {name: array for name, array in self.unread.items() if len(array) in sizes or cut.doubt}
        return {name: unread.extremes(array) for name, array in found.items()}

    def _unfilled(self) -> str | None:
        """Replay buffers are saved at their full size, so rows of zeros at the end may be no steps."""
        options, arrays = self.options, (array for each in self._arrays() for array in each.values())
        if self.ours or options.ends or not doubts.is_unfilled(arrays, self.steps):
            return None
        doubt = (
            f"{self.place} ends in rows of zeros, as a buffer does that was not full. "
            "Save only the filled rows, or pass --ends flags if these are real steps."
        )
        # Such rows could be most of what a model learns, so a run refuses them at either level.
        if options.level:
            raise InputError(doubt)
        return doubt

    def _follows(self) -> np.ndarray | None:
        if self.following is None or self.ours:
            return None
        return find_follows(self.observations, self.following, self.steps)

    def _group(self) -> np.ndarray | None:
        ids = [self.marks[role] for role in ("person", "ids") if role in self.marks]
        time = self.marks.get("time")
        order = group(ids, time) if ids else None
        if order is not None:
            self._move(order, "episodes are interleaved")
        if time is not None:
            last = changes(*(self.marks[role] for role in ("person", "ids") if role in self.marks))
            refuse_repeats(self.marks["ids"], self.marks["time"], last, self.place, self.keys.roles["time"])
        return order

    def _cut(self, follows: np.ndarray | None) -> cutting.Cut:
        marks, options = self.marks, self.options
        if self.ours:
            cut = cutting.by_rule(marks, None, None, {}, "flags", Options("flags"), self.place)
            return cut._replace(words="as privorl recorded them")
        if self.marker and ("ends" not in marks or marks.keys() & {"ids", "starts"}):
            return cutting.by_marks(marks, self.marker, self.place)
        default = "flags" if _FLAGS & self.keys.roles.keys() else "single" if follows is None else "jumps"
        if not (marks["terminals"][-1] or marks["timeouts"][-1] or self.marker):
            self.notes.append("The last row has no end flag, so its episode counts as truncated.")
        return cutting.by_rule(marks, self.marker, follows, self.observations, default, options, self.place)

    def _has_finals(self, cut: cutting.Cut, follows: np.ndarray | None) -> bool:
        """Whether the next observation in an episode's last row is its own."""
        options = self.options
        if follows is None or options.finals:
            return self.ours or options.finals != "unknown"
        # If the ends are in doubt too, the owner is asked about those first.
        if doubts.is_shifted(follows, cut.last) and (not cut.doubt or options.level == "transition"):
            name = self.keys.roles["next_observations"]
            raise InputError(
                f'{self.place}: in "{name}", each episode ends where the next one starts. '
                "Pass --finals unknown if it was made by shifting the observations; --finals stored if "
                "the episodes really carry on from one another."
            )
        return True

    def _people(self, last: np.ndarray, moved: bool) -> np.ndarray | None:
        if self.person is None:
            return None
        if "person" in self.marks:
            return self.marks["person"][last]
        place, name, episodes = self.place, self.keys.roles["person"], np.count_nonzero(last)
        if len(self.person) == 1 or (len(self.person) == episodes and not moved):
            return np.resize(self.person, int(episodes))
        if len(self.person) != self.steps:
            raise InputError(
                f'{place}: "{name}" has {len(self.person):,} values for {self.steps:,} steps in {episodes:,} '
                "episodes. Save one for each step."
            )
        if (inside := np.flatnonzero(changes(self.person) & ~last)).size:
            raise InputError(f'{place}, row {inside[0] + 1}: "{name}" changes inside an episode. Fix it.')
        return self.person[last]


def _sizes(arrays: Arrays) -> dict[str, int]:
    return {name: array.size for name, array in arrays.items()}


def _take_finals(observations: Arrays, last: np.ndarray, steps: int, place: str) -> Arrays | None:
    """Moves each episode's extra observation, if the file has them, out of `observations`."""
    if all(len(array) == steps for array in observations.values()):
        return None
    rows, finals = last + np.arange(1, len(last) + 1), {}
    for name, array in observations.items():
        if len(array) != steps + len(last):
            raise disagree(place, name, len(array), steps)
        finals[name], observations[name] = array[rows], np.delete(array, rows, axis=0)
    return finals
