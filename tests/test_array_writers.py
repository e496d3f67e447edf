"""What privorl writes opens in other libraries, and loads again exactly."""

import json
from dataclasses import replace

import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from privorl import Episodes, sources
from privorl.data.layout import Column, Layout, numbers
from privorl.errors import InputError, PrivorlError
from privorl.evaluation.features import usable_steps
from privorl.formats import saving
from privorl.formats.flat.write import TransitionWriter
from privorl.formats.minari.write import MinariWriter
from privorl.runtime.quiet import import_d3rlpy

STEP_ARRAYS = ("observations", "actions", "rewards", "next_observations")
PLAIN = Layout(observations=numbers("x", 3), actions=numbers("a", 2, -1, 1))
KINDS = [
    Column(name="number"),
    Column(name="level", low=2.1, high=9, missing=True),
    Column(name="count", kind="integer", low=0),
    Column(name="dose", kind="category", values=(7, 1, 2)),
    Column(name="code", kind="category", values=(2**30 + 1, -3), missing=True),
    Column(name="ward", kind="category", values=("b", "a"), missing=True, static=True),
    Column(name="share", kind="category", values=(0.5, 1.0)),
    Column(name="flag", kind="category", values=(False, True)),
    Column(name="rare", kind="category"),
]


def make(layout, lengths=(3, 1, 2), dtype=np.float32):
    rng, lengths = np.random.default_rng(0), np.array(lengths)

    def draw(columns, n):
        matrix = np.zeros((n, len(columns)), dtype)
        for i, c in enumerate(columns):
            if c.kind == "category":
                matrix[:, i] = rng.integers(len(c.values), size=n) if c.values else np.nan
            else:
                matrix[:, i] = (
                    rng.integers(5, size=n) if c.kind == "integer" else (c.low or 0) + rng.random(n)
                )
            matrix[c.missing & (rng.random(n) < 0.4), i] = np.nan
        return matrix

    paths, n = [draw(layout.observations, length + 1) for length in lengths], lengths.sum()
    before, after = np.concatenate([p[:-1] for p in paths]), np.concatenate([p[1:] for p in paths])
    ended, rewards = np.arange(len(lengths)) % 2 == 0, rng.random(n).astype(dtype)
    return Episodes(layout, before, draw(layout.actions, n), rewards, after, lengths, ended, ended | True)


def assert_same(mine, theirs, names=(*STEP_ARRAYS, "lengths", "terminated", "has_final", "people")):
    assert mine.layout.model_dump_json() == theirs.layout.model_dump_json()
    for name in names:
        np.testing.assert_array_equal(getattr(mine, name), getattr(theirs, name), name)


def write_release(folder, data):
    folder.mkdir(parents=True, exist_ok=True)
    with (
        MinariWriter(folder / "data", data.layout) as a,
        TransitionWriter(folder / "t.hdf5", data.layout) as b,
    ):
        for indices in np.split(np.arange(len(data)), [0, 1]):
            a.write(data.select(indices))
            b.write(data.select(indices))
    return folder / "data", folder / "t.hdf5"


@settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    observations=st.lists(st.sampled_from(KINDS), max_size=3, unique=True),
    actions=st.lists(st.sampled_from(KINDS), min_size=1, max_size=2, unique=True),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_any_columns_fit_their_spaces_and_load_again(tmp_path_factory, observations, actions, dtype):
    data = make(Layout(observations=tuple(observations), actions=tuple(actions)), dtype=dtype)
    folder, path = write_release(tmp_path_factory.mktemp("release"), data)
    assert_same(sources.load(folder), data)
    rows = sources.load(path)
    assert_same(rows, data, STEP_ARRAYS)
    assert (rows.lengths == 1).all() and rows.has_final.all() and rows.ambiguity is None
    assert np.array_equal(rows.terminated, data.at_ends(data.terminated))

    dataset = minari.MinariDataset(folder)
    assert (dataset.total_episodes, dataset.total_steps) == (3, 6)
    for episode, length, terminated in zip(dataset, data.lengths, data.terminated, strict=True):
        assert (len(episode.observations), len(episode.actions)) == (length + 1, length)
        assert (episode.terminations.sum(), episode.truncations.sum()) == (terminated, not terminated)
        assert all(o in dataset.observation_space for o in episode.observations)
        assert all(a in dataset.action_space for a in episode.actions)


