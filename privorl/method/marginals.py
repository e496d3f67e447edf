"""How often each class occurs and repeats. Clipping skews these marginals, so the model is corrected."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from privorl.data.episodes import Episodes, concatenate
from privorl.data.layout import Column
from privorl.data.rows import CONTINUES, TERMINATES, TRUNCATES
from privorl.method.mechanism import Context, Mechanism, Problem, Workload
from privorl.method.pilot import pilot_count, pilot_rows, stored
from privorl.method.significance import beyond_noise, threshold
from privorl.model.codec import UNKNOWN, Codec
from privorl.model.conditional import ConditionalModel
from privorl.model.generator import Featurizer, Generator
from privorl.privacy.curator import Curator
from privorl.privacy.sums import Histogram, Histograms, Noisy
from privorl.privacy.units import Units
from privorl.rules import declared_rules
from privorl.runtime.progress import track
from privorl.sampling.pilot import Pilot, draw_pilot

# Pilot samples correct the model in smaller and smaller moves.
PILOT_STEPS, PILOT_RATES = 40_000, (1.0, 1.0, 0.7, 0.4)
SETTLED = 0.03
# In shorter episodes, an action has too little time to act on later ones.
FEEDBACK_STEPS = 10


class Marginal(NamedTuple):
    # How the step ends, or None for a start.
    end: int | None
    variable: int
    repeats: bool = False


def pilot_rates(steps: int, longest: int) -> tuple[float, ...]:
    """A pilot's time follows its longest episode, so it is kept in proportion to the training's `steps`."""
    return PILOT_RATES[: 1 + 4 * steps // longest]


def _share(problem: Problem) -> float:
    layout = problem.layout
    classes = layout.table or any(column.kind != "number" for column in layout.observations)
    return problem.share(1000, 0.05 if classes else 0.015)


def _seconds(work: Workload) -> float:
    rows = max(32 * work.mean_length, pilot_rows(work.config, PILOT_STEPS))
    return len(pilot_rates(work.config.steps, work.longest)) * work.drawing(rows, 1)


SHARES: Mechanism[None] = Mechanism(
    "shares",
    "Noisy counts of how often discrete values occur and repeat, which the model matches.",
    _share,
    _seconds,
)


def measure_marginals(model: Generator, curator: Curator) -> Noisy:
    return curator.sum(SHARES.name, _query(model))


def match_marginals(run: Context, model: Generator) -> Pilot:
    """The corrected model, with all the samples that were drawn on the way."""
    featurizer, targets = model.featurizer, measure_marginals(model, run.curator) if run.has(SHARES) else None
    count = pilot_count(model, PILOT_STEPS)
    rates = pilot_rates(run.config.steps, len(featurizer.encoding.lengths))

    def match() -> Pilot:
        current, drawn = model, []
        for rate in track(rates, "Matching the noisy marginals"):
            episodes, current = draw_pilot(current, count, run.random)
            drawn.append(episodes)
            if targets is None or correct(current, episodes, targets, rate) < SETTLED:
                break
        return Pilot(concatenate(drawn), current)

    return stored(run, model, "corrected", match)


def _query(model: Generator) -> Histograms:
    return Histograms(len(_marginals(model.featurizer)), lambda chunk, _: _tabulate(model, chunk))


def _marginals(featurizer: Featurizer) -> list[Marginal]:
    marginals = [Marginal(None, variable) for variable in range(len(featurizer.state.sizes))]
    ends = [CONTINUES, TERMINATES]
    if featurizer.autoregressive:
        chances = np.array(featurizer.encoding.lengths)
        possible = (len(chances) > 1, chances[:, 0].any(), chances[:, 1].any())
        ends = [end for end in (CONTINUES, TERMINATES, TRUNCATES) if possible[end]]
    else:
        marginals.append(Marginal(CONTINUES, 0))
    first_state = len(featurizer.step_sizes) - len(featurizer.next_state.sizes)
    for variable, size in enumerate(featurizer.step_sizes):
        for end in ends if variable and size > 1 else ():
            marginals.append(Marginal(end, variable))
            if featurizer.remembers if variable < first_state else end == CONTINUES:
                marginals.append(Marginal(end, variable, repeats=True))
    return marginals


def _values(
    part: ConditionalModel, classes: np.ndarray, variable: int, rows: np.ndarray
) -> tuple[int, np.ndarray]:
    """How many there are, and each row's. A second digit is counted together with its first."""
    size, values = part.sizes[variable], classes[rows, variable]
    if variable - 1 in part.leading:
        return size * part.sizes[variable - 1], values + size * classes[rows, variable - 1]
    return size, values


