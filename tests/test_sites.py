"""Sites as real processes on loopback, and what each of them sends."""

import json
import math
import os
import pickle
import re
import shlex
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import toy
from scipy import stats
from test_distributed import LOOPBACK, free_port
from test_guides import ROOT, blocks

import privorl
from privorl.data.fingerprint import fingerprint
from privorl.data.layout import Column
from privorl.data.options import Options
from privorl.method import budget as budgets
from privorl.privacy import dpsgd, sums
from privorl.privacy.plan import Budget, Gaussian
from privorl.privacy.selection import select
from privorl.privacy.units import Units
from privorl.run.job import prepare
from privorl.runtime.checkpoints import Checkpoints, load_tensors
from privorl.runtime.cluster import Cluster
from privorl.runtime.sealing import Seal
from privorl.runtime.sites import Sites

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's name for loopback")
SIZES, STEPS, CHANCE = (311, 457), 50, 1e-7
SETTINGS = toy.TINY | {"warm_start": 0.1}
KEY = "a long secret that the sites share"


def own_data(rank):
    """The sites have one common room, and each has one of its own and one that a single episode is in."""
    data = toy.walks(SIZES[rank], rank)
    values = ("hall", f"ward {rank}", f"secret {rank}")
    for states in data.observations, data.next_observations:
        states[:, 2] %= 2
        states[: data.lengths[0], 2] = 2
    columns = (
        *data.layout.observations[:2],
        Column(name="room", kind="category", values=values, declared=False),
    )
    return replace(data, layout=data.layout.model_copy(update={"observations": columns}))


def site(rank, port, folder, phase):
    os.environ.update(LOOPBACK, MASTER_PORT=port, RANK=str(rank), WORLD_SIZE="2", PRIVORL_HOME=str(folder))
    os.environ["PRIVORL_SITE_KEY"] = KEY + "\n" * rank
    dist.init_process_group("gloo")
    found = {"sent": [], "exact": [], "wire": []}
    share, broadcast, exact, clipped = Sites.share, dist.broadcast, sums.Query.exact, dpsgd.DpSgd.clipped_sum

    def save():
        (folder / f"{phase}-{rank}").write_bytes(pickle.dumps(found))

    def recording(sites, topic, content):
        if (phase, rank, topic) == ("first", 1, "step 21"):
            save()
            signal.raise_signal(signal.SIGKILL)
        found["sent"].append((topic, content, found["exact"]))
        found["exact"] = None
        return share(sites, topic, content)

    def wire(tensor, source, group):
        if source == rank:
            found["wire"].append(tensor.numpy().tobytes())
            # Somebody on the network flips a bit of the terms, which are the only long message so far.
            if phase == "first" and "altered" not in found and rank and len(tensor) > 100:
                tensor[50] ^= 1
        return broadcast(tensor, source, group=group)

    def recording_exact(query, units):
        result = exact(query, units)
        found["exact"] = [x.copy() for x in result], query.sensitivity
        return result

    def recording_clipped(trainer, units):
        found["exact"] = [(result := clipped(trainer, units)).numpy().copy()], trainer.mechanism.name
        return result

    Sites.share, dist.broadcast = recording, wire
    sums.Query.exact, dpsgd.DpSgd.clipped_sum = recording_exact, recording_clipped
    # Nothing else may reach the network, least of all the calls that pickle.
    dist.all_gather_object = dist.broadcast_object_list = dist.reduce = dist.all_reduce = None

    def attempt(name, data=None, **changes):
        options = {"level": "trajectory", "eps": 10, "steps": STEPS, "config": SETTINGS, "size": 30}
        options |= {"ledger": folder / f"ledger-{rank}", "out": folder / f"run-{rank}", "sites": True}
        try:
            privorl.synthesize(data or own_data(rank), **options | changes)
        except privorl.PrivorlError as error:
            found[name] = str(error)

    if phase == "first":
        with mock.patch.dict(os.environ, PRIVORL_SITE_KEY=f"{KEY} {rank}"):
            attempt("key")
        attempt("altered")
        attempt("settings", eps=10 - rank, config=SETTINGS | {"depth": 1 + rank})
        data = own_data(rank)
        attempt(
            "schema",
            replace(data, layout=data.layout.model_copy(update={"reward": Column(name="reward", low=-rank)})),
        )
        found["charged"] = privorl.budget(folder / f"ledger-{rank}").spent.runs
        attempt("death")
    elif phase == "second":
        attempt("resumed", resume=True)
        if rank:
            (folder / "run-1/release").rename(folder / "lost")
        attempt("again", resume=True)
        if not rank:
            honest = budgets.calibrated
            budgets.calibrated = lambda layout, budget, parts: honest(
                layout, budget.model_copy(update={"epsilon": 12}), parts
            )
        attempt("greedy", out=folder / f"greedy-{rank}", ledger=None)
    save()
    os._exit(0)


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("sites"), {}
    privorl.budget(folder / "ledger-0", limit_eps=10)
    privorl.budget(folder / "ledger-1", limit_eps=15, limit_delta=1e-5, accounting="renyi")
    for phase in "first", "second":
        port = free_port()
        processes = [toy.start(site, rank, port, folder, phase) for rank in (0, 1)]
        for process in processes:
            process.join(300)
            process.kill()
        found[phase] = [pickle.loads((folder / f"{phase}-{rank}").read_bytes()) for rank in (0, 1)]
    return folder, found


