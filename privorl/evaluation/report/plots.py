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
from matplotlib.axis import Axis
from matplotlib.collections import LineCollection
from matplotlib.dates import AutoDateFormatter, AutoDateLocator
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.stats import rankdata
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.manifold import TSNE
from threadpoolctl import threadpool_limits

from privorl.data.episodes import Episodes
from privorl.data.frame import Frame, Variable, frames
from privorl.data.rows import common_values, subsample
from privorl.evaluation.agents.utility import Utility
from privorl.evaluation.comparisons.estimates import mean
from privorl.evaluation.comparisons.fidelity import ks_complement, pearson_difference, tv_complement
from privorl.evaluation.comparisons.probes import Probes
from privorl.evaluation.features import has_reward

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
MAX_PANELS = 24
MAX_TRENDS = 8
TREND_BINS = 24
MAX_BARS = 10
MAX_NAMED = 40
PATHS = 60
SEGMENTS = 3000
TSNE_POINTS = 350
# The reward is drawn over the columns that decide it, if each decides this share as much as the first.
MAX_DECIDING, LEAST_DECIDING = 3, 0.05
REWARD_POINTS, REWARD_BINS = 4000, 40

Sets = dict[str, Episodes]
Frames = dict[str, Frame]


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
    place: Any = "outside upper right" if figure.get_constrained_layout() else "upper right"
    figure.legend(*axes.get_legend_handles_labels(), loc=place, ncols=4)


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
    return _picture(figure, "Returns", "A dot is one seed's agent. A band is the 95% interval of the mean.")


def _label(axis: Axis, variable: Variable) -> None:
    """Ticks that read as the table does."""
    if variable.date:
        locator = AutoDateLocator(minticks=2, maxticks=5, interval_multiples=False)
        axis.set_major_locator(locator)
        axis.set_major_formatter(AutoDateFormatter(locator))
    elif variable.is_category and len(variable.values) <= MAX_NAMED:
        axis.set_ticks(range(len(variable.values)), [_text(value, 12) for value in variable.values])
    else:
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=True))


def _panels(count: int, height: float) -> tuple[Figure, list[Axes]]:
    """Fixed margins, since fitting them to so many labels takes longer than all the statistics."""
    columns = min(max(count, 2), 4)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(WIDTH, total := 0.35 + height * rows))
    margins = {"left": 0.06, "right": 0.98, "top": 1 - 0.6 / total, "bottom": 0.5 / total}
    grid = figure.add_gridspec(rows, columns, wspace=0.3, hspace=0.8 / (height - 0.8), **margins)  # type: ignore[arg-type]
    return figure, [figure.add_subplot(grid[at]) for at in range(count)]


