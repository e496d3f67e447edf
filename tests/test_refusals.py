"""What is unsafe or hopeless is refused before the charge, by a dry run too. No noise decides a refusal."""

import re
import subprocess

import numpy as np
import pandas as pd
import pytest
from toy_visits import QUICK, SCHEMA, arrays, charges, table

import privorl


@pytest.fixture
def refused(tmp_path):
    def check(message, data, **options):
        for dry_run in (True, False):
            with pytest.raises(privorl.InputError, match=message) as caught:
                privorl.synthesize(data, **QUICK | options, out=tmp_path / "run", dry_run=dry_run)
        assert not charges() and not (tmp_path / "run").exists()
        return str(caught.value)

    return check


def admitted(data, **options):
    return privorl.synthesize(data, **QUICK | options, dry_run=True).plan.private


@pytest.mark.parametrize("level", ["transition", "trajectory"])
def test_a_table_runs_only_once_its_schema_settles_the_person(refused, level):
    schema = {key: value for key, value in SCHEMA.items() if key != "person"} | {"episode": "id"}
    refused("person", table(), schema=schema, level=level)
    assert admitted(table(), schema=schema | {"person": False}, level=level)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("level", "delta"), [("trajectory", 0.5), ("trajectory", 4e-4), ("transition", 1e-4)]
)
def test_a_delta_that_allows_publishing_a_unit_is_refused_with_one_that_works(refused, level, delta):
    message = refused("too large", arrays(), level=level, delta=delta)
    assert admitted(arrays(), level=level, delta=float(re.search(r"--delta (\S+)", message)[1]))


def test_public_data_of_the_same_people_is_refused(refused):
    public = table(20, seed=1)
    refused("shares 1 person", table(), schema=SCHEMA, public=public.assign(id=public.id + 299.0))
    assert admitted(table(), schema=SCHEMA, public=public.assign(id=public.id + 300))


@pytest.mark.parametrize(
    "rules",
    [
        ["ward in ['ICU', 'General']"],
        ["x * x < 0.001"],
        ["abs(x * r - 500) < 0.01 and a == 1"],
        ["x > previous(x) + 3"],
        ["x > 48", "r > 0", "a == 1 or r > 0.5"],
    ],
)
def test_rules_that_most_rows_break_are_refused(refused, rules):
    refused("rows break the rule", table(), schema=SCHEMA | {"rules": rules})


def test_a_rule_with_some_exceptions_is_admitted():
    assert admitted(table(), schema=SCHEMA | {"rules": ["x > 45"]})


def test_bounds_that_most_rows_break_are_refused(refused):
    refused("most of the", table(), schema=SCHEMA | {"observations": {"x": {"min": 0, "max": 1}}})
    refused("most of the", table(), schema=SCHEMA | {"time": {"column": "t", "min": 2000, "max": 2010}})
    refused("outside its bounds", arrays(), bounds="observation=10:20")


def test_too_few_units_for_a_range_are_refused_until_it_has_bounds(refused):
    message = refused("hide the range", arrays(40), eps=1)
    assert '--bounds "observation=LOW:HIGH,action=LOW:HIGH,reward=LOW:HIGH"' in message
    assert admitted(arrays(40), eps=1, bounds="observation=-4:4, observation[1]=-5:5,action=-1:1,reward=-4:4")

    schema = SCHEMA | {"observations": {"x": {}}}
    refused('"x", "t", "r". Declare a min and a max', table(40), schema=schema, eps=1)
    schema |= {"observations": {"x": {"min": 0, "max": 99}}, "time": {"column": "t", "min": 0, "max": 9}}
    assert admitted(table(40), schema=schema | {"reward": {"column": "r", "min": -4, "max": 4}}, eps=1)


def test_a_column_that_few_have_or_that_is_too_narrow_to_find_is_named(refused):
    data = table()
    data["lab"] = np.where(data.id < 3, data.x, np.nan)
    schema = SCHEMA | {"observations": {"x": {}, "lab": {"missing": True}}}
    refused('range of "lab"\\.', data, schema=schema)
    refused('range of "x"', table(150).assign(x=lambda d: d.x * (d.id < 20)), schema=SCHEMA, eps=5)
    refused('"x"', table(25).assign(x=20240131.37), schema=SCHEMA)


@pytest.mark.parametrize(
    "bounds", ["observation", "observation=1", "speed=0:1", "reward=2:1", "reward=0:inf", 3]
)
def test_bad_bounds_are_explained(refused, bounds):
    refused("--bounds", arrays(), bounds=bounds)


@pytest.mark.slow
def test_actions_that_are_too_rare_are_refused_naming_what_to_declare(refused):
    refused("too rare.*--env", arrays(discrete=True), eps=1)
    drugs = table().assign(a=lambda data: "drug " + (data.id // 3).astype(str))
    refused(r"too rare.*values = \[", drugs, schema=SCHEMA | {"actions": {"a": {"type": "category"}}})


@pytest.mark.parametrize(
    ("change", "message"),
    [({"episode_starts": np.arange(4) == 0}, "other arrays"), ({"rewards": np.ones(4, "f")}, "--precision")],
)
def test_one_episodes_file_may_not_be_stored_otherwise_than_the_rest(refused, tmp_path, change, message):
    np.savez(many := tmp_path / "many.npz", **arrays())
    np.savez(one := tmp_path / "one.npz", **arrays(1) | change)
    refused(message, [many, one])


@pytest.mark.slow
def test_runs_on_one_data_frame_are_totalled_whatever_their_schemas(tmp_path, seeded_noise):
    privorl.synthesize(table(), schema=SCHEMA, **QUICK, out=tmp_path / "first")
    schema = SCHEMA | {"observations": {"x": {"max": 60}}}
    run = privorl.synthesize(table(), schema=schema, **QUICK, out=tmp_path / "second")
    privorl.publish(run, tmp_path / "shared", yes=True)
    assert privorl.verify(tmp_path / "shared").to_dict()["spent"]["runs"] == 2


def test_public_data_may_be_a_list_of_episodes_or_of_data_sets():
    rng = np.random.default_rng(0)

    def episodes(count):
        steps = {"rewards": np.ones(4), "terminated": True}
        return [
            {"observations": rng.normal(size=(5, 2)), "actions": rng.normal(size=(4, 1))} | steps
            for _ in range(count)
        ]

    assert admitted(episodes(30), public=episodes(5))
    assert admitted(episodes(30), public=[arrays(5), arrays(7)])


@pytest.mark.slow
def test_git_leaves_out_the_owners_folder_and_the_summary_tells_of_changed_cells(tmp_path, seeded_noise):
    clean = privorl.synthesize(table(), schema=SCHEMA, **QUICK, out=tmp_path / "clean")
    schema = SCHEMA | {"observations": {"x": {"max": 60}}}
    clamped = privorl.synthesize(table(), schema=schema, **QUICK, out=tmp_path / "clamped")
    assert "inspect" in clamped.summary() and "inspect" not in clean.summary()

    privorl.sample(clean, size=5, out=tmp_path / "more")
    privorl.sample(clean, given=pd.DataFrame(table().head(2)), out=tmp_path / "continued")
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    added = subprocess.check_output(["git", "add", "--dry-run", "."], cwd=tmp_path, text=True)
    assert "more/release/privacy.json" in added and "owner" not in added and "continued" not in added
