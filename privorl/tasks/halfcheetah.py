"""HalfCheetah: everything that a SAC agent saw on its way to a medium level."""

import gymnasium as gym
import numpy as np
import torch

from privorl.data.episodes import Episodes
from privorl.data.layout import Layout, numbers
from privorl.runtime.progress import track
from privorl.runtime.quiet import import_d3rlpy, silenced

# D4RL's returns of a random and an expert policy. Its medium level is about a third of the way up.
REFERENCE_SCORES = (-280.178953, 12135.0)
MEDIUM_RETURN = 4000
LENGTH = 1000
RANDOM_EPISODES = 3


def collect(episodes: int, seed: int) -> Episodes:
    """Trains until three episodes in a row average a medium return, or for `episodes` at most."""
    d3rlpy = import_d3rlpy()
    with silenced():
        env = gym.make("HalfCheetah-v4")
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    encoder = d3rlpy.models.VectorEncoderFactory([128, 128])
    agent = d3rlpy.algos.SACConfig(
        actor_encoder_factory=encoder,
        critic_encoder_factory=encoder,
        actor_learning_rate=1e-3,
        critic_learning_rate=1e-3,
        temp_learning_rate=1e-3,
        initial_temperature=0.2,
        tau=0.01,
    ).create(device="cpu:0")
    agent.create_impl((17,), 6)

    before, after, actions = (np.zeros((episodes * LENGTH, n), np.float32) for n in (17, 17, 6))
    rewards = np.zeros((episodes * LENGTH, 1), np.float32)
    steps = 0
    for episode in track(range(episodes), "Training HalfCheetah"):
        observation, _ = env.reset(seed=seed * 10_000 + episode)
        for _ in range(LENGTH):
            before[steps] = observation
            exploring = episode < RANDOM_EPISODES
            actions[steps] = rng.uniform(-1, 1, 6) if exploring else agent.sample_action(before[[steps]])[0]
            observation, rewards[steps], *_ = env.step(actions[steps])
            after[steps] = observation
            steps += 1
            if not exploring:
                rows = rng.integers(steps, size=128)
                ones = np.ones((len(rows), 1), np.float32)
                agent.update(
                    d3rlpy.dataset.TransitionMiniBatch(
                        before[rows],
                        actions[rows],
                        rewards[rows],
                        after[rows],
                        actions[rows],
                        0 * ones,
                        ones,
                        [],
                    )
                )
        if rewards[max(0, steps - 3 * LENGTH) : steps].sum() >= 3 * MEDIUM_RETURN:
            break

    count = steps // LENGTH
    assert env.spec is not None
    layout = Layout(
        observations=numbers("observation", 17),
        actions=numbers("action", 6, -1, 1),
        env_spec=env.spec.to_json(),
    )
    return Episodes(
        layout,
        before[:steps],
        actions[:steps],
        rewards[:steps, 0],
        after[:steps],
        lengths=np.full(count, LENGTH),
        terminated=np.zeros(count, bool),
        has_final=np.ones(count, bool),
        reference_scores=REFERENCE_SCORES,
    )
