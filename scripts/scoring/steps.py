"""The steps of one release: its side synthesizes, and the present code measures and scores."""

import os
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import pandas as pd
from filelock import FileLock

import privorl
from privorl.data.episodes import Episodes
from privorl.errors import PrivorlError
from privorl.sources import save
from scoring import agents, measures, methods
from scoring.cells import Cell, data_arguments, panel_files, real_data
from scoring.panels import PANELS
from scoring.resampling import sample_without
from scoring.sides import DEFAULT, REAL, Side
from scoring.store import MEASURES, SYNTHESIS, Release, Store, Values, score_step


@dataclass(frozen=True)
class Job:
    store: Store
    release: Release
    cell: Cell
    agent: str
    # How many agents to train on this release.
    seeds: int

    @property
    def wanted(self) -> set[str]:
        return {MEASURES, *(score_step(self.agent, number) for number in range(self.seeds))}

    @property
    def done(self) -> bool:
        return self.wanted <= self.store.load(self.release).keys()

    def run(self) -> None:
        """Runs the steps that the work folder lacks."""
        self._folder.mkdir(parents=True, exist_ok=True)
        # A scratch ledger: benchmarks need no place in the user's own record of spending.
        os.environ["PRIVORL_HOME"] = str(self._folder / "home")
        with FileLock(self._folder / "lock"):
            # Published results come without their release, so any further step needs a new one.
            is_real = self.release.side == REAL
            finished = self.store.load(self.release) if is_real else self.store.local(self.release)
            if SYNTHESIS not in finished and not is_real:
                self.store.record(self.release, SYNTHESIS, self._synthesize())
            episodes = cache(self._load)
            if MEASURES not in finished:
                found = self._answers() if self.cell.task in PANELS else self._measure(episodes())
                self.store.record(self.release, MEASURES, found)
            for number in range(self.seeds):
                if (step := score_step(self.agent, number)) not in finished:
                    seed = agents.agent_seed(self.release.number, number)
                    score = agents.score(self.cell.task, episodes(), seed, self.agent)
                    self.store.record(self.release, step, {"score": score})

    @property
    def _folder(self) -> Path:
        return self.store.folder(self.release)

    def _synthesize(self) -> Values:
        side, resumed, began = self.release.side, (self._folder / "run").exists(), _cpu_seconds()
        facts = {}
        if side.without:
            self._resample(side.without)
            return {}
        if side.variant in methods.METHODS:
            facts = methods.synthesize(
                side.variant, self.cell, self.release.number, self._folder, self.store.work
            )
        else:
            self._run_revision()
        timing = {} if resumed else {"cpu_seconds": round(_cpu_seconds() - began)}
        return timing | facts

    def _resample(self, part: str) -> None:
        default = replace(self, release=replace(self.release, side=Side(self.release.side.revision)))
        default.run()
        data = sample_without(part, default._folder / "run" / "release", self.release.number)
        self._output.unlink(missing_ok=True)
        save(data, self._output)

    def _run_revision(self) -> None:
        """Through the command line, which stays the same between revisions."""
        side, cell, log = self.release.side, self.cell, self._folder / "log.txt"
        code = side.export(self.store.work)
        arguments = [*data_arguments(cell.task, self.store.work, code), "--out", str(self._folder / "run")]
        arguments += ["--level", cell.level, "--eps", str(cell.epsilon), "--device", "cpu", "--resume"]
        for name in cell.public:
            arguments += ["--public", name]
        if side.variant != DEFAULT:
            settings = self._folder / "settings.toml"
            settings.write_text(side.settings_toml(), encoding="utf-8")
            arguments += ["--config", str(settings)]

        with log.open("w") as output:
            ended = subprocess.run(
                [sys.executable, "-m", "privorl", "synthesize", *arguments],
                cwd=code,
                env=os.environ | {"PYTHONPATH": str(code)},
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        if ended.returncode:
            last_lines = log.read_text(encoding="utf-8").splitlines()[-2:]
            raise PrivorlError(f"The synthesis failed: {' '.join(last_lines)} See {log}.")

    @property
    def _output(self) -> Path:
        if self.release.side.variant in methods.METHODS or self.release.side.without:
            return methods.output(self.cell, self._folder)
        release = self._folder / "run" / "release"
        return release / "synthetic.csv" if self.cell.task in PANELS else release

    def _load(self) -> Episodes:
        return real_data(self.cell.task) if self.release.side == REAL else privorl.load(self._output)

    def _answers(self) -> Values:
        table = panel_files(self.cell.task, self.store.work)[0] if self.release.side == REAL else self._output
        return PANELS[self.cell.task].answers(pd.read_csv(table))

    def _measure(self, episodes: Episodes) -> Values:
        if self.release.side == REAL:
            return measures.measure_real(self.cell.task, episodes)
        return measures.measure_release(self.cell.task, real_data(self.cell.task), episodes)


def _cpu_seconds() -> float:
    """Of this process and its finished children."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system
