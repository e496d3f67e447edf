"""The language of rules: against SQLite and plain Python, and with text that is meant to do harm."""

import datetime
import itertools
import math
import operator
import sqlite3

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from privorl.data.episodes import Episodes
from privorl.data.layout import Column, Layout, numbers
from privorl.data.rows import Rows, episode_rows, named_rows
from privorl.data.times import TimeGrid, days
from privorl.errors import InputError
from privorl.rules import ExpressionError, Scope, checked_schema, evaluate, parse_rule, variable
from privorl.rules.conflicts import Domain, conflict

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=150)
WARDS = ("east", "west wing", "O'Hare")
SCOPE = Scope(
    {
        "a": variable("a", "integer"),
        "heart rate": variable("heart rate", "number"),
        "class": variable("class", "label", (False, True)),
        "ward": variable("ward", "label", WARDS),
        "day": variable("day", "date"),
    }
)
VALUES = {"a": (-1, 0, 2), "heart rate": (0.5, 3), "class": (0, 1), "ward": (0, 1, 2)}


def forms(*pairs):
    """Each pair is one construct in our language and in SQL, with {} for its parts."""
    return lambda *parts: st.tuples(st.sampled_from(pairs), *parts).map(
        lambda drawn: tuple(f"({drawn[0][k].format(*(part[k] for part in drawn[1:]))})" for k in (0, 1))
    )


def same(*texts):
    return [(text, text) for text in texts]


def terms(depth):
    leaves = st.sampled_from(
        [("`heart rate`", "rate"), ("previous(a)", "before"), *same("a", "class", "0", "2", "-1", "1.5")]
    )
    if not depth:
        return leaves
    two = forms(*same("{} + {}", "{} - {}", "{} * {}", "min({}, {})", "max({}, {})", "abs({})", "- {}"))
    choice = forms(("{1} if {0} else {2}", "case {0} when 1 then {1} when 0 then {2} end"))
    inner = terms(depth - 1)
    return leaves | two(inner, inner) | choice(conditions(depth - 1), inner, inner)


def conditions(depth):
    leaves = st.sampled_from(
        [
            *same("class", "(ward == 'east')", "(ward not in ('east', 'west wing'))", "(a in (0, 2))"),
            ('(ward != "O\'Hare")', "(ward != 'O''Hare')"),
        ]
    )
    compare = forms(
        *same(*(f"{{}} + 0 {op} {{}} + 0" for op in ("==", "!=", "<", "<=", ">", ">="))),
        ("{0} < {1} <= 2", "{0} < {1} and {1} <= 2"),
        ("missing({})", "{} is null"),
    )
    found = leaves | compare(terms(depth), terms(depth))
    if depth:
        found |= forms(*same("{} and {}", "{} or {}", "not {}"))(conditions(depth - 1), conditions(depth - 1))
    return found


def all_rows(blank):
    """Every combination of values, as rows and as a database."""
    options = [(*values, *[math.nan] * blank) for values in (*VALUES.values(), VALUES["a"])]
    table = pd.DataFrame(itertools.product(*options), columns=[*VALUES, "before"], dtype=float)
    before = Rows(len(table), {"a": table.before.to_numpy()})
    rows = Rows(len(table), {name: table[name].to_numpy() for name in VALUES}, {"ward": WARDS}, before)
    database = sqlite3.connect(":memory:")
    named = table.assign(ward=table.ward.map(dict(enumerate(WARDS))), rate=table["heart rate"])
    named.to_sql("t", database)
    return rows, lambda sql: np.array(database.execute(f"select {sql} from t").fetchall(), float)[:, 0]


ROWS, SELECT = all_rows(blank=True)


@pytest.mark.slow
@SEEDED
@given(conditions(2))
def test_conditions_agree_with_sql_on_values_and_blanks(drawn):
    ours, sql = drawn
    np.testing.assert_array_equal(evaluate(SCOPE.condition(ours), ROWS), SELECT(sql))


