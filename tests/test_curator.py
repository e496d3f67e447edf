"""The curator keeps a run within its plan, however it is asked and however often it is resumed."""

import numpy as np
import pytest
import torch
import toy
from scipy import stats

from privorl.errors import InputError
from privorl.model.optimiser import Optimiser
from privorl.privacy.dpsgd import DpSgd, Objective
from privorl.privacy.sums import Histogram, Histograms
from privorl.runtime import checkpoints

CHANCE = 1e-7
DATA = toy.walks(10)
# Nine histograms, so the sensitivity is 3. Nearly all of their bins are empty.
QUERY = Histograms(9, lambda chunk, _: [Histogram(4000, np.zeros(chunk.steps, np.int64))] * 9)


def curator(folder=None):
    return toy.curator(DATA, "trajectory", noise=2, rate=0.5, folder=folder)


def train(holder, name="model", **options):
    layer = torch.nn.Linear(3, 1)
    objective = Objective("a layer", lambda s: layer(torch.from_numpy(s.observations(1))).sum((1, 2)), 9, 0.5)
    holder.train(name, layer, objective, Optimiser(layer, 1e-3), **options)
    return layer


@pytest.mark.parametrize(("share", "deviation"), [(1, 6), (0.25, 12)])
def test_noise_follows_the_share_and_the_sensitivity_of_all_sums_together(share, deviation):
    noisy = curator().sum("ranges", QUERY, share)
    noise = np.array(noisy.sums)[:, 1:]
    assert noisy.deviation == deviation
    assert stats.kstest(noise.ravel() / deviation, "norm").pvalue > CHANCE
    assert abs(np.corrcoef(noise) - np.eye(9)).max() < 0.11  # seven deviations


@pytest.mark.parametrize("share", [0, -0.5, 1.01, float("nan")])
def test_a_share_outside_the_pool_is_refused(share):
    with pytest.raises(ValueError, match="is left"):
        curator().sum("ranges", QUERY, share)


def test_a_key_is_used_once_and_a_training_is_no_pool_of_sums():
    holder = curator()
    holder.sum("ranges", QUERY, 0.1)
    with pytest.raises(ValueError, match="twice"):
        holder.sum("ranges", QUERY, 0.1)
    with pytest.raises(ValueError, match="planned for training"):
        holder.sum("model", QUERY)


def test_a_resumed_run_gets_its_answers_back_and_their_shares_stay_spent(tmp_path):
    first = curator(tmp_path)
    answers = [first.sum("ranges", QUERY, 0.1, key=f"part-{n}") for n in range(9)]
    resumed = curator(tmp_path)
    again = resumed.sum("ranges", QUERY, 0.01, key="part-3")
    assert again.deviation == answers[3].deviation and np.array_equal(again.sums, answers[3].sums)
    with pytest.raises(ValueError, match=r"0\.1 is left"):
        resumed.sum("ranges", QUERY, 0.11, key="too-much")
    resumed.sum("ranges", QUERY, 0.1, key="last")

    (tmp_path / "part-4.safetensors").unlink()
    with pytest.raises(InputError, match="budget twice"):
        curator(tmp_path).sum("ranges", QUERY, 0.1, key="part-4")
    with pytest.raises(InputError, match="budget twice"):
        curator(tmp_path).select(lambda *_: [])


def test_an_answer_that_was_stored_just_before_a_crash_is_kept_and_charged(tmp_path):
    first = curator(tmp_path)
    answer = first.sum("ranges", QUERY, 0.75)
    (tmp_path / "spent.json").unlink()
    resumed = curator(tmp_path)
    assert np.array_equal(resumed.sum("ranges", QUERY, 0.1).sums, answer.sums)
    with pytest.raises(ValueError, match=r"0\.25 is left"):
        resumed.sum("ranges", QUERY, 0.5, key="more")


def test_trainings_share_a_mechanisms_steps_across_resumes(tmp_path, monkeypatch):
    taken = []
    monkeypatch.setattr(DpSgd, "step", lambda trainer, number: taken.append((trainer.steps, number)))
    first = train(curator(tmp_path), steps=30, key="first")
    resumed = curator(tmp_path)
    with pytest.raises(ValueError, match=r"0\.97 is left"):
        train(resumed, steps=971, key="greedy")
    assert torch.equal(train(resumed, steps=50, key="first").weight, first.weight)
    train(resumed, steps=970, key="second")
    assert taken == [(30, n) for n in range(30)] + [(970, n) for n in range(970)]


def test_a_crash_forfeits_under_a_minute_of_steps_and_repeats_none(tmp_path, monkeypatch):
    now, taken = [0.0], []

    def step(_, number):
        now[0] += 2
        taken.append(number)
        if len(taken) in (1, 100, 333):
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(DpSgd, "step", step)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            train(curator(tmp_path))
    train(curator(tmp_path))
    gaps = np.diff([-1, *taken, 1000])
    assert gaps.min() == 1 < gaps.max() < 30
