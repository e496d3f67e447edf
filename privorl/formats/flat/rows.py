"""A flat file's rows: in what order they go, and whose they are."""

import numpy as np

from privorl.data.options import Options
from privorl.errors import InputError
from privorl.formats.archives import Archive
from privorl.formats.assembly import Arrays, Raw, one_each
from privorl.formats.flat import cutting, doubts
from privorl.formats.flat.ends import find_follows
from privorl.formats.flat.marks import read_marks
from privorl.formats.flat.names import check_shapes, disagree
from privorl.formats.grouping import changes, check_ids, group, refuse_repeats

_FLAGS = {"terminals", "timeouts", "dones", "discounts", "ends"}


class Rows:
    """`ours` is for a file that privorl wrote, in which every flag is an end."""

    def __init__(self, archive: Archive, keys: dict[str, str], options: Options, ours: bool) -> None:
        self.place = place = archive.place
        self.keys, self.options, self.ours = keys, options, ours
        self.steps = steps = check_shapes(archive, keys)
        self.observations = archive.parts(keys["observations"], "observation")
        self.actions = archive.parts(keys["actions"], "action")
        self.following = archive.parts(keys["next"], "observation") if "next" in keys else None
        if self.following is not None and _sizes(self.following) != _sizes(self.observations):
            raise InputError(f'{place}: "{keys["next"]}" and "{keys["observations"]}" must have one shape.')
        self.extra = any(len(array) != steps for array in self.observations.values())
        self.notes: list[str] = []
        self.reading: dict[str, str] = {}
        self.variants = {
            role: {name: archive.variants(keys[role])}
            for role, name in (("observations", "observation"), ("actions", "action"), ("rewards", "rewards"))
            if role in keys and archive.leaves(keys[role]) == [keys[role]]
        }
        # These and the arrays above move together.
        self.marks, self.marker = read_marks(archive, keys, steps)
        if "rewards" in keys:
            self.marks["rewards"] = archive.read(keys["rewards"]).reshape(steps)
        else:
            self.marks["rewards"], self.reading["rewards"] = np.zeros(steps, np.float32), "none, so zero"
            self.notes.append("There are no rewards, so they are zero.")
        self.person = None
        if name := keys.get("person"):
            self.person = check_ids(one_each(archive.read(name, text=True), place, name), place, name)
            self.reading["people"] = f'named by "{name}"'
            if len(self.person) == steps and not self.extra:
                self.marks["person"] = self.person

    def cut(self) -> tuple[Raw, np.ndarray | None]:
        """The episodes, and each one's person."""
        options, place = self.options, self.place
        unfilled = self._unfilled()
        follows = in_file = self._follows()
        moved = self._group()
        if moved is not None:
            follows, in_file = self._follows(), None if in_file is None else in_file[moved]
        cut = self._cut(follows)
        if self.person is not None:
            # However a person's rows are cut, they stay one unit.
            cut = cut._replace(doubt=None)
        if inside := np.count_nonzero(self.marks["terminals"] & ~cut.last):
            self.notes.append(f"{inside:,} terminal flag(s) lie inside episodes and are not kept.")
        finals = _take_finals(self.observations, np.flatnonzero(cut.last), self.steps, place)
        known = self._has_finals(cut, in_file) if self.following is not None else finals is not None
        if options.level == "transition" and self.following and self.person is None:
            cut = cutting.for_transitions(cut, self.marks["timeouts"])

        last = np.flatnonzero(cut.last)
        lengths, rewards = np.diff(last, prepend=-1), self.marks["rewards"]
        terminated, has_final = cut.terminals[last], np.full(len(last), known)
        raw = Raw(place, self.observations, self.actions, rewards, lengths, terminated, has_final)
        raw.following, raw.finals, raw.variants = self.following, finals, self.variants
        raw.notes, raw.ambiguity = self.notes, unfilled or cut.doubt
        told = ", by --finals" if options.finals and self.following else ""
        words = "as privorl recorded them" if self.ours else ("stored" if known else "unknown") + told
        raw.reading = {"episodes": cut.words, "final observations": words, **self.reading}
        return raw, self._people(cut.last, moved is not None)

    def _arrays(self) -> list[Arrays]:
        return [self.observations, self.actions, self.following or {}, self.marks]

    def _unfilled(self) -> str | None:
        """A doubt, since replay buffers are saved at their full size."""
        options, arrays = self.options, (array for each in self._arrays() for array in each.values())
        if self.ours or options.ends or not doubts.is_unfilled(arrays, self.steps):
            return None
        doubt = (
            f"{self.place} ends in rows of zeros, as a buffer does that was not full. "
            "Save only the filled rows, or pass --ends flags if these are real steps."
        )
        # They would be most of what a model learns, whatever the unit.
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
            if self.extra:
                raise InputError(
                    f"{self.place}: episodes are interleaved, so each step needs one observation."
                )
            for arrays in self._arrays():
                arrays.update((name, array[order]) for name, array in arrays.items())
        if time is not None:
            last = changes(*(self.marks[role] for role in ("person", "ids") if role in self.marks))
            refuse_repeats(self.marks["ids"], self.marks["time"], last, self.place, self.keys["time"])
        return order

    def _cut(self, follows: np.ndarray | None) -> cutting.Cut:
        marks, options = self.marks, self.options
        if self.ours:
            cut = cutting.by_rule(marks, None, None, {}, "flags", Options("flags"), self.place)
            return cut._replace(words="as privorl recorded them")
        if self.marker and "ends" not in marks:
            return cutting.by_marks(marks, self.marker)
        default = "flags" if _FLAGS & self.keys.keys() else "single" if follows is None else "jumps"
        if not (marks["terminals"][-1] or marks["timeouts"][-1] or self.marker):
            self.notes.append("The last row has no end flag, so its episode counts as truncated.")
        return cutting.by_rule(marks, self.marker, follows, self.observations, default, options, self.place)

    def _has_finals(self, cut: cutting.Cut, follows: np.ndarray | None) -> bool:
        """Whether the next observation in an episode's last row is its own."""
        options = self.options
        if follows is None or options.finals:
            return self.ours or options.finals != "unknown"
        # Where the ends are in doubt, they come first.
        if doubts.is_shifted(follows, cut.last) and (not cut.doubt or options.level == "transition"):
            raise InputError(
                f'{self.place}: in "{self.keys["next"]}", each episode ends where the next one starts. '
                "Pass --finals unknown if it was made by shifting the observations; --finals stored if "
                "the episodes really carry on from one another."
            )
        return True

    def _people(self, last: np.ndarray, moved: bool) -> np.ndarray | None:
        if self.person is None:
            return None
        if "person" in self.marks:
            return self.marks["person"][last]
        place, name, episodes = self.place, self.keys["person"], np.count_nonzero(last)
        if len(self.person) == episodes and not moved:
            return self.person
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
