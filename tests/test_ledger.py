import json
import math
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from privorl.errors import InputError, PrivorlError
from privorl.run.ledger import budget, charge, check, default_ledger, finish, reassign, seal


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "ward 3?mode=ro#.sqlite"  # characters that mean something in SQLite's URIs


def spend(ledger, run_id, epsilon, delta=1e-6, unit="trajectory", source="a"):
    terms = {"source": source, "unit": unit, "epsilon": epsilon, "delta": delta}
    return charge(ledger, run_id=run_id, description="a'); DROP TABLE runs; --", **terms)


def test_three_tenths_fit_exactly_and_nothing_more_does(ledger):
    budget(ledger, limit_eps=0.3, limit_delta=1e-5)
    totals = [spend(ledger, f"run{i}", 0.1, source=f"file{i}") for i in range(3)]
    assert [(t.epsilon, t.delta, t.runs) for t in totals] == [(0.1, 1e-6, 1), (0.2, 2e-6, 2), (0.3, 3e-6, 3)]
    with pytest.raises(InputError, match=r"0 of the limit of 0\.3 is left"):
        spend(ledger, "more", 1e-30)
    assert budget(ledger).spent.runs == 3


def test_delta_has_a_limit_of_its_own(ledger):
    budget(ledger, limit_eps=100, limit_delta=1.5e-6)
    spend(ledger, "a", 1)
    with pytest.raises(InputError, match="--limit-delta"):
        spend(ledger, "b", 1)
    assert budget(ledger).remaining == {"epsilon": 99, "delta": 5e-7}


def test_a_limit_of_zero_refuses_every_run(ledger):
    budget(ledger, limit_eps=0)
    with pytest.raises(InputError, match="limit of 0"):
        spend(ledger, "a", 0.1)


def test_resuming_is_free_even_after_the_limit_fell_but_other_terms_are_refused(ledger):
    budget(ledger, limit_eps=1)
    first = spend(ledger, "a", 1)
    budget(ledger, limit_eps=0.5)
    assert spend(ledger, "a", 1.0) == first
    for change in ({"epsilon": 0.4}, {"delta": 1e-7}, {"unit": "person"}, {"source": "b"}):
        with pytest.raises(InputError, match="other terms"):
            spend(ledger, "a", **{"epsilon": 1} | change)


def test_an_unfinished_run_stays_charged(ledger):
    budget(ledger, limit_eps=5)
    spend(ledger, "killed", 2)
    spend(ledger, "done", 2)
    finish(ledger, "done")
    state = budget(ledger)
    assert [c.finished is not None for c in state.charges] == [False, True]
    assert state.spent.epsilon == 4
    with pytest.raises(PrivorlError, match="never charged"):
        finish(ledger, "other")


def test_check_refuses_as_charge_does_and_writes_nothing(ledger):
    budget(ledger, limit_eps=1)
    before = ledger.read_bytes()
    check(ledger, unit="person", epsilon=1, delta=1e-6)
    with pytest.raises(InputError, match="limit of 1"):
        check(ledger, unit="person", epsilon=1.01, delta=1e-6)
    check(None, unit="person", epsilon=math.inf, delta=1e-6)
    assert ledger.read_bytes() == before
    assert not default_ledger().exists()


def test_a_required_unit_admits_larger_ones_and_the_total_is_for_the_smallest(ledger):
    budget(ledger, unit="trajectory")
    with pytest.raises(InputError, match="--level trajectory"):
        spend(ledger, "a", 1, unit="transition")
    assert spend(ledger, "b", 1, unit="person").unit == "person"
    assert spend(ledger, "c", 3, unit="trajectory").unit == "trajectory"
    mixed, earlier = budget(ledger, unit="person").notes
    assert "ε is 5" in mixed
    assert "do not protect a whole person" in earlier
    with pytest.raises(InputError, match='"person" column'):
        spend(ledger, "d", 1)


@pytest.mark.parametrize("limit", [{"limit_eps": 1e300}, {"limit_delta": 0.5}, {"unit": "transition"}])
def test_any_limit_refuses_a_run_without_privacy(ledger, limit):
    budget(ledger, **limit)
    with pytest.raises(InputError, match="without privacy"):
        spend(ledger, "a", math.inf)


def test_a_run_without_privacy_is_recorded_and_uses_up_a_later_limit(ledger):
    budget(ledger, limit_eps=math.inf)
    assert spend(ledger, "a", math.inf).epsilon == math.inf
    report = json.loads(json.dumps(budget(ledger, limit_eps=10).to_dict(), allow_nan=False))
    assert (report["spent"]["epsilon"], report["spent"]["private"]) == (None, False)
    with pytest.raises(InputError, match="0 of the limit"):
        spend(ledger, "b", 1)


