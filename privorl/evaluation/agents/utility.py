"""The same agents, trained on the synthetic and on the real data, and scored in a simulator or by FQE."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from privorl.data.episodes import Episodes
from privorl.data.fingerprint import fingerprint
from privorl.data.layout import Column
from privorl.errors import InputError
from privorl.evaluation.agents import fqe
from privorl.evaluation.agents.experiment import AgentResult, Experiment
from privorl.evaluation.agents.simulator import Policy, Simulator
from privorl.evaluation.agents.training import Agent, discount_for, find_agent, train, train_and_score
from privorl.evaluation.agents.trials import Trial, run_all
from privorl.evaluation.features import has_reward, usable_steps

# With no simulator and no declared episode limit.
DISCOUNT = 0.95
# On a small log, longer training only memorises it.
SMALL_STEPS = 20_000
SMALL_UPDATES = 1500
NO_ACTIONS = "The data has no actions, so there is nothing for an agent to choose."


@dataclass(frozen=True)
class Utility:
    method: Literal["simulator", "fqe"] | None
    agents: tuple[AgentResult, ...] = ()
    skipped: str | None = None
    env: str | None = None
    discount: float | None = None
    # What scores 0 and 100, in words.
    scale: str | None = None
    # The return that scores 0 in a simulator; the behaviour policy's value under FQE.
    baseline: float | None = None
    # FQE's estimate for the logged actions. Its distance from `baseline` is a known error of FQE.
    behaviour_by_fqe: float | None = None


@dataclass(frozen=True)
class Recipe:
    """How the agents are trained on the synthetic data. None of it depends on the real data's rows."""

    synthetic: Episodes
    # Each with its number of updates.
    agents: tuple[Agent, ...]
    discount: float
    actions: tuple[Column, ...]

    def train(self, agent: Agent, seed: int) -> Policy:
        return train(self.synthetic, agent, seed, discount=self.discount, actions=self.actions)


def _agents(
    names: Sequence[Any], actions: Sequence[Column], whole_episodes: bool, updates: int | None
) -> tuple[Agent, ...]:
    agents: list[Agent] = []
    for agent in dict.fromkeys(find_agent(name, actions) for name in names or [None]):
        if agent.needs_episodes and not whole_episodes:
            raise InputError(f"{agent.name} needs episodes, not transitions. Choose another agent.")
        # Several configs of one algorithm are told apart by numbers.
        alike = sum(other.name.startswith(agent.name) for other in agents if other.config)
        name = f"{agent.name} {alike + 1}" if agent.config and alike else agent.name
        agents.append(replace(agent, name=name, updates=updates or agent.updates))
    return tuple(agents)


def _reason_to_skip(real: Episodes, synthetic: Episodes) -> str | None:
    if not has_reward(real):
        return "The real data has no reward, so there is nothing for an agent to earn."
    for name, data in ("real", real), ("synthetic", synthetic):
        if not len(usable_steps(data)):
            return f"No step of the {name} data has an action, a reward and a next observation."
    return None


def in_simulator(
    real: Episodes,
    synthetic: Episodes,
    simulator: Simulator,
    *,
    agents: Sequence[Any],
    seeds: int | None,
    updates: int | None,
    whole_episodes: bool,
) -> tuple[Utility, Recipe | None]:
    """`simulator` has the real data's layout, without its hidden columns."""
    real, synthetic = real.without_hidden(), synthetic.without_hidden()
    chosen = _agents(agents, simulator.bounded_actions(), whole_episodes, updates)
    if reason := _reason_to_skip(real, synthetic):
        return Utility(None, skipped=reason), None
    spec = simulator.portable_spec()
    score = partial(train_and_score, env_spec=spec or simulator.source)
    key = (fingerprint(real), spec) if spec else None
    references = real.reference_scores
    if references and not references[1] > references[0]:
        references = None
    zero = references[0] if references else simulator.random_return()
    parallel = spec is not None and not any(agent.config for agent in chosen)
    results = Experiment(score, real, synthetic, key, parallel, zero).results(chosen, seeds)
    for i, result in enumerate(results):
        if (hundred := references[1] if references else result.real.mean) > zero:
            results[i] = replace(
                result,
                synthetic_normalised=result.synthetic.normalised(zero, hundred),
                real_normalised=result.real.normalised(zero, hundred),
            )
    scale = (
        f"0 and 100 are the data set's reference returns, {zero:.4g} and {references[1]:.4g}."
        if references
        else f"With no reference returns, 0 is a random policy ({zero:.4g}) and 100 is the real data's agent."
    )
    discount = discount_for(simulator.horizon)
    utility = Utility(
        "simulator", tuple(results), env=simulator.name, discount=discount, scale=scale, baseline=zero
    )
    return utility, Recipe(synthetic, chosen, discount, simulator.bounded_actions(synthetic.layout))


def _train_and_estimate(
    real: Episodes, discount: float, fqe_updates: int, data: Episodes, agent: Agent, seed: int
) -> float:
    policy = train(data, agent, seed, discount=discount)
    return fqe.estimate(real, fqe.chosen_actions(policy, data.layout, real), discount, seed, fqe_updates)


def _as_bandit(data: Episodes) -> Episodes:
    """Each decision stands alone, so no step lacks a next observation."""
    return replace(data, terminated=np.ones(len(data), bool))


def by_fqe(
    real: Episodes,
    synthetic: Episodes,
    *,
    agents: Sequence[Any],
    seeds: int | None,
    updates: int | None,
    whole_episodes: bool,
) -> tuple[Utility, Recipe | None]:
    if not real.layout.actions:
        return Utility(None, skipped=NO_ACTIONS), None
    # FQE leaves them out too. A hidden column may be a result of the action, and would then bias it.
    real, synthetic = real.without_hidden(), synthetic.without_hidden()
    # The agents' settings follow from the release alone.
    limit = synthetic.layout.max_steps if whole_episodes else None
    discount = discount_for(limit) if limit else DISCOUNT
    small = SMALL_UPDATES if synthetic.steps < SMALL_STEPS else None
    chosen = _agents(agents, real.layout.actions, whole_episodes, updates or small)
    for agent in chosen:
        if agent.needs_episodes:
            raise InputError(
                f"FQE cannot judge {agent.name}, as it acts on a history. Pass --env or another agent."
            )
    known_bandit = synthetic.lengths.max() == 1 if whole_episodes else synthetic.layout.max_steps == 1
    recipe = Recipe(
        _as_bandit(synthetic) if known_bandit else synthetic, chosen, discount, synthetic.layout.actions
    )
    if real.lengths.max() == 1:
        real, synthetic = _as_bandit(real), _as_bandit(synthetic)
    if reason := _reason_to_skip(real, synthetic):
        return Utility(None, skipped=reason), None

    fqe_updates = min(SMALL_UPDATES if real.steps < SMALL_STEPS else fqe.UPDATES, updates or fqe.UPDATES)
    key = (fingerprint(real), discount, fqe_updates)
    score = partial(_train_and_estimate, real, discount, fqe_updates)
    logged = Trial(partial(fqe.estimate, real, real.actions, discount, 0, fqe_updates), key)
    [check], behaviour = run_all([logged], title="Checking FQE"), fqe.behaviour_value(real, discount)
    # A share of a gain that lies within FQE's known error would be noise over noise.
    least_gain = 2 * abs(check - behaviour)
    parallel = not any(agent.config for agent in chosen)
    results = Experiment(score, real, synthetic, key, parallel, behaviour, least_gain).results(chosen, seeds)
    return Utility(
        "fqe", tuple(results), discount=discount, baseline=behaviour, behaviour_by_fqe=check
    ), recipe
