"""Dynamics that fit single steps and still run away are shrunk, and sound ones are left alone."""

import numpy as np
import pytest
import toy
from scipy.signal import lfilter

from privorl.config import make_config
from privorl.data.episodes import Episodes
from privorl.data.layout import Layout, numbers
from privorl.method.encoding.measure import complete_encoding
from privorl.method.mechanism import Context
from privorl.method.tables.measure import measure_tables
from privorl.method.warm_start import fit_world, matched_rollouts
from privorl.method.world.linear import Basis
from privorl.method.world.regression import NumberRegression
from privorl.method.world.rollouts import rollouts
from privorl.method.world.stability import stabilised
from privorl.method.world.terms import Terms
from privorl.model.random import Seeded

pytestmark = pytest.mark.usefixtures("seeded_noise")


@pytest.mark.parametrize("seed", range(5))
def test_shrinking_removes_weights_that_cancel_and_keeps_each_limit(seed):
    rng = np.random.default_rng(seed)
    inputs = 0.3 * rng.standard_normal((4000, 1)) + 0.002 * rng.standard_normal((4000, 2))
    terms = Terms(Basis(np.ones(2, bool), 2), inputs, 2)
    terms.factors = terms.basis.linear(2)
    features = terms.expand(inputs)
    terms.white = np.linalg.inv(np.linalg.cholesky(features.T @ features / len(inputs))).T
    terms.weights = np.array([[5.0, 5.0], [4.0, 4.0], [-3.0, -3.0]])
    shrunk = terms.shrunk(np.array([0.02, 0.0]))
    assert (features @ (shrunk - terms.weights))[:, 0].std() <= 0.02
    # The twins share their sum, and the constant is no weight to shrink.
    assert shrunk[:, 0] == pytest.approx([5, 0.5, 0.5], abs=0.05)
    assert shrunk[:, 1].tolist() == [5, 4, -3]


def test_a_whitening_that_noise_has_flattened_still_gives_weights():
    terms = Terms(Basis(np.ones(2, bool), 2), np.zeros((1, 2)), 1)
    terms.factors, terms.weights = terms.basis.linear(2), np.array([[1.0], [2.0], [3.0]])
    terms.white = np.array([[1.0, 0, 0], [0, 1, 1], [0, 1, 1]])
    assert terms.shrunk(np.array([1e-9])) == pytest.approx(terms.weights)


def twins(count=1500, length=30):
    """Two readings of one pushed and damped number."""
    rng = np.random.default_rng(0)
    pushes = rng.uniform(-1, 1, (count, length + 1))
    path = lfilter([0, 1], [1, -0.8], 0.2 * pushes + 0.15 * rng.standard_normal(pushes.shape))
    states = path[..., None] + 0.01 * rng.standard_normal((*path.shape, 2))
    before, after = states[:, :-1].reshape(-1, 2), states[:, 1:].reshape(-1, 2)
    layout = Layout(observations=numbers("at", 2), actions=numbers("push", 1, -1, 1))
    push, never = pushes[:, :-1].reshape(-1, 1), np.zeros(count, bool)
    return Episodes(layout, before, push, push[:, 0], after, np.full(count, length), never, ~never)


@pytest.mark.slow
@pytest.mark.parametrize("planted", [6.0, 0.0])
def test_rollouts_keep_to_the_data_although_cancelling_weights_are_planted(planted, monkeypatch):
    spread = NumberRegression._spread

    def with_fault(regression):
        if regression.robust:
            terms = regression.terms
            gap = regression.reference[:, 0] - regression.reference[:, 1]
            own = np.linalg.lstsq(terms.expand(regression.reference), gap)[0]
            terms.weights = terms.weights + planted * np.outer(own, [1, -1])
        return spread(regression)

    monkeypatch.setattr(NumberRegression, "_spread", with_fault)
    data, rng = twins(), np.random.default_rng(0)
    curator = toy.curator(data, "trajectory", 1.0, count=len(data))
    tuning = {"world-model": {"rows": 10_000, "imitation": 2}, "laws": {"share": 0}}
    config = make_config("trajectory", {"tuning": tuning})
    run, encoding = Context(curator, config, Seeded(0)), complete_encoding(curator, config)
    world, tables = fit_world(run, encoding)(), measure_tables(run, encoding, lambda: data)

    plain, usual = rollouts(world, 300, rng), matched_rollouts(world, tables, config, 300)[0]
    real = np.median(abs(data.observations))
    assert (np.median(abs(plain.observations)) > 2 * real) == bool(planted)
    assert (stabilised(world, tables) is world) == (not planted)
    # A critic alone would keep to the data by cutting its 30 steps to about 3.
    assert usual.lengths.mean() > 15
    assert np.median(abs(usual.observations)) == pytest.approx(real, rel=0.2)
