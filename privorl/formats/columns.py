"""The columns of a file that declares no spaces. Kinds follow from types and shapes, never from values."""

import math

import numpy as np

from privorl.data.layout import Column, Layout
from privorl.data.options import Options
from privorl.errors import InputError
from privorl.formats.assembly import RESAVE, Raw, unlike
from privorl.formats.coding import EXACT_32, EXACT_64, check_finite
from privorl.formats.spaces import column_names


def plain_layout(raw: Raw, options: Options, discrete_actions: bool | None = None) -> Layout:
    """`discrete_actions` is what the file says of them, if anything."""
    observations: list[Column] = []
    for name, array in raw.observations.items():
        _refuse_mixed(raw, "observations", name, array.dtype, options)
        later = [arrays[name] for arrays in (raw.following, raw.finals) if arrays]
        # One whole number a step is a state's index. A vector of them holds counts.
        observations += _columns(raw, name, [array, *later], array.dtype.kind in "iu" and array.ndim == 1)
    actions: list[Column] = []
    for name, array in raw.actions.items():
        _refuse_mixed(raw, "actions", name, array.dtype, options)
        if options.actions == "continuous":
            actions += [Column(name=each) for each in column_names(name, array.shape[1:])]
        elif options.actions:
            actions += _columns(raw, name, [array.view(np.uint8) if array.dtype == bool else array], True)
        else:
            discrete = array.dtype.kind in "iu" if discrete_actions is None else discrete_actions
            actions += _columns(raw, name, [array], discrete)
    raw.reading["columns"] = "by the stored types and shapes"
    if options.actions:
        raw.reading["actions"] = f"{options.actions}, by --actions"
    return Layout(observations=tuple(observations), actions=tuple(actions))


def _refuse_mixed(raw: Raw, role: str, name: str, joined: np.dtype, options: Options) -> None:
    """One episode of floats among integers would otherwise change the columns of all."""
    variants = raw.variants.get(role, {}).get(name, {})
    # Signed and unsigned integers of 64 bits join as floats.
    kinds = {dtype.kind.replace("u", "i") for dtype, _ in (*variants, (joined, ()))}
    acted = role == "actions"
    if len(kinds) > 1 and not (acted and options.actions):
        raise unlike(name, variants, "Pass --actions discrete or --actions continuous." if acted else RESAVE)
    labels = acted and (options.actions == "discrete" if options.actions else kinds == {"i"})
    if len({() if labels and math.prod(shape) == 1 else shape for _, shape in variants}) > 1:
        raise unlike(name, variants, RESAVE)


def _columns(raw: Raw, name: str, arrays: list[np.ndarray], discrete: bool) -> list[Column]:
    first = arrays[0]
    # A single label has one name, whether it is stored as (N,) or as (N, 1).
    names = column_names(name, () if discrete and first.size == len(first) else first.shape[1:])
    if first.dtype == bool:
        return [Column(name=n, kind="category", values=(False, True)) for n in names]
    if not discrete:
        return [Column(name=n, kind="number" if first.dtype.kind == "f" else "integer") for n in names]
    check_finite(first.reshape(len(first), -1), names, raw.locate)
    columns = []
    for i, each in enumerate(names):
        labels = np.unique(np.concatenate([np.unique(a.reshape(len(a), -1)[:, i]) for a in arrays]))
        # Past this, codes would be rounded, and one new label would change the labels of other rows.
        if len(labels) > EXACT_32:
            raise InputError(
                f'{raw.place}: "{each}" is discrete but has {len(labels):,} different values, and the limit '
                f"is {EXACT_32:,}. Save it as floats if it holds amounts."
            )
        if (wrong := labels[(labels % 1 != 0) | (np.abs(labels.astype(float)) >= EXACT_64)]).size:
            raise InputError(
                f'{raw.place}: "{each}" is discrete but holds {wrong[0]}. Use whole numbers below 2^53.'
            )
        values = tuple(labels.astype(np.int64).tolist())
        columns.append(Column(name=each, kind="category", values=values, declared=False))
    return columns