def _distribution(axes: Axes, variable: Variable, values: dict[str, np.ndarray]) -> None:
    values = {name: array[np.isfinite(array)] for name, array in values.items()}
    both = np.concatenate([values["real"], values["synthetic"]])
    axes.set_yticks([])
    if variable.is_category:
        codes = common_values(both, MAX_BARS).astype(int)
        for i, (name, array) in enumerate(values.items()):
            shares = [(array == code).sum() / max(len(array), 1) for code in codes]
            at = np.arange(len(codes)) + (i + 0.5) * 0.8 / len(values) - 0.4
            axes.bar(at, shares, 0.8 / len(values), color=COLOURS[name], label=name)
        labels = [_text(variable.spell(code), 10) for code in codes]
        axes.set_xticks(range(len(codes)), labels, rotation=35 if len("".join(labels)) > 20 else 0)
        return
    low, high = np.quantile(both.astype(np.float64), [0.002, 0.998])
    if (both == both.round()).all():
        # Each bin takes equally many whole numbers.
        width = (high - low) // 80 + 1
        edges = np.floor(low) - 0.5 + width * np.arange((high - low) // width + 3)
    else:
        margin = 0 if high > low else max(abs(low) * 0.01, 0.5)
        edges = np.linspace(low - margin, high + margin, 41)
    for name, array in values.items():
        shares = np.histogram(array, edges)[0] / max(len(array), 1)
        real = name == "real"
        axes.stairs(
            shares, edges, fill=real, color=COLOURS[name], alpha=0.4 if real else 1, lw=1.3, label=name
        )
    _label(axes.xaxis, variable)


def _marginals(sets: Frames) -> Picture | None:
    variables, scores = sets["real"].variables, {}
    for i, variable in enumerate(variables):
        a, b = (sets[name].values[:, i].astype(np.float32) for name in ("real", "synthetic"))
        if len(a := a[~np.isnan(a)]):
            score = tv_complement if variable.is_category else ks_complement
            scores[i] = score(a, b) if len(b := b[~np.isnan(b)]) else 0.0
    shown = sorted(scores, key=lambda i: (variables[i].role != "time", scores[i]))[:MAX_PANELS]
    if not shown:
        return None
    figure, panels = _panels(len(shown), 1.9)
    for i, axes in zip(shown, panels, strict=True):
        _distribution(axes, variables[i], {name: frame.values[:, i] for name, frame in sets.items()})
        axes.set_title(f"{_text(variables[i].name, 20)}: {scores[i]:.2f}", y=1)
    _legend(figure, panels[0])
    order = "time and then the worst first" if sets["real"].where("time") else "the worst first"
    caption = f"{len(shown)} of {len(scores)} columns, {order}. A score of 1 is a perfect match."
    return _picture(figure, "Columns", caption)


def _clock(frame: Frame) -> tuple[Variable, np.ndarray]:
    """What a row's place in time is told by."""
    if frame.where("time"):
        return frame.variables[0], frame.values[:, 0]
    return Variable(name="step", role="time"), frame.steps


def _followed(real: Frame) -> list[int]:
    """The columns that are worth following through time, the reward and the actions first."""
    moving = [i for i in real.where("observation") if not real.variables[i].static]
    moving.sort(key=lambda i: real.variables[i].is_category)
    columns = (*real.where("reward"), *real.where("action")[:3], *moving)
    return [i for i in columns if np.isfinite(real.values[:, i]).any()]


def _trends(sets: Frames) -> Picture | None:
    real = sets["real"]
    clock, times = _clock(real)
    if not real.whole_episodes or not np.ptp(times) or not (shown := _followed(real)[:MAX_TRENDS]):
        return None
    both = np.concatenate([times, _clock(sets["synthetic"])[1]])
    edges = np.unique(np.quantile(both, np.linspace(0, 1, TREND_BINS + 1)[1:-1], method="lower"))
    bins = {name: edges.searchsorted(_clock(frame)[1]) for name, frame in sets.items()}
    figure, panels = _panels(len(shown), 2.2)
    for i, axes in zip(shown, panels, strict=True):
        variable = real.variables[i]
        code = (
            common_values(real.values[:, i], 1 + (len(variable.values) == 2))[-1] if variable.values else None
        )
        for name, frame in sets.items():
            values, when = frame.values[:, i], _clock(frame)[1]
            values = values if code is None else np.where(np.isnan(values), np.nan, values == code)
            groups = (bins[name] == at for at in np.unique(bins[name]))
            means = [(when[rows].mean(), mean(values[rows], frame.units[rows])) for rows in groups]
            x, y, low, high = np.reshape([(t, m.value, *m.interval) for t, m in means if m], (-1, 4)).T
            axes.plot(x, y, color=COLOURS[name], lw=1.3, label=name)
            axes.fill_between(x, low, high, color=COLOURS[name], alpha=0.2, lw=0)
        title = _text(variable.name, 20) + ("" if code is None else f" = {_text(variable.spell(code), 10)}")
        axes.set_title(title, y=1)
        axes.set_xlabel(_text(clock.name))
        _label(axes.xaxis, clock)
        _label(axes.yaxis, variable if code is None else Variable(name="share", role=variable.role))
    _legend(figure, panels[0])
    return _picture(figure, "Through time", "Means or shares at each time, with 95% intervals.")


def _episodes(sets: Sets) -> Picture:
    titles = {"lengths": "steps", **({"returns": "return"} if has_reward(sets["real"]) else {})}
    figure, panels = _panels(len(titles), 2.2)
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        values = {name: getattr(data, key) for name, data in sets.items()}
        _distribution(axes, Variable(name=title, role="reward"), values)
        axes.set_title(title)
    _legend(figure, panels[0])
    return _picture(figure, "Episodes", "The episodes in the data itself, with no agent involved.")


def _correlations(sets: Frames) -> Picture | None:
    real = sets["real"]
    now = [i for i, variable in enumerate(real.variables) if not variable.is_category]
    later = [i for i in now if real.variables[i].role == "observation" and not real.variables[i].static]
    names = [*(real.variables[i].name for i in now), *(f"next {real.variables[i].name}" for i in later)]
    tables = (np.hstack([f.values[:, now], f.following[:, later]]) for f in (real, sets["synthetic"]))
    varying, difference = pearson_difference(*tables)
    if len(varying) < 2:
        return None
    figure, [[axes]] = _figure(min(3 + 0.2 * len(varying), 8))
    # A floor under the scale keeps sampling noise pale.
    limit = max(0.25, float(np.nanmax(np.abs(difference))))
    image = axes.imshow(difference, cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest")
    ticks = range(0, len(varying), math.ceil(len(varying) / MAX_NAMED))
    labels = [_text(names[varying[i]]) for i in ticks]
    axes.set_xticks(ticks, labels, rotation=90)
    axes.set_yticks(ticks, labels)
    figure.colorbar(image, cax=axes.inset_axes((1.04, 0, 0.04, 1)))
    return _picture(figure, "Correlations", "Synthetic minus real Pearson correlation. White is a match.")


def _paths(sets: Frames) -> Picture | None:
    real = sets["real"]
    followed = _followed(real)
    numbers = [i for i in followed if not real.variables[i].is_category]
    # The first two numbers of arrays are often a position. A table's are better seen through time.
    plane = [i for i in numbers if real.variables[i].role == "observation"][:2]
    if len(plane) < 2 or (real.whole_episodes and real.data.layout.table):
        plane = []
    if not plane and not (followed and real.whole_episodes and real.data.lengths.max() > 1):
        return None
    y = plane[1] if plane else (numbers or followed)[0]
    x = real.variables[plane[0]] if plane else _clock(real)[0]
    figure, [row] = _figure(3.6, 1, len(sets), sharex=True, sharey=True)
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
        axes.set(title=name, xlabel=_text(x.name))
    row[0].set_ylabel(_text(real.variables[y].name))
    _label(row[0].xaxis, x)
    _label(row[0].yaxis, real.variables[y])
    what = "episodes" if real.whole_episodes else "transitions"
    return _picture(figure, "Sample paths", f"Some {what} of each data set. A dot marks a start.")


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
    return np.linspace(*((low, high) if low < high else distinct[[0, -1]]), bins + 1)


def _reward_profile(axes: Axes, pair: Frames, column: int, reward: int) -> None:
    edges = _edges(np.concatenate([frame.values[:, column] for frame in pair.values()]), REWARD_BINS)
    for name, frame in pair.items():
        x, y = frame.values[:, [column, reward]][np.isfinite(frame.values[:, [column, reward]]).all(1)].T
        some, bins = subsample(len(x), REWARD_POINTS), edges.searchsorted(x)
        axes.plot(x[some], y[some], ".", ms=2, alpha=0.3, mew=0, color=COLOURS[name], rasterized=True)
        means = np.reshape([(x[bins == at].mean(), y[bins == at].mean()) for at in np.unique(bins)], (-1, 2))
        axes.plot(*means.T, color=COLOURS[name], lw=1.6, label=name, zorder=3)
    variables = pair["real"].variables
    axes.set(xlabel=_text(variables[column].name), ylabel=_text(variables[reward].name))
    _label(axes.xaxis, variables[column])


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
    figure.colorbar(image, ax=panels[:2], label=f"mean {_text(variables[reward].name)}")
    limit, difference = (high - low) / 2 or 1, means["synthetic"] - means["real"]
    image = panels[2].pcolormesh(*edges, difference, cmap="RdBu_r", vmin=-limit, vmax=limit, rasterized=True)
    panels[2].set_title("synthetic minus real")
    figure.colorbar(image, ax=panels[2])
    for axes in panels:
        axes.set_xlabel(_text(variables[plane[0]].name))
    panels[0].set_ylabel(_text(variables[plane[1]].name))
    _label(panels[0].xaxis, variables[plane[0]])
    _label(panels[0].yaxis, variables[plane[1]])


def _rewards(sets: Frames) -> Picture | None:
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
    _legend(profiles, panels[0])
    caption = "The reward over the columns that decide it most. A dot is a step, and a line is the mean."
    if maps:
        _reward_maps(maps[0], pair, sorted(columns[:2]), reward)
        caption += " The maps are blank where there are no steps."
    return _picture(figure, "Rewards", caption)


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
    tables = dict(zip(sets, frames(*sets.values(), whole_episodes=whole_episodes), strict=True))
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return {
            "returns": _returns(utility),
            "rewards": _rewards(tables),
            "marginals": _marginals(tables),
            "trends": _trends(tables),
            "episodes": _episodes(sets) if whole_episodes else None,
            "correlations": _correlations(tables),
            "paths": _paths(tables),
            "tsne": _tsne(sets),
        }
