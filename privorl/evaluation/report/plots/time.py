"""Plots through time: means for everybody and in each subgroup, and single episodes."""

import itertools

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from privorl.data.frame import Frame, Variable
from privorl.data.rows import subsample
from privorl.evaluation.comparisons.estimates import mean
from privorl.evaluation.comparisons.over_time import (
    curve_groups,
    curve_outcomes,
    period_starts,
    rows_by_period,
)
from privorl.evaluation.comparisons.quantities import Quantity, as_outcomes, moving_columns
from privorl.evaluation.comparisons.timelines import Timelines
from privorl.evaluation.report.plots.canvas import (
    COLOURS,
    Frames,
    Picture,
    add_legend,
    as_picture,
    new_figure,
    new_panels,
    set_ticks,
    short_text,
)

MAX_TRENDS = 8
PERIODS, SUBGROUP_PERIODS = 24, 10
MAX_SUBGROUPS, MAX_SUBGROUP_OUTCOMES = 8, 2
PATHS = 60
SEGMENTS = 3000


def _clock(frame: Frame) -> tuple[Variable, np.ndarray]:
    """A table's time, or else the step's number."""
    if frame.where("time"):
        return frame.variables[0], frame.values[:, 0]
    return Variable(name="step", role="time"), frame.steps


def _plotted(real: Frame) -> list[int]:
    """The columns that are worth drawing through time, the reward and the actions first."""
    moving = sorted(moving_columns(real, "observation"), key=lambda i: real.variables[i].is_category)
    columns = (*real.where("reward"), *real.where("action")[:3], *moving)
    return [i for i in columns if np.isfinite(real.values[:, i]).any()]


def _curve(
    axes: Axes, sets: dict[str, Timelines], outcome: Quantity, starts: np.ndarray, group: Quantity | None
) -> None:
    for name, data in sets.items():
        values, points = data.values(outcome), []
        for rows in rows_by_period(data, starts, group):
            if estimate := mean(values[rows], data.row_units[rows]):
                points.append((data.times[rows].mean(), estimate.value, *estimate.interval))
        x, y, low, high = np.reshape(points, (-1, 4)).T
        axes.plot(x, y, color=COLOURS[name], lw=1.3, label=name)
        axes.fill_between(x, low, high, color=COLOURS[name], alpha=0.2, lw=0)
    real = sets["real"]
    axes.set_xlabel(short_text(real.clock.name))
    set_ticks(axes.xaxis, real.clock)
    share = Variable(name="share", role="observation")
    set_ticks(axes.yaxis, share if outcome.between else real.frame.variables[outcome.index])


def trends(sets: dict[str, Timelines]) -> Picture | None:
    real = sets["real"]
    if not (outcomes := as_outcomes(real.frame, _plotted(real.frame)[:MAX_TRENDS], MAX_TRENDS)):
        return None
    figure, panels = new_panels(len(outcomes), 2.2)
    for outcome, axes in zip(outcomes, panels, strict=True):
        _curve(axes, sets, outcome, period_starts(real, PERIODS), None)
        axes.set_title(short_text(outcome.term, 30), y=1)
    add_legend(figure, panels[0])
    return as_picture(figure, "Through time", "Means or shares at each time, with 95% intervals.")


def subgroup_trends(sets: dict[str, Timelines]) -> Picture | None:
    real = sets["real"]
    outcomes = curve_outcomes(real.frame)[:MAX_SUBGROUP_OUTCOMES]
    groups = curve_groups(real.frame)[:MAX_SUBGROUPS]
    if not outcomes or not groups:
        return None
    figure, panels = new_panels(len(outcomes) * len(groups), 1.9)
    for (outcome, group), axes in zip(itertools.product(outcomes, groups), panels, strict=True):
        _curve(axes, sets, outcome, period_starts(real, SUBGROUP_PERIODS), group)
        axes.set_title(short_text(group.term, 30), y=1)
        axes.set_ylabel(short_text(outcome.term, 20))
    add_legend(figure, panels[0])
    caption = "Means or shares at each time in the largest subgroups, with 95% intervals."
    return as_picture(figure, "Subgroups through time", caption)


def paths(sets: Frames) -> Picture | None:
    real = sets["real"]
    plotted = _plotted(real)
    numbers = [i for i in plotted if not real.variables[i].is_category]
    # The first two numbers of arrays are often a position. A table's are better seen through time.
    plane = [i for i in numbers if real.variables[i].role == "observation"][:2]
    if len(plane) < 2 or (real.whole_episodes and real.data.layout.table):
        plane = []
    if not plane and not (plotted and real.whole_episodes and real.data.lengths.max() > 1):
        return None
    y = plane[1] if plane else (numbers or plotted)[0]
    x = real.variables[plane[0]] if plane else _clock(real)[0]
    figure, [row] = new_figure(3.6, 1, len(sets), sharex=True, sharey=True)
    for axes, (name, frame) in zip(row, sets.items(), strict=True):
        points = np.column_stack(
            [frame.values[:, plane[0]] if plane else _clock(frame)[1], frame.values[:, y]]
        )
        if real.whole_episodes:
            lines = np.split(points, np.flatnonzero(np.diff(frame.episodes)) + 1)
            lines = [lines[i] for i in subsample(len(lines), PATHS if plane else PATHS // 3)]
        else:
            lines = list(np.stack([points, frame.following[:, plane]], 1)[subsample(len(frame), SEGMENTS)])
        axes.add_collection(LineCollection(lines, colors=COLOURS[name], lw=0.8, alpha=0.6, rasterized=True))
        starts = np.array([line[0] for line in lines])
        axes.plot(*starts.T, ".", ms=4 if real.whole_episodes else 1, color=COLOURS[name], rasterized=True)
        axes.set(title=name, xlabel=short_text(x.name))
    row[0].set_ylabel(short_text(real.variables[y].name))
    set_ticks(row[0].xaxis, x)
    set_ticks(row[0].yaxis, real.variables[y])
    what = "episodes" if real.whole_episodes else "transitions"
    return as_picture(figure, "Sample paths", f"Some {what} of each data set. A dot marks a start.")
