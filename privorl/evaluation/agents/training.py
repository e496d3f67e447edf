"""Offline RL agents. Each takes every scale from its own training data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.layout import Column
from privorl.errors import InputError
from privorl.evaluation.agents.actions import is_discrete
from privorl.evaluation.agents.inputs import TrainingSet
from privorl.evaluation.agents.simulator import EPISODES, Policy, Simulator
from privorl.evaluation.agents.threads import one_fast_thread
from privorl.evaluation.features import usable_steps

# Of a score's episodes, each late checkpoint plays this many, and the final policy plays the rest.
CHECKPOINT_EPISODES = 10


@dataclass(frozen=True)
class Agent:
    name: str
    # Names a function from a TrainingSet to a Policy. Importing it here would load d3rlpy, which is slow.
    trainer: str
    updates: int = 5000
    needs_episodes: bool = False
    # The caller's own d3rlpy config.
    config: Any = field(default=None, hash=False)


# The first of each is the default.
CONTINUOUS = (
    Agent("iql", "learners:iql", 4000),
    Agent("td3+bc", "learners:td3_bc"),
    Agent("cql", "learners:cql"),
    Agent("awac", "learners:awac"),
    Agent("bc", "learners:bc", 3000),
    Agent("sac-n", "learners:sac_n"),
    Agent("edac", "learners:edac"),
    Agent("dt", "transformer:DecisionTransformer", 2000, needs_episodes=True),
)
DISCRETE = (
    Agent("cql", "learners:discrete_cql", 4000),
    Agent("bcq", "learners:discrete_bcq"),
    Agent("bc", "learners:discrete_bc", 3000),
    Agent("dt", "transformer:DecisionTransformer", 2000, needs_episodes=True),
)


def find_agent(name: Any, actions: Sequence[Column]) -> Agent:
    """By any spelling of its name, or the default for None. Refuses one that cannot take these actions.

    It may also be a d3rlpy config, or an agent that was found before.
    """
    if isinstance(name, Agent):
        return name
    if not isinstance(name, str | None):
        from privorl.evaluation.agents.custom import describe

        title, needs_episodes = describe(name, is_discrete(actions))
        return Agent(title, "custom:fit", needs_episodes=needs_episodes, config=name)
    kind, known = ("discrete", DISCRETE) if is_discrete(actions) else ("continuous", CONTINUOUS)
    for agent in known:
        if name is None or letters(agent.name) == letters(name):
            return agent
    names = ", ".join(agent.name for agent in known)
    raise InputError(f'There is no agent "{name}" for {kind} actions. Choose from {names}.')


def letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def discount_for(horizon: int) -> float:
    """Looks a sixth of an episode ahead. Further, a short training blurs the value of single actions."""
    return float(np.clip(1 - 6 / horizon, 0.9, 0.99))


def train(
    data: Episodes,
    agent: str | Agent,
    seed: int,
    *,
    discount: float,
    updates: int | None = None,
    actions: Sequence[Column] | None = None,
    at_checkpoint: Callable[[Policy], None] | None = None,
) -> Policy:
    """The policy takes the observations that are not hidden.

    `actions` stands in for the layout's action columns where an environment tells more about them.
    """
    data = data.without_hidden()
    actions = actions or data.layout.actions
    found, rows = find_agent(agent, actions), usable_steps(data)
    if not len(rows):
        raise InputError("No step has an action, a reward and a next observation, so no agent can learn.")
    if found.needs_episodes and data.lengths.max() == 1:
        raise InputError(
            f"{found.name} needs episodes, and this data has single steps. Choose another agent."
        )
    trainer = resolve_name(f"{__package__}.{found.trainer}")
    trainer = trainer if found.config is None else partial(trainer, found.config, seed)
    with one_fast_thread(seed):
        # The caller's own config gets the observations as they are, only scaled.
        extras: dict[str, Any] = {"waves": found.config is None, "at_checkpoint": at_checkpoint}
        return trainer(TrainingSet(data, rows, actions, updates or found.updates, discount, **extras))


def train_and_score(
    data: Episodes, agent: str | Agent, seed: int, *, env_spec: Any, updates: int | None = None
) -> float:
    """The mean return of the late checkpoints in the environment, which is whatever `make_env` takes.

    The starts follow from the seed alone. So one seed's scores on two data sets are a pair, and the spread
    over seeds includes the luck of the starts.
    """
    data = data.without_hidden()
    returns: list[float] = []
    with Simulator(env_spec, data.layout) as simulator, one_fast_thread(seed):
        discount, actions = discount_for(simulator.horizon), simulator.bounded_actions()

        def play(policy: Policy, episodes: int = CHECKPOINT_EPISODES) -> None:
            returns.extend(simulator.play(policy, episodes, first=seed * EPISODES + len(returns)).sum(1))

        final = train(
            data, agent, seed, discount=discount, updates=updates, actions=actions, at_checkpoint=play
        )
        play(final, EPISODES - len(returns))
    return float(np.mean(returns))
