"""All that the model has to know of the data before it is built."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from privorl.config import Config
from privorl.data.declarations import amended
from privorl.data.layout import Layout
from privorl.errors import InputError
from privorl.method.encoding.laws import MOST_COLUMNS, find_laws
from privorl.method.encoding.lengths import estimate_lengths
from privorl.method.encoding.scales import blind, estimate_scales, needs_range
from privorl.method.mechanism import Mechanism, Problem, signal_of
from privorl.method.pool import Pool
from privorl.method.warm_start import fits_world
from privorl.model.encoding import MOST_REMEMBERED_CLASSES, Encoding, Scale
from privorl.privacy.curator import Curator
from privorl.privacy.selection import fixed_steps

SHOWN_COLUMNS = 6
# A machine's rewards stay within this share of their span beyond it.
REWARD_MARGIN = 0.15
# The signal that finding one unbounded column takes, and the most of the budget that all of them may have.
LOCATING_SIGNAL, MOST_FOR_RANGES = 36, 0.7
# The noisy count may be too high by this many times the scale of its noise.
COUNT_DOUBT = 3
# A table's model remembers the step before the last, and the two or three and the ten before that.
DECAYS = (0.0, 0.6, 0.9)


@dataclass(frozen=True)
class LengthSettings:
    # Picking episodes by their returns hides the mishaps that teach an agent, so it goes only this far.
    returns_pull: float = 0.5


def _share_for_ranges(problem: Problem) -> float:
    layout, budget = problem.layout, problem.budget
    numbers = sum(column.kind != "category" for column in layout.columns)
    usual = problem.share(80 * numbers**0.5, min(0.075 * numbers**0.5, 0.4))
    # No release is possible without its ranges, so with few units they take what they need.
    unbounded = sum(needs_range(layout, column) for column in layout.columns)
    counting = [step.epsilon for step in fixed_steps(layout, budget) if step.name == "count"]
    fewest = max(1, problem.count - COUNT_DOUBT / counting[0]) if counting else problem.count
    return max(usual, min(unbounded * (LOCATING_SIGNAL / signal_of(fewest, budget)) ** 2, MOST_FOR_RANGES))


def _share_for_laws(problem: Problem) -> float:
    numbers = sum(column.kind == "number" for column in problem.layout.observations)
    sought = fits_world(problem.layout, problem.config) and 2 <= numbers <= MOST_COLUMNS
    return problem.share(28 * numbers**0.5, 0.12) if sought else 0


RANGES: Mechanism[None] = Mechanism(
    "ranges",
    "Noisy votes and histograms, which find each number's range, scale and recurring values.",
    _share_for_ranges,
    lambda work: 4e-7 * work.cells,
)
LENGTHS = Mechanism(
    "lengths",
    "Noisy histograms of episodes' lengths, endings and returns, and of a unit's amount of data.",
    lambda problem: problem.share(50, 0.07) * (problem.budget.unit != "transition"),
    lambda work: 5e-7 * work.rows,
    LengthSettings(),
)
LAWS: Mechanism[None] = Mechanism(
    "laws",
    "Noisy moments and a noisy vote, which find equations that every state meets.",
    _share_for_laws,
    lambda work: 1e-6 * work.rows,
)


class NoRangeError(InputError):
    """Its argument names the columns, and says how to declare their bounds."""

    def __str__(self) -> str:
        return f"Noise hid the range of {self.args[0]}, and add --resume to finish this run at no new charge."

    @property
    def without_resuming(self) -> str:
        return f"Noise hid the range of {self.args[0]}."


def estimate_encoding(curator: Curator) -> Encoding:
    def estimate() -> Encoding:
        layout, scales = estimate_scales(Pool(curator, "ranges"), curator.layout)
        sizes = {}
        if (unit := curator.plan.unit) != "transition":
            sizes = estimate_lengths(Pool(curator, "lengths"), unit == "person", layout)
        ties = layout.table is not None and layout.table.repeated_times == "keep"
        encoding = Encoding(layout=layout, scales=scales, ties=ties, **sizes)
        laws = find_laws(Pool(curator, "laws"), encoding) if curator.plan.has("laws") else ()
        return encoding.model_copy(update={"laws": laws})

    return curator.checkpoints.record("measured", Encoding, estimate)


def complete_encoding(curator: Curator, config: Config) -> Encoding:
    """With a range for every column. A run that lacks one stops here, until the owner declares bounds."""
    measured, level = estimate_encoding(curator), config.level

    def complete() -> Encoding:
        encoding = with_declarations(measured, curator.declared)
        found = [i for i, scale in enumerate(encoding.scales) if scale.span]
        if lacking := describe_lacking_ranges(encoding.layout, found):
            raise NoRangeError(lacking)
        # Columns that only now have bounds are scaled by those.
        columns = zip(encoding.layout.columns, encoding.scales, strict=True)
        scales = tuple(scale if scale.span else blind(encoding.layout, column) for column, scale in columns)
        if encoding.layout.table is None:
            scales = (*scales[:-1], _near_its_span(scales[-1]))
        memory = decays(encoding) if encoding.layout.table and level == "trajectory" else None
        update = {
            "scales": scales,
            "own_times": level == "transition",
            "keeps_strays": True,
            "memory": memory,
        }
        return encoding.model_copy(update=update | {"returns_pull": LENGTHS.tuned(config).returns_pull})

    return curator.checkpoints.record("encoding", Encoding, complete)


def _near_its_span(reward: Scale) -> Scale:
    """An agent chases a stray reward. Amounts in a table may have a long tail, and are left alone."""
    if reward.span is None:
        return reward
    low, high = reward.span
    return _cut(reward, low - REWARD_MARGIN * (high - low), high + REWARD_MARGIN * (high - low))


def decays(encoding: Encoding) -> tuple[float, ...]:
    """Those whose sums fade within half an episode. Each adds inputs for every value of the actions."""
    if sum(len(column.values) or 1 for column in encoding.layout.actions) > MOST_REMEMBERED_CLASSES:
        return ()
    return tuple(decay for decay in DECAYS if 1 / (1 - decay) < encoding.mean_length / 2)


def describe_lacking_ranges(layout: Layout, found: Collection[int]) -> str:
    """The columns with neither a found range nor bounds, and how to declare those. Empty if none."""
    lacking = [c for i, c in enumerate(layout.columns) if i not in found and needs_range(layout, c)]
    if not lacking:
        return ""
    schema = layout.table
    names = list(
        dict.fromkeys(str(schema.time) if schema and c.clock else _name(layout, c.name) for c in lacking)
    )
    listed = ", ".join(f'"{name}"' for name in names[:SHOWN_COLUMNS])
    listed += f" and {len(names) - SHOWN_COLUMNS} more" * (len(names) > SHOWN_COLUMNS)
    if schema is None:
        example = ",".join(dict.fromkeys(f"{name.split('[')[0]}=LOW:HIGH" for name in names))
        return f'{listed}. Declare bounds with --bounds "{example}", or with --env'
    timed = f', as in time = {{ column = "{schema.time}", min = ..., max = ... }}' * (schema.time in names)
    return f"{listed}. Declare a min and a max for each in the schema{timed}"


def blank_warnings(encoding: Encoding) -> tuple[str, ...]:
    return tuple(
        f'Too few have a value of "{column.name}" to show its range, so it is left blank.'
        for column, scale in zip(encoding.layout.columns, encoding.scales, strict=True)
        if not scale.continuous and not scale.atoms
    )


def _name(layout: Layout, column: str) -> str:
    reward = layout.table and layout.table.reward
    return reward.column if reward and column == layout.reward.name else column


def with_declarations(encoding: Encoding, declared: Layout) -> Encoding:
    """With the rules, bounds and words as they stand now. A resumed run may have corrected them."""
    layout = amended(encoding.layout, declared)
    scales = tuple(
        _cut(scale, column.low, column.high)
        for scale, column in zip(encoding.scales, layout.columns, strict=True)
    )
    return encoding.model_copy(update={"layout": layout, "scales": scales})


def _cut(scale: Scale, low: float | None, high: float | None) -> Scale:
    def inside(value: float) -> float:
        return min(max(value, -math.inf if low is None else low), math.inf if high is None else high)

    limits = {"low": inside(scale.low), "high": inside(scale.high), "atoms": tuple(map(inside, scale.atoms))}
    return scale.model_copy(update=limits)
