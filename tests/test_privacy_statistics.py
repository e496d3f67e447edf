import math
from dataclasses import replace

import numpy as np
import pytest
import toy
from scipy import stats

from privorl.data.layout import Column
from privorl.errors import InputError
from privorl.method.planning import calibrated
from privorl.method.shortage import selection_warnings
from privorl.privacy import selection
from privorl.privacy.curator import Curator
from privorl.privacy.plan import Budget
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


def test_the_count_has_the_laplace_noise_of_its_epsilon():
    step = selection.fixed_steps(toy.LAYOUT, Budget(unit="person", epsilon=1, delta=1e-6))[0]
    noise = np.array([selection._noisy_count(500, step) - 500 for _ in range(1000)])
    # Six standard errors.
    assert abs(noise).mean() == pytest.approx(1 / math.sinh(step.epsilon), rel=0.2)


def test_one_vote_passes_the_threshold_with_the_stated_chance():
    chosen = selection._frequent(np.arange(200_000.0), deviation=7, risk=0.01)
    assert stats.binomtest(len(chosen), 200_000, 0.01).pvalue > 1e-7


def test_the_votes_of_all_columns_get_the_noise_and_the_risk_that_the_plan_lists(monkeypatch):
    data, asked, offered = toy.walks(50), [], []
    columns = [column.model_copy(update={"declared": not column.values}) for column in data.layout.columns]
    layout = data.layout.model_copy(update={"observations": (*columns[:3],), "actions": (*columns[3:5],)})
    monkeypatch.setattr(selection, "_frequent", lambda *given: asked.append(given) or [1])
    budget = Budget(unit="trajectory", epsilon=1, delta=1e-6)
    curator = Curator(replace(data, layout=layout), budget, Checkpoints(None, Cluster()))
    curator.select(lambda _, layout, budget: offered.append(layout) or calibrated(layout, budget, []))

    assert [len(votes) for votes, _, _ in asked] == [50, 50]
    noise, threshold = curator.plan.gaussian("categories").noise_multiplier, curator.plan.mechanisms[1]
    assert sum(deviation**-2 for _, deviation, _ in asked) == pytest.approx(noise**-2)
    assert (
        sum(risk for *_, risk in asked) == pytest.approx(threshold.delta)
        and threshold.epsilon >= threshold.delta
    )
    # The plan was frozen without them, and nothing is left of their mechanism.
    assert not any(column.values for column in offered[0].columns)
    with pytest.raises(ValueError, match="0 is left"):
        curator.sum("categories", Histograms(0, lambda *_: []), 0.1)


def chosen_rooms(values, codes, people=None):
    data = toy.walks(len(codes), lengths=1)
    data.observations[:, 2] = codes
    room = Column(name="room", kind="category", values=values, declared=False, missing=True)
    layout = toy.LAYOUT.model_copy(update={"observations": (*toy.LAYOUT.observations[:2], room)})
    data = replace(data, layout=layout, people=people)
    budget = Budget(unit=unit_of(data, "transition"), epsilon=10, delta=1e-8)
    curator = Curator(data, budget, Checkpoints(None, Cluster()))
    curator.select(lambda _, layout, budget: calibrated(layout, budget, []))
    return curator.layout.observations[2].values, selection_warnings(curator)


def test_a_category_that_one_person_repeats_is_never_chosen():
    codes, people = np.repeat([0, 1], [5000, 500]), np.append(np.zeros(5000, int), np.arange(1, 501))
    assert chosen_rooms(("secret", "common"), codes, people)[0] == ("common",)


def test_chosen_categories_show_neither_the_readers_order_nor_its_spelling():
    values, _ = chosen_rooms(("b", 7, "a", -0.0), np.repeat(range(4), [900, 500, 700, 600]))
    assert repr(values) == "(0, 7, 'a', 'b')"


def test_a_column_with_no_common_value_is_emptied_with_a_warning():
    for codes in (np.arange(300), np.full(300, np.nan)):
        values, warnings = chosen_rooms(tuple(range(300)), codes)
        assert not values and any('"room"' in warning for warning in warnings)


def test_people_whose_episodes_lie_apart_are_refused():
    with pytest.raises(InputError, match="Sort the episodes by person"):
        unit_of(replace(toy.walks(3), people=np.array([0, 1, 0])), "trajectory")
