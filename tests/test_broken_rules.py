"""Rules of the real data that synthetic rows break, and the lines to paste. All the data is seeded."""

import tomllib
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from toy_panel import SCHEMA, YEARS, judge, panel

import privorl

START = pd.Timestamp("2024-01-01")


def some(table, share=0.2):
    return np.random.default_rng(2).random(len(table)) < share


def pasted(schema, line):
    """As the owner would: in place of the line with the same key."""
    [(key, value)] = tomllib.loads(line).items()
    if key in schema["observations"]:
        return schema | {"observations": schema["observations"] | {key: value}}
    return schema | {key: value}


def counted(table, schema):
    """The share of rows that `inspect` finds against the schema."""
    return sum(check.rows for check in privorl.load(table, schema).checks) / len(table)


FAULTS = {
    "age == year - born": (
        lambda t: t.assign(age=t.age + 3 * some(t)),
        lambda t: t.age != t.year - t.born,
    ),
    "not (married == true and never == true)": (
        lambda t: t.assign(married=t.married | some(t)),
        lambda t: t.married & t.never,
    ),
    "experience >= previous(experience)": (
        lambda t: t.assign(experience=t.experience.mask(some(t), t.experience / 2)),
        lambda t: t.groupby("id").experience.diff() < 0,
    ),
    "never <= previous(never)": (
        lambda t: t.assign(never=t.never | (some(t, 0.5) & ~t.married)),
        lambda t: t.never.astype(int).groupby(t.id).diff() > 0,
    ),
}


@pytest.mark.parametrize("rule", FAULTS)
def test_a_broken_rule_is_counted_as_pandas_and_the_pasted_rule_count_it(rule):
    damage, breaks = FAULTS[rule]
    real, synthetic = panel(), damage(panel(seed=1))
    broken = judge(real, synthetic).broken_rules[0]
    assert broken.line == f'rules = ["{rule}"]' and broken.matters
    assert (broken.real, broken.synthetic) == pytest.approx((0, breaks(synthetic).mean()))
    assert [counted(t, pasted(SCHEMA, broken.line)) for t in (real, synthetic)] == pytest.approx(
        [0, broken.synthetic]
    )


def test_a_few_slips_in_the_real_data_do_not_hide_a_rule():
    real = panel().assign(age=lambda t: t.age + 20 * some(t, 0.004))
    result = judge(real, panel(seed=1).assign(age=lambda t: t.age + 3 * some(t)))
    [broken] = [broken for broken in result.broken_rules if broken.kind == "identity"]
    assert broken.real == pytest.approx((real.age != real.year - real.born).mean()) and broken.real > 0
    assert "In the real data, 0." in result.verdict()[0]


@pytest.mark.parametrize(
    ("times", "keys"),
    [
        (lambda year: year, f"values = {YEARS}"),
        (
            lambda year: year.map(lambda y: np.interp(y, [*YEARS, 99], [*range(0, 32, 4), 99])),
            "min = 0, max = 28, step = 4",
        ),
        (
            lambda year: (
                START
                + pd.to_timedelta(
                    year.map(lambda y: np.interp(y, [*YEARS, 99], [*range(8), 99]) * 7).round(), "D"
                )
            ),
            'min = 2024-01-01, max = 2024-02-19, step = "7d"',
        ),
    ],
)
def test_impossible_times_lead_the_verdict_with_a_grid_to_paste(times, keys):
    real, late = (
        panel(),
        panel(seed=1).assign(year=lambda t: t.year + 3 * (t.id % 2), age=lambda t: t.year - t.born),
    )
    real, late = (table.assign(year=times(table.year)) for table in (real, late))
    result = judge(real, late)
    rules = [broken for broken in result.broken_rules if broken.kind == "time"]
    assert {broken.line for broken in rules} == {f'time = {{ column = "year", {keys} }}'}
    assert sum(broken.synthetic for broken in rules) == pytest.approx(1 - late.year.isin(real.year).mean())
    after = (
        f'Impossible times: {(late.year > real.year.max()).mean():.0%} of synthetic rows have "year" after'
    )
    assert any(line.startswith(after) for line in result.verdict())
    schema = pasted(SCHEMA, rules[0].line)
    assert (
        counted(real, schema) == 0
        and counted(late, schema) >= sum(broken.synthetic for broken in rules) - 1e-9
    )


