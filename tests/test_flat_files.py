"""Files with a row for each step: their names, their episode ends and their faults."""

import io
import pickle
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from privorl import sources
from privorl.errors import InputError


def steps(n=6, **arrays):
    rng = np.random.default_rng(n)
    base = {
        "observations": rng.normal(size=(n, 3)).astype(np.float32),
        "actions": rng.uniform(-1, 1, (n, 2)).astype(np.float32),
        "rewards": np.arange(n, dtype=np.float32),
    }
    return {name: np.asarray(array) for name, array in (base | arrays).items()}


def write(path, arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            for name, array in arrays.items():
                file[name] = array.astype("S") if array.dtype.kind == "U" else array
    return path


@pytest.fixture(params=["data.hdf5", "data.npz"])
def path(request, tmp_path):
    return tmp_path / request.param


def bits(text):
    return [c == "1" for c in text]


@pytest.mark.parametrize(
    ("marks", "lengths", "terminated", "ambiguous"),
    [
        ({}, [6], "0", True),
        ({"terminals": "000000", "timeouts": "000000"}, [6], "0", True),
        ({"terminals": "001000"}, [3, 3], "10", False),
        ({"terminals": "001110", "timeouts": "000001"}, [3, 1, 1, 1], "1110", True),
        ({"terminals": "011011", "timeouts": "001001"}, [2, 1, 2, 1], "1111", True),
        ({"terminals": "011011"}, [2, 1, 2, 1], "1111", True),
        ({"terminals": "011010", "timeouts": "000001"}, [2, 1, 2, 1], "1110", True),
        ({"terminals": "100001000000", "timeouts": "000100010001"}, [1, 3, 2, 2, 4], "10100", True),
        ({"terminals": "111111"}, [1] * 6, "111111", False),
        ({"terminals": "100100", "timeouts": "010011"}, [1, 1, 2, 1, 1], "10100", False),
        ({"terminals": "001001", "timeouts": "001000"}, [3, 3], "11", False),
        ({"dones": "001001", "timeouts": "001000"}, [3, 3], "01", False),
        ({"dones": "001001", "terminated": "000001"}, [3, 3], "01", False),
        ({"episode_starts": "110010"}, [1, 3, 2], "000", False),
        ({"terminals": "011000", "episode_terminals": "001001"}, [3, 3], "10", False),
        ({"terminals": "011011", "episode_terminals": "011011"}, [2, 1, 2, 1], "1111", True),
        ({"dones": "001001", "infos/TimeLimit.truncated": "001000"}, [3, 3], "01", False),
        ({"dones": "001001", "discount": "111110"}, [3, 3], "01", False),
        ({"is_last": "001001", "discounts": "110111"}, [3, 3], "10", False),
    ],
)
def test_flags_give_the_right_episodes(marks, lengths, terminated, ambiguous):
    data = sources.load(steps(sum(lengths), **{name: bits(text) for name, text in marks.items()}))
    assert data.lengths.tolist() == lengths
    assert data.terminated.tolist() == bits(terminated)
    assert ("--ends" in (data.ambiguity or "")) == ambiguous


@pytest.mark.parametrize(
    ("ends", "lengths"),
    [
        ("flags", [2, 1, 2, 1]),
        ("runs", [3, 2, 1]),
        ("timeouts", [5, 1]),
        ("rows", [1] * 6),
        ("single", [6]),
        (2, [2, 2, 2]),
        ("3", [3, 3]),
    ],
)
def test_ends_settles_the_reading(ends, lengths):
    data = sources.load(steps(terminals=bits("011001"), timeouts=bits("000010")), ends=ends)
    assert (data.lengths.tolist(), data.ambiguity) == (lengths, None)


@pytest.mark.parametrize(
    ("ends", "cause"), [("soon", "cannot be"), (0, "cannot be"), (4, "whole"), ("jumps", "next")]
)
def test_an_impossible_ends_is_refused(ends, cause):
    with pytest.raises(InputError, match=cause):
        sources.load(steps(), ends=ends)


def test_ends_cannot_split_episodes_that_the_file_marks():
    data = sources.load(steps(episode_starts=bits("100100")), ends="rows")
    assert data.lengths.tolist() == [3, 3]
    assert any("--ends was not used" in note for note in data.notes)


def test_ends_cannot_contradict_end_flags():
    with pytest.raises(InputError, match="marks its episodes, and --ends rows"):
        sources.load(steps(episode_terminals=bits("001001")), ends="rows")


@pytest.mark.parametrize("option", [{"finals": "yes"}, {"actions": "box"}, {"precision": 16}])
def test_an_unknown_choice_is_refused(option):
    with pytest.raises(InputError, match="cannot be"):
        sources.load(steps(), **option)


def chained(lengths, **arrays):
    """Next observations that carry on within an episode and jump between episodes."""
    before = np.concatenate([100 * i + np.arange(n) for i, n in enumerate(lengths)])[:, None].astype(float)
    return steps(len(before), observations=before, next_observations=before + 1, **arrays)


def test_next_observations_tell_one_step_episodes_from_runs_of_flags():
    short, long = (chained(lengths, terminals=bits("011001")) for lengths in ([2, 1, 3], [3, 3]))
    assert (sources.load(short).lengths.tolist(), sources.load(short).ambiguity) == ([2, 1, 3], None)
    assert "--ends restarts" in sources.load(long).ambiguity
    assert sources.load(long, ends="restarts").lengths.tolist() == [3, 3]


def test_jumps_without_flags_are_a_guess_until_confirmed():
    guess, confirmed = sources.load(chained([2, 4])), sources.load(chained([2, 4]), ends="jumps")
    assert guess.lengths.tolist() == confirmed.lengths.tolist() == [2, 4]
    assert "--ends jumps" in guess.ambiguity and confirmed.ambiguity is None


def test_shuffled_rows_are_not_trusted_as_episodes():
    arrays = chained([3, 3], terminals=bits("001001"))
    data = sources.load({name: array[[4, 0, 5, 3, 1, 2]] for name, array in arrays.items()})
    assert "shuffled" in data.ambiguity
    assert np.array_equal(data.next_observations, data.observations + 1)


def test_terminal_flags_that_the_observations_run_through_may_only_mark_goals():
    assert "goals" in sources.load(chained([6], terminals=bits("001001"))).ambiguity


@pytest.mark.parametrize("ends", [None, "flags", 3])
def test_a_last_step_does_not_keep_the_next_episodes_first_observation(ends):
    arrays = steps(timeouts=bits("001001"))
    arrays["next_observations"] = np.roll(arrays["observations"], -1, axis=0)
    with pytest.raises(InputError, match=r"--finals unknown.*--finals stored"):
        sources.load(arrays, ends=ends)
    kept = sources.load(arrays, ends=ends, finals="stored")
    assert np.array_equal(kept.next_observations, arrays["next_observations"]) and kept.has_final.all()
    data = sources.load(arrays, ends=ends, finals="unknown")
    assert np.array_equal(data.next_observations[[2, 5]], data.observations[[2, 5]])
    assert not data.has_final.any()


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    lengths=st.lists(st.integers(1, 4), min_size=1, max_size=5),
    mark=st.sampled_from(["timeouts", "episode_starts", "episode_id", "episode_lengths", "episode_ends"]),
    finals=st.sampled_from(["none", "extra rows", "next"]),
)
def test_every_way_to_mark_episodes_gives_the_same_steps(lengths, mark, finals):
    episodes = [100.0 * i + np.arange(n + 1)[:, None] for i, n in enumerate(lengths)]
    before, stops = np.concatenate([e[:-1] for e in episodes]), np.cumsum(lengths)
    last = np.isin(np.arange(1, len(before) + 1), stops)
    marks = {
        "timeouts": last,
        "episode_starts": np.roll(last, 1),
        "episode_id": np.repeat(-np.arange(len(lengths)), lengths),
        "episode_lengths": lengths,
        "episode_ends": stops,
    }
    arrays = steps(len(before), observations=np.concatenate(episodes) if finals == "extra rows" else before)
    arrays |= {mark: np.array(marks[mark])} | ({"next_obs": before + 1} if finals == "next" else {})
    data = sources.load(arrays)
    assert (data.lengths.tolist(), data.ambiguity) == (lengths, None)
    assert np.array_equal(data.observations, before)
    assert np.array_equal(data.next_observations, before + (~last[:, None] if finals == "none" else 1))
    assert data.has_final.tolist() == [finals != "none"] * len(lengths)