def value(text, **columns):
    tree = Scope(SCOPE.columns, {"x": text}).derived()["x"]
    arrays = {name.replace("_", " "): np.array([cell], float) for name, cell in columns.items()}
    return evaluate(tree, Rows(1, arrays))[0]


ARITHMETIC = {"{} / {}": operator.truediv, "{} // {}": operator.floordiv, "{} % {}": operator.mod}
ARITHMETIC |= {"{} ** {}": math.pow, "-{} ** 2 + {}": lambda x, y: -(x**2) + y}
ARITHMETIC |= {
    f"{f.__name__}({{}})": lambda x, _, f=f: f(x)
    for f in (math.log, math.exp, math.sqrt, math.floor, math.ceil, round)
}


@SEEDED
@given(st.sampled_from(list(ARITHMETIC)), st.integers(-40, 40), st.integers(-4, 4))
def test_arithmetic_agrees_with_python_and_is_missing_where_that_fails(form, quarters, y):
    try:
        expected = ARITHMETIC[form](quarters / 4, y)
    except (ValueError, ZeroDivisionError):
        expected = math.nan
    found = value(form.format("`heart rate`", "a"), heart_rate=quarters / 4, a=y)
    assert found == pytest.approx(expected, nan_ok=True)
    assert math.isnan(value(form.format("`heart rate`", "a"), a=y))


@SEEDED
@given(st.datetimes(datetime.datetime(1200, 1, 1), datetime.datetime(3000, 1, 1)))
def test_dates_agree_with_python(moment):
    moment = moment.replace(microsecond=0)
    parts = [value(f"{name}(day)", day=days(moment)) for name in ("year", "month", "day", "weekday", "hour")]
    assert parts == [moment.year, moment.month, moment.day, moment.isoweekday(), moment.hour]
    assert value(f"day == {moment} and day - 1 < '{moment.date()}'", day=days(moment)) == 1
    later = moment + datetime.timedelta(hours=4)
    assert value(f"({later} - day) * 24", day=days(moment)) == 4
    since = (moment - datetime.datetime(2024, 10, 12)) / datetime.timedelta(1)
    assert value("day - 2024-10-12", day=days(moment)) == pytest.approx(since)


def test_equality_allows_for_binary_fractions_and_no_more():
    assert value("`heart rate` + 0.2 == 0.3 and `heart rate` + 0.2 - 0.3 <= 0", heart_rate=0.1) == 1
    assert value("`heart rate` == 0.3", heart_rate=0.3000000001) == 0
    assert value("`heart rate` > 0", heart_rate=1e-300) == 1
    assert value("a == 1700000000000000", a=1700000000000001) == 0


@pytest.mark.parametrize(
    "text, message",
    [
        ("a = 1", "Write =="),
        ("a > 1 & class", "Write and"),
        ("a ^ 2 > 1", r"Write \*\*"),
        ("wart == 'east'", 'no column "wart". Did you mean "ward"'),
        ("heart_rate > 1", "Did you mean `heart rate`"),
        ("heart rate > 1", "backticks"),
        ("ward == east", "value goes in quotes"),
        ("ward == 'East'", 'not a value of column "ward". Did you mean "east"'),
        ("ward in [1]", '1 is not a value of column "ward". Its values are "east"'),
        ("ward < 'east'", "takes numbers"),
        ("ward and class", "neither true nor false"),
        ("a == 1 or 2", "neither true nor false"),
        ("a == 'one'", "mixes a number"),
        ("day > 2024", "mixes a date"),
        ("day > 2024-02-30", "not a date"),
        ("day + day > day", "cannot join"),
        ("year(a) > 1", "takes a date"),
        ("a + 1", "not true or false"),
        ("a == None", r"missing\(column\)"),
        ("a is None", r"missing\(column\)"),
        ("(a > 1", "brackets"),
        ("ward == 'east", "not closed"),
        ("a in 1", "one list"),
        ("sqr(a) > 1", "Did you mean sqrt"),
        ("abs(a, a) > 1", "takes one value"),
        ("round(a, a) > 1", "decimals"),
        ("previous(previous(a)) > 1", "one row"),
        (" ", "empty"),
    ],
)
def test_a_slip_is_named(text, message):
    with pytest.raises(ExpressionError, match=message):
        SCOPE.condition(text)


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').getcwd()",
        "a.__class__ == 1",
        "().__class__",
        "(lambda: 1)()",
        "[a for a in [1]]",
        "f'{a}' == 'x'",
        "(a := 1)",
        "a; a",
        "a > 1 # and more",
        "a > 1\0",
        "\ud800 > 1",
        "a > 1e999",
        "(" * 1900 + "a" + ")" * 1900,
        "-" * 3900 + "a > 1",
        "not " * 900 + "class",
        "a" + "+a" * 1900 + " > 1",
        "a" + "**a" * 1200 + " > 1",
        "a > 1" + " " * 5000,
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_code_and_oversized_text_are_refused(text):
    with pytest.raises(ExpressionError):
        SCOPE.condition(text)


