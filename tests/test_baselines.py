import math
from dataclasses import replace

import baselines
import dp_accounting
import numpy as np
import pytest
import torch
from baselines import marginals, pate_gan, privsyn, transformer
from baselines.pate import Accountant, Teachers, assign
from baselines.table import Table
from hypothesis import given, settings
from hypothesis import strategies as st

from privorl.data.episodes import Episodes
from privorl.data.layout import Column, Layout, numbers
from privorl.errors import InputError, PrivorlError
from privorl.privacy.noise import SecureStream

LAYOUT = Layout(observations=numbers("s", 1), actions=numbers("a", 1, -1, 1))
TINY = pate_gan.Settings(teachers=20, rounds=12, labels_a_round=8)


def walk(steps, centre=0.0, spread=1.0, seed=0):
    """Episodes of four steps. The reward follows the state, and the change of state follows the action."""
    rng = np.random.default_rng(seed)
    states = rng.normal(centre, spread, (steps, 1)).astype(np.float32)
    actions = rng.normal(0, 0.7, (steps, 1)).clip(-1, 1).astype(np.float32)
    rewards = (states[:, 0] + rng.normal(0, 0.3, steps)).astype(np.float32)
    following = (states + 0.1 * actions + rng.normal(0, 0.02, (steps, 1))).astype(np.float32)
    ones = np.ones(steps // 4, bool)
    return Episodes(LAYOUT, states, actions, rewards, following, np.full(len(ones), 4), ~ones, ones)


def make_teachers(rows, count):
    torch.manual_seed(0)
    return Teachers(torch.from_numpy(rows), torch.from_numpy(assign(rows, count)), count, 8, 0.03)


def records(count):
    return np.random.default_rng(0).normal(size=(count, 3)).astype(np.float32)


def oracle_epsilon(deviations, delta):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for deviation, count in zip(*np.unique(deviations, return_counts=True), strict=True):
        accountant.compose(dp_accounting.GaussianDpEvent(deviation), int(count))
    return accountant.get_epsilon(delta)


@pytest.fixture
def noised(monkeypatch):
    """The deviation of each value that gets noise, seen from outside the accountant."""
    deviations, add_noise = [], SecureStream.add_noise

    def watched(self, values, deviation):
        deviations.extend([deviation] * len(values))
        add_noise(self, values, deviation)

    monkeypatch.setattr(SecureStream, "add_noise", watched)
    return deviations


@pytest.mark.parametrize("teachers", [7, 150])
def test_each_record_reaches_exactly_one_teacher(teachers):
    rows = records(100)
    drawn = make_teachers(rows, teachers).draw(500).numpy()
    seen = [{row.tobytes() for row in np.unique(batch, axis=0)} for batch in drawn]
    assert [sum(row.tobytes() in share for share in seen) for row in rows] == [1] * len(rows)


def test_adding_or_removing_a_record_changes_no_other_records_teacher():
    rows = records(600)
    owners = assign(rows, 10)
    assert np.bincount(owners, minlength=10).min() > 30
    for i in (0, 300, 599):
        assert np.array_equal(assign(np.delete(rows, i, 0), 10), np.delete(owners, i))
        assert np.array_equal(np.delete(assign(np.insert(rows, i, 9, 0), 10), i), owners)


@pytest.mark.parametrize("value", [3.0, 1e30, math.nan])
@pytest.mark.parametrize("size", [4, 200])
def test_one_record_changes_one_teacher_in_training(value, size):
    rows = records(size)
    more = np.insert(rows, 2, value, 0)

    def trained(rows):
        teachers = make_teachers(rows, 10)
        for _ in range(10):
            teachers.learn(torch.randn(32, 3), 8)
        return torch.cat([weights.flatten(1) for weights in teachers.weights], 1)

    changed = (trained(rows) != trained(more)).any(1)
    assert changed.nonzero().flatten().tolist() == [assign(more, 10)[2]]


def test_labels_are_the_majority_vote_under_gaussian_noise():
    teachers = make_teachers(records(50), 10)
    teachers.weights[-1].data[:7] = 1  # seven say real, two above the threshold
    labels = teachers.label(torch.zeros(20_000, 3), Accountant(1e4, 1e-8), deviation=2)
    assert set(labels.tolist()) == {0, 1}
    assert labels.mean() == pytest.approx(0.8413, abs=0.015)


@pytest.mark.parametrize("epsilon, delta", [(0.5, 1e-5), (10, 1e-8)])
def test_every_label_is_counted_and_a_run_stays_within_its_budget(epsilon, delta, noised, monkeypatch):
    shown, learn = set(), pate_gan.Gan.learn

    def watched(self, rows, labels, pace):
        shown.update(row.numpy().tobytes() for row in rows)
        learn(self, rows, labels, pace)

    monkeypatch.setattr(pate_gan.Gan, "learn", watched)
    pate_gan.synthesize(records(500), records(500) + 1, epsilon, delta, 0, TINY)
    assert len(shown) == TINY.rounds * TINY.labels_a_round
    assert len(noised) == len(shown) + 1  # and the count of records
    assert oracle_epsilon(noised, delta) == pytest.approx(epsilon, rel=1e-3)
    mu = math.sqrt(sum(deviation**-2 for deviation in noised))
    assert dp_accounting.get_epsilon_gaussian(1 / mu, delta) <= epsilon


def test_the_charge_does_not_depend_on_the_votes():
    unanimous, split = Accountant(1, 1e-8), Accountant(1, 1e-8)
    unanimous.release(torch.zeros(50), 100)
    split.release(torch.full((50,), 500), 100)
    assert unanimous.spent == split.spent > 0


def test_training_stops_at_the_last_round_that_the_budget_allows(noised):
    accountant, teachers = Accountant(3, 1e-8), make_teachers(records(200), 20)
    pate_gan.train(pate_gan.Gan(3, TINY), teachers, accountant, 20, replace(TINY, rounds=1000))
    assert oracle_epsilon(noised, 1e-8) <= 3 < oracle_epsilon(noised + [20] * TINY.labels_a_round, 1e-8)
    with pytest.raises(PrivorlError, match="budget"):
        teachers.label(torch.zeros(TINY.labels_a_round, 3), accountant, 20)


def test_the_seed_does_not_reach_the_noise():
    def release():
        torch.manual_seed(0)
        return Accountant(10, 1e-8).release(torch.zeros(20), 100)

    assert not torch.equal(release(), release())


def test_pate_gan_moves_from_the_public_data_to_the_sensitive_data(monkeypatch, seeded_noise):
    quick = pate_gan.Settings(
        teachers=100, rounds=300, labels_a_round=24, remembered_rounds=10, generator_rate=3e-4
    )
    monkeypatch.setattr(pate_gan, "FROM_SCRATCH", quick)
    result = baselines.synthesize("pate-gan", walk(8000, centre=1), walk(4000, seed=1), 50, 1e-8, 0)
    assert result.observations.mean() == pytest.approx(1, abs=0.5)
    assert result.steps == len(result) == pytest.approx(8000, rel=0.02)


def test_pretraining_learns_the_shape_of_the_public_data(monkeypatch, seeded_noise):
    public = walk(4000)
    public = replace(public, rewards=np.abs(public.observations[:, 0]))  # which a covariance cannot show
    monkeypatch.setattr(pate_gan, "PRETRAINED", replace(TINY, public_steps=500, generator_rate=3e-4))
    result = baselines.synthesize("pate-gan-pretrained", walk(2000, seed=1), public, 10, 1e-8, 0)
    assert np.corrcoef(np.abs(result.observations[:, 0]), result.rewards)[0, 1] > 0.5


def test_rows_become_the_same_transitions_again():
    data = replace(walk(40), terminated=np.arange(10) < 3, has_final=np.arange(10) < 9)
    table = Table(LAYOUT, replace(data, has_final=np.ones(10, bool)))
    result = table.episodes(table.rows(data))
    assert result.lengths.tolist() == [1] * 39 and result.has_final.all()
    assert np.array_equal(result.terminated, data.at_ends(data.terminated)[:39])
    for name in ("observations", "actions", "rewards"):
        assert np.array_equal(getattr(result, name), getattr(data, name)[:39])
    expected = data.next_observations[:39].clip(data.observations.min(), data.observations.max())
    assert result.next_observations == pytest.approx(expected, abs=1e-6)


def test_an_outlier_is_clipped_to_the_public_range_and_moves_no_other_row():
    public, data = walk(400, seed=1), walk(40)
    table = Table(LAYOUT, public)
    before = table.rows(data)
    data.rewards[0], data.actions[0] = 1e30, math.nan
    after = table.rows(data)
    assert np.array_equal(after[1:], before[1:])
    assert np.isfinite(after).all() and after[0, 2] == public.rewards.max()


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.floats(-100, 100, width=32), min_size=2, max_size=200), st.integers(2, 30))
def test_a_decoded_value_lies_in_its_own_bin(values, count):
    bins = marginals.Bins(np.array(values, np.float32), count)
    codes = np.arange(len(bins.edges) + 1).repeat(5)
    assert np.array_equal(bins.encode(bins.decode(codes, np.random.default_rng(0))), codes)


