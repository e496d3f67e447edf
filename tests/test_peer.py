"""The half of the peer's script that needs no engine."""

import pandas as pd
import pytest
from baselines import peer_mostlyai

import privorl

SCHEMA = """
person = "who"
time = "day"
reward = { column = "gain", min = 0 }
[observations]
level = { min = 0, max = 10, missing = true }
[actions]
dose = { values = [0, 1] }
"""
TABLE = pd.DataFrame(
    {"who": [1, 1, 2], "day": [2, 1, 1], "gain": [-1, 2, 3], "level": [11, None, 5], "dose": [0, 1, 0]}
)


def test_the_peers_rows_get_the_schemas_bounds_and_order(tmp_path):
    (schema := tmp_path / "schema.toml").write_text(SCHEMA)
    tidied = peer_mostlyai._tidied(TABLE, privorl.load(TABLE, schema).layout.table)
    assert tidied.fillna(-9).to_numpy().tolist() == [[1, 1, 2, -9, 1], [1, 2, 0, 10, 0], [2, 1, 3, 5, 0]]


def test_several_episodes_a_person_are_refused_before_anything_is_installed(tmp_path):
    (schema := tmp_path / "schema.toml").write_text('episode = "stay"' + SCHEMA)
    with pytest.raises(privorl.InputError, match="one episode a person"):
        peer_mostlyai.synthesize(TABLE.assign(stay=[1, 2, 3]), schema, environment=tmp_path / "peer")
    assert not (tmp_path / "peer").exists()
