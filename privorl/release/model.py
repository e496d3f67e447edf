"""model.json, and what verify learns from it and the weights. Nothing here may import torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, model_validator

from privorl.config import Config
from privorl.data.layout import Layout
from privorl.model.calibration import Calibration
from privorl.model.encoding import MOST_NODES, Encoding
from privorl.model.estimates import Estimates
from privorl.model.tables import MOST_TABLES, Table
from privorl.privacy.plan import Mechanism
from privorl.release.dictionary import Times
from privorl.release.label import MODEL, strict_json
from privorl.release.weights import has_critic, read_weights
from privorl.rules import declared_analyses, declared_rules, parse_rule
from privorl.runtime.records import load_record

# Format 2 adds the columns' spans, the returns, the laws, the calibration and their settings.
# Format 3 adds tied times, own times, `keeps_strays`, memory, tables, the mechanisms and estimates.
MODEL_FORMAT = 3


class ModelCard(BaseModel, frozen=True, extra="forbid"):
    """model.json: what `sample` needs beside the weights."""

    encoding: Encoding
    config: Config
    warnings: tuple[str, ...]
    tables: tuple[Table, ...] = Field((), max_length=MOST_TABLES)
    calibration: Calibration | None = None
    estimates: Estimates = {}
    sites: int = 1
    # Those that made the model, so that a label cannot leave one out.
    mechanisms: tuple[Mechanism, ...] = ()

    @property
    def times(self) -> Times:
        return Times(self.encoding.own_times, self.encoding.ties)

    @model_validator(mode="after")
    def _calibration_fits(self) -> Self:
        if self.calibration:
            self.calibration.basis.check(len(self.encoding.layout.columns), self.config.level == "trajectory")
        return self

    @model_validator(mode="after")
    def _estimates_fit(self) -> Self:
        declared = {each.name: each.declared.coefficients for each in declared_analyses(self.encoding.layout)}
        if {name: tuple(found) for name, found in self.estimates.items()} != declared:
            raise ValueError("the estimates do not fit the schema's analyses")
        return self

    @model_validator(mode="after")
    def _columns_fit(self) -> Self:
        layout, laws = self.encoding.layout, self.encoding.laws
        if len(self.encoding.scales) != len(layout.columns):
            raise ValueError("the scales do not fit the columns")
        for table in self.tables:
            table.check(layout)
        for law in laws:
            parts = laws[0].columns, law.columns, law.centres, law.sizes, law.linear, law.square
            if len(set(map(len, parts))) > 1 or not set(law.columns) <= set(range(len(layout.observations))):
                raise ValueError("an equation does not fit the columns")
        return self

    @model_validator(mode="after")
    def _rules_fit(self) -> Self:
        layout = self.encoding.layout
        declared_rules(layout)  # which refuses faulty ones
        if any(parse_rule(text, layout).tree.size > MOST_NODES for text in self.encoding.rules):
            raise ValueError("a found rule is too long")
        return self


@dataclass(frozen=True)
class ModelFacts:
    """What a label has to agree with."""

    layout: Layout
    times: Times
    # As stored, without the defaults of later versions.
    settings: dict[str, Any]
    warnings: tuple[str, ...]
    steps_per_episode: float
    episodes_per_unit: float
    mechanisms: tuple[Mechanism, ...]
    # What shows the mechanisms of a model that does not list them. See earlier.needed_mechanisms.
    parts: set[str]
    sites: int
    estimates: Estimates


def open_model(release: Path) -> ModelFacts:
    """Raises unless the two files hold a model that can be sampled, and nothing else."""
    card = load_record(release / MODEL, ModelCard)
    stored, encoding = strict_json((release / MODEL).read_bytes()), card.encoding
    json.dumps(stored, allow_nan=False)  # a number such as 1e999 is read as infinity
    if not stored.keys() <= {"format", *ModelCard.model_fields}:
        raise ValueError(f"{MODEL} has other fields than its format")
    weights = read_weights(release, encoding, card.config)
    parts = {
        "observations": encoding.layout.observations,
        "critic": has_critic(weights),
        "rules": encoding.rules or encoding.times,
        "calibration": card.calibration,
    }
    return ModelFacts(
        layout=encoding.layout,
        times=card.times,
        settings=stored["config"],
        warnings=card.warnings,
        steps_per_episode=encoding.mean_length,
        episodes_per_unit=encoding.episodes_per_unit,
        mechanisms=card.mechanisms,
        parts={name for name, part in parts.items() if part},
        sites=card.sites,
        estimates=card.estimates,
    )
