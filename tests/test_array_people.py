"""The owner says who the person is, wherever an unread array could be one."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_episode_files import STORAGES, episode, write_lerobot, write_minari
from test_flat_files import chained, steps, write

from privorl import sources
from privorl.data.episodes import id_texts
from privorl.data.options import Options
from privorl.errors import InputError

LEVELS = ("transition", "trajectory")
LENGTH = 3
# The person of each of six episodes.
IDS = {"integers": [7, 3, 7, 12, 3, 7], "floats": [7.0, 3.0, 7.0, 12.0, 3.0, 7.0], "words": list("bcbacb")}


def flat(ids, **more):
    rows = LENGTH * len(ids)
    return steps(rows, timeouts=np.arange(rows) % LENGTH == LENGTH - 1, **more)


def own_steps(number):
    """Its rewards are the episode's number."""
    return steps(LENGTH, rewards=np.full(LENGTH, float(number)))


def by_row(path, ids, name="infos/who"):
    arrays = flat(ids, rewards=np.repeat(np.arange(len(ids), dtype=float), LENGTH))
    return write(path, arrays | {name: np.repeat(ids, LENGTH)}), name


def by_episode(folder, ids):
    arrays = flat(ids, rewards=np.repeat(np.arange(len(ids), dtype=float), LENGTH), who=ids)
    return write(folder / "a.npz", arrays), "who"


def step_infos(folder, ids):
    arrays = flat(ids, rewards=np.repeat(np.arange(len(ids), dtype=float), LENGTH))
    return arrays | {"infos": [{"who": id} for id in ids for _ in range(LENGTH)]}, "infos/who"


def one_file_each(folder, ids):
    for number, id in enumerate(ids):
        write(
            folder / f"{number}.npz",
            own_steps(number) | {"who": np.array(id), "episode_id": np.zeros(LENGTH)},
        )
    return folder, "who"


def in_minari(folder, ids, storage):
    def infos(id):
        return {"who": [id] * (LENGTH + 1) if isinstance(id, str) else np.full(LENGTH + 1, id)}

    episodes = [
        episode(LENGTH, rewards=np.full(LENGTH, float(n)), infos=infos(id)) for n, id in enumerate(ids)
    ]
    return write_minari(folder, episodes, storage=storage), "infos/who" if storage == "hdf5" else "infos.who"


def in_lerobot(folder, ids):
    rows = [(number, frame) for number in range(len(ids)) for frame in range(LENGTH)]
    columns = {"who": np.repeat(ids, LENGTH), "next.reward": [float(number) for number, _ in rows]}
    return write_lerobot(folder, [rows], **columns), "who"


def in_robomimic(folder, ids, attribute):
    with h5py.File(folder / "a.hdf5", "w") as file:
        for number, id in enumerate(ids):
            demo = file.create_group(f"data/demo_{number}")
            demo.update(own_steps(number))
            demo.attrs["num_samples"] = LENGTH + number
            (demo.attrs if attribute else demo)["who"] = id if attribute else [id] * LENGTH
    return folder / "a.hdf5", "who"


