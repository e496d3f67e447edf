"""Files as other libraries write them, with the faults that their users have reported."""

import json
import os
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from test_episode_files import STORAGES, episode, write_lerobot, write_minari
from test_flat_files import bits, chained, steps, write

from privorl import sources
from privorl.data.options import Options
from privorl.errors import InputError


@pytest.fixture(params=["data.hdf5", "data.npz"])
def path(request, tmp_path):
    return tmp_path / request.param


def walks(episodes, length, seed=0):
    rng = np.random.default_rng(seed)
    moves = rng.uniform(-0.2, 0.2, (episodes, length, 2))
    return (rng.normal(size=(episodes, 1, 2)) + np.cumsum(moves, 1)).reshape(-1, 2).astype(np.float32)


@pytest.mark.parametrize(
    "order", [[0, 1, 4, 5, 2, 3, 6, 7], [7, 2, 0, 5, 1, 6, 4, 3]], ids=["fragments", "shuffled"]
)
def test_rllib_rows_are_joined_by_episode_and_time(path, order):
    arrays = chained([4, 4], terminateds=bits("00010001"), eps_id=[9] * 4 + [12] * 4, t=[0, 1, 2, 3] * 2)
    arrays["new_obs"] = arrays.pop("next_observations")
    data = sources.load(write(path, {name: array[order] for name, array in arrays.items()}))
    assert (data.lengths.tolist(), data.terminated.all(), data.ambiguity) == ([4, 4], True, None)
    assert np.array_equal(data.next_observations, arrays["new_obs"])


@pytest.mark.parametrize("seed", range(5))
def test_timeouts_that_are_out_of_step_with_the_observations_are_doubted(seed):
    off, right = (
        steps(132, observations=walks(12, 11, seed), timeouts=np.arange(1, 133) % n == 0) for n in (10, 11)
    )
    assert "jump" in sources.load(off).ambiguity and sources.load(right).ambiguity is None
    settled = sources.load(off, ends=11)
    assert (settled.lengths.tolist(), settled.ambiguity) == ([11] * 12, None)


def test_an_angle_that_wraps_around_is_no_jump():
    time = np.arange(600)
    states = np.c_[time * 0.2 % (2 * np.pi), np.sin(time / 20)]
    assert sources.load(steps(600, observations=states, timeouts=time % 100 == 99)).ambiguity is None


def unfilled(arrays):
    return {name: np.concatenate([a, np.zeros((40, *a.shape[1:]), a.dtype)]) for name, a in arrays.items()}


@pytest.mark.parametrize("names", [{}, {"observations": "obs", "actions": "act", "rewards": "rew"}])
def test_a_buffer_that_ends_in_zeros_is_doubted_at_both_levels(path, names):
    arrays = {names.get(name, name): a for name, a in unfilled(steps(done=bits("001001"))).items()}
    assert "rows of zeros" in sources.load(write(path, arrays)).ambiguity
    with pytest.raises(InputError, match="--ends flags"):
        sources.read(arrays, None, Options(level="transition"))
    assert sources.read(arrays, None, Options("flags", level="transition")).steps == 46


def test_up_to_d3rlpy_1_0_a_row_holds_the_reward_of_the_step_before(tmp_path):
    actions = np.array([1, 2, 3, 0, 0, 4, 0])
    arrays = steps(7, actions=actions, rewards=np.roll(actions, 1), terminals=bits("0001000"))
    arrays |= {"episode_terminals": np.array(bits("0001101")), "discrete_action": np.array(True)}
    data = sources.load(write(tmp_path / "old.h5", arrays))
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([3, 1], [True, False])
    assert data.rewards.tolist() == data.to_d4rl()["actions"].tolist() == [1, 2, 3, 4]
    assert (
        np.array_equal(data.next_observations, arrays["observations"][[1, 2, 3, 6]]) and data.has_final.all()
    )
    newer = sources.load(write(tmp_path / "new.h5", arrays | {"version": np.array("1.0")}))
    assert np.array_equal(newer.rewards, arrays["rewards"])


