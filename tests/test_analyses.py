"""Declared analyses, against regressions that pandas and NumPy work out. The noise is seeded."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import toy
from markdown_it import MarkdownIt
from release_parts import rehash
from toy_panel import SCHEMA, panel

import privorl
from privorl.method.analyses import ANALYSES
from privorl.method.pool import Pool
from privorl.method.regression import estimate, from_pilot
from privorl.model.estimates import Estimate
from privorl.privacy.curator import Curator
from privorl.rules import declared_analyses
from privorl.sampling.picker import pick
from privorl.sampling.targets import Influences, all_targets

pytestmark = pytest.mark.usefixtures("seeded_noise")
WAGE = {"outcome": "wage", "terms": ["union", "site == 'south'", "skill"]}
CHANGES = {"outcome": "log(wage - 1.5)", "terms": ["union", "previous(skill)"], "within": True}
QUICK = {"steps": 30, "config": toy.TINY | {"critic": 0}}


def episodes(table, **analyses):
    return privorl.load(table, SCHEMA | {"analyses": analyses})


def oracle(table, analysis):
    """The coefficients of WAGE or CHANGES, and their standard errors, clustered by person."""
    if analysis is WAGE:
        rows = table[["wage"]].assign(
            one=1, union=table.union, south=table.site == "south", skill=table.skill
        )
    else:
        outcome = np.log((table.wage - 1.5).where(table.wage > 1.5))
        before = table.groupby("id").skill.shift()
        rows = pd.DataFrame({"outcome": outcome, "union": table.union, "before": before}).dropna()
        rows -= rows.groupby(table.id).transform("mean")
    y, x = rows.iloc[:, 0].astype(float), rows.iloc[:, 1:].astype(float)
    inverse = np.linalg.inv(x.T @ x)
    coefficients = inverse @ (x.T @ y)
    scores = x.mul(y - x @ coefficients, axis=0).groupby(table.id).sum().to_numpy()
    return coefficients, np.sqrt(np.diag(inverse @ scores.T @ scores @ inverse))


def start(pilot):
    return from_pilot(declared_analyses(pilot.layout)[0], pilot, 1, ANALYSES.settings)


def measured(real, pilot, noise):
    """Each coefficient's estimate and interval, as three arrays. An unbounded interval has infinite ends."""
    curator = toy.curator(real, "person", noise=noise, count=real.people.max() + 1)
    found = estimate(Pool(curator, ANALYSES.name), start(pilot), ANALYSES.settings)
    rows = [
        (e.estimate, *e.interval) if e.estimate is not None else (math.nan, -math.inf, math.inf)
        for e in found.values()
    ]
    return np.array(rows).T


@pytest.mark.parametrize("analysis", [WAGE, CHANGES])
def test_without_noise_it_is_least_squares_with_a_clustered_interval(analysis):
    table, wrong = panel(3000), panel(500, 1, effect=-1, gap=1)
    estimates, low, high = measured(episodes(table, a=analysis), episodes(wrong, a=analysis), 0)
    coefficients, errors = oracle(table, analysis)
    assert (abs(estimates - coefficients) < 0.05 * errors).all()
    assert (high - low) / (2 * 1.96 * errors) == pytest.approx(1.1, abs=0.12)


def test_within_removes_a_persons_means_and_not_an_episodes():
    table = panel(1500)
    schema = SCHEMA | {"episode": "part", "analyses": {"a": WAGE | {"terms": ["skill"], "within": True}}}
    table["part"] = 2 * table.id + (table.year > 73)
    table["wage"] += table.groupby("part").skill.transform("mean")
    rows = table[["wage", "skill"]] - table.groupby("id")[["wage", "skill"]].transform("mean")
    data = privorl.load(table, schema)
    assert measured(data, data, 0)[0] == pytest.approx(
        rows.wage @ rows.skill / (rows.skill @ rows.skill), abs=0.002
    )


PILOTS = {
    "good": lambda table: table,
    "other effects, scales and shares": lambda t: t.assign(
        wage=30 - 8 * t.wage, skill=t.skill / 3, union=t.id % 9 == 0
    ),
    "never in the south": lambda table: table.assign(site="north"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", PILOTS)
def test_intervals_cover_whatever_the_pilot(kind):
    population, rng = panel(4000), np.random.default_rng(0)
    truth, errors = oracle(population, WAGE)
    pilot = episodes(PILOTS[kind](panel(1000, 1)).astype({"union": int}), a=WAGE)
    everyone, found = replace(episodes(population, a=WAGE), people=None), []
    for _ in range(40):
        sample = everyone.select(rng.integers(len(everyone), size=600))
        found.append(measured(replace(sample, people=np.arange(600)), pilot, 1.0))
    _, low, high = np.array(found).transpose(1, 0, 2)
    assert ((low <= truth) & (truth <= high)).mean() >= 0.9
    # And they are of use: a few times as wide as they would be with no privacy.
    assert np.median((high - low) / (2 * 1.96 * errors * (4000 / 600) ** 0.5)) < (
        1.5 if kind == "good" else 4
    )


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0, 1, 3])
@pytest.mark.parametrize("people", [0, 1, 5])
def test_a_handful_of_people_get_no_narrow_interval(people, noise):
    table, pilot = panel(), episodes(panel(seed=1), a=WAGE)
    table["site"] = np.where(table.id < people, "south", "north")
    for _ in range(5):
        _, low, high = measured(episodes(table, a=WAGE), pilot, noise)
        # People differ by 0.3, so five of them leave a 95% interval of at least ±0.26.
        assert high[2] - low[2] > (0.52 if people == 5 else 3)
        assert low[1] < 0.4 < high[1]


