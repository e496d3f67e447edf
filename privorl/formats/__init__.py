"""The registry of formats. A new one is a module or a folder here, and an entry in `FORMATS`."""

from importlib import import_module
from pathlib import Path
from typing import Any

from privorl.data.episodes import Episodes
from privorl.data.options import Options
from privorl.errors import InputError

# A format's `load(source, options)` gets a Path or an object in memory, and returns None for what is not
# its own. It is imported only once the formats before it have declined.
FORMATS = ("minari", "episodic", "flat", "lerobot", "table")
_PICKLES = (".pkl", ".pickle", ".p", ".pt", ".pth", ".d3", ".joblib")


def read(source: Any, options: Options) -> Episodes:
    """What the first format that knows the source makes of it."""
    if isinstance(source, Episodes):
        return source
    if isinstance(source, Path) and source.suffix.lower() in _PICKLES and source.is_file():
        raise InputError(
            f"{source} is a pickle, which can run code when it is opened, so privorl does not read it. "
            "Save its arrays with numpy.savez."
        )
    for name in FORMATS:
        episodes = import_module(f"{__name__}.{name}").load(source, options)
        if episodes is not None:
            return episodes
    if not isinstance(source, Path):
        raise InputError(
            f"A {type(source).__name__} cannot be read. Pass a path, a Minari id, a task's name, Episodes, "
            "a MinariDataset, a d3rlpy buffer, a DataFrame, a dict of arrays, a TensorDict, or a list of "
            "episodes or of files."
        )
    if source.is_dir():
        raise InputError(
            f"{source} is not a Minari data set (data/main_data.hdf5), a LeRobot one (meta/info.json with a "
            "codebase_version), a folder of NPZ files or a finished run. Name the data set's own folder, "
            "or a file."
        )
    raise InputError(f"{source} is in no known format. Use HDF5, NPZ, CSV, TSV, Parquet or xlsx.")
