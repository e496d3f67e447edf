"""Compares a run's synthetic data with the real data. The results are not private, and stay in owner/."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from threadpoolctl import threadpool_limits

from privorl import sources
from privorl.data.episodes import Episodes, as_transitions
from privorl.data.fingerprint import matches
from privorl.data.frame import frames
from privorl.data.options import Options
from privorl.data.rows import with_own_times
from privorl.errors import InputError
from privorl.evaluation.agents.simulator import Simulator
from privorl.evaluation.agents.utility import Utility, by_fqe, in_simulator
from privorl.evaluation.comparisons.compare import compare
from privorl.evaluation.comparisons.measures import measure
from privorl.evaluation.comparisons.timelines import episodes_are_people
from privorl.evaluation.report.page import render, write_report
from privorl.evaluation.report.result import Evaluation
from privorl.evaluation.report.side_by_side import distinct_runs, side_by_side
from privorl.evaluation.rules import find_broken_rules
from privorl.formats.table import is_table
from privorl.release.label import MODEL
from privorl.release.model import ModelCard
from privorl.release.verify import require_verified
from privorl.rules import first_steps_meet, parse_rule
from privorl.run.folder import Run
from privorl.runtime.checkpoints import load_record
from privorl.runtime.files import expanded
from privorl.runtime.progress import say
from privorl.text import show

# As --env, asks for FQE even where the data names an environment.
NO_ENV = "none"
PUBLIC_ONLY_STEPS = 20_000
READ_ALIKE = (
    "Pass the data and schema that the run was made from, with --real and --schema. "
    "For arrays, --ends, --finals, --actions and --names say how to read them."
)


def evaluate(
    run: str | os.PathLike[str] | Run | Sequence[str | os.PathLike[str] | Run],
    *,
    real: Any = None,
    schema: Any = None,
    env: Any = None,
    agent: Any = None,
    seeds: int | None = None,
    updates: int | None = None,
    no_agents: bool = False,
    ends: str | int | None = None,
    finals: str | None = None,
    actions: str | None = None,
    precision: int | None = None,
    person: str | None = None,
    names: str | None = None,
    shifted: str | None = None,
) -> Any:
    """Compares both data sets and agents trained on them, and writes owner/report.html and its JSON.

    `env` is a Gymnasium id, an environment or a function that makes one. `agent` is a name or a d3rlpy
    config, or a list of those. Without `seeds`, they are added until each agent's share is known within
    15 points, or for five minutes. One run gives an `Evaluation`, and a list of runs a `SideBySide`.
    """
    if not isinstance(run, str | os.PathLike):
        options = {name: value for name, value in locals().items() if name != "run"}
        runs = distinct_runs(run)
        for each in runs:
            require_verified(each.path)
        return side_by_side(runs, [evaluate(each, **options) for each in runs])
    if no_agents and agent:
        raise InputError("--agent names an agent to train, and --no-agents trains none. Leave one out.")
    check_counts(seeds, updates)
    run = run if isinstance(run, Run) else Run(Path(run))
    require_verified(run.release if run.release.exists() else run.path)
    synthetic = run.synthetic()
    if run.release == run.path:
        raise InputError(
            f"{run.path} is a release on its own, and a report that is not private must not go inside it. "
            "Move it to RUN/release in a new folder, and evaluate RUN with --real."
        )
    reading = Options.among(locals())
    data = _real_data(run, real, schema, reading, synthetic)
    _check_columns(data, synthetic)
    agents = list(agent) if isinstance(agent, list | tuple | set) else [agent] * (agent is not None)
    whole_episodes = run.level == "trajectory"

    simulator, notes = (None, ()) if no_agents else find_simulator(env, data)
    source = run.source()
    if real is None and source and not matches(data, source.fingerprint, synthetic.layout.table):
        changed = "The real data, or the way that it is read, has changed since the run was made."
        notes += (f"{changed} {data.ambiguity or READ_ALIKE}",)
    # In older releases a transition holds the time at which its episode began, as the real data does.
    own_times = load_record(run.release / MODEL, ModelCard).encoding.own_times
    data = with_own_times(data) if own_times else data
    if (where := run.label.where) is not None:
        data = _subgroup(data, where, synthetic, whole_episodes)
        notes += (f"The release is a subgroup, so the real data was cut down to the same rule: {where}",)
    settings: dict[str, Any] = {"agents": agents, "seeds": seeds, "updates": updates}
    if no_agents:
        utility, recipe = (
            Utility(None, skipped="Evaluate without --no-agents to see what an agent learns."),
            None,
        )
    elif simulator is None:
        utility, recipe = by_fqe(data, synthetic, whole_episodes=whole_episodes, **settings)
    else:
        # Reference returns hold only in the environment that they were measured in.
        own = data.layout.scoring_spec
        if env is not None and own and not simulator.is_like(own):
            data = replace(data, reference_scores=None)
        with simulator:
            utility, recipe = in_simulator(
                data, synthetic, simulator, whole_episodes=whole_episodes, **settings
            )

    public_only = run.public_only(
        max(1, len(synthetic) * min(PUBLIC_ONLY_STEPS, synthetic.steps) // synthetic.steps)
    )
    say("Measuring fidelity")
    fidelity = tuple(measure(data, synthetic, public_only, whole_episodes=whole_episodes))
    ours, theirs = frames(data, synthetic, whole_episodes=whole_episodes)
    with threadpool_limits(1):
        comparisons, rules = compare(ours, theirs), find_broken_rules(ours, theirs)
    if ours.left_out:
        notes += (
            f"The data is wide, so effects and rules leave out a random {ours.left_out:,} of its columns.",
        )
    if not (whole_episodes or own_times) and (table := data.layout.table) and table.time is not None:
        notes += (
            f"In this release, {show(table.time)} is when a step's episode began, so it is not compared. "
            "A new run gives each row its own time.",
        )
    episodes = "people" if episodes_are_people(data) else "episodes"
    report = run.owner / "report.html"
    terms = run.label.model_dump(include={"private", "unit", "epsilon", "delta", "run_id"})
    result = Evaluation(
        run.level, utility, fidelity, notes, report, comparisons, rules, episodes, recipe, terms
    )
    write_report(run, "evaluation.json", json.dumps(result.to_dict(), indent=2, allow_nan=False) + "\n")
    write_report(run, report.name, render(result, run.path.resolve().name, data, synthetic, public_only))
    return result


def check_counts(seeds: int | None, updates: int | None) -> None:
    for option, count in ("--seeds", seeds), ("--updates", updates):
        if count is not None and (not isinstance(count, int) or count < 1):
            raise InputError(f"{option} is {count}. Give a whole number of at least 1.")


def _real_data(run: Run, real: Any, schema: Any, given: Options, synthetic: Episodes) -> Episodes:
    source = run.source()
    data = source.data or list(source.parts) or None if real is None and source else real
    if data is None:
        raise InputError(f"{run.path} does not record where its real data is. Pass it with --real.")
    # The release holds the schema that its table was read by, even if the file has since been edited.
    if schema is None and synthetic.layout.table is not None:
        first = data[0] if sources.is_several(data) else data
        if (
            is_table(expanded(first))
            if isinstance(first, str | os.PathLike)
            else isinstance(first, pd.DataFrame)
        ):
            schema = synthetic.layout.table
    own = source.options if source else Options()
    options = replace(own, **given.declared, level=run.level, sensitive=False)
    try:
        return sources.read(data, schema, options)
    except InputError as error:
        if real is not None:
            raise
        raise InputError(f"{error} {run.path} was made from this data; if it moved, pass --real.") from None


def _subgroup(real: Episodes, where: str, synthetic: Episodes, whole_episodes: bool) -> Episodes:
    if not whole_episodes:
        real = as_transitions(real)
    # The same arrays are named differently in each file format.
    named = real if real.layout.table else replace(real, layout=synthetic.layout)
    met = first_steps_meet(parse_rule(where, synthetic.layout), named)
    if not met.any():
        raise InputError(
            "The release is a subgroup that the real data lacks. Evaluate the run that it came from."
        )
    return real.select(met.nonzero()[0])


def _check_columns(real: Episodes, synthetic: Episodes) -> None:
    """Names count only in a table: the same arrays are named differently in each file format."""
    named = real.layout.table is not None and synthetic.layout.table is not None
    for role in "observations", "actions":
        ours, theirs = getattr(real.layout, role), getattr(synthetic.layout, role)
        fault = None
        if len(ours) != len(theirs):
            fault = f"has {len(ours)} columns of {role} and the run has {len(theirs)}"
        for a, b in () if fault else zip(ours, theirs, strict=True):
            if named and a.name != b.name:
                fault = f'has the column "{a.name}" where the run has "{b.name}"'
            elif (a.kind == "category") != (b.kind == "category"):
                fault = f'has "{a.name}" of type {a.kind}, and in the run it is {b.kind}'
        if fault:
            raise InputError(f"The real data {fault}. {READ_ALIKE}")


def find_simulator(env: Any, real: Episodes) -> tuple[Simulator | None, tuple[str, ...]]:
    """An EnvSpec names code to import, so one found in a release is never used."""
    if env is not None:
        return (None if isinstance(env, str) and env.lower() == NO_ENV else Simulator(env, real.layout)), ()
    if real.layout.scoring_spec is None:
        return None, ()
    try:
        return Simulator(real.layout.scoring_spec, real.layout), ()
    except InputError as error:
        note = f"Using fitted Q evaluation in place of the data's own environment. {error}"
        say(note)
        return None, (note,)
