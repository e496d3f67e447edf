"""One unit never changes how another is read: with one more, the rest are the same or a file is refused."""

import json
from dataclasses import dataclass

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from test_episode_files import edit_metadata, write_minari
from test_flat_files import bits, chained, steps, write

from privorl import sources
from privorl.data.options import ENDS, Options
from privorl.errors import InputError
from privorl.formats.assembly import Raw
from privorl.formats.coding import EXACT_32
from privorl.formats.columns import plain_layout


@dataclass
class Episode:
    """Each observation starts with 100 times the episode's tag, which finds its steps again."""

    tag: int
    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminals: np.ndarray
    timeouts: np.ndarray

    @property
    def last(self):
        return np.arange(len(self.rewards)) == len(self.rewards) - 1


def draw_style(rng):
    return {
        "states": rng.choice(["f4", "f8", "i2", "u2", "i8"]),
        "actions": rng.choice(["f4", "f8", "i4", "i8", "u8", "?"]),
        "rewards": rng.choice(["f4", "f8", "i8"]),
        "action shape": [(), (1,)][rng.integers(2)],
        "longest": rng.choice([1, 4, 4]),
        "terminal": rng.choice([0, 0.5, 1]),
        "repeats": rng.choice([0, 0, 0.5]),
    }


def draw_episode(rng, tag, style):
    n = rng.integers(1, style["longest"] + 1)
    last, ended = np.arange(n) == n - 1, rng.random() < style["terminal"]
    states = np.c_[100 * tag + np.arange(n + 1), rng.integers(9, size=n + 1) * 0.3].astype(style["states"])
    actions = rng.integers(3 + tag, size=(n, *style["action shape"])).astype(style["actions"])
    terminals = (last & ended) | ((rng.random(n) < style["repeats"]) & (np.arange(n) > 0))
    return Episode(
        tag,
        states,
        actions,
        (rng.integers(20, size=n) / 10).astype(style["rewards"]),
        terminals,
        last & (not ended),
    )


def draw_neighbours(rng):
    """The episodes, and the same with one more, whose tag is 0 and whose style may differ in one way."""
    style, other = draw_style(rng), draw_style(rng)
    episodes = [draw_episode(rng, tag, style) for tag in range(1, rng.integers(2, 7))]
    key, at = rng.choice(list(style)), rng.integers(len(episodes) + 1)
    return episodes, [*episodes[:at], draw_episode(rng, 0, style | {key: other[key]}), *episodes[at:]]


def joined(episodes, part, dtype=None):
    return np.concatenate([np.asarray(part(e), dtype) for e in episodes])


def flat(episodes, rng):
    """The choices come from `rng`, and so are the same for both neighbours. So is each array's type."""
    states, actions = rng.choice(["f4", "f8", "i8"]), rng.choice(["f4", "i8"])
    arrays = {
        "obs": joined(episodes, lambda e: e.states[:-1], states),
        "act": joined(episodes, lambda e: e.actions.ravel(), actions),
        rng.choice(["rewards", "rew", "unread"]): joined(episodes, lambda e: e.rewards, "f4"),
    }
    terminals, timeouts = joined(episodes, lambda e: e.terminals), joined(episodes, lambda e: e.timeouts)
    last, tags = joined(episodes, lambda e: e.last), joined(episodes, lambda e: e.last * 0 + e.tag)
    lengths = np.array([len(e.rewards) for e in episodes])
    flagged = {"terminals": terminals, "timeouts": timeouts}
    marks = [
        *[flagged] * 4,
        {"dones": terminals | timeouts, "timeouts": timeouts},
        {"terminals": terminals, "episode_terminals": last},
        {"terminals": terminals, "episode_ends": np.cumsum(lengths)},
        {"terminals": terminals, "episode_starts": np.roll(last, 1)},
        {"terminals": terminals, "episode_lengths": lengths},
        {"terminals": terminals, "eps_id": tags, "t": joined(episodes, lambda e: np.arange(len(e.rewards)))},
        flagged | {"episode_idx": np.array([e.tag for e in episodes])},
        flagged | {"person": tags},
        flagged | {"person": np.array([e.tag for e in episodes])},
        {"terminals": terminals, "person": tags.astype(str)},
        {"episode_lengths": lengths, "person": np.array([e.tag for e in episodes])},
        {"is_last": last, "discount": 1.0 - (terminals & last)},
        {"terminals": last, "masks": 1.0 - terminals},
        {"terminals": last, "valids": ~terminals | last},
        {"done": terminals | last, "terminal": last, "pscore": tags * 0 + 0.5},
        {"next/done": last, "next/terminated": terminals, "traj_ids": tags},
    ]
    # The added episode always has its own final observation.
    shifted = joined(episodes, lambda e: e.states[1:], states)
    others = [e for e in episodes if e.tag]
    shifted[last & (tags > 0)] = [e.states[0] for e in [*others[1:], others[0]]]
    nexts = [
        {},
        {"next_obs": joined(episodes, lambda e: e.states[1:], states)},
        {"next_obs": shifted},
        {"obs": joined(episodes, lambda e: e.states, states)},
    ]
    return arrays | marks[rng.integers(len(marks))] | nexts[rng.integers(len(nexts))]


