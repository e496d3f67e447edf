"""Plots of rows, with no regard to their order: each column, the correlations, and a t-SNE."""

import math

import numpy as np
from matplotlib.axes import Axes
from sklearn.manifold import TSNE
from threadpoolctl import threadpool_limits

from privorl.data.frame import Variable
from privorl.data.rows import common_values, subsample
from privorl.evaluation.comparisons.fidelity import ks_complement, pearson_difference, tv_complement
from privorl.evaluation.comparisons.probes import Probes
from privorl.evaluation.report.plots.canvas import (
    COLOURS,
    MAX_NAMED,
    Frames,
    Picture,
    Sets,
    add_legend,
    as_picture,
    new_figure,
    new_panels,
    set_ticks,
    short_text,
)

MAX_PANELS = 24
MAX_BARS = 10
TSNE_POINTS = 350


def distribution(axes: Axes, variable: Variable, values: dict[str, np.ndarray], bins: int = 40) -> None:
    values = {name: array[np.isfinite(array)] for name, array in values.items()}
    both = np.concatenate([values["real"], values["synthetic"]])
    axes.set_yticks([])
    if variable.is_category:
        codes = common_values(both, MAX_BARS).astype(int)
        for i, (name, array) in enumerate(values.items()):
            shares = [(array == code).sum() / max(len(array), 1) for code in codes]
            at = np.arange(len(codes)) + (i + 0.5) * 0.8 / len(values) - 0.4
            axes.bar(at, shares, 0.8 / len(values), color=COLOURS[name], label=name)
        labels = [short_text(variable.spell(code), 10) for code in codes]
        axes.set_xticks(range(len(codes)), labels, rotation=35 if len("".join(labels)) > 20 else 0)
        return
    low, high = np.quantile(both.astype(np.float64), [0.002, 0.998])
    if (both == both.round()).all():
        # Each bin takes equally many whole numbers.
        width = (high - low) // (2 * bins) + 1
        edges = np.floor(low) - 0.5 + width * np.arange((high - low) // width + 3)
    else:
        margin = 0 if high > low else max(abs(low) * 0.01, 0.5)
        edges = np.linspace(low - margin, high + margin, bins + 1)
    for name, array in values.items():
        shares = np.histogram(array, edges)[0] / max(len(array), 1)
        real = name == "real"
        axes.stairs(
            shares, edges, fill=real, color=COLOURS[name], alpha=0.4 if real else 1, lw=1.3, label=name
        )
    set_ticks(axes.xaxis, variable)


def marginals(sets: Frames) -> Picture | None:
    variables, scores = sets["real"].variables, {}
    for i, variable in enumerate(variables):
        a, b = (sets[name].values[:, i].astype(np.float32) for name in ("real", "synthetic"))
        if len(a := a[~np.isnan(a)]):
            score = tv_complement if variable.is_category else ks_complement
            scores[i] = score(a, b) if len(b := b[~np.isnan(b)]) else 0.0
    shown = sorted(scores, key=lambda i: (variables[i].role != "time", scores[i]))[:MAX_PANELS]
    if not shown:
        return None
    figure, panels = new_panels(len(shown), 1.9)
    for i, axes in zip(shown, panels, strict=True):
        distribution(axes, variables[i], {name: frame.values[:, i] for name, frame in sets.items()})
        axes.set_title(f"{short_text(variables[i].name, 20)}: {scores[i]:.2f}", y=1)
    add_legend(figure, panels[0])
    order = "time and then the worst first" if sets["real"].where("time") else "the worst first"
    caption = f"{len(shown)} of {len(scores)} columns, {order}. A score of 1 is a perfect match."
    return as_picture(figure, "Columns", caption)


def correlations(sets: Frames) -> Picture | None:
    real = sets["real"]
    now = [i for i, variable in enumerate(real.variables) if not variable.is_category]
    later = [i for i in now if real.variables[i].role == "observation" and not real.variables[i].static]
    names = [*(real.variables[i].name for i in now), *(f"next {real.variables[i].name}" for i in later)]
    tables = (np.hstack([f.values[:, now], f.following[:, later]]) for f in (real, sets["synthetic"]))
    varying, difference = pearson_difference(*tables)
    if len(varying) < 2:
        return None
    figure, [[axes]] = new_figure(min(3 + 0.2 * len(varying), 8))
    # A floor under the scale keeps sampling noise pale.
    limit = max(0.25, float(np.nanmax(np.abs(difference))))
    image = axes.imshow(difference, cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest")
    ticks = range(0, len(varying), math.ceil(len(varying) / MAX_NAMED))
    labels = [short_text(names[varying[i]]) for i in ticks]
    axes.set_xticks(ticks, labels, rotation=90)
    axes.set_yticks(ticks, labels)
    figure.colorbar(image, cax=axes.inset_axes((1.04, 0, 0.04, 1)))
    return as_picture(figure, "Correlations", "Synthetic minus real Pearson correlation. White is a match.")


def tsne(sets: Sets) -> Picture | None:
    probes = Probes(sets["real"])
    count = min(TSNE_POINTS, *(data.steps for data in sets.values()))
    if count < 10:
        return None
    points = np.vstack([probes.steps(data, subsample(data.steps, count)) for data in sets.values()])
    # Identical steps would land on one spot and hide each other.
    points = points + np.random.default_rng(0).normal(0, 0.01, points.shape)
    with threadpool_limits(1):
        embedded = TSNE(perplexity=min(30, count / 2), max_iter=400, random_state=0).fit_transform(points)
    figure, [[axes]] = new_figure(4.5)
    for name, part in zip(sets, np.split(embedded, len(sets)), strict=True):
        axes.scatter(*part.T, s=10, color=COLOURS[name], alpha=0.7, lw=0, label=name, rasterized=True)
    axes.set_axis_off()
    add_legend(figure, axes)
    return as_picture(
        figure, "t-SNE", f"{count} steps of each. A patch of one colour is a region that the others lack."
    )