@pytest.mark.slow
def test_different_settings_or_schemas_are_refused_by_name_before_any_charge(story):
    for found in story[1]["first"]:
        assert "differ in depth, eps" in found["settings"] and "schema.reward.low" in found["schema"]
        assert found["charged"] == 0


@pytest.mark.slow
def test_a_wrong_key_or_an_altered_message_stops_the_sites_before_any_charge(story):
    first = story[1]["first"]
    assert all("differ in PRIVORL_SITE_KEY" in found["key"] and not found["charged"] for found in first)
    assert 'from site 1 at "terms" was changed' in first[0]["altered"] and "Lost" in first[1]["altered"]


@pytest.mark.slow
def test_nothing_readable_crosses_the_network(story):
    """It fails by chance once in ten million."""
    for found in story[1]["second"]:
        plain, wire = b"".join(content for _, content, _ in found["sent"]), b"".join(found["wire"])
        for text in b"noise_multiplier", b"data_offsets", b"privorl's version":
            assert text in plain and text not in wire
        assert stats.chisquare(np.bincount(np.frombuffer(wire, np.uint8))).pvalue > CHANCE


def test_a_message_opens_only_as_what_it_was_sealed_as():
    def seal(secret=KEY, own_salt=b"a"):
        return Seal(secret.encode(), [own_salt * 32, b"b" * 32, b"c" * 32])

    sender, receiver = seal(), seal()
    first, second = (sender.seal(1, "weights", text) for text in (b"first", b"second"))
    assert receiver.open(1, "weights", first) == b"first"
    assert receiver.open(1, "weights", first) is None  # replayed
    assert seal().open(1, "weights", second) is None  # out of order
    assert seal().open(2, "weights", first) is None
    assert seal().open(1, "step 0", first) is None
    assert seal(own_salt=b"d").open(1, "weights", first) is None  # from an earlier start
    assert seal(KEY + "!").open(1, "weights", first) is None


@pytest.mark.parametrize(
    ("key", "eps", "message"),
    [("", 1, "KEY, which is not set"), ("hunter2", 1, "fewer than 16"), (KEY, math.inf, "finite --eps")],
)
def test_a_site_needs_a_key_and_a_finite_budget(monkeypatch, tmp_path, key, eps, message):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("PRIVORL_SITE_KEY", key)
    with pytest.raises(privorl.InputError, match=message):
        privorl.synthesize(
            toy.walks(5), level="trajectory", eps=eps, steps=1, sites=True, out=tmp_path / "run"
        )
    assert not privorl.budget(None).charges and not (tmp_path / "run").exists()


def selected_with(leader, folder=None):
    """Site 1's plan, where the leader's messages are its own after `leader[topic]` has changed them."""

    class Led(Sites):
        def share(self, topic, content):
            return [json.dumps(leader.get(topic, dict)(json.loads(content))).encode(), content]

    budget = Budget(unit="trajectory", epsilon=1, delta=1e-6, sites=2)
    own = [Gaussian(name="ranges", noise_multiplier=20), Gaussian(name="lengths", noise_multiplier=20)]
    saved = Checkpoints(folder, Cluster(), sites=Led(1, 2))
    return select(Units(toy.walks(50), "trajectory"), budget, lambda *_: own, saved).plan


def planning(*noises, more=()):
    named = zip(("ranges", "lengths"), noises, strict=False)
    gaussians = [{"name": name, "noise_multiplier": noise} for name, noise in named]
    return {"own-plan": lambda own: own | {"gaussians": [*gaussians, *more]}}


PAD = {"name": "pad", "noise_multiplier": 1e3, "sample_rate": 1e-9, "steps": 10**19}


