"""A digest of a data set as it was read. It is not private, and never reaches a release."""

import hashlib
import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.layout import FOR_EVALUATION
from privorl.data.schema import Schema

# A schema's keys that act only through the values read, which the digest covers anyway.
READING_KEYS = ("encoding", "decimal", "date_order", "units_row", "multiline_cells")
# A schema's words for people. They shape nothing, so correcting one must not stop a run from resuming.
WORDS: dict[str, Any] = {
    "about": True,
    "time_description": True,
    "reward": {"description"},
    **{part: {"__all__": {"description"}} for part in ("observations", "actions", "derived")},
}


def fingerprint(data: Episodes) -> str:
    ignored: dict[str, Any] = dict.fromkeys(FOR_EVALUATION, True) | {"table": WORDS | {"no_person": True}}
    if data.layout.table is None:
        # Only the absence of rewards bounds those of arrays, and the values show that too.
        ignored["reward"] = True
    layout = data.layout.model_dump_json(exclude_defaults=True, exclude=ignored)
    return _digest(data, layout)


def raw_fingerprint(source: Any, data: Episodes) -> str:
    """Of what no schema or environment changes: a DataFrame's cells, or else the values that were read."""
    frames = source if isinstance(source, list | tuple) else [source]
    if not all(hasattr(frame, "columns") for frame in frames):
        return _digest(data, "")
    from pandas.util import hash_pandas_object

    def hashes(frame: Any) -> np.ndarray:
        # A column that is not read may hold anything, such as lists.
        plain = frame.apply(lambda column: column.map(repr) if column.dtype == object else column)
        return hash_pandas_object(plain, index=False).to_numpy()

    rows = np.concatenate([hashes(frame) for frame in frames])
    return hashlib.sha256(np.sort(rows).tobytes()).hexdigest()


def _digest(data: Episodes, layout: str) -> str:
    digest = hashlib.sha256(layout.encode())
    steps = (data.observations, data.actions, data.rewards, data.next_observations)
    for array in (*steps, data.lengths, data.terminated, data.has_final, data.people):
        if array is not None and array.size:
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def matches(data: Episodes, digest: str, recorded: Schema | None = None) -> bool:
    """Whether `digest` is of this data, perhaps with reading options left out or as `recorded` has them."""
    if (schema := data.layout.table) is None:
        return fingerprint(data) == digest
    choices = (dict.fromkeys([getattr(schema, k), None, getattr(recorded, k, None)]) for k in READING_KEYS)
    for options in itertools.product(*choices):
        table = schema.model_copy(update=dict(zip(READING_KEYS, options, strict=True)))
        if fingerprint(replace(data, layout=data.layout.model_copy(update={"table": table}))) == digest:
            return True
    return False
