"""Formats that store each episode apart, written by their own libraries, and how DATA is found."""

import json
from collections import OrderedDict

import h5py
import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import data_equivalence
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from privorl import sources, tasks
from privorl.errors import InputError
from privorl.runtime.quiet import import_d3rlpy

BOX = spaces.Box(-1, 1, (2,), np.float32, seed=0)
NESTED = spaces.Dict(
    OrderedDict(
        z=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)]),
        grid=spaces.Box(-np.inf, np.inf, (2, 2), np.float64),
        counts=spaces.Box(0, 9, (1,), np.int32),
        keys=spaces.MultiDiscrete([2, 4], start=[0, 5]),
    ),
    seed=0,
)
STORAGES = ["hdf5", "arrow", "parquet"]


def draw(space, n):
    if isinstance(space, spaces.Dict):
        return {key: draw(part, n) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(draw(part, n) for part in space)
    return np.array([space.sample() for _ in range(n)])


def episode(n, observed=BOX, acted=BOX, terminated=False, **given):
    last = np.arange(n) == n - 1
    parts = {"observations": lambda: draw(observed, n + 1), "actions": lambda: draw(acted, n)}
    made = {name: make() for name, make in parts.items() if name not in given}
    flags = {"terminations": last & terminated, "truncations": last & (not terminated)}
    return EpisodeBuffer(**{"rewards": np.arange(n, dtype=float), **made, **flags, **given})


def write_minari(folder, episodes, observed=BOX, acted=BOX, storage="hdf5"):
    folder.mkdir(parents=True, exist_ok=True)
    store = MinariStorage.new(folder / "data", observed, acted, data_format=storage)
    store.update_metadata({"dataset_id": "test/data-v0", "minari_version": minari.__version__})
    store.update_episodes(episodes)
    return folder


def edit_metadata(folder, **changes):
    path = folder / "data" / "metadata.json"
    path.write_text(
        json.dumps({k: v for k, v in (json.loads(path.read_text()) | changes).items() if v is not None})
    )


@pytest.mark.parametrize("storage", STORAGES)
def test_nested_spaces_become_columns_and_come_back(tmp_path, storage):
    acted = spaces.Discrete(4, start=1, seed=0)
    written = [episode(3, NESTED, acted, terminated=True), episode(1, NESTED, acted)]
    data = sources.load(write_minari(tmp_path / "in", written, NESTED, acted, storage))

    def flat(o):
        return np.c_[o["counts"], o["grid"].reshape(-1, 4), o["keys"] - [0, 5], o["z"][0] - 1, o["z"][1]]

    assert np.array_equal(data.observations, np.vstack([flat(e.observations)[:-1] for e in written]))
    assert np.array_equal(data.next_observations, np.vstack([flat(e.observations)[1:] for e in written]))
    assert data.actions[:, 0].tolist() == [a - 1 for e in written for a in e.actions]
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([3, 1], [True, False])
    described = [(c.kind, c.low, c.high, c.values) for c in data.layout.observations]
    assert described[:2] == [("integer", 0, 9, ()), ("number", None, None, ())]
    assert described[6] == ("category", None, None, (5, 6, 7, 8))
    assert data.layout.observations[7].name == "observation.z.0"

    copy = data.to_minari(tmp_path / "out")
    assert dict(copy.observation_space) == dict(NESTED) and copy.action_space == acted
    for mine, theirs in zip(copy, written, strict=True):
        assert data_equivalence(mine.observations, theirs.observations, exact=True)
        assert data_equivalence(mine.actions, theirs.actions, exact=True)


@pytest.mark.parametrize("storage", STORAGES)
def test_episodes_with_and_without_a_final_observation(tmp_path, storage):
    written = [episode(2, observations=draw(BOX, 2)), episode(3)]
    data = sources.load(write_minari(tmp_path, written, storage=storage))
    assert (data.lengths.tolist(), data.has_final.tolist()) == ([2, 3], [False, True])
    assert np.array_equal(data.next_observations[[1, 4]], [e.observations[-1] for e in written])


@pytest.mark.parametrize("storage", ["arrow", "parquet"])
def test_an_episode_longer_than_an_arrow_batch_stays_one(tmp_path, storage):
    n = 40_000
    ramp = np.arange(2 * n + 2, dtype=np.float32).reshape(-1, 2)
    written = [episode(n, observations=ramp, actions=ramp[1:], terminated=True), episode(2)]
    data = sources.load(write_minari(tmp_path, written, storage=storage))
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([n, 2], [True, False])
    assert np.array_equal(data.next_observations[:n], ramp[1:])


def test_values_a_little_outside_the_space_are_kept_and_reported(tmp_path):
    written = [episode(2), episode(1, actions=np.array([[1.0001, 0.1]]))]
    data = sources.load(write_minari(tmp_path, written))
    assert np.array_equal(data.actions[2], np.float32([1.0001, 0.1]))
    assert np.array_equal(data.actions[:2], written[0].actions)
    assert data.layout.actions[0].high == 1
    assert any("1 action value(s) lie outside" in note for note in data.notes)
    assert data.to_d4rl()["actions"].dtype == np.float32


@pytest.mark.parametrize(
    ("observed", "given", "message"),
    [
        (BOX, {"actions": np.array([[0, 0], [0, np.nan]])}, r'episode 1, step 1: "action\[1\]" is NaN'),
        (
            BOX,
            {"observations": np.array([[0, 0], [0, 0], [np.inf, 0]])},
            "episode 1, step 1, next observation",
        ),
        (BOX, {"observations": np.zeros((5, 2))}, "episode 1: .* must agree"),
        (BOX, {"actions": np.zeros((2, 3))}, "episode 1: .* must agree"),
        (spaces.Discrete(2), {"observations": np.array([1, 2, 1])}, "episode 1, step 1: .* is 2, not among"),
    ],
)
def test_a_fault_is_named_with_its_episode(tmp_path, observed, given, message):
    write_minari(tmp_path, [episode(3, observed), episode(2, observed, **given)], observed)
    with pytest.raises(InputError, match=message):
        sources.load(tmp_path)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (spaces.Box(0, 255, (32, 32, 3), np.uint8), '"observation.extra" holds images'),
        (spaces.Text(5), '"observation.extra" is a Text space'),
        (spaces.Discrete(10**12), "choices"),
        (spaces.Box(0, 1, (5000,)), "limit is 4,096"),
    ],
)
def test_unsupported_spaces_are_refused_by_name(tmp_path, part, message):
    with pytest.raises(InputError, match=message):
        sources.load(write_minari(tmp_path, [], spaces.Dict(position=BOX, extra=part)))


