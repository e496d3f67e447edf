"""What an evaluation found, as data and in words."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from privorl.evaluation.measures import Measure
from privorl.evaluation.utility import AgentResult, SeedMean, Utility

FORMAT = 1
WARNING = "Not private: these results come straight from the real data. Do not publish them with the release."


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def with_interval(estimate: SeedMean | None) -> str:
    if estimate is None:
        return "-"
    spread = f" ± {number(estimate.interval[1] - estimate.mean)}" if estimate.interval else ""
    return number(estimate.mean) + spread


@dataclass(frozen=True)
class Evaluation:
    level: str
    utility: Utility
    fidelity: tuple[Measure, ...]
    notes: tuple[str, ...] = ()
    report: Path | None = None

    def verdict(self) -> list[str]:
        utility = self.utility
        lines = [self._judge(result) for result in utility.agents] or [
            f"No agent was trained. {utility.skipped}"
        ]
        judged = [measure for measure in self.fidelity if measure.close is not None]
        if off := [
            measure.definition.title.lower().replace("auc", "AUC") for measure in judged if not measure.close
        ]:
            lines.append(
                f"The synthetic data falls short on {len(off)} of {len(judged)} fidelity measures: "
                f"{', '.join(off)}."
            )
        elif judged:
            lines.append(f"The synthetic data is close to real data on all {len(judged)} fidelity measures.")
        return lines

    def _judge(self, result: AgentResult) -> str:
        agent = result.agent.upper()
        if self.utility.method == "fqe":
            caveat = "With no simulator, these are rough estimates."
            if result.share is None:
                caveat = "Even the real data's agent shows no clear gain, so these estimates prove little."
            return (
                f"{agent} trained on the synthetic data has an estimated value of "
                f"{number(result.synthetic.mean)}, against {number(result.real.mean)} on the real data and "
                f"{number(self.utility.baseline)} for the logged behaviour. {caveat}"
            )
        if result.share is None:
            return f"{agent} learns nothing even from the real data, so it cannot judge the synthetic data."
        return (
            f"{agent} trained on the synthetic data reaches {result.share:.0%} of its real-data score: "
            f"{with_interval(result.synthetic_normalised)} against {with_interval(result.real_normalised)}."
        )

    def to_dict(self) -> dict[str, Any]:
        fidelity = {m.name: asdict(m) | {"close": m.close} for m in self.fidelity}
        return {
            "format": FORMAT,
            "private": False,
            "warning": WARNING,
            "level": self.level,
            "verdict": self.verdict(),
            "utility": json.loads(json.dumps(asdict(self.utility))),
            "fidelity": {
                name: {k: v for k, v in row.items() if k != "name"} for name, row in fidelity.items()
            },
            "notes": list(self.notes),
            "report": self.report and str(self.report),
        }

    def summary(self) -> str:
        lines = [*self.verdict(), ""]
        if self.utility.agents:
            title = "Return" if self.utility.method == "simulator" else "Estimated value"
            lines.append(_row(title, "synthetic", "real"))
            for result in self.utility.agents:
                lines.append(
                    _row(result.agent.upper(), with_interval(result.synthetic), with_interval(result.real))
                )
            lines += [self.utility.scale, ""] if self.utility.scale else [""]
        public = any(measure.public_only is not None for measure in self.fidelity)
        lines.append(_row("Fidelity", "synthetic", "real vs real", "public only" if public else ""))
        for measure in self.fidelity:
            title, scores = measure.definition.title, (measure.synthetic, measure.real, measure.public_only)
            cells = ["" if score is None else f"{score:.3f}" for score in scores]
            lines.append(f"{title:<28}  {measure.skipped}" if measure.skipped else _row(title, *cells))
        lines += ["", *self.notes, *([f"Report: {self.report}"] if self.report else []), WARNING]
        return "\n".join(lines)


def _row(title: str, *cells: str) -> str:
    return (f"{title:<28}" + "".join(f"  {cell:<16}" for cell in cells)).rstrip()
