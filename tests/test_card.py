"""The card as a recipient meets it: rendered, and its script run."""

import json
import re
from dataclasses import replace

import gymnasium
import h5py
import minari
import numpy as np
import pandas as pd
import pytest
import toy_cohort
from gymnasium.spaces import Box, Dict
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from minari.serialization import serialize_space
from release_parts import LAYOUT, chunk, make_release, provenance, saver, small_plan
from released_files import unpack

import privorl
from privorl.data.layout import Column, Layout
from privorl.evaluation.features import usable_steps
from privorl.privacy.plan import Gaussian
from privorl.release.card import render_card
from privorl.release.label import make_label, read_label
from privorl.release.markup import cell, code, plain
from privorl.release.match import Match
from privorl.release.verify import verify
from privorl.release.write import write_release
from privorl.run.folder import Run
from privorl.runtime.quiet import import_d3rlpy
from privorl.text import printable

DISCRETE = LAYOUT.model_copy(update={"actions": (Column(name="dose", kind="category", values=("a", "b")),)})
SPACE = Dict(goal=Box(-np.inf, np.inf, (1,)), state=Box(-np.inf, np.inf, (2,)))
NESTED = LAYOUT.model_copy(update={"observation_space": serialize_space(SPACE)})

MARKDOWN = MarkdownIt().enable(["table", "strikethrough"])
HOSTILE = (
    st.lists(st.sampled_from([*"` \n\\<>*_a1.|#&;[]()!~-+=$\u202e", "&lt;", "<b>"])).map("".join) | st.text()
)


def test_the_card_says_what_a_transition_does_not_protect():
    plan = small_plan("transition")
    plan = plan.model_copy(
        update={"mechanisms": (*plan.mechanisms, Gaussian(name="new", noise_multiplier=99))}
    )
    label = make_label(provenance("transition", plan=plan, steps_per_episode=40.2), 5, 5)
    card = render_card(label, LAYOUT)
    assert re.search(r"\| an episode of 41 steps.*vacuous", card)
    assert re.search(r"\| the value of one observation[^|]*\| 4 \|", card)
    assert re.search(r"\| a person \|.*no bound", card)
    assert "`new`: Sums of each unit's" in card
    shown = float(re.search(r"at most ([\d.]+)%\*\*", card)[1]) / 100
    assert 0 <= shown - label.attack.true_positive_rate < 0.001


def test_the_label_and_the_card_say_how_the_file_was_read_and_which_minari_is_needed(tmp_path):
    release = make_release(tmp_path)
    label, card = read_label(release), (release / "README.md").read_text()
    assert label.reading == {"format": "flat arrays", "ends": "flags"} and "- `ends`: `flags`" in card
    assert "over data sets that privorl accepts" in label.domain and label.domain in card
    needed = json.loads((release / "data/metadata.json").read_text())["minari_version"]
    assert f"need Minari {needed} or later" in card and f'"minari[hdf5]>={needed}"' in card


def test_users_names_stay_text_in_the_card():
    name = "`` <script>x</script>\n\n# Hi | ![x](y.png) {{ 7 * 7 }} `"
    layout = Layout(observations=(Column(name=name),), actions=(Column(name=name),))
    origin = provenance(
        layout=layout,
        run_id=name,
        public_data=(name,),
        warnings=(name,),
        settings={name: name},
        reading={name: name},
        purposes={"model": name},
        match=(Match(about=name, distance=0.5),),
    )
    page = MarkdownIt().enable("table").render(render_card(make_label(origin, 1, 1), layout))
    assert page.count("&lt;script&gt;") == page.count("{{ 7 * 7 }}") == 11
    assert (page.count("<script"), page.count("<img"), page.count("<h1>")) == (0, 0, 1)


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("` \n\\<*a|\u202e", min_size=1) | st.text(min_size=1))
def test_any_text_is_one_code_span(text):
    (span,) = MarkdownIt().parseInline(code(text))[0].children
    assert (span.type, span.content.strip(" ")) == ("code_inline", printable(text).strip(" "))


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(HOSTILE.filter(str.strip), st.sampled_from(["{}", "# {}", "- {}", "> {}", "| {} |\n|---|"]))
def test_any_text_is_plain_prose_wherever_it_stands(text, frame):
    def parsed(markdown):
        tokens = MARKDOWN.parse(frame.format(markdown))
        (inline,) = (token for token in tokens if token.type == "inline")
        return [token.type for token in tokens], [(child.type, child.content) for child in inline.children]

    assert parsed(plain(text)) == (parsed("a")[0], [("text", printable(" ".join(text.split())))])
    if "|" in frame:
        blocks, (span,) = parsed(cell(text))
        assert blocks == parsed("a")[0] and span[0] in ("text", "code_inline")


