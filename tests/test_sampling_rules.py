import numpy as np
import pytest
import torch
import toy
from pydantic import ValidationError
from toy_cohort import SCALES, drawn, model

import privorl
from privorl.config import Config
from privorl.data.times import TimeGrid
from privorl.errors import InputError
from privorl.model.discriminator import Discriminator
from privorl.model.encoding import Scale
from privorl.model.generator import Featurizer, Generator
from privorl.model.random import Seeded
from privorl.release.model import ModelCard
from privorl.rules import breaches, parse_rule
from privorl.rules.mend.draft import Draft, RowFormat
from privorl.rules.mend.exchange import exchange
from privorl.sampling.output import sample
from privorl.sampling.pilot import draw_pilot


def change(frame, name):
    return frame.groupby("id")[name].diff().dropna()


def near(left, right):
    return ~(abs(left - right) > 1e-9)


# Each rule, and the same in pandas.
TOGETHER = {
    "not (married and never)": lambda t: ~(t.married & t.never),
    "-1 <= year - born - age <= 2": lambda t: (t.year - t.born - t.age).between(-1 - 1e-9, 2 + 1e-9),
    "`total` == 1.0*`a` + 1.0*`b`": lambda t: near(t.total, t.a + t.b),
    "a >= previous(a)": lambda t: change(t, "a") >= 0,
    "arm == 'drug' or dose == 0": lambda t: (t.arm == "drug") | (t.dose == 0),
}
RULES = TOGETHER | {
    "age == previous(age) + 1": lambda t: change(t, "age") == 1,
    "abs(total - 0.5*a - 2*dose - 3) <= 0.1": lambda t: (
        abs(t.total - 0.5 * t.a - 2 * t.dose - 3) <= 0.1 + 1e-9
    ),
    "total == a / (1 + dose) ** 2": lambda t: near(t.total, t.a / (1 + t.dose) ** 2),
    "a + dose == 105": lambda t: near(t.a + t.dose, 105),
    "a > previous(a) and b > 1000": lambda t: (change(t, "a") > 0).all() & ~(t.b <= 1000),
    "age % 5 == 0 and born in [3, 39]": lambda t: (t.age % 5 == 0) & t.born.isin([3, 39]),
    "missing(b) == married": lambda t: t.b.isna() == t.married,
    "year == previous(year) + 7": lambda t: near(change(t, "year"), 7),
    "year < 76": lambda t: t.year < 76,
    "not (died and site == 'north')": lambda t: ~((t.died == 1) & (t.site == "north")),
    "died == (total < -5)": lambda t: (t.died == 1) == (t.total < -5),
    "age >= previous(age) + 30": lambda t: change(t, "age") >= 30,
}


def wary(generator):
    discriminator = Discriminator(generator.featurizer)
    discriminator.logits = lambda states: states[:, 5].float()
    discriminator.floor.fill_(25)
    discriminator.edges.fill_(25)
    discriminator.ratios[0] = 0
    return discriminator


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_a_declared_rule_holds_in_every_row_of_an_untrained_model(rule):
    assert not np.all(RULES[rule](drawn(model())))
    table = drawn(model(schema={"rules": [rule]}))
    assert table.id.nunique() == 200 and len(table) > 300 and np.all(RULES[rule](table))
    assert table.a.between(0, 100).all() and table.dose.between(0, 10).all() and (table.age <= 120).all()
    assert (change(table, "year") > 0).all() and not change(table, "born").any()


