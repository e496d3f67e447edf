import hashlib
import json
import math
import re
import signal
import subprocess
import sys
import weakref

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from minari.serialization import serialize_space
from release_parts import LAYOUT, NOT_PRIVATE, chunk, make_release, provenance, saver, small_plan, tree

from privorl.data.layout import Column, Layout
from privorl.data.schema import read_schema
from privorl.errors import InputError, PrivorlError
from privorl.formats.table import read_table
from privorl.privacy.plan import Gaussian
from privorl.release.card import code, printable, render_card
from privorl.release.label import Provenance, make_label, read_label
from privorl.release.verify import verify
from privorl.release.write import write_release
from privorl.runtime.files import new_folder
from privorl.runtime.quiet import import_d3rlpy

DISCRETE = LAYOUT.model_copy(update={"actions": (Column(name="dose", kind="category", values=("a", "b")),)})
SPACE = Dict(goal=Box(-np.inf, np.inf, (1,)), state=Box(-np.inf, np.inf, (2,)))
NESTED = LAYOUT.model_copy(update={"observation_space": serialize_space(SPACE)})


@pytest.mark.parametrize(
    ("level", "data", "episodes"),
    [
        ("trajectory", {"data/main_data.hdf5", "data/metadata.json"}, 6),
        ("transition", {"transitions.hdf5"}, 16),
    ],
)
def test_the_label_lists_every_other_file_with_its_hash(tmp_path, level, data, episodes):
    release = make_release(tmp_path, level)
    files = tree(release)
    label = json.loads(files.pop("privacy.json"))
    assert set(files) == {"README.md", "model.safetensors", "model.json", *data}
    assert label["files"] == {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    assert (label["format"], label["private"], label["unit"], label["delta"]) == (2, True, level, 1e-6)
    assert label["mechanisms"][0] == {"name": "count", "kind": "fixed", "epsilon": 0.1, "delta": 0.0}
    assert (label["episodes"], label["steps"]) == (episodes, 16)
    assert read_label(release).plan == small_plan(level)
    assert verify(tmp_path).problems == []
    assert list(tmp_path.iterdir()) == [release]


@pytest.mark.parametrize("decimal", [".", ","])
def test_a_table_also_comes_back_as_a_table(tmp_path, decimal):
    frame = pd.DataFrame({"who": [7, 7, 9], "rate": [60.5, 61.5, 80.25], "dose": ["low", "high", "low"]})
    columns = {"observations": {"rate": {}}, "actions": {"dose": {"values": ["low", "high"]}}}
    episodes = read_table(frame, read_schema({"person": "who", "decimal": decimal, **columns}))
    origin = provenance(layout=episodes.layout, plan=small_plan("person"), episodes_per_unit=1.2)
    label = write_release(tmp_path / "release", origin, [episodes], saver(origin))
    table = pd.read_csv(tmp_path / "release/synthetic.csv", sep=None, engine="python", decimal=decimal)
    assert table[["rate", "dose"]].to_dict("list") == frame[["rate", "dose"]].to_dict("list")
    assert "synthetic.csv" in label.files
    assert verify(tmp_path).problems == []


def test_chunks_are_not_kept(tmp_path):
    seen = []

    def chunks():
        for seed in range(6):
            assert sum(reference() is not None for reference in seen) <= 2
            seen.append(weakref.ref((part := chunk(seed=seed)).observations))
            yield part

    assert write_release(tmp_path / "release", provenance(), chunks(), saver(provenance())).steps == 48


def test_a_failure_or_an_empty_sample_leaves_nothing(tmp_path):
    def full_disk(folder):
        raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        write_release(tmp_path / "release", provenance(), [chunk()], full_disk)
    with pytest.raises(PrivorlError, match="no data"):
        write_release(tmp_path / "release", provenance(), [], saver(provenance()))
    assert not list(tmp_path.iterdir())


KILLED = """
import os, pathlib, signal, sys
from privorl.runtime.files import new_folder
with new_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "half").write_text("x")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_what_a_killed_attempt_left_is_cleared(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "release"]).returncode == -signal.SIGKILL
    assert list(tmp_path.rglob("half"))
    assert not (tmp_path / "release").exists()
    assert [make_release(tmp_path)] == list(tmp_path.iterdir())


def test_even_an_empty_folder_that_appears_meanwhile_is_not_replaced(tmp_path):
    target = tmp_path / "release"
    with pytest.raises(InputError, match="already exists"):
        write_release(target, provenance(), [chunk()], lambda folder: target.mkdir())
    with pytest.raises(InputError, match="already exists"):
        write_release(target, provenance(), [chunk()], saver(provenance()))
    assert list(tmp_path.rglob("*")) == [target]


def test_of_two_live_writers_the_first_to_finish_wins_with_all_its_files(tmp_path):
    first, second = new_folder(tmp_path / "out"), new_folder(tmp_path / "out")
    (first.__enter__() / "a").write_text("first")
    (second.__enter__() / "b").write_text("second")
    first.__exit__(None, None, None)
    with pytest.raises(InputError, match="already exists"):
        second.__exit__(None, None, None)
    assert tree(tmp_path) == {"out/a": b"first"}


def test_categories_read_off_the_data_are_refused(tmp_path):
    ward = Column(name="ward", kind="category", values=("rare disease",), declared=False)
    with pytest.raises(InputError, match='"ward"'):
        make_release(tmp_path, layout=LAYOUT.model_copy(update={"actions": (ward,)}))
    assert not list(tmp_path.iterdir())


def test_a_run_without_privacy_claims_nothing_in_strict_json(tmp_path):
    origin = provenance(plan=NOT_PRIVATE, settings={"eps": math.inf})
    assert Provenance.model_validate_json(origin.model_dump_json()) == origin
    write_release(tmp_path / "release", origin, [chunk()], saver(origin))
    label = json.loads((tmp_path / "release/privacy.json").read_text(), parse_constant=pytest.fail)
    assert (label["private"], label["epsilon"], label["attack"], label["scales"]) == (False, None, None, [])
    card = (tmp_path / "release/README.md").read_text()
    assert card.startswith("# NOT PRIVATE")
    assert "guarantee" not in card
    assert "not private" in verify(tmp_path).problems[0]


def test_no_folder_of_the_owner_reaches_a_release(tmp_path):
    release = make_release(
        tmp_path / "secret",
        public_data=("/home/secret place/open.h5", "D4RL/door/human-v2", r"C:\secret\old.npz"),
        settings={"files": {"schema": tmp_path / "secret" / "s.toml", "config": "~/secret/c.toml"}},
        warnings=("The file /srv/secret/x.h5 has 1/2 the columns.",),
    )
    assert not [name for name, content in tree(release).items() if b"secret" in content]
    label = read_label(release)
    assert label.public_data == ("open.h5", "D4RL/door/human-v2", "old.npz")
    assert label.warnings == ("The file x.h5 has 1/2 the columns.",)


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
    )
    page = MarkdownIt().enable("table").render(render_card(make_label(origin, 1, 1), layout))
    assert page.count("&lt;script&gt;") == page.count("{{ 7 * 7 }}") == 9
    assert (page.count("<script"), page.count("<img"), page.count("<h1>")) == (0, 0, 1)


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("` \n\\<*a|\u202e", min_size=1) | st.text(min_size=1))
def test_any_text_is_one_code_span(text):
    (span,) = MarkdownIt().parseInline(code(text))[0].children
    assert (span.type, span.content.strip(" ")) == ("code_inline", printable(text).strip(" "))


@pytest.mark.parametrize(("level", "layout"), [("trajectory", NESTED), ("transition", DISCRETE)])
def test_the_cards_example_trains_an_agent_on_every_step(tmp_path, monkeypatch, level, layout):
    monkeypatch.chdir(make_release(tmp_path, level, layout=layout))
    example = re.search(r"```python\n(.*?)```", (tmp_path / "release/README.md").read_text(), re.DOTALL)[1]
    assert "privorl" not in example
    assert verify(tmp_path).ok
    import_d3rlpy()
    names = {}
    exec(example.replace("15_000", "2"), names)
    assert names["agent"].grad_step == 2
    expected = [chunk(level, seed, layout) for seed in range(2)]
    np.testing.assert_array_equal(names["s"], np.vstack([part.observations for part in expected]))
    np.testing.assert_array_equal(names["s2"], np.vstack([part.next_observations for part in expected]))
