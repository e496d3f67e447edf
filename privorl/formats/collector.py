"""Joins the arrays of a file that stores them in pieces."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from privorl.data.episodes import id_texts
from privorl.data.limits import check_episode, check_size
from privorl.data.options import Options
from privorl.errors import InputError
from privorl.formats import unread
from privorl.formats.archives import Archive, Variants
from privorl.formats.assembly import Arrays, Raw, one_each, read_flags
from privorl.formats.conventions import Convention
from privorl.formats.grouping import check_ids
from privorl.formats.keys import Keys, find_keys
from privorl.formats.shifting import apply_keys
from privorl.formats.spaces import is_image


class Stack:
    """Named arrays that grow piece by piece. A bytearray grows in place, where joining would copy."""

    def __init__(self) -> None:
        self.buffers: dict[str, bytearray] = {}
        self.types: dict[str, tuple[np.dtype, tuple[int, ...]]] = {}
        self.variants: dict[str, Variants] = {}
        self.rows = 0

    @property
    def width(self) -> int:
        return sum(math.prod(shape) for _, shape in self.types.values())

    def add(self, arrays: Mapping[str, np.ndarray], rows: int, place: str) -> None:
        if self.rows and arrays.keys() != self.buffers.keys():
            raise InputError(f"{place} has {list(arrays)}, unlike the episodes before it. Export it again.")
        for name, array in arrays.items():
            dtype, shape = self.types.setdefault(name, (array.dtype, array.shape[1:]))
            if len(array) != rows or array.size != rows * math.prod(shape):
                raise InputError(
                    f'{place}: "{name}" has shape {array.shape} where {(rows, *shape)} is expected. '
                    "The lengths and widths of its arrays must agree."
                )
            self.variants.setdefault(name, {}).setdefault((array.dtype, array.shape[1:]), place)
            buffer = self.buffers.setdefault(name, bytearray())
            if array.dtype != dtype and (wider := np.result_type(dtype, array.dtype)) != dtype:
                buffer = self.buffers[name] = bytearray(np.frombuffer(buffer, dtype).astype(wider).data)
                dtype, self.types[name] = wider, (wider, shape)
            buffer += array.astype(dtype, copy=False).tobytes()
        self.rows += rows

    def take(self) -> Arrays:
        return {
            name: np.frombuffer(self.buffers.pop(name), dtype).reshape(self.rows, *shape)
            for name, (dtype, shape) in self.types.items()
        }


class Collector:
    """Gathers data that stores each episode apart, with T or T + 1 observations for T actions."""

    def __init__(self, place: str, options: Options, convention: Convention | None = None) -> None:
        self.place, self.options, self.convention = place, options, convention
        # Where spaces are declared: the arrays of "observations" and of "actions", as in Keys.parts.
        self.declared: dict[str, dict[str, str]] = {}
        self.observations, self.finals, self.actions, self.rewards = Stack(), Stack(), Stack(), Stack()
        self.episodes: list[tuple[int | str, int, bool, bool, str | None]] = []
        self.empty = 0
        self.keys: dict[tuple[str, ...], Keys] = {}
        self.unread = dict[str, None]()
        # For each unread array, what each episode holds of it: its extremes, or None if those cannot be ids.
        self.unread_ids: dict[str, list[frozenset[str] | None]] = defaultdict(list)

    def add(self, id: int | str, episode: Archive) -> None:
        keys, place = self._keys(episode), episode.place
        actions = self._parts(episode, keys, "actions")
        rewards = {}
        if name := keys.roles.get("rewards"):
            rewards["rewards"] = one_each(episode.read(name), place, name)
        steps = max(map(len, (*actions.values(), *rewards.values())), default=0)
        if not steps:
            self.empty += 1
            return
        check_episode(place, steps)
        observations = self._observations(episode, keys, steps)
        has_final = all(len(array) == steps + 1 for array in observations.values())
        self.actions.add(actions, steps, place)
        self.observations.add({n: a[:-1] if has_final else a for n, a in observations.items()}, steps, place)
        self.finals.add({n: a[-1:] for n, a in observations.items()}, 1, place)
        self.rewards.add(rewards, steps, place)
        self.episodes.append(
            (id, steps, _terminated(episode, keys, steps), has_final, _person(episode, keys, steps))
        )
        check_size(self.place, self.rewards.rows, self.observations.width + self.actions.width)
        for name, values in unread.look(episode, keys, steps, self.options).items():
            ids = unread.extremes(own := values[-steps:])
            if len(values) in (1, steps, steps + 1):
                self.unread_ids[name].append(ids if len(ids) == 1 or own.dtype.kind == "V" else None)

    def _keys(self, episode: Archive) -> Keys:
        if (names := tuple(episode.names)) not in self.keys:
            keys = find_keys(episode, self.options, self.convention, flat=False)
            if any(keys.reading != other.reading for other in self.keys.values()):
                raise InputError(
                    f"{episode.place} has other arrays than the episodes before it. Make them alike."
                )
            if name := keys.roles.get("episode_ids"):
                keys.unknown.append(name)
            self.keys[names] = keys
            self.unread |= dict.fromkeys(keys.unread)
        return self.keys[names]

    def _parts(self, episode: Archive, keys: Keys, role: str) -> Arrays:
        leaves = self.declared.get(role, keys.parts[role])
        if keys.convention.episodes:
            # Robots' files hold camera images beside the vectors.
            headers = {leaf: episode.header(leaf) for leaf in leaves.values()}
            images = [leaf for leaf, (shape, dtype) in headers.items() if is_image(shape[1:], dtype, False)]
            self.unread |= dict.fromkeys(images)
            leaves = {label: leaf for label, leaf in leaves.items() if leaf not in images} or leaves
        return episode.parts(leaves, role in self.declared)

    def _observations(self, episode: Archive, keys: Keys, steps: int) -> Arrays:
        """With the final one, if next observations give it."""
        observations = self._parts(episode, keys, "observations")
        if "next_observations" not in keys.roles or any(len(x) != steps for x in observations.values()):
            return observations
        following = self._parts(episode, keys, "next_observations")
        if following.keys() != observations.keys() or not (
            keys.convention.whole_episodes
            or all(np.array_equal(x[1:], following[n][:-1], equal_nan=True) for n, x in observations.items())
        ):
            raise InputError(
                f"{episode.place}: its next observations are not those of the steps that follow. Put its "
                "steps in order, or split it."
            )
        return {name: np.concatenate([x, following[name][-1:]]) for name, x in observations.items()}

    def finish(self) -> Raw:
        if not self.episodes:
            raise InputError(f"{self.place} has no steps. Use a data set with at least one.")
        ids, lengths, terminated, has_final, people = zip(*self.episodes, strict=True)
        keys = next(iter(self.keys.values()))
        raw = Raw(
            self.place,
            self.observations.take(),
            self.actions.take(),
            self.rewards.take().get("rewards"),
            np.array(lengths),
            np.array(terminated),
            np.array(has_final),
            finals=self.finals.take(),
            ids=ids,
            people=np.array(people) if "person" in keys.roles else None,
            notes=[f"{self.empty:,} episode(s) with no steps were left out."] if self.empty else [],
            reading={
                "episodes": "as the format stores them",
                "final observations": "where an episode has one",
            },
            variants={role: getattr(self, role).variants for role in ("observations", "actions", "rewards")},
        )
        for name, each in self.unread_ids.items():
            # Episodes' own ids name no person, unless one was stored in pieces.
            pieces = name != keys.roles.get("episode_ids") or len(set(each)) < len(each)
            if pieces and each.count(None) <= unread.SLIPS * len(each):
                raw.unread_ids[name] = frozenset().union(*filter(None, each))
        apply_keys(raw, keys, self.unread, self.options)
        return raw


def _terminated(episode: Archive, keys: Keys, steps: int) -> bool:
    place, roles = episode.place, keys.roles
    marks = read_flags(episode, roles, ("terminals", "masks", "timeouts", "dones", "ends", "starts", "valid"))
    if "dones" in marks and "terminals" not in marks:
        raise InputError(
            f'{place}: "{roles["dones"]}" may mean a termination or a time limit. Pass --names '
            f"terminals={roles['dones']} or --names timeouts={roles['dones']}."
        )
    for role, flagged in marks.items():
        name = roles.get(role) or roles["masks"]
        if len(flagged) not in (1, steps):
            raise InputError(
                f'{place}: "{name}" has {len(flagged)} flags for {steps} steps. They must agree.'
            )
        inside = {"starts": flagged[1:], "valid": ~flagged}.get(role, flagged[:-1])
        if inside.any() and role in roles and role != "masks" and not keys.convention.whole_episodes:
            raise InputError(
                f'{place}: by "{name}", this is padded or several episodes. Split it, or pass a list of what '
                "privorl.load makes of each."
            )
    return "terminals" in marks and bool(marks["terminals"][-1])


def _person(episode: Archive, keys: Keys, steps: int) -> str | None:
    if not (name := keys.roles.get("person")):
        return None
    # Beside a final observation, Minari's infos start with those of the reset.
    values = one_each(np.atleast_1d(episode.read(name, text=True)), episode.place, name)[-steps:]
    if len(ids := set(id_texts(np.unique(check_ids(values, episode.place, name))))) != 1:
        raise InputError(f'{episode.place}: "{name}" changes inside the episode. Give it one person.')
    return ids.pop()
