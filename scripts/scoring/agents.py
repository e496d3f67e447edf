"""An agent's score: 0 for random actions, and 100 for the task's reference policy."""

from functools import cache

from privorl.data.episodes import Episodes
from privorl.evaluation.agents.simulator import Simulator
from privorl.evaluation.agents.training import train_and_score
from scoring.cells import SAMPLE_LOGS, real_data

# Raise it with any change to how agents are trained or played. Stored scores are then redone.
RULER = 2
DEFAULT_AGENT = "default"
# Smaller seeds were used to choose the agents and the method's defaults.
FIRST_SEED = 1000
MOST_SEEDS = 100


def agent_seed(release: int, number: int) -> int:
    """No two releases share one, so that the agents' noise is independent between releases."""
    return FIRST_SEED + MOST_SEEDS * release + number


def score(task: str, data: Episodes, seed: int, agent: str = DEFAULT_AGENT) -> float:
    chosen = None if agent == DEFAULT_AGENT else agent
    earned = train_and_score(data, chosen, seed, env_spec=_environment(task))
    low, high = _reference_returns(task)
    return 100 * (earned - low) / (high - low)


def _environment(task: str) -> str | None:
    return SAMPLE_LOGS[task].env if task in SAMPLE_LOGS else real_data(task).layout.env_spec


@cache
def _reference_returns(task: str) -> tuple[float, float]:
    real = real_data(task)
    if real.reference_scores:
        return real.reference_scores
    with Simulator(_environment(task), real.layout) as simulator:
        return simulator.random_return(), SAMPLE_LOGS[task].best_return
