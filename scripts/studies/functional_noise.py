"""Q-learning with functional noise (Wang and Hegde 2019), beside an agent that learns from a release.

The task is theirs: a point on [0, 1] moves left or right by a random amount, and earns most in the middle.
Their method learns online, protects only the rewards, and gives a value function and no data.
"""

import argparse
import math
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from scipy.optimize import brentq
from scipy.signal import lfilter

import privorl
from privorl.evaluation.agents.simulator import Simulator
from privorl.evaluation.agents.training import train_and_score
from studies.results import record, recorded

LENGTH, EPISODES, SEEDS, DELTA = 50, 1000, 3, 1e-6
# The paper's batch, learning rate and squared Lipschitz constant, which it assumes and does not enforce.
BATCH, RATE, LIPSCHITZ_SQUARED = 64, 3e-4, 16
# Chosen on seeds 100 and 101. With a discount of 0.9 these few updates learn nothing, even without noise.
DISCOUNT, EXPLORATION = 0.5, 0.3
# A path of the noise is drawn on this many points, and afresh after this many updates.
POINTS, RESET = 1 << 16, 10


class Middle(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,), np.float32), gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = self.np_random.random(1, np.float32)
        return self.state, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.state = (self.state + (2 * int(action) - 1) * self.np_random.uniform(0, 0.25)).clip(0, 1)
        return self.state, 0.5 - abs(float(self.state[0]) - 0.5), False, False, {}


def make() -> gym.Env:
    return gym.wrappers.TimeLimit(Middle(), LENGTH)


def noise_for(epsilon: float, updates: int) -> tuple[float, float]:
    """σ and the kernel's β by their theorem 5, with half of δ for a path that passes k."""

    def at(k: float) -> tuple[float, float]:
        v = 4 * RATE * (k + 1) / BATCH
        spread = math.sqrt(2 * updates * math.log(math.e + 2 * epsilon / DELTA))
        return spread * (v**2 + v) * LIPSCHITZ_SQUARED / epsilon, 1 / v

    room = math.sqrt(2 * math.log(2 * math.ceil(updates / RESET) / DELTA))
    return at(brentq(lambda k: 2 * k - 8.68 * at(k)[1] ** 0.5 * at(k)[0] - room, 1, 1e4))


def path(sigma: float, beta: float, rng: np.random.Generator) -> np.ndarray:
    """For each action, a Gaussian process with the kernel σ² exp(-β |x - y|)."""
    carry, fresh = math.exp(-beta / POINTS), rng.standard_normal((POINTS + 1, 2))
    fresh[1:] *= math.sqrt(1 - carry**2)
    return sigma * lfilter([1], [1, -carry], fresh, axis=0)


def functional_noise(epsilon: float, seed: int):
    torch.manual_seed(seed)
    rng, env, updates = np.random.default_rng(seed), make(), EPISODES * LENGTH // BATCH
    terms = noise_for(epsilon, updates) if math.isfinite(epsilon) else (0, 1)
    network = torch.nn.Sequential(torch.nn.Linear(1, 512), torch.nn.ReLU(), torch.nn.Linear(512, 2))
    torch.nn.init.zeros_(network[2].weight)
    torch.nn.init.zeros_(network[2].bias)
    optimiser, state = torch.optim.SGD(network.parameters(), RATE), env.reset(seed=seed)[0]

    def values(states: np.ndarray) -> torch.Tensor:
        noised = torch.from_numpy(noise[(states[:, 0] * POINTS).astype(int)]).float()
        return network(torch.from_numpy(8 * (states - 0.5)).float()) + noised

    def policy(states: np.ndarray, _: object = None) -> np.ndarray:
        return values(states).argmax(1, keepdim=True).numpy()

    for update in range(updates):
        if update % RESET == 0:
            noise = path(*terms, rng)
        steps = []
        for _ in range(BATCH):
            action = rng.integers(2) if rng.random() < EXPLORATION else policy(state[None]).item()
            after, reward, _, truncated, _ = env.step(action)
            steps.append((state, action, reward, after))
            state = env.reset()[0] if truncated else after
        states, actions, rewards, following = map(np.array, zip(*steps, strict=True))
        wanted = torch.from_numpy(rewards) + DISCOUNT * values(following).detach().max(1).values
        optimiser.zero_grad()
        ((values(states)[np.arange(BATCH), actions] - wanted).square().mean() / 2).backward()
        optimiser.step()
    return policy


def random_log(rng: np.random.Generator) -> privorl.Episodes:
    env, episodes = make(), []
    for number in range(EPISODES):
        start, actions = env.reset(seed=number)[0], rng.integers(2, size=LENGTH)
        states, rewards, *_ = zip(*map(env.step, actions), strict=True)
        episodes.append({"observations": [start, *states], "actions": actions, "rewards": list(rewards)})
    return privorl.load(episodes, env=env)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    real = random_log(np.random.default_rng(0))
    with Simulator(make, real.layout) as simulator, tempfile.TemporaryDirectory() as folder:
        privorl.budget(ledger := Path(folder, "ledger"), unit="trajectory")
        low, high = simulator.random_return(), simulator.play(lambda x, _: x < 0.5).sum(1).mean()

        def note(method: str, epsilon: float, seed: int, earned: float) -> None:
            found = {"score": round(100 * (earned - low) / (high - low), 1)}
            record("functional-noise", f"{method}, ε = {epsilon:g}", seed, found)

        for seed in range(SEEDS):
            for epsilon in (math.inf, 10, 1):
                returns = simulator.play(functional_noise(epsilon, seed)).sum(1)
                note("functional-noise", epsilon, seed, returns.mean())
            if recorded("functional-noise", "privorl, ε = 10", seed):
                continue
            options = {"level": "trajectory", "eps": 10, "seed": seed, "ledger": ledger}
            run = privorl.synthesize(real, out=Path(folder, str(seed)), **options)
            note("privorl", 10, seed, train_and_score(run.synthetic(), "cql", seed, env_spec=make))


if __name__ == "__main__":
    main()
