import itertools
import math
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import toy
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant
from hypothesis import example, given, settings
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant
from opacus.accountants.analysis.rdp import compute_rdp
from scipy import integrate, optimize, special, stats

import privorl
from privorl.config import Config
from privorl.data.layout import Column
from privorl.method.budget import divide_budget
from privorl.method.planning import Allocation, calibrate
from privorl.privacy import plan as plan_module
from privorl.privacy import renyi, second_accountant, selection
from privorl.privacy.accountant import composed_epsilon
from privorl.privacy.plan import (
    SMALLEST_NOISE,
    Budget,
    Fixed,
    Gaussian,
    OverBudgetError,
    freeze,
    total_divergence,
    total_epsilon,
)
from privorl.privacy.units import Units

UNDECLARED = toy.LAYOUT.model_copy(
    update={"actions": (Column(name="gear", kind="category", values=(0, 1), declared=False),)}
)


def make_plan(count, layout, budget, config):
    return selection.make_plan(count, layout, budget, partial(divide_budget, config=config))


def oracle(mechanisms, delta, epsilon):
    """Google's accountant, on a grid that follows ε."""
    google = PLDAccountant(value_discretization_interval=max(epsilon / 3000, 1e-5) * min(1, epsilon + 0.2))
    fixed = [m for m in mechanisms if isinstance(m, Fixed)]
    for m in mechanisms:
        if isinstance(m, Gaussian):
            event = GaussianDpEvent(m.noise_multiplier)
            google.compose(
                event if m.sample_rate == 1 else PoissonSampledDpEvent(m.sample_rate, event), m.steps
            )
    return sum(m.epsilon for m in fixed) + google.get_epsilon(delta - sum(m.delta for m in fixed))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("epsilon", "unit", "count", "layout"),
    [
        (0.1, "person", 5000, UNDECLARED),
        (1, "transition", 480_000, toy.LAYOUT),
        (3, "trajectory", 25, toy.LAYOUT),  # every unit is in every batch
        (10, "trajectory", 5000, UNDECLARED),
        (100, "trajectory", 5000, toy.LAYOUT),
    ],
)
def test_real_plans_spend_nearly_all_of_epsilon_and_no_more(epsilon, unit, count, layout):
    delta = 1e-8 if unit == "transition" else 1e-6
    config = Config(level="transition" if unit == "transition" else "trajectory", steps=1000, rows=4096)
    plan = make_plan(count, layout, Budget(unit=unit, epsilon=epsilon, delta=delta), config)
    assert 0.998 * epsilon <= plan.epsilon <= epsilon
    # Both are upper bounds, each a little above the truth.
    assert plan.epsilon == pytest.approx(oracle(plan.mechanisms, delta, epsilon), rel=0.003)
    assert any(m.name == "categories" for m in plan.mechanisms) == (layout is UNDECLARED)


@pytest.mark.parametrize(
    ("proposed", "message"),
    [
        # Alone, this costs 0.99. The count takes it past the budget.
        ([Gaussian(name="model", noise_multiplier=4.26)], "the budget is 1"),
        ([Gaussian(name="model", noise_multiplier=0)], "the budget is 1"),
        ([Gaussian(name="model", noise_multiplier=99)] * 2, "name of its own"),
        ([Gaussian(name="categories", noise_multiplier=5, sample_rate=0.01)], "all the data"),
    ],
)
def test_the_curator_does_not_trust_the_mechanisms_that_it_is_offered(proposed, message):
    data = toy.walks(5)
    units = Units(replace(data, layout=UNDECLARED, actions=data.actions[:, 1:]), "trajectory")
    with pytest.raises(ValueError, match=message):
        selection.select(units, Budget(unit="trajectory", epsilon=1, delta=1e-6), lambda *_: proposed)


def padded(noise, pad_noise, pad_rate, pad_steps):
    pad = Gaussian(name="pad", noise_multiplier=pad_noise, sample_rate=pad_rate, steps=pad_steps)
    return [Gaussian(name="ranges", noise_multiplier=noise), pad]


@pytest.mark.slow
@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(
    noise=st.sampled_from([0.02, 1, 30]),
    pad_noise=st.sampled_from([1e3, 1e8, 1e300]),
    pad_rate=st.sampled_from([1e-300, 1e-9, 1e-3, 0.5]),
    digits=st.integers(6, 22),
)
@example(noise=0.02, pad_noise=1e3, pad_rate=1e-9, digits=19)
@example(noise=0.02, pad_noise=1e8, pad_rate=0.5, digits=12)
@example(noise=1, pad_noise=1e8, pad_rate=1e-3, digits=400)
def test_more_steps_never_cost_less(noise, pad_noise, pad_rate, digits):
    plan = padded(noise, pad_noise, pad_rate, 10**digits)
    assert total_epsilon(plan, 1e-6) >= total_epsilon(plan[:1], 1e-6) / (1 + 1e-7)