@pytest.mark.parametrize(
    "leader",
    [planning(0.02, 0.02, more=[PAD]), planning(20, 20, more=[PAD]), planning(10, 99), planning(20)],
)
def test_a_site_refuses_any_plan_but_its_own_even_within_its_budget(leader):
    with pytest.raises(privorl.InputError, match="refuses the plan of site 0"):
        selected_with(leader)


def test_another_machines_rounding_can_only_add_noise():
    plan = selected_with(planning(19.99, 20.01))
    assert (plan.noise_on_all("ranges"), plan.noise_on_all("lengths")) == (20, 20.01)


@pytest.mark.parametrize("change", [planning(20, 20.01), {"own-count": lambda _: {"value": 10**6}}])
def test_the_others_cannot_change_the_plan_on_resuming(tmp_path, change):
    assert selected_with({}, tmp_path) == selected_with({}, tmp_path)
    with pytest.raises(privorl.InputError, match="plan has changed"):
        selected_with(change, tmp_path)


def test_the_leader_can_neither_rewind_a_sites_steps_nor_zero_its_clip_norm(tmp_path):
    steps, led = [], []

    class Rewinding(Sites):
        def share(self, topic, content):
            if topic.startswith("step"):
                steps.append(topic)
                return [content, content]
            if content:
                return [b'{"value": 0}', content]
            zeros = {"spent": torch.tensor(0), "updates": torch.tensor(0), "clip": torch.tensor(0.0)}
            # The whole state comes first, and after that only weights.
            state = {"weights": optimiser.weights} if led else optimiser.state | zeros
            led.append(topic)
            return [safetensors.torch.save(state), content]

    def train():
        curator = toy.curator(toy.walks(12), "trajectory", noise=1.0, folder=tmp_path)
        curator.checkpoints = replace(curator.checkpoints, sites=Rewinding(1, 2))
        curator.train("model", trainer.module, trainer.objective, optimiser, steps=3)
        led.clear()

    trainer = toy.trainer(toy.walks(12), "trajectory", "trajectory")
    optimiser = trainer.optimiser
    train()
    assert len(steps) == 3
    steps.clear()
    train()
    assert not steps and load_tensors(tmp_path / "model.safetensors")["clip"] > 0


def test_an_absurd_count_from_another_site_is_refused():
    with pytest.raises(privorl.PrivorlError, match='disagree at "own-count"'):
        selected_with({"own-count": lambda _: {"value": 10**400}})


@pytest.mark.slow
def test_a_site_that_dies_stops_the_run_and_all_resume_at_no_new_charge(story):
    folder, found = story
    assert "--resume" in found["first"][0]["death"]
    for rank in 0, 1:
        assert not {"resumed", "again"} & found["second"][rank].keys()
        (charge,) = privorl.budget(folder / f"ledger-{rank}").charges
        assert charge.finished and charge.epsilon == 10
        sent = [m for phase in found.values() for m in phase[rank]["sent"] if m[2] and m[2][1] == "model"]
        assert 21 < len(sent) <= STEPS


@pytest.mark.slow
def test_every_site_ends_with_the_same_release_which_states_the_trust_model(story):
    results = [privorl.verify(story[0] / name) for name in ("run-0", "run-1", "lost")]
    assert all(results) and len({result.label_sha256 for result in results}) == 1
    label = results[0].label
    assert label.sites == 2 and "two sites counts twice" in label.trust_model and label.scales[-1].units == 2
    rooms = privorl.load(story[0] / "run-0").layout.observations[2].values
    assert rooms == ("hall", "ward 0", "ward 1")
    again = privorl.sample(story[0] / "run-1", size=3, out=story[0] / "more")
    assert privorl.verify(again).label.sites == 2


@pytest.mark.slow
def test_a_label_that_hides_its_sites_does_not_verify(story):
    path = story[0] / "lost" / "privacy.json"
    text = path.read_text()
    path.write_text(text.replace('"sites": 2', '"sites": 1'))
    problems = " ".join(privorl.verify(path.parent).problems)
    path.write_text(text)
    assert "claims:" in problems and "number of sites" in problems


