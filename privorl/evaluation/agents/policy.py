"""A policy that was trained on a release, for use elsewhere. It takes and gives the data's own units."""

import io
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from privorl.data.layout import Column, Layout
from privorl.errors import InputError
from privorl.evaluation.agents.inputs import Actor
from privorl.runtime.files import creating, expanded
from privorl.runtime.quiet import silenced

FORMAT = 1


def _is_text(column: Column) -> bool:
    return any(isinstance(value, str) for value in column.values)


def _has_numeric_values(column: Column) -> bool:
    """Such a category enters and leaves the graph as its value. One of text stays its place in the list."""
    return column.kind == "category" and not _is_text(column)


class TrainedPolicy:
    """Call it with rows of the observations that are not hidden. Nothing in it comes from the real data."""

    def __init__(self, actor: Actor, layout: Layout, about: dict[str, Any]) -> None:
        self._graph, self._layout, self._about = _Graph(actor, layout), layout, about

    def __call__(self, observations: Any) -> np.ndarray:
        """An action for each row. One discrete action is a single value, as Gymnasium takes it."""
        columns, names = self._layout.observations, [column.name for column in self._layout.observations]
        if hasattr(observations, "columns") and set(names) <= set(observations.columns):
            observations = observations[names]
        rows = np.array(observations, object if any(map(_is_text, columns)) else None)
        rows = rows[:, None] if rows.ndim == 1 and len(columns) == 1 else rows
        if rows.ndim > 2:
            rows = rows.reshape(len(rows), -1)
        if rows.ndim != 2 or rows.shape[1] != len(columns):
            raise InputError(
                f"The observations have shape {rows.shape}. Give a row of {len(columns)} values for each, "
                "such as observation[None] for one."
            )
        for i, column in enumerate(columns):
            if _is_text(column):
                codes = {value: code for code, value in enumerate(column.values)}
                rows[:, i] = [codes.get(x, np.nan if x is None or x != x else -1) for x in rows[:, i]]
        try:
            inputs = torch.from_numpy(rows.astype(np.float64))
        except (TypeError, ValueError) as error:
            raise InputError(f"The observations are not all numbers: {error}.") from None
        with torch.no_grad():
            return self._named(self._graph(inputs).numpy())

    def _named(self, actions: np.ndarray) -> np.ndarray:
        columns = self._layout.actions
        if any(map(_is_text, columns)):
            actions = actions.astype(object)
            for i, column in enumerate(columns):
                if _is_text(column):
                    actions[:, i] = [column.values[int(code)] for code in actions[:, i]]
        elif all(c.kind != "number" for c in columns) and not (actions % 1).any():
            actions = actions.astype(np.int64)
        return actions[:, 0] if len(columns) == 1 and columns[0].kind == "category" else actions

    def save(self, path: str | os.PathLike[str]) -> Path:
        """As ONNX, with the scaling inside: "observations" in and "actions" out, both as rows of float64."""
        import onnx

        written, axes = io.BytesIO(), {"observations": {0: "rows"}, "actions": {0: "rows"}}
        with silenced():
            torch.onnx.export(
                self._graph,
                (torch.zeros((2, len(self._layout.observations)), dtype=torch.float64),),
                written,  # type: ignore[arg-type]
                input_names=["observations"],
                output_names=["actions"],
                dynamic_axes=axes,
                opset_version=17,
                dynamo=False,
            )
        model = onnx.load_from_string(written.getvalue())
        about = self._about | {role: _described(getattr(self._layout, role)) for role in axes}
        onnx.helper.set_model_props(model, {"privorl": json.dumps({"format": FORMAT, **about})})
        with creating(target := expanded(path)) as partial:
            partial.write_bytes(model.SerializeToString())
        return target


def _described(columns: Sequence[Column]) -> list[dict[str, Any]]:
    return [column.model_dump(include={"name", "kind", "values"}) for column in columns]


class _Graph(torch.nn.Module):
    """The actor, taking and giving a category's value where it uses a code."""

    def __init__(self, actor: Actor, layout: Layout) -> None:
        super().__init__()
        self.actor, self.layout = actor, layout
        # The exporter stores only the weights of a module's own children.
        self.networks = torch.nn.ModuleDict(actor.impl.modules.get_torch_modules()).requires_grad_(False)

    def forward(self, rows: Tensor) -> Tensor:
        actions = self.actor.act(_convert(rows, self.layout.observations, _codes))
        return _convert(actions, self.layout.actions, _values)


def _convert(rows: Tensor, columns: Sequence[Column], convert: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    if not any(map(_has_numeric_values, columns)):
        return rows
    parts = [rows[:, i] for i in range(len(columns))]
    for i, column in enumerate(columns):
        if _has_numeric_values(column):
            parts[i] = convert(parts[i], torch.from_numpy(np.array(column.values, np.float64)))
    return torch.stack(parts, 1)


def _codes(cells: Tensor, values: Tensor) -> Tensor:
    """-1 for a value that is not listed. A missing one stays NaN."""
    places = (cells[:, None] == values).double() * torch.arange(1, len(values) + 1, dtype=torch.float64)
    return places.sum(1) - 1 + 0 * cells


def _values(codes: Tensor, values: Tensor) -> Tensor:
    return values[codes.long()]
