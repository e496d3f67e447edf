"""Small releases, written by the real writers, for the tests of writing, verifying and publishing."""

import functools
import json

import numpy as np

from privorl.config import make_config
from privorl.data.episodes import Episodes
from privorl.data.layout import Layout, numbers
from privorl.model.encoding import Encoding, Scale
from privorl.model.generator import Featurizer, Generator
from privorl.privacy.plan import Fixed, Gaussian, Plan, total_epsilon
from privorl.release.label import Provenance
from privorl.release.networks import save_model
from privorl.release.write import write_release
from privorl.runtime.files import sha256
from privorl.sampling.output import Trained

LAYOUT = Layout(observations=numbers("position", 3), actions=numbers("push", 2, -1, 1))
PURPOSES = {"model": "Trains the model.", "ranges": "Finds the ranges.", "unplanned": "Never runs."}
NOT_PRIVATE = Plan(
    unit="trajectory", epsilon=None, delta=1e-6, mechanisms=(Gaussian(name="model", noise_multiplier=0),)
)


@functools.cache
def small_plan(unit):
    mechanisms = (
        Fixed(name="count", epsilon=0.1),
        Gaussian(name="model", noise_multiplier=2.0, sample_rate=0.2, steps=4),
        *(Gaussian(name=name, noise_multiplier=30) for name in ("ranges", "shares", "lengths")),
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


def config(level):
    return make_config(level, {"width": 8, "depth": 1}, steps=4)


def saver(origin):
    """Saves an untrained model that fits."""
    scales, each = (Scale(),) * len(origin.layout.columns), origin.episodes_per_unit or 1
    encoding = Encoding(layout=origin.layout, scales=scales, episodes_per_unit=each)
    trained = Trained(Generator(Featurizer(encoding, config(origin.level))))
    return lambda folder: save_model(folder, trained, origin)


def provenance(level="trajectory", **changes):
    parts = {"plan": small_plan(level), "layout": LAYOUT, "run_id": "r1", "purposes": PURPOSES}
    parts |= {"settings": config(level).model_dump(), "reading": {"format": "flat arrays", "ends": "flags"}}
    return Provenance(level=level, **parts | changes)


def make_release(run, level="trajectory", **changes):
    origin = provenance(level, **changes)
    write_release(run / "release", origin, (chunk(level, i, origin.layout) for i in range(2)), saver(origin))
    return run / "release"


def edit_label(release, change):
    label = json.loads((release / "privacy.json").read_text())
    change(label)
    (release / "privacy.json").write_text(json.dumps(label))


def rehash(release, name):
    edit_label(release, lambda label: label["files"].update({name: sha256(release / name)}))


def tree(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
