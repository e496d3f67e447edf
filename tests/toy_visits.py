"""A small table of visits, and a way to stop a run at a chosen place."""

import numpy as np
import pandas as pd
import pytest
import toy

import privorl

SCHEMA = {
    "person": "id",
    "time": "t",
    "reward": "r",
    "observations": {"x": {}, "ward": {"type": "category"}},
    "actions": {"a": {"values": [0, 1]}},
}
QUICK = {"level": "trajectory", "eps": 10, "config": toy.TINY | {"critic": 0}, "steps": 3, "size": 30}


def table(people=300, visits=4, seed=0):
    rng, rows = np.random.default_rng(seed), people * visits
    columns = {"id": np.arange(rows) // visits, "t": np.arange(rows) % visits}
    columns |= {"x": rng.normal(50, 5, rows).round(2), "ward": rng.choice(["icu", "general"], rows)}
    return pd.DataFrame(columns | {"a": rng.integers(2, size=rows), "r": rng.normal(0.5, 1, rows).round(2)})


def arrays(episodes=300, steps=4, discrete=False):
    rng, rows = np.random.default_rng(0), episodes * steps
    return {
        "observations": rng.normal(size=(rows, 2)),
        "actions": rng.integers(2, size=rows) if discrete else rng.uniform(-1, 1, (rows, 1)),
        "rewards": rng.normal(size=rows),
        "terminals": np.zeros(rows, bool),
        "timeouts": np.arange(rows) % steps == steps - 1,
    }


def stop_at(target, data, **options):
    """Begins a run, and presses Ctrl-C when it first calls `target`."""

    def stop(*_, **__):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(target, stop)
        privorl.synthesize(data, **options)


def charges(ledger=None):
    return privorl.budget(ledger).charges


def released(run):
    return pd.read_csv(run.release / "synthetic.csv")
