"""How many compute threads a synthesis uses, and that the caller gets its own back."""

import threading

import numpy as np
import pytest
import torch
from released_files import RELEASED

import privorl
from privorl.model.random import Stoppable
from privorl.runtime.threads import side_by_side, sleeping_threads, suit_threads
from privorl.sampling.output import released

STORED = RELEASED / "release-1"


@pytest.fixture
def two_threads(monkeypatch):
    for name in ("OMP_NUM_THREADS", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize(("width", "chosen", "threads"), [(64, False, 1), (192, False, 2), (64, True, 2)])
def test_only_a_narrow_network_gets_one_thread_and_only_for_the_call(width, chosen, threads, monkeypatch):
    if chosen:
        monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with sleeping_threads():
        suit_threads(width)
        assert torch.get_num_threads() == threads
    assert torch.get_num_threads() == 2


def test_chunks_that_are_drawn_side_by_side_are_those_of_one_thread(two_threads, tmp_path, monkeypatch):
    monkeypatch.setattr("privorl.run.sample.chunk_size", lambda _: 40)
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    drawn_by = []

    def released_and_noted(*arguments):
        drawn_by.append(threading.current_thread())
        return released(*arguments)

    monkeypatch.setattr("privorl.run.sample.released", released_and_noted)
    both = privorl.sample(STORED, size=190, seed=1, out=tmp_path / "both")
    assert len(set(drawn_by) - {threading.main_thread()}) == 2

    drawn_by.clear()
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    one = privorl.sample(STORED, size=190, seed=1, out=tmp_path / "one")
    assert set(drawn_by) == {threading.main_thread()}
    first, second = (privorl.load(run.release) for run in (both, one))
    assert len(first) == 190 and np.array_equal(first.observations, second.observations, equal_nan=True)


@pytest.mark.parametrize("draw", ["uniform", "normal"])
def test_a_job_that_fails_stops_the_endless_one_beside_it(draw):
    stop = threading.Event()

    def endless():
        random = Stoppable(0, device="cpu", stop=stop)
        while True:
            getattr(random, draw)(1)

    with pytest.raises(ZeroDivisionError):
        list(side_by_side([lambda: 1 / 0, endless], 2, stop))