def test_huge_powers_are_infinite_and_derived_columns_cannot_multiply():
    assert value("a < 9**9**9**9", a=1) == 1
    doubling = {f"d{i + 1}": f"d{i} + d{i}" for i in range(60)} | {"d0": "a"}
    with pytest.raises(ExpressionError, match="too large"):
        Scope(SCOPE.columns, doubling).derived()


WORDS = (
    "a ward day class 'east' 1 2024-01-01 ( ) [ ] , + - * ** < == in not and if else abs min previous true"
)


@pytest.mark.slow
@settings(SEEDED, max_examples=500)
@given(st.lists(st.sampled_from(WORDS.split()), max_size=7).map(" ".join) | st.text(max_size=12))
def test_any_text_is_a_condition_or_a_clear_error(text):
    try:
        tree = SCOPE.condition(text)
    except ExpressionError as error:
        assert str(error).isprintable()
    else:
        assert evaluate(tree, ROWS).shape == (ROWS.size,)


def test_a_filter_works_on_arrays_and_does_not_take_the_unknown():
    action = Column(name="gear", kind="category", values=(1, 2, "reverse"))
    layout = Layout(observations=numbers("obs", 2), actions=(action,))
    states, actions = np.array([[0.0, 1], [0, 3], [0, 2], [0, 9]]), np.array([[0.0], [2], [1], [1]])
    data = Episodes(layout, states, actions, np.arange(4.0), states, np.array([3, 1]), *np.ones((2, 2), bool))
    rule, rows = parse_rule("obs[1] > previous(obs[1])", layout), episode_rows(data)
    assert (rule.met(rows).tolist(), rule.holds(rows).tolist()) == ([0, 1, 0, 0], [1, 1, 0, 1])
    mixed = parse_rule("gear == 'reverse' or gear + reward == 4", layout)
    assert mixed.met(rows).tolist() == [0, 1, 1, 0] and mixed.holds(named_rows(layout, states)).all()
    with pytest.raises(InputError, match=r'--where "gear == 3": 3 is not a value'):
        parse_rule("gear == 3", layout, "--where")


@pytest.mark.slow
@pytest.mark.parametrize("blank", [False, True])
def test_rules_that_some_row_meets_are_never_called_impossible(blank):
    rows, _ = all_rows(blank)
    domains = {"a": Domain(-1, 2, whole=True, missing=blank), "heart rate": Domain(0.5, 3, missing=blank)}
    domains |= {"class": Domain(values=(0, 1), missing=blank), "ward": Domain(values=WARDS, missing=blank)}
    refused = []

    @SEEDED
    @given(st.lists(conditions(1), min_size=1, max_size=3))
    def check(drawn):
        trees = [SCOPE.condition(ours) for ours, _ in drawn]
        if found := conflict(trees, domains):
            refused.append(found)
            assert not np.all([evaluate(trees[i], rows) == 1 for i in found], 0).any()

    check()
    assert len(refused) > 10


