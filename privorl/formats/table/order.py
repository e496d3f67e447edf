"""Which rows make up each episode, in what order, and how it ends."""

from dataclasses import dataclass

import numpy as np

from privorl.data import limits
from privorl.data.schema import Schema
from privorl.formats.grouping import changes, sort_rows
from privorl.formats.table.grid import Grid
from privorl.formats.table.labels import read_flags
from privorl.formats.table.text import count
from privorl.text import show

_NAME_IDS = 'Name the column that tells episodes apart with person = "..." or episode = "..." in the schema'


@dataclass(frozen=True)
class Arrangement:
    rows: np.ndarray  # the grid's rows, one episode after another
    lengths: np.ndarray
    people: np.ndarray | None
    terminated: np.ndarray
    ambiguity: str | None

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths


def arrange(
    grid: Grid, schema: Schema, time: np.ndarray | None, people: np.ndarray | None, episode: np.ndarray | None
) -> Arrangement:
    flags = {name: _flags(grid, name) for name in (schema.terminated, schema.truncated) if name is not None}
    person = np.zeros(len(grid), np.int64) if people is None else people
    ambiguity = None
    grid.reading["episodes"] = "the rows that share their ids"
    grid.reading["row order"] = "as in the source" if time is None else "by time within an episode"
    if episode is None:
        episode, ambiguity = _without_ids(grid, schema, list(flags.values()))

    rows = sort_rows([person, episode], time)
    same = ~changes(person[rows], episode[rows])[:-1]
    starts = np.flatnonzero(np.concatenate([[True], ~same]))
    lengths = np.diff(starts, append=len(rows))
    if time is not None:
        if (repeated := same & (np.diff(time[rows]) == 0)).any():
            _check_times(grid, schema, rows, repeated)
        if (np.diff(rows)[same] < 0).any():
            grid.notes.append(f"Rows were sorted by column {show(schema.time)}.")
    for name, flag in flags.items():
        _check_flag(grid, name, rows, same, flag[rows])
    terminated = np.zeros(len(starts), bool)
    if schema.terminated is not None:
        terminated = flags[schema.terminated][rows[starts + lengths - 1]]
    people = None if people is None else people[rows[starts]]

    if schema.max_steps is not None and (long := lengths > schema.max_steps).any():
        kept = np.arange(len(rows)) - np.repeat(starts, lengths) < schema.max_steps
        grid.report(
            "max_steps", f"were left out, as they lie past max_steps = {schema.max_steps}", rows[~kept]
        )
        rows = rows[kept]
        lengths, terminated = np.minimum(lengths, schema.max_steps), terminated & ~long
    if lengths.max() > limits.MAX_EPISODE_STEPS:
        raise grid.fault(
            rows[lengths[: lengths.argmax()].sum()],
            f"the episode that starts here has {lengths.max():,} rows, and the limit is "
            f"{limits.MAX_EPISODE_STEPS:,}. {_NAME_IDS}, or set max_steps.",
        )
    return Arrangement(rows, lengths, people, terminated, ambiguity)


def _flags(grid: Grid, name: str) -> np.ndarray:
    values = read_flags(grid, name)
    grid.refuse(name, np.isnan(values), "does not say whether the episode ends. Write 1 or 0.")
    return values == 1


def _without_ids(grid: Grid, schema: Schema, flags: list[np.ndarray]) -> tuple[np.ndarray, str | None]:
    """Rows are parted only where the schema or a flag says so, because a split weakens the guarantee."""
    if schema.max_steps == 1:
        grid.notes.append("With max_steps = 1 and no ids, each row is an episode of its own.")
        grid.reading["episodes"] = "each row is one"
        return np.arange(len(grid)), None
    remedy = f"{_NAME_IDS}, or write max_steps = 1 if each row stands alone."
    grid.reading["episodes"] = "one ends at each flag" if flags else "all rows are one"
    if not flags:
        grid.notes.append("With no person or episode column, all rows are one episode.")
        return np.zeros(len(grid), np.int64), f"Nothing says where an episode ends. {remedy}"
    ends = np.logical_or.reduce(flags)
    if (runs := ends[1:] & ends[:-1]).any():
        raise grid.fault(
            int(runs.argmax()) + 1,
            f"an end flag follows another: it may be a one-step episode or the same end again. {remedy}",
        )
    grid.notes.append("With no person or episode column, an episode ends at each flag, in the file's order.")
    return np.cumsum(ends) - ends, None


def _check_times(grid: Grid, schema: Schema, rows: np.ndarray, repeated: np.ndarray) -> None:
    if schema.repeated_times == "keep" or grid.excuses(rows[1:][repeated]):
        grid.notes.append(
            f"Kept the file's order for {count(int(repeated.sum()), 'row')} with a repeated time."
        )
        return
    at = int(repeated.argmax())
    raise grid.fault(
        rows[at + 1],
        f"{grid.cell(str(schema.time), rows[at + 1])} repeats the time on {grid.line(rows[at])} in the same "
        "episode, so their order is not clear. Delete a duplicate, name an episode column, or write "
        'repeated_times = "keep" in the schema to keep the file\'s order.',
    )


def _check_flag(grid: Grid, name: str, rows: np.ndarray, same: np.ndarray, flag: np.ndarray) -> None:
    if (off := same & flag[:-1] & ~flag[1:]).any():
        at = int(off.argmax())
        raise grid.fault(
            rows[at + 1],
            f"the episode goes on after column {show(name)} ended it on {grid.line(rows[at])}. If a new one "
            'starts here, name the column that tells them apart with episode = "..."; if not, fix the flag.',
        )
    if (same & flag[:-1]).any():
        grid.notes.append(
            f"Column {show(name)} is set before some episodes' last rows. They end on the last."
        )
