"""Decides whether transitions are drawn in chains, each from the state that the last one led to.

The model knows steps better than it knows where states lie. In long episodes, its own steps carry a blurred
state back to where real ones are. In short ones they carry it away, and the tables show which is the case.
"""

from collections.abc import Sequence

import numpy as np
import torch

from privorl.method.mechanism import Context
from privorl.method.pilot import pilot_count
from privorl.method.tables import PILOT_ROWS, TABLES
from privorl.model.critic import TableCritic
from privorl.model.encoding import Encoding
from privorl.model.generator import Generator
from privorl.model.tables import Table, distances
from privorl.runtime.checkpoints import Tensors
from privorl.sampling.pilot import draw_pilot


def choose_chains(run: Context, model: Generator, tables: Sequence[Table]) -> Generator:
    encoding, settings = model.featurizer.encoding, TABLES.tuned(run.config)
    if model.featurizer.autoregressive or run.config.effort == 1 or not _would_show_drift(tables, encoding):
        return model
    chained = model.copy(encoding.model_copy(update={"chain": settings.chain}))

    def compare() -> Tensors:
        count, critic = pilot_count(model, PILOT_ROWS), TableCritic.if_any(tables)
        drawn = [draw_pilot(own, count, run.random, critic).episodes for own in (chained, model)]
        misfits = [np.square(distances(tables, data, False)).mean() ** 0.5 for data in drawn]
        # A chain that terminates cannot restart as real episodes do, so the share of endings may shift.
        ends = [int(data.terminated.sum()) for data in drawn]
        ends_alike = abs(ends[0] - ends[1]) <= 2 * sum(ends) ** 0.5
        return {"kept": torch.tensor(bool(ends_alike and misfits[0] <= misfits[1] + settings.slack))}

    return chained if run.curator.checkpoints.post_processed("chained", compare)["kept"] else model


def _would_show_drift(tables: Sequence[Table], encoding: Encoding) -> bool:
    """Whether each column of the state that can change has a table. The time never has one."""
    changing = {
        place
        for place, column in enumerate(encoding.layout.observations)
        if column.clock or (not column.static and np.ptp(encoding.scales[place].span or (0, 1)))
    }
    return bool(changing) and changing <= {table.columns[0] for table in tables}
