import numpy as np
import pytest
import torch
import toy
from scipy import stats

from privorl.config import Config
from privorl.method import curiosity
from privorl.method.pretraining import learn_public
from privorl.model import edm, fragments
from privorl.model.conditional import ConditionalDiffusion, ConditionalModel, draw
from privorl.model.critic import TableCritic
from privorl.model.discriminator import Discriminator
from privorl.model.fragments import FragmentDataset
from privorl.model.generator import Generator
from privorl.model.mlp import FoldedMlp
from privorl.model.optimiser import Optimiser
from privorl.model.random import Seeded
from privorl.model.tables import Table
from privorl.sampling import rewinding, sampler
from privorl.sampling.output import sample
from privorl.sampling.pilot import draw_pilot
from privorl.sampling.transitions import _without_strays


@pytest.mark.parametrize(("solver", "steps"), [(edm.multistep, 12), (edm.heun, 32)])
def test_samplers_draw_a_known_mixture_given_its_exact_denoiser(solver, steps):
    deviation, centre = 0.5, 0.8

    def network(y, angle):
        x, variance = y / np.cos(angle), deviation**2 + np.tan(angle) ** 2
        mean = centre * torch.tanh(centre * x / variance)
        return mean, torch.full_like(x, np.log(deviation) / 2), 0 * x

    drawn = solver(network, Seeded(0).normal(20_000, 1, 1, 1), edm.schedule(steps)).flatten()
    truth = lambda x: (stats.norm.cdf(x, centre, deviation) + stats.norm.cdf(x, -centre, deviation)) / 2  # noqa: E731
    assert stats.kstest(drawn, truth).statistic < 0.02


def test_sampling_builds_the_links_that_training_does(monkeypatch):
    # Running sums are carried from one chunk of rows to the next.
    monkeypatch.setattr(fragments, "CHUNK_ROWS", 2)
    model, seen = toy.network(Generator, "trajectory"), []
    original = model.step.sample
    monkeypatch.setattr(model.step, "sample", lambda *given: seen.append(given[:2]) or original(*given))
    for seed in range(5):
        seen.clear()
        episode = sample(model, None, 1, Seeded(seed)).episodes
        examples = FragmentDataset(episode, model.featurizer).batch(np.arange(episode.steps)[:, None]).steps
        links, previous = (torch.cat(part) for part in zip(*seen, strict=True))
        torch.testing.assert_close(examples.link[:, 0], links, atol=0.01, rtol=0.01)
        assert (examples.previous[:, 0, 0] == previous).all()


@pytest.mark.parametrize(
    "settings", [{}, {"horizon": 3}, *({"horizon": 3, "denoiser": name} for name in ("transformer", "unet"))]
)
def test_episodes_are_linked_and_have_the_noisy_lengths_and_endings(settings):
    model = toy.network(Generator, "trajectory", **settings)
    # The histogram may not overrule a network that is sure of its endings, as random weights can be.
    model.step.head_last.weight.data *= 0.3
    data = draw_pilot(model, 2500, Seeded(0)).episodes
    found = np.bincount(2 * (data.lengths - 1) + data.terminated) / len(data)
    np.testing.assert_allclose(found, 0.1, atol=0.025)
    inside = ~data.at_ends(True)[:-1]
    np.testing.assert_array_equal(data.next_observations[:-1][inside], data.observations[1:][inside])


@pytest.mark.parametrize("level", ["transition", "trajectory"])
def test_drawing_never_changes_a_model(level):
    model = toy.network(Generator, level)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    fitted = draw_pilot(model, 50, Seeded(0)).model
    sample(model, table_that_wants(model, -0.5), 50, Seeded(0))
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert bool(fitted.hazard_offsets.any()) == (level == "trajectory")


def discriminator_that_wants(model, least):
    discriminator = Discriminator(model.featurizer)
    discriminator.logits = lambda states: states[:, 0].float()
    discriminator.floor.fill_(least)
    discriminator.edges.fill_(least)
    discriminator.ratios[0] = 0
    return discriminator


def table_that_wants(_, least):
    knots = [[least, least + 1e-3]]
    return TableCritic([Table(columns=[0], knots=knots, shares=[0, 1], noise=0, chances=[0, 1])])


# Models of earlier releases hold a discriminator.
each_critic = pytest.mark.parametrize("critic_that_wants", [table_that_wants, discriminator_that_wants])


@each_critic
@pytest.mark.parametrize("level", ["transition", "trajectory"])
def test_the_critic_removes_the_states_that_it_rules_out(level, critic_that_wants):
    model = Generator(toy.network(Generator, level, effort=10).featurizer)
    unchecked, model = draw_pilot(model, 300, Seeded(0))
    assert (unchecked.observations[:, 0] < -0.5).mean() > 0.2
    draw = sample(model, critic_that_wants(model, -0.5), 300, Seeded(0))
    assert len(draw.episodes) == 300 and draw.forced == 0
    assert draw.episodes.observations[:, 0].min() >= -0.5


def test_an_episode_that_is_stuck_starts_afresh(monkeypatch):
    model = Generator(toy.network(Generator, "trajectory", effort=2).featurizer)
    discriminator, starts = Discriminator(model.featurizer), sampler.draw_starts
    # The start at 8 passes, and no step from it does.
    discriminator.allows = lambda states, _: (states[:, 0] < 6) | (states[:, 0] == 8)

    def some_stuck(*given, **named):
        states = starts(*given, **named)
        states[10::10, 0] = 8
        return states

    monkeypatch.setattr(sampler, "draw_starts", some_stuck)
    model.step.offsets[:, sum(model.step.sizes[:2])] = -100  # x never stays as it is
    draw = sample(model, discriminator, 100, Seeded(0))
    assert (
        draw.forced == 0 and np.delete(draw.episodes.observations[:, 0], draw.episodes.offsets[:-1]).max() < 6
    )
    monkeypatch.setattr(rewinding, "MOST_RESTARTS", 0)
    assert sample(model, discriminator, 100, Seeded(0)).forced >= 5


