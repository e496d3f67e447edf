"""Compares the releases of two revisions or two settings, and says which differences are real.

A side is a git revision, or "." for the working tree, with any settings after commas: HEAD,critic=0 or
HEAD,tuning.tables.share=0. HEAD,without=hazards samples HEAD's models again, without that part of sampling.
A side may also be a baseline, such as mst. With one side, the scorecard only describes it.

Stop it at any time: finished steps are kept. The exit status is 1 after a fall or a missing release.
"""

import os

# Each job gets one core, so that CPU seconds can be compared.
os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import joblib
from scoring import ROOT, agents
from scoring.cells import FULL, QUICK, Cell, data_arguments, parse_cell, real_data
from scoring.comparison import CellResults, compare
from scoring.methods import METHODS, check_method
from scoring.panels import PANELS
from scoring.printing import scorecard
from scoring.sides import REAL, Side, parse_side
from scoring.steps import Job
from scoring.store import PUBLISHED, Release, Store, score_step

from privorl.errors import InputError, PrivorlError
from privorl.evaluation.agents.training import find_agent

RELEASES, QUICK_RELEASES = 5, 3
REAL_SEEDS = 5


class Plan:
    """The jobs of one cell."""

    def __init__(self, store: Store, sides: Sequence[Side], cell: Cell, options: argparse.Namespace) -> None:
        self.store, self.cell, self.agent = store, cell, options.agent
        has_agents = not options.quick and cell.task not in PANELS
        seeds, count = options.seeds * has_agents, options.releases
        self.real = Job(store, Release(REAL, cell.task), cell, self.agent, REAL_SEEDS * has_agents)
        self.sides: list[list[Job]] = []
        for place, side in enumerate(sides):
            # Against itself, a side gets new releases. The same ones on both sides could never differ.
            first = count if side in sides[:place] else 0
            releases = [Release(side, cell.name, first + number) for number in range(count)]
            self.sides.append([Job(store, release, cell, self.agent, seeds) for release in releases])

    def results(self) -> CellResults | None:
        finished = [[self.store.load(job.release) for job in jobs if job.done] for jobs in self.sides]
        if not self.real.done or not any(finished):
            return None
        score_steps, real_score_steps = (
            [score_step(self.agent, number) for number in range(job.seeds)]
            for job in (self.sides[0][0], self.real)
        )
        real = self.store.load(self.real.release)
        return CellResults(self.cell.name, real, finished, score_steps, real_score_steps)


def in_rounds(plans: Sequence[Plan]) -> list[Job]:
    """One release of every cell and side before any second one, so that an early stop leaves a comparison."""
    real = {plan.cell.task: plan.real for plan in plans}
    rounds = zip(*(jobs for plan in plans for jobs in plan.sides), strict=True)
    return [*real.values(), *(job for jobs in rounds for job in jobs)]


def prepare(job: Job) -> None:
    """Finds bad input before hours are spent, and fetches what jobs would otherwise race to write."""
    side, cell = job.release.side, job.cell
    data_arguments(cell.task, job.store.work)
    if side.variant in METHODS:
        check_method(side.variant, cell)
    elif side != REAL:
        data_arguments(cell.task, job.store.work, side.export(job.store.work))
    if job.seeds and job.agent != agents.DEFAULT_AGENT:
        find_agent(job.agent, real_data(cell.task).layout.actions)


def attempt(job: Job) -> str:
    """Gives a line of progress."""
    try:
        job.run()
    except PrivorlError as error:
        return f"{job.release}: {error}"
    except Exception:
        # One release that cannot be measured must not stop hours of others.
        return f"{job.release}: {traceback.format_exc()}"
    return f"{job.release}: done"


def run(jobs: Sequence[Job], workers: int) -> None:
    pending = [job for job in jobs if not job.done]
    for job in pending:
        prepare(job)
    parallel = joblib.Parallel(workers, return_as="generator_unordered", batch_size=1)
    for count, outcome in enumerate(parallel(map(joblib.delayed(attempt), pending)), 1):
        print(f"[{count}/{len(pending)}] {outcome}", file=sys.stderr, flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("before")
    add("after", nargs="?")
    add("--quick", action="store_true", help=f"no agents, and by default only {len(QUICK)} cells")
    add("--cells", nargs="+", metavar="CELL", help=f"each TASK_LEVEL_EPSILON, such as {QUICK[0]}")
    add("--releases", type=positive, help=f"a cell and side: {RELEASES}, or {QUICK_RELEASES} with --quick")
    add("--seeds", type=positive, default=2, help="agents trained on each release: 2")
    add("--agent", default=agents.DEFAULT_AGENT, help="one of privorl evaluate's, in place of the default")
    add("--jobs", type=positive, default=joblib.cpu_count(), help="processes: one a core")
    add("--work", type=Path, default=ROOT / "runs" / "scorecard", help="keeps the releases and results")
    add("--published", type=Path, default=PUBLISHED, help="results to reuse: data/scorecard.csv")
    add("--save", action="store_true", help="add the results to that file")
    add("--stored", action="store_true", help="run nothing, and show what is finished")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser()
    options = parser.parse_args(arguments)
    options.releases = options.releases or (QUICK_RELEASES if options.quick else RELEASES)
    store = Store(options.work.resolve(), options.published.resolve())
    try:
        sides = [parse_side(text) for text in (options.before, options.after) if text]
        cells = dict.fromkeys(map(parse_cell, options.cells or (QUICK if options.quick else FULL)))
        plans = [Plan(store, sides, cell, options) for cell in cells]
        jobs = in_rounds(plans)
        if not options.stored:
            run(jobs, options.jobs)
    except InputError as error:
        parser.error(str(error))
    if options.save:
        store.publish(job.release for job in jobs if job.done)

    results = [found for plan in plans if (found := plan.results())]
    lines = compare(results)
    print(scorecard(list(map(str, sides)), results, lines))
    if missing := [job.release for job in jobs if not job.done]:
        print("\n## Missing\n", *(f"- {release}" for release in missing), sep="\n")
    return int(bool(missing) or any(line.verdict == "FALL" for line in lines))


if __name__ == "__main__":
    sys.exit(main())
