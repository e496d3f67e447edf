"""Times whole commands in new processes, with this checkout and with a git revision. Use an idle machine.

`benchmark_speed.py --against REVISION` runs it. Results go into data/studies.csv.
"""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from scoring import ROOT
from scoring.sides import parse_side

from privorl.tasks import DEFAULT_TASK, TASKS, collect
from studies.results import record

SYNTHESIZE = "synthesize --level trajectory --eps 10"
Figures = dict[str, float]


class Bench:
    def __init__(self, folder: Path, revision: str) -> None:
        self.folder, self.revision, self.runs = folder, revision, 0
        self.code = {"now": ROOT, revision: parse_side(revision).export(folder)}

    def run(self, command: str, code: str = "now") -> Figures:
        """Its seconds on the clock and on the CPU, and its peak memory. `self.output` is what it printed."""
        self.runs += 1
        if command.startswith("synthesize") and "--out" not in command:
            command += f" --out run-{self.runs}"
        env = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
        env |= {"PYTHONPATH": str(self.code[code]), "PRIVORL_HOME": str(self.folder)}
        if command.startswith("evaluate"):
            env["PRIVORL_CACHE"] = str(self.folder / f"cache-{self.runs}")
        began, before = time.perf_counter(), os.times()
        arguments = [sys.executable, "-m", "privorl", *shlex.split(command)]
        with subprocess.Popen(
            arguments, cwd=self.folder, env=env, stdout=subprocess.PIPE, text=True
        ) as process:
            self.output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"privorl {command} failed")
        cpu = sum(os.times()[2:4]) - sum(before[2:4])
        return {"seconds": time.perf_counter() - began, "CPU seconds": cpu, "MB": usage.ru_maxrss / 1024}

    def both(self, case: str, command: str) -> None:
        found = {code: self.run(command.format(code=code), code) for code in self.code}
        record("commands", case, 0, _named(found))

    def with_dry_run(self, command: str) -> Figures:
        self.run(f"{command} --dry-run --json")
        expected = json.loads(self.output)["seconds"]
        return self.run(command) | {"dry run's seconds": expected}

    def walks(self, episodes: int, length: int) -> str:
        rng, steps = np.random.default_rng(0), episodes * length
        actions = rng.random((steps, 2), np.float32) - 0.5
        states = np.tile(actions.reshape(episodes, length, 2).cumsum(1).reshape(steps, 2), 2)
        states[:, 2:] = rng.random((steps, 2), np.float32)
        ends = {"terminals": np.zeros(steps, bool), "timeouts": np.arange(steps) % length == length - 1}
        np.savez(
            self.folder / "walks.npz",
            observations=states,
            actions=actions,
            rewards=-abs(states[:, 0]),
            **ends,
        )
        return "walks.npz"

    def table(self, rows: int, numbers: int, values: int = 4, categories: int = 1) -> str:
        """People with ten rows each: numbers, categories of `values` values, a choice and a reward."""
        rng = np.random.default_rng(0)
        columns = {"id": np.arange(rows) // 10} | {
            f"x{n}": rng.normal(size=rows).round(4) for n in range(numbers)
        }
        columns |= {f"c{n}": rng.zipf(1.3, rows) % values for n in range(categories)}
        columns |= {"a": rng.integers(3, size=rows)}
        columns["r"] = (columns["x0"] * columns["a"] + rng.normal(size=rows)).round(4)
        pyarrow.csv.write_csv(pa.table(columns), self.folder / "table.csv")
        lines = ['person = "id"', 'reward = "r"', "[observations]", *(f"x{n} = {{}}" for n in range(numbers))]
        lines += [f"c{n} = {{ values = {list(range(values))} }}" for n in range(categories)]
        (self.folder / "table.toml").write_text(
            "\n".join([*lines, "[actions]", "a = { values = [0, 1, 2] }"])
        )
        return "table.csv --schema table.toml"


def _named(found: dict[str, Figures]) -> Figures:
    return {
        f"{name}: {measure}": value for name, figures in found.items() for measure, value in figures.items()
    }


@contextlib.contextmanager
def _busy_loop() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def default(bench: Bench) -> None:
    for task in (DEFAULT_TASK, *TASKS[DEFAULT_TASK].public):
        collect(task)
    bench.both("The default command", SYNTHESIZE)


def trial(bench: Bench) -> None:
    for task in (DEFAULT_TASK, *TASKS[DEFAULT_TASK].public):
        collect(task)
    bench.both("A trial: the default command with `--steps 30`", f"{SYNTHESIZE} --steps 30")
    bench.both(
        "A trial: `maze-umaze --level transition --steps 30`",
        "synthesize maze-umaze --level transition --eps 10 --steps 30",
    )


def table(bench: Bench) -> None:
    """Both check the same release, which the earlier revision makes."""
    bench.run(f"{SYNTHESIZE} {bench.table(20_000, 8)} --steps 30 --out table-run", bench.revision)
    bench.both("`verify`, 20,000 rows", "verify table-run")
    bench.both("`evaluate`, 20,000 rows", "evaluate table-run")


def reading(bench: Bench) -> None:
    bench.both("`inspect`, a CSV of 2 million rows by 20", f"inspect {bench.table(2_000_000, 16)}")


def busy(bench: Bench) -> None:
    command = f"{SYNTHESIZE} {bench.walks(2000, 20)} --steps 100 --size 500"
    idle = bench.run(command)
    with _busy_loop():
        record(
            "loads",
            "Beside a busy loop, against idle",
            0,
            _named({"light": idle, "heavy": bench.run(command)}),
        )


def long(bench: Bench) -> None:
    found = {
        name: bench.with_dry_run(f"{SYNTHESIZE} {bench.walks(count, length)} --steps 30 --size {count // 2}")
        for name, count, length in (("light", 1000, 100), ("heavy", 100, 1000))
    }
    record("loads", "Episodes of 1,000 steps, against 100", 0, _named(found))


def categories(bench: Bench) -> None:
    (bench.folder / "cold.toml").write_text("warm_start = 0")
    found = {
        name: bench.with_dry_run(
            f"{SYNTHESIZE} {bench.table(20_000, 2, values)} --steps 60 --size 500 --config cold.toml"
        )
        for name, values in (("light", 50), ("heavy", 5000))
    }
    record("loads", "5,000 values, against 50", 0, _named(found))


def scale(bench: Bench) -> None:
    found = {
        name: bench.run(f"{SYNTHESIZE} {bench.walks(count, 100)} --steps 30 --size 1000")
        for name, count in (("light", 50_000), ("heavy", 500_000))
    }
    record("loads", "50 million steps, against 5 million", 0, _named(found))


PARTS = {part.__name__: part for part in (default, trial, table, reading, busy, long, categories, scale)}


def compare(revision: str, parts: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), revision)
        for name in parts:
            PARTS[name](bench)
