"""`forecast`: what each ε would buy and risk, tried on a stand-in that is already public."""

import base64
import contextlib
import io
import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from privorl import sources
from privorl.data.episodes import Episodes, as_transitions
from privorl.data.limits import check_size
from privorl.data.options import Options
from privorl.errors import InputError
from privorl.evaluation.agents.training import find_agent
from privorl.evaluation.agents.utility import by_fqe, in_simulator
from privorl.evaluation.comparisons import fidelity
from privorl.evaluation.evaluate import NO_ENV, check_counts, find_simulator
from privorl.method.encoding.measure import NoRangeError
from privorl.privacy.plan import Unit
from privorl.privacy.units import Units
from privorl.release.guarantee import FALSE_POSITIVE_RATE, attack_curve
from privorl.release.wording import NOUNS
from privorl.run.job import check_whole, earlier_release, prepare
from privorl.run.refusals import refuse_hopeless
from privorl.run.trial import trial
from privorl.runtime.cluster import choose_device
from privorl.runtime.files import creating, expanded, refuse_existing
from privorl.runtime.notebook import as_html
from privorl.runtime.progress import say

CAVEAT = (
    "No budget was charged, so the stand-in must be public. The attacker's rate carries over to your data. "
    "Utility does so only as far as your data is like the stand-in, and it varies from run to run."
)
LINES = {
    "share": ("The agent's share of its stand-in score", "#2a78d6"),
    "marginal": ("Likeness of marginals", "#1baf7a"),
    "correlation": ("Likeness of correlations", "#52514e"),
}


@dataclass(frozen=True)
class Point:
    """One synthesis run."""

    epsilon: float
    # None, as are the rest, where the run would be refused.
    attack_rate: float | None
    share: float | None
    marginal: float | None
    correlation: float | None
    # Why `synthesize` would refuse this run.
    refused: str | None = None


@dataclass(frozen=True)
class Forecast:
    unit: Unit
    units: int
    points: tuple[Point, ...]
    plot: Path
    image: bytes = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        points = [asdict(point) for point in self.points]
        about = {"unit": self.unit, "units": self.units, "false_positive_rate": FALSE_POSITIVE_RATE}
        return about | {"points": points, "plot": str(self.plot), "caveat": CAVEAT}

    def summary(self) -> str:
        lines = [f"Forecast for {self.units:,} units, each one {NOUNS[self.unit]}."]
        rows = [["ε", "Attacker's rate", "Agent's share", "Marginals", "Correlations"]]
        for p in self.points:
            if p.attack_rate is None:
                rows.append([f"{p.epsilon:g}", "would be refused"])
                continue
            share = "-" if p.share is None else f"{p.share:.0%}"
            likeness = ("-" if x is None else f"{x:.3f}" for x in (p.marginal, p.correlation))
            rows.append([f"{p.epsilon:g}", f"{p.attack_rate:.1%}", share, *likeness])
        lines += ["".join(f"{cell:<17}" for cell in row).rstrip() for row in rows]
        lines += dict.fromkeys(p.refused for p in self.points if p.refused)
        rate = f"No test finds more than the attacker's rate, at {FALSE_POSITIVE_RATE:.0%} false positives."
        return "\n".join([*lines, rate, CAVEAT, f"Plot: {self.plot}"])

    def _repr_html_(self) -> str:
        image = base64.b64encode(self.image).decode()
        picture = f'<img alt="Utility and risk against ε" src="data:image/png;base64,{image}">'
        return as_html(self.summary()) + picture


