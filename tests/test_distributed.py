"""Two real processes that talk through gloo on loopback."""

import datetime
import json
import math
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
from scipy import stats

import privorl
from privorl.runtime import link
from privorl.runtime.checkpoints import load_tensors
from privorl.runtime.cluster import process_group

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's name for loopback, and /proc"),
]
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
CHANCE = 1e-7


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def trainer_of(units, cluster=None, **options):
    return toy.trainer(toy.walks(units), "trajectory", "trajectory", cluster=cluster, **options)


def one_of_two(rank, port, folder):
    os.environ.update(LOOPBACK, MASTER_PORT=port, RANK=str(rank), WORLD_SIZE="2", PRIVORL_HOME=str(folder))
    found = {}
    with process_group("cpu") as cluster:
        # With one unit, the second process has none.
        for units in (1, 13):
            trainer = trainer_of(units, cluster)
            trainer.stream, secret = toy.SameDraws(), trainer.stream
            trainer.stream.poisson, trainer.stream.add_noise = secret.poisson, secret.add_noise
            found[f"sum of {units}"] = trainer.noised_sum()

        trainer = trainer_of(13, cluster, noise=1.7, rate=1e-12)
        found["noise"] = torch.stack([trainer.step(n) for n in range(20)])

        trainer = trainer_of(13, cluster, noise=1.0, rate=0.1)
        found["batches"] = [trainer.sample().tolist() for _ in range(3000)]
        for n in range(40):  # half of the local batches are empty
            trainer.step(n)
        found["state"] = trainer.optimiser.state | {"clip": trainer.clip}

        try:
            privorl.synthesize(toy.walks(400, rank), level="trajectory", eps=10, steps=1, out=folder / "run")
        except privorl.InputError as error:
            found["refusal"] = str(error)
        if rank:
            torch.save(found, folder / "1.pt")
            signal.raise_signal(signal.SIGKILL)
        try:
            trainer.step(40)
        except privorl.PrivorlError as error:
            found["loss"] = str(error)
        torch.save(found, folder / "0.pt")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("ranks"), free_port()
    processes = [toy.start(one_of_two, rank, port, folder) for rank in (0, 1)]
    for process in processes:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in processes] == [0, -signal.SIGKILL]
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in (0, 1)]


@pytest.mark.parametrize("units", [1, 13])
def test_the_clipped_sum_equals_one_processs(ranks, units):
    expected = toy.fixed_sum(trainer_of(units))
    assert expected.norm() > 0.1
    for found in ranks:
        torch.testing.assert_close(found[f"sum of {units}"], expected, atol=1e-5, rtol=0)


def test_noise_is_added_once_with_the_planned_variance(ranks):
    assert torch.equal(ranks[0]["noise"], ranks[1]["noise"])
    noise = ranks[0]["noise"].flatten().double().numpy() / 1.7
    assert noise.var() == pytest.approx(1, abs=6 * math.sqrt(2 / len(noise)))
    assert stats.kstest(noise, "norm").pvalue > CHANCE


def test_each_unit_belongs_to_one_rank_and_is_sampled_at_the_planned_rate(ranks):
    counts = np.array(
        [np.bincount([u for batch in r["batches"] for u in batch], minlength=13) for r in ranks]
    )
    assert ((counts > 0).sum(0) == 1).all()
    assert stats.binomtest(int(counts.sum()), 13 * 3000, 0.1).pvalue > CHANCE


def test_empty_local_batches_keep_the_ranks_in_step(ranks):
    first, second = (found["state"] for found in ranks)
    assert first["updates"] == 40
    assert all(torch.equal(first[name], second[name]) for name in second)


def test_ranks_that_read_different_data_are_refused(ranks):
    assert all("different data" in found["refusal"] for found in ranks)


def test_a_rank_whose_peer_dies_stops_with_advice(ranks):
    assert "--resume" in ranks[0]["loss"]


def waiting(rank, port, folder):
    os.environ.update(LOOPBACK, MASTER_PORT=port, RANK=str(rank), WORLD_SIZE="2")
    link.HEARTBEAT_SECONDS = 0.2
    # Starting may take long on a busy machine, so only the later silences are cut short.
    torch.distributed.init_process_group("gloo")
    torch.distributed.barrier()
    link.TIMEOUT = datetime.timedelta(seconds=5)
    with process_group("cpu") as cluster:
        (folder / f"patient-{rank}").write_text(cluster.on_rank_zero(lambda: time.sleep(11) or "done"))
        try:
            # A stopped process keeps its sockets open and says nothing, as behind a dropped link.
            cluster.on_rank_zero(lambda: signal.raise_signal(signal.SIGSTOP))
        except privorl.PrivorlError as error:
            (folder / "dropped").write_text(str(error))


