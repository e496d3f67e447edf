"""A run that an earlier release stopped keeps its charge, loses its checkpoints and starts afresh."""

import json
import shutil
from pathlib import Path

import pytest
from released_files import unpack

import privorl
from privorl.run.resume import RELEASE_OF_FORMAT
from privorl.runtime.records import FORMAT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("seeded_noise")]


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    def options(version, name):
        runs = unpack(version, tmp_path)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("PRIVORL_HOME", str(tmp_path / "stopped" / name))
        return runs[name.partition("-")[0]] | {"out": Path("stopped", name), "resume": True}

    return options


def charges(options):
    return [(c.run_id, c.epsilon, c.delta, c.renyi) for c in privorl.budget(options.get("ledger")).charges]


def checkpoints(options):
    return {path.read_bytes() for path in options["out"].glob("owner/checkpoints/*")}


@pytest.mark.parametrize(
    ("version", "name"),
    [
        (1, "trajectory-writing"),
        (1, "transition-model"),
        (1, "table-scales"),
        (2, "table-count"),
        (2, "quick-sampling"),
        (2, "renyi-model"),
    ],
)
def test_it_finishes_on_its_old_charge_with_none_of_its_old_results(stopped, version, name):
    options = stopped(version, name)
    before, old = charges(options), checkpoints(options)
    run = privorl.synthesize(**options)
    assert privorl.verify(run).ok and charges(options) == before and run.label.run_id == before[-1][0]
    assert not old & checkpoints(options)
    assert "0.1" not in " ".join(run.label.reading.values())


def test_it_may_name_the_person_that_is_now_asked_for(stopped):
    options = stopped(2, "no_person-model")
    before, old = charges(options), checkpoints(options)
    with pytest.raises(privorl.InputError, match="person"):
        privorl.synthesize(**options)
    assert checkpoints(options) == old
    schema = Path(options["schema"])
    schema.write_text("person = false\n" + schema.read_text())
    assert privorl.verify(privorl.synthesize(**options)).ok and charges(options) == before


def test_it_gets_no_more_than_it_was_charged_for_and_gives_one_release(stopped):
    options = stopped(2, "quick-model")
    old, copy = checkpoints(options), shutil.copytree(options["out"], "copy")
    for changes in ({"eps": 2 * options["eps"]}, {"delta": 1e-5}, {"level": "transition"}):
        with pytest.raises(privorl.InputError, match="was charged for"):
            privorl.synthesize(**options | changes)
    data = Path(options["data"])
    content = data.read_bytes()
    data.write_bytes(content + b"\n")
    with pytest.raises(privorl.InputError, match="has changed"):
        privorl.synthesize(**options)
    data.write_bytes(content)
    assert checkpoints(options) == old

    assert privorl.synthesize(**options | {"delta": 1e-9}).label.delta == 1e-9
    with pytest.raises(privorl.InputError, match="budget twice"):
        privorl.synthesize(**options | {"out": copy})


def test_every_earlier_format_of_sites_has_a_release_to_name():
    assert list(RELEASE_OF_FORMAT) == list(range(2, FORMAT))


@pytest.mark.parametrize("state", ["stopped", "finished"])
def test_a_run_among_sites_names_the_release_that_can_finish_it(stopped, state):
    options = stopped(2, "sites-0")
    if state == "finished":
        (options["out"] / "release").mkdir()
    old = checkpoints(options)
    assert json.loads((options["out"] / "owner/request.json").read_text())["terms"]["sites"]
    with pytest.raises(privorl.InputError, match=rf"release {state}.*0\.1\.0 at revision db35ead"):
        privorl.synthesize(**options | {"sites": False})
    assert checkpoints(options) == old
