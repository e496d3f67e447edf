"""The report's figures, as SVG files in data addresses. In an <img>, nothing in them can run."""

import base64
import io
import math
import warnings
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from threadpoolctl import threadpool_limits

from privorl.data.episodes import UNLISTED, Episodes
from privorl.data.layout import Column
from privorl.evaluation.features import common_values
from privorl.evaluation.fidelity import column_scores, correlation_difference, step_table, subsample
from privorl.evaluation.measures import has_reward
from privorl.evaluation.probes import Probes
from privorl.evaluation.utility import Utility

COLOURS = {"real": "#0072b2", "synthetic": "#d55e00", "public only": "#8c8c8c"}
STYLE: dict[Any, Any] = {
    # Names come from users' data: a $ is not mathematics, and the browser's fonts cover every script.
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
WIDTH = 10
MAX_PANELS = 12
MAX_BARS = 10
MAX_NAMED = 40
PATHS = 60
SEGMENTS = 3000
TSNE_POINTS = 350

Sets = dict[str, Episodes]


@dataclass(frozen=True)
class Picture:
    title: str
    caption: str
    address: str


def _text(name: object, limit: int = 26) -> str:
    text = "".join(c if c.isprintable() else " " for c in str(name))
    return text if len(text) <= limit else text[: limit - 1] + "…"


def _figure(height: float, rows: int = 1, columns: int = 1, **shared: object) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(WIDTH, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **shared)  # type: ignore[call-overload]


def _picture(figure: Figure, title: str, caption: str) -> Picture:
    file = io.BytesIO()
    figure.savefig(file, format="svg", dpi=130, metadata={"Date": None})
    return Picture(title, caption, "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode())


def _legend(figure: Figure, axes: Axes) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=4)


def _returns(utility: Utility) -> Picture | None:
    if not utility.agents or utility.baseline is None:
        return None
    figure, [[axes]] = _figure(1.2 + 0.6 * len(utility.agents))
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
    _legend(figure, axes)
    return _picture(
        figure, "Returns", "A dot is one seed's final policy. A band is the 95% interval of the mean."
    )


def _distribution(axes: Axes, column: Column, values: dict[str, np.ndarray]) -> None:
    values = {name: array[np.isfinite(array)] for name, array in values.items()}
    both = np.concatenate([values["real"], values["synthetic"]])
    axes.set_yticks([])
    if column.kind == "category":
        codes = common_values(both, MAX_BARS).astype(int)
        for i, (name, array) in enumerate(values.items()):
            shares = [(array == code).sum() / max(len(array), 1) for code in codes]
            at = np.arange(len(codes)) + (i + 0.5) * 0.8 / len(values) - 0.4
            axes.bar(at, shares, 0.8 / len(values), color=COLOURS[name], label=name)
        labels = ["(other)" if code == UNLISTED else _text(column.values[code], 12) for code in codes]
        axes.set_xticks(range(len(codes)), labels, rotation=45 if len("".join(labels)) > 20 else 0)
        return
    low, high = np.quantile(both.astype(np.float64), [0.002, 0.998])
    if high - low < 40 and (both == both.round()).all():
        edges = np.arange(np.floor(low) - 0.5, np.ceil(high) + 1)
    else:
        margin = 0 if high > low else max(abs(low) * 0.01, 0.5)
        edges = np.linspace(low - margin, high + margin, 41)
    for name, array in values.items():
        shares = np.histogram(array, edges)[0] / max(len(array), 1)
        real = name == "real"
        axes.stairs(
            shares, edges, fill=real, color=COLOURS[name], alpha=0.4 if real else 1, lw=1.3, label=name
        )
    axes.locator_params(axis="x", nbins=4)


def _marginals(sets: Sets) -> Picture | None:
    real = sets["real"]
    scores = column_scores(real, sets["synthetic"])
    scores = {i: score for i, score in scores.items() if i < len(real.layout.columns)}
    shown = sorted(scores, key=scores.__getitem__)[:MAX_PANELS]
    if not shown:
        return None
    tables = {name: step_table(data)[:, shown] for name, data in sets.items()}
    rows = math.ceil(len(shown) / 4)
    figure, grid = _figure(0.3 + 1.9 * rows, rows, 4)
    for at, (i, axes) in enumerate(zip(shown, grid.flat, strict=False)):
        column = real.layout.columns[i]
        _distribution(axes, column, {name: table[:, at] for name, table in tables.items()})
        axes.set_title(f"{_text(column.name, 20)}: {scores[i]:.2f}")
    for axes in grid.flat[len(shown) :]:
        axes.set_visible(False)
    _legend(figure, grid[0, 0])
    return _picture(
        figure, "Marginals", f"{len(shown)} of {len(scores)} columns with their scores, the worst first."
    )


def _episodes(sets: Sets) -> Picture:
    panels = ["lengths", "returns"] if has_reward(sets["real"]) else ["lengths"]
    figure, [row] = _figure(2.4, 1, len(panels))
    for axes, panel in zip(row, panels, strict=True):
        _distribution(axes, Column(name=panel), {name: getattr(data, panel) for name, data in sets.items()})
        axes.set_title(panel)
    _legend(figure, row[0])
    return _picture(figure, "Episodes", "The episodes in the data itself, with no agent involved.")


def _correlations(sets: Sets) -> Picture | None:
    names, difference = correlation_difference(sets["real"], sets["synthetic"])
    if len(names) < 2:
        return None
    figure, [[axes]] = _figure(min(3 + 0.2 * len(names), 8))
    # A floor under the scale keeps sampling noise pale.
    limit = max(0.25, float(np.nanmax(np.abs(difference))))
    image = axes.imshow(difference, cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest")
    ticks = range(0, len(names), math.ceil(len(names) / MAX_NAMED))
    axes.set_xticks(ticks, [_text(names[i]) for i in ticks], rotation=90)
    axes.set_yticks(ticks, [_text(names[i]) for i in ticks])
    figure.colorbar(image, cax=axes.inset_axes((1.04, 0, 0.04, 1)))
    return _picture(figure, "Correlations", "Synthetic minus real Pearson correlation. White is a match.")


def _paths(sets: Sets, whole_episodes: bool) -> Picture | None:
    layout = sets["real"].layout
    moving = [
        i for i, c in enumerate(layout.observations) if c.kind != "category" and not (c.static or c.clock)
    ][:2]
    plane = len(moving) == 2
    if not (plane or whole_episodes):
        return None
    columns = (*layout.observations, *layout.actions)
    # With no two numbers to plot against each other, one column is followed through time.
    shown = moving or [len(layout.observations)]
    figure, [row] = _figure(3.6, 1, len(sets), sharex=True, sharey=True)
    for axes, (name, data) in zip(row, sets.items(), strict=True):
        if whole_episodes:
            some = data.select(subsample(len(data), PATHS if plane else PATHS // 5))
            lines = np.split(np.hstack([some.observations, some.actions])[:, shown], some.offsets[1:-1])
            lines = lines if plane else [np.column_stack([np.arange(len(line)), line]) for line in lines]
        else:
            rows = subsample(data.steps, SEGMENTS)
            lines = list(
                np.stack([data.observations[rows][:, shown], data.next_observations[rows][:, shown]], 1)
            )
        axes.add_collection(LineCollection(lines, colors=COLOURS[name], lw=0.8, alpha=0.6, rasterized=True))
        starts = np.array([line[0] for line in lines])
        axes.plot(*starts.T, ".", ms=4 if whole_episodes else 1, color=COLOURS[name], rasterized=True)
        axes.set(title=name, xlabel=_text(columns[shown[0]].name) if plane else "step")
    row[0].set_ylabel(_text(columns[shown[-1]].name))
    if 0 < len(values := columns[shown[-1]].values) <= MAX_NAMED:
        row[0].set_yticks(range(len(values)), [_text(value, 12) for value in values])
    what = "episodes" if whole_episodes else "transitions"
    return _picture(figure, "Sample paths", f"Some {what} of each data set. A dot marks a start.")


def _tsne(sets: Sets) -> Picture | None:
    probes = Probes(sets["real"])
    count = min(TSNE_POINTS, *(data.steps for data in sets.values()))
    if count < 10:
        return None
    points = np.vstack([probes.steps(data, subsample(data.steps, count)) for data in sets.values()])
    # Identical steps would land on one spot and hide each other.
    points = points + np.random.default_rng(0).normal(0, 0.01, points.shape)
    with threadpool_limits(1):
        embedded = TSNE(perplexity=min(30, count / 2), max_iter=400, random_state=0).fit_transform(points)
    figure, [[axes]] = _figure(4.5)
    for name, part in zip(sets, np.split(embedded, len(sets)), strict=True):
        axes.scatter(*part.T, s=10, color=COLOURS[name], alpha=0.7, lw=0, label=name, rasterized=True)
    axes.set_axis_off()
    _legend(figure, axes)
    return _picture(
        figure, "t-SNE", f"{count} steps of each. A patch of one colour is a region that the others lack."
    )


def draw(
    utility: Utility, real: Episodes, synthetic: Episodes, public_only: Episodes | None, whole_episodes: bool
) -> dict[str, Picture | None]:
    sets = {"real": real, "synthetic": synthetic.recode(real.layout)}
    if public_only is not None:
        sets["public only"] = public_only.recode(real.layout)
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return {
            "returns": _returns(utility),
            "marginals": _marginals(sets),
            "episodes": _episodes(sets) if whole_episodes else None,
            "correlations": _correlations(sets),
            "paths": _paths(sets, whole_episodes),
            "tsne": _tsne(sets),
        }
