"""Arrow's files, and their columns as arrays."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from privorl.errors import InputError

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


@contextlib.contextmanager
def open_arrow(path: Path) -> Iterator[ds.Fragment]:
    """Through a Python file, as Arrow takes only UTF-8 paths."""
    format = ds.ParquetFileFormat() if path.suffix == ".parquet" else ds.IpcFileFormat()
    with path.open("rb") as file:
        yield format.make_fragment(file)


def numbers(column: pa.ChunkedArray, place: str, name: str) -> np.ndarray:
    """A column of numbers, or of equally long lists of them, with a row for each step."""
    shape = [len(column)]
    while not column.null_count and isinstance(column.type, _LISTS):
        sizes = pc.unique(pc.list_value_length(column)).to_pylist()
        if len(sizes) > 1:
            raise InputError(f'{place}: the lists in "{name}" differ in length. Pad them to one length.')
        shape.append(sizes[0] if sizes else 0)
        column = pc.list_flatten(column)
    if column.null_count:
        raise InputError(f'{place}: "{name}" has empty cells. Fill them or remove their episodes.')
    array = column.to_numpy()
    if array.dtype.kind not in "biuf":
        raise InputError(f'{place}: "{name}" holds text or images. Replace it with numbers, or leave it out.')
    return array.reshape(shape)