@pytest.mark.parametrize(
    ("column", "space", "stored"),
    [(KINDS[3], spaces.Discrete(7, start=1), [7, 1, 2]), (KINDS[6], spaces.Discrete(2), [0, 1])],
)
def test_whole_labels_keep_their_numbers_and_others_are_codes(tmp_path, column, space, stored):
    data = make(PLAIN.model_copy(update={"actions": (column,)}), [20])
    folder, path = write_release(tmp_path, data)
    expected = [stored[int(code)] for code in data.actions[:, 0]]
    dataset = minari.MinariDataset(folder)
    assert dataset.action_space == space and dataset[0].actions.tolist() == expected
    with h5py.File(path) as file:
        assert file["actions"].dtype == np.int64 and file["actions"][:].tolist() == expected


def test_a_release_holds_only_the_steps_and_the_layout(tmp_path):
    data = replace(make(PLAIN), notes=("secret",), ambiguity="secret", reference_scores=(1.0, 2.0))
    folder, path = write_release(tmp_path, replace(data, people=np.arange(3), has_final=np.zeros(3, bool)))
    metadata = json.loads((folder / "metadata.json").read_text())
    assert json.loads(metadata["privorl"]).keys() == {"format", "layout"}
    assert "secret" not in str(metadata) and "score" not in str(metadata)
    with h5py.File(folder / "main_data.hdf5") as file:
        assert set(file["episode_1"]) == {"observations", "actions", "rewards", "terminations", "truncations"}
        assert dict(file["episode_1"].attrs) == {"id": 1, "total_steps": 1}
    with h5py.File(path) as file:
        assert set(file) == {*STEP_ARRAYS, "terminals", "timeouts"}
        assert dict(file.attrs) == {"privorl": metadata["privorl"]}
        assert np.array_equal(file["timeouts"], ~file["terminals"][:])


def test_a_run_and_its_release_are_data(tmp_path):
    for level, count in (("trajectory", 3), ("transition", 6)):
        release = tmp_path / level / "release"
        _, path = write_release(release if level == "trajectory" else release / "other", make(PLAIN))
        if level == "transition":
            path.rename(release / "transitions.hdf5")
        assert len(sources.load(release)) == len(sources.load(release.parent)) == count


def test_a_newer_format_is_refused(tmp_path):
    _, path = write_release(tmp_path, make(PLAIN))
    with h5py.File(path, "a") as file:
        file.attrs["privorl"] = json.dumps({"format": 2})
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        sources.load(path)


@pytest.mark.parametrize("writer", [MinariWriter, TransitionWriter])
def test_a_writer_leaves_no_half_file_and_overwrites_nothing(tmp_path, writer):
    data = make(PLAIN)
    with pytest.raises(PrivorlError, match=r"a\[0\]"), writer(tmp_path / "out", PLAIN) as out:
        out.write(data)
        out.write(replace(data, actions=data.actions * np.nan))
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    with writer(tmp_path / "out", PLAIN):
        pass
    with pytest.raises(InputError, match="already"):
        writer(tmp_path / "out", PLAIN)


@pytest.mark.parametrize("name", ["my data.v1", "a.hdf5", "a.npz"])
def test_save_keeps_everything_and_never_overwrites(tmp_path, monkeypatch, name):
    monkeypatch.setattr(saving, "CHUNK_STEPS", 2)
    data = make(Layout(observations=tuple(KINDS), actions=(KINDS[3],)))
    data.next_observations[2] = data.observations[2]
    extras = {
        "has_final": np.array([False, True, True]),
        "people": np.array([0, 0, 1]),
        "ambiguity": "unsure",
    }
    data = replace(data, reference_scores=(np.float32(-1), 5.0), **extras)
    sources.save(data, tmp_path / name)
    with pytest.raises(InputError, match="already exists"):
        sources.save(make(PLAIN), tmp_path / name)
    copy = sources.load(tmp_path / name)
    assert_same(copy, data)
    assert copy.reference_scores == (-1, 5) and copy.ambiguity

    with pytest.raises(PrivorlError, match="holds a gap"):
        sources.save(replace(data, observations=data.observations * np.nan), tmp_path / f"bad {name}")
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_to_minari_can_use_the_local_store():
    data = make(PLAIN)
    with pytest.raises(InputError, match="not a Minari id"):
        data.to_minari(dataset_id="mine/v1.2")
    data.to_minari(dataset_id="mine/walks-v1")
    assert list(minari.list_local_datasets()) == ["mine/walks-v1"]
    assert minari.load_dataset("mine/walks-v1").filter_episodes(lambda e: e.id > 0).total_steps == 3


