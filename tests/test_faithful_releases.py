"""Releases that once verified although they were wrong. The noise is seeded, so nothing fails by chance."""

import numpy as np
import pandas as pd
import pytest
import toy
from toy_visits import QUICK, SCHEMA, arrays, released, table

import privorl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("seeded_noise")]
TRAINED = QUICK | {"steps": 60, "size": 600, "config": toy.TINY | {"critic": 0, "sampler_steps": 4}}


def test_constant_and_narrow_columns_come_out_as_they_were(tmp_path):
    data = table(600).assign(day=20240131, account=4 * 10**10, rate=0.1)
    data = data.assign(far=1e6 + (data.x - 50) / 500, tiny=data.r * 1e-12)
    whole = {"type": "integer"}
    schema = SCHEMA | {"observations": {"day": whole, "account": whole, "rate": {}, "far": {}, "tiny": {}}}
    found = released(privorl.synthesize(data, schema=schema, **QUICK | {"size": 200}, out=tmp_path))
    assert (found[["day", "account", "rate"]] == data[["day", "account", "rate"]].iloc[0]).all(axis=None)
    for name in ("far", "tiny"):
        assert abs(found[name].mean() - data[name].mean()) < data[name].std()
        assert 1 / 3 < found[name].std() / data[name].std() < 3


def test_a_few_episodes_give_values_of_the_real_size(tmp_path):
    data = arrays(40, 20)
    data["observations"][:, 0] = 52_000 + 3000 * data["observations"][:, 0]
    found = privorl.synthesize(data, **QUICK, out=tmp_path).synthetic()
    assert 20_000 < found.observations[:, 0].min() < found.observations[:, 0].max() < 90_000
    assert max(np.abs(x).max() for x in (found.observations[:, 1], found.actions, found.rewards)) < 10


def test_data_with_no_rewards_gets_none(tmp_path):
    data = {name: values for name, values in arrays(50).items() if name != "rewards"}
    bounds = "observation=-4:4,action=-1:1"
    assert (
        not privorl.synthesize(data, **QUICK | {"eps": 1}, bounds=bounds, out=tmp_path)
        .synthetic()
        .rewards.any()
    )


def orders(tied):
    """Four orders a person. A gap is a month or so, or else nothing."""
    rng, data = np.random.default_rng(1), table(2000)
    gaps = rng.integers(20, 41, len(data)) * (rng.random(len(data)) > tied)
    return data.assign(t=pd.Series(gaps).groupby(data.id).cumsum())


def gaps_of(data):
    return data.groupby("id").t.diff().dropna()


@pytest.mark.parametrize("time", ["t", {"column": "t", "min": 0, "max": 400, "step": 1}])
def test_tied_times_are_released_as_ties(time, tmp_path):
    schema = SCHEMA | {"time": time, "repeated_times": "keep"}
    run = privorl.synthesize(orders(0.2), schema=schema, **TRAINED, out=tmp_path)
    gaps = gaps_of(released(run))
    assert privorl.verify(run).ok and 0.12 < (gaps == 0).mean() < 0.3 and 22 < gaps.median() < 34


def test_no_offset_chases_a_value_that_a_rule_forbids(tmp_path):
    time = {"column": "t", "min": 0, "max": 400, "step": 1}
    schema = SCHEMA | {"time": time, "repeated_times": "keep", "rules": ["t > previous(t)"]}
    gaps = gaps_of(released(privorl.synthesize(orders(0.2), schema=schema, **TRAINED, out=tmp_path)))
    assert gaps.min() > 0 and 22 < gaps.median() < 36


def test_a_transition_has_its_own_time_and_rules_on_time_see_that(tmp_path):
    data = table(800, 10)
    data = data.assign(t=data.t + 2000, born=1958 + data.id % 10).assign(age=lambda d: d.t - d.born)
    schema = SCHEMA | {"time": {"column": "t", "min": 2000, "max": 2009, "step": 1}}
    schema["observations"] = {"born": {"type": "integer", "static": True}, "age": {"type": "integer"}}
    schema["rules"] = ["abs(t - born - age) <= 1"]
    options = TRAINED | {"level": "transition", "size": 3000}
    found = released(privorl.synthesize(data, schema=schema, **options, out=tmp_path))
    assert (abs(found.t - found.born - found.age) <= 1).all()
    assert found[["t", "age"]].mean().tolist() == pytest.approx(data[["t", "age"]].mean().tolist(), abs=0.7)


@pytest.mark.parametrize(
    "rules", [[], [f"ward in {[f'ward {n}' for n in range(20)]}"], ["ward != 'x' or a == 1"]]
)
def test_episodes_are_continued_where_all_of_a_columns_values_were_withheld(rules, tmp_path):
    data = table(100).assign(ward=lambda data: "ward " + (data.id % 20).astype(str))
    run = privorl.synthesize(data, schema=SCHEMA | {"rules": rules}, **QUICK, out=tmp_path / "run")
    assert not run.synthetic().layout.observations[1].values
    result = privorl.sample(run, given=data.head(2), out=tmp_path / "continued")
    found = pd.read_csv(result.path / "continued.csv")
    assert len(found) > 2 and found.ward[:2].tolist() == data.ward[:2].tolist()
    assert (found.ward[2:] == "(withheld)").all() and result.synthetic().steps == len(found)