@pytest.mark.parametrize("storage", STORAGES)
def test_a_damaged_data_set_is_refused(tmp_path, storage):
    write_minari(tmp_path, [episode(2)], storage=storage)
    edit_metadata(tmp_path, total_episodes=10**15)
    with pytest.raises(InputError, match="holds 1 episodes"):
        sources.load(tmp_path)
    edit_metadata(tmp_path, total_episodes=1)
    (path,) = tmp_path.rglob(f"*.{storage}")
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match="cut off"):
        sources.load(tmp_path)


def test_the_environment_is_never_built(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "some_env.py").write_text("raise SystemExit('imported')")
    write_minari(tmp_path, [episode(2)])
    spec = json.loads(EnvSpec("Some-v0", "some_env:Env", max_episode_steps=1).to_json()) | {
        "autoreset": False
    }
    edit_metadata(tmp_path, env_spec=json.dumps(spec), observation_space=None, action_space=None)
    data = sources.load(tmp_path)
    assert (data.observations.shape, data.layout.max_steps) == ((2, 2), None)
    assert data.to_minari(tmp_path / "copy").env_spec.id == "Some-v0"


def test_old_minari_keeps_its_metadata_in_the_hdf5_file(tmp_path):
    metadata = write_minari(tmp_path, [episode(2)]) / "data" / "metadata.json"
    with h5py.File(tmp_path / "data" / "main_data.hdf5", "a") as file:
        file.attrs.update(json.loads(metadata.read_text()))
    metadata.unlink()
    assert sources.load(tmp_path).layout.actions[0].low == -1


