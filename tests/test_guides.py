"""Runs the guides' commands as written, with less training."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from privorl import InputError
from privorl.cli.commands import app

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("seeded_noise")]
ROOT = Path(__file__).parents[1]
SHORTER = {"synthesize": ["--steps", "10", "--size", "300"], "evaluate": ["--seeds", "1", "--updates", "20"]}


def blocks(guide, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / guide).read_text(), re.S)


def run(line):
    program, command, *rest = shlex.split(line)
    assert program == "privorl"
    result = CliRunner().invoke(
        app, [command, *rest, *SHORTER.get(command, [])], "y\n", catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def follow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    Path("data").symlink_to(ROOT / "data")

    def follow(guide, edit=lambda line: None):
        outputs = {}
        for line in "".join(blocks(guide, "sh")).splitlines():
            outputs[line] = run(line)
            edit(line)
        return outputs

    return follow


def edit_the_draft(line):
    if line.startswith("privorl init"):
        dose, top, *end = blocks("guide-table.md", "toml")
        draft = Path("runs/clinic.toml")
        draft.write_text(top + re.sub(r"(?m)^(time|dose) = .*", "", draft.read_text()) + dose + "".join(end))


def test_the_table_guide_goes_from_init_to_evaluate(follow):
    outputs = "".join(follow("guide-table.md", edit_the_draft).values())
    assert "People: 3,200" in outputs and 'Rows that break the rule "marker >= 1": 0' in outputs
    table = pd.read_csv("runs/clinic/release/synthetic.csv", parse_dates=["date"], date_format="%Y-%m-%d")
    assert list(table) == [*pd.read_csv("data/clinic.csv"), "senior"] and table.patient.nunique() == 300
    people = table.groupby("patient")
    assert (people.date.diff().dropna() >= pd.Timedelta(days=7)).all() and table.date.min().year >= 2023
    assert table.marker.min() >= 1 and (table.senior == (table.age >= 65)).all()
    assert (people[["site", "age"]].nunique() == 1).all(axis=None) and table.age.dtype.kind == "i"
    assert not table.done[people.cumcount(ascending=False) > 0].any() and table.done.any()
    assert set(table.dose) <= {0, 10, 20, 40} and table.marker.isna().any()
    response = json.loads(Path("runs/clinic/release/analyses.json").read_text())["analyses"]["response"]
    real = pd.read_csv("data/clinic.csv").assign(level=lambda rows: np.log(rows.marker), one=1)
    before = real.groupby("patient")[["dose", "level"]].shift()
    rows = pd.concat([real.one, before, real.age, real.level], axis=1).dropna().to_numpy()
    for true, found in zip(np.linalg.lstsq(rows[:, :-1], rows[:, -1])[0], response.values(), strict=True):
        assert abs(found["estimate"] - true) < found["interval"][1] - found["interval"][0]
    assert Path("runs/clinic/owner/report.html").stat().st_size > 10_000


def test_the_release_guide_goes_from_a_limit_to_a_recipient(follow):
    outputs = follow("guide-release.md")
    assert "Verified" in outputs["privorl verify runs/outbox"]
    assert pd.read_csv("runs/seniors/release/synthetic.csv").age.min() >= 65
    futures = pd.read_csv("runs/futures/continued.csv")
    assert futures.given.sum() == 300 and futures.query("given == 0").continuation.nunique() == 100
    assert json.loads(run("privorl budget runs/patients.sqlite --json"))["remaining"]["epsilon"] == 2
    with pytest.raises(InputError, match="2 of the limit of 12 is left"):
        run(next(line for line in outputs if "synthesize" in line) + "-again")
    script = blocks("guide-release.md", "python")[0] + "import sys; assert 'privorl' not in sys.modules"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).startswith("300 Discrete(")