@pytest.mark.slow
def test_a_site_refuses_a_plan_that_costs_more_than_its_own_budget(story):
    found = story[1]["second"][1]
    assert "refuses the plan" in found["greedy"] and found["sent"][-1][0] == "own-plan"


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_all_that_a_site_sends_has_the_planned_noise_or_is_public(story, rank):
    """It fails by chance less than once in a million."""
    folder, found = story
    plan, checkpoints = privorl.verify(folder / "run-0").label.plan, folder / f"run-{rank}/owner/checkpoints"
    residuals, spent, first_sent, public = {"steps": [], "sums": []}, {}, {}, set()
    for topic, content, exact in (m for phase in found.values() for m in phase[rank]["sent"]):
        assert (
            f"secret {rank}".encode() not in content and fingerprint(own_data(rank)).encode() not in content
        )
        is_sum = re.fullmatch(r"(ranges|lengths|laws|world-model|tables)-\d+|shares", topic)
        if not is_sum and not topic.startswith("step"):
            public |= {topic} if content else set()
            continue
        if is_sum and topic in first_sent:
            assert content == first_sent[topic]
            continue
        first_sent[topic], sent = content, safetensors.torch.load(content)
        if is_sum:
            name = re.sub(r"-\d+$", "", topic)
            share = float(load_tensors(checkpoints / f"{topic}.safetensors")["share"])
            deviation, spent[name] = (
                exact[1] * plan.gaussian(name).noise_multiplier / share**0.5,
                spent.get(name, 0) + share,
            )
        else:
            deviation = plan.gaussian(exact[1]).noise_multiplier
        noise = [(sent[str(n)].numpy() - x).ravel() / deviation for n, x in enumerate(exact[0])]
        residuals["sums" if is_sum else "steps"] += noise
    assert len(spent) >= 5 and "tables" in spent and max(spent.values()) <= 1 + 1e-9
    for noise in map(np.concatenate, residuals.values()):
        assert noise.var() == pytest.approx(1, abs=6 * math.sqrt(2 / len(noise)))
        assert stats.kstest(noise[:20_000], "norm").pvalue > CHANCE
    if rank:
        # "model" is the number of steps that the site has taken.
        assert public - {"model"} == {"terms", "accepted", "done", "own-count", "own-plan", "own-categories"}


def test_a_sites_count_leaves_it_with_laplace_noise():
    """It fails by chance once in ten million."""
    sent = []

    class Echo(Sites):
        def share(self, topic, content):
            sent.extend([json.loads(content)["value"] - 500] if topic == "own-count" else [])
            return [content, content]

    budget, units = (
        Budget(unit="trajectory", epsilon=10, delta=1e-6, sites=2),
        Units(toy.walks(500), "trajectory"),
    )
    for _ in range(400):
        selection = select(units, budget, lambda *_: [], Checkpoints(None, Cluster(), sites=Echo(0, 2)))
    assert selection.count == 2 * (500 + sent[-1])
    assert np.abs(sent).mean() == pytest.approx(1 / selection.plan.mechanisms[0].epsilon, rel=0.3)


def test_public_data_keeps_its_values_whatever_this_site_holds():
    public = own_data(0).select(np.arange(40))
    public = replace(
        public, actions=public.actions / 2 * [1, 2], observations=public.observations * [2, 2, 1]
    )
    jobs = [
        prepare(own_data(r), "trajectory", 1, None, public, None, Options(), None, 1, True) for r in (0, 1)
    ]
    assert fingerprint(jobs[0].public) == fingerprint(jobs[1].public)
    assert "ward 0" in jobs[1].public.layout.observations[2].values


def test_sites_need_torchrun():
    with pytest.raises(privorl.InputError, match="torchrun"):
        privorl.synthesize(toy.walks(5), level="trajectory", eps=1, sites=True)


@pytest.mark.slow
def test_the_guide_takes_three_sites_to_one_verified_release(tmp_path):
    table, port, processes = pd.read_csv(ROOT / "data/clinic.csv"), free_port(), []
    script = blocks("guide-sites.md", "sh")[0].replace("--out run", "--out run --steps 5 --size 50")
    path = f"{shlex.quote(str(Path(sys.executable).parent))}:$PATH"
    for rank, rows in table.groupby(np.minimum(pd.factorize(table.patient)[0] % 4, 2)):
        (folder := tmp_path / str(int(rank))).mkdir()
        rows.to_csv(folder / "visits.csv", index=False)
        (folder / "clinic.toml").write_text(blocks("guide-sites.md", "toml")[0])
        env = os.environ | LOOPBACK | {"SITE": folder.name, "LEADER": "127.0.0.1", "PORT": port}
        env["PRIVORL_SITE_KEY"] = KEY
        command = ["bash", "-ec", f"PATH={path}\n{script}"]
        processes.append(
            subprocess.Popen(
                command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
        )
    try:
        outputs = [process.communicate(timeout=500)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0, 0], outputs
    assert all("Wrote 50 episodes" in output and "made by 3 sites" in output for output in outputs)
    assert len({output.splitlines()[-1] for output in outputs}) == 1
    assert [privorl.budget(tmp_path / n / "patients.sqlite").spent.epsilon for n in "012"] == [10] * 3