def test_notes_on_quality_stand_apart_from_warnings_on_the_guarantee():
    # privorl 0.1 stored the second, and its models are still sampled.
    small, loose = "The data is too small for this budget.", "δ = 0.01 is too large for about 200 people."
    card = render_card(make_label(provenance(warnings=(small, loose)), 1, 1), LAYOUT)
    top, notes = card.split("## ")[0], card.split("## Notes on quality")[1].split("## ")[0]
    assert f"**Warning on the guarantee.** {loose}" in top and small not in top
    assert f"- {small}" in notes and loose not in notes
    assert "Warning" not in render_card(make_label(provenance(warnings=(small,)), 1, 1), LAYOUT)


def test_the_card_has_the_methods_words_and_each_nested_setting():
    settings = {"steps": 4, "tuning": {"tables": {"floor": 0.08}}}
    label = make_label(provenance(settings=settings), 1, 1)
    card = render_card(label, LAYOUT)
    assert label.purposes.keys() == {"model", "ranges"} and "- `model`: Trains the model." in card
    assert "- `count`: A noisy count" in card and "- `shares`: Sums of each unit's" in card
    assert "- `tuning.tables.floor`: `0.08`" in card and "rows are too narrow" in card


def test_a_poor_match_leads_the_card_and_the_summary_and_stays_with_the_whole_population(tmp_path):
    distances = {"speed": 0.05, "where states lie": 0.31, "rewards": 0.15}
    match = tuple(Match(about=about, distance=distance) for about, distance in distances.items())
    release = make_release(tmp_path, "transition", match=match)
    rows = "| where states lie | **poor** | 31% |\n| rewards | fair | 15% |\n| speed | close | 5% |\n"
    assert rows in (release / "README.md").read_text()
    summary = Run(tmp_path).summary()
    assert re.findall("Poor match, (.*): 31%", summary) == ["where states lie"] and "rewards" not in summary
    more = privorl.sample(release, size=3, out=tmp_path / "more")
    assert more.label.purposes == read_label(release).purposes and verify(more).ok
    part = privorl.sample(release, size=3, where="position[0] > 0", out=tmp_path / "part")
    assert part.label.match == () and "What matches" not in (part.release / "README.md").read_text()


def run_example(release, monkeypatch):
    monkeypatch.chdir(release)
    example = re.search(r"```python\n(.*?)```", (release / "README.md").read_text(), re.DOTALL)[1]
    assert "privorl" not in example
    assert verify(release).ok
    import_d3rlpy()
    names = {}
    exec(example.replace("15_000", "2"), names)
    assert names["agent"].grad_step == 2
    return names


