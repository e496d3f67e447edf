import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

from privorl.privacy.plan import Fixed, Gaussian, Plan, total_epsilon
from privorl.release.guarantee import attack_curve, group, groups, renyi, round_up


def plan_of(*mechanisms, delta=1e-6):
    return Plan(
        unit="transition", epsilon=total_epsilon(mechanisms, delta), delta=delta, mechanisms=mechanisms
    )


def gaussian(noise, **options):
    return Gaussian(name="model", noise_multiplier=noise, **options)


@pytest.mark.parametrize("mu", [0.2, 1.85])
def test_the_attack_bound_is_just_above_the_exact_gaussian_trade_off(mu):
    curve = attack_curve(plan_of(gaussian(math.sqrt(2) / mu), gaussian(math.sqrt(18) / mu, steps=9)))
    for rate in (1e-4, 0.01, 0.1, 0.5, 0.9):
        exact = norm.cdf(norm.ppf(rate) + mu)
        assert exact <= curve(rate) <= exact * 1.06


def test_the_bound_beats_the_best_attack_on_a_gaussian_with_randomised_response():
    mu, epsilon, delta = 1.0, 0.5, 5e-7
    curve = attack_curve(plan_of(Fixed(name="count", epsilon=epsilon, delta=delta), gaussian(1 / mu)))
    truthful = 1 / (1 + math.exp(-epsilon))
    for threshold in (0.0, 2.0, 4.0):
        # The likelihood-ratio test: the response moves the log ratio by ±ε.
        cuts = (threshold - np.array([epsilon, -epsilon])) / mu + mu / 2
        false = norm.sf(cuts) @ [1 - truthful, truthful]
        true = delta + (1 - delta) * norm.sf(cuts - mu) @ [truthful, 1 - truthful]
        assert norm.cdf(norm.ppf(false) + mu) < true <= curve(false) < 1.5 * true


def test_the_bound_covers_both_directions_of_a_subsampled_gaussian():
    noise, share = 0.5, 0.3
    curve = attack_curve(plan_of(gaussian(noise, sample_rate=share)))
    for cut in (-1.0, 0.0, 0.5, 1.2, 2.0):
        absent = norm.sf(cut / noise)
        present = (1 - share) * absent + share * norm.sf((cut - 1) / noise)
        assert curve(absent) >= present
        assert curve(1 - present) >= 1 - absent


def test_dp_sgd_agrees_with_googles_accountant():
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    plan = plan_of(gaussian(2.0, sample_rate=0.077, steps=2000))
    loss = from_gaussian_mechanism(2.0, sampling_prob=0.077, value_discretization_interval=1e-3)
    epsilons = np.linspace(0, 6, 121)
    oracle = np.min(np.exp(epsilons) * 0.01 + loss.self_compose(2000).get_delta_for_epsilon(epsilons))
    assert plan.epsilon > 9
    assert oracle - 1e-3 <= attack_curve(plan)(0.01) <= oracle + 0.01 < 0.35


def test_without_an_accountant_the_plain_bound_remains():
    plan = plan_of(gaussian(0.01))
    assert attack_curve(plan)(0.01) == 1
    assert attack_curve(plan_of(Fixed(name="count", epsilon=1)))(0.01) == pytest.approx(0.01 * math.e + 1e-6)


def test_groups_bound_the_exact_gaussian_and_become_vacuous():
    mu = 0.2
    plan = plan_of(gaussian(1 / mu))
    curve = attack_curve(plan)
    for k in (1, 2, 10):
        scale = group(plan, curve, "", k, 0.01)
        shift, ratio = k * mu / 2, scale.epsilon / (k * mu)
        assert norm.cdf(shift - ratio) - math.exp(scale.epsilon) * norm.cdf(-shift - ratio) <= scale.delta
        assert scale.delta == pytest.approx(
            sum(1e-6 * math.exp(i * plan.epsilon) for i in range(k)), rel=2e-3
        )
        assert 0 <= scale.true_positive_rate - norm.cdf(norm.ppf(0.01) + k * mu) < 0.05
        assert not scale.vacuous
    for k in (100, 10**9):
        scale = group(plan, curve, "", k, 0.01)
        assert (scale.vacuous, scale.delta, scale.true_positive_rate) == (True, 1, 1)


def test_only_a_person_level_run_bounds_a_person_of_any_size():
    assert [units for _, units in groups("transition", 95.2, 2)] == [1, 4, 10, 96, None, None]
    assert groups("trajectory", 95.2, 2)[-1][1] is None
    assert all(units for _, units in groups("person", 95.2, 2))


def test_the_renyi_curve_includes_the_fixed_steps():
    epsilon = 0.3
    curve = renyi(plan_of(Fixed(name="count", epsilon=epsilon, delta=1e-7), gaussian(4.0, steps=2)))
    p = 1 / (1 + math.exp(-epsilon))
    for order, divergence in zip(curve.orders, curve.divergences, strict=True):
        response = math.log(p**order * (1 - p) ** (1 - order) + (1 - p) ** order * p ** (1 - order))
        exact = order / 16 + response / (order - 1)
        assert exact <= divergence <= exact + epsilon / 2
    assert curve.delta == 1e-7


@settings(derandomize=True, database=None, deadline=None)
@given(st.floats(1e-200, 1e200) | st.just(0.0))
def test_rounding_never_improves_a_claim(value):
    assert value <= round_up(value) <= value * 1.0011