WRITERS = {
    "npz": lambda folder, ids: by_row(folder / "a.npz", ids),
    "hdf5": lambda folder, ids: by_row(folder / "a.hdf5", ids),
    "by episode": by_episode,
    "infos": step_infos,
    "files": one_file_each,
    "list": lambda folder, ids: ([own_steps(n) | {"who": id} for n, id in enumerate(ids)], "who"),
    "lerobot": in_lerobot,
    "robomimic": lambda folder, ids: in_robomimic(folder, ids, attribute=False),
    "attribute": lambda folder, ids: in_robomimic(folder, ids, attribute=True),
    **{f"minari {each}": lambda folder, ids, each=each: in_minari(folder, ids, each) for each in STORAGES},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", IDS)
@pytest.mark.parametrize("format", WRITERS)
def test_no_run_until_the_owner_names_the_person_or_says_that_there_is_none(tmp_path, format, kind):
    source, name = WRITERS[format](tmp_path, ids := IDS[kind])
    assert sources.inspect(source)["possible_people"] == [name]
    for level in LEVELS:
        for data in source, sources.load(source):
            with pytest.raises(InputError, match=f"--person {name} .* --person none"):
                sources.read(data, None, Options(level=level))
            assert sources.read(data, None, Options(person="none", level=level)).people is None
        data = sources.read(source, None, Options(person=name, level=level))
        numbers = data.rewards[data.offsets[:-1]].astype(int)
        assert sorted(numbers) == list(range(6)) and len(data.person_ids) == 3
        assert data.person_ids[data.people].tolist() == [str(ids[n]).removesuffix(".0") for n in numbers]


ROWS = np.arange(120)
NO_IDS = {
    "a measurement": np.random.default_rng(0).normal(size=120),
    "a constant": np.full(120, 4),
    "a flag": ROWS // 10 % 2,
    "a step count": ROWS % 20,
    "a countdown": 20.0 - ROWS % 20,
    "a row number": ROWS,
    "lives left": 3 - ROWS % 20 // 6,
    "a vector": np.c_[ROWS // 20, ROWS // 20],
    "a list of names": np.array(["hip", "knee", "ankle"]),
}


@pytest.mark.parametrize("kind", NO_IDS)
def test_what_plainly_is_no_id_raises_no_doubt(kind):
    assert not sources.inspect(steps(120, timeouts=ROWS % 20 == 19, other=NO_IDS[kind]))["possible_people"]


@pytest.mark.parametrize(
    "arrays",
    [
        {"who": ROWS % 40, "terminals": ROWS % 7 == 0},
        {"who": ROWS % 4 + 1},
        {"who": ROWS // 30, "timeouts": ROWS % 20 == 19},
        {"who": ROWS // 40, "episode_id": ROWS // 20 % 2},
        {"who": np.where(ROWS == 5, np.nan, ROWS // 20), "timeouts": ROWS % 20 == 19},
        {"who": np.array([*map(str, ROWS // 20)], object), "timeouts": ROWS % 20 == 19},
    ],
    ids=["interleaved", "no flags", "between flags", "episodes counted by person", "a gap", "pickled"],
)
def test_ids_are_doubted_where_they_do_not_line_up_with_the_episodes(tmp_path, arrays):
    assert sources.inspect(write(tmp_path / "a.npz", steps(120, **arrays)))["possible_people"] == ["who"]


def test_next_observations_show_that_a_changing_value_is_no_person():
    arrays = chained([20] * 6, timeouts=ROWS % 20 == 19, cell=ROWS * 7 % 31)
    assert not sources.inspect(arrays)["possible_people"]


def test_pieces_of_one_episode_in_a_list_are_doubted():
    whole, cut = (
        [own_steps(0) | {"traj_ids": [id] * LENGTH} for id in ids] for ids in ([4, 5, 6], [4, 4, 6])
    )
    assert not sources.inspect(whole)["possible_people"]
    assert sources.inspect(cut)["possible_people"] == ["traj_ids"]


def test_only_sensitive_data_has_to_settle_the_person_or_to_have_the_array():
    arrays = flat(IDS["words"], who=IDS["words"])
    assert sources.read(arrays, None, Options(level="trajectory", sensitive=False)).people is None
    assert sources.read(arrays, None, Options(person="patient", sensitive=False)).people is None
    assert sources.read(arrays, None, Options(person="who", sensitive=False)).person_ids.tolist() == list(
        "abc"
    )
    with pytest.raises(InputError, match=r'no "patient"; it has .*who. Check --person'):
        sources.load(arrays, person="patient")
    with pytest.raises(InputError, match=r"Pass it to privorl\.load"):
        sources.load(sources.load(arrays), person="who")


def test_an_episode_has_one_person_and_every_part_has_ids():
    with pytest.raises(InputError, match='episode 1: "who" changes inside'):
        sources.load([own_steps(0) | {"who": 1}, own_steps(1) | {"who": [1, 1, 2]}], person="who")
    with pytest.raises(InputError, match="Part 2 does not give people's ids"):
        sources.load([sources.load(steps(person=[1] * 6)), sources.load(steps())])


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=8), st.data())
def test_ids_stay_with_their_steps_in_a_selection(ids, draw):
    rewards = np.repeat(ids, LENGTH).astype(float)
    data = sources.load(flat(ids, rewards=rewards, person=rewards))
    chosen = data.select(np.array(sorted(draw.draw(st.sets(st.integers(0, len(ids) - 1), min_size=1)))))
    assert chosen.person_ids[chosen.people].astype(float).tolist() == chosen.rewards[::LENGTH].tolist()


def test_an_id_is_the_same_however_it_is_stored():
    assert set(id_texts([7, 7.0, np.float32(7), "7", b"007", " 7.0"])) == {"7"}
    assert id_texts([2**60 + 1, "7a", 0]).tolist() == [str(2**60 + 1), "7a", "0"]
