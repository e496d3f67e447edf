"""Which array of a flat file plays which role. That follows from names and shapes alone."""

import math
import re

from privorl.data.limits import check_size
from privorl.errors import InputError
from privorl.formats.archives import Archive
from privorl.formats.assembly import count_values, refuse_mixed_ids

# The usual names of each role. The first that a file has is used.
KEYS = {
    "observations": ("observations", "observation", "obs", "states", "state"),
    "actions": ("actions", "action", "acts", "act"),
    "rewards": ("rewards", "reward", "rews", "rew"),
    "next": ("next_observations", "next_observation", "next_obs", "obs_next", "next_states", "next_state"),
    "terminals": ("terminals", "terminal", "terminations", "terminated", "terminateds", "is_terminal"),
    "dones": ("dones", "done"),
    "timeouts": ("timeouts", "timeout", "truncations", "truncated", "truncateds"),
    "ids": ("episode_ids", "episode_id", "episode_index", "episode", "traj_ids", "traj_id", "trajectory_id"),
    "starts": ("episode_starts", "episode_start", "is_first"),
    "ends": ("episode_terminals", "episode_ends", "is_last"),
    "lengths": ("episode_lengths", "traj_lengths", "lengths"),
}
# Further names. They count only for a list of single values, as they may also mean something else.
PATTERNS = {
    "ids": r"(eps?|episode|traj|trajectory|rollout)_?(id|idx|index)s?",
    "timeouts": r"(infos?/)?timelimit\.truncated|is_truncated|truncation",
    "discounts": r"discounts?",
    "time": r"t",
}
PERSON = r"persons?|people|(person|patient|subject|participant|user|customer|household)_?ids?"
_REWARD = r"r|.*rew.*"


def find_keys(archive: Archive, plain: bool) -> dict[str, str]:
    """With `plain`, only KEYS count."""
    present = archive.names()
    spelled = {name.lower(): name for name in present}
    keys = {role: spelled[n] for role, names in KEYS.items() for n in reversed(names) if n in spelled}
    # Rewards may be absent, but must not become zeros because their name is unusual.
    rewarded = any(re.fullmatch(_REWARD, name) for name in spelled)
    for role in ("observations", "actions", *["rewards"] * rewarded):
        if role not in keys:
            listed = ", ".join(present[:12]) + (", …" if len(present) > 12 else "")
            raise InputError(
                f'{archive.place} has no "{role}"; it has {listed or "no arrays"}. '
                f"Save them under one of the names {', '.join(KEYS[role])}."
            )
    return keys if plain else _more_keys(archive, spelled, keys) | keys


def _more_keys(archive: Archive, spelled: dict[str, str], keys: dict[str, str]) -> dict[str, str]:
    def shape(name: str) -> tuple[int, ...]:
        return archive.header(name)[0] if archive.leaves(name) == [name] else ()

    inner = [leaf for name in ("infos", "info") if name in spelled for leaf in archive.members(spelled[name])]
    more = {"next": spelled["new_obs"]} if "new_obs" in spelled else {}
    for name in sorted([*spelled.values(), *inner]):
        for role, pattern in PATTERNS.items():
            if re.fullmatch(pattern, name.lower()) and shape(name) and shape(name)[1:] in ((), (1,)):
                more.setdefault(role, name)
    if keys.keys() & {"starts", "ends", "lengths"}:
        more.pop("ids", None)
    if "ids" not in keys | more:
        more.pop("time", None)
    if "terminals" in keys:
        more.pop("discounts", None)
    # One value for the whole file says nothing about its rows.
    people = [name for low, name in spelled.items() if re.fullmatch(PERSON, low) and shape(name)]
    if len(people) > 1:
        raise InputError(
            f'{archive.place}: "{people[0]}" and "{people[1]}" both name people. Keep only the unit.'
        )
    if people:
        more["person"] = people[0]
    for role, name in (more | keys).items():
        if role in ("ids", "person", "time"):
            refuse_mixed_ids(name, archive.variants(name))
    if "time" in more and archive.header(more["time"])[1].kind not in "iu":
        del more["time"]
    # The imitation library lists where its episodes are split, and gives each a final observation.
    if "indices" in spelled and len(splits := shape(spelled["indices"])) == 1:
        observed = archive.shape(archive.leaves(keys["observations"])[0])
        if observed[:1] == (count_steps(archive, keys) + splits[0] + 1,):
            more["splits"] = spelled["indices"]
    return more


def count_steps(archive: Archive, keys: dict[str, str]) -> int:
    if "rewards" in keys:
        return count_values(archive.shape(keys["rewards"]), archive.place, keys["rewards"])
    return sum(sum(archive.shape(leaf)[:1]) for leaf in archive.leaves(keys["actions"])[:1])


def check_shapes(archive: Archive, keys: dict[str, str]) -> int:
    """The number of steps, once all that the headers claim agrees and is within the limits."""
    place, steps = archive.place, count_steps(archive, keys)
    shapes = {
        role: {leaf: archive.shape(leaf, text=role in ("ids", "person")) for leaf in archive.leaves(key)}
        for role, key in keys.items()
    }
    if not steps:
        raise InputError(f"{place} has no steps. Use a data set with at least one.")
    widths = [math.prod(shape[1:]) for role in ("observations", "actions") for shape in shapes[role].values()]
    check_size(place, steps, sum(widths))
    # These are checked once the episodes are known, as is one observation more for each episode.
    later = ("lengths", "ends", "splits", "person", *["terminals"] * ("splits" in keys))
    for role in (role for role in shapes if role not in later):
        for name, shape in shapes[role].items():
            rows = math.prod(shape[:1])
            extra = role == "observations" and "next" not in keys and steps < rows <= 2 * steps
            if not shape or (rows != steps and not extra):
                raise disagree(
                    place, name, rows, steps, "the rewards" if "rewards" in keys else "the actions"
                )
    return steps


def disagree(place: str, name: str, rows: int, steps: int, counted: str = "the actions") -> InputError:
    return InputError(
        f'{place}: "{name}" has {rows:,} rows and {counted} have {steps:,}. The lengths must agree, '
        "except that observations may have one more row for each episode. "
        "Fix it, or leave it out if it is not needed."
    )