@pytest.mark.slow
@each_critic
@pytest.mark.parametrize("level", ["transition", "trajectory"])
def test_a_critic_that_rejects_everything_costs_bounded_work_and_is_reported(level, critic_that_wants):
    model = toy.network(Generator, level, effort=2)
    draw = sample(model, critic_that_wants(model, 1e9), 50, Seeded(0))
    assert len(draw.episodes) == 50 and 50 <= draw.forced <= draw.episodes.steps


@pytest.mark.parametrize("level", ["transition", "trajectory"])
@pytest.mark.parametrize("rate", [0, 0.25])
def test_curiosity_samples_enter_every_batch_at_the_configured_rate(level, rate, monkeypatch):
    monkeypatch.setattr(curiosity, "POOL_STEPS", 200)
    model, shares = toy.network(Generator, level, curiosity=rate, steps=3), []
    # Every public row has the same push, which the model's own samples do not.
    marked = toy.filled(toy.walks(50), 0.123)
    forward = Generator.forward

    def watched(self, batch, random):
        shares.append(float((batch.steps.values[:, 0, 0, 0] != 0.123).float().mean()))
        return forward(self, batch, random)

    monkeypatch.setattr(Generator, "forward", watched)
    learn_public(toy.context(model), model, marked)
    assert shares == [rate] * 3


def test_curiosity_finds_unfamiliar_samples_novel():
    explorer = curiosity.Curiosity(toy.network(Generator, "transition"), 10, Seeded(0))
    familiar = Seeded(1).normal(1000, 4)
    explorer._learn(familiar)
    assert explorer.novelty(familiar + 4).median() > explorer.novelty(familiar).quantile(0.95)


def test_only_an_earlier_model_drops_stray_states_and_a_tail_beyond_the_span_stays():
    states = torch.zeros(1000, 3)
    states[:2, 0], states[100:200, 1] = 5, -5
    scale = toy.ENCODING.scales[1].model_copy(update={"span": (-1, 1)})
    earlier = toy.ENCODING.model_copy(update={"scales": (scale,) * 6})
    assert torch.equal(_without_strays(states, earlier), states[2:])
    assert torch.equal(_without_strays(states, earlier.model_copy(update={"keeps_strays": True})), states)


@pytest.mark.parametrize("horizon", [1, 2])
def test_classes_are_drawn_from_the_logits_that_were_trained(horizon, monkeypatch):
    part = ConditionalModel(4, [], [3, 2, 5], Config(level="trajectory", horizon=horizon), ends=True)
    random, seen = Seeded(0), []
    for weights in part.parameters():
        weights.data = 0.3 * random.normal(*weights.shape)
    monkeypatch.setattr("privorl.model.conditional.draw", lambda x, u: seen.append(x) or draw(x, u))
    link, previous = random.normal(9, 4), (2 * random.uniform(9, 3)).long()
    classes = part.sample(link, previous, random)[1][:, None]
    before = torch.cat([previous[:, None, None], classes[:, :, :-1]], 2)
    for variable in range(3):
        shown = classes.masked_fill(torch.arange(3) >= variable, -1)
        logits = part._logits(part._head_context(link[:, None]), shown, before, slice(None))
        torch.testing.assert_close(
            torch.stack(seen[variable::3], 1), logits[:, 0].split(part.sizes, -1)[variable]
        )


@pytest.mark.parametrize("link", [0, 4])
@pytest.mark.parametrize("depth", [1, 3])
@torch.no_grad()
def test_the_samplers_denoiser_is_the_one_that_was_trained(link, depth):
    stage, random = ConditionalDiffusion(link, 3, 2, Config(depth=depth), steps=True), Seeded(0)
    for weights in stage.parameters():
        weights.data = 0.2 * random.normal(*weights.shape)
    links, given, y = random.normal(9, link), random.normal(9, 2), random.normal(3, 9)
    folded = FoldedMlp(stage.denoiser, stage.link, stage.fourier, links, given)
    trained = stage._network(links[:, None], given[:, None, None])
    for angle in edm.schedule(4):
        sigma = torch.full((1, 1, 1, 1), np.tan(angle))
        expected = edm.denoise(trained, y.T[:, None, None] / np.cos(angle), sigma)[:, 0, 0]
        torch.testing.assert_close(edm._denoise_at(folded, y, angle).T, expected, atol=1e-4, rtol=1e-4)


def test_soap_solves_an_ill_conditioned_problem_that_adam_does_not_and_resumes_from_its_state():
    torch.manual_seed(0)
    inputs = torch.randn(256, 12) * torch.logspace(0, -1.5, 12) @ torch.linalg.qr(torch.randn(12, 12))[0]
    targets = inputs @ torch.randn(12, 3)

    def error(soap, pause=None):
        torch.manual_seed(1)
        optimiser = Optimiser(layer := torch.nn.Linear(12, 3), 0.05, soap=soap)
        for step in range(300):
            if step == pause:
                stored, optimiser = (
                    optimiser.state,
                    Optimiser(layer := torch.nn.Linear(12, 3), 0.05, soap=soap),
                )
                for name, tensor in optimiser.state.items():
                    tensor.copy_(stored[name])
            (loss := (layer(inputs) - targets).square().mean()).backward()
            optimiser.step(step, 300)
        return loss.item()

    assert error(True) == error(True, pause=37) < error(False) / 10
