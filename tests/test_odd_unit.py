"""A unit that is stored unlike the others changes neither their rows nor the public facts, or is refused."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from toy_visits import QUICK, SCHEMA, arrays, table

import privorl

COLUMNS = {"observations": {"heart_rate": {}}, "actions": {"dose": {}}}


def test_one_persons_file_does_not_set_the_header(tmp_path):
    for name in "bcd":
        (tmp_path / f"{name}.csv").write_text(f"id,heart_rate,dose\n{name},1,2\n{name},3,4\n")
    by_file = COLUMNS | {"person": {"from": "file"}}
    before = privorl.load(tmp_path, by_file).layout
    (tmp_path / "a.csv").write_text("DOSE,Heart Rate,id\n1,2,a\n3,4,a\n")
    assert privorl.load(tmp_path, by_file).layout == before
    with pytest.raises(privorl.InputError, match="same header"):
        privorl.load(tmp_path, COLUMNS | {"person": "id"})


def test_one_missing_code_leaves_the_others_long_codes_apart():
    codes = [900000000000207008, 900000000000207009]
    column = {"type": "category", "missing": True, "missing_values": [-99]}
    schema = {"person": "id", "observations": {"code": column}, "actions": {"dose": {}}}
    data = pd.DataFrame({"id": [1, 2, 3], "code": [*codes, -99], "dose": 1.0})
    without, with_it = (privorl.load(rows, schema).layout.observations[0].values for rows in (data[:2], data))
    assert without == with_it and len(with_it) == 2


def test_an_info_that_few_steps_have_is_read_only_by_name():
    data = {name: values for name, values in arrays(3).items() if name != "timeouts"}
    data["infos"] = [{"TimeLimit.truncated": True} if step % 4 == 3 else {} for step in range(12)]
    with pytest.raises(privorl.InputError, match="only some steps"):
        privorl.load(data)
    assert privorl.load(data, names="timeouts=infos/TimeLimit.truncated").lengths.tolist() == [4, 4, 4]


def test_one_ragged_episode_does_not_remove_the_others_terminations(tmp_path):
    def write(index, discount):
        columns = {"observation.state": [[1.0]] * 3, "action": [[1.0]] * 3, "next.reward": [1.0] * 3}
        columns |= {"discount": discount, "episode_index": [index] * 3, "frame_index": [0, 1, 2]}
        pq.write_table(pa.table(columns), tmp_path / f"data/episode_{index}.parquet")
        features = {name: {"dtype": "float32", "shape": [1]} for name in columns}
        (tmp_path / "meta/info.json").write_text(
            json.dumps({"codebase_version": "v2.1", "features": features})
        )

    for folder in ("data", "meta"):
        (tmp_path / folder).mkdir()
    for index in range(3):
        write(index, [[1.0], [1.0], [0.0]])
    assert privorl.load(tmp_path).terminated.all()
    write(3, [[1.0], None, [0.0]])
    with pytest.raises(privorl.InputError, match="discount"):
        privorl.load(tmp_path)


def test_parts_are_refused_where_joining_would_change_or_show_one():
    one, many = privorl.load(arrays(1)), privorl.load(arrays(5))
    odd = replace(one, layout=one.layout.model_copy(update={"requirements": ("odd==1",)}))
    with pytest.raises(privorl.InputError, match="other packages"):
        privorl.load([odd, many])
    tables = [privorl.load(table(5), SCHEMA | keys) for keys in ({}, {"max_exceptions": 2})]
    with pytest.raises(privorl.InputError, match="another schema"):
        privorl.load(tables)
    people = [arrays(2) | {"who": np.repeat(ids, 4)} for ids in (["1", "01"], ["8", "9"])]
    with pytest.raises(privorl.InputError, match="leading zeros"):
        privorl.load([privorl.load(part, person="who") for part in people])


@pytest.mark.slow
def test_a_column_that_is_not_read_may_hold_anything(tmp_path, seeded_noise):
    data = table().assign(tags=[["u", "v"], b"\xff", 1, np.zeros(2)] * 300)
    assert privorl.verify(privorl.synthesize(data, schema=SCHEMA, **QUICK, out=tmp_path)).ok
