"""Draws independent transitions."""

import math

import numpy as np
import torch
from torch import Tensor

from privorl.data.rows import CONTINUES, TERMINATES, TRUNCATES
from privorl.model.critic import Critic
from privorl.model.encoding import Encoding
from privorl.model.generator import Generator
from privorl.model.random import Random
from privorl.rules.mend.draft import Draft
from privorl.sampling.constraints import REDRAWS, Constraints
from privorl.sampling.drawing import Draw, Starts, as_episodes, decode_step

TRANSITION_BATCH = 4096
STRAY_SHARE = 0.005


def _without_strays(states: Tensor, encoding: Encoding) -> Tensor:
    """So that a stored model samples as it did. Where more states lie beyond a span, they stay."""
    if encoding.keeps_strays:
        return states
    spans = [scale.span or (-math.inf, math.inf) for scale in encoding.scales[: states.shape[1]]]
    low, high = states.new_tensor(spans).reshape(-1, 2).T
    beyond = (states < low) | (states > high)
    return states[~(beyond & (beyond.double().mean(0) < STRAY_SHARE)).any(1)]


def draw_transitions(
    model: Generator,
    critic: Critic | None,
    count: int,
    random: Random,
    starts: Starts,
    constraints: Constraints | None,
) -> Draw:
    """`count` transitions, less those that break a declared rule."""
    featurizer = model.featurizer
    parts, forced, missing = [], 0, count
    spare = (featurizer.config.effort - 1) * max(count, 64)
    while missing:
        state = _without_strays(starts(min(missing, TRANSITION_BATCH)), featurizer.encoding)
        judge, tried = critic if spare > 0 else None, len(state)
        # Rejection sampling: a transition is kept with the chance of its less likely state.
        uniforms = random.uniform(tried)
        if judge:
            kept = uniforms < judge.ratio(state)
            state, uniforms = state[kept], uniforms[kept]
        if len(state):
            values, classes = model.draw_steps(state, None, random)
            terminated = classes[:, 0, 0] == TERMINATES
            part = [state, *decode_step(model, state, values[:, 0], classes[:, 0]), terminated]
            if constraints:
                part, kept = _constrain(constraints, part)
                part, uniforms = [x[kept] for x in part], uniforms[kept]
                missing, spare = missing - int((~kept).sum()), spare + int((~kept).sum())
            if judge and len(uniforms):
                # The critic has seen no state that follows a termination.
                *_, after, terminated = part
                kept = (uniforms < judge.ratio(after)) | terminated
                part = [x[kept] for x in part]
            elif critic:
                forced += len(part[0])
            parts.append(part)
            state = part[0]
        missing -= len(state)
        spare -= tried - len(state)
    *steps, terminated = (torch.cat(column) for column in zip(*parts, strict=True))
    lengths = torch.ones(len(terminated), dtype=torch.long)
    return Draw(as_episodes(featurizer.encoding.layout, steps, lengths, terminated), forced)


def _constrain(constraints: Constraints, part: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    """The transitions, redrawn or repaired, and which of them to keep."""
    form, model = constraints.form, constraints.model
    state, action, reward, after, terminated = part
    # A step that is drawn again ends as it did, or the rules would change how often steps terminate.
    ends = torch.where(terminated, TERMINATES, CONTINUES)
    flags, time = ends.where(terminated, TRUNCATES), constraints.first_times(state)
    rows, following = form.blank(len(state)), form.blank(len(state))
    pending, kept = np.arange(len(state)), np.ones(len(state), bool)
    for redraws in range(REDRAWS, -1, -1):
        drawn = constraints.pack(state[pending], action, reward, time[pending], flags[pending])
        endings = np.tile([False, True, True], (len(drawn), 1))
        draft = Draft(
            drawn, form.blank(len(drawn)), constraints.row_costs(np.ones(len(drawn), bool)), endings
        )
        ahead = constraints.following(drawn, after.cpu().numpy(), np.zeros(len(drawn), int))
        verdict = constraints.step(draft, ahead, np.full(len(drawn), redraws > 0))
        rows[pending], following[pending] = verdict.rows, verdict.following
        kept[pending] = ~(verdict.failed | verdict.stuck) | (not constraints.strict)
        if not len(pending := pending[verdict.again]):
            break
        given = ends[pending]
        values, classes = model.draw_steps(state[pending], None, constraints.random, lambda *_: given)  # noqa: B023
        action, reward, after = decode_step(model, state[pending], values[:, 0], classes[:, 0])
    *steps, _, ends = constraints.unpack(rows)
    after = constraints.unpack(following)[0]
    return [*steps, after, ends == TERMINATES], torch.from_numpy(kept).to(state.device)
