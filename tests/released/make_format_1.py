"""Made format-1.tar.xz and interface-1.json. It runs only with the code of commit b0e09c5."""

import inspect, json, os, shutil, sqlite3, sys, tarfile, tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import typer

import privorl
from privorl import checkpoints
from privorl.cli.commands import app

target = Path(sys.argv[1]).resolve()
root = Path(tempfile.mkdtemp()).resolve()
os.chdir(root)
os.environ["PRIVORL_HOME"] = "home"
TINY = {"width": 8, "depth": 1, "rows": 128, "sampler_steps": 2, "effort": 1, "pretraining": 1, "critic": 1}


def walks(name, count, seed):
    rng = np.random.default_rng(seed)
    actions = rng.integers(2, size=(count, 5))
    states = np.cumsum(np.concatenate([rng.normal(size=(count, 1, 2)), 0.2 * actions[..., None] - [0.1, 0]], 1), 1)
    states = states.round(3).astype("f")
    np.savez_compressed(
        name, observations=states[:, :-1].reshape(-1, 2), next_observations=states[:, 1:].reshape(-1, 2),
        actions=actions.ravel(), rewards=states[:, 1:, 0].ravel(), terminals=np.zeros(5 * count, bool),
        timeouts=np.arange(5 * count) % 5 == 4,
    )


walks("walks.npz", 400, 0), walks("public.npz", 40, 1)
rng = np.random.default_rng(2)
person = np.repeat(np.arange(400), 3)
pd.DataFrame({
    "patient": person,
    "date": (np.datetime64("2020-01-01") + person % 50 + np.tile([0, 7, 21], 400)).astype(str),
    "site": np.array(["north", "south"])[person % 2],
    "marker": np.where(rng.random(1200) < 0.1, np.nan, rng.normal(5, 1, 1200).round(2)),
    "dose": rng.integers(3, size=1200),
    "reward": rng.random(1200).round(2),
}).to_csv("visits.csv", index=False)
Path("visits.toml").write_text("""format = 1
person = "patient"
time = "date"
reward = "reward"

[observations]
site = { type = "category", static = true }
marker = { missing = true, min = 0 }

[actions]
dose = { values = [0, 1, 2] }
""")
RUNS = {
    "trajectory": dict(data="walks.npz", level="trajectory", public="public.npz", config=TINY, steps=6),
    "transition": dict(data="walks.npz", level="transition", config=TINY, steps=6),
    "table": dict(data="visits.csv", schema="visits.toml", level="trajectory", steps=4),
}
# A copy taken just before a file is written for the nth time is what a kill at that moment leaves.
STOPS = {
    "trajectory": {
        ("census.json", 1): "count", ("encoding.json", 1): "scales", ("pretraining.safetensors", 3): "pretraining",
        ("model.safetensors", 3): "model", ("shares.safetensors", 1): "shares", ("corrected.safetensors", 1): "correction",
        ("critic.safetensors", 3): "critic", ("critic-calibration.safetensors", 1): "calibration",
        ("samples-0.safetensors", 1): "sampling", ("model.json", 1): "writing",
    },
    "transition": {("encoding.json", 1): "scales", ("model.safetensors", 3): "model"},
    "table": {("census.json", 1): "count", ("encoding.json", 1): "scales", ("model.safetensors", 2): "model"},
}
write_whole = checkpoints.write_whole
for name, options in RUNS.items():
    options.update(eps=10, size=12, seed=1)
    seen = []

    def write(path, content):
        seen.append(path.name)
        if stage := STOPS[name].get((path.name, seen.count(path.name))):
            shutil.copytree(f"finished/{name}/owner", f"stopped/{name}-{stage}/owner")
            shutil.copy("home/ledger.sqlite", f"stopped/{name}-{stage}")
        write_whole(path, content)

    checkpoints.write_whole = write
    privorl.synthesize(**options, out=f"finished/{name}")
    if name == "transition":
        privorl.evaluate("finished/transition", seeds=1, updates=5)
        Path("finished/transition/owner/report.html").unlink()
    shutil.rmtree("home")
checkpoints.write_whole = write_whole
Path("runs.json").write_text(json.dumps(RUNS, indent=1))

privorl.budget("ledger.sqlite", limit_eps=5, limit_delta=1e-5, unit="trajectory")
privorl.synthesize(**RUNS["trajectory"] | {"eps": 2}, ledger="ledger.sqlite", out="spent")
shutil.rmtree("spent")

for path in root.rglob("*"):
    if path.suffix == ".sqlite":
        with sqlite3.connect(path, isolation_level=None) as database:
            database.execute("UPDATE runs SET description = replace(description, ?, '')", (f"{root}/",))
            database.execute("VACUUM")
    elif path.suffix == ".json" and "owner" in path.parts:
        path.write_text(path.read_text().replace(f"{root}/", ""))
    assert not path.is_file() or str(root).encode() not in path.read_bytes(), path


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


with tarfile.open(target / "format-1.tar.xz", "w:xz", preset=9) as archive:
    for path in sorted(root.iterdir()):
        archive.add(path, path.name, filter=anonymous)


def parameters(function):
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
            for p in inspect.signature(function).parameters.values()]


def members(kind):
    return sorted({n for n in (*dir(kind), *getattr(kind, "__annotations__", ())) if not n.startswith("_")})


functions = {n: getattr(privorl, n) for n in privorl.__all__ if "Error" not in n}
functions |= {f"Episodes.{n}": f for n, f in vars(privorl.Episodes).items() if inspect.isfunction(f) and n[0] != "_"}
results = {
    "synthesize": privorl.synthesize(**RUNS["transition"], out="again"),
    "dry_run": privorl.synthesize(**RUNS["transition"], dry_run=True),
    "verify": privorl.verify("finished/table"),
    "budget": privorl.budget("ledger.sqlite"),
    "load": privorl.load("walks.npz"),
    "publish": privorl.publish("finished/table", "shared", yes=True),
}
(target / "interface-1.json").write_text(json.dumps({
    "names": privorl.__all__,
    "functions": {name: parameters(function) for name, function in functions.items()},
    "results": {name: members(type(result)) for name, result in results.items()},
    "commands": {name: [[p.opts[0], p.required] for p in command.params]
                 for name, command in typer.main.get_command(app).commands.items()},
}, indent=0) + "\n")
