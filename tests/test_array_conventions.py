"""Each tool's way of storing the same episodes gives the same steps, and nothing unread is guessed at."""

import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_episode_files import episode, write_lerobot, write_minari
from test_flat_files import bits, peak_bytes, steps, write

from privorl import sources
from privorl.data.options import Options
from privorl.errors import InputError


class Truth:
    """Episodes in which every number is different, and the pieces that tools make of them."""

    def __init__(self, lengths, terminated):
        self.lengths, self.terminated = list(lengths), list(terminated)
        self.states = [100.0 * i + np.arange(n + 1.0)[:, None] for i, n in enumerate(lengths)]
        self.actions = [states[:-1] + 0.25 for states in self.states]
        self.rewards = [states[:-1, 0] + 0.5 for states in self.states]
        self.before = np.concatenate([states[:-1] for states in self.states])
        self.after = np.concatenate([states[1:] for states in self.states])
        self.ids = np.repeat(np.arange(len(lengths)), lengths)
        self.last = np.append(np.diff(self.ids) > 0, True)
        self.terminals = self.last & np.array(terminated)[self.ids]

    def rows(self, shifted):
        """T + 1 rows for each episode, with a dummy first row in the shifted roles and last in the others."""

        def padded(role):
            pieces = ([0 * x[:1], x] if role in shifted else [x, 0 * x[:1]] for x in getattr(self, role))
            return np.concatenate([piece for pair in pieces for piece in pair])

        last = np.concatenate([np.arange(n + 1) == n for n in self.lengths])
        return {
            "observation": np.concatenate(self.states),
            "action": padded("actions"),
            "reward": padded("rewards"),
            "is_first": np.roll(last, 1),
            "is_last": last,
            "is_terminal": last & np.repeat(self.terminated, np.add(self.lengths, 1)),
        }

    def check(self, data, finals=True):
        assert (data.lengths.tolist(), data.terminated.tolist()) == (self.lengths, self.terminated)
        assert np.array_equal(data.observations, self.before)
        assert np.array_equal(data.actions, np.concatenate(self.actions))
        assert np.array_equal(data.rewards, np.concatenate(self.rewards))
        known = ~self.last | finals
        assert np.array_equal(data.next_observations[known], self.after[known])
        assert data.has_final.tolist() == [finals] * len(data) and not data.ambiguity


TRUTH = Truth([3, 2, 4], [False, True, False])


def ted(truth):
    after = {"done": truth.last, "terminated": truth.terminals, "truncated": truth.last & ~truth.terminals}
    return {
        "observation": truth.before,
        "action": np.concatenate(truth.actions),
        **{name: np.zeros((len(flags), 1), bool) for name, flags in after.items()},
        **{f"next/{name}": flags[:, None] for name, flags in after.items()},
        "next/observation": truth.after,
        "next/reward": np.concatenate(truth.rewards)[:, None],
    }


def ogbench(truth):
    return {
        "observations": truth.before,
        "next_observations": truth.after,
        "actions": np.concatenate(truth.actions),
        "rewards": np.concatenate(truth.rewards),
        "terminals": truth.last.astype("f4"),
        "masks": 1 - truth.terminals.astype("f4"),
    }


def exorl(truth, folder):
    rows = truth.rows(["actions", "rewards"])
    arrays = {name: rows[name] for name in ("observation", "action", "reward")}
    arrays |= {"discount": 1.0 - rows["is_terminal"][:, None], "physics": rows["observation"] * [1, 2]}
    for i, part in enumerate(np.split(np.arange(len(rows["action"])), np.flatnonzero(rows["is_first"])[1:])):
        write(folder / f"episode_{i}.npz", {name: array[part] for name, array in arrays.items()})
    return folder


def groups(truth, folder, prefix, observations):
    with h5py.File(folder / "a.h5", "w") as file:
        for i, (states, actions, rewards) in enumerate(
            zip(truth.states, truth.actions, truth.rewards, strict=True)
        ):
            arrays = {observations: states, "actions": actions, "rewards": rewards}
            file.create_group(f"{prefix}{i + 9}").update(
                arrays | {"terminated": truth.terminals[truth.ids == i]}
            )
            if observations.startswith("env_states"):
                file[f"{prefix}{i + 9}"].create_group("obs")
    return folder / "a.h5"


def renamed(arrays, **names):
    return {names.get(name, name): array for name, array in arrays.items()}