def test_times_on_no_grid_get_bounds_that_are_nobodys_own():
    real = panel().assign(year=lambda t: t.year + np.random.default_rng(0).uniform(0.1, 0.9, len(t)))
    rules = judge(real, real.assign(year=real.year + 5)).broken_rules
    assert [broken.line for broken in rules if broken.kind == "time"] == [
        'time = { column = "year", min = 70, max = 81 }'
    ]


def test_a_value_out_of_range_comes_with_its_columns_line():
    real, synthetic = panel(), panel(seed=1).assign(experience=lambda t: t.experience - 2)
    [broken] = [broken for broken in judge(real, synthetic).broken_rules if broken.kind == "range"]
    assert broken.synthetic == pytest.approx((synthetic.experience < 0).mean(), abs=0.002)
    assert privorl.load(synthetic, pasted(SCHEMA, broken.line)).to_dataframe().experience.min() == 0


CLINIC = {
    "person": "id",
    "reward": "cost",
    "observations": {
        "in": {"type": "date"},
        "left on": {"type": "date"},
        "stay": {"type": "integer"},
        "ward": {"type": "category"},
        "vent": {"type": "category"},
        "served": {},
        "eaten": {},
    },
    "actions": {"dose (mg)": {}},
}


def clinic(seed, broken=False):
    """Dates, names that need backticks and values with quotes."""
    rng, rows = np.random.default_rng(seed), 2000
    stay, ward = rng.integers(1, 30, rows), rng.choice(["St Mary's", "day", "icu"], rows)
    admitted = START + pd.to_timedelta(rng.integers(0, 60, rows), "D")
    price, eaten = rng.uniform(1, 9, (2, rows)).round(2)
    table = pd.DataFrame(
        {
            "id": np.arange(rows) // 4,
            "in": admitted,
            "left on": admitted + pd.to_timedelta(stay, "D"),
            "stay": stay,
            "ward": ward,
            "vent": np.where(ward == "St Mary's", "no", rng.choice(["no", "yes"], rows)),
            "dose (mg)": np.where(ward == "day", 0, rng.uniform(0, 9, rows).round(1)),
            "served": price,
            "eaten": (price * eaten / 9).round(2),
            "cost": (2.5 * price + 0.75 * stay).round(2),
        }
    )
    for name in ["stay", "vent", "dose (mg)", "eaten", "cost"] * broken:
        table[name] = table[name].mask(rng.random(rows) < 0.3, rng.permutation(table[name]))
    return table


def test_every_line_parses_and_is_broken_by_the_rows_that_the_report_counts():
    real, synthetic = clinic(0), clinic(1, broken=True)
    rules = judge(real, synthetic, CLINIC).broken_rules
    expected = [{"in", "left on", "stay"}, {"ward", "vent"}, {"ward", "dose (mg)"}, {"eaten", "served"}]
    assert all(columns in [set(broken.columns) for broken in rules] for columns in expected)
    assert any("cost" in broken.columns for broken in rules)
    for broken in rules:
        shares = [counted(table, pasted(CLINIC, broken.line)) for table in (real, synthetic)]
        assert shares == pytest.approx([broken.real, broken.synthetic], abs=0.001), broken.line


def test_a_value_that_real_rows_of_some_kind_always_lack_is_reported():
    schema = CLINIC | {"observations": CLINIC["observations"] | {"eaten": {"missing": True}}}
    real = clinic(0).assign(eaten=lambda t: t.eaten.mask(t.ward == "icu"))
    synthetic = clinic(1).assign(eaten=lambda t: t.eaten.mask((t.ward == "icu") & some(t, 0.5)))
    [broken] = judge(real, synthetic, schema).broken_rules
    assert broken.breach == '"ward" = icu with "eaten" not missing'
    expected = ((synthetic.ward == "icu") & synthetic.eaten.notna()).mean()
    assert [broken.synthetic, counted(synthetic, pasted(schema, broken.line))] == pytest.approx(
        [expected] * 2
    )


def test_float32_breaks_no_limit_that_the_same_numbers_keep():
    real, fresh = (
        privorl.load(clinic(seed).assign(served=lambda t: t.served.mask(t.ward == "day", 0.1)), CLINIC)
        for seed in (0, 1)
    )
    narrow = replace(fresh, observations=fresh.observations.astype(np.float32))
    assert not [broken for broken in judge(real, narrow).broken_rules if broken.kind == "combination"]
