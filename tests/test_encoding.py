import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from privorl.data.layout import Column
from privorl.model.codec import LARGEST_SCORE, Codec
from privorl.model.encoding import Scale

COLUMNS = (
    Column(name="plain"),
    Column(name="skewed", missing=True),
    Column(name="count", kind="integer"),
    Column(name="ward", kind="category", values=("a", "b", "c"), missing=True),
    Column(name="age", static=True),
)
SCALES = (
    Scale(low=-10, high=10, mean=1, deviation=3, carry=1, change=0.5, sticky=True),
    Scale(low=0, high=1000, knee=2, mean=2, deviation=1.5, carry=0.4, change=0.9, atoms=(0,)),
    Scale(low=0, high=50, mean=20, deviation=10),
    Scale(),
    Scale(low=0, high=100, mean=50, deviation=20),
)
gap = st.just(np.nan)
rows = st.tuples(
    st.floats(-10, 10),
    st.floats(0, 1000) | gap,
    st.integers(0, 50),
    st.integers(0, 2) | gap,
    st.floats(0, 100),
)
seeded = settings(derandomize=True, deadline=None, max_examples=60)


@seeded
@given(rows, rows)
def test_decoding_undoes_encoding(before, after):
    before, after = (torch.tensor([row], dtype=torch.float64) for row in (before, (*after[:4], before[4])))
    for codec, past in ((Codec(COLUMNS, SCALES, "cpu"), None), (Codec(COLUMNS, SCALES, "cpu", True), before)):
        values, _, classes = codec.encode(after, past)
        np.testing.assert_allclose(codec.decode(values, classes, past), after, rtol=1e-4, atol=1e-4)


@seeded
@given(st.lists(st.floats(), min_size=10, max_size=10))
def test_any_row_encodes_to_bounded_scores_and_listed_classes(numbers):
    before, after = torch.tensor(numbers, dtype=torch.float64).view(2, 1, 5)
    codec = Codec(COLUMNS, SCALES, "cpu", changing=True)
    values, _, classes = codec.encode(after, before)
    assert (values.abs() <= LARGEST_SCORE).all()
    assert ((classes >= -1) & (classes < torch.tensor(codec.sizes))).all()


@seeded
@given(st.lists(st.floats(width=32), min_size=4, max_size=4))
def test_any_draw_decodes_to_a_valid_row(numbers):
    codec = Codec(COLUMNS, SCALES, "cpu")
    row = codec.decode(torch.tensor([numbers]), torch.tensor([[2, 1]]))[0].numpy()
    assert -10 <= row[0] <= 10 and 0 <= row[1] <= 1000 and row[2] in range(51) and row[3] == 1


def test_a_narrow_column_far_from_zero_scores_alike_in_either_precision():
    codec = Codec([Column(name="x")], [Scale(low=0, high=2, mean=1.0000005, deviation=2.5e-7)], "cpu")
    assert codec.scores(torch.ones(1, 1)) == codec.scores(torch.ones(1, 1).double()) == pytest.approx(-2)
