"""What an evaluation found, as data and in words."""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from privorl.errors import InputError
from privorl.evaluation.agents.experiment import AgentResult
from privorl.evaluation.agents.inputs import Actor
from privorl.evaluation.agents.training import letters
from privorl.evaluation.agents.utility import Recipe, Utility
from privorl.evaluation.comparisons.comparison import Comparison
from privorl.evaluation.comparisons.measures import Measure
from privorl.evaluation.report.findings import Finding, find, leading
from privorl.evaluation.report.wording import (
    PASTE,
    WARNING,
    listed,
    number,
    percent,
    share_cell,
    share_range,
    with_interval,
)
from privorl.evaluation.rules import BrokenRule
from privorl.runtime.notebook import Shown
from privorl.text import printable, show

if TYPE_CHECKING:
    from privorl.evaluation.agents.policy import TrainedPolicy

FORMAT = 1
# Rows of each table on a terminal.
SHOWN = 8


@dataclass(frozen=True)
class Evaluation(Shown):
    level: str
    utility: Utility
    fidelity: tuple[Measure, ...]
    notes: tuple[str, ...] = ()
    report: Path | None = None
    comparisons: tuple[Comparison, ...] = ()
    broken_rules: tuple[BrokenRule, ...] = ()
    # "people" where each episode is one person.
    episodes: str = "episodes"
    recipe: Recipe | None = field(default=None, repr=False, compare=False)
    # The release's terms, which a saved policy carries.
    guarantee: dict[str, Any] = field(default_factory=dict, repr=False)

    def policy(self, agent: str | None = None, seed: int = 0) -> "TrainedPolicy":
        """The first agent, or the one named, as trained on the synthetic data.

        It has the release's guarantee. Training is repeated from the seed, so it takes some seconds.
        """
        from privorl.evaluation.agents.policy import TrainedPolicy

        if self.recipe is None:
            raise InputError(f"No agent was trained, so there is no policy. {self.utility.skipped}")
        agents = self.recipe.agents
        found = [a for a in agents if agent is None or letters(a.name) == letters(str(agent))]
        if not found:
            raise InputError(f'"{agent}" was not trained. Choose from {", ".join(a.name for a in agents)}.')
        if found[0].needs_episodes:
            raise InputError(
                f"{found[0].name} acts on a history, and not on one observation. Choose another."
            )
        actor = self.recipe.train(found[0], seed)
        assert isinstance(actor, Actor)
        return TrainedPolicy(actor, self.recipe.synthetic.layout, {"agent": found[0].name, **self.guarantee})

    @property
    def adjustments(self) -> dict[str, str]:
        """What each kind of regression holds fixed, in words."""
        within = f"within {self.episodes}"
        return {
            "state": "adjusted for the state",
            "within": within,
            "baseline": "adjusted for the first state",
        }

    @cached_property
    def findings(self) -> list[Finding]:
        """The worst first."""
        return find(self.comparisons, self.broken_rules, self.fidelity, self.adjustments)

    def verdict(self) -> list[str]:
        return [*(finding.text for finding in leading(self.findings)), *self.overall()]

    def overall(self) -> list[str]:
        """The verdict after its findings."""
        if not self.findings:
            return [*self._no_findings(), *self._scores()]
        return [*self._scores(), *filter(None, [self.other_findings])]

    @property
    def other_findings(self) -> str | None:
        """One sentence for all those that do not lead."""
        if not (rest := [finding for finding in self.findings if finding not in leading(self.findings)]):
            return None
        columns = listed([*dict.fromkeys(show(name) for finding in rest for name in finding.columns)])
        kind = "minor" if all(finding.minor for finding in rest) else "more"
        count = f"One {kind} finding concerns" if len(rest) == 1 else f"{len(rest)} {kind} findings concern"
        return f"{count} {columns}."

    def _no_findings(self) -> list[str]:
        if not (compared := sum(c.synthetic is not None for c in self.comparisons)):
            return ["There are too few people or episodes to compare effects, subgroups or distributions."]
        return [
            f"None of {compared:,} comparisons differs clearly and by enough to matter, "
            "and no rule of the real data is clearly broken in 1% of rows. Wide intervals can hide a fault."
        ]

    def _scores(self) -> list[str]:
        utility = self.utility
        lines = [self._judge(result) for result in utility.agents] or [
            f"No agent was trained. {utility.skipped}"
        ]
        judged = [measure for measure in self.fidelity if measure.close is not None]
        short = [m.definition.title.lower().replace("auc", "AUC") for m in judged if not m.close]
        if short:
            lines.append(
                f"The synthetic data falls short on {len(short)} of {len(judged)} fidelity measures: "
                f"{', '.join(short)}."
            )
        elif judged and leading(self.findings):
            lines.append(f"The {len(judged)} fidelity measures are too coarse to show these faults.")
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
        count, interval = len(result.real.seeds), result.share_interval
        seeds = "1 seed" if count == 1 else f"{count} seeds"
        if interval and not result.undecided:
            return (
                f"{agent} trained on the synthetic data reaches {result.share:.0%} of its real-data score "
                f"(95% interval {share_range(interval)}, over {seeds})."
            )
        reach = f"anywhere from {share_range(interval)}" if interval else "any share"
        return (
            f"With {seeds}, {agent} cannot tell whether the synthetic data is good or bad: trained on it, "
            f"it may reach {reach} of its real-data score. For an answer, raise --seeds."
        )

    def to_dict(self) -> dict[str, Any]:
        fidelity = {m.name: asdict(m) | {"close": m.close} for m in self.fidelity}
        return {
            "format": FORMAT,
            "private": False,
            "warning": WARNING,
            "run_id": self.guarantee.get("run_id"),
            "level": self.level,
            "verdict": self.verdict(),
            "findings": [
                {"topic": f.topic, "columns": list(f.columns), "text": f.text} for f in self.findings
            ],
            "utility": json.loads(json.dumps(asdict(self.utility))),
            "fidelity": {
                name: {k: v for k, v in row.items() if k not in ("name", "lead", "columns")}
                for name, row in fidelity.items()
            },
            "classifier_columns": {name: share for m in self.fidelity for name, share in m.lead},
            "comparisons": [_stored(c) for c in self.comparisons],
            # The released name of this key.
            "laws": [
                asdict(rule) | {"columns": list(rule.columns), "matters": rule.matters}
                for rule in self.broken_rules
            ],
            "notes": list(self.notes),
            "report": self.report and str(self.report),
        }

    def summary(self) -> str:
        lines = [*self.verdict(), "", *self._effects(), *self._rules()]
        if self.utility.agents:
            title = "Return" if self.utility.method == "simulator" else "Estimated value"
            lines.append(_row(title, "synthetic", "real", "share"))
            for result in self.utility.agents:
                scores = with_interval(result.synthetic), with_interval(result.real)
                lines.append(_row(result.agent.upper(), *scores, share_cell(result)))
            lines += [self.utility.scale, ""] if self.utility.scale else [""]
        public = any(measure.public_only is not None for measure in self.fidelity)
        lines.append(_row("Fidelity", "synthetic", "real vs real", "public only" if public else ""))
        for measure in self.fidelity:
            title, figures = measure.definition.title, (measure.synthetic, measure.real, measure.public_only)
            cells = ["" if score is None else f"{score:.3f}" for score in figures]
            lines.append(f"{title:<28}  {measure.skipped}" if measure.skipped else _row(title, *cells))
        lines += ["", *self.notes, *([f"Report: {self.report}"] if self.report else []), WARNING]
        # Names and values come from the user's file, which must not steer the terminal.
        return "\n".join(map(printable, lines))

    def _effects(self) -> list[str]:
        effects = sorted((c for c in self.comparisons if c.kind == "effect"), key=lambda c: not c.differs)
        if not effects:
            return []
        lines = ["Effects, with 95% intervals", _cells("synthetic", "real").rstrip()]
        for c in effects[:SHOWN]:
            cells = _cells(with_interval(c.synthetic), with_interval(c.real))
            lines.append(f"{cells}    {c.by} on {c.outcome}, {self.adjustments[str(c.adjusted)]}")
        return [*lines, ""]

    def _rules(self) -> list[str]:
        lines = [f"  {percent(rule.synthetic):>5}  {rule.breach}" for rule in self.broken_rules[:SHOWN]]
        if paste := [
            f"  {line}" for line in dict.fromkeys(rule.line for rule in self.broken_rules[:SHOWN]) if line
        ]:
            lines += [PASTE, *paste]
        return ["Synthetic rows that break a rule of the real data", *lines, ""] if lines else []


def _stored(c: Comparison) -> dict[str, Any]:
    both = {"real": c.real, "synthetic": c.synthetic}
    result = asdict(c) | {
        key: e and {"value": e.value, "interval": list(e.interval)} for key, e in both.items()
    }
    return {key: value for key, value in result.items() if key not in ("scale", "share", "p_value")}


def _cells(*cells: str) -> str:
    return "".join(f"  {cell:<16}" for cell in cells)


def _row(title: str, *cells: str) -> str:
    return f"{title:<28}{_cells(*cells)}".rstrip()
