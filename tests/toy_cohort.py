"""A small table with a column of each kind, and an untrained model of it."""

import numpy as np
import pandas as pd
import torch
import toy
from release_parts import provenance

from privorl.config import Config
from privorl.data.schema import validate
from privorl.formats.table import to_frame
from privorl.model.encoding import Encoding, Scale
from privorl.model.generator import Featurizer, Generator
from privorl.model.random import Seeded
from privorl.release.networks import save_model
from privorl.release.write import write_release
from privorl.sampling.hazards import hazards
from privorl.sampling.output import Trained, sample
from privorl.sources import load

SCHEMA = {
    "person": "id",
    "time": "year",
    "reward": "total",
    "terminated": "died",
    "observations": {
        "born": {"type": "integer", "min": 0, "max": 40, "static": True},
        "site": {"type": "category", "static": True},
        "age": {"type": "integer", "min": 0, "max": 120},
        "married": {"type": "boolean"},
        "never": {"type": "boolean"},
        "a": {"min": 0, "max": 100},
        "b": {"missing": True},
    },
    "actions": {"arm": {"values": ["drug", "placebo"], "static": True}, "dose": {"min": 0, "max": 10}},
}
SCALES = {
    "born": Scale(low=0, high=40, mean=20, deviation=8),
    "age": Scale(low=0, high=120, mean=50, deviation=10, carry=1, change=0.2),
    "a": Scale(low=0, high=100, mean=30, deviation=10, carry=1, change=0.5),
    "b": Scale(low=-50, high=50, deviation=5),
    "dose": Scale(low=0, high=10, mean=5, deviation=2),
    "total": Scale(low=-200, high=200, mean=30, deviation=20),
    "year (start)": Scale(low=50, high=100, mean=74, deviation=5),
    "year (gap)": Scale(low=0, high=9, mean=2, deviation=1),
}


def table(people=40, seed=0):
    rng = np.random.default_rng(seed)
    ids = np.repeat(np.arange(people), 4)
    born, year = rng.integers(10, 30, people)[ids], 70 + np.tile(np.arange(4), people)
    a, b = rng.uniform(10, 50, len(ids)).round(2), rng.normal(0, 5, len(ids)).round(2)
    married = rng.random(len(ids)) < 0.5
    columns = {"id": [f"P{i:03}" for i in ids], "year": year, "born": born, "age": year - born}
    columns |= {"site": np.array(["north", "south"])[ids % 2], "married": married, "never": ~married}
    columns |= {"a": a, "b": b, "arm": np.array(["drug", "placebo"])[ids // 2 % 2]}
    columns |= {"dose": rng.uniform(0, 10, len(ids)).round(1), "total": (a + b).round(2), "died": 0}
    return pd.DataFrame(columns)


def model(level="trajectory", schema=None, config=None, **found):
    """With random weights, which keep no rule of their own accord."""
    # Not through checked_schema, which would refuse the impossible rules that some tests need.
    layout = load(table(), validate(SCHEMA | (schema or {}))).layout
    scales = tuple(SCALES.get(column.name, Scale()) for column in layout.columns)
    encoding = Encoding(layout=layout, scales=scales, **{"lengths": ((0.025, 0.1),) * 8} | found)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        generator = Generator(Featurizer(encoding, Config(level=level, **toy.TINY | (config or {}))))
    generator.hazard_offsets.copy_(hazards(encoding.lengths).clamp(min=1e-9).log())
    return generator


def drawn(model, count=200, critic=None, **options):
    return to_frame(sample(model, critic, count, Seeded(0), **options).episodes)


def release(run, level="trajectory", schema=None, **found):
    """A run whose release holds that model, and verifies."""
    listed = {"site": {"values": ["north", "south"], "static": True}}
    schema = {"observations": SCHEMA["observations"] | listed} | (schema or {})
    generator = model(level, schema, {"steps": 4}, **found)
    featurizer = generator.featurizer
    origin = provenance(level, layout=featurizer.encoding.layout, settings=featurizer.config.model_dump())
    chunks = [sample(generator, None, 5, Seeded(0)).episodes]
    write_release(
        run / "release", origin, chunks, lambda folder: save_model(folder, Trained(generator), origin)
    )
    return run