def test_interleaved_episodes_are_brought_together(path):
    data = sources.load(write(path, steps(episode_id=[7, 3, 7, 3, 3, 7], terminals=bits("000010"))))
    assert data.rewards.tolist() == [1, 3, 4, 0, 2, 5]
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([3, 3], [True, False])


def test_other_names_shapes_and_groups(path):
    a = steps()
    arrays = {
        "Obs/velocity": a["observations"][:, 1:],
        "Obs/position": a["observations"][:, 0],
        "acts": a["actions"],
        "reward": a["rewards"][:, None],
        "done": np.array([0.0, 1, 0, 0, 0, 1])[:, None],
        "infos/name": np.array(["text is fine here"]),
    }
    data = sources.load(write(path, arrays))
    assert [c.name for c in data.layout.observations][:2] == [
        "observation.position",
        "observation.velocity[0]",
    ]
    for name, array in a.items():
        assert np.array_equal(getattr(data, name), array) and getattr(data, name).dtype == np.float32
    assert data.lengths.tolist() == [2, 4]


@pytest.mark.parametrize("shape", [(6,), (6, 1)])
def test_integer_actions_are_categories_that_keep_their_numbers(path, shape):
    labels = np.array([1, 7, 2**40, 1, 7, 7])
    data = sources.load(write(path, steps(actions=labels.reshape(shape))))
    (column,) = data.layout.actions
    assert (column.kind, column.values, column.declared) == ("category", (1, 7, 2**40), False)
    assert data.actions[:, 0].tolist() == [0, 1, 2, 0, 1, 1]
    assert data.to_d4rl()["actions"].tolist() == labels.tolist()


