"""Tables from data/studies.csv."""

from collections.abc import Callable, Iterable

import pandas as pd
from scoring.printing import table

from reporting.panels import UNION_EFFECT
from reporting.published import made_by

DRY_RUN = "dry run's seconds"


def _each(values: Iterable[float], form: Callable[[float], str]) -> str:
    return ", ".join(map(form, values))


def _by_case(frame: pd.DataFrame, title: str, measures: dict[str, tuple[str, str]]) -> str:
    def place(case: str) -> tuple[int, str]:
        return len(case) if case.isdigit() else 0, case

    rows = [
        [case, *(_each(own.value[own.measure == m], form.format) for m, (_, form) in measures.items())]
        for case, own in sorted(frame.groupby("case"), key=lambda group: place(group[0]))
    ]
    header = [title, *(name for name, _ in measures.values())]
    return table(header, rows).replace(" -0", " −0") + "\n\n" + made_by(frame)


def _pairs(frame: pd.DataFrame, first: str, second: str, titles: tuple[str, str]) -> str:
    """Rows whose measures are named `WHO: WHAT`. The ratio is the first's seconds over the second's."""
    rows = []
    for case, own in frame.groupby("case"):
        found = dict(zip(own.measure, own.value, strict=True))

        def both(what: str, found: dict[str, float] = found) -> str:
            return _each((found[k] for who in (first, second) if (k := f"{who}: {what}") in found), _whole)

        ratio = found[f"{first}: seconds"] / found[f"{second}: seconds"]
        rows.append([case, both("seconds"), f"{ratio:.1f}×", *map(both, ("CPU seconds", "MB", DRY_RUN))])
    header = [titles[0], "Seconds", titles[1], "CPU seconds", "Peak MB", "The dry run's seconds"]
    width = len(header) - all(not row[-1] for row in rows)
    return table(header[:width], [row[:width] for row in rows]) + "\n\n" + made_by(frame)


def _whole(value: float) -> str:
    return f"{value:.{int(value < 10)}f}"


def study_parts(rows: pd.DataFrame) -> dict[str, str]:
    studies = dict(list(rows.groupby("study")))
    score, share = ("Score", "{:.1f}"), "{:.0%}"
    likeness = {name: (name.title(), "{:.3f}") for name in ("marginal", "correlation")}
    effects = {UNION_EFFECT: ("Union effect", "{:.3f}"), "Mean error": ("Mean error", "{:.3f}")}
    layouts = {
        "sites": ("Sites", {"score": score, "step_error": ("Step error", "{:.3f}")}),
        "cohorts": ("Release", effects),
        "periods": ("Release", effects | likeness),
        "forecast": ("ε", {"share": ("Forecast share", share), "attack_rate": ("Attacker's rate", share)}),
        "functional-noise": ("Method", {"score": score}),
    }
    parts = {name: _by_case(studies[name], *layouts[name]) for name in layouts.keys() & studies}
    if "commands" in studies:
        (earlier,) = {measure.split(":")[0] for measure in studies["commands"].measure} - {"now"}
        parts["commands"] = _pairs(studies["commands"], earlier, "now", ("Command", "Speed-up"))
    if "loads" in studies:
        parts["loads"] = _pairs(studies["loads"], "heavy", "light", ("Load", "Ratio"))
    return parts
