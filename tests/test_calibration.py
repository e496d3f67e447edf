"""A table's effects and rules, recovered from a pilot that has lost them. The noise is seeded."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import toy

import privorl
from privorl.config import Config
from privorl.data.rows import episode_rows
from privorl.data.schema import validate
from privorl.formats.table import to_frame
from privorl.method.calibration import CALIBRATION, measure
from privorl.method.pool import Pool
from privorl.method.rules import find_rules
from privorl.model.encoding import Encoding, Scale
from privorl.privacy.curator import Curator
from privorl.release.model import ModelCard
from privorl.rules import parse_rule
from privorl.sampling.picker import pick, pick_by_tilt
from privorl.sampling.targets import calibration_targets
from privorl.sources import load

SCHEMA = {
    "person": "id",
    "time": "year",
    "reward": "score",
    "observations": {
        "born": {"type": "integer", "static": True},
        "age": {"type": "integer"},
        "married": {"type": "boolean"},
        "never": {"type": "boolean"},
        "visits": {"type": "integer"},
    },
    "actions": {"treated": {"type": "boolean"}},
}
YEARS = [70, 72, 73, 77]


def cohort(people, seed, effect=1.0, lawful=True):
    rng = np.random.default_rng(seed)
    ids, year = np.repeat(np.arange(people), 4), np.tile(YEARS, people)
    born, (married, never, treated) = rng.integers(10, 40, people)[ids], rng.random((3, len(ids))) < 0.4
    score = effect * treated + rng.normal(size=people)[ids] + rng.normal(size=len(ids))
    age, visits = year - born, rng.integers(1, 9, (people, 4)).cumsum(1).ravel()
    if lawful:
        never &= ~married
    else:
        slips = rng.random((3, len(ids))) < 0.1
        year, age = year + 3 * slips[0] * (year == 77), age + slips[1] * rng.integers(-4, 5, len(ids))
        visits = visits - 9 * slips[2]
    columns = {"id": ids, "year": year, "born": born, "age": age, "married": married, "never": never}
    return pd.DataFrame(columns | {"visits": visits, "treated": treated, "score": score.round(2)})


def episodes(*args, **options):
    return load(cohort(*args, **options), validate(SCHEMA))


def effect(table):
    return np.diff(table.groupby("treated").score.mean()).item()


def pool_of(name, data, noise):
    return Pool(toy.curator(data, "person", noise=noise, count=len(data)), name)


@pytest.mark.parametrize("episodic", [True, False])
def test_picking_restores_a_halved_effect_and_repeats_nobody(episodic, seeded_noise):
    real, pilot, pool = episodes(3000, 0), episodes(4000, 1, 0.5), episodes(6000, 2, 0.5)
    calibration = measure(
        pool_of("calibration", real, 1.0), pilot, episodic, 1 if episodic else 4, {}, CALIBRATION.settings
    )
    if not episodic:
        ones = np.ones(pool.steps, np.int64)
        pool = replace(pool, lengths=ones, terminated=ones == 0, has_final=ones == 0, people=None)
    count = len(pool) // 4
    for whole in (True, False):
        targets, luck = (
            calibration_targets(calibration, calibration.vectors(pool)),
            np.random.default_rng(0).random(len(pool)),
        )
        chosen = (pick if whole else pick_by_tilt)(targets, count, luck)
        assert len(set(chosen)) == count
        picked = pool.select(chosen)
        treated = np.array(picked.layout.actions[0].values)[picked.actions[:, 0].astype(int)]
        found = effect(pd.DataFrame({"treated": treated, "score": picked.rewards}))
        assert found == pytest.approx(effect(cohort(3000, 0)), abs=0.1 if whole else 0.15)


def test_noise_alone_leaves_the_model_as_it_is(seeded_noise):
    pilot = episodes(2000, 1)
    calibration = measure(
        pool_of("calibration", episodes(50, 0), 50.0), pilot, True, 1, {}, CALIBRATION.settings
    )
    noise = 50 * calibration.clip / 50
    moved = np.array(calibration.target) - calibration.vectors(pilot).mean(0)
    assert np.sqrt(np.square(moved).mean()) < 0.2 * noise


def found_in(real):
    encoding = Encoding(layout=real.layout, scales=(Scale(),) * len(real.layout.columns))
    return find_rules(pool_of("rules", real, 2.0), encoding, episodes(4000, 1, lawful=False), True)


def test_true_rules_are_found_and_no_false_ones(seeded_noise):
    found = found_in(episodes(3000, 0))
    assert found.times.values == tuple(YEARS)
    rules = {"age == year - born", "visits >= previous(visits)", "not (married == true and never == true)"}
    assert rules <= set(found.rules)
    fresh = episodes(3000, 5)
    assert all(parse_rule(rule, fresh.layout).holds(episode_rows(fresh)).all() for rule in found.rules)


def test_rules_that_the_real_rows_break_are_not_kept(seeded_noise):
    found = found_in(episodes(3000, 0, lawful=False))
    assert found.rules == () and (found.times is None or found.times.allows(np.array([80.0])).all())


def test_a_wide_table_of_few_people_gets_no_false_rule_from_thinned_votes(seeded_noise):
    def noise(people, seed):
        rng = np.random.default_rng(seed)
        table = pd.DataFrame(rng.normal(size=(3 * people, 20)).round(3)).add_prefix("w")
        schema = {"person": "id", "observations": {name: {} for name in table}}
        table = table.assign(id=np.arange(3 * people) // 3, a=rng.random(3 * people) < 0.5)
        return load(table, validate(schema | {"actions": {"a": {"type": "boolean"}}}))

    real, pilot = noise(300, 0), noise(3000, 1)
    encoding = Encoding(layout=real.layout, scales=(Scale(),) * len(real.layout.columns))
    for _ in range(4):
        assert find_rules(pool_of("rules", real, 2.3), encoding, pilot, True).rules == ()


def test_a_strangers_model_cannot_hold_rules_that_would_stall_sampling():
    layout = episodes(5, 0).layout
    fields = {"layout": layout, "scales": (Scale(),) * len(layout.columns)}
    long, tiny = " and ".join(["age * born == 17"] * 50), {"step": 1e-320}
    for found in ({"rules": (long,)}, {"rules": ("age > 0",) * 65}, {"times": tiny}):
        with pytest.raises(ValueError, match=r"too long|at most 64|out of range"):
            ModelCard(encoding=Encoding(**fields, **found), config=Config(), warnings=())


class Stop(Exception):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("level", ["trajectory", "transition"])
def test_a_stopped_run_asks_nothing_twice_and_its_release_keeps_rules_and_calibration(
    level, tmp_path, monkeypatch, seeded_noise
):
    table, ask, asked = cohort(2500, 0), Curator.sum, []
    table.to_csv(tmp_path / "table.csv", index=False)

    def stopping(self, name, query, *rest):
        answer = ask(self, name, query, *rest)
        if name in ("rules", "calibration"):
            asked.append((rest[1], answer.sums[0].tobytes()))
            if len(set(asked)) in (5, 9) and asked.count(asked[-1]) == 1:
                raise Stop
        return answer

    monkeypatch.setattr(Curator, "sum", stopping)
    options = {"schema": SCHEMA, "level": level, "eps": 10, "steps": 60, "size": 400, "resume": True}
    options |= {"config": toy.TINY | {"critic": 0}, "out": tmp_path / "run"}
    for _ in range(2):
        with pytest.raises(Stop):
            privorl.synthesize(tmp_path / "table.csv", **options)
    run = privorl.synthesize(tmp_path / "table.csv", **options)
    assert len(set(asked)) == len(dict(asked)) == 9

    more = privorl.sample(run, size=300, out=tmp_path / "more", seed=0)
    for made in (run, more):
        assert privorl.verify(made).ok
        rows = to_frame(made.synthetic())
        assert (rows.married & rows.never).mean() < 0.01
        assert rows.score.mean() == pytest.approx(table.score.mean(), abs=0.15)
    models = [json.loads((made.release / "model.json").read_text()) for made in (run, more)]
    assert models[0] == models[1] and models[0]["calibration"]["tilt"]
