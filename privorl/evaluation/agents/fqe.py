"""Fitted Q evaluation (Le, Voloshin and Yue 2019): a policy's value, estimated from logged episodes alone.

The value is the discounted return from the log's own starts to its own ends. Q also takes the step's
number, so a cut-off is an end like any other, and the behaviour policy's value is the logged return itself.
d3rlpy's FQE has no such input, takes no mixed actions, and has a biased Huber loss for discrete ones.
"""

from dataclasses import replace

import numpy as np
import torch
from scipy.signal import lfilter
from torch import nn

from privorl.data.episodes import Episodes
from privorl.data.layout import Layout
from privorl.data.rows import row_steps
from privorl.evaluation.agents.adam import FlatAdam
from privorl.evaluation.agents.gradients import Mlp
from privorl.evaluation.agents.simulator import Policy
from privorl.evaluation.agents.threads import one_fast_thread
from privorl.evaluation.features import Features, moments

UPDATES = 4000
BATCH = 256
HIDDEN = 64
TAU = 0.1


def _to_go(data: Episodes, discount: float) -> np.ndarray:
    """Each step's discounted return to the end of its episode."""
    running = np.append(lfilter([1], [1, -discount], np.nan_to_num(data.rewards[::-1]))[::-1], 0)
    ends = np.repeat(data.offsets[1:], data.lengths)
    return running[:-1] - discount ** (ends - np.arange(data.steps)) * running[ends]


def behaviour_value(data: Episodes, discount: float) -> float:
    return float(_to_go(data, discount)[data.offsets[:-1]].mean())


def chosen_actions(policy: Policy, layout: Layout, real: Episodes) -> np.ndarray:
    """What a policy that learnt under `layout` would do at each real step, in the real data's codes."""
    seen = real.recode(layout)
    chunks = np.array_split(seen.observations, real.steps // 50_000 + 1)
    actions = np.vstack([policy(chunk, None) for chunk in chunks])
    return replace(seen, actions=actions).recode(real.layout).actions


def estimate(data: Episodes, chosen: np.ndarray, discount: float, seed: int, updates: int = UPDATES) -> float:
    """The value of the policy that takes the `chosen` action at each step of `data`."""
    observe = Features(data.layout.observations, data.observations)
    act = Features(data.layout.actions, data.actions)
    step = row_steps(data)
    clock = [np.log1p(step) / np.log1p(step.max() + 1), step / (step.max() + 1)]
    states, logged, proposed, rewards, continues = (
        torch.from_numpy(array.astype(np.float32))
        for array in (
            np.column_stack([observe(data.observations), *clock]),
            act(data.actions),
            act(chosen),
            np.nan_to_num(data.rewards),
            ~data.at_ends(np.ones(len(data), bool)),
        )
    )
    mean, deviation = moments(_to_go(data, discount))
    # No policy can earn more than the best logged reward at every step. This also stops divergence.
    span = float((discount ** np.arange(data.lengths.max())).sum())
    low, high = float(rewards.min()), float(rewards.max())
    bounds = min(low, low * span), max(high, high * span)

    outcomes = torch.stack([rewards, continues], 1)
    with one_fast_thread(seed):
        online, target = (
            nn.Sequential(
                nn.Linear(states.shape[1] + logged.shape[1], HIDDEN),
                *(layer for _ in range(2) for layer in (nn.ReLU(), nn.Linear(HIDDEN, HIDDEN))),
                nn.ReLU(),
                nn.Linear(HIDDEN, 1),
            )
            for _ in range(2)
        )
        target.load_state_dict(online.state_dict())
        optimiser, copy = (
            FlatAdam(online.parameters(), 2e-3, updates),
            FlatAdam(target.parameters(), 0).weights,
        )
        predict, look_ahead = Mlp(online), Mlp(target)
        taken, ahead = torch.cat([states, logged], 1), torch.cat([states, proposed], 1)

        def value(rows: torch.Tensor) -> torch.Tensor:
            return look_ahead(ahead.index_select(0, rows)).mul_(deviation).add_(mean).clamp_(*bounds)

        for _ in range(updates):
            rows = torch.randint(data.steps, (BATCH,))
            earned, going = outcomes.index_select(0, rows).split(1, 1)
            wanted = (
                earned.addcmul(going, value((rows + 1) % data.steps), value=discount)
                .sub_(mean)
                .div_(deviation)
            )
            predict.backward(predict(taken.index_select(0, rows)).sub_(wanted).mul_(2 / BATCH))
            optimiser.step()
            copy.lerp_(optimiser.weights, TAU)
        return float(value(torch.from_numpy(data.offsets[:-1])).mean())