# What each tool writes, and the options that it needs.
LAYOUTS = {
    "TorchRL": (lambda t, folder: write(folder / "a.h5", ted(t) | {"collector/traj_ids": t.ids}), {}),
    "TorchRL with no ids": (lambda t, folder: write(folder / "a.npz", ted(t)), {}),
    "TorchRL, flattened": (lambda t, folder: {k.replace("/", "."): a for k, a in ted(t).items()}, {}),
    "TorchRL rollouts": (
        lambda t, folder: [{k: a[t.ids == i] for k, a in ted(t).items()} for i in range(len(t.lengths))],
        {},
    ),
    "OGBench": (lambda t, folder: ogbench(t), {}),
    "jaxrl": (lambda t, folder: renamed(ogbench(t), terminals="dones_float"), {}),
    "ExORL": (exorl, {}),
    "Dreamer 2": (lambda t, folder: t.rows(["actions", "rewards"]), {}),
    "Dreamer 3": (lambda t, folder: t.rows(["rewards"]), {"shifted": "rewards"}),
    "RLDS": (lambda t, folder: t.rows([]), {"shifted": "terminals"}),
    "ManiSkill": (lambda t, folder: groups(t, folder, "traj_", "obs"), {}),
    "ManiSkill with no observations": (lambda t, folder: groups(t, folder, "traj_", "env_states/cube"), {}),
    "other groups": (
        lambda t, folder: groups(t, folder, "runs/r", "x"),
        {"names": "episodes=runs/r*,observations=x"},
    ),
    "other names": (
        lambda t, folder: renamed(
            ogbench(t), observations="s", next_observations="s2", rewards="log/gain", masks="go"
        ),
        {"names": "observations=s, next_observations=s2, rewards=log/gain, ends=terminals, masks=go"},
    ),
}


@pytest.mark.parametrize("tool", LAYOUTS)
@settings(derandomize=True, max_examples=8, deadline=None)
@given(episodes=st.lists(st.tuples(st.integers(2, 5), st.booleans()), min_size=1, max_size=4))
def test_every_layout_gives_the_same_steps(tmp_path_factory, tool, episodes):
    (make, options), truth = LAYOUTS[tool], Truth(*zip(*episodes, strict=True))
    source = make(truth, tmp_path_factory.mktemp("layout"))
    truth.check(sources.read(source, None, Options(**options, level="trajectory")))


def scope_rl(**more):
    """It steps on after an end, so that `done` stays set until the time limit."""
    rows = np.arange(40) % 10
    arrays = renamed(steps(40), observations="state", actions="action", rewards="reward")
    return arrays | {"done": 1.0 * (rows > 5), "terminal": 1.0 * (rows == 9)} | more


def test_scope_rls_terminal_is_the_time_limit():
    arrays = scope_rl(step_per_trajectory=10, state_keys=None, info={}, pscore=np.full(40, 0.5))
    data = sources.read(arrays, None, Options(level="trajectory"))
    assert (data.lengths.tolist(), data.terminated.any(), data.ambiguity) == ([10] * 4, False, None)


@pytest.mark.parametrize(
    "arrays",
    [scope_rl(), scope_rl(pscore=np.ones(40)), steps(40, terminals=scope_rl()["done"], masks=np.ones(40))],
)
def test_a_flag_that_stays_set_never_splits_an_episode_in_silence(arrays):
    assert "--ends" in sources.load(arrays).ambiguity


def test_a_goal_inside_an_ogbench_trajectory_ends_only_its_transition():
    arrays = ogbench(TRUTH)
    arrays["masks"][1] = 0
    TRUTH.check(sources.load(arrays))
    data = sources.read(arrays, None, Options(level="transition"))
    assert np.array_equal(data.at_ends(data.terminated), arrays["masks"] == 0)


def test_ogbenchs_last_row_is_no_step():
    truth = Truth([3, 2], [False, False])
    rows = truth.rows([])
    stored = {"observations": rows["observation"], "actions": rows["action"], "terminals": rows["is_last"]}
    download = sources.load(stored | dict.fromkeys(["qpos", "qvel"], np.ones((7, 2))))
    assert np.array_equal(download.next_observations, truth.after) and not download.terminated.any()
    compact = {"terminals": bits("0011011"), "valids": ~rows["is_last"], "rewards": rows["reward"]}
    truth.check(sources.load(stored | compact), finals=False)


def test_tensors_and_padding():
    padded = {
        name: np.concatenate([a, 0 * a[:2]]) for name, a in (ted(TRUTH) | {"traj_ids": TRUTH.ids}).items()
    }
    tensors = {name: torch.tensor(a) for name, a in padded.items()} | {"mask": torch.arange(11) < 9}
    tensors["action"].requires_grad_()
    TRUTH.check(sources.load(tensors))