def as_lists(episodes, folder, rng):
    return {
        "observations": [row for e in episodes for row in e.states[:-1]],
        "actions": [action for e in episodes for action in e.actions.ravel().tolist()],
        "rewards": [reward for e in episodes for reward in e.rewards],
        "timeouts": joined(episodes, lambda e: e.last),
    }


def as_d3rlpy_1(episodes, folder, rng):
    arrays = {
        "observations": joined(episodes, lambda e: e.states[:-1], "f4"),
        "actions": joined(episodes, lambda e: e.actions.ravel(), "f4"),
        "rewards": joined(episodes, lambda e: e.rewards, "f4"),
        "terminals": joined(episodes, lambda e: e.terminals, "f4"),
        "episode_terminals": joined(episodes, lambda e: e.last, "f4"),
        "discrete_action": np.array(rng.random() < 0.5),
    }
    return write(folder / "a.h5", arrays | ({"version": np.array("1.0")} if rng.random() < 0.5 else {}))


def as_d3rlpy_2(episodes, folder, rng):
    with h5py.File(folder / "a.h5", "w") as file:
        file.update(columns=["observations", "actions"], num_episodes=len(episodes), version="2.1")
        for i, e in enumerate(episodes):
            parts = {"observations": e.states[:-1], "actions": e.actions, "rewards": e.rewards}
            file.update({f"{name}_{i}": a for name, a in (parts | {"terminated": e.terminals[-1]}).items()})
    return folder / "a.h5"


def as_robomimic(episodes, folder, rng):
    with h5py.File(folder / "a.hdf5", "w") as file:
        for i, e in enumerate(episodes):
            parts = {"obs/x": e.states[:-1], "actions": e.actions, "rewards": e.rewards, "dones": e.terminals}
            parts |= {"next_obs/x": e.states[1:]} if e.tag % 2 else {}
            file.create_group(f"data/demo_{i}").update(parts)
    return folder / "a.hdf5"


def as_exorl(episodes, folder, rng):
    """A list of episodes or one flat dict, in which a row holds the action and the reward that led to it."""
    rows = [
        {
            "observation": e.states.astype("f4"),
            "action": np.append(0, e.actions + 1.0),
            "reward": np.append(0.0, e.rewards),
            "discount": np.append(1.0, ~(e.terminals & e.last)),
            "is_first": np.arange(len(e.states)) == 0,
        }
        for e in episodes
    ]
    return rows if rng.random() < 0.5 else {name: np.concatenate([r[name] for r in rows]) for name in rows[0]}


