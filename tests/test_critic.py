"""The critic: its chances, its fence, and the checks that undo a correction which does harm."""

from dataclasses import replace

import numpy as np
import pytest
import toy
from plane import backwards, on_the_plane

from privorl.config import make_config
from privorl.method.tables.match import fenced, is_no_worse, match_tables, refitted, shows_walls
from privorl.method.world.rollouts import Rollouts
from privorl.model.critic import TableCritic
from privorl.model.generator import Featurizer, Generator
from privorl.model.random import Seeded
from privorl.model.tables import Grid, Table, voters
from privorl.sampling.output import sample
from privorl.sampling.pilot import draw_pilot


def test_an_empty_region_is_closed_and_a_thin_one_that_noise_hides_is_not():
    rng, axis = np.random.default_rng(0), np.linspace(-1, 1, 48)

    def strips(*counts):
        """Rows in the left, middle and right thirds of the plane."""
        at = rng.uniform(-1, 1, (sum(counts), 2))
        at[:, 0] = at[:, 0] / 3 + np.repeat([-2 / 3, 0, 2 / 3], counts)
        return on_the_plane(np.stack([at, at], 1), 0 * at[:, None])

    grid, real = Grid(columns=(0, 1), knots=[axis.tolist()] * 2), strips(90_000, 10_000, 0)
    exact = grid.votes(*voters(real, False)).sum(0) / real.steps
    thin, empty = np.repeat(abs(axis) < 0.25, 48), np.repeat(axis > 0.42, 48)
    # A sixth of the thin knots come out below zero.
    noise = exact[thin].mean()
    table = Table(**dict(grid), shares=exact + rng.normal(0, noise, grid.size), noise=noise)
    (fitted,) = refitted([table], strips(90_000, 10_000, 10_000), make_config("transition"), True)
    chances = np.array(fitted.chances)
    assert chances[thin].mean() > 0.85 and (chances[thin] < 0.2).mean() < 0.03
    assert chances[empty].mean() < 0.35

    # A few strays could be as common among real episodes, unseen. A fifth of the samples could not.
    config = make_config("transition")
    precise = Table(**dict(grid), shares=exact + rng.normal(0, noise / 2, grid.size), noise=noise / 2)
    assert not shows_walls([precise], strips(90_000, 10_000, 1000), config)
    assert shows_walls([precise], strips(70_000, 10_000, 20_000), config)


def test_leaving_a_wall_outweighs_a_larger_shift_among_real_places():
    def at(*counts):
        places = np.repeat([[-1.0, -1], [-1, 1], [1, 1]], counts, 0)
        return on_the_plane(np.stack([places, places], 1), 0 * places[:, None])

    table = Table(columns=(0, 1), knots=[[-1, 1]] * 2, shares=[0.5, 0.5, 0, 0], noise=0, chances=[1, 1, 0, 0])
    through_the_wall, config = at(4500, 4500, 1000), make_config("transition")
    assert is_no_worse([table], at(6500, 3500, 0), through_the_wall, toy.ENCODING, config)
    assert not is_no_worse([table], at(9000, 1000, 0), through_the_wall, toy.ENCODING, config)


def test_a_correction_that_cuts_out_the_endings_is_undone():
    places = np.random.default_rng(0).uniform(-1, 1, (200, 3, 2))
    cut = on_the_plane(places, 0 * places[:, 1:])
    falling = replace(cut, terminated=np.ones(len(cut), bool))
    table = Table(columns=[0], knots=[[-1, 1]], shares=[0.5, 0.5], noise=0)
    encoding = toy.ENCODING.model_copy(update={"lengths": ((0.0, 0.0), (1.0, 0.0))})
    assert not is_no_worse([table], cut, falling, encoding, make_config("trajectory"))
    assert is_no_worse([table], falling, cut, encoding, make_config("trajectory"))


@pytest.mark.parametrize(("lost", "kept"), [(0.05, True), (0.5, False)])
def test_many_better_tables_do_not_make_up_for_lost_endings(lost, kept):
    def episodes(place, ending):
        places = np.full((200, 3, 2), place)
        return replace(on_the_plane(places, 0 * places[:, 1:]), terminated=np.arange(200) < 200 * ending)

    tables = [Table(columns=[0], knots=[[-1, 1]], shares=[0.5, 0.5], noise=0)] * 50
    encoding = toy.ENCODING.model_copy(update={"lengths": ((0.0, 0.0), (1.0, 0.0))})
    after, before = episodes(0.0, 1 - lost), episodes(1.0, 1)
    assert is_no_worse(tables, after, before, encoding, make_config("trajectory")) == kept


def test_an_episode_that_cannot_keep_inside_a_fence_ends_there():
    model = Generator(toy.network(Generator, "trajectory", effort=1).featurizer)
    table = Table(columns=[0], knots=[[-9, 0, 9]], shares=[0.3, 0.4, 0.3], noise=0, fence=(-9, -0.2))
    drawn = sample(model, TableCritic.if_any([table]), 300, Seeded(1))
    data = drawn.episodes
    later = np.delete(data.observations[:, 0], data.offsets[:-1])
    assert drawn.forced and len(data) == 300 and len(later) > 100
    assert later.max() <= -0.2


