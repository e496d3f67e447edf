import json

import numpy as np
import pandas as pd
import pytest
import torch
from release_parts import chunk, provenance
from test_sampling_rules import TOGETHER, change, wary
from toy_cohort import SCHEMA, model, release, table
from typer.testing import CliRunner

import privorl
from privorl.cli.commands import app
from privorl.config import make_config
from privorl.data.schema import validate
from privorl.errors import InputError
from privorl.model.encoding import Encoding, Scale
from privorl.model.generator import Featurizer, Generator
from privorl.model.random import Seeded
from privorl.release.networks import save_model
from privorl.release.write import write_release
from privorl.sampling.continuation import continue_episodes
from privorl.sampling.output import Trained

DECLARED = {
    "rules": list(TOGETHER),
    "time": {"column": "year", "min": 70, "max": 85, "step": 0.5},
    "derived": {"gain": "a - previous(a)"},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return release(tmp_path_factory.mktemp("run"), schema=DECLARED)


def test_given_rows_stay_and_what_is_declared_holds_after_them(run, tmp_path):
    real = table(6).astype({"year": float})
    real["a"] += 1e-7
    real["id"] = real.id.replace({"P005": "=1+1"})
    real.loc[3, "died"] = 1
    real.loc[4:7, "year"] += 12
    # Off the grid.
    real.loc[8:11, "year"] += 0.123456
    result = privorl.sample(run, given=real, size=3, out=tmp_path / "new", seed=0)
    assert result.not_continued == {"terminated": 3, "longest": 0, "blocked": 3}

    written = pd.read_csv(tmp_path / "new/continued.csv", float_precision="round_trip")
    assert written.given.value_counts().to_dict() == {1: result.given_steps, 0: result.added_steps}
    assert result.synthetic().steps == len(written) and written.a[written.given == 0].nunique() > 12
    real["id"] = real.id.replace({"=1+1": "'=1+1"})
    for _, part in written.groupby("continuation"):
        kept = part[part.given == 1][real.columns].sort_values(["id", "year"], ignore_index=True)
        expected = real.sort_values(["id", "year"], ignore_index=True)
        pd.testing.assert_frame_equal(kept, expected, check_dtype=False, rtol=1e-13, atol=0)
        added = part[part.given == 0]
        assert set(added.id) == set(real.id) - {"P000", "P001"}
        assert all(np.all(check(added)) for check in TOGETHER.values())
        assert (change(part, "a")[added.index] >= 0).all() and (change(part, "year") > 0).all()
        np.testing.assert_allclose(added.gain, change(part, "a")[added.index], atol=1e-9)
        assert added.year.isin(np.arange(70, 85.1, 0.5)).all()
        assert (part.groupby("id")[["born", "site", "arm"]].nunique() == 1).all(axis=None)


def test_a_continuation_is_marked_and_refused(run, tmp_path):
    table(1).to_csv(tmp_path / "one.csv", index=False)
    out = tmp_path / "new"
    shown = CliRunner().invoke(
        app, ["sample", str(run), "--given", str(tmp_path / "one.csv"), "--out", str(out)]
    )
    assert "NOT PRIVATE for the people given" in shown.stdout
    assert (out / "README.md").read_text().startswith("# NOT A RELEASE") and out.stat().st_mode & 0o077 == 0
    record = json.loads((out / "continuation.json").read_text())
    assert (record["format"], record["private"], record["given_lengths"]) == (1, False, [4])
    for use in (
        privorl.verify,
        privorl.evaluate,
        lambda path: privorl.publish(path, tmp_path / "sent", yes=True),
        lambda path: privorl.sample(path, size=1, out=tmp_path / "sent"),
    ):
        with pytest.raises(InputError, match=r"is not a release.*not private for the people"):
            use(out)
    assert not (tmp_path / "sent").exists()


def test_a_category_that_the_model_does_not_know_is_kept(run, tmp_path):
    real = table(2).assign(site=np.repeat(["west", "north"], 4))
    privorl.sample(run, given=real, schema=SCHEMA, out=tmp_path / "new", seed=0)
    written = pd.read_csv(tmp_path / "new/continued.csv")
    assert (written.site == np.where(written.id == "P000", "west", "north")).all()
    assert (written.groupby("id").size() > 4).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"given": table(2).drop(columns="age")}, '"age"'),
        ({"given": table(2).assign(died=[0, 0, 0, 1] * 2)}, "Nothing can be continued.*termination"),
        ({"given": table(2).assign(id=1, year=range(70, 78), born=9, site="north")}, "longest episode"),
        ({"given": chunk()}, "made from a table"),
        ({"given": table(2), "where": "age > 3"}, "only one"),
        ({"size": 1, "ends": "flags"}, "how --given is read"),
        ({}, "Pass --size"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(run, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        privorl.sample(run, out=tmp_path / "new", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("level", ["transition", "trajectory"])
def test_arrays_go_on_from_their_final_observation(level, tmp_path):
    config = make_config(level, {"width": 8, "depth": 1}, steps=4)
    origin = provenance(level)
    encoding = Encoding(layout=origin.layout, scales=(Scale(),) * 6, lengths=((0, 0),) * 5 + ((0, 1),))
    trained = Trained(Generator(Featurizer(encoding, config)))
    write_release(tmp_path / "release", origin, [chunk(level)], lambda to: save_model(to, trained, origin))
    real = chunk()
    if level == "transition":
        with pytest.raises(InputError, match="separate transitions"):
            privorl.sample(tmp_path, given=real, out=tmp_path / "new")
        return
    data = privorl.sample(tmp_path, given=real, out=tmp_path / "new").synthetic()
    assert data.lengths.tolist() == [3, 6, 6] and data.terminated.tolist() == [True, False, False]
    rows = [3, 9, 10, 11, 12]
    for name in "observations", "actions", "rewards", "next_observations":
        np.testing.assert_array_equal(getattr(data, name)[rows], getattr(real, name)[3:])


@pytest.mark.parametrize("horizon", [1, 3])
def test_the_model_is_shown_the_given_history(horizon, monkeypatch):
    generator, seen = model(config={"horizon": horizon, "effort": 2}), []
    real = privorl.load(table(20), validate(SCHEMA))
    original = generator.draw_steps
    monkeypatch.setattr(generator, "draw_steps", lambda *given: seen.append(given) or original(*given))
    data = continue_episodes(generator, None, real, Seeded(0))
    history, featurizer = seen[0][1], generator.featurizer
    actions, rewards = torch.from_numpy(real.actions), torch.from_numpy(real.rewards[:, None])
    assert (history.time == 4).all() and torch.equal(history.action, actions[3::4])
    sums = featurizer.memory.done(actions, rewards, 5).reshape(20, 4, -1).sum(1)
    assert torch.allclose(history.means, sums / 5, atol=0.002) and (data.lengths > 4).all()
    # No rejection rewinds into the given steps.
    judged = continue_episodes(generator, wary(generator), real, Seeded(0))
    rows = (judged.offsets[:-1, None] + np.arange(4)).ravel()
    np.testing.assert_array_equal(judged.observations[rows], real.observations)
    np.testing.assert_array_equal(judged.actions[rows], real.actions)
