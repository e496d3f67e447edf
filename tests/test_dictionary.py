"""The card's data dictionary, read as rendered and checked against the files that it describes."""

import datetime
import itertools
import re

import h5py
import minari
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from markdown_it import MarkdownIt
from minari.serialization import serialize_space
from release_parts import chunk, provenance, saver, small_plan

from privorl.data.layout import Column, Layout, numbers
from privorl.data.schema import read_schema
from privorl.formats.spaces import declared_columns, leaves
from privorl.formats.table import read_table
from privorl.privacy.plan import Gaussian
from privorl.release.card import render_card
from privorl.release.label import make_label
from privorl.release.write import write_release

VISITS = pd.DataFrame(
    {
        "who": [7, 7, 7, 9, 9],
        "year": [2001, 2003, 2004, 2002, 2007],
        "age": [30, None, 33, 50, 55],
        "ward | bed": ["b|", "b|", "b|", "a", "a"],
        "stage": [5, 1, None, 2, 5],
        "smokes": [True, False, False, None, True],
        "seen": ["2020-01-02", None, "2020-03-01", "2021-01-01", "2021-05-06"],
        "drug": ["high", None, "low", "low", "high"],
        "dose": [0.5, 1.5, None, 2.5, 1.0],
        "gain": [1.0, 0.25, 0.0, 2.0, 3.0],
        "died": [0, 0, 1, 0, 0],
    }
)
SCHEMA = {
    "person": "who",
    "time": "year",
    "reward": "gain",
    "terminated": "died",
    "observations": {
        "age": {"type": "integer", "min": 18, "missing": True},
        "ward | bed": {"values": ["b|", "a"], "static": True},
        "stage": {"values": [5, 1, 2], "missing": True},
        "smokes": {"type": "boolean", "missing": True},
        "seen": {"type": "date", "missing": True},
    },
    "actions": {"drug": {"values": ["low", "high"], "missing": True}, "dose": {"missing": True}},
}


def dictionary(card):
    section = card.split("## Data dictionary")[1].split("\n## ")[0]
    tokens = MarkdownIt().enable("table").parse(section)
    rows = []
    for token, following in itertools.pairwise(tokens):
        if token.type == "tr_open":
            rows.append([])
        elif token.type in ("th_open", "td_open"):
            rows[-1].append("".join(child.content for child in following.children))
    return pd.DataFrame(rows[1:], columns=[name.split()[0].lower() for name in rows[0]]).set_index("column")


def released(folder, level, data):
    """The dictionary, and a function from one of its places to a row for each step."""
    origin = provenance(level, layout=data.layout)
    write_release(folder / "release", origin, [data], saver(origin))
    if level == "transition":
        with h5py.File(folder / "release/transitions.hdf5") as file:
            parts = [{name: array[()] for name, array in file.items()}]
    else:
        parts = [vars(episode) for episode in minari.MinariDataset(folder / "release/data")]

    def at(place):
        return np.concatenate([eval(place, {}, part)[: len(part["rewards"])] for part in parts])

    return dictionary((folder / "release/README.md").read_text(encoding="utf-8")), at


@pytest.mark.parametrize("level", ["trajectory", "transition"])
def test_the_dictionary_decodes_a_tables_arrays(tmp_path, level):
    entries, at = released(tmp_path, level, read_table(VISITS, read_schema(SCHEMA)))
    assert set(pd.read_csv(tmp_path / "release/synthetic.csv")) <= set(entries.index)
    roles = entries.role[["who", "year", "age", "drug", "gain", "died"]].tolist()
    assert roles == ["person", "time", "observation", "action", "reward", "terminated"]
    for root in "observations", "actions":
        places = [place for place in entries.place if place.startswith(root)]
        assert places == [f"{root}[:, {i}]" for i in range(at(root).shape[1])]

    for name in "ward | bed", "stage", "smokes", "drug":
        pairs = (item.split(" = ") for item in re.split("[,;] ", entries["values"][name]))
        codes = {int(pair[0]): pair[-1] for pair in pairs}
        expected = ["missing" if pd.isna(value) else str(value).removesuffix(".0") for value in VISITS[name]]
        assert [codes[stored] for stored in at(entries.place[name])] == expected
    days = (pd.to_datetime(VISITS.seen) - pd.Timestamp("1970-01-01")).dt.days
    for name, true in ("age", VISITS.age), ("dose", VISITS.dose), ("seen", days):
        filler = float(re.search(r"(\S+) where missing", entries["values"][name])[1])
        assert at(entries.place[name]).tolist() == true.fillna(filler).tolist()
        assert at(entries.place[f"{name} is missing"]).tolist() == true.isna().tolist()
    assert at(entries.place["year (start)"]).tolist() == [2001, 2001, 2001, 2002, 2002]
    assert at(entries.place["year (gap)"]).tolist() == [0, 2, 1, 0, 5]
    for name in "gain", "died":
        assert at(entries.place[name]).tolist() == VISITS[name].tolist()