def test_a_fence_invents_no_termination_where_all_real_episodes_terminate():
    model = toy.network(Generator, "trajectory", effort=1)
    lengths = ((0.0, 0.0),) * 19 + ((1.0, 0.0),)
    encoding = model.featurizer.encoding.model_copy(update={"lengths": lengths, "returns": ((), (1.0,))})
    model = Generator(Featurizer(encoding, model.featurizer.config))
    table = Table(columns=[0], knots=[[-9, 0, 9]], shares=[0.3, 0.4, 0.3], noise=0, fence=(-0.12, 0.12))
    drawn = sample(model, TableCritic.if_any([table]), 100, Seeded(1))
    early = drawn.episodes.lengths < 20
    assert early.sum() > 20 and not drawn.episodes.terminated[early].any() and drawn.forced > 0


def test_a_fence_keeps_episodes_within_a_tables_knots_and_the_known_states():
    model = Generator(toy.network(Generator, "trajectory", effort=30).featurizer)
    table = Table(columns=[0], knots=[[-1, 0, 1]], shares=[0.3, 0.4, 0.3], noise=0)
    limited = fenced(table, np.array([[1.5, 9, 0], [np.nan, -9, 0]]))
    assert limited.fence == (-1, 1.5)
    free, held = (
        sample(model, critic, 200, Seeded(1)).episodes.observations[:, 0]
        for critic in (None, TableCritic.if_any([limited]))
    )
    assert ((free < -1) | (free > 1.5)).mean() > 0.1 and ((held < -1) | (held > 1.5)).mean() < 0.005
    assert (held > 1).any()


@pytest.mark.parametrize("level", ["transition", "trajectory"])
def test_a_correction_is_kept_only_if_the_match_gets_no_worse(level, monkeypatch):
    model = Generator(toy.network(Generator, level, effort=10, steps=10).featurizer)
    pilot, grid = (
        draw_pilot(model, 400, Seeded(0)),
        Grid(columns=[0], knots=[np.linspace(-3, 3, 13).tolist()]),
    )
    # The real data is as the model's, but has no negative x.
    real = replace(pilot.episodes, observations=np.abs(pilot.episodes.observations))
    votes = grid.votes(*voters(real, level == "trajectory")).sum(0)
    tables = (Table(**dict(grid), shares=votes / votes.sum(), noise=0),)

    critic = TableCritic.if_any(match_tables(toy.context(model), pilot, tables, None))
    before, after = (sample(pilot.model, each, 400, Seeded(1)).episodes for each in (None, critic))
    assert (before.observations[:, 0] < -0.5).mean() > 0.2 > 0.02 > (after.observations[:, 0] < -0.5).mean()

    monkeypatch.setattr("privorl.method.tables.match.refitted", backwards)
    assert match_tables(toy.context(model), pilot, tables, None) == tables


@pytest.mark.parametrize(("mishaps", "walls", "rewinds"), [(1, 0, False), (1, 1, True), (0, 0, True)])
def test_true_mishaps_are_only_fenced_unless_there_are_walls(mishaps, walls, rewinds):
    model = Generator(toy.network(Generator, "trajectory", effort=10, steps=10).featurizer)
    pilot = draw_pilot(model, 400, Seeded(0))
    grid = Grid(columns=[0], knots=[np.linspace(-3, 3, 13).tolist()])
    real = replace(pilot.episodes, observations=np.abs(pilot.episodes.observations))
    votes = grid.votes(*voters(real, True)).sum(0)
    tables = (Table(**dict(grid), shares=votes / votes.sum(), noise=0),)
    taught = Rollouts(pilot.episodes, pilot.episodes, walls, mishaps, True, True)
    (matched,) = match_tables(toy.context(model), pilot, tables, taught)
    assert matched.fence and bool(matched.chances) == rewinds


@pytest.mark.parametrize(("emptied", "rejects"), [(0.01, False), (0.4, True)])
def test_transitions_are_rejected_by_a_pair_only_where_their_own_model_shows_walls(
    emptied, rejects, monkeypatch
):
    monkeypatch.setattr("privorl.method.tables.match.is_no_worse", lambda *_: True)
    model = Generator(toy.network(Generator, "transition", effort=10, steps=100).featurizer)
    pilot = draw_pilot(model, 10_000, Seeded(0))
    pilot.episodes.observations[:, :2] = np.random.default_rng(0).uniform(-1, 1, (10_000, 2))
    x, y = pilot.episodes.observations[:, :2].T
    grid = Grid(columns=(0, 1), knots=[np.linspace(own.min(), own.max(), 12).tolist() for own in (x, y)])
    real = pilot.episodes.select(np.flatnonzero(x + y > np.quantile(x + y, emptied)))
    tables = (Table(**dict(grid), shares=grid.votes(*voters(real, False)).sum(0) / real.steps, noise=3e-4),)
    taught = Rollouts(pilot.episodes, pilot.episodes, not rejects, False, True, True)
    (matched,) = match_tables(toy.context(model), pilot, tables, taught)
    assert bool(matched.chances) == rejects
