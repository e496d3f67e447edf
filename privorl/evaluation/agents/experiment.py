"""Trains agents on both data sets, seed after seed, until the share that they keep is known."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import joblib
import numpy as np
from scipy import stats

from privorl.data.episodes import Episodes
from privorl.evaluation.agents.share import CONFIDENCE, Interval, is_precise, is_undecided, share_interval
from privorl.evaluation.agents.training import Agent
from privorl.evaluation.agents.trials import Trial, run_all
from privorl.runtime.progress import say

# Without --seeds, each agent starts with this many. It gets more until its share is precise, or a limit.
FIRST_SEEDS, MOST_SEEDS = 5, 50
MOST_SECONDS = 300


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
class Experiment:
    """Agents on both data sets, in pairs that share a seed."""

    score: Callable[[Episodes, Agent, int], float]
    real: Episodes
    synthetic: Episodes
    # Scores on the real data are cached under this, with the agent and the seed. None turns that off.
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
            # A round has as many seeds as the cores can train at once.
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
