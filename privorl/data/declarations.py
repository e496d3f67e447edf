"""Bounds that the owner declares for arrays, and declarations that are added after a run has begun."""

import math
import re
from collections.abc import Collection
from typing import Any

from privorl.data.fingerprint import WORDS
from privorl.data.layout import FOR_EVALUATION, Column, Layout
from privorl.data.limits import MAX_VALUE
from privorl.errors import InputError

_BOUND = re.compile(r"\s*,?\s*([^=]+?)\s*=([^:,]*):([^:,]*)")
_SPACES = ("observation_space", "action_space")
_LIMITS = {"min", "max"}


def with_bounds(layout: Layout, text: Any) -> Layout:
    """Applies --bounds, such as "observation=-5:5,action[0]=0:1". A vector's name covers all its columns."""
    if text is None:
        return layout
    if layout.table:
        raise InputError("A table's bounds go in its schema, as min and max. Leave out --bounds.")
    if not isinstance(text, str) or _BOUND.sub("", text).strip(" ,") or not text.strip(" ,"):
        raise InputError(f'--bounds is {text!r}. Write NAME=LOW:HIGH, such as "observation=-5:5,reward=0:1".')
    columns = list(layout.columns)
    # A single column's bounds win over its vector's, which has the shorter name.
    for name, *ends in sorted(_BOUND.findall(text), key=lambda found: len(found[0])):
        low, high = _ends(name, ends)
        numbers = [i for i, column in enumerate(layout.columns) if column.kind != "category"]
        if not (named := [i for i in numbers if _covers(name, columns[i].name)]):
            known = ", ".join(dict.fromkeys(columns[i].name.split("[")[0] for i in numbers))
            raise InputError(f'--bounds names "{name}", which is no column of numbers. Those are: {known}.')
        for i in named:
            columns[i] = _narrowed(layout.columns[i], low, high)
    return _with_columns(layout, columns)


def _covers(name: str, column: str) -> bool:
    """A column's own name, or that of the vector or the Dict which holds it."""
    return column == name or column.startswith((f"{name}[", f"{name}."))


def _ends(name: str, ends: list[str]) -> tuple[float, float]:
    try:
        low, high = map(float, ends)
    except ValueError:
        low = high = math.nan
    if not -MAX_VALUE <= low <= high <= MAX_VALUE:
        raise InputError(f'--bounds gives "{name}" {":".join(ends)}. Write two numbers, the lower one first.')
    return low, high


def _narrowed(column: Column, low: float, high: float) -> Column:
    """Within what its space declares."""
    if column.kind == "integer":
        low, high = math.ceil(low), math.floor(high)
    low = low if column.low is None else max(low, column.low)
    high = high if column.high is None else min(high, column.high)
    if low > high:
        raise InputError(f'--bounds leaves "{column.name}" no value that its space allows. Widen them.')
    return column.model_copy(update={"low": float(low), "high": float(high)})


def _with_columns(layout: Layout, columns: list[Column]) -> Layout:
    split = len(layout.observations)
    parts = {
        "observations": tuple(columns[:split]),
        "actions": tuple(columns[split:-1]),
        "reward": columns[-1],
    }
    return layout.model_copy(update=parts)


def only_adds(old: Layout, new: Layout) -> bool:
    """Whether two readings of one source differ only in rules, added bounds, words and an environment."""
    if len(old.columns) != len(new.columns) or (old.table is None) != (new.table is None):
        return False
    for was, now in zip(old.columns, new.columns, strict=True):
        if (was.kind == "category") != (now.kind == "category"):
            return False
        if was.low not in (None, now.low) or was.high not in (None, now.high):
            return False
        if was.declared and (was.values != now.values or not now.declared):
            return False
    if old.table is None or new.table is None:
        return True
    free: dict[str, Any] = WORDS | {"rules": True, "time_grid": True, "reward": WORDS["reward"] | _LIMITS}
    free |= {part: {"__all__": WORDS[part]["__all__"] | _LIMITS} for part in ("observations", "actions")}
    return old.table.model_dump(exclude=free) == new.table.model_dump(exclude=free)


def emptied(layout: Layout) -> list[str]:
    """The categories of which no value was common enough to release."""
    return [column.name for column in layout.columns if column.kind == "category" and not column.values]


def with_gaps(layout: Layout, names: Collection[str]) -> Layout:
    """In which these columns may be missing."""
    columns = [c.model_copy(update={"missing": True}) if c.name in names else c for c in layout.columns]
    return _with_columns(layout, columns)


def with_chosen_values(declared: Layout, chosen: Layout) -> Layout:
    """`declared`, where each category that it does not list has the values that a run chose."""
    columns = zip(declared.columns, chosen.columns, strict=True)
    return _with_columns(declared, [own if own.declared else other for own, other in columns])


def amended(measured: Layout, declared: Layout) -> Layout:
    """The layout that a model was built on, with what the owner declares now. Its categories stay."""
    pairs = list(zip(measured.columns, declared.columns, strict=True))
    update = {name: getattr(declared, name) for name in ("table", "env_spec", *FOR_EVALUATION)}
    fits = all(now.declared and (was.kind, was.values) == (now.kind, now.values) for was, now in pairs)
    if fits:
        # An environment's spaces describe the release only if its codes are theirs.
        update |= {name: getattr(declared, name) for name in _SPACES}
    columns = [
        now if fits else was.model_copy(update={"low": now.low, "high": now.high}) for was, now in pairs
    ]
    return _with_columns(measured.model_copy(update=update), columns)
