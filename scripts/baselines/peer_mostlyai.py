"""Runs mostlyai-engine with differential privacy on a panel, in a Python environment of its own.

The ε is the engine's own figure. It leaves out what the engine reads without noise: the loss on held-out
people, which sets the checkpoint and the learning rate, the number of people, and each column's precision,
signs and whether it has missing values.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd

import privorl
from privorl.data.schema import Schema

HERE = Path(__file__).resolve().parent
ENVIRONMENT = HERE.parents[1] / "runs" / "peer-mostlyai"
ENGINE = "mostlyai-engine==2.7.3"
# What its tabular models import. The rest of its list is for language models, and brings gigabytes of CUDA.
NEEDS = (
    *("torch==2.13.0", "opacus>=1.6,<2", "datasets>=3", "transformers>=5.5.3", "pandas>=2.2"),
    *("pyarrow>=16", "scikit-learn>=1.4", "joblib>=1.4.2", "psutil<6", "pydantic>=2"),
)
# One process and one thread, so that its CPU time is counted, and glibc keeps freed memory as for privorl.
RUNNING = {"OMP_NUM_THREADS": "1", "LOKY_MAX_CPU_COUNT": "1"}
RUNNING |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


@dataclass(frozen=True)
class Settings:
    """The two models' ε, value protection included, add up to `eps`. Each has half of δ."""

    eps: float = 10
    delta: float = 1e-6
    # On a CPU, a step of the engine's default, "Medium", takes about eight times as long.
    model: str = "Small"
    # Of the model of rows and of the static columns' model, each rounded to whole epochs.
    steps: int = 400
    static_steps: int = 600
    batch: int = 256
    # The engine divides a person's loss by the rows in the batch, so gradients are small, and a norm above
    # them buys only noise. Adam ignores the scale, so little is lost by clipping them all.
    clip: float = 0.001
    # The static columns' model has this share of ε, and each model gives this share to value protection.
    static_share: float = 0.2
    protection_share: float = 0.25


def interpreter(folder: Path = ENVIRONMENT) -> Path:
    python, mark = folder / ("Scripts" if os.name == "nt" else "bin") / "python", folder / ENGINE
    if not mark.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for arguments in NEEDS, ("--no-deps", ENGINE):
            subprocess.run([python, "-m", "pip", "install", "-q", *arguments], check=True, env=_apart())
        mark.touch()
    return python


def _apart(**extra: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | extra


def synthesize(
    source: Any, schema: Any, settings: Settings | None = None, environment: Path = ENVIRONMENT
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The peer gets the table as privorl reads it, and the schema's types and bounds."""
    settings, data = settings or Settings(), privorl.load(source, schema)
    schema = data.layout.table
    if schema is None or schema.person is None or schema.episode not in (None, schema.person):
        raise privorl.InputError("The peer takes a table with one episode a person. Name the person alone.")
    spelled = dict(schema.header)
    real = (
        privorl.load(data).to_dataframe().rename(columns={theirs: ours for ours, theirs in spelled.items()})
    )
    job = {
        "person": schema.person,
        "static": [name for name, entry in schema.entries.items() if entry.static],
        "categories": [column.name for column in data.layout.columns if column.kind == "category"],
        "settings": asdict(settings),
    }
    # The engine returns categories as text, so it gets their positions.
    values = {c.name: list(c.values) for c in data.layout.columns if c.kind == "category"}
    coded = real.assign(**{n: real[n].map({v: str(i) for i, v in enumerate(values[n])}) for n in values})
    python = interpreter(environment)
    with tempfile.TemporaryDirectory(prefix="peer-") as scratch:
        folder = Path(scratch)
        coded.to_parquet(folder / "real.parquet")
        (folder / "job.json").write_text(json.dumps(job))
        alone = _apart(HF_HOME=scratch, HF_HUB_OFFLINE="1", **RUNNING)
        # With -P, the modules beside the script cannot hide those that the engine imports.
        subprocess.run([python, "-P", HERE / "peer_mostlyai_fit.py", folder], check=True, env=alone)
        synthetic = pd.read_parquet(folder / "synthetic.parquet")
        spent = json.loads((folder / "spent.json").read_text())
    for name, listed in values.items():
        synthetic[name] = synthetic[name].map({str(i): value for i, value in enumerate(listed)})
    return _tidied(synthetic[real.columns], schema).rename(columns=spelled), spent


def _tidied(table: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """What the schema makes public is free to the peer too: the bounds, and that time runs forward."""
    ranges = {**schema.entries, **({schema.reward.column: schema.reward} if schema.reward else {})}
    for name, entry in ranges.items():
        if entry.type in ("number", "integer"):
            table = table.assign(**{name: table[name].astype(float).clip(entry.min, entry.max)})
    order = [name for name in (schema.person, schema.time) if name]
    return table.sort_values(order, kind="stable", ignore_index=True)