def test_the_owner_can_declare_the_kind_of_actions(tmp_path):
    floats, whole = (steps(actions=np.array([[2], [0], [1]] * 2, dtype)) for dtype in ("f4", "i8"))
    assert sources.load(floats, actions="discrete").layout == sources.load(whole).layout
    assert sources.load(whole, actions="continuous").layout == sources.load(floats).layout
    with pytest.raises(InputError, match="discrete but holds"):
        sources.load(steps(), actions="discrete")
    with pytest.raises(InputError, match="Leave out --actions"):
        sources.load(write_minari(tmp_path, [episode(2)]), actions="discrete")


def test_imitations_rollouts_are_split_at_their_indices(path):
    states = np.arange(9.0)[:, None]
    data = sources.load(write(path, steps(observations=states, indices=[1, 4], terminal=bits("101"))))
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([1, 3, 2], bits("101"))
    assert data.next_observations[:, 0].tolist() == [1, 3, 4, 5, 7, 8]
    sampled = sources.load(write(path, steps(indices=np.arange(6), terminal=bits("001001"))))
    assert sampled.lengths.tolist() == [3, 3] and "Not read: indices." in sampled.notes


def test_rewards_are_zero_if_there_are_none_but_not_if_their_name_is_unknown(path):
    arrays = steps(terminals=bits("001001"))
    rewards = arrays.pop("rewards")
    data = sources.load(write(path, arrays))
    assert (data.lengths.tolist(), data.rewards.tolist()) == ([3, 3], [0] * 6)
    with pytest.raises(InputError, match='no "rewards"'):
        sources.load(write(path, arrays | {"step_reward": rewards}))


@pytest.mark.parametrize(
    "marks",
    [
        {"person": [7, 7, 3, 3, 7, 7], "timeouts": bits("010101")},
        {"patient_id": list("bbaabb"), "episode_id": [0, 0, 0, 0, 1, 1]},
        {"person": [7, 3, 7], "episode_lengths": [2, 2, 2]},
        {"person": [7, 7, 3, 3, 7, 7], "episode_lengths": [2, 2, 2], "observations": np.zeros((9, 3))},
    ],
)
def test_a_person_array_is_the_unit(path, marks):
    data = sources.load(write(path, steps(**marks)))
    assert (data.people.tolist(), data.lengths.tolist(), data.ambiguity) == ([0, 1, 1], [2, 2, 2], None)
    assert data.rewards.tolist() == [2, 3, 0, 1, 4, 5]


def test_people_may_be_hdf5_strings_and_need_no_flags(tmp_path):
    with h5py.File(write(tmp_path / "a.h5", steps()), "a") as file:
        file["person"] = ["Zoë", "Al"] * 3
    data = sources.load(tmp_path / "a.h5")
    assert (data.people.tolist(), data.rewards.tolist(), data.ambiguity) == ([0, 1], [1, 3, 5, 0, 2, 4], None)


def test_a_robomimic_file(tmp_path):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file["mask/train"] = [b"demo_2"]
        for id, n in (10, 2), (2, 3):
            states = id + np.arange(n + 1.0)[:, None]
            parts = {"actions": np.zeros((n, 1)), "rewards": np.ones(n), "dones": np.full(n, id == 2, int)}
            for group, rows in ("obs", states[:-1]), ("next_obs", states[1:]):
                parts |= {f"{group}/eef": rows, f"{group}/camera": np.zeros((n, 32, 32, 3), np.uint8)}
            file.create_group(f"data/demo_{id}").update(parts | {"states": np.zeros((n, 9))})
    data = sources.load(tmp_path / "a.hdf5")
    assert (data.format, data.lengths.tolist(), data.terminated.tolist()) == (
        "robomimic",
        [3, 2],
        [True, False],
    )
    assert data.next_observations.tolist() == [[3], [4], [5], [11], [12]]
    assert "Not read: states, obs/camera, next_obs/camera." in data.notes


