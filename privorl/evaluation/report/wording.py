"""Numbers, intervals and lists as the report writes them."""

import math
from collections.abc import Sequence

from privorl.evaluation.agents.experiment import AgentResult, SeedMean
from privorl.evaluation.agents.share import Interval
from privorl.evaluation.comparisons.estimates import Estimate

WARNING = "Not private: these results come straight from the real data. Do not publish them with the release."
PASTE = (
    "A schema is published. Paste a line only if you know it without the data, as from a codebook or by "
    "definition. It replaces the line with the same key. Rules go in one list, at the top of the file."
)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value + 0.0:.3g}"


def percent(share: float) -> str:
    if 0 < share < 0.001:
        return "under 0.1%"
    return f"{share:.1%}" if 0 < share < 0.0995 else f"{share:.0%}"


def listed(items: Sequence[str], limit: int = 8) -> str:
    """As in "a, b and c"."""
    if len(items) > limit:
        items = [*items[:limit], f"{len(items) - limit} more"]
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)


def with_interval(estimate: SeedMean | Estimate | None) -> str:
    if estimate is None:
        return "-"
    if isinstance(estimate, Estimate):
        return _rounded(estimate.value, estimate.interval[1] - estimate.value)
    spread = f" ± {number(estimate.interval[1] - estimate.mean)}" if estimate.interval else ""
    return number(estimate.mean) + spread


def _rounded(value: float, half: float) -> str:
    """Both to two digits of the interval's half-width, and to at most six digits of the value."""
    if not half:
        return number(value)
    size = max(half, 1e-4 * abs(value))
    if not 1e-7 < size < 1e9:
        return f"{number(value)} ± {half:.1g}"
    places = max(0, 1 - math.floor(math.log10(size)))
    return f"{round(value, places) + 0.0:,.{places}f} ± {half:,.{places}f}"


def share_range(interval: Interval) -> str:
    return f"{interval[0]:.0%} to {interval[1]:.0%}"


def share_cell(result: AgentResult | None) -> str:
    """For a table. A share never stands without its interval."""
    if result is None or result.share is None:
        return "-"
    if result.share_interval is None:
        return "cannot tell"
    share = "cannot tell" if result.undecided else f"{result.share:.0%}"
    return f"{share} ({share_range(result.share_interval)})"
