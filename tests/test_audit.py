import csv
import itertools
import json
import math
import re

import numpy as np
import pytest
from scipy.stats import beta
from studies import audit as benchmark_audit

import privorl
from privorl.auditing import sums as sum_canaries
from privorl.auditing.bound import guess_counts, lower_bound, p_value, refuted_epsilon
from privorl.auditing.canaries import CONTROLS, audit_canaries
from privorl.auditing.membership import EPISODE_STEPS, candidates, true_positive_rates
from privorl.data.episodes import Episodes
from privorl.data.layout import Layout, numbers
from privorl.privacy import curator, dpsgd, sums
from privorl.privacy.noise import SecureStream
from privorl.privacy.plan import Gaussian, Plan, total_epsilon
from privorl.runtime.cluster import Cluster

pytestmark = pytest.mark.usefixtures("seeded_noise")


def episodes(count, people=None):
    random = np.random.default_rng(0)
    lengths = random.integers(1, 7, count)
    before, after, actions = random.normal(size=(3, lengths.sum(), 4)).astype(np.float32)
    layout = Layout(observations=numbers("state", 4), actions=numbers("action", 4))
    ended = np.ones(count, bool)
    rows = np.arange(lengths.sum(), dtype=np.float32)
    return Episodes(layout, before, actions, rows, after, lengths, ended, ~ended, people)


def canaries(noise, steps=10, delta=1e-6):
    mechanism = Gaussian(name="model", noise_multiplier=noise, sample_rate=0.2, steps=steps)
    plan = Plan(
        unit="person", epsilon=total_epsilon([mechanism], delta), delta=delta, mechanisms=(mechanism,)
    )
    return audit_canaries(plan, np.random.default_rng(0), Cluster())


@pytest.mark.parametrize(
    ("canaries", "delta", "published"), [(100, 0, 0.702), (100, 1e-4, 0.699), (1000, 1e-4, 0.673)]
)
def test_the_bound_meets_the_worked_examples_of_steinke_nasr_and_jagielski(canaries, delta, published):
    found = refuted_epsilon(delta, canaries, 0.5, guesses=100, correct=75, risk=0.05)
    # Our δ term is another one, and is the more cautious on these examples.
    assert published - (0.04 if delta else 0.001) < found < published + 0.001


@pytest.mark.parametrize("prior", [0.5, 0.1, 0.007])
def test_without_delta_the_bound_is_a_clopper_pearson_interval_on_the_odds(prior):
    precision = beta.ppf(0.01, 170, 31)
    expected = math.log(precision / (1 - precision) * (1 - prior) / prior)
    assert refuted_epsilon(0, 10_000, prior, 200, 170, 0.01) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("prior", "delta", "guesses"), [(0.5, 0.0, 2), (0.2, 0.0, 2), (0.5, 0.1, 1), (0.3, 0.2, 1)]
)
def test_the_p_value_covers_the_exact_chance_under_the_worst_mechanism(prior, delta, guesses):
    # Randomised response that tells the truth outright with chance δ. Outputs: in!, in, out, out!
    epsilon, count = 1.0, 6
    truthful = 1 / (1 + math.exp(-epsilon))
    member = np.array([delta, (1 - delta) * truthful, (1 - delta) * (1 - truthful), 0])
    joint = np.stack([(1 - prior) * member[::-1], prior * member])
    exact = 0.0
    for outputs in itertools.product(range(4), repeat=count):
        ranked = sorted(outputs)
        exact += joint[1, ranked[:guesses]].prod() * joint.sum(0)[ranked[guesses:]].prod()
    assert 0.5 < exact / p_value(epsilon, delta, count, prior, guesses, guesses) <= 1
    if delta:
        assert exact > p_value(epsilon, 0, count, prior, guesses, guesses)


def test_choosing_the_best_number_of_guesses_keeps_the_confidence():
    random, bounds = np.random.default_rng(0), []
    for _ in range(200):
        included = random.random(4000) < 0.25
        # Laplace noise of scale 1 is exactly 1-DP, and its tail is as revealing as that allows.
        scores = included + random.laplace(size=4000)
        bounds.append(lower_bound(scores, included, 0.25, 0, guess_counts(1000)).epsilon)
    assert np.mean(np.array(bounds) > 1) <= 0.05
    assert np.median(bounds) > 0.8


def test_rates_count_members_as_positive_and_are_withheld_when_they_cannot_be_resolved():
    scores = np.concatenate([np.arange(200), [500, 197.5, 190.5, 3.5]])
    assert true_positive_rates(scores, np.arange(204) >= 200) == {"10%": 0.75, "1%": 0.5, "0.1%": None}
    assert true_positive_rates(np.zeros(204), np.arange(204) >= 200)["10%"] == 0


