"""The report's plots, as SVG files in data addresses. In an <img>, nothing in them can run."""

import warnings

import matplotlib

from privorl.data.episodes import Episodes
from privorl.data.frame import frames
from privorl.evaluation.agents.utility import Utility
from privorl.evaluation.comparisons.timelines import Timelines, has_timelines
from privorl.evaluation.report.plots import columns, people, rewards, time
from privorl.evaluation.report.plots.canvas import (
    STYLE,
    Picture,
)


def draw(
    utility: Utility, real: Episodes, synthetic: Episodes, public_only: Episodes | None, whole_episodes: bool
) -> dict[str, Picture | None]:
    sets = {"real": real, "synthetic": synthetic.recode(real.layout)}
    if public_only is not None:
        sets["public only"] = public_only.recode(real.layout)
    tables = dict(zip(sets, frames(*sets.values(), whole_episodes=whole_episodes), strict=True))
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        pictures = {"returns": rewards.agent_scores(utility)}
        if has_timelines(tables["real"]):
            timelines = {name: Timelines(frame) for name, frame in tables.items()}
            pictures["totals"] = people.totals(timelines)
            pictures["habits"] = people.habit_spreads(timelines)
            pictures["trends"] = time.trends(timelines)
            pictures["subgroup_trends"] = time.subgroup_trends(timelines)
        return pictures | {
            "rewards": rewards.rewards(tables),
            "marginals": columns.marginals(tables),
            "correlations": columns.correlations(tables),
            "paths": time.paths(tables),
            "tsne": columns.tsne(sets),
        }
