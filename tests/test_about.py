"""[about] on its way from a schema or a settings file to the card."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from release_parts import LAYOUT, chunk, edit_label, make_release, provenance, tree

import privorl
from privorl.data.about import About
from privorl.data.fingerprint import fingerprint
from privorl.release.card import render_card
from privorl.release.label import make_label

TINY = {"width": 8, "depth": 1, "warm_start": 0, "critic": 0}
RUN = {"level": "trajectory", "eps": 10, "steps": 3, "size": 4}


def schema(contact, description):
    return {
        "person": "id",
        "observations": {"pulse": {"min": 0, "max": 1, "description": description}},
        "actions": {"drug": {"values": [0, 1]}},
        "about": {"title": "Visits", "contact": contact, "license": "mit"},
    }


@pytest.mark.slow
def test_a_typo_is_corrected_by_resuming_and_sample_keeps_the_words(tmp_path, monkeypatch):
    rows, source = np.arange(200), tmp_path / "t.csv"
    pd.DataFrame({"id": rows // 2, "pulse": rows / 200, "drug": rows % 2}).to_csv(source, index=False)
    privorl.budget(ledger := tmp_path / "ledger", limit_eps=10)
    config = TINY | {"about": {"curator": "North Clinic", "license": "cc-by-4.0"}}

    def run(contact, description, **more):
        keys, more = schema(contact, description), more | {"ledger": ledger}
        return privorl.synthesize(source, schema=keys, config=config, out=tmp_path / "run", **RUN, **more)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("privorl.run.synthesize.release_samples", interrupt)
        run("tpyo@example.org", "A tpyo")
    first = run("old@example.org", "Beats", resume=True)
    assert not [name for name, content in tree(first.release).items() if b"tpyo" in content]
    # A finished run too, once its release is out of the way.
    first.release.rename(tmp_path / "withdrawn")
    second = run("ann@example.org", "Beats", resume=True)
    assert len(privorl.budget(ledger).charges) == 1

    more = privorl.sample(second.release, size=3, out=tmp_path / "more")
    for release in second.release, more.release:
        card = (release / "README.md").read_text(encoding="utf-8")
        assert card.startswith("# Visits\n") and "| Beats |" in card and privorl.verify(release).ok
        assert "- Curator: North Clinic\n- Contact: ann@example.org\n- License: cc-by-4.0\n" in card
        assert b'"mit"' not in (release / "model.json").read_bytes()


def test_words_for_people_are_no_part_of_a_fingerprint():
    table = pd.DataFrame({"id": [1], "t": [0], "pulse": [0.5], "drug": [0], "gain": [1]})

    def digest(words, bound=9):
        said = {"description": words} if words else {}
        keys = schema(words, words) | {"derived": {"twice": {"expression": "2 * pulse", **said}}}
        keys |= {"time": {"column": "t", **said}, "reward": {"column": "gain", "max": bound, **said}}
        return fingerprint(privorl.load(table, keys))

    assert digest(None) == digest("a") == digest("b") != digest("b", bound=8)


def test_data_with_no_schema_takes_it_from_the_settings(tmp_path):
    lines = [f"{key} = {value}" for key, value in TINY.items()] + ["[about]", 'description = "Pushes."']
    (tmp_path / "c.toml").write_text("\n".join(lines))
    data = chunk()
    run = privorl.synthesize(
        data, config=tmp_path / "c.toml", out=tmp_path / "run", **RUN, bounds="position=-9:9,reward=-9:9"
    )
    assert "\n> Pushes.\n" in (run.release / "README.md").read_text(encoding="utf-8")
    assert "about" not in run.label.settings and privorl.verify(run).ok


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[about]\nlicence = "mit"', 'c.toml, about: unknown key "licence". Did you mean "license"'),
        ("[about]\ntitle = 2024", "about: title: Input should be a valid string"),
        ("[about]\nsteps = 3", r"move steps to the top of the file, above \[about\]"),
        ('about = "Visits"', "write it as a section"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_charged(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(privorl.InputError, match=message):
        privorl.synthesize(chunk(), config=tmp_path / "c.toml", out=tmp_path / "run", **RUN)
    assert not (tmp_path / "run").exists()


def test_it_stays_text():
    text = "<script>x</script> [a](b) ![x](y.png) **ε = 1**\n\n# Hi\n---\n```\n{{ 7 * 7 }}"
    about = About(**dict.fromkeys(About.model_fields, text))
    hostile, harmless = (
        MarkdownIt().render(render_card(make_label(provenance(about=each), 1, 1), LAYOUT))
        for each in (about, About(**dict.fromkeys(About.model_fields, "a\n\nb")))
    )
    assert hostile.count("&lt;script&gt;") == hostile.count("{{ 7 * 7 }}") == 5
    assert hostile.count("<") == harmless.count("<")


def test_verify_sees_a_licence_that_differs_from_the_cards(tmp_path):
    new = make_release(tmp_path, about=About(license="cc-by-nc-4.0"))
    old = shutil.copytree(Path(__file__).parent / "released/release-1", tmp_path / "old")
    for release, check in (new, "card: "), (old, "claims: "):
        edit_label(release, lambda label: label.update(about={"license": "cc0-1.0"}))
        (problem,) = privorl.verify(release).problems
        assert problem.startswith(check)
