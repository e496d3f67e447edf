"""One episode of Minari's Arrow or Parquet storage."""

import json
from functools import reduce
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from privorl.data.limits import check_episode, check_size
from privorl.formats.arrow import numbers, open_arrow
from privorl.formats.assembly import flags
from privorl.formats.collector import Collector
from privorl.formats.spaces import Leaf

_COLUMNS = ["observations", "actions", "rewards", "terminations"]


def collect(folder: Path, id: int, storage: str, spaces: dict[str, list[Leaf]], collector: Collector) -> None:
    place = f"{collector.place}, episode {id}"
    files = sorted(folder.glob(f"part-*.{storage}"), key=lambda path: (len(path.name), path.name))
    width = sum(leaf.width for found in spaces.values() for leaf in found)
    # Whole tables: Minari takes each batch of 32,768 rows for an episode.
    tables, rows = [], 0
    for path in files:
        with open_arrow(path) as part:
            rows += part.count_rows()
            check_episode(place, rows - 1)
            check_size(collector.place, collector.rewards.rows + rows, width)
            tables.append(part.to_table(columns=_COLUMNS, use_threads=False))
    table = pa.concat_tables(tables)
    # Beside the final observation, the other columns have a row of padding.
    about = folder / "metadata.json"
    steps = json.loads(about.read_bytes()).get("total_steps", rows - 1) if about.exists() else rows - 1
    if rows - steps not in (0, 1):
        raise ValueError(f"it has {rows} rows for {steps} steps")
    observations, actions = (
        {
            leaf.name(root): numbers(reduce(_field, leaf.path, part[f"{root}s"]), place, leaf.name(root))
            for leaf in spaces[root]
        }
        for root, part in (("observation", table), ("action", table[:steps]))
    )
    rewards, ended = (numbers(table[name][:steps], place, name) for name in ("rewards", "terminations"))
    collector.add(id, observations, actions, rewards, bool(flags(ended, place, "terminations")[-1:].any()))


def _field(column: pa.ChunkedArray, key: str | int) -> pa.ChunkedArray:
    return pc.struct_field(column, [str(key)])
