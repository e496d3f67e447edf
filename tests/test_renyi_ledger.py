import json
import math
import sqlite3
from contextlib import closing
from functools import partial

import dp_accounting
import pytest
import toy
from dp_accounting.rdp import RdpAccountant
from typer.testing import CliRunner

import privorl
from privorl.cli.commands import app
from privorl.config import make_config
from privorl.errors import InputError
from privorl.method.budget import divide_budget
from privorl.privacy.plan import Budget, Fixed, Gaussian, by_kind, freeze, total_divergence
from privorl.privacy.selection import fixed_steps, make_plan
from privorl.run.account import FIXED_SHARE
from privorl.run.ledger import budget, charge, divergences

TERMS = {"unit": "trajectory", "epsilon": 1, "delta": 1e-6}
FIXED = fixed_steps(toy.LAYOUT, Budget(**TERMS))


@pytest.fixture
def ledger(tmp_path):
    budget(path := tmp_path / "ledger", limit_eps=3, limit_delta=1e-5, accounting="renyi")
    return path


def spend(ledger, run_id, fixed=FIXED, **changes):
    return charge(ledger, run_id=run_id, source="a", description="", fixed=fixed, **TERMS | changes)


def plan_for(ledger, count, level="trajectory", **changes):
    terms = TERMS | changes
    limits = divergences(
        ledger, epsilon=terms["epsilon"], delta=1e-6, fixed=fixed_steps(toy.LAYOUT, Budget(**terms))
    )
    divide = partial(divide_budget, config=make_config(level))
    return make_plan(count, toy.LAYOUT, Budget(**terms, divergences=limits), divide), limits[0]


def oracle(plans, order):
    accountant = RdpAccountant([order])
    for plan in plans:
        fixed, gaussians = by_kind(plan.mechanisms)
        for m in gaussians:
            step = dp_accounting.PoissonSampledDpEvent(
                m.sample_rate, dp_accounting.GaussianDpEvent(m.noise_multiplier)
            )
            accountant.compose(step, m.steps)
        accountant.compose(dp_accounting.LaplaceDpEvent(1 / fixed[0].epsilon))
    return accountant


@pytest.mark.slow
def test_at_least_six_runs_fit_and_the_total_is_that_of_dp_accounting(ledger):
    plans = []
    while budget(ledger).more_runs != 0:
        before = budget(ledger).more_runs
        plans.append(plan_for(ledger, 300 * 3 ** len(plans))[0])
        total = spend(ledger, str(len(plans)))
        assert before is None or budget(ledger).more_runs == before - 1
    assert len(plans) >= 6 and total.delta == 1e-5
    exact = oracle(plans, budget(ledger).order).get_epsilon((1 - FIXED_SHARE) * 1e-5)
    assert exact <= total.epsilon <= min(3, 1.1 * exact)
    with pytest.raises(InputError, match="Rényi accounting"):
        spend(ledger, "one more")
    assert spend(ledger, "1") == total


@pytest.mark.slow
@pytest.mark.parametrize(("count", "epsilon"), [(1, 1), (2000, 1), (10**7, 1), (10**7, 2.5), (10**5, 2.5)])
def test_the_charge_holds_whichever_count_is_drawn(ledger, count, epsilon):
    plan, (order, charged) = plan_for(ledger, count, "transition", unit="transition", epsilon=epsilon)
    exact = oracle([plan], order)._rdp[0]
    # The count is bounded as any pure step is, which is a little more than Laplace noise costs.
    assert exact <= total_divergence(plan.mechanisms, order) <= min(charged, exact + 0.005)


def test_a_plan_above_the_charge_is_refused_even_within_epsilon():
    mechanisms = [Gaussian(name="model", noise_multiplier=5)]
    assert freeze(Budget(**TERMS, divergences=((8, 0.17),)), mechanisms).epsilon < 1
    with pytest.raises(ValueError, match="Rényi"):
        freeze(Budget(**TERMS, divergences=((8, 0.15),)), mechanisms)


def test_the_thresholds_delta_has_a_limit_of_its_own(ledger):
    fixed = [Fixed(name="category-threshold", epsilon=1e-6, delta=1e-6)]
    for run in "ab":
        spend(ledger, run, fixed, epsilon=0.1, delta=1e-5)
    with pytest.raises(InputError, match="--limit-delta"):
        spend(ledger, "c", fixed, epsilon=0.1, delta=1e-5)


def test_the_accounting_is_fixed_and_needs_both_limits(ledger, tmp_path):
    order = budget(ledger).order
    assert budget(ledger, limit_eps=30).order == order
    budget(plain := tmp_path / "plain", limit_eps=3)
    for path, other in (ledger, "sum"), (plain, "renyi"):
        with pytest.raises(InputError, match="cannot change"):
            budget(path, accounting=other)
    for path, limit in (tmp_path / "new", 3), (ledger, math.inf):
        with pytest.raises(InputError, match="--limit-delta"):
            budget(path, limit_eps=limit, accounting="renyi")
    assert not (tmp_path / "new").exists()
    for path, version in (plain, 1), (ledger, 2):
        with closing(sqlite3.connect(path)) as database:
            assert database.execute("PRAGMA user_version").fetchone() == (version,)


def test_a_ledger_that_adds_up_also_says_how_many_more_fit(tmp_path):
    path = tmp_path / "plain"
    assert budget(path, limit_eps=0.7, limit_delta=1e-5).more_runs is None
    spend(path, "a", epsilon=0.1)
    assert "last one that fit: 6" in CliRunner().invoke(app, ["budget", str(path)]).output


@pytest.mark.slow
def test_the_next_period_builds_on_the_last_release(ledger, tmp_path):
    options = {"level": "trajectory", "eps": 1, "steps": 3, "size": 60, "config": toy.TINY, "ledger": ledger}
    first = privorl.synthesize(toy.walks(400), out=tmp_path / "first", **options)
    second = privorl.synthesize(toy.walks(400, 1), public=first, out=tmp_path / "second", **options)
    assert [earlier.run_id for earlier in second.label.earlier_releases] == [first.label.run_id]
    card = (second.release / "README.md").read_text()
    assert first.label.run_id in card and "was free" in card and privorl.verify(second)
    report = json.loads(CliRunner().invoke(app, ["budget", str(ledger), "--json"]).output)
    assert report["spent"]["epsilon"] < 2 and report["more_runs"] >= 4
    assert (
        total_divergence(second.label.mechanisms, report["renyi_order"])
        <= report["runs"][1]["renyi"]["divergence"]
    )

    open_run = privorl.synthesize(
        toy.walks(40), out=tmp_path / "open", **options | {"eps": math.inf, "ledger": None}
    )
    (first.release / "README.md").write_text("changed")
    for public in open_run, first.release / "data":
        with pytest.raises(InputError, match="cannot be --public"):
            privorl.synthesize(toy.walks(400, 2), public=public, out=tmp_path / "third", **options)
