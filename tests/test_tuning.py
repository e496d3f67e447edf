"""The setting `tuning`, and the sizes that follow from the settings."""

import json

import pytest
import toy
import toy_cohort

import privorl
from privorl.config import make_config
from privorl.method.budget import SWITCHES, allocate, sized
from privorl.method.mechanism import Problem
from privorl.privacy.plan import Budget

pytestmark = pytest.mark.usefixtures("seeded_noise")
QUICK = {"level": "trajectory", "eps": 10, "steps": 2, "size": 20}


def problem(config, count=2000):
    return Problem(count, toy.LAYOUT, Budget(unit=config.level, epsilon=10, delta=1e-6), config)


def shares(level="trajectory", **tuning):
    return {each.name: each.share for each in allocate(problem(make_config(level, {"tuning": tuning})))}


def stored_tables(run):
    return json.loads((run.release / "model.json").read_text(encoding="utf-8"))["tables"]


@pytest.mark.slow
def test_a_tuned_number_reaches_its_mechanism_and_the_label(tmp_path):
    tuning = {"tables": {"single_knots": 5}}
    run = privorl.synthesize(toy.walks(600), **QUICK, config=toy.TINY | {"tuning": tuning}, out=tmp_path)
    assert len(stored_tables(run)[0]["knots"][0]) == 5
    assert run.label.settings["tuning"] == tuning and privorl.verify(run).ok


def test_a_share_is_multiplied_and_the_rest_goes_to_the_models():
    usual, halved = shares(), shares(tables={"share": 0.5})
    assert halved["tables"] == pytest.approx(usual["tables"] / 2) and halved["ranges"] == usual["ranges"]
    assert sum(halved.values()) == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize("level", ["transition", "trajectory"])
def test_every_mechanism_that_is_optional_can_be_switched_off(level, tmp_path):
    optional = ("shares", "rules", "calibration", "laws", "tables", "world-model")
    config = toy.TINY | {"warm_start": 1, "tuning": {name: {"share": 0} for name in optional}}
    run = privorl.synthesize(toy.walks(600), **QUICK | {"level": level}, config=config, out=tmp_path)
    assert {m.name for m in run.label.mechanisms} <= {"count", "ranges", "lengths", "model"}
    assert not stored_tables(run) and privorl.verify(run).ok and 9.9 < run.label.epsilon <= 10


def test_a_run_finishes_with_every_switch_at_zero(tmp_path):
    config = toy.TINY | {
        "warm_start": 1,
        "tuning": {n: dict.fromkeys(keys, 0) for n, keys in SWITCHES.items()},
    }
    schema = toy_cohort.SCHEMA | {"analyses": {"plain": {"outcome": "total", "terms": ["married"]}}}
    run = privorl.synthesize(toy_cohort.table(600), schema=schema, **QUICK, config=config, out=tmp_path)
    assert privorl.verify(run).ok


@pytest.mark.parametrize(
    ("tuning", "message"),
    [
        ({"table": {"share": 0}}, 'no mechanism "table".*tables'),
        ({"tables": {"knots": 3}}, 'no tuned number "knots".*single_knots'),
        ({"ranges": {"share": 0}}, "It has none"),
        ({"model": {"share": 0}}, 'no tuned number "share"'),
        ({"tables": {"share": -1}}, "tuning.tables.share must be"),
        ({"tables": {"rounds": 1.5}}, "whole number"),
        ({"tables": {"share": "half"}}, "tuning.tables.share"),
        ({"tables": {"share": float("nan")}}, "tuning.tables.share"),
        ({"tables": 0}, "tuning.tables"),
        ({"tables": {"for_singles": 0}}, "for_singles must be above 0"),
        ({"tables": {"single_knots": 1}}, "single_knots must be above 1"),
        ({"tables": {"triple_knots": 2000}}, "triple_knots must be at most 128"),
        ({"analyses": {"rounds": 0}}, "rounds must be above 0"),
        ({"world-model": {"policy": 0}}, "policy must be above 0"),
        ({"world-model": {"numbers_table": 1}}, "numbers_table must be below 1"),
        ({"rules": {"last_share": 0.7}}, "last_share must be below 1"),
    ],
)
def test_bad_tuning_is_refused_before_any_charge(tuning, message, tmp_path):
    with pytest.raises(privorl.InputError, match=message):
        privorl.synthesize(toy.walks(600), **QUICK, config={"tuning": tuning}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists() and not privorl.budget(None).charges


def test_equal_settings_give_equal_sizes():
    default = make_config("trajectory")
    # The same values, of which one is now the owner's choice and so no longer follows the data.
    chosen = make_config("trajectory", {"steps": default.steps})
    assert sized(problem(chosen)).steps != sized(problem(default)).steps and chosen != default
    for config in default, chosen:
        for same in config.model_copy(deep=True), type(config)(**dict(config)):
            assert same == config and sized(problem(same)) == sized(problem(config))
