"""Tables of an analyst's answers. Every release is shown, since a user gets one and not their mean."""

from collections.abc import Iterable

from scoring.panels import PANELS
from scoring.printing import figure, table

from reporting.published import Published, made_by

UNION_EFFECT = "Union effect on log wage, adjusted"
FACTS = {"epsilon_spent": "ε spent", "cpu_seconds": "CPU seconds"}


def _each(values: Iterable[float]) -> str:
    return ", ".join(map(figure, values))


def panel_parts(present: Published, earlier: Published) -> dict[str, str]:
    """An answer needs no agent, so earlier releases serve where the present revision has none."""
    parts = {}
    tables = []
    for name in PANELS:
        cell = f"{name}_trajectory_10"
        results = present if present.measures(cell) else earlier
        real, ours = results.measures(name), results.measures(cell)
        if not ours:
            continue
        columns = {"Real": real, "privorl": ours, "mostlyai-engine": earlier.measures(cell, "mostlyai")}
        columns = {title: found for title, found in columns.items() if found}
        rows = [
            [FACTS.get(measure, measure), *(_each(found.get(measure, [])) for found in columns.values())]
            for measure in (*real, *FACTS)
            if any(measure in found for found in columns.values())
        ]
        tables += [table([f"`{name}`", *columns], rows), made_by(results.of(cell))]
        if name == "nlswork":
            parts["panel"] = (
                f"On a wage panel of 4,711 women, the real union effect is {_each(real[UNION_EFFECT])}, "
                f"and the synthetic one {_each(ours[UNION_EFFECT])}."
            )
    return parts | {"panels": "\n\n".join(tables)}
