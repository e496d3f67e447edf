"""The pictures of docs/benchmarks.md and the README."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scoring import ROOT
from scoring.cells import real_data
from scoring.sides import Side
from scoring.store import Release, Store

import privorl
from privorl.tasks.maze import MazeEnv
from reporting.published import Published

IMAGES = ROOT / "docs" / "images"
GREY, BLUE, ORANGE = "#52514e", "#2a78d6", "#eb6834"
BUDGETS = (1, 3, 10)
CURVES = {
    "trajectory level": ("maze-medium_trajectory_{}_no-public", ORANGE),
    "with public data": ("maze-medium_trajectory_{}", BLUE),
    "transition level, with public data": ("maze-medium_transition_{}", "#1b9e77"),
}
PATHS = {
    "Synthetic, ε = 10": "maze-medium_trajectory_10_no-public",
    "Synthetic, ε = 1": "maze-medium_trajectory_1_no-public",
}


def draw_curve(results: Published) -> None:
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(100, color=GREY, linestyle="--", label="real data")
    for label, (pattern, colour) in CURVES.items():
        shares = {eps: found.mean(1) for eps in BUDGETS if len(found := results.shares(pattern.format(eps)))}
        if shares:
            axes.plot(list(shares), [each.mean() for each in shares.values()], color=colour, label=label)
        for eps, each in shares.items():
            axes.scatter(np.full(len(each), eps), each, color=colour, s=14)
    axes.set(xscale="log", xlabel="ε", ylabel="% of the real score on maze-medium")
    axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
    axes.set_xticks(BUDGETS, map(str, BUDGETS))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(IMAGES / "curve.png", dpi=130)


def draw_paths(results: Published, work: Path) -> None:
    """Only where the work folder still has the releases."""
    folders = {
        title: Store(work).folder(Release(Side(results.of(cell).revision.iloc[0]), cell)) / "run" / "release"
        for title, cell in PATHS.items()
    }
    if not all(folder.exists() for folder in folders.values()):
        return
    sets = {"Real": real_data("maze-medium")} | {title: privorl.load(path) for title, path in folders.items()}
    figure, walls = Figure(figsize=(10, 3.6), layout="constrained"), MazeEnv("medium").walls
    for axes, (title, data) in zip(figure.subplots(1, len(sets)), sets.items(), strict=True):
        axes.imshow(walls, extent=(-4, 4, -4, 4), cmap="Greys", vmax=4)
        for episode in range(60):
            path = data.observations[data.offsets[episode] : data.offsets[episode + 1]]
            axes.plot(*path[:, :2].T, color=GREY if title == "Real" else ORANGE, linewidth=0.6, alpha=0.6)
        axes.set(title=title, xlim=(-4, 4), ylim=(-4, 4), xticks=[], yticks=[])
    figure.savefig(IMAGES / "paths.png", dpi=110)
