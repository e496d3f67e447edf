"""Totals, timing, retention, habits, memory and curves, real against synthetic. All the data is seeded."""

import base64
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LinearRegression
from toy_panel import judge

import privorl
from privorl.evaluation.comparisons import estimates, timelines
from privorl.evaluation.report.page import render

SHOP = {"person": "id", "time": "day", "time_type": "number", "reward": "paid", "actions": {"items": {}}}
GAME = {
    "person": "id",
    "reward": "won",
    "observations": {"team": {"values": ["a", "b"], "static": True}},
    "actions": {"arm": {"values": [0, 1]}},
}
TRIALS = 40


def shop(people=3000, seed=0, price=1.0, richest=np.inf, pace=1.0, leaving=0.3, loyal=True):
    """Orders over 400 days. People differ in wealth, which lasts if they are `loyal`."""
    rng = np.random.default_rng(seed)
    who = np.repeat(np.arange(people), rng.geometric(leaving, people))
    gaps = pd.Series(np.ceil(pace * rng.exponential(40, len(who))))
    day = gaps.groupby(who).cumsum().to_numpy() + rng.integers(0, 200, people)[who]
    wealth = rng.lognormal(0, 1, (people, 2)).clip(max=richest)
    wealth /= wealth.mean()
    paid = (
        price * 20 * wealth[who, 0 if loyal else day.astype(int) // 200 % 2] * rng.uniform(0.5, 1.5, len(who))
    )
    table = pd.DataFrame({"id": who, "day": day, "items": rng.integers(1, 4, len(who)), "paid": paid})
    return table[table.day <= 400]


def game(people=1000, seed=0, variety=1.0, memory=0.8, drift=1.0):
    """People differ in how they stick to an arm, remember two wins, and drift apart by team."""
    rng = np.random.default_rng(seed)
    team, sticky = rng.choice([-1, 1], people), 0.3 + variety * rng.normal(size=people)
    arm, won = rng.choice([-1, 1], (TRIALS, people)), rng.integers(2, size=(TRIALS, people))
    for t in range(2, TRIALS):
        odds = (sticky + won[t - 1]) * arm[t - 1] + memory * (won[t - 2] - 0.5) * arm[t - 2]
        odds += drift * team * (t / TRIALS - 0.5)
        arm[t] = np.where(rng.random(people) < expit(odds), 1, -1)
    who = np.repeat(np.arange(people), TRIALS)
    teams = np.where(team[who] > 0, "a", "b")
    return pd.DataFrame({"id": who, "team": teams, "arm": (arm.T.ravel() + 1) // 2, "won": won.T.ravel()})


def answers(result):
    return {c.question: c.real.value for c in result.comparisons if c.question}


def test_the_statistics_of_a_log_of_events_equal_those_of_pandas():
    table = shop()
    people = table.groupby("id")
    spent, gaps, spans = people.paid.sum(), people.day.diff().dropna(), people.day.max() - people.day.min()
    middle = (table.day.min() + table.day.max() + 1) // 2
    early = table.paid.where(table.day < middle, 0).groupby(table.id).sum()
    span = spans[people.size() > 1].quantile(0.5, "lower")
    regulars = people.paid.mean()[people.size() >= 5]
    expected = {
        "the mean of a person's number of rows": people.size().mean(),
        'the mean of a person\'s sum of "paid"': spent.mean(),
        'the 99th percentile of a person\'s sum of "paid"': spent.quantile(0.99, "higher"),
        'the median of the units of "day" between rows': gaps.median(),
        "the share of people with 3 rows or more": (people.size() >= 3).mean(),
        f'the share of people who go on for {span:g} units of "day" or more': (spans >= span).mean(),
        'the spread between people in their mean "paid"': regulars.std(ddof=0),
        f'the correlation of a person\'s sum of "paid" before and after "day" {middle:g}': early.corr(
            spent - early
        ),
    }
    found = answers(judge(table, shop(50, 1), SHOP))
    assert {question: found[question] for question in expected} == pytest.approx(expected, rel=1e-4)


def test_the_statistics_of_choices_equal_those_of_pandas_and_scikit_learn():
    table = game(300)
    people, step = table.groupby("id"), table.groupby("id").cumcount()
    repeats = (people.arm.diff().dropna() == 0).groupby(table.id).mean()
    signs, wins = (np.column_stack([people[name].shift(lag) for lag in (1, 2)]) for name in ("arm", "won"))
    design = np.hstack([(2 * signs - 1) * wins, signs, wins])
    pulls = LinearRegression().fit(design[step >= 2], table.arm[step >= 2]).coef_
    late = table.arm[(step >= 36) & (table.team == "a")]
    expected = {
        'the spread between people in their rate of repeating "arm"': repeats.std(ddof=0),
        'the pull of "won" 1 step back on "arm" = 1': pulls[0],
        'the pull of "won" 2 steps back on "arm" = 1': pulls[1],
        'the share with "arm" = 1 at "step" 36 to 39 where "team" = a': late.mean(),
    }
    found = answers(judge(table, game(50, 1), GAME))
    assert {question: found[question] for question in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"price": 0.7}, 'Wrong totals: the mean of a person\'s sum of "paid"'),
        ({"richest": 2.5}, 'Wrong totals:.* 99th percentile of a person\'s sum of "paid"'),
        ({"pace": 0.5}, 'Wrong timing:.* median of the units of "day" between rows'),
        ({"leaving": 0.45}, "Wrong retention: the share of people"),
    ],
)
def test_the_verdict_names_a_fault_in_a_log_of_events_though_the_sizes_differ(fault, words):
    verdict = judge(shop(20_000), shop(8000, 1, **fault), SHOP).verdict()
    assert any(re.match(words, line) for line in verdict), verdict


