"""Tables of an analyst's answers. Every release is shown, since a user gets one and not their mean."""

from collections.abc import Iterable

import pandas as pd
from scoring.panels import PANELS
from scoring.printing import figure, table

from reporting.published import PEER, Published, made_by

UNION_EFFECT = "Union effect on log wage, adjusted"
ABLATIONS = ("calibration=false", "tuning.shares.share=0")
FACTS = {"epsilon_spent": "ε spent", "cpu_seconds": "CPU seconds"}


def _each(values: Iterable[float]) -> str:
    return ", ".join(map(figure, values))


def panel_parts(present: Published) -> dict[str, str]:
    parts = {}
    tables = []
    for name in PANELS:
        cell = f"{name}_trajectory_10"
        real, ours = present.measures(name), present.measures(cell)
        if not ours:
            continue
        columns = {
            "Real": real,
            "privorl": ours,
            **{f"`{variant}`": present.measures(cell, variant) for variant in ABLATIONS},
            "mostlyai-engine": present.measures(cell, PEER),
        }
        columns = {title: found for title, found in columns.items() if found}
        rows = [
            [FACTS.get(measure, measure), *(_each(found.get(measure, [])) for found in columns.values())]
            for measure in (*real, *FACTS)
            if any(measure in found for found in columns.values())
        ]
        tables.append(table([f"`{name}`", *columns], rows))
        if name == "nlswork":
            parts["panel"] = (
                "In a survey of 4,711 women, union membership adds "
                f"{_each(real[UNION_EFFECT])} to the log wage.\n"
                f"Its synthetic releases give {_each(ours[UNION_EFFECT])}."
            )
    rows = pd.concat([present.of(f"{name}_trajectory_10") for name in PANELS])
    return parts | {"panels": "\n\n".join([*tables, made_by(rows)])}
