"""Writes a whole data set: completely or not at all, and never over an existing one."""

import re
from pathlib import Path

import numpy as np

from privorl.data.episodes import Episodes
from privorl.errors import InputError
from privorl.formats import record
from privorl.formats.flat.write import write_flat
from privorl.formats.minari.write import MinariWriter
from privorl.runtime.files import creating, refuse_existing

FLAT_SUFFIXES = (".hdf5", ".h5", ".npz")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")
# Steps converted at a time.
CHUNK_STEPS = 1 << 18


def check_target(out: Path) -> None:
    refuse_existing(out)
    if out.suffix.lower() in _TABLE_SUFFIXES:
        raise InputError(f"{out}: arrays are not saved as a table. Name a folder, or a .hdf5 or .npz file.")


def save(episodes: Episodes, out: Path | str, *, dataset_id: str | None = None) -> Path:
    """Writes a flat file if `out` ends in .hdf5, .h5 or .npz, and else a Minari data set in `out`/data."""
    out = Path(out)
    check_target(out)
    flat = out.suffix.lower() in FLAT_SUFFIXES
    try:
        with creating(out) as path:
            if flat:
                write_flat(episodes, path)
            else:
                _write_minari(episodes, path / "data", dataset_id or _id_for(out))
    except OSError as error:
        raise InputError(
            f"{out} cannot be written: {error.strerror or error}. Choose another place."
        ) from error
    return out


def _id_for(out: Path) -> str:
    name = re.sub(r"[^-\w]", "-", out.name)
    return f"privorl/{name}" if re.search(r".-v\d+$", name) else f"privorl/{name}-v0"


def _write_minari(episodes: Episodes, folder: Path, dataset_id: str) -> None:
    with MinariWriter(folder, episodes.layout, dataset_id) as writer:
        writer.metadata |= record.about(episodes)
        cuts = np.flatnonzero(np.diff(episodes.offsets[:-1] // CHUNK_STEPS)) + 1
        for indices in np.split(np.arange(len(episodes)), cuts):
            writer.write(episodes.select(indices))
