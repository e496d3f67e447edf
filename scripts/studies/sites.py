"""What several sites gain and lose, what an earlier release adds, and how true a forecast is.

Sites are simulated: one process holds all the data, and each sum gets the noise of all the sites. That is the
distribution that real sites give. Results go into data/studies.csv, and finished runs are kept.
"""

import argparse
import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scoring.agents import agent_seed, score
from scoring.cells import panel_files, real_data, source
from scoring.measures import against_truth
from scoring.panels import PANELS

import privorl
from privorl.data.options import Options
from privorl.evaluation.comparisons import fidelity
from privorl.privacy.noise import SecureStream
from privorl.privacy.selection import Count, fixed_steps
from privorl.run.job import prepare
from privorl.run.trial import trial
from privorl.runtime.sites import Sites
from studies.results import record, recorded

EFFECTS = 3
LAST_YEAR_OF_FIRST_PERIOD = 77


@dataclass(frozen=True)
class Simulated(Sites):
    """The other sites hold no data, and send their noise alone."""

    count_epsilon: float = 1.0

    def total(self, topic: str, noised: Sequence[torch.Tensor], deviation: float) -> tuple[list, float]:
        sums = [tensor.clone() for tensor in noised]
        for tensor in sums:
            SecureStream().add_noise(tensor.view(-1), deviation * math.sqrt(self.size - 1))
        return sums, deviation * math.sqrt(self.size)

    def records(self, topic: str, own: Any) -> list:
        if topic != "own-count":
            return [own]
        noise = np.random.default_rng().laplace(0, 1 / self.count_epsilon, self.size - 1)
        return [own, Count(value=round(noise.sum()))]

    def tensors_from_leader(self, topic: str, compute: Any) -> Any:
        return compute()


def among(
    sites: int, data: Any, seed: int, schema: Any = None, eps: float = 10, public: Any = None
) -> privorl.Episodes:
    job = prepare(data, "trajectory", eps, None, public, schema, Options(), None, None)
    job = replace(job, budget=job.budget.model_copy(update={"sites": sites}))
    simulated = Simulated(0, sites, fixed_steps(job.data.layout, job.budget)[0].epsilon)
    return trial(job, seed, torch.device("cpu"), simulated)[0]


def curve(run: int, _: Path) -> None:
    real = real_data("cartpole")
    for sites in (3, 10, len(real)):
        if not recorded("sites", case := str(sites), run):
            data = among(sites, real, run)
            found = {"score": score("cartpole", data, agent_seed(run, 0))}
            record("sites", case, run, found | against_truth("cartpole", real, data.recode(real.layout)))


def effects(table: pd.DataFrame, real: pd.DataFrame) -> dict[str, float]:
    found, truth = (dict(list(PANELS["nlswork"].answers(x).items())[:EFFECTS]) for x in (table, real))
    return found | {"Mean error": np.mean([abs(found[name] - truth[name]) for name in found])}


def cohorts(run: int, work: Path) -> None:
    """nlswork, in five sites of about equal size by birth year."""
    path, schema = panel_files("nlswork", work)
    real = pd.read_csv(path)
    born = real.groupby("idcode").birth_yr.transform("first")
    site = np.searchsorted(real.groupby("idcode").birth_yr.first().quantile([0.2, 0.4, 0.6, 0.8]), born)
    cases = {"five sites together": (5, real)} | {
        f"site {n + 1} alone": (1, real[site == n]) for n in range(5)
    }
    for case, (sites, rows) in cases.items():
        if not recorded("cohorts", case, run):
            record(
                "cohorts",
                case,
                run,
                effects(privorl.load(among(sites, rows, run, schema)).to_dataframe(), real),
            )


def periods(run: int, work: Path) -> None:
    """nlswork's later years at ε = 1, with and without a release of its earlier years at ε = 10."""
    path, schema = panel_files("nlswork", work)
    real = pd.read_csv(path)
    first, later = real[real.year <= LAST_YEAR_OF_FIRST_PERIOD], real[real.year > LAST_YEAR_OF_FIRST_PERIOD]
    earlier = privorl.synthesize(
        first, schema=schema, level="trajectory", eps=10, out=work / "first", resume=True
    )
    for case, public in {"from scratch": None, "with the earlier release": earlier}.items():
        if not recorded("periods", case, run):
            data, truth = among(1, later, run, schema, 1, public), privorl.load(later, schema)
            likeness = {
                f.__name__: f(truth, data.recode(truth.layout))
                for f in (fidelity.marginal, fidelity.correlation)
            }
            record("periods", case, run, effects(privorl.load(data).to_dataframe(), later) | likeness)


def forecast(run: int, work: Path) -> None:
    """For the CartPole log, from a release of it. The outcome is in data/scorecard.csv."""
    if recorded("forecast", "10", run):
        return
    options = {"level": "trajectory", "eps": 10, "out": work / "standin", "resume": True}
    standin = privorl.synthesize(source("cartpole"), **options)
    plot, units = work / f"forecast-{run}.png", len(real_data("cartpole"))
    found = privorl.forecast(
        standin, level="trajectory", eps=[3, 10], units=units, env="CartPole-v1", out=plot
    )
    for point in found.points:
        figures = {name: x for name, x in vars(point).items() if name != "epsilon" and x is not None}
        record("forecast", f"{point.epsilon:g}", run, figures)


def main() -> None:
    parts = {part.__name__: part for part in (curve, cohorts, periods, forecast)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PRIVORL_HOME"] = folder
        for run in range(options.runs):
            for name in options.part:
                parts[name](run, Path(folder))


if __name__ == "__main__":
    main()
