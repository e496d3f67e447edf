import os
from pathlib import Path

import pytest

# Tests run side by side, and so do the processes that they start.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def own_folders(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    for variable in ("PRIVORL_CACHE", "PRIVORL_HOME", "MINARI_DATASETS_PATH"):
        monkeypatch.setenv(variable, str(home / variable.lower()))


@pytest.fixture
def seeded_noise(monkeypatch):
    """For tests of what a run learns: its noise, batches and seed are fixed, so it cannot fail by chance."""
    import toy

    toy.seed_noise(monkeypatch)


@pytest.fixture
def samples():
    if not os.getenv("PRIVORL_SAMPLES"):
        pytest.skip("PRIVORL_SAMPLES is not set")
    return Path(os.environ["PRIVORL_SAMPLES"])
