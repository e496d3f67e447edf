"""Plots of whole people or episodes: their totals and timing, and their habits."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from privorl.data.frame import Variable
from privorl.evaluation.comparisons.people import HABIT_ROWS, amounts, habits, nouns, time_unit
from privorl.evaluation.comparisons.timelines import Timelines
from privorl.evaluation.report.plots.canvas import (
    COLOURS,
    Picture,
    add_legend,
    as_picture,
    new_panels,
    short_text,
)
from privorl.evaluation.report.plots.columns import distribution

# Values whose 99th percentile is this many times their mean get logarithmic axes.
HEAVY_TAIL = 4
MAX_POINTS = 300
HABIT_BINS = 20


def _share_at_least(axes: Axes, samples: dict[str, np.ndarray]) -> None:
    """A survival curve, which shows a tail where a histogram shows nothing."""
    samples = {name: np.sort(values[~np.isnan(values)]) for name, values in samples.items()}
    real = samples["real"]
    heavy = real[0] >= 0 and np.quantile(real, 0.99) > HEAVY_TAIL * real.mean()
    for name, values in samples.items():
        if len(values):
            # Points spread evenly over the ranks, and as many again crowded towards the largest value.
            ranks = np.r_[np.linspace(1, len(values), MAX_POINTS), np.geomspace(1, len(values), MAX_POINTS)]
            x = np.unique(values[-ranks.round().astype(int)])
            x = x[x > 0] if heavy else x
            shares = 1 - values.searchsorted(x) / len(values)
            marker = "o" if len(x) == 1 else None
            axes.step(x, shares, where="pre", color=COLOURS[name], lw=1.3, marker=marker, label=name)
    if heavy:
        axes.set(xscale="log", yscale="log")
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(LogLocator(numticks=5))
            axis.set_minor_formatter(NullFormatter())
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    else:
        axes.set_ylim(0, 1.05)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:g}%"))


def totals(sets: dict[str, Timelines]) -> Picture:
    real = sets["real"]
    person, people = nouns(real)
    samples = {"rows": [data.lengths for data in sets.values()]}
    if real.is_irregular:
        samples[f"{time_unit(real)}, first to last row"] = [data.spans for data in sets.values()]
        samples[f"{time_unit(real)} between rows"] = [data.gaps for data in sets.values()]
    for amount in amounts(real):
        samples[amount.words] = [data.sums(amount.row_values(data)) for data in sets.values()]
    figure, panels = new_panels(len(samples), 2.6, 3)
    for axes, (title, values) in zip(panels, samples.items(), strict=True):
        _share_at_least(axes, dict(zip(sets, values, strict=True)))
        axes.set_title(short_text(title, 40), y=1)
    add_legend(figure, panels[0])
    whose = f"{people}, or of gaps," if real.is_irregular else people
    caption = f"The share of {whose} with at least each value. A long tail gets logarithmic axes."
    return as_picture(figure, f"Totals for {person}", caption)


def habit_spreads(sets: dict[str, Timelines]) -> Picture | None:
    real, samples = sets["real"], {}
    for habit in habits(real):
        means = {name: data.means(habit.row_values(data), HABIT_ROWS) for name, data in sets.items()}
        if np.isfinite(means["real"]).any():
            samples[habit.words] = means
    if not samples:
        return None
    figure, panels = new_panels(len(samples), 2.2, 3)
    for axes, (title, means) in zip(panels, samples.items(), strict=True):
        distribution(axes, Variable(name=title, role="observation"), means, HABIT_BINS)
        axes.set_title(short_text(title, 40), y=1)
    add_legend(figure, panels[0])
    caption = f"How {nouns(real)[1]} with {HABIT_ROWS} rows or more differ from each other."
    return as_picture(figure, "Habits", caption)
