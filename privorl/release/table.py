"""Checks synthetic.csv. Only a release with a table imports this, and so pandas."""

import contextlib
import csv
import itertools
import math
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from privorl.data.episodes import Episodes
from privorl.data.layout import Layout
from privorl.data.rows import episode_rows
from privorl.data.schema import Schema
from privorl.formats.table import TableWriter, read_written
from privorl.formats.table.checks import has_more_decimals
from privorl.formats.table.write import written_header
from privorl.release.label import TABLE
from privorl.rules import declared_rules, quote


def compared_with_table(blocks: Iterable[Episodes], release: Path, layout: Layout) -> Iterator[Episodes]:
    """Passes the arrays' blocks on. After the last, it raises unless the table holds the same data."""
    assert layout.table is not None
    with tempfile.TemporaryDirectory(prefix="privorl-") as scratch:
        with TableWriter(again := Path(scratch, TABLE), layout) as writer:
            for block in blocks:
                yield block
                writer.write(block)
                _check_arrays(block)
        _compare_tables(release / TABLE, again, layout.table)


def check_declared(release: Path, schema: Schema) -> str:
    """Reads the table as a recipient would, and counts as `inspect` does."""
    if failed := [str(check) for check in read_written(release / TABLE, schema).checks if check.rows]:
        raise ValueError(f"{TABLE} goes against its schema. {'. '.join(failed[:3])}")
    parts: dict[str, object] = {"rules": schema.rules, "times": schema.time_grid}
    parts |= {"derived columns": schema.derived, "decimals": schema.decimals}
    return f"every row keeps to what the schema declares: {', '.join(name for name in parts if parts[name])}"


def _check_arrays(block: Episodes) -> None:
    """The arrays have more digits than the table, and their times are not compared with its own."""
    schema = block.layout.table
    if schema is None or not schema.declares:
        return
    rows = episode_rows(block)
    for rule in declared_rules(block.layout):
        if not rule.holds(rows).all():
            raise ValueError(f"the arrays break the rule {quote(rule.text)}")
    for name, decimals in schema.decimals.items():
        if has_more_decimals(rows[name], decimals).any():
            raise ValueError(f"the arrays have more than {decimals} decimals in {quote(name)}")
    if schema.time is not None and schema.time_grid and not schema.time_grid.allows(rows[schema.time]).all():
        raise ValueError("the arrays have a time that the schema does not allow")


def _compare_tables(path: Path, again: Path, schema: Schema) -> None:
    """Up to rounding, and without the times, which are worked out from the arrays and not copied."""
    with contextlib.ExitStack() as stack:
        files = (stack.enter_context(p.open(newline="", encoding="utf-8-sig")) for p in (path, again))
        found, expected = (csv.reader(f, delimiter=";" if schema.decimal == "," else ",") for f in files)
        if next(found, None) != next(expected):
            raise ValueError(f"{TABLE} does not have the schema's columns")
        compared = [
            name is None or name not in (schema.time, *schema.derived) for name in written_header(schema)
        ]
        for ours, theirs in itertools.zip_longest(expected, found, fillvalue=list[str]()):
            if ours != theirs and not (len(ours) == len(theirs) and _alike(ours, theirs, compared)):
                raise ValueError(f"{TABLE}, line {found.line_num}, is not the data that the arrays hold")


def _alike(ours: list[str], theirs: list[str], compared: Iterable[bool]) -> bool:
    try:
        return all(
            a == b or math.isclose(float(a.replace(",", ".")), float(b.replace(",", ".")), rel_tol=1e-5)
            for a, b in itertools.compress(zip(ours, theirs, strict=True), compared)
        )
    except ValueError:
        return False
