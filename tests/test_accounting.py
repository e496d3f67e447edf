import math

import pytest
import toy
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant

import privorl
from privorl.config import Config
from privorl.data.layout import Column
from privorl.estimation.budget import divide_budget, size_warnings
from privorl.privacy.plan import (
    SMALLEST_NOISE,
    Budget,
    Fixed,
    Gaussian,
    calibrate,
    renyi_curve,
    total_epsilon,
)
from privorl.privacy.selection import fixed_steps

UNDECLARED = toy.LAYOUT.model_copy(
    update={"actions": (Column(name="gear", kind="category", values=(0, 1), declared=False),)}
)


def make_plan(count, layout, budget, config):
    return calibrate(budget, fixed_steps(layout, budget), divide_budget(count, layout, budget, config))


def oracle(mechanisms, delta, epsilon):
    """Google's accountant, on a grid that follows ε."""
    accountant = PLDAccountant(
        value_discretization_interval=max(epsilon / 3000, 1e-5) * min(1, epsilon + 0.2)
    )
    fixed = [m for m in mechanisms if isinstance(m, Fixed)]
    for m in mechanisms:
        if isinstance(m, Gaussian):
            event = GaussianDpEvent(m.noise_multiplier)
            accountant.compose(
                event if m.sample_rate == 1 else PoissonSampledDpEvent(m.sample_rate, event), m.steps
            )
    return sum(m.epsilon for m in fixed) + accountant.get_epsilon(delta - sum(m.delta for m in fixed))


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
    assert 0.98 * epsilon <= plan.epsilon <= epsilon
    assert 0.97 * plan.epsilon <= oracle(plan.mechanisms, delta, epsilon) <= plan.epsilon
    assert any(m.name == "categories" for m in plan.mechanisms) == (layout is UNDECLARED)


def test_fixed_steps_add_up_and_leave_less_delta():
    noise, fixed = Gaussian(name="model", noise_multiplier=2), Fixed(name="count", epsilon=0.5, delta=9e-6)
    assert total_epsilon([fixed, fixed, noise], 1.9e-5) == pytest.approx(1 + total_epsilon([noise], 1e-6))
    assert total_epsilon([fixed, noise], 9e-6) == math.inf
    assert total_epsilon([Gaussian(name="model", noise_multiplier=0)], 1e-6) == math.inf


@pytest.mark.parametrize(("noise", "delta"), [(SMALLEST_NOISE / 2, 1e-6), (2.0, 1e-14)])
def test_the_bound_holds_where_the_tight_accountant_gives_up(noise, delta):
    mechanisms = [Gaussian(name="model", noise_multiplier=noise)]
    bound = total_epsilon(mechanisms, delta)
    assert 0.8 * bound <= oracle(mechanisms, delta, bound) <= bound


@pytest.mark.parametrize("account", [renyi_curve, lambda mechanisms: total_epsilon(mechanisms, 1e-6)])
def test_a_kind_of_mechanism_that_the_accounting_does_not_know_is_never_free(account):
    with pytest.raises(AssertionError, match="unreachable"):
        account([Gaussian(name="model", noise_multiplier=2), object()])


def test_no_budget_goes_to_a_critic_that_has_no_states_to_judge():
    bandit = toy.LAYOUT.model_copy(update={"observations": ()})
    plan = make_plan(100, bandit, Budget(unit="person", epsilon=math.inf, delta=1e-6), Config(critic=1))
    assert not plan.private and not any("critic" in m.name for m in plan.mechanisms)


def test_a_delta_that_allows_publishing_a_unit_gets_a_warning():
    assert not size_warnings(10**5, Budget(unit="person", epsilon=10, delta=1e-6))
    (warning,) = size_warnings(10**5, Budget(unit="person", epsilon=10, delta=1e-3))
    assert "--delta" in warning


@pytest.mark.parametrize(("epsilon", "declared"), [(0.02, True), (10, False)])
def test_terms_that_no_plan_can_meet_are_refused_before_the_charge(epsilon, declared, tmp_path):
    data = toy.walks(20) if declared else toy.write_npz(tmp_path / "data.npz", toy.walks(20))
    with pytest.raises(privorl.InputError, match="--delta"):
        privorl.synthesize(data, level="trajectory", eps=epsilon, delta=1e-30, out=tmp_path / "run")
    assert not privorl.budget(None).charges and not (tmp_path / "run").exists()
