"""A panel of workers with known effects and rules, and the report's findings on two data sets."""

import numpy as np
import pandas as pd

import privorl
from privorl.data.frame import frames
from privorl.evaluation.agents.utility import Utility
from privorl.evaluation.comparisons.compare import compare
from privorl.evaluation.report.result import Evaluation
from privorl.evaluation.rules import find_broken_rules

YEARS = [70, 71, 72, 73, 75, 77, 78, 80]
SCHEMA = {
    "person": "id",
    "time": "year",
    "reward": "wage",
    "observations": {
        "born": {"type": "integer", "static": True},
        "site": {"values": ["north", "south"], "static": True},
        "age": {"type": "integer"},
        "married": {"type": "boolean"},
        "never": {"type": "boolean"},
        "experience": {},
        "skill": {},
    },
    "actions": {"union": {"values": [0, 1]}},
}


def panel(people=600, seed=0, effect=0.4, training=0.5, gap=-0.4, carry=0.7):
    """`effect` is the union's on the wage, and `training` its effect on the next skill."""
    rng, shape = np.random.default_rng(seed), (people, len(YEARS))
    south, born = rng.random((people, 1)) < 0.3, rng.integers(41, 55, (people, 1))
    union = rng.random(shape) < rng.uniform(0.1, 0.6, (people, 1))
    skill = rng.normal(size=shape)
    for t in range(1, len(YEARS)):
        skill[:, t] = carry * skill[:, t - 1] + training * union[:, t - 1] + 0.7 * skill[:, t]
    never = np.arange(len(YEARS)) < rng.integers(0, 9, (people, 1))
    luck = rng.normal(0, 0.3, (people, 1)) + rng.normal(0, 0.3, shape)
    columns = {
        "id": np.arange(people)[:, None],
        "year": np.array(YEARS),
        "born": born,
        "site": np.where(south, "south", "north"),
        "age": YEARS - born,
        "married": ~never & (rng.random(shape) < 0.8),
        "never": never,
        "experience": rng.exponential(1, shape).cumsum(1).round(3),
        "skill": skill.round(3),
        "union": union.astype(int),
        "wage": (2 + effect * union + gap * south + 0.2 * skill + luck).round(3),
    }
    table = pd.DataFrame({name: np.broadcast_to(values, shape).ravel() for name, values in columns.items()})
    return table[rng.random(len(table)) < 0.85].reset_index(drop=True)


def judge(real, synthetic, schema=SCHEMA, whole_episodes=True, own_times=False):
    pair = [
        privorl.load(data, schema) if isinstance(data, pd.DataFrame) else data for data in (real, synthetic)
    ]
    ours, theirs = frames(*pair, whole_episodes=whole_episodes, own_times=own_times)
    return Evaluation(
        "trajectory" if whole_episodes else "transition",
        Utility(None, skipped="None."),
        (),
        comparisons=compare(ours, theirs),
        broken_rules=find_broken_rules(ours, theirs),
    )