def forecast(
    standin: Any,
    *,
    level: str,
    eps: float | Sequence[float],
    units: int | None = None,
    delta: float | None = None,
    schema: Any = None,
    ends: str | int | None = None,
    finals: str | None = None,
    actions: str | None = None,
    precision: int | None = None,
    person: str | None = None,
    names: str | None = None,
    shifted: str | None = None,
    env: Any = None,
    config: Any = None,
    steps: int | None = None,
    agent: Any = None,
    seeds: int = 1,
    updates: int | None = None,
    no_agents: bool = False,
    device: str = "auto",
    out: str | Path | None = None,
) -> Forecast:
    """Synthesizes the stand-in, grown or cut to `units`, at each ε, as `privorl forecast` does."""
    check_whole("units", units, 1)
    check_counts(seeds, updates)
    budgets = list(dict.fromkeys(np.ravel(np.array(eps, object)).tolist()))
    if not budgets or not all(isinstance(x, int | float) and math.isfinite(x) for x in budgets):
        raise InputError("Give --eps one or more finite numbers, such as --eps 1 --eps 10.")
    plot, where = _place(out), choose_device(device)
    spaces = None if isinstance(env, str) and env.lower() == NO_ENV else env
    reading = Options.among(locals(), env=spaces, sensitive=False)
    data, release = sources.read(standin, schema, reading), earlier_release(standin)
    if release and release.unit == "person" and data.people is None:
        data = replace(data, people=np.arange(len(data)))
    if level == "trajectory" and release and data.lengths.max() == 1 and data.layout.max_steps != 1:
        raise InputError(
            "The stand-in has separate transitions. Use --level transition, or one with episodes."
        )
    jobs = [prepare(data, level, x, delta, None, None, Options(), config, steps) for x in sorted(budgets)]
    unit, whole = jobs[0].budget.unit, level == "trajectory"
    data = resized(jobs[0].data, unit, units, np.random.default_rng(0))
    # A release's spec names code to import, so there the simulator has to be named.
    simulator = None if no_agents or (release and env is None) else find_simulator(env, data)[0]
    if not no_agents and data.layout.actions:
        # A wrong name is refused now, and not after the first synthesis.
        find_agent(agent, simulator.bounded_actions() if simulator else data.layout.actions)
    settings: dict[str, Any] = {"agents": [agent], "seeds": 1, "updates": updates, "whole_episodes": whole}

    def share(synthetic: Episodes) -> float | None:
        if no_agents:
            return None
        utility = (
            in_simulator(data, synthetic, simulator, **settings)
            if simulator
            else by_fqe(data, synthetic, **settings)
        )[0]
        return utility.agents[0].share if utility.agents else None

    points = []
    with simulator or contextlib.nullcontext():
        for job, seed in itertools.product(jobs, range(seeds)):
            say(f"Trying ε = {job.budget.epsilon:g}")
            try:
                refuse_hopeless(sized := replace(job, data=data))
                synthetic, plan = trial(sized, seed, where)
            except InputError as error:
                reason = error.without_resuming if isinstance(error, NoRangeError) else str(error)
                points.append(Point(job.budget.epsilon, None, None, None, None, refused=reason))
                continue
            recoded = synthetic.recode(data.layout)
            scores = fidelity.marginal(data, recoded), fidelity.correlation(data, recoded)
            marginal, correlation = (score if math.isfinite(score) else None for score in scores)
            rate = attack_curve(plan)(FALSE_POSITIVE_RATE)
            points.append(Point(job.budget.epsilon, rate, share(synthetic), marginal, correlation))
    image = _draw(points, plot.suffix[1:].lower())
    with creating(plot) as path:
        path.write_bytes(image)
    return Forecast(unit, len(Units(data, unit)), tuple(points), plot, _draw(points, "png"))


def resized(data: Episodes, unit: Unit, count: int | None, rng: np.random.Generator) -> Episodes:
    """Whole copies, and then a random part. The noise is as for that many units, but the variety is not."""
    have = len(Units(data, unit))
    if count is None or count == have:
        return data
    check_size("--units", round(data.steps * count / have), len(data.layout.columns) - 1)
    chosen = np.r_[np.tile(np.arange(have), count // have), np.sort(rng.permutation(have)[: count % have])]
    if unit != "person":
        return (as_transitions(data) if unit == "transition" else data).select(chosen)
    assert data.people is not None
    first = np.append(np.flatnonzero(np.diff(data.people, prepend=-1)), len(data))
    sizes = np.diff(first)[chosen]
    episodes = np.repeat(first[chosen] - sizes.cumsum() + sizes, sizes) + np.arange(sizes.sum())
    return replace(data.select(episodes), people=np.repeat(np.arange(count), sizes), person_ids=None)


def _place(out: str | Path | None) -> Path:
    if out is None:
        paths = (Path("runs", "forecast.png" if n == 1 else f"forecast-{n}.png") for n in itertools.count(1))
        return next(path for path in paths if not path.exists())
    if (path := expanded(out)).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--out is {out}. Name a file that ends in .png, .svg or .pdf.")
    refuse_existing(path)
    return path


def _draw(points: Sequence[Point], format: str) -> bytes:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    (utility, risk), budgets = figure.subplots(1, 2, sharex=True), sorted({p.epsilon for p in points})

    def line(axes: Any, name: str, label: str | None, colour: str) -> None:
        if known := [(p.epsilon, getattr(p, name)) for p in points if getattr(p, name) is not None]:
            means = {x: np.mean([y for at, y in known if at == x]) for x, _ in known}
            axes.plot(list(means), list(means.values()), color=colour, label=label)
            axes.plot(*zip(*known, strict=True), "o", color=colour, markersize=5)

    utility.set_xlim(budgets[0] / 1.3, budgets[-1] * 1.3)
    for name, (label, colour) in LINES.items():
        line(utility, name, label, colour)
    line(risk, "attack_rate", None, "#eb6834")
    titles = "Utility", f"The attacker's rate at {FALSE_POSITIVE_RATE:.0%} false positives, at most"
    for axes, title in zip((utility, risk), titles, strict=True):
        low, high = axes.get_ylim()
        axes.set(title=title, xscale="log", xlabel="ε", ylim=(min(low, 0), max(high, 1.03)))
        axes.set_xticks(budgets, [f"{x:g}" for x in budgets])
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
    if utility.lines:
        utility.legend(frameon=False, loc="lower right")
    figure.savefig(image := io.BytesIO(), format=format, dpi=120)
    return image.getvalue()
