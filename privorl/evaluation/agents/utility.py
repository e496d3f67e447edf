"""The same agents, trained on the synthetic and on the real data, and scored in a simulator or by FQE."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import joblib
import numpy as np
from scipy import stats

from privorl.data.episodes import Episodes
from privorl.data.fingerprint import fingerprint
from privorl.data.layout import Column
from privorl.errors import InputError
from privorl.evaluation.agents import fqe
from privorl.evaluation.agents.share import CONFIDENCE, Interval, is_precise, is_undecided, share_interval
from privorl.evaluation.agents.simulator import Policy, Simulator
from privorl.evaluation.agents.training import Agent, discount_for, find_agent, train, train_and_score
from privorl.evaluation.agents.trials import Trial, run_all
from privorl.evaluation.features import has_reward, usable_steps
from privorl.runtime.progress import say

# Without --seeds, each agent starts with this many. It gets more until its share is precise, or a limit.
FIRST_SEEDS, MOST_SEEDS = 5, 50
MOST_SECONDS = 300
# With no simulator and no declared episode limit.
DISCOUNT = 0.95
# On a small log, longer training only memorises it.
SMALL_STEPS = 20_000
SMALL_UPDATES = 1500


@dataclass(frozen=True)
class SeedMean:
    seeds: tuple[float, ...]
    mean: float
    # Student's t over seeds. One seed gives none.
    interval: tuple[float, float] | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "SeedMean":
        mean = float(np.mean(values))
        if len(values) < 2:
            return cls(tuple(values), mean, None)
        half = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1) * stats.sem(values))
        return cls(tuple(values), mean, (mean - half, mean + half))

    def normalised(self, zero: float, hundred: float) -> "SeedMean":
        return SeedMean.of([100 * (value - zero) / (hundred - zero) for value in self.seeds])


@dataclass(frozen=True)
class AgentResult:
    agent: str
    updates: int
    synthetic: SeedMean
    real: SeedMean
    synthetic_normalised: SeedMean | None = None
    real_normalised: SeedMean | None = None
    # The synthetic agent's gain over the baseline as a share of the real agent's, where that one has a gain.
    share: float | None = None
    share_interval: Interval | None = None

    @property
    def undecided(self) -> bool:
        """Whether it has a share whose interval cannot tell a good release from a bad one."""
        return self.share is not None and is_undecided(self.share, self.share_interval)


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


@dataclass(frozen=True)
class _Experiment:
    """Agents on both data sets, in pairs that share a seed."""

    score: Callable[[Episodes, Agent, int], float]
    real: Episodes
    synthetic: Episodes
    # All but the agent and the seed that decides a score on the real data. None if that is not known.
    key: tuple[object, ...] | None
    parallel: bool
    baseline: float
    # The real data's agent must beat the baseline by more than this for there to be a share.
    least_gain: float = 0.0

    def results(self, agents: Sequence[Agent], seeds: int | None) -> list[AgentResult]:
        deadline = time.monotonic() + MOST_SECONDS
        scores: dict[Agent, list[list[float]]] = {agent: [] for agent in agents}
        pending, new_seeds = list(agents), range(seeds or FIRST_SEEDS)
        while pending and new_seeds:
            trials = [trial for agent in pending for seed in new_seeds for trial in self._pair(agent, seed)]
            values = np.reshape(run_all(trials, self.parallel), (len(pending), -1, 2))
            for agent, pairs in zip(pending, values.tolist(), strict=True):
                scores[agent] += pairs
            if seeds or time.monotonic() > deadline:
                break
            pending = [agent for agent in pending if _needs_seeds(self._result(agent, scores[agent]))]
            # As many as the cores can train at once.
            count = max(1, joblib.cpu_count() // (2 * len(pending))) if pending and self.parallel else 1
            new_seeds = range(new_seeds.stop, min(new_seeds.stop + count, MOST_SEEDS))
            if pending and new_seeds:
                say(f"The share needs more seeds. {deadline - time.monotonic():.0f} s are left for them.")
        return [self._result(agent, scores[agent]) for agent in agents]

    def _pair(self, agent: Agent, seed: int) -> tuple[Trial, Trial]:
        # A config may hold the caller's own code, which can change unseen.
        key = None if agent.config or self.key is None else (*self.key, agent.name, agent.updates, seed)
        return (
            Trial(partial(self.score, self.synthetic, agent, seed)),
            Trial(partial(self.score, self.real, agent, seed), key),
        )

    def _result(self, agent: Agent, pairs: list[list[float]]) -> AgentResult:
        synthetic, real = (SeedMean.of(side) for side in zip(*pairs, strict=True))
        result = AgentResult(agent.name, agent.updates, synthetic, real)
        if (gain := real.mean - self.baseline) <= self.least_gain:
            return result
        interval = share_interval(*(np.array(pairs).T - self.baseline))
        return replace(result, share=(synthetic.mean - self.baseline) / gain, share_interval=interval)


def _needs_seeds(result: AgentResult) -> bool:
    return result.share is not None and not is_precise(result.share, result.share_interval)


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
    results = _Experiment(score, real, synthetic, key, parallel, zero).results(chosen, seeds)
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
    results = _Experiment(score, real, synthetic, key, parallel, behaviour, least_gain).results(chosen, seeds)
    return Utility(
        "fqe", tuple(results), discount=discount, baseline=behaviour, behaviour_by_fqe=check
    ), recipe