def test_values_do_not_shape_the_layout():
    whole = sources.load(
        steps(actions=np.ones((6, 2)), observations=np.zeros((6, 3)), terminals=bits("001001"))
    )
    assert whole.layout == sources.load(steps(40)).layout
    assert {(c.kind, c.low, c.high, c.static) for c in whole.layout.columns} == {
        ("number", None, None, False)
    }


def test_d3rlpy_1_says_whether_actions_are_discrete(path):
    for discrete, dtype, kind in ((True, float, "category"), (False, int, "integer")):
        data = sources.load(write(path, steps(actions=np.arange(6, dtype=dtype), discrete_action=discrete)))
        assert (data.format, data.layout.actions[0].kind) == ("d3rlpy-1", kind)


def spoiled(name, row, value):
    array = steps()[name]
    array.reshape(6, -1)[row, -1] = value
    return array


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"observations": spoiled("observations", 4, np.nan)}, r'row 4: "observation\[2\]" is NaN'),
        ({"next_obs": spoiled("observations", 1, np.inf)}, "row 1, next observation: .* is infinite"),
        ({"rewards": spoiled("rewards", 5, -np.inf)}, 'row 5: "reward" is infinite'),
        ({"actions": np.zeros((5, 2))}, '"actions" has 5 rows and the rewards have 6'),
        ({"observations": np.zeros((7, 3)), "timeouts": bits("001001")}, "has 7 rows"),
        ({"next_obs": np.zeros((6, 2))}, "must have one shape"),
        ({"terminals": [0, 0, 2, 0, 0, 0]}, 'row 2: "terminals" is 2'),
        ({"rewards": np.zeros((6, 2))}, "one value for each step"),
        ({"episode_lengths": [2, 2]}, "does not divide"),
        ({"observations": np.zeros((6, 8, 8, 3), np.uint8)}, '"observations" holds images'),
        ({"observations": ["go left"] * 6}, '"observations" holds text'),
        ({"observations": np.ones((6, 5000))}, "limit is 4,096"),
        ({"actions": np.zeros((6, 0))}, "no values"),
        ({"actions": [0.5] * 6, "discrete_action": True}, "discrete but holds 0.5"),
        (steps(0), "no steps"),
        (
            {"observations": np.eye(6)[:, 3:] * 1e299},
            r'row 3: 1e\+299 in "observation\[0\]" is past the limit',
        ),
        ({"next_obs": np.full((6, 3), -1e299)}, "row 0, next observation: .* past the limit"),
        ({"rewards": np.arange(6) * 2**60}, 'row 5: .* in "reward" is past the limit'),
        ({"episode_starts": bits("000000")}, "marks no episode"),
        ({"person": [1, 2]}, '"person" has 2 values for 6 steps in 1 episodes'),
        ({"person": [1, 1, 1, np.nan, 2, 2]}, 'row 3: "person" has no id'),
        ({"person": list("aab") + [""] * 3}, 'row 3: "person" has no id'),
        ({"eps_id": [5] * 6, "t": [0, 1, 2] * 2}, 'episode 5 has two rows whose "t" is 0'),
    ],
)
def test_a_fault_is_named_with_its_place(path, arrays, message):
    with pytest.raises(InputError, match=f"{path.name}.*{message}"):
        sources.load(write(path, steps(**arrays)))


