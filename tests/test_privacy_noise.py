import math
import os
import pickle

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from privorl.privacy.noise import BLOCK, SecureStream

# The stream takes no seed, so each statistical check fails by chance about this often.
CHANCE = 1e-7


def test_the_stream_is_aes_of_a_counter_under_a_key_from_the_operating_system(monkeypatch):
    key = bytes(range(32))
    monkeypatch.setattr(os, "urandom", lambda size: key if size == 32 else bytes(size))
    stream = SecureStream()
    count = 4 * BLOCK + 4  # more than one pass of the cipher's buffer
    counters = np.column_stack([np.zeros(count // 4), np.arange(count // 4)]).astype(">u8").tobytes()
    words = np.frombuffer(Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counters), "=u4")
    found = torch.cat([stream.uniform(3), stream.uniform(count - 3)])
    assert np.array_equal(found.numpy() * 2**24, words % 2**24)


def test_a_stream_cannot_be_saved():
    with pytest.raises(TypeError):
        pickle.dumps(SecureStream())


@pytest.mark.parametrize(("deviation", "dtype"), [(0.25, torch.float32), (3e4, torch.float64)])
def test_noise_is_gaussian_and_independent_across_the_whole_vector(deviation, dtype):
    values = torch.full((2 * BLOCK + 1,), 7.0, dtype=dtype)
    SecureStream().add_noise(values, deviation)
    noise = (values.double().numpy() - 7) / deviation
    assert stats.kstest(noise, "norm").pvalue > CHANCE
    assert noise.var() == pytest.approx(1, abs=6 * math.sqrt(2 / len(noise)))
    assert stats.binomtest(int((abs(noise) > 3.5).sum()), len(noise), 2 * stats.norm.sf(3.5)).pvalue > CHANCE
    # Box-Muller's pairs lie half a block apart.
    for lag in (1, BLOCK // 2, BLOCK):
        for power in (1, 2):
            assert abs(np.corrcoef(noise[lag:] ** power, noise[:-lag] ** power)[0, 1]) < 6 / math.sqrt(BLOCK)


@pytest.mark.parametrize("secret", [0.0, -0.0, 1e-30, 1 / 3, -math.pi])
def test_noised_values_lie_on_a_grid_that_ignores_the_input(secret):
    def spacing(value):
        values = torch.full((200_000,), value, dtype=torch.float64)
        SecureStream().add_noise(values, 1.3)
        assert not values[values == 0].signbit().any()
        step = values.unique().diff().min()
        assert (values % step == 0).all()
        return step

    assert 1e-6 < spacing(secret) == spacing(1.0) < 1e-2


def test_the_tails_of_the_noise_do_not_end_where_a_word_does(monkeypatch):
    # At a tiny δ, an output that only one of two neighbours can give would break the guarantee.
    stream, values = SecureStream(), torch.zeros(2, dtype=torch.float64)
    words = iter([torch.tensor([0, 2**62]), *[torch.tensor([0]) for _ in range(8)], torch.tensor([2**62])])
    monkeypatch.setattr(stream, "_words", lambda *_: next(words))
    stream.add_noise(values, 1.0)
    assert values.norm() == pytest.approx(math.sqrt(2 * (9 * 24 + 1) * math.log(2)), abs=1e-3)


def test_diffusion_noise_is_standard_normal():
    assert stats.kstest(SecureStream().normal(333, 301).flatten().numpy(), "norm").pvalue > CHANCE


@pytest.mark.parametrize("rate", [0.003, 0.3, 0.97])
def test_poisson_samples_take_each_unit_on_its_own(rate):
    stream, taken = SecureStream(), np.zeros((4000, 50))
    for row in taken:
        chosen = stream.poisson(len(row), rate)
        assert (np.diff(chosen) > 0).all()
        row[chosen] = 1
    for events, chance in (
        (taken, rate),
        (taken[:, 0], rate),
        (taken[:, -1], rate),
        (taken[:, ::2] * taken[:, 1::2], rate**2),
    ):
        assert stats.binomtest(int(events.sum()), events.size, chance).pvalue > CHANCE


def test_poisson_samples_reach_the_end_of_a_large_population():
    chosen = SecureStream().poisson(10**9, 1e-4)
    assert stats.binomtest(len(chosen), 10**9, 1e-4).pvalue > CHANCE
    assert stats.kstest(chosen / 10**9, "uniform").pvalue > CHANCE


def test_poisson_samples_of_everyone_and_of_no_one():
    assert SecureStream().poisson(5, 1.0).tolist() == [0, 1, 2, 3, 4]
    assert SecureStream().poisson(0, 0.5).tolist() == []
