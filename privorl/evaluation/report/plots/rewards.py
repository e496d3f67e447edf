"""Plots of the reward over the columns that decide it, and of the agents' scores."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import rankdata
from sklearn.ensemble import ExtraTreesRegressor

from privorl.data.frame import Frame
from privorl.data.rows import subsample
from privorl.evaluation.agents.utility import Utility
from privorl.evaluation.report.plots.canvas import (
    COLOURS,
    WIDTH,
    Frames,
    Picture,
    add_legend,
    as_picture,
    new_figure,
    set_ticks,
    short_text,
)

# The most columns to draw the reward over, and the least importance of one, as a share of the first's.
MAX_DECIDING, LEAST_DECIDING = 3, 0.05
REWARD_POINTS, REWARD_BINS = 4000, 40


def agent_scores(utility: Utility) -> Picture | None:
    if not utility.agents or utility.baseline is None:
        return None
    figure, [[axes]] = new_figure(1.2 + 0.6 * len(utility.agents))
    for row, result in enumerate(utility.agents):
        for name, y in ("synthetic", row - 0.15), ("real", row + 0.15):
            score, colour = getattr(result, name), COLOURS[name]
            axes.plot(score.seeds, [y] * len(score.seeds), "o", color=colour, label=None if row else name)
            if score.interval:
                axes.plot(score.interval, [y, y], color=colour, lw=6, alpha=0.25)
    simulated = utility.method == "simulator"
    axes.axvline(utility.baseline, color="#555", ls=":", label="score 0" if simulated else "logged behaviour")
    axes.set_yticks(range(len(utility.agents)), [result.agent.upper() for result in utility.agents])
    axes.set(ylim=(len(utility.agents) - 0.5, -0.5), xlabel="return" if simulated else "estimated value")
    add_legend(figure, axes)
    return as_picture(figure, "Returns", "A dot is one seed's agent. A band is the 95% interval of the mean.")


def _deciding(real: Frame, reward: int) -> list[int]:
    """The columns that a forest leans on most to predict the real reward, from the most down."""
    inputs = [i for i in real.where("time", "observation", "action") if np.isfinite(real.values[:, i]).any()]
    rows = real.values[np.isfinite(real.values[:, reward])]
    rows = rows[subsample(len(rows), REWARD_POINTS)]
    if not inputs or not len(rows):
        return []
    forest = ExtraTreesRegressor(20, min_samples_leaf=5, random_state=0)
    # Ranks, since the trees work in float32, and dates and large numbers do not fit it.
    ranks = np.nan_to_num(rankdata(rows[:, inputs], axis=0, nan_policy="omit"))
    weights = forest.fit(ranks, rows[:, reward]).feature_importances_
    best = np.argsort(-weights)[:MAX_DECIDING]
    return [inputs[at] for at in best if weights[at] > LEAST_DECIDING * weights.max()]


def _edges(values: np.ndarray, bins: int) -> np.ndarray:
    """Equal bins over nearly all the values, or one for each value where they are few."""
    values = values[np.isfinite(values)]
    if len(distinct := np.unique(values)) <= bins:
        half = np.diff(distinct).min() / 2 if len(distinct) > 1 else 0.5
        return np.append(distinct - half, distinct[-1] + half)
    low, high = np.quantile(values, [0.001, 0.999])
    if low == high:
        low, high = distinct[0], distinct[-1]
    return np.linspace(low, high, bins + 1)


def _reward_profile(axes: Axes, pair: Frames, column: int, reward: int) -> None:
    edges = _edges(np.concatenate([frame.values[:, column] for frame in pair.values()]), REWARD_BINS)
    for name, frame in pair.items():
        x, y = frame.values[:, [column, reward]][np.isfinite(frame.values[:, [column, reward]]).all(1)].T
        some, bins = subsample(len(x), REWARD_POINTS), edges.searchsorted(x)
        axes.plot(x[some], y[some], ".", ms=2, alpha=0.3, mew=0, color=COLOURS[name], rasterized=True)
        means = np.reshape([(x[bins == at].mean(), y[bins == at].mean()) for at in np.unique(bins)], (-1, 2))
        axes.plot(*means.T, color=COLOURS[name], lw=1.6, label=name, zorder=3)
    variables = pair["real"].variables
    axes.set(xlabel=short_text(variables[column].name), ylabel=short_text(variables[reward].name))
    set_ticks(axes.xaxis, variables[column])


def _reward_maps(figure: Any, pair: Frames, plane: list[int], reward: int) -> None:
    variables, both = pair["real"].variables, np.vstack([frame.values for frame in pair.values()])
    # About ten rows for each cell.
    bins = int(np.clip((min(map(len, pair.values())) / 10) ** 0.5, 5, REWARD_BINS))
    edges, means = [_edges(both[:, i], bins) for i in plane], {}
    for name, frame in pair.items():
        rows = frame.values[:, [*plane, reward]]
        x, y, earned = rows[np.isfinite(rows).all(1)].T
        with np.errstate(invalid="ignore"):
            means[name] = (np.histogram2d(x, y, edges, weights=earned)[0] / np.histogram2d(x, y, edges)[0]).T
    known = np.ma.masked_invalid(list(means.values()))
    if not known.count():
        return
    panels = figure.subplots(1, 3, sharex=True, sharey=True)
    low, high = known.min(), known.max()
    for axes, (name, cells) in zip(panels, means.items(), strict=False):
        image = axes.pcolormesh(*edges, cells, vmin=low, vmax=high, rasterized=True)
        axes.set_title(name)
    figure.colorbar(image, ax=panels[:2], label=f"mean {short_text(variables[reward].name)}")
    limit, difference = (high - low) / 2 or 1, means["synthetic"] - means["real"]
    image = panels[2].pcolormesh(*edges, difference, cmap="RdBu_r", vmin=-limit, vmax=limit, rasterized=True)
    panels[2].set_title("synthetic minus real")
    figure.colorbar(image, ax=panels[2])
    for axes in panels:
        axes.set_xlabel(short_text(variables[plane[0]].name))
    panels[0].set_ylabel(short_text(variables[plane[1]].name))
    set_ticks(panels[0].xaxis, variables[plane[0]])
    set_ticks(panels[0].yaxis, variables[plane[1]])


def rewards(sets: Frames) -> Picture | None:
    pair, real = {name: sets[name] for name in ("real", "synthetic")}, sets["real"]
    if not real.where("reward") or not (columns := _deciding(real, reward := real.where("reward")[0])):
        return None
    parts = min(len(columns), 2)
    figure = Figure(figsize=(WIDTH, 3 * parts), layout="constrained")
    profiles, *maps = figure.subfigures(parts, squeeze=False)[:, 0]
    panels = profiles.subplots(1, len(columns), squeeze=False, sharey=True)[0]
    for axes, column in zip(panels, columns, strict=True):
        _reward_profile(axes, pair, column, reward)
        axes.label_outer()
    add_legend(profiles, panels[0])
    caption = "The reward over the columns that decide it most. A dot is a step, and a line is the mean."
    if maps:
        _reward_maps(maps[0], pair, sorted(columns[:2]), reward)
        caption += " The maps are blank where there are no steps."
    return as_picture(figure, "Rewards", caption)