@pytest.mark.parametrize(
    ("outcome", "people", "in_pilot"),
    [("married", 5, 0), ("married", 30, 0), ("9 * married", 30, 10), ("9 * married", 45, 0)],
)
def test_a_rare_event_is_not_clipped_away(outcome, people, in_pilot):
    table = panel(2000)
    table["married"] = table.id < people
    data, pilot = (
        episodes(table.assign(married=table.id < n), a={"outcome": outcome}) for n in (people, in_pilot)
    )
    truth = table.eval(outcome).mean()
    found = np.array([measured(data, pilot, 2.0)[:, 0] for _ in range(10)])
    assert ((found[:, 1] <= truth) & (truth <= found[:, 2])).sum() >= 9
    assert outcome != "married" or np.median(found[:, 2] - found[:, 1]) < 0.04


def test_a_pilot_with_no_complete_row_stops_nothing():
    table = panel(3000)
    _, low, high = measured(episodes(table, a=CHANGES), episodes(table.assign(wage=0), a=CHANGES), 1.0)
    truth = oracle(table, CHANGES)[0]
    assert ((low < truth) & (truth < high) & (high - low < 0.2)).all()


def test_a_transition_is_never_related_to_its_neighbours():
    data = episodes(panel(20), a=CHANGES)
    with pytest.raises(ValueError, match="other units"):
        estimate(Pool(toy.curator(data, "transition"), ANALYSES.name), start(data), ANALYSES.settings)


def test_the_pool_grows_with_the_shift_and_a_coefficient_with_no_estimate_is_left_alone():
    pool = episodes(panel(6400, gap=0), a=WAGE)

    def estimates(gap):
        values = {"constant": 2, "union": 0.4, "site == 'south'": gap}
        known = {name: Estimate(estimate=v, interval=(v - 0.03, v + 0.03)) for name, v in values.items()}
        return {"a": known | {"skill": Estimate()}}

    assert Influences.of(pool, estimates(0)).pool_needed() == 4
    needed = Influences.of(pool, estimates(-0.6)).pool_needed()
    assert needed > 4
    count, luck = len(pool) // needed, np.random.default_rng(0).random(len(pool))
    chosen = pick(all_targets(pool, count, None, estimates(-0.6)), count, luck)
    rows = privorl.load(pool.select(chosen)).to_dataframe()
    assert oracle(rows, WAGE)[0] == pytest.approx([2, 0.4, -0.6, 0.2], abs=0.05)
    assert (rows.site == "south").mean() == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize(
    ("analyses", "message"),
    [
        ({"outcome": "wages"}, 'analysis "a", outcome "wages": .*Did you mean "wage"'),
        ({"outcome": "wage", "terms": ["site"]}, 'term "site": it gives text .* not a number'),
        ({"outcome": "wage", "terms": ["id"]}, "is an id"),
        ({"outcome": "wage", "terms": ["age", "( age )"]}, "repeats the outcome or an earlier term"),
        ({"outcome": "wage", "terms": ["1"]}, "names no column"),
        ({"outcome": "wage", "terms": ["constant"]}, "added for you"),
        ({"outcome": "wage", "terms": [f"age ** {n}" for n in range(21)]}, "21 terms, and the limit is 20"),
        ({"outcome": "wage", "term": ["age"]}, 'Did you mean "terms"'),
        ({"outcome": "wage", "within": True}, "leaves nothing of a mean"),
        ({"terms": ["age"]}, "analyses.a.outcome: .*write outcome ="),
        ([{"outcome": "wage"}] * 11, "more than 10"),
        ({"outcome": "log(-age)"}, "no row with a finite value"),
        ({"outcome": "wage", "terms": ["age", "skill", "born", "year"]}, 'each other: "age", "born", "year"'),
        ({"outcome": "wage", "terms": ["site == 'south'", "site == 'north'"]}, "follow from each other"),
        (
            {"outcome": "wage", "terms": ["born / 3", "age"], "within": True},
            'within a person.*: "born / 3"\\.',
        ),
        (CHANGES | {"terms": ["union"], "level": "transition"}, "needs whole episodes"),
        ({"outcome": "previous(wage)", "level": "transition"}, "needs whole episodes"),
    ],
)
def test_a_bad_declaration_is_refused_before_the_charge(analyses, message, tmp_path):
    named = (
        {str(n): each for n, each in enumerate(analyses)} if isinstance(analyses, list) else {"a": analyses}
    )
    level = named.get("a", {}).pop("level", "trajectory")
    with pytest.raises(privorl.InputError, match=message):
        privorl.synthesize(
            panel(60), schema=SCHEMA | {"analyses": named}, level=level, eps=10, out=tmp_path / "run"
        )
    assert not (tmp_path / "run").exists()