@pytest.mark.parametrize("epsilon", [1, 10])
def test_the_zcdp_budget_converts_to_the_whole_budget(epsilon):
    pytest.importorskip("mbi")
    accountant = dp_accounting.rdp.RdpAccountant(list(np.arange(1.5, 80, 0.01)))
    accountant.compose(dp_accounting.ZCDpEvent(marginals.largest_rho(epsilon, 1e-8)))
    assert accountant.get_epsilon(1e-8) == pytest.approx(epsilon, rel=1e-4)


@pytest.mark.parametrize("method", ["mst", "aim"])
def test_marginal_methods_learn_the_sensitive_data(method, monkeypatch):
    pytest.importorskip("mbi")
    monkeypatch.setitem(marginals.BINS, method, 8)
    monkeypatch.setitem(marginals.ITERATIONS, method, 200)
    monkeypatch.setattr(marginals, "AIM_ROUNDS", 1)
    monkeypatch.setattr(marginals, "AIM_DEGREE", 2)
    data, public = walk(8000, centre=1), walk(4000, spread=1.5, seed=1)
    # Every column costs seconds of calibration and compiling. A constant change of state is left out.
    public = replace(public, next_observations=public.observations)
    result = baselines.synthesize(method, data, public, 10, 1e-8, 0)
    assert result.layout == data.layout
    assert result.steps == len(result) == pytest.approx(8000, rel=0.02)
    states, actions = result.observations[:, 0], result.actions[:, 0]
    assert states.mean() == pytest.approx(1, abs=0.2)
    assert np.corrcoef(states, result.rewards)[0, 1] > 0.6
    assert abs(np.corrcoef(states, actions)[0, 1]) < 0.1


