"""Fidelity with no public data, at trajectory level, ε = 10 and default settings: sepsis, Tuna and pbcseq."""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from scoring import ROOT

import privorl
from privorl.data.episodes import Episodes
from privorl.evaluation.comparisons.fidelity import marginal

SCHEMAS = ROOT / "configs" / "schemas"
FILES = {"tuna": "tuna/Tuna.csv", "pbcseq": "pbcseq/pbcseq.csv"}


def facts(data: Episodes) -> dict[str, float]:
    repeats = (data.actions[1:, 0] == data.actions[:-1, 0])[~data.at_ends(np.ones(len(data), bool))[:-1]]
    return {
        "mean return": data.returns.mean(),
        "mean length": data.lengths.mean(),
        "repeated actions": repeats.mean(),
        "gaps": np.isnan(data.observations).mean(),
    }


def shares(data: Episodes) -> np.ndarray:
    return np.array(
        [np.mean(data.actions[:, 0] == code) for code in range(len(data.layout.actions[0].values))]
    )


def compare(name: str, folder: Path) -> None:
    source, schema = name, None
    if name in FILES:
        source, schema = str(Path(os.environ["PRIVORL_SAMPLES"], FILES[name])), SCHEMAS / f"{name}.toml"
    began = time.process_time()
    run = privorl.synthesize(source, schema=schema, level="trajectory", eps=10, out=folder / name)
    print(f"{name}: {time.process_time() - began:.0f} CPU seconds", *run.label.warnings, sep="\n  ")
    synthetic = privorl.load(run)
    real = privorl.load(source, schema).recode(synthetic.layout)
    for (fact, true), found in zip(facts(real).items(), facts(synthetic).values(), strict=True):
        print(f"  {fact}: {found:.3f}, against {true:.3f}")
    gaps = np.abs(shares(real) - shares(synthetic))
    print(f"  actions' shares: total variation {gaps.sum() / 2:.3f}, largest difference {gaps.max():.3f}")
    print(f"  marginal: {marginal(real, synthetic):.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", choices=["sepsis", *FILES], default=["sepsis", *FILES])
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PRIVORL_HOME"] = scratch
        for chosen in parser.parse_args().data:
            if chosen in FILES and not os.getenv("PRIVORL_SAMPLES"):
                print(f"Skipping {chosen}: PRIVORL_SAMPLES is not set.")
            else:
                compare(chosen, Path(scratch))