def test_a_missing_array_is_named(path):
    with pytest.raises(InputError, match=r'no "observations"; it has .*pixels'):
        sources.load(write(path, {"pixels": np.zeros(3), "actions": np.zeros(3)}))


def test_a_cut_off_file_is_refused(path):
    whole = write(path, steps(200)).read_bytes()
    for size in (0, 10, len(whole) // 2, len(whole) - 10):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match="cut off"):
            sources.load(path)


class Marker:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_is_unpickled(tmp_path):
    objects = np.array([Marker(tmp_path / "unpickled")] * 6)
    assert sources.load(write(tmp_path / "a.npz", steps(infos=objects))).steps == 6
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(objects))
    for bad in (
        write(tmp_path / "b.npz", steps(actions=objects)),
        write(tmp_path / "c.npz", steps(privorl=objects[:1])),
        tmp_path / "a.pkl",
    ):
        with pytest.raises(InputError):
            sources.load(bad)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("how", ["link", "link to a link", "link in a group", "virtual", "external"])
def test_arrays_in_other_files_are_not_followed(tmp_path, how):
    arrays, other = steps(), str(write(tmp_path / "other.hdf5", steps()))
    arrays.pop("observations").tofile(tmp_path / "raw")
    with h5py.File(write(tmp_path / "a.hdf5", arrays), "a") as file:
        link = h5py.ExternalLink(other, "observations")
        if how == "link to a link":
            file["hidden"], file["observations"] = link, h5py.SoftLink("/hidden")
        elif how.startswith("link"):
            file["observations" if how == "link" else "observations/x"] = link
        elif how == "virtual":
            layout = h5py.VirtualLayout((6, 3), "f4")
            layout[:] = h5py.VirtualSource(other, "observations", (6, 3))
            file.create_virtual_dataset("observations", layout)
        else:
            file.create_dataset("observations", (6, 3), "f4", external=[(str(tmp_path / "raw"), 0, 72)])
    with pytest.raises(InputError, match="another file"):
        sources.load(tmp_path / "a.hdf5")


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rows", [10**7, 10**12])
def test_what_a_header_claims_is_not_allocated(path, rows):
    shapes = {"observations": (rows, 4), "actions": (rows, 2), "rewards": (rows,)}
    with zipfile.ZipFile(path, "w") if path.suffix == ".npz" else h5py.File(path, "w") as file:
        for name, shape in shapes.items():
            if path.suffix == ".npz":
                header = io.BytesIO()
                np.lib.format.write_array_header_1_0(
                    header, {"descr": "<f4", "fortran_order": False, "shape": shape}
                )
                file.writestr(f"{name}.npy", header.getvalue())
            else:
                file.create_dataset(name, shape, "f4", chunks=True)

    def refuse():
        with pytest.raises(InputError, match=r"limit|can hold"):
            sources.load(path)

    assert peak_bytes(refuse) < 2**21


def test_loading_takes_at_most_three_times_the_raw_size(path):
    n = 500_000
    arrays = steps(n, actions=np.arange(n, dtype=np.int32) % 5, timeouts=np.arange(n) % 100 == 99)
    write(path, arrays)
    assert peak_bytes(lambda: sources.load(path)) < 3 * sum(array.nbytes for array in arrays.values())


def test_the_callers_arrays_are_left_alone():
    arrays = steps(actions=np.array([5.0, 9, 5, 9, 5, 5]), discrete_action=True)
    assert sources.load(arrays).actions.max() == 1
    assert arrays["actions"].max() == 9
