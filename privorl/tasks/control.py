"""Small logs of noisy controllers in Gymnasium: sparse rewards, noisy dynamics, contacts, goals and grids."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import AcrobotEnv
from gymnasium.envs.registration import EnvSpec

from privorl.data.episodes import Episodes
from privorl.data.layout import Column, Layout, numbers
from privorl.runtime.progress import track
from privorl.runtime.quiet import silenced

Controller = Callable[[np.ndarray], np.ndarray | int]
REFERENCE_EPISODES = 50
GENERATIONS, POPULATION, ELITE = 30, 24, 6


class NoisyAcrobot(AcrobotEnv):
    """Each torque is off by up to as much again."""

    torque_noise_max = 1.0


def _pump_the_car(_: gym.Env, __: np.random.Generator) -> Controller:
    return lambda state: np.where(state[1:] > 0, 0.7, -0.7)


def _pump_the_acrobot(_: gym.Env, __: np.random.Generator) -> Controller:
    return lambda state: 2 * int(state[5] > 0)


def _reach_for_the_target(_: gym.Env, __: np.random.Generator) -> Controller:
    """Pulls the fingertip toward the target through the transposed Jacobian, and damps the joints."""

    def torques(state: np.ndarray) -> np.ndarray:
        angles = np.cumsum(np.arctan2(state[2:4], state[:2]))
        links = np.column_stack([-np.sin(angles), np.cos(angles)])
        return -0.8 * np.array([links.sum(0), links[1]]) @ state[8:10] - 0.01 * state[6:8]

    return torques


def _plan_the_route(env: Any, rng: np.random.Generator) -> Controller:
    """By value iteration. A move in this grid has only one outcome."""
    moves = np.array([[outcomes[0] for outcomes in own.values()] for own in env.unwrapped.P.values()])
    after, rewards, goes_on = moves[..., 1].astype(int), moves[..., 2], 1 - moves[..., 3]
    values = np.zeros_like(rewards)
    for _ in values:
        values = rewards + goes_on * values.max(1)[after]
    return lambda state: int(values[state].argmax())


def _search_for_a_gait(sizes: list[float], env: gym.Env, rng: np.random.Generator) -> Controller:
    """A linear policy, by the cross-entropy method. `sizes` are the usual ones of the state's numbers."""
    upright, shape = 1.25 * np.eye(len(sizes))[0], (*(env.action_space.shape or ()), len(sizes))

    def linear(gains: np.ndarray) -> Controller:
        return lambda state: np.tanh(gains @ ((state - upright) / sizes))

    mean, spread = np.zeros(shape), np.full(shape, 0.4)
    for _ in range(GENERATIONS):
        tried = rng.normal(mean, spread, (POPULATION, *shape))
        returns = [_play(env, linear(gains), 0.2, rng)[2].sum() for gains in tried]
        elite = tried[np.argsort(returns)[-ELITE:]]
        mean, spread = elite.mean(0), elite.std(0) + 0.05
    return linear(mean)


_HOPPER_SIZES = [0.2, 0.1, 0.2, 0.2, 0.5, 1, 1, 1, 2, 2, 4]
_WALKER_SIZES = [0.2, 0.5, *[0.5] * 6, 1, 1, 4, *[8] * 6]


@dataclass(frozen=True)
class Log:
    env: str | EnvSpec
    limit: int
    controller: Callable[[gym.Env, np.random.Generator], Controller]
    # An episode draws its noise from this range: the chance of a random choice, or the deviation of a number.
    noise: tuple[float, float]


LOGS = {
    "mountain-car": Log("MountainCarContinuous-v0", 300, _pump_the_car, (0.3, 1.2)),
    "acrobot": Log(
        EnvSpec("privorl/acrobot-v0", f"{__name__}:NoisyAcrobot"), 250, _pump_the_acrobot, (0.1, 0.6)
    ),
    "hopper": Log("Hopper-v4", 250, partial(_search_for_a_gait, _HOPPER_SIZES), (0.1, 0.4)),
    "walker": Log("Walker2d-v4", 150, partial(_search_for_a_gait, _WALKER_SIZES), (0.1, 0.4)),
    "reacher": Log("Reacher-v4", 50, _reach_for_the_target, (0.03, 0.15)),
    "taxi": Log(
        EnvSpec("privorl/taxi-v0", "gymnasium.envs.toy_text:TaxiEnv"), 50, _plan_the_route, (0.1, 0.5)
    ),
}


def _play(
    env: gym.Env, controller: Controller, noise: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
    states, actions, rewards = [env.reset(seed=int(rng.integers(2**31)))[0]], [], []
    terminated = truncated = False
    while not (terminated or truncated):
        action = controller(states[-1])
        if isinstance(env.action_space, gym.spaces.Discrete):
            action = int(rng.integers(env.action_space.n)) if rng.random() < noise else action
        else:
            action = np.clip(rng.normal(action, noise), -1, 1).astype(np.float32)
        state, reward, terminated, truncated, _ = env.step(action)
        states.append(state)
        actions.append(np.atleast_1d(action))
        rewards.append(reward)
    return (
        np.array(states, np.float32).reshape(len(states), -1),
        np.array(actions, np.float32),
        np.array(rewards, np.float32),
        terminated,
    )


def _columns(name: str, space: gym.Space, *bounds: float) -> tuple[Column, ...]:
    if isinstance(space, gym.spaces.Discrete):
        return (Column(name=name, kind="category", values=tuple(range(space.n))),)
    return numbers(name, gym.spaces.flatdim(space), *bounds)


def collect(name: str, episodes: int, seed: int) -> Episodes:
    """No number has declared bounds but the actions, as in most logs."""
    log, rng = LOGS[name], np.random.default_rng(seed)
    with silenced():
        env = gym.make(log.env, max_episode_steps=log.limit, disable_env_checker=True)
    controller = log.controller(env, rng)
    played = [
        _play(env, controller, rng.uniform(*log.noise), rng)
        for _ in track(range(episodes), f"Collecting {name}")
    ]
    states, actions, rewards, terminated = zip(*played, strict=True)
    env.action_space.seed(seed)
    low, high = (
        float(np.mean([_play(env, policy, 0, rng)[2].sum() for _ in range(REFERENCE_EPISODES)]))
        for policy in (lambda _: env.action_space.sample(), controller)
    )

    assert env.spec is not None
    return Episodes(
        Layout(
            observations=_columns("observation", env.observation_space),
            actions=_columns("action", env.action_space, -1, 1),
            env_spec=env.spec.to_json(),
        ),
        np.concatenate([path[:-1] for path in states]),
        np.concatenate(actions),
        np.concatenate(rewards),
        np.concatenate([path[1:] for path in states]),
        lengths=np.array([len(part) for part in rewards]),
        terminated=np.array(terminated, bool),
        has_final=np.ones(episodes, bool),
        reference_scores=(low, high),
    )