def test_minari_by_id_path_and_object():
    folder = write_minari(minari.storage.get_dataset_path("test/data-v0"), [episode(n) for n in (1, 2, 3)])
    dataset = minari.load_dataset("test/data-v0")
    for data in ("test/data-v0", folder, str(folder / "data"), folder / "data" / "main_data.hdf5", dataset):
        assert sources.load(data).lengths.tolist() == [1, 2, 3]
    assert sources.load(dataset.filter_episodes(lambda e: len(e) != 2)).lengths.tolist() == [1, 3]
    assert sources.load(minari.MinariDataset(folder / "data", np.array([2, 0, 2]))).lengths.tolist() == [3, 1]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("D4RL/door/human-v2", "minari download D4RL/door/human-v2"),
        ("maze-huge", "no such file.*maze-large"),
        (".", "not a Minari data set"),
        ("", "empty"),
        (3, "cannot be read"),
    ],
)
def test_data_that_is_not_there(tmp_path, monkeypatch, data, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        sources.load(data)


def test_a_task_is_loaded_by_name(monkeypatch):
    monkeypatch.setitem(tasks.TASKS, "sepsis", tasks.Task("sepsis", 3, 0))
    report = json.loads(json.dumps(sources.inspect("sepsis")))
    assert (report["format"], report["people"], report["episodes"]) == ("task", None, 3)
    assert report["actions"][0]["categories"] == 25


def test_a_schema_is_refused_for_arrays(tmp_path):
    with pytest.raises(InputError, match="Leave out --schema"):
        sources.load(write_minari(tmp_path, [episode(2)]), {"actions": {"a": {}}})


@pytest.mark.parametrize("parts", [1, 2])
def test_a_d3rlpy_2_dump(tmp_path, parts):
    observations = [draw(BOX, 5) for _ in range(parts)]
    buffer = import_d3rlpy().dataset.MDPDataset(
        observations if parts > 1 else observations[0],
        np.array([[1], [3], [3], [1], [4]]),
        np.arange(5.0),
        terminals=np.array([0, 1, 0, 0, 0]),
        timeouts=np.array([0, 0, 0, 0, 1]),
    )
    with (tmp_path / "dump").open("w+b") as file:
        buffer.dump(file)
    data = sources.load(tmp_path / "dump")
    assert (data.format, data.lengths.tolist(), data.terminated.tolist()) == (
        "d3rlpy-2",
        [2, 3],
        [True, False],
    )
    assert np.array_equal(data.observations, np.hstack(observations))
    assert np.array_equal(data.next_observations, data.observations[[1, 1, 3, 4, 4]])
    assert (data.layout.actions[0].values, data.rewards.tolist()) == ((1, 3, 4), [0, 1, 2, 3, 4])


def write_lerobot(folder, files, version="v2.1", **changes):
    """`files` holds each file's (episode, frame) pairs."""
    features = {
        "observation.images.top": {"dtype": "video", "shape": [96, 96, 3]},
        "observation.state": {"dtype": "float32", "shape": [2], "names": {"motors": ["hip", "knee"]}},
        "action": {"dtype": "float32", "shape": [1], "names": None},
        **{name: {"dtype": "int64", "shape": [1]} for name in ("episode_index", "frame_index")},
        "next.done": {"dtype": "bool", "shape": [1]},
    }
    for name in ("meta", "data/chunk-000"):
        (folder / name).mkdir(parents=True)
    (folder / "meta" / "info.json").write_text(
        json.dumps({"codebase_version": version, "features": features})
    )
    for i, rows in enumerate(files):
        columns = {
            "observation.state": pa.array(rows, pa.list_(pa.float32())),
            "action": pa.array([10 * e + f for e, f in rows], pa.float32()),
            "episode_index": [e for e, _ in rows],
            "frame_index": [f for _, f in rows],
            "next.done": [e == 0 and f > 0 for e, f in rows],
        }
        pq.write_table(pa.table(columns | changes), folder / "data" / "chunk-000" / f"file-{i}.parquet")
    return folder


@pytest.mark.parametrize(
    "files",
    [[[(0, 0), (0, 1), (0, 2)], [(4, 0), (4, 1)]], [[(0, 2), (4, 0), (0, 0)], [(4, 1), (0, 1)]]],
    ids=["a file each", "mixed"],
)
def test_a_lerobot_folder(tmp_path, files):
    data = sources.load(write_lerobot(tmp_path, files))
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([3, 2], [True, False])
    assert data.actions[:, 0].tolist() == [0, 1, 2, 40, 41]
    assert data.next_observations.tolist() == [[0, 1], [0, 2], [0, 2], [4, 1], [4, 1]]
    assert [c.name for c in data.layout.observations] == ["observation.state.hip", "observation.state.knee"]
    assert data.observations.dtype == np.float32 and not data.rewards.any()
    assert "Not read: observation.images.top." in data.notes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": "v4.0"}, "format v4.0"),
        ({"observation.state": [[0.0], [0.0, 1.0, 2.0]]}, "differ in length"),
        ({"action": [None, 1.0]}, 'step 0: "action" is NaN'),
        ({"action": ["up", "down"]}, '"action" holds text'),
    ],
)
def test_a_faulty_lerobot_folder(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        sources.load(write_lerobot(tmp_path, [[(0, 0), (0, 1)]], **changes))


@pytest.mark.parametrize(
    ("name", "format", "episodes", "steps", "widths", "terminated"),
    [
        ("minari_door_human/D4RL/door/human-v2", "minari", 25, 6729, (39, 28), 0),
        ("d4rl_maze2d/maze2d-umaze-v1.hdf5", "hdf5", 137, 10_000, (4, 2), 136),
        ("d3rlpy_v1/pendulum_v1.1.0.h5", "d3rlpy-1", 500, 99_500, (3, 1), 0),
        ("d3rlpy_v1/cartpole_v1.1.0.h5", "d3rlpy-1", 1582, 99_866, (4, 1), 1448),
        ("sb2_npz/expert_pendulum.npz", "npz", 100, 20_000, (3, 1), 0),
        ("lerobot_v2_gr00t", "lerobot", 5, 2096, (44, 44), 5),
    ],
)
def test_real_files(samples, name, format, episodes, steps, widths, terminated):
    report = sources.inspect(samples / name)
    assert [report[key] for key in ("format", "episodes", "steps")] == [format, episodes, steps]
    assert (len(report["observations"]), len(report["actions"]), report["terminated"]) == (
        *widths,
        terminated,
    )
    assert bool(report["ambiguity"]) == ("maze" in name) and not report["possible_people"]
