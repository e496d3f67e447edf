"""How much data privorl takes. Readers check what a header claims before they allocate it."""

from collections.abc import Callable, Sequence

import numpy as np

from privorl.data.layout import Layout
from privorl.errors import InputError

# Observation and action values in one step.
MAX_WIDTH = 4096
MAX_EPISODE_STEPS = 1_000_000
MAX_STEPS = 200_000_000
# Steps times width.
MAX_CELLS = 2_000_000_000
# The choices of all the discrete parts of one declared space.
MAX_CHOICES = 100_000
# The declared values of all the categories of data that is synthesized.
MAX_MODELLED_CHOICES = 20_000
# The size of a number. The private histograms that find each column's range end here.
MAX_VALUE = 2.0**62
# Compressed input may unpack to this many bytes, or to this many times its own size if that is more.
MAX_UNPACKED = 2**29
MAX_UNPACKED_RATIO = 100
TOO_LARGE = "is past the limit of ±2^62 (about 4.6e18). Use a larger unit or a logarithm, or fix the value."


def check_size(place: str, steps: int, width: int) -> None:
    if width > MAX_WIDTH:
        raise InputError(
            f"{place}: a step has {width:,} values, and the limit is {MAX_WIDTH:,}. Leave out some columns."
        )
    if steps > MAX_STEPS:
        raise InputError(f"{place}: there are {steps:,} steps, and the limit is {MAX_STEPS:,}. Use a part.")
    if steps * width > MAX_CELLS:
        raise InputError(
            f"{place}: {steps:,} steps of {width:,} values are over the limit of {MAX_CELLS:,} values. "
            "Use fewer episodes or columns."
        )


def check_unpacked(place: str, unpacked: float, packed: float) -> None:
    """Both sizes are in bytes. Real logs shrink far less, so only a made-up file can exhaust the memory."""
    if unpacked > max(MAX_UNPACKED, MAX_UNPACKED_RATIO * packed):
        raise InputError(
            f"{place} unpacks to over {MAX_UNPACKED // 2**20} MiB and over {MAX_UNPACKED_RATIO} times its "
            "own size, which is the limit. Save it without compression, or use a part."
        )


def check_categories(layout: Layout) -> None:
    """Undeclared values need no limit, since only those that many units hold are chosen."""
    sizes = {column.name: len(column.values) for column in layout.columns if column.declared}
    if sum(sizes.values()) > MAX_MODELLED_CHOICES:
        largest = max(sizes, key=sizes.__getitem__)
        raise InputError(
            f"The categories have {sum(sizes.values()):,} values together, {sizes[largest]:,} of them in "
            f'"{largest}", and synthesis takes at most {MAX_MODELLED_CHOICES:,}. Group them, or describe '
            "each by features."
        )


def check_episode(place: str, steps: int) -> None:
    if steps > MAX_EPISODE_STEPS:
        raise InputError(
            f"{place}: an episode has {steps:,} steps, and the limit is {MAX_EPISODE_STEPS:,}. "
            "Check how the episodes' ends are marked."
        )


def check_values(matrix: np.ndarray, names: Sequence[str], locate: Callable[[int], str]) -> None:
    """`locate` names the place of a row. Gaps pass."""
    low, high = (float(extreme.reduce(matrix, None, initial=0)) for extreme in (np.fmin, np.fmax))
    if max(-low, high) > MAX_VALUE:
        row, column = np.argwhere(np.abs(matrix) > MAX_VALUE)[0]
        raise InputError(f'{locate(int(row))}: {matrix[row, column]:g} in "{names[column]}" {TOO_LARGE}')
