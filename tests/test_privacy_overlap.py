from dataclasses import replace

import numpy as np
import pytest
import toy

from privorl.data.episodes import Episodes, concatenate
from privorl.data.layout import Layout, numbers
from privorl.errors import InputError
from privorl.run.overlap import refuse_overlap
from privorl.tasks import collect


def refused(sensitive, public):
    try:
        refuse_overlap(sensitive, public, "the other")
    except InputError as error:
        assert "the other" in str(error)
        return True
    return False


def coarse(seed, values, columns=1, episodes=200, length=20):
    rng = np.random.default_rng(seed)
    states, actions = (rng.integers(values, size=(episodes * length, n)).astype(float) for n in (columns, 1))
    layout, flags = (
        Layout(observations=numbers("s", columns), actions=numbers("a", 1)),
        np.ones(episodes, bool),
    )
    return Episodes(layout, states, actions, actions[:, 0], states, np.full(episodes, length), flags, flags)


def pick(data, *episodes):
    return data.select(np.array(episodes))


def as_transitions(data):
    flags = np.ones(data.steps, bool)
    return replace(data, lengths=flags.astype(np.int64), terminated=flags, has_final=flags)


@pytest.mark.parametrize(
    ("values", "columns", "length"),
    [(2, 1, 100), (8, 1, 20), (70, 1, 20), (60, 3, 20), (30, 1, 1), (50, 3, 1)],
)
def test_independent_coarse_data_is_accepted_although_steps_agree(values, columns, length):
    sets = [coarse(seed, values, columns, 4000 // length, length) for seed in range(24)]
    assert not any(map(refused, sets[::2], sets[1::2]))


@pytest.mark.parametrize("make", [lambda seed: toy.walks(200, seed, 6), lambda seed: coarse(seed, 8)])
def test_one_shared_episode_is_refused_even_among_duplicates(make):
    sensitive, public = make(0), make(1)
    shared = pick(sensitive, 77)
    assert not refused(sensitive, public)
    assert refused(sensitive, shared)
    assert refused(shared, sensitive)
    assert refused(sensitive, concatenate([public, shared]))
    assert refused(sensitive, concatenate([shared, public, shared]))
    assert refused(concatenate([sensitive, pick(sensitive, 0, 1)]), concatenate([public, shared]))
    assert refused(concatenate([sensitive] * 3), concatenate([public, shared]))


def test_one_shared_step_is_refused_under_another_reward_and_precision():
    sensitive = toy.walks(200)
    step = pick(as_transitions(sensitive), 500)
    step = replace(step, rewards=step.rewards + 1, observations=step.observations.astype(np.float64))
    assert refused(sensitive, concatenate([toy.walks(200, 1), step]))


@pytest.mark.parametrize("data", [toy.walks(1, lengths=1), coarse(0, 2, length=1), coarse(0, 3, length=3)])
def test_the_same_data_is_refused_however_small_or_coarse(data):
    assert refused(data, data)


def test_coarse_data_cut_into_transitions_is_still_the_same_data():
    assert refused(coarse(0, 3), as_transitions(coarse(0, 3)))


def test_a_share_of_a_coarse_bandit_log_is_refused():
    sensitive, public = (coarse(seed, 50, 3, 4000, 1) for seed in (0, 1))
    assert refused(sensitive, concatenate([public, pick(sensitive, *range(200))]))


def test_a_step_that_everyone_takes_is_no_overlap():
    sets = toy.walks(50, 0, 100), toy.walks(50, 1, 100)
    for data in sets:
        data.observations[data.offsets[:-1]] = data.actions[data.offsets[:-1]] = 0
    assert not refused(*sets)


@pytest.mark.slow
def test_the_built_in_mazes_do_not_overlap():
    medium, *others = (collect(f"maze-{name}", 30) for name in ("medium", "open", "umaze", "large"))
    assert not any(refused(medium, other) for other in others)
    assert refused(medium, concatenate([others[0], pick(medium, 3)]))
