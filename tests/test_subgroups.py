import numpy as np
import pandas as pd
import pytest
from release_parts import edit_label, rehash
from scipy.stats import ks_2samp
from test_sampling_rules import TOGETHER, wary
from toy_cohort import drawn, model, release, table

import privorl
from privorl.errors import InputError
from privorl.release.card import render_card
from privorl.rules import parse_rule
from privorl.run.folder import Run

# Each rule, and the same in pandas.
WHERE = {
    "age >= 60 and site == 'north'": lambda t: (t.age >= 60) & (t.site == "north"),
    "arm == 'drug' and dose > 6": lambda t: (t.arm == "drug") & (t.dose > 6),
    "b > 2 or total > 60": lambda t: (t.b > 2) | (t.total > 60),
    "missing(b) and year < 74": lambda t: t.b.isna() & (t.year < 74),
    "died": lambda t: t.died == 1,
}


def subgroup(generator, text, count=200, discriminator=None):
    return drawn(
        generator, count, discriminator, where=parse_rule(text, generator.featurizer.encoding.layout)
    )


def firsts(frame):
    return frame.drop_duplicates("id")


@pytest.mark.parametrize("level", ["transition", "trajectory"])
@pytest.mark.parametrize("rule", WHERE)
def test_every_first_step_meets_the_rule(rule, level):
    first = firsts(subgroup(model(level), rule, 60))
    assert len(first) == 60 and WHERE[rule](first).all()


@pytest.mark.parametrize("rule", ["age >= 55", "dose > 6"])
def test_a_subgroup_is_distributed_as_the_filtered_population(rule):
    everybody, chosen = drawn(model(), 2500), subgroup(model(), rule, 700)
    filtered = everybody[everybody.id.isin(firsts(everybody).query(rule).id)]
    assert len(chosen.query(rule)) < len(chosen)
    for summary in (
        lambda t: t.age.first(),
        lambda t: t.dose.first(),
        lambda t: t.a.last(),
        lambda t: t.size(),
    ):
        assert ks_2samp(summary(chosen.groupby("id")), summary(filtered.groupby("id"))).pvalue > 0.001


@pytest.mark.parametrize("horizon", [1, 3])
def test_rules_and_the_grid_hold_in_a_subgroup(horizon):
    schema = {"rules": list(TOGETHER), "time": {"column": "year", "min": 70, "max": 85, "step": 0.5}}
    generator = model(schema=schema, config={"horizon": horizon, "effort": 2})
    frame = subgroup(generator, "dose > 5 and married", 60, wary(generator))
    assert len(firsts(frame).query("dose > 5 and married")) == 60
    assert (
        all(np.all(check(frame)) for check in TOGETHER.values())
        and frame.year.isin(np.arange(70, 85.1, 0.5)).all()
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return release(tmp_path_factory.mktemp("run"), schema={"derived": {"old": "age >= 60"}})


@pytest.mark.slow
def test_a_subgroup_is_a_release_that_says_so(run, tmp_path):
    rule = "`old` and\n site == 'north'"
    new = privorl.sample(run, size=20, where=rule, out=tmp_path / "old")
    first = firsts(pd.read_csv(new.release / "synthetic.csv"))
    assert len(first.query("age >= 60 and site == 'north'")) == 20
    card = (new.release / "README.md").read_text()
    assert new.label.where == rule and "is a subgroup" in card and "`` `old` and site == 'north' ``" in card
    privorl.publish(new, tmp_path / "sent", yes=True)
    assert privorl.verify(tmp_path / "sent").ok
    assert privorl.sample(new, size=5, out=tmp_path / "all").label.where is None

    edit_label(new.release, lambda label: label.update(where="age < 60"))
    edited = Run(new.path)
    (new.release / "README.md").write_text(render_card(edited.label, edited._card.encoding.layout))
    rehash(new.release, "README.md")
    assert privorl.verify(new).problems == [
        'data: a first step does not meet the subgroup\'s rule "age < 60"'
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("level", "episodes"), [("trajectory", 20), ("transition", 80)])
def test_a_subgroup_is_evaluated_against_the_real_one(level, episodes, tmp_path, monkeypatch):
    def stop(real, *_, **__):
        raise LookupError(privorl.load(real).to_dataframe().site.unique().tolist(), len(real))

    monkeypatch.setattr("privorl.evaluation.evaluate.by_fqe", stop)
    new = privorl.sample(release(tmp_path, level), size=9, where="site == 'south'", out=tmp_path / "south")
    with pytest.raises(LookupError) as seen:
        privorl.evaluate(new, real=table(40))
    assert seen.value.args == (["south"], episodes)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("aeg > 3", 'no column "aeg". Did you mean "age"'),
        ("site == 'east'", "is not a value of"),
        ("", "it is empty"),
        ("a > previous(a)", "Leave out previous"),
        ("age > 500", "fewer than 1 in 1,000"),
        ("dose == 3.14159", "fewer than 1 in 1,000"),
        (True, "as text"),
    ],
)
def test_a_bad_rule_is_refused(run, tmp_path, rule, message):
    with pytest.raises(InputError, match=message):
        privorl.sample(run, size=1000, where=rule, out=tmp_path / "new")
    assert not list(tmp_path.glob("new/*"))
