"""Laws that a table may keep, suggested by its layout and the model's own samples. That costs nothing."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.layout import Column, Value
from privorl.data.rows import row_matrix, row_times
from privorl.data.times import TimeGrid
from privorl.model.encoding import Encoding

MOST_CELLS, MOST_CLASSES = 150, 24
MOST_NUMBERS = 24
# A model that has missed a law fills its cell by chance, and hardly more.
ABOVE_CHANCE = 1.25
ROWS = 20_000
TAILS = np.array([0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5])


class Bound(NamedTuple):
    """`expression` is at most `limit` if `side` is 1, and at least that if it is -1."""

    expression: str
    side: int
    limit: float

    @property
    def text(self) -> str:
        return f"{self.expression} {'<=' if self.side > 0 else '>='} {self.limit:.15g}"


class Number(NamedTuple):
    # As an expression.
    name: str
    column: int
    values: np.ndarray
    whole: bool
    moves: bool
    is_time: bool


def combinations(pool: Episodes, encoding: Encoding, episodic: bool, least: float) -> list[str]:
    """That two classes never meet in a row, or never follow each other, as they do in `least` of the rows."""
    rows, later = row_matrix(pool, False)[:ROWS], ~np.roll(pool.at_ends(np.ones(len(pool), bool)), 1)[:ROWS]
    classes = [
        (column, _classes(column, scale.atoms * (not scale.continuous), rows[:, n]))
        for n, (column, scale) in enumerate(zip(pool.layout.columns, encoding.scales, strict=True))
        if _nameable(column, pool)
    ]
    classes = [(column, own) for column, own in classes if len(own) > 1]
    cells, steady = [], []

    def add(first: dict[str, np.ndarray], second: dict[str, np.ndarray]) -> None:
        a, b = (np.array(list(own.values()), np.float32) for own in (first, second))
        shares, expected = a @ b.T / a.shape[1], np.outer(a.mean(1), b.mean(1))
        for (x, y), share, chance in zip(
            itertools.product(first, second), shares.flat, expected.flat, strict=True
        ):
            if least < share < ABOVE_CHANCE * chance:
                # The model has often learned part of a law, so the cells that lack the most rows come first.
                cells.append(((share - chance) / chance**0.5, f"not ({x} and {y})"))

    for (_, first), (_, second) in itertools.combinations(classes, 2):
        add(first, second)
    for column, own in classes if episodic and later.any() else ():
        if not column.static:
            steady += [f"`{column.name}` == previous(`{column.name}`)"] * (column.kind == "category")
            before = {f"previous({name})": np.roll(x, 1)[later] for name, x in own.items()}
            add(before, {name: x[later] for name, x in own.items()})
    return steady + [text for _, text in sorted(cells)[:MOST_CELLS]]


def _nameable(column: Column, pool: Episodes) -> bool:
    assert pool.layout.table is not None
    return column.name in pool.layout.table.names and not column.clock and "`" not in column.name


def _classes(column: Column, atoms: tuple[float, ...], x: np.ndarray) -> dict[str, np.ndarray]:
    name, found = f"`{column.name}`", {}
    listed: dict[float, Value] = (
        dict(enumerate(column.values)) if column.kind == "category" else {atom: atom for atom in atoms}
    )
    for code in sorted(listed, key=lambda code: -np.count_nonzero(x == code))[:MOST_CLASSES]:
        if literal := _literal(listed[code]):
            found[f"{name} == {literal}"] = x == code
    if column.missing:
        found |= {f"missing({name})": np.isnan(x), f"not missing({name})": ~np.isnan(x)}
    return {text: own for text, own in found.items() if own.any()}


def _literal(value: Value) -> str | None:
    if not isinstance(value, str):
        return f"{value:.15g}"
    return next((f"{mark}{value}{mark}" for mark in "'\"" if mark not in value), None)


def bounds(pool: Episodes, episodic: bool) -> list[Bound]:
    """On the order of two columns, and on how a column changes."""
    found, numbers, later = (
        [],
        number_columns(pool, episodic),
        ~np.roll(pool.at_ends(np.ones(len(pool), bool)), 1)[:ROWS],
    )
    for a, b in itertools.permutations(numbers, 2):
        if 0 < (a.values > b.values).sum() < (a.values < b.values).sum() / 2:
            found.append(Bound(f"{a.name} - {b.name}", 1, 0))
    changes = [
        x._replace(name=f"({x.name} - previous({x.name}))", values=np.diff(x.values, prepend=np.nan)[later])
        for x in numbers
        if x.moves and episodic
    ]
    gap = next((x for x in changes if x.is_time), None)
    for x in changes:
        if x is gap or not (known := ~np.isnan(x.values)).any():
            continue
        limits = {0.0, float(np.rint(np.median(x.values[known]))), float(np.rint(x.values[known].mean()))}
        found += [Bound(x.name, side, limit) for limit in sorted(limits) for side in (1, -1)]
        if gap and (rate := np.rint(x.values[known].sum() / max(gap.values[known].sum(), 1e-9))):
            found += [Bound(weighted_sum([(1, x), (-rate, gap)]), side, 0) for side in (1, -1)]
    return found


def number_columns(pool: Episodes, episodic: bool) -> list[Number]:
    schema, rows, found = pool.layout.table, row_matrix(pool, episodic)[:ROWS], []
    assert schema is not None
    whole_time = all(column.kind == "integer" for column in pool.layout.columns if column.clock)
    for index, (column, x) in enumerate(zip(pool.layout.columns, rows.T, strict=True)):
        is_time = column.clock == "start" and episodic and "`" not in str(schema.time)
        if column.kind == "category" or not (is_time or _nameable(column, pool)):
            continue
        entry, name = schema.entries.get(column.name), f"`{schema.time if is_time else column.name}`"
        if (schema.time_type if is_time else entry and entry.type) == "date":
            name = f"({name} - 1970-01-01)"
        if len(np.unique(x[~np.isnan(x)])) > 1:
            whole = whole_time if is_time else column.kind == "integer"
            found.append(Number(name, index, x, whole, is_time or not column.static, is_time))
    return sorted(found, key=lambda x: not x.is_time)[:MOST_NUMBERS]


def weighted_sum(terms: list[tuple[float, Number]]) -> str:
    parts = (f"{'-+'[int(k > 0)]} {f'{abs(k):.15g} * ' * int(abs(k) != 1)}{x.name}" for k, x in terms)
    return " ".join(parts).removeprefix("+ ")


def usual_times(pool: Episodes) -> np.ndarray:
    """The times that a listed grid may hold."""
    times = row_times(pool)
    values, counts = np.unique(np.zeros(0) if times is None else times.round(9), return_counts=True)
    usual = counts >= max(2, len(pool) / 500)
    return values[usual] if counts[usual].sum() > pool.steps / 2 and usual.sum() <= 200 else values[:0]


def grids(pool: Episodes) -> dict[str, list[TimeGrid]]:
    """First times, last times and regular steps."""
    if (times := row_times(pool)) is None:
        return {}
    starts, ends = times[pool.offsets[:-1]], times[pool.offsets[1:] - 1]
    gaps, counts = np.unique(np.diff(times)[np.diff(times) > 1e-8].round(8), return_counts=True)
    common = gaps[np.argsort(-counts)[:3]][np.sort(counts)[::-1][:3] > counts.sum() / 20]
    values, counts = np.unique(starts, return_counts=True)
    # Earlier than any episode starts, so that a step sets no bound.
    early = times.min() - np.ptp(times)
    steps = [
        TimeGrid(min=origin - step * math.ceil((origin - early) / step), step=step)
        for step in map(_exact, common)
        for origin in (
            {0.0, float(values[counts.argmax()])} | set(range(int(step) * (step % 1 == 0 and step <= 14)))
        )
    ]
    if pool.layout.table and pool.layout.table.time_type == "date":
        new_year = float(np.datetime64(math.floor(early), "D").astype("M8[Y]").astype("M8[D]").astype(float))
        steps += [TimeGrid(min=new_year - day, step=n, months=True) for n in (1, 3, 12) for day in (0, 1)]
    return {
        "first": [TimeGrid(min=time) for time in np.unique(np.quantile(starts, TAILS, method="lower"))],
        "last": [TimeGrid(max=time) for time in np.unique(np.quantile(ends, 1 - TAILS, method="lower"))],
        "step": steps,
    }


def _exact(gap: float) -> float:
    """A gap between dates is a whole number of seconds."""
    seconds = round(gap * 86_400)
    return seconds / 86_400 if seconds and math.isclose(seconds / 86_400, gap, rel_tol=1e-5) else float(gap)