@pytest.mark.slow
@pytest.mark.parametrize("judged", [False, True])
@pytest.mark.parametrize(("level", "horizon"), [("transition", 1), ("trajectory", 1), ("trajectory", 3)])
def test_rules_and_a_grid_hold_together(level, horizon, judged):
    schema = {"rules": list(TOGETHER), "time": {"column": "year", "min": 70, "max": 85, "step": 0.5}}
    generator = model(level, schema, {"horizon": horizon, "effort": 2})
    generator = draw_pilot(generator, 30, Seeded(1)).model
    draw = sample(generator, wary(generator) if judged else None, 150, Seeded(0)).episodes
    table = privorl.load(draw).to_dataframe()
    assert len(draw) == 150 and all(np.all(check(table)) for check in TOGETHER.values())
    assert table.year.isin(np.arange(70, 85.1, 0.5)).all() and (change(table, "year") > 0).all()
    inside = ~draw.at_ends(True)[:-1]
    np.testing.assert_array_equal(draw.next_observations[:-1][inside], draw.observations[1:][inside])
    going = ~draw.at_ends(draw.terminated)
    assert (draw.next_observations[going, 5] >= draw.observations[going, 5]).all()


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 300])
@pytest.mark.parametrize(
    ("level", "rules"),
    [
        ("trajectory", ["a > 200"]),
        ("transition", ["dose > 20"]),
        ("trajectory", ["a < previous(a) - 200"]),
        ("trajectory", ["dose < previous(dose) - 20"]),
        ("trajectory", ["dose > 6", "dose < 5"]),
    ],
)
def test_a_rule_that_cannot_be_met_is_named(level, rules, count):
    generator = model(level, {"rules": ["not (married and never)", *rules]}, lengths=((0, 0.02), (0, 0.98)))
    with pytest.raises(InputError, match=f'The rule "{rules[0][:4]}.*cannot be met'):
        drawn(generator, count)
    assert len(draw_pilot(generator, count, Seeded(0)).episodes) == count


def test_found_rules_hold_and_give_way_to_declared_ones():
    table = drawn(model(rules=tuple(TOGETHER)))
    assert all(np.mean(check(table)) > 0.99 for check in TOGETHER.values())
    found = {
        "rules": ("dose >= 8", "a > 200", "total == a + b"),
        "times": TimeGrid(values=(60, 71, 72.5, 74)),
    }
    declared = {"rules": ["dose <= 3"], "time": {"column": "year", "min": 70, "step": 1}}
    table = drawn(model(schema=declared, **found))
    assert (
        table.id.nunique() == 200 and (table.dose <= 3).all() and near(table.total, table.a + table.b).all()
    )
    assert set(table.year) == {71, 74}


@pytest.mark.parametrize("level", ["transition", "trajectory"])
def test_a_forbidden_pair_leaves_the_share_of_each_category(level):
    def shares(rules):
        generator = model(level, rules=rules)
        # A third are married and a third never were, and nothing ties the two.
        for part, first in (generator.start, 2), (generator.step, 5):
            assert part.sizes[1 + (part is generator.step) :][:2] == [2, 2]
            part.offsets[:, [first, first + 2]] = np.log(2)
        table = drawn(generator, 3000)
        return table.married.mean(), table.never.mean(), (table.married & table.never).mean()

    assert shares(()) == pytest.approx((1 / 3, 1 / 3, 1 / 9), abs=0.025)
    # Rejection would leave a quarter of each.
    assert shares(("not (married and never)",)) == pytest.approx((1 / 3, 1 / 3, 0), abs=0.025)


def test_an_exchange_keeps_each_change_of_category_and_breaks_no_rule():
    layout = model().featurizer.encoding.layout
    form, rng = RowFormat(layout), np.random.default_rng(0)
    rules = [parse_rule(text, layout) for text in ("not (married and never)", "married or site == 'north'")]
    rows, before = (rng.random((2, 2000, form.width)) < 0.35).astype(float)
    rows[::50, 3], free = np.nan, np.tile(~form.static, (2000, 1))
    draft, broken = Draft(rows.copy(), before, free * 1.0, free), breaches(rules, form.named(rows)).T
    earlier = broken.copy()
    changed = exchange(draft, rules, broken, free, form, rng.random)
    np.testing.assert_array_equal(broken, breaches(rules, form.named(draft.rows)).T)
    assert not (broken & ~earlier).any() and broken[:, 0].sum() < earlier[:, 0].sum() / 10
    np.testing.assert_array_equal(draft.rows[~changed], rows[~changed])
    np.testing.assert_array_equal(draft.rows[:, form.static], rows[:, form.static])
    np.testing.assert_array_equal(*(np.sort(x + 2 * before, 0) for x in (draft.rows, rows)))


