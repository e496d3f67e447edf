"""Made format-2.tar.xz and interface-2.json. It runs only with the code of commit db35ead, on Linux."""

import inspect
import json
import multiprocessing
import os
import shutil
import sqlite3
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch.distributed as dist
import typer

import privorl
from privorl.cli.commands import app
from privorl.runtime import checkpoints

target = Path(sys.argv[1]).resolve()
root = Path(tempfile.mkdtemp()).resolve()
os.chdir(root)
os.environ |= {"PRIVORL_HOME": "home", "PRIVORL_CACHE": tempfile.mkdtemp(), "MINARI_DATASETS_PATH": "published"}
# Stands for the folder in the owner's records. tests/released_files.py puts the real one back.
ROOT = "<root>"
TINY = {"width": 8, "depth": 1, "frequencies": 1, "rows": 256, "sampler_steps": 4, "effort": 2}


def circles(name, count, seed):
    """Walks round a circle, so that cos² + sin² = 1 is there to be found."""
    rng = np.random.default_rng(seed)
    actions = rng.integers(2, size=(count, 4))
    moves = np.concatenate([rng.integers(24, size=(count, 1)), 2 * actions - 1], 1)
    angles = np.cumsum(moves, 1) * np.pi / 12 + 0.01 * rng.integers(26, size=(count, 1))
    states = np.stack([np.cos(angles), np.sin(angles)], 2).astype("f")
    np.savez_compressed(
        name,
        observations=states[:, :-1].reshape(-1, 2),
        next_observations=states[:, 1:].reshape(-1, 2),
        actions=actions.ravel(),
        rewards=states[:, 1:, 0].ravel(),
        terminals=np.zeros(4 * count, bool),
        timeouts=np.arange(4 * count) % 4 == 3,
    )


def visits(name, people):
    """The schema declares one rule. That age is year - born, and the five-year grid, are there to be found."""
    rng = np.random.default_rng(2)
    person = np.repeat(np.arange(people), 3)
    born, year = rng.integers(40, 70, people)[person], 90 + 5 * (person % 3 + np.tile([0, 1, 3], people))
    dose = rng.integers(3, size=len(person))
    marker = rng.normal(5 + dose, 1).round(1)
    columns = {"patient": person, "year": year, "born": born, "age": year - born}
    columns |= {"site": np.array(["north", "south"])[person % 2]}
    columns |= {"marker": np.where(rng.random(len(person)) < 0.1, np.nan, marker), "dose": dose}
    pd.DataFrame(columns | {"cost": 10 * dose + rng.integers(5, size=len(person))}).to_csv(name, index=False)


circles("circles.npz", 1000, 0), circles("site-1.npz", 600, 1), visits("visits.csv", 1500)
SCHEMA = """format = 1
person = "patient"
time = "year"
reward = "cost"
rules = ["cost >= dose"]

[about]
title = "Visits"
license = "cc-by-4.0"

[observations]
born = { type = "integer", static = true }
age = { type = "integer", min = 0, max = 120, description = "In whole years" }
site = { type = "category", static = true }
marker = { missing = true, min = 0 }

[actions]
dose = { values = [0, 1, 2] }
"""
Path("visits.toml").write_text(SCHEMA)
Path("no-person.toml").write_text(SCHEMA.replace('person = "patient"', 'episode = "patient"'))

COMMON = dict(eps=10, size=12, seed=1, steps=20)
ARRAYS = COMMON | dict(data="circles.npz", config=TINY | {"critic": 1}, steps=150)
TABLE = COMMON | dict(data="visits.csv", schema="visits.toml", config=TINY)
# Without a warm start, checkpoints are fewer, and a critic has more to tell apart.
COLD = TINY | {"warm_start": 0}
QUICK = ARRAYS | dict(level="trajectory", config=COLD | {"critic": 0}, steps=4)
RUNS = {
    "trajectory": ARRAYS | dict(level="trajectory", config=TINY | {"critic": 0}),
    "transition": ARRAYS | dict(level="transition", eps=30),
    "critic": ARRAYS | dict(level="trajectory", config=COLD | {"critic": 1}),
    "table": TABLE | dict(level="trajectory"),
    "table_transition": TABLE | dict(level="transition", eps=30),
    "quick": QUICK,
    "no_person": TABLE | dict(level="trajectory", schema="no-person.toml", config=COLD, steps=4),
    "renyi": QUICK | dict(eps=2, ledger="stopped/renyi-model/renyi.sqlite"),
    # Site 1 has site-1.npz as its data.
    "sites": QUICK | dict(sites=True),
}
Path("runs.json").write_text(json.dumps(RUNS, indent=1))
write_whole = checkpoints.write_whole


def run(name, out, stops, **changes):
    """`stops` maps a file, and how often it was written, to a folder.

    A copy taken just before that write is what a kill at that moment leaves.
    """
    seen = []

    def write(path, content):
        seen.append(path.name)
        if folder := stops.get((path.name, seen.count(path.name))):
            shutil.copytree(f"{out}/owner", f"stopped/{folder}/owner")
            if "ledger" in RUNS[name]:
                raise KeyboardInterrupt
            shutil.copy(Path(os.environ["PRIVORL_HOME"], "ledger.sqlite"), f"stopped/{folder}")
        write_whole(path, content)

    checkpoints.write_whole = write
    try:
        privorl.synthesize(**RUNS[name] | changes, out=out)
    except KeyboardInterrupt:
        shutil.rmtree(out)
    checkpoints.write_whole = write_whole
    if Path(out).exists():
        shutil.move(Path(os.environ["PRIVORL_HOME"], "ledger.sqlite"), out)
        # Of a finished run's checkpoints, only the pre-trained model is ever read again.
        for path in Path(out, "owner/checkpoints").iterdir():
            if path.name != "pretrained.safetensors":
                path.unlink()


