"""Stays under the clinicians' policy in ICU-Sepsis, an MDP that Choudhary et al. estimated from MIMIC-III."""

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from privorl.data.episodes import Episodes
from privorl.data.layout import Column, Layout, numbers
from privorl.runtime.quiet import silenced

with silenced():
    from icu_sepsis.envs.sepsis import ICUSepsisEnv

MAX_STEPS = 500


class SepsisEnv(gym.Env):
    """Observes the 47 features of the patient's state in place of its index. Survival earns 1."""

    def __init__(self) -> None:
        self.mdp = ICUSepsisEnv()
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (47,), np.float32)
        self.action_space = gym.spaces.Discrete(25)
        self.state = 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state, info = self.mdp.reset(seed=seed)
        return info["state_vector"].astype(np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.state, reward, terminated, _, info = self.mdp.step(np.array(divmod(int(action), 5)))
        return info["state_vector"].astype(np.float32), float(reward), terminated, False, {}


def collect(episodes: int, seed: int) -> Episodes:
    env, rng = SepsisEnv(), np.random.default_rng(seed)
    env.reset(seed=seed)
    steps, lengths, terminated = [], [], []
    for _ in range(episodes):
        observation, _ = env.reset()
        length, over = 0, False
        while not over and length < MAX_STEPS:
            action = rng.choice(25, p=env.mdp.expert_policy[env.state])
            following, reward, over, *_ = env.step(action)
            # Death and discharge have no features.
            steps.append((observation, [action], reward, observation if over else following))
            observation, length = following, length + 1
        lengths.append(length)
        terminated.append(over)

    layout = Layout(
        observations=numbers("feature", 47),
        actions=(Column(name="treatment", kind="category", values=tuple(range(25))),),
        env_spec=EnvSpec("privorl/sepsis-v0", f"{__name__}:SepsisEnv", max_episode_steps=MAX_STEPS).to_json(),
    )
    before, actions, rewards, after = (np.array(column, np.float32) for column in zip(*steps, strict=True))
    ended = np.array(terminated)
    return Episodes(layout, before, actions, rewards, after, np.array(lengths), ended, has_final=~ended)
