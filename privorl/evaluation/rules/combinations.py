"""Combinations that never occur: of two categories, of a category in turn, or of one and a number."""

from collections.abc import Iterator
from functools import partial
from itertools import combinations

import numpy as np

from privorl.data.frame import Frame
from privorl.data.rows import common_values
from privorl.evaluation.rules.candidate import (
    MIN_ROWS,
    ROUNDING,
    Candidate,
    amounts,
    is_whole,
    limits,
    literal,
    name,
    round_out,
)
from privorl.text import show

MAX_CATEGORIES = 40
MAX_LEVELS = 20
# The empty cells of a pair of columns that are tested, from the one that synthetic rows fill most.
MAX_CELLS = 6
# A cell is empty with at most this share of what independent columns would put there,
EMPTY = 0.05
# if that is this many units.
EXPECTED = 5
# A value limits a number if it rules out this share of the rows,
RULED_OUT = 0.1
# and the last 2% of its own rows lie within this many deviations of the limit. A mere trend thins out.
SHARP = 0.1
# Pairs of a category's value and a number, times the rows of each.
MAX_WORK = 20_000_000


def _categories(real: Frame) -> dict[int, np.ndarray]:
    found = [i for i in real.where("observation", "action") if real.variables[i].is_category]
    return {i: common_values(real.values[:, i], MAX_LEVELS) for i in found[:MAX_CATEGORIES]}


def _ranks(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Each value's place among the levels, or MAX_LEVELS."""
    return np.where(np.isin(values, levels), levels.searchsorted(values), MAX_LEVELS)


def _counts(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    side = MAX_LEVELS + 1
    return np.bincount(a * side + b, minlength=side**2).reshape(side, side)[:-1, :-1]


def _empty_cells(real: Frame, counts: np.ndarray, drawn: np.ndarray, in_turn: bool) -> list[tuple[int, int]]:
    expected = np.outer(counts.sum(1), counts.sum(0)) / max(counts.sum(), 1)
    # A value that lasts makes every change rare, so a change is also set against its reverse.
    empty = counts <= EMPTY * (np.minimum(expected, counts.T) if in_turn else expected)
    empty &= (expected * (real.units[-1] + 1) >= EXPECTED * len(real)) & (drawn > 0)
    return sorted(((a, b) for a, b in np.argwhere(empty)), key=lambda cell: -drawn[cell])[:MAX_CELLS]


def _in_cell(frame: Frame, i: int, a: float, j: int, b: float) -> np.ndarray:
    return (frame.values[:, i] == a) & ((frame.following if i == j else frame.values)[:, j] == b)


def cells(real: Frame, synthetic: Frame) -> Iterator[Candidate]:
    levels, pair = _categories(real), (real, synthetic)
    now = [{i: _ranks(frame.values[:, i], levels[i]) for i in levels} for frame in pair]
    # Where a category has an order or never changes, `changes` says the same in one rule.
    words = [i for i in levels if amounts(real.variables[i], levels[i]) is None or len(levels[i]) > 2]
    for i, j in [*combinations(levels, 2), *((i, i) for i in words if not real.variables[i].static)]:
        counts, drawn = (
            _counts(ranks[i], _ranks(frame.following[:, i], levels[i]) if i == j else ranks[j])
            for frame, ranks in zip(pair, now, strict=True)
        )
        x, y = real.variables[i], real.variables[j]
        for row, column in _empty_cells(real, counts, drawn, i == j):
            a, b = levels[i][row], levels[j][column]
            first = f"previous({name(x)})" if i == j else name(x)
            rule = f"not ({first} == {literal(x, a)} and {name(y)} == {literal(y, b)})"
            breach = f"{show(x.name)} = {x.spell(a)} with {show(y.name)} = {y.spell(b)}"
            if i == j:
                breach = f"{show(x.name)} going from {x.spell(a)} to {x.spell(b)}"
            breaks = partial(_in_cell, i=i, a=a, j=j, b=b)
            yield Candidate("combination", tuple(dict.fromkeys((x.name, y.name))), breach, breaks, rule)


def _past_limit(frame: Frame, i: int, level: float, j: int, sign: int, limit: float) -> np.ndarray:
    return (frame.values[:, i] == level) & (sign * frame.values[:, j] > limit)


def limited_numbers(real: Frame) -> Iterator[Candidate]:
    numbers = [j for j, variable in enumerate(real.variables) if not variable.is_category]
    categories = list(_categories(real).items())[: MAX_WORK // (len(real) * len(numbers) + 1)]
    members = [(i, level, real.values[:, i] == level) for i, levels in categories for level in levels]
    for j in numbers:
        y, values = real.variables[j], real.values[:, j]
        known, whole = ~np.isnan(values), is_whole(values)
        ordered = np.sort(values[known])
        spread = float(ordered.std()) if len(ordered) else 0.0
        for i, level, rows in members:
            own, x = values[rows & known], real.variables[i]
            if len(own) < MIN_ROWS or not spread:
                continue
            ends = zip((-1, 1), limits(own), np.quantile(own, [0.02, 0.98], method="nearest"), strict=True)
            for sign, limit, near in ends:
                below = ordered.searchsorted(limit, "left" if sign < 0 else "right") / len(ordered)
                if (below if sign < 0 else 1 - below) < RULED_OUT or abs(limit - near) > SHARP * spread:
                    continue
                limit = limit if whole else round_out(limit, 10 if y.date else spread, up=sign > 0)
                op = "<" if sign < 0 else ">"
                rule = f"not ({name(x)} == {literal(x, level)} and {name(y)} {op} {literal(y, limit)})"
                breach = f"{show(x.name)} = {x.spell(level)} with {show(y.name)} {op} {y.spell(limit)}"
                edge = sign * limit + ROUNDING * spread
                breaks = partial(_past_limit, i=i, level=level, j=j, sign=sign, limit=edge)
                yield Candidate("combination", (x.name, y.name), breach, breaks, rule)
