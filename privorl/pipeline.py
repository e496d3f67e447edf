"""The method: pre-train with curiosity, fine-tune with DP-SGD, then correct what sampling will draw."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from privorl.config import Config
from privorl.data.episodes import Episodes, concatenate
from privorl.estimation.marginals import correct
from privorl.models.curiosity import Curiosity, joined, random_rows, single_fragments
from privorl.models.discriminator import BINS, Critic
from privorl.models.encoding import Encoding
from privorl.models.fragments import Corpus
from privorl.models.generator import Generator, Vocabulary
from privorl.models.optimiser import Optimiser
from privorl.models.random import Seeded
from privorl.models.rollout import Trained, unjudged
from privorl.privacy.curator import Curator
from privorl.privacy.statistics import Noisy
from privorl.run.checkpoints import Checkpoints, Tensors
from privorl.runtime.allocator import keep_freed_memory
from privorl.runtime.progress import say, track

PRETRAINING_ROWS = 512
# The training's signal from which on the full learning rate serves best.
CLEAR_SIGNAL = 5000
DYNAMICS_RATE = 0.3
# Pilot samples correct the model's shares, in smaller and smaller moves, and then train the critic.
PILOT_STEPS, PILOT_RATES = 40_000, (1.0, 1.0, 0.7, 0.4)


def train(
    curator: Curator, public: Episodes | None, config: Config, seed: int, saved: Checkpoints
) -> Trained:
    keep_freed_memory()
    encoding = saved.record("encoding", Encoding, curator.estimate_encoding)
    model = Generator(Vocabulary(encoding, config, saved.cluster.device))
    random = Seeded(seed, 0, device=saved.cluster.device)
    pretrained = public is not None and config.pretraining > 0
    if public is not None and pretrained:
        model.load_state_dict(
            saved.tensors("pretrained", lambda: pretrain(model, public, random, saved.alone))
        )
    finetune(model, curator, pretrained, random, saved)
    corrected = saved.tensors("corrected", lambda: _correct(model, curator, random, saved.alone))
    states = corrected.pop("pilot").to(saved.cluster.device)
    model.load_state_dict(corrected)
    if not config.critic or not encoding.layout.observations:
        return Trained(model)
    return Trained(model, _train_critic(Critic(model.vocabulary), states, curator, saved))


def pretrain(model: Generator, public: Episodes, random: Seeded, saved: Checkpoints) -> Tensors:
    config = model.vocabulary.config
    corpus = Corpus(public.recode(model.vocabulary.encoding.layout), model.vocabulary)
    optimiser = Optimiser(model, config.learning_rate, config.steps_for(config.pretraining))
    curiosity = Curiosity(model, optimiser.steps, random)
    size = max(32, PRETRAINING_ROWS // config.horizon)
    novel = min(round(config.curiosity * size), size - 1)
    for step in saved.steps("pretraining", "Pre-training on public data", optimiser, repeatable=True):
        batch = single_fragments(corpus, random_rows(corpus, size - novel, random))
        if novel:
            batch = joined(batch, curiosity.batch(step, novel))
        if not config.public_rewards:
            # Public data mostly comes from other tasks, whose rewards are slow to unlearn.
            batch.steps.known[..., list(model.vocabulary.step_parts[1])] = False
        model(batch, random).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimiser.step(step)
    optimiser.gradient.zero_()
    return model.state_dict()


def finetune(
    model: Generator, curator: Curator, pretrained: bool, random: Seeded, saved: Checkpoints
) -> None:
    config = model.vocabulary.config
    trainer = curator.model_trainer(model)
    # Under heavy noise Adam walks at random, so it takes smaller steps.
    clarity = min(1.0, trainer.signal / CLEAR_SIGNAL) ** 0.5
    trainer.optimiser.slow_down(model, clarity)
    if pretrained and model.dynamics:
        # Noise soon ruins precise dynamics, which are also what best carries over from public data.
        trainer.optimiser.slow_down(model.dynamics, DYNAMICS_RATE * clarity)
    curiosity = Curiosity(model, config.steps, random)
    novel = round(trainer.expected_batch * config.finetuning_curiosity / (1 - config.finetuning_curiosity))
    for step in saved.steps("model", "Training with DP-SGD", trainer.optimiser):
        trainer.step(step, partial(model, curiosity.batch(step, novel), random) if novel else None)


def _correct(model: Generator, curator: Curator, random: Seeded, saved: Checkpoints) -> Tensors:
    vocabulary = model.vocabulary
    targets = _measured("shares", lambda: curator.measure_shares(vocabulary), saved)
    steps = min(PILOT_STEPS, 100 * vocabulary.config.steps + 1000)
    count = max(32, round(steps / vocabulary.encoding.mean_length)) if vocabulary.linked else steps
    pilots = []
    for rate in track(PILOT_RATES, "Matching the noisy shares"):
        pilots.append(unjudged(model, count, random))
        correct(model, pilots[-1], targets, rate)
    return {**model.state_dict(), "pilot": torch.from_numpy(concatenate(pilots).observations)}


def _train_critic(critic: Critic, states: Tensor, curator: Curator, saved: Checkpoints) -> Critic | None:
    trainer = curator.critic_trainer(critic, states)
    for step in saved.steps("critic", "Training the critic", trainer.optimiser):
        trainer.step(step)
    critic.set_edges(states)
    real = _measured("critic-calibration", lambda: curator.measure_critic(critic), saved)
    synthetic = np.bincount(critic.bins(states).cpu().numpy(), minlength=BINS)
    if critic.calibrate(real.tables[0], real.deviation, synthetic):
        return critic
    say("Note: the critic tells nearly all samples from real data, so none are rejected by it.")
    return None


def _measured(name: str, measure: Callable[[], Noisy], saved: Checkpoints) -> Noisy:
    def flattened() -> Tensors:
        noisy = measure()
        return {"deviation": torch.tensor(noisy.deviation)} | {
            str(n): torch.from_numpy(table) for n, table in enumerate(noisy.tables)
        }

    found = saved.tensors(name, flattened)
    return Noisy([found[str(n)].numpy() for n in range(len(found) - 1)], float(found["deviation"]))