def with_features(folder, *added, **renamed):
    info = json.loads((folder / "meta" / "info.json").read_text())
    info["features"] |= {name: {"dtype": "bool", "shape": [1]} for name in added}
    info["features"] = {renamed.get(name, name): about for name, about in info["features"].items()}
    (folder / "meta" / "info.json").write_text(json.dumps(info))
    for file in folder.glob("data/*/*"):
        table = pq.read_table(file)
        pq.write_table(table.rename_columns([renamed.get(name, name) for name in table.column_names]), file)
    return folder


@pytest.mark.parametrize(("name", "value"), [("next.truncated", True), ("next.terminated", False)])
def test_a_lerobot_time_limit_is_no_termination(tmp_path, name, value):
    assert sources.load(write_lerobot(tmp_path / "plain", [[(0, 0), (0, 1)]])).terminated.all()
    folder = write_lerobot(tmp_path / "flagged", [[(0, 0), (0, 1)]], **{name: [False, value]})
    assert not sources.load(with_features(folder, name)).terminated.any()


def test_lerobot_features_may_be_called_state_and_actions(tmp_path):
    write_lerobot(tmp_path, [[(0, 0), (0, 1)]])
    data = sources.load(with_features(tmp_path, **{"observation.state": "state", "action": "actions"}))
    assert (data.observations.tolist(), data.actions.tolist()) == ([[0, 0], [0, 1]], [[0], [1]])


def test_lerobot_recordings_that_share_ids_are_refused_unless_the_metadata_chooses(tmp_path):
    write_lerobot(tmp_path, [[(0, 0), (0, 1), (0, 2)], [(0, 0), (0, 1), (1, 0)]], "v3.0")
    with pytest.raises(InputError, match='episode 0 has two rows whose "frame_index" is 0'):
        sources.load(tmp_path)
    (tmp_path / "meta" / "episodes" / "chunk-000").mkdir(parents=True)
    listed = pa.table({"episode_index": [0], "data/chunk_index": [0], "data/file_index": [1]})
    pq.write_table(listed, tmp_path / "meta" / "episodes" / "chunk-000" / "file-000.parquet")
    assert sources.load(tmp_path).lengths.tolist() == [2]


def test_only_the_episodes_that_lerobot_2_lists_count(tmp_path):
    write_lerobot(tmp_path, [[(0, 0)], [(1, 0), (1, 1)]])
    (tmp_path / "meta" / "episodes.jsonl").write_text('{"episode_index": 1, "length": 2}\n')
    data = sources.load(tmp_path)
    assert data.actions[:, 0].tolist() == [10, 11] and any("does not list" in note for note in data.notes)


@pytest.mark.parametrize("shape", [(8, 8), (19, 19), (8, 8, 3)])
def test_a_small_grid_is_no_image(tmp_path, shape):
    board = spaces.Box(0, 2, shape, np.uint8, seed=0)
    written = episode(2, board)
    data = sources.load(write_minari(tmp_path / "in", [written], board))
    assert data.observations.shape == (2, np.prod(shape))
    assert np.array_equal(data.to_minari(tmp_path / "out")[0].observations, written.observations)


@pytest.mark.parametrize("kind", [*STORAGES, "lerobot", "a.npz", "a.hdf5"])
def test_a_name_that_is_not_utf_8(tmp_path, kind):
    plain, odd = tmp_path / "plain", tmp_path / os.fsdecode(b"Z\xfcrich")
    plain.mkdir()
    if kind in STORAGES:
        write_minari(plain, [episode(2)], storage=kind)
    elif kind == "lerobot":
        write_lerobot(plain, [[(0, 0), (0, 1)]])
    else:
        write(plain / kind, steps(2))
    try:
        shutil.move(plain, odd)
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    name = kind if "." in kind else ""
    assert sources.load(sources.save(sources.load(odd / name), odd / f"copy {odd.name}{name}")).steps == 2


def test_names_inside_an_hdf5_file_need_not_be_utf_8(tmp_path):
    arrays = steps()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_group("obs")[b"h\xf6he"] = arrays.pop("observations")[:, 0]
        file.update(arrays | {b"gr\xf6\xdfe": 1})
    assert sources.load(tmp_path / "a.h5").layout.observations[0].name == r"observation.h\xf6he"
