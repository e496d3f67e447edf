"""How many compute threads a synthesis uses, and that the caller gets its own back."""

import pytest
import torch

from privorl.runtime.threads import sleeping_threads, suit_threads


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