@pytest.mark.parametrize("noise", [0.02, 100])
def test_a_padded_plan_is_not_frozen(noise):
    with pytest.raises(OverBudgetError, match="10,000,000 steps"):
        freeze(Budget(unit="person", epsilon=1, delta=1e-6), padded(noise, 1e3, 1e-9, 10**19))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noise", "rate", "steps", "delta"),
    [(30, 0.02, 1200, 1e-6), (1.6, 0.05, 1200, 1e-8), (0.25, 0.5, 400, 1e-6), (0.5, 1, 1200, 1e-6)],
)
def test_opacus_stops_a_plan_that_our_accountant_understates(monkeypatch, noise, rate, steps, delta):
    budget = Budget(unit="person", epsilon=1e6, delta=delta)
    mechanisms = [
        Fixed(name="count", epsilon=0.004),
        Gaussian(name="ranges", noise_multiplier=100 * noise),
        Gaussian(name="model", noise_multiplier=noise, sample_rate=rate, steps=steps),
    ]
    assert freeze(budget, mechanisms).epsilon == total_epsilon(mechanisms, delta)

    # The planted fault: a tenth of the steps go uncounted.
    def careless(gaussians):
        return honest([m.model_copy(update={"steps": math.ceil(0.9 * m.steps)}) for m in gaussians])

    honest = plan_module.as_steps
    monkeypatch.setattr(plan_module, "as_steps", careless)
    with pytest.raises(privorl.PrivorlError, match="below Opacus's lower bound"):
        freeze(budget, mechanisms)


def test_the_check_turns_at_opacuss_own_lower_bound():
    opacus, mechanisms = PRVAccountant(), ((1.6, 0.05, 300), (9.0, 1.0, 1))
    opacus.history = list(mechanisms)
    error = second_accountant.EPSILON_ERROR * opacus.get_epsilon(1e-6)
    lower = opacus._get_dprv(error, 1e-9).compute_epsilon(1e-6, 1e-9, error)[0]
    assert second_accountant.refutes(mechanisms, 0.999 * lower, 1e-6)
    assert not second_accountant.refutes(mechanisms, 1.001 * lower, 1e-6)


@pytest.mark.parametrize("order", [2, 3, 8, 64, 256])
def test_the_renyi_divergence_of_a_sampled_step_is_opacuss(order):
    for noise, rate in itertools.product([0.01, 0.25, 1.6, 40.0], [1e-4, 0.05, 0.999]):
        (theirs,) = compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=[order])
        assert renyi.of_gaussian(noise, rate, order) == pytest.approx(theirs, rel=1e-9, abs=1e-15)
    # Where rounding takes Opacus's to zero, the first term of the series is exact.
    assert renyi.of_gaussian(1e3, 1e-9, order) == pytest.approx(order * 1e-24 / 2, rel=1e-3, abs=0)


