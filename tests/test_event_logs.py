"""A table with no action, prices in whole cents, and columns that no agent may see."""

import re
import shutil

import h5py
import minari
import numpy as np
import pandas as pd
import pytest
from release_parts import rehash
from toy import TINY

import privorl
from privorl.errors import InputError
from privorl.formats.table import draft_schema
from privorl.sources import inspect

EVENTS = {
    "person": "customer",
    "time": {"column": "day", "min": 0, "max": 400, "step": 1},
    "repeated_times": "keep",
    "reward": {"column": "paid", "min": 0.004, "max": 90_000, "decimals": 2},
    "rules": ["discount <= paid / 3"],
    "observations": {"discount": {"min": 0, "max": 30_000, "decimals": 1}},
}
BANDIT = {
    "person": "id",
    "reward": {"column": "won", "min": 0, "max": 1},
    "observations": {
        "payoff": {"min": 0, "max": 1, "missing": True, "hidden": True},
        "cue": {"min": 5, "max": 6, "missing": True},
    },
    "actions": {"arm": {"values": [0, 1]}},
}


def orders(people=300):
    rng = np.random.default_rng(0)
    customer = np.repeat(np.arange(people), rng.integers(1, 5, people))
    day = pd.Series(rng.integers(0, 9, len(customer))).groupby(customer).cumsum()
    paid = rng.uniform(10_000, 80_000, len(customer)).round(2)
    discount = (paid * rng.uniform(0, 0.33, len(paid))).round(1)
    return pd.DataFrame({"customer": customer, "day": day, "paid": paid, "discount": discount})


def trials(people=200):
    rng, rows = np.random.default_rng(0), 3 * people
    columns = {"payoff": rng.random(rows), "cue": 5 + rng.random(rows), "won": rng.random(rows)}
    return pd.DataFrame({"id": np.arange(rows) // 3, "arm": rng.integers(2, size=rows), **columns})


def synthesize(table, schema, level, out, **settings):
    config = TINY | {"calibration": False, "critic": 0} | settings
    return privorl.synthesize(
        table, schema=schema, level=level, eps=50, steps=6, config=config, size=40, out=out
    )


@pytest.mark.slow
@pytest.mark.parametrize("level", ["trajectory", "transition"])
def test_a_log_of_events_is_released_in_whole_cents(level, tmp_path):
    run = synthesize(orders(), EVENTS, level, tmp_path / "run", warm_start=1, calibration=True)
    more = privorl.sample(run, size=30, out=tmp_path / "more")
    privorl.publish(more, tmp_path / "copy", yes=True)
    for release in run.release, tmp_path / "copy":
        assert privorl.verify(release).ok
        text = pd.read_csv(release / "synthetic.csv", dtype=str)
        assert list(text) == ["customer", "day", "paid", "discount"]
        assert text.paid.str.fullmatch(r"\d+\.\d\d?").all() and text.discount.str.fullmatch(r"\d+\.\d").all()
        # Six significant digits would lose the cents.
        assert text.paid.str.fullmatch(r"\d{5}\.\d\d").any()
        arrays = privorl.load(release)
        assert arrays.actions.shape == (len(text), 0) and arrays.rewards.tolist() == [*map(float, text.paid)]
    card = (run.release / "README.md").read_text()
    assert "log of events" in card and "d3rlpy" not in card
    with pytest.raises(InputError, match="no action"):
        arrays.to_d3rlpy()
    if level == "trajectory":
        assert minari.MinariDataset(run.release / "data").total_episodes == 40
        return
    edited = shutil.copytree(run.release, tmp_path / "edited")
    with h5py.File(edited / "transitions.hdf5", "r+") as file:
        file["rewards"][0] += 1e-4
    rehash(edited, "transitions.hdf5")
    assert "more than 2 decimals" in " ".join(privorl.verify(edited).problems)


def test_a_draft_of_a_log_of_events_reads_it(tmp_path):
    orders().to_csv(tmp_path / "orders.csv", index=False)
    (tmp_path / "schema.toml").write_text(draft_schema(tmp_path / "orders.csv"))
    found = inspect(tmp_path / "orders.csv", tmp_path / "schema.toml")
    assert (found["people"], found["actions"]) == (300, [])


def test_a_schema_with_only_ids_is_refused():
    with pytest.raises(InputError, match="no column to release"):
        privorl.load(orders(), {"person": "customer"})


def test_real_values_with_more_decimals_are_counted_and_kept():
    table = orders()
    table.loc[[3, 5], "paid"] += 0.001
    data = privorl.load(table, EVENTS)
    assert {c.name: c.rows for c in data.checks if c.kind == "decimals"} == {"paid": 2, "discount": 0}
    assert data.rewards.tolist() == table.paid.tolist() and data.layout.reward.low == 0.01


@pytest.mark.slow
def test_a_hidden_column_is_released_and_kept_from_agents(tmp_path, monkeypatch):
    run = synthesize(trials(), BANDIT, "trajectory", tmp_path / "run")
    table, data = pd.read_csv(run.release / "synthetic.csv"), privorl.load(run.release)
    assert [column.hidden for column in data.layout.observations] == [True, False]
    assert table.payoff.between(0, 1).any()
    shown = np.column_stack([table.cue.fillna(5), table.cue.isna()])
    np.testing.assert_allclose(data.to_d4rl()["observations"], shown, rtol=1e-5)

    # The card's script, up to where it builds its agent.
    script = re.search(
        r"```python\nimport d3rlpy\n(.*?)\nscaler", (run.release / "README.md").read_text(), re.S
    )
    monkeypatch.chdir(run.release)
    exec(script[1], found := {})
    np.testing.assert_allclose(found["s"], shown, rtol=1e-5)
