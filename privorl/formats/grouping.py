"""Brings together the rows that share an id."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from privorl.data.episodes import Episodes, id_texts
from privorl.errors import InputError


def check_ids(ids: np.ndarray, place: str, name: str) -> np.ndarray:
    """Numbers or words."""
    ids = ids.astype(bytes) if ids.dtype == object and all(isinstance(id, bytes) for id in ids) else ids
    blank = ~np.isfinite(ids) if ids.dtype.kind in "biuf" else np.isin(ids, np.array([""], ids.dtype))
    if ids.dtype == object:
        blank |= [not isinstance(id, str) for id in ids]
    if blank.any():
        raise InputError(f'{place}, row {blank.argmax()}: "{name}" has no id. Give every row one.')
    return ids


def changes(*ids: np.ndarray) -> np.ndarray:
    """True where any id differs in the next row, and on the last."""
    return np.append(np.any([each[1:] != each[:-1] for each in ids], 0), True)


def sort_rows(ids: Sequence[np.ndarray], time: np.ndarray | None = None) -> np.ndarray:
    """The order by each of the ids in turn and then by time. Rows that tie keep their order."""
    return np.lexsort([*([] if time is None else [time]), *map(_codes, reversed(ids))])


def group(ids: list[np.ndarray], time: np.ndarray | None = None) -> np.ndarray | None:
    """As `sort_rows`, or None if rows with the same ids lie together already, in order of time."""
    for depth in range(1, len(ids) + 1):
        last = changes(*ids[:depth])
        if len(np.unique(np.rec.fromarrays([_codes(each[last]) for each in ids[:depth]]))) < last.sum():
            break
    else:
        if time is None or (last[:-1] | (time[1:] >= time[:-1])).all():
            return None
    return sort_rows(ids, time)


def with_people(episodes: Episodes, ids: np.ndarray, in_order: bool = False) -> Episodes:
    """`ids` has each episode's person. With `in_order`, a person's episodes lie together already."""
    if not in_order and (ids[1:] < ids[:-1]).any():
        order = sort_rows([ids])
        episodes, ids = replace(episodes, people=None).select(order), ids[order]
    first = np.roll(changes(ids), 1)
    return replace(episodes, people=np.cumsum(first) - 1, person_ids=id_texts(ids[first]))


def _codes(ids: np.ndarray) -> np.ndarray:
    """Whole numbers in the order of the ids."""
    return ids if ids.dtype.kind in "iu" else np.unique(ids, return_inverse=True)[1]


def refuse_repeats(ids: np.ndarray, time: np.ndarray, last: np.ndarray, place: str, name: str) -> None:
    """The rows are sorted already, and `last` marks each episode's last one."""
    if (twice := np.flatnonzero(~last[:-1] & (time[1:] == time[:-1]))).size:
        raise InputError(
            f'{place}: episode {ids[twice[0]]} has two rows whose "{name}" is {time[twice[0]]}, so a '
            "recording was copied, or two share an id. Remove the copy, or give each episode its own id."
        )
