"""Several runs' evaluations in one table."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from privorl.errors import InputError
from privorl.evaluation.comparisons.measures import DEFINITIONS
from privorl.evaluation.report.findings import leading
from privorl.evaluation.report.page import write_report
from privorl.evaluation.report.result import Evaluation
from privorl.evaluation.report.wording import (
    WARNING,
    share_cell,
    with_interval,
)
from privorl.run.folder import Run
from privorl.runtime.files import resolved
from privorl.text import printable

FORMAT = 1
CHOOSING = (
    "Choosing a run by these results uses the real data outside the guarantee, and the runs' budgets add up."
)
STYLE = (
    "body{font:15px/1.5 system-ui,sans-serif;max-width:70em;margin:2em auto;padding:0 1em}"
    "table{border-collapse:collapse}th,td{padding:.3em .8em;border-bottom:1px solid #8884;text-align:left}"
)


@dataclass(frozen=True)
class SideBySide:
    runs: tuple[Run, ...]
    results: tuple[Evaluation, ...]
    report: Path

    def __getitem__(self, index: int) -> Evaluation:
        return self.results[index]

    def __len__(self) -> int:
        return len(self.results)

    def _rows(self) -> list[list[str]]:
        rows = [["", *(str(run.path) for run in self.runs)]]
        rows.append(["Guarantee", *(run.label.terms for run in self.runs)])
        rows.append(["Level, unit", *(f"{run.level}, {run.label.unit}" for run in self.runs)])
        agents = [{a.agent.upper(): a for a in result.utility.agents} for result in self.results]
        for name in dict.fromkeys(name for own in agents for name in own):
            found = [own.get(name) for own in agents]
            rows.append([f"{name}, synthetic", *(with_interval(a.synthetic if a else None) for a in found)])
            rows.append([f"{name}, real", *(with_interval(a.real if a else None) for a in found)])
            rows.append([f"{name}, share", *map(share_cell, found)])
        for name, definition in DEFINITIONS.items():
            measures = [next(m for m in result.fidelity if m.name == name) for result in self.results]
            cells = (
                "-" if m.synthetic is None else f"{m.synthetic:.3f}{' (close)' * bool(m.close)}"
                for m in measures
            )
            rows.append([definition.title, *cells])
        return [*rows, ["Findings", *(str(len(result.findings)) for result in self.results)]]

    def summary(self) -> str:
        rows = [[*map(printable, row)] for row in self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, "", f"Report: {printable(self.report)}", WARNING, CHOOSING])

    def to_dict(self) -> dict[str, Any]:
        pairs = zip(self.runs, self.results, strict=True)
        runs = [
            {"run": str(run.path), "epsilon": run.label.epsilon} | result.to_dict() for run, result in pairs
        ]
        return {
            "format": FORMAT,
            "private": False,
            "warning": WARNING,
            "runs": runs,
            "report": str(self.report),
        }

    def _repr_html_(self) -> str:
        def tagged(tag: str, texts: Sequence[object]) -> str:
            return "".join(f"<{tag}>{html.escape(str(text))}</{tag}>" for text in texts)

        header, *rows = self._rows()
        body = "".join(f"<tr>{tagged('th', row[:1])}{tagged('td', row[1:])}</tr>" for row in rows)
        parts = [
            tagged("p", [f"{WARNING} {CHOOSING}"]),
            f"<table><tr>{tagged('th', header)}</tr>{body}</table>",
        ]
        for run, result in zip(self.runs, self.results, strict=True):
            texts = [
                *(finding.text for finding in leading(result.findings)),
                *result.overall(),
                *result.notes,
            ]
            parts += [tagged("h2", [run.path]), f"<ul>{tagged('li', texts)}</ul>"]
            parts.append(tagged("p", [f"Its full report is {result.report}."]))
        return "\n".join(parts)


def distinct_runs(given: Any) -> list[Run]:
    if not isinstance(given, list | tuple) or not given:
        raise InputError("Give evaluate a run's folder, or a list of them.")
    runs = [Run(Path(run)) for run in given]
    if len({resolved(run.path) for run in runs}) < len(runs):
        raise InputError("A run is given twice. Give each once.")
    return runs


def side_by_side(runs: Sequence[Run], results: Sequence[Evaluation]) -> SideBySide:
    """The report goes into the first run's owner/ folder."""
    result = SideBySide(tuple(runs), tuple(results), runs[0].owner / "comparison.html")
    head = f'<meta charset="utf-8"><title>Runs side by side</title><style>{STYLE}</style>'
    body = f"<h1>Runs side by side</h1>\n{result._repr_html_()}"
    write_report(runs[0], result.report.name, f'<!doctype html>\n<html lang="en">{head}\n{body}\n</html>\n')
    return result