def test_the_verdict_names_wealth_that_does_not_last_though_a_few_people_dwarf_the_rest():
    tables = shop(8000, leaving=0.1), shop(2000, 1, leaving=0.1, loyal=False)
    result = judge(*(table.assign(paid=table.paid**1.5) for table in tables), SHOP)
    assert 'correlation of a person\'s sum of "paid" before and after' in " ".join(result.verdict())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"variety": 0}, 'Wrong habits:.* spread between people in their rate of repeating "arm"'),
        ({"memory": 0}, 'Wrong memory: the pull of "won" 2 steps back'),
        ({"drift": -1}, 'Wrong course over time: the share with "arm" = 1 at "step" .* where "team"'),
    ],
)
def test_the_verdict_names_a_fault_in_choices(fault, words):
    verdict = judge(game(), game(seed=1, **fault), GAME).verdict()
    assert any(re.match(words, line) for line in verdict), verdict


@pytest.mark.slow
@pytest.mark.parametrize("people", [(40, 40), (2000, 2000), (2000, 60), (60, 2000)])
@pytest.mark.parametrize(("make", "schema"), [(shop, SHOP), (game, GAME)])
def test_an_independent_sample_raises_no_alarm(make, schema, people):
    assert not judge(make(people[0]), make(people[1], 1), schema).findings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file", "person"),
    [("choices", "choices.csv", "participant"), ("cdnow", "purchases.csv.gz", "users_id")],
)
def test_halves_of_real_logs_raise_no_alarm(samples, name, file, person):
    table = pd.read_csv(samples / name / file)
    odd = table[person] % 2 == 1
    assert not judge(table[odd], table[~odd], samples / name / "schema.toml").findings


def test_large_data_is_sampled_by_whole_people(monkeypatch):
    monkeypatch.setattr(timelines, "MAX_ROWS", 1000)
    result = judge(game(), game(50, 1), GAME)
    [rows] = [c.real for c in result.comparisons if c.question == "the mean of a person's number of rows"]
    assert (rows.value, rows.rows) == (TRIALS, timelines.MIN_EPISODES)


def test_intervals_of_a_quantile_and_a_deviation_cover_the_truth():
    rng, units, covered = np.random.default_rng(0), np.repeat(np.arange(200), 3), []
    for _ in range(400):
        values = 0.8 * rng.normal(size=200)[units] + 0.6 * rng.normal(size=600)
        found = {1.2816: estimates.quantile(values, units, 0.9), 1: estimates.deviation(values, units)}
        covered.append([e.interval[0] <= truth <= e.interval[1] for truth, e in found.items()])
    assert np.mean(covered, 0) == pytest.approx([0.95] * 2, abs=0.035)


def test_a_median_that_falls_on_either_side_of_a_tie_is_no_finding():
    def log(short):
        gaps = np.where(np.arange(4000) < short, 1, 30)
        days = np.column_stack([0 * gaps, gaps]).ravel()
        return pd.DataFrame({"id": np.arange(8000) // 2, "day": days, "items": 1, "paid": 1})

    result = judge(log(2010), log(1990), SHOP)
    [median] = [c for c in result.comparisons if c.kind == "time_gap" and "median" in c.question]
    assert (median.real.value, median.synthetic.value, median.differs) == (1, 30, False)


@pytest.mark.slow
def test_the_page_plots_a_long_tail_on_logarithmic_axes(monkeypatch):
    monkeypatch.setattr("privorl.evaluation.report.plots.columns.TSNE_POINTS", 0)
    pair = [privorl.load(shop(2000, seed), SHOP) for seed in (0, 1)]
    page = render(judge(*pair), "run", *pair, None)
    assert "The 99th percentile of a person" in page and "Time between rows" in page
    totals = re.search('base64,([^"]+)" alt="Totals for a person', page)[1]
    texts = set(ElementTree.fromstring(base64.b64decode(totals)).itertext())
    assert {'sum of "paid"', "0.1%", "1%", "10%", "1,000"} <= texts