@pytest.mark.parametrize("batch", [[6], [2, 3]])
def test_a_tensordict(batch):
    tensordict = pytest.importorskip("tensordict")
    truth = Truth([3, 3], [False, True])
    # Nothing but the batch's shape shows where the first environment's steps stop.
    arrays = ted(truth) | {"next/done": truth.terminals[:, None], "next/truncated": np.zeros((6, 1), bool)}
    source = tensordict.TensorDict(arrays if len(batch) > 1 else ted(truth), [6]).unflatten_keys("/")
    truth.check(sources.load(source.reshape(batch)))


@pytest.mark.parametrize(
    "arrays",
    [
        TRUTH.rows(["rewards"]),
        TRUTH.rows([]),
        renamed(TRUTH.rows(["actions", "rewards"]), action="actions", reward="rewards"),
    ],
    ids=["Dreamer 3", "RLDS", "renamed"],
)
def test_rows_whose_shift_the_names_do_not_settle_are_refused(arrays):
    with pytest.raises(InputError, match=r"--shifted actions,rewards .* --shifted none"):
        sources.load(arrays)
    assert sources.load(arrays, shifted="none").steps == 12


PLAIN = {name: steps()[name] for name in ("observations", "actions")}
ENDS = np.array(bits("001001"))


@pytest.mark.parametrize(
    ("arrays", "name", "escape"),
    [
        ({"infos/reward": np.arange(6)}, "infos/reward", "rewards=none"),
        ({"gain": np.linspace(0, 1, 6)}, "gain", "rewards=none"),
        ({"rew": np.ones(6), "finished": ENDS}, "finished", "terminals=none"),
        ({"rew": np.ones(6), "over": ENDS.astype("i1")}, "over", "unread=over"),
        ({"rew": np.ones(6), "infos/done": 1.0 * ENDS}, "infos/done", "unread=infos/*"),
        (
            {"rew": np.ones(6), "dones": ENDS, "infos/truncated": ENDS},
            "infos/truncated",
            "unread=infos/truncated",
        ),
        ({"rew": np.ones(6), "terminals": ENDS, "timeouts": ENDS, "mask": ~ENDS}, "mask", "unread=mask"),
        ({"rew": np.ones(6), "step_type": np.arange(6) % 3}, "step_type", "unread=step_type"),
        ({"rew": np.ones(6), "terminals": ENDS, "discount": np.ones(6)}, "discount", "unread=discount"),
        ({"rew": np.ones(6), "episode_id": np.zeros(6), "is_last": ENDS}, "episode_id", "unread=episode_id"),
    ],
)
def test_an_array_that_may_hold_rewards_or_flags_is_never_passed_over(tmp_path, arrays, name, escape):
    for source in PLAIN | arrays, write(tmp_path / "a.h5", PLAIN | arrays):
        with pytest.raises(InputError, match=f'"{name}".*--names'):
            sources.load(source, ends=3)
        assert sources.load(source, names=escape).steps == 6


def test_arrays_that_plainly_are_no_rewards_or_flags_are_passed_over():
    others = {"timestamp": np.arange(6) / 30, "expert": np.arange(6) < 3, "masks": np.ones((6, 4))}
    for source in PLAIN | others, [PLAIN | others]:
        assert sources.load(source).steps == 6


def test_a_person_or_an_image_can_be_taken_out_of_the_observations():
    observed = {"angle": np.arange(6.0), "who": np.arange(6) // 3, "camera": np.zeros((6, 32, 32, 3), "u1")}
    data = sources.load(
        PLAIN | {"observations": observed}, person="observations/who", names="unread=*/camera"
    )
    assert [column.name for column in data.layout.observations] == ["observation.angle"]


def test_an_episodes_rewards_are_not_passed_over_either():
    with pytest.raises(InputError, match=r'episode 0 has no "rewards", but "gain"'):
        sources.load([PLAIN | {"gain": np.ones(6)}])
    with pytest.raises(InputError, match=r"episode 1 has .* unlike the episodes before it"):
        sources.load([PLAIN, steps()])
    with pytest.raises(InputError, match="one has none"):
        sources.load([sources.load(PLAIN), sources.load(steps())])


def test_only_data_with_no_rewards_declares_them_zero(tmp_path):
    for source in PLAIN, [PLAIN], write_lerobot(tmp_path, [[(0, 0), (0, 1)]]):
        reward = sources.load(source).layout.reward
        assert (reward.low, reward.high) == (0, 0)
    assert sources.load(steps(rewards=np.zeros(6))).layout.reward.high is None


def test_several_arrays_can_be_one_observation():
    arrays = {"angle": np.arange(6.0), "speed": -np.arange(6.0), "action": np.ones(6), "reward": np.ones(6)}
    arrays |= {"next_angle": arrays["angle"] + 1, "next_speed": arrays["speed"] - 1}
    data = sources.load(arrays, names="observations=speed+angle")
    assert [column.name for column in data.layout.observations] == ["observation.speed", "observation.angle"]
    assert data.next_observations[-1].tolist() == [-6, 6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": "reward=rewards"}, "Write ROLE=ARRAY"),
        ({"names": "rewards"}, "Write ROLE=ARRAY"),
        ({"names": "rewards=a+b"}, "several arrays"),
        ({"names": "rewards=gain"}, 'has no "gain".*Check --names'),
        ({"shifted": "states"}, "--shifted cannot be"),
        ({"shifted": "actions", "ends": "rows"}, "has no steps"),
    ],
)
def test_a_wrong_name_or_shift_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        sources.load(steps(), **options)


