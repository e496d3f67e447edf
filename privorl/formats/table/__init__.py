"""Tables in which one row is one step: CSV, TSV, Parquet, xlsx and DataFrames."""

from pathlib import Path
from typing import Any

import pandas as pd

from privorl.data.episodes import Episodes
from privorl.data.options import Options
from privorl.formats.table.draft import draft_schema
from privorl.formats.table.files import is_table
from privorl.formats.table.read import read_table, read_written
from privorl.formats.table.write import TableWriter, to_frame
from privorl.rules import checked_schema

__all__ = ["TableWriter", "draft_schema", "is_table", "read_table", "read_written", "to_frame"]


def load(source: Any, options: Options) -> Episodes | None:
    if not (is_table(source) if isinstance(source, Path) else isinstance(source, pd.DataFrame)):
        return None
    schema = None if options.schema is None else checked_schema(options.schema)
    return read_table(source, schema)
