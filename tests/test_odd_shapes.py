"""Every stage of the method, on data and budgets at the edges of what it takes. The noise is seeded."""

import math

import numpy as np
import pytest
import toy

import privorl
from privorl.data.episodes import Episodes
from privorl.data.layout import Column, Layout, numbers
from privorl.method import warm_start
from privorl.method.world import regression

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("seeded_noise"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
EVERY_STAGE = toy.TINY | {"warm_start": 1, "effort": 2}
KINDS = {
    "number": ({"low": -9, "high": 9}, lambda rng, size: rng.normal(size=size)),
    "constant": ({"low": -9, "high": 9}, lambda _, size: np.full(size, 7.25)),
    "integer": ({"kind": "integer", "low": 0, "high": 99}, lambda rng, size: rng.poisson(1, size)),
    "category": ({"kind": "category", "values": (0, 1, 2)}, lambda rng, size: rng.integers(3, size=size)),
    "lone": ({"kind": "category", "values": (0,)}, lambda _, size: np.zeros(size)),
    "gaps": (
        {"low": -9, "high": 9, "missing": True},
        lambda rng, size: np.where(rng.random(size) < 0.5, np.nan, rng.normal(size=size)),
    ),
}


def episodes(state=("number",) * 2, action=("number",), reward="number", count=300, length=12):
    rng, steps = np.random.default_rng(0), count * length

    def columns(name, kinds):
        return tuple(Column(name=f"{name}{n}", **KINDS[kind][0]) for n, kind in enumerate(kinds))

    def values(kinds, size):
        return np.column_stack([np.zeros((size, 0)), *(KINDS[kind][1](rng, size) for kind in kinds)]).astype(
            "f"
        )

    (earned,) = numbers("reward", 1, -9, 9)
    layout = Layout(observations=columns("s", state), actions=columns("a", action), reward=earned)
    path = values(state, steps + count).reshape(count, length + 1, len(state))
    before, after = (part.reshape(steps, len(state)) for part in (path[:, :-1], path[:, 1:]))
    ends = np.full(count, length), rng.random(count) < 0.5, np.ones(count, bool)
    return Episodes(layout, before, values(action, steps), values([reward], steps)[:, 0], after, *ends)


CONSTANTS = {"state": ["constant", "constant", "lone"], "action": ["constant"], "reward": "constant"}
# A run takes seconds, so each case has several oddities: a level, the data's shape and the options.
CASES = {
    "one state column and no privacy": ("trajectory", {"state": ["number"]}, {"eps": math.inf}),
    "no state": ("trajectory", {"state": []}, {}),
    "constants": ("trajectory", CONSTANTS, {}),
    "only categories": ("transition", {"state": ["category"] * 3, "action": ["category"]}, {}),
    "integers, gaps and fragments": (
        "trajectory",
        {"state": ["integer", "gaps"], "action": ["gaps"], "reward": "integer"},
        {"config": EVERY_STAGE | {"horizon": 3}},
    ),
    "70 columns and one step": ("trajectory", {"state": ["number"] * 70, "length": 1}, {}),
    "a tiny budget": ("transition", {"length": 2}, {"eps": 0.01}),
    "no tables": ("transition", {"length": 2}, {"config": EVERY_STAGE | {"critic": 0}}),
    "no world model": ("trajectory", {}, {"config": EVERY_STAGE | {"warm_start": 0}}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_release_is_valid(case, tmp_path, monkeypatch):
    # So short a run on so few units would skip imitation and the regressions' tables.
    monkeypatch.setattr(warm_start, "STEPS_A_ROUND", 1)
    monkeypatch.setattr(regression, "TABLE_SIGNAL", 0)
    level, shape, options = CASES[case]
    data, usual = episodes(**shape), {"eps": 10, "steps": 2, "size": 120, "config": EVERY_STAGE}
    run = privorl.synthesize(data, level=level, **usual | options, out=tmp_path)
    drawn = run.synthetic()
    assert privorl.verify(run).ok == run.label.private and len(drawn) == 120
    rows = np.column_stack([drawn.observations, drawn.actions, drawn.rewards])
    assert np.isfinite(rows[:, [not column.missing for column in data.layout.columns]]).all()
