"""The owner's report: one HTML file that loads nothing and runs nothing."""

import jinja2

from privorl.data.episodes import Episodes
from privorl.errors import PrivorlError
from privorl.evaluation.comparisons.comparison import COEFFICIENTS, MATTERS, Comparison
from privorl.evaluation.report.findings import leading
from privorl.evaluation.report.plots import draw
from privorl.evaluation.report.result import Evaluation
from privorl.evaluation.report.wording import (
    PASTE,
    WARNING,
    number,
    percent,
    share_cell,
    with_interval,
)
from privorl.run.folder import Run
from privorl.runtime.files import write_whole

# Rows of a table that are shown at once, and that are in the page at all.
OPEN_ROWS, MAX_ROWS = 10, 200


def _table(result: Evaluation, kind: str) -> list[Comparison]:
    """Those that differ come first, from the largest difference down."""

    def weight(c: Comparison) -> float:
        if c.differs or kind == "share":
            # A small subgroup weighs less.
            return c.size * (c.share or 1) ** 0.5
        return abs(c.real.value) / c.scale if kind == "next_effect" else 0

    rows = [c for c in result.comparisons if c.kind == kind]
    # These are few, and read best in their own order: a mean, and then its percentiles.
    if kind in ("total", "time_gap", "retention", "memory"):
        return rows
    return sorted(rows, key=lambda c: (not c.differs, -weight(c)))


def _bars(c: Comparison) -> dict[str, list[float]]:
    """Each interval's ends and middle, and zero for an effect, in percent of a small plot's width."""
    both = {"synthetic": c.synthetic, "real": c.real}
    points = {name: [*e.interval, e.value] for name, e in both.items() if e}
    if c.kind in COEFFICIENTS:
        points["zero"] = [0.0]
    low, high = (pick(x for xs in points.values() for x in xs) for pick in (min, max))
    # A difference that is too small to matter should look small.
    width = max(high - low, 4 * MATTERS[c.kind] * c.scale)
    return {
        name: [round(50 + 92 * (x - (low + high) / 2) / width, 1) for x in xs] for name, xs in points.items()
    }


def render(
    result: Evaluation, title: str, real: Episodes, synthetic: Episodes, public_only: Episodes | None
) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("privorl.evaluation.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters |= {"number": number, "percent": percent, "with_interval": with_interval, "bars": _bars}
    templates.filters["share_cell"] = share_cell
    pictures = draw(result.utility, real, synthetic, public_only, result.level == "trajectory")
    return templates.get_template("page.html.jinja").render(
        title=title,
        result=result,
        utility=result.utility,
        warning=WARNING,
        paste=PASTE,
        leading=leading(result.findings),
        tables={kind: _table(result, kind) for kind in MATTERS},
        open_rows=OPEN_ROWS,
        max_rows=MAX_ROWS,
        real=real,
        synthetic=synthetic,
        public=public_only is not None,
        pictures={name: picture for name, picture in pictures.items() if picture},
    )


def write_report(run: Run, name: str, text: str) -> None:
    path = run.owner / name
    try:
        run.make_owner()
        write_whole(path, text.encode(errors="replace"))
    except OSError as error:
        raise PrivorlError(
            f"{path}: {error.strerror}. Make the folder writable and evaluate again."
        ) from None
