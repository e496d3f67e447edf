"""Several files or objects as one data set."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from privorl.data.episodes import Episodes, concatenate, with_values_of
from privorl.data.fingerprint import READING_KEYS
from privorl.data.layout import Column
from privorl.data.limits import check_size
from privorl.errors import InputError
from privorl.formats.grouping import with_people
from privorl.formats.keys import listed


def join(parts: Sequence[Episodes], names: Sequence[str]) -> Episodes:
    """No episode runs on from one part into the next."""
    if len(parts) == 1:
        return parts[0]
    first = parts[0]
    layout = with_values_of(
        first.layout, [p for p in parts if len(p.layout.columns) == len(first.layout.columns)]
    )
    named = any(part.people is not None for part in parts)
    for part, name in zip(parts, names, strict=True):
        if part.person_ids is None and named:
            raise InputError(
                f"{name} does not give people's ids, unlike another part or the data that it was made from. "
                "One who is in two parts would be protected as two. Give parts that all have the ids."
            )
        if part.layout.reward != layout.reward:
            raise InputError(f"{name} cannot join {names[0]}: their rewards differ in kind, or one has none.")
        ours, theirs = (
            [*map(_described, x.observations), "|", *map(_described, x.actions)]
            for x in (layout, part.layout)
        )
        if ours != theirs or (layout.table is None) != (part.layout.table is None):
            odd = next(
                (b for a, b in zip(ours, theirs, strict=False) if a != b and isinstance(b, Column)), None
            )
            cause = f'its column "{odd.name}" differs' if odd else "it has other columns"
            raise InputError(
                f"{name} cannot join {names[0]}: {cause}. Give parts with the same columns and spaces."
            )
        if _terms(part) != _terms(first):
            raise InputError(
                f"{name} cannot join {names[0]}: it was read by another schema. Use one for all."
            )
        if part.person_ids is not None and len(set(part.person_ids)) < len(part.person_ids):
            raise InputError(
                f'{name} has ids that differ only in leading zeros or spaces, such as "7" and "07", and '
                "across parts those are one person. Spell each person's id one way."
            )
        if part.layout.env_spec != layout.env_spec:
            layout = layout.model_copy(update={"env_spec": None, "eval_env_spec": None})
    _refuse_odd_unit(parts, names)
    check_size("The parts together", sum(part.steps for part in parts), len(layout.columns) - 1)
    same = all(part.reading == first.reading for part in parts)
    unread_ids: dict[str, frozenset[str]] = defaultdict(frozenset)
    notes = defaultdict(list)
    for part, name in zip(parts, names, strict=True):
        for array, ids in part.unread_ids.items():
            unread_ids[array] |= ids
        for note in part.notes:
            notes[note].append(name)
    joined = replace(
        concatenate([part.recode(layout) for part in parts]),
        unread_ids=dict(unread_ids),
        used_options=frozenset().union(*(part.used_options for part in parts)),
        format=" and ".join(dict.fromkeys(part.format for part in parts)),
        notes=tuple(f"{listed(where, 3)}: {note}" for note, where in notes.items()),
        ambiguity=next((part.ambiguity for part in parts if part.ambiguity), None),
        reference_scores=first.reference_scores if len({p.reference_scores for p in parts}) == 1 else None,
        reading=first.reading
        if same
        else {f"part {n}, {key}": made for n, p in enumerate(parts, 1) for key, made in p.reading.items()},
        warnings=tuple(dict.fromkeys(warning for part in parts for warning in part.warnings)),
        checks=tuple(check for part in parts for check in part.checks),
    )
    if not named:
        return joined
    return with_people(joined, np.concatenate([part.person_ids[part.people] for part in parts]))  # type: ignore[index]


def _refuse_odd_unit(parts: Sequence[Episodes], names: Sequence[str]) -> None:
    """A release shows how the parts differ, and so would show a unit that is a whole part (rule 10)."""
    if all(len(part) > 1 and (part.people is None or part.people[-1] > 0) for part in parts):
        return

    def traits(part: Episodes) -> dict[str, object]:
        arrays = (part.observations, part.actions, part.rewards)
        return {
            "its numbers have another precision. Pass --precision": [array.dtype for array in arrays],
            "it names another environment or other packages. Save all parts alike": part.layout.model_dump(
                exclude={"observations", "actions"}
            ),
            "it has other arrays, or another format. Save all parts alike": dict(part.reading),
        }

    first = traits(parts[0])
    for part, name in zip(parts, names, strict=True):
        if causes := [cause for cause, trait in traits(part).items() if trait != first[cause]]:
            raise InputError(
                f"{name} cannot join {names[0]}, since a part that is one episode or person has to be stored "
                f"as the others are: {causes[0]}."
            )


def _terms(part: Episodes) -> object:
    """What a table's schema says of more than its columns."""
    schema = part.layout.table
    return schema and schema.model_dump(exclude={"header", *READING_KEYS})


def _described(column: Column) -> Column:
    return column if column.declared else column.model_copy(update={"values": ()})
