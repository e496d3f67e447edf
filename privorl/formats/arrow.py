"""Arrow and Parquet files, as named arrays."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from hashlib import sha256
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from privorl.errors import InputError
from privorl.formats.archives import UNREADABLE, MemoryArchive, Room, Variants, reading
from privorl.formats.collector import Stack

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


@contextlib.contextmanager
def open_arrow(path: Path) -> Iterator[ds.Fragment]:
    """Through a Python file, as Arrow takes only UTF-8 paths."""
    format = ds.ParquetFileFormat() if path.suffix == ".parquet" else ds.IpcFileFormat()
    with reading(path), path.open("rb") as file:
        yield format.make_fragment(file)


class ArrowArchive(MemoryArchive):
    """The columns of several files, one after another. A struct's fields are called "column.field"."""

    def __init__(self, place: str, paths: Sequence[Path], room: Room) -> None:
        stacks, ragged = defaultdict[str, Stack](Stack), set()
        self.rows = 0
        for path in paths:
            for table in _tables(path):
                room.add(table.nbytes)
                self.rows += len(table)
                for name in table.column_names:
                    try:
                        stacks[name].add({name: _array(table[name])}, len(table), str(path))
                    except (InputError, ValueError, TypeError, NotImplementedError):
                        ragged.add(name)
        whole = {name: stack.take()[name] for name, stack in stacks.items() if stack.rows == self.rows}
        # These matter only if they are read.
        faulty = dict.fromkeys(stacks, UNREADABLE) | dict.fromkeys(ragged)
        super().__init__(faulty | whole, place)
        self._stacks = stacks

    def _read(self, name: str) -> np.ndarray:
        return self._array(name)  # No copy is needed, since the arrays are nobody else's.

    def variants(self, name: str) -> Variants:
        return self._stacks[name].variants[name]


def _tables(path: Path) -> Iterator[pa.Table]:
    """The file in pieces, without its images."""
    with open_arrow(path) as file:
        columns = [field.name for field in file.physical_schema if "binary" not in str(field.type)]
        batches = file.to_batches(columns=columns, batch_size=16384, batch_readahead=1, use_threads=False)
        for table in map(pa.table, filter(len, batches)):
            while any(map(pa.types.is_struct, table.schema.types)):
                table = table.flatten()
            yield table


def _array(column: pa.ChunkedArray) -> np.ndarray:
    """An empty cell becomes NaN or an empty word. Lists that differ in length raise a ValueError."""
    shape = [len(column)]
    while isinstance(column.type, _LISTS):
        (size,) = pc.unique(pc.list_value_length(column).fill_null(0)).to_pylist() or [0]
        shape.append(size)
        column = pc.list_flatten(column)
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or column.type == pa.bool_():
        return column.to_numpy().reshape(shape)
    words = column.cast(pa.string()).fill_null("").combine_chunks().dictionary_encode()
    # Every row takes the room of the longest word, so a long one is replaced by its digest.
    texts = [word.encode() for word in words.dictionary.to_pylist()]
    short = [text if len(text) <= 64 else sha256(text).hexdigest().encode() for text in texts]
    return np.array(short, bytes)[words.indices.to_numpy()].reshape(shape)