def as_minari(episodes, folder, rng):
    storage = rng.choice(["hdf5", "hdf5", "arrow", "parquet"])
    # Arrow's storage takes only the spaces' own type.
    dtype = None if storage == "hdf5" else "f4"
    buffers = [
        EpisodeBuffer(
            observations=np.asarray(e.states, dtype),
            actions=np.asarray(e.actions.reshape(-1, 1), dtype),
            rewards=e.rewards,
            terminations=e.terminals,
            truncations=e.timeouts,
        )
        for e in episodes
    ]
    write_minari(folder, buffers, spaces.Box(0, 999, (2,)), spaces.Box(0, 9, (1,)), str(storage))
    if storage == "hdf5" and rng.random() < 0.5:
        edit_metadata(folder, observation_space=None, action_space=None)
    return folder


def as_lerobot(episodes, folder, rng):
    names = ("observation.state", "action", "next.reward", "next.done", "next.truncated")
    features = {name: {"dtype": "float32", "shape": [1]} for name in names}
    for name in "meta", "data":
        (folder / name).mkdir()
    (folder / "meta" / "info.json").write_text(json.dumps({"codebase_version": "v2.1", "features": features}))
    for i, e in enumerate(episodes):
        actions = list(e.actions) if e.actions.ndim > 1 else e.actions
        columns = list(e.states[:-1]), actions, e.rewards, e.terminals | e.timeouts, e.timeouts
        table = dict(zip(names, columns, strict=True)) | {"episode_index": [i] * len(e.rewards)}
        pq.write_table(pa.table(table), folder / "data" / f"{i}.parquet")
    return folder


# Each format's writer, and its number of pairs.
FORMATS = {
    "arrays": (lambda episodes, folder, rng: flat(episodes, rng), 600),
    "npz": (lambda episodes, folder, rng: write(folder / "a.npz", flat(episodes, rng)), 40),
    "hdf5": (lambda episodes, folder, rng: write(folder / "a.hdf5", flat(episodes, rng)), 40),
    "lists": (as_lists, 150),
    "d3rlpy-1": (as_d3rlpy_1, 60),
    "d3rlpy-2": (as_d3rlpy_2, 80),
    "exorl": (as_exorl, 60),
    "robomimic": (as_robomimic, 40),
    "minari": (as_minari, 50),
    "lerobot": (as_lerobot, 40),
}


def accepted(source, options):
    try:
        data = sources.read(source, None, options)
    except InputError:
        return None
    return None if data.ambiguity and (options.level != "transition" or data.people is not None) else data


def as_read(data, level):
    """All that a run can see of the units whose tag is not 0."""

    def labels(matrix, columns):
        return [
            [c.values[int(x)] if c.values else x for x, c in zip(row, columns, strict=True)] for row in matrix
        ]

    layout = data.layout
    rows = zip(
        labels(data.observations, layout.observations),
        labels(data.actions, layout.actions),
        data.rewards,
        labels(data.next_observations, layout.observations),
        data.at_ends(data.terminated),
        data.at_ends(~data.has_final),
        data.at_ends(True) & (level != "transition" or data.people is not None),
        strict=True,
    )
    # Values that are not declared are sensitive, and a mechanism chooses among them.
    columns = [c if c.declared else c.model_copy(update={"values": ()}) for c in layout.columns]
    types = [array.dtype for array in (data.observations, data.actions, data.rewards, data.next_observations)]
    rest = layout.model_dump(exclude={"observations", "actions"})
    kept = sorted((row for row in rows if row[0][0] >= 100), key=lambda row: row[0][0])
    return kept, columns, types, rest, dict(data.reading), data.people is None


def draw_options(rng, ends):
    def sometimes(*choices):
        return choices[rng.integers(len(choices))] if rng.random() < 0.35 else None

    level = rng.choice(["trajectory", "transition"])
    declared = sometimes("stored", "unknown"), sometimes("discrete", "continuous"), sometimes(32, 64)
    return Options(sometimes(*ends), *declared, level=level)


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_one_more_episode_leaves_the_others_as_they_were(tmp_path, format):
    writer, pairs = FORMATS[format]
    compared = 0
    for seed in range(pairs):
        rng = np.random.default_rng(seed)
        # The added episode ends in a flag, which under the other rules need not end it.
        options, found = draw_options(rng, ["flags", "rows"]), []
        for side, episodes in enumerate(draw_neighbours(rng)):
            (folder := tmp_path / f"{seed}-{side}").mkdir()
            found.append(accepted(writer(episodes, folder, np.random.default_rng([seed, 1])), options))
        if None not in found:
            compared += 1
            assert as_read(found[0], options.level) == as_read(found[1], options.level), seed
    assert compared > pairs / 3