def test_a_rank_waits_for_a_busy_leader_but_not_for_a_silent_one(tmp_path):
    port = free_port()
    leader, other = (toy.start(waiting, rank, port, tmp_path) for rank in (0, 1))
    other.join(120)
    exitcode = other.exitcode
    for process in leader, other:
        process.kill()
    assert exitcode == 0 and (tmp_path / "patient-1").read_text() == "done"
    assert "Lost contact" in (tmp_path / "dropped").read_text()


def wrong_interface(rank, port, folder):
    os.environ.update(LOOPBACK, MASTER_PORT=port, RANK=str(rank), WORLD_SIZE="2")
    os.environ["GLOO_SOCKET_IFNAME"] = "missing0" if rank else "lo"
    link.TIMEOUT = datetime.timedelta(seconds=5)
    try:
        privorl.synthesize(toy.walks(5), level="trajectory", eps=1, out=folder / "run")
    except privorl.PrivorlError as error:
        (folder / f"error-{rank}").write_text(str(error))


def test_a_wrong_interface_ends_every_rank_with_advice(tmp_path):
    port = free_port()
    for process in [toy.start(wrong_interface, rank, port, tmp_path) for rank in (0, 1)]:
        process.join(120)
        process.kill()
    assert all("GLOO_SOCKET_IFNAME" in (tmp_path / f"error-{rank}").read_text() for rank in (0, 1))


@pytest.mark.parametrize("launcher", [LOOPBACK | {"LOCAL_WORLD_SIZE": "1"}, {}])
def test_a_group_across_machines_is_refused_before_it_connects(monkeypatch, tmp_path, launcher):
    for name, value in (launcher | {"RANK": "1", "WORLD_SIZE": "2"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.distributed, "init_process_group", None)
    with pytest.raises(privorl.InputError, match="--trusted-cluster"):
        privorl.synthesize(toy.walks(5), level="trajectory", eps=1, out=tmp_path / "run")


def test_the_process_group_and_so_its_threads_end_with_the_run():
    # In new interpreters, since it depends on what is imported after the group is made.
    script = textwrap.dedent("""
        import weakref, torch.distributed
        from privorl.runtime.cluster import process_group
        with process_group("cpu", trusted=True) as cluster:
            groups = [weakref.ref(group) for group in (torch.distributed.group.WORLD, cluster.link.group)]
            import opacus
            cluster.gather(None)
        print(*(group() for group in groups))
    """)
    shared = os.environ | LOOPBACK | {"MASTER_PORT": free_port(), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    processes = [
        subprocess.Popen([sys.executable, "-c", script], env=shared | {"RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        assert [process.communicate(timeout=120)[0] for process in processes] == [b"None None\n"] * 2
    finally:
        for process in processes:
            process.kill()


def test_torchrun_ends_with_an_error_when_a_worker_dies_and_resume_continues_it(tmp_path):
    toy.write_npz(tmp_path / "data.npz", toy.walks(400))
    toy.write_config(tmp_path / "tiny.toml")
    privorl.budget(tmp_path / "ledger", limit_eps=15)
    model, steps = tmp_path / "run/owner/checkpoints/model.safetensors", 150

    def torchrun(*more):
        command = f"""-m torch.distributed.run --nnodes 1 --nproc-per-node 2 --master-addr 127.0.0.1
            --master-port {free_port()} -m privorl synthesize data.npz --level trajectory --eps 10
            --device cpu --config tiny.toml --steps {steps} --size 41 --ledger ledger --out run
            --json""".split()
        with (tmp_path / "errors").open("w") as errors:
            return subprocess.Popen(
                [sys.executable, *command, *more],
                cwd=tmp_path,
                env=os.environ | LOOPBACK,
                stdout=subprocess.PIPE,
                stderr=errors,
            )

    def finish(launcher):
        try:
            return launcher.communicate(timeout=240)[0]
        finally:
            launcher.terminate()

    first, deadline = torchrun(), time.monotonic() + 240
    while not (model.exists() and load_tensors(model)["updates"] > 10):
        if first.poll() is not None or time.monotonic() > deadline:
            first.terminate()
            pytest.fail((tmp_path / "errors").read_text())
        time.sleep(0.02)
    workers = Path(f"/proc/{first.pid}/task/{first.pid}/children").read_text().split()
    os.kill(int(workers[-1]), signal.SIGKILL)
    assert not finish(first) and first.returncode != 0
    assert not (tmp_path / "run/release").exists()
    stopped = load_tensors(model)
    assert stopped["spent"] < steps

    second = torchrun("--resume")
    output = finish(second)
    assert second.returncode == 0, (tmp_path / "errors").read_text()
    assert json.loads(output)["episodes"] == 41  # one object, so one rank printed
    assert load_tensors(model)["updates"] == stopped["updates"] + steps - stopped["spent"]
    assert privorl.verify(tmp_path / "run").ok
    assert [bool(charge.finished) for charge in privorl.budget(tmp_path / "ledger").charges] == [True]
    states = privorl.load(tmp_path / "run").observations
    assert len(np.unique(states, axis=0)) > 0.9 * len(states)  # the ranks drew different samples