@pytest.mark.parametrize(("level", "layout"), [("trajectory", NESTED), ("transition", DISCRETE)])
def test_the_cards_example_trains_an_agent_on_every_step(tmp_path, monkeypatch, level, layout):
    names = run_example(make_release(tmp_path, level, layout=layout), monkeypatch)
    expected = [chunk(level, seed, layout) for seed in range(2)]
    np.testing.assert_array_equal(names["s"], np.vstack([part.observations for part in expected]))
    np.testing.assert_array_equal(names["s2"], np.vstack([part.next_observations for part in expected]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trajectory", "transition", "table", "table_transition"])
def test_each_way_of_loading_that_the_card_gives_has_every_step(tmp_path, monkeypatch, name):
    unpack(2, tmp_path)
    run = privorl.sample(tmp_path / "finished" / name, size=9, seed=0, out=tmp_path / "run")
    data = run.synthetic()
    monkeypatch.chdir(run.release)
    section = (run.release / "README.md").read_text().split("## Loading it")[1].split("## ")[0]
    modules = {"h5py": h5py, "minari": minari, "pandas": pd, "privorl": privorl}
    loaded = {what: eval(how, modules) for what, how in re.findall(r"\| \w+ (\w+).* \| `(.*)` \|", section)}
    assert len(loaded) == 2 + name.startswith("table")
    rewards = {
        "table": lambda table: table["cost"],
        "episodes": lambda episodes: np.concatenate([episode.rewards for episode in episodes]),
        "arrays": lambda file: file["rewards"][()],
        "d3rlpy": lambda buffer: [
            buffer.transition_picker(*buffer.buffer[i]).reward[0] for i in range(buffer.transition_count)
        ],
    }
    for what, result in loaded.items():
        np.testing.assert_allclose(rewards[what](result), data.rewards, rtol=1e-4, err_msg=what)


def test_the_loaders_that_the_card_warns_of_are_still_wrong(tmp_path):
    """Once d3rlpy mends one, the warning should go."""
    d3rlpy = import_d3rlpy()
    with h5py.File(make_release(tmp_path / "steps", "transition") / "transitions.hdf5") as file:
        arrays = {
            name: file[name][()] for name in ("observations", "actions", "rewards", "terminals", "timeouts")
        }
    assert d3rlpy.dataset.MDPDataset(**arrays).transition_count == arrays["terminals"].sum() < 16

    layout = LAYOUT.model_copy(update={"env_spec": gymnasium.spec("Pendulum-v1").to_json()})
    privorl.publish(make_release(tmp_path, layout=layout), "minari:toy/walk-v0", yes=True)
    theirs = d3rlpy.datasets.get_minari("toy/walk-v0")[0].episodes[-1]
    right = minari.load_dataset("toy/walk-v0")[5]
    assert np.array_equal(theirs.actions, right.actions)
    assert not np.allclose(theirs.observations, right.observations[:-1])


@pytest.mark.slow
def test_the_card_says_whose_time_a_transition_has_in_old_and_new_models(tmp_path):
    unpack(2, tmp_path)
    old = privorl.sample(tmp_path / "finished/table_transition", size=3, out=tmp_path / "more")
    assert "`year` is when a step's episode began" in (old.release / "README.md").read_text()
    new = toy_cohort.release(tmp_path / "new", "transition", own_times=True, ties=True)
    privorl.publish(new, tmp_path / "sent", yes=True)
    card = (tmp_path / "sent/README.md").read_text()
    assert verify(tmp_path / "sent").ok and "`year` is the step's own time" in card
    assert "never falls" in card and "episode's first row" not in card


def test_the_card_opens_with_what_is_promised_and_ends_with_scripts_and_tables():
    card = render_card(make_label(provenance(plan=small_plan("person")), 1, 1), LAYOUT)
    order = [
        "unit of privacy is one person",
        "at most",
        "### Not covered",
        "## Files",
        "too narrow",
        "### Mechanisms",
        "```python",
        "| Order |",
    ]
    assert sorted(order, key=card.index) == order


DRUG = Column(name="drug", kind="category", values=(7, 3), missing=True)


@pytest.mark.parametrize(
    ("level", "actions", "size"),
    [
        ("trajectory", (DRUG,), 2),
        ("transition", (DRUG,), 2),
        ("trajectory", (Column(name="dose", missing=True),), 1),
        ("transition", (Column(name="dose", missing=True), DRUG), 2),
    ],
)
def test_no_agent_meets_a_missing_action(tmp_path, monkeypatch, level, actions, size):
    layout = LAYOUT.model_copy(update={"actions": actions})
    data = chunk(level, 0, layout)
    taken = np.tile(np.arange(8, dtype=np.float32)[:, None] % 2, len(actions))
    taken[1, 0] = taken[4, -1] = taken[7] = np.nan
    data, origin = replace(data, actions=taken), provenance(level, layout=layout)
    write_release(tmp_path / "release", origin, [data], saver(origin))
    rows = [0, 2, 3, 5, 6]
    assert usable_steps(data).tolist() == rows

    names = run_example(tmp_path / "release", monkeypatch)
    np.testing.assert_array_equal(names["s"], data.observations[rows])
    np.testing.assert_array_equal(names["s2"], data.next_observations[rows])
    np.testing.assert_array_equal(names["r"][:, 0], data.rewards[rows])
    assert names["agent"].action_size == size
    if actions == (DRUG,):
        assert names["choices"][names["a"][:, 0].astype(int)].tolist() == [7, 7, 3, 3, 7]