def test_a_found_rule_reaches_just_past_the_common_values_of_a_column(monkeypatch):
    ages = Scale(low=45, high=60, mean=52, deviation=5, atoms=tuple(range(45, 61)), continuous=False)
    monkeypatch.setitem(SCALES, "age", ages)
    table = drawn(model(rules=("age == year - born",), times=TimeGrid(min=70, max=80, step=1)))
    reachable = (table.year - table.born).between(40, 65)
    assert (table.age == table.year - table.born)[reachable].all() and table.age.between(40, 65).all()
    assert reachable.mean() > 0.9 and not table.age.between(45, 60).all()


@pytest.mark.parametrize("rule", ["a >", "nobody > 1", "__import__('os')", "arm == 'east'"])
def test_a_malformed_rule_is_refused(rule):
    with pytest.raises(ValidationError):
        ModelCard(encoding=model(rules=(rule,)).featurizer.encoding, config=Config(), warnings=())


def test_rules_hold_in_arrays():
    generator = toy.network(Generator, "trajectory")
    encoding = toy.ENCODING.model_copy(update={"rules": ("x >= previous(x)", "abs(reward - push) <= 0.01")})
    data = draw_pilot(Generator(Featurizer(encoding, generator.featurizer.config)), 100, Seeded(0)).episodes
    assert (data.next_observations[:, 0] >= data.observations[:, 0]).all()
    assert abs(data.rewards - data.actions[:, 0]).max() < 0.01001


def test_redrawing_keeps_the_conditional_distribution():
    free, kept = (drawn(model("transition", {"rules": rules}), 4000) for rules in ([], ["dose <= 6.5"]))
    assert (free.dose > 6.5).mean() > 0.15 and (kept.dose == 6.5).mean() < 0.01
    assert kept.dose.mean() == pytest.approx(free.dose[free.dose <= 6.5].mean(), abs=0.12)


@pytest.mark.parametrize("horizon", [1, 2])
@pytest.mark.parametrize("ending", [(0, 1), (1, 0)])
def test_lengths_match_their_histogram_although_the_last_time_ends_some(ending, horizon):
    shares = np.array([0.3, 0.3, 0.2, 0.2])
    lengths = tuple(map(tuple, np.outer(shares, ending)))
    generator = model(config={"horizon": horizon}, lengths=lengths, times=TimeGrid(max=82))
    generator = draw_pilot(generator, 2000, Seeded(1)).model
    data = sample(generator, None, 2500, Seeded(0)).episodes
    assert privorl.load(data).to_dataframe().year.max() <= 82 and (data.terminated == bool(ending[0])).all()
    np.testing.assert_allclose(np.bincount(data.lengths)[1:] / len(data), shares, atol=0.035)


def test_a_balanced_panel_stays_balanced():
    table = drawn(model(lengths=((0, 0),) * 3 + ((0, 1),), times=TimeGrid(values=(70, 72, 73, 80))))
    assert table.year.tolist() == [70, 72, 73, 80] * 200


def test_the_model_goes_on_from_the_repaired_values(monkeypatch):
    generator, seen = model(schema={"rules": ["a == 7", "dose == 3"]}), []
    original = generator.draw_steps
    monkeypatch.setattr(generator, "draw_steps", lambda *given: seen.append(given) or original(*given))
    drawn(generator)
    states, doses = torch.cat([s[0] for s in seen]), torch.cat([s[1].action[s[1].time > 0] for s in seen])
    assert (states[:, 5] == 7).all() and (doses[:, 1] == 3).all()
