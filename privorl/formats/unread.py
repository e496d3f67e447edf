"""Looks at the arrays that are not read, in case one holds rewards, flags or people's ids.

These checks look across rows, so they never choose a reading. They only refuse, and name the option to pass.
"""

import math
import re
from numbers import Real

import numpy as np

from privorl.data.episodes import Episodes, id_texts
from privorl.data.options import Options
from privorl.errors import InputError
from privorl.formats.archives import UNREADABLE, Archive, as_utf8, reading
from privorl.formats.assembly import Arrays
from privorl.formats.grouping import changes
from privorl.formats.keys import Keys, spelled

# These match the last part of a name.
_REWARD = r"r|.*(rew|payoff).*|scores?|costs?|utility"
_CLOCK = r"t|time(_?stamps?)?"
_END = r"(.*_)?(dones?|termina(l|ted|tion)s?|trunca(ted|tion)s?|timeouts?|discounts?)(_.*)?|(is_)?last|cont"
_START_OR_PADDING = r"(is_)?(masks?|valids?|first|init|pad|padding|resets?)|step_type"
# A person stays the same through an episode, apart from slips in this share of them.
SLIPS = 0.25
# A value that changes within episodes and has no more levels than this is a measurement, such as lives left.
FEW_LEVELS = 10
# Stands for the ids of an array that cannot be opened, such as a pickled one.
_UNSEEN = frozenset({"one", "another"})


def look(archive: Archive, keys: Keys, steps: int, options: Options) -> Arrays:
    """Refuses an unread array that may hold rewards or flags. Gives those whose type would suit ids."""
    possible = {}
    for name in keys.unknown:
        values = _single_values(archive, name)
        role = None if keys.convention.fixed else _likely_role(name, values, keys, steps)
        if role and keys.dismissed.isdisjoint([name, role]):
            doubt = f'has no "rewards", but "{as_utf8(name)}" may hold them. Pass --names rewards=ARRAY'
            if role != "rewards":
                doubt = (
                    f'has "{as_utf8(name)}", which may mark ends or padding. Pass --names ROLE=ARRAY, '
                    "where ROLE is terminals, timeouts, dones, masks, starts, ends or valid"
                )
            escape = "rewards=none" if role == "rewards" else f"unread={as_utf8(name)}"
            raise InputError(f"{archive.place} {doubt}; or --names {escape} to read the data without it.")
        if values is not None and not options.person and "person" not in keys.roles and _suits_ids(values):
            possible[name] = np.nan_to_num(values, nan=-1) if values.dtype.kind == "f" else values
    return possible


def _single_values(archive: Archive, name: str) -> np.ndarray | None:
    """The array as a list, or None if it holds vectors."""
    try:
        with reading(name):
            if math.prod(archive.header(name)[0][1:]) != 1:
                return None
            values = archive.read(name, text=True).ravel()
    except InputError:
        return UNREADABLE
    if values.dtype != object or set(map(type, values)) in ({str}, {bytes}):
        return values
    # Other Python objects may turn out to be numbers.
    return np.array(values.tolist()) if all(isinstance(value, Real) for value in values) else id_texts(values)


def _likely_role(name: str, values: np.ndarray | None, keys: Keys, steps: int) -> str | None:
    word, roles = spelled(name).split("/")[-1], keys.roles.keys()
    if word.startswith("@"):
        return None
    if "rewards" not in roles and re.fullmatch(_REWARD, word):
        return "rewards"
    if values is None or len(values) != steps or values.dtype.kind not in "biuf":
        return None
    both_kinds = bool(roles & {"terminals", "masks"} and roles & {"timeouts", "dones", "ends"})
    named = re.fullmatch(_START_OR_PADDING, word) or (re.fullmatch(_END, word) and not both_kinds)
    # dm_env's step types have three levels.
    if named and len(np.unique(values)) <= 3:
        return "flags"
    if values.dtype.kind == "f" and "rewards" not in roles and not re.fullmatch(_CLOCK, word):
        return "rewards"
    if not roles & {"terminals", "masks", "dones", "timeouts"} and np.isin(values, (0, 1)).all():
        # Ends are single rows, where other flags come in runs.
        in_runs = np.count_nonzero(values[:-1] * values[1:])
        return "terminals" if in_runs < np.count_nonzero(values) / 4 else None
    return None


def _suits_ids(values: np.ndarray) -> bool:
    if values.dtype.kind == "f":
        return bool(len(values)) and not (values[np.isfinite(values)] % 1).any()
    return bool(len(values)) and values.dtype.kind in "iuSUOV"


def could_be_ids(values: np.ndarray, last: np.ndarray, few: float) -> bool:
    """Whether an array with a value on each row could name people. `last` marks each episode's last row.

    One that changes within episodes is taken for a measurement if it has at most `few` levels. That is
    infinite where the episodes are certain, and 0 where they are in doubt.
    """
    changed, episode = changes(values), np.cumsum(last) - last
    varying, longer = (len(np.unique(episode[rows])) for rows in (changed & ~last, ~last))
    if varying <= SLIPS * longer:
        return True
    # Or else the episodes are wrong: several people's rows may be interleaved, or have no flag between them.
    levels = len(np.unique(values[changed]))
    if few == math.inf or levels == len(values):
        return False
    rises, falls = (
        (a > b)[~last[:-1]].all() for a, b in ((values[1:], values[:-1]), (values[:-1], values[1:]))
    )
    is_counter = values.dtype.kind in "iuf" and (rises or falls)
    return not is_counter and (levels > few or levels == np.count_nonzero(changed))


def extremes(values: np.ndarray) -> frozenset[str]:
    """Enough of an array's ids to tell, once files are joined, whether it has more than one."""
    return _UNSEEN if values.dtype.kind == "V" else frozenset(id_texts(np.unique(values)[[0, -1]]))


def possible_people(data: Episodes) -> list[str]:
    """A constant names nobody, and neither does a flag."""
    found = {} if data.people is not None else data.unread_ids
    return [as_utf8(name).lstrip("@") for name, ids in found.items() if len(ids) > 1 and ids != {"0", "1"}]


def person_doubt(names: list[str]) -> str:
    quoted = " or ".join(f'"{name}"' for name in names[:6])
    return (
        f"The data has an array that is not read and could hold people's ids: {quoted}. Pass --person "
        f"{names[0]} to protect each person with all of their steps, or --person none if it names nobody."
    )
