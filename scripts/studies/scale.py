"""How time and memory grow with the data, the batch and the longest episode, and what the sampler saves."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from benchmark_speed import peak_megabytes
from scoring import ROOT

import privorl
from privorl.evaluation.comparisons import fidelity
from privorl.formats.flat.write import TransitionWriter
from privorl.formats.minari.write import MinariWriter
from privorl.model.generator import Featurizer, Generator
from privorl.model.random import Seeded
from privorl.run.folder import Run
from privorl.sampling.output import sample
from privorl.tasks import collect

STEPS, LENGTH = 500_000, 100


def write_source(path: Path, steps: int, length: int) -> None:
    rng = np.random.default_rng(0)
    observations, actions = (rng.standard_normal((steps, width), np.float32) for width in (4, 2))
    ends = np.arange(steps) % length == length - 1
    arrays = {"rewards": rng.random(steps, np.float32), "terminals": np.zeros(steps, bool), "timeouts": ends}
    np.savez(path, observations=observations, actions=actions, **arrays)


def child(job: dict) -> dict[str, float]:
    """Runs in a process of its own, so that the peak is its own."""
    folder = Path(tempfile.mkdtemp(dir=Path(job["source"]).parent))
    if "config" in job:
        options = {"level": "trajectory", "eps": 10, "steps": 5, "out": folder}
        privorl.synthesize(job["source"], config=job["config"], size=job["size"], **options)
        return {"peak_mb": peak_megabytes()}

    def seconds(work) -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    def write(writer) -> None:
        with writer:
            for first in range(0, len(data), 1000):
                writer.write(data.select(np.arange(first, min(first + 1000, len(data)))))

    def write_flat(path: Path) -> None:
        write(TransitionWriter(path, data.layout))
        path.unlink()

    load = min(seconds(lambda: privorl.load(job["source"])) for _ in range(3))
    data = privorl.load(job["source"])
    flat = min(seconds(lambda: write_flat(folder / "flat.hdf5")) for _ in range(3))
    minari = seconds(lambda: write(MinariWriter(folder / "data", data.layout)))
    return {"load_s": round(load, 3), "write_flat_s": round(flat, 3), "write_minari_s": round(minari, 2)}


def growth(part: str) -> None:
    def show(title: str, **job: object) -> None:
        command = [sys.executable, ROOT / "scripts" / "study.py", "scale", "--child", json.dumps(job)]
        print(
            title,
            subprocess.run(command, capture_output=True, text=True, check=True).stdout,
            end="",
            flush=True,
        )

    with tempfile.TemporaryDirectory() as folder:
        os.environ["PRIVORL_HOME"] = folder
        small = {"width": 16, "depth": 1, "sampler_steps": 2, "effort": 1}
        for steps in (STEPS, 10 * STEPS):
            write_source(source := Path(folder, f"{steps}.npz"), steps, LENGTH)
            title = f"{steps:,} steps, {source.stat().st_size / 2**20:.0f} MB raw:"
            run = {} if part == "time" else {"config": small, "size": steps // LENGTH}
            show(title, source=str(source), **run)
        if part == "time":
            return
        usual = str(Path(folder, f"{STEPS}.npz"))
        for rows in (6144, 61_440):
            show(f"Batches of {rows:,} rows:", source=usual, config={"rows": rows, "critic": 0}, size=1)
        with np.load(usual) as file:
            arrays = dict(file)
        arrays["timeouts"][: STEPS // 5 - 1] = False
        np.savez(long := Path(folder, "long.npz"), **arrays)
        show(f"One episode of {STEPS // 5:,} steps:", source=str(long), config={"critic": 0}, size=1)


def sampler(run: Run, steps: int) -> None:
    """The same model with both samplers, before any rejection."""
    real, weights = collect("maze-medium"), run._trained("cpu").model
    config, encoding = weights.featurizer.config, weights.featurizer.encoding
    count = steps // 96 if config.level == "trajectory" else steps
    for settings in ({}, {"sampler": "heun", "sampler_steps": 128}):
        model = Generator(Featurizer(encoding, config.model_copy(update=settings)))
        model.load_state_dict(weights.state_dict())
        began = time.perf_counter()
        drawn = sample(model, None, count, Seeded(0)).episodes
        took = time.perf_counter() - began
        scores = ", ".join(
            f"{f.__name__} {f(real, drawn):.4f}" for f in (fidelity.marginal, fidelity.correlation)
        )
        print(f"{config.level}, {settings or 'default'}: {took:.1f} s, {scores}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["time", "memory", "sampler"], default="time")
    parser.add_argument("runs", nargs="*", metavar="RUN", help="maze-medium runs to compare the samplers on")
    parser.add_argument("--steps", type=int, default=96_000, help="how many steps each sampler draws")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(child(json.loads(options.child))))
    elif options.part == "sampler":
        for path in options.runs:
            sampler(Run(path), options.steps)
    else:
        growth(options.part)