def site(rank, store):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), WORLD_SIZE="2", PRIVORL_HOME=f"home-{rank}")
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    out = "second-site" if rank else "finished/sites"
    stops = {("model.safetensors", 2): f"sites-{rank}"}
    run("sites", out, stops, data="site-1.npz" if rank else "circles.npz")


store, fork = Path(tempfile.mkdtemp(), "store"), multiprocessing.get_context("fork")
processes = [fork.Process(target=site, args=(rank, store)) for rank in (0, 1)]
for process in processes:
    process.start()
for process in processes:
    process.join()
    assert process.exitcode == 0

EARLY, TRAINING, WRITING = ("encoding.json", 1), ("model.safetensors", 3), ("model.json", 1)
run("trajectory", "finished/trajectory", {EARLY: "trajectory-scales"})
run("transition", "finished/transition", {EARLY: "transition-scales"})
run("critic", "finished/critic", {})
run("table", "finished/table", {("census.json", 1): "table-count"})
run("quick", "finished/quick", {TRAINING: "quick-model", WRITING: "quick-sampling"})
shutil.rmtree("finished/quick")
run("table_transition", "finished/table_transition", {})
run("no_person", "finished/no_person", {("model.safetensors", 2): "no_person-model"})
privorl.budget(RUNS["renyi"]["ledger"], limit_eps=3, limit_delta=1e-5, accounting="renyi")
run("renyi", "unfinished", {TRAINING: "renyi-model"})

privorl.budget("sum.sqlite", limit_eps=4)
privorl.budget("sum.sqlite", limit_eps=5, limit_delta=1e-5, unit="trajectory")
privorl.budget("renyi.sqlite", limit_eps=5, limit_delta=1e-5, accounting="renyi")
for ledger in "sum.sqlite", "renyi.sqlite":
    for _ in range(2):
        privorl.synthesize(**QUICK | {"eps": 2}, ledger=ledger, out="spent")
        shutil.rmtree("spent")

subgroup = privorl.sample("finished/table", size=12, where="age >= 45", seed=1, out="finished/subgroup")
Path("samples").mkdir()
for folder in Path("finished").iterdir():
    drawn = privorl.sample(folder, size=60, seed=7, out="drawn").synthetic()
    names = "observations", "actions", "rewards", "next_observations", "lengths", "terminated"
    np.savez_compressed(f"samples/{folder.name}.npz", **{name: getattr(drawn, name) for name in names})
    shutil.rmtree("drawn")

evaluation = privorl.evaluate("finished/trajectory", agent="bc", seeds=1, updates=5)
Path("finished/trajectory/owner/report.html").unlink()
policy, observations = evaluation.policy(), np.random.default_rng(3).normal(size=(40, 2)) * 3
policy.save("policy.onnx")
np.savez_compressed("policy.npz", observations=observations, actions=policy(observations))


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def members(kind):
    return sorted({n for n in (*dir(kind), *getattr(kind, "__annotations__", ())) if not n.startswith("_")})


functions = {n: getattr(privorl, n) for n in privorl.__all__ if "Error" not in n}
for name, member in vars(privorl.Episodes).items():
    if inspect.isfunction(member) and name.startswith("to_"):
        functions[f"Episodes.{name}"] = member
results = {
    "synthesize": subgroup,
    "dry_run": privorl.synthesize(**RUNS["transition"], dry_run=True),
    "verify": privorl.verify("finished/table"),
    "budget": privorl.budget("renyi.sqlite"),
    "load": privorl.load("circles.npz"),
    "publish": privorl.publish("finished/trajectory", "minari:pinned/circles-v0", yes=True),
}
commands = typer.main.get_command(app).commands
interface = {
    "names": privorl.__all__,
    "functions": {name: parameters(function) for name, function in functions.items()},
    "results": {name: members(type(result)) for name, result in results.items()},
    "json": {name: sorted(result.to_dict()) for name, result in results.items() if name != "load"},
    "commands": {name: [[p.opts[0], p.required] for p in commands[name].params] for name in commands},
}
(target / "interface-2.json").write_text(json.dumps(interface, indent=0) + "\n")

for folder in "home", "home-0", "home-1", "second-site":
    shutil.rmtree(folder)
for path in root.rglob("*"):
    if path.suffix == ".sqlite":
        with sqlite3.connect(path, isolation_level=None) as database:
            database.execute("UPDATE runs SET description = replace(description, ?, '')", (f"{root}/",))
            database.execute("VACUUM")
    elif path.suffix == ".json" and path.parent.name == "owner":
        path.write_text(path.read_text().replace(str(root), ROOT))
    for place in root, Path(privorl.__file__).parent, Path(sys.prefix):
        assert not path.is_file() or str(place).encode() not in path.read_bytes(), path


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


with tarfile.open(target / "format-2.tar.xz", "w:xz", preset=9) as archive:
    for path in sorted(root.iterdir()):
        archive.add(path, path.name, filter=anonymous)