def _tabulate(model: Generator, chunk: Episodes) -> Iterator[Histogram]:
    featurizer = model.featurizer
    state, action, reward, after = (
        torch.tensor(x, device=featurizer.device)
        for x in (chunk.observations, chunk.actions, chunk.rewards[:, None], chunk.next_observations)
    )
    ends = TERMINATES * chunk.at_ends(chunk.terminated)
    starts = np.arange(chunk.steps)
    if featurizer.autoregressive:
        ends[chunk.at_ends(~chunk.terminated)] = TRUNCATES
        starts = chunk.offsets[:-1]
    done = torch.cat([featurizer.action.classes(action), featurizer.reward.classes(reward)], 1).cpu().numpy()
    done_before = np.roll(done, 1, 0)
    done_before[starts] = UNKNOWN
    reached = featurizer.next_state.classes(after, state).cpu().numpy()
    reached[chunk.at_ends(~chunk.has_final)] = UNKNOWN
    classes = np.hstack([ends[:, None], done, reached])
    previous = np.hstack([ends[:, None], done_before, featurizer.next_state.classes(state).cpu().numpy()])
    first = featurizer.state.classes(state[starts]).cpu().numpy()

    encoding = featurizer.encoding
    for end, variable, repeats in _marginals(featurizer):
        every_step = end == CONTINUES or (end is None and not featurizer.autoregressive)
        cap = encoding.most_steps if every_step else encoding.episodes_per_unit
        if end is None:
            known = first[:, variable] >= 0
            yield Histogram(*_values(model.start, first, variable, known), starts[known], cap)
            continue
        chosen, before = classes[:, variable], previous[:, variable]
        rows = np.flatnonzero(
            ((ends == end) | (variable == 0)) & (chosen >= 0) & ((before >= 0) | (not repeats))
        )
        if repeats:
            yield Histogram(2, (chosen == before)[rows].astype(np.int64), rows, cap)
        else:
            yield Histogram(*_values(model.step, classes, variable, rows), rows, cap)


def _under_feedback(featurizer: Featurizer) -> range:
    """The step's variables whose shares the dynamics decide: a machine's few discrete actions.

    Feedback cancels an offset on them by moving the state. So offsets that chased the noise in these shares
    would pile up, and push every episode to one side.
    """
    layout, sizes = featurizer.encoding.layout, featurizer.action.sizes
    state = [column for column in layout.observations if not column.clock and not column.static]
    controlled = (
        featurizer.autoregressive
        and featurizer.encoding.mean_length >= FEEDBACK_STEPS
        and all(column.kind == "number" for column in state)
        and all(column.kind != "number" for column in layout.actions)
        # A state can hold no more shares in place than it has numbers.
        and math.prod(sizes) - 1 <= len(state)
    )
    return range(1, 1 + len(sizes) * controlled)


def _constrained(featurizer: Featurizer) -> tuple[list[bool], list[bool]]:
    """For the variables of a start and of a step, whether a rule or the time grid may overrule a draw."""
    layout = featurizer.encoding.layout
    ruled = {name for rule in declared_rules(layout) for name in rule.columns}
    if layout.table and layout.table.reward and layout.table.reward.column in ruled:
        ruled.add(layout.reward.name)

    def of(codec: Codec, columns: Sequence[Column]) -> list[bool]:
        return [bool(columns[v.index].clock) or columns[v.index].name in ruled for v in codec.variables]

    parts = zip(featurizer.step_codecs, (layout.actions, (layout.reward,), layout.observations), strict=True)
    return of(featurizer.state, layout.observations), [False, *(x for part in parts for x in of(*part))]


def correct(model: Generator, pilot: Episodes, targets: Noisy, rate: float) -> float:
    """Moves the model's offsets toward the noisy marginals, and returns the largest move."""
    featurizer, noise, largest = model.featurizer, targets.deviation, 0.0
    found = _query(model).exact(Units(pilot, featurizer.config.level))
    left_alone, constrained = _under_feedback(featurizer), _constrained(featurizer)
    for (end, variable, repeats), target, seen in zip(
        _marginals(featurizer), targets.sums, found, strict=True
    ):
        if end is not None and variable in left_alone:
            continue
        part = model.start if end is None else model.step
        offsets = part.offsets[end or 0]
        if constrained[end is not None][variable]:
            # What the output never has may be forbidden there, and an offset that chased it would run away.
            target = target * (seen > 0)
        if target.sum() < threshold(noise * len(target) ** 0.5) or not seen.any():
            continue
        one_draw = target.sum() / seen.sum() * seen[seen > 0].min().clip(max=0.5) / 2
        seen = seen * target.sum() / seen.sum()
        moved = (seen + beyond_noise(target - seen, noise)).clip(0.1 * noise)
        # A class within the noise is only ever made rarer.
        sure = target > threshold(noise, len(target))
        wanted = np.where(sure, moved, np.minimum(seen, moved))
        shift = rate * np.log((wanted + one_draw) / (seen + one_draw)).clip(-3, 3)
        largest = max(largest, np.abs(shift).max())
        if end is not None and variable == 0:
            shift[TRUNCATES] = -100
            shift[TERMINATES] = shift[TERMINATES] if sure[TERMINATES] else -100
        if repeats:
            offsets[sum(part.sizes) + variable] += shift[1] - shift[0]
        elif variable - 1 in part.leading:
            own = part.get_buffer(f"offsets_{variable}")[end or 0]
            own += torch.from_numpy(shift).to(own).view_as(own)
        else:
            offsets[: sum(part.sizes)].split(part.sizes)[variable].add_(torch.from_numpy(shift).to(offsets))
    return largest
