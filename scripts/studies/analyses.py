"""How often the intervals of declared analyses hold the true coefficient, over resampled people.

A panel stands for the population. Each replicate draws as many people from it with replacement, and measures
them through a curator with the share of the budget that a real run would plan. One pilot serves them all. It
comes from a run at ε = 3 with no calibration, so it is poorer than a real run's.
"""

import argparse
import os
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scoring import ROOT
from scoring.cells import panel_files
from scoring.printing import table

import privorl
from privorl.config import make_config
from privorl.data.episodes import Episodes, as_transitions
from privorl.method.analyses import ANALYSES, estimate_all
from privorl.method.budget import divide_budget
from privorl.method.pool import Pool
from privorl.method.regression import Fit, from_pilot
from privorl.model.estimates import Z
from privorl.privacy.curator import Curator
from privorl.privacy.plan import Budget, Plan
from privorl.privacy.selection import Selection
from privorl.rules import declared_analyses
from privorl.rules.regression import episode_owners
from privorl.runtime.checkpoints import Checkpoints
from privorl.runtime.cluster import Cluster

WORK_TERMS = ["union", "ttl_exp", "tenure", "south", "not_smsa"]
# A panel and its analyses. None stands for those of its schema.
CASES: dict[str, tuple[str, dict[str, Any] | None]] = {
    "psid": ("psid", None),
    "trial": ("trial", None),
    "nlswork": (
        "nlswork",
        {
            "pooled": {"outcome": "ln_wage", "terms": [*WORK_TERMS, "grade", "race == 2", "race == 3"]},
            "within": {"outcome": "ln_wage", "terms": WORK_TERMS, "within": True},
        },
    ),
    "psid-small": ("psid", {"wage": {"outcome": "wage", "terms": ["ethnicity == 'afam'", "education <= 5"]}}),
    "trial-skewed": ("trial", {"cost": {"outcome": "care_cost", "terms": ["carrier", "site == 'E'"]}}),
}


def pilot_of(panel: str, work: Path) -> Episodes:
    if not (run := work / f"{panel}-pilot").joinpath("release").exists():
        file, schema = panel_files(panel, work)
        plain = tomllib.loads(schema.read_text(encoding="utf-8")) | {"analyses": {}}
        options = {"config": {"calibration": False, "critic": 0}, "size": 5000, "out": run, "resume": True}
        privorl.synthesize(file, schema=plain, level="trajectory", eps=3, **options)
    return privorl.load(run)


def by_number(start: Fit, real: Episodes) -> tuple[Fit, np.ndarray]:
    """For speed, each person's cross products are worked out once, and looked up by the row's reward."""
    products = start.cross_products(real, episode_owners(real))
    return replace(start, cross_products=lambda chunk, _: products[chunk.rewards.astype(int)]), products


def least_squares(start: Fit, products: np.ndarray) -> np.ndarray:
    total = products.sum(0)
    coefficients = np.linalg.lstsq(total[:-1, :-1], total[:-1, -1])[0]
    coefficients[0] += start.origin[-1] - start.origin[:-1] @ coefficients
    return coefficients


def study(case: str, epsilon: float, replicates: int, seed: int, work: Path) -> list[str]:
    panel, analyses = CASES[case]
    file, schema = panel_files(panel, work)
    keys = tomllib.loads(schema.read_text(encoding="utf-8"))
    # Each person of these panels is one episode.
    real, pilot = privorl.load(file, keys | {"analyses": analyses or keys["analyses"]}), pilot_of(panel, work)
    regressions = sorted(declared_analyses(real.layout), key=lambda each: each.name)
    fits = [by_number(from_pilot(each, pilot, 1, ANALYSES.settings), real) for each in regressions]

    count, budget = len(real), Budget(unit="person", epsilon=epsilon, delta=1e-6)
    mechanisms = divide_budget(count, real.layout, budget, make_config("trajectory", None, None))
    plan = Plan(unit="trajectory", epsilon=epsilon, delta=budget.delta, mechanisms=tuple(mechanisms))
    selection = Selection(count=count, layout=real.layout, plan=plan)
    one_row_each = replace(as_transitions(real).select(np.arange(count)), people=None)

    rng, exact, noisy = np.random.default_rng(seed), [], []
    for _ in range(replicates):
        people = rng.integers(count, size=count)
        sample = replace(one_row_each, rewards=people.astype(float))
        pool = Pool(Curator.following(selection, sample, Checkpoints(None, Cluster())), ANALYSES.name)
        found = estimate_all(pool, [start for start, _ in fits], ANALYSES.settings)
        noisy.append([(each.estimate, *each.interval) for one in found.values() for each in one.values()])
        exact.append(np.concatenate([least_squares(start, products[people]) for start, products in fits]))

    estimates, low, high = np.array(noisy, float).transpose(2, 0, 1)
    truth = np.concatenate([least_squares(start, products) for start, products in fits])
    unbounded, sampling_error = np.isnan(estimates), np.std(exact, 0)
    covered = (unbounded | ((low <= truth) & (truth <= high))).mean(0)
    widths = np.median(np.where(unbounded, np.inf, high - low), 0) / (2 * Z * sampling_error)
    names = [f"{name}: {term}" for name, one in found.items() for term in one]
    for name, share, width, lost in zip(names, covered, widths, unbounded.mean(0), strict=True):
        print(f"{case}, ε = {epsilon:g}, {name}: covers {share:.1%}, width {width:.1f}, unbounded {lost:.0%}")
    figures = [f"{covered.mean():.1%}", f"{covered.min():.1%}", f"{np.median(widths):.1f}×"]
    return [f"`{case}`", f"{epsilon:g}", str(len(truth)), *figures, f"{unbounded.mean():.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--eps", nargs="+", type=float, default=[10, 3])
    parser.add_argument("--replicates", type=int, default=200)
    parser.add_argument("--seed", type=int, default=11, help="of the resampling; the noise has none")
    parser.add_argument("--work", type=Path, default=ROOT / "runs" / "analyses", help="keeps the pilots")
    options = parser.parse_args()
    os.environ["PRIVORL_HOME"] = str(options.work / "home")
    rows = [
        study(case, epsilon, options.replicates, options.seed, options.work)
        for case in options.cases
        for epsilon in options.eps
    ]
    print(table(["Case", "ε", "Coefficients", "Coverage", "Lowest", "Width", "Unbounded"], rows))


if __name__ == "__main__":
    main()