@pytest.mark.slow
def test_opacus_is_imported_late_and_leaves_the_callers_logging_alone():
    script = """if True:
        import logging, sys
        from privorl.privacy import plan, renyi, second_accountant
        renyi.allowance(1, 1e-6, [0.04], 8)
        renyi.of_gaussian(1, 0.1, 8)
        assert "opacus" not in sys.modules
        second_accountant.refutes(((9.0, 1.0, 1),), 1, 1e-6)
        assert "opacus" in sys.modules and not logging.root.handlers and logging.root.level == logging.WARNING
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_fixed_steps_add_up_and_leave_less_delta():
    noise, fixed = Gaussian(name="model", noise_multiplier=2), Fixed(name="count", epsilon=0.5, delta=9e-6)
    assert total_epsilon([fixed, fixed, noise], 1.9e-5) == pytest.approx(1 + total_epsilon([noise], 1e-6))
    assert total_epsilon([fixed, noise], 9e-6) == math.inf
    assert total_epsilon([Gaussian(name="model", noise_multiplier=0)], 1e-6) == math.inf


def exact_delta(epsilon, mu, rate=1.0):
    """Of one Gaussian mechanism on a Poisson sample, with the unit against without it."""
    if epsilon <= (math.log1p(-rate) if rate < 1 else -math.inf):
        return -math.expm1(epsilon)
    inner = math.log1p(math.expm1(epsilon) / rate)
    return rate * (special.ndtr(mu / 2 - inner / mu) - math.exp(inner) * special.ndtr(-mu / 2 - inner / mu))


def root(delta_at, delta):
    return optimize.brentq(lambda epsilon: delta_at(epsilon) / delta - 1, 0, 200, xtol=1e-12)


@pytest.mark.parametrize("delta", [1e-3, 1e-8, 1e-13, 1e-18, 1e-40])
@pytest.mark.parametrize(("noise", "steps"), [(SMALLEST_NOISE, 1), (40, 3500), (3000, 100_000)])
def test_on_all_the_data_the_bound_is_the_closed_form_at_any_delta(noise, steps, delta):
    exact = root(partial(exact_delta, mu=math.sqrt(steps) / noise), delta)
    assert (
        exact
        <= total_epsilon([Gaussian(name="a", noise_multiplier=noise, steps=steps)], delta)
        < exact * 1.000001
    )
    # The same steps, composed one by one on the grid.
    assert exact <= composed_epsilon([(1 / noise, 1.0, steps)], delta) < exact * 1.003


@pytest.mark.parametrize("delta", [1e-6, 1e-13, 1e-20])
@pytest.mark.parametrize(("noise", "rate"), [(0.6, 0.004), (2, 0.3)])
def test_the_bound_on_sampled_steps_is_the_exact_one_at_any_delta(noise, rate, delta):
    mu = 1 / noise

    def two_steps(epsilon):
        def given_the_first(z):
            ratio = 1 - rate + rate * math.exp(mu * z - mu**2 / 2)
            return stats.norm.pdf(z) * ratio * exact_delta(epsilon - math.log(ratio), mu, rate)

        return integrate.quad(given_the_first, -8, 16, points=range(-7, 16), epsabs=0, epsrel=1e-6)[0]

    one, two = (
        total_epsilon([Gaussian(name="a", noise_multiplier=noise, sample_rate=rate, steps=n)], delta)
        for n in (1, 2)
    )
    assert exact_delta(one, mu, rate) <= delta < exact_delta(one * 0.999, mu, rate)
    assert two_steps(two) <= delta < two_steps(two * 0.999)


@pytest.mark.slow
@pytest.mark.parametrize("epsilon", [0.01, 10, 1e9])
@pytest.mark.parametrize("delta", [1e-300, 1e-13, 0.5])
def test_any_budget_gets_a_plan_within_it(epsilon, delta):
    parts = [
        Allocation(name="sums", share=0.1),
        Allocation(name="model", share=0.9, sample_rate=0.01, steps=99),
    ]
    plan = calibrate(Budget(unit="person", epsilon=epsilon, delta=delta), [], parts)
    at_the_floor = all(m.noise_multiplier == SMALLEST_NOISE for m in plan.mechanisms)
    assert plan.epsilon <= epsilon and (at_the_floor or plan.epsilon > 0.9 * epsilon)


@pytest.mark.parametrize(
    "account", [lambda listed: total_divergence(listed, 2), lambda listed: total_epsilon(listed, 1e-6)]
)
def test_a_kind_of_mechanism_that_the_accounting_does_not_know_is_never_free(account):
    with pytest.raises(AssertionError, match="unreachable"):
        account([Gaussian(name="model", noise_multiplier=2), object()])


def test_no_budget_goes_to_tables_where_the_critic_has_no_states_to_judge():
    bandit = toy.LAYOUT.model_copy(update={"observations": ()})
    budget = Budget(unit="person", epsilon=math.inf, delta=1e-6)
    plan = make_plan(100, bandit, budget, Config(critic=1))
    assert not plan.private and not plan.has("tables")
    assert make_plan(100, toy.LAYOUT, budget, Config(critic=1)).has("tables")


def test_a_delta_that_allows_publishing_a_unit_is_refused_before_the_charge(tmp_path):
    with pytest.raises(privorl.InputError, match="--delta"):
        privorl.synthesize(toy.walks(400), level="trajectory", eps=10, delta=1e-3, steps=1, out=tmp_path)
    assert not privorl.budget(None).charges


def test_a_delta_past_floating_point_is_refused_before_the_charge(tmp_path):
    with pytest.raises(privorl.InputError, match="--delta"):
        privorl.synthesize(toy.walks(20), level="trajectory", eps=1, delta=1e-320, out=tmp_path / "run")
    assert not privorl.budget(None).charges and not (tmp_path / "run").exists()
