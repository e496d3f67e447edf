"""The commands and their options."""

import json
import os
import sys
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

import privorl
from privorl.cli import text
from privorl.errors import InputError

app = typer.Typer(
    help="Differentially private synthetic data for offline reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


_DATA = "A path, a Minari id or a built-in task."
Data = Annotated[str | None, typer.Argument(metavar="[DATA]", help=f"{_DATA} By default, maze-medium.")]
Parts = Annotated[
    list[str] | None,
    typer.Argument(metavar="[DATA]...", help=f"{_DATA} Several are one data set. By default, maze-medium."),
]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
Level = Annotated[
    str, _option("transition|trajectory", "Whether single steps or whole episodes are protected.")
]
Eps = Annotated[float, _option("E", "The privacy budget ε. Smaller is more private.")]
Delta = Annotated[float | None, _option("D", "δ: by default 1e-6, or 1e-8 for transitions.")]
Public = Annotated[list[str] | None, _option("DATA", "Public data to pre-train on. May be repeated.")]
Schema = Annotated[Path | None, _option("FILE", "A table's schema. `privorl init` drafts one.")]
Env = Annotated[str | None, _option("ID", "A Gymnasium id: spaces and a simulator for data that has none.")]
Config = Annotated[str | None, _option("PRESET|FILE", "Settings: default, paper, or a TOML file.")]
Steps = Annotated[int | None, _option("N", "DP-SGD steps of the model. Other training follows.")]
Seed = Annotated[int | None, _option("N", "Seeds all but the privacy noise and the private batches.")]
Device = Annotated[str, _option("auto|cpu|cuda", "Where to compute.")]
TrustedCluster = Annotated[
    bool, typer.Option("--trusted-cluster", help="Under torchrun: let what is not private cross machines.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
# The options of every command that reads DATA.
READING = {
    "ends": Annotated[
        str | None, _option("RULE", "Where a flat file's episodes end, when that is ambiguous.")
    ],
    "finals": Annotated[
        str | None, _option("stored|unknown", "Whether a flat file has each final observation.")
    ],
    "actions": Annotated[
        str | None, _option("discrete|continuous", "For arrays that declare no action space.")
    ],
    "precision": Annotated[int | None, _option("32|64", "Read arrays as floats of this many bits.")],
    "person": Annotated[str | None, _option("NAME|none", "The array of people's ids, or none.")],
    "names": Annotated[str | None, _option("ROLE=NAME,...", "Arrays for roles, as in rewards=next/reward.")],
    "shifted": Annotated[str | None, _option("ROLE,...", "Roles that are stored one row late, or none.")],
}


def _reads_data(command: Callable[..., None]) -> Callable[..., None]:
    """Typer takes a command's options from its signature, so READING goes there in place of `**reading`."""
    *own, _ = signature(command).parameters.values()
    shared = [Parameter(n, Parameter.KEYWORD_ONLY, default=None, annotation=x) for n, x in READING.items()]
    command.__signature__ = Signature([*own, *shared])  # type: ignore[attr-defined]
    return command


def _arguments(given: dict[str, Any]) -> dict[str, Any]:
    """A command's locals, as the arguments of the function of the same name."""
    return {name: x for name, x in given.items() if name not in ("as_json", "reading")} | given.get(
        "reading", {}
    )


def _show(result: Any, as_json: bool, summary: Any = None, every_rank: bool = False) -> None:
    if os.getenv("RANK", "0") != "0" and not every_rank:
        return
    if as_json:
        print(json.dumps(result if isinstance(result, dict) else result.to_dict(), allow_nan=False))
    else:
        print(summary(result) if summary else result.summary())


def _one_or_all(given: list | None) -> Any:
    return given[0] if given and len(given) == 1 else given or None


def _stem(path: Path) -> str:
    """Without the format's suffix, and without that of a compression after it."""
    packed = path.suffix.lower() in (".gz", ".bz2", ".xz", ".zip", ".zst")
    return Path(path.stem).stem if packed else path.resolve().stem if path.is_dir() else path.stem


def _version(wanted: bool) -> None:
    if wanted:
        print(privorl.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
@_reads_data
def synthesize(
    level: Level,
    eps: Eps,
    data: Parts = None,
    delta: Delta = None,
    public: Public = None,
    schema: Schema = None,
    env: Env = None,
    bounds: Annotated[
        str | None, _option("NAME=LOW:HIGH,...", "Public bounds for columns of arrays.")
    ] = None,
    config: Config = None,
    steps: Steps = None,
    size: Annotated[
        int | None, _option("N", "Episodes or transitions to write. By default, the noisy count.")
    ] = None,
    seed: Seed = None,
    device: Device = "auto",
    ledger: Annotated[Path | None, _option("FILE", "The ledger to charge.")] = None,
    out: Annotated[Path | None, _option("RUN", "The run's folder. By default a new one under runs/.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue a run that was stopped.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the plan, time and size, and stop.")
    ] = False,
    sites: Annotated[
        bool, typer.Option("--sites", help="Under torchrun: each process is a site with data of its own.")
    ] = False,
    trusted_cluster: TrustedCluster = False,
    as_json: Json = False,
    **reading: Any,
) -> None:
    """Train a private model and write a synthetic data set."""
    options = _arguments(locals())
    _show(privorl.synthesize(**options | {"data": _one_or_all(data)}), as_json, every_rank=sites)


@app.command()
@_reads_data
def sample(
    run: RunFolder,
    out: Annotated[Path, _option("RUN2", "The new run's folder.")],
    size: Annotated[
        int | None,
        _option("N", "Episodes or transitions to write. With --given, for each episode: by default 1."),
    ] = None,
    where: Annotated[
        str | None, _option("RULE", "Keep the episodes whose first step meets this rule.")
    ] = None,
    given: Annotated[
        str | None, _option("DATA", "Continue these real episodes. The result is not a release.")
    ] = None,
    schema: Annotated[Path | None, _option("FILE", "The schema of --given. By default, the run's.")] = None,
    seed: Seed = None,
    device: Device = "auto",
    trusted_cluster: TrustedCluster = False,
    as_json: Json = False,
    **reading: Any,
) -> None:
    """Draw more data from a run's model, at no cost in budget."""
    options = _arguments(locals())
    _show(privorl.sample(**options), as_json)


@app.command()
def init(
    table: Annotated[
        Path,
        typer.Argument(metavar="TABLE", help="A CSV, TSV, Parquet, xlsx, Stata or SPSS file, or a folder."),
    ],
    out: Annotated[
        Path | None, _option("FILE", "By default the table's name with .toml, in this folder.")
    ] = None,
    encoding: Annotated[
        str | None, _option("NAME", "Of a text file that is not UTF-8, such as cp1252.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Draft a table's schema, for you to review."""
    from privorl.formats.table import draft_schema
    from privorl.runtime.files import creating

    out = out or Path(_stem(table) + ".toml")
    draft = draft_schema(table, encoding)
    with creating(out) as path:
        path.write_text(draft, encoding="utf-8")
    _show(
        {"schema": str(out)}, as_json, lambda _: f"Wrote {out}. Review it: all that it says counts as public."
    )


@app.command()
@_reads_data
def inspect(
    data: Annotated[list[str], typer.Argument(metavar="DATA...", help=_DATA)],
    schema: Schema = None,
    env: Env = None,
    as_json: Json = False,
    **reading: Any,
) -> None:
    """Show how a data set is read."""
    options = _arguments(locals())
    from privorl import sources

    _show(sources.inspect(**options | {"data": _one_or_all(data)}), as_json, text.inspection)


@app.command()
@_reads_data
def evaluate(
    run: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Runs' folders. Several go side by side.")
    ],
    real: Annotated[str | None, _option("DATA", "The real data. By default, the run's source.")] = None,
    schema: Schema = None,
    env: Annotated[str | None, _option("ID", "A Gymnasium id, or none. By default, the data's own.")] = None,
    agent: Annotated[
        list[str] | None, _option("NAME", "iql, td3+bc, cql, awac, bc, sac-n, edac, bcq or dt.")
    ] = None,
    seeds: Annotated[
        int | None, _option("N", "Agents to train on each data set. By default, enough for a clear answer.")
    ] = None,
    updates: Annotated[int | None, _option("N", "Each agent's training updates.")] = None,
    no_agents: Annotated[
        bool, typer.Option("--no-agents", help="Compare the data only, which takes seconds.")
    ] = False,
    as_json: Json = False,
    **reading: Any,
) -> None:
    """Compare a release with the real data, and write owner/report.html."""
    options = _arguments(locals())
    _show(privorl.evaluate(**options | {"run": _one_or_all(run)}), as_json)


@app.command()
@_reads_data
def forecast(
    standin: Annotated[
        str, typer.Argument(metavar="STANDIN", help="Public data like yours: a release, a task or a path.")
    ],
    level: Level,
    eps: Annotated[list[float], _option("E", "A budget to try. May be repeated.")],
    units: Annotated[
        int | None, _option("N", "How many units your own data has. By default, the stand-in's.")
    ] = None,
    delta: Delta = None,
    schema: Schema = None,
    env: Env = None,
    config: Config = None,
    steps: Steps = None,
    agent: Annotated[str | None, _option("NAME", "As in evaluate.")] = None,
    seeds: Annotated[int, _option("N", "Synthesis runs at each budget. By default 1.")] = 1,
    updates: Annotated[int | None, _option("N", "Each agent's training updates.")] = None,
    no_agents: Annotated[bool, typer.Option("--no-agents", help="Forecast fidelity only.")] = False,
    device: Device = "auto",
    out: Annotated[Path | None, _option("FILE", "The plot. By default a new runs/forecast.png.")] = None,
    as_json: Json = False,
    **reading: Any,
) -> None:
    """Try budgets on a public stand-in, before any is spent."""
    options = _arguments(locals())
    _show(privorl.forecast(**options), as_json)


@app.command()
@_reads_data
def audit(
    level: Level,
    eps: Eps,
    data: Data = None,
    delta: Delta = None,
    schema: Schema = None,
    config: Config = None,
    steps: Steps = None,
    seed: Seed = None,
    device: Device = "auto",
    as_json: Json = False,
    **reading: Any,
) -> None:
    """Attack the trainer, beside controls that the attacks must catch."""
    options = _arguments(locals())
    result = privorl.audit(**options)
    _show(result, as_json)
    raise typer.Exit(0 if result.ok else 1)


@app.command()
def budget(
    ledger: Annotated[
        Path | None, typer.Argument(metavar="[LEDGER]", help="By default, your own record.")
    ] = None,
    limit_eps: Annotated[float | None, _option("E", "Set the limit on ε.")] = None,
    limit_delta: Annotated[float | None, _option("D", "Set the limit on δ.")] = None,
    unit: Annotated[
        str | None, _option("transition|trajectory|person", "Require at least this unit.")
    ] = None,
    accounting: Annotated[
        str | None, _option("sum|renyi", "How a new ledger adds up runs. renyi admits more small ones.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what a ledger has spent, or set its limits."""
    options = _arguments(locals())
    result = privorl.budget(**options)
    _show(result.to_dict(), as_json, text.spending)


@app.command()
def verify(
    run: Annotated[Path, typer.Argument(metavar="RUN|RELEASE", help="A run's folder, or a release.")],
    as_json: Json = False,
) -> None:
    """Check a release against its label."""
    result = privorl.verify(run)
    _show(result, as_json)
    raise typer.Exit(0 if result.ok else 1)


@app.command()
def publish(
    run: RunFolder,
    to: Annotated[str, _option("FOLDER|minari:ID|hf://OWNER/NAME", "Where the release goes.")],
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False,
    ledger: Annotated[Path | None, _option("FILE", "The run's ledger, if it has moved.")] = None,
    as_json: Json = False,
) -> None:
    """Verify a release and send it."""

    def confirm(question: str) -> bool:
        print(f"{question}\nPublish? [y/N] ", end="", file=sys.stderr, flush=True)
        if not (answer := sys.stdin.readline()):
            raise InputError("Nothing was sent: publishing needs confirmation. Pass --yes.")
        return answer.strip().lower() in ("y", "yes")

    result = privorl.publish(run, to, yes=yes, confirm=confirm, ledger=ledger)
    _show(result, as_json, lambda r: f"Published to {r.location}\nSHA-256 of privacy.json: {r.label_sha256}")


@app.command()
def collect(
    task: Annotated[
        str, typer.Argument(metavar="TASK", help="A built-in task, such as maze-medium or sepsis.")
    ],
    out: Annotated[Path, _option("DATA", "A Minari folder, or a file ending in .hdf5 or .npz.")],
    episodes: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="By default, the task's usual size.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a simulated data set."""
    from privorl import sources, tasks

    sources.check_target(out)
    data = tasks.collect(task, episodes)
    sources.save(data, out)
    result = {"path": str(out), "episodes": len(data), "steps": data.steps}
    _show(result, as_json, lambda _: f"Wrote {len(data):,} episodes ({data.steps:,} steps) to {out}")
