"""A table of real episodes and their continuations, under the real ids."""

import os

import numpy as np
import pandas as pd

from privorl.data.episodes import Episodes
from privorl.data.layout import Layout
from privorl.data.rows import row_steps
from privorl.formats.table.write import TableWriter, frame, written_header

# Which continuation of its episode a row belongs to, from 0, and whether the row is a real one.
ADDED = ("continuation", "given")


class ContinuedWriter(TableWriter):
    def __init__(self, path: str | os.PathLike[str], layout: Layout, ids: pd.DataFrame) -> None:
        """`ids` has a row for each given episode."""
        super().__init__(path, layout)
        self.ids = ids
        for name in ADDED:
            while name in self.names:
                name = f"new_{name}"
            self.names.append(name)

    def extend(self, chunk: Episodes, known: np.ndarray, sources: np.ndarray, numbers: np.ndarray) -> None:
        """For each episode: its given rows, the one that it continues, and its number among those."""
        table, header = frame(chunk, 0, as_text=True, real=True), written_header(self._schema)
        rows = np.repeat(sources, chunk.lengths)
        for name in {None, self._schema.person, self._schema.episode} & header.keys():
            table[header[name]] = self.ids[name].to_numpy()[rows] if name in self.ids else rows
        table[self.names[-2]] = np.repeat(numbers, chunk.lengths)
        table[self.names[-1]] = (row_steps(chunk) < np.repeat(known, chunk.lengths)).astype(int)
        self._append(table, header=False)