def test_to_d3rlpy_keeps_every_step_whose_outcome_is_known():
    data = make(PLAIN, [3, 1, 2, 2])
    data = replace(data, actions=data.actions.round(), has_final=np.array([True, True, True, False]))
    buffer = data.to_d3rlpy()
    assert buffer.dataset_info.action_space.name == "CONTINUOUS"
    found = [buffer.transition_picker(*buffer.buffer[i]) for i in range(buffer.transition_count)]
    assert [t.terminal for t in found] == [0, 0, 1, 0, 0, 1, 0]
    for row, t in enumerate(found):
        assert np.array_equal(t.observation, data.observations[row]) and t.reward == data.rewards[row]
        assert np.array_equal(t.action, data.actions[row])
        assert t.terminal or np.array_equal(t.next_observation, data.next_observations[row])


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.sampled_from([(KINDS[5],), (KINDS[1],), (KINDS[1], KINDS[5])]),
    st.lists(st.tuples(st.integers(1, 5), st.booleans(), st.booleans()), min_size=1, max_size=5),
)
def test_to_d3rlpy_leaves_out_missing_actions_and_keeps_the_steps_around_them(actions, episodes):
    lengths, terminated, has_final = map(np.array, zip(*episodes, strict=True))
    data = make(Layout(observations=PLAIN.observations, actions=actions), lengths)
    data = replace(data, terminated=terminated, has_final=has_final)
    if np.isnan(data.actions).any(1).all():
        with pytest.raises(InputError, match="Every step has a missing action"):
            data.to_d3rlpy()
        return
    buffer = data.to_d3rlpy()
    assert buffer.dataset_info.action_size == (2 if actions == (KINDS[5],) else len(actions))
    found = [buffer.transition_picker(*buffer.buffer[i]) for i in range(buffer.transition_count)]
    for row, t in zip(usable_steps(data), found, strict=True):
        assert np.array_equal(t.observation, data.observations[row]) and t.reward == data.rewards[row]
        assert np.array_equal(t.action, data.actions[row]) and t.terminal == data.at_ends(terminated)[row]
        assert t.terminal or np.array_equal(t.next_observation, data.next_observations[row])


@pytest.mark.parametrize("observations", [(), tuple(KINDS[:4])], ids=["none", "mixed with gaps"])
def test_written_files_train_a_d3rlpy_agent(tmp_path, observations):
    d3rlpy = import_d3rlpy()
    data = make(Layout(observations=observations, actions=(KINDS[3],)), [8, 8])
    folder, path = write_release(tmp_path, data)
    with h5py.File(path) as file:
        plain = d3rlpy.dataset.MDPDataset(
            *(file[name][:] for name in ("observations", "actions", "rewards", "terminals", "timeouts"))
        )
    for buffer, size in ((plain, 8), (sources.load(folder).to_d3rlpy(), 3)):
        agent = d3rlpy.algos.DQNConfig(encoder_factory=d3rlpy.models.VectorEncoderFactory([4])).create()
        agent.build_with_dataset(buffer)
        assert np.isfinite(agent.update(buffer.sample_transition_batch(16))["loss"])
        assert agent.action_size == size


def test_to_d4rl_and_to_dataframe():
    data = make(Layout(observations=(KINDS[0], KINDS[5]), actions=(KINDS[3],)))
    arrays, frame = data.to_d4rl(), data.to_dataframe()
    assert arrays["terminals"].tolist() == frame.terminated.tolist() == [0, 0, 1, 0, 0, 1]
    assert arrays["timeouts"].tolist() == frame.truncated.tolist() == [0, 0, 0, 1, 0, 0]
    assert (frame.episode.tolist(), frame.step.tolist()) == ([0, 0, 0, 1, 2, 2], [0, 1, 2, 0, 0, 1])
    assert (
        frame.dose.tolist() == arrays["actions"].tolist() == [(7, 1, 2)[int(c)] for c in data.actions[:, 0]]
    )
    assert frame.ward.fillna("").tolist() == [{0: "b", 1: "a"}.get(c, "") for c in data.observations[:, 1]]


def test_a_table_goes_through_minari_and_back(tmp_path):
    (tmp_path / "t.csv").write_text("id,pulse,drug\n1,60,a\n1,,b\n2,80,a\n")
    schema = {
        "person": "id",
        "observations": {"pulse": {"missing": True}},
        "actions": {"drug": {"type": "category"}},
    }
    data = sources.load(tmp_path / "t.csv", schema)
    assert sources.inspect(data)["people"] == 2
    copy = sources.load(data.to_minari(tmp_path / "copy"))
    assert_same(copy, data)
    assert copy.to_dataframe().drug.tolist() == ["a", "b", "a"]
    assert_same(sources.load(data.to_dataframe(), schema), data)
