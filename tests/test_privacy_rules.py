"""A test for each privacy rule. The parts are tested more closely in their own files."""

import collections
import contextlib
import functools
import io
import json
import math
import random
import re
import shutil
import sys
import types
import uuid
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import toy
from release_parts import LAYOUT, chunk, edit_label, make_release
from scipy import stats

import privorl
from privorl.data.episodes import concatenate
from privorl.data.options import Options
from privorl.method import planning
from privorl.method.world import regression
from privorl.privacy import selection
from privorl.privacy.curator import Curator
from privorl.privacy.dpsgd import GRADIENT, DpSgd
from privorl.privacy.noise import SecureStream
from privorl.privacy.plan import Budget, Gaussian, total_epsilon
from privorl.privacy.sums import Cells, Histogram, Histograms
from privorl.privacy.units import Units, unit_of
from privorl.run.job import prepare
from privorl.runtime.checkpoints import Checkpoints
from privorl.runtime.cluster import Cluster
from privorl.runtime.files import sha256

CHANCE = 1e-7
NOISY_COUNT, BATCH = 411, 50
SCHEMA = {
    "person": "patient",
    "episode": "stay",
    "time": "hour",
    "reward": "reward",
    "terminated": "died",
    "observations": {
        "pulse": {"min": -5, "max": 5},
        "lactate": {"missing": True},
        "oxygen": {},
        "ward": {"type": "category"},
    },
    "actions": {"dose": {"values": [0, 1]}},
    "analyses": {"effect": {"outcome": "reward", "terms": ["dose", "previous(pulse)"]}},
}


def write_table(path, second):
    """The second table differs in its size, values, order, gaps, rare categories and notes."""
    data = toy.walks(900, 1, 11) if second else toy.walks(700)
    stay = np.repeat(np.arange(len(data)), data.lengths)
    frame = pd.DataFrame(
        {
            "patient": stay // 2,
            "stay": stay,
            "hour": (np.arange(data.steps) - data.offsets[stay]) * (0.5 if second else 1),
            "pulse": data.observations[:, 0].clip(-4, 4),
            "lactate": data.observations[:, 1] * (1000 if second else 1),
            "oxygen": data.next_observations[:, 0],
            "ward": np.where((stay % 4 < 2) == second, "east", "west"),
            "dose": data.actions[:, 1].astype(int),
            "reward": data.rewards + second,
            "died": data.at_ends(data.terminated & second).astype(int),
        }
    )
    if second:
        frame.loc[frame.patient == 0, ["ward", "pulse", "lactate"]] = "alone", 77, np.nan
    frame.to_csv(path, index=False)


def write_arrays(path, second):
    data = toy.filled(toy.walks(150, 1), 1e6) if second else toy.walks(80)
    data.actions[0, 1] = -4 if second else 0
    toy.write_npz(path, data)


