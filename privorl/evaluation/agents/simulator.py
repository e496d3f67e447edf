"""A Gymnasium environment seen through a layout's columns, and rollouts in it."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from privorl.data.episodes import UNLISTED
from privorl.data.layout import Column, Layout
from privorl.errors import InputError
from privorl.formats.spaces import Leaf, declared_columns, flatten, leaves, unflatten
from privorl.runtime.environments import make_env, space_json, spec_of

EPISODES = 50
COPIES = 10
# Episode i starts from seed FIRST_SEED + i whatever the policy, so that all policies meet the same luck.
FIRST_SEED = 1_000_000
# Ends episodes where neither the environment nor the layout has a limit.
MAX_STEPS = 1000

# Takes the observations of parallel episodes and their last rewards (None at the start); gives actions.
Policy = Callable[[np.ndarray, np.ndarray | None], np.ndarray]


def _leaves(space: spaces.Space, role: str) -> list[Leaf]:
    return leaves(space_json(space), "The environment", role)


def _ranges(found: list[Leaf], role: str) -> list[tuple[float, float, bool]]:
    """The lowest and highest value of each column, and whether it is discrete."""
    return [
        (float(c.values[0]), float(c.values[-1]), True)
        if c.kind == "category"
        else (-np.inf if c.low is None else c.low, np.inf if c.high is None else c.high, False)
        for c in declared_columns(found, "The environment", role)
    ]


def _labels(column: Column, low: float, high: float, discrete: bool) -> np.ndarray:
    """What the environment calls each value of a category."""
    if all(not isinstance(value, str) and low <= value <= high for value in column.values):
        return np.array(column.values, np.float64)
    if discrete and len(column.values) == high - low + 1:
        return np.arange(low, high + 1)
    raise InputError(
        f'The values of column "{column.name}" do not fit the environment, which takes {low:g} to {high:g}. '
        "List them all in the schema, in the environment's order, or pass another --env."
    )


def _recorded(space: spaces.Space, declared: str | None) -> spaces.Space:
    """A data set may hold only some of a Dict's keys."""
    stored = json.loads(declared or "{}")
    keys = set(stored["subspaces"]) if stored.get("type") == "Dict" else None
    if isinstance(space, spaces.Dict) and keys is not None and keys <= set(space):
        return spaces.Dict({key: space[key] for key in stored["subspaces"]})
    return space


class Simulator(contextlib.AbstractContextManager):
    """Copies of one environment that take and give rows in a layout's columns."""

    def __init__(self, source: Any, layout: Layout) -> None:
        """`source` is whatever `make_env` takes. The caller's own object plays alone, and stays open."""
        self.source, self.layout = source, layout
        self.envs = [env := make_env(source)]
        self.name = env.spec.id if env.spec else type(env.unwrapped).__name__
        self.horizon = (env.spec and env.spec.max_episode_steps) or layout.max_steps or MAX_STEPS
        self.observed = _leaves(_recorded(env.observation_space, layout.observation_space), "observation")
        self.acted = _leaves(env.action_space, "action")
        self.action_ranges = _ranges(self.acted, "action")
        observed = _ranges(self.observed, "observation")
        self.observation_labels = self._categories("observation", observed, layout.observations)
        self.action_labels = self._categories("action", self.action_ranges, layout.actions)

    def __exit__(self, *exception: object) -> None:
        for env in self.envs:
            if env is not self.source:
                env.close()

    def _categories(
        self, role: str, ranges: list[tuple[float, float, bool]], columns: tuple[Column, ...]
    ) -> dict[int, np.ndarray]:
        if len(ranges) != len(columns):
            raise InputError(
                f'The environment "{self.name}" has {len(ranges)} {role} values and the data has '
                f"{len(columns)}. Pass --env with the environment that the data came from, or --env none."
            )
        return {i: _labels(c, *ranges[i]) for i, c in enumerate(columns) if c.kind == "category"}

    def portable_spec(self) -> str | None:
        """None for an object or a factory, which may do more than its spec says."""
        return spec_of(self.envs[0]) if isinstance(self.source, str) else None

    def is_like(self, spec: str) -> bool:
        """Whether it has this spec's id and, for the caller's own object or factory, its arguments."""
        own, other = self.envs[0].spec, json.loads(spec)
        if own is None or own.id != other.get("id"):
            return False
        if isinstance(self.source, str):
            return True
        return json.loads(spec_of(self.envs[0]) or "{}").get("kwargs") == other.get("kwargs")

    def bounded_actions(self, layout: Layout | None = None) -> tuple[Column, ...]:
        """The action columns, with the environment's bounds where they declare none."""
        return tuple(
            column.model_copy(
                update={
                    "low": low if column.low is None and np.isfinite(low) else column.low,
                    "high": high if column.high is None and np.isfinite(high) else column.high,
                    "kind": "category" if discrete else column.kind,
                }
            )
            for column, (low, high, discrete) in zip(
                (layout or self.layout).actions, self.action_ranges, strict=True
            )
        )

    def play(self, policy: Policy, episodes: int = EPISODES, first: int = 0) -> np.ndarray:
        """The rewards of each episode from number `first` on, as (episodes, longest) padded with zeros."""
        while len(self.envs) < min(COPIES, episodes) and (env := make_env(self.source)) is not self.envs[0]:
            self.envs.append(env)
        played: list[np.ndarray] = []
        for done in range(0, episodes, copies := len(self.envs)):
            played += list(self._play_together(policy, first + done, min(copies, episodes - done)))
        longest = max(len(rewards) for rewards in played)
        return np.array([np.pad(rewards, (0, longest - len(rewards))) for rewards in played])

    def _play_together(self, policy: Policy, first: int, count: int) -> np.ndarray:
        latest = [self.envs[i].reset(seed=FIRST_SEED + first + i)[0] for i in range(count)]
        running = np.ones(count, bool)
        history: list[np.ndarray] = []
        while running.any() and len(history) < self.horizon:
            actions = self._to_env(policy(self._to_rows(latest), history[-1] if history else None))
            rewards = np.zeros(count)
            for i in np.flatnonzero(running):
                action = unflatten(actions[i], self.acted)
                latest[i], rewards[i], terminated, truncated, _ = self.envs[i].step(action)
                running[i] = not (terminated or truncated)
            history.append(rewards)
        return np.array(history).T

    def _to_rows(self, observations: list[Any]) -> np.ndarray:
        rows = np.array([flatten(observation, self.observed) for observation in observations])
        for i, labels in self.observation_labels.items():
            codes = {label: code for code, label in enumerate(labels)}
            rows[:, i] = [codes.get(label, UNLISTED) for label in rows[:, i]]
        return rows

    def _to_env(self, actions: np.ndarray) -> np.ndarray:
        actions = actions.astype(np.float64)
        for i, labels in self.action_labels.items():
            actions[:, i] = labels[actions[:, i].astype(np.int64)]
        low, high, _ = np.array(self.action_ranges).T
        return actions.clip(low, high)

    def random_return(self) -> float:
        """The mean return of actions drawn from the action space, on the evaluation's episodes."""
        env, total = self.envs[0], 0.0
        env.action_space.seed(FIRST_SEED)
        for episode in range(EPISODES):
            env.reset(seed=FIRST_SEED + episode)
            for _ in range(self.horizon):
                _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
                total += float(reward)
                if terminated or truncated:
                    break
        return total / EPISODES
