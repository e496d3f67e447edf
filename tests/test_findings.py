"""Effects, subgroups and persistence, real against synthetic. All the data is seeded."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LinearRegression
from toy_panel import SCHEMA, judge, panel
from toy_world import walks

import privorl
from privorl.data.rows import with_own_times
from privorl.evaluation.comparisons import estimates
from privorl.evaluation.comparisons.measures import measure


def pick(result, kind, outcome, by=None, **facts):
    [found] = [
        c
        for c in result.comparisons
        if (c.kind, str(c.outcome), c.by and str(c.by)) == (kind, outcome, by)
        and all(getattr(c, key) == value for key, value in facts.items())
    ]
    return found


def transitions(data):
    known = ~data.at_ends(~data.has_final)
    ones = np.ones(data.steps, int)
    single = replace(data, lengths=ones, terminated=ones < 0, has_final=ones > 0, people=None)
    return single.select(np.flatnonzero(known))


def test_the_estimates_equal_those_of_scikit_learn_and_pandas():
    table = panel()
    result = judge(table, panel(50, 1))
    x = table.drop(columns=["id", "wage", "site"]).assign(south=table.site == "south").astype(float)
    later = table.groupby("id").skill.shift(-1)

    def slope(x, y, name="union"):
        return LinearRegression().fit(x[y.notna()], y.dropna()).coef_[x.columns.get_loc(name)]

    def within(values):
        return values - values.groupby(table.id).transform("mean")

    expected = [
        (pick(result, "effect", "wage", "union = 1", adjusted="state"), slope(x, table.wage)),
        (
            pick(result, "effect", "wage", "union = 1", adjusted="within"),
            slope(within(x), within(table.wage)),
        ),
        (pick(result, "next_effect", "skill", "union = 1", adjusted="state"), slope(x, later)),
        (pick(result, "gap", "wage", "site = south"), slope(x, table.wage, "south")),
        (pick(result, "mean", "wage", "site = south"), table.wage[table.site == "south"].mean()),
        (pick(result, "autocorrelation", "skill", lag=1), table.skill.corr(later)),
        (pick(result, "autocorrelation", "wage", lag=3), table.wage.corr(table.groupby("id").wage.shift(3))),
    ]
    assert [c.real.value for c, _ in expected] == pytest.approx([value for _, value in expected], abs=1e-3)


def test_the_error_of_a_mean_counts_people_and_not_rows():
    people = np.random.default_rng(0).normal(size=200)
    found = estimates.mean(np.repeat(people, 9), np.repeat(np.arange(200), 9))
    assert found.interval == pytest.approx(
        tuple(stats.ttest_1samp(people, 0).confidence_interval()), rel=0.02
    )


def test_intervals_cover_the_truth_where_a_persons_rows_are_alike():
    rng, units, covered = np.random.default_rng(0), np.repeat(np.arange(60), 5), []
    for _ in range(400):
        x, control, noise = rng.normal(size=(3, 60))[:, units] + 0.5 * rng.normal(size=(3, 300))
        slope = estimates.regress(x[:, None], control[:, None], (x + control + noise)[:, None], units)[0, 0]
        found = {1: slope, 0.5**0.5: estimates.correlation(x, x + noise, units), 0: estimates.mean(x, units)}
        covered.append([e.interval[0] <= truth <= e.interval[1] for truth, e in found.items()])
    assert np.mean(covered, 0) == pytest.approx([0.95] * 3, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"effect": 0.2}, 'Wrong effect: the effect of "union" = 1 (against 0) on "wage" is about halved'),
        ({"effect": -0.4}, 'Wrong effect: the effect of "union" = 1 (against 0) on "wage" is reversed'),
        (
            {"training": 0},
            'Wrong dynamics: the effect of "union" = 1 (against 0) on the next "skill" is lost',
        ),
        ({"gap": 0}, 'Wrong subgroup: the gap in "wage" for "site" = south (against north) is lost'),
        ({"carry": 0}, 'Wrong persistence: the correlation of "skill" with the step before'),
    ],
)
def test_the_verdict_leads_with_the_fault_that_was_planted(fault, words):
    assert judge(panel(1500), panel(1500, 1, **fault)).verdict()[0].startswith(words)


@pytest.mark.parametrize("people", [(30, 30), (600, 600), (1500, 40), (40, 1500)])
def test_an_independent_sample_raises_no_alarm(people):
    result = judge(panel(people[0]), panel(people[1], 1))
    assert not result.findings and not result.broken_rules and result.verdict()[0].startswith("None of")


@pytest.mark.slow
def test_halves_of_a_real_panel_raise_no_alarm(samples):
    table = pd.read_csv(samples / "nlswork/nlswork.csv")
    odd = table.idcode % 2 == 1
    assert not judge(table[odd], table[~odd], samples / "nlswork/schema.toml").findings


def test_a_treatment_that_never_changes_is_adjusted_for_the_first_state_too():
    def trial(seed, effect):
        table = panel(800, seed, effect=0, training=0).assign(union=lambda t: t.id % 2)
        moved = effect * table.union * table.groupby("id").cumcount().clip(upper=1)
        return table.assign(skill=table.skill + moved, wage=table.wage + 0.2 * moved)

    result = judge(trial(0, 2), trial(1, 0))
    assert pick(result, "effect", "wage", "union = 1", adjusted="baseline").differs
    assert not pick(result, "effect", "wage", "union = 1", adjusted="state").differs


@pytest.mark.parametrize("whole_episodes", [True, False])
def test_arrays_are_judged_at_either_level(whole_episodes):
    fresh = walks(300, 1) if whole_episodes else transitions(walks(300, 1))
    assert not judge(walks(300), fresh, whole_episodes=whole_episodes).findings
    deaf = replace(fresh, actions=np.random.default_rng(0).permutation(fresh.actions))
    result = judge(walks(300), deaf, whole_episodes=whole_episodes)
    assert 'the effect of one more of "move" on the next "x" is lost' in " ".join(result.verdict())
    assert [(set(rule.columns), rule.line) for rule in result.broken_rules] == [({"x", "move"}, None)]


def test_an_exact_rule_that_is_narrowly_missed_does_not_lead():
    fresh = walks(300, 1)
    blurred = fresh.actions + np.random.default_rng(0).normal(0, 0.01, fresh.actions.shape)
    first, *_, last = judge(walks(300), replace(fresh, actions=blurred, rewards=fresh.rewards - 1)).findings
    assert "reward" in first.columns and last.text.startswith("Broken identity: 9")
    # The median of a normal error's size is 0.67 deviations.
    assert "typically by 0.006" in last.text


def test_a_minor_finding_does_not_lead_even_where_it_is_the_only_one():
    fresh = walks(300, 1)
    result = judge(walks(300), replace(fresh, actions=fresh.actions + 0.0001 * fresh.observations[:, :1]))
    assert [finding.text[:15] for finding in result.findings] == ["Broken identity"]
    assert result.verdict() == ["No agent was trained. None.", 'One minor finding concerns "x" and "move".']


def test_single_transitions_are_not_blamed_for_not_knowing_their_time():
    fresh = transitions(privorl.load(panel(seed=1), SCHEMA))
    assert not judge(panel(), fresh, whole_episodes=False).findings


def test_single_transitions_with_their_own_times_are_judged_on_those():
    def verdict(table):
        real, fresh = (with_own_times(privorl.load(each, SCHEMA)) for each in (panel(), table))
        return judge(real, transitions(fresh), whole_episodes=False, own_times=True).verdict()

    late = panel(seed=1).assign(year=lambda table: table.year + 5)
    assert any(line.startswith("Impossible times") for line in verdict(late))
    assert not any(line.startswith("Impossible") for line in verdict(panel(seed=1)))


def test_tiny_data_is_not_called_faultless():
    assert judge(panel(3), panel(3, 1)).verdict()[0].startswith("There are too few people")


@pytest.mark.slow
def test_the_classifier_names_the_column_that_gives_the_data_away():
    real, fresh = (privorl.load(table, SCHEMA) for table in (panel(), panel(seed=1)))
    rounded = privorl.load(panel(seed=1).assign(skill=lambda table: table.skill.round()), SCHEMA)
    leads = [
        {m.name: m for m in measure(real, data, whole_episodes=True)}["classifier_auc"].lead
        for data in (fresh, rounded)
    ]
    assert leads[0] == () and leads[1][0][0] == "skill" and all(share < 0.2 for _, share in leads[1][1:])
