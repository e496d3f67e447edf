"""PATE-GAN (Jordon, Yoon and van der Schaar 2019). The generator learns from a student, who sees only fakes
and the teachers' noisy labels for them."""

from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from torch.nn.functional import softplus
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from baselines.pate import COUNT_SHARE, Accountant, Teachers, assign
from privorl.runtime.progress import progress, track

BATCH = 128
WIDTH = 64
# With no teachers to wait for, the generator can move faster.
PUBLIC_PACE = 4


@dataclass(frozen=True)
class Settings:
    teachers: int = 1000
    teacher_width: int = 32
    teacher_batch: int = 16
    teacher_rate: float = 3e-2
    # Longer is worse: at 5,000 and 6,000 rounds the generator drifted away from the data on maze-medium.
    rounds: int = 1800
    labels_a_round: int = 32
    # Labels are paid for once, so the student may go over those of the last rounds again.
    remembered_rounds: int = 8
    student_rate: float = 3e-3
    # A generator that outruns the teachers collapses onto a few modes.
    generator_rate: float = 1e-4
    public_steps: int = 0


FROM_SCRATCH = Settings()
PRETRAINED = Settings(public_steps=5000)


class Whitening:
    """By the public covariance, so that small networks can see errors in nearly dependent columns."""

    def __init__(self, public: np.ndarray) -> None:
        self._mean, scale = public.mean(0, dtype=np.float64), public.std(0, dtype=np.float64)
        variances, axes = np.linalg.eigh(np.corrcoef(public.T))
        self._forward = (axes / np.sqrt(variances.clip(1e-3))) @ axes.T / scale[:, None]

    def encode(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy((rows - self._mean) @ self._forward).float()

    def decode(self, rows: Tensor) -> np.ndarray:
        return rows.numpy() @ np.linalg.inv(self._forward) + self._mean


def _mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, outputs)
    )


class Generator(nn.Module):
    """Starts near the identity. The student learns nothing unless some early fakes pass for real."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.features = features
        self.network = _mlp(features, features)

    def forward(self, count: int) -> Tensor:
        noise = torch.randn(count, self.features)
        return noise + self.network(noise)


class Gan:
    """The generator and the student. Neither touches a sensitive record."""

    def __init__(self, features: int, settings: Settings) -> None:
        self.generator, self.student = Generator(features), _mlp(features, 1)
        self.average = AveragedModel(self.generator, multi_avg_fn=get_ema_multi_avg_fn(0.995))
        self._generator_steps = _adam(self.generator, settings.generator_rate)
        self._student_steps = _adam(self.student, settings.student_rate)

    @torch.no_grad()
    def fakes(self, count: int) -> Tensor:
        return self.generator(count)

    def learn(self, rows: Tensor, labels: Tensor, pace: float) -> None:
        """A step of the student on labelled rows, and one of the generator at `pace` times its rate."""
        self._generator_steps.param_groups[0]["lr"] = pace * self._generator_steps.defaults["lr"]
        self._student_steps.zero_grad()
        cross_entropy(self.student(rows)[:, 0], labels).backward()
        self._student_steps.step()
        self._generator_steps.zero_grad()
        softplus(-self.student(self.generator(BATCH))).mean().backward(inputs=[*self.generator.parameters()])
        self._generator_steps.step()
        self.average.update_parameters(self.generator)


def _adam(network: nn.Module, rate: float) -> torch.optim.Adam:
    return torch.optim.Adam(network.parameters(), rate, betas=(0.5, 0.99), fused=True)


def pretrain(gan: Gan, public: Tensor, steps: int) -> None:
    """An ordinary GAN, with the student as its discriminator."""
    labels = torch.cat([torch.ones(BATCH), torch.zeros(BATCH)])
    for step in track(range(steps), "PATE-GAN, public data"):
        rows = torch.cat([public[torch.randint(len(public), (BATCH,))], gan.fakes(BATCH)])
        gan.learn(rows, labels, PUBLIC_PACE * (1 - step / steps))


def train(gan: Gan, teachers: Teachers, accountant: Accountant, deviation: float, settings: Settings) -> None:
    """Runs until the next round's labels would pass the budget."""
    memory: deque[tuple[Tensor, Tensor]] = deque(maxlen=settings.remembered_rounds)
    with progress("PATE-GAN", settings.rounds) as advance:
        while accountant.affords(settings.labels_a_round, deviation):
            teachers.learn(gan.fakes(4 * BATCH), settings.teacher_batch)
            fakes = gan.fakes(settings.labels_a_round)
            memory.append((fakes, teachers.label(fakes, accountant, deviation)))
            rows, labels = (torch.cat(parts) for parts in zip(*memory, strict=True))
            used = accountant.spent / accountant.limit
            # Slow at first, while the teachers know nothing, and at the end, to settle.
            gan.learn(rows, labels, pace=min(1, 30 * used, 3 * (1 - used)))
            advance(1)


def synthesize(
    rows: np.ndarray, public: np.ndarray, epsilon: float, delta: float, seed: int, settings: Settings
) -> np.ndarray:
    accountant, whitening = Accountant(epsilon, delta), Whitening(public)
    count = accountant.release(torch.tensor(len(rows)), accountant.deviation(1, COUNT_SHARE))
    deviation = accountant.deviation(settings.rounds * settings.labels_a_round, 1 - COUNT_SHARE)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        gan = Gan(public.shape[1], settings)
        if settings.public_steps:
            pretrain(gan, whitening.encode(public), settings.public_steps)
        owners = torch.from_numpy(assign(rows, settings.teachers))
        teachers = Teachers(
            whitening.encode(rows), owners, settings.teachers, settings.teacher_width, settings.teacher_rate
        )
        train(gan, teachers, accountant, deviation, settings)
        size = max(1, round(count.item()))
        with torch.no_grad():
            parts = [gan.average(min(8192, size - start)) for start in range(0, size, 8192)]
    return whitening.decode(torch.cat(parts))