def test_data_with_next_observations_is_not_shifted():
    with pytest.raises(InputError, match="is not shifted"):
        sources.load(ogbench(TRUTH), shifted="actions")


def test_names_do_not_apply_to_a_format_that_fixes_them_or_to_public_data_without_them(tmp_path):
    folder, options = write_minari(tmp_path, [episode(2)]), {"names": "rewards=gain"}
    with pytest.raises(InputError, match="Leave out --names"):
        sources.load(folder, **options)
    for source in folder, steps(2):
        assert sources.read(source, None, Options(**options, sensitive=False)).rewards.tolist() == [0, 1]


def test_d3rlpy_2_0_stacks_its_episodes(tmp_path):
    truth = Truth([3, 3], [False, True])
    arrays = {"observations": truth.before, "actions": truth.actions, "rewards": truth.rewards}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({name: np.reshape(array, (2, 3, 1)) for name, array in arrays.items()})
        file.update(columns=[*arrays, "terminated"], terminated=truth.terminated, total_size=2, version="2.0")
    truth.check(sources.load(tmp_path / "a.h5"), finals=False)


def test_a_lerobot_episode_is_found_in_a_file_that_the_metadata_misses(tmp_path):
    write_lerobot(tmp_path, [[(0, 0), (0, 1)], [(1, 0)], [(0, 0)]], "v3.0")
    (tmp_path / "meta" / "episodes").mkdir()
    listed = pa.table({"episode_index": [0, 1], "data/chunk_index": [0, 0], "data/file_index": [0, 0]})
    pq.write_table(listed, tmp_path / "meta" / "episodes" / "file-000.parquet")
    assert sources.load(tmp_path).lengths.tolist() == [2, 1]


def test_unread_lerobot_columns_may_hold_anything(tmp_path):
    extras = {
        "tokens": [[1], [1, 2]],
        "image": [{"bytes": b"1"}] * 2,
        "task": ["x" * 999] * 2,
        "t": [None] * 2,
    }
    report = sources.inspect(write_lerobot(tmp_path, [[(0, 0), (0, 1)]], **extras))
    assert (report["steps"], report["possible_people"]) == (2, [])


@pytest.mark.parametrize("info", [{"name": "walks"}, []])
def test_another_tools_metadata_is_no_lerobot_folder(tmp_path, info):
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta" / "info.json").write_text(json.dumps(info))
    with pytest.raises(InputError, match=r"is not a Minari data set .* a LeRobot one"):
        sources.load(tmp_path)


@pytest.mark.parametrize("name", ["a.npz", "a.h5", "lerobot"])
def test_compressed_arrays_have_a_limit_on_their_unpacked_size(tmp_path, monkeypatch, name):
    monkeypatch.setattr("privorl.data.limits.MAX_UNPACKED", 2**20)
    arrays, path = {"observations": np.zeros((2000, 500)), "actions": np.zeros(2000)}, tmp_path / name
    if name == "a.npz":
        np.savez_compressed(path, **arrays)
    elif name == "a.h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("observations", data=arrays["observations"], compression="gzip")
            file["actions"] = arrays["actions"]
    else:
        write_lerobot(path, [[(0, 0)] * 2000], **{"observation.state": list(arrays["observations"])})

    def refuse():
        with pytest.raises(InputError, match=r"unpacks to over .* Save it without compression"):
            sources.load(path)

    assert peak_bytes(refuse) < 2**22