COLUMNS = {
    "time": {"column": "year", "min": 1968, "max": 1988, "step": 1},
    "observations": {
        "age": {"type": "integer", "min": 14, "max": 47, "missing": True},
        "born": {"min": 1941, "max": 1954, "static": True},
        "x": {},
        "y": {},
        "share": {"min": 0, "max": 1},
        "ward": {"values": ["east", "west"]},
    },
    "actions": {"dose": {"values": [0, 10, 40]}},
    "derived": {"child": "age < 18"},
}


@pytest.mark.parametrize(
    "rules",
    [
        ["age > 200"],
        ["20 < age < 21"],
        ["year > 1988"],
        ["x < y", "y <= x"],
        ["x == y + 1", "x - y == 2"],
        ["child", "age >= 18"],
        ["0 < dose < 10"],
        ["ward == 'east'", "ward == 'west'"],
        ["missing(x)"],
        ["abs(x - y) < 0"],
        ["abs(year - born - age) > 40"],
        ["share * age > 50"],
        ["log(share) > 1"],
        ["x ** 2 < 0"],
        ["x * y > 1", "x * y * share < 0"],
        ["age % 2 == 0", "age % 4 == 1"],
        ["round(share, 1) > 1"],
        ["sqrt(age) > 7"],
        ["born > previous(born)"],
        ["year < previous(year)"],
    ],
)
def test_impossible_rules_are_refused_by_name(rules):
    with pytest.raises(InputError, match="no row with values can meet") as error:
        checked_schema(COLUMNS | {"rules": ["x != 7", *rules]})
    assert all(rule in str(error.value) for rule in rules) and "x != 7" not in str(error.value)


def test_narrow_rules_are_accepted():
    rules = ["x == y * share + 0.1", "0 < share < 1e-12", "abs(year - born - age) <= 0", "x * x == 2"]
    rules += ["x == 0.1 + 0.2 or dose == 40", "missing(age) or age == 47", "y > previous(y)"]
    assert checked_schema(COLUMNS | {"rules": rules}).rules == tuple(rules)


def test_rules_that_the_prover_cannot_decide_are_accepted(monkeypatch):
    # No whole numbers meet this (Fermat), which is beyond the solver.
    monkeypatch.setattr("privorl.rules.conflicts.SECONDS", 0.2)
    whole = {name: {"type": "integer", "min": 1} for name in "abc"}
    assert checked_schema({"actions": whole, "rules": ["a ** 3 + b ** 3 == c ** 3"]}).rules


@pytest.mark.parametrize(
    "keys, expected",
    [
        ({"min": 1, "max": 10, "step": 2}, [1, 3, 5, 7, 9]),
        ({"min": 0, "max": 0.7, "step": 0.1}, [i / 10 for i in range(8)]),
        ({"values": [5, 1, 2]}, [1, 2, 5]),
        ({"step": "4h"}, pd.date_range("2024-01-31 01:30", periods=50, freq="4h")),
        ({"step": "2 weeks"}, pd.date_range("2024-01-01", periods=9, freq="14D")),
        ({"step": "1mo"}, pd.date_range("2023-11-30", periods=40, freq="ME")),
        ({"step": "1y"}, pd.date_range("1950-04-01", periods=90, freq="12MS")),
    ],
)
def test_a_grid_holds_just_its_times(keys, expected):
    if isinstance(expected, pd.DatetimeIndex):
        keys = keys | {"min": expected[0].to_pydatetime(), "max": expected[-1].to_pydatetime()}
        expected = [days(moment) for moment in expected]
    grid, times = TimeGrid.model_validate(keys), np.array(expected, float)
    np.testing.assert_allclose(grid.advance(times, 0 * times), [*times[1:], np.inf], rtol=1e-14)
    between = 0.7 * times[:-1] + 0.3 * times[1:]
    np.testing.assert_allclose(grid.snap(np.array([-1e9, *between, 1e9])), [times[0], *times], rtol=1e-14)
    assert grid.allows(times).all() and not grid.allows(np.array([*between, times[-1] + 1])).any()
