"""What all plots share: colours, panels, labels, and the step from a figure to a picture in the page."""

import base64
import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateFormatter, AutoDateLocator
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from privorl.data.episodes import Episodes
from privorl.data.frame import Frame, Variable
from privorl.text import printable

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
# The most names that fit along an axis.
MAX_NAMED = 40

# By the keys of COLOURS.
Sets = dict[str, Episodes]
Frames = dict[str, Frame]


@dataclass(frozen=True)
class Picture:
    title: str
    caption: str
    address: str


def short_text(name: object, limit: int = 26) -> str:
    text = printable(name)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def new_figure(height: float, rows: int = 1, columns: int = 1, **shared: object) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(WIDTH, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **shared)  # type: ignore[call-overload]


def as_picture(figure: Figure, title: str, caption: str) -> Picture:
    file = io.BytesIO()
    figure.savefig(file, format="svg", dpi=130, metadata={"Date": None})
    return Picture(title, caption, "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode())


def add_legend(figure: Figure, axes: Axes) -> None:
    place: Any = "outside upper right" if figure.get_constrained_layout() else "upper right"
    figure.legend(*axes.get_legend_handles_labels(), loc=place, ncols=4)


def set_ticks(axis: Axis, variable: Variable) -> None:
    """Dates as dates, and categories by name."""
    if variable.date:
        locator = AutoDateLocator(minticks=2, maxticks=5, interval_multiples=False)
        axis.set_major_locator(locator)
        axis.set_major_formatter(AutoDateFormatter(locator))
    elif variable.is_category and len(variable.values) <= MAX_NAMED:
        axis.set_ticks(range(len(variable.values)), [short_text(value, 12) for value in variable.values])
    else:
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=True))


def new_panels(count: int, height: float, per_row: int = 4) -> tuple[Figure, list[Axes]]:
    """Fixed margins, since fitting them to so many labels takes longer than all the statistics."""
    columns = min(max(count, 2), per_row)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(WIDTH, total := 0.35 + height * rows))
    margins = {"left": 0.07, "right": 0.98, "top": 1 - 0.6 / total, "bottom": 0.5 / total}
    grid = figure.add_gridspec(rows, columns, wspace=0.36, hspace=0.8 / (height - 0.8), **margins)  # type: ignore[arg-type]
    return figure, [figure.add_subplot(grid[at]) for at in range(count)]