@pytest.fixture(scope="module", params=["table", "arrays"])
def twins(request, tmp_path_factory):
    """Two runs on different data, in which every mechanism answers the second as it answered the first.

    Whatever differs between them has come from the data by some other way.
    """
    folder, table = tmp_path_factory.mktemp("twins"), request.param == "table"
    options = {"level": "trajectory", "schema": SCHEMA} if table else {"level": "transition"}
    public = folder / ("public.csv" if table else "public.npz")
    if table:
        write_table(public, False)
        frame = pd.read_csv(public).head(300)
        others = {"patient": frame.patient + 1000, "pulse": -frame.pulse}
        frame.assign(**others, ward=frame.ward.replace("east", "alone")).to_csv(public, index=False)
    else:
        toy.write_npz(public, toy.walks(30, 2))
    answers, runs, running, precisions = [], [], [], collections.Counter()
    add_noise, total, sample = SecureStream.add_noise, Curator.sum, DpSgd.sample

    frequent, kinds = selection._frequent, set()

    def noise_or_replay(stream, values, deviation):
        if runs:
            values.copy_(answers[len(noises)])
        else:
            add_noise(stream, values, deviation)
            answers.append(values.clone())
        noises.append((running[-1], deviation))

    def named_sum(curator, name, query, *rest, **named):
        running.append(curator.plan.gaussian(name))
        kinds.add((name, type(query)))
        before = len(noises)
        noisy = total(curator, name, query, *rest, **named)
        precisions[name, len(runs)] += sum({(query.sensitivity / d) ** 2 for _, d in noises[before:]})
        return noisy

    def same_categories(votes, deviation, risk):
        # The noised votes have a length that follows the data, so they are not replayed. Both sets of
        # votes give the same choice, but for a chance of δ / 10.
        with pytest.MonkeyPatch.context() as unpatched:
            unpatched.setattr(SecureStream, "add_noise", add_noise)
            precisions["categories", len(runs)] += deviation**-2
            return frequent(votes, deviation, risk)

    def named_sample(trainer):
        running.append(trainer.mechanism)
        return sample(trainer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uuid, "uuid4", lambda: uuid.UUID(int=7))
        patch.setattr(selection, "_noisy_count", lambda *_: NOISY_COUNT)
        patch.setattr(SecureStream, "add_noise", noise_or_replay)
        patch.setattr(selection, "_frequent", same_categories)
        patch.setattr(Curator, "sum", named_sum)
        # So few units would not pay for the tables of the world model's regressions.
        patch.setattr(regression, "TABLE_SIGNAL", 0)
        patch.setattr(DpSgd, "sample", named_sample)
        calibrate = functools.cache(planning.calibrate)
        patch.setattr(planning, "calibrate", lambda b, fixed, asked: calibrate(b, (*fixed,), (*asked,)))
        for n in (0, 1):
            patch.setenv("PRIVORL_HOME", str(folder / f"home{n}"))
            source, noises, log = folder / f"source{n}{public.suffix}", [], io.StringIO()
            (write_table if table else write_arrays)(source, bool(n))
            with contextlib.redirect_stderr(log):
                run = privorl.synthesize(
                    source,
                    **options,
                    eps=10,
                    public=public,
                    config=toy.TINY | {"batch": BATCH, "warm_start": 1, "finetuning_curiosity": 0.3},
                    steps=6,
                    seed=3,
                    device="cpu",
                    out=folder / f"run{n}",
                )
            runs.append(
                types.SimpleNamespace(
                    run=run,
                    source=source,
                    noises=noises,
                    log=log.getvalue(),
                    precisions=precisions,
                    kinds=kinds,
                )
            )
    return runs


def contents(folder):
    def read(path):
        if path.suffix != ".safetensors":
            return sha256(path)
        # The header's keys come in any order.
        content = path.read_bytes()
        end = 8 + int.from_bytes(content[:8], "little")
        return json.loads(content[8:end]), content[end:]

    return {str(path.relative_to(folder)): read(path) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("level", "unit"), toy.KINDS)
def test_rule_1_neighbours_differ_by_one_transition_episode_or_person(level, unit):
    extra = toy.filled(toy.walks(4 if unit == "person" else 1, 1, 1 if unit == "transition" else 9), 777)
    base, larger = toy.neighbours(unit, extra)
    assert unit_of(larger, level) == unit
    units = Units(larger, unit)
    assert len(units) == len(Units(base, unit)) + 1
    # Every row of the extra unit can be drawn, and only ever for that unit.
    for draw, rows in ((units.draw_rows, extra.steps), (units.draw_starts, len(extra))):
        drawn = draw(np.arange(len(units)), 100, SecureStream())
        marked = larger.rewards[drawn] == 777
        assert marked.any(1).sum() == marked.all(1).sum() == 1
        assert len(np.unique(drawn[marked])) == rows


