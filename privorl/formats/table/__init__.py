"""Tables in which one row is one step: CSV, TSV, Parquet, xlsx and DataFrames."""

from privorl.formats.table.draft import draft_schema
from privorl.formats.table.files import is_table
from privorl.formats.table.read import read_table
from privorl.formats.table.write import TableWriter, to_frame

__all__ = ["TableWriter", "draft_schema", "is_table", "read_table", "to_frame"]
