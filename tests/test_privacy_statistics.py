import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import toy

from privorl.data.layout import Column
from privorl.errors import InputError
from privorl.estimation.budget import selection_warnings
from privorl.models.discriminator import Discriminator
from privorl.privacy import selection
from privorl.privacy.curator import Curator
from privorl.privacy.plan import Budget, Plan
from privorl.privacy.sums import Histogram, Histograms
from privorl.privacy.units import Units, unit_of
from privorl.runtime.checkpoints import Checkpoints
from privorl.runtime.cluster import Cluster


def test_a_million_steps_weigh_one():
    query = Histograms(1, lambda chunk, _: [Histogram(3, chunk.observations[:, 2].astype(np.int64), cap=50)])
    pair = toy.neighbours("person", toy.walks(100, 1, 10_000))
    without, with_it = (query.exact(Units(data, "person"))[0] for data in pair)
    assert abs(with_it - without).sum() == pytest.approx(1)


def test_a_query_with_more_histograms_than_its_sensitivity_counts_is_refused():
    query = Histograms(1, lambda chunk, _: [Histogram(1, np.zeros(chunk.steps, np.int64))] * 2)
    with pytest.raises(ValueError, match="longer"):
        query.exact(Units(toy.walks(3), "trajectory"))


def test_no_row_changes_another_rows_discriminator_bin():
    # Discrete states tie with the edges, and a product rounds a row by its place in the batch.
    discriminator = toy.network(Discriminator, "transition")
    kinds = torch.from_numpy(toy.walks(12, lengths=1).observations)
    states = kinds[np.random.default_rng(0).integers(12, size=20_003)]
    discriminator.set_edges(states)
    for removed in range(1, 9):
        assert torch.equal(discriminator.bins(states[removed:]), discriminator.bins(states)[removed:])


def test_the_count_has_the_laplace_noise_of_its_epsilon():
    (step,) = selection.fixed_steps(toy.LAYOUT, Budget(unit="person", epsilon=1, delta=1e-6))
    noise = np.array([selection._noisy_count(500, step) - 500 for _ in range(1000)])
    # Six standard errors.
    assert abs(noise).mean() == pytest.approx(1 / math.sinh(step.epsilon), rel=0.2)


def chosen_rooms(values, codes, people=None, monkeypatch=None):
    data = toy.walks(len(codes), lengths=1)
    data.observations[:, 2] = codes
    room = Column(name="room", kind="category", values=values, declared=False, missing=True)
    layout = toy.LAYOUT.model_copy(update={"observations": (*toy.LAYOUT.observations[:2], room)})
    data = replace(data, layout=layout, people=people)
    budget = Budget(unit=unit_of(data, "transition"), epsilon=100, delta=1e-8)
    plan = Plan(unit=budget.unit, epsilon=100, delta=1e-8, mechanisms=())
    monkeypatch.setattr(selection, "calibrate", lambda *_: plan)
    curator = Curator(data, budget, Checkpoints(None, Cluster()))
    curator.select(lambda *_: [])
    return curator.layout.observations[2].values, selection_warnings(curator)


def test_a_category_that_one_person_repeats_is_never_chosen(monkeypatch):
    codes, people = np.repeat([0, 1], [5000, 500]), np.append(np.zeros(5000, int), np.arange(1, 501))
    assert chosen_rooms(("secret", "common"), codes, people, monkeypatch)[0] == ("common",)


def test_chosen_categories_show_neither_the_readers_order_nor_its_spelling(monkeypatch):
    values, _ = chosen_rooms(
        ("b", 7, "a", -0.0), np.repeat(range(4), [900, 500, 700, 600]), None, monkeypatch
    )
    assert repr(values) == "(0, 7, 'a', 'b')"


def test_a_column_with_no_common_value_is_emptied_with_a_warning(monkeypatch):
    for codes in (np.arange(300), np.full(300, np.nan)):
        values, warnings = chosen_rooms(tuple(range(300)), codes, None, monkeypatch)
        assert not values and any('"room"' in warning for warning in warnings)


def test_people_whose_episodes_lie_apart_are_refused():
    with pytest.raises(InputError, match="Sort the episodes by person"):
        unit_of(replace(toy.walks(3), people=np.array([0, 1, 0])), "trajectory")