def test_changes_of_limits_are_recorded(ledger):
    for change in ({"limit_eps": 1}, {"limit_eps": 1}, {"limit_delta": 1e-5}, {"limit_eps": math.inf}, {}):
        state = budget(ledger, **change)
    assert [(h.epsilon, h.delta) for h in state.history] == [(1, None), (1, 1e-5), (None, 1e-5)]


def test_the_default_ledger_totals_each_source_and_takes_no_limit():
    spend(None, "a", 10, source="x")
    spend(None, "b", 1, source="y")
    total = spend(None, "c", 10, source="x")
    assert (total.epsilon, total.runs) == (20, 2)
    assert budget(None).to_dict()["sources"]["y"]["epsilon"] == 1
    assert default_ledger().stat().st_mode & 0o077 == 0
    with pytest.raises(InputError, match="takes no limits"):
        budget(default_ledger(), limit_eps=1)


@pytest.mark.parametrize("terms", [(-1, 0), (0, 0), (math.nan, 0), (1, -1e-9), (1, 1), (1, math.nan)])
def test_nonsense_is_never_charged(terms):
    with pytest.raises(InputError, match="Cannot charge"):
        spend(None, "a", *terms)


@pytest.mark.parametrize("limit", [{"limit_eps": math.nan}, {"limit_delta": 2}, {"unit": "ward"}, {}])
def test_a_bad_or_absent_limit_creates_no_ledger(ledger, limit):
    with pytest.raises(InputError):
        budget(ledger, **limit)
    assert not ledger.exists()


def test_a_missing_ledger_is_not_an_empty_one(ledger):
    with pytest.raises(InputError, match=r"no such ledger.*privorl budget"):
        spend(ledger, "a", 1)
    assert not ledger.exists()


def test_other_files_are_refused_and_left_alone(tmp_path):
    (tmp_path / "text").write_text("patient,hour\n" * 100)
    with closing(sqlite3.connect(tmp_path / "database")) as database:
        database.execute("CREATE TABLE runs (x)")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in (*before, tmp_path):
        with pytest.raises(InputError, match="not a privorl ledger"):
            spend(path, "a", 1)
        with pytest.raises(InputError, match="not a privorl ledger"):
            budget(path, limit_eps=1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_newer_format_is_refused(ledger):
    budget(ledger, limit_eps=1)
    with closing(sqlite3.connect(ledger)) as database:
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(InputError, match="Upgrade privorl"):
        spend(ledger, "a", 1)


RACER = """
import sys, time
from privorl.errors import InputError
from privorl.run import ledger

# Dawdle between seeing room and taking it, so that only the lock can keep the other process out.
admit = ledger.admit
ledger.admit = lambda *terms: (admit(*terms), time.sleep(0.5))[0]
assert "torch" not in sys.modules
print("ready", flush=True)
input()
path, run = sys.argv[1:]
try:
    ledger.charge(path, run_id=run, source="s", unit="person", epsilon=6, delta=0, description="")
except InputError:
    sys.exit(2)
"""


@pytest.mark.slow
def test_of_two_processes_that_start_at_once_only_one_fits(ledger):
    budget(ledger, limit_eps=10)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", RACER, ledger]
    with subprocess.Popen([*command, "a"], **pipes) as a, subprocess.Popen([*command, "b"], **pipes) as b:
        assert a.stdout.readline().strip() == b.stdout.readline().strip() == b"ready"
        for racer in (a, b):
            racer.stdin.write(b"\n")
            racer.stdin.flush()
        assert sorted([a.wait(), b.wait()]) == [0, 2]
    assert budget(ledger).spent.epsilon == 6


def test_a_charge_is_sealed_to_one_set_of_results(ledger):
    budget(ledger, limit_eps=5)
    spend(ledger, "run", 1), spend(ledger, "other", 1)
    seal(ledger, "run", "first"), seal(ledger, "run", "first"), seal(ledger, "other", "second")
    with pytest.raises(InputError, match="budget twice"):
        seal(ledger, "run", "second")
    with pytest.raises(PrivorlError, match="never charged"):
        seal(ledger, "unknown", "first")


def test_a_run_that_starts_afresh_keeps_its_charge_its_unit_and_its_company():
    spend(None, "earlier", 1), spend(None, "run", 2)
    with pytest.raises(InputError, match="charged for the unit trajectory"):
        reassign(None, "run", source="b", unit="transition")
    reassign(None, "run", source="b", unit="person")
    assert spend(None, "run", 2, unit="person", source="b").epsilon == 3
    seal(None, "run", "results"), finish(None, "earlier")
    for run_id in "run", "earlier":
        with pytest.raises(InputError, match="budget twice"):
            reassign(None, run_id, source="c", unit="person")


def test_a_named_ledger_needs_no_default_one(ledger):
    default_ledger().mkdir(parents=True)
    budget(ledger, limit_eps=5)
    assert spend(ledger, "run", 1).runs == 1
