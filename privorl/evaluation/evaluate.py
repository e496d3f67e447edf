"""Compares a run's synthetic data with the real data. The results are not private, and stay in owner/."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from privorl.data.episodes import Episodes
from privorl.data.frame import frames
from privorl.data.options import Options
from privorl.errors import InputError
from privorl.evaluation.agents.simulator import Simulator
from privorl.evaluation.agents.utility import NO_ACTIONS, Recipe, Utility, by_fqe, in_simulator
from privorl.evaluation.comparisons.compare import compare
from privorl.evaluation.comparisons.measures import measure
from privorl.evaluation.comparisons.timelines import episodes_are_people
from privorl.evaluation.real_data import has_own_times, read_real_data
from privorl.evaluation.report.page import render, write_report
from privorl.evaluation.report.result import Evaluation
from privorl.evaluation.report.side_by_side import distinct_runs, side_by_side
from privorl.evaluation.rules import find_broken_rules
from privorl.release.verify import require_verified
from privorl.run.folder import Run
from privorl.runtime.progress import say

# As --env, asks for FQE even where the data names an environment.
NO_ENV = "none"
# About how many steps to draw from the model as it was before it saw sensitive data.
PUBLIC_ONLY_STEPS = 20_000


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
    data, notes = read_real_data(run, synthetic, real, schema, reading)
    whole_episodes = run.level == "trajectory"

    recipe = None
    if no_agents:
        hint = "Evaluate without --no-agents to see what an agent learns."
        utility = Utility(None, skipped=hint if data.layout.actions else NO_ACTIONS)
    else:
        agents = list(agent) if isinstance(agent, list | tuple | set) else [agent]
        settings = {"agents": agents, "seeds": seeds, "updates": updates, "whole_episodes": whole_episodes}
        utility, recipe, more_notes = _train_agents(data, synthetic, env, settings)
        notes += more_notes

    public_only = run.public_only(
        max(1, len(synthetic) * min(PUBLIC_ONLY_STEPS, synthetic.steps) // synthetic.steps)
    )
    say("Measuring fidelity")
    fidelity = tuple(measure(data, synthetic, public_only, whole_episodes=whole_episodes))
    ours, theirs = frames(data, synthetic, whole_episodes=whole_episodes, own_times=has_own_times(run))
    with threadpool_limits(1):
        comparisons, rules = compare(ours, theirs), find_broken_rules(ours, theirs)
    if ours.left_out:
        notes += (
            f"The data is wide, so effects and rules leave out a random {ours.left_out:,} of its columns.",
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


def _train_agents(
    real: Episodes, synthetic: Episodes, env: Any, settings: dict[str, Any]
) -> tuple[Utility, Recipe | None, tuple[str, ...]]:
    """The scores, how to train those agents again, and notes for the report."""
    simulator, notes = find_simulator(env, real)
    if simulator is None:
        return *by_fqe(real, synthetic, **settings), notes
    # Reference returns hold only in the environment that they were measured in.
    own = real.layout.scoring_spec
    if env is not None and own and not simulator.is_like(own):
        real = replace(real, reference_scores=None)
    with simulator:
        return *in_simulator(real, synthetic, simulator, **settings), notes


def find_simulator(env: Any, real: Episodes) -> tuple[Simulator | None, tuple[str, ...]]:
    """An EnvSpec names code to import, so one found in a release is never used."""
    layout = real.without_hidden().layout
    if not layout.actions or (isinstance(env, str) and env.lower() == NO_ENV):
        return None, ()
    if env is not None:
        return Simulator(env, layout), ()
    if layout.scoring_spec is None:
        return None, ()
    try:
        return Simulator(layout.scoring_spec, layout), ()
    except InputError as error:
        note = f"Using fitted Q evaluation in place of the data's own environment. {error}"
        say(note)
        return None, (note,)