@pytest.mark.slow
def test_one_more_row_leaves_the_other_transitions_as_they_were():
    """In a file with next observations, under every rule and wherever the row goes."""
    compared = 0
    for seed in range(1000):
        rng = np.random.default_rng(seed)
        arrays = flat(draw_neighbours(rng)[0], rng)
        rows = len(arrays["act"])
        if "next_obs" not in arrays or "person" in arrays or any(len(a) != rows for a in arrays.values()):
            continue
        options = Options(rng.choice([None, None, *ENDS]), rng.choice([None, "stored"]), level="transition")
        at, more = rng.integers(rows + 1), {}
        for name, array in arrays.items():
            row = rng.integers(2) if array.dtype == bool else 9 if name == "t" else rng.choice(array)
            more[name] = np.insert(array, at, [7, 7] if name == "obs" else row, axis=0)
        found = [accepted(each, options) for each in (arrays, more)]
        if None not in found:
            compared += 1
            assert as_read(found[0], "transition") == as_read(found[1], "transition"), seed
    assert compared > 120


@pytest.mark.parametrize("ends", [None, *ENDS, 2])
def test_one_more_person_leaves_the_others_as_they_were_under_any_rule(ends):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        person = rng.permutation(np.repeat(np.arange(4), 4))
        states = (100.0 * person + rng.random(16))[:, None]
        after = np.where(rng.random((16, 1)) < 0.5, np.roll(states, -1), states + 0.5)
        flags = {name: rng.random(16) < rng.random() for name in ("terminals", "timeouts")}
        more = steps(16, observations=states, next_obs=after, person=person, **flags)
        fewer = {name: array[person > 0] for name, array in more.items()}
        first, second = (sources.load(arrays, ends=ends, finals="stored") for arrays in (fewer, more))
        assert as_read(first, "trajectory") == as_read(second, "trajectory") and not second.ambiguity
        assert np.array_equal(np.repeat(second.people, second.lengths), second.observations[:, 0] // 100)


def test_one_row_that_is_not_terminal_leaves_the_others_terminal():
    for flags in ([True] * 50, [True] * 20 + [False] + [True] * 30):
        assert sources.load(steps(len(flags), terminals=flags)).terminated.sum() == 50


def test_a_one_step_episode_does_not_join_the_others_in_pairs():
    data = sources.load(steps(17, terminals=bits("00011000000010000"), timeouts=bits("00000000100000001")))
    assert data.lengths.tolist() == [4, 1, 4, 4, 4] and "--ends flags" in data.ambiguity


def test_a_real_step_of_zeros_is_kept_in_any_episode():
    values = np.array([0.0, 1, 0, 1])
    data = sources.load({"obs": values, "act": values, "rew": values, "episode_lengths": [2, 2]})
    assert data.lengths.tolist() == [2, 2]


def test_the_reading_does_not_show_that_every_person_has_one_step():
    short = steps(3, timeouts=bits("111"), person=[0, 1, 2])
    long = steps(5, timeouts=bits("11101"), person=[0, 1, 2, 3])
    assert sources.load(short).reading == sources.load(long).reading


def test_one_unsigned_episode_does_not_make_the_others_actions_continuous(tmp_path):
    rng = np.random.default_rng(0)
    style = draw_style(rng)
    episodes = [draw_episode(rng, i, style | {"actions": dtype}) for i, dtype in enumerate(["i8", "u8"])]
    with pytest.raises(InputError, match="--actions discrete"):
        sources.load(as_d3rlpy_2(episodes, tmp_path, rng))


@pytest.mark.parametrize("name", ["t", "episode_id", "person"])
def test_one_float_in_a_list_does_not_change_the_others_order_or_ids(name):
    arrays = steps(3) | {"episode_id": [0, 0, 1], name: [2**60 + 1, 2**60, 0.5]}
    with pytest.raises(InputError, match=f'"{name}" is stored in more than one way'):
        sources.load(arrays)


@pytest.mark.parametrize("wide", ["obs", "next_obs"])
def test_one_wider_episode_in_a_list_does_not_move_the_others_jumps(wide):
    """The array that is not `wide` has 64 bits throughout, so the two agree only after rounding."""
    states, found = 100.1 + np.arange(5)[:, None], []
    for more in ([], [np.array([0.3])]):
        arrays = {"obs": states[:-1], "next_obs": states[1:]}
        arrays = {name: [*(a.astype("f4") if name == wide else a), *more] for name, a in arrays.items()}
        data = sources.load(arrays | {"act": np.zeros(4 + len(more))}, ends="jumps", precision=32)
        found.append(data.lengths.tolist())
    assert found == [[4], [4, 1]]


def test_one_file_of_float_ids_does_not_join_the_others_episodes(tmp_path):
    rng = np.random.default_rng(0)
    style = draw_style(rng)
    as_lerobot([draw_episode(rng, tag, style) for tag in range(3)], tmp_path, rng)
    for i, id in enumerate([2**60, 2**60 + 1, 7.0]):
        table = pq.read_table(path := tmp_path / "data" / f"{i}.parquet").drop_columns("episode_index")
        pq.write_table(table.append_column("episode_index", [[id] * len(table)]), path)
    with pytest.raises(InputError, match='"episode_index" is stored in more than one way'):
        sources.load(tmp_path)
    path.unlink()
    assert len(sources.load(tmp_path)) == 2


def test_more_labels_than_float32_can_number_are_refused(monkeypatch):
    """Their codes would be rounded, so that one new label would give other rows their neighbours' labels."""
    assert np.float32(EXACT_32 - 1) < np.float32(EXACT_32) == np.float32(EXACT_32 + 1)
    monkeypatch.setattr("privorl.formats.columns.EXACT_32", 1000)
    labels = np.arange(1001, dtype=np.int32)
    raw = Raw("The file", {}, {"action": labels}, *[labels] * 4)
    with pytest.raises(InputError, match="1,001 different values"):
        plain_layout(raw, Options())


def test_a_row_keeps_its_terminal_flag_only_where_it_is_the_unit():
    arrays = chained([3, 3], terminals=bits("011011"), episode_id=[0, 0, 0, 1, 1, 1])
    for level, count in ("trajectory", 2), ("transition", 4):
        assert sources.read(arrays, None, Options(level=level)).terminated.sum() == count


@pytest.mark.parametrize(
    ("writer", "change", "option"),
    [
        (as_d3rlpy_2, {"actions": "f4"}, {"actions": "discrete"}),
        (as_d3rlpy_2, {"states": "f8"}, {"precision": 32}),
        (as_minari, {"rewards": "f8"}, {"precision": 32}),
        (as_lerobot, {"rewards": "f8"}, {"precision": 32}),
    ],
)
def test_an_episode_of_another_type_is_refused_with_the_option_that_settles_it(
    tmp_path, writer, change, option
):
    rng = np.random.default_rng(0)
    style = draw_style(rng) | {"states": "f4", "actions": "i4", "rewards": "f4", "longest": 4}
    episodes = [draw_episode(rng, 1, style), draw_episode(rng, 0, style | change)]
    source = writer(episodes, tmp_path, rng)
    with pytest.raises(InputError, match="--{} {}".format(*next(iter(option.items())))):
        sources.load(source)
    data = sources.load(source, **option)
    assert data.observations.dtype == data.rewards.dtype == np.float32
    assert data.layout.actions[0].kind == ("number" if writer is as_minari else "category")
