"""Tables of agents' scores and of fidelity."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
from scoring.cells import FULL, parse_cell
from scoring.inference import split_noise
from scoring.panels import PANELS
from scoring.printing import table
from scoring.sides import DEFAULT

from reporting.published import Published, made_by

MAZE, BARE_MAZE = "maze-medium_trajectory_10", "maze-medium_trajectory_10_no-public"
MAZE_STEPS, PENDULUM = "maze-medium_transition_10", "pendulum_trajectory_10"
SCORED = [cell for cell in FULL if parse_cell(cell).task not in PANELS]
SCORED += ["halfcheetah_transition_10"]
MEASURES = {
    "marginal": ("Marginal", "{:.3f}"),
    "correlation": ("Correlation", "{:.3f}"),
    "in_wall": ("In a wall", "{:.1%}"),
    "missed_endings": ("Missed endings", "{:.2%}"),
    "step_error": ("Step error", "{:.3f}"),
    "true_reward_error": ("Reward error", "{:.2f}"),
    "true_rich_reward_error": ("In the richest states", "{:.2f}"),
    "coverage": ("Coverage", "{:.2f}"),
    "diversity": ("Diversity", "{:.2f}"),
    "outside_support": ("Outside", "{:.1%}"),
    "length_distribution": ("Lengths", "{:.2f}"),
    "return_distribution": ("Returns", "{:.2f}"),
    "cpu_seconds": ("CPU seconds", "{:.0f}"),
}
HEADLINE = {
    "Pendulum, 500 episodes from d3rlpy": PENDULUM,
    "CartPole, 1,582 episodes from d3rlpy": "cartpole_trajectory_10",
    "`acrobot`, 1,000 episodes": "acrobot_trajectory_10",
    "`hopper`, 1,500 episodes": "hopper_trajectory_10",
    "`walker`, 2,000 episodes": "walker_trajectory_10",
    "`reacher`, 2,000 episodes, never tuned on": "reacher_trajectory_10",
    "`maze-medium`, 5,000 episodes": BARE_MAZE,
}
LIMITS = {
    "Pendulum at ε = 3": "pendulum_trajectory_3",
    "`maze-large` at transition level": "maze-large_transition_10",
    "CartPole at ε = 3": "cartpole_trajectory_3",
    "HalfCheetah at transition level": "halfcheetah_transition_10",
}


@dataclass(frozen=True)
class Row:
    cell: str
    variant: str = DEFAULT


BASELINES = [
    *(Row(MAZE_STEPS, v) for v in (DEFAULT, "mst", "aim", "pate-gan", "pate-gan-pretrained", "privsyn")),
    *(Row(MAZE, variant) for variant in (DEFAULT, "dp-transformer")),
]


def _score_columns(results: Published, row: Row) -> dict[str, str]:
    scores, shares = (of(row.cell, row.variant) for of in (results.scores, results.shares))
    columns = {
        "Releases": str(len(scores)),
        "Real score": f"{results.scores(parse_cell(row.cell).task).mean():.1f}",
        "Score": f"{scores.mean():.1f}",
        "Of real": f"{shares.mean():.0f}%",
        "Worst release": f"{shares.mean(1).min():.0f}%" if len(shares) > 1 else "",
    }
    if min(shares.shape) > 1:
        noise = split_noise(shares)
        columns |= {"Noise of synthesis": f"{noise.synthesis:.1f}", "Noise of agents": f"{noise.agents:.1f}"}
    return columns


def _table(
    results: Published,
    rows: Sequence[Row],
    measures: Sequence[str],
    scores: bool = True,
    methods: bool = True,
) -> str:
    if not rows:
        return "None."
    lines = []
    for row in rows:
        line = {"Cell": f"`{row.cell}`"}
        if methods:
            line["Method"] = f"`{row.variant}`"
        if scores:
            line |= _score_columns(results, row)
        found = results.measures(row.cell, row.variant)
        for name in measures:
            title, form = MEASURES[name]
            line[title] = form.format(found[name].mean()) if name in found else ""
        lines.append(line)
    frame = pd.DataFrame(lines).fillna("")
    frame = frame.loc[:, (frame != "").any()]
    revisions = made_by(pd.concat([results.of(row.cell, row.variant) for row in rows]))
    return table(list(frame), frame.to_numpy().tolist()) + "\n\n" + revisions


def _headline(results: Published) -> str:
    titles = ["Real score", "Score", "Of real", "Worst release"]
    rows = []
    for name, cell in HEADLINE.items():
        columns = _score_columns(results, Row(cell)) if len(results.scores(cell)) else {}
        rows.append([name, *(columns.get(title, "not run") for title in titles)])
    return table(["Data", *titles], rows)


def _limits(results: Published) -> str:
    kept = [
        f"{name} keeps {shares.mean():.0f}% (at worst {shares.mean(1).min():.0f}%)"
        for name, cell in LIMITS.items()
        if len(shares := results.shares(cell))
    ]
    text = f"- Small budgets and harder tasks can cost more. Of the real score, {', '.join(kept)}."
    return textwrap.fill(text, 118, subsequent_indent="  ", break_on_hyphens=False)


def utility_parts(present: Published) -> dict[str, str]:
    run = [Row(cell) for cell in SCORED if len(present.scores(cell))]
    truth = ["step_error", "true_reward_error", "true_rich_reward_error", "in_wall"]
    episodes = ["length_distribution", "return_distribution"]
    likeness = ["coverage", "outside_support", "marginal", "correlation"]
    return {
        "headline": _headline(present),
        "limits": _limits(present),
        "scores": _table(present, run, [], methods=False),
        "fidelity": _table(
            present, run, [*truth, *likeness, *episodes, "cpu_seconds"], scores=False, methods=False
        ),
        "baselines": _table(present, BASELINES, ["marginal", "correlation", "in_wall", "step_error"]),
    }
