"""What a task's simulator says follows a state and an action."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from privorl.runtime.quiet import silenced
from privorl.tasks.maze import MazeEnv


def _place_pendulum(env: Any, observation: np.ndarray) -> None:
    cosine, sine, speed = observation
    env.state = np.array([np.arctan2(sine, cosine), speed])


def _place_cartpole(env: Any, observation: np.ndarray) -> None:
    env.state = observation
    env.steps_beyond_terminated = None


def _place_car(env: Any, observation: np.ndarray) -> None:
    env.state = observation


def _place_acrobot(env: Any, observation: np.ndarray) -> None:
    angles = np.arctan2(observation[[1, 3]], observation[[0, 2]])
    env.state = np.concatenate([angles, observation[4:]])


def _place_body(env: Any, observation: np.ndarray) -> None:
    """The observation leaves out the place along the track, on which nothing depends."""
    positions, velocities = np.split(np.append(0, observation), [env.model.nq])
    env.set_state(positions, velocities)


# Each task's environment, and how to put it in the state behind an observation. Acrobot's has no noise.
SIMULATORS = {
    "pendulum": ("Pendulum-v1", _place_pendulum),
    "cartpole": ("CartPole-v1", _place_cartpole),
    "mountain-car": ("MountainCarContinuous-v0", _place_car),
    "acrobot": ("Acrobot-v1", _place_acrobot),
    "hopper": ("Hopper-v4", _place_body),
    "walker": ("Walker2d-v4", _place_body),
}


def maze_of(task: str) -> MazeEnv | None:
    return MazeEnv(task.removeprefix("maze-")) if task.startswith("maze-") else None


class Truth(NamedTuple):
    next_states: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray


def simulate(task: str, states: np.ndarray, actions: np.ndarray) -> Truth | None:
    """None for a task that cannot be put in a given state."""
    if maze := maze_of(task):
        return Truth(*maze.advance(states, actions), np.zeros(len(states), bool))
    if task not in SIMULATORS:
        return None

    name, place = SIMULATORS[task]
    with silenced():
        env = gym.make(name).unwrapped
    env.reset(seed=0)
    discrete = isinstance(env.action_space, gym.spaces.Discrete)
    outcomes = []
    for state, action in zip(states.astype(np.float64), actions, strict=True):
        place(env, state)
        outcomes.append(env.step(int(action[0]) if discrete else action)[:3])
    return Truth(*map(np.array, zip(*outcomes, strict=True)))
