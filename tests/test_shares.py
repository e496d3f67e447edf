"""The correction of shares, on a pilot that takes its first action more often than the data does."""

from dataclasses import replace

import numpy as np
import pytest
import toy

from privorl.config import Config
from privorl.data.episodes import Episodes
from privorl.data.layout import Column, Layout, numbers
from privorl.method.marginals import correct, measure_marginals
from privorl.model.encoding import Encoding, Scale
from privorl.model.generator import Featurizer, Generator

MACHINE = numbers("state", 2)
PATIENT = (Column(name="dose"), Column(name="ward", kind="category", values=(0, 1)))


def first_actions_offset(state, values, level="trajectory", length=20):
    layout = Layout(observations=state, actions=(Column(name="a", kind="category", values=range(values)),))
    steps, no = 200 * length, np.zeros(200, bool)
    # Each episode keeps to one action, so its last step, which is counted apart, has the same shares.
    even = np.arange(steps, dtype=np.float32)[:, None] // length % values
    states = np.zeros((steps, 2), np.float32)
    data = Episodes(layout, states, even, states[:, 0], states, np.full(200, length), no, ~no)
    lengths = ((0.0, 0.0),) * (length - 1) + ((0.0, 1.0),)
    sizes = (
        {"lengths": lengths, "steps_per_unit": length, "most_steps": length} if level == "trajectory" else {}
    )
    encoding = Encoding(layout=layout, scales=(Scale(),) * 4, **sizes)
    model = Generator(Featurizer(encoding, Config(level=level, **toy.TINY)))
    targets = measure_marginals(model, toy.curator(data, level, noise=1e-3, count=200))
    correct(model, replace(data, actions=even * (np.arange(steps)[:, None] >= steps / 2)), targets, 1.0)
    # The three ways to end come first.
    return model.step.offsets[0, 3].item()


def test_a_machines_few_actions_get_no_offset_since_feedback_would_turn_it_into_drift():
    assert first_actions_offset(MACHINE, 2) == 0


@pytest.mark.parametrize(
    ("state", "values", "options"),
    [(PATIENT, 2, {}), (MACHINE, 10, {}), (MACHINE, 2, {"level": "transition"}), (MACHINE, 2, {"length": 4})],
)
def test_other_actions_move_by_the_log_ratio_of_their_shares(state, values, options):
    real, drawn = 1 / values, 0.5 + 0.5 / values
    assert first_actions_offset(state, values, **options) == pytest.approx(np.log(real / drawn), abs=0.03)
