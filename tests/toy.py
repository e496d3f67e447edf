"""Small generated data, and trainers on it that need no calibration."""

import multiprocessing
import secrets
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch

from privorl.config import Config
from privorl.data.episodes import Episodes, concatenate
from privorl.data.layout import Column, Layout
from privorl.method.mechanism import Context
from privorl.method.training import model_objective
from privorl.model.encoding import Encoding, Scale
from privorl.model.generator import Featurizer, Generator
from privorl.model.optimiser import Optimiser
from privorl.model.random import Seeded
from privorl.privacy.curator import Curator
from privorl.privacy.dpsgd import DpSgd
from privorl.privacy.plan import Gaussian, Plan
from privorl.privacy.selection import Selection
from privorl.privacy.units import Units
from privorl.runtime.checkpoints import Checkpoints
from privorl.runtime.cluster import Cluster

TINY = {"width": 16, "depth": 1, "rows": 256, "sampler_steps": 2, "effort": 1, "pretraining": 1, "critic": 1}
TINY |= {"warm_start": 0}
LAYOUT = Layout(
    observations=(
        Column(name="x"),
        Column(name="y", missing=True),
        Column(name="room", kind="category", values=(0, 1, 2)),
    ),
    actions=(Column(name="push", low=-1, high=1), Column(name="gear", kind="category", values=(0, 1))),
)
ENCODING = Encoding(
    layout=LAYOUT,
    scales=(Scale(low=-9, high=9, carry=1, change=0.3, sticky=True), *[Scale(low=-9, high=9)] * 5),
    lengths=((0.1, 0.1),) * 5,
    steps_per_unit=6,
    most_steps=12,
)
# A level and a unit.
KINDS = [
    ("transition", "transition"),
    ("trajectory", "trajectory"),
    ("transition", "person"),
    ("trajectory", "person"),
]


def walks(count, seed=0, lengths=None):
    """Random walks, by default of two to eight steps."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(2, 9, count) if lengths is None else np.broadcast_to(lengths, count).copy()
    steps = lengths.sum()
    actions = np.column_stack([rng.uniform(-1, 1, steps), rng.integers(2, size=steps)])
    states = np.column_stack([rng.normal(size=(steps, 2)), rng.integers(3, size=steps)])
    after = np.roll(states, -1, 0)
    after[np.cumsum(lengths) - 1, :2] = rng.normal(size=(count, 2))
    arrays = (x.astype(np.float32) for x in (states, actions, rng.random(steps), after))
    return Episodes(LAYOUT, *arrays, lengths, rng.random(count) < 0.5, np.ones(count, bool))


def filled(data, value):
    """The same episodes with one value in every number column."""
    states, actions = data.observations.copy(), data.actions.copy()
    states[:, :2], actions[:, 0] = value, value
    after = states * np.array([-1, 1, 1], np.float32)
    rewards = np.full_like(data.rewards, value)
    return replace(data, observations=states, actions=actions, rewards=rewards, next_observations=after)


def neighbours(unit, extra, place=5, count=12):
    """A data set, and the same with `extra` as one more unit. Every other person has two episodes."""
    base = walks(count, lengths=1 if unit == "transition" else None)
    place *= 2
    parts = [base.select(np.arange(place)), extra, base.select(np.arange(place, count))]
    larger = concatenate(parts)
    if unit != "person":
        return base, larger
    people = np.arange(count) // 2
    joined = np.concatenate([people[:place], np.full(len(extra), place // 2), people[place:] + 1])
    return replace(base, people=people), replace(larger, people=joined)


def seed_noise(patch):
    """What the `seeded_noise` fixture does, for a fixture that outlives one test."""
    rng = np.random.default_rng(0)

    def noisy_count(count, step):
        return count + round(rng.laplace(0, 1 / step.epsilon))

    patch.setattr("privorl.privacy.noise.os", SimpleNamespace(urandom=rng.bytes))
    # OpenDP takes no seed.
    patch.setattr("privorl.privacy.selection._noisy_count", noisy_count)
    patch.setattr(secrets, "randbelow", lambda limit: int(rng.integers(limit)))


def curator(data, unit, noise=0.0, rate=1.0, count=12, folder=None, steps=1000):
    """`count` stands for the noisy count."""
    names = ("ranges", "lengths", "laws", "world-model", "shares", "tables")
    names += ("rules", "calibration", "analyses")
    mechanisms = [Gaussian(name=name, noise_multiplier=noise) for name in names]
    mechanisms.append(Gaussian(name="model", noise_multiplier=noise, sample_rate=rate, steps=steps))
    plan = Plan(unit=unit, epsilon=1.0, delta=1e-6, mechanisms=mechanisms)
    selection = Selection(count=count, layout=data.layout, plan=plan)
    return Curator.following(selection, data, Checkpoints(folder, Cluster()))


def context(model):
    """For a stage that asks the curator nothing."""
    return Context(curator(walks(12), "trajectory"), model.featurizer.config, Seeded(0))


def network(kind, level, device="cpu", **settings):
    """With weights at which no layer's gradient is zero."""
    module = kind(Featurizer(ENCODING, Config(level=level, **TINY | settings), device))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.copy_(0.2 * torch.randn(parameter.shape, generator=generator))
    return module


def trainer(data, level, unit, noise=0.0, rate=1.0, count=12, cluster=None, **settings):
    cluster = cluster or Cluster()
    module = network(Generator, level, cluster.device, **settings)
    objective = model_objective(module, rate * count)
    mechanism = Gaussian(name="model", noise_multiplier=noise, sample_rate=rate, steps=1000)
    return DpSgd(module, objective, Optimiser(module, 8e-3), mechanism, Units(data, unit), count, cluster)


class SameDraws:
    """Gives every unit the same draws in every batch, so that sums over different batches can be compared."""

    def __init__(self, device="cpu"):
        self.device = device

    def _each(self, draw, shape):
        one = draw(shape[1:], generator=torch.Generator().manual_seed(len(shape)))
        return one.expand(shape).clone().to(self.device)

    def uniform(self, *shape):
        return self._each(torch.rand, shape)

    def normal(self, *shape):
        return self._each(torch.randn, shape)

    def fractions(self, *shape):
        return self.uniform(*shape).cpu().double().numpy()


def fixed_sum(trainer, units=None):
    """The clipped sum of the given units, or of all, under SameDraws."""
    secret, trainer.stream = trainer.stream, SameDraws(trainer.cluster.device)
    total = trainer.clipped_sum(np.arange(len(trainer.units)) if units is None else units)
    trainer.stream = secret
    return total


def write_npz(path, data):
    """A flat file whose discrete action is not declared."""
    arrays = {
        "observations": data.observations[:, :2],
        "next_observations": data.next_observations[:, :2],
        "actions": data.actions[:, 1].astype(np.int64),
        "rewards": data.rewards,
        "terminals": data.at_ends(data.terminated),
    }
    np.savez(path, **arrays, episode_lengths=data.lengths)
    return path


def write_config(path, **settings):
    path.write_text("".join(f"{name} = {value}\n" for name, value in (TINY | settings).items()))
    return path


def start(function, *arguments):
    """A real process. It is forked from a server that has paid for the imports once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "privorl.run.synthesize",
            "privorl.cli",
            "opacus",
            "opendp.prelude",
            "torch._dynamo",
            "minari",
            "pytest",
        ]
    )
    process = context.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process