STAYS = pd.DataFrame({"stay": np.arange(600) // 60, "hour": np.arange(600), "ward": "east", "dose": 1})
STATIC = {"observations": {"ward": {"type": "category", "static": True, "missing": True}}}


@pytest.mark.parametrize(
    ("keys", "unit"),
    [
        ({}, "transition"),
        ({"time": "hour"}, "trajectory"),
        (STATIC, "trajectory"),
        ({"max_exceptions": 4}, "trajectory"),
        (STATIC | {"time": "hour", "max_steps": 1}, "transition"),
    ],
)
def test_rule_1_a_row_that_reaches_a_whole_episode_makes_that_the_unit(keys, unit):
    schema = {"episode": "stay", "actions": {"dose": {}}} | keys
    job = prepare(STAYS, "transition", 1, None, None, schema, Options(), None, None)
    assert job.budget.unit == unit


@pytest.mark.slow
def test_rule_1_one_row_of_a_static_column_releases_no_category(tmp_path):
    # As 500 transitions, its copies would pass the threshold.
    table = pd.DataFrame({"stay": np.maximum(np.arange(900) - 499, 0), "ward": "east", "dose": 1})
    table.loc[:499, "ward"] = ["secret", *[None] * 499]
    schema = {"person": False, "episode": "stay", "actions": {"dose": {}}} | STATIC
    options = {"config": toy.TINY, "steps": 2, "size": 20, "out": tmp_path / "run"}
    run = privorl.synthesize(table, schema=schema, level="transition", eps=10, **options)
    assert run.synthetic().layout.observations[0].values == ("east",)
    assert (run.label.unit, run.label.level) == ("trajectory", "transition") and privorl.verify(run).ok
    assert run.label.reading["episodes"] == "the rows that share their ids"


@pytest.mark.slow
def test_rule_2_only_public_things_and_accounted_mechanisms_shape_a_release(twins):
    first, second = (twin.run for twin in twins)
    assert {"ranges", "laws", "world-model", "model", "shares", "tables"} <= {
        m.name for m in first.label.mechanisms
    }
    assert {("tables", Cells), ("world-model", Cells)} <= twins[0].kinds
    files = [contents(run.release) for run in (first, second)]
    assert ("analyses.json" in files[0]) == ("synthetic.csv" in files[0])
    # The label and the card name the run, and the day may have turned.
    assert {name for name in files[0] | files[1] if files[0].get(name) != files[1].get(name)} <= {
        "privacy.json",
        "README.md",
    }
    labels = [run.label.model_dump(exclude={"run_id", "created", "files"}) for run in (first, second)]
    assert labels[0] == labels[1]
    cards = [
        (run.release / "README.md").read_text().replace(run.label.run_id, "").replace(run.label.created, "")
        for run in (first, second)
    ]
    assert cards[0] == cards[1]


@pytest.mark.slow
def test_rule_3_the_noisy_count_sets_one_plan_and_that_plan_is_what_runs(twins):
    label = twins[0].run.label
    assert label.mechanisms[0].name == "count"
    assert label.plan.gaussian("model").sample_rate == BATCH / NOISY_COUNT
    assert label.episodes == round(NOISY_COUNT * (label.episodes_per_unit or 1))
    assert label.epsilon == total_epsilon(label.mechanisms, label.delta) <= 10

    ran = collections.defaultdict(list, {label.plan.gaussian("categories"): []})
    for mechanism, deviation in twins[0].noises:
        ran[mechanism].append(deviation)
    assert set(ran) == {m for m in label.mechanisms if isinstance(m, Gaussian)}
    for mechanism, deviations in ran.items():
        if mechanism.name == "model":
            assert deviations == [mechanism.noise_multiplier] * mechanism.steps
        else:
            taken = twins[0].precisions[mechanism.name, 0] * mechanism.noise_multiplier**2
            # A search may end early.
            least = {"rules": 0.3, "laws": 0.3}.get(mechanism.name, 1)
            assert least <= round(taken, 6) <= 1


def test_rule_4_batches_are_poisson_samples_at_the_planned_rate():
    # Neither the true count nor the noisy one makes the expected batch a whole number.
    trainer = toy.trainer(toy.walks(50), "trajectory", "trajectory", rate=0.29, count=80)
    batches = [trainer.sample() for _ in range(3000)]
    sizes = np.array([len(batch) for batch in batches])
    assert stats.binomtest(int(sizes.sum()), 50 * 3000, 0.29).pvalue > CHANCE
    assert sizes.var() == pytest.approx(50 * 0.29 * 0.71, rel=0.16)
    assert np.bincount(np.concatenate(batches)) / 3000 == pytest.approx([0.29] * 50, abs=0.055)


def test_rule_4_an_empty_batch_adds_noise_and_counts():
    trainer = toy.trainer(toy.walks(3), "trajectory", "trajectory", noise=1.7, rate=1e-12)
    before = trainer.optimiser.weights.clone()
    total = torch.stack([trainer.step(number) for number in range(20)])
    assert stats.kstest(total.flatten().numpy() / 1.7, "norm").pvalue > CHANCE
    assert total[:, -1].std() > 0.2  # the vote on the clip norm is noised too
    assert trainer.optimiser.state["updates"] == 20 and not torch.equal(before, trainer.optimiser.weights)
    with pytest.raises(ValueError, match="plan allows"):
        trainer.step(trainer.mechanism.steps)


def test_rule_4_the_sum_is_divided_by_the_expected_batch(monkeypatch):
    trainer, applied = (
        toy.trainer(toy.walks(50), "trajectory", "trajectory", noise=1, rate=0.29, count=80),
        [],
    )
    monkeypatch.setattr(
        trainer.optimiser, "step", lambda *_: applied.append(trainer.optimiser.gradient.clone())
    )
    total = trainer.step(0)
    torch.testing.assert_close(applied[0], total[:-1] / GRADIENT / (0.29 * 80))


@pytest.mark.parametrize(("level", "unit"), toy.KINDS)
def test_rule_5_one_unit_moves_the_clipped_sum_by_at_most_the_clip_norm(level, unit):
    extra = toy.walks(5 if unit == "person" else 1, 1, 1 if unit == "transition" else 500)
    for value in 2.0, math.nan, math.inf, 1e30:
        sums = []
        for data in toy.neighbours(unit, toy.filled(extra, value), place=2):
            trainer = toy.trainer(data, level, unit)
            trainer.clip.fill_(1e-3)
            sums.append(toy.fixed_sum(trainer))
        assert 0.99 < (sums[1] - sums[0]).norm() <= 1


def test_rule_6_no_seed_reaches_the_noise_the_batches_or_a_units_draws():
    def draws():
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        data = toy.walks(200, lengths=50)
        trainer = toy.trainer(data, "trajectory", "trajectory", noise=1, rate=0.5, count=200)
        states_before = torch.get_rng_state(), np.random.get_state()[1:3], random.getstate()
        trainer.step(0)
        assert torch.equal(states_before[0], torch.get_rng_state())
        np.testing.assert_equal(states_before[1], np.random.get_state()[1:3])
        assert states_before[2] == random.getstate()

        trainer.optimiser.weights.copy_(torch.linspace(-0.1, 0.1, len(trainer.optimiser.weights)))
        trainer.clip.fill_(1)
        batch, gradients = trainer.sample(), trainer.clipped_sum(np.arange(200))
        trainer.sample = lambda: np.arange(0)
        return batch, gradients.numpy(), trainer.noised_sum().numpy()

    assert not any(map(np.array_equal, draws(), draws()))


@pytest.mark.slow
def test_rule_7_nothing_raw_reaches_a_checkpoint_or_the_log(twins):
    first, second = twins
    kept = [contents(twin.run.owner) for twin in twins]
    assert "checkpoints/model.safetensors" in kept[0]
    differing = {name for name in kept[0] | kept[1] if kept[0].get(name) != kept[1].get(name)}
    assert differing == {"source.json"}
    assert "NOT PRIVATE" in (first.run.owner / "source.json").read_text()

    def untimed(log):
        lines = filter(None, map(str.strip, log.splitlines()))
        return [re.sub(r"\d+ s$", "", line) for line in lines if not line.endswith(" s left")]

    assert "DP-SGD" in first.log and untimed(first.log) == untimed(second.log)


def test_rule_8_public_data_that_overlaps_is_refused_before_anything_is_spent(tmp_path):
    data = toy.walks(300)
    tainted = concatenate([toy.walks(100, 2), data.select(np.array([41]))])
    with pytest.raises(privorl.InputError, match="overlaps"):
        privorl.synthesize(
            data,
            level="trajectory",
            eps=1,
            public=[toy.walks(100, 1), tainted],
            steps=1,
            out=tmp_path / "run",
        )
    assert not (tmp_path / "run").exists() and not privorl.budget(None).charges


@pytest.mark.slow
def test_rule_9_sampling_works_after_the_sensitive_file_is_deleted(twins, tmp_path):
    twins[0].source.unlink()
    alone = shutil.copytree(twins[0].run.release, tmp_path / "copy")
    for n, run in enumerate((twins[0].run, alone)):
        more = privorl.sample(run, size=7, out=tmp_path / f"more{n}", device="cpu")
        assert len(more.synthetic()) == 7 and more.label.plan == twins[0].run.label.plan
    assert privorl.verify(more).ok and not privorl.budget(None).charges


# Rule 10 is tested over generated files of each format, in test_*_neighbours.py.


def test_rule_11_the_plan_follows_the_noisy_count_and_no_later_result(monkeypatch):
    monkeypatch.setattr(selection, "_noisy_count", lambda *_: NOISY_COUNT)
    data, curators = toy.walks(400), []
    actions = (data.layout.actions[0], data.layout.actions[1].model_copy(update={"declared": False}))
    data = replace(data, layout=data.layout.model_copy(update={"actions": actions}))

    def divide(count, layout, budget):
        classes = sum(len(column.values) for column in layout.columns)
        shares = {"a": count / 1000, "b": classes / 100}
        return planning.calibrated(
            layout, budget, [planning.Allocation(name=n, share=s) for n, s in shares.items()]
        )

    for chosen in [0], [0, 1]:
        monkeypatch.setattr(selection, "_frequent", lambda *_, chosen=chosen: chosen)
        budget = Budget(unit="trajectory", epsilon=1, delta=1e-6)
        curators.append(Curator(data, budget, Checkpoints(None, Cluster())))
        curators[-1].select(divide)
    assert curators[0].layout != curators[1].layout and curators[0].plan == curators[1].plan
    # So the count may not be composed with the rest by its privacy loss distribution.
    count, *rest = curators[0].plan.mechanisms
    assert count.name == "count"
    assert curators[0].plan.epsilon == pytest.approx(count.epsilon + total_epsilon(rest, 1e-6))


def test_rule_11_shares_chosen_from_earlier_answers_stay_within_the_planned_mechanism():
    holder, share, precision = toy.curator(toy.walks(10), "trajectory", noise=2), 0.05, 0.0
    query = Histograms(1, lambda chunk, _: [Histogram(9, np.zeros(chunk.steps, np.int64))])
    with pytest.raises(ValueError, match="is left"):
        for n in range(30):
            noisy = holder.sum("ranges", query, share, key=f"part-{n}")
            precision += noisy.deviation**-2
            share = 0.05 + 0.01 * noisy.sums[0].argmin()
    assert 0.85 < precision * 2**2 <= 1 + 1e-9


def test_rule_12_only_a_release_that_verifies_is_built_on(tmp_path):
    release = make_release(tmp_path / "run")
    more = privorl.sample(release, size=3, out=tmp_path / "honest")
    assert more.label.reading == privorl.verify(release).label.reading != {}
    edit_label(release, lambda label: label.update(unit="person"))
    for build in (
        lambda: privorl.sample(release, size=3, out=tmp_path / "new"),
        lambda: privorl.evaluate(tmp_path / "run", real=chunk()),
        lambda: privorl.publish(release, tmp_path / "new", yes=True),
    ):
        with pytest.raises(privorl.PrivorlError, match="does not verify"):
            build()
        assert not (tmp_path / "new").exists() and not (tmp_path / "run/owner").exists()


@pytest.mark.slow
def test_rule_12_code_that_a_release_names_is_never_run(tmp_path, monkeypatch):
    from gymnasium.envs.registration import EnvSpec

    (tmp_path / "named_by_release.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    spec = EnvSpec("E-v0", "named_by_release:Env").to_json()
    release = make_release(tmp_path / "run", layout=LAYOUT.model_copy(update={"env_spec": spec}))
    assert privorl.sample(release, size=3, out=tmp_path / "more").synthetic().layout.env_spec
    privorl.publish(release, "minari:clinic/walks-v0", yes=True)
    real = concatenate([chunk(seed=seed) for seed in range(9)])
    privorl.evaluate(tmp_path / "run", real=real, agent="bc", seeds=1, updates=1)
    assert "named_by_release" not in sys.modules
