"""Small releases, written by the real writers, for the tests of writing, verifying and publishing."""

import functools
import json

import numpy as np
from safetensors.numpy import save_file

from privorl.data.episodes import Episodes
from privorl.data.layout import Layout, numbers
from privorl.privacy.plan import Fixed, Gaussian, Plan, total_epsilon
from privorl.release.label import Provenance
from privorl.release.write import write_release
from privorl.runtime.files import sha256

LAYOUT = Layout(observations=numbers("position", 3), actions=numbers("push", 2, -1, 1))
NOT_PRIVATE = Plan(
    unit="trajectory", epsilon=None, delta=1e-6, mechanisms=(Gaussian(name="model", noise_multiplier=0),)
)


@functools.cache
def small_plan(unit):
    mechanisms = (
        Fixed(name="count", epsilon=0.1),
        Gaussian(name="model", noise_multiplier=2.0, sample_rate=0.2, steps=4),
    )
    return Plan(unit=unit, epsilon=total_epsilon(mechanisms, 1e-6), delta=1e-6, mechanisms=mechanisms)


def chunk(level="trajectory", seed=0, layout=LAYOUT):
    random = np.random.default_rng(seed)
    lengths = np.array([3, 1, 4] if level == "trajectory" else [1] * 8)
    states = random.normal(size=(9, len(layout.observations))).astype(np.float32)
    actions = random.uniform(-1, 1, (8, len(layout.actions))).astype(np.float32)
    if layout.actions[0].kind == "category":
        actions = (actions > 0).astype(np.float32)
    rewards, ended = random.normal(size=8).astype(np.float32), np.arange(len(lengths)) == 0
    return Episodes(layout, states[:-1], actions, rewards, states[1:], lengths, ended, lengths > 0)


def save_model(folder):
    save_file({"weight": np.ones((2, 2), np.float32)}, folder / "model.safetensors")
    (folder / "model.json").write_text('{"format": 1}')


def provenance(level="trajectory", **changes):
    parts = {"plan": small_plan(level), "layout": LAYOUT, "run_id": "r1", "steps_per_episode": 40.2}
    return Provenance(level=level, **parts | changes)


def make_release(run, level="trajectory", **changes):
    origin = provenance(level, **changes)
    write_release(run / "release", origin, (chunk(level, i, origin.layout) for i in range(2)), save_model)
    return run / "release"


def edit_label(release, change):
    label = json.loads((release / "privacy.json").read_text())
    change(label)
    (release / "privacy.json").write_text(json.dumps(label))


def rehash(release, name):
    edit_label(release, lambda label: label["files"].update({name: sha256(release / name)}))


def tree(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