class Stop(Exception):
    pass


def stated(release):
    content = json.loads((release / "analyses.json").read_text())
    assert content["format"] == 1
    return content["analyses"]


@pytest.mark.slow
def test_a_release_states_its_analyses_and_its_rows_match_them(tmp_path, monkeypatch):
    table, ask, answers = panel(2500), Curator.sum, {}
    table.to_csv(source := tmp_path / "panel.csv", index=False)
    odd = "<b>x</b> | [y](z)"
    declared = {"wage": WAGE, "changes": CHANGES, odd: {"outcome": "skill"}}
    declared["nobody"] = {"outcome": "skill", "terms": [f"experience == {table.experience.max()}"]}
    options = QUICK | {"level": "trajectory", "eps": 10, "size": 400, "out": tmp_path / "run", "resume": True}

    def stopping(self, name, query, *rest):
        answer = ask(self, name, query, *rest)
        if name == ANALYSES.name:
            new, drawn = rest[1] not in answers, answer.sums[0].tobytes()
            assert answers.setdefault(rest[1], drawn) == drawn
            if new and len(answers) == 9:
                raise Stop
        return answer

    monkeypatch.setattr(Curator, "sum", stopping)
    with pytest.raises(Stop):
        privorl.synthesize(source, schema=SCHEMA | {"analyses": declared}, **options)
    with pytest.raises(privorl.InputError, match="analyses have changed"):
        privorl.synthesize(source, schema=SCHEMA | {"analyses": {"wage": WAGE}}, **options)
    run = privorl.synthesize(source, schema=SCHEMA | {"analyses": declared}, **options)

    more = privorl.sample(run, size=300, seed=0, out=tmp_path / "more")
    privorl.publish(more, to=tmp_path / "copy", yes=True)
    for release in run.release, tmp_path / "copy":
        assert privorl.verify(release).ok
        rows, found = pd.read_csv(release / "synthetic.csv"), stated(release)
        assert list(found["wage"]) == ["constant", *WAGE["terms"]]
        for name, analysis in ("wage", WAGE), ("changes", CHANGES):
            terms = pd.DataFrame(found[name]).T
            assert terms.synthetic.tolist() == pytest.approx(oracle(rows, analysis)[0], abs=1e-3)
            assert terms.estimate.tolist() == pytest.approx(oracle(table, analysis)[0], abs=0.06)
            assert terms.synthetic.tolist() == pytest.approx(terms.estimate.tolist(), abs=0.06)
        assert found[odd]["constant"]["synthetic"] == pytest.approx(rows.skill.mean(), abs=1e-3)
        assert [*found["nobody"].values()][1] == {
            "estimate": None,
            "interval": [None, None],
            "synthetic": None,
        }

    page = MarkdownIt().enable("table").render((run.release / "README.md").read_text())
    assert "<h3>&lt;b&gt;x&lt;/b&gt; | [y](z)</h3>" in page and "<td>unbounded</td>" in page
    subgroup = privorl.sample(run, size=40, where="site == 'south'", seed=0, out=tmp_path / "south")
    assert privorl.verify(subgroup).ok and stated(subgroup.release)["wage"]["constant"]["synthetic"] is None

    edits = {
        "disagree on": lambda union: union["interval"].__setitem__(0, union["interval"][0] + 1e-9),
        "released rows do not give": lambda union: union.update(synthetic=union["synthetic"] + 1e-5),
    }
    for problem, edit in edits.items():
        copy, content = shutil.copytree(run.release, tmp_path / problem), stated(run.release)
        edit(content["wage"]["union"])
        (copy / "analyses.json").write_text(json.dumps({"format": 1, "analyses": content}))
        rehash(copy, "analyses.json")
        assert problem in "".join(privorl.verify(copy).problems)


@pytest.mark.slow
def test_it_works_on_single_steps_without_privacy_or_calibration(tmp_path):
    table, options = panel(), QUICK | {"config": QUICK["config"] | {"calibration": False}}
    schema = SCHEMA | {"analyses": {"wage": WAGE}}
    run = privorl.synthesize(
        table, schema=schema, level="transition", eps=math.inf, out=tmp_path / "run", **options
    )
    terms = pd.DataFrame(stated(run.release)["wage"]).T
    assert terms.estimate.tolist() == pytest.approx(oracle(table, WAGE)[0], abs=0.003)
    assert terms.synthetic.tolist() == pytest.approx(terms.estimate.tolist(), abs=0.03)
