"""data/studies.csv, which the studies write to. Each row records the revision that made it."""

import os
from pathlib import Path

import pandas as pd
from filelock import FileLock
from scoring import ROOT
from scoring.sides import working_revision

from privorl.runtime.files import replacing

PATH = Path(os.getenv("PRIVORL_RESULTS") or ROOT / "data") / "studies.csv"
COLUMNS = ["study", "case", "run", "measure", "value", "revision"]
KEY = COLUMNS[:3]


def read_results() -> pd.DataFrame:
    if not PATH.exists():
        return pd.DataFrame(columns=COLUMNS)
    return pd.read_csv(PATH, dtype={"case": str, "revision": str})


def recorded(study: str, case: str, run: int) -> bool:
    return bool(_rows_of(read_results(), study, case, run).any())


def record(study: str, case: str, run: int, found: dict[str, float]) -> None:
    """Replaces what that run had."""
    revision = working_revision()
    new = [(study, case, run, name, round(float(value), 4), revision) for name, value in found.items()]
    with FileLock(ROOT / "runs" / "studies.lock"):
        rows = read_results()
        kept = rows[~_rows_of(rows, study, case, run)].to_numpy().tolist()
        rows = pd.DataFrame([*kept, *new], columns=COLUMNS).sort_values(KEY, kind="stable")
        with replacing(PATH) as partial:
            rows.to_csv(partial, index=False, lineterminator="\n")
    print(study, case, run, found, flush=True)


def _rows_of(rows: pd.DataFrame, study: str, case: str, run: int) -> pd.Series:
    return (rows.study == study) & (rows.case == case) & (rows.run == run)