def test_candidates_keep_people_whole_and_invent_no_ending():
    data = episodes(30, people=np.arange(30) // 3)
    pool = candidates(data, "person", np.random.default_rng(0))
    kept = np.flatnonzero(np.arange(30) % 3 < 2)
    assert pool.people.tolist() == (kept // 3).tolist()
    assert pool.rewards[pool.offsets[:-1]].tolist() == data.offsets[kept].tolist()
    assert pool.terminated.tolist() == (data.lengths[kept] <= EPISODE_STEPS).tolist()
    steps = candidates(episodes(30), "transition", np.random.default_rng(0))
    assert steps.terminated.tolist() == data.at_ends(data.terminated).tolist()


@pytest.mark.parametrize("delta", [1e-6, 1e-5])
def test_the_canaries_catch_every_control_and_not_the_real_trainer(delta):
    # With twice as much noise, the real trainer's leak often escapes detection.
    found = canaries(noise=1.0, delta=delta)
    assert 0 < found.real.epsilon < found.claim
    assert tuple(found.controls) == CONTROLS
    assert all(found.catches(bound) for bound in found.controls.values())


def test_the_canaries_catch_a_fault_in_the_products_own_clipping(monkeypatch):
    def unclipped(module, losses, clip):
        loss = losses()
        loss.sum().backward()
        return loss.detach()

    monkeypatch.setattr(dpsgd, "add_clipped", unclipped)
    found = canaries(noise=2.0, steps=3)
    assert found.catches(found.real)


@pytest.mark.slow
def test_the_canaries_in_every_kind_of_sum_catch_both_controls_and_not_the_real_curator():
    found = sum_canaries.audit_sums(np.random.default_rng(0))
    assert found.keys() == {
        kind.__name__ for kind in sums.Query.__subclasses__() if kind.__module__ == sums.__name__
    }
    for audit in found.values():
        assert 0 < audit.real.epsilon < audit.claim
        assert len(audit.controls) == 2 and all(map(audit.catches, audit.controls.values()))


def test_the_canaries_catch_tables_that_leave_a_persons_votes_unclipped(monkeypatch):
    honest = sums.unit_cells

    def no_norms(*given):
        vectors, norms = honest(*given)
        return vectors, 0 * norms

    monkeypatch.setattr(sums, "unit_cells", no_norms)
    monkeypatch.setattr(sum_canaries, "QUERIES", {sums.Cells: sum_canaries.QUERIES[sums.Cells]})
    found = sum_canaries.audit_sums(np.random.default_rng(0))["Cells"]
    assert found.catches(found.real)


@pytest.mark.slow
def test_an_audit_fails_when_the_products_shares_each_take_the_whole_pool(monkeypatch):
    whole = sum_canaries.POOL.noise_multiplier
    monkeypatch.setattr(curator, "noisy_sums", lambda units, query, _: sums.noisy_sums(units, query, whole))
    result = privorl.audit(episodes(20), level="trajectory", eps=1, steps=2, seed=0)
    assert len(result.failures) == len(result.sums) and "in Histograms" in result.failures[0]
    assert result.to_dict()["sums"]["Histograms"]["controls"]["no clipping"]["caught"]


@pytest.mark.slow
def test_an_audit_per_person_passes_with_its_controls_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data = episodes(132, people=np.arange(132) * 10 // 11)
    result = privorl.audit(data, level="transition", eps=2, steps=160, seed=0, config={"rows": 8})
    report = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert (report["ok"], report["verdict"], report["unit"]) == (True, "passed", "person"), result.summary()
    membership = report["membership"]
    assert membership["members"] + membership["non_members"] == 120
    assert membership["non_private"]["auc"] > 0.85 > 0.75 > membership["private"]["auc"]
    assert "Too few non-members to resolve 0.1%" in result.summary()
    assert "not charged" in result.summary()
    assert not list(tmp_path.iterdir()) and not capsys.readouterr().out

    missed = result.canary.model_copy(update={"claim": 20})
    weak = result.model_copy(update={"canary": missed})
    assert weak.ok and weak.verdict == "inconclusive"
    assert weak.summary().count("NOT caught") == 3 and "cannot show more than" in weak.summary()


@pytest.mark.slow
def test_an_audit_fails_when_the_product_adds_no_noise(monkeypatch):
    monkeypatch.setattr(SecureStream, "add_noise", lambda *_: None)
    result = privorl.audit(episodes(20), level="trajectory", eps=1, steps=2, seed=0)
    assert not result.ok and result.to_dict()["verdict"] == "failed"
    assert "ABOVE the claim" in result.summary()
    assert result.membership is None and "too few episodes" in result.summary()


@pytest.mark.parametrize(
    "bad", [{"eps": math.inf}, {"eps": -1}, {"seed": -1}, {"steps": 0}, {"level": "step"}, {"device": "tpu"}]
)
def test_bad_options_are_refused(bad):
    with pytest.raises(privorl.InputError, match=f"--{next(iter(bad))}"):
        privorl.audit(episodes(5), **{"level": "trajectory", "eps": 1, **bad})


def test_the_documented_tables_are_the_measured_ones():
    page = benchmark_audit.PAGE.read_text(encoding="utf-8")
    with benchmark_audit.RESULTS.open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(benchmark_audit.CASES)
    assert re.search(benchmark_audit.TABLES, page)[0] == benchmark_audit.tables(rows)
