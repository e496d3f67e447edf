"""Verify's account of the weights, against the networks themselves."""

import numpy as np
import pytest
from release_parts import provenance

from privorl.config import DENOISERS, make_config
from privorl.data.layout import Column, Layout
from privorl.model.discriminator import Discriminator
from privorl.model.encoding import Encoding, Scale
from privorl.model.generator import Featurizer, Generator
from privorl.release.model import open_model
from privorl.release.networks import save_model
from privorl.sampling.output import Trained


def random_model(random):
    def flip():
        return bool(random.integers(2))

    def column(name, static=False):
        kind = str(random.choice(["number", "integer", "category"]))
        values = tuple(range(random.integers(20))) if kind == "category" else ()
        return Column(name=name, kind=kind, values=values, missing=flip(), static=static)

    def scale():
        atoms, radix = (0.0, 0.5)[: random.integers(3)], random.choice([None, None, 3])
        return Scale(atoms=atoms, continuous=flip() or flip(), sticky=flip(), radix=radix)

    layout = Layout(
        observations=tuple(column(f"s{n}", flip()) for n in range(random.choice([0, 1, 4, 12]))),
        actions=tuple(column(f"a{n}") for n in range(random.integers(4))),
    )
    lengths = ((0.0, 0.25),) * random.integers(1, 5)
    scales, memory = tuple(scale() for _ in layout.columns), [None, (), (0.0, 0.6)][random.integers(3)]
    encoding = Encoding(layout=layout, scales=scales, lengths=lengths, memory=memory)
    level = str(random.choice(["transition", "trajectory", "trajectory"]))
    settings = {"width": 16, "depth": int(random.integers(1, 3)), "frequencies": int(random.integers(6))}
    settings |= {"denoiser": str(random.choice(list(DENOISERS))), "history": flip(), "staged": flip()}
    settings["horizon"] = 4 if level == "trajectory" and flip() else 1
    featurizer = Featurizer(encoding, make_config(level, settings))
    critic = Discriminator(featurizer) if layout.observations and flip() else None
    return Trained(Generator(featurizer), discriminator=critic)


@pytest.mark.parametrize("seed", range(60))
def test_the_weights_of_any_model_are_those_that_verify_expects(tmp_path, seed):
    trained = random_model(np.random.default_rng(seed))
    save_model(tmp_path, trained, provenance())
    assert open_model(tmp_path).layout == trained.model.featurizer.encoding.layout
