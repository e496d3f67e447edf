"""Gives an environment's spaces and spec to data that declares none."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import BaseModel

from privorl.data.episodes import Episodes
from privorl.data.layout import Column
from privorl.errors import InputError
from privorl.formats.spaces import declared_columns, leaves
from privorl.runtime.environments import make_env, space_json, spec_of


class Declared(BaseModel, frozen=True):
    """As a Layout has them. A run keeps this, so that it can read its data again without the environment."""

    observation_space: str | None
    action_space: str | None
    env_spec: str | None


def _declared(env: Any) -> Declared:
    made = make_env(env)
    try:
        observed, acted = space_json(made.observation_space), space_json(made.action_space)
        return Declared(observation_space=observed, action_space=acted, env_spec=spec_of(made))
    finally:
        if made is not env:
            made.close()


def with_environment(data: Episodes, env: Any) -> Episodes:
    """Spaces or a schema that the data has itself stay, and so does its own simulator."""
    layout, declared = data.layout, env if isinstance(env, Declared) else _declared(env)
    update: dict[str, Any] = {"env_spec": layout.env_spec or declared.env_spec}
    if layout.table or layout.observation_space or not (declared.observation_space and declared.action_space):
        unused = ("--env was not used, because the data has its own columns and environment.",)
        given = layout.env_spec and not isinstance(env, Declared)
        return replace(
            data, layout=layout.model_copy(update=update), warnings=data.warnings + unused * bool(given)
        )
    arrays = {}
    for root, space in ("observation", declared.observation_space), ("action", declared.action_space):
        old, new = getattr(layout, f"{root}s"), declared_columns(leaves(space, "--env", root), "--env", root)
        if len(old) != len(new):
            raise InputError(
                f"The environment has {len(new)} {root} values and the data has {len(old)}. Pass --env with "
                "the environment that the data came from."
            )
        update |= {f"{root}s": new, f"{root}_space": space}
        for name in (f"{root}s", *["next_observations"] * (root == "observation")):
            arrays[name] = _converted(getattr(data, name), old, new)
    reading = {**data.reading, "columns": "by the environment's spaces"}
    return replace(data, layout=layout.model_copy(update=update), reading=reading, **arrays)  # type: ignore[arg-type]


def _converted(matrix: np.ndarray, old: Sequence[Column], new: Sequence[Column]) -> np.ndarray:
    result = matrix.copy() if any(column.kind == "category" for column in (*old, *new)) else matrix
    for i, (was, column) in enumerate(zip(old, new, strict=True)):
        x = matrix[:, i]
        if was.missing or any(isinstance(value, str) for value in was.values):
            raise InputError(f'"{was.name}" has gaps or text, which no space allows. Leave out --env.')
        if was.kind == "category":
            x = result[:, i] = np.array(was.values, np.float64)[x.astype(np.int64)]
        if column.kind != "number" and (wrong := x % 1 != 0).any():
            raise InputError(
                f'"{was.name}" holds {x[wrong][0]:g}, where the environment has whole numbers. Check --env.'
            )
        if column.kind == "category":
            # A space's values run on from the first.
            result[:, i] = codes = x - float(column.values[0])
            if (wrong := (codes < 0) | (codes >= len(column.values))).any():
                raise InputError(
                    f'"{was.name}" holds {x[wrong][0]:g}, which the environment does not allow. Check --env.'
                )
    return result