@pytest.mark.parametrize("level", ["trajectory", "transition"])
def test_the_dictionary_finds_the_columns_of_nested_spaces(tmp_path, level):
    def box(*shape):
        return spaces.Box(-np.inf, np.inf, shape)

    pair = spaces.Tuple([box(1), spaces.Box(np.float32([-9, -9, -8]), 9)])
    observed = serialize_space(spaces.Dict({"grid": box(2, 3), 'a"b': pair, "z": box(300)}))
    acted = serialize_space(spaces.Discrete(2, start=4))
    layout = Layout(
        observations=declared_columns(leaves(observed, "", "observation"), "", "observation"),
        actions=declared_columns(leaves(acted, "", "action"), "", "action"),
        observation_space=observed,
        action_space=acted,
    )
    data = chunk(level, 0, layout)
    entries, at = released(tmp_path, level, data)
    names, states = [column.name for column in layout.observations], entries[entries.role == "observation"]
    assert len(states) == 5 and states["values"].iloc[1:3].tolist() == ["-9 to 9", "-8 to 9"]
    covered = []
    for span, place in states.place.items():
        ends = [names.index(name) for name in span.split(" to ")]
        covered += (columns := list(range(ends[0], ends[-1] + 1)))
        np.testing.assert_array_equal(at(place).reshape(data.steps, -1), data.observations[:, columns])
    assert covered == list(range(len(names)))
    assert entries["values"]["action"] == "4, 5"
    assert at(entries.place["action"]).tolist() == (4 + data.actions[:, 0]).tolist()


@pytest.mark.parametrize(
    ("grid", "said"),
    [
        ({"min": 2000, "max": 2010, "step": 1}, "2000 to 2010; on a grid of 1;"),
        ({"values": [2007, 2001, 2002, 2003, 2004]}, "2001, 2002, 2003, 2004, 2007;"),
        ({"min": datetime.date(2001, 1, 1), "step": "4h"}, "at least 2001-01-01; on a grid of 4 hours;"),
        ({"step": "1y"}, "on a grid of 12 months;"),
    ],
)
def test_what_the_schema_declares_is_in_the_dictionary(grid, said):
    words = "<b>Years</b> | at *the* visit"
    schema = SCHEMA | {
        "time": {"column": "year", "description": "Survey", **grid},
        "reward": {"column": "gain", "description": "Better"},
        "observations": {"age": {"missing": True, "description": words}},
        "derived": {"young": {"expression": "age < 40", "description": "Under 40"}},
        "rules": ["age >= previous(age)"],
    }
    dates = isinstance(grid.get("step"), str)
    visits = VISITS.assign(year=VISITS.year.astype(str) + "-01-01") if dates else VISITS
    card = card_of(read_table(visits, read_schema(schema)).layout)
    entries = dictionary(card)
    described = entries.description[entries.description != ""].to_dict()
    assert described == {"year": "Survey", "age": words, "gain": "Better", "young": "Under 40"}
    assert entries["values"]["year"].startswith(said)
    assert entries.loc["young"].tolist()[:4] == ["derived", "boolean", "age < 40", "table only"]
    assert "\n- `age >= previous(age)`\n" in card


def card_of(layout, voted=False):
    plan = small_plan("trajectory")
    extra = (Gaussian(name="categories", noise_multiplier=99),) * voted
    plan = plan.model_copy(update={"mechanisms": (*plan.mechanisms, *extra)})
    return render_card(make_label(provenance(layout=layout, plan=plan), 1, 1), layout)


def test_wide_data_with_bounds_of_its_own_for_each_column_stays_short():
    columns = tuple(Column(name=f"x[{i}]", low=-i - 1) for i in range(2000))
    entries = dictionary(card_of(Layout(observations=columns, actions=numbers("a", 6, -1, 1))))
    assert entries.place.iloc[:3].tolist() == ["observations[:, 0:2000]", "actions[:, 0:6]", "rewards"]


def test_only_categories_that_nobody_listed_are_said_to_have_lost_values():
    def withheld(card):
        return re.findall(r"may have been withheld\*\* from (.*?)\. ", card)

    schema = SCHEMA | {"observations": {"ward | bed": {"type": "category"}, "stage": {"missing": True}}}
    layout = read_table(VISITS, read_schema(schema)).layout
    assert withheld(card_of(layout, voted=True)) == ["`ward | bed`"]
    assert not withheld(card_of(read_table(VISITS, read_schema(SCHEMA)).layout))

    flag = Column(name="done", kind="category", values=(False, True))
    arrays = Layout(observations=(flag,), actions=(Column(name="action", kind="category", values=(0, 1)),))
    assert withheld(card_of(arrays, voted=True)) == ["`action`"]