def test_bad_input_is_refused():
    data = walk(40)
    with pytest.raises(InputError, match="Choose one of mst"):
        baselines.synthesize("gan", data, data, 10, 1e-8, 0)
    with pytest.raises(InputError, match="finite"):
        baselines.synthesize("mst", data, data, math.inf, 1e-8, 0)
    other = replace(data, layout=LAYOUT.model_copy(update={"actions": (Column(name="dose"),)}))
    with pytest.raises(InputError, match="other columns"):
        baselines.synthesize("mst", data, other, 10, 1e-8, 0)
    coded = LAYOUT.model_copy(update={"actions": (Column(name="drug", kind="category", values=(0, 1)),)})
    with pytest.raises(InputError, match='"drug"'):
        baselines.synthesize("mst", replace(data, layout=coded), data, 10, 1e-8, 0)


def test_privsyn_keeps_a_dependence_within_its_budget(monkeypatch):
    deviations, add = [], privsyn.noised
    monkeypatch.setattr(
        privsyn, "noised", lambda values, deviation: deviations.append(deviation) or add(values, deviation)
    )
    drawn = baselines.synthesize("privsyn", walk(8000), walk(2000, seed=1), 10, 1e-8, 0)
    assert np.corrcoef(drawn.observations[:, 0], drawn.rewards)[0, 1] > 0.6
    # Four columns, and then one vector for their six pairs.
    deviations[4] /= privsyn.DEPENDENCE_SENSITIVITY * 6**0.5
    assert oracle_epsilon(deviations, 1e-8) == pytest.approx(10, abs=0.02)


@pytest.mark.slow
def test_the_private_transformer_gives_joined_episodes_with_the_datas_dynamics():
    settings = transformer.Settings(
        bins=12, context=2, width=16, public_steps=150, steps=5, batch=64, rate=0.02
    )
    drawn = transformer.synthesize(walk(2000), walk(2000, seed=1), 10, 1e-6, 0, settings)
    assert set(drawn.lengths) == {4} and np.array_equal(drawn.observations[1:4], drawn.next_observations[:3])
    assert np.corrcoef(drawn.actions[:, 0], (drawn.next_observations - drawn.observations)[:, 0])[0, 1] > 0.5
