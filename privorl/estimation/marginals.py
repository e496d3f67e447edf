"""How often each class occurs and repeats. Clipping skews these shares, so the model is corrected to them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from privorl.data.episodes import Episodes
from privorl.models.block import CONTINUES, TERMINATES, TRUNCATES
from privorl.models.encoding import UNKNOWN
from privorl.models.generator import Generator, Vocabulary
from privorl.privacy.statistics import Noisy, Table, exact_tables
from privorl.privacy.units import Units


class Share(NamedTuple):
    # How the step ends, or None for a start.
    end: int | None
    variable: int
    repeats: bool = False


def _shares(vocabulary: Vocabulary) -> list[Share]:
    shares = [Share(None, variable) for variable in range(len(vocabulary.state.sizes))]
    ends = [CONTINUES, TERMINATES]
    if vocabulary.linked:
        chances = np.array(vocabulary.encoding.lengths)
        possible = (len(chances) > 1, chances[:, 0].any(), chances[:, 1].any())
        ends = [end for end in (CONTINUES, TERMINATES, TRUNCATES) if possible[end]]
    else:
        shares.append(Share(CONTINUES, 0))
    first_state = len(vocabulary.step_sizes) - len(vocabulary.next_state.sizes)
    for variable, size in enumerate(vocabulary.step_sizes):
        for end in ends if variable and size > 1 else ():
            shares.append(Share(end, variable))
            if vocabulary.remembers if variable < first_state else end == CONTINUES:
                shares.append(Share(end, variable, repeats=True))
    return shares


def share_tables(vocabulary: Vocabulary, chunk: Episodes) -> Iterator[Table]:
    state, action, reward, after = (
        torch.tensor(x, device=vocabulary.device)
        for x in (chunk.observations, chunk.actions, chunk.rewards[:, None], chunk.next_observations)
    )
    ends = TERMINATES * chunk.at_ends(chunk.terminated)
    starts = np.arange(chunk.steps)
    if vocabulary.linked:
        ends[chunk.at_ends(~chunk.terminated)] = TRUNCATES
        starts = chunk.offsets[:-1]
    done = torch.cat([vocabulary.action.classes(action), vocabulary.reward.classes(reward)], 1).cpu().numpy()
    done_before = np.roll(done, 1, 0)
    done_before[starts] = UNKNOWN
    reached = vocabulary.next_state.classes(after, state).cpu().numpy()
    reached[chunk.at_ends(~chunk.has_final)] = UNKNOWN
    classes = np.hstack([ends[:, None], done, reached])
    previous = np.hstack([ends[:, None], done_before, vocabulary.next_state.classes(state).cpu().numpy()])
    first = vocabulary.state.classes(state[starts]).cpu().numpy()

    encoding = vocabulary.encoding
    for end, variable, repeats in _shares(vocabulary):
        every_step = end == CONTINUES or (end is None and not vocabulary.linked)
        cap = encoding.most_steps if every_step else encoding.episodes_per_unit
        if end is None:
            known = first[:, variable] >= 0
            yield Table(vocabulary.state.sizes[variable], first[known, variable], starts[known], cap)
            continue
        chosen, before = classes[:, variable], previous[:, variable]
        rows = np.flatnonzero(
            ((ends == end) | (variable == 0)) & (chosen >= 0) & ((before >= 0) | (not repeats))
        )
        if repeats:
            yield Table(2, (chosen == before)[rows].astype(np.int64), rows, cap)
        else:
            yield Table(vocabulary.step_sizes[variable], chosen[rows], rows, cap)


def correct(model: Generator, pilot: Episodes, targets: Noisy, rate: float) -> None:
    """Moves the model's offsets so that its next samples are nearer the noisy shares. Post-processing."""
    vocabulary, noise = model.vocabulary, targets.deviation
    found = exact_tables(
        Units(pilot, vocabulary.config.level), lambda chunk, _: share_tables(vocabulary, chunk)
    )
    for (end, variable, repeats), target, seen in zip(
        _shares(vocabulary), targets.tables, found, strict=True
    ):
        block = model.start if end is None else model.step
        offsets = block.offsets[end or 0]
        if target.sum() < 10 * noise * len(target) ** 0.5 or not seen.any():
            continue
        one_draw = target.sum() / seen.sum() * seen[seen > 0].min().clip(max=0.5) / 2
        seen = seen * target.sum() / seen.sum()
        # A class within the noise is only ever made rarer.
        wanted = np.where(target > 2.5 * noise, target, np.minimum(seen, target.clip(0.1 * noise)))
        shift = rate * np.log((wanted + one_draw) / (seen + one_draw)).clip(-3, 3)
        if end is not None and variable == 0:
            shift[TRUNCATES] = -100
            shift[TERMINATES] = shift[TERMINATES] if target[TERMINATES] > 4 * noise else -100
        if repeats:
            offsets[sum(block.sizes) + variable] += shift[1] - shift[0]
        else:
            offsets[: sum(block.sizes)].split(block.sizes)[variable].add_(torch.from_numpy(shift).to(offsets))
