from dataclasses import replace

import numpy as np
import pytest
import torch
import toy

import privorl
from privorl.data.episodes import Episodes
from privorl.data.layout import Column, Layout
from privorl.method.encoding.scales import blind
from privorl.model.codec import Codec


def codes(count, missing=False):
    return Column(name="code", kind="category", values=tuple(range(count)), missing=missing)


@pytest.mark.parametrize(("count", "missing"), [(257, False), (289, True), (5000, True)])
def test_every_value_survives_two_digits_and_any_digits_give_a_value(count, missing):
    column = codes(count, missing)
    codec, raw = (
        Codec([column], [blind(Layout(observations=(), actions=(column,)), column)], "cpu"),
        torch.tensor([*range(count), *[np.nan] * missing]).double()[:, None],
    )
    assert len(codec.sizes) == 2 and sum(codec.sizes) < 2 * count**0.5 + 3
    torch.testing.assert_close(codec.decode(raw[:, :0].float(), codec.classes(raw)), raw, equal_nan=True)
    digits = torch.cartesian_prod(*map(torch.arange, codec.sizes))
    decoded = codec.decode(digits[:, :0].float(), digits)
    assert decoded.nan_to_num().max() == count - 1 and decoded.isnan().any() == missing


@pytest.mark.slow
@pytest.mark.usefixtures("seeded_noise")
def test_common_codes_and_their_repeats_are_learned(tmp_path):
    rng, common = np.random.default_rng(0), np.array([17, 333, 605, 871, 999])
    states = rng.choice(common, (4000, 6))
    for step in range(1, 6):
        states[:, step] = np.where(rng.random(4000) < 0.8, states[:, step - 1], states[:, step])
    before, after = (x.reshape(-1, 1).astype(np.float32) for x in (states[:, :-1], states[:, 1:]))
    layout = Layout(observations=(codes(1000),), actions=(codes(2).model_copy(update={"name": "a"}),))
    data = Episodes(
        layout,
        before,
        0 * before,
        0 * before[:, 0],
        after,
        np.full(4000, 5),
        *np.c_[[[False, True]] * 4000].T,
    )
    options = {"steps": 150, "size": 500, "config": toy.TINY | {"critic": 0, "rows": 1024}, "out": tmp_path}
    drawn = privorl.synthesize(data, level="trajectory", eps=10, **options).synthetic()
    assert np.isin(drawn.observations, common).mean() > 0.85
    assert (drawn.observations == drawn.next_observations).mean() == pytest.approx(0.84, abs=0.06)


def test_too_many_values_are_refused_before_any_charge(tmp_path):
    data = toy.walks(5)
    layout = data.layout.model_copy(update={"actions": (data.layout.actions[0], codes(100_000))})
    with pytest.raises(privorl.InputError, match=r'100,000 of them in "code".* at most 20,000'):
        privorl.synthesize(replace(data, layout=layout), level="trajectory", eps=1, out=tmp_path / "run")
    assert not privorl.budget(None).charges and not (tmp_path / "run").exists()
