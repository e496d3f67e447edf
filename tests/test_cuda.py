import math

import pytest
import torch
import toy
from scipy import stats

import privorl
from privorl.privacy.noise import BLOCK, SecureStream
from privorl.runtime.cluster import Cluster, choose_device

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
GPU = Cluster(device=torch.device("cuda", 0))


@needs_gpu
@pytest.mark.parametrize("denoiser", ["mlp", "transformer"])
def test_the_clipped_sum_is_the_cpus_even_where_the_caller_lowered_the_precision(denoiser):
    data = toy.neighbours("trajectory", toy.filled(toy.walks(1, 1), math.nan))[1]
    on_cpu, on_gpu = (
        toy.trainer(data, "trajectory", "trajectory", cluster=c, denoiser=denoiser, horizon=4, width=64)
        for c in (Cluster(), GPU)
    )
    expected, before = toy.fixed_sum(on_cpu), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cuda"):
            found = toy.fixed_sum(on_gpu)
    finally:
        torch.set_float32_matmul_precision(before)
    assert found.is_cuda and (found.cpu() - expected).norm() < 1e-4 * expected.norm()


@needs_gpu
def test_noise_is_gaussian_and_does_not_stall_the_gpu():
    stream, values = SecureStream(GPU.device), torch.zeros(3 * BLOCK + 1, device=GPU.device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        stream.add_noise(values, 1.7)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert stats.kstest(values.cpu().numpy() / 1.7, "norm").pvalue > 1e-7
    assert abs(torch.corrcoef(values[:-1].view(3, -1)).triu(1)).max() < 0.02


@needs_gpu
@pytest.mark.parametrize("level", ["transition", "trajectory"])
def test_a_model_trained_on_the_gpu_samples_on_either_device(level, tmp_path):
    options = {"level": level, "eps": 10, "public": toy.walks(50, 1), "steps": 10, "device": "cuda"}
    options["config"] = toy.TINY | {
        "curiosity": 0.3,
        "finetuning_curiosity": 0.1,
        "warm_start": 1,
        "effort": 2,
    }
    assert privorl.synthesize(toy.walks(400), **options, dry_run=True).seconds > 0
    run = privorl.synthesize(toy.walks(400), **options, out=tmp_path / "run")
    assert privorl.verify(run).ok
    for device in ("cpu", "cuda"):
        assert len(privorl.sample(run, size=9, out=tmp_path / device, device=device).synthetic()) == 9


@pytest.mark.parametrize(("gpus", "message"), [(0, "no GPU"), (1, "more processes here than GPUs")])
def test_asking_for_a_gpu_that_is_not_there_is_refused(gpus, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(privorl.InputError, match=message):
        choose_device("cuda")
